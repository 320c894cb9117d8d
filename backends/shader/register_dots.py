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
                self.code.shared_base += self.staging.keep(one, self.options.widens_kept).runs
            case Dot() if self.options.direct:
                self.multiply_directly(one)
            case Dot(total, _, _, scale, summed):
                slices = self.staging.slices(one, self.options.room)
                for terms, following in zip(slices, [*slices[1:], None], strict=True):
                    left, right = self.staging.operands(one, terms)
                    if following:
                        self.staging.load_ahead(one, following)
                    self.multiply(total, left, right, summed, terms, const(1.0) if terms.start else scale)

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

    def multiply(self, total: Expr, left: Staged, right: Staged, summed: Axis, terms: range, scale: Expr) -> None:
        rows, columns = total.attr.axes
        self.code.add(SharedBarrier())
        if static(scale) != 1:
            self.code.assign(total, total * scale)
        if self.options.step:
            step, together = min(self.options.step, len(terms)), 1
        else:
            products = _PRODUCTS_A_STEP if self.options.unrolled else 1
            wanted = max(1 << max(products // (rows.registers * columns.registers), 1).bit_length() - 1, 4)
            runs = (one.per_run for one in (left, right) if one.inner is summed)
            step = together = min(max(wanted, *runs, 1), len(terms))
        end = apply("shr", GROUP, 31) + len(terms) if self.options.rolled else const(len(terms))
        with self.code.loop(summed.name, 0, end, step, const(len(terms))) as done:
            first, reader = done + terms.start, self.code.shared_reader()

            def read(staged: Staged, axis: Axis, term: int) -> list[list[Expr]]:
                places = (self.code.own.position(axis, register) for register in range(axis.registers))
                points = ({axis: at, summed: first + term} for at in places)
                return [self.terms_of(staged, at, summed, together, reader) for at in points]

            factors = read(left, rows, 0), read(right, columns, 0)
            for term in range(together, step, together):
                earlier, factors = factors, (read(left, rows, term), read(right, columns, term))
                self.accumulate(total, *earlier)
            self.accumulate(total, *factors)
