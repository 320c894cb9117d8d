"""Packed tensors: rows of a block format, laid out once for the kernels that read them."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from deg.compiler.dtypes import DTYPES
from deg.compiler.errors import ArgumentError
from deg.compiler.formats.format import Format
from deg.compiler.formats.packing import Packing
from deg.compiler.formats.planes import arrange, moves
from deg.runtime import tensors
from deg.runtime.layout import Shape

_AT_ONCE = {True: 2**26, False: 2**19}  # bytes, on a GPU and in the host's cache

formats_in_use: dict[str, Format] = {}
"""By fingerprint, for a compiled graph, which can hold text but not a format."""


@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """A read-only tensor whose last axis is blocks of a format. It can stand for any input of floats."""

    data: Any
    """An array or tensor, in deg's own layout."""
    packing: Packing

    @property
    def shape(self) -> Shape:
        """Counts values."""
        return (*self.data.shape[:-1], self.packing.width)

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def format(self) -> Format:
        return self.packing.format

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.data.shape)) * DTYPES[self.packing.stored[0]].size

    @property
    def device(self) -> Any:
        """torch's device or deg's, or "cpu" for NumPy's bytes."""
        return getattr(self.data, "device", "cpu")

    def to(self, device: Any) -> "Packed":
        """On one of torch's devices, or on one of deg's. Its layout is the same everywhere."""
        if hasattr(device, "array"):
            return device.array(self)
        import torch

        if not isinstance(device, str | int | torch.device):
            raise ArgumentError(f"a packed tensor keeps its format, so `.to` takes a device, but was given {device}")
        data = self.data if tensors.is_torch(self.data) else torch.from_numpy(np.array(self.data))
        return Packed(data.to(device), self.packing)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        formats_in_use.setdefault(self.format.fingerprint, self.format)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Packed":
        items = list(key) if isinstance(key, tuple) else [key]
        if not any(item is Ellipsis for item in items):
            items.append(Ellipsis)
        named = sum(map(_axes_taken, items))
        last = next((item for item in reversed(items) if item is not Ellipsis or named < self.ndim), Ellipsis)
        if last is not Ellipsis and not (isinstance(last, slice) and last == slice(None)):
            raise ArgumentError(
                f"only the leading axes of a packed tensor can be sliced, and this reaches the last of "
                f"{self.format.name}{list(self.shape)}; slice its bytes by whole blocks, and pack those"
            )
        return Packed(self.data[key], self.packing)

    def __repr__(self) -> str:
        return f"<deg.Packed {self.format.name}{list(self.shape)}>"


def _axes_taken(item: Any) -> int:
    """By one item of a subscript."""
    if hasattr(item, "dtype") and tensors.dtype_name(item.dtype) == "bool":
        return item.ndim
    return int(item is not None and item is not Ellipsis)


def pack(data: Any, format: Format) -> Packed:
    if not (isinstance(data, np.ndarray) or tensors.is_torch(data)):
        raise ArgumentError(f"the bytes to pack should be an array or a tensor, not a {type(data).__name__}")
    tensors.check_readable(data, "the bytes to pack")
    packing, (*rows, length) = packing_for(tensors.dtype_name(data.dtype), data.shape, format), data.shape
    laid_out = _laid_out(data.reshape(int(np.prod(rows)), length), packing)
    return Packed(laid_out.reshape(*rows, packing.stored[1]), packing)


def packing_for(dtype: str, shape: Shape, format: Format) -> Packing:
    """Refuses bytes that are not rows of whole blocks."""
    if dtype != "u8" or not shape:
        raise ArgumentError(f"the bytes to pack should be u8[..., bytes a row], but are {dtype}{list(shape)}")
    length = shape[-1]
    blocks, rest = divmod(length, format.block_bytes)
    if rest:
        raise ArgumentError(
            f"a row of {length:,} bytes is not whole blocks of {format.name}, which take {format.block_bytes} bytes "
            f"for {format.values} values: {rest} bytes are left over"
        )
    formats_in_use.setdefault(format.fingerprint, format)
    return Packing(format, blocks * format.values)


def _laid_out(rows: Any, packing: Packing) -> Any:
    """NumPy and torch spell all of this alike, so a tensor on a GPU is laid out there."""
    on_torch, format = tensors.is_torch(rows), packing.format
    library = sys.modules["torch"] if on_torch else np
    place = {"device": rows.device} if on_torch else {}

    def zeros(*shape: int) -> Any:
        return library.zeros(shape, dtype=library.uint8, **place)

    if not (packing.starts and (arrangement := arrange(format))):
        result = zeros(*rows.shape)
        result[...] = rows
        return result
    result = zeros(len(rows), 4 * packing.starts[-1])
    spans, span_bytes = -(-packing.width // arrangement.span), arrangement.span // format.values * format.block_bytes
    tables = [
        (library.asarray(table[0].copy(), **place), library.asarray(table[1:].astype(np.uint8), **place))
        for table in moves(format)
    ]
    step = max(_AT_ONCE[on_torch and rows.is_cuda] // rows.shape[1], 1)
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        blocks = zeros(len(some), spans * span_bytes)
        blocks[:, : rows.shape[1]] = some
        blocks = blocks.reshape(-1, span_bytes)
        for plane, start, (sources, (downs, masks, ups)) in zip(
            arrangement.planes, packing.starts, tables, strict=False
        ):
            found = zeros(len(blocks), sources.shape[1])
            for at, down, mask, up in zip(sources, downs, masks, ups, strict=True):
                found |= (blocks[:, at] >> down & mask) << up
            count = 4 * plane.words(packing.width)
            result[first : first + step, 4 * start : 4 * start + count] = found.reshape(len(some), -1)[:, :count]
    return result.view(library.int32)
