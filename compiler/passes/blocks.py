"""Makes a row of each block that shares a reduction, as the values under one scale of a quantiser do."""

import dataclasses
from functools import partial

from deg.compiler.ir.algebra import ceil_div, replace
from deg.compiler.ir.expr import BINDERS, Expr, const, fresh_index, static, walk
from deg.compiler.ir.program import Store, map_store
from deg.compiler.schedules import rows


def split_blocks(store: Store) -> Store:
    """Splits the last index in two if every reduction sees it only as `k // size`. Else each k would take them anew."""
    tops = rows.outermost_heavy(store.expressions)
    if not store.domain or not any(top.op == "reduce" and rows.is_long(top) for top in tops):
        return store
    *outer, last = store.domain
    nodes = list(walk(tops))
    uses = {one for one in nodes if last in one.args}
    if len(uses) != 1 or not (size := _block_size(quotient := uses.pop(), last)):
        return store
    taken = [*store.domain, *(one.attr[1] for one in nodes if one.op in BINDERS)]
    block, within = (fresh_index(f"{last.attr}_{part}", taken) for part in ("block", "within"))
    extent, place = store.domain[last], block * size + within
    domain = {one: store.domain[one] for one in outer} | {block: ceil_div(extent, size), within: const(size)}
    split = map_store(store, partial(replace, changes={quotient: block, last % size: within, last: place}))
    whole = (static(extent) or extent.multiple) % size == 0
    return dataclasses.replace(split, domain=domain, guard=split.guard if whole else split.guard & (place < extent))


def _block_size(use: Expr, index: Expr) -> int:
    size = static(use.args[1]) if use.op == "floordiv" and use.args[0] is index else None
    return size if size and 1 < size <= 2**16 else 0
