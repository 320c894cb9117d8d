typedef enum deg_result {
  DEG_OK,
  DEG_ERROR_ARGUMENT,  // a wrong shape, type, value or range of memory
  DEG_ERROR_NOT_BUILT, // no variant fits the call; the message has the command that builds one
  DEG_ERROR_SCRATCH,   // the scratch given to deg_begin is too small
  DEG_ERROR_LIMIT,     // the call is too large for the device
  DEG_ERROR_DEVICE,    // the device is not the build's target, or lacks something
  DEG_ERROR_VULKAN,    // a call to Vulkan failed
  DEG_ERROR_MEMORY     // malloc failed
} deg_result;

// A function that fails writes the cause here, unless it is given NULL, and has recorded nothing.
typedef struct deg_error {
  char message[1024];
} deg_error;

// Bytes of a buffer that has VK_BUFFER_USAGE_STORAGE_BUFFER_BIT. The size cannot be VK_WHOLE_SIZE.
typedef struct deg_range {
  VkBuffer buffer;
  VkDeviceSize offset, size;
} deg_range;

#define DEG_MAX_RANK 8

// A dense tensor, in row-major order. One that is all zeros is absent.
// Kernels access up to 16 bytes at once, so its memory should start on a multiple of 16, and reach one.
typedef struct deg_tensor {
  deg_range memory;
  deg_dtype dtype;
  uint32_t rank;
  int64_t shape[DEG_MAX_RANK];
  // In place of a dtype, the format of rows that deg_pack has laid out. The shape then counts values.
  const char *format;
} deg_tensor;

// Scalars. One that is all zeros takes the spec's default. A truth value is a deg_int of 0 or 1.
typedef struct deg_real {
  int32_t given;
  double value;
} deg_real;

typedef struct deg_int {
  int32_t given;
  int64_t value;
} deg_int;

deg_real deg_real_of(double value);
deg_int deg_int_of(int64_t value);

// What the instance and the device must be created with.
typedef struct deg_needs {
  uint32_t api_version;
  uint32_t extension_count;
  const char *const *extensions;
  // The features by name, for an application that has a chain of its own.
  uint32_t feature_count;
  const char *const *features;
  // The same as a chain for VkDeviceCreateInfo's pNext. It points into `links`, so the struct may not be moved.
  VkPhysicalDeviceFeatures2 chain;
  struct deg_link {
    VkStructureType sType;
    void *pNext;
    VkBool32 flags[4];
  } links[8];
} deg_needs;

void deg_get_needs(deg_needs *needs);

// Whether a device is the build's target, and offers all that it needs.
deg_result deg_check_device(VkInstance instance, VkPhysicalDevice physical, deg_error *error);

// The pipelines of this build on one device, each compiled on its first use.
// A context and its recorders are for one thread at a time.
typedef struct deg_context deg_context;

// `cache` may be VK_NULL_HANDLE. Destroy a context after its recorders, once the device has finished their work.
deg_result deg_create(VkInstance instance, VkPhysicalDevice physical, VkDevice device, VkPipelineCache cache,
                      deg_context **context, deg_error *error);
void deg_destroy(deg_context *context);

// The descriptors and uniforms of one command buffer.
typedef struct deg_recorder deg_recorder;

deg_result deg_create_recorder(deg_context *context, deg_recorder **recorder, deg_error *error);
void deg_destroy_recorder(deg_recorder *recorder);

// Sends the next calls to a command buffer that has been begun. What the recorder held before must have finished, and
// cannot be submitted again. `scratch` starts on a multiple of 256, and also has VK_BUFFER_USAGE_TRANSFER_DST_BIT.
//
// The first call waits for all earlier writes, and later calls wait for those calls on which they depend. Any other
// command of yours needs a barrier of yours with the compute stage. Calls change the bound compute pipeline and set 0.
//
// With VK_NULL_HANDLE for `commands`, calls record nothing, and their tensors need no memory. They check their
// arguments, compile their pipelines and count their scratch.
deg_result deg_begin(deg_recorder *recorder, VkCommandBuffer commands, deg_range scratch, deg_error *error);

// The most bytes of scratch that any call since deg_begin has needed.
VkDeviceSize deg_scratch_needed(const deg_recorder *recorder);

// The bytes of one row of `width` values: as blocks, the way GGUF stores them, and as deg_pack lays them out.
deg_result deg_row_bytes(const char *format, int64_t width, size_t *blocks, size_t *packed, deg_error *error);

// Lays rows of blocks out for the kernels, on the CPU. The two arrays may not overlap.
deg_result deg_pack(const char *format, int64_t width, size_t rows, const void *blocks, void *packed, deg_error *error);
