// ---- One call of a kernel, from its arguments to its dispatches.

typedef struct {
  deg_range range; // its own bytes
  int placed, filled;
} deg_place;

typedef struct {
  deg_recorder *recorder;
  const deg_kernel_entry *kernel;
  const char *arguments;
  deg_scope scope;
  const deg_variant_entry *variant;
  deg_place *places; // for each of the variant's buffers
  VkDeviceSize scratch;
  deg_launch *launches, **last;
} deg_call;

deg_real deg_real_of(double value) {
  deg_real scalar = {1, value};
  return scalar;
}

deg_int deg_int_of(int64_t value) {
  deg_int scalar = {1, value};
  return scalar;
}

static const deg_parameter_entry *deg_parameter(const deg_call *call, uint32_t number) {
  return &deg_parameters[call->kernel->parameters.first + number];
}

static deg_value *deg_facts(const deg_call *call, uint32_t number) { return &call->scope.slots[number * DEG_FACTS]; }

// The tensor that was given for a parameter, if any.
static const deg_tensor *deg_given(const deg_call *call, uint32_t number) {
  if (number == DEG_NOTHING || deg_facts(call, number)[DEG_SHAPE].kind == DEG_UNSET) return NULL;
  return (const deg_tensor *)(call->arguments + deg_parameter(call, number)->place);
}

static deg_value deg_type_name(deg_task *task, const char *name, deg_dtype dtype) {
  if (dtype <= DEG_NONE || dtype > DEG_F64) deg_fail(task, DEG_ERROR_ARGUMENT, "the dtype of `%s` cannot be %d", name, (int)dtype);
  return deg_text(deg_types[dtype].name);
}

static void deg_describe_tensor(deg_task *task, const char *name, const deg_tensor *tensor, deg_value *facts) {
  if (!tensor->dtype && !tensor->format && !tensor->rank && !tensor->memory.buffer) return;
  if (tensor->rank > DEG_MAX_RANK) deg_fail(task, DEG_ERROR_ARGUMENT, "the rank of `%s` is over the limit of %d", name, DEG_MAX_RANK);
  if (tensor->dtype && tensor->format) deg_fail(task, DEG_ERROR_ARGUMENT, "`%s` should have a dtype or a format, but has both", name);
  deg_value *extents = DEG_BORROW(task, deg_value, tensor->rank);
  for (uint32_t axis = 0; axis < tensor->rank; axis++) {
    extents[axis] = deg_whole(tensor->shape[axis]);
    if (tensor->shape[axis] < 0) deg_fail(task, DEG_ERROR_ARGUMENT, "axis %u of `%s` has a negative length", (unsigned)axis, name);
  }
  facts[DEG_SHAPE] = deg_list(extents, tensor->rank);
  if (tensor->format) facts[DEG_FORMAT] = deg_text(tensor->format);
  else facts[DEG_DTYPE] = deg_type_name(task, name, tensor->dtype);
}

static void deg_describe_value(const char *kind, deg_value value, deg_value *facts) {
  facts[DEG_KIND] = deg_text(kind);
  facts[DEG_VALUE] = facts[DEG_SHOWN] = value;
}

static void deg_describe(const deg_call *call, uint32_t number) {
  const deg_parameter_entry *parameter = deg_parameter(call, number);
  const void *argument = call->arguments + parameter->place;
  deg_task *task = call->scope.task;
  deg_value *facts = deg_facts(call, number);
  if (parameter->kind == DEG_REAL_SCALAR) {
    const deg_real *scalar = (const deg_real *)argument;
    if (scalar->given) deg_describe_value("float", deg_number(scalar->value), facts);
  } else if (parameter->kind == DEG_INT_SCALAR) {
    const deg_int *scalar = (const deg_int *)argument;
    if (scalar->given) deg_describe_value("int", deg_whole(scalar->value), facts);
  } else if (parameter->kind == DEG_TYPE_ARGUMENT) {
    deg_dtype dtype = *(const deg_dtype *)argument;
    if (dtype) deg_describe_value("str", deg_type_name(task, parameter->name, dtype), facts);
  } else {
    deg_describe_tensor(task, parameter->name, (const deg_tensor *)argument, facts);
  }
}

static void deg_bind(deg_call *call) {
  uint32_t count = call->kernel->parameters.count;
  for (uint32_t number = 0; number < count; number++) deg_describe(call, number);
  deg_follow(&call->scope, call->kernel->rules);
  for (uint32_t number = 0; number < count; number++) {
    const deg_tensor *output = deg_given(call, number), *input = deg_given(call, deg_parameter(call, number)->reuses);
    if (!output || !input || !output->memory.buffer || input->format) continue;
    if (output->memory.buffer == input->memory.buffer && output->memory.offset == input->memory.offset) {
      deg_facts(call, number)[DEG_SAME] = deg_truth(1);
    }
  }
}

// Other hosts allocate the outputs that they are not given.
static void deg_check_outputs(deg_call *call) {
  for (uint32_t number = 0; number < call->kernel->parameters.count; number++) {
    const deg_parameter_entry *parameter = deg_parameter(call, number);
    if (deg_facts(call, number)[DEG_NEW].kind == DEG_UNSET) continue;
    const char *form = deg_evaluate(&call->scope, parameter->form).text;
    deg_fail(call->scope.task, DEG_ERROR_ARGUMENT, "`%s` is missing; it should be %s", parameter->name, form);
  }
}

static double deg_bytes(deg_call *call, const deg_buffer_entry *buffer) {
  deg_value shape = deg_evaluate(&call->scope, buffer->shape);
  double bytes = deg_types[buffer->dtype].size;
  for (int64_t axis = 0; axis < shape.whole; axis++) bytes *= fmax(shape.items[axis].real, 0);
  return bytes;
}

// The bytes before an offset that must be bound with it.
static VkDeviceSize deg_lead(const deg_call *call, VkDeviceSize offset) {
  VkDeviceSize alignment = call->recorder->context->properties.limits.minStorageBufferOffsetAlignment;
  return offset % (alignment < 16 ? 16 : alignment);
}

// Whether the variant's bindings reach all of a buffer. Shaders count its elements in 32 bits, with a sign.
static int deg_reaches(deg_call *call, const deg_buffer_entry *buffer) {
  const deg_tensor *tensor = deg_given(call, buffer->parameter);
  double bytes = deg_bytes(call, buffer) + (double)deg_lead(call, tensor ? tensor->memory.offset : 0);
  double reach = fmin(call->recorder->context->properties.limits.maxStorageBufferRange / 16 * 16, 2147483648.0);
  if (buffer->pieces > 1) reach = (double)buffer->pieces * deg_target.binding_bytes;
  return bytes <= reach && bytes <= (double)DEG_LARGEST_SIZE * deg_types[buffer->dtype].size;
}

static const deg_variant_entry *deg_choose(deg_call *call) {
  deg_scope *scope = &call->scope;
  const deg_buffer_entry *too_long = NULL;
  DEG_EACH(at, call->kernel->variants) {
    if (!deg_holds(deg_evaluate(scope, deg_variants[at].serves))) continue;
    too_long = NULL;
    DEG_EACH(place, deg_variants[at].buffers) {
      const deg_buffer_entry *buffer = &deg_buffers[place];
      if (!too_long && buffer->parameter != DEG_NOTHING && !deg_reaches(call, buffer)) too_long = buffer;
    }
    if (!too_long) return &deg_variants[at];
  }
  if (!too_long) deg_fail(scope->task, DEG_ERROR_NOT_BUILT, "%s", deg_evaluate(scope, call->kernel->unbuilt).text);
  double bytes = deg_bytes(call, too_long);
  const char *size = deg_print(scope->task, "`%s` has %s bytes", too_long->name, deg_commas(scope->task, bytes));
  if (bytes > (double)DEG_LARGEST_SIZE * deg_types[too_long->dtype].size) {
    deg_fail(scope->task, DEG_ERROR_LIMIT, "%s, over the limit of %s elements; split the call", size, deg_commas(scope->task, DEG_LARGEST_SIZE));
  }
  const char *command = deg_evaluate(scope, call->kernel->rebuild).text;
  deg_fail(scope->task, DEG_ERROR_NOT_BUILT, "%s, more than its bindings reach. Build it in pieces with:\n  %s", size, command);
  return NULL;
}

static void deg_check_memory(deg_call *call, const deg_buffer_entry *buffer, deg_range memory, VkDeviceSize bytes) {
  deg_task *task = call->scope.task;
  VkDeviceSize grain = (VkDeviceSize)buffer->grain * deg_types[buffer->dtype].size;
  VkDeviceSize needed = deg_round_up(memory.offset % 16 + bytes, 16) - memory.offset % 16;
  if (!memory.buffer) deg_fail(task, DEG_ERROR_ARGUMENT, "`%s` has no buffer", buffer->name);
  if (!deg_is_range(memory)) deg_fail(task, DEG_ERROR_ARGUMENT, "the memory of `%s` needs an offset and a size in bytes", buffer->name);
  if (memory.offset % grain) {
    deg_fail(task, DEG_ERROR_ARGUMENT, "the offset of `%s` should be a multiple of %u, but is %llu", buffer->name, (unsigned)grain,
             (unsigned long long)memory.offset);
  }
  if (memory.size < needed) {
    deg_fail(task, DEG_ERROR_ARGUMENT, "the memory of `%s` should have %llu bytes, to end on a multiple of 16, but has %llu", buffer->name,
             (unsigned long long)needed, (unsigned long long)memory.size);
  }
}

static void deg_place_arguments(deg_call *call) {
  const deg_buffer_entry *buffers = &deg_buffers[call->variant->buffers.first];
  deg_task *task = call->scope.task;
  for (uint32_t at = 0; at < call->variant->buffers.count; at++) {
    const deg_buffer_entry *buffer = &buffers[at];
    const deg_tensor *tensor = deg_given(call, buffer->parameter);
    if (buffer->parameter != DEG_NOTHING) deg_facts(call, buffer->parameter)[DEG_OFFSET] = deg_whole(0);
    if (!tensor) continue;
    deg_range *range = &call->places[at].range;
    call->places[at].placed = 1;
    *range = tensor->memory;
    range->size = (VkDeviceSize)deg_bytes(call, buffer);
    if (!range->size || !(range->buffer || call->recorder->commands)) continue;
    deg_check_memory(call, buffer, tensor->memory, range->size);
    VkDeviceSize grains = deg_lead(call, range->offset) / deg_types[buffer->dtype].size / buffer->grain;
    deg_facts(call, buffer->parameter)[DEG_OFFSET] = deg_whole((int64_t)grains);
    if (deg_overlap(*range, call->recorder->scratch)) deg_fail(task, DEG_ERROR_ARGUMENT, "`%s` overlaps the scratch", buffer->name);
    for (uint32_t before = 0; before < at; before++) {
      const deg_buffer_entry *other = &buffers[before];
      if (!(buffer->written || other->written) || !deg_overlap(*range, call->places[before].range)) continue;
      deg_fail(task, DEG_ERROR_ARGUMENT, "`%s` is written, so it should not overlap `%s`, but does",
               buffer->written ? buffer->name : other->name, buffer->written ? other->name : buffer->name);
    }
  }
}

// Scratch also holds an absent input, filled with its constant, and an output that is not wanted.
static deg_range deg_place_of(deg_call *call, uint32_t number) {
  const deg_buffer_entry *buffer = &deg_buffers[call->variant->buffers.first + number];
  deg_place *place = &call->places[number];
  if (place->placed) return place->range;
  double bytes = deg_bytes(call, buffer);
  if (!deg_reaches(call, buffer)) {
    deg_fail(call->scope.task, DEG_ERROR_LIMIT, "its scratch `%s` would have %s bytes, more than a binding reaches; split the call",
             buffer->name, deg_commas(call->scope.task, bytes));
  }
  deg_range range = {call->recorder->scratch.buffer, call->recorder->scratch.offset + call->scratch, (VkDeviceSize)bytes};
  call->scratch += deg_round_up(range.size, DEG_ALIGNMENT);
  place->placed = 1;
  place->filled = buffer->fill != DEG_NOTHING && range.size;
  return place->range = range;
}

static deg_access deg_access_of(deg_call *call, const deg_binding_entry *binding) {
  deg_access access = {deg_place_of(call, binding->buffer), binding->writable};
  deg_range *range = &access.range;
  VkDeviceSize lead = deg_lead(call, range->offset), size = range->size ? deg_round_up(lead + range->size, 16) : 0;
  VkDeviceSize skipped = (VkDeviceSize)binding->piece * deg_target.binding_bytes;
  int in_pieces = deg_buffers[call->variant->buffers.first + binding->buffer].pieces > 1;
  range->offset = range->offset - lead + skipped;
  range->size = size > skipped ? size - skipped : 0;
  if (in_pieces && range->size > deg_target.binding_bytes) range->size = deg_target.binding_bytes;
  return access;
}

static void deg_check_counts(deg_call *call, const deg_dispatch_entry *dispatch, double groups) {
  deg_scope *scope = &call->scope;
  const deg_context *context = call->recorder->context;
  int too_many = groups >= 2147483648.0;
  DEG_EACH(at, dispatch->counts) too_many |= deg_evaluate(scope, deg_operands[at]).real > DEG_LARGEST_SIZE;
  if (too_many) {
    deg_fail(scope->task, DEG_ERROR_LIMIT, "one pass has more rows than the limit of %s; split the call", deg_commas(scope->task, DEG_LARGEST_SIZE));
  }
  double iterations = context->loop_limit ? deg_evaluate(scope, dispatch->iterations).real : 0;
  if (iterations > context->loop_limit) {
    deg_fail(scope->task, DEG_ERROR_LIMIT, "a thread would loop about %s times, and %s has a limit of %s iterations; use smaller sizes, or a GPU",
             deg_commas(scope->task, iterations), context->properties.deviceName, deg_commas(scope->task, context->loop_limit));
  }
}

static void deg_add_launch(deg_call *call, const deg_dispatch_entry *dispatch, double groups) {
  deg_task *task = call->scope.task;
  deg_check_counts(call, dispatch, groups);
  deg_launch *launch = *call->last = DEG_BORROW(task, deg_launch, 1);
  call->last = &launch->next;
  launch->dispatch = dispatch;
  launch->words = DEG_BORROW(task, uint32_t, 2 + dispatch->words.count);
  launch->words[1] = (uint32_t)groups;
  DEG_EACH(at, dispatch->words) {
    launch->words[2 + at - dispatch->words.first] = deg_word(call->scope.slots[deg_words[at].slot], deg_words[at].is_real != 0);
  }
  launch->accesses = DEG_BORROW(task, deg_access, dispatch->bindings.count);
  DEG_EACH(at, dispatch->bindings) launch->accesses[at - dispatch->bindings.first] = deg_access_of(call, &deg_bindings[at]);
}

static void deg_walk(deg_call *call, deg_span steps) {
  DEG_EACH(at, steps) {
    const deg_step_entry *step = &deg_steps[at];
    double value = deg_evaluate(&call->scope, step->value).real;
    if (step->kind == DEG_DISPATCH && value > 0) deg_add_launch(call, &deg_dispatches[step->which], value);
    for (int64_t count = 0; step->kind == DEG_REPEAT && (double)count < value; count++) {
      call->scope.slots[step->which] = deg_whole(count);
      deg_walk(call, step->steps);
    }
    if (step->kind == DEG_BRANCH) deg_walk(call, step->steps);
    if (step->kind == DEG_CHOICE && value != 0) {
      deg_walk(call, step->steps);
      return;
    }
  }
}

static void deg_record(deg_call *call) {
  deg_recorder *recorder = call->recorder;
  deg_task *task = call->scope.task;
  if (call->scratch > recorder->scratch.size) {
    deg_fail(task, DEG_ERROR_SCRATCH, "it needs %s bytes of scratch, and has %s", deg_commas(task, (double)call->scratch),
             deg_commas(task, (double)recorder->scratch.size));
  }
  const deg_buffer_entry *buffers = &deg_buffers[call->variant->buffers.first];
  uint32_t count = call->variant->buffers.count, *patterns = DEG_BORROW(task, uint32_t, count);
  for (uint32_t at = 0; at < count; at++) {
    if (call->places[at].filled) patterns[at] = deg_pattern(deg_evaluate(&call->scope, buffers[at].fill), buffers[at].dtype);
  }
  for (deg_launch *launch = call->launches; launch; launch = launch->next) deg_prepare(task, recorder, launch);
  for (uint32_t at = 0; at < count; at++) {
    if (call->places[at].filled) deg_record_fill(recorder, call->places[at].range, patterns[at]);
  }
  for (deg_launch *launch = call->launches; launch; launch = launch->next) deg_record_launch(recorder, launch);
}

static void deg_carry_out(deg_task *task, void *data) {
  deg_call *call = (deg_call *)data;
  deg_recorder *recorder = call->recorder;
  if (!recorder || !call->arguments) deg_fail(task, DEG_ERROR_ARGUMENT, "the recorder or the arguments are null");
  if (!recorder->begun) deg_fail(task, DEG_ERROR_ARGUMENT, "the recorder has not been begun; call deg_begin first");
  call->scope.task = task;
  call->scope.slots = DEG_BORROW(task, deg_value, call->kernel->slots);
  deg_bind(call);
  call->variant = deg_choose(call);
  DEG_EACH(at, call->variant->types) call->scope.slots[deg_rules[at].slot] = deg_evaluate(&call->scope, deg_rules[at].value);
  deg_follow(&call->scope, call->variant->checks);
  deg_check_outputs(call);
  call->places = DEG_BORROW(task, deg_place, call->variant->buffers.count);
  deg_place_arguments(call);
  call->last = &call->launches;
  deg_walk(call, call->variant->steps);
  if (call->scratch > recorder->scratch_needed) recorder->scratch_needed = call->scratch;
  for (deg_launch *launch = call->launches; launch; launch = launch->next) {
    launch->pipeline = deg_pipeline(task, recorder->context, launch->dispatch);
  }
  if (recorder->commands) deg_record(call);
}

static deg_result deg_run(deg_recorder *recorder, uint32_t kernel, const void *arguments, deg_error *error) {
  deg_call call;
  memset(&call, 0, sizeof call);
  call.recorder = recorder;
  call.kernel = &deg_kernels[kernel];
  call.arguments = (const char *)arguments;
  return deg_attempt(call.kernel->name, error, deg_carry_out, &call);
}
