"""Arrays that stay on a device."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from deg.compiler.errors import ArgumentError
from deg.runtime import tensors
from deg.runtime.layout import Layout, Shape

if TYPE_CHECKING:
    from deg.runtime.device import Device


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
        data = host_values(values, self.dtype, "the data to write")
        if (data.shape, tensors.stored_type(data.dtype)) != (self.shape, self.dtype):
            given = f"{tensors.dtype_name(data.dtype)}{list(data.shape)}"
            raise ArgumentError(f"the data to write should be {self.dtype}{list(self.shape)}, but is {given}")
        if data.size:
            self.device.overwrite(self, tensors.converted(data, self.dtype))

    def copy(self) -> Array:
        """A dense copy, made on the device. It can be recorded."""
        twin = self.device.empty(self.shape, self.dtype)
        if self.layout.elements:
            self.device.run(self.device.copier(self.layout, twin.layout), [self, twin])
        return twin

    def reshape(self, *shape: Any) -> Array:
        """A view in another shape, one extent of which may be -1."""
        wanted = integers(shape[0] if len(shape) == 1 else shape, "a shape")
        count, known = self.layout.elements, math.prod(extent for extent in wanted if extent != -1)
        full = tuple(count // known if extent == -1 and known else extent for extent in wanted)
        if wanted.count(-1) > 1 or min(full, default=0) < 0 or math.prod(full) != count:
            raise ArgumentError(f"an array of shape {list(self.shape)} cannot take the shape {list(wanted)}")
        if (layout := self.layout.reshaped(full)) is None:
            raise ArgumentError(f"no view of this strided array has the shape {list(full)}; `.copy()` it first")
        return self._view(layout)

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in this order, or else reversed."""
        order = integers(axes[0] if len(axes) == 1 else axes, "the axes") or tuple(reversed(range(self.ndim)))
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


def integers(values: Any, what: str) -> Shape:
    items = values if isinstance(values, tuple | list) else [values]
    if not all(isinstance(item, int | np.integer) for item in items):
        raise ArgumentError(f"{what} should be whole numbers, but is {values!r}")
    return tuple(int(item) for item in items)


def host_values(values: Any, list_type: str | None, what: str) -> np.ndarray:
    """Any kind of tensor as a NumPy array. Python's numbers and lists take the given type."""
    if isinstance(values, list | tuple | int | float):
        return tensors.from_list(values, list_type, what)
    if not (isinstance(values, np.ndarray | np.generic | Array) or tensors.is_torch(values)):
        raise ArgumentError(f"{what} should be an array, a tensor or a list, but is {type(values).__name__}")
    tensors.check_readable(values, what)
    return tensors.to_numpy(values)
