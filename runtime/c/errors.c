// ---- Failing. Whatever a public function allocates on the way is freed as it ends, however it ends.

typedef union deg_chunk {
  union deg_chunk *next;
  double aligned;
} deg_chunk;

typedef struct {
  jmp_buf exit;
  const char *subject;
  deg_error *error;
  deg_result result;
  deg_chunk *chunks;
} deg_task;

static void deg_fail(deg_task *task, deg_result result, const char *form, ...) {
  if (task->error) {
    char *message = task->error->message;
    size_t room = sizeof task->error->message;
    size_t used = (size_t)snprintf(message, room, "%.200s: ", task->subject);
    va_list facts;
    va_start(facts, form);
    vsnprintf(message + used, room - used, form, facts);
    va_end(facts);
  }
  task->result = result;
  longjmp(task->exit, 1);
}

static void deg_require(deg_task *task, VkResult result, const char *doing) {
  if (result < 0) deg_fail(task, DEG_ERROR_VULKAN, "Vulkan failed to %s: VkResult %d", doing, (int)result);
}

// Zeros that outlive the task.
static void *deg_keep(deg_task *task, size_t bytes) {
  void *memory = calloc(1, bytes);
  if (!memory) deg_fail(task, DEG_ERROR_MEMORY, "the host ran out of memory");
  return memory;
}

#define DEG_BORROW(task, type, count) ((type *)deg_borrow(task, sizeof(type) * (count)))

static void *deg_borrow(deg_task *task, size_t bytes) {
  deg_chunk *chunk = (deg_chunk *)deg_keep(task, sizeof(deg_chunk) + bytes);
  chunk->next = task->chunks;
  task->chunks = chunk;
  return chunk + 1;
}

static const char *deg_print(deg_task *task, const char *form, ...) {
  va_list facts;
  va_start(facts, form);
  size_t room = (size_t)vsnprintf(NULL, 0, form, facts) + 1;
  va_end(facts);
  char *text = DEG_BORROW(task, char, room);
  va_start(facts, form);
  vsnprintf(text, room, form, facts);
  va_end(facts);
  return text;
}

typedef void deg_work(deg_task *task, void *data);

// The task is the caller's, since longjmp may spoil the variables of the function that called setjmp.
static void deg_guarded(deg_task *task, deg_work *work, void *data) {
  if (!setjmp(task->exit)) work(task, data);
}

static deg_result deg_attempt(const char *subject, deg_error *error, deg_work *work, void *data) {
  deg_task task;
  task.subject = subject;
  task.error = error;
  task.result = DEG_OK;
  task.chunks = NULL;
  deg_guarded(&task, work, data);
  while (task.chunks) {
    deg_chunk *next = task.chunks->next;
    free(task.chunks);
    task.chunks = next;
  }
  return task.result;
}

static deg_result deg_refuse(deg_error *error, deg_result result, const char *form, ...) {
  va_list facts;
  va_start(facts, form);
  if (error) vsnprintf(error->message, sizeof error->message, form, facts);
  va_end(facts);
  return result;
}
