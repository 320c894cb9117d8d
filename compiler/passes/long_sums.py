"""Cuts very long reductions into parts of a fixed length, so that a few rows can still fill the device.

A reduction over a vocabulary becomes one over its parts' results, and fission gives the parts a pass of their own. The
parts' length never follows the batch.
"""

from collections.abc import Sequence

from deg.compiler.ir import host, reductions
from deg.compiler.ir.algebra import ceil_div, maximum, minimum, rebuild, replace
from deg.compiler.ir.expr import Expr, const, index, static
from deg.compiler.ir.program import Store, map_store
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
            whole = top.op == "reduce" and top.args[0] is const(0) and host.is_host(top.args[1])
            if whole and not contract_form.match(top, store.domain) and top.args[1].high > _WHOLE:
                found.append(top.args[1])
    return list(dict.fromkeys(found))


def is_short(stores: Sequence[Store], extents: Sequence[Expr]) -> Expr:
    """When the stores may be left whole, which must give the bits of a single part.

    Reductions of different ranks share one tile in a whole store, and would each have their own in parts.
    """
    for store in stores:
        long = [one for one in rows.outermost_heavy(store.expressions) if _is_long(one, extents)]
        if len({len(one.free) for one in long}) > 1:
            return const(False)
    longest = const(0)
    for extent in extents:
        longest = maximum(longest, extent)
    return longest <= PART


def in_parts(store: Store, extents: Sequence[Expr]) -> Store:
    done: dict[Expr, Expr] = {}

    def visit(value: Expr) -> Expr:
        if not value.heavy or value.op == "attend":
            return value
        if value not in done:
            done[value] = rebuild(value, [visit(arg) for arg in value.args])
            if _is_long(value, extents):
                done[value] = _two_levels(done[value])
        return done[value]

    return map_store(store, visit)


def _is_long(value: Expr, extents: Sequence[Expr]) -> bool:
    whole = value.op == "reduce" and value.args[0] is const(0) and value.args[1] in extents
    return whole and not contract_form.match(value, dict.fromkeys(value.free, const(0)))


def _two_levels(reduction: Expr) -> Expr:
    (kind, bound), (_, extent, body) = reduction.attr, reduction.args
    part = index(bound.attr + _MARK)
    longest = minimum(extent, PART)  # which tells the host how long a short one's loop is
    length = const(PART) if (static(extent) or 1) % PART == 0 else minimum(extent - part * PART, longest)
    inner = reductions.reduction(kind, bound, const(0), length, replace(body, {bound: part * PART + bound}))
    return reductions.reduction(kind, part, const(0), ceil_div(maximum(extent, 0), PART), inner)
