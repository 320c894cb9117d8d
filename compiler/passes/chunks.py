"""Recognises a chunked recurrence, whose steps multiply matrices, and puts its products in the form of whole tiles.

    for c in chunks:
        for t in 64:
            o[c * 64 + t, j] = sum(q[c * 64 + t, i] * s[i, j] for i in K) + sum(p[t, u] * v[u, j] for u in range(t + 1))

Here `t` becomes an index of the store, and the sum over `u` runs to 64 with zeros in `p`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import all_of, conjuncts, select
from deg.compiler.ir.bounds import Ranges, host_limit, most_terms, never_negative
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.program import Domain, Loop, Statement, Store, loops_in, stores_in
from deg.compiler.passes.lifting import Lifter
from deg.compiler.passes.stateless import along_memory
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import SHORTEST, factors_of, flat_product, multiply
from deg.compiler.schedules.parts.places import ranges_of
from deg.compiler.schedules.parts.states import Families, Unfit, uses_of
from deg.compiler.schedules.parts.step_order import determined

LONGEST_SIDE = 256
"""Of a matrix that a workgroup multiplies as it carries a state."""


@dataclasses.dataclass(frozen=True)
class Chunked:
    body: list[Statement]
    columns: dict[Store, Expr]
    """The index that each store has for the states' columns, which no product sums over."""
    outer: frozenset[Expr]
    """The indices whose values have workgroups of their own."""


def as_chunked(body: Sequence[Statement], context: Context) -> Chunked | None:
    """`body` holds the statements of one recurrence."""
    body = [dataclasses.replace(one, body=_flat(one, context)) if isinstance(one, Loop) else one for one in body]
    try:
        families = Families(list(stores_in(body)), wants_inner=True)
    except Unfit:
        return None
    if not families.column or not static(families.extents[families.column]):
        return None
    columns: dict[Store, Expr] = {}

    def squared(one: Statement) -> Statement:
        if isinstance(one, Loop):
            return dataclasses.replace(one, body=tuple(map(squared, one.body)))
        uses = uses_of(one, families.states)
        if not (column := next((at for at, slot, _ in uses if families.root(slot) == families.column), None)):
            return one
        (new,) = Lifter(context).rewrite([one], partial(_squared, column))
        columns[new] = column
        return new

    body = [squared(one) for one in body]
    steps = [store for store in stores_in(loops_in(body)) if store in columns]
    if not any(_multiplies(store, columns[store], families) for store in steps):
        return None
    uses = [use for store in steps for use in uses_of(store, families.states)]
    return Chunked(body, columns, frozenset(at for at, slot, _ in uses if families.root(slot) in families.outer))


def is_side(extent: Expr) -> bool:
    return SHORTEST <= (static(extent) or 0) <= LONGEST_SIDE


def _multiplies(store: Store, column: Expr, families: Families) -> bool:
    outer = {at for at, slot, _ in uses_of(store, families.states) if families.root(slot) != families.inner}
    sides = [one for one, extent in store.domain.items() if one not in outer and is_side(extent)]
    for total in rows.outermost_heavy(store.expressions):
        factors = [one.free & {column, *sides} for one in factors_of(total) if total.attr[1] in one.free]
        apart = {column} in factors and all(len(one) <= 1 for one in factors) and len(frozenset().union(*factors)) == 2
        if apart and is_side(total.args[1] - total.args[0]):
            return True
    return False


def _flat(loop: Loop, context: Context) -> tuple[Statement, ...]:
    """Its body, with the index of each inner loop that updates no state as an index of that loop's stores."""
    return tuple(new for one in loop.body for new in (_at_once(one, loop, context) if isinstance(one, Loop) else [one]))


def _at_once(inner: Loop, outer: Loop, context: Context) -> Iterator[Statement]:
    inner = dataclasses.replace(inner, body=_flat(inner, context))
    ranges = ranges_of(inner.rows | {outer.index: outer.extent})
    most = most_terms(inner.first, inner.first + inner.extent, ranges) or inner.extent
    steps: Domain = {inner.index: const(min(most.high, inner.extent.high))}
    stores = [one for one in inner.body if isinstance(one, Store) and one.tensor.role != "state"]
    given = [outer.index, *outer.rows]
    apart = all(inner.index in determined(one.subscripts, steps | one.domain, context.program, given) for one in stores)
    whole = inner.is_ragged or steps[inner.index] is inner.extent
    if len({one.tensor for one in stores}) == len(inner.body) and apart and whole and is_side(steps[inner.index]):
        yield from (dataclasses.replace(one, domain=along_memory(steps | one.domain, one.subscripts)) for one in stores)
    else:
        yield inner


def _squared(column: Expr, total: Expr, ranges: Ranges) -> Expr:
    """Turns the ends and filters of a product's range into zeros in its factors."""
    if not (total.op == "reduce" and total.attr[0] == "sum" and total.dtype == "f32" and column in total.free):
        return total
    bound, (low, high, term) = total.attr[1], total.args
    length = const((host_limit(high, ranges) or high).high)
    if not (is_side(length) and never_negative(low, ranges)):
        return total
    tests = [bound >= low] * (low is not const(0)) + [bound < high] * (high is not length)
    if term.op == "select" and static(term.args[2]) == 0:
        tests, term = [*tests, *conjuncts(term.args[0])], term.args[1]
    elif term.op == "select" and static(term.args[1]) == 0:
        tests, term = [*tests, ~term.args[0]], term.args[2]
    factors = flat_product(term)
    left = [one for one in factors if bound in one.free and column not in one.free]
    right = [one for one in factors if bound in one.free and column in one.free]
    if not (tests and left and right):
        return total
    # A term that no row takes may hold NaN, so that test goes on both sides.
    widest = max(left, key=lambda one: len(one.free))
    own = widest.free - right[0].free
    masks = {
        widest: all_of(one for one in tests if column not in one.free),
        right[0]: all_of(one for one in tests if column in one.free or one.free.isdisjoint(own)),
    }
    masked = [select(masks[one], one, 0) if one in masks else one for one in factors]
    return reductions.reduction("sum", bound, const(0), length, multiply(masked))
