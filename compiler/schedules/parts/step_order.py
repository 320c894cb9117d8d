"""Keeps the stores of a recurrence's steps in order, though its threads do not wait for one another."""

import dataclasses
from collections.abc import Sequence

from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import all_of, convert, equal, maximum, replace, terms
from deg.compiler.ir.bounds import never_negative
from deg.compiler.ir.expr import Expr, const, fresh_index, static
from deg.compiler.ir.program import Domain, Loop, Statement, Store, loads_in
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.places import ranges_of
from deg.compiler.schedules.parts.states import Unfit


def in_order(body: Sequence[Statement], context: Context) -> tuple[list[Store], list[Statement]]:
    """Stores that must come first, and the body with no write that another thread's later step would overwrite."""
    earlier: list[Store] = []

    def statement(one: Statement, steps: Domain) -> Statement:
        if isinstance(one, Loop):
            inner = steps | {one.index: one.extent}
            return dataclasses.replace(one, body=tuple(statement(line, inner) for line in one.body))
        if one.tensor.role == "state":
            return one
        known = _determined(one.subscripts, steps | one.domain)
        if known >= steps.keys() or known >= one.domain.keys():  # an element has one step, or one thread
            return one
        earlier.append(marks := _overwritten(one, steps, known, context))
        return dataclasses.replace(one, guard=one.guard & equal(marks.tensor.read(marks.subscripts), 0))

    return earlier, [statement(one, {}) for one in body]


def _determined(subscripts: Sequence[Expr], domain: Domain) -> set[Expr]:
    """The indices in which two points must agree if they have the same subscripts."""
    known = {one for one, extent in domain.items() if static(extent) == 1}
    for subscript in [*subscripts] * len(subscripts):
        known |= _digits(subscript, domain, known)
    return known


def _digits(subscript: Expr, domain: Domain, known: set[Expr]) -> set[Expr]:
    """The other indices of a subscript, if it counts through them as `t * D + d` does."""
    strides: Domain = {}
    for term, factor in terms(subscript)[0].items():
        if not (unknown := term.free - known):
            continue
        one, *others = unknown
        stride = const(1) if term is one else replace(term, {one: const(1)})
        linear = term is one or (term.op == "mul" and one in term.args and stride in term.args and not stride.free)
        if others or not linear or one in strides:
            return set()
        strides[one] = stride * abs(factor)
    digits, reach = set(strides), const(0)
    while strides:
        fits = [one for one, stride in strides.items() if never_negative(stride - reach - 1, ranges_of(domain))]
        if not fits:
            return set()
        least = min(fits, key=lambda one: (strides[one].high, strides[one].low, one.attr))
        reach += strides.pop(least) * (domain[least] - 1)
    return digits


def _overwritten(store: Store, steps: Domain, known: set[Expr], context: Context) -> Store:
    """For places that are read from tensors, and so seldom meet: marks the writes that a later step repeats."""
    (step, count), *inner = steps.items()
    unknown = {one: extent for one, extent in store.domain.items() if one not in known}
    places = [one for one in store.subscripts if not one.free <= known]
    if inner or not loads_in(places) or any(one.attr.role != "in" for one in loads_in([store.guard, *places])):
        raise Unfit(f"different steps may store to the same element of `{store.tensor.name}`")
    start = places[0] - step
    if step in start.free:
        unknown[step] = count
    twins = {one: fresh_index(f"{one.attr}.other", store.domain) for one in unknown}
    # At `start[b] + t`, another row could only come to this place at one step, so the others need not be tried.
    theirs = twins.get(step) or places[0] - replace(start, twins)
    changes = twins | {step: theirs}
    same = [equal(one, replace(one, changes)) for one in places]
    repeated = convert(all_of([theirs > step, theirs < count, replace(store.guard, changes), *same]), "i32")
    for one, extent in unknown.items():
        repeated = reductions.reduction("max", twins[one], const(0), extent, repeated)
    domain = {one: extent for one, extent in (store.domain | steps).items() if one in repeated.free}
    marks = context.new_scratch("overwritten", "i32", [maximum(extent, 0) for extent in domain.values()])
    return Store(marks, tuple(domain), repeated, domain, text=f"whether a later step overwrites `{store.tensor.name}`")
