// Runs one kernel through the C host. An engine has its own of all that `open_device` and `make_buffer` make.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "deg.h"

static deg_error error;

static void fail(const char *why) {
  fprintf(stderr, "%s\n", why);
  exit(1);
}

#define VK(call) ((call) < 0 ? fail(#call " failed") : (void)0)
#define DEG(call) ((call) != DEG_OK ? fail(error.message) : (void)0)

static VkInstance instance;
static VkPhysicalDevice physical;
static VkDevice device;
static uint32_t family;

// The first device that suits the build, with what the build needs.
static void open_device(void) {
  deg_needs needs;
  deg_get_needs(&needs);
  VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = needs.api_version};
  VkInstanceCreateInfo instance_info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  VK(vkCreateInstance(&instance_info, NULL, &instance));

  VkPhysicalDevice all[16];
  uint32_t count = 16;
  VK(vkEnumeratePhysicalDevices(instance, &count, all));
  for (uint32_t at = 0; at < count && !physical; at++) {
    if (deg_check_device(instance, all[at], &error) == DEG_OK) physical = all[at];
  }
  if (!physical) fail(count ? error.message : "Vulkan lists no device");

  VkQueueFamilyProperties families[16];
  count = 16;
  vkGetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
  while (family + 1 < count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) family++;
  float priority = 1;
  VkDeviceQueueCreateInfo queue_info = {
      .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueFamilyIndex = family, .queueCount = 1, .pQueuePriorities = &priority};
  VkDeviceCreateInfo device_info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                    .pNext = &needs.chain,
                                    .queueCreateInfoCount = 1,
                                    .pQueueCreateInfos = &queue_info,
                                    .enabledExtensionCount = needs.extension_count,
                                    .ppEnabledExtensionNames = needs.extensions};
  VK(vkCreateDevice(physical, &device_info, NULL, &device));
}

// In memory that the host can see, for brevity. The device's own is much faster.
static void *make_buffer(VkDeviceSize size, VkBuffer *buffer, VkDeviceMemory *memory) {
  VkBufferUsageFlags usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = size, .usage = usage};
  VK(vkCreateBuffer(device, &info, NULL, buffer));
  VkMemoryRequirements wanted;
  VkPhysicalDeviceMemoryProperties offered;
  vkGetBufferMemoryRequirements(device, *buffer, &wanted);
  vkGetPhysicalDeviceMemoryProperties(physical, &offered);
  uint32_t type = 0, visible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  while (!(wanted.memoryTypeBits >> type & 1) || (offered.memoryTypes[type].propertyFlags & visible) != visible) type++;
  VkMemoryAllocateInfo allocation = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, .allocationSize = wanted.size, .memoryTypeIndex = type};
  void *mapped;
  VK(vkAllocateMemory(device, &allocation, NULL, memory));
  VK(vkBindBufferMemory(device, *buffer, *memory, 0));
  VK(vkMapMemory(device, *memory, 0, size, 0, &mapped));
  return mapped;
}

static void submit_and_wait(VkCommandBuffer commands) {
  VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT, VK_ACCESS_HOST_READ_BIT};
  vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier, 0, NULL, 0, NULL);
  VK(vkEndCommandBuffer(commands));
  VkQueue queue;
  vkGetDeviceQueue(device, family, 0, &queue);
  VkSubmitInfo submission = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
  VK(vkQueueSubmit(queue, 1, &submission, VK_NULL_HANDLE));
  VK(vkQueueWaitIdle(queue));
}

int main(void) {
  open_device();
  deg_context *context;
  deg_recorder *recorder;
  DEG(deg_create(instance, physical, device, VK_NULL_HANDLE, &context, &error));
  DEG(deg_create_recorder(context, &recorder, &error));

  // With no command buffer, a call checks its arguments and counts its scratch. `w` is left out.
  deg_tensor rows = {.dtype = DEG_F32, .rank = 2, .shape = {2, 4}};
  deg_args_normalise args = {.x = rows, .y = rows, .eps = deg_real_of(1e-5)};
  DEG(deg_begin(recorder, VK_NULL_HANDLE, (deg_range){0}, &error));
  DEG(deg_ops_normalise(recorder, &args, &error));
  VkDeviceSize scratch = deg_scratch_needed(recorder);

  const float x[8] = {1, 2, 3, 4, -2, 2, -2, 2};
  VkBuffer buffer;
  VkDeviceMemory memory;
  float *mapped = make_buffer(256 + scratch, &buffer, &memory);
  memcpy(mapped, x, sizeof x);
  args.x.memory = (deg_range){buffer, 0, sizeof x};
  args.y.memory = (deg_range){buffer, sizeof x, sizeof x};

  VkCommandPool pool;
  VkCommandBuffer commands;
  VkCommandPoolCreateInfo pool_info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = family};
  VK(vkCreateCommandPool(device, &pool_info, NULL, &pool));
  VkCommandBufferAllocateInfo one = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = pool, .commandBufferCount = 1};
  VK(vkAllocateCommandBuffers(device, &one, &commands));
  VK(vkBeginCommandBuffer(commands, &(VkCommandBufferBeginInfo){.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO}));

  DEG(deg_begin(recorder, commands, (deg_range){buffer, 256, scratch}, &error));
  DEG(deg_ops_normalise(recorder, &args, &error));
  submit_and_wait(commands);
  for (int at = 8; at < 16; at++) printf("%.3f%s", mapped[at], at < 15 ? " " : "\n");

  vkDestroyCommandPool(device, pool, NULL);
  deg_destroy_recorder(recorder);
  deg_destroy(context);
  vkDestroyBuffer(device, buffer, NULL);
  vkFreeMemory(device, memory, NULL);
  vkDestroyDevice(device, NULL);
  vkDestroyInstance(instance, NULL);
  return 0;
}
