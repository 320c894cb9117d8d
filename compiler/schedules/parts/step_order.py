"""Keeps the stores of a recurrence's steps in order, though its threads do not wait for one another."""

import dataclasses
from collections.abc import Iterable, Sequence

from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import all_of, convert, equal, maximum, replace, terms
from deg.compiler.ir.bounds import never_negative
from deg.compiler.ir.expr import Expr, const, fresh_index, static
from deg.compiler.ir.program import Domain, Loop, Program, Statement, Store, loads_in
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.places import ranges_of
from deg.compiler.schedules.parts.states import Unfit


def in_order(body: Sequence[Statement], context: Context) -> tuple[list[Store], list[Statement]]:
    """Stores that must come first, and the body with no write that another thread's later step would overwrite."""
    earlier: list[Store] = []

    def statement(one: Statement, steps: Domain, rows: frozenset[Expr]) -> Statement:
        if isinstance(one, Loop):
            inner, rows = steps | {one.index: one.extent}, rows.union(one.rows if one.is_ragged else ())
            return dataclasses.replace(one, body=tuple(statement(line, inner, rows) for line in one.body))
        if one.tensor.role == "state":
            return one
        known = determined(one.subscripts, steps | one.domain, context.program, rows)
        if known >= steps.keys() or known >= one.domain.keys():  # an element has one step, or one thread
            return one
        earlier.append(marks := _overwritten(one, steps, known, context))
        return dataclasses.replace(one, guard=one.guard & equal(marks.tensor.read(marks.subscripts), 0))

    return earlier, [statement(one, {}, frozenset()) for one in body]


def determined(subscripts: Sequence[Expr], domain: Domain, program: Program, given: Iterable[Expr] = ()) -> set[Expr]:
    """The indices in which two points must agree, if they have the same subscripts and agree in those `given`."""
    known = {*given, *(one for one, extent in domain.items() if static(extent) == 1)}
    known.update(one for subscript in subscripts for one in program.told_apart(subscript, domain))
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
        if others or one not in domain or not linear or one in strides:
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
    sized = not inner and count.host
    if not sized or not loads_in(places) or any(one.attr.role != "in" for one in loads_in([store.guard, *places])):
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
