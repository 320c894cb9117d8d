"""Carrying states in registers.

Axes of the states that an index joins form a *family*. The family that is summed over lies whole along one axis of
the tile. The last of the others runs along the tile's columns, and each of the rest has workgroups of its own.
"""

from collections.abc import Container, Sequence

from deg.compiler.ir.algebra import all_of, ceil_div, equal
from deg.compiler.ir.expr import BINDERS, Expr, const, index, walk
from deg.compiler.ir.program import Domain, Loop, Store, Tensor, loads_in, stores_in
from deg.compiler.ir.tile import Axis, Comment, axes_of
from deg.compiler.schedules.parts.emit import Emitter
from deg.compiler.schedules.parts.places import Scope, extent_of

CROSSES = "one element of the state needs others along the same axis"

Slot = tuple[str, int]
"""An axis of a state, whatever its version."""


class Unfit(Exception):
    """The recurrence cannot stay in one workgroup's registers. The message says why."""


def name_of(tensor: Tensor) -> str:
    """For a state, whatever its version."""
    return tensor.name.rsplit(".", 1)[0] if tensor.role == "state" else tensor.name


def slots_of(tensor: Tensor) -> list[Slot]:
    return [(name_of(tensor), axis) for axis in range(len(tensor.shape))]


def state_loads(roots: Sequence[Expr]) -> list[Expr]:
    return [load for load in loads_in(roots) if load.attr.role == "state"]


def uses_of(store: Store, names: Container[str]) -> list[tuple[Expr, Slot, Expr]]:
    """Each subscript in this store of a tensor with one of these names, with its slot and extent."""
    accesses = [*((load.attr, load.args) for load in loads_in(store.expressions)), (store.tensor, store.subscripts)]
    wanted = [(tensor, at) for tensor, at in accesses if name_of(tensor) in names]
    return [use for tensor, at in wanted for use in zip(at, slots_of(tensor), tensor.shape, strict=True)]


class Slots:
    """Which axes of the states go together. A family is known by one of its slots, its root."""

    def __init__(self) -> None:
        self.parents: dict[Slot, Slot] = {}

    def join_by_index(self, uses: Sequence[tuple[Expr, Slot, Expr]]) -> None:
        first: dict[Expr, Slot] = {}
        for subscript, slot, _ in uses:
            self.parents[self.root(slot)] = self.root(first.setdefault(subscript, slot))

    def root(self, slot: Slot) -> Slot:
        while self.parents.get(slot, slot) != slot:
            slot = self.parents[slot]
        return slot


class Families(Slots):
    """The families of a recurrence in which at most one is summed over."""

    def __init__(self, stores: Sequence[Store], wants_inner: bool = False) -> None:
        """With `wants_inner`, the last axis but one is the inner family if none is summed over."""
        super().__init__()
        if not (states := [store.tensor for store in stores if store.tensor.role == "state"]):
            raise Unfit("it carries no state")
        self.states = set(map(name_of, states))
        self.extents: dict[Slot, Expr] = {}
        self.names: dict[Slot, str] = {}
        summed = {slot for store in stores for slot in self.join(store)}
        if any(extent is not self.extents[self.root(slot)] for slot, extent in self.extents.items()):
            raise Unfit("states of different extents share an index")
        if len(inner := {self.root(slot) for slot in summed}) > 1:
            raise Unfit("more than one axis of the state is summed over")
        widest = [self.root(slot) for slot in slots_of(max(states, key=lambda state: len(state.shape)))]
        self.inner = next(iter(inner), widest[-2] if wants_inner and len(widest) > 1 else None)
        self.inner_last = widest[-1] == self.inner
        self.column = next((root for root in reversed(widest) if root != self.inner), None)
        roots = dict.fromkeys([*widest, *map(self.root, self.extents)])
        self.indices = {root: index(f"{self.names.get(root, 's')}.{number}") for number, root in enumerate(roots)}
        for state in states:
            if any(self.extents[root].low < 1 for root in roots.keys() - map(self.root, slots_of(state))):
                raise Unfit("one state lacks an axis of another, which may be empty and then leaves no workgroup")
        self.outer = [root for root in roots if root not in (self.inner, self.column)]

    def join(self, store: Store) -> list[Slot]:
        """Joins the slots that share an index in a store. Gives those that it sums over."""
        if not (uses := uses_of(store, self.states)):
            raise Unfit(f"`{store.tensor.name}` is stored among the steps and does not use the state")
        self.join_by_index(uses)
        for subscript, slot, extent in uses:
            if subscript.op != "index":
                raise Unfit("the state is read at a computed position")
            if store.domain.get(subscript, extent) is not extent:
                raise Unfit("an index ranges over only part of the state")
            self.extents[slot] = extent
            if "." not in subscript.attr:
                self.names.setdefault(slot, subscript.attr)
        # A definition's own index may have the name of one of the store's.
        binders = [one for one in walk(store.expressions) if one.op in BINDERS and one.attr[1] in store.domain]
        reads = [(one.attr[1], load) for one in binders for load in state_loads(one.args[2:])]
        hidden = [slots_of(load.attr)[load.args.index(bound)] for bound, load in reads if bound in load.args]
        return [slot for subscript, slot, _ in uses if subscript not in store.domain or slot in hidden]

    def index_of(self, slot: Slot) -> Expr:
        return self.indices[self.root(slot)]

    def domain(self, *roots: Slot | None) -> Domain:
        return {self.indices[root]: self.extents[root] for root in roots if root}


class Carried:
    """The states' share that one workgroup holds."""

    def __init__(self, code: Emitter, families: Families, inner: Axis, columns: Axis) -> None:
        self.code, self.families = code, families
        self.registers: dict[Tensor, Expr] = {}
        outer, across = families.domain(*families.outer), families.domain(families.column)
        chunks = ceil_div(extent_of(across), columns.size)
        which, chunk = code.places.group_digits([extent_of(outer), chunks])
        self.groups = extent_of(outer) * chunks
        self.places = code.places.place(outer, which, const(True))
        self.places |= code.places.along(columns, across, chunk * columns.size)[0]
        self.places |= code.places.along(inner, families.domain(families.inner), const(0))[0]
        self.leads = {one: equal(self.places[one].value, 0) for one in outer} | dict.fromkeys(across, equal(chunk, 0))

    def scope_of(self, store: Store) -> tuple[Scope, Expr]:
        """The places of the indices that a store shares with the states, and whether this workgroup is to write it.

        Where a store lacks a family, every workgroup along it has the same value, and the first writes it.
        """
        uses = uses_of(store, self.families.states)
        families = {one: self.families.index_of(slot) for one, slot, _ in uses if one in store.domain}
        if len(present := set(families.values())) < len(families):
            raise Unfit(CROSSES)
        leads = all_of(lead for family, lead in self.leads.items() if family not in present)
        return {one: self.places[family] for one, family in families.items()}, leads

    def rows_of(self, loop: Loop) -> Scope:
        """The places of a loop's rows, where all of its stores agree on them."""
        scopes = [(store, self.scope_of(store)[0]) for store in stores_in(loop.body)]
        places = {row: {scope.get(row) for store, scope in scopes if row in store.domain} for row in loop.rows}
        return {row: place for row, found in places.items() if len(found) == 1 and (place := found.pop())}

    def read(self, load: Expr, scope: Scope) -> Expr:
        if load.attr not in self.registers:
            raise Unfit("its state comes from an earlier pass")
        pairs = zip(load.args, slots_of(load.attr), strict=True)
        if any(scope[one].value is not self.places[self.families.index_of(slot)].value for one, slot in pairs):
            raise Unfit(CROSSES)
        return self.registers[load.attr]

    def update(self, store: Store, scope: Scope) -> None:
        self.code.add(Comment(store.text))
        value = self.code.value(store.value, scope)
        if store.tensor in self.registers:
            self.code.set(self.registers[store.tensor], value)
        else:
            axes = axes_of(*(scope[one].value for one in store.domain))
            self.registers[store.tensor] = self.code.variable(name_of(store.tensor), value, axes)
