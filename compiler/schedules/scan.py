"""The scan schedule: a recurrence with its state in registers, from the first load to the last store."""

import contextlib
from collections.abc import Sequence

from deg.compiler.ir import reductions
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.plan import Step, first_of
from deg.compiler.ir.program import Loop, Statement, Tensor, stores_in
from deg.compiler.ir.tile import Axis, Kernel, Prefetch, axes_of
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.factors import factors_of, flat_product, multiply
from deg.compiler.schedules.parts.in_place import states_in_place
from deg.compiler.schedules.parts.places import Place, Scope, extent_of
from deg.compiler.schedules.parts.states import Carried, Families, Unfit
from deg.compiler.schedules.parts.step_order import in_order
from deg.compiler.schedules.parts.steps import steps_of
from deg.compiler.schedules.tiles import ScanShape, ScanTile

_LONGEST_INNER = 1024


def schedule(body: Sequence[Statement], context: Context) -> list[Step]:
    """`body` runs from the first statement that touches a state to the last."""
    families = Families(list(stores_in(body)))
    length, columns = (static(extent_of(families.domain(root))) for root in (families.inner, families.column))
    if not length or length > _LONGEST_INNER:
        raise Unfit(f"the axis that is summed over is dynamic, or longer than {_LONGEST_INNER}")
    earlier, body = in_order(body, context)
    in_place, choices = states_in_place(body, context.program), []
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
