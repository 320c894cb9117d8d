"""A `Dot` on Vulkan's cooperative matrices.

A total lives in fragments, whose layout is the driver's secret. It passes through workgroup memory to the threads'
registers when something other than a `Dot` reads it. Per-thread code gains these nodes:

    zeros, subgroup, fragment (args: an index, a stride; attr: whether by columns), row_scales (args: a row), mma
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from deg.backends.shader.instructions import Share, SharedBarrier, ShareFragment, ShareScale
from deg.backends.shader.options import InFragments, ShaderOptions
from deg.backends.shader.staging import Staged, Staging
from deg.backends.shader.threads import Threads
from deg.compiler.ir.algebra import apply
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis, Block, Body, Defining, Dot, Instruction, Kernel, Let, Stage, Var, flatten


@dataclass(frozen=True, eq=False)
class ZeroFragments(Defining):
    """Declares a total."""


@dataclass(frozen=True, eq=False)
class LoadFragments(Defining):
    """Declares a total that starts from the threads' values."""

    value: Expr


@dataclass(frozen=True, eq=False)
class Unload(Instruction):
    """Gives the threads their elements of a total."""

    total: Expr


def hold_totals_in_fragments(kernel: Kernel) -> Kernel:
    totals = dict.fromkeys(one.target for one in flatten(kernel.body) if isinstance(one, Dot))
    unloaded: set[Expr] = set()

    def block(body: Body) -> Iterator[Instruction]:
        before = set(unloaded)
        for one in body:
            for total in totals:
                if total not in unloaded and any(total in operand.free for operand in one.operands):
                    unloaded.add(total)
                    yield Unload(total)
            if isinstance(one, Dot):
                unloaded.discard(one.target)
            if isinstance(one, Block):
                one = dataclasses.replace(one, body=tuple(block(one.body)))
            if isinstance(one, Let) and one.target in totals:
                one = ZeroFragments(one.target) if static(one.value) == 0 else LoadFragments(one.target, one.value)
            yield one
        unloaded.intersection_update(before)

    wanted = isinstance(ShaderOptions.of(kernel).dots, InFragments)
    return dataclasses.replace(kernel, body=tuple(block(kernel.body))) if wanted else kernel


class MatrixDots:
    def __init__(self, code: Threads, options: InFragments, shared_bytes: int) -> None:
        self.code, self.staging = code, Staging(code, packed=True, for_fragments=True)
        self.shape, self.down, self.across, self.spare = options.shape, options.down, options.across, options.spare
        self.room = (shared_bytes - 1024) // VECTOR_BYTES
        self.fragments: dict[Expr, dict[tuple[int, int], Expr]] = {}
        self.loaded: dict[Staged, dict[tuple[int, int], Expr]] = {}
        """Left operands that stay in fragments, which frees their workgroup memory."""
        subgroup = code.let("subgroup", node("subgroup", "i32"), below=LARGEST_SIZE)
        self.row, self.column = apply("rem", subgroup, self.down), apply("quot", subgroup, self.down)

    def lower(self, one: Instruction) -> None:
        match one:
            case ZeroFragments(total):
                self.fragments[total] = {
                    at: self.code.variable(total.attr.name, node("zeros", "sums")) for at in self.places(total)
                }
            case LoadFragments(total, value):
                self.load(total, value)
            case Stage(_, free, summed):
                staged = self.staging.keep(one)
                self.code.add(SharedBarrier())
                places = itertools.product(
                    range(free.size // (self.shape.m * self.down)), range(0, summed.size, self.shape.k)
                )
                self.loaded[staged] = {at: self.left_fragment(staged, free, summed, *at) for at in places}
            case Dot(total, _, _, scale, summed):
                left, right = self.staging.operands(one)
                self.multiply(total, left, right, summed, scale)
            case Unload(total):
                self.unload(total)

    def places(self, total: Expr) -> Iterator[tuple[int, int]]:
        """Of one subgroup's fragments."""
        rows, columns = total.attr.axes
        counts = rows.size // (self.shape.m * self.down), columns.size // (self.shape.n * self.across)
        return itertools.product(range(counts[0]), range(counts[1]))

    def first_row(self, fragment: int) -> Expr:
        return (self.row + fragment * self.down) * self.shape.m

    def first_column(self, fragment: int) -> Expr:
        return (self.column + fragment * self.across) * self.shape.n

    def fragment(self, staged: Staged, dtype: str, at: dict[Axis, Expr], by_columns: bool) -> Expr:
        index, stride = staged.offset(at) // staged.per_run, const(staged.row_runs + 1)
        return self.code.let(dtype, node("fragment", dtype, (index, stride), by_columns))

    def left_fragment(self, staged: Staged, rows: Axis, summed: Axis, number: int, k: int) -> Expr:
        return self.fragment(staged, "lefts", {rows: self.first_row(number), summed: const(k)}, staged.inner is rows)

    def multiply(self, total: Expr, left: Staged, right: Staged, summed: Axis, scale: Expr) -> None:
        rows, columns = total.attr.axes
        fragments = self.fragments[total]
        downs, acrosses = ({at[side] for at in fragments} for side in range(2))
        if scaled := static(scale) != 1:
            self.code.scaled_rows = max(self.code.scaled_rows, rows.size)
            for point in self.code.own.points([rows]):
                leads, place = self.code.own.leads([rows]), self.code.own.position(rows, point[rows])
                self.code.add(ShareScale(leads, place, self.code.own.at(scale, point)))
        self.code.add(SharedBarrier())
        if scaled:
            scales = {row: self.code.let("scales", node("row_scales", "sums", (self.first_row(row),))) for row in downs}
            for (row, _), fragment in fragments.items():
                self.code.set(fragment, node("mul", "sums", (fragment, scales[row])))

        held = self.loaded.get(left, {})
        for k in range(0, summed.size, self.shape.k):
            a = {n: held.get((n, k)) or self.left_fragment(left, rows, summed, n, k) for n in downs}
            places = {n: {columns: self.first_column(n), summed: const(k)} for n in acrosses}
            b = {n: self.fragment(right, "rights", at, right.inner is summed) for n, at in places.items()}
            for (row, column), fragment in fragments.items():
                self.code.set(fragment, node("mma", "sums", (a[row], b[column], fragment)))

    def slabs(self, total: Expr) -> Iterator[tuple[int, Staged]]:
        """Room in workgroup memory for as many rows of a total at a time as it holds, each with its first row."""
        rows, columns = total.attr.axes
        least = max(self.shape.m * self.down, rows.threads * rows.vector)
        room = max(self.code.shared_size, min(self.room, self.code.shared_base + least * (columns.size // 4 + 1)))
        height = rows.size
        while height > least and self.code.shared_base + height * (columns.size // 4 + 1) > room:
            height //= 2
        staged = Staged("f32", Axis(rows.name, height, rows.order), columns, 1, spare=self.spare)
        for top in range(0, rows.size, height):
            yield top, dataclasses.replace(staged, base=self.staging.claim([staged.runs])[0])

    def load(self, total: Expr, value: Expr) -> None:
        """Moves the threads' values into a total's fragments."""
        (rows, columns), own, self.fragments[total] = total.attr.axes, self.code.own, {}
        count = min(columns.vector, 4)
        for top, staged in self.slabs(total):
            slab = staged.outer
            for row, first in itertools.product(range(rows.registers), range(0, columns.registers, count)):
                if top <= row * rows.threads < top + slab.size:
                    run = [own.at(value, {rows: row, columns: first + place}) for place in range(count)]
                    offset = staged.offset({slab: own.position(rows, row) - top, columns: own.position(columns, first)})
                    self.code.add(Share(own.leads([rows, columns]), offset // count, self.code.codec.pack(run)))
            self.code.add(SharedBarrier())
            for row, column in self.places(total):
                if top <= row * self.down * self.shape.m < top + slab.size:
                    offset = staged.offset({slab: self.first_row(row) - top, columns: self.first_column(column)})
                    fragment = node("fragment", "sums", (offset // 4, const(staged.row_runs + staged.spare)), False)
                    self.fragments[total][row, column] = self.code.variable(total.attr.name, fragment)

    def unload(self, total: Expr) -> None:
        """Moves a total to the threads' registers."""
        rows, columns = total.attr.axes
        model, found = node("var", "f32", (), Var(total.attr.name)), {}
        for top, staged in self.slabs(total):
            slab, height = staged.outer, staged.outer.size
            for (row, column), fragment in self.fragments[total].items():
                if top <= row * self.down * self.shape.m < top + height:
                    offset = staged.offset({slab: self.first_row(row) - top, columns: self.first_column(column)})
                    self.code.add(ShareFragment(fragment, offset // 4, const(staged.row_runs + staged.spare)))
            self.code.add(SharedBarrier())
            reader = self.code.shared_reader()
            for point in self.code.own.points([rows, columns]):
                if top <= point[rows] * rows.threads < top + height:
                    at = {
                        slab: self.code.own.position(rows, point[rows]) - top,
                        columns: self.code.own.position(columns, point[columns]),
                    }
                    found[tuple(point.values())] = self.code.declare(
                        model, self.code.codec.read("f32", staged.offset(at), reader, (4, 1))
                    )
        self.code.registers[total] = found
        self.code.own.done.clear()
