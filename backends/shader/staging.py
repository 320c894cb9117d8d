"""Puts the operands of a `Dot` in workgroup memory.

An operand is loaded by whichever threads make the loads wide and adjacent, unless it comes from variables, which
stay with the threads that hold them.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from deg.backends.shader.instructions import Share, SharedBarrier
from deg.backends.shader.threads import Layout, Threads
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.algebra import apply, convert, terms
from deg.compiler.ir.expr import Expr, const, walk
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis, Dot, Instruction, Kernel, Stage, axes_of

Side = tuple[Expr, Axis, Axis]
"""An operand, with its free and its summed axis."""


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
    window: tuple[Axis, range] | None = None
    """If given, it holds only these elements of one of its axes."""

    def held(self, axis: Axis) -> range:
        return self.window[1] if self.window and self.window[0] is axis else range(axis.size)

    @property
    def per_run(self) -> int:
        return VECTOR_BYTES // DTYPES[self.dtype].size

    @property
    def row_runs(self) -> int:
        return len(self.held(self.inner)) // self.per_run

    @property
    def runs(self) -> int:
        rows = len(self.held(self.outer))
        return rows * self.row_runs + rows // self.pad_every * self.spare

    def renamed(self, old: Axis, new: Axis) -> "Staged":
        outer, inner = (new if axis is old else axis for axis in (self.outer, self.inner))
        window = self.window and (new, self.window[1])
        return self if old is new else dataclasses.replace(self, outer=outer, inner=inner, window=window)

    def offset(self, at: dict[Axis, Expr]) -> Expr:
        """Of an element."""
        row, within = (at[axis] - self.held(axis).start for axis in (self.outer, self.inner))
        padding = apply("quot", row, self.pad_every) * self.spare if self.pad_every <= self.outer.size else 0
        return (row * self.row_runs + padding + self.base) * self.per_run + within


def runs_along(value: Expr, axis: Axis) -> bool:
    """Whether the largest fetch in an operand is contiguous along an axis."""
    fetches = [one for one in walk([value]) if one.op == "fetch"]
    largest = max(fetches, key=lambda one: sum(leaf.op == "lane" for leaf in one.free), default=None)
    return largest is not None and terms(largest.args[0])[0].get(axis.lane) == 1


def _sides(one: Dot) -> list[Side]:
    """The two may have their summed axes spread differently."""
    *batch, rows, columns = one.target.attr.axes
    pairs = zip((one.left, one.right), (rows, columns), strict=True)
    return [(value, free, next(iter({*axes_of(value)} - {free, *batch}), one.axis)) for value, free in pairs]


def set_sums_apart(kernel: Kernel) -> Kernel:
    """Gives a `Dot` whose operands differ in their summed axes one that is neither's, nor its result's."""

    def change(one: Instruction) -> list[Instruction]:
        if isinstance(one, Dot) and any(own is not one.axis for _, _, own in _sides(one)):
            one = dataclasses.replace(one, axis=dataclasses.replace(one.axis))
        return [one]

    return kernel.expanded(change)


def _is_decoded(value: Expr) -> bool:
    return value.op == "convert" and value.args[0].op == "decoded"


def in_type(operand: Expr, dtype: str) -> Expr:
    """A decoded operand is rounded only to the type that it is held in."""
    return convert(operand.args[0] if _is_decoded(operand) else operand, dtype)


@dataclass
class Staging:
    code: Threads
    packed: bool
    transposed: bool = False
    """As in `InRegisters`."""
    for_fragments: bool = False
    kept: dict[Expr, Staged] = field(default_factory=dict)
    """The operands that a `Stage` has dealt with."""

    def keep(self, one: Stage, widened: bool = False) -> Staged:
        way = dataclasses.replace(self, packed=False) if widened else self
        (self.kept[one.value],) = way.stage([(one.value, one.free, one.summed)])
        return self.kept[one.value]

    def fresh(self, one: Dot) -> list[Side]:
        return [side for side in _sides(one) if side[0] not in self.kept]

    def operands(self, one: Dot, terms: range | None = None) -> list[Staged]:
        fresh = iter(self.stage(self.fresh(one), terms))
        return [(self.kept.get(value) or next(fresh)).renamed(own, one.axis) for value, _, own in _sides(one)]

    def slices(self, one: Dot, room: int) -> list[range]:
        """The fewest equal runs of a `Dot`'s terms whose operands fit in so many bytes."""
        count = one.axis.size
        while room and count > 8:
            runs = sum(self.arrange(*side, range(count))[1].runs for side in self.fresh(one))
            if (self.code.shared_base + runs) * VECTOR_BYTES <= room:
                break
            count //= 2
        return [range(first, first + count) for first in range(0, one.axis.size, count)]

    def load_ahead(self, one: Dot, terms: range) -> None:
        """Starts the loads of a later slice."""
        for side in self.fresh(one):
            self.code.start_loads([words for _, _, words in self.writes(side[0], *self.arrange(*side, terms))])

    def fills_runs(self, axis: Axis, per_run: int) -> bool:
        """Whether a thread's neighbours along an axis are enough for one write. Only GLSL can write part of a run."""
        return axis.vector >= (per_run // 4 if self.for_fragments else per_run)

    def padding(self, outer: Axis, summed: Axis) -> int:
        return 1 if self.for_fragments else outer.size * 2 if outer is summed else outer.vector

    def claim(self, sizes: Sequence[int]) -> list[int]:
        """Finds room for matrices of so many runs, and sees that no thread is still reading there."""
        *starts, end = itertools.accumulate(sizes, initial=self.code.shared_base)
        self.code.add(SharedBarrier())
        self.code.shared_size = max(self.code.shared_size, end)
        return starts

    def stage(self, operands: Sequence[Side], terms: range | None = None) -> list[Staged]:
        """Writes operands, or only some of their terms, to workgroup memory."""
        arranged = [self.arrange(*one, terms) for one in operands]
        bases = self.claim([staged.runs for _, staged in arranged])
        placed = [dataclasses.replace(staged, base=base) for (_, staged), base in zip(arranged, bases, strict=True)]
        for (value, *_), (layout, _), staged in zip(operands, arranged, placed, strict=True):
            for write in self.writes(value, layout, staged):
                self.code.add(Share(*write))
        return placed

    def writes(self, value: Expr, layout: Layout, staged: Staged) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A thread's share of an operand: the mask, index and words of each write."""
        outer, inner = staged.outer, staged.inner
        value, leads = in_type(value, staged.dtype), layout.leads([outer, inner])
        count = min(staged.per_run, layout.spread(inner).vector)
        for row in range(layout.spread(outer).registers):
            for first in range(0, layout.spread(inner).registers, count):
                at, mask = {outer: layout.position(outer, row), inner: layout.position(inner, first)}, leads
                if staged.window:
                    axis, terms = staged.window
                    mask &= (at[axis] >= terms.start) & (at[axis] < terms.stop)
                if mask is not const(False):
                    run = [layout.at(value, {outer: row, inner: first + place}) for place in range(count)]
                    yield mask, staged.offset(at) // count, self.code.codec.pack(run)

    def arrange(self, value: Expr, free: Axis, summed: Axis, terms: range | None = None) -> tuple[Layout, Staged]:
        """Which threads compute an operand, and which way round it lies."""
        dtype = value.dtype if self.packed else "f32"
        sizes = {free: free.size, summed: len(terms) if terms else summed.size}
        window = (summed, terms) if terms and len(terms) < summed.size else None
        per_run = VECTOR_BYTES // DTYPES[dtype].size
        if any(leaf.op == "var" and leaf.attr.axes for leaf in value.free):
            layout = self.code.layout_for(sorted([free, summed], key=lambda axis: axis.order))
            if self.transposed:
                return layout, Staged(dtype, summed, free, 4, window=window)
            outer, inner = (free, summed) if self.fills_runs(layout.spread(summed), per_run) else (summed, free)
        elif self.transposed and not runs_along(value, free):
            across = sizes[summed] // 4
            down = min(free.size // 4, self.code.kernel.threads // across)
            spread = {
                summed: Axis(f"load_{summed.name}", summed.size, 0, across, 4),
                free: Axis(f"load_{free.name}", free.size, 0, down, 4, across.bit_length() - 1),
            }
            return Layout(self.code, spread), Staged(dtype, summed, free, 4, window=window)
        else:
            outer, inner = (summed, free) if runs_along(value, free) and free.size >= 8 else (free, summed)
            vector = max(per_run, min(VECTOR_BYTES // DTYPES[value.dtype].size, sizes[inner]))
            vector = (
                min(32, sizes[inner]) if inner is summed and _is_decoded(value) else vector
            )  # whole words, one scale
            across = min(sizes[inner] // vector, self.code.kernel.threads)
            down = min(sizes[outer], self.code.kernel.threads // across)
            # Eight neighbours write at once. Two padded rows of four runs miss each other's banks only four rows apart.
            rotated = (
                2 if across == sizes[inner] // per_run == 4 and down >= 8 and self.padding(outer, summed) == 1 else None
            )
            spread = {
                inner: Axis(f"load_{inner.name}", inner.size, 0, across, vector),
                outer: Axis(f"load_{outer.name}", outer.size, 0, down, 1, across.bit_length() - 1, rotated),
            }
            layout = Layout(self.code, spread)
        return layout, Staged(dtype, outer, inner, self.padding(outer, summed), window=window)
