"""The one lowering from tiles to threads, which WGSL and GLSL share.

Each value of a tile becomes one scalar expression for each of a thread's registers. A broadcast is then free, a fold
adds up a thread's registers and runs a butterfly over the axis's bits of the thread index, and only `dot` moves data
(see `dot` and `matrix`). Besides let, set, keep, for, while, if and comment, per-thread code has these instructions:

    write     args: mask, index, words; or mask, index, bits, shift, width. attr: the buffer
    share     args: mask, index, four words. Writes workgroup memory.
    barrier   attr: "shared" or "storage"
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from deg.backends.shader import words
from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import apply, equal, rebuild
from deg.compiler.ir.expr import Expr, const, node, replace, walk
from deg.compiler.ir.tile import Axis, Builder, Instruction, Kernel, Var, axes_of, flatten

Point = tuple[int, ...]
"""A register of each axis."""


@dataclass(frozen=True)
class Butterfly:
    """A reduction of four values at once, over `count` threads that are `stride` apart."""

    kind: str
    dtype: str
    stride: int
    count: int


@dataclass
class Prefetch:
    """A loop whose loads are issued one iteration early."""

    counter: Expr
    outside: set[Expr]
    """The variables that keep their values throughout the loop."""
    loads: dict[Expr, Expr] = field(default_factory=dict)
    """Each load, and the variable that stands for it."""


class Layout:
    """Gives a tile's values as scalars, with each axis spread as it says itself or as `instead` says."""

    def __init__(self, code: Threads, instead: dict[Axis, Axis] | None = None) -> None:
        self.code, self.instead = code, instead or {}
        self.done: dict[tuple[Expr, Point], Expr] = {}

    def spread(self, axis: Axis) -> Axis:
        return self.instead.get(axis, axis)

    def points(self, axes: Sequence[Axis]) -> list[dict[Axis, int]]:
        registers = [range(self.spread(axis).registers) for axis in axes]
        return [dict(zip(axes, point, strict=True)) for point in itertools.product(*registers)]

    def position(self, axis: Axis, register: int) -> Expr:
        """The element of an axis that this thread holds in a register."""
        axis = self.spread(axis)
        run, within = divmod(register, axis.vector)
        return self.code.along(axis) * axis.vector + (run * axis.threads * axis.vector + within)

    def leads(self, axes: Iterable[Axis]) -> Expr:
        """Whether this thread is the first of those that hold the same elements of these axes."""
        spare = self.code.kernel.threads - 1
        for axis in map(self.spread, axes):
            spare &= ~((axis.threads - 1) << axis.shift)
        return equal(self.code.thread & spare, 0) if spare else const(True)

    def at(self, value: Expr, point: dict[Axis, int]) -> Expr:
        if value.op == "var":
            return self.code.registers[value][tuple([point[axis] for axis in value.attr.axes])]
        if not value.args:
            return self.position(value.attr, point[value.attr]) if value.op == "lane" else value
        key = value, tuple([point[axis] for axis in self.code.axes(value)])
        if (result := self.done.get(key)) is None:
            args = [self.at(arg, point) for arg in value.args]
            if value.op == "fetch":
                result = self.code.fetch(value, *args)
            else:
                result = rebuild(value, args)
                if label := self.code.kernel.labels.get(value):
                    self.code.labels.setdefault(result, label)
            self.done[key] = result
        return result


class Threads(Builder):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.thread = node("thread", "i32", (), kernel.threads)
        self.registers: dict[Expr, dict[Point, Expr]] = {}
        self.codec = words.Codec()
        self.own = Layout(self)
        self.shared_base = self.shared_size = 0
        """In runs of four words: where memory that any step may take starts, and the most that `dot`s need."""
        self.butterflies: dict[Butterfly, int] = {}
        """Each with the highest base at which it runs."""
        self.declared: set[Expr] = set()
        self.varying = {self.thread}
        """The variables that a browser cannot see to be the same in every thread."""
        self.prefetch: Prefetch | None = None
        self._axes: dict[Expr, tuple[Axis, ...]] = {}

    def axes(self, value: Expr) -> tuple[Axis, ...]:
        if value not in self._axes:
            self._axes[value] = axes_of(value)
        return self._axes[value]

    def along(self, axis: Axis) -> Expr:
        """This thread's place among those that share out an axis."""
        if axis.threads == 1:
            return const(0)
        thread = self.thread
        if (low := axis.rotated) is not None:
            moved = (apply("shr", thread, low) & 1) * 16 + (apply("shr", thread, 1) & (16 - (1 << low)))
            thread = self.named("turned_thread", (thread & ~(32 - (1 << low))) + moved)
        place = apply("shr", thread, axis.shift)
        return self.named(
            f"{axis.name}_thread", place if 0 <= place.low <= place.high < axis.threads else place & (axis.threads - 1)
        )

    def layout_for(self, axes: Sequence[Axis]) -> Layout:
        """Two axes that use the same threads meet only in an operand of `dot`; the second then stays in registers."""
        for first, second in itertools.combinations(axes, 2):
            if ((first.threads - 1) << first.shift) & ((second.threads - 1) << second.shift):
                return Layout(self, {second: Axis(second.name, second.size, second.order, vector=second.size)})
        return self.own

    def fetch(self, original: Expr, offset: Expr, mask: Expr) -> Expr:
        if mask is const(False):
            return const(0, original.dtype)
        return self.codec.read(original.dtype, offset, partial(self.load, original, mask))

    def load(self, original: Expr, mask: Expr, index: Expr, count: int) -> Expr:
        name = original.attr.name
        load = self.named(name, node("words", words.WORDS[count], (index, mask), original.attr.buffer))
        loop = self.prefetch
        # Integers are left where they are, since the addresses of the loads that matter are made from them.
        if loop and original.dtype != "i32" and loop.counter in load.free and load.free <= loop.outside:
            return loop.loads.setdefault(load, node("var", load.dtype, (), Var(name)))
        return load

    def declare(self, model: Expr, value: Expr) -> Expr:
        """One register of a variable."""
        mutable = model.attr.mutable
        if not mutable and (value.op == "const" or (value.op == "var" and not value.attr.mutable)):
            return value
        facts = (max(model.low, value.low), min(model.high, value.high), max(model.multiple, value.multiple))
        register = node(
            "var", model.dtype, (), Var(model.attr.name, (), model.attr.facts if mutable else facts, mutable)
        )
        self.add("let", register, [value])
        if mutable or self.is_varying(value):
            self.varying.add(register)
        if not mutable:
            self.declared.add(register)
        return register

    def is_varying(self, value: Expr) -> bool:
        return not value.free.isdisjoint(self.varying) or any(one.op == "words" for one in walk([value]))

    def barrier(self, kind: str = "shared") -> None:
        self.add("barrier", attr=kind)

    def body(self, instructions: Iterable[Instruction]) -> None:
        base = self.shared_base
        for one in instructions:
            self.instruction(one)
        self.shared_base = base

    def instruction(self, one: Instruction) -> None:
        target = one.target
        axes = target.attr.axes if target else axes_of(*one.args)
        layout = self.layout_for(axes)
        match one.kind, one.args:
            case "let", (value,) if target:
                found = {
                    tuple(point.values()): self.declare(target, layout.at(value, point))
                    for point in layout.points(axes)
                }
                self.registers[target] = found
            case "set", (value,) if target:
                for point in layout.points(axes):
                    self.set(layout.at(target, point), layout.at(value, point))
            case "keep", (value,):
                scalars = [layout.at(value, point) for point in layout.points(axes)]
                for load in walk(scalars, lambda found: found.op != "words"):
                    if load.op == "words":
                        self.add("keep", None, [load])
            case "put", (offset, value, mask):
                leads = layout.leads(axes)
                elements = [
                    (layout.at(offset, p), layout.at(value, p), layout.at(mask, p) & leads) for p in layout.points(axes)
                ]
                for write in self.codec.writes(elements):
                    self.add("write", None, write, one.attr.buffer)
            case "fold", (value,) if target:
                self.reduce(target, value, *one.attr)
            case "barrier", _:
                self.barrier("storage")
            case "comment", _:
                self.add("comment", attr=one.attr)
            case _:
                self.control(one)

    def reduce(self, target: Expr, value: Expr, kind: str, axis: Axis) -> None:
        points, partials = self.own.points(target.attr.axes), []
        for point in points:
            terms = [self.own.at(value, point | {axis: register}) for register in range(axis.registers)]
            partials.append(_fold_registers(kind, terms))
        if axis.threads > 1:
            butterfly = Butterfly(kind, target.dtype, 1 << axis.shift, axis.threads)
            self.butterflies[butterfly] = max(self.butterflies.get(butterfly, 0), self.shared_base)
            for first in range(0, len(partials), 4):
                batch = partials[first : first + 4]
                packed = words.vector([*batch, *[const(0, target.dtype)] * (4 - len(batch))])
                result = self.let(
                    target.attr.name, node("across", packed.dtype, (packed, const(self.shared_base)), butterfly)
                )
                self.varying.add(result)
                partials[first : first + 4] = [words.part(result, which) for which in range(len(batch))]
        self.registers[target] = {
            tuple(point.values()): self.declare(target, total) for point, total in zip(points, partials, strict=True)
        }

    def control(self, one: Instruction) -> None:
        args = [self.own.at(arg, {}) for arg in one.args]
        if any(inner.kind in ("fold", "dot", "stage", "barrier") for inner in flatten(one.body)):
            args = [node("uniform", arg.dtype, (arg,)) if self.is_varying(arg) else arg for arg in args]
        if one.kind != "for" or one.target is None:
            with self.block(one.kind, None, args):
                self.body(one.body)
            return
        low, high = self.let("from", args[0]), self.let("to", args[1])
        counter = one.target
        self.declared |= {counter, low, high}
        self.registers[counter] = {(): counter}
        outer, self.prefetch = self.prefetch, None
        if one.attr.prefetch and self.kernel.options.get("prefetch", True):
            self.prefetch = Prefetch(counter, self.declared | {self.thread})
            self.own.done.clear()
        self.blocks.append([])
        self.body(one.body)
        body = self.blocks.pop()
        if self.prefetch:
            body = self.load_early(self.prefetch, body, low, high, one)
            self.own.done.clear()
        self.prefetch = outer
        self.blocks[-1].append(Instruction("for", counter, (low, high), one.attr, tuple(body)))

    def load_early(
        self, loop: Prefetch, body: list[Instruction], low: Expr, high: Expr, one: Instruction
    ) -> list[Instruction]:
        """Loads into registers before the loop, and fills them for the next iteration as soon as they are free."""
        staged = any(inner.kind == "dot" for inner in flatten(one.body))
        needs = [frozenset().union(*[arg.free for inner in flatten([line]) for arg in inner.args]) for line in body]
        head: list[Instruction] = []
        after: dict[int, list[Instruction]] = {}
        memos: tuple[dict[Expr, Expr], ...] = ({}, {})

        def at(load: Expr, step: Expr, memo: dict[Expr, Expr]) -> Expr:
            index, mask = (replace(arg, {loop.counter: step}, memo) for arg in load.args)
            return node("words", load.dtype, (index, mask & (step < high)), load.attr)

        for load, current in loop.loads.items():
            if uses := [place for place, free in enumerate(needs) if current in free]:
                ahead = self.variable(f"next_{current.attr.name}", at(load, low, memos[0]))
                head.append(Instruction("let", current, (ahead,)))
                refill = Instruction("set", ahead, (at(load, loop.counter + one.attr.step, memos[1]),))
                after.setdefault(uses[-1] if staged else -1, []).append(refill)
        return [
            *head,
            *after.get(-1, []),
            *(new for place, line in enumerate(body) for new in (line, *after.get(place, []))),
        ]


def _fold_registers(kind: str, terms: list[Expr]) -> Expr:
    """Four chains from the left, and then a tree over them: a fixed order that leaves the hardware some overlap."""
    chains = terms[:4] if len(terms) >= 16 else terms[:1]
    for place, term in enumerate(terms[len(chains) :]):
        chain = chains[place % len(chains)]
        fused = kind == "sum" and term.op == "mul" and term.dtype == "f32"
        chains[place % len(chains)] = (
            apply("fma", *term.args, chain) if fused else reductions.combine(kind, chain, term)
        )
    while len(chains) > 1:
        chains = [reductions.combine(kind, a, b) for a, b in zip(chains[::2], chains[1::2], strict=True)]
    return chains[0]
