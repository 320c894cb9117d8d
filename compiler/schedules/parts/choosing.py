"""Emits `nth` and `cutoff` where they stand, in rounds over their terms and with no scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from deg.compiler.dtypes import FLOATS
from deg.compiler.ir import ordering, tile
from deg.compiler.ir.algebra import all_of, apply, convert, equal, maximum, minimum, select
from deg.compiler.ir.bounds import capacity, host_limit
from deg.compiler.ir.builder import Builder
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.ordering import ABSENT
from deg.compiler.ir.reductions import Reducer, identity
from deg.compiler.ir.tile import Axis, axes_of
from deg.compiler.schedules.parts.places import Place, Scope, entered, scope_ranges, valid_in

ROUNDS = 32
"""The most that a search among integers takes."""

Step = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
"""From some totals and one term, the next totals."""


class Sides(NamedTuple):
    """What lies on each side of a pivot."""

    weight: Expr
    """Of the keys at or above it."""
    least: Expr
    """The least rank at or above it."""
    greatest: Expr
    """The greatest rank below it."""


class Site(NamedTuple):
    """A reduction, and where it stands."""

    value: Expr
    scope: Scope
    axis: Axis | None
    """The one that its terms may run along."""
    emit: Callable[[Expr, Scope], Expr]


def choose(code: Builder, site: Site) -> Expr:
    return (_nth if ordering.kind_of(site.value) == ordering.NTH else _cutoff)(code, site)


class _Sweep:
    """Goes over a reduction's terms any number of times. If they fit in the tile, they are computed once."""

    def __init__(self, code: Builder, site: Site, parts: Sequence[Expr], blank: Sequence[Expr]) -> None:
        """A term is `parts`, and `blank` outside the range."""
        value, scope, axis, emit = site
        self.code, self.value, self.scope, self.emit, self.parts, self.blank = code, value, scope, emit, parts, blank
        low, high, _ = value.args
        self.start, self.usable, self.count = emit(low, scope), valid_in(low.free | high.free, scope), high - low
        if self.count.op != "const":
            self.count = select(self.usable, maximum(emit(high, scope), self.start) - self.start, 0)
        self.lanes = [axis] if axis else []
        places = [scope[one] for one in ordering.own_indices(value)]
        self.axes = axes_of(*[part for place in places for part in (place.value, place.valid)])
        self.held: list[Expr] = []
        if axis and self.count.op == "const" and self.count.attr <= axis.size:
            self.held = [code.let("term", one) for one in self.term(axis.lane)]
        else:
            self.most = minimum(code.reduce("longest", Reducer.MAX, self.count), LARGEST_SIZE)

    def term(self, number: Expr) -> list[Expr]:
        bound, inside = self.value.attr[1], number < self.count
        at = self.code.named(bound.attr, self.start + number)
        scope = entered(self.scope, bound, Place(at, all_of([self.usable, inside]), *self.value.args[:2]))
        pairs = zip(self.parts, self.blank, strict=True)
        return [select(inside, self.emit(part, scope), blank) for part, blank in pairs]

    def fold(self, first: Sequence[Expr], step: Step) -> Sequence[Expr]:
        """The totals of each lane's terms, taken in order."""
        if self.held:
            return step(first, self.held)
        code, span = self.code, capacity(self.value, scope_ranges(self.scope))
        totals = [code.variable("total", one, [*self.axes, *self.lanes]) for one in first]
        with code.loop(self.value.attr[1].attr, 0, self.most, math.prod(one.size for one in self.lanes), span) as at:
            advance(code, totals, step(totals, self.term(sum((one.lane for one in self.lanes), at))))
        return totals


def advance(code: Builder, variables: Sequence[Expr], values: Sequence[Expr]) -> None:
    """Sets variables all at once."""
    for variable, value in zip(variables, [code.let("next", value) for value in values], strict=True):
        code.set(variable, value)


def any_of(code: Builder, condition: Expr) -> Expr:
    return code.reduce("any", Reducer.MAX, convert(condition, "i32")) > 0 if axes_of(condition) else condition


def _nth(code: Builder, site: Site) -> Expr:
    """Each round finds the term that follows the last one found. All the positions in a tile share the rounds."""
    value, scope = site.value, site.scope
    position, label, key = ordering.labelled(value)
    words = ordering.words(label, key)
    last = [identity("min", word.dtype) for word in words]
    sweep = _Sweep(code, site, words, last)

    def first_after(previous: Sequence[Expr] | None) -> list[Expr]:
        def step(best: Sequence[Expr], term: Sequence[Expr]) -> list[Expr]:
            takes = term[-1] < ABSENT
            takes &= const(True) if previous is None else ordering.precedes(previous, term)
            takes &= const(True) if sweep.held else ordering.precedes(term, best)
            return [select(takes, new, old) for new, old in zip(term, best, strict=True)]

        found, level = [], const(True)
        for word, far in zip(sweep.fold(last, step), last, strict=True):
            found.append(code.reduce("least", Reducer.MIN, select(level, word, far), sweep.lanes))
            level &= equal(word, found[-1])
        return found

    if static(position) == 0:
        return first_after(None)[-1]
    wanted = site.emit(position, scope)
    wanted = code.let("position", select(valid_in(position.free, scope) & (wanted < sweep.count), wanted, -1))
    found = code.variable("chosen", ABSENT, [*sweep.axes, *axes_of(wanted)])
    previous = [code.variable("previous", identity("max", word.dtype), sweep.axes) for word in words]
    ranges = scope_ranges(scope)
    limits = [one for one in (host_limit(position + 1, ranges), capacity(value, ranges)) if one]
    rounds = code.reduce("rounds", Reducer.MAX, wanted) + 1
    with code.loop("round", 0, rounds, span=minimum(limits[0], limits[-1]) if limits else None) as number:
        advance(code, previous, first_after(previous))
        code.set(found, select(equal(wanted, number), previous[-1], found))
    return found


def _cutoff(code: Builder, site: Site) -> Expr:
    mass, kept, weight, key = ordering.weighted(site.value)
    lowest = ordering.lowest_rank(key.dtype)
    sweep = _Sweep(code, site, [ordering.rank_if(kept, key), weight], [lowest, const(0, weight.dtype)])

    def sides(pivot: Expr) -> Sides:
        return Sides(*sweep.fold(no_sides(lowest, weight), partial(with_term, pivot)))

    needed = code.let("mass", site.emit(mass, site.scope))
    (top,) = sweep.fold([lowest], lambda best, term: [maximum(best[0], term[0])])
    low = code.variable("low", lowest, sweep.axes)
    top = select(is_reachable(needed), code.reduce("top", Reducer.MAX, top, sweep.lanes), lowest)
    bisect(code, low, code.variable("high", top, sweep.axes), needed, sides, sweep.lanes)
    return ordering.key_at(code.let("cutoff", low), key.dtype)


def is_reachable(mass: Expr) -> Expr:
    return mass < math.inf if mass.dtype in FLOATS else const(True)


def no_sides(lowest: Expr, weight: Expr) -> Sides:
    return Sides(const(0, weight.dtype), identity("min", lowest.dtype), lowest)


def with_term(pivot: Expr, sides: Sequence[Expr], term: Sequence[Expr]) -> Sides:
    """A term is a rank and a weight."""
    (total, least, greatest), (found, weight) = sides, term
    above = found >= pivot
    return Sides(
        total + select(above, weight, 0),
        select(above, minimum(least, found), least),
        select(above, greatest, maximum(greatest, found)),
    )


def verdict(
    code: Builder, sides: Sides, mass: Expr, axes: Sequence[Axis], also: Expr | None = None
) -> tuple[Expr, Expr]:
    """Whether the lanes have enough at or above a pivot, and the rank nearest to it on the side where the cutoff is."""
    enough = code.let(
        "enough", (code.reduce("weight", Reducer.SUM, sides.weight, axes) >= mass) & (also or const(True))
    )
    either = select(enough, ordering.reversed_key(sides.least), sides.greatest)
    nearest = code.reduce("nearest", Reducer.MAX, either, axes)
    return enough, select(enough, ordering.reversed_key(nearest), nearest)


def midpoint(low: Expr, high: Expr) -> Expr:
    """Above `low`, and at most `high`."""
    if low.dtype == "i32":
        return (low | high) - apply("shr", apply("xor", low, high), 1)
    half = maximum(low, const(-1e308, "f64")) * 0.5 + minimum(high, const(1e308, "f64")) * 0.5
    return select((half > low) & (half < high), half, high)


def bisect(
    code: Builder, low: Expr, high: Expr, mass: Expr, sides: Callable[[Expr], Sides], axes: Sequence[Axis]
) -> None:
    """Moves two variables, between which a cutoff lies, until they meet.

    Each moves on to a key, so the rounds are about as few as the keys have bits of rank among themselves. The weights
    are added in one order whatever the pivot. Their sum thus never grows with it, and the pivots do not affect the end.
    """
    more = code.variable("more", any_of(code, low < high))
    with code.block(tile.While(more, ROUNDS)):
        enough, nearest = verdict(code, sides(code.let("pivot", midpoint(low, high))), mass, axes)
        moved = select((low < high) & enough, nearest, low)
        advance(code, [low, high], [moved, select(enough, high, maximum(nearest, low))])
        code.set(more, any_of(code, low < high))
