"""The serial schedule, which fits any loop: a workgroup takes the statements in turn, with the states in memory.

It is for a loop that the host cannot dispatch step by step, since only the device knows its length. Each slice of the
states that needs no other has a workgroup of its own.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial

from deg.compiler.ir import tile
from deg.compiler.ir.algebra import convert, maximum, replace
from deg.compiler.ir.expr import BINDERS, Expr, const, node, walk
from deg.compiler.ir.program import Loop, Statement, Store, Tensor, loops_in, map_store, stores_in
from deg.compiler.passes.fission import Fission
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.places import Scope, extent_of
from deg.compiler.schedules.parts.states import Slot, Slots, name_of, slots_of, uses_of
from deg.compiler.schedules.parts.step_order import determined
from deg.compiler.schedules.parts.steps import steps_of
from deg.compiler.schedules.tiles import RowsShape

_WIDTH = 128  # lanes

Slice = dict[Store, Expr]
"""An axis along which no store needs another's results, with the index that each store has for it."""


def schedule(loop: Loop, context: Context) -> tile.Kernel:
    loop = _in_passes(loop, context, {})
    stores = list(stores_in(loop.body))
    shape = context.tiler.rows(RowsShape(_WIDTH, False, 4, has_twins=True))
    code, slices = Emitter(context, shape.chains), _slices(loop, context)
    code.axes_for = lambda one: [shape.lanes] if rows.is_long(one) else []
    outer = {one[stores[0]]: stores[0].domain[one[stores[0]]] for one in slices}
    places = list(code.places.place(outer, code.places.group_digits([extent_of(outer)])[0], const(True)).values())
    written = {store.tensor for store in stores}

    def begin() -> None:
        """Other passes take equal reads to give equal values. A new zero in their addresses tells them apart."""
        code.known.clear()
        zero = code.variable("now", const(0))

        def read(value: Expr, scope: Scope) -> Expr | None:
            if value.op != "load" or value.attr not in written:
                return None
            if (fetch := code.load(value.attr, value.args, scope)).op != "fetch":
                return fetch
            offset = fetch.args[0] + convert(zero, fetch.args[0].dtype)
            return node("fetch", fetch.dtype, (offset, fetch.args[1]), fetch.attr)

        code.special = read

    def sweep(store: Store, scope: Scope) -> None:
        column = rows.column_of([store])
        rest = {one: extent for one, extent in store.domain.items() if one not in scope}
        across = {column: rest.pop(column)} if column in rest else {}
        with code.loop("first_row", 0, extent_of(rest), shape.rows.size) as top:
            scope = scope | code.places.along(shape.rows, rest, top)[0]
            code.hoist(store.expressions, across, scope)
            with code.loop("first_column", 0, extent_of(across), shape.lanes.size) as first:
                code.store([store], scope | code.places.along(shape.lanes, across, first)[0])

    def statements(body: Sequence[Statement], originals: Sequence[Statement], steps: Scope) -> None:
        for one, original in zip(body, originals, strict=True):
            begin()
            inside = list(stores_in([original]))
            own = {axis[store]: place for axis, place in zip(slices, places, strict=True) for store in inside}
            if isinstance(one, Store):
                sweep(one, steps | own)
                code.add(tile.Barrier(publishes=True))
            elif isinstance(original, Loop):
                with steps_of(code, one, steps | {row: own[row] for row in one.rows if row in own}) as (inner, step):
                    statements(inner, original.body, steps | step)

    statements([loop], [loop], {})
    note = f"states in memory; each workgroup of {shape.threads} threads takes the statements in turn"
    return code.kernel("serial", extent_of(outer), shape.threads, [note])


def _in_passes(loop: Loop, context: Context, outer: dict[Expr, Expr]) -> Loop:
    """With each reduction that would be computed many times over stored first. To fission, a step is a tensor."""
    steps = outer | {loop.index: Tensor("step", "i32", (const(1),), "in").read([const(0)])}
    hide, show = (partial(replace, changes=one) for one in (steps, {new: old for old, new in steps.items()}))
    body: list[Statement] = []
    for one in loop.body:
        if isinstance(one, Loop):
            body.append(_in_passes(one, context, steps))
        elif len(passes := Fission(context).passes(map_store(one, hide))) > 1:
            body += [map_store(store, show) for made in passes for store in made.stores]
        else:
            body.append(one)
    return dataclasses.replace(loop, body=tuple(body))


def _slices(loop: Loop, context: Context) -> list[Slice]:
    stores = list(stores_in(loop.body))
    own = [store.tensor for store in stores if not store.tensor.is_argument]
    uses = {store: uses_of(store, set(map(name_of, own))) for store in stores}
    joined, ragged = Slots(), {row for one in loops_in([loop]) if one.is_ragged for row in one.rows}
    for some in uses.values():
        joined.join_by_index(some)

    def index_in(store: Store, family: Slot) -> Expr | None:
        """The one index that every access of a state has on an axis of this family."""
        own = [(at, slot, extent) for at, slot, extent in uses[store] if joined.root(slot) == family]
        if len(indices := {at for at, _, _ in own}) != 1 or any(store.domain.get(at) is not n for at, _, n in own):
            return None
        (index,) = indices
        everywhere = sorted({slot[0] for _, slot, _ in uses[store]}) == sorted(name for name, _ in {u[1] for u in own})
        hidden = any(one.op in BINDERS and one.attr[1] is index for one in walk(store.expressions))
        steps = {one.index: maximum(one.extent, 0) for one in loops_in([loop])}
        apart = index in determined(store.subscripts, steps | store.domain, context.program, ragged)
        return index if everywhere and apart and not hidden else None

    if not (states := [one for one in own if one.role == "state"]):
        shared = [row for row in loop.rows if all(store.domain.get(row) is loop.rows[row] for store in stores)]
        shared = [] if own else shared
        return [dict.fromkeys(stores, row) for row in shared]
    widest = max(states, key=lambda one: len(one.shape))
    slices = []
    for slot in slots_of(widest):
        found = {store: index for store in stores if (index := index_in(store, joined.root(slot)))}
        rows_here = ragged & {*found.values()}
        same_row = all(found.get(store) is row for row in rows_here for store in stores if row in store.domain)
        # The last axis is left to the lanes.
        if len(found) == len(stores) and same_row and (rows_here or slot != slots_of(widest)[-1]):
            slices.append(found)
    return slices
