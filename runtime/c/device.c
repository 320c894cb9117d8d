// ---- What the build needs of a device.

// VkCooperativeMatrixPropertiesKHR, which headers before 1.3.255 lack.
typedef struct {
  VkStructureType sType;
  void *pNext;
  uint32_t m, n, k, a_type, b_type, c_type, result_type, saturating, scope;
} deg_matrix_offer;

typedef VkResult(VKAPI_PTR *deg_list_matrices)(VkPhysicalDevice, uint32_t *, deg_matrix_offer *);

enum { DEG_MATRIX_OFFER_TYPE = 1000506001, DEG_COMPONENT_F32 = 1, DEG_SUBGROUP_SCOPE = 3 };

static VkBool32 *deg_flag(deg_needs *needs, const deg_feature_entry *feature) {
  if (!feature->type) return (VkBool32 *)&needs->chain.features + feature->member;
  size_t at = 0;
  while (needs->links[at].sType && (uint32_t)needs->links[at].sType != feature->type) at++;
  if (!needs->links[at].sType) {
    needs->links[at].sType = (VkStructureType)feature->type;
    needs->links[at].pNext = needs->chain.pNext;
    needs->chain.pNext = &needs->links[at];
  }
  return &needs->links[at].flags[feature->member];
}

void deg_get_needs(deg_needs *needs) {
  memset(needs, 0, sizeof *needs);
  needs->api_version = deg_target.api_version;
  needs->extensions = deg_extensions;
  needs->features = deg_feature_names;
  needs->chain.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
  while (deg_extensions[needs->extension_count]) needs->extension_count++;
  while (deg_feature_names[needs->feature_count]) *deg_flag(needs, &deg_features[needs->feature_count++]) = VK_TRUE;
}

typedef struct {
  deg_task *task;
  VkInstance instance;
  VkPhysicalDevice physical;
  deg_context *context;
  VkExtensionProperties *extensions;
  uint32_t extension_count;
} deg_survey;

static void deg_lacks(const deg_survey *survey, const char *what) {
  const char *name = survey->context->properties.deviceName;
  if (!*deg_target.name) deg_fail(survey->task, DEG_ERROR_DEVICE, "this build needs %s, and the device is %s", what, name);
  deg_fail(survey->task, DEG_ERROR_DEVICE,
           "this build is for %s, and needs %s, but the device is %s; build it again with `--target native` on this "
           "machine, or with no --target for any device",
           deg_target.name, what, name);
}

static int deg_offers(const deg_survey *survey, const char *extension) {
  for (uint32_t at = 0; at < survey->extension_count; at++) {
    if (!strcmp(survey->extensions[at].extensionName, extension)) return 1;
  }
  return 0;
}

// The length of a device's name without the remark that Mesa's drivers end it with, which follows their release.
static size_t deg_model_length(const char *name) {
  const char *remark = strrchr(name, '(');
  return remark && name[strlen(name) - 1] == ')' ? (size_t)(remark - name) : strlen(name);
}

static void deg_check_identity(const deg_survey *survey) {
  const VkPhysicalDeviceProperties *found = &survey->context->properties;
  size_t length = deg_model_length(deg_target.device);
  if (*deg_target.device && (length != deg_model_length(found->deviceName) || strncmp(deg_target.device, found->deviceName, length))) {
    deg_lacks(survey, "that model");
  }
  if (deg_target.vendor && deg_target.vendor != found->vendorID) deg_lacks(survey, "a GPU of that vendor");
  if (found->apiVersion < deg_target.api_version) {
    deg_lacks(survey, deg_print(survey->task, "Vulkan 1.%u", (unsigned)VK_API_VERSION_MINOR(deg_target.api_version)));
  }
}

static void deg_check_limit(const deg_survey *survey, const char *name, uint32_t offered, uint32_t needed) {
  if (offered < needed) deg_lacks(survey, deg_print(survey->task, "a %s of %u, not %u", name, (unsigned)needed, (unsigned)offered));
}

static void deg_check_subgroups(const deg_survey *survey) {
  deg_context *context = survey->context;
  DEG_STRUCT(VkPhysicalDeviceSubgroupSizeControlProperties, sizes, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES);
  DEG_STRUCT(VkPhysicalDeviceSubgroupProperties, subgroups, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES);
  DEG_STRUCT(VkPhysicalDeviceProperties2, all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2);
  all.pNext = &subgroups;
  if (context->properties.apiVersion >= VK_API_VERSION_1_3 || deg_offers(survey, "VK_EXT_subgroup_size_control")) {
    subgroups.pNext = &sizes;
  }
  vkGetPhysicalDeviceProperties2(survey->physical, &all);
  VkSubgroupFeatureFlags shuffles = VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  if ((subgroups.supportedOperations & shuffles) == shuffles && (subgroups.supportedStages & VK_SHADER_STAGE_COMPUTE_BIT)) {
    context->subgroup = sizes.minSubgroupSize ? sizes.minSubgroupSize : subgroups.subgroupSize;
  }
  context->can_require_subgroup = (sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
  deg_check_limit(survey, "least subgroup size", context->subgroup, deg_target.subgroup);
  uint32_t exact = deg_target.exact_subgroup;
  if (exact && (context->subgroup != exact || (sizes.maxSubgroupSize != exact && !context->can_require_subgroup))) {
    deg_lacks(survey, deg_print(survey->task, "subgroups of just %u", (unsigned)exact));
  }
}

static void deg_check_features(const deg_survey *survey) {
  deg_needs needs;
  deg_get_needs(&needs);
  for (uint32_t at = 0; at < needs.extension_count; at++) {
    if (!deg_offers(survey, needs.extensions[at])) deg_lacks(survey, needs.extensions[at]);
  }
  for (uint32_t at = 0; at < needs.feature_count; at++) *deg_flag(&needs, &deg_features[at]) = VK_FALSE;
  vkGetPhysicalDeviceFeatures2(survey->physical, &needs.chain);
  for (uint32_t at = 0; at < needs.feature_count; at++) {
    if (!*deg_flag(&needs, &deg_features[at])) deg_lacks(survey, needs.features[at]);
  }
}

static void deg_check_matrix(const deg_survey *survey, const deg_matrix_entry *wanted) {
  const char *name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR";
  deg_list_matrices list = (deg_list_matrices)vkGetInstanceProcAddr(survey->instance, name);
  if (!list) deg_lacks(survey, name);
  uint32_t count = 0, size = wanted->size;
  deg_require(survey->task, list(survey->physical, &count, NULL), "list the device's matrices");
  deg_matrix_offer *offers = DEG_BORROW(survey->task, deg_matrix_offer, count);
  for (uint32_t at = 0; at < count; at++) offers[at].sType = (VkStructureType)DEG_MATRIX_OFFER_TYPE;
  deg_require(survey->task, list(survey->physical, &count, offers), "list the device's matrices");
  for (const deg_matrix_offer *one = offers; one < offers + count; one++) {
    int sized = one->m == size && one->n == wanted->columns && one->k == size && one->scope == DEG_SUBGROUP_SCOPE;
    int sums = one->c_type == DEG_COMPONENT_F32 && one->result_type == DEG_COMPONENT_F32 && !one->saturating;
    if (sized && sums && one->a_type == wanted->component && one->b_type == wanted->component) return;
  }
  deg_lacks(survey, deg_print(survey->task, "cooperative matrices of %s, %u by %u", wanted->dtype, (unsigned)size, (unsigned)wanted->columns));
}

static void deg_check_layouts(const deg_survey *survey);

static void deg_examine(deg_task *task, void *data) {
  deg_survey *survey = (deg_survey *)data;
  deg_context *context = survey->context;
  survey->task = task;
  if (!survey->instance || !survey->physical) deg_fail(task, DEG_ERROR_ARGUMENT, "the instance or the physical device is null");
  vkGetPhysicalDeviceProperties(survey->physical, &context->properties);
  vkGetPhysicalDeviceMemoryProperties(survey->physical, &context->memory);
  context->loop_limit = strstr(context->properties.deviceName, "llvmpipe") ? 65535 : 0;
  deg_check_identity(survey);
  const VkPhysicalDeviceLimits *limits = &context->properties.limits;
  deg_check_limit(survey, "maxComputeWorkGroupInvocations", limits->maxComputeWorkGroupInvocations, deg_target.threads);
  deg_check_limit(survey, "maxComputeWorkGroupSize", limits->maxComputeWorkGroupSize[0], deg_target.threads);
  deg_check_limit(survey, "maxComputeSharedMemorySize", limits->maxComputeSharedMemorySize, deg_target.shared_bytes);
  deg_check_limit(survey, "maxPerStageDescriptorStorageBuffers", limits->maxPerStageDescriptorStorageBuffers, deg_target.buffers);
  deg_check_limit(survey, "maxStorageBufferRange", limits->maxStorageBufferRange, deg_target.binding_bytes);
  uint32_t *count = &survey->extension_count;
  deg_require(task, vkEnumerateDeviceExtensionProperties(survey->physical, NULL, count, NULL), "list extensions");
  survey->extensions = DEG_BORROW(task, VkExtensionProperties, *count);
  deg_require(task, vkEnumerateDeviceExtensionProperties(survey->physical, NULL, count, survey->extensions), "list extensions");
  deg_check_subgroups(survey);
  deg_check_features(survey);
  for (const deg_matrix_entry *matrix = deg_matrices; matrix->dtype; matrix++) deg_check_matrix(survey, matrix);
  deg_check_layouts(survey);
}

static deg_result deg_open(VkInstance instance, VkPhysicalDevice physical, deg_context **context, deg_error *error) {
  deg_survey survey = {NULL, instance, physical, (deg_context *)calloc(1, sizeof(deg_context)), NULL, 0};
  if (!survey.context) return deg_refuse(error, DEG_ERROR_MEMORY, "deg: the host ran out of memory");
  deg_result result = deg_attempt("deg", error, deg_examine, &survey);
  if (result == DEG_OK && context) *context = survey.context;
  else free(survey.context);
  return result;
}

deg_result deg_check_device(VkInstance instance, VkPhysicalDevice physical, deg_error *error) {
  return deg_open(instance, physical, NULL, error);
}

deg_result deg_create(VkInstance instance, VkPhysicalDevice physical, VkDevice device, VkPipelineCache cache,
                      deg_context **context, deg_error *error) {
  if (context) *context = NULL;
  if (!device || !context) return deg_refuse(error, DEG_ERROR_ARGUMENT, "deg_create: `device` or `context` is null");
  deg_result result = deg_open(instance, physical, context, error);
  if (result != DEG_OK) return result;
  (*context)->device = device;
  (*context)->cache = cache;
  return DEG_OK;
}

void deg_destroy(deg_context *context) {
  if (!context) return;
  for (size_t at = 0; at <= DEG_SHADERS; at++) vkDestroyPipeline(context->device, context->pipelines[at], NULL);
  for (size_t at = 0; at <= DEG_MOST_BINDINGS; at++) {
    vkDestroyPipelineLayout(context->device, context->layouts[at], NULL);
    vkDestroyDescriptorSetLayout(context->device, context->set_layouts[at], NULL);
  }
  free(context);
}
