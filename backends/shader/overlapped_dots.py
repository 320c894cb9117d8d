"""A loop of `Dot`s by multiply-adds, which fills one half of workgroup memory while it multiplies out of the other.

A step then has one barrier, and its conversions and stores hide among its multiply-adds. Each sum still runs over its
terms in order, so the bits are those of `register_dots.py`.
"""

import dataclasses
import itertools
from dataclasses import dataclass

from deg.backends.shader.control import next_or_last
from deg.backends.shader.instructions import Share, SharedBarrier
from deg.backends.shader.options import InRegisters, ShaderOptions
from deg.backends.shader.register_dots import RegisterDots
from deg.backends.shader.staging import Staged, in_type, runs_along
from deg.backends.shader.threads import Layout
from deg.backends.tiles import clamp, log2
from deg.compiler.ir.algebra import apply, replace, widen
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.tile import Axis, Dot, For, If, Instruction, Kernel, targets

_RUN = 4  # floats


@dataclass(frozen=True, eq=False)
class Operand:
    """Its place in the first half of workgroup memory, and the threads that put it there."""

    staged: Staged
    loaders: dict[Axis, Axis]


@dataclass(frozen=True, eq=False)
class Fill(Instruction):
    value: Expr
    half: Expr
    """Where it starts, in runs."""
    operand: Operand


@dataclass(frozen=True, eq=False)
class Multiply(Instruction):
    """Adds some of a step's terms to a total."""

    total: Expr
    half: Expr
    sides: tuple[Operand, Operand]
    terms: range


def overlap_steps(kernel: Kernel) -> Kernel:
    if not (isinstance(way := ShaderOptions.of(kernel).dots, InRegisters) and way.overlapped):
        return kernel

    def change(loop: Instruction) -> list[Instruction]:
        if not isinstance(loop, For):
            return [loop]
        dots = [*itertools.takewhile(lambda one: isinstance(one, Dot), loop.body)]
        return _overlapped(loop, [one for one in dots if isinstance(one, Dot)], kernel.threads) if dots else [loop]

    return kernel.expanded(change)


def _overlapped(loop: For, dots: list[Dot], threads: int) -> list[Instruction]:
    operands: dict[Expr, Operand] = {}
    size, summed = 0, dots[0].axis
    for dot in dots:
        assert static(dot.scale) == 1 and dot.axis is summed
        for value, free in zip((dot.left, dot.right), dot.target.attr.axes, strict=True):
            if value not in operands:
                assert value.free.isdisjoint(targets(loop.body))
                operands[value] = _arranged(value, free, summed, threads, size)
                size += operands[value].staged.runs
    half = (apply("quot", loop.target - loop.low, loop.stepping.step) & 1) * size

    def fills(step: Expr, start: Expr) -> list[Instruction]:
        return [Fill(replace(value, {loop.target: step}), start, one) for value, one in operands.items()]

    def products(*ends: int) -> list[Instruction]:
        return [Multiply(dot.target, half, (operands[dot.left], operands[dot.right]), range(*ends)) for dot in dots]

    lead = summed.size // 4  # terms before the fills: a half measured up to 4% slower on an H100
    body = *products(lead), *fills(next_or_last(loop), size - half), *products(lead, summed.size)
    steps = SharedBarrier(), *fills(loop.low, const(0))
    steps += (dataclasses.replace(loop, body=(SharedBarrier(), *body, *loop.body[len(dots) :])),)
    return [*steps] if (runs := loop.low < loop.high) is const(True) else [If(runs, body=steps)]


def _arranged(value: Expr, free: Axis, summed: Axis, threads: int, base: int) -> Operand:
    """An operand lies along its free axis, unless a thread's terms share the work of decoding them."""
    each = free.size * summed.size // threads
    if runs_along(value, free):
        staged, inner, outer, block = Staged("f32", summed, free, 2 * summed.size, base), free, summed, (_RUN, 1)
    elif in_type(value, "f32").op == "decoded":
        block = clamp(each, _RUN, summed.size), 1
        staged, inner, outer = Staged("f32", free, summed, free.vector, base), summed, free
    else:
        block = clamp(each // _RUN, 2, _RUN), _RUN
        staged, inner, outer = Staged("f32", summed, free, block[0], base), summed, free
    across = min(inner.size // block[0], threads)
    down = min(outer.size // block[1], threads // across)
    loaders = {
        inner: Axis(f"load_{inner.name}", inner.size, 0, across, block[0]),
        outer: Axis(f"load_{outer.name}", outer.size, 0, down, block[1], log2(across)),
    }
    return Operand(staged, loaders)


class OverlappedDots(RegisterDots):
    def lower(self, one: Instruction) -> None:
        match one:
            case Fill(value, half, operand):
                self.fill(value, self.code.own.at(half, {}), operand)
            case Multiply(total, half, operands, terms):
                self.outer_products(total, self.code.own.at(half, {}), operands, terms)
            case _:
                super().lower(one)

    def fill(self, value: Expr, half: Expr, operand: Operand) -> None:
        code, staged = self.code, operand.staged
        code.shared_size = max(code.shared_size, half.high + staged.base + staged.runs)
        for mask, index, words in self.staging.writes(value, Layout(code, operand.loaders), staged):
            code.add(Share(mask, half + index, words))

    def outer_products(self, total: Expr, half: Expr, operands: tuple[Operand, Operand], terms: range) -> None:
        """NVIDIA's compiler keeps the order of the text, so each term is read while the one before is multiplied."""
        code, reader = self.code, self.code.shared_reader()

        def read(term: int) -> list[list[list[Expr]]]:
            found = []
            for one, free in zip(operands, total.attr.axes, strict=True):
                summed = one.staged.outer if one.staged.inner is free else one.staged.inner
                places = (code.own.position(free, register) for register in range(free.registers))
                offsets = [one.staged.offset({free: at, summed: const(term)}) + half * _RUN for at in places]
                found.append([[widen(code.codec.read("f32", offset, reader, (4, 1)))] for offset in offsets])
            return found

        for term in terms:
            factors = read(term)
            read(min(term + 1, terms[-1]))
            self.accumulate(total, *factors)
