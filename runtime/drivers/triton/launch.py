"""Compiles a plan's Triton functions, and launches them on bare addresses.

`function[grid](...)` works out a specialisation from the arguments at every call, which takes most of its time. A
generated function has only one, so it is compiled once and then started through the CompiledKernel's own launcher.
That is private, so under a release that has not been tried it is started as `kernel[grid](...)`.
"""

from __future__ import annotations

import ctypes
import importlib.util
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from deg.backends import code
from deg.backends.code import TritonFunction
from deg.compiler.errors import BackendError
from deg.compiler.ir import host
from deg.compiler.ir.plan import Launch, Plan
from deg.compiler.target import Target
from deg.runtime import plans, tensors
from deg.runtime.cache import cached_file
from deg.runtime.device import Array
from deg.runtime.drivers.triton import cuda
from deg.runtime.interrupts import held
from deg.runtime.jobs import Job
from deg.runtime.layout import Layout, Shape, dense
from deg.templates.triton_loader import deg_loaded

ALIGNMENT = 256
"""Of each scratch buffer, in bytes."""

_FEW = 16  # launches, up to which a shortcut packs their arguments beforehand

_function_of = lru_cache(4 * plans.KEPT)(code.triton_for)
_interpreting = threading.Lock()  # the interpreter patches `triton.language` while it runs

# Never evicted: a CUDA graph of the user's may launch a kernel long after the last call that asked for it.
_loaded: dict[tuple[Any, ...], Any] = {}

_Matrix = tuple[str, Shape, Shape, Shape]
"""A descriptor's type, shape, strides and block."""


def failure(what: str, error: BaseException) -> BackendError:
    return BackendError(f"triton: {what}: {str(error).strip() or type(error).__name__}")


@dataclass(frozen=True)
class _Pointer:
    """All that Triton asks of a tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@dataclass(frozen=True, slots=True)
class _Pass:
    function: TritonFunction
    kernel: Any
    """Compiled and loaded, or else the interpreter's function."""
    groups: int
    buffers: tuple[int, ...]
    """Places among the addresses."""
    descriptors: tuple[tuple[int, _Matrix], ...]
    parameters: tuple[float | int, ...]


class Launches:
    """A Runner. The addresses are those of its tensors, then those of its scratch buffers."""

    def __init__(self, job: Job, target: Target, place: torch.device, public: bool) -> None:
        plan, launches, scratch = _plan(job, target)
        # An empty tensor may have no address at all, and a masked load still needs one.
        scratch |= {name: 0 for name, layout in job.layouts.items() if not layout.elements}
        places = {name: place for place, name in enumerate([*job.layouts, *scratch])}
        self.name, self.place, self.gpu = job.program.name, place, place.index
        self.offsets, self.scratch_bytes = [], 0
        self.address_count = len(job.layouts) + len(scratch)
        for size in scratch.values():
            self.offsets.append(self.scratch_bytes)
            self.scratch_bytes += size + -size % ALIGNMENT or ALIGNMENT
        self.passes = [_pass(job, plan, launch, places, place) for launch in launches]
        self.has_descriptors = any(one.descriptors for one in self.passes)
        self.stream_of = None if public or place.type == "cpu" else triton.runtime.driver.active.get_current_stream

    def __call__(self, operands: Sequence[Any]) -> None:
        addresses = [one.layout.address if type(one) is Array else one.data_ptr() for one in operands]
        try:
            if self.offsets:
                # torch reuses this memory only for later work on the same stream, so it need not outlive the call.
                scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.place)
                base = scratch.data_ptr()
                addresses += [base + offset for offset in self.offsets]
            if self.gpu is None or torch.cuda.current_device() == self.gpu:
                self._start(self.stream_of and self.stream_of(self.gpu), *addresses)
            else:
                with held, torch.cuda.device(self.gpu):
                    self._start(self.stream_of and self.stream_of(self.gpu), *addresses)
        except Exception as error:
            raise self.failed(error) from error

    def failed(self, error: Exception) -> BackendError:
        return failure(f"{self.name} failed", error)

    def starter(self) -> tuple[Callable[..., None], Sequence[int]]:
        """For one thread's use: all the launches as one function of a stream and of the addresses at some places."""
        simple = self.stream_of and not self.has_descriptors and all(cuda.is_simple(one.kernel) for one in self.passes)
        if not simple or len(self.passes) > _FEW:
            return self._start, range(self.address_count)
        return cuda.starter([(one.kernel, one.groups, one.buffers, one.parameters) for one in self.passes])

    def _start(self, stream: int | None, *addresses: int) -> None:
        if self.gpu is None:
            self._interpret(addresses)
        elif len(self.passes) == 1:
            self._launch(addresses, stream)
        else:
            with held:
                self._launch(addresses, stream)

    def _launch(self, addresses: Sequence[int], stream: int | None) -> None:
        """With no stream, it leaves that to Triton's public launch."""
        if self.has_descriptors:
            # Encoding a descriptor needs a CUDA context, which a new thread lacks until it makes some call like this.
            torch.cuda.is_current_stream_capturing()
        for one in self.passes:
            if stream is None:
                one.kernel[(one.groups, 1, 1)](*_arguments(one, addresses.__getitem__, _Pointer))
                continue
            kernel, arguments = one.kernel, [addresses[place] for place in one.buffers]
            for place, matrix in one.descriptors:
                arguments.append(_descriptor(addresses[place], matrix))  # type: ignore[arg-type]
            # The three Nones are the launch's metadata, and the profiler's hooks before and after it.
            kernel.run(
                one.groups, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None,
                *arguments, *one.parameters,
            )  # fmt: skip

    def _interpret(self, addresses: Sequence[int]) -> None:
        with held, _interpreting, np.errstate(all="ignore"):
            for one in self.passes:
                arguments = _arguments(one, addresses.__getitem__, _host_tensor)
                one.kernel[(one.groups,)](*arguments, **one.function.options)


def _plan(job: Job, target: Target) -> tuple[Plan, list[Launch], dict[str, int]]:
    wide = bool(plans.long_arguments(job))
    while True:
        plan = plans.plan_of(job.program, target, wide=wide)
        launches = plan.launches(job.values)
        scratch = plan.scratch_bytes(launches, job.values)
        if wide or not plans.long_scratch(plan, scratch):
            return plan, launches, scratch
        wide = True


def _pass(job: Job, plan: Plan, launch: Launch, places: dict[str, int], place: torch.device) -> _Pass:
    function = _function_of(launch.kernel, plan)
    buffers = tuple(places[name] for name, _ in function.buffers)
    descriptors = tuple(
        (places[one.buffer], _matrix(_layout_of(one.buffer, job, plan), one.block)) for one in function.descriptors
    )
    parameters = tuple(plans.word(launch.values[name], dtype).item() for name, dtype in function.parameters)
    draft = _Pass(function, None, launch.groups, buffers, descriptors, parameters)
    try:
        kernel = _imported(function.source, function.name) if place.type == "cpu" else _compiled(draft, place)
    except Exception as error:
        raise failure(f"could not compile {function.name}", error) from error
    return _Pass(function, kernel, launch.groups, buffers, descriptors, parameters)


def _layout_of(buffer: str, job: Job, plan: Plan) -> Layout:
    if scratch := plan.scratch.get(buffer):
        return dense(scratch.dtype, tuple(host.evaluate(extent, job.values) for extent in scratch.shape))
    return job.layouts[buffer]


def _matrix(layout: Layout, block: Shape) -> _Matrix:
    """A descriptor has no empty axis, and wants an aligned stride even between rows of which there is one."""
    rows, columns = layout.shape
    if rows <= 1 or not columns:
        layout = dense(layout.dtype, (1, columns + -columns % ALIGNMENT or ALIGNMENT))
    return layout.dtype, (max(rows, 1), max(columns, 1)), (layout.strides[0], 1), block


def _arguments(one: _Pass, address_of: Callable[[int], int], tensor_at: Callable[[int, torch.dtype], Any]) -> list[Any]:
    """For `function[grid]`, which needs types beside the addresses."""
    typed = zip(one.buffers, one.function.buffers, strict=True)
    buffers = [tensor_at(address_of(place), tensors.torch_dtype(dtype)) for place, (_, dtype) in typed]
    descriptors = [_described(address_of(place), matrix, tensor_at) for place, matrix in one.descriptors]
    return [*buffers, *descriptors, *one.parameters]


def _described(
    address: int, matrix: _Matrix, tensor_at: Callable[[int, torch.dtype], Any] = _Pointer
) -> TensorDescriptor:
    dtype, shape, strides, block = matrix
    return TensorDescriptor(tensor_at(address, tensors.torch_dtype(dtype)), list(shape), list(strides), list(block))


_descriptor = lru_cache(4096)(_described)


def _host_tensor(address: int, dtype: torch.dtype) -> torch.Tensor:
    """The interpreter wants a real tensor, but takes only its address and type."""
    return torch.frombuffer((ctypes.c_char * 8).from_address(address), dtype=dtype, count=1)


@cache
def _imported(source: str, name: str) -> Any:
    """Triton reads a function's source from its file, so there must be one."""
    path = cached_file(("triton", source), ".py", source.encode)
    found = importlib.util.spec_from_file_location(f"deg_{name}", path)
    assert found and found.loader
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return getattr(module, name)


def _compiled(one: _Pass, place: torch.device) -> Any:
    function = one.function
    key = (function.source, function.name, function.buffers, function.descriptors, *function.options.items(), place)
    if key not in _loaded:
        jitted, arguments = _imported(function.source, function.name), _arguments(one, lambda _: 0, _Pointer)
        with torch.cuda.device(place):
            _loaded[key] = deg_loaded(jitted, *arguments, **function.options)
    return _loaded[key]
