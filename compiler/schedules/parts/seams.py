"""Counts the keys of several segments as one sequence, so that where a key is stored changes no bit.

Each segment takes the whole blocks of its stretch. A block with keys of several segments is a *seam*, and goes with the
last of them. A chunk that runs on past a segment's last block is handed to the next, unfinished.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from deg.compiler.ir.algebra import apply, convert, equal, maximum, minimum, select
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, While
from deg.compiler.schedules.attention_form import Segment
from deg.compiler.schedules.parts.emit import Emitter
from deg.compiler.schedules.parts.places import Scope
from deg.compiler.schedules.parts.rounds import Ends, agreeing, any_of, ends_of


@dataclass(frozen=True)
class Stretch:
    """A segment's part of each row's sequence. Positions may wrap, so blocks and chunks are powers of two."""

    segment: Segment
    ends: Ends
    position: Expr
    """Of its origin, in the sequence."""
    length: Expr | None
    """None for the last."""

    def whole_blocks(self, block: int, chunk: int) -> Ends:
        """The keys that no seam has. The origin is the key, often a negative one, at which their first chunk begins."""
        low, high, origin = self.ends
        if self.segment.before:
            low = maximum(low, origin + -self.position % block)
        if self.length is not None:
            high = minimum(high, origin + self.length - (self.position + self.length) % block)
        return Ends(low, high, origin - self.position % chunk)

    def first_chunk(self, chunk: int) -> Expr:
        """The position of the chunk in which it begins."""
        return self.position - self.position % chunk

    def last_chunk(self, chunk: int) -> Expr:
        """The first key of the chunk in which the next segment begins."""
        assert self.length is not None
        return self.ends.origin + self.length - (self.position + self.length) % chunk

    def passes_through(self, size: int) -> Expr:
        """Whether it begins and ends within one block or chunk, which it then takes over and hands on."""
        if self.length is None or not self.segment.before:
            return const(False)
        return self.length < size - self.position % size

    def hands_on(self, block: int, chunk: int) -> Expr:
        """Whether the next segment has a state to take over."""
        low, high, _ = self.whole_blocks(block, chunk)
        return self.passes_through(chunk) | ((low < high) & (high > self.last_chunk(chunk)))


def stretches(code: Emitter, last: Segment, scope: Scope) -> list[Stretch]:
    """Of a sequence's segments, up to `last`."""
    found, position = [], const(0)
    for segment in (*last.before, last):
        ends, length = ends_of(code, segment, scope), None
        if segment.end is not None:
            end = maximum(minimum(code.value(segment.end, scope), LARGEST_SIZE), ends.origin)
            length = code.let("length", end - ends.origin)
        found.append(Stretch(segment, ends, position, length))
        position = position if length is None else code.let("position", position + length)
    return found


class Piece(NamedTuple):
    """A block, as far as its keys are one segment's."""

    segment: Segment
    scope: Scope
    """For keys and values, as a round's."""
    block: Expr
    """Its first position, as a key of this segment."""
    inside: Expr
    """The lanes to read."""
    low: Expr
    high: Expr
    """Each row's range."""


class Wanted(NamedTuple):
    rows: Expr
    any: Expr


def meets_seam(sequence: list[Stretch], block: int) -> Expr:
    """Whether the last stretch begins at a seam that is its to take, and in which the row sees a key."""
    sees = const(False)
    for one, start in zip(sequence, _seam_in(sequence, block), strict=True):
        sees |= maximum(one.ends.low, start) < minimum(one.ends.high, start + block)
    return ~equal(sequence[-1].position % block, 0) & ~sequence[-1].passes_through(block) & sees


@contextmanager
def seams(
    code: Emitter, sequence: list[Stretch], scope: Scope, axes: tuple[Axis, Axis], wanted: Wanted, varying: set[Expr]
) -> Iterator[list[Piece]]:
    """Rounds over the seam at which the last stretch begins, for the rows that are wanted."""
    (rows, keys), last, segments = axes, sequence[-1], [one.segment for one in sequence]
    waiting, more = code.variable("waiting", wanted.rows, [rows]), code.variable("more", wanted.any)
    # Rows must agree in all that places the seam. What follows from indices that they agree in needs no test.
    free = varying - last.segment.own
    placing = [part for one in segments for part in (*one.selectors, one.origin, one.end) if part and part.free & free]
    pickers = [one for one in scope if one in varying and any(one in segment.own for segment in segments)]
    picks = {one: code.let("selector", code.value(one, scope)) for one in dict.fromkeys([*pickers, *placing])}
    with code.block(While(more)):
        active, shared = agreeing(code, picks, scope, varying, waiting)
        agreed, pieces = stretches(code, last.segment, shared), []
        for mine, one, start in zip(sequence, agreed, _seam_in(agreed, keys.size), strict=True):
            start = code.let("seam", start)
            first, end = maximum(one.ends.origin - start, 0) if one.segment.before else const(0), const(keys.size)
            if one is not agreed[-1] and one.length is not None:
                end = one.ends.origin + one.length - start
            inside = (keys.lane >= first) & (keys.lane < end)
            high = code.let("my_high", select(active, mine.ends.high, mine.ends.low))
            pieces.append(Piece(one.segment, shared, start, inside, mine.ends.low, high))
        yield pieces
        code.set(waiting, waiting & ~active)
        code.set(more, any_of(code, waiting) if picks else const(False))


def _seam_in(sequence: list[Stretch], block: int) -> list[Expr]:
    """The first position of the block in which the last stretch begins, as a key of each."""
    cut = sequence[-1].position - sequence[-1].position % block
    return [one.ends.origin + cut - one.position for one in sequence]


def through_scalars(code: Emitter, test: Expr, keys: Axis) -> Expr:
    """The same test of each key, held in the bits of scalars, so that any thread may load any key by it."""
    some, word, bit = convert(test, "i32"), const(0), keys.lane % 32
    for number in range(-(-keys.size // 32)):
        here = equal(keys.lane // 32, number)
        word = select(here, code.reduce("lanes", Reducer.SUM, select(here, apply("shl", some, bit), 0), [keys]), word)
    return equal(apply("shr", word, bit) & 1, 1)
