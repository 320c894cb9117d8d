"""Vulkan command buffers, with a barrier only where a command depends on an earlier one."""

from collections.abc import Sequence
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from deg.runtime.drivers.launches import Launch
from deg.runtime.drivers.pool import Block, block_of
from deg.runtime.drivers.vulkan.device import Buffer, Device
from deg.runtime.drivers.vulkan.pipeline import Pipeline

Access = tuple[Block, int, int, bool]
"""A block, a start and an end in it, and whether they are written."""

COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE
SHADERS, TRANSFERS = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_PIPELINE_STAGE_TRANSFER_BIT
HOST = vk.VK_PIPELINE_STAGE_HOST_BIT
WRITES = {SHADERS: vk.VK_ACCESS_SHADER_WRITE_BIT, TRANSFERS: vk.VK_ACCESS_TRANSFER_WRITE_BIT}
WRITES[SHADERS | TRANSFERS] = WRITES[SHADERS] | WRITES[TRANSFERS]


def _barrier(before: int, after: int, access: int) -> tuple:
    """The arguments of vkCmdPipelineBarrier."""
    memory = ffi.new("VkMemoryBarrier *", (vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, ffi.NULL, WRITES[before], access))
    return before, after, 0, 1, memory, 0, ffi.NULL, 0, ffi.NULL


BETWEEN_SHADERS = _barrier(SHADERS, SHADERS, vk.VK_ACCESS_SHADER_READ_BIT | WRITES[SHADERS])
BETWEEN_ANY = _barrier(
    SHADERS | TRANSFERS,
    SHADERS | TRANSFERS,
    vk.VK_ACCESS_SHADER_READ_BIT
    | vk.VK_ACCESS_UNIFORM_READ_BIT
    | vk.VK_ACCESS_TRANSFER_READ_BIT
    | WRITES[SHADERS | TRANSFERS],
)
BEFORE_HOST = _barrier(TRANSFERS, HOST, vk.VK_ACCESS_HOST_READ_BIT)


class Hazards:
    """What the dispatches since the last barrier read and write."""

    def __init__(self) -> None:
        self._seen: dict[Block, set[tuple[int, int, bool]]] = {}

    def add(self, accesses: Sequence[Access]) -> bool:
        """Notes a dispatch, and tells whether it needs a barrier before it."""
        depends = any(
            (writes or written) and start < other_end and other_start < end
            for block, start, end, writes in accesses
            if block in self._seen
            for other_start, other_end, written in self._seen[block]
        )
        if depends:
            self._seen.clear()
        for block, start, end, writes in accesses:
            self._seen.setdefault(block, set()).add((start, end, writes))
        return depends


class Commands:
    """A command buffer for up to `capacity` launches. It starts with a barrier, so it follows all earlier work."""

    def __init__(self, device: Device, capacity: int) -> None:
        self._device = device
        doing = "make a command buffer"
        self._pool = device.create("CommandPool", vk.VkCommandPoolCreateInfo(queueFamilyIndex=device.family), doing)
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self._handles = ffi.new("VkCommandBuffer *")
        device.check(lib.vkAllocateCommandBuffers(device.handle, ffi.addressof(info), self._handles), doing)
        self._handle = self._handles[0]
        self.submission = ffi.new(
            "VkSubmitInfo *",
            {"sType": vk.VK_STRUCTURE_TYPE_SUBMIT_INFO, "commandBufferCount": 1, "pCommandBuffers": self._handles},
        )
        self._descriptors = None if device.push_descriptors else self._descriptor_pool(capacity)
        self._hazards = Hazards()
        self._bound: Pipeline | None = None
        self._needs_barrier = True

    def begin(self, usage: int) -> None:
        device = self._device
        device.check(lib.vkResetCommandPool(device.handle, self._pool, 0), "reset a command buffer")
        if self._descriptors:
            lib.vkResetDescriptorPool(device.handle, self._descriptors, 0)
        info = ffi.new("VkCommandBufferBeginInfo *", (vk.VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, ffi.NULL, usage))
        device.check(lib.vkBeginCommandBuffer(self._handle, info), "begin a command buffer")
        self._bound, self._needs_barrier = None, True

    def end(self) -> None:
        self._device.check(lib.vkEndCommandBuffer(self._handle), "end a command buffer")

    def destroy(self) -> None:
        lib.vkDestroyCommandPool(self._device.handle, self._pool, ffi.NULL)
        if self._descriptors:
            lib.vkDestroyDescriptorPool(self._device.handle, self._descriptors, ffi.NULL)

    def launch(self, launch: Launch, pipeline: Pipeline, uniforms: Buffer, uniform_offset: int) -> None:
        handle = self._handle
        spans = [uniforms.number, uniform_offset, len(launch.uniform)]
        accesses = []
        for span, writes in zip(launch.dispatch.ranges, pipeline.writable, strict=True):
            offset, size = span.offset, span.size
            block = block_of(span.memory, offset, size)
            spans += (block.buffer.number, block.offset + offset, size)
            accesses.append((block, offset, offset + size, writes))
        if self._needs_barrier:
            lib.vkCmdPipelineBarrier(handle, *BETWEEN_ANY)
            self._hazards, self._needs_barrier = Hazards(), False
        if self._hazards.add(accesses):
            lib.vkCmdPipelineBarrier(handle, *BETWEEN_SHADERS)
        if pipeline is not self._bound:
            lib.vkCmdBindPipeline(handle, COMPUTE, pipeline.handle)
            self._bound = pipeline
        self._bind(pipeline, pipeline.writes(spans))
        lib.vkCmdDispatch(handle, launch.width, launch.height, 1)

    def copy(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, size: int) -> None:
        self._before_transfer()
        lib.vkCmdCopyBuffer(self._handle, source.handle, target.handle, 1, [(source_offset, target_offset, size)])

    def clear(self, target: Buffer, offset: int, size: int) -> None:
        self._before_transfer()
        lib.vkCmdFillBuffer(self._handle, target.handle, offset, size, 0)

    def show_to_host(self) -> None:
        lib.vkCmdPipelineBarrier(self._handle, *BEFORE_HOST)

    def _before_transfer(self) -> None:
        # Transfers are rare and slow beside a barrier, so they simply get one on each side.
        lib.vkCmdPipelineBarrier(self._handle, *BETWEEN_ANY)
        self._needs_barrier = True

    def _bind(self, pipeline: Pipeline, writes: Any) -> None:
        device = self._device
        if device.push_descriptors:
            device.push_descriptors(self._handle, COMPUTE, pipeline.layout, 0, len(writes), writes)
            return
        layouts, sets = ffi.new("VkDescriptorSetLayout *", pipeline.set_layout), ffi.new("VkDescriptorSet *")
        info = (vk.VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, ffi.NULL, self._descriptors, 1, layouts)
        device.check(lib.vkAllocateDescriptorSets(device.handle, [info], sets), "allocate descriptors")
        for write in writes:
            write.dstSet = sets[0]
        lib.vkUpdateDescriptorSets(device.handle, len(writes), writes, 0, ffi.NULL)
        lib.vkCmdBindDescriptorSets(self._handle, COMPUTE, pipeline.layout, 0, 1, sets, 0, ffi.NULL)

    def _descriptor_pool(self, capacity: int) -> Any:
        storage = capacity * self._device.target.max_buffers
        sizes = [(vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, capacity), (vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, storage)]
        info = vk.VkDescriptorPoolCreateInfo(maxSets=capacity, pPoolSizes=sizes)
        return self._device.create("DescriptorPool", info, "make a descriptor pool")
