"""Takes the stores that use no state out of a recurrence, and out of their loops where the steps need no order."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from deg.compiler.ir.algebra import maximum, replace
from deg.compiler.ir.expr import Expr, const, fresh_index, walk
from deg.compiler.ir.program import Domain, Loop, Statement, Store, Tensor, map_store, stores_in, tensors_read
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.step_order import determined
from deg.compiler.schedules.parts.steps import without_own_guard


def touches_state(statement: Statement) -> bool:
    stores = list(stores_in([statement]))
    return any(tensor.role == "state" for tensor in tensors_read(stores) | {store.tensor for store in stores})


def split_off(body: Sequence[Statement], context: Context) -> tuple[list[Statement], list[Statement]]:
    """Statements that can all come first, and the rest. Each loop among the first is ragged, and has a single store."""
    writers = Counter(store.tensor for store in stores_in(body))
    moved: list[Statement] = []

    def kept(some: Sequence[Statement], loops: tuple[Loop, ...]) -> Iterator[Statement]:
        for one in some:
            if isinstance(one, Loop):
                if inner := tuple(kept(one.body, (*loops, one))):
                    yield dataclasses.replace(one, body=inner)
            elif _is_free(one, writers) and (alone := _without_order(one, loops, context)):
                moved.extend(alone)
            else:
                yield one

    return moved, list(kept(body, ()))


def _is_free(store: Store, writers: Counter[Tensor]) -> bool:
    needed = any(tensor in writers and not tensor.is_argument for tensor in tensors_read([store]))
    return writers[store.tensor] == 1 and not needed and not touches_state(store)


def _without_order(store: Store, loops: Sequence[Loop], context: Context) -> list[Statement]:
    """The same stores for all steps at once, or nothing if two steps may meet."""
    steps, ragged = {one.index: one.extent for one in loops}, [one for one in loops if one.is_ragged]
    given = [row for one in ragged for row in one.rows]
    if len(ragged) > 1 or not determined(store.subscripts, steps | store.domain, context.program, given) >= set(steps):
        return []
    even = {one.index: one.extent for one in loops if not one.is_ragged}
    store = dataclasses.replace(store, domain=along_memory(even | store.domain, store.subscripts))
    if not ragged:
        return [store]
    own = {one: extent for one, extent in store.domain.items() if one in ragged[0].extent.free | ragged[0].first.free}
    loop = dataclasses.replace(ragged[0], body=(store,), rows=own)
    return _by_position(loop, store, context) or [loop]


def along_memory(domain: Domain, subscripts: Sequence[Expr]) -> Domain:
    order = {one: axis for axis, subscript in enumerate(subscripts) for one in subscript.free}
    return dict(sorted(domain.items(), key=lambda item: order.get(item[0], -1)))


def _by_position(loop: Loop, store: Store, context: Context) -> list[Statement]:
    """Lets an index run along the axis that the loop stores to, so that any schedule can take the store.

    Unless the store names its row, a ragged loop first marks each position with the row that has it.
    """
    at = loop.index + loop.first
    if at not in store.subscripts:
        return []
    length = store.tensor.shape[store.subscripts.index(at)]
    position = fresh_index(loop.index.attr, walk(store.expressions))
    unplaced = [row for row in loop.rows if row not in store.subscripts]
    if not unplaced:
        moved = map_store(store, partial(replace, changes={loop.index: position - loop.first}))
        domain = along_memory({position: length} | store.domain, moved.subscripts)
        return [dataclasses.replace(moved, domain=domain, guard=moved.guard & (position >= loop.first))]
    row = unplaced[0]
    if len(loop.rows) > 1 or any(row in one.free for one in store.subscripts if one is not at):
        return []
    if store.guard is not loop.running:  # where ranges overlap, the row that is taken might be one that stores nothing
        return []
    owners = context.new_scratch("row_at", "i32", [maximum(length, 0)])
    cleared = Store(owners, (position,), const(-1), {position: length}, text="no row")
    marked = Store(owners, (at,), row, loop.rows, loop.running, "the row that has each position")
    (plain,) = without_own_guard(loop)
    assert isinstance(plain, Store)
    owner = owners.read([position])
    moved = map_store(plain, partial(replace, changes={loop.index: position - loop.first}))
    moved = map_store(moved, partial(replace, changes={row: owner}))
    domain = {position: length} | {one: extent for one, extent in store.domain.items() if one is not row}
    final = dataclasses.replace(moved, domain=along_memory(domain, moved.subscripts), guard=owner >= 0)
    return [cleared, dataclasses.replace(loop, body=(marked,)), final]
