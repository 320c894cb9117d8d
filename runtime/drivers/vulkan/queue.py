"""The Vulkan driver: transfers, eager dispatches and recordings, in order on one queue."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import vulkan as vk
from vulkan import ffi, lib

from deg.backends.code import Shader
from deg.compiler.errors import BackendError
from deg.runtime.driver import Dispatch, Memory
from deg.runtime.drivers.guard import spin
from deg.runtime.drivers.launches import BATCH_LAUNCHES, launches, submissions, uniform_table, work_budget
from deg.runtime.drivers.pool import Block, Leases, Pool, block_of, round_up
from deg.runtime.drivers.vulkan.commands import Commands
from deg.runtime.drivers.vulkan.device import CACHED, LOCAL, SHARED, Buffer, Device
from deg.runtime.drivers.vulkan.pipeline import Pipeline
from deg.runtime.interrupts import held

TRANSFER_BYTES = 2**22
MAX_IN_FLIGHT = 8
WAIT_NANOSECONDS = 10**8
"""Ctrl-C is let through between waits."""

SLAB_BYTES, SMALL_BYTES = 2**25, 2**21
"""Small blocks are cut from slabs, because an allocation is slow and a device may allow only 4096."""


@dataclass
class Batch:
    """Eager work that goes in one submission, with the host memory for its uploads and uniforms."""

    commands: Commands
    staging: Buffer
    staged: int = 0
    count: int = 0
    work: float = 0


class VulkanDriver:
    exclusive_writes = False

    def __init__(self, device: Device) -> None:
        self.device, self.guard = device, device.guard
        self.target, self.software = device.target, device.software
        self.capacity: int | None = device.local_bytes()
        limits = device.adapter.limits
        self.alignment = max(limits.minStorageBufferOffsetAlignment, 16)
        self.pool = Pool(self._create_block, self._destroy_blocks, device.adapter.largest_buffer(), SMALL_BYTES)
        self._recorded = Leases[Commands]()
        self._budget = work_budget(self.target)
        widest = limits.maxComputeWorkGroupCount[0]
        self._launches = partial(launches, budget=self._budget, max_width=widest, cores=self.target.cores)
        self._uniform_alignment = max(limits.minUniformBufferOffsetAlignment, 16)
        self._pipelines: dict[str, Pipeline] = {}
        self._slab: Buffer | None = None
        self._slab_used = 0
        self._readback = device.buffer(TRANSFER_BYTES, CACHED, SHARED)
        self._batch: Batch | None = None
        self._spare_batches: list[Batch] = []
        self._spare_fences: list[Any] = []
        self._in_flight: deque[tuple[Any, Batch | VulkanRecording]] = deque()
        self.guard.finish_at_exit(self.synchronize)

    def allocate(self, size: int) -> Memory:
        with self.guard:
            return self.pool.allocate(size)

    def clear(self, memory: Memory) -> None:
        block = block_of(memory)
        with self.guard:
            self._batch_with_room(0).commands.clear(block.buffer, block.offset, memory.size)

    def write(self, memory: Memory, offset: int, data: memoryview) -> None:
        block = block_of(memory, offset, data.nbytes)
        # It is released at once: CPython crashes if it collects a memoryview that is still lent, as from a traceback.
        with self.guard, ffi.from_buffer(data) as source:
            for start in range(0, len(source), TRANSFER_BYTES):
                size = min(TRANSFER_BYTES, len(source) - start)
                batch = self._batch_with_room(size)
                staged = self._stage(batch, source + start, size)
                batch.commands.copy(batch.staging, staged, block.buffer, block.offset + offset + start, size)

    def read(self, memory: Memory, offset: int, size: int) -> memoryview:
        block = block_of(memory, offset, size)
        result = np.empty(size, np.uint8).data
        with self.guard:
            for start in range(0, size, TRANSFER_BYTES):
                part = result[start : start + TRANSFER_BYTES]
                commands = self._batch_with_room(0).commands
                commands.copy(block.buffer, block.offset + offset + start, self._readback, 0, len(part))
                commands.show_to_host()
                self._finish()
                ffi.memmove(part, self._readback.host, len(part))
        return result

    def submit(self, dispatches: Sequence[Dispatch]) -> None:
        with self.guard:
            # Compiling comes first, so that a shader that is refused leaves nothing of its call behind.
            ready = [(each, self._pipeline(each.dispatch.shader)) for each in self._launches(dispatches)]
            for launch, pipeline in ready:
                batch = self._batch_with_room(len(launch.uniform), launch.work)
                staged = self._stage(batch, launch.uniform, len(launch.uniform))
                batch.commands.launch(launch, pipeline, batch.staging, staged)

    def record(self, dispatches: Sequence[Dispatch]) -> "VulkanRecording":
        every = list(self._launches(dispatches))
        table, offsets = uniform_table(every, self._uniform_alignment)
        with self.guard:
            self._destroy_retired()
            uniforms = self.allocate(len(table))
            self.write(uniforms, 0, memoryview(table))
            block = block_of(uniforms)
            recording = VulkanRecording(self, (uniforms, *dispatches))
            for part in submissions(every, self._budget):
                commands = Commands(self.device, len(part))
                recording.parts.append(commands)
                self._recorded.lend(commands, recording)
                commands.begin(vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
                for launch in part:
                    pipeline = self._pipeline(launch.dispatch.shader)
                    commands.launch(launch, pipeline, block.buffer, block.offset + offsets[launch.uniform])
                commands.end()
            return recording

    def synchronize(self) -> None:
        with self.guard:
            self._finish()

    def _finish(self) -> None:
        self.flush()
        while self._in_flight:
            if not self._retire_oldest():
                held.let_through()
        self._destroy_retired()

    def flush(self) -> None:
        batch, self._batch = self._batch, None
        if batch is None:
            return
        try:
            batch.commands.end()
            self.send(batch.commands, batch)
        except BackendError as error:
            self.guard.fail(str(error))
            raise

    def send(self, commands: Commands, owner: "Batch | VulkanRecording") -> None:
        device = self.device
        fence = self._spare_fences.pop() if self._spare_fences else self._new_fence()
        device.check(lib.vkQueueSubmit(device.queue, 1, commands.submission, fence), "submit work")
        self._in_flight.append((fence, owner))
        while len(self._in_flight) > MAX_IN_FLIGHT:
            self._retire_oldest()

    def _new_fence(self) -> Any:
        return self.device.create("Fence", vk.VkFenceCreateInfo(), "make a fence")

    def _retire_oldest(self) -> bool:
        """Waits a while for the oldest submission, and tells whether it has finished."""
        device = self.device
        fence, owner = self._in_flight[0]
        if not self.software:
            spin(lambda: lib.vkGetFenceStatus(device.handle, fence) != vk.VK_NOT_READY)
        if (result := lib.vkWaitForFences(device.handle, 1, [fence], True, WAIT_NANOSECONDS)) == vk.VK_TIMEOUT:
            return False
        device.check(result, "wait for its work")
        self._in_flight.popleft()
        device.check(lib.vkResetFences(device.handle, 1, [fence]), "reset a fence")
        self._spare_fences.append(fence)
        if isinstance(owner, Batch):
            self._spare_batches.append(owner)
        return True

    def _batch_with_room(self, size: int, work: float = 0) -> Batch:
        """The batch for one more command, which stages `size` bytes."""
        batch = self._batch
        if batch and (
            batch.count >= BATCH_LAUNCHES or batch.staged + size > TRANSFER_BYTES or batch.work + work > self._budget
        ):
            self.flush()
        batch = self._batch = self._batch or self._begin_batch()
        batch.count += 1
        batch.work += work
        return batch

    def _begin_batch(self) -> Batch:
        if self._spare_batches:
            spare = self._spare_batches.pop()
            batch = Batch(spare.commands, spare.staging)
        else:
            batch = Batch(
                staging=self.device.buffer(TRANSFER_BYTES, SHARED), commands=Commands(self.device, BATCH_LAUNCHES)
            )
        batch.commands.begin(vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        return batch

    def _stage(self, batch: Batch, data: Any, size: int) -> int:
        offset = batch.staged
        ffi.memmove(batch.staging.host + offset, data, size)
        batch.staged = round_up(offset + size, self._uniform_alignment)
        return offset

    def _pipeline(self, shader: Shader) -> Pipeline:
        if shader.source not in self._pipelines:
            self._pipelines[shader.source] = Pipeline(self.device, shader)
        return self._pipelines[shader.source]

    def _destroy_retired(self) -> None:
        for commands in self._recorded.returned():
            commands.destroy()

    def _create_block(self, size: int) -> Block:
        if size > SMALL_BYTES:
            return Block(self.device.buffer(size, LOCAL), 0, size)
        if self._slab is None or self._slab_used + size > SLAB_BYTES:
            self._slab, self._slab_used = self.device.buffer(SLAB_BYTES, LOCAL), 0
        self._slab_used += size
        return Block(self._slab, self._slab_used - size, size)

    def _destroy_blocks(self, blocks: list[Block]) -> None:
        self.synchronize()
        for block in blocks:
            self.device.destroy(block.buffer)


class VulkanRecording:
    """One command buffer, or several if the work is too long for one submission. Work in flight keeps it alive."""

    def __init__(self, driver: VulkanDriver, memory_holders: tuple[Memory | Dispatch, ...]) -> None:
        self._driver, self._memory_holders = driver, memory_holders
        self.parts: list[Commands] = []

    def replay(self) -> None:
        with self._driver.guard:
            self._driver.flush()
            for commands in self.parts:
                self._driver.send(commands, self)
