// ---- Records dispatches, with a barrier only where one depends on an earlier one.

enum { DEG_PAGE_DISPATCHES = 512, DEG_MOST_ACCESSES = 256, DEG_ALIGNMENT = 256 };

// Descriptors and uniforms for some dispatches. A binding cannot be empty, so one more place in its buffer stands in.
typedef struct deg_page {
  struct deg_page *next;
  VkDescriptorPool pool;
  VkBuffer buffer;
  VkDeviceMemory memory;
  void *mapped;
  uint32_t used;
} deg_page;

typedef struct {
  deg_range range;
  uint32_t writes;
} deg_access;

struct deg_recorder {
  deg_context *context;
  VkCommandBuffer commands;
  deg_range scratch;
  VkDeviceSize scratch_needed;
  deg_page *pages, *page;
  int begun, has_waited;
  deg_access accesses[DEG_MOST_ACCESSES]; // since the last barrier
  uint32_t access_count;
};

typedef struct deg_launch {
  struct deg_launch *next;
  const deg_dispatch_entry *dispatch;
  VkPipeline pipeline;
  VkDescriptorSet set;
  uint32_t *words; // the range of its workgroups, then its parameters
  deg_access *accesses;
} deg_launch;

static VkDeviceSize deg_round_up(VkDeviceSize size, VkDeviceSize step) { return (size + step - 1) / step * step; }

static int deg_overlap(deg_range a, deg_range b) {
  return a.size && b.size && a.buffer == b.buffer && a.offset < b.offset + b.size && b.offset < a.offset + a.size;
}

static void deg_destroy_page(VkDevice device, deg_page *page) {
  vkDestroyDescriptorPool(device, page->pool, NULL);
  vkDestroyBuffer(device, page->buffer, NULL);
  vkFreeMemory(device, page->memory, NULL);
  free(page);
}

deg_result deg_create_recorder(deg_context *context, deg_recorder **recorder, deg_error *error) {
  if (recorder) *recorder = NULL;
  if (!context || !recorder) return deg_refuse(error, DEG_ERROR_ARGUMENT, "deg_create_recorder: an argument is null");
  *recorder = (deg_recorder *)calloc(1, sizeof(deg_recorder));
  if (!*recorder) return deg_refuse(error, DEG_ERROR_MEMORY, "deg_create_recorder: the host ran out of memory");
  (*recorder)->context = context;
  return DEG_OK;
}

void deg_destroy_recorder(deg_recorder *recorder) {
  while (recorder && recorder->pages) {
    deg_page *next = recorder->pages->next;
    deg_destroy_page(recorder->context->device, recorder->pages);
    recorder->pages = next;
  }
  free(recorder);
}

static int deg_is_range(deg_range range) { return range.size < (VkDeviceSize)1 << 62 && range.offset < (VkDeviceSize)1 << 62; }

deg_result deg_begin(deg_recorder *recorder, VkCommandBuffer commands, deg_range scratch, deg_error *error) {
  if (!recorder) return deg_refuse(error, DEG_ERROR_ARGUMENT, "deg_begin: the recorder is null");
  if (scratch.offset % DEG_ALIGNMENT || !deg_is_range(scratch) || (scratch.size && !scratch.buffer)) {
    return deg_refuse(error, DEG_ERROR_ARGUMENT, "deg_begin: scratch needs a buffer, an offset that is a multiple of 256, and a size in bytes");
  }
  for (deg_page *page = recorder->pages; page && page->used; page = page->next) {
    vkResetDescriptorPool(recorder->context->device, page->pool, 0);
    page->used = 0;
  }
  recorder->commands = commands;
  recorder->scratch = scratch;
  recorder->scratch_needed = 0;
  recorder->page = recorder->pages;
  recorder->begun = 1;
  recorder->has_waited = 0;
  return DEG_OK;
}

VkDeviceSize deg_scratch_needed(const deg_recorder *recorder) { return recorder ? recorder->scratch_needed : 0; }

static VkDeviceSize deg_uniform_stride(void) { return deg_round_up(4 * DEG_MOST_WORDS, DEG_ALIGNMENT); }

static VkResult deg_fill_page(const deg_context *context, deg_page *page) {
  VkDescriptorPoolSize sizes[2] = {{VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, DEG_PAGE_DISPATCHES},
                                   {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, DEG_PAGE_DISPATCHES * DEG_MOST_BINDINGS}};
  DEG_STRUCT(VkDescriptorPoolCreateInfo, pool_info, VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO);
  pool_info.maxSets = DEG_PAGE_DISPATCHES;
  pool_info.poolSizeCount = 2;
  pool_info.pPoolSizes = sizes;
  DEG_STRUCT(VkBufferCreateInfo, buffer_info, VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO);
  buffer_info.size = (DEG_PAGE_DISPATCHES + 1) * deg_uniform_stride();
  buffer_info.usage = VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;
  VkDescriptorPool pool;
  VkBuffer buffer;
  VkResult result;
  if ((result = vkCreateDescriptorPool(context->device, &pool_info, NULL, &pool)) < 0) return result;
  page->pool = pool;
  if ((result = vkCreateBuffer(context->device, &buffer_info, NULL, &buffer)) < 0) return result;
  page->buffer = buffer;
  if ((result = deg_allocate_visible(context->device, &context->memory, buffer, &page->memory)) < 0) return result;
  if ((result = vkBindBufferMemory(context->device, buffer, page->memory, 0)) < 0) return result;
  return vkMapMemory(context->device, page->memory, 0, VK_WHOLE_SIZE, 0, &page->mapped);
}

static deg_page *deg_page_with_room(deg_task *task, deg_recorder *recorder) {
  if (recorder->page && recorder->page->used < DEG_PAGE_DISPATCHES) return recorder->page;
  deg_page **next = recorder->page ? &recorder->page->next : &recorder->pages;
  if (!*next) {
    deg_page *page = (deg_page *)deg_keep(task, sizeof(deg_page));
    VkResult result = deg_fill_page(recorder->context, page);
    if (result < 0) deg_destroy_page(recorder->context->device, page);
    deg_require(task, result, "allocate descriptors and uniforms");
    *next = page;
  }
  return recorder->page = *next;
}

// All of a launch that can fail, so that a call is recorded whole or not at all.
static void deg_prepare(deg_task *task, deg_recorder *recorder, deg_launch *launch) {
  const deg_context *context = recorder->context;
  deg_page *page = deg_page_with_room(task, recorder);
  uint32_t buffers = launch->dispatch->bindings.count, words = 2 + launch->dispatch->words.count;
  DEG_STRUCT(VkDescriptorSetAllocateInfo, info, VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO);
  info.descriptorPool = page->pool;
  info.descriptorSetCount = 1;
  info.pSetLayouts = &context->set_layouts[buffers];
  deg_require(task, vkAllocateDescriptorSets(context->device, &info, &launch->set), "allocate descriptors");
  deg_range uniform = {page->buffer, ++page->used * deg_uniform_stride(), deg_round_up(4 * words, 16)};
  deg_range stand_in = {page->buffer, 0, 16};
  memcpy((char *)page->mapped + uniform.offset, launch->words, 4 * words);
  VkDescriptorBufferInfo spans[DEG_MOST_BINDINGS + 1];
  VkWriteDescriptorSet writes[DEG_MOST_BINDINGS + 1];
  memset(writes, 0, sizeof writes);
  for (uint32_t at = 0; at <= buffers; at++) {
    deg_range *range = at ? &launch->accesses[at - 1].range : &uniform;
    if (!range->size) *range = stand_in;
    spans[at].buffer = range->buffer;
    spans[at].offset = range->offset;
    spans[at].range = range->size;
    writes[at].sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET;
    writes[at].dstSet = launch->set;
    writes[at].dstBinding = at;
    writes[at].descriptorCount = 1;
    writes[at].descriptorType = at ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER;
    writes[at].pBufferInfo = &spans[at];
  }
  vkUpdateDescriptorSets(context->device, buffers + 1, writes, 0, NULL);
}

// Shaders wait for shaders, or else everything for everything.
static void deg_barrier(deg_recorder *recorder, int only_shaders) {
  VkPipelineStageFlags stage = only_shaders ? VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT : VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  DEG_STRUCT(VkMemoryBarrier, barrier, VK_STRUCTURE_TYPE_MEMORY_BARRIER);
  barrier.srcAccessMask = only_shaders ? VK_ACCESS_SHADER_WRITE_BIT : VK_ACCESS_MEMORY_WRITE_BIT;
  barrier.dstAccessMask = barrier.srcAccessMask | (only_shaders ? VK_ACCESS_SHADER_READ_BIT : VK_ACCESS_MEMORY_READ_BIT);
  vkCmdPipelineBarrier(recorder->commands, stage, stage, 0, 1, &barrier, 0, NULL, 0, NULL);
  recorder->access_count = 0;
  recorder->has_waited = 1;
}

static void deg_record_fill(deg_recorder *recorder, deg_range range, uint32_t pattern) {
  deg_barrier(recorder, 0);
  vkCmdFillBuffer(recorder->commands, range.buffer, range.offset, deg_round_up(range.size, 16), pattern);
  recorder->has_waited = 0;
}

static void deg_record_launch(deg_recorder *recorder, const deg_launch *launch) {
  const deg_context *context = recorder->context;
  uint32_t buffers = launch->dispatch->bindings.count;
  int depends = !recorder->has_waited || recorder->access_count + buffers > DEG_MOST_ACCESSES;
  for (const deg_access *one = launch->accesses; !depends && one < launch->accesses + buffers; one++) {
    for (const deg_access *other = recorder->accesses; other < recorder->accesses + recorder->access_count; other++) {
      depends |= (one->writes || other->writes) && deg_overlap(one->range, other->range);
    }
  }
  if (depends) deg_barrier(recorder, recorder->has_waited);
  memcpy(recorder->accesses + recorder->access_count, launch->accesses, buffers * sizeof(deg_access));
  recorder->access_count += buffers;
  uint32_t groups = launch->words[1], height = (groups - 1) / context->properties.limits.maxComputeWorkGroupCount[0] + 1;
  vkCmdBindPipeline(recorder->commands, VK_PIPELINE_BIND_POINT_COMPUTE, launch->pipeline);
  vkCmdBindDescriptorSets(recorder->commands, VK_PIPELINE_BIND_POINT_COMPUTE, context->layouts[buffers], 0, 1, &launch->set, 0, NULL);
  vkCmdDispatch(recorder->commands, (groups - 1) / height + 1, height, 1);
}
