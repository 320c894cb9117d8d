"""The rows schedule, which fits any store: a tile is some rows by some lanes.

Lanes run along the last index, and reductions that do not depend on it run along the same lanes, so a row that fits is
read once. Where each output has a long contiguous sum of its own, every index is a row and the lanes are the sum's.
"""

from collections.abc import Sequence

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir import ordering, reductions
from deg.compiler.ir.algebra import ceil_div, equal, maximum, terms
from deg.compiler.ir.expr import Expr, const, static, walk
from deg.compiler.ir.program import Domain, Store, Tensor, expressions_of, loads_in
from deg.compiler.ir.tile import If, Kernel
from deg.compiler.schedules.parts.emit import UNROLLED, Context, Emitter
from deg.compiler.schedules.parts.in_place import check_in_place
from deg.compiler.schedules.parts.places import extent_of
from deg.compiler.schedules.tiles import RowsShape

_DEEP = 128  # terms; a shorter sum down a column is a loop in each thread


def outermost_heavy(roots: Sequence[Expr]) -> list[Expr]:
    """The reductions and attends that are not inside another."""
    kinds = ("reduce", "attend")
    return [found for found in walk(roots, lambda one: one.heavy and one.op not in kinds) if found.op in kinds]


def _length(reduction: Expr) -> int | None:
    return static(reduction.args[1] - reduction.args[0])


def is_long(reduction: Expr) -> bool:
    """Whether its terms are worth sharing out among threads, and may be."""
    length = _length(reduction)
    return (length is None or length > UNROLLED) and not reductions.is_in_turn(reduction)


def _runs_along(one: Expr, subscripts: Sequence[Expr]) -> bool:
    """Whether stepping an index steps through neighbouring memory."""
    last = subscripts[-1]
    return any(one in term.free and factor == 1 for term, factor in terms(last)[0].items() if term.op != "load")


def _reductions(stores: Sequence[Store]) -> list[Expr]:
    found = outermost_heavy(expressions_of(stores))
    expanded = [reductions.expand_attend(one) if one.op == "attend" else one for one in found]
    return [one for one in walk(expanded, lambda one: one.heavy) if one.op == "reduce"]


def column_of(stores: Sequence[Store]) -> Expr | None:
    """The index that lanes run along; None if they are better spent on reductions."""
    domain = max((store.domain for store in stores), key=len)
    if not domain:
        return None
    column = list(domain)[-1]
    for reduction in _reductions(stores):
        if column in ordering.own_indices(reduction) and is_long(reduction):
            loads = [load for load in loads_in([reduction]) if reduction.attr[1] in load.free]
            if not any(_runs_along(column, load.args) for load in loads):
                return None
    return column


def _goes_down(stores: Sequence[Store], column: Expr | None) -> bool:
    """Whether each column has a long sum of its own, as in pooling over a sequence."""
    tops = [one for one in outermost_heavy(expressions_of(stores)) if one.op == "reduce"]
    tops = [one for one in tops if is_long(one) and column in ordering.own_indices(one)]
    return any((_length(one) or _DEEP) >= _DEEP and not one.args[2].heavy for one in tops)


def _takes_positions(reduction: Expr) -> bool:
    """Whether its terms are positions in an order, which one selection serves if they lie along the lanes."""
    inner = outermost_heavy(reduction.args[2:])
    return any(reduction.attr[1] in one.free - ordering.own_indices(one) for one in inner)


def _has_twins(stores: Sequence[Store], tensors: Sequence[Tensor]) -> bool:
    """A sum of run-time length has a form in parts, and a run-time width has a variant for multiples of 8."""
    sums = [one for one in walk(expressions_of(stores), lambda one: one.heavy) if one.op == "reduce"]
    lengths = [_length(one) for one in sums if ordering.adds_floats(one) and not reductions.is_in_turn(one)]
    return bool(lengths) and (None in lengths or any(tensor.shape[-1].op != "const" for tensor in tensors))


def schedule(stores: Sequence[Store], context: Context, latency_bound: bool = False) -> Kernel:
    """The domains are the same, but that some may lack the last index."""
    domain = max((store.domain for store in stores), key=len)
    column = column_of(stores)
    rows: Domain = {one: extent for one, extent in domain.items() if one is not column}
    across = [one for one in _reductions(stores) if column not in ordering.own_indices(one)]
    across = [one for one in across if is_long(one) or (column and one.args[1] - one.args[0] is domain[column])]
    widths = [static(domain[column])] if column else [_length(one) for one in across] or [1]
    widths += [_length(one) for one in across if column and _length(one) is not None]
    if None in widths and any(column in one.free and _length(one) for one in across):
        widths = [width for width in widths if width]  # the columns are positions among so many terms
    width = None if None in widths else max(width or 1 for width in widths)

    along = [column, *(one.attr[1] for one in across)]
    accesses = [(load.attr, load.args) for load in loads_in(expressions_of(stores))]
    accesses += [(store.tensor, store.subscripts) for store in stores]
    streamed = [tensor for tensor, at in accesses if any(one and _runs_along(one, at) for one in along)]
    element_bytes = min((DTYPES[tensor.dtype].size for tensor in streamed if tensor.fill is None), default=4)
    down = not across and _goes_down(stores, column)
    twins = _has_twins(stores, [tensor for tensor, _ in accesses])
    scratch = not any(tensor.role == "in" for tensor in streamed)
    shape = RowsShape(width, bool(across), element_bytes, latency_bound and not across, down, twins, scratch)
    tile = context.tiler.rows(shape)

    code, axes = Emitter(context, tile.chains), [tile.lanes, tile.rows] if down else [tile.lanes]
    code.axes_for = lambda one: (
        axes if is_long(one) or (across and (_length(one) == width or _takes_positions(one))) else ()
    )
    chunks = maximum(ceil_div(maximum(domain[column], 0), tile.lanes.size), 1) if column else const(1)
    fits = chunks is const(1)
    whole = [column] if column and fits else []
    in_place = check_in_place(stores, domain, whole, context.program)
    looped = bool(across) and not fits
    row_tiles = ceil_div(extent_of(rows), 1 if down else tile.rows.size)
    row_tile, chunk = code.places.group_digits([row_tiles, const(1) if looped else chunks])
    scope = (
        code.places.place(rows, row_tile, const(True))
        if down
        else code.places.along(tile.rows, rows, row_tile * tile.rows.size)[0]
    )

    def finish(first: Expr) -> None:
        inner = scope | (code.places.along(tile.lanes, {column: domain[column]}, first)[0] if column else {})
        if fits:
            code.store(stores, inner, barrier=in_place)
            return
        code.store([store for store in stores if column in store.domain], inner, barrier=in_place)
        with code.block(If(equal(first, 0))):
            code.store([store for store in stores if column not in store.domain], scope)

    if looped and column:
        code.hoist(expressions_of(stores), [column], scope)
        with code.loop("first", 0, chunks * tile.lanes.size, tile.lanes.size) as first:
            finish(first)
    else:
        finish(chunk * tile.lanes.size)

    notes = [f"tile: {tile.rows.size} rows x {tile.lanes.size} lanes, {tile.threads} threads"]
    if looped:
        notes.append("the row is longer than a tile, or of run-time length, so it is read once for each reduction")
    if serial := [one for one in _reductions(stores) if one not in across and is_long(one)]:
        how = "is shared out over the tile's rows" if down else "is a loop in each thread"
        notes.append(
            f"the reduction over `{serial[0].attr[1].attr}` {how}; matrix units need a sum of a "
            "product whose factors each lack an index of the output, over a range that is the same for all of them"
        )
    return code.kernel("rows", row_tiles * (1 if looped else chunks), tile.threads, notes)
