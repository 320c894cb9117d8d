// ---- Holds the driver to the layouts of cooperative matrices that the shaders were written for.
//
// Vulkan does not say which thread has which element, so a probe shows it. That needs a queue, and the caller's are
// not ours to use, so it runs on a device of its own.

typedef struct {
  VkDevice device;
  VkBuffer buffer;
  VkDeviceMemory memory;
  VkDescriptorSetLayout set_layout;
  VkPipelineLayout layout;
  VkDescriptorPool descriptors;
  VkDescriptorSet set;
  VkCommandPool pool;
  VkQueue queue;
  void *held;
} deg_bench;

static VkResult deg_open_bench(const deg_survey *survey, uint32_t family, deg_bench *bench) {
  deg_needs needs;
  deg_get_needs(&needs);
  float priority = 1;
  DEG_STRUCT(VkDeviceQueueCreateInfo, queue, VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO);
  queue.queueFamilyIndex = family;
  queue.queueCount = 1;
  queue.pQueuePriorities = &priority;
  DEG_STRUCT(VkDeviceCreateInfo, device, VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO);
  device.pNext = &needs.chain;
  device.queueCreateInfoCount = 1;
  device.pQueueCreateInfos = &queue;
  device.enabledExtensionCount = needs.extension_count;
  device.ppEnabledExtensionNames = needs.extensions;
  VkDevice made;
  DEG_TRY(vkCreateDevice(survey->physical, &device, NULL, &made));
  bench->device = made;
  vkGetDeviceQueue(made, family, 0, &bench->queue);
  DEG_STRUCT(VkCommandPoolCreateInfo, pool, VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO);
  pool.queueFamilyIndex = family;
  DEG_TRY(vkCreateCommandPool(made, &pool, NULL, &bench->pool));

  DEG_STRUCT(VkBufferCreateInfo, buffer, VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO);
  buffer.size = sizeof(float) * 3 * deg_target.exact_subgroup * DEG_PROBED_ELEMENTS;
  buffer.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;
  DEG_TRY(vkCreateBuffer(made, &buffer, NULL, &bench->buffer));
  DEG_TRY(deg_allocate_visible(made, &survey->context->memory, bench->buffer, &bench->memory));
  DEG_TRY(vkBindBufferMemory(made, bench->buffer, bench->memory, 0));
  DEG_TRY(vkMapMemory(made, bench->memory, 0, VK_WHOLE_SIZE, 0, &bench->held));

  VkDescriptorSetLayoutBinding binding = {1, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
  DEG_TRY(deg_make_layouts(made, &binding, 1, &bench->set_layout, &bench->layout));
  VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1};
  VkDescriptorPoolCreateInfo descriptors = {VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO, NULL, 0, 1, 1, &size};
  DEG_TRY(vkCreateDescriptorPool(made, &descriptors, NULL, &bench->descriptors));
  VkDescriptorSetAllocateInfo set = {VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, NULL, bench->descriptors, 1, &bench->set_layout};
  DEG_TRY(vkAllocateDescriptorSets(made, &set, &bench->set));
  VkDescriptorBufferInfo whole = {bench->buffer, 0, VK_WHOLE_SIZE};
  VkWriteDescriptorSet write = {VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, NULL, bench->set, 1, 0, 1, binding.descriptorType, NULL, &whole, NULL};
  vkUpdateDescriptorSets(made, 1, &write, 0, NULL);
  return VK_SUCCESS;
}

static void deg_close_bench(const deg_bench *bench) {
  if (!bench->device) return;
  vkDestroyCommandPool(bench->device, bench->pool, NULL);
  vkDestroyDescriptorPool(bench->device, bench->descriptors, NULL);
  vkDestroyPipelineLayout(bench->device, bench->layout, NULL);
  vkDestroyDescriptorSetLayout(bench->device, bench->set_layout, NULL);
  vkDestroyBuffer(bench->device, bench->buffer, NULL);
  vkFreeMemory(bench->device, bench->memory, NULL);
  vkDestroyDevice(bench->device, NULL);
}

static VkResult deg_run_probe(const deg_bench *bench, VkPipeline pipeline) {
  VkCommandBufferAllocateInfo wanted = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, bench->pool, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
  VkCommandBuffer commands;
  DEG_TRY(vkAllocateCommandBuffers(bench->device, &wanted, &commands));
  DEG_STRUCT(VkCommandBufferBeginInfo, begin, VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO);
  DEG_TRY(vkBeginCommandBuffer(commands, &begin));
  vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
  vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, bench->layout, 0, 1, &bench->set, 0, NULL);
  vkCmdDispatch(commands, 1, 1, 1);
  VkMemoryBarrier written = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT, VK_ACCESS_HOST_READ_BIT};
  vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &written, 0, NULL, 0, NULL);
  DEG_TRY(vkEndCommandBuffer(commands));
  DEG_STRUCT(VkSubmitInfo, submit, VK_STRUCTURE_TYPE_SUBMIT_INFO);
  submit.commandBufferCount = 1;
  submit.pCommandBuffers = &commands;
  DEG_TRY(vkQueueSubmit(bench->queue, 1, &submit, VK_NULL_HANDLE));
  return vkQueueWaitIdle(bench->queue);
}

static int deg_has_layout(const float *held, const deg_layout_entry *layout) {
  for (int side = 0; side < 3; side++) {
    for (uint32_t thread = 0; thread < deg_target.exact_subgroup; thread++) {
      int start = (int)(thread / layout->across * 16 + thread % layout->across * layout->vector);
      for (int at = 0; at < DEG_PROBED_ELEMENTS; at++) {
        int first = layout->firsts[side][at];
        if (*held++ != (float)(first < 0 ? -1 : start + first)) return 0;
      }
    }
  }
  return 1;
}

static void deg_check_layouts(const deg_survey *survey) {
  if (!deg_layouts->across) return;
  uint32_t count = 0, family = 0;
  vkGetPhysicalDeviceQueueFamilyProperties(survey->physical, &count, NULL);
  VkQueueFamilyProperties *families = DEG_BORROW(survey->task, VkQueueFamilyProperties, count);
  vkGetPhysicalDeviceQueueFamilyProperties(survey->physical, &count, families);
  while (family < count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) family++;
  if (family == count) deg_lacks(survey, "a queue for computing");
  deg_bench bench;
  memset(&bench, 0, sizeof bench);
  VkResult result = deg_open_bench(survey, family, &bench);
  int agrees = 1;
  for (const deg_layout_entry *layout = deg_layouts; layout->across && agrees && result == VK_SUCCESS; layout++) {
    VkPipeline pipeline = VK_NULL_HANDLE;
    result = deg_compile(survey->context, bench.device, bench.layout, layout->probe, deg_target.exact_subgroup, &pipeline);
    if (result == VK_SUCCESS) result = deg_run_probe(&bench, pipeline);
    if (result == VK_SUCCESS) agrees = deg_has_layout((const float *)bench.held, layout);
    vkDestroyPipeline(bench.device, pipeline, NULL);
  }
  deg_close_bench(&bench);
  deg_require(survey->task, result, "probe the layout of its matrices");
  if (!agrees) deg_lacks(survey, "that driver's layout of cooperative matrices");
}
