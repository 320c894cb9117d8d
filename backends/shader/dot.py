"""`dot` in a shader: both operands go through workgroup memory, and each thread multiplies a tile in registers.

An operand is loaded by whichever threads make the loads wide and adjacent, unless it comes from variables, which
stay with the threads that hold them. Each sum runs over its terms in order, so the tile changes no bit.

A kernel's options:

    packed     keeps 16-bit operands as they are, which halves the memory and costs an unpacking for each use
    turned     lays both operands out along their free axes, so that each step is a plain outer product
    unrolled   takes more terms a step in a small tile, for longer code and less time in the loop's own instructions
    prefetch   if False, a loop's next operands are not loaded early
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from deg.backends.shader import words
from deg.backends.shader.threads import Layout, Threads
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.algebra import apply, convert, terms
from deg.compiler.ir.expr import Expr, node, static, walk
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis, Instruction, Kernel

_PRODUCTS_A_STEP = 128


@dataclass(frozen=True, eq=False)
class Staged:
    """A matrix in workgroup memory. `inner` runs along memory, in runs of 16 bytes."""

    dtype: str
    outer: Axis
    inner: Axis
    pad_every: int
    """One spare run follows this many rows, so that neighbouring threads read different banks."""
    base: int = 0
    spare: int = 1

    @property
    def per_run(self) -> int:
        return VECTOR_BYTES // DTYPES[self.dtype].size

    @property
    def row_runs(self) -> int:
        return self.inner.size // self.per_run

    @property
    def runs(self) -> int:
        return self.outer.size * self.row_runs + self.outer.size // self.pad_every * self.spare

    def offset(self, at: dict[Axis, Expr]) -> Expr:
        """Of an element."""
        row = at[self.outer]
        padding = apply("quot", row, self.pad_every) * self.spare if self.pad_every <= self.outer.size else 0
        return (row * self.row_runs + padding + self.base) * self.per_run + at[self.inner]


def _runs_along(value: Expr, axis: Axis) -> bool:
    """Whether the largest fetch in an operand is contiguous along an axis."""
    fetches = [one for one in walk([value]) if one.op == "fetch"]
    largest = max(fetches, key=lambda one: sum(leaf.op == "lane" for leaf in one.free), default=None)
    return largest is not None and terms(largest.args[0])[0].get(axis.lane) == 1


class Dots(Threads):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.resident: dict[Expr, Staged] = {}

    def instruction(self, one: Instruction) -> None:
        if one.kind == "stage":
            (staged,) = self.stage([(one.args[0], one.attr[0])], one.attr[1])
            self.keep_staged(one.args[0], staged, *one.attr)
        elif one.kind == "dot" and one.target:
            operands = list(zip(one.args, one.target.attr.axes, strict=False))
            fresh = iter(self.stage([pair for pair in operands if pair[0] not in self.resident], one.attr))
            left, right = (self.resident.get(value) or next(fresh) for value, _ in operands)
            self.multiply(one.target, left, right, one.attr, one.args[2])
        else:
            super().instruction(one)

    def keep_staged(self, value: Expr, staged: Staged, free: Axis, summed: Axis) -> None:
        self.resident[value] = staged
        self.shared_base += staged.runs

    def stored_type(self, value: Expr) -> str:
        return value.dtype if self.kernel.options.get("packed") else "f32"

    def fills_runs(self, axis: Axis, per_run: int) -> bool:
        """Whether a thread's neighbours along an axis are enough for one write. WGSL cannot write part of a run."""
        return axis.vector >= per_run

    def padding(self, outer: Axis, summed: Axis) -> int:
        return outer.size * 2 if outer is summed else outer.vector

    def claim(self, sizes: Sequence[int]) -> list[int]:
        """Finds room for matrices of so many runs, and sees that no thread is still reading there."""
        *starts, end = itertools.accumulate(sizes, initial=self.shared_base)
        self.barrier()
        self.shared_size = max(self.shared_size, end)
        return starts

    def stage(self, operands: Sequence[tuple[Expr, Axis]], summed: Axis) -> list[Staged]:
        """Writes operands, each given with its free axis, to workgroup memory."""
        arranged = [self.arrange(value, free, summed) for value, free in operands]
        bases = self.claim([staged.runs for _, staged in arranged])
        placed = [dataclasses.replace(staged, base=base) for (_, staged), base in zip(arranged, bases, strict=True)]
        for (value, _), (layout, _), staged in zip(operands, arranged, placed, strict=True):
            outer, inner = staged.outer, staged.inner
            value, leads = convert(value, staged.dtype), layout.leads([outer, inner])
            for row in range(layout.spread(outer).registers):
                count = min(staged.per_run, layout.spread(inner).vector)
                for first in range(0, layout.spread(inner).registers, count):
                    run = [layout.at(value, {outer: row, inner: first + place}) for place in range(count)]
                    offset = staged.offset({outer: layout.position(outer, row), inner: layout.position(inner, first)})
                    self.add(
                        "share" if count == staged.per_run else "share2",
                        None,
                        [leads, offset // count, self.codec.pack(run)],
                    )
        return placed

    def arrange(self, value: Expr, free: Axis, summed: Axis) -> tuple[Layout, Staged]:
        """Which threads compute an operand, and which way round it lies."""
        dtype = self.stored_type(value)
        per_run = VECTOR_BYTES // DTYPES[dtype].size
        if any(leaf.op == "var" and leaf.attr.axes for leaf in value.free):
            layout = self.layout_for(sorted([free, summed], key=lambda axis: axis.order))
            outer, inner = (free, summed) if self.fills_runs(layout.spread(summed), per_run) else (summed, free)
        elif self.kernel.options.get("turned") and not _runs_along(value, free):
            across = summed.size // 4
            down = min(free.size // 4, self.kernel.threads // across)
            spread = {
                summed: Axis(f"load_{summed.name}", summed.size, 0, across, 4),
                free: Axis(f"load_{free.name}", free.size, 0, down, 4, across.bit_length() - 1),
            }
            return Layout(self, spread), Staged(dtype, summed, free, 4)
        else:
            outer, inner = (summed, free) if _runs_along(value, free) and free.size >= 8 else (free, summed)
            vector = max(per_run, min(VECTOR_BYTES // DTYPES[value.dtype].size, inner.size))
            across = min(inner.size // vector, self.kernel.threads)
            down = min(outer.size, self.kernel.threads // across)
            # Eight neighbours write at once. Two padded rows of four runs miss each other's banks only four rows apart.
            rotated = (
                2 if across == inner.size // per_run == 4 and down >= 8 and self.padding(outer, summed) == 1 else None
            )
            spread = {
                inner: Axis(f"load_{inner.name}", inner.size, 0, across, vector),
                outer: Axis(f"load_{outer.name}", outer.size, 0, down, 1, across.bit_length() - 1, rotated),
            }
            layout = Layout(self, spread)
        return layout, Staged(dtype, outer, inner, self.padding(outer, summed))

    def reader(self) -> words.Reader:
        """Reads workgroup memory as it is now, each run once."""
        read: dict[tuple[Expr, int], Expr] = {}

        def run(index: Expr, count: int) -> Expr:
            if (index, count) not in read:
                read[index, count] = self.let("run", node("shared", words.WORDS[count], (index,)))
            return read[index, count]

        return run

    def multiply(self, total: Expr, left: Staged, right: Staged, summed: Axis, scale: Expr) -> None:
        rows, columns = total.attr.axes
        self.barrier()
        if static(scale) != 1:
            super().instruction(Instruction("set", total, (total * scale,)))
        options = self.kernel.options
        products = _PRODUCTS_A_STEP if options.get("unrolled") and not options.get("turned") else 1
        wanted = max(1 << max(products // (rows.registers * columns.registers), 1).bit_length() - 1, 4)
        step = min(max(wanted, *(one.per_run for one in (left, right) if one.inner is summed), 1), summed.size)
        with self.loop(summed.name, 0, summed.size, step) as first:
            reader = self.reader()

            def terms_of(staged: Staged, axis: Axis, register: int) -> list[Expr]:
                start = staged.offset({axis: self.own.position(axis, register), summed: first})
                stride = 1 if staged.inner is summed else staged.inner.size
                return [self.codec.read(staged.dtype, start + k * stride, reader, (4, 1)) for k in range(step)]

            lefts = [terms_of(left, rows, register) for register in range(rows.registers)]
            rights = [terms_of(right, columns, register) for register in range(columns.registers)]
            for (row, column), register in self.registers[total].items():
                chain = register
                for a, b in zip(lefts[row], rights[column], strict=True):
                    chain = node("fma", "f32", (a, b, chain))
                self.set(register, chain)
