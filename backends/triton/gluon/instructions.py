"""What the tile IR gains when its warps get roles.

There are three more expressions:

slot      args: a ring, and the number of one of its matrices
aligned   attr: a Tensor. Whether its address is a multiple of 16 bytes.
original  args: a lane of the rows. False where it only repeats a row, to fill the matrix units.
"""

from dataclasses import dataclass

from deg.compiler.ir.expr import Expr
from deg.compiler.ir.tile import Axis, Block, Defining, Instruction

MATRIX_ROWS = 64
"""Of one instruction. A tile with fewer rows repeats them."""
MOVED = 100
"""An axis of this order, or the next, is a twin that lies as rows, or columns, do in wide accesses to memory."""


class Unsuited(Exception):
    """The kernel stays in plain Triton."""


@dataclass(frozen=True, eq=False)
class Ring(Defining):
    """Declares its target as so many matrices in shared memory."""

    slots: int


@dataclass(frozen=True, eq=False)
class Fill(Instruction):
    """Puts a matrix in a slot."""

    slot: Expr
    value: Expr
    copied: bool = False
    """Whether the value is a fetch that goes there directly, 16 bytes at a time, while the thread goes on."""


@dataclass(frozen=True, eq=False)
class Relay(Defining):
    """Declares its target as the same value on twin axes."""

    value: Expr


@dataclass(frozen=True, eq=False)
class Settle(Instruction):
    """What these warps have filled becomes visible to their matrix units."""


@dataclass(frozen=True, eq=False)
class Signal(Instruction):
    """One side's part in handing over a step's slots. `templates/triton/gluon.jinja` has a function for each kind."""

    kind: str
    step: Expr
    slots: int


@dataclass(frozen=True, eq=False)
class Start(Block):
    """Its `Dot`s start one behind the other. Their targets are out of reach until a `Finish`."""


@dataclass(frozen=True, eq=False)
class Finish(Instruction):
    """Waits for all but the last so many `Dot`s, which frees these totals, and these operands in registers."""

    freed: tuple[Expr, ...]
    running: int = 0


@dataclass(frozen=True, eq=False)
class Lend(Defining):
    """Puts a total out of reach as `Start` does, so that a loop may begin each step with it in that state."""


@dataclass(frozen=True, eq=False)
class Hold(Defining):
    """Gives its target a value, in the registers from which the matrix units take the left operand of `total`."""

    value: Expr
    total: tuple[Axis, ...]


@dataclass(frozen=True, eq=False)
class Vote(Defining):
    """Declares its target as whether any value in this warp's rows is above its row's limit."""

    values: Expr
    limit: Expr


@dataclass(frozen=True, eq=False)
class Role(Block):
    """What one group of warps does."""

    name: str


@dataclass(frozen=True, eq=False)
class Roles(Block):
    """Two roles that run at once. The workgroup's own warps take the first, and four more take the second."""
