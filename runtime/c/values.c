// ---- The values of the manifest's expressions, and their arithmetic.

enum { DEG_UNSET, DEG_IS_NULL, DEG_IS_TRUTH, DEG_IS_WHOLE, DEG_IS_REAL, DEG_IS_TEXT, DEG_IS_LIST, DEG_IS_TABLE };

typedef struct deg_value {
  int kind;
  int64_t whole; // or the length of a list, or a table's node
  double real;   // every number has this
  const char *text;
  const struct deg_value *items;
} deg_value;

static deg_value deg_make(int kind, int64_t whole, double real) {
  deg_value value = {kind, whole, real, "", NULL};
  return value;
}

static deg_value deg_truth(int holds) { return deg_make(DEG_IS_TRUTH, !!holds, !!holds); }
static deg_value deg_whole(int64_t whole) { return deg_make(DEG_IS_WHOLE, whole, (double)whole); }
static deg_value deg_number(double real) { return deg_make(DEG_IS_REAL, 0, real); }

static deg_value deg_text(const char *text) {
  deg_value value = {DEG_IS_TEXT, 0, 0, text, NULL};
  return value;
}

static deg_value deg_list(const deg_value *items, int64_t length) {
  deg_value value = {DEG_IS_LIST, length, 0, "", items};
  return value;
}

static int deg_holds(deg_value value) { return value.real != 0; }

// Integers do not wrap. One that would not fit becomes a real, so that a count too large for a device is seen to be.
static int deg_is_exact(deg_value a, deg_value b, double result) {
  return a.kind != DEG_IS_REAL && b.kind != DEG_IS_REAL && fabs(result) < 9e18;
}

static deg_value deg_add(deg_value a, deg_value b) {
  return deg_is_exact(a, b, a.real + b.real) ? deg_whole(a.whole + b.whole) : deg_number(a.real + b.real);
}

static deg_value deg_multiply(deg_value a, deg_value b) {
  return deg_is_exact(a, b, a.real * b.real) ? deg_whole(a.whole * b.whole) : deg_number(a.real * b.real);
}

static deg_value deg_negate(deg_value a) { return deg_multiply(a, deg_whole(-1)); }

static deg_value deg_modulo(deg_value a, deg_value b) {
  if (!deg_holds(b)) return deg_whole(0);
  deg_value rest = deg_is_exact(a, b, a.real) ? deg_whole(a.whole % b.whole) : deg_number(fmod(a.real, b.real));
  return deg_holds(rest) && (rest.real < 0) != (b.real < 0) ? deg_add(rest, b) : rest;
}

static deg_value deg_floor_divide(deg_value a, deg_value b) {
  if (!deg_holds(b)) return deg_whole(0);
  deg_value multiple = deg_add(a, deg_negate(deg_modulo(a, b)));
  return deg_is_exact(multiple, b, 0) ? deg_whole(multiple.whole / b.whole) : deg_number(rint(multiple.real / b.real));
}

static int deg_less(deg_value a, deg_value b) { return deg_is_exact(a, b, 0) ? a.whole < b.whole : a.real < b.real; }

static int deg_equal(deg_value a, deg_value b) {
  if (a.kind == DEG_IS_TEXT || b.kind == DEG_IS_TEXT) return a.kind == b.kind && !strcmp(a.text, b.text);
  if (a.kind != DEG_IS_LIST || b.kind != DEG_IS_LIST) return deg_is_exact(a, b, 0) ? a.whole == b.whole : a.real == b.real;
  for (int64_t at = 0; at < a.whole && at < b.whole; at++) {
    if (!deg_equal(a.items[at], b.items[at])) return 0;
  }
  return a.whole == b.whole;
}

// To the nearest value of a narrow float, ties to even.
static double deg_narrowed(double x, const deg_type_entry *type) {
  if (type->high) x = x < type->low ? type->low : x > type->high ? type->high : x;
  if (!isfinite(x) || x == 0) return x;
  int exponent = ilogb(x) < 1 - type->bias ? 1 - type->bias : ilogb(x);
  x = ldexp(rint(ldexp(x, type->fraction - exponent)), exponent - type->fraction);
  return !type->high && fabs(x) >= ldexp(2, type->bias) ? x * INFINITY : x;
}

static deg_value deg_convert(deg_value x, deg_dtype dtype) {
  const deg_type_entry *type = &deg_types[dtype];
  if (type->fraction) return deg_number(deg_narrowed(x.real, type));
  if (dtype == DEG_BOOL) return deg_truth(deg_holds(x));
  if (!type->high) return deg_number(x.real);
  if (dtype == DEG_U32 && x.kind != DEG_IS_REAL) return deg_whole((int32_t)(uint32_t)x.whole);
  return deg_whole((int64_t)(isnan(x.real) ? 0 : fmin(fmax(x.real, type->low), type->high)));
}

// The 32 bits that a shader takes for a number.
static uint32_t deg_word(deg_value x, int is_real) {
  float real = (float)x.real;
  uint32_t word = (uint32_t)x.whole;
  if (is_real) memcpy(&word, &real, sizeof word);
  return word;
}

// A word whose every element is this number.
static uint32_t deg_pattern(deg_value x, deg_dtype dtype) {
  const deg_type_entry *type = &deg_types[dtype];
  uint32_t bits = 8 * type->size, code = deg_word(x = deg_convert(x, dtype), dtype == DEG_F32);
  if (type->fraction) {
    double size = fabs(x.real);
    int exponent = !isnormal(size) || ilogb(size) < 1 - type->bias ? 1 - type->bias : ilogb(size);
    if (isnan(size)) code = (1u << (bits - 1)) - 1;
    else if (isinf(size)) code = (uint32_t)(2 * type->bias + 1) << type->fraction;
    else code = ((uint32_t)(exponent + type->bias - 1) << type->fraction) + (uint32_t)ldexp(size, type->fraction - exponent);
    code |= (uint32_t)(signbit(x.real) != 0) << (bits - 1);
  }
  return bits == 32 ? code : bits == 16 ? (code & 0xffff) * 0x10001u : (code & 0xff) * 0x1010101u;
}

static const char *deg_show(deg_task *task, deg_value value) {
  const char *text = value.text;
  switch (value.kind) {
  case DEG_IS_TRUTH: return value.whole ? "true" : "false";
  case DEG_IS_WHOLE: return deg_print(task, "%lld", (long long)value.whole);
  case DEG_IS_REAL:
    text = deg_print(task, "%.15g", value.real);
    return strtod(text, NULL) == value.real ? text : deg_print(task, "%.17g", value.real);
  case DEG_IS_LIST:
    for (int64_t at = 0; at < value.whole; at++) {
      text = deg_print(task, "%s%s%s", text, at ? ", " : "", deg_show(task, value.items[at]));
    }
    return deg_print(task, "[%s]", text);
  }
  return text;
}

static const char *deg_commas(deg_task *task, double count) {
  if (count < 1000 || count > 1e30) return deg_print(task, "%.0f", count);
  return deg_print(task, "%s,%03.0f", deg_commas(task, floor(count / 1000)), fmod(count, 1000));
}
