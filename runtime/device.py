"""What every backend offers: arrays, recorded graphs, and a way to run a program."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from deg.compiler.errors import ArgumentError, BackendError
from deg.compiler.ir.program import VECTOR_BYTES, Program
from deg.compiler.target import Target
from deg.runtime import tensors
from deg.runtime.array import Array, host_values, integers
from deg.runtime.layout import Layout, Shape, dense

if TYPE_CHECKING:
    from deg.runtime.shortcuts import Example, Shortcut

Runner = Callable[[Sequence[Any]], None]
"""Prepared work. It takes tensors that the device holds, laid out as those that it was prepared for."""

Step = tuple[Runner, Sequence[Any]]


@dataclass(frozen=True)
class Job:
    program: Program
    layouts: dict[str, Layout]
    """Of each tensor, in the program's shape for it, and in the order in which the runner will be given them."""
    values: dict[str, Any]
    """Dimensions, scalars and strides."""


class SharedMemory(Exception):
    """The device cannot bind this tensor beside another in the same memory. It must be given a copy."""

    def __init__(self, name: str) -> None:
        self.name = name


class _PerThread(threading.local):
    recording: list[Step] | None = None


class Graph:
    """The calls that `device.record()` captured."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._steps: Sequence[Step] = ()
        self._replay: Callable[[], None] | None = None

    def replay(self) -> None:
        """Runs the calls again, on what their arrays hold now. It does not wait for them."""
        if self._replay is None:
            raise BackendError("a graph can be replayed only after its `with device.record()` block has completed")
        if self.device.recording is None:
            self._replay()
        else:
            self.device.recording.extend(self._steps)


class Device(ABC):
    name: str
    """The backend's."""
    description: str
    """What it runs on, for people."""
    target: Target
    software: bool
    """Whether it runs on the CPU."""
    alignment = VECTOR_BYTES
    """Work prepared for one address serves any other that differs from it by a multiple of this many bytes."""
    neighbourhood = 0
    """The distance in bytes up to which it may matter to `prepare` that two tensors are close, if not overlapping."""

    def __init__(self) -> None:
        self._thread = _PerThread()

    def __repr__(self) -> str:
        return f"<deg.Device {self.name}: {self.description}>"

    def array(self, values: Any, dtype: Any = None) -> Array:
        """A copy on the device of an array, a tensor or a list, converted if a type is given. int64 becomes i32."""
        dtype = None if dtype is None else tensors.stored_type(dtype)
        data = host_values(values, dtype, "the data of an array")
        return self.upload(tensors.converted(data, dtype or tensors.stored_type(data.dtype)))

    def zeros(self, shape: int | Sequence[int], dtype: Any = "f32") -> Array:
        extents = integers(shape, "a shape")
        if min(extents, default=0) < 0:
            raise ArgumentError(f"a shape should have no negative extent, but is {list(extents)}")
        array = self.empty(extents, tensors.stored_type(dtype))
        self.clear(array.memory)
        return array

    @contextmanager
    def record(self) -> Iterator[Graph]:
        """Captures the calls that this thread makes on this device, and runs none of them."""
        self.refuse_while_recording("`record()`")
        graph, steps = Graph(self), list[Step]()
        self._thread.recording = steps
        try:
            yield graph
        finally:
            self._thread.recording = None
        graph._steps, graph._replay = steps, self.replayer(steps)

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all the work given so far."""

    # The rest is for the runtime.

    @property
    def recording(self) -> list[Step] | None:
        return self._thread.recording

    def refuse_while_recording(self, what: str) -> None:
        if self.recording is not None:
            raise BackendError(f"{what} cannot be recorded; move it out of the `with device.record()` block")

    def run(self, runner: Runner, operands: Sequence[Any]) -> None:
        if (recording := self._thread.recording) is None:
            runner(operands)
        else:
            recording.append((runner, operands))

    def empty(self, shape: Shape, dtype: str) -> Array:
        layout = dense(dtype, shape)
        memory, base = self.allocate(layout.elements * layout.itemsize)
        return Array(self, memory, base, Layout(dtype, shape, layout.strides, base))

    def holds(self, tensor: Any) -> bool:
        """Whether a kernel can use the tensor where it lies."""
        return isinstance(tensor, Array) and tensor.device is self

    def allocator(self, shape: Shape, dtype: str, like: Any) -> Callable[[], Any]:
        """Makes dense tensors of the same kind as `like`, if the device holds that, and else arrays."""
        return partial(self.empty, shape, dtype)

    def shortcut(self, example: Example) -> Shortcut | None:
        """A quicker way to make calls like this one, if the device has any."""
        return None

    def upload(self, data: np.ndarray) -> Array:
        """A new array that holds dense data."""
        array = self.empty(data.shape, tensors.dtype_name(data.dtype))
        if data.size:
            self.overwrite(array, data)
        return array

    def replayer(self, steps: Sequence[Step]) -> Callable[[], None]:
        def replay() -> None:
            for runner, operands in steps:
                runner(operands)

        return replay

    @abstractmethod
    def allocate(self, size: int) -> tuple[Any, int]:
        """New memory and its address."""

    @abstractmethod
    def clear(self, memory: Any) -> None: ...

    @abstractmethod
    def overwrite(self, array: Array, data: np.ndarray) -> None:
        """Fills any view that is not empty from dense data."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """A copy of a dense array."""

    @abstractmethod
    def copier(self, source: Layout, target: Layout) -> Runner:
        """Copies its first tensor to its second. They have any strides, are not empty, and share no allocation."""

    @abstractmethod
    def prepare(self, job: Job) -> Runner:
        """Compiles what the job needs, and raises if the device cannot do it."""
