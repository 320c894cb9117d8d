"""Cuts very long reductions into parts of a fixed length, so that a few rows can still fill the device.

A reduction over a vocabulary becomes one over its parts' results, and fission gives the parts a pass of their own. The
parts' length never follows the batch. A run-time length that turns out short is left whole, but only where that is
shown to give the bits of a single part.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from deg.compiler.ir import host, ordering, reductions
from deg.compiler.ir.algebra import Rewriter, ceil_div, fused, maximum, minimum, rebuild, replace, select
from deg.compiler.ir.expr import Expr, const, index, static
from deg.compiler.ir.program import Store, map_store
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Fold
from deg.compiler.schedules import contract_form, rows

PART = 8192
_WHOLE = 4 * PART  # a compiled-in length up to this is quicker in one pass
_MARK = ".part"


def is_part(one: Expr) -> bool:
    return one.attr.endswith(_MARK)


def long_extents(stores: Sequence[Store]) -> list[Expr]:
    """The lengths of the outermost reductions that are, or may turn out to be, very long."""
    found = []
    for store in stores:
        for top in rows.outermost_heavy(store.expressions):
            whole = has_parts(top) and host.is_host(top.args[1])
            if whole and not contract_form.match(top, store.domain) and top.args[1].high > _WHOLE:
                found.append(top.args[1])
    return list(dict.fromkeys(found))


def is_short(extents: Sequence[Expr]) -> Expr:
    """When every reduction has a single part."""
    return reduce(maximum, extents, const(0)) <= PART


def with_products_fused(store: Store) -> Store:
    """Fuses products into sums now, so that it does not depend on which of them get a pass of their own."""
    return map_store(store, Rewriter(fused, lambda one: one.heavy))


def are_alike(whole: Iterable[Fold], in_parts: Iterable[Fold]) -> bool:
    """Whether each sum has one fold, the same in both forms. Adding up a single part changes nothing."""
    folds = {one for one in in_parts if not one.index.rstrip("'").endswith(_MARK)}
    return folds == set(whole) and len(folds) == len({one.index for one in folds})


def in_parts(store: Store, extents: Sequence[Expr]) -> Store:
    done: dict[Expr, Expr] = {}

    def visit(value: Expr) -> Expr:
        if not value.heavy or value.op == "attend":
            return value
        if value not in done:
            done[value] = rebuild(value, [visit(arg) for arg in value.args])
            if _is_long(value, extents):
                done[value] = two_levels(done[value])
        return done[value]

    return map_store(store, visit)


def has_parts(value: Expr) -> bool:
    """Whether it is a reduction that can be taken in parts, and is not one over parts."""
    kind = ordering.kind_of(value)
    first = kind == ordering.NTH and ordering.labelled(value).position is const(0)
    return (first or kind in tuple(Reducer)) and value.args[0] is const(0) and not is_part(value.attr[1])


def _is_long(value: Expr, extents: Sequence[Expr]) -> bool:
    whole = has_parts(value) and value.args[1] in extents
    return whole and not contract_form.match(value, dict.fromkeys(value.free, const(0)))


def two_levels(reduction: Expr, size: int = PART, needed: Callable[[Expr], Expr] = lambda _: const(True)) -> Expr:
    """`needed` says whether a part, by its number, may hold a term that counts."""
    (kind, bound), (_, extent, body) = reduction.attr, reduction.args
    part = index(bound.attr + _MARK)
    longest = minimum(extent, size)  # which tells the host how long a short one's loop is
    length = const(size) if (static(extent) or 1) % size == 0 else minimum(extent - part * size, longest)
    length = select(needed(part), length, 0)
    inner = reductions.reduction(kind, bound, const(0), length, replace(body, {bound: part * size + bound}))
    if kind == ordering.NTH:  # from 0, a term's label is its index
        terms = ordering.labelled(reduction)
        inner = ordering.terms_of(terms._replace(label=inner, key=replace(terms.key, {bound: inner})))
    return reductions.reduction(kind, part, const(0), ceil_div(maximum(extent, 0), size), inner)
