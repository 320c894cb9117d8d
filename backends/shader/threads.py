"""Which thread holds which elements of a tile, and in which registers.

Each value of a tile becomes one scalar expression for each of a thread's registers, so a broadcast is free.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from deg.backends.shader import words
from deg.compiler.ir.algebra import apply, equal, from_terms, rebuild, terms
from deg.compiler.ir.builder import Builder
from deg.compiler.ir.expr import Expr, const, node, static, walk
from deg.compiler.ir.tile import Axis, Evaluate, Kernel, Let, Var, axes_of

Point = tuple[int, ...]
"""A register of each axis."""


def _divided_apart(value: Expr) -> Expr:
    """Divides a loop's counter apart from a thread's place. Addresses then differ by constants, or become equal."""
    if value.op not in ("quot", "rem") or not (divisor := static(value.args[1])):
        return value
    found, constant = terms(value.args[0])
    whole = from_terms({one: by for one, by in found.items() if (one * by).multiple % divisor == 0}, 0)
    rest = value.args[0] - whole - constant // divisor * divisor
    if whole.low < 0 or rest.low < 0 or constant < 0 or rest is value.args[0]:
        return value
    if value.op == "rem":
        return apply("rem", rest, divisor)
    return apply("quot", whole, divisor) + apply("quot", rest, divisor) + constant // divisor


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
        spare, rotated = self.code.kernel.threads - 1, None
        for axis in map(self.spread, axes):
            spare &= ~((axis.threads - 1) << axis.shift)
            rotated = axis.rotated if rotated is None else rotated
        thread = self.code.rotated(rotated if spare % 32 else None)
        return equal(thread & spare, 0) if spare else const(True)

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
                result = _divided_apart(rebuild(value, args))
                if result.op == "bitcast":
                    result = self.code.codec.bitcast(result.args[0], result.dtype)
                if label := self.code.kernel.labels.get(value):
                    self.code.labels.setdefault(result, label)
            self.done[key] = result
        return result


class Threads(Builder):
    """Collects per-thread code."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.thread = node("thread", "i32", (), kernel.threads)
        self.registers: dict[Expr, dict[Point, Expr]] = {}
        self.codec = words.Codec()
        self.own = Layout(self)
        self.shared_base = self.shared_size = self.scaled_rows = 0
        """In runs of four words: where memory that any step may take starts, and the most that `Dot`s need."""
        self._axes: dict[Expr, tuple[Axis, ...]] = {}

    def axes(self, value: Expr) -> tuple[Axis, ...]:
        if value not in self._axes:
            self._axes[value] = axes_of(value)
        return self._axes[value]

    def rotated(self, low: int | None) -> Expr:
        """The thread's index, as `Axis.rotated` changes it."""
        if low is None:
            return self.thread
        moved = (apply("shr", self.thread, low) & 1) * 16 + (apply("shr", self.thread, 1) & (16 - (1 << low)))
        return self.named("rotated_thread", (self.thread & ~(32 - (1 << low))) + moved)

    def along(self, axis: Axis) -> Expr:
        """This thread's place among those that share out an axis."""
        if axis.threads == 1:
            return const(0)
        place = apply("shr", self.rotated(axis.rotated), axis.shift)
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
        def load(index: Expr, count: int) -> Expr:
            return self.named(original.attr.name, node("words", words.WORDS[count], (index, mask), original.attr))

        return const(0, original.dtype) if mask is const(False) else self.codec.read(original.dtype, offset, load)

    def start_loads(self, values: Sequence[Expr]) -> None:
        """Makes here the loads that these values need."""
        for load in walk(values, lambda found: found.op != "words"):
            if load.op == "words":
                self.add(Evaluate(load))

    def shared_reader(self) -> words.Reader:
        """Reads workgroup memory as it is now, each run once."""
        read: dict[tuple[Expr, int], Expr] = {}

        def run(index: Expr, count: int) -> Expr:
            if (index, count) not in read:
                read[index, count] = self.let("run", node("shared", words.WORDS[count], (index,)))
            return read[index, count]

        return run

    def declare(self, model: Expr, value: Expr) -> Expr:
        """One register of a variable."""
        mutable = model.attr.mutable
        if not mutable and (value.op == "const" or (value.op == "var" and not value.attr.mutable)):
            return value
        facts = (max(model.low, value.low), min(model.high, value.high), max(model.multiple, value.multiple))
        register = node(
            "var", model.dtype, (), Var(model.attr.name, (), model.attr.facts if mutable else facts, mutable)
        )
        self.add(Let(register, value))
        return register

    def assign(self, target: Expr, value: Expr) -> None:
        layout = self.layout_for(target.attr.axes)
        for point in layout.points(target.attr.axes):
            self.set(layout.at(target, point), layout.at(value, point))
