"""Weights on their way from a file to a device. The host holds only the one that is being copied."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from config import Config, Shape

import deg

BYTES = {"f32": 4, "f16": 2, "bf16": 2}

Matrix = deg.Array | deg.Packed


@dataclass(frozen=True)
class Stored:
    """A tensor that is still in its file. `np.asarray` reads it."""

    spans: tuple[tuple[Path, int, int], ...]
    """Its bytes, in order: each part's file, offset and length. Hugging Face stores experts one by one."""
    shape: Shape
    dtype: np.dtype
    format: str = ""
    """One of deg's, if the tensor is quantised. It then reads as rows of bytes."""

    @property
    def nbytes(self) -> int:
        return sum(length for _, _, length in self.spans)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        data, filled = np.empty(self.nbytes, np.uint8), 0
        for path, offset, length in self.spans:
            with path.open("rb") as file:
                file.seek(offset)
                if file.readinto(data[filled : (filled := filled + length)].data) != length:
                    raise ValueError(f"{path} is cut short")
        return np.asarray(data.view(self.dtype).reshape(*self.shape[:-1], -1), dtype)


Weights = Mapping[str, Stored | np.ndarray]


def format_of(weight: Stored | np.ndarray) -> str:
    return weight.format if isinstance(weight, Stored) else ""


def check_weights(config: Config, weights: Weights, dtype: str) -> int:
    """Refuses weights that do not fit the configuration, without reading any. Gives their bytes on a device."""
    shapes, total = config.shapes(), 0
    if "lm_head.weight" in weights:
        shapes["lm_head.weight"] = (config.vocabulary, config.width)
    for name, shape in shapes.items():
        if name not in weights:
            raise ValueError(f"the checkpoint has no '{name}'")
        if (weight := weights[name]).shape != shape:
            raise ValueError(f"'{name}' should have the shape {list(shape)}, but has {list(weight.shape)}")
        if format_of(weight) and len(shape) == 1:
            raise ValueError(f"'{name}' should hold floats, but is in the format {format_of(weight)}")
        total += weight.nbytes if format_of(weight) else math.prod(shape) * BYTES[dtype]
    return total


def check_room(device: deg.Device, weights: int, context: int) -> None:
    room = device.capacity or _allocatable(device, weights + context)
    if weights + context > room:
        mend = "a smaller or more quantised model" if weights > room else "fewer tokens or sequences"
        raise ValueError(
            f"the weights take {weights / 1e9:,.1f} GB and the context {context / 1e9:,.1f} GB, but "
            f"{device.description} has room for {room / 1e9:,.1f} GB; try {mend}"
        )


def _allocatable(device: deg.Device, wanted: int) -> int:
    """WebGPU does not say how much memory a GPU has."""
    held, size = list[deg.Array](), 2**27
    with suppress(deg.BackendError):
        while len(held) * size < wanted:
            held.append(device.zeros(size, "u8"))
    return len(held) * size


@dataclass(frozen=True)
class Loader:
    """Copies the weights under one prefix of their names to the device."""

    device: deg.Device
    weights: Weights
    dtype: str
    progress: Callable[[int], None]
    prefix: str = ""

    def under(self, prefix: str) -> "Loader":
        return Loader(self.device, self.weights, self.dtype, self.progress, f"{self.prefix}{prefix}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def format(self, name: str) -> str:
        return format_of(self.weights[f"{self.prefix}{name}.weight"])

    def rows(self, name: str) -> int:
        return self.weights[f"{self.prefix}{name}.weight"].shape[0]

    def read(self, name: str) -> np.ndarray:
        data = np.asarray(self.weights[self.prefix + name])
        self.progress(data.nbytes if format_of(self.weights[self.prefix + name]) else data.size * BYTES[self.dtype])
        return data

    def bias(self, name: str) -> np.ndarray:
        data = self.read(f"{name}.bias") if self.has(f"{name}.bias") else np.zeros(self.rows(name))
        return data.astype(np.float32)

    def norm(self, *names: str, offset: bool = False) -> deg.Array:
        """Qwen3.5 stores most of its norms' weights as an offset from one."""
        data = np.concatenate([self.read(f"{name}.weight").astype(np.float32) for name in names])
        return self.device.array(data + offset)

    def matrix(self, *names: str) -> Matrix:
        """The rows of these weights, which have one format, one after another. Each expert's stay together."""
        data, *others = [self.read(f"{name}.weight") for name in names]
        format = self.format(names[0])
        if others:
            data = np.concatenate([data, *others], axis=-2, dtype=np.uint8 if format else np.float32)
        matrix: Matrix
        if not format:
            matrix = self.device.array(data, self.dtype)
        elif self.device.software:
            matrix = self.device.array(deg.packed(data, format))
        else:  # A GPU lays the blocks out much sooner than the host does.
            matrix = deg.packed(self.device.array(data), format)
        self.device.synchronize()  # or a driver may keep its own copies on the host until the first step
        return matrix
