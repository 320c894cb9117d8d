"""Where a tensor's elements lie in memory: the arithmetic of views, and whether two of them meet."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from deg.compiler.dtypes import DTYPES
from deg.compiler.errors import ArgumentError

Shape = tuple[int, ...]

_OVERLAP_EFFORT = 100_000  # steps of an exact search that is exponential at worst


class Layout(NamedTuple):
    dtype: str
    shape: Shape
    strides: Shape
    """In elements."""
    address: int = 0
    """Of the first element, in bytes. 0 stands for an allocation that is still to be made."""

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> list[tuple[int, int]]:
        """The extent and stride of each axis whose stride matters."""
        return [(extent, stride) for extent, stride in zip(self.shape, self.strides, strict=True) if extent != 1]

    @property
    def is_dense(self) -> bool:
        return not self.elements or self.steps == dense(self.dtype, self.shape).steps

    @property
    def bounds(self) -> tuple[int, int]:
        """The address of its lowest byte, and the one after its highest."""
        if 0 in self.shape:
            return self.address, self.address
        low, high = 0, 1
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return self.address + low * self.itemsize, self.address + high * self.itemsize

    @property
    def span(self) -> int:
        """In bytes."""
        low, high = self.bounds
        return high - low

    @property
    def repeats(self) -> bool:
        """Whether two of its elements may be one in memory, as in a broadcast."""
        reach = 0
        for stride, extent in sorted((abs(stride), extent) for extent, stride in self.steps):
            if stride <= reach:
                return self.elements > 0
            reach += stride * (extent - 1)
        return False

    def same_as(self, other: Layout) -> bool:
        mine, theirs = ((one.dtype, one.shape, one.address, one.steps) for one in (self, other))
        return mine == theirs

    def overlaps(self, other: Layout) -> bool:
        """Whether they share a byte. Interleaved views, such as the q and k of a fused projection, do not."""
        (low, high), (other_low, other_high) = self.bounds, other.bounds
        if max(low, other_low) >= min(high, other_high):
            return False
        origin = min(low, other_low) - 1
        try:
            return np.shares_memory(self._outline(origin), other._outline(origin), _OVERLAP_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _outline(self, origin: int) -> np.ndarray:
        """A NumPy array with this geometry and no memory behind it. It must never be read."""
        interface = {
            "version": 3,
            "typestr": f"<u{self.itemsize}",
            "shape": self.shape,
            "strides": tuple(stride * self.itemsize for stride in self.strides),
            "data": (self.address - origin, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same elements in a shape of the same count, or None if no strides describe that."""
        if shape == self.shape:
            return self
        if self.is_dense:
            return dense(self.dtype, shape, self.address)
        runs = merged([(extent, (stride,)) for extent, stride in self.steps])
        strides, left, stride = [], 1, 1
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                left, (stride,) = runs.pop()
            if left % extent:
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return Layout(self.dtype, shape, tuple(reversed(strides)), self.address)

    def permuted(self, axes: Sequence[int]) -> Layout:
        return self._replace(shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))

    def indexed(self, key: Any) -> Layout:
        """NumPy's basic indexing."""
        items = list(key) if isinstance(key, tuple) else [key]
        gaps = [place for place, item in enumerate(items) if item is Ellipsis]
        spare = len(self.shape) - sum(item is not None and item is not Ellipsis for item in items)
        if spare < 0 or len(gaps) > 1:
            raise IndexError(f"too many indices for an array of shape {list(self.shape)}")
        place = gaps[0] if gaps else len(items)
        items[place : place + 1] = [slice(None)] * spare
        axes = iter(zip(self.shape, self.strides, strict=True))
        kept, first = [], 0
        for item in items:
            extent, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                chosen = range(extent)[item or slice(None)]
                kept.append((len(chosen), stride * chosen.step))
                first += chosen.start * stride if chosen else 0
            elif isinstance(item, bool) or not isinstance(item, int | np.integer):
                raise ArgumentError(f"a view takes whole numbers, slices, `...` and None, not {type(item).__name__}")
            elif -extent <= item < extent:
                first += operator.index(item) % extent * stride
            else:
                raise IndexError(f"index {item} is out of range for an axis of {extent}")
        shape, strides = tuple(extent for extent, _ in kept), tuple(stride for _, stride in kept)
        return Layout(self.dtype, shape, strides, self.address + first * self.itemsize * (0 not in shape))


def dense(dtype: str, shape: Shape, address: int = 0) -> Layout:
    return Layout(dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), address)


def merged(axes: Sequence[tuple[int, Shape]]) -> list[tuple[int, Shape]]:
    """Joins neighbouring axes that step evenly. An axis is its extent, and its stride in each of some tensors."""
    runs: list[tuple[int, Shape]] = []
    for extent, strides in axes:
        if runs and runs[-1][1] == tuple(stride * extent for stride in strides):
            runs[-1] = (runs[-1][0] * extent, strides)
        elif extent != 1:
            runs.append((extent, strides))
    return runs
