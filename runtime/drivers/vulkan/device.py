"""A Vulkan device, with its one queue and its buffers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from deg.backends.shader import glslang
from deg.runtime.drivers.adapters import Adjust, Kind, quiet_listing
from deg.runtime.drivers.pool import OutOfMemory
from deg.runtime.drivers.vulkan.adapter import PUSH_DESCRIPTORS, best_adapter
from deg.runtime.drivers.vulkan.instance import Instance

USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)

LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
SHARED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = SHARED | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT


@dataclass(frozen=True, eq=False)
class Buffer:
    handle: Any
    memory: Any
    host: Any
    """Its bytes as a `char *`, if the host can see them."""

    @cached_property
    def number(self) -> int:
        """The handle, for packing into a struct."""
        return int(ffi.cast("uint64_t", self.handle))


class Device:
    def __init__(self, adjust: Adjust | None) -> None:
        with quiet_listing():
            instance = Instance()
        self.guard, self.check = instance.guard, instance.check
        self.adapter = adapter = best_adapter(instance)
        glslang.executable()  # Without it no shader could be built.
        self.software = adapter.kind == Kind.SOFTWARE
        own = adapter.target()
        self.target = adjust(own) if adjust else own
        self.family = adapter.compute_families[0]
        extensions, features = adapter.requirements(self.target)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, pQueuePriorities=[1.0], queueCount=1)
        info = vk.VkDeviceCreateInfo(pNext=features[0], pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions)
        handle, queue_handle = ffi.new("VkDevice *"), ffi.new("VkQueue *")
        self.check(lib.vkCreateDevice(adapter.handle, ffi.addressof(info), ffi.NULL, handle), f"open {adapter.name}")
        self.handle = handle[0]
        lib.vkGetDeviceQueue(self.handle, self.family, 0, queue_handle)
        self.queue = queue_handle[0]
        self.push_descriptors = (
            instance.function("vkCmdPushDescriptorSetKHR") if PUSH_DESCRIPTORS in extensions else None
        )
        self._memory = ffi.new("VkPhysicalDeviceMemoryProperties *")
        lib.vkGetPhysicalDeviceMemoryProperties(adapter.handle, self._memory)

    def local_bytes(self) -> int:
        """Of the largest heap on the device. A smaller one is most often a window on it, which the host can map."""
        heaps = self._memory.memoryHeaps[0 : self._memory.memoryHeapCount]
        return max(heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)

    def create(self, kind: str, info: Any, doing: str) -> Any:
        """Calls vkCreate<kind>."""
        handle = ffi.new(f"Vk{kind} *")
        self.check(getattr(lib, f"vkCreate{kind}")(self.handle, ffi.addressof(info), ffi.NULL, handle), doing)
        return handle[0]

    def buffer(self, size: int, *choices: int) -> Buffer:
        """A buffer in memory with the first of these sets of properties that the device offers."""
        doing = f"allocate {size:,} bytes"
        handle = self.create("Buffer", vk.VkBufferCreateInfo(size=size, usage=USAGE), doing)
        memory, host = ffi.new("VkDeviceMemory *"), ffi.new("void **")
        try:
            needs = ffi.new("VkMemoryRequirements *")
            lib.vkGetBufferMemoryRequirements(self.handle, handle, needs)
            info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=self._memory_type(needs, choices))
            self.check(lib.vkAllocateMemory(self.handle, ffi.addressof(info), ffi.NULL, memory), doing)
            self.check(lib.vkBindBufferMemory(self.handle, handle, memory[0], 0), doing)
            if choices[0] & SHARED:
                self.check(lib.vkMapMemory(self.handle, memory[0], 0, size, 0, host), doing)
        except BaseException:
            self.destroy(Buffer(handle, memory[0], None))
            raise
        return Buffer(handle, memory[0], ffi.cast("char *", host[0]))

    def destroy(self, buffer: Buffer) -> None:
        lib.vkDestroyBuffer(self.handle, buffer.handle, ffi.NULL)
        lib.vkFreeMemory(self.handle, buffer.memory, ffi.NULL)

    def _memory_type(self, needs: Any, choices: tuple[int, ...]) -> int:
        # Vulkan lists the types in order of preference.
        for wanted in choices:
            for number in range(self._memory.memoryTypeCount):
                offer = self._memory.memoryTypes[number]
                fits = needs.size <= self._memory.memoryHeaps[offer.heapIndex].size
                if needs.memoryTypeBits >> number & 1 and offer.propertyFlags & wanted == wanted and fits:
                    return number
        raise OutOfMemory(
            f"Vulkan failed to allocate {needs.size:,} bytes: {self.adapter.name} has less memory than that."
        )
