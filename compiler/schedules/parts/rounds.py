"""Finds on the device which rows of a tile share their keys.

Each *round* takes the rows whose selectors and origins agree and whose ranges touch, and reads the union of their keys
once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from deg.compiler.ir.algebra import convert, equal, maximum, minimum, select
from deg.compiler.ir.builder import Builder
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


class Ends(NamedTuple):
    """Each row's range, and the key from which its blocks and chunks count."""

    low: Expr
    high: Expr
    origin: Expr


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


def ends_of(code: Emitter, segment: Segment, scope: Scope) -> Ends:
    low = code.let("low", maximum(code.value(segment.low, scope), -LARGEST_SIZE))
    high = code.let("high", minimum(code.value(segment.high, scope), LARGEST_SIZE))
    origin = low if segment.origin is segment.low else code.let("origin", code.value(segment.origin, scope))
    return Ends(low, high, origin)


def _least(code: Builder, name: str, value: Expr, among: Expr) -> Expr:
    return code.reduce(name, Reducer.MIN, select(among, value, value.high)) if axes_of(value) else value


def _greatest(code: Builder, name: str, value: Expr, among: Expr) -> Expr:
    return code.reduce(name, Reducer.MAX, select(among, value, value.low)) if axes_of(value) else value


def any_of(code: Builder, wanted: Expr) -> Expr:
    return code.reduce("any", Reducer.MAX, convert(wanted, "i32")) > 0


def agreeing(
    code: Emitter, picks: dict[Expr, Expr], scope: Scope, varying: set[Expr], active: Expr
) -> tuple[Expr, Scope]:
    """Those of the active rows that have the least picks, and the scope in which their keys and values are read."""
    shared, chosen = dict(scope), {}
    for picker, pick in picks.items():
        chosen[picker] = _least(code, "chosen", pick, active)
        active = code.let("active", active & equal(pick, chosen[picker]))
    # Values are remembered by their indices' places, so new places keep a key's values apart from a query's.
    for one in varying:
        shared[one] = Place(chosen.get(one, scope[one].value), const(True), scope[one].low, scope[one].high)
    for picker, value in chosen.items():
        if picker not in scope:
            code.remember(picker, shared, value)
    return active, shared


@contextmanager
def rounds(
    code: Emitter, segment: Segment, ends: Ends, scope: Scope, rows: Axis, row_ok: Expr, varying: set[Expr],
    room: Room | None,
) -> Iterator[Round]:  # fmt: skip
    """`varying` holds the indices of rows that differ within the tile. No row is joined by others beyond `room`."""
    pickers = [one for one in scope if one in segment.own & varying] + list(segment.selectors)
    (low, high, start), picks = ends, {one: code.let("selector", code.value(one, scope)) for one in pickers}
    several, active = bool(axes_of(low, start, *picks.values())), row_ok & (low < high)
    waiting = code.variable("waiting", active, [rows]) if several else active
    more = code.variable("more", any_of(code, waiting))
    with code.block(While(more) if several else If(more)):
        active, shared = agreeing(code, picks, scope, varying, waiting)
        common_start = first = code.let("first", _least(code, "first", low, active))
        if start is not low:
            common_start = code.let("origin", _least(code, "origin", start, active & equal(low, first)))
        if axes_of(start):
            active = code.let("active", active & equal(start, common_start))
        if axes_of(low) and start is not low:
            leading = active & equal(low, first)
            joins = low <= _greatest(code, "reach", high, leading)
            joins &= leading | fits(first, high, common_start, room) if room else const(True)
            active = code.let("active", active & joins)
        mine = code.let("my_high", select(active, high, low)) if several else high
        end = code.let("end", _greatest(code, "end", high, active))
        common = _greatest(code, "common_first", low, row_ok), _least(code, "common_end", mine, row_ok)
        yield Round(shared, low, mine, first, end, *common, common_start)
        if several:
            code.set(waiting, waiting & ~active)
            code.set(more, any_of(code, waiting))
