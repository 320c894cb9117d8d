"""A device, and the arrays and recorded graphs that live on it."""

from __future__ import annotations

import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from deg.compiler.errors import ArgumentError, BackendError
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.target import Target
from deg.runtime import tensors
from deg.runtime.interrupts import AlwaysClosed, held
from deg.runtime.jobs import Example, Job, Runner, Shortcut, Step
from deg.runtime.layout import Layout, Shape, dense
from deg.runtime.packed import Packed


class Array:
    """A view of device memory. Make one with `device.array` or `device.zeros`; the last view to go frees the memory."""

    __slots__ = ("__weakref__", "base", "device", "layout", "memory")

    def __init__(self, device: Device, memory: Any, base: int, layout: Layout) -> None:
        self.device, self.memory, self.layout = device, memory, layout
        self.base = base
        """The address of the memory's first byte."""

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> str:
        """The name that specs use, such as "f16"."""
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def offset(self) -> int:
        """In bytes, from the start of the memory."""
        return self.layout.address - self.base

    def numpy(self) -> np.ndarray:
        """A copy on the host. It waits for the work that came before."""
        self.device.refuse_while_recording("`.numpy()`")
        return self.device.download(self if self.layout.is_dense else self.copy())

    def write(self, values: Any) -> None:
        """Replaces the elements with those of an array, tensor or list of the same shape and type."""
        self.device.refuse_while_recording("`.write()`")
        data = _host_values(values, self.dtype, "the data to write")
        if (data.shape, tensors.stored_type(data.dtype)) != (self.shape, self.dtype):
            given = f"{tensors.dtype_name(data.dtype)}{list(data.shape)}"
            raise ArgumentError(f"the data to write should be {self.dtype}{list(self.shape)}, but is {given}")
        if data.size:
            self.device.overwrite(self, tensors.converted(data, self.dtype, "the data to write"))

    def copy(self) -> Array:
        """A dense copy, made on the device. It can be recorded."""
        twin = self.device.empty(self.shape, self.dtype)
        if self.layout.elements:
            self.device.run(self.device.copier(self.layout, twin.layout), [self, twin])
        return twin

    def reshape(self, *shape: Any) -> Array:
        """A view in another shape, one extent of which may be -1."""
        wanted = _integers(shape[0] if len(shape) == 1 else shape, "a shape")
        count, known = self.layout.elements, math.prod(extent for extent in wanted if extent != -1)
        full = tuple(count // known if extent == -1 and known else extent for extent in wanted)
        if wanted.count(-1) > 1 or min(full, default=0) < 0 or math.prod(full) != count:
            raise ArgumentError(f"an array of shape {list(self.shape)} cannot take the shape {list(wanted)}")
        if (layout := self.layout.reshaped(full)) is None:
            raise ArgumentError(f"no view of this strided array has the shape {list(full)}; `.copy()` it first")
        return self._view(layout)

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in this order, or else reversed."""
        order = _integers(axes[0] if len(axes) == 1 else axes, "the axes") or tuple(reversed(range(self.ndim)))
        if sorted(axis + self.ndim * (axis < 0) for axis in order) != list(range(self.ndim)):
            raise ArgumentError(f"the axes should name each of the array's {self.ndim} once, but are {list(order)}")
        return self._view(self.layout.permuted(order))

    @property
    def T(self) -> Array:
        return self.transpose()

    def __getitem__(self, key: Any) -> Array:
        return self._view(self.layout.indexed(key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<deg.Array {self.dtype}{list(self.shape)} on {self.device.name}>"

    def _view(self, layout: Layout) -> Array:
        return Array(self.device, self.memory, self.base, layout)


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
    drawback = ""
    """Why it is used only when it is asked for by name, if it is."""
    gpu: int | None = None
    """The number by which torch knows its GPU, if it uses torch's memory."""
    alignment = VECTOR_BYTES
    """Work prepared for one address serves any other that differs from it by a multiple of this many bytes."""
    neighbourhood = 0
    """The distance in bytes up to which it may matter to `prepare` that two tensors are close, if not overlapping."""

    def __init__(self) -> None:
        self._thread = _PerThread()

    def __repr__(self) -> str:
        return f"<deg.Device {self.name}: {self.description}>"

    @property
    def capacity(self) -> int | None:
        """The bytes of memory that it has in all, or None where its API does not say."""
        if not (self.software and hasattr(os, "sysconf")):
            return None
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def array(self, values: Any, dtype: Any = None) -> Array:
        """A copy on the device of an array, a tensor or a list, converted if a type is given. int64 becomes i32."""
        if isinstance(values, Packed):
            if dtype is not None:
                raise ArgumentError(f"a packed tensor keeps its format, {values.format.name}, so it takes no type")
            return Packed(self.array(values.data), values.packing)  # type: ignore[return-value]
        dtype = None if dtype is None else tensors.stored_type(dtype)
        data = _host_values(values, dtype, "the data of an array")
        return self.upload(tensors.converted(data, dtype or tensors.stored_type(data.dtype), "the data of an array"))

    def zeros(self, shape: int | Sequence[int], dtype: Any = "f32") -> Array:
        extents = _integers(shape, "a shape")
        if min(extents, default=0) < 0:
            raise ArgumentError(f"a shape should have no negative extent, but is {list(extents)}")
        array = self.empty(extents, tensors.stored_type(dtype))
        self.clear(array.memory)
        return array

    def record(self) -> AbstractContextManager[Graph]:
        """Captures the calls that this thread makes on this device, and runs none of them."""
        return AlwaysClosed(self._record())

    @contextmanager
    def _record(self) -> Iterator[Graph]:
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
        return self.allocator(shape, dtype, None)()

    def holds(self, tensor: Any) -> bool:
        """Whether a kernel can use the tensor where it lies."""
        return isinstance(tensor, Array) and tensor.device is self

    def allocator(self, shape: Shape, dtype: str, like: Any) -> Callable[[], Any]:
        """Makes dense tensors of the same kind as `like`, if the device holds that, and else arrays."""
        layout = dense(dtype, shape)
        size, strides = layout.elements * layout.itemsize, layout.strides

        def allocate() -> Array:
            memory, base = self.allocate(size)
            return Array(self, memory, base, Layout(dtype, shape, strides, base))

        return allocate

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
            with held:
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


def _integers(values: Any, what: str) -> Shape:
    items = values if isinstance(values, tuple | list) else [values]
    if not all(isinstance(item, int | np.integer) for item in items):
        raise ArgumentError(f"{what} should be whole numbers, but is {values!r}")
    return tuple(int(item) for item in items)


def _host_values(values: Any, list_type: str | None, what: str) -> np.ndarray:
    """Any kind of tensor as a NumPy array. Python's numbers and lists take the given type."""
    if isinstance(values, list | tuple | int | float):
        return tensors.from_list(values, list_type, what)
    if not (isinstance(values, np.ndarray | np.generic | Array) or tensors.is_torch(values)):
        raise ArgumentError(f"{what} should be an array, a tensor or a list, but is {type(values).__name__}")
    tensors.check_readable(values, what)
    return tensors.to_numpy(values)
