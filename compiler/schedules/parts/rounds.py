"""Finds on the device which rows of a tile share their keys.

Each *round* takes the rows whose selectors and origins agree and whose ranges touch, and reads the union of their keys
once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from deg.compiler.ir.algebra import convert, equal, maximum, minimum, select
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, If, While, axes_of
from deg.compiler.schedules.attention_form import Segment
from deg.compiler.schedules.parts.emit import Emitter
from deg.compiler.schedules.parts.places import Place, Scope


class Room(NamedTuple):
    """So many chunks, of so many keys each."""

    chunks: Expr
    size: int


@dataclass(frozen=True)
class Round:
    scope: Scope
    """For keys and values, in which the indices and selectors that pick them have one value."""
    low: Expr
    high: Expr
    """Each row's range, which is empty for a row that sits this round out."""
    first: Expr
    end: Expr
    """The union of the ranges, which has no gap."""
    common_first: Expr
    common_end: Expr
    """The keys that every row sees."""
    origin: Expr
    """Where the rows' sequence begins."""


def block_start(key: Expr, origin: Expr, size: int) -> Expr:
    """The first key of the block, or chunk, that holds `key`."""
    return key if origin is key else key // size * size if origin is const(0) else key - (key - origin) % size


def fits(low: Expr, high: Expr, origin: Expr, room: Room) -> Expr:
    """Whether a range that is not empty touches no more chunks than there is room for."""
    return high - block_start(low, origin, room.size) <= room.chunks * room.size


def ends_of(code: Emitter, segment: Segment, scope: Scope) -> tuple[Expr, Expr, Expr]:
    """Each row's low end, high end and origin."""
    low = code.let("low", maximum(code.value(segment.low, scope), -LARGEST_SIZE))
    high = code.let("high", minimum(code.value(segment.high, scope), LARGEST_SIZE))
    return low, high, low if segment.origin is segment.low else code.let("origin", code.value(segment.origin, scope))


@contextmanager
def rounds(
    code: Emitter, segment: Segment, scope: Scope, rows: Axis, row_ok: Expr, varying: set[Expr], room: Room | None
) -> Iterator[Round]:
    """`varying` holds the indices of rows that differ within the tile. No row is joined by others beyond `room`."""

    def least(name: str, value: Expr, among: Expr) -> Expr:
        return code.reduce(name, Reducer.MIN, select(among, value, value.high)) if axes_of(value) else value

    def greatest(name: str, value: Expr, among: Expr) -> Expr:
        return code.reduce(name, Reducer.MAX, select(among, value, value.low)) if axes_of(value) else value

    def any_of(wanted: Expr) -> Expr:
        return code.reduce("any", Reducer.MAX, convert(wanted, "i32")) > 0

    code.hoist([segment.score, segment.value], [segment.key], scope)
    low, high, start = ends_of(code, segment, scope)
    pickers = [one for one in scope if one in segment.own & varying] + list(segment.selectors)
    picks = [code.let("selector", code.value(one, scope)) for one in pickers]
    several, active = bool(axes_of(low, start, *picks)), row_ok & (low < high)
    waiting = code.variable("waiting", active, [rows]) if several else active
    more = code.variable("more", any_of(waiting))
    with code.block(While(more) if several else If(more)):
        active, shared, chosen = waiting, dict(scope), {}
        for picker, pick in zip(pickers, picks, strict=True):
            chosen[picker] = least("chosen", pick, active)
            active = code.let("active", active & equal(pick, chosen[picker]))
        # Values are remembered by their indices' places, so new places keep a key's values apart from a query's.
        for one in varying:
            shared[one] = Place(chosen.get(one, scope[one].value), const(True), scope[one].low, scope[one].high)
        for selector in segment.selectors:
            code.remember(selector, shared, chosen[selector])
        first = code.let("first", least("first", low, active))
        common_start = first if start is low else code.let("origin", least("origin", start, active & equal(low, first)))
        if axes_of(start):
            active = code.let("active", active & equal(start, common_start))
        if axes_of(low) and start is not low:
            leading = active & equal(low, first)
            joins = low <= greatest("reach", high, leading)
            joins &= leading | fits(first, high, common_start, room) if room else const(True)
            active = code.let("active", active & joins)
        mine = code.let("my_high", select(active, high, low)) if several else high
        end = code.let("end", greatest("end", high, active))
        common = greatest("common_first", low, row_ok), least("common_end", mine, row_ok)
        yield Round(shared, low, mine, first, end, *common, common_start)
        if several:
            code.set(waiting, waiting & ~active)
            code.set(more, any_of(waiting))
