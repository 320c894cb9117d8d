// Calls the C host as commands on stdin say, on one buffer that the host can see. See c_driver.py.

#include <inttypes.h>
#include <sanitizer/lsan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "deg.h"

typedef struct {
  deg_result (*call)(deg_recorder *, const void *, deg_error *);
  size_t size, places[64];
} kernel;

#include "kernels.inc"

#define ENSURE(holds) ((holds) ? (void)0 : (void)(fprintf(stderr, "driver.c:%d: %s\n", __LINE__, #holds), exit(2)))
#define VK(call) ENSURE((call) == VK_SUCCESS)

static VkInstance instance;
static VkPhysicalDevice physical;
static VkDevice device;
static VkQueue queue;
static VkBuffer buffer;
static VkDeviceMemory memory;
static VkCommandPool pool;
static VkCommandBuffer commands;
static char *bytes;
static deg_error error;

static VKAPI_ATTR VkBool32 VKAPI_CALL heard(VkDebugUtilsMessageSeverityFlagBitsEXT severity, VkDebugUtilsMessageTypeFlagsEXT kind,
                                            const VkDebugUtilsMessengerCallbackDataEXT *data, void *user) {
  (void)severity, (void)kind, (void)user;
  fprintf(stderr, "%s\n", data->pMessage);
  _Exit(3);
}

static int64_t number(void) {
  int64_t value;
  ENSURE(scanf("%" SCNd64, &value) == 1);
  return value;
}

static void receive(void *data, size_t size) { ENSURE(getchar() == '\n' && fread(data, 1, size, stdin) == size); }

static void reply(deg_result result, uint64_t count) {
  const char *message = result ? error.message : "";
  printf("%d %" PRIu64 " %zu\n%s", (int)result, count, strlen(message), message);
}

static VkDebugUtilsMessengerEXT open_instance(int validate) {
  const char *layer = "VK_LAYER_KHRONOS_validation", *extensions[] = {"VK_EXT_debug_utils", "VK_EXT_validation_features"};
  VkValidationFeatureEnableEXT hazards = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT;
  VkValidationFeaturesEXT features = {VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT, NULL, 1, &hazards, 0, NULL};
  deg_needs needs;
  deg_get_needs(&needs);
  VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = needs.api_version};
  VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, validate ? &features : NULL, 0, &application, validate, &layer, 1 + validate, extensions};
  VK(vkCreateInstance(&info, NULL, &instance));
  VkDebugUtilsMessengerCreateInfoEXT listener = {VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT, NULL, 0,
    VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT, VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT, heard, NULL};
  VkDebugUtilsMessengerEXT messenger;
  VK(((PFN_vkCreateDebugUtilsMessengerEXT)vkGetInstanceProcAddr(instance, "vkCreateDebugUtilsMessengerEXT"))(instance, &listener, NULL, &messenger));
  return messenger;
}

static void find_device(const char *name) {
  VkPhysicalDevice all[16];
  uint32_t count = 16;
  VK(vkEnumeratePhysicalDevices(instance, &count, all));
  while (count--) {
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(all[count], &properties);
    if (!strcmp(properties.deviceName, name)) physical = all[count];
  }
  ENSURE(physical);
}

static void open_device(VkDeviceSize size) {
  deg_needs needs;
  deg_get_needs(&needs);
  float priority = 1;
  VkDeviceQueueCreateInfo family = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, NULL, 0, 0, 1, &priority};
  VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &needs.chain, 0, 1, &family, 0, NULL, needs.extension_count, needs.extensions, NULL};
  VK(vkCreateDevice(physical, &info, NULL, &device));
  vkGetDeviceQueue(device, 0, 0, &queue);
  VkBufferCreateInfo shape = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = size, .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  VK(vkCreateBuffer(device, &shape, NULL, &buffer));
  VkMemoryRequirements wanted;
  VkPhysicalDeviceMemoryProperties offered;
  vkGetBufferMemoryRequirements(device, buffer, &wanted);
  vkGetPhysicalDeviceMemoryProperties(physical, &offered);
  uint32_t type = 0, visible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  while (!(wanted.memoryTypeBits >> type & 1) || (offered.memoryTypes[type].propertyFlags & visible) != visible) type++;
  VK(vkAllocateMemory(device, &(VkMemoryAllocateInfo){VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, NULL, wanted.size, type}, NULL, &memory));
  VK(vkBindBufferMemory(device, buffer, memory, 0));
  VK(vkMapMemory(device, memory, 0, size, 0, (void **)&bytes));
  VK(vkCreateCommandPool(device, &(VkCommandPoolCreateInfo){.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO}, NULL, &pool));
  VkCommandBufferAllocateInfo one = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, pool, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
  VK(vkAllocateCommandBuffers(device, &one, &commands));
}

static deg_range range(void) {
  deg_range found;
  found.buffer = number() ? buffer : VK_NULL_HANDLE;
  found.offset = (VkDeviceSize)number();
  found.size = (VkDeviceSize)number();
  return found;
}

static void begin(deg_recorder *recorder) {
  int records = (int)number();
  VK(vkResetCommandPool(device, pool, 0));
  VK(vkBeginCommandBuffer(commands, &(VkCommandBufferBeginInfo){.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO}));
  reply(deg_begin(recorder, records ? commands : VK_NULL_HANDLE, range(), &error), 0);
}

static void call(deg_recorder *recorder) {
  const kernel *chosen = &kernels[number()];
  char *arguments = calloc(1, chosen->size), kind, formats[64][64];
  for (int64_t count = number(); count--;) {
    void *place = arguments + chosen->places[number()];
    double real;
    ENSURE(scanf(" %c", &kind) == 1);
    if (kind == 'i') *(deg_int *)place = deg_int_of(number());
    if (kind == 'd') *(deg_dtype *)place = (deg_dtype)number();
    if (kind == 'r' && scanf("%lf", &real)) *(deg_real *)place = deg_real_of(real);
    if (kind != 't') continue;
    deg_tensor *tensor = place;
    tensor->memory = range();
    tensor->dtype = (deg_dtype)number();
    ENSURE(scanf("%63s", formats[count]) == 1);
    tensor->format = strcmp(formats[count], "-") ? formats[count] : NULL;
    tensor->rank = (uint32_t)number();
    for (uint32_t axis = 0; axis < tensor->rank; axis++) tensor->shape[axis % DEG_MAX_RANK] = number();
  }
  deg_result result = chosen->call(recorder, arguments, &error);
  reply(result, deg_scratch_needed(recorder));
  free(arguments);
}

static void submit(void) {
  VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT, VK_ACCESS_HOST_READ_BIT};
  vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier, 0, NULL, 0, NULL);
  VK(vkEndCommandBuffer(commands));
  VK(vkQueueSubmit(queue, 1, &(VkSubmitInfo){.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands}, VK_NULL_HANDLE));
  VK(vkQueueWaitIdle(queue));
  reply(DEG_OK, 0);
}

// The arrays have just the sizes that the host names, so that a byte too many is seen.
static void pack(void) {
  char format[64];
  ENSURE(scanf("%63s", format) == 1);
  int64_t width = number(), rows = number(), offset = number(), size = number();
  size_t from = 0, to = 0;
  void *blocks = malloc(size);
  receive(blocks, size);
  deg_result result = deg_row_bytes(format, width, &from, &to, &error);
  void *packed = malloc(rows * to);
  ENSURE(result || from * rows == (size_t)size);
  ENSURE(deg_pack(format, width, rows, blocks, packed, &error) == result);
  memcpy(bytes + offset, packed, rows * to);
  reply(result, rows * to);
  free(blocks);
  free(packed);
}

static void serve(void) {
  deg_context *context;
  deg_recorder *recorder;
  ENSURE(!deg_create(instance, physical, device, VK_NULL_HANDLE, &context, &error));
  ENSURE(!deg_create_recorder(context, &recorder, &error));
  for (char word[16]; !fflush(stdout) && scanf("%15s", word) == 1;) {
    if (!strcmp(word, "begin")) begin(recorder);
    else if (!strcmp(word, "call")) call(recorder);
    else if (!strcmp(word, "submit")) submit();
    else if (!strcmp(word, "pack")) pack();
    else {
      int64_t offset = number(), size = number();
      if (!strcmp(word, "put")) receive(bytes + offset, size);
      reply(DEG_OK, 0);
      if (!strcmp(word, "get")) fwrite(bytes + offset, 1, size, stdout);
    }
  }
  deg_destroy_recorder(recorder);
  deg_destroy(context);
}

int main(int count, char **words) {
  ENSURE(count == 4);
  VkDebugUtilsMessengerEXT messenger = open_instance(atoi(words[3]));
  find_device(words[1]);
  deg_result result = deg_check_device(instance, physical, &error);
  reply(result, 0);
  if (result == DEG_OK) {
    open_device(strtoull(words[2], NULL, 10));
    serve();
    vkDestroyCommandPool(device, pool, NULL);
    vkDestroyBuffer(device, buffer, NULL);
    vkFreeMemory(device, memory, NULL);
    vkDestroyDevice(device, NULL);
  }
#ifdef __SANITIZE_ADDRESS__
  __lsan_do_leak_check(); // now, since what a driver holds is lost as it is unloaded
#endif
  ((PFN_vkDestroyDebugUtilsMessengerEXT)vkGetInstanceProcAddr(instance, "vkDestroyDebugUtilsMessengerEXT"))(instance, messenger, NULL);
  vkDestroyInstance(instance, NULL);
  return 0;
}
