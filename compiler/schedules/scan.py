"""The scan schedule: a recurrence with its state in registers, from the first load to the last store.

Axes of the states that an index joins form a *family*. The family that is summed over lies whole along one axis of
the tile. The last of the others runs along the tile's columns, and each of the rest has workgroups of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import all_of, ceil_div, equal, maximum
from deg.compiler.ir.expr import Expr, const, index, static, walk
from deg.compiler.ir.plan import Branch, Step
from deg.compiler.ir.program import Domain, Statement, Store, Tensor, loads_in, stores_in
from deg.compiler.ir.tile import Axis, axes_of
from deg.compiler.schedules.emit import Context, Emitter, Place, Scope, extent_of
from deg.compiler.schedules.in_place import Hazard, overwritten_reads
from deg.compiler.schedules.products import factors_of, flat_product, multiply
from deg.compiler.schedules.tiles import ScanShape, ScanTile

_LONGEST_INNER = 1024

Slot = tuple[str, int]
"""An axis of a state, whatever its version."""


class Unfit(Exception):
    """The recurrence cannot stay in one workgroup's registers. The message says why."""


def _slots(tensor: Tensor) -> list[Slot]:
    return [(tensor.name.rsplit(".", 1)[0], axis) for axis in range(len(tensor.shape))]


def _state_loads(roots: Sequence[Expr]) -> list[Expr]:
    return [load for load in loads_in(roots) if load.attr.role == "state"]


def _uses(store: Store) -> list[tuple[Expr, Slot, Expr]]:
    """Each subscript of a state in this store, with its slot and extent."""
    accesses = [(load.attr, load.args) for load in _state_loads(store.expressions)]
    accesses += [(store.tensor, store.subscripts)] * (store.tensor.role == "state")
    return [use for tensor, at in accesses for use in zip(at, _slots(tensor), tensor.shape, strict=True)]


class _Families:
    """Which axes of the states go together. A family is known by one of its slots, its root."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.parents: dict[Slot, Slot] = {}
        self.extents: dict[Slot, Expr] = {}
        self.names: dict[Slot, str] = {}
        summed = {slot for store in stores for slot in self.join(store)}
        if any(extent is not self.extents[self.root(slot)] for slot, extent in self.extents.items()):
            raise Unfit("states of different extents share an index")
        if len(inner := {self.root(slot) for slot in summed}) > 1:
            raise Unfit("more than one axis of the state is summed over")
        self.inner = next(iter(inner), None)
        states = [store.tensor for store in stores if store.tensor.role == "state"]
        widest = [self.root(slot) for slot in _slots(max(states, key=lambda state: len(state.shape)))]
        self.inner_last = widest[-1] == self.inner
        self.column = next((root for root in reversed(widest) if root != self.inner), None)
        roots = dict.fromkeys([*widest, *map(self.root, self.extents)])
        self.indices = {root: index(f"{self.names.get(root, 's')}.{number}") for number, root in enumerate(roots)}
        for state in states:
            if any(self.extents[root].low < 1 for root in roots.keys() - map(self.root, _slots(state))):
                raise Unfit("one state lacks an axis of another, which may be empty and then leaves no workgroup")
        self.outer = [root for root in roots if root not in (self.inner, self.column)]

    def join(self, store: Store) -> list[Slot]:
        """Joins the slots that share an index in a store. Gives those that it sums over."""
        if not (uses := _uses(store)):
            raise Unfit(f"`{store.tensor.name}` is stored among the steps and does not use the state")
        first: dict[Expr, Slot] = {}
        for subscript, slot, extent in uses:
            if subscript.op != "index":
                raise Unfit("the state is read at a computed position")
            if store.domain.get(subscript, extent) is not extent:
                raise Unfit("an index ranges over only part of the state")
            self.extents[slot] = extent
            self.parents[self.root(slot)] = self.root(first.setdefault(subscript, slot))
            if "." not in subscript.attr:
                self.names.setdefault(slot, subscript.attr)
        return [slot for subscript, slot, _ in uses if subscript not in store.domain]

    def root(self, slot: Slot) -> Slot:
        while self.parents.get(slot, slot) != slot:
            slot = self.parents[slot]
        return slot

    def index_of(self, slot: Slot) -> Expr:
        return self.indices[self.root(slot)]

    def domain(self, *roots: Slot | None) -> Domain:
        return {self.indices[root]: self.extents[root] for root in roots if root}


class _Scan(Emitter):
    def __init__(self, families: _Families, tile: ScanTile, context: Context) -> None:
        super().__init__(context)
        self.families = families
        self.registers: dict[Tensor, Expr] = {}
        outer, columns = families.domain(*families.outer), families.domain(families.column)
        inner = families.domain(families.inner)
        self.length, self.tile = static(extent_of(inner)), tile
        chunks = ceil_div(extent_of(columns), tile.columns.size)
        which, chunk = self.group_digits([extent_of(outer), chunks])
        self.groups = extent_of(outer) * chunks
        self.places = self.place(outer, which, const(True))
        self.places |= self.along(tile.columns, columns, chunk * tile.columns.size)[0]
        self.places |= self.along(tile.inner, inner, const(0))[0]
        # Where a store lacks a family, every workgroup along it has the same value, and the first stores it.
        self.leads = {one: equal(self.places[one].value, 0) for one in outer} | dict.fromkeys(columns, equal(chunk, 0))

    def place_of(self, slot: Slot) -> Place:
        return self.places[self.families.index_of(slot)]

    def axis_for(self, reduction: Expr, scope: Scope) -> Axis | None:
        whole = reduction.args[0] is const(0) and static(reduction.args[1]) == self.length
        usable = whole and self.families.inner and self.is_free(self.tile.inner, reduction, scope)
        return self.tile.inner if usable else None

    def compute(self, value: Expr, scope: Scope) -> Expr:
        """Takes factors that are the same along the inner axis out of sums and products, to shorten each step."""
        if factors := factors_of(value):
            inside = [one for one in factors if value.attr[1] in one.free]
            if 0 < len(inside) < len(factors):
                smaller = reductions.reduction("sum", value.attr[1], value.args[0], value.args[1], multiply(inside))
                outside = multiply(one for one in factors if one not in inside)
                return self.value(smaller, scope) * self.value(outside, scope)
        if value.op == "mul" and value.dtype == "f32" and len(factors := flat_product(value)) > 2:
            found = [self.value(one, scope) for one in factors]
            along = [one for one in found if self.tile.inner in axes_of(one)]
            if len(along) == 1 and len(axes_of(*found)) == 2:
                return along[0] * multiply(one for one in found if one is not along[0])
        return super().compute(value, scope)

    def load(self, tensor: Tensor, subscripts: Sequence[Expr], scope: Scope) -> Expr:
        if tensor.role != "state":
            return super().load(tensor, subscripts, scope)
        if any(
            scope[one].value is not self.place_of(slot).value
            for one, slot in zip(subscripts, _slots(tensor), strict=True)
        ):
            raise Unfit("one element of the state needs others along the same axis")
        if tensor not in self.registers:
            raise Unfit("its state comes from an earlier pass")
        return self.registers[tensor]

    def statements(self, body: Sequence[Statement], steps: Scope, in_place: set[Tensor]) -> None:
        for statement in body:
            if isinstance(statement, Store):
                self.one_store(statement, steps, statement.tensor in in_place)
                continue
            self.add("comment", attr=statement.text)
            with self.loop(statement.index.attr, 0, maximum(statement.extent, 0), prefetch=True) as step:
                place = Place(step, const(True), const(0), statement.extent)
                self.statements(statement.body, steps | {statement.index: place}, in_place)

    def one_store(self, store: Store, steps: Scope, in_place: bool) -> None:
        families = {one: self.families.index_of(slot) for one, slot, _ in _uses(store) if one in store.domain}
        if len(set(families.values())) < len(families):
            raise Unfit("one element of the state needs others along the same axis")
        scope = steps | {one: self.places[family] for one, family in families.items()}
        if store.tensor.role == "state":
            self.add("comment", attr=store.text)
            value = self.value(store.value, scope)
            if store.tensor in self.registers:
                self.set(self.registers[store.tensor], value)
            else:
                axes = [leaf.attr for one in store.domain for leaf in scope[one].value.free if leaf.op == "lane"]
                self.registers[store.tensor] = self.variable(store.tensor.name.rsplit(".", 1)[0], value, axes)
            return
        present = set(families.values())
        with contextlib.ExitStack() as loops:
            for one, extent in store.domain.items():
                if one not in scope:
                    scope[one] = Place(
                        loops.enter_context(self.loop(one.attr, 0, extent)), const(True), const(0), extent
                    )
            self.store([store], scope, all_of(lead for key, lead in self.leads.items() if key not in present), in_place)


def _check_in_place(body: Sequence[Statement], context: Context) -> set[Tensor]:
    """A tensor may be read into the state before the loop, and stored from the same elements after it."""
    stores = list(stores_in(body))
    outputs = [one.tensor for one in stores if one.tensor.role != "state"]
    if len(set(outputs)) < len(outputs):
        raise Unfit("an output is stored twice")
    found = set()
    for writer, load in overwritten_reads(stores):
        if writer.tensor.role == "state":
            continue
        readers = [one for one in stores if load in walk(one.expressions)]
        sources = [one.attr for one in _state_loads([writer.value]) if one.args == writer.subscripts]
        for reader in readers:
            at = (reader.subscripts[0], *load.args[1:]) if load in context.program.trusted else load.args
            direct = reader in body and writer in body and stores.index(reader) < stores.index(writer)
            same = reader.tensor.role == "state" and at == reader.subscripts and not reader.value.heavy
            widest = len(at) == max(len(one.tensor.shape) for one in stores if one.tensor.role == "state")
            if not (direct and same and widest and _slots(reader.tensor) in map(_slots, sources)):
                raise Hazard(writer.tensor)
        found.add(writer.tensor)
    return found


def schedule(body: Sequence[Statement], context: Context) -> Step:
    """`body` runs from the first statement that touches a state to the last."""
    if not any(store.tensor.role == "state" for store in stores_in(body)):
        raise Unfit("it carries no state")
    families = _Families(list(stores_in(body)))
    length, columns = (static(extent_of(families.domain(root))) for root in (families.inner, families.column))
    if not length or length > _LONGEST_INNER:
        raise Unfit(f"the axis that is summed over is dynamic, or longer than {_LONGEST_INNER}")
    in_place, choices = _check_in_place(body, context), []
    for tile in context.tiler.scan(ScanShape(length, columns, families.inner_last)):
        code = _Scan(families, tile, context)
        code.statements(body, {}, in_place)
        note = f"state in registers: {tile.inner.size} x {tile.columns.size} a workgroup, {tile.threads} threads"
        kernel = code.kernel("scan", code.groups, tile.threads, options=tile.options, notes=(note,))
        choices.append((const(True) if tile.most_groups is None else code.groups <= tile.most_groups, (kernel,)))
    return Branch(tuple(choices)) if len(choices) > 1 else kernel
