"""The tile IR: what one workgroup does, over values with named axes.

A value is an expression (see `expr`) whose axes are those of the lanes and variables in it, so broadcasting needs no
notation. An expression is evaluated where an instruction uses it, with the values that variables have there.

    kind      target   args                 attr
    let       a var    value                                declares the variable
    set       a var    value
    keep               value                                evaluates it now, for later instructions
    stage              value                (axis, axis)    the same for an operand of `dot`s along the second axis
    fold      a var    value                (kind, axis)    declares it as the sum, max or min along the axis
    dot       a var    a, b, scale          the axis        target = target * scale + the sum of a * b, taken in order
    put                offset, value, mask  the Tensor
    for       a var    low, high            Stepping        has a body; its bounds have no axes
    while              condition                            has a body; likewise
    if                 condition                            has a body; likewise
    barrier                                                 the group's reads of memory so far come before its writes
    comment                                 the text
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from deg.compiler.ir import host
from deg.compiler.ir.algebra import ceil_div, lift, maximum
from deg.compiler.ir.expr import Expr, Operand, const, node, replace, walk
from deg.compiler.ir.facts import LARGEST_SIZE, UNKNOWN, Facts, power_of_two_in
from deg.compiler.ir.program import Tensor

GROUP = node("group", "i32")


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of a tile. Triton lays it out for itself; in a shader it is spread as follows.

    It takes `threads` values of the thread index, from bit `shift` up. Each thread holds runs of `vector` neighbours:
    its element `v` of run `r` is number `(r * threads + thread) * vector + v`.
    """

    name: str
    size: int
    order: int
    """A value's axes are sorted by this."""
    threads: int = 1
    vector: int = 1
    shift: int = 0
    rotated: int | None = None
    """If given, the thread index's bits from this one to bit 4 first rotate right, which changes who are neighbours."""

    @cached_property
    def lane(self) -> Expr:
        return node("lane", "i32", (), self)

    @property
    def registers(self) -> int:
        return self.size // self.threads


@dataclass(frozen=True, eq=False)
class Var:
    name: str
    axes: tuple[Axis, ...] = ()
    facts: Facts = UNKNOWN
    mutable: bool = False


@dataclass(frozen=True)
class Stepping:
    step: int
    trips: Expr
    """The host's estimate of the most iterations."""
    prefetch: bool = False
    """Whether to issue each iteration's loads during the one before."""


@dataclass(frozen=True, eq=False)
class Instruction:
    kind: str
    target: Expr | None = None
    args: tuple[Expr, ...] = ()
    attr: Any = None
    body: tuple[Instruction, ...] = ()


@dataclass(frozen=True)
class Buffer:
    name: str
    writable: bool


@dataclass(frozen=True, eq=False)
class Kernel:
    """One dispatch."""

    name: str
    schedule: str
    body: tuple[Instruction, ...]
    groups: Expr
    threads: int
    labels: dict[Expr, str]
    counts: tuple[Expr, ...] = ()
    """Flattened extents, which must fit in 32 bits."""
    stages: int = 1
    """The depth of Triton's software pipeline."""
    options: dict[str, Any] = field(default_factory=dict)
    """How a shader's `dot`s are carried out; see `backends.dot`."""
    notes: tuple[str, ...] = ()
    """For `--explain`."""

    @cached_property
    def tensors(self) -> dict[Tensor, bool]:
        """Each tensor that it touches, and whether it writes it."""
        read = [found.attr for found in walk(expressions(self.body)) if found.op in ("fetch", "window")]
        written = [one.attr for one in flatten(self.body) if one.kind == "put"]
        return dict.fromkeys(read, False) | dict.fromkeys(written, True)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        written = {tensor.buffer for tensor, writes in self.tensors.items() if writes}
        return tuple(Buffer(name, name in written) for name in dict.fromkeys(one.buffer for one in self.tensors))

    @cached_property
    def parameters(self) -> tuple[Expr, ...]:
        """The sizes and scalars that it reads."""
        return tuple({host.name_of(leaf): leaf for leaf in host.inputs(expressions(self.body))}.values())

    @cached_property
    def iterations(self) -> Expr:
        """An estimate of the loop iterations that one thread runs, in all."""

        def count(body: Iterable[Instruction]) -> Expr:
            total = const(0)
            for one in body:
                inner = count(one.body) + (one.attr.size // 4 + 2 if one.kind == "dot" else 0)
                total += one.attr.trips * (inner + 1) if one.kind == "for" else inner
            return total

        return count(self.body)


def axes_of(*values: Expr) -> tuple[Axis, ...]:
    found = {leaf.attr for value in values for leaf in value.free if leaf.op == "lane"}
    return tuple(sorted(found, key=lambda axis: axis.order))


def opaque(value: Expr) -> Expr:
    """The same integer, in a form that Triton for NVIDIA cannot see through."""
    return value if value.op == "const" else node("opaque", "i32", (value,))


def flatten(body: Iterable[Instruction]) -> Iterator[Instruction]:
    for instruction in body:
        yield instruction
        yield from flatten(instruction.body)


def expressions(body: Iterable[Instruction]) -> list[Expr]:
    return [arg for instruction in flatten(body) for arg in instruction.args]


def rewrite(body: Iterable[Instruction], change: Callable[[Instruction], Instruction]) -> tuple[Instruction, ...]:
    return tuple(change(dataclasses.replace(one, body=rewrite(one.body, change)) if one.body else one) for one in body)


def substitute(kernel: Kernel, changes: dict[Expr, Expr]) -> Kernel:
    memo: dict[Expr, Expr] = {}

    def change(one: Instruction) -> Instruction:
        return dataclasses.replace(one, args=tuple(replace(arg, changes, memo) for arg in one.args))

    body = rewrite(kernel.body, change)
    labels = {memo.get(value) or changes.get(value, value): label for value, label in kernel.labels.items()}
    return dataclasses.replace(kernel, body=body, labels=labels)


def prune(body: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """Drops what no `put` depends on."""
    sources: dict[Expr | None, list[Expr]] = {}

    def collect(block: Iterable[Instruction], control: tuple[Expr, ...]) -> None:
        for one in block:
            if one.body:
                collect(one.body, control + one.args)
            elif one.target or one.kind == "put":
                sources.setdefault(one.target, []).extend((*one.args, *control))

    collect(body, ())
    live: set[Expr] = set()
    pending = list(sources.get(None, []))
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += sources.get(value, value.args)

    def keep(block: Iterable[Instruction]) -> tuple[Instruction, ...]:
        kept = []
        for one in block:
            if one.kind in ("for", "while", "if"):
                inner = keep(one.body)
                if any(other.target or other.kind == "put" or other.body for other in inner):
                    kept.append(dataclasses.replace(one, body=inner))
            elif (one.target or (one.args[0] if one.kind in ("keep", "stage") else None)) in live or (
                one.kind in ("put", "barrier", "comment")
            ):
                kept.append(one)
        return tuple(kept)

    return keep(body) if None in sources else ()


def side_by_side(kernels: Sequence[Kernel]) -> Kernel:
    """One dispatch that runs several independent kernels of one workgroup size, each on its own groups."""
    if len(kernels) == 1:
        return kernels[0]
    body, start = [], const(0)
    labels: dict[Expr, str] = {}
    for kernel in kernels:
        moved = substitute(kernel, {GROUP: GROUP - start})
        mine = (start <= GROUP) & (const(True) if kernel is kernels[-1] else start + kernel.groups > GROUP)
        body.append(Instruction("if", None, (mine,), None, moved.body))
        labels |= moved.labels
        start += kernel.groups
    counts = tuple(count for kernel in kernels for count in kernel.counts)
    notes = tuple(dict.fromkeys(note for kernel in kernels for note in kernel.notes))
    stages = min(kernel.stages for kernel in kernels)  # each has as many as fit in shared memory beside its own tile
    return dataclasses.replace(
        kernels[0], body=tuple(body), groups=start, labels=labels, counts=counts, stages=stages, notes=notes
    )


def _steady_fetches(loop: Instruction) -> list[Expr]:
    """The fetches that are the same in every iteration, but for a `dot`'s matrices, which may be too large to hold."""
    inside = list(flatten([loop]))
    changing = {one.target for one in inside}
    matrices = set(walk(arg for one in inside if one.kind in ("dot", "stage") for arg in one.args))
    fetches = [
        found for found in walk(expressions(loop.body)) if found.op == "fetch" and found.free.isdisjoint(changing)
    ]
    return [found for found in fetches if found not in matrices or not axes_of(found)]


class Builder:
    """Collects instructions."""

    def __init__(self) -> None:
        self.blocks: list[list[Instruction]] = [[]]
        self.labels: dict[Expr, str] = {}

    def add(self, kind: str, target: Expr | None = None, args: Sequence[Expr] = (), attr: Any = None) -> None:
        self.blocks[-1].append(Instruction(kind, target, tuple(args), attr))

    def named(self, name: str, value: Expr) -> Expr:
        self.labels.setdefault(value, name)
        return value

    def let(self, name: str, value: Expr, *, below: int | None = None) -> Expr:
        """Freezes a value. `below` vouches that it lies from 0 up to that."""
        if value.op == "const" or (value.op == "var" and not value.attr.mutable):
            return value
        low, high = (value.low, value.high) if below is None else (max(value.low, 0), min(value.high, below - 1))
        target = node("var", value.dtype, (), Var(name, axes_of(value), (low, high, value.multiple)))
        self.add("let", target, [value])
        return target

    def variable(self, name: str, value: Expr, axes: Iterable[Axis] = ()) -> Expr:
        target = node("var", value.dtype, (), Var(name, axes_of(value, *(axis.lane for axis in axes)), mutable=True))
        self.add("let", target, [value])
        return target

    def set(self, target: Expr, value: Expr) -> None:
        self.add("set", target, [value])

    def fold(self, name: str, kind: str, value: Expr, axes: Iterable[Axis] | None = None) -> Expr:
        """Reduces along these axes, or else along all."""
        for axis in reversed(axes_of(value) if axes is None else list(axes)):
            rest = tuple(other for other in axes_of(value) if other is not axis)
            facts = UNKNOWN if kind == "sum" else (value.low, value.high, value.multiple)
            target = node("var", value.dtype, (), Var(name, rest, facts))
            self.add("fold", target, [value], (kind, axis))
            value = target
        return value

    def dot(self, total: Expr, a: Expr, b: Expr, axis: Axis, scale: Operand = 1.0) -> None:
        """`a` runs along the first axis of `total`, and `b` along the second."""
        self.add("dot", total, [a, b, lift(scale)], axis)

    @contextmanager
    def block(self, kind: str, target: Expr | None, args: Sequence[Expr], attr: Any = None) -> Iterator[None]:
        self.blocks.append([])
        yield
        body = tuple(self.blocks.pop())
        if kind == "if" and args[0] is const(True):
            self.blocks[-1] += body
        elif args[0] is not const(False):
            self.blocks[-1].append(Instruction(kind, target, tuple(args), attr, body))

    @contextmanager
    def loop(
        self, name: str, low: Operand, high: Operand, step: int = 1, span: Expr | None = None, prefetch: bool = False
    ) -> Iterator[Expr]:
        """`span` is the host's estimate of `high - low`, where that depends on the data."""
        low, high = lift(low), lift(high)
        if low.op == high.op == "const" and 0 < high.attr - low.attr <= step:
            yield low
            return
        span = high - low if host.is_host(high - low) else span or const(step)
        facts = (low.low, min(high.high, LARGEST_SIZE) - 1, min(low.multiple, power_of_two_in(step)))
        counter = node("var", "i32", (), Var(name, (), facts))
        with self.block("for", counter, [low, high], Stepping(step, ceil_div(maximum(span, 0), step), prefetch)):
            yield counter
        self.blocks[-1][-1:-1] = [Instruction("keep", None, (fetch,)) for fetch in _steady_fetches(self.blocks[-1][-1])]

    def finish(self) -> tuple[Instruction, ...]:
        return prune(self.blocks[0])
