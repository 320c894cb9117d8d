"""Runs a loop of the index IR inside a workgroup."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from deg.compiler.ir.algebra import maximum, minimum, replace, select
from deg.compiler.ir.bounds import capacity, most_terms
from deg.compiler.ir.expr import Expr, const, node
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Loop, Statement, expressions_of, map_body, stores_in
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Comment, Prefetch, axes_of
from deg.compiler.schedules.parts.emit import Emitter
from deg.compiler.schedules.parts.places import Place, Scope, ranges_of, valid_in

_LOOSE = 2**15  # a constant bound on a loop's length above this comes from a type, and not from the spec


def likely_steps(loop: Loop, outer: Scope | None = None) -> Expr | None:
    """About the most steps of a ragged loop, as the host sees it. It may size work, but must not cut the loop short."""
    stores = list(stores_in(loop.body))
    written = [node("load", one.tensor.dtype, one.subscripts, one.tensor) for one in stores]
    ends = loop.first, loop.first + loop.extent
    ranges = ranges_of(loop.rows) | {one: (place.low, place.high) for one, place in (outer or {}).items()}
    return capacity(node("reduce", "i32", (*ends, *expressions_of(stores), *written), ("sum", loop.index)), ranges)


def without_own_guard(loop: Loop) -> tuple[Statement, ...]:
    """Its body, for a row that is known to be running."""
    return map_body(loop.body, partial(replace, changes={loop.running: const(True)}, memo={}))


@contextmanager
def steps_of(
    code: Emitter, loop: Loop, scope: Scope, prefetch: Prefetch = Prefetch.NONE
) -> Iterator[tuple[tuple[Statement, ...], Scope]]:
    """Gives the body and the place of the step. `scope` has the outer steps, and the rows that are this workgroup's."""
    code.add(Comment(loop.text))
    body, count, span, most = loop.body, maximum(loop.extent, 0), None, loop.extent
    if loop.is_ragged:
        wanted = loop.longest(but=scope)
        count = select(valid_in(wanted.free, scope), code.value(wanted, scope), 0)
        if wanted is loop.extent and not axes_of(count):
            body = without_own_guard(loop)
        count = code.let("steps", minimum(maximum(code.reduce("longest", Reducer.MAX, count), 0), LARGEST_SIZE))
        span, most = likely_steps(loop, scope), const(LARGEST_SIZE)
    with code.loop(loop.index.attr, 0, count, span=span, prefetch=prefetch) as step:
        yield body, {loop.index: Place(step, const(True), const(0), most)}


def host_count(loop: Loop) -> Expr | None:
    """Enough steps for every row. Where offsets share one axis out among the rows, its length would be far too many."""
    if not loop.is_ragged:
        return loop.extent
    ranges = ranges_of(loop.rows)
    count = most_terms(loop.first, loop.first + loop.extent, ranges) or most_terms(const(0), loop.extent, ranges)
    return count if count and count.low <= _LOOSE and not loop.offsets_row else None
