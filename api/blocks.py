"""Random blocks of any format, whose values are finite and of about unit size. They are found by trial."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from deg.compiler import evaluate
from deg.compiler.dtypes import DTYPES, FLOATS
from deg.compiler.errors import ArgumentError
from deg.compiler.formats.format import Format
from deg.compiler.ir.expr import const, deep_recursion
from deg.compiler.ir.program import Store, Tensor, whole_domain
from deg.runtime.packed import Packed, pack

_KINDS = 251  # of block in a tensor, so that a large one costs no more trials than a small one
_ROUNDS = 300
_REDRAWN = 4  # bytes of a block in one round
_MODEST = (-2, 4)  # log2 of a block's largest value


@dataclass(frozen=True, eq=False, repr=False)
class Blocks(Packed):
    """A packed tensor that keeps the bytes that it was made from."""

    raw: np.ndarray

    @staticmethod
    def of(raw: np.ndarray, format: Format) -> "Blocks":
        made = pack(raw, format)
        return Blocks(made.data, made.packing, raw)


def random_blocks(format: Format, shape: list[int], generator: np.random.Generator) -> Blocks:
    """`shape` counts values."""
    kinds, count = _kinds(format), shape[-1] // format.values
    picked = kinds[generator.integers(len(kinds), size=math.prod(shape[:-1]) * count)]
    return Blocks.of(picked.reshape(*shape[:-1], count * format.block_bytes), format)


@cache
def _kinds(format: Format) -> np.ndarray:
    """Fields of floats are taken for scales. One that is kept in an integer is found by drawing a few bytes again."""
    generator = np.random.default_rng(0)
    blocks = generator.integers(256, size=(_KINDS, format.block_bytes), dtype=np.uint8)
    _draw_floats(blocks, format, 1, generator)
    typical = np.median(_exponents(blocks, format).max(1))
    _draw_floats(blocks, format, 2 ** np.clip(1 - typical, -12, 4), generator)
    faults = _faults(blocks, format)
    for _ in range(_ROUNDS):
        if not len(bad := np.flatnonzero(faults)) or len(bad) < _KINDS // 2:
            return blocks[faults == 0]
        tried, size = blocks[bad], (len(bad), _REDRAWN)
        places = generator.integers(format.block_bytes, size=size)
        np.put_along_axis(tried, places, generator.integers(256, size=size, dtype=np.uint8), 1)
        found = _faults(tried, format)
        better = found < faults[bad]
        blocks[bad[better]], faults[bad[better]] = tried[better], found[better]
    if not len(finite := blocks[_exponents(blocks, format).max(1) < 128]):
        raise ArgumentError(f"no random block of {format.name} was found whose values are all finite")
    return finite


def _draw_floats(blocks: np.ndarray, format: Format, size: float, generator: np.random.Generator) -> None:
    for field in (one for one in format.fields if one.dtype in FLOATS):
        shape = len(blocks), field.count
        drawn = size * generator.uniform(0.25, 1, shape) * generator.choice([-1, 1], shape)
        stored = drawn.astype(DTYPES[field.dtype].numpy).view(np.uint8)
        blocks[:, field.offset : field.offset + stored.shape[1]] = stored


def _faults(blocks: np.ndarray, format: Format) -> np.ndarray:
    """How far each block is from modest. Every value counts, so that mending one of several scales is a gain."""
    exponents = _exponents(blocks, format)
    return np.maximum(exponents - _MODEST[1], 0).mean(1) + np.maximum(_MODEST[0] - exponents.max(1), 0)


def _exponents(blocks: np.ndarray, format: Format) -> np.ndarray:
    """log2 of the size of each value, with 0 below every float and NaN above."""
    rows, values = pack(blocks, format), np.zeros((len(blocks), format.values), np.float32)
    source = Tensor("rows", rows.packing.stored[0], tuple(map(const, rows.data.shape)), "in")
    target = Tensor("values", "f32", tuple(map(const, values.shape)), "out")
    row, place = domain = whole_domain(target)
    with deep_recursion(), np.errstate(all="ignore"):
        value = rows.packing.decode(lambda word: source.read([row, word]), place)
        evaluate.run_statements([Store(target, (row, place), value, domain)], {"rows": rows.data, "values": values}, {})
        return np.nan_to_num(np.log2(np.abs(values)), nan=256, posinf=256, neginf=-256)
