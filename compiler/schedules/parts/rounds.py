"""Finds on the device which rows of a tile share their keys.

Each *round* takes the rows whose selectors agree and whose ranges touch, and reads the union of their keys once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from deg.compiler.ir.algebra import convert, equal, maximum, minimum, select
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, If, While, axes_of
from deg.compiler.schedules.attention_form import Segment
from deg.compiler.schedules.parts.emit import Emitter
from deg.compiler.schedules.parts.places import Place, Scope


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


@contextmanager
def rounds(
    code: Emitter, segment: Segment, scope: Scope, rows: Axis, row_ok: Expr, varying: set[Expr]
) -> Iterator[Round]:
    """`varying` holds the indices of rows that differ within the tile."""

    def least(name: str, value: Expr, among: Expr) -> Expr:
        return code.reduce(name, Reducer.MIN, select(among, value, value.high)) if axes_of(value) else value

    def greatest(name: str, value: Expr, among: Expr) -> Expr:
        return code.reduce(name, Reducer.MAX, select(among, value, value.low)) if axes_of(value) else value

    def any_of(wanted: Expr) -> Expr:
        return code.reduce("any", Reducer.MAX, convert(wanted, "i32")) > 0

    code.hoist([segment.score, segment.value], [segment.key], scope)
    low = code.let("low", maximum(code.value(segment.low, scope), -LARGEST_SIZE))
    high = code.let("high", minimum(code.value(segment.high, scope), LARGEST_SIZE))
    pickers = [one for one in scope if one in segment.own & varying] + list(segment.selectors)
    picks = [code.let("selector", code.value(one, scope)) for one in pickers]
    several, active = bool(axes_of(low, *picks)), row_ok & (low < high)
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
        if axes_of(low):
            active = code.let("active", active & (low <= greatest("reach", high, active & equal(low, first))))
        mine = code.let("my_high", select(active, high, low)) if several else high
        end = code.let("end", greatest("end", high, active))
        common = greatest("common_first", low, row_ok), least("common_end", mine, row_ok)
        yield Round(shared, low, mine, first, end, *common)
        if several:
            code.set(waiting, waiting & ~active)
            code.set(more, any_of(waiting))
