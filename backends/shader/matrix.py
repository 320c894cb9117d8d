"""`dot` on Vulkan's cooperative matrices.

A total lives in fragments, whose layout is the driver's secret. It passes through workgroup memory to the threads'
registers when something other than a `dot` reads it. The kernel's option `matrix` gives the fragments' shape and how
many subgroups go along the rows and along the columns. Per-thread code gains these nodes, and the instruction
`unload` (args: a fragment, an index, a stride; attr: none), which writes a fragment to workgroup memory:

    zeros, subgroup, fragment (args: an index, a stride; attr: whether by columns), row_scales (args: a row), mma
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable

from deg.backends.shader.dot import Dots, Staged
from deg.compiler.ir.algebra import apply
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis, Instruction, Kernel, Var, flatten
from deg.compiler.target import MatrixShape, Target


class Matrices(Dots):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel)
        self.shape: MatrixShape
        self.shape, self.down, self.across = kernel.options["matrix"]
        self.room = (target.shared_bytes - 1024) // VECTOR_BYTES
        self.totals = {one.target for one in flatten(kernel.body) if one.kind == "dot"}
        self.fragments: dict[Expr, dict[tuple[int, int], Expr]] = {}
        self.loaded: dict[Staged, dict[tuple[int, int], Expr]] = {}
        """Left operands that stay in fragments, which frees their workgroup memory."""
        self.scaled_rows = 0
        subgroup = self.let("subgroup", node("subgroup", "i32"), below=LARGEST_SIZE)
        self.row, self.column = apply("rem", subgroup, self.down), apply("quot", subgroup, self.down)

    def stored_type(self, value: Expr) -> str:
        return value.dtype

    def fills_runs(self, axis: Axis, per_run: int) -> bool:
        return axis.vector >= per_run // 2

    def padding(self, outer: Axis, summed: Axis) -> int:
        return 1

    def body(self, instructions: Iterable[Instruction]) -> None:
        before = set(self.registers)
        super().body(instructions)
        for total in self.fragments.keys() - before:
            self.registers.pop(total, None)

    def instruction(self, one: Instruction) -> None:
        if one.kind == "let" and one.target in self.totals and one.target:
            rows, columns = one.target.attr.axes
            counts = rows.size // (self.shape.m * self.down), columns.size // (self.shape.n * self.across)
            places = itertools.product(range(counts[0]), range(counts[1]))
            self.fragments[one.target] = {
                at: self.variable(one.target.attr.name, node("zeros", "sums")) for at in places
            }
            return
        for total in self.fragments:
            if total not in self.registers and any(total in arg.free for arg in one.args):
                self.unload(total)
        super().instruction(one)

    def keep_staged(self, value: Expr, staged: Staged, free: Axis, summed: Axis) -> None:
        self.resident[value] = staged
        self.barrier()
        places = itertools.product(range(free.size // (self.shape.m * self.down)), range(0, summed.size, self.shape.k))
        self.loaded[staged] = {at: self.left_fragment(staged, free, summed, *at) for at in places}

    def first_row(self, fragment: int) -> Expr:
        return (self.row + fragment * self.down) * self.shape.m

    def first_column(self, fragment: int) -> Expr:
        return (self.column + fragment * self.across) * self.shape.n

    def fragment(self, staged: Staged, dtype: str, at: dict[Axis, Expr], by_columns: bool) -> Expr:
        index, stride = staged.offset(at) // staged.per_run, const(staged.row_runs + 1)
        return self.let(dtype, node("fragment", dtype, (index, stride), by_columns))

    def left_fragment(self, staged: Staged, rows: Axis, summed: Axis, number: int, k: int) -> Expr:
        return self.fragment(staged, "lefts", {rows: self.first_row(number), summed: const(k)}, staged.inner is rows)

    def multiply(self, total: Expr, left: Staged, right: Staged, summed: Axis, scale: Expr) -> None:
        rows, columns = total.attr.axes
        fragments = self.fragments[total]
        downs, acrosses = ({at[side] for at in fragments} for side in range(2))
        self.registers.pop(total, None)
        if scaled := static(scale) != 1:
            self.scaled_rows = max(self.scaled_rows, rows.size)
            for point in self.own.points([rows]):
                self.add(
                    "scale",
                    None,
                    [self.own.leads([rows]), self.own.position(rows, point[rows]), self.own.at(scale, point)],
                )
        self.barrier()
        if scaled:
            scales = {row: self.let("scales", node("row_scales", "sums", (self.first_row(row),))) for row in downs}
            for (row, _), fragment in fragments.items():
                self.set(fragment, node("mul", "sums", (fragment, scales[row])))

        held = self.loaded.get(left, {})
        for k in range(0, summed.size, self.shape.k):
            a = {n: held.get((n, k)) or self.left_fragment(left, rows, summed, n, k) for n in downs}
            places = {n: {columns: self.first_column(n), summed: const(k)} for n in acrosses}
            b = {n: self.fragment(right, "rights", at, right.inner is summed) for n, at in places.items()}
            for (row, column), fragment in fragments.items():
                self.set(fragment, node("mma", "sums", (a[row], b[column], fragment)))

    def unload(self, total: Expr) -> None:
        """Moves a total to the threads' registers, as many rows at a time as workgroup memory holds."""
        rows, columns = total.attr.axes
        least = max(self.shape.m * self.down, rows.threads * rows.vector)
        room = max(self.shared_size, min(self.room, self.shared_base + least * (columns.size // 4 + 1)))
        height = rows.size
        while height > least and self.shared_base + height * (columns.size // 4 + 1) > room:
            height //= 2
        slab = Axis(rows.name, height, rows.order)
        staged = Staged("f32", slab, columns, 1, spare=self.kernel.options.get("spare", 1))
        model, found = node("var", "f32", (), Var(total.attr.name)), {}
        for top in range(0, rows.size, height):
            staged = dataclasses.replace(staged, base=self.claim([staged.runs])[0])
            for (row, column), fragment in self.fragments[total].items():
                if top <= row * self.down * self.shape.m < top + height:
                    offset = staged.offset({slab: self.first_row(row) - top, columns: self.first_column(column)})
                    self.add("unload", None, [fragment, offset // 4, const(staged.row_runs + staged.spare)])
            self.barrier()
            reader = self.reader()
            for point in self.own.points([rows, columns]):
                if top <= point[rows] * rows.threads < top + height:
                    at = {
                        slab: self.own.position(rows, point[rows]) - top,
                        columns: self.own.position(columns, point[columns]),
                    }
                    found[tuple(point.values())] = self.declare(
                        model, self.codec.read("f32", staged.offset(at), reader, (4, 1))
                    )
        self.registers[total] = found
        self.own.done.clear()
