"""The contract schedule: sums of products whose factors each lack an index of the output, as a tiled GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from deg.compiler.ir import host, reductions
from deg.compiler.ir.algebra import all_of, apply, ceil_div, convert, maximum, minimum, select
from deg.compiler.ir.bounds import capacity
from deg.compiler.ir.expr import Expr, const, fresh_index, node, replace, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.plan import Branch, Step
from deg.compiler.ir.program import Domain, Store, expressions_of, map_store
from deg.compiler.ir.tile import Axis, Kernel
from deg.compiler.schedules import rows
from deg.compiler.schedules.emit import Context, Emitter, Place, Scope, extent_of, plus, ranges_of, zeroed
from deg.compiler.schedules.in_place import check_in_place
from deg.compiler.schedules.operands import precomputed
from deg.compiler.schedules.products import Product, is_direct, operand_type, separate, separate_bytes
from deg.compiler.schedules.tiles import ContractShape, ContractTile

_MOST_SPLIT_ROWS = 64  # more rows fill the device anyway, and add up the same parts in registers
_TALL = 128  # rows
_BAND = 8  # row tiles that go through the columns together, so that both operands stay in cache


@dataclass(frozen=True)
class Layout:
    """The part that each index of the output plays. Sums with equal layouts share one pass."""

    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    ends: tuple[Expr, Expr]
    dtype: str
    """Of the sum."""


def match(reduction: Expr, domain: Domain, bytes_too: bool = False) -> tuple[Layout, Product] | None:
    if reduction.free != set(domain):
        return None
    sort = separate_bytes if bytes_too and reduction.dtype == "i32" else separate
    for column in reversed(domain):
        found = sort(reduction, lambda factor, column=column: column in factor.free)  # type: ignore[misc]
        if found is None:
            continue
        left = tuple(one for one in domain if one in found.left.free and one not in found.right.free)
        right = tuple(one for one in domain if one in found.right.free and one not in found.left.free)
        batch = tuple(one for one in domain if one not in (*left, *right))
        if left and right and found.ends[0].free | found.ends[1].free <= set(batch):
            return Layout(batch, left, right, found.ends, reduction.dtype), found
    return None


def _is_plain(operand: Expr, bound: Expr, side: Sequence[Expr]) -> bool:
    load = operand.args[0] if operand.op == "convert" else operand
    return load.op == "load" and load.args == (*side, bound) and len(side) == 1 and load.attr.fill is None


def _shape(products: Sequence[Product], layout: Layout, domain: Domain, context: Context) -> ContractShape:
    low, high = layout.ends
    plain = low is const(0) and all(
        _is_plain(one.left, one.bound, layout.rows) and _is_plain(one.right, one.bound, layout.columns)
        for one in products
    )
    sides = [side for one in products for side in (one.left, one.right)]
    return ContractShape(
        columns=context.typical(_count(layout.columns, domain)),
        depth=static(high - low),
        typical_rows=context.typical(_count(layout.rows, domain)) if context.program.typical else None,
        dtype="i8" if layout.dtype == "i32" else operand_type(sides),
        products=len(products),
        plain=plain,
        direct=all(map(is_direct, sides)),
        copies=context.typical(_count(layout.batch, domain)) or 1,
    )


def _count(side: Sequence[Expr], domain: Domain) -> Expr:
    return extent_of({one: domain[one] for one in side})


def _rows_to_tile_for(layout: Layout, domain: Domain, context: Context) -> Expr:
    """A batch of tall matrices, whose size the rules were not told, fills the device as one taller matrix would."""
    count, batch = _count(layout.rows, domain), _count(layout.batch, domain)
    if context.target.is_shader or context.typical(batch):
        return count
    return select(count < _TALL, count, minimum(count, 2**15) * minimum(maximum(batch, 1), 2**15))


def schedule(stores: Sequence[Store], context: Context, is_part: bool = False) -> list[Step]:
    domain = stores[0].domain
    heavy = rows.outermost_heavy(expressions_of(stores))
    matches = [found for one in heavy if (found := match(one, domain, context.target.multiplies_bytes))]
    layout = matches[0][0]
    products = [product for other, product in matches if other == layout]
    shape, row_count = _shape(products, layout, domain, context), _count(layout.rows, domain)
    in_place = check_in_place(stores, domain, [], context.program)

    choices: list[tuple[Expr, tuple[Step, ...]]] = []
    left_apart, most_fused = (False, None) if is_part else context.tiler.precomputes(shape)
    if left_apart and (apart := precomputed(stores, products, "left", shape.dtype, context)):
        return [*apart[0], *schedule(apart[1], context)]
    if most_fused and (apart := precomputed(stores, products, "right", shape.dtype, context)):
        choices.append((row_count > most_fused, (*apart[0], *schedule(apart[1], context))))
    most_rows = most_fused if choices else _MOST_SPLIT_ROWS if is_part else None
    parts = 1 if is_part else context.tiler.splits(shape)
    if parts > 1:
        choices.append((row_count <= _MOST_SPLIT_ROWS, _split(stores, products, parts, context)))

    height = _rows_to_tile_for(layout, domain, context)
    for tile in context.tiler.contract(shape):
        guard = const(True) if tile.most_rows is None else height <= tile.most_rows
        guard = all_of([guard, *((height <= low) | (height > high) for low, high in tile.gaps)])
        outdone = parts > 1 and tile.most_rows is not None and tile.most_rows <= _MOST_SPLIT_ROWS
        if guard is const(False) or outdone:
            continue
        kernel = _Contract(context, domain, layout, tile, shape.dtype, parts).build(stores, products, in_place)
        choices.append((guard, (kernel,)))
        covered = min((low for low, _ in tile.gaps), default=tile.most_rows or 0)
        if guard is const(True) or (most_rows and covered >= most_rows):
            break
    choices[-1] = const(True), choices[-1][1]
    return [Branch(tuple(choices))] if len(choices) > 1 else [*choices[0][1]]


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
    return (*schedule(partial, context, is_part=True), rows.schedule(final, context, urgent=True))


class _Share(NamedTuple):
    """What one accumulator holds: a product, over one strip of the tile's columns."""

    product: Product
    strip: Axis
    scope: Scope


class _Contract(Emitter):
    def __init__(
        self, context: Context, domain: Domain, layout: Layout, tile: ContractTile, dtype: str, parts: int
    ) -> None:
        super().__init__(context)
        self.parts = parts
        self.domain, self.layout, self.tile, self.dtype = domain, layout, tile, dtype
        self.batch, self.rows, self.columns = (
            {one: domain[one] for one in side} for side in (layout.batch, layout.rows, layout.columns)
        )
        self.row_tiles = ceil_div(extent_of(self.rows), tile.rows.size)
        self.column_tiles = ceil_div(extent_of(self.columns), tile.width)
        self.firsts: dict[Axis, Expr] = {}

    def build(self, stores: Sequence[Store], products: Sequence[Product], in_place: bool) -> Kernel:
        tile = self.tile
        groups = tiles = extent_of(self.batch) * self.row_tiles * self.column_tiles
        if tile.resident:
            groups = minimum(tiles, tile.resident)
            with self.loop("tile", self.group_digits([groups])[0], tiles, tile.resident, prefetch=True) as number:
                self.one_tile(number, stores, products, in_place)
        else:
            self.one_tile(self.group_digits([groups])[0], stores, products, in_place)
        sizes = f"{tile.rows.size} x {tile.width} x {tile.depth.size * max(tile.run, 1)}"
        notes = (
            f"tile: {sizes}, {tile.threads} threads" + ", operands by the copy engine" * tile.windows,
            self.units(),
        )
        return self.kernel("contract", groups, tile.threads, stages=tile.stages, options=tile.options, notes=notes)

    def units(self) -> str:
        if self.tile.run:
            return "no matrix units: `typical` asks for few rows, so lanes run along the sum"
        return matrix_note(self.dtype, self.context, "matrix" in self.tile.options)

    def one_tile(self, number: Expr, stores: Sequence[Store], products: Sequence[Product], in_place: bool) -> None:
        tile = self.tile
        batch = const(0)
        if self.batch:
            batch, number = self.split(number, [extent_of(self.batch), self.row_tiles * self.column_tiles])
        if tile.most_rows is not None and tile.most_rows <= tile.rows.size:
            row_tile, column_tile = const(0), number
        else:
            band, within = self.split(number, [const(0), self.column_tiles * _BAND])
            height = self.named("band_height", minimum(self.row_tiles - band * _BAND, _BAND))
            column_tile, row_in_band = self.split(within, [const(0), height])
            row_tile = band * _BAND + row_in_band
        scope = self.place(self.batch, batch, const(True))
        top, left = row_tile * tile.rows.size, column_tile * tile.width
        if tile.windows and not in_place:
            # The copy engine is slow past a matrix's edge, so the last tile overlaps the one before instead.
            top = minimum(top, maximum(extent_of(self.rows) - tile.rows.size, 0))
            if (width := static(extent_of(self.columns))) and width % 8 == 0 and width % tile.width:
                left = minimum(left, max(width - tile.width, 0))
        scope |= self.start(tile.rows, self.rows, top, tile.rows.size)
        scopes = {
            strip: scope | self.start(strip, self.columns, left + before, tile.width)
            for strip, before in zip(tile.strips, (0, tile.columns.size), strict=False)
        }
        shares = [_Share(one, strip, scopes[strip]) for strip in tile.strips for one in products]

        if self.parts == 1:
            totals = self.sums(shares, const(0))
        else:
            totals = [self.variable("parts", const(0, self.layout.dtype), [tile.rows, share.strip]) for share in shares]
            with self.loop("part", 0, self.parts) as part:
                for total, more in zip(totals, self.sums(shares, part), strict=True):
                    self.set(total, total + more)
        for total, share in zip(totals, shares, strict=True):
            self.remember(share.product.reduction, share.scope, total)
        for scope in scopes.values():
            self.store(stores, scope, barrier=in_place)

    def start(self, axis: Axis, side: Domain, first: Expr, step: int) -> Scope:
        self.firsts[axis] = self.let(f"first_{axis.name}", first, below=LARGEST_SIZE)
        return self.along(axis, side, self.firsts[axis], step)[0]

    def sums(self, shares: Sequence[_Share], part: Expr) -> list[Expr]:
        """The products' sums over one part of their range."""
        tile = self.tile
        low, high = (self.value(end, shares[0].scope) for end in self.layout.ends)
        count = self.layout.ends[1] - self.layout.ends[0]
        count = count // self.parts if host.is_host(count) else maximum(high, low) - low
        lanes = [tile.depth] if tile.run else []
        totals = [
            self.variable("total", const(0, self.layout.dtype), [tile.rows, share.strip, *lanes]) for share in shares
        ]
        step = tile.depth.size * max(tile.run, 1)
        span = capacity(shares[0].product.reduction, ranges_of(self.domain))
        with self.loop("first_k", 0, count, step, span, prefetch=not tile.run and not tile.resident) as first:
            for offset in range(max(tile.run, 1)):
                at = first + tile.depth.lane * max(tile.run, 1) + offset
                inside = const(True) if (static(count) or count.multiple) % step == 0 else at < count
                place = Place(self.named("k", low + part * count + at), inside, *self.layout.ends)
                for total, share in zip(totals, shares, strict=True):
                    self.accumulate(total, share, place, part * count + first)
        if tile.run:
            totals = [self.fold("sum", "sum", total, [tile.depth]) for total in totals]
        return [total * self.value(one.product.outside, one.scope) for total, one in zip(totals, shares, strict=True)]

    def accumulate(self, total: Expr, share: _Share, place: Place, first: Expr) -> None:
        tile, product = self.tile, share.product
        if tile.windows:
            left, right = (
                node("window", self.dtype, (self.firsts[axis], first, axis.lane, tile.depth.lane), side.args[0].attr)
                for side, axis in ((product.left, tile.rows), (product.right, share.strip))
            )
            self.dot(total, left, right, tile.depth)
            return
        scope = share.scope | {product.bound: place}
        left, right = (zeroed(self.value(side, scope), place.valid) for side in (product.left, product.right))
        if tile.run:
            self.set(total, plus(total, apply("mul", left, right)))
        else:
            self.dot(total, convert(left, self.dtype), convert(right, self.dtype), tile.depth)


def matrix_note(dtype: str, context: Context, cooperative: bool) -> str:
    """Why a product does or does not run on matrix units."""
    if dtype == "f32":
        return "no matrix units: they need both factors to be values of one 16-bit type; round them with `T(...)`"
    if context.target.is_shader and not cooperative:
        return f"no matrix units: this target offers none for {dtype}"
    return f"matrix units: both factors are {dtype}"
