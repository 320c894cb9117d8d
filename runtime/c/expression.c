// ---- Evaluates the manifest's expressions.

typedef struct {
  deg_task *task;
  deg_value *slots;
} deg_scope;

static deg_value deg_evaluate(deg_scope *scope, uint32_t node);

static deg_value deg_operand(deg_scope *scope, deg_span operands, uint32_t place) {
  return deg_evaluate(scope, deg_operands[operands.first + place]);
}

static deg_value deg_let(deg_scope *scope, deg_span operands) {
  uint32_t count = operands.count / 2;
  deg_value *hidden = DEG_BORROW(scope->task, deg_value, count);
  for (uint32_t at = 0; at < count; at++) {
    deg_value value = deg_operand(scope, operands, 2 * at + 1);
    deg_value *slot = &scope->slots[deg_nodes[deg_operands[operands.first + 2 * at]].operands.first];
    hidden[at] = *slot;
    *slot = value;
  }
  deg_value result = deg_operand(scope, operands, 2 * count);
  while (count--) scope->slots[deg_nodes[deg_operands[operands.first + 2 * count]].operands.first] = hidden[count];
  return result;
}

// A list of `start`'s items, and then the operands from `first` on.
static deg_value deg_append(deg_scope *scope, deg_value start, deg_span operands, uint32_t first) {
  deg_value *items = DEG_BORROW(scope->task, deg_value, (size_t)start.whole + operands.count);
  int64_t length = 0;
  for (; length < start.whole; length++) items[length] = start.items[length];
  for (uint32_t at = first; at < operands.count; at++) items[length++] = deg_operand(scope, operands, at);
  return deg_list(items, length);
}

static const char *deg_join(deg_scope *scope, deg_span operands, const char *between) {
  const char *text = "";
  for (uint32_t at = 0; at < operands.count; at++) {
    const char *part = deg_show(scope->task, deg_operand(scope, operands, at));
    if (*part) text = *text ? deg_print(scope->task, "%s%s%s", text, between, part) : part;
  }
  return text;
}

// It is unset if there is no such item.
static deg_value deg_item(deg_scope *scope, deg_value items, deg_value key) {
  if (items.kind == DEG_IS_LIST) {
    int64_t at = key.whole < 0 ? key.whole + items.whole : key.whole;
    if (at >= 0 && at < items.whole) return items.items[at];
  } else if (items.kind == DEG_IS_TABLE) {
    deg_span pairs = deg_nodes[items.whole].operands;
    for (uint32_t at = 0; at < pairs.count; at += 2) {
      if (deg_equal(deg_operand(scope, pairs, at), key)) return deg_operand(scope, pairs, at + 1);
    }
  }
  return deg_make(DEG_UNSET, 0, 0);
}

static deg_value deg_bits(deg_value a, int64_t bits) { return a.kind == DEG_IS_TRUTH ? deg_truth(bits != 0) : deg_whole(bits); }

static deg_value deg_unary(deg_task *task, uint32_t op, deg_value a) {
  double x = a.real;
  deg_value product = deg_whole(1);
  switch (op) {
  case DEG_OP_NEG: return deg_negate(a);
  case DEG_OP_ABS: return signbit(x) ? deg_negate(a) : a;
  case DEG_OP_NOT: return deg_truth(!deg_holds(a));
  case DEG_OP_FLOOR: return deg_number(floor(x));
  case DEG_OP_ROUND: return deg_number(rint(x));
  case DEG_OP_ROUND32: return deg_number((float)x);
  case DEG_OP_EXP: return deg_number(exp(x));
  case DEG_OP_EXP2: return deg_number(exp2(x));
  case DEG_OP_EXPM1: return deg_number(expm1(x));
  case DEG_OP_LOG: return deg_number(log(x));
  case DEG_OP_LOG1P: return deg_number(log1p(x));
  case DEG_OP_LOG2: return deg_number(log2(x));
  case DEG_OP_SQRT: return deg_number(sqrt(x));
  case DEG_OP_RSQRT: return deg_number(1 / sqrt(x));
  case DEG_OP_TANH: return deg_number(tanh(x));
  case DEG_OP_SIGMOID: return deg_number(1 / (1 + exp(-x)));
  case DEG_OP_ERF: return deg_number(erf(x));
  case DEG_OP_SIN: return deg_number(sin(x));
  case DEG_OP_COS: return deg_number(cos(x));
  case DEG_OP_LEN: return deg_whole(a.whole);
  case DEG_OP_COMMAS: return deg_text(deg_commas(task, x));
  case DEG_OP_PRODUCT:
    for (int64_t at = 0; at < a.whole; at++) product = deg_multiply(product, a.items[at]);
    return product;
  }
  deg_fail(task, DEG_ERROR_NOT_BUILT, "this host lacks operation %u", (unsigned)op);
  return a;
}

static deg_value deg_binary(deg_scope *scope, uint32_t op, deg_value a, deg_value b) {
  switch (op) {
  case DEG_OP_ADD: return deg_add(a, b);
  case DEG_OP_SUB: return deg_add(a, deg_negate(b));
  case DEG_OP_MUL: return deg_multiply(a, b);
  case DEG_OP_DIV:
  case DEG_OP_QUICK_DIV: return deg_number(a.real / b.real);
  case DEG_OP_POW: return deg_number(pow(a.real, b.real));
  case DEG_OP_FLOORDIV:
  case DEG_OP_QUOT: return deg_floor_divide(a, b);
  case DEG_OP_MOD:
  case DEG_OP_REM: return deg_modulo(a, b);
  case DEG_OP_SHL: return deg_multiply(a, deg_whole((int64_t)1 << (b.whole & 31)));
  case DEG_OP_SHR: return deg_floor_divide(a, deg_whole((int64_t)1 << (b.whole & 31)));
  case DEG_OP_AND: return deg_bits(a, a.whole & b.whole);
  case DEG_OP_OR: return deg_bits(a, a.whole | b.whole);
  case DEG_OP_XOR: return deg_bits(a, a.whole ^ b.whole);
  case DEG_OP_MIN: return deg_less(b, a) || isnan(b.real) ? b : a;
  case DEG_OP_MAX: return deg_less(a, b) || isnan(b.real) ? b : a;
  case DEG_OP_LT: return deg_truth(deg_less(a, b));
  case DEG_OP_LE: return deg_truth(deg_less(a, b) || deg_equal(a, b));
  case DEG_OP_EQ: return deg_truth(deg_equal(a, b));
  case DEG_OP_AT: return deg_item(scope, a, b);
  case DEG_OP_IN: return deg_truth(deg_item(scope, b, a).kind != DEG_UNSET);
  case DEG_OP_FRONT: return deg_list(a.items, a.whole > b.whole ? a.whole - b.whole : 0);
  case DEG_OP_CONVERT: return deg_convert(a, (deg_dtype)b.whole);
  }
  return deg_unary(scope->task, op, a);
}

static deg_value deg_evaluate(deg_scope *scope, uint32_t node) {
  deg_span operands = deg_nodes[node].operands;
  uint32_t op = deg_nodes[node].op;
  const char *text;
  switch (op) {
  case DEG_OP_NULL: return deg_make(DEG_IS_NULL, 0, 0);
  case DEG_OP_TRUTH: return deg_truth(operands.first != 0);
  case DEG_OP_WHOLE: return deg_whole(deg_wholes[operands.first]);
  case DEG_OP_REAL: return deg_number(deg_reals[operands.first]);
  case DEG_OP_STRING: return deg_text(deg_strings[operands.first]);
  case DEG_OP_TABLE: return deg_make(DEG_IS_TABLE, node, 0);
  case DEG_OP_INF: return deg_number(INFINITY);
  case DEG_OP_NAN: return deg_number(NAN);
  case DEG_OP_NAME: return scope->slots[operands.first];
  case DEG_OP_HAS: return deg_truth(scope->slots[operands.first].kind != DEG_UNSET);
  case DEG_OP_LET: return deg_let(scope, operands);
  case DEG_OP_LIST: return deg_append(scope, deg_list(NULL, 0), operands, 0);
  case DEG_OP_TEXT: return deg_text(deg_join(scope, operands, ""));
  case DEG_OP_ASIDE:
    text = deg_join(scope, operands, ", ");
    return deg_text(*text ? deg_print(scope->task, " (%s)", text) : text);
  }
  deg_value a = deg_operand(scope, operands, 0);
  if (op == DEG_OP_APPEND) return deg_append(scope, a, operands, 1);
  if (op == DEG_OP_SELECT) return deg_operand(scope, operands, deg_holds(a) ? 1 : 2);
  if (operands.count == 1) return deg_unary(scope->task, op, a);
  deg_value b = deg_operand(scope, operands, 1);
  return op == DEG_OP_FMA ? deg_add(deg_multiply(a, b), deg_operand(scope, operands, 2)) : deg_binary(scope, op, a, b);
}

// Takes the steps that bind a call.
static void deg_follow(deg_scope *scope, deg_span rules) {
  DEG_EACH(at, rules) {
    const deg_rule_entry *rule = &deg_rules[at];
    int skipped = rule->slot != DEG_NOTHING && scope->slots[rule->slot].kind != DEG_UNSET;
    DEG_EACH(need, rule->needs) skipped |= scope->slots[deg_operands[need]].kind == DEG_UNSET;
    if (skipped || deg_holds(deg_evaluate(scope, rule->unless))) continue;
    if (rule->refuse != DEG_NOTHING) deg_fail(scope->task, DEG_ERROR_ARGUMENT, "%s", deg_evaluate(scope, rule->refuse).text);
    scope->slots[rule->slot] = deg_evaluate(scope, rule->value);
  }
}
