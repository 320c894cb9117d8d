"""A `Dot` by plain multiply-adds: each thread multiplies a tile in registers, out of workgroup memory.

Each sum runs over its terms in order, so the tile changes no bit.
"""

from deg.backends.shader.instructions import SharedBarrier
from deg.backends.shader.options import InRegisters
from deg.backends.shader.staging import Staged, Staging
from deg.backends.shader.threads import Threads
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
            case Dot(total, _, _, scale, summed):
                left, right = self.staging.operands(one)
                self.multiply(total, left, right, summed, scale)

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
            reader = self.staging.reader()

            def terms_of(staged: Staged, axis: Axis, register: int) -> list[Expr]:
                start = staged.offset({axis: self.code.own.position(axis, register), summed: first})
                stride = 1 if staged.inner is summed else staged.inner.size
                return [
                    widen(self.code.codec.read(staged.dtype, start + k * stride, reader, (4, 1))) for k in range(step)
                ]

            lefts = [terms_of(left, rows, register) for register in range(rows.registers)]
            rights = [terms_of(right, columns, register) for register in range(columns.registers)]
            for (row, column), register in self.code.registers[total].items():
                chain = register
                for a, b in zip(lefts[row], rights[column], strict=True):
                    chain = node("fma", "f32", (a, b, chain))
                self.code.set(register, chain)
