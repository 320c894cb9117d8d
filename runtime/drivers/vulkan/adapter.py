"""The choice of a Vulkan physical device, and what it can do."""

import ctypes
from dataclasses import replace
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from deg.backends.shader import glslang
from deg.compiler.errors import BackendError
from deg.compiler.target import MatrixShape, Target
from deg.runtime.drivers.adapters import DRIVER_ADVICE, GUESSED_CORES, Kind, shader_target
from deg.runtime.drivers.vulkan.instance import Instance, extension_names

MATRICES, MATRICES_RELEASE = "VK_KHR_cooperative_matrix", 255
BFLOAT16, BFLOAT16_RELEASE = "VK_KHR_shader_bfloat16", 311
PUSH_DESCRIPTORS = "VK_KHR_push_descriptor"

# The `vulkan` package predates VK_KHR_shader_bfloat16.
STRUCTURE_TYPE_BFLOAT16_FEATURES = COMPONENT_TYPE_BFLOAT16 = 1000141000
OPERAND_TYPES = {vk.VK_COMPONENT_TYPE_FLOAT16_KHR: "f16", COMPONENT_TYPE_BFLOAT16: "bf16"}

KINDS = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: Kind.DISCRETE,
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: Kind.INTEGRATED,
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: Kind.SOFTWARE,
}

MATRIX_FEATURES = {
    "VkPhysicalDeviceCooperativeMatrixFeaturesKHR": ("cooperativeMatrix",),
    "VkPhysicalDeviceVulkanMemoryModelFeatures": ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
    "VkPhysicalDeviceShaderFloat16Int8Features": ("shaderFloat16",),
    "VkPhysicalDevice16BitStorageFeatures": ("storageBuffer16BitAccess",),
    "VkPhysicalDeviceSubgroupSizeControlFeatures": ("subgroupSizeControl", "computeFullSubgroups"),
}


class Bfloat16Features(ctypes.Structure):
    _fields_ = (
        ("sType", ctypes.c_uint32),
        ("pNext", ctypes.c_void_p),
        ("shaderBFloat16Type", ctypes.c_uint32),
        ("shaderBFloat16DotProduct", ctypes.c_uint32),
        ("shaderBFloat16CooperativeMatrix", ctypes.c_uint32),
    )


class Adapter:
    def __init__(self, instance: Instance, handle: Any) -> None:
        self.instance, self.handle = instance, handle
        self.properties = ffi.new("VkPhysicalDeviceProperties *")
        lib.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.limits = self.properties.limits
        self.name = ffi.string(self.properties.deviceName).decode(errors="replace")
        self.kind = KINDS.get(self.properties.deviceType, Kind.OTHER)
        self.version = (
            vk.VK_VERSION_MAJOR(self.properties.apiVersion),
            vk.VK_VERSION_MINOR(self.properties.apiVersion),
        )
        self.extensions = extension_names(
            instance.listed(lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, ffi.NULL)
        )
        families = instance.listed(lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", handle)
        self.compute_families = [n for n, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]

    def target(self) -> Target:
        limits = self.limits
        target = shader_target(
            "glsl",
            self.name,
            self.properties.vendorID,
            cores=self._cores(),
            max_threads=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            shared_bytes=limits.maxComputeSharedMemorySize,
            max_buffers=limits.maxPerStageDescriptorStorageBuffers,
            binding_bytes=limits.maxStorageBufferRange,
            subgroup=self._least_subgroup(),
        )
        matrices = self._matrices() if target.subgroup else ()
        return replace(target, f64=bool(self._features(None).shaderFloat64), matrices=matrices)

    def largest_buffer(self) -> int:
        largest = self._query(vk.VkPhysicalDeviceMaintenance3Properties()).maxMemoryAllocationSize
        if self.version >= (1, 3):
            largest = min(largest, self._query(vk.VkPhysicalDeviceMaintenance4Properties()).maxBufferSize)
        return largest

    def can_require_subgroup_size(self) -> bool:
        return bool(self._size_control().requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)

    def requirements(self, target: Target) -> tuple[list[str], list[Any]]:
        """The extensions that shaders for `target` need, and a chain of feature structs, its head first."""
        extensions = sorted(self.extensions & {PUSH_DESCRIPTORS, "VK_KHR_portability_subset"})
        chain: list[Any] = [None]
        head = None
        if any(shape.dtype == "bf16" for shape in target.matrices):
            extensions.append(BFLOAT16)
            chain = [Bfloat16Features(STRUCTURE_TYPE_BFLOAT16_FEATURES, None, 1, 0, 1)]
            head = _pointer(chain[0])
        if target.matrices:
            extensions.append(MATRICES)
            for struct, names in MATRIX_FEATURES.items():
                head = getattr(vk, struct)(pNext=head, **dict.fromkeys(names, 1))
                chain.insert(0, head)
        features = vk.VkPhysicalDeviceFeatures2(pNext=head)
        features.features.shaderFloat64 = target.f64
        features.features.shaderInt16 = bool(target.matrices and self._features(None).shaderInt16)
        return extensions, [features, *chain]

    def _query(self, struct: Any) -> Any:
        outer = vk.VkPhysicalDeviceProperties2(pNext=struct)
        lib.vkGetPhysicalDeviceProperties2(self.handle, ffi.addressof(outer))
        return struct

    def _features(self, struct: Any) -> Any:
        """Fills `struct`, and returns the core features."""
        outer = vk.VkPhysicalDeviceFeatures2(pNext=struct)
        lib.vkGetPhysicalDeviceFeatures2(self.handle, ffi.addressof(outer))
        return ffi.new("VkPhysicalDeviceFeatures *", outer.features)

    def _size_control(self) -> Any:
        struct = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
        known = self.version >= (1, 3) or "VK_EXT_subgroup_size_control" in self.extensions
        return self._query(struct) if known else struct

    def _cores(self) -> int:
        if "VK_NV_shader_sm_builtins" in self.extensions:
            return self._query(vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()).shaderSMCount
        if "VK_AMD_shader_core_properties" in self.extensions:
            amd = self._query(vk.VkPhysicalDeviceShaderCorePropertiesAMD())
            return amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
        return GUESSED_CORES[self.kind]

    def _least_subgroup(self) -> int:
        subgroups = self._query(vk.VkPhysicalDeviceSubgroupProperties())
        needed = vk.VK_SUBGROUP_FEATURE_BASIC_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        if subgroups.supportedOperations & needed != needed:
            return 0
        if not subgroups.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            return 0
        return self._size_control().minSubgroupSize or subgroups.subgroupSize

    def _matrices(self) -> tuple[MatrixShape, ...]:
        if not self._has_matrices():
            return ()
        offers = self.instance.listed(
            self.instance.function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"),
            "VkCooperativeMatrixPropertiesKHR",
            self.handle,
            tag=vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
        )
        dtypes = ("f16", "bf16") if self._has_bfloat16() else ("f16",)
        shapes = [
            MatrixShape(OPERAND_TYPES[offer.AType], offer.MSize, offer.NSize, offer.KSize)
            for offer in offers
            if OPERAND_TYPES.get(offer.AType) in dtypes
            and offer.BType == offer.AType
            and offer.CType == offer.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and offer.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and not offer.saturatingAccumulation
        ]
        return tuple(dict.fromkeys(shapes))

    def _has_matrices(self) -> bool:
        if self.version < (1, 3) or MATRICES not in self.extensions or not self.instance.permits(MATRICES_RELEASE):
            return False
        for name, features in MATRIX_FEATURES.items():
            self._features(struct := getattr(vk, name)())
            if not all(getattr(struct, feature) for feature in features):
                return False
        sizes = self._size_control()
        exact = sizes.minSubgroupSize == sizes.maxSubgroupSize or self.can_require_subgroup_size()
        return exact and glslang.knows_matrices()

    def _has_bfloat16(self) -> bool:
        if BFLOAT16 not in self.extensions or not self.instance.permits(BFLOAT16_RELEASE):
            return False
        struct = Bfloat16Features(STRUCTURE_TYPE_BFLOAT16_FEATURES)
        self._features(_pointer(struct))
        return bool(struct.shaderBFloat16Type and struct.shaderBFloat16CooperativeMatrix) and glslang.knows_bfloat16()


def best_adapter(instance: Instance) -> Adapter:
    handles = instance.listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance.handle)
    adapters = [Adapter(instance, handle) for handle in handles]
    usable = [adapter for adapter in adapters if adapter.version >= (1, 1) and adapter.compute_families]
    if not usable:
        raise BackendError(f"No device with Vulkan 1.1 was found. {DRIVER_ADVICE}")
    return min(usable, key=lambda adapter: adapter.kind)


def _pointer(struct: ctypes.Structure) -> Any:
    return ffi.cast("void *", ctypes.addressof(struct))
