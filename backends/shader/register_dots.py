"""A `Dot` by plain multiply-adds: each thread multiplies a tile in registers, out of workgroup memory.

Each sum runs over its terms in order, so the tile changes no bit.
"""

from collections.abc import Sequence

from deg.backends.shader.instructions import SharedBarrier
from deg.backends.shader.options import InRegisters
from deg.backends.shader.staging import Staged, Staging, in_type
from deg.backends.shader.threads import Threads
from deg.backends.shader.words import Reader
from deg.compiler.ir.algebra import apply, widen
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.tile import GROUP, Axis, Dot, Instruction, Stage

_PRODUCTS_A_STEP = 128


class RegisterDots:
    def __init__(self, code: Threads, options: InRegisters) -> None:
        self.code, self.options, self.staging = code, options, Staging(code, options.packed, options.transposed)

    def lower(self, one: Instruction) -> None:
        match one:
            case Stage():
                self.code.shared_base += self.staging.keep(one).runs
            case Dot() if self.options.direct:
                self.multiply_directly(one)
            case Dot(total, _, _, scale, summed):
                left, right = self.staging.operands(one)
                self.multiply(total, left, right, summed, scale)

    def terms_of(self, staged: Staged, at: dict[Axis, Expr], summed: Axis, count: int, reader: Reader) -> list[Expr]:
        start, stride = staged.offset(at), 1 if staged.inner is summed else staged.inner.size
        return [widen(self.code.codec.read(staged.dtype, start + k * stride, reader, (4, 1))) for k in range(count)]

    def accumulate(self, total: Expr, lefts: Sequence[Sequence[Expr]], rights: Sequence[Sequence[Expr]]) -> None:
        for (row, column), register in self.code.registers[total].items():
            chain = register
            for a, b in zip(lefts[row], rights[column], strict=True):
                chain = node("fma", "f32", (a, b, chain))
            self.code.set(register, chain)

    def multiply_directly(self, dot: Dot) -> None:
        assert static(dot.scale) == 1
        own, (rows, columns), summed = self.code.own, dot.target.attr.axes, dot.axis
        (left,) = self.staging.stage([(dot.left, rows, summed)])
        self.code.add(SharedBarrier())
        right, reader = in_type(dot.right, "f32"), self.code.shared_reader()
        # Workgroup memory would have kept a driver from regrouping a product with the chain's.
        last = right.args[0] if right.op == "decoded" else right
        right = right if last.op in ("fetch", "convert", "fma") else node("fence", "f32", (right,))
        for first in range(0, summed.size, step := min(summed.size, 8)):
            places = [{rows: own.position(rows, row), summed: const(first)} for row in range(rows.registers)]
            lefts = [self.terms_of(left, at, summed, step, reader) for at in places]
            rights = [
                [own.at(right, {columns: column, summed: first + k}) for k in range(step)]
                for column in range(columns.registers)
            ]
            self.accumulate(dot.target, lefts, rights)

    def multiply(self, total: Expr, left: Staged, right: Staged, summed: Axis, scale: Expr) -> None:
        rows, columns = total.attr.axes
        self.code.add(SharedBarrier())
        if static(scale) != 1:
            self.code.assign(total, total * scale)
        products = _PRODUCTS_A_STEP if self.options.unrolled and not self.options.transposed else 1
        wanted = max(1 << max(products // (rows.registers * columns.registers), 1).bit_length() - 1, 4)
        step = min(max(wanted, *(one.per_run for one in (left, right) if one.inner is summed), 1), summed.size)
        end = apply("shr", GROUP, 31) + summed.size if self.options.rolled else const(summed.size)
        with self.code.loop(summed.name, 0, end, step, const(summed.size)) as first:
            reader = self.code.shared_reader()

            def read(staged: Staged, axis: Axis) -> list[list[Expr]]:
                places = (self.code.own.position(axis, register) for register in range(axis.registers))
                return [self.terms_of(staged, {axis: at, summed: first}, summed, step, reader) for at in places]

            self.accumulate(total, read(left, rows), read(right, columns))
