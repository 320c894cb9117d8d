"""The scan schedule: a recurrence with its state in registers, from the first load to the last store."""

import contextlib
from collections.abc import Sequence

from deg.compiler.ir import reductions
from deg.compiler.ir.expr import Expr, const, static, walk
from deg.compiler.ir.plan import Step, first_of
from deg.compiler.ir.program import Loop, Statement, Store, Tensor, loads_in, stores_in
from deg.compiler.ir.tile import Axis, Kernel, Prefetch, axes_of
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.factors import factors_of, flat_product, multiply
from deg.compiler.schedules.parts.in_place import Hazard, overwritten_reads
from deg.compiler.schedules.parts.places import Place, Scope, extent_of
from deg.compiler.schedules.parts.states import Carried, Families, Unfit, slots_of, state_loads
from deg.compiler.schedules.parts.step_order import in_order
from deg.compiler.schedules.parts.steps import steps_of
from deg.compiler.schedules.tiles import ScanShape, ScanTile

_LONGEST_INNER = 1024


def schedule(body: Sequence[Statement], context: Context) -> list[Step]:
    """`body` runs from the first statement that touches a state to the last."""
    if not any(store.tensor.role == "state" for store in stores_in(body)):
        raise Unfit("it carries no state")
    families = Families(list(stores_in(body)))
    length, columns = (static(extent_of(families.domain(root))) for root in (families.inner, families.column))
    if not length or length > _LONGEST_INNER:
        raise Unfit(f"the axis that is summed over is dynamic, or longer than {_LONGEST_INNER}")
    earlier, body = in_order(body, context)
    in_place, choices = _check_in_place(body, context), []
    for tile in context.tiler.scan(ScanShape(length, columns, families.inner_last)):
        kernel = _kernel(body, families, length, tile, in_place, context)
        choices.append((const(True) if tile.most_groups is None else kernel.groups <= tile.most_groups, [kernel]))
    return [*(rows.schedule([store], context) for store in earlier), *first_of(choices)]


def _kernel(
    body: Sequence[Statement], families: Families, length: int, tile: ScanTile, in_place: set[Tensor], context: Context
) -> Kernel:
    code = Emitter(context, tile.chains)
    states = Carried(code, families, tile.inner, tile.columns)
    whole = const(0), const(length)
    code.axes_for = lambda one: [tile.inner] if families.inner and one.args[:2] == whole else []
    code.special = lambda value, scope: (
        states.read(value, scope)
        if value.op == "load" and value.attr.role == "state"
        else _factored(code, value, scope, tile.inner)
    )

    def statements(some: Sequence[Statement], steps: Scope) -> None:
        for one in some:
            if isinstance(one, Loop):
                with steps_of(code, one, steps | states.rows_of(one), Prefetch.STEPS) as (inner, step):
                    statements(inner, steps | step)
                continue
            scope, leads = states.scope_of(one)
            scope = steps | scope
            if one.tensor.role == "state":
                states.update(one, scope)
                continue
            with contextlib.ExitStack() as loops:
                for index, extent in ((index, extent) for index, extent in one.domain.items() if index not in scope):
                    count = loops.enter_context(code.loop(index.attr, 0, extent))
                    scope[index] = Place(count, const(True), const(0), extent)
                code.store([one], scope, leads, one.tensor in in_place)

    statements(body, {})
    note = f"state in registers: {tile.inner.size} x {tile.columns.size} a workgroup, {tile.threads} threads"
    return code.kernel("scan", states.groups, tile.threads, [note], options=tile.options)


def _factored(code: Emitter, value: Expr, scope: Scope, inner: Axis) -> Expr | None:
    """Takes factors that are the same along the inner axis out of sums and products, to shorten each step."""
    if factors := factors_of(value):
        inside = [one for one in factors if value.attr[1] in one.free]
        if 0 < len(inside) < len(factors):
            smaller = reductions.reduction("sum", value.attr[1], value.args[0], value.args[1], multiply(inside))
            outside = multiply(one for one in factors if one not in inside)
            return code.value(smaller, scope) * code.value(outside, scope)
    if value.op == "mul" and value.dtype == "f32" and len(factors := flat_product(value)) > 2:
        found = [code.value(one, scope) for one in factors]
        along = [one for one in found if inner in axes_of(one)]
        if len(along) == 1 and len(axes_of(*found)) == 2:
            return along[0] * multiply(one for one in found if one is not along[0])
    return None


def _own_places(subscripts: Sequence[Expr], store: Store, context: Context) -> tuple[Expr, ...]:
    """With `b` for each `slot[b]` that is distinct."""
    return tuple(one for at in subscripts for one in context.program.told_apart(at, store.domain) or [at])


def _slots(subscripts: Sequence[Expr]) -> list[list[Tensor]]:
    return [[load.attr for load in loads_in([one])] for one in subscripts]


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
        written = _own_places(writer.subscripts, writer, context)
        sources = [one.attr for one in state_loads([writer.value]) if one.args == written]
        for reader in readers:
            at = (reader.subscripts[0], *load.args[1:]) if load in context.program.trusted else load.args
            if written != writer.subscripts:
                at = _own_places(load.args, reader, context) if _slots(load.args) == _slots(writer.subscripts) else ()
            direct = reader in body and writer in body and stores.index(reader) < stores.index(writer)
            same = reader.tensor.role == "state" and at == reader.subscripts and not reader.value.heavy
            widest = len(at) == max(len(one.tensor.shape) for one in stores if one.tensor.role == "state")
            if not (direct and same and widest and slots_of(reader.tensor) in map(slots_of, sources)):
                raise Hazard(writer.tensor)
        found.add(writer.tensor)
    return found
