"""Gives `argsort` over a long range passes of its own: a selection for the first few positions, and else a sort.

Where a run-time size decides between them, both are planned, and the one that is not needed has no rows.
"""

from collections.abc import Sequence
from functools import partial

from deg.compiler.ir import ordering
from deg.compiler.ir.algebra import ceil_div, maximum, minimum, replace, select
from deg.compiler.ir.bounds import Ranges, host_limit
from deg.compiler.ir.expr import Expr, const, fresh_index, static
from deg.compiler.ir.ordering import ABSENT, Labelled
from deg.compiler.ir.program import Store
from deg.compiler.ir.reductions import reduction
from deg.compiler.passes.lifting import Lifter, read_at
from deg.compiler.passes.rectangles import Rectangle, rectangle_of
from deg.compiler.schedules.parts.emit import Context

FEW = 64
"""Positions, up to which they are selected."""
_SHORT = 512  # terms, among which a selection is made where it stands
_PART = 2048  # terms, which a workgroup holds in registers
_TOGETHER = 8  # constant positions, which share a selection


def select_or_sort(stores: Sequence[Store], context: Context) -> list[Store]:
    lifter = Lifter(context)
    return lifter.rewrite(stores, partial(_lifted, lifter))


def _lifted(lifter: Lifter, value: Expr, ranges: Ranges) -> Expr:
    if ordering.kind_of(value) != ordering.NTH or (position := ordering.labelled(value).position) is const(0):
        return value
    if not (box := rectangle_of(value, ranges)):
        return value
    known = static(position)
    reach = host_limit(position, ranges) if known is None else const(known | _TOGETHER - 1)
    wanted = box.length if reach is None else minimum(maximum(minimum(reach, box.length) + 1, 0), box.length)
    if box.length.high <= _SHORT and (reach is None or wanted.low <= FEW):
        return value
    label, key = box.shifted(lifter, *ordering.labelled(value)[1:])
    terms = Labelled(fresh_index("place", [*ranges, box.bound]), select(box.inside, label, ABSENT), key)
    few, selected, in_order = wanted <= FEW, ABSENT, ABSENT
    if few is not const(False):
        selected = _selected(lifter, box, terms, select(few, minimum(wanted, FEW), 0))
        lifter.note(f"up to {FEW} positions of an `argsort` are selected, with no sort")
    if few is not const(True):
        whole = reduction(ordering.SORTED, box.bound, const(0), box.length, ordering.terms_of(terms))
        in_order = lifter.lift("order", whole, box.rows | {terms.position: select(few, 0, box.length)})
        lifter.note(f"more than {FEW} positions of an `argsort` come from a merge sort")
    found = replace(select(few, selected, in_order), {terms.position: position})
    return box.or_in_place(select((position >= 0) & (position < box.length), found, ABSENT))


def _selected(lifter: Lifter, box: Rectangle, terms: Labelled, count: Expr) -> Expr:
    """The first of the whole range are among the first of its parts."""
    bound, place, length = box.bound, terms.position, box.length
    if length.high > 2 * _PART:
        part, parts = fresh_index("part", [*box.rows, bound, place]), ceil_div(length, _PART)
        within = terms._replace(label=select(bound < length, terms.label, ABSENT))
        within = Labelled(*[replace(one, {bound: part * _PART + bound}) for one in within])
        domain = box.rows | {part: select(count > 0, parts, 0), place: count}
        firsts = lifter.lift("firsts", ordering.nth(bound, const(0), const(_PART), within), domain)
        label = replace(read_at(firsts, bound % count), {part: bound // count})
        terms, length = Labelled(place, label, replace(terms.key, {bound: label})), parts * count
    rows = {one: select(count > 0, extent, 0) for one, extent in box.rows.items()}
    return lifter.lift("first", ordering.nth(bound, const(0), length, terms), rows | {place: count})
