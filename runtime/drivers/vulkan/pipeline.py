"""Vulkan compute pipelines. A shader's SPIR-V, and the machine code that the driver makes of it, are cached on disk."""

import struct
from collections.abc import Sequence
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from deg.backends.code import Shader
from deg.backends.shader import glslang
from deg.runtime import cache
from deg.runtime.drivers.vulkan.device import Device

COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
FULL_SUBGROUPS = 2
"""VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT, which the `vulkan` package lacks."""


class Pipeline:
    def __init__(self, device: Device, shader: Shader) -> None:
        self._device, self._doing = device, f"compile {shader.name}"
        spirv = cache.cached_bytes(
            ("spirv", glslang.identity(), shader.source), lambda: glslang.compile_glsl(shader.source, shader.name)
        )
        types = [vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER] + [vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER] * len(shader.bindings)
        self.set_layout = self._set_layout(types)
        self.layout = device.create(
            "PipelineLayout", vk.VkPipelineLayoutCreateInfo(pSetLayouts=[self.set_layout]), self._doing
        )
        self.handle = self._build(spirv, shader.subgroup)
        self.writable = tuple(binding.writable for binding in shader.bindings)
        # The descriptor writes are made once. A launch only fills in the buffers that they point at.
        self._spans = ffi.new("VkDescriptorBufferInfo[]", len(types))
        self._span_bytes, self._span_format = ffi.buffer(self._spans), struct.Struct(f"{3 * len(types)}Q")
        write = {"sType": vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, "descriptorCount": 1}
        self._writes = ffi.new(
            "VkWriteDescriptorSet[]",
            [
                write | {"dstBinding": n, "descriptorType": t, "pBufferInfo": self._spans + n}
                for n, t in enumerate(types)
            ],
        )

    def writes(self, spans: Sequence[int]) -> Any:
        """`spans` has each binding's buffer number, offset and size. The result is good until the next call."""
        self._span_format.pack_into(self._span_bytes, 0, *spans)
        return self._writes

    def _set_layout(self, types: list[int]) -> Any:
        bindings = [
            vk.VkDescriptorSetLayoutBinding(binding=number, descriptorType=kind, descriptorCount=1, stageFlags=COMPUTE)
            for number, kind in enumerate(types)
        ]
        flags = vk.VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR if self._device.push_descriptors else 0
        info = vk.VkDescriptorSetLayoutCreateInfo(flags=flags, pBindings=bindings)
        return self._device.create("DescriptorSetLayout", info, self._doing)

    def _build(self, spirv: bytes, subgroup: int) -> Any:
        device = self._device
        properties = device.adapter.properties
        driver = bytes(properties.pipelineCacheUUID) + struct.pack("II", properties.deviceID, properties.driverVersion)
        key = ("pipeline", driver, spirv, str(subgroup))
        saved = cache.load(key)
        cache_info = vk.VkPipelineCacheCreateInfo(
            initialDataSize=len(saved or b""), pInitialData=ffi.from_buffer(saved) if saved else None
        )
        module = device.create(
            "ShaderModule", vk.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv), self._doing
        )
        pipeline_cache = device.create("PipelineCache", cache_info, self._doing)
        try:
            stage = self._stage(module, subgroup)
            info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
            handle = ffi.new("VkPipeline *")
            result = lib.vkCreateComputePipelines(
                device.handle, pipeline_cache, 1, ffi.addressof(info), ffi.NULL, handle
            )
            device.check(result, self._doing)
            if saved is None:
                cache.store(key, self._contents(pipeline_cache))
            return handle[0]
        finally:
            lib.vkDestroyPipelineCache(device.handle, pipeline_cache, ffi.NULL)
            lib.vkDestroyShaderModule(device.handle, module, ffi.NULL)

    def _stage(self, module: Any, subgroup: int) -> Any:
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=subgroup)
        return vk.VkPipelineShaderStageCreateInfo(
            pNext=size if subgroup and self._device.adapter.can_require_subgroup_size() else None,
            flags=FULL_SUBGROUPS if subgroup else 0,
            stage=COMPUTE,
            module=module,
            pName="main",
        )

    def _contents(self, pipeline_cache: Any) -> bytes:
        size = ffi.new("size_t *")
        self._device.check(lib.vkGetPipelineCacheData(self._device.handle, pipeline_cache, size, ffi.NULL), self._doing)
        data = ffi.new("char[]", size[0])
        self._device.check(lib.vkGetPipelineCacheData(self._device.handle, pipeline_cache, size, data), self._doing)
        return ffi.buffer(data, size[0])[:]
