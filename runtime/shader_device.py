"""Vulkan and WebGPU as devices: turns a launch plan and some arrays into a shader driver's dispatches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from deg.backends import code
from deg.backends.code import Shader
from deg.compiler.dtypes import DTYPES
from deg.compiler.errors import UnsupportedError
from deg.compiler.ir import host
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.plan import Launch, Plan
from deg.compiler.ir.program import VECTOR_BYTES
from deg.runtime import plans, tensors
from deg.runtime.device import Array, Device
from deg.runtime.driver import Dispatch, Memory, Range, ShaderDriver
from deg.runtime.drivers.pool import round_up
from deg.runtime.jobs import Job, Runner, SharedMemory, Step
from deg.runtime.layout import Layout
from deg.runtime.strided_copy import copy_job

# Shader memory has no addresses, so each allocation is given one, far from the others and from any of the host's.
_SPACING = 2**64
_serials = itertools.count(1)

_WORK_PER_ITERATION = 256

_shader_of = lru_cache(4 * plans.KEPT)(code.shader_for)


@dataclass(frozen=True)
class _Extent:
    """The bytes of one binding: where they start, counted from the address of an operand."""

    operand: int
    start: int
    size: int


@dataclass(frozen=True)
class _Pass:
    shader: Shader
    parameters: bytes
    extents: tuple[_Extent, ...]
    groups: int
    work: float


@dataclass(frozen=True)
class _Passes:
    """A Runner. The operands are its arrays, then its scratch buffers."""

    driver: ShaderDriver
    passes: tuple[_Pass, ...]
    scratch: tuple[int, ...]
    """Their sizes, largest first."""

    def __call__(self, arrays: Sequence[Array]) -> None:
        if self.passes:
            self.driver.submit(self.dispatches(arrays, [self.driver.allocate(size) for size in self.scratch]))

    def dispatches(self, arrays: Sequence[Array], scratch: Sequence[Memory]) -> list[Dispatch]:
        memories = [*(array.memory for array in arrays), *scratch]
        offsets = [array.offset for array in arrays] + [0] * len(scratch)
        return [
            Dispatch(
                one.shader,
                one.parameters,
                tuple([Range(memories[at.operand], offsets[at.operand] + at.start, at.size) for at in one.extents]),
                one.groups,
                one.work,
            )
            for one in self.passes
        ]


class ShaderDevice(Device):
    def __init__(self, name: str, driver: ShaderDriver) -> None:
        super().__init__()
        self.name, self.driver, self.target, self.software = name, driver, driver.target, driver.software
        self.description, self.drawback = driver.target.name, "it runs on the CPU" * driver.software
        self.alignment = max(driver.alignment, VECTOR_BYTES)
        self.neighbourhood = _SPACING // 2 if driver.exclusive_writes else 0

    @property
    def capacity(self) -> int | None:
        # A software driver's heap may be smaller than what it can allocate.
        return super().capacity if self.software else self.driver.capacity

    def synchronize(self) -> None:
        self.driver.synchronize()

    def allocate(self, size: int) -> tuple[Memory, int]:
        return self.driver.allocate(size), next(_serials) * _SPACING

    def clear(self, memory: Memory) -> None:
        self.driver.clear(memory)

    def upload(self, data: np.ndarray) -> Array:
        array = self.empty(data.shape, tensors.dtype_name(data.dtype))
        raw = _bytes_of(data)
        whole = raw.size // 4 * 4
        if whole:
            self.driver.write(array.memory, 0, raw[:whole].data)
        if whole < raw.size:
            self.driver.write(array.memory, whole, memoryview(raw[whole:].tobytes().ljust(4, b"\0")))
        return array

    def overwrite(self, array: Array, data: np.ndarray) -> None:
        if array.layout.is_dense and array.offset % 4 == 0 and data.nbytes % 4 == 0:
            self.driver.write(array.memory, array.offset, _bytes_of(data).data)
        else:
            source = self.upload(data)
            self.copier(source.layout, array.layout)([source, array])

    def download(self, array: Array) -> np.ndarray:
        data = np.empty(array.shape, DTYPES[array.dtype].numpy)
        if data.size:
            lead = array.offset % 4
            raw = self.driver.read(array.memory, array.offset - lead, round_up(lead + data.nbytes, 4))
            _bytes_of(data)[:] = np.frombuffer(raw, np.uint8, data.nbytes, lead)
        return data

    def replayer(self, steps: Sequence[Step]) -> Callable[[], None]:
        calls = [(runner, arrays) for runner, arrays in steps if isinstance(runner, _Passes)]
        # Calls run one after another, so all share the same few scratch buffers.
        sizes = itertools.zip_longest(*(runner.scratch for runner, _ in calls), fillvalue=0)
        scratch = [self.driver.allocate(max(column)) for column in sizes]
        dispatches = [one for runner, arrays in calls for one in runner.dispatches(arrays, scratch)]
        return self.driver.record(dispatches).replay if dispatches else lambda: None

    def copier(self, source: Layout, target: Layout) -> Runner:
        return self._passes(*copy_job(source, target))

    def prepare(self, job: Job) -> Runner:
        return self._passes(job, [0] * len(job.layouts))

    def _passes(self, job: Job, leads: Sequence[int]) -> _Passes:
        """`leads` says how many bytes before its array's address each of the job's tensors starts."""
        values, spans, placeholders = dict(job.values), {}, {}
        for operand, ((name, layout), lead) in enumerate(zip(job.layouts.items(), leads, strict=True)):
            skipped = layout.address % self.alignment
            values[f"{name}.offset"] = skipped // (layout.itemsize * job.program.tensors[name].grain)
            if layout.elements:
                spans[name] = _Extent(operand, -lead - skipped, skipped + layout.span)
            else:
                placeholders[name] = 1  # a binding cannot be empty
        plan, launches, scratch = self._plan(job, values, {name: span.size for name, span in spans.items()})
        used = {buffer.name for launch in launches for buffer in launch.kernel.buffers}
        buffers = sorted(
            (item for item in (scratch | placeholders).items() if item[0] in used), key=lambda item: -item[1]
        )
        spans |= {name: _Extent(len(job.layouts) + place, 0, size) for place, (name, size) in enumerate(buffers)}
        passes = tuple(self._pass(plan, launch, spans) for launch in launches)
        if self.driver.exclusive_writes:
            _check_exclusive(job, passes)
        return _Passes(self.driver, passes, tuple(size for _, size in buffers))

    def _plan(self, job: Job, values: host.Values, sizes: dict[str, int]) -> tuple[Plan, list[Launch], dict[str, int]]:
        """Scratch is known only from a plan, and any that is too large for one binding calls for another plan."""
        self._refuse_long(job, plans.long_arguments(job))
        pieces = self._pieces(sizes, {})
        while True:
            plan = plans.plan_of(job.program, self.target, tuple(sorted(pieces.items())))
            launches = plan.launches(values)
            scratch = plan.scratch_bytes(launches, values)
            self._refuse_long(job, plans.long_scratch(plan, scratch))
            if not (more := self._pieces(scratch, pieces)):
                # The new plan may need less than the one that the pieces were counted for, and no binding can be empty.
                least = {name: (pieces.get(name, 1) - 1) * self.target.binding_bytes + 1 for name in scratch}
                return plan, launches, {name: max(size, least[name]) for name, size in scratch.items()}
            pieces |= more

    def _pieces(self, sizes: dict[str, int], known: dict[str, int]) -> dict[str, int]:
        """The count of bindings of each buffer that needs more than it has."""
        counts = {name: -(-size // self.target.binding_bytes) for name, size in sizes.items()}
        return {name: count for name, count in counts.items() if count > known.get(name, 1)}

    def _refuse_long(self, job: Job, names: list[str]) -> None:
        if names:
            raise UnsupportedError(
                f"{job.program.name}: `{names[0]}` spans more than {self.name}'s limit of {LARGEST_SIZE:,} elements; "
                "split the call, or use the triton backend"
            )

    def _pass(self, plan: Plan, launch: Launch, spans: dict[str, _Extent]) -> _Pass:
        kernel, limit = launch.kernel, self.target.binding_bytes
        shader, extents = _shader_of(kernel, plan), []
        for binding in shader.bindings:
            span = spans[binding.buffer]
            size, skipped = round_up(span.size, VECTOR_BYTES), binding.piece * limit
            extents.append(_Extent(span.operand, span.start + skipped, min(size - skipped, limit)))
        words = b"".join(plans.word(launch.values[name], dtype).tobytes() for name, dtype in shader.parameters)
        iterations = max(host.evaluate(kernel.iterations, launch.values), 1)
        work = launch.groups * kernel.threads * iterations * _WORK_PER_ITERATION
        return _Pass(shader, words, tuple(extents), launch.groups, work)


def _check_exclusive(job: Job, passes: Sequence[_Pass]) -> None:
    """WebGPU lets one buffer be bound twice only to be read twice, or to be written in two separate ranges."""
    layouts = list(job.layouts.items())
    for one in passes:
        bound = []
        for binding, extent in zip(one.shader.bindings, one.extents, strict=True):
            if extent.operand < len(layouts) and (layout := layouts[extent.operand][1]).address >= _SPACING:
                bound.append((binding, layout, layout.address + extent.start, extent.size))
        for (first, layout, start, size), (second, other, other_start, other_size) in itertools.combinations(bound, 2):
            if start // _SPACING != other_start // _SPACING or not (first.writable or second.writable):
                continue
            apart = start + size <= other_start or other_start + other_size <= start
            if not (apart and first.writable and second.writable):
                raise SharedMemory(first.buffer if layout.elements < other.elements else second.buffer)


def _bytes_of(data: np.ndarray) -> np.ndarray:
    return data.reshape(-1).view(np.uint8)
