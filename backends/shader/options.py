"""What a shader's tiles tell its passes."""

from dataclasses import dataclass

from deg.compiler.ir.tile import Options
from deg.compiler.target import Fragments, MatrixShape


@dataclass(frozen=True)
class InRegisters:
    """A `Dot` by plain multiply-adds."""

    packed: bool = False
    """Whether 16-bit operands stay as they are, which halves the memory and costs an unpacking for each use."""
    transposed: bool = False
    """Whether both operands lie along their free axes, so that each step is a plain outer product."""
    unrolled: bool = False
    """Whether a small tile takes more terms a step, for longer code and less time in the loop's own instructions."""
    rolled: bool = False
    """Whether the driver is kept from unrolling the loop over the terms. With many `Dot`s that takes it very long."""
    direct: bool = False
    """Whether each thread loads its own columns of the right operand. That pays if few threads need the same ones."""
    overlapped: bool = False
    """Whether a loop's operands take turns in two halves of workgroup memory. See `overlapped_dots.py`."""
    widens_kept: bool = False
    """Whether an operand that stays for many `Dot`s is held in f32, although the others are packed."""
    room: int = 0
    """If not 0, a `Dot` whose operands would take more bytes of workgroup memory takes its terms in slices."""
    step: int = 0
    """If not 0, the terms in each step of a transposed `Dot`'s loop. Each is read while the last is multiplied."""


@dataclass(frozen=True)
class InFragments:
    """A `Dot` on cooperative matrices."""

    shape: MatrixShape
    down: int
    across: int
    """The subgroups along the rows, and along the columns."""
    spare: int = 1
    """Runs of padding after each row of a result, in workgroup memory."""


@dataclass(frozen=True)
class InLanes:
    """A `Dot` on cooperative matrices whose layout is known, and is that of the tile's axes."""

    fragments: Fragments
    direct: bool = False
    """Whether each subgroup loads its own right operand, as it must if it has terms of its own."""

    @property
    def shape(self) -> MatrixShape:
        return self.fragments.shape


@dataclass(frozen=True)
class ShaderOptions(Options):
    dots: InRegisters | InFragments | InLanes = InRegisters()
    prefetch: bool = True
    """Whether there are registers for a loop's next loads."""
    together: bool = False
    """Whether there are registers for all of them at once. NVIDIA's wait for any load is a wait for the latest."""
    rereads: bool = False
    """Whether its last iteration makes its own loads again in place of the next ones, which then need no mask."""
    rolled: bool = False
    """Whether a Vulkan driver is asked not to unroll loops. NVIDIA's would move each load down to its use."""
    hoists: bool = False
    """Whether there are registers for the integers that a loop would read anew each time, to make its addresses."""
