"""The instructions of per-thread code, beside the tile IR's own, whose values then have no axes."""

from dataclasses import dataclass

from deg.compiler.ir.expr import Expr
from deg.compiler.ir.program import Tensor
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Barrier, Instruction


@dataclass(frozen=True)
class Butterfly:
    """A reduction of four values at once, over `count` threads that are `stride` apart."""

    reducer: Reducer
    dtype: str
    stride: int
    count: int
    used: str
    """The names of those of the four that matter."""
    in_turn: bool = False
    """Whether it is no tree, but a sum from the left."""


@dataclass(frozen=True, eq=False)
class Reserve(Instruction):
    """Declares workgroup memory: runs of four words, and a float for each row that is scaled."""

    runs: int
    scaled_rows: int


@dataclass(frozen=True, eq=False)
class SharedBarrier(Barrier):
    """Orders accesses to workgroup memory."""


@dataclass(frozen=True, eq=False)
class WriteWords(Instruction):
    tensor: Tensor
    mask: Expr
    index: Expr
    words: Expr


@dataclass(frozen=True, eq=False)
class WriteBits(Instruction):
    """Writes part of a word."""

    tensor: Tensor
    mask: Expr
    index: Expr
    bits: Expr
    shift: Expr
    width: Expr


@dataclass(frozen=True, eq=False)
class Share(Instruction):
    """Writes two or four words of workgroup memory."""

    mask: Expr
    index: Expr
    words: Expr


@dataclass(frozen=True, eq=False)
class ShareScale(Instruction):
    mask: Expr
    row: Expr
    scale: Expr


@dataclass(frozen=True, eq=False)
class ShareFragment(Instruction):
    fragment: Expr
    index: Expr
    stride: Expr
