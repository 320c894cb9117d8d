"""The tile IR: what one workgroup does, over values with named axes.

A value is an expression (see `expr`) whose axes are those of the lanes and variables in it, so broadcasting needs no
notation. An expression is evaluated where an instruction uses it, with the values that variables have there.
A backend's passes may add instructions of their own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar, Self

from deg.compiler.ir import host
from deg.compiler.ir.algebra import Rewriter
from deg.compiler.ir.expr import Expr, const, node, walk
from deg.compiler.ir.facts import UNKNOWN, Facts
from deg.compiler.ir.program import Tensor
from deg.compiler.ir.reductions import Reducer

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


@dataclass(frozen=True, eq=False)
class Instruction:
    """Its operands are the expressions among its fields, but for a `target`."""

    operand_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        fields = cls.__annotations__.items()
        cls.operand_names = tuple(name for name, kind in fields if kind in ("Expr", Expr) and name != "target")

    @property
    def operands(self) -> list[Expr]:
        return [getattr(self, name) for name in self.operand_names]

    def mapped(self, change: Callable[[Expr], Expr]) -> Self:
        new = {name: found for name in self.operand_names if (found := change(old := getattr(self, name))) is not old}
        return dataclasses.replace(self, **new) if new else self  # type: ignore[arg-type]


Body = tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Defining(Instruction):
    """An instruction that gives a variable a value."""

    target: Expr


@dataclass(frozen=True, eq=False)
class Block(Instruction):
    """Control flow. But for `Rarely`, its operands have no axes, so the whole workgroup goes one way."""

    body: Body = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Let(Defining):
    """Declares its target."""

    value: Expr


@dataclass(frozen=True, eq=False)
class Assign(Defining):
    value: Expr


@dataclass(frozen=True, eq=False)
class Evaluate(Instruction):
    """Reads the memory in a value now, for later instructions."""

    value: Expr


@dataclass(frozen=True, eq=False)
class Stage(Instruction):
    """Evaluates now an operand of later `Dot`s."""

    value: Expr
    free: Axis
    summed: Axis


@dataclass(frozen=True, eq=False)
class Reduce(Defining):
    """Declares its target as the sum, max or min along an axis."""

    value: Expr
    reducer: Reducer
    axis: Axis
    chains: int = 0
    """If not 0, a sum of floats has one order in any layout: products run in this many chains, and the rest pair up.

    In a shader, it has one order for any number of threads along its axis, given the same `vector`.
    """
    in_turn: bool = False
    """Whether a sum takes its terms one by one, from the first. The axis is then the value's first."""


@dataclass(frozen=True, eq=False)
class Dot(Defining):
    """`target = target * scale + sum(left * right)`, in order. `left` has its first axis, `right` its second.

    All three may have one more axis before those, along which the products are separate.
    """

    left: Expr
    right: Expr
    scale: Expr
    axis: Axis


@dataclass(frozen=True, eq=False)
class Write(Instruction):
    tensor: Tensor
    offset: Expr
    value: Expr
    mask: Expr


@dataclass(frozen=True, eq=False)
class WriteBlock(Instruction):
    """Writes a value of two axes to a matrix through a TMA descriptor, which drops what is past the edges."""

    tensor: Tensor
    row: Expr
    column: Expr
    value: Expr


@dataclass(frozen=True, eq=False)
class Barrier(Instruction):
    """The workgroup's reads of memory so far come before its later writes."""

    publishes: bool = False
    """Whether its threads go on to read what the others have written."""


@dataclass(frozen=True, eq=False)
class Await(Instruction):
    """If the condition holds, the workgroup waits until all earlier dispatches have ended.

    A kernel with none of these waits as it begins. One that has any may begin once the dispatch before it has waited.
    """

    condition: Expr


@dataclass(frozen=True, eq=False)
class Admit(Instruction):
    """If the condition holds, the next dispatch may begin once every workgroup has come here or ended."""

    condition: Expr


@dataclass(frozen=True, eq=False)
class Comment(Instruction):
    text: str


class Prefetch(Enum):
    """Why a loop's next loads should be issued before their iteration."""

    NONE = auto()
    OPERANDS = auto()  # they feed products
    STEPS = auto()  # each iteration is short, and needs the one before
    TILES = auto()  # each iteration is a whole tile of a persistent workgroup


@dataclass(frozen=True)
class Stepping:
    step: int
    trips: Expr
    """The host's estimate of the most iterations."""
    prefetch: Prefetch = Prefetch.NONE


@dataclass(frozen=True, eq=False)
class For(Defining, Block):
    low: Expr
    high: Expr
    stepping: Stepping


@dataclass(frozen=True, eq=False)
class While(Block):
    condition: Expr
    trips: int = 1
    """An estimate of the most iterations."""


@dataclass(frozen=True, eq=False)
class If(Block):
    condition: Expr


@dataclass(frozen=True, eq=False)
class Every(If):
    """Ends the body of a `For`, and holds each time that the loop has covered another `period` of its range."""

    condition: Expr
    period: int


@dataclass(frozen=True, eq=False)
class Rarely(Block):
    """Its body matters only to rows in which some value is above the row's limit, so threads with none may skip it."""

    values: Expr
    limit: Expr


@dataclass(frozen=True)
class Options:
    """What a backend's choice of tile tells that backend's passes. Each has a subclass, which schedules only carry."""

    @classmethod
    def of(cls, kernel: Kernel) -> Self:
        return kernel.options if isinstance(kernel.options, cls) else cls()


@dataclass(frozen=True)
class Fold:
    """All that fixes the order of one sum of floats."""

    index: str
    lanes: tuple[int, int, int] | None = None
    """The size, threads and vector of the axis that shares out the terms. Without one they are added in turn."""
    rank: int = 0
    """The axes of the tile that is summed along `lanes`."""
    chains: int = 0


@dataclass(frozen=True)
class Buffer:
    name: str
    writable: bool


@dataclass(frozen=True, eq=False)
class Kernel:
    """One dispatch."""

    name: str
    schedule: str
    """What made it. This is for people: no backend reads it."""
    body: Body
    groups: Expr
    threads: int
    labels: dict[Expr, str]
    counts: tuple[Expr, ...] = ()
    """Flattened extents, which must fit in 32 bits."""
    stages: int = 1
    """The depth of a software pipeline, where the backend has one."""
    options: Options = field(default_factory=Options)
    notes: tuple[str, ...] = ()
    """For `--explain`."""

    @cached_property
    def tensors(self) -> dict[Tensor, bool]:
        """Each tensor that it touches, and whether it writes it."""
        read = [found.attr for found in walk(expressions(self.body)) if found.op in ("fetch", "tma")]
        written = [one.tensor for one in flatten(self.body) if isinstance(one, Write | WriteBlock)]
        return dict.fromkeys(read, False) | dict.fromkeys(written, True)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        written = {tensor.buffer for tensor, writes in self.tensors.items() if writes}
        return tuple(Buffer(name, name in written) for name in dict.fromkeys(one.buffer for one in self.tensors))

    @cached_property
    def parameters(self) -> tuple[Expr, ...]:
        """The sizes and scalars that it reads."""
        return tuple({host.name_of(leaf): leaf for leaf in host.inputs(expressions(self.body))}.values())

    @property
    def begins_early(self) -> bool:
        return any(isinstance(one, Await) for one in flatten(self.body))

    @cached_property
    def iterations(self) -> Expr:
        """An estimate of the loop iterations that one thread runs, in all."""

        def count(one: Instruction) -> Expr:
            inner = sum(map(count, one.body), const(0)) if isinstance(one, Block) else const(0)
            inner += one.axis.size // 4 + 2 if isinstance(one, Dot) else 0
            inner *= one.trips if isinstance(one, While) else 1
            return one.stepping.trips * (inner + 1) if isinstance(one, For) else inner

        return sum(map(count, self.body), const(0))

    def expanded(self, change: Callable[[Instruction], Iterable[Instruction]]) -> Kernel:
        """With each instruction replaced by any number of others. A block's body changes before the block does."""

        def block(body: Body) -> Body:
            return tuple([new for one in body for new in change(with_block(one) if isinstance(one, Block) else one)])

        def with_block(one: Block) -> Block:
            return one if (body := block(one.body)) == one.body else dataclasses.replace(one, body=body)

        return self if (body := block(self.body)) == self.body else dataclasses.replace(self, body=body)

    def rewritten(self, rewriter: Rewriter) -> Kernel:
        """With every operand rewritten. A new value takes the label of the old."""
        body = self.expanded(lambda one: [one.mapped(rewriter)]).body
        labels = {rewriter.done.get(value, value): label for value, label in self.labels.items()}
        return dataclasses.replace(self, body=body, labels=labels)


def axes_of(*values: Expr) -> tuple[Axis, ...]:
    found = {leaf.attr for value in values for leaf in value.free if leaf.op == "lane"}
    return tuple(sorted(found, key=lambda axis: axis.order))


def flatten(body: Iterable[Instruction]) -> Iterator[Instruction]:
    for one in body:
        yield one
        if isinstance(one, Block):
            yield from flatten(one.body)


def expressions(body: Iterable[Instruction]) -> list[Expr]:
    return [operand for one in flatten(body) for operand in one.operands]


def targets(body: Iterable[Instruction]) -> set[Expr]:
    return {one.target for one in flatten(body) if isinstance(one, Defining)}
