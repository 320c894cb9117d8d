"""What Triton's tiles tell its passes, and the instructions that those passes add."""

from dataclasses import dataclass

from deg.compiler.ir.expr import Expr
from deg.compiler.ir.program import Tensor
from deg.compiler.ir.tile import Instruction, Options


@dataclass(frozen=True)
class TritonOptions(Options):
    transposes: bool = False
    """Whether a product's operands are fetched with their contiguous axis last."""
    decodes_pairs: bool = False
    """Whether a quantised operand is decoded two values at a time, in 16 bits."""
    by_warps: bool = False
    """Whether each warp runs its own matrix instructions, where larger tiles of the product run a group's."""
    launch_dependents: bool = True
    """Whether the next kernel's workgroups may start, and wait beside this one's."""
    fuses: bool = False
    """Whether Triton may fuse products into sums. Two forms of one kernel might then round differently."""
    pins_sums: bool = False
    """Whether a product's result is used up where the code says, before the next product starts."""
    restages: bool = False
    """Whether products that share an operand each read it anew, since registers cannot hold it for both."""
    scalar_accesses: bool = False
    """Whether matrices are accessed an element at a time, which gives a thread one column."""
    hinted_steps: int = 3
    """How far ahead a recurrence warms the cache."""
    most_registers: int | None = None
    """For a thread. Left to itself, ptxas may spill so that a core holds one more workgroup."""
    has_roles: bool = False
    """Whether it is also spelt in Gluon, with warps of their own to fetch the keys."""
    clamps_prefetch: bool = False
    """Whether a recurrence's last step reads its own inputs again, which takes fewer instructions than a mask."""


@dataclass(frozen=True, eq=False)
class Hint(Instruction):
    """Brings an address into the cache."""

    tensor: Tensor
    offset: Expr


@dataclass(frozen=True, eq=False)
class Use(Instruction):
    """Uses an integer, to no effect."""

    value: Expr
