"""Lays a format's codes out in *planes*: runs of 32-bit words that each hold the same bits of every value of a row.

Wherever a format keeps them, a kernel then finds a value's bits at a place that a few bits of its index give.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np

from deg.compiler.formats.codes import ZERO, Code, codes_of
from deg.compiler.formats.format import Format
from deg.compiler.ir.expr import Expr

Index = TypeVar("Index", Expr, np.ndarray)


@dataclass(frozen=True, eq=False)
class Plane:
    bits: np.ndarray
    """For each place in the block, the bits of its entry. Their count is a power of two."""
    period: int
    """How many neighbouring values share an entry."""

    @property
    def width(self) -> int:
        return self.bits.shape[1]

    @property
    def interleaved(self) -> bool:
        return self.period == 1 and self.width <= 8

    @property
    def span(self) -> int:
        """The values of the shortest run of whole words."""
        return self.period * 32 // self.width * (4 if self.interleaved else 1)

    def words(self, values: int) -> int:
        return -(-values // self.span) * (4 if self.interleaved else 1)

    def locate(self, k: Index) -> tuple[Index, Index]:
        """The word that has value `k`'s entry, and the entry's first bit there, in its byte if it is interleaved.

        Of each 16 terms of a sum, a thread of a matrix unit holds 2t, 2t + 1, 2t + 8 and 2t + 9. An interleaved word
        has those four, one to a byte, and narrower entries stack the next sixteens above them.
        """
        if self.interleaved:
            return k // self.span * 4 + k % 8 // 2, k % self.span // 16 * self.width
        return k // self.span, k % self.span // self.period * self.width


def half_and_byte(k: Index) -> tuple[Index, Index]:
    """Of an interleaved word, the first bit of the half that has value `k`'s byte, and of the byte in that half."""
    return k % 2 * 16, k % 16 // 8 * 8


@dataclass(frozen=True)
class Part:
    """Some neighbouring bits of a code, and where a plane's entry has them."""

    plane: Plane
    first: int
    width: int


@dataclass(frozen=True, eq=False)
class Arrangement:
    planes: tuple[Plane, ...]
    """Largest first."""
    parts: dict[Code, tuple[Part, ...]]
    """Each code's, from its lowest bits up."""
    slices: dict[Code, tuple[Code, int]]
    """The codes that are only some bits of another, from this one up."""
    span: int
    """The values of the shortest run of whole blocks that makes whole words in every plane."""


@cache
def arrange(format: Format) -> Arrangement | None:
    if not (codes := codes_of(format)):
        return None
    kept: list[Code] = []
    slices = {}
    for code in sorted(codes, key=lambda one: -one.width):
        homes = [(one, at) for one in kept if one.period == code.period for at in range(one.width - code.width + 1)]
        if home := next(
            ((one, at) for one, at in homes if (one.bits[:, at : at + code.width] == code.bits).all()), None
        ):
            slices[code] = home
        else:
            kept.append(code)

    parts: dict[Code, tuple[Part, ...]] = {}
    records: list[list[Code]] = []
    for code in kept:
        if code.period == 1 and code.width <= 8:
            sizes = [size for size in (8, 4, 2, 1) if code.width & size]
            pieces = np.split(code.bits, np.cumsum(sizes)[:-1], 1)
            parts[code] = tuple(Part(Plane(piece, 1), 0, piece.shape[1]) for piece in pieces)
            continue
        # Codes that the same values share go in one entry, so that one load has them all.
        fitting = (
            one for one in records if one[0].period == code.period and sum(c.width for c in one) + code.width <= 32
        )
        if record := next(fitting, None):
            record.append(code)
        else:
            records.append([code])
    for record in records:
        bits = np.hstack([code.bits for code in record])
        # An entry for many values gets a whole word, so that where it lies does not follow the tile.
        spare = (32 if record[0].period >= 128 else 1 << (bits.shape[1] - 1).bit_length()) - bits.shape[1]
        plane, first = Plane(np.pad(bits, ((0, 0), (0, spare)), constant_values=ZERO), record[0].period), 0
        for code in record:
            parts[code], first = (Part(plane, first, code.width),), first + code.width
    planes = dict.fromkeys(part.plane for some in parts.values() for part in some)
    span = math.lcm(format.values, *(plane.span for plane in planes))
    return Arrangement(tuple(sorted(planes, key=lambda one: one.period / one.width)), parts, slices, span)


@cache
def moves(format: Format) -> list[np.ndarray]:
    """How to lay out the blocks of one `Arrangement.span`, for each plane.

    An array has the axes (4, moves, bytes of the plane). With its four rows as `at, down, mask, up`, a byte of the
    plane is the bitwise or, over its moves, of `(blocks[at] >> down & mask) << up`.
    """
    arrangement = arrange(format)
    assert arrangement
    k, found = np.arange(arrangement.span), []
    for plane in arrangement.planes:
        word, first = plane.locate(k)
        first = first + word * 32 + (sum(half_and_byte(k)) if plane.interleaved else 0)
        own = plane.bits[k % format.values]
        sources = np.full(plane.words(arrangement.span) * 32, ZERO)
        before = (k // format.values * format.block_bytes * 8)[:, None]
        sources[first[:, None] + np.arange(plane.width)] = np.where(own == ZERO, ZERO, own + before)
        runs = [_runs(byte) for byte in sources.reshape(-1, 8).tolist()]
        most = max(1, *map(len, runs))
        found.append(np.array([one + [[0] * 4] * (most - len(one)) for one in runs]).transpose(2, 1, 0))
    return found


def _runs(sources: list[int]) -> list[list[int]]:
    """One byte's moves. Bits that come from one byte, and go equally far, share a move."""
    masks: dict[tuple[int, int], int] = {}
    for bit, source in enumerate(sources):
        if source != ZERO:
            key = source // 8, source % 8 - bit
            masks[key] = masks.get(key, 0) | 1 << min(bit, source % 8)
    return [[at, max(distance, 0), mask, max(-distance, 0)] for (at, distance), mask in masks.items()]
