"""The carry schedule: a recurrence whose steps multiply matrices, with its state in registers as an operand.

A workgroup holds some columns of the states, and every value in it is a matrix with those columns. Its rows are the
states' inner axis or the tokens of a chunk, taken in *strips* of one tile's height. A product gives a strip of its
result from each strip of its right operand in turn, so the result of one can be the operand of the next.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import convert, equal, select
from deg.compiler.ir.expr import Expr, const, static, walk
from deg.compiler.ir.forms import Forms
from deg.compiler.ir.plan import Step
from deg.compiler.ir.program import Statement, Store, Tensor, expressions_of, stores_in
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, Comment, Dot, Instruction, Kernel, Prefetch, axes_of, flatten
from deg.compiler.passes.chunks import LONGEST_SIDE, is_side
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.emit import Context, Emitter, zeroed
from deg.compiler.schedules.parts.factors import Product, operand_type, separate
from deg.compiler.schedules.parts.in_place import states_in_place
from deg.compiler.schedules.parts.places import Place, Scope, extent_of
from deg.compiler.schedules.parts.products import matrix_note
from deg.compiler.schedules.parts.states import CROSSES, Carried, Families, Unfit, name_of, slots_of, state_loads
from deg.compiler.schedules.parts.step_order import in_order
from deg.compiler.schedules.parts.steps import steps_of
from deg.compiler.schedules.tiles import CarryShape, CarryTile

_MOST_DOTS = 256


def schedule(body: Sequence[Statement], context: Context) -> list[Step]:
    """`body` runs from the first statement that touches a state to the last."""
    families = Families(list(stores_in(body)), wants_inner=True)
    inner, columns = (static(extent_of(families.domain(root))) for root in (families.inner, families.column))
    if not (inner and columns and inner <= LONGEST_SIDE):
        raise Unfit(f"a side of the state is dynamic, or its summed axis is longer than {LONGEST_SIDE}")
    earlier, body = in_order(body, context)
    in_place = states_in_place(body, context.program)
    sums = [one for one in walk(expressions_of(stores_in(body))) if one.op == "reduce"]
    lengths = [one.args[1].attr for one in sums if is_side(one.args[1])]
    tokens = max([one for one in lengths if one != inner] or [inner])

    # The tile follows the operands, which show only once a product's factors have been sorted into sides.
    shape = CarryShape(inner, tokens, columns, "f32")
    trial = context.tiler.carry(shape)
    shape = _with_operands_of(_Workgroup(context, families, trial, in_place).kernel(body, "f32"), trial, shape)
    made = _Workgroup(context, families, context.tiler.carry(shape), in_place).kernel(body, shape.dtype)
    return [*(rows.schedule([store], context) for store in earlier), made]


def _with_operands_of(kernel: Kernel, tile: CarryTile, shape: CarryShape) -> CarryShape:
    dots = [one for one in flatten(kernel.body) if isinstance(one, Dot)]
    types = {one.left.dtype for one in dots}
    fetched = {side for one in dots for side in (one.left, one.right) if side.op == "fetch"}
    size = sum(DTYPES[one.dtype].size * math.prod(axis.size for axis in axes_of(one)) for one in fetched)
    square = any(one.target.attr.axes[1] in tile.across.values() for one in dots)
    return dataclasses.replace(
        shape, dtype=types.pop() if len(types) == 1 else "f32", operand_bytes=size, square=square
    )


class _Workgroup:
    def __init__(self, context: Context, families: Families, tile: CarryTile, in_place: set[Tensor]) -> None:
        self.families, self.tile, self.in_place = families, tile, in_place
        self.code = Emitter(context)
        self.code.special = self.special
        self.states = Carried(self.code, families, tile.inner, tile.columns)
        self.registers: dict[tuple[Tensor, Expr | None], Expr] = {}
        """Each strip of each state, by the rows that it has."""
        self.totals: dict[Hashable, tuple[Expr, list[Instruction]]] = {}
        self.form, self.dots = Forms(), 0

    def kernel(self, body: Sequence[Statement], dtype: str) -> Kernel:
        self.statements(body, {})
        tile, inner = self.tile, static(extent_of(self.families.domain(self.families.inner)))
        held = f"state in registers: {inner} x {tile.columns.size} a workgroup, {tile.threads} threads"
        notes = [held, matrix_note(dtype, self.code.context, tile.cooperative)]
        return self.code.kernel("carry", self.states.groups, tile.threads, notes, tile.stages, tile.options)

    def statements(self, body: Sequence[Statement], steps: Scope) -> None:
        for one in body:
            if isinstance(one, Store):
                self.store(one, steps)
                continue
            rows = {row: at for row, at in self.states.rows_of(one).items() if self.tile.inner not in axes_of(at.value)}
            with steps_of(self.code, one, steps | rows, Prefetch.STEPS) as (inner, step):
                self.statements(inner, steps | step)

    def strips(self, axis: Axis, extent: Expr) -> Iterator[Place]:
        if (length := static(extent)) is None or length > LONGEST_SIDE:
            raise Unfit(f"a side of a product is dynamic, or longer than {LONGEST_SIDE}")
        for first in range(0, length, axis.size):
            yield Place(axis.lane + first, axis.lane + first < length, const(0), extent)

    def store(self, store: Store, steps: Scope) -> None:
        scope, leads = self.states.scope_of(store)
        own = [one for one in store.domain if one not in scope or self.tile.inner in axes_of(scope[one].value)]
        if len(own) > 1:
            raise Unfit(f"a step of `{name_of(store.tensor)}` has more than rows and columns")
        if not any(self.tile.columns in axes_of(place.value) for place in scope.values()):
            leads &= equal(self.tile.columns.lane, 0) if store.tensor.role != "state" else leads
        scopes = [steps | scope]
        if own:
            axis = self.tile.inner if own[0] in scope else self.tile.tokens
            scopes = [steps | scope | {own[0]: place} for place in self.strips(axis, store.domain[own[0]])]
        if store.tensor.role != "state":
            for one in scopes:
                self.code.store([store], one, leads, store.tensor in self.in_place)
            return
        self.code.add(Comment(store.text))
        for one in scopes:
            key, value = (store.tensor, one[own[0]].value if own else None), self.code.value(store.value, one)
            axes = axes_of(*(one[index].value for index in store.domain))
            if not {*axes_of(value)} <= {*axes}:
                raise Unfit("a state without columns comes from a product")
            if key in self.registers:
                self.code.set(self.registers[key], value)
            else:
                self.registers[key] = self.code.variable(name_of(store.tensor), value, axes)

    def special(self, value: Expr, scope: Scope) -> Expr | None:
        if value.op == "load" and value.attr.role == "state":
            return self.read(value, scope)
        if value.op != "reduce":
            return None
        # A definition that is read under several names of indices is still computed once.
        number, indices = self.form(value)
        key = (number, *[scope[one].value for one in indices])
        if not ((known := self.totals.get(key)) and any(block is known[1] for block in self.code.blocks)):
            if not (total := self.product(value, scope) or self.reduction(value, scope)):
                return None
            self.totals[key] = total, self.code.blocks[-1]
        return self.totals[key][0]

    def read(self, load: Expr, scope: Scope) -> Expr:
        strip = None
        for one, slot in zip(load.args, slots_of(load.attr), strict=True):
            if self.families.root(slot) == self.families.inner:
                strip = scope[one].value
            elif scope[one].value is not self.states.places[self.families.index_of(slot)].value:
                raise Unfit(CROSSES)
        if (load.attr, strip) not in self.registers:
            raise Unfit(CROSSES)
        return self.registers[load.attr, strip]

    def axis_for(self, total: Expr) -> Axis:
        on_state = any(total.attr[1] in load.args for load in state_loads([total.args[2]]))
        return self.tile.inner if on_state else self.tile.tokens

    def product(self, total: Expr, scope: Scope) -> Expr | None:
        axes, upright = axes_of(*(scope[one].value for one in total.free)), self.tile.across.keys()
        if len(axes) == 1 and axes[0] in upright and state_loads([total]):
            axes = (*axes, self.tile.columns)  # a state that is a vector stands for a matrix of equal columns
        # A state's rows lie across threads, so a sum over them is a product however few they are.
        tiled = is_side(total.args[1]) or self.axis_for(total) is self.tile.inner
        if [axis in upright for axis in axes] != [True, False] or total.args[0] is not const(0) or not tiled:
            return None

        def along(axis: Axis, value: Expr) -> bool:
            return any(axis in axes_of(scope[one].value) for one in value.free if one is not total.attr[1])

        found = separate(total, lambda factor: not along(axes[0], factor), shortest=1)
        if not found or along(axes[1], found.left):
            return None
        return self.multiply(found, axes, scope) * self.code.value(found.outside, scope)

    def multiply(self, product: Product, axes: Sequence[Axis], scope: Scope) -> Expr:
        code, dtype = self.code, operand_type([product.left, product.right])
        summed, operands = self.axis_for(product.reduction), []
        strips = [self.strips(axis, product.ends[1]) for axis in (self.tile.across[summed], summed)]
        for places in zip(*strips, strict=True):
            sides = zip((product.left, product.right), places, strict=True)
            found = [zeroed(code.value(side, scope | {product.bound: at}), at.valid) for side, at in sides]
            operands.append([convert(one, dtype) for one in found])
        self.dots += len(operands)
        if self.dots > _MOST_DOTS:
            raise Unfit("a step has too many products")
        total = code.variable(code.context.program.labels.get(product.reduction, "total"), const(0.0), axes)
        for left, right in operands:
            code.add(Dot(total, left, right, const(1.0), summed))
        return total

    def reduction(self, total: Expr, scope: Scope) -> Expr | None:
        """One that needs the state, and is no product. Any other is a loop in each thread."""
        if not state_loads([total.args[2]]):
            return None
        (kind, bound), (low, high, body) = total.attr, total.args
        taken = axes_of(*(scope[one].value for one in total.free))
        if low is not const(0) or {*taken} - {self.tile.columns} or kind not in tuple(Reducer) or total.dtype == "f64":
            raise Unfit("a reduction of the state is not a product of matrices")
        axis = self.axis_for(total)
        found = neutral = reductions.identity(kind, total.dtype)
        for place in self.strips(axis, high):
            term = self.code.value(body, scope | {bound: place})
            found = reductions.combine(kind, found, select(place.valid, term, neutral))
        return self.code.reduce(kind, Reducer(kind), found, [axis])
