"""Plans the workgroup memory of `Dot`s on matrices of a known layout, where only the right operand needs any.

Each right operand goes on a *shelf*, and becomes the node `shelved` (attr: the Shelf; args: its first run, the lanes).
A loop that has room for two shelves uses them in turn, which halves its barriers.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from deg.backends.shader.control import next_or_last
from deg.backends.shader.instructions import SharedBarrier
from deg.backends.shader.options import InLanes, ShaderOptions
from deg.backends.shader.staging import runs_along
from deg.compiler.ir.algebra import apply, replace, split_constant
from deg.compiler.ir.expr import Expr, const, node
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis, Block, Body, Dot, For, If, Instruction, Kernel, Reduce, flatten, targets

PER_RUN = VECTOR_BYTES // 2
_BANKS = 8  # runs
_SMALL_WORKGROUP, _SHARED_BY_TWO = 128, 2**15  # threads and bytes; an H100 seems to fit only one that takes more
_RESERVED = 2048  # bytes, for tables and butterflies


@dataclass(frozen=True)
class Shelf:
    """A 16-bit matrix in workgroup memory, padded so that the threads that read together meet different banks."""

    free: Axis
    summed: Axis
    along_free: bool
    """Whether `free` runs along memory."""
    native: int
    """The `vector` of the driver's layout."""

    @property
    def inner(self) -> Axis:
        return self.free if self.along_free else self.summed

    @property
    def outer(self) -> Axis:
        return self.summed if self.along_free else self.free

    @property
    def by_words(self) -> bool:
        """Whether threads read their own terms. Otherwise the driver loads whole fragments."""
        return not self.along_free and self.summed.vector != self.native

    @property
    def has_gaps(self) -> bool:
        return self.by_words and self.summed.vector > 2 * PER_RUN

    @property
    def slab(self) -> int:
        """The elements of a row that lie together. Where each thread reads one run, half the banks need no padding."""
        one_each = self.by_words and self.summed.vector == PER_RUN
        return min(self.inner.size, _BANKS // 2 * PER_RUN) if one_each else self.inner.size

    @property
    def pitch(self) -> int:
        """In runs."""
        runs = self.slab // PER_RUN
        runs += runs // _BANKS * self.has_gaps
        period = 4 if self.has_gaps else 8 if self.by_words and self.summed.vector == PER_RUN else 2
        return runs + (period // 2 - runs) % period

    @property
    def runs(self) -> int:
        return self.outer.size * self.pitch * (self.inner.size // self.slab)

    def offset(self, outer: Expr, inner: Expr) -> Expr:
        """Of an element. A constant in `inner` may not carry the rest over a gap or a slab's end."""
        rest, constant = split_constant(inner)
        if self.slab < self.inner.size:
            slabs = apply("quot", rest, self.slab) + constant // self.slab
            return (slabs * (self.outer.size - 1) + outer) * self.slab + inner
        gaps = apply("quot", rest, _BANKS * PER_RUN) + constant // (_BANKS * PER_RUN) if self.has_gaps else 0
        return (outer * self.pitch + gaps) * PER_RUN + inner

    def row_of(self, term: Expr) -> Expr:
        """Where a term must lie for the driver's own load to give it to the thread and the register that have it."""
        across, vector = self.summed.threads, self.summed.vector
        if vector == self.native:
            return term
        register = term // (across * vector) * vector + term % vector
        return (register // self.native * across + term // vector % across) * self.native + register % self.native


@dataclass(frozen=True, eq=False)
class Put(Instruction):
    value: Expr
    start: Expr
    shelf: Shelf


def shelve_right_operands(kernel: Kernel, shared_bytes: int) -> Kernel:
    if not isinstance(way := ShaderOptions.of(kernel).dots, InLanes) or way.direct:
        return kernel
    layout = way.fragments

    def shelf_of(dot: Dot) -> Shelf:
        free = dot.target.attr.axes[1]
        return Shelf(free, dot.axis, runs_along(dot.right, free), layout.vector)

    half = max((shelf_of(one).runs for one in flatten(kernel.body) if isinstance(one, Dot)), default=0)
    room = shared_bytes if kernel.threads > _SMALL_WORKGROUP else min(shared_bytes, _SHARED_BY_TWO)
    has_two = 2 * half * VECTOR_BYTES + _RESERVED <= room

    def reading(dot: Dot, start: Expr) -> Dot:
        shelf = shelf_of(dot)
        return dataclasses.replace(
            dot, right=node("shelved", dot.right.dtype, (start, shelf.free.lane, shelf.summed.lane), shelf)
        )

    def block(body: Body, starts: Sequence[int] = ()) -> Iterator[Instruction]:
        """With `starts`, each operand has a shelf of its own, which all threads are known to have left."""
        own = iter(starts)
        for first, *others in _sharing_operands(body):
            if isinstance(first, Dot):
                start = const(next(own, 0))
                yield from [SharedBarrier()] * (not starts)
                yield from (Put(first.right, start, shelf_of(first)), SharedBarrier())
                yield from (reading(one, start) for one in (first, *others) if isinstance(one, Dot))
            elif isinstance(first, For) and has_two and (dots := _only_users(first, layout.across)):
                yield from in_turns(first, dots)
            else:
                yield dataclasses.replace(first, body=tuple(block(first.body))) if isinstance(first, Block) else first

    def in_turns(loop: For, dots: Sequence[Dot]) -> list[Instruction]:
        if len(dots) == 2:
            return [SharedBarrier(), dataclasses.replace(loop, body=tuple(block(loop.body, (0, half))))]
        if len(dots) > 2 or not dots[0].right.free.isdisjoint(targets(loop.body)):
            return [dataclasses.replace(loop, body=tuple(block(loop.body)))]
        # Each iteration puts the next one's operand on the other shelf, which overlaps its own products.
        value, shelf = dots[0].right, shelf_of(dots[0])
        start = (apply("quot", loop.target - loop.low, loop.stepping.step) & 1) * half
        ahead = Put(replace(value, {loop.target: next_or_last(loop)}), half - start, shelf)
        body = [reading(one, start) if isinstance(one, Dot) else one for one in loop.body]
        first = Put(replace(value, {loop.target: loop.low}), const(0), shelf)
        steps = SharedBarrier(), first, dataclasses.replace(loop, body=(SharedBarrier(), ahead, *body))
        return [*steps] if (runs := loop.low < loop.high) is const(True) else [If(runs, body=steps)]

    return dataclasses.replace(kernel, body=tuple(block(kernel.body)))


def _sharing_operands(body: Body) -> list[list[Instruction]]:
    """Each instruction alone, but for neighbouring `Dot`s with one right operand."""
    runs = itertools.groupby(body, lambda one: one.right if isinstance(one, Dot) else object())
    return [list(run) for _, run in runs]


def _only_users(loop: For, across: int) -> list[Dot]:
    """A `Dot` for each operand that every iteration shelves, if nothing else in the loop may use workgroup memory."""
    inner = flatten([part for one in loop.body if isinstance(one, Block) for part in one.body])
    wide = any(isinstance(one, Reduce) and one.axis.threads << one.axis.shift > across for one in flatten(loop.body))
    if wide or any(isinstance(one, Dot) for one in inner):
        return []
    return [run[0] for run in _sharing_operands(loop.body) if isinstance(run[0], Dot)]
