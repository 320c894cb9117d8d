"""Grouping: rows that select the same operand through an index, such as an expert's tokens, share a product's tiles.

A counting sort on the device deals the rows out to *slots*, each one tile high and all of one group. The host sizes
the grid for the worst case, and the workgroups of an empty slot leave at once. A row's sum does not depend on its
place in a tile or on its neighbours, so the sort may put it anywhere.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from deg.compiler.ir import host
from deg.compiler.ir.algebra import apply, equal, maximum, minimum, product, replace, select
from deg.compiler.ir.bounds import never_negative
from deg.compiler.ir.expr import BINDERS, Expr, const, fresh_index, walk
from deg.compiler.ir.program import Domain, Tensor, loads_in
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, Evaluate, If, Kernel
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.factors import Product
from deg.compiler.schedules.parts.places import Scope, extent_of, ranges_of
from deg.compiler.schedules.parts.products import Side
from deg.compiler.schedules.tiles import ContractTile, SortTile

_MOST_GROUPS = 4096  # the sort reads every row once for each group
_FEWEST_ROWS = 16  # up to here the sort takes longer than reading an operand twice


@dataclass(frozen=True)
class Selector:
    """A subscript that each row has of its own."""

    value: Expr
    index: Expr
    """What stands for it in the operand."""
    count: Expr
    """The length of the longest axis that it picks from."""
    in_range: bool

    @property
    def groups(self) -> Expr:
        """Every value out of range reads the same zeros, so those rows make one more group, the last."""
        return self.count if self.in_range else self.count + 1

    def key(self, code: Emitter, scope: Scope) -> Expr:
        found = code.value(self.value, scope)
        return found if self.in_range else select(found < 0, self.count, minimum(found, self.count))


@dataclass(frozen=True)
class Selection:
    """How rows choose their operand. A group is a value of each selector."""

    selectors: tuple[Selector, ...]

    @property
    def groups(self) -> Expr:
        return product(one.groups for one in self.selectors)

    @property
    def free(self) -> frozenset[Expr]:
        return frozenset().union(*[one.value.free for one in self.selectors])

    def shared(self, value: Expr) -> Expr:
        """A value as all the rows of a group see it."""
        return replace(value, {one.value: one.index for one in self.selectors})

    def own(self, value: Expr) -> Expr:
        """The reverse of `shared`."""
        return replace(value, {one.index: one.value for one in self.selectors})

    def key(self, code: Emitter, scope: Scope) -> Expr:
        return reduce(lambda total, one: total * one.groups + one.key(code, scope), self.selectors, const(0))

    def placed(self, code: Emitter, group: Expr) -> Scope:
        return code.places.place({one.index: one.groups for one in self.selectors}, group, const(True))


def selection_in(found: Product, column: Expr, domain: Domain) -> Selection | None:
    """The subscripts, read from tensors, by which a product's right operand picks its matrices."""
    parts, ranges, rows = [found.right, *found.ends], ranges_of(domain), domain.keys() - {column}
    matrices = [load for load in loads_in([found.right]) if load.free & {found.bound, column}]
    values = [at for load in matrices for at in load.args if at.free and at.free <= rows and loads_in([at])]
    if not values or any(load.attr.role not in ("in", "scratch") for load in matrices):
        return None  # a pool that is updated is best read where it is written
    nodes = list(walk(parts, lambda one: one not in values))
    taken = [*domain, found.bound, *(one.attr[1] for one in nodes if one.op in BINDERS)]
    selectors = []
    for value in dict.fromkeys(values):
        users = [one for one in nodes if one not in values and value in one.args]
        axes = [pair for one in users if one.op == "load" for pair in zip(one.args, one.attr.shape, strict=True)]
        count = reduce(maximum, [extent for at, extent in axes if at is value], const(0))
        in_range = never_negative(value, ranges) and never_negative(count - 1 - value, ranges)
        if not (axes and host.is_host(count) and (in_range or all(one.op == "load" for one in users))):
            return None
        taken.append(fresh_index("group", taken))
        selectors.append(Selector(value, taken[-1], count, in_range))
    return Selection(tuple(selectors))


def crowd(selection: Selection, rows: Expr) -> Expr:
    """The rows that few groups exceed, if rows choose evenly. A tile this high reads most operands once."""
    mean = apply("quot", rows, maximum(product(one.count for one in selection.selectors), 1))
    return maximum(mean + apply("quot", mean, 2), 1)


def worth_sorting(selection: Selection, rows: Expr) -> Expr:
    """Otherwise few rows have company, and each gets tiles of its own."""
    return (rows > _FEWEST_ROWS) & (rows > apply("quot", selection.groups, 2)) & (selection.groups <= _MOST_GROUPS + 1)


@dataclass(frozen=True)
class Slots:
    """The sort's result: the rows of each slot, and then each slot's group. Where there is none, -1."""

    table: Tensor
    count: Expr
    height: Expr

    def group_at(self, slot: Expr) -> Expr:
        return self.count * self.height + slot


def sort(selection: Selection, rows: Domain, height: Expr, context: Context) -> tuple[Kernel, Slots]:
    """Each workgroup takes one group, and reads all the keys twice: to count its rows, and to place them.

    A group with p rows before it starts at slot `p // height + group`. That leaves it room enough, and needs nothing
    from the other workgroups.
    """
    code, tile, total = Emitter(context), context.tiler.sort(), extent_of(rows)
    count = apply("quot", total, height) + selection.groups
    slots = Slots(context.new_scratch("groups", "i32", [count * (height + 1)]), count, height)
    code.places.counts.append(count * (height + 1))
    (group,) = code.places.group_digits([selection.groups])
    axes, width = [tile.rows, tile.lanes], tile.rows.size * tile.lanes.size
    lane = tile.rows.lane * tile.lanes.size + tile.lanes.lane

    def sweep() -> Iterator[tuple[Expr, Expr]]:
        """Each row with its key. Past the last row the key is that of no group."""
        with code.loop("first", 0, total, width * tile.depth) as first:
            numbers = [first + step * width + lane for step in range(tile.depth)]
            keys = [
                select(row < total, selection.key(code, code.places.place(rows, row, row < total)), selection.groups)
                for row in numbers
            ]
            yield from zip(numbers, [code.let("key", key) for key in keys], strict=True)

    earlier, mine = (code.variable(name, const(0), axes) for name in ("earlier", "mine"))
    for _, key in sweep():
        code.set(earlier, earlier + select(key < group, 1, 0))
        code.set(mine, mine + select(equal(key, group), 1, 0))
    before, size = code.reduce("before", Reducer.SUM, earlier), code.reduce("size", Reducer.SUM, mine)
    first_slot = code.let("first_slot", apply("quot", before, height) + group)

    cursor = code.variable("cursor", first_slot * height + _sums_before(code, mine, tile), axes)
    for row, key in sweep():
        code.put(slots.table, [cursor], row, equal(key, group))
        code.set(cursor, cursor + select(equal(key, group), 1, 0))

    used = code.let("used", apply("quot", size + height - 1, height))
    with code.loop("first", size, used * height, width, height) as first:
        code.put(slots.table, [first_slot * height + first + lane], const(-1), first + lane < used * height)
    owned = code.let("owned", apply("quot", before + size, height) + group + 1 - first_slot)
    with code.loop("first", 0, owned, width, count) as first:
        owner = select(first + lane < used, group, -1)
        code.put(slots.table, [slots.group_at(first_slot + first + lane)], owner, first + lane < owned)
    return code.kernel(
        "group", selection.groups, tile.threads, ["sorts the rows by the operand that they select"]
    ), slots


def _sums_before(code: Emitter, counts: Expr, tile: SortTile) -> Expr:
    """For each element of a tile, the sum of those before it."""

    def along(axis: Axis, values: Expr) -> Expr:
        sums = code.reduce("sums", Reducer.SUM, select(axis.lane < tile.spare.lane, values, 0), [axis])
        return code.reduce("sum", Reducer.SUM, select(equal(axis.lane, tile.spare.lane), sums, 0), [tile.spare])

    return along(tile.rows, code.reduce("in_row", Reducer.SUM, counts, [tile.lanes])) + along(tile.lanes, counts)


@dataclass(frozen=True)
class GroupedRows:
    """The rows of a product's tiles: those of a slot, or one to a tile if there has been no sort."""

    selection: Selection
    rows: Domain
    tile: ContractTile
    slots: Slots | None

    @property
    def tiles(self) -> Expr:
        return self.slots.count if self.slots else extent_of(self.rows)

    @contextmanager
    def placed(self, code: Emitter, number: Expr) -> Iterator[Side]:
        """What is added meanwhile runs only if the tile has rows."""
        axis, place = self.tile.rows, code.places.place
        if self.slots:
            group = code.let("chosen", code.fetch(self.slots.table, [self.slots.group_at(number)], const(True)))
            entry = code.fetch(self.slots.table, [number * axis.size + axis.lane], const(True))
            row, valid, wanted = maximum(entry, 0), entry >= 0, group >= 0
            if not code.context.target.is_shader:  # a shader reads its operands with other threads than hold the sums
                code.add(Evaluate(entry))
        else:
            code.places.counts.append(self.tiles)
            row, valid, wanted = code.let("row", number), axis.lane < 1, const(True)
            group = code.let("chosen", self.selection.key(code, place(self.rows, row, const(True))))
        with code.block(If(wanted)):
            reads = place(self.rows, row, const(True)) if self.tile.clamps_rows else None
            yield Side(axis, place(self.rows, row, valid) | self.selection.placed(code, group), None, reads)
