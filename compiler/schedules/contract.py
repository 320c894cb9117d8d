"""The contract schedule: sums of products whose factors each lack an index of the output, as a tiled GEMM."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir import host, reductions
from deg.compiler.ir.algebra import all_of, ceil_div, maximum, minimum, replace, select
from deg.compiler.ir.bounds import capacity
from deg.compiler.ir.expr import Expr, const, fresh_index, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.plan import Step, first_of
from deg.compiler.ir.program import VECTOR_BYTES, Domain, Store, expressions_of, map_store
from deg.compiler.ir.tile import Axis, Comment, Kernel, Prefetch, WriteBlock
from deg.compiler.schedules import rows
from deg.compiler.schedules.contract_form import Layout, count_of, fills_matrix, match, rows_of, shape_of
from deg.compiler.schedules.parts import groups
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.factors import Product
from deg.compiler.schedules.parts.groups import GroupedRows, Slots
from deg.compiler.schedules.parts.in_place import check_in_place
from deg.compiler.schedules.parts.places import Scope, extent_of, ranges_of
from deg.compiler.schedules.parts.products import Side, Sum, Terms, matrix_note, run_products
from deg.compiler.schedules.parts.scaled_blocks import run_blocks, take_out_scales
from deg.compiler.schedules.parts.strands import run_strands
from deg.compiler.schedules.precompute import Rewritten, padded, precomputed
from deg.compiler.schedules.tiles import ContractShape, ContractTile

_MOST_SPLIT_ROWS = 64  # more rows fill the device anyway, and add up the same parts in registers
_TALL = 128  # rows


def _rows_to_tile_for(layout: Layout, domain: Domain, context: Context) -> Expr:
    """A batch of tall matrices, whose size the rules were not told, fills the device as one taller matrix would."""
    count, batch = count_of(layout.rows, domain), count_of(layout.batch, domain)
    if context.target.is_shader or context.typical(batch):
        return count
    return select(count < _TALL, count, minimum(count, 2**15) * minimum(maximum(batch, 1), 2**15))


def schedule(stores: Sequence[Store], context: Context, is_part: bool = False) -> list[Step]:
    domain = stores[0].domain
    heavy = rows.outermost_heavy(expressions_of(stores))
    matches = [found for one in heavy if (found := match(one, domain, context.target.multiplies_bytes))]
    layout = matches[0][0]
    products = [*dict.fromkeys(one for other, one in matches if other == layout)]
    products = take_out_scales(products, layout.columns, context.target)
    in_place, domain = check_in_place(stores, domain, [], context.program), layout.of_product(domain)
    shape, row_count = shape_of(products, layout, domain, context), count_of(layout.rows, domain)
    shape = dataclasses.replace(shape, is_part=is_part, plain_result=not in_place and fills_matrix(stores, layout))

    choices: list[tuple[Expr, tuple[Step, ...]]] = []
    left_apart, most_fused = (False, None) if is_part else context.tiler.precomputes(shape)
    own = [dataclasses.replace(one, right=layout.selection.own(one.right)) for one in products if layout.selection]
    if left_apart and (apart := precomputed(stores, own or products, "left", shape.dtype, context)):
        return [*apart[0], *schedule(apart[1], context)]
    if layout.selection:
        return _grouped(stores, products, layout, shape, in_place, context)
    if most_fused and (apart := _for_many_rows(stores, products, shape, context)):
        choices.append((row_count > most_fused, (*apart[0], *schedule(apart[1], context))))
    most_rows = most_fused if choices else _MOST_SPLIT_ROWS if is_part else None
    parts = 1 if is_part else context.tiler.splits(shape)
    tiles = list(context.tiler.contract(shape))
    if parts > 1:
        for guard, tile in _guarded([tile for tile in tiles if tile.parts], row_count):
            choices.append((guard, (_kernel(stores, products, layout, tile, shape, parts, in_place, context),)))
        choices.append((row_count <= _MOST_SPLIT_ROWS, _split(stores, products, parts, context)))
        tiles = [tile for tile in tiles if tile.most_rows is None or tile.most_rows > _MOST_SPLIT_ROWS]
    for guard, tile in _guarded(tiles, _rows_to_tile_for(layout, domain, context)):
        kernel = _kernel(stores, products, layout, tile, shape, parts, in_place, context)
        choices.append((guard, (kernel,)))
        covered = min((low for low, _ in tile.gaps), default=tile.most_rows or 0)
        if most_rows and covered >= most_rows:
            break
    choices[-1] = const(True), choices[-1][1]
    return first_of(choices)


def _for_many_rows(
    stores: Sequence[Store], products: Sequence[Product], shape: ContractShape, context: Context
) -> Rewritten | None:
    """Passes over the right operand, which only many rows repay."""
    if shape.plain and shape.direct and (shape.depth or 0) * DTYPES[shape.dtype].size % VECTOR_BYTES:
        return padded(stores, products, shape.dtype, context)
    return precomputed(stores, products, "right", shape.dtype, context)


def _guarded(tiles: Sequence[ContractTile], height: Expr) -> list[tuple[Expr, ContractTile]]:
    """The tiles that so many rows may get, each with its guard. The first whose guard holds is used."""
    found = []
    for tile in tiles:
        guard = const(True) if tile.most_rows is None else height <= tile.most_rows
        guard = all_of([guard, *((height <= low) | (height > high) for low, high in tile.gaps)])
        found += [(guard, tile)] * (guard is not const(False))
        if guard is const(True):
            break
    return found


def _split(stores: Sequence[Store], products: Sequence[Product], splits: int, context: Context) -> tuple[Step, ...]:
    """Sums equal parts of the range side by side, and adds them up from the left in a second pass."""
    domain = stores[0].domain
    part = fresh_index("part", [*domain, *(one.bound for one in products)])
    wider = {part: const(splits)} | domain
    partial, totals = [], {}
    for one in products:
        low, high = one.ends
        length = (high - low) // splits
        body = replace(one.reduction.args[2], {one.bound: low + part * length + one.bound})
        sums = context.new_scratch("partial", one.reduction.dtype, wider.values())
        value = reductions.reduction("sum", one.bound, const(0), length, body)
        partial.append(Store(sums, tuple(wider), value, wider, text=f"one of {splits} parts of the sum"))
        totals[one.reduction] = reduce(lambda a, b: a + b, [sums.read([const(n), *domain]) for n in range(splits)])
    final = [map_store(store, lambda value: replace(value, totals)) for store in stores]
    return (*schedule(partial, context, is_part=True), rows.schedule(final, context, latency_bound=True))


def _grouped(
    stores: Sequence[Store], products: Sequence[Product], layout: Layout, shape: ContractShape, in_place: bool,
    context: Context,
) -> list[Step]:  # fmt: skip
    """Sorts the rows into tiles as high as most groups are, unless there are too few rows to share any."""
    assert layout.selection
    domain, selection, tiles = stores[0].domain, layout.selection, context.tiler.contract(shape)
    down = {one: domain[one] for one in layout.rows}

    def kernel(tile: ContractTile, slots: Slots | None) -> Kernel:
        placed = GroupedRows(selection, down, tile, slots)
        return _kernel(stores, products, layout, tile, shape, 1, in_place, context, placed)

    choices: list[tuple[Expr, Sequence[Step]]] = []
    if (sorts := groups.worth_sorting(selection, extent_of(down))) is not const(False):
        sharing = [tile for tile in tiles if tile.most_rows != 1]
        *smaller, (_, largest) = guarded = _guarded(sharing, rows_of(layout, domain))
        height = reduce(
            lambda rest, one: select(one[0], one[1].rows.size, rest), smaller[::-1], const(largest.rows.size)
        )
        sort, slots = groups.sort(selection, down, height, context)
        choices.append((sorts, [sort, *first_of((guard, [kernel(tile, slots)]) for guard, tile in guarded)]))
    if sorts is not const(True):
        choices.append((const(True), [kernel(min(tiles, key=lambda tile: tile.rows.size), None)]))
    return first_of(choices)


def _kernel(
    stores: Sequence[Store], products: Sequence[Product], layout: Layout, tile: ContractTile, shape: ContractShape,
    parts: int, in_place: bool, context: Context, grouped: GroupedRows | None = None,
) -> Kernel:  # fmt: skip
    code, domain = Emitter(context), layout.of_product(stores[0].domain)
    batch, down, across = ({one: domain[one] for one in side} for side in (layout.batch, layout.rows, layout.columns))
    row_tiles = grouped.tiles if grouped else ceil_div(extent_of(down), tile.rows.size)
    column_tiles = ceil_div(extent_of(across), tile.width)

    def side(axis: Axis, indices: Domain, first: Expr, step: int, plain: bool) -> Side:
        first = code.let(f"first_{axis.name}", first, below=LARGEST_SIZE)
        scope, valid = code.places.along(axis, indices, first, step)
        clamps = tile.clamps_rows and axis is tile.rows and valid is not const(True)
        reads = code.places.clamped(axis, indices, first) if clamps else None
        return Side(axis, scope, first if tile.tma and plain else None, reads)

    def rows_in_order(row: Expr) -> Side:
        top = row * tile.rows.size
        if tile.tma and not in_place:
            # TMA is slow past a matrix's edge, so the last tile overlaps the one before instead.
            top = minimum(top, maximum(extent_of(down) - tile.rows.size, 0))
        return side(tile.rows, down, top, tile.rows.size, shape.plain_left)

    @contextmanager
    def placed(number: Expr) -> Iterator[list[Sum]]:
        which = const(0)
        if batch:
            which, number = code.places.split(number, [extent_of(batch), row_tiles * column_tiles])
        one_row = not grouped and tile.most_rows is not None and tile.most_rows <= tile.rows.size
        row, column = (
            (const(0), number) if one_row else code.places.in_bands(number, row_tiles, column_tiles, tile.band)
        )
        scope, start, width = (
            code.places.place(batch, which, const(True)),
            column * tile.width,
            static(extent_of(across)),
        )
        if layout.blocks:
            scope |= code.places.place({layout.blocks.index: column_tiles}, column, const(True))
        elif tile.tma and not in_place and shape.plain and width and width % 8 == 0 and width % tile.width:
            start = minimum(start, max(width - tile.width, 0))
        with grouped.placed(code, row) if grouped else nullcontext(rows_in_order(row)) as left:
            sums = []
            for strip, before in zip(tile.strips, (0, tile.columns.size), strict=False):
                right = side(strip, across, start + before, tile.width, shape.plain)
                both = scope | left.scope | right.scope
                sums += [Sum(one, left._replace(scope=both), right._replace(scope=both)) for one in products]
            yield sums

    def across_tile(value: Expr, scope: Scope) -> Expr | None:
        """A reduction of the tile's own block of columns."""
        if not (value.op == "reduce" and layout.blocks and layout.blocks.index in value.args[0].free):
            return None
        kind, column = value.attr
        term = select(scope[column].valid, code.value(value.args[2], scope), reductions.identity(kind, value.dtype))
        return code.reduce(kind, reductions.Reducer(kind), term, [tile.columns])

    code.special = across_tile

    def one_part(sums: Sequence[Sum], part: Expr) -> list[Expr]:
        low, high = (code.value(end, sums[0].left.scope) for end in layout.ends)
        count = layout.ends[1] - layout.ends[0]
        count = count // parts if host.is_host(count) else maximum(high, low) - low
        terms = Terms(tile.depth, shape.dtype, low + part * count, count, tile.run)
        prefetch = Prefetch.NONE if tile.run or tile.persistent else Prefetch.OPERANDS
        span = capacity(products[0].reduction, ranges_of(domain))
        if products[0].blocks:
            return run_blocks(code, sums, terms, tile, span, prefetch)
        if tile.strands:
            return run_strands(code, sums, terms, tile.strands, prefetch)
        return run_products(code, sums, terms, span, prefetch)

    def one_tile(sums: Sequence[Sum]) -> None:
        if parts == 1:
            totals = one_part(sums, const(0))
        elif tile.parts:
            totals = [code.sum_in_turn("parts", total) for total in one_part(sums, tile.parts.lane)]
        else:
            totals = [code.variable("parts", const(0, layout.dtype), [tile.rows, one.right.axis]) for one in sums]
            with code.loop("part", 0, parts) as part:
                for total, more in zip(totals, one_part(sums, part), strict=True):
                    code.set(total, total + more)
        for total, one in zip(totals, sums, strict=True):
            code.remember(one.product.reduction, one.left.scope, total)
        for one in sums[:: len(products)]:
            if tile.writes_blocks and one.left.first and one.right.first:
                code.add(Comment(stores[0].text))
                value = code.value(stores[0].value, one.left.scope)
                code.add(WriteBlock(stores[0].tensor, one.left.first, one.right.first, value))
            else:
                code.store(stores, one.left.scope, barrier=in_place)

    tiles = extent_of(batch) * row_tiles * column_tiles
    grid = minimum(tiles, tile.persistent) if tile.persistent else tiles
    (first,) = code.places.group_digits([grid])
    turns = code.loop("tile", first, tiles, tile.persistent, prefetch=Prefetch.TILES)
    with turns if tile.persistent else nullcontext(first) as number, placed(number) as sums:
        one_tile(sums)
    sizes = f"{tile.rows.size} x {tile.width} x {tile.depth.size * max(tile.run, tile.blocks)}"
    units = matrix_note(shape.dtype, context, tile.cooperative)
    if tile.run and not tile.strands:
        units = "no matrix units: `typical` asks for few rows, so lanes run along the sum"
    units += f", and each {tile.depth.size} terms are summed alone, then scaled" * bool(products[0].blocks)
    how = ", operands by TMA" * tile.tma + ", persistent" * bool(tile.persistent)
    how += f", in {tile.strands.count} strands" if tile.strands else ""
    notes = f"tile: {sizes}, {tile.threads} threads{how}", units
    return code.kernel("contract", grid, tile.threads, notes, tile.stages, tile.options)
