// ---- A device's pipelines, and the plainest of Vulkan's objects.

struct deg_context {
  VkDevice device;
  VkPipelineCache cache;
  VkPhysicalDeviceProperties properties;
  VkPhysicalDeviceMemoryProperties memory;
  uint32_t subgroup; // the least size that one can have, or 0 without shuffles
  int can_require_subgroup;
  uint32_t loop_limit;
  VkDescriptorSetLayout set_layouts[DEG_MOST_BINDINGS + 1]; // by the count of storage buffers
  VkPipelineLayout layouts[DEG_MOST_BINDINGS + 1];
  VkPipeline pipelines[DEG_SHADERS + 1];
};

// Declares one of Vulkan's structs, with all but its type zero.
#define DEG_STRUCT(type, name, tag) \
  type name;                        \
  memset(&name, 0, sizeof name);    \
  name.sType = (VkStructureType)(tag)

#define DEG_TRY(call)                             \
  do {                                            \
    VkResult result_ = (call);                    \
    if (result_ != VK_SUCCESS) return result_;    \
  } while (0)

// Memory that the host can write: the device's own if it has room, since a shader reads that sooner.
static VkResult deg_allocate_visible(VkDevice device, const VkPhysicalDeviceMemoryProperties *kinds, VkBuffer buffer, VkDeviceMemory *made) {
  VkMemoryRequirements needs;
  vkGetBufferMemoryRequirements(device, buffer, &needs);
  DEG_STRUCT(VkMemoryAllocateInfo, info, VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO);
  info.allocationSize = needs.size;
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (int local = 1; local >= 0; local--) {
    VkMemoryPropertyFlags wanted = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    if (local) wanted |= VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    for (uint32_t type = 0; type < kinds->memoryTypeCount; type++) {
      if (!(needs.memoryTypeBits >> type & 1) || (kinds->memoryTypes[type].propertyFlags & wanted) != wanted) continue;
      VkDeviceMemory memory;
      info.memoryTypeIndex = type;
      if ((result = vkAllocateMemory(device, &info, NULL, &memory)) < 0) continue;
      *made = memory;
      return result;
    }
  }
  return result;
}

static VkResult deg_make_layouts(VkDevice device, const VkDescriptorSetLayoutBinding *bindings, uint32_t count,
                                 VkDescriptorSetLayout *set_layout, VkPipelineLayout *layout) {
  VkDescriptorSetLayoutCreateInfo set_info = {VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, NULL, 0, count, bindings};
  VkDescriptorSetLayout set_made;
  if (!*set_layout) {
    DEG_TRY(vkCreateDescriptorSetLayout(device, &set_info, NULL, &set_made));
    *set_layout = set_made;
  }
  VkPipelineLayoutCreateInfo info = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, NULL, 0, 1, set_layout, 0, NULL};
  VkPipelineLayout made;
  DEG_TRY(vkCreatePipelineLayout(device, &info, NULL, &made));
  *layout = made;
  return VK_SUCCESS;
}

static VkPipelineLayout deg_layout(deg_task *task, deg_context *context, uint32_t buffers) {
  if (context->layouts[buffers]) return context->layouts[buffers];
  VkDescriptorSetLayoutBinding *bindings = DEG_BORROW(task, VkDescriptorSetLayoutBinding, buffers + 1);
  for (uint32_t at = 0; at <= buffers; at++) {
    bindings[at].binding = at;
    bindings[at].descriptorType = at ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER;
    bindings[at].descriptorCount = 1;
    bindings[at].stageFlags = VK_SHADER_STAGE_COMPUTE_BIT;
  }
  VkPipelineLayout *layout = &context->layouts[buffers];
  deg_require(task, deg_make_layouts(context->device, bindings, buffers + 1, &context->set_layouts[buffers], layout), "make a layout");
  return *layout;
}

static VkResult deg_compile(const deg_context *context, VkDevice device, VkPipelineLayout layout, uint32_t shader,
                            uint32_t exact_subgroup, VkPipeline *pipeline) {
  DEG_STRUCT(VkPipelineShaderStageRequiredSubgroupSizeCreateInfo, size, VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
  size.requiredSubgroupSize = exact_subgroup;
  DEG_STRUCT(VkComputePipelineCreateInfo, info, VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO);
  info.layout = layout;
  info.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
  info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
  info.stage.pName = "main";
  if (exact_subgroup) info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  if (exact_subgroup && context->can_require_subgroup) info.stage.pNext = &size;
  DEG_STRUCT(VkShaderModuleCreateInfo, code, VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO);
  code.codeSize = deg_shader(shader).bytes;
  code.pCode = deg_shader(shader).words;
  DEG_TRY(vkCreateShaderModule(device, &code, NULL, &info.stage.module));
  VkResult result = vkCreateComputePipelines(device, context->cache, 1, &info, NULL, pipeline);
  vkDestroyShaderModule(device, info.stage.module, NULL);
  return result;
}

// For the form of a dispatch's shader that suits the device's subgroups. All its forms give the same bits.
static VkPipeline deg_pipeline(deg_task *task, deg_context *context, const deg_dispatch_entry *dispatch) {
  uint32_t shader = deg_forms[dispatch->forms.first].shader;
  DEG_EACH(at, dispatch->forms) {
    if (deg_forms[at].subgroup <= context->subgroup) shader = deg_forms[at].shader;
  }
  if (context->pipelines[shader]) return context->pipelines[shader];
  VkPipelineLayout layout = deg_layout(task, context, dispatch->bindings.count);
  VkResult result = deg_compile(context, context->device, layout, shader, dispatch->exact_subgroup, &context->pipelines[shader]);
  deg_require(task, result, deg_print(task, "compile %s", deg_shader(shader).name));
  return context->pipelines[shader];
}
