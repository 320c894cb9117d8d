"""The WebGPU driver: transfers, eager dispatches and recordings, in order on one queue.

wgpu-native aborts the process if a submission or a poll fails, so neither is tried once the device is known to be lost.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from wgpu.backends.wgpu_native import ffi, lib

from deg.backends.code import Shader
from deg.compiler.errors import BackendError
from deg.runtime.driver import Dispatch, Memory
from deg.runtime.drivers.guard import spin
from deg.runtime.drivers.launches import BATCH_LAUNCHES, Launch, launches, submissions, uniform_table, work_budget
from deg.runtime.drivers.pool import Block, Pool, block_of
from deg.runtime.drivers.webgpu.device import Device, Pipeline, text

STORAGE = lib.WGPUBufferUsage_Storage | lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst
UNIFORM = lib.WGPUBufferUsage_Uniform | lib.WGPUBufferUsage_CopyDst
READBACK = lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst

TRANSFER_BYTES = 2**24
UNIFORM_BYTES = 2**16
MAX_BIND_GROUPS = 4096
MAX_IN_FLIGHT = 16
FIRST_CHUNK, LONGEST_CHUNK = 8, 96


class Step(NamedTuple):
    """A launch, as the arguments of the calls that encode it."""

    pipeline: Any
    bind_group: Any
    uniform_offset: Any
    width: int
    height: int


class WebGPUDriver:
    exclusive_writes = True
    capacity: int | None = None

    def __init__(self, device: Device) -> None:
        self.device, self.guard = device, device.guard
        self.target, self.software = device.target, device.software
        self.alignment = max(device.limits.minStorageBufferOffsetAlignment, 16)
        self.pool = Pool(self._create_block, self._destroy_blocks, device.limits.maxBufferSize)
        self._budget = work_budget(self.target)
        widest = device.limits.maxComputeWorkgroupsPerDimension
        self._launches = partial(launches, budget=self._budget, max_width=widest, cores=self.target.cores)
        self._uniform_alignment = device.limits.minUniformBufferOffsetAlignment
        self._pipelines: dict[str, Pipeline] = {}
        self._bind_groups: OrderedDict[tuple, Any] = OrderedDict()
        self._tried: set[tuple] = set()
        self._in_flight: deque[int] = deque()
        self._uniforms = device.buffer(UNIFORM_BYTES, UNIFORM)
        self._readback = device.buffer(TRANSFER_BYTES, READBACK)
        self._on_mapped = ffi.callback("WGPUBufferMapCallback", self._mapped)
        self._when_mapped = ffi.new(
            "WGPUBufferMapCallbackInfo *", {"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": self._on_mapped}
        )
        self._notices_due = 0
        self._on_done = ffi.callback("WGPUQueueWorkDoneCallback", self._done)
        self._when_done = ffi.new(
            "WGPUQueueWorkDoneCallbackInfo *",
            {"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": self._on_done},
        )
        # Eager work that is not submitted yet.
        self._steps: list[Step] = []
        self._step_uniforms = bytearray()
        self._step_work = 0.0
        self._staged_bytes = 0
        self.guard.finish_at_exit(self.synchronize)

    def allocate(self, size: int) -> Memory:
        with self.guard:
            return self.pool.allocate(size)

    def clear(self, memory: Memory) -> None:
        with self.guard:
            self.flush()
            encoder = self._encoder()
            lib.wgpuCommandEncoderClearBuffer(encoder, block_of(memory).buffer, 0, memory.size)
            self._submit(encoder, "clear an array")

    def write(self, memory: Memory, offset: int, data: memoryview) -> None:
        buffer = block_of(memory, offset, data.nbytes).buffer
        # It is released at once: CPython crashes if it collects a memoryview that is still lent, as from a traceback.
        with self.guard, ffi.from_buffer(data) as source:
            # A write takes effect at the start of the next submission, so earlier dispatches must go before it.
            self.flush()
            for start in range(0, len(source), TRANSFER_BYTES):
                size = min(TRANSFER_BYTES, len(source) - start)
                lib.wgpuQueueWriteBuffer(self.device.queue, buffer, offset + start, source + start, size)
                self.guard.check("write an array")
                # wgpu holds a staging buffer for each write, of a page at least, until it has run.
                self._staged_bytes += size + 2**14
                if self._staged_bytes >= TRANSFER_BYTES:
                    self._send()

    def read(self, memory: Memory, offset: int, size: int) -> memoryview:
        buffer = block_of(memory, offset, size).buffer
        result = np.empty(size, np.uint8).data
        with self.guard:
            self.flush()
            for start in range(0, size, TRANSFER_BYTES):
                self._read_into(result[start : start + TRANSFER_BYTES], buffer, offset + start)
        return result

    def submit(self, dispatches: Sequence[Dispatch]) -> None:
        with self.guard:
            # All that can be refused comes first, so that a call runs whole or not at all.
            ready = [(each, *self._bind_eager(each)) for each in self._launches(dispatches)]
            for launch, pipeline, bind_group in ready:
                full = len(self._step_uniforms) + len(launch.uniform) > UNIFORM_BYTES
                if full or self._step_work + launch.work > self._budget:
                    self.flush()
                offset = len(self._step_uniforms)
                self._step_uniforms += launch.uniform + bytes(-len(launch.uniform) % self._uniform_alignment)
                self._steps.append(_step(launch, pipeline, bind_group, offset))
                self._step_work += launch.work
            if len(self._steps) >= BATCH_LAUNCHES:
                self.flush()

    def record(self, dispatches: Sequence[Dispatch]) -> "WebGPURecording":
        every = list(self._launches(dispatches))
        table, offsets = uniform_table(every, self._uniform_alignment)
        with self.guard:
            uniforms = self.device.buffer(max(len(table), 16), UNIFORM)
            lib.wgpuQueueWriteBuffer(self.device.queue, uniforms, 0, table, len(table))
            self._send()
            parts = [
                [_step(launch, *self._bind(launch, uniforms), offsets[launch.uniform]) for launch in part]
                for part in submissions(every, self._budget)
            ]
            return WebGPURecording(self, parts, tuple(dispatches))

    def synchronize(self) -> None:
        with self.guard:
            self.flush()
            if self._staged_bytes:
                self._send()
            if self._in_flight:
                self._wait()

    def flush(self) -> None:
        steps, uniforms = self._steps, self._step_uniforms
        if not steps:
            return
        lib.wgpuQueueWriteBuffer(self.device.queue, self._uniforms, 0, bytes(uniforms), len(uniforms))
        self._steps, self._step_uniforms, self._step_work = [], bytearray(), 0.0
        try:
            self.run(steps)
        except BackendError as error:
            self.guard.fail(str(error))
            raise

    def run(self, steps: Sequence[Step], doing: str = "run dispatches") -> None:
        """One compute pass. wgpu puts a barrier in it only where a dispatch depends on an earlier one."""
        set_pipeline, set_bind_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        encoder = self._encoder()
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
        current = None
        for pipeline, bind_group, uniform_offset, width, height in steps:
            if pipeline is not current:
                set_pipeline(compute, current := pipeline)
            set_bind_group(compute, 0, bind_group, 1, uniform_offset)
            dispatch(compute, width, height, 1)
        lib.wgpuComputePassEncoderEnd(compute)
        lib.wgpuComputePassEncoderRelease(compute)
        self._submit(encoder, doing)

    def _send(self, *commands: Any, doing: str = "write an array") -> None:
        self.guard.check(doing)  # invalid commands abort it too
        self._in_flight.append(lib.wgpuQueueSubmitForIndex(self.device.queue, len(commands), commands))
        self._staged_bytes = 0
        if len(self._in_flight) > MAX_IN_FLIGHT:
            self._poll(True, [self._in_flight.popleft()])

    def _poll(self, wait: bool, submission: Any = ffi.NULL) -> None:
        self.guard.check("wait for its work")
        lib.wgpuDevicePoll(self.device.handle, wait, submission)

    def _wait(self) -> None:
        if not self.software:
            self._notices_due += 1
            lib.wgpuQueueOnSubmittedWorkDone(self.device.queue, self._when_done[0])
            spin(self._is_done)
        self._poll(True)
        self._in_flight.clear()

    def _is_done(self) -> bool:
        # A poll that does not wait returns true even while work is running. Only the callbacks that it runs tell.
        self._poll(False)
        return not self._notices_due

    def _done(self, *_: Any) -> None:
        self._notices_due -= 1

    def _encoder(self) -> Any:
        return lib.wgpuDeviceCreateCommandEncoder(self.device.handle, ffi.NULL)

    def _submit(self, encoder: Any, doing: str) -> None:
        """All that is finished gets submitted: wgpu-native never frees a command buffer that was not."""
        commands = lib.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        try:
            self._send(commands, doing=doing)
        finally:
            lib.wgpuCommandBufferRelease(commands)
            lib.wgpuCommandEncoderRelease(encoder)

    def _read_into(self, result: memoryview, buffer: Any, offset: int) -> None:
        size = len(result)
        encoder = self._encoder()
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, buffer, offset, self._readback, 0, size)
        self._submit(encoder, "read an array")
        self._wait()
        lib.wgpuBufferMapAsync(self._readback, lib.WGPUMapMode_Read, 0, size, self._when_mapped[0])
        self._poll(True)
        self.guard.check("read an array")
        ffi.memmove(result, lib.wgpuBufferGetConstMappedRange(self._readback, 0, size), size)
        lib.wgpuBufferUnmap(self._readback)

    def _mapped(self, status: int, message: Any, *_: Any) -> None:
        if status != lib.WGPUMapAsyncStatus_Success:
            self.guard.report(text(message))

    def _pipeline(self, shader: Shader) -> Pipeline:
        if shader.source not in self._pipelines:
            self._pipelines[shader.source] = self.device.pipeline(shader)
        return self._pipelines[shader.source]

    def _bind(self, launch: Launch, uniforms: Any) -> tuple[Pipeline, Any]:
        shader = launch.dispatch.shader
        pipeline = self._pipeline(shader)
        spans = [(block_of(r.memory, r.offset, r.size).buffer, r.offset, r.size) for r in launch.dispatch.ranges]
        bind_group = self.device.bind_group(pipeline, [(uniforms, 0, len(launch.uniform)), *spans])
        self.guard.check(f"bind the arguments of {shader.name}")
        # A launch of no workgroups finds a fault now, and not later, when it would take other calls' work with it.
        # What is left to check depends only on the shader and on which bindings share a buffer.
        buffers = [span[0] for span in spans]
        trial = (pipeline, *map(buffers.index, buffers))
        if trial not in self._tried:
            self.run([_step(launch._replace(width=0), pipeline, bind_group, 0)], f"dispatch {shader.name}")
            self._tried.add(trial)
        return pipeline, bind_group

    def _bind_eager(self, launch: Launch) -> tuple[Pipeline, Any]:
        shader = launch.dispatch.shader
        key = (shader.source, *[(block_of(r.memory), r.offset, r.size) for r in launch.dispatch.ranges])
        if key in self._bind_groups:
            self._bind_groups.move_to_end(key)
            return self._bind_groups[key]
        bound = self._bind(launch, self._uniforms)
        self._bind_groups[key] = bound
        if len(self._bind_groups) > MAX_BIND_GROUPS:
            self._bind_groups.popitem(last=False)
        return bound

    def _create_block(self, size: int) -> Block:
        return Block(self.device.buffer(size, STORAGE), 0, size)

    def _destroy_blocks(self, blocks: list[Block]) -> None:
        self.synchronize()
        gone = set(blocks)
        for key in [key for key in self._bind_groups if any(span[0] in gone for span in key[1:])]:
            del self._bind_groups[key]
        for block in blocks:
            lib.wgpuBufferDestroy(block.buffer)


class WebGPURecording:
    """WebGPU's command buffers run once, so a replay encodes again, from bind groups that are ready."""

    def __init__(self, driver: WebGPUDriver, parts: list[list[Step]], dispatches: tuple[Dispatch, ...]) -> None:
        self._driver = driver
        self._chunks = list(_chunks(parts))
        self._dispatches = dispatches  # They keep the memory out of the pool.

    def replay(self) -> None:
        with self._driver.guard:
            self._driver.flush()
            for steps in self._chunks:
                self._driver.run(steps)


def _chunks(parts: list[list[Step]]) -> Iterator[list[Step]]:
    """The first is short, so that the device starts while the rest are encoded."""
    size = FIRST_CHUNK
    for steps in parts:
        while steps:
            yield steps[:size]
            steps, size = steps[size:], min(2 * size, LONGEST_CHUNK)


def _step(launch: Launch, pipeline: Pipeline, bind_group: Any, uniform_offset: int) -> Step:
    return Step(pipeline.handle, bind_group, ffi.new("uint32_t *", uniform_offset), launch.width, launch.height)
