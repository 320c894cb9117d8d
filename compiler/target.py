"""What a device can do, as data. The defaults are WebGPU's default limits, which every device meets."""

from dataclasses import dataclass
from typing import Any

from deg.compiler.dtypes import FP8


@dataclass(frozen=True)
class MatrixShape:
    """A product that Vulkan's cooperative matrices offer, with 16-bit operands and an f32 sum."""

    dtype: str
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Fragments:
    """Which thread of a subgroup holds which elements of the matrices of one product.

    `across` neighbouring threads share out both operands' terms, and the columns of the sums, in runs of `vector`.
    Successive groups of them take successive rows of the left operand and of the sums, and columns of the right one.
    """

    shape: MatrixShape
    across: int
    vector: int
    lefts: tuple[int, ...]
    rights: tuple[int, ...]
    sums: tuple[int, ...]
    """The first thread's elements in the driver's order. Each is `16 * a + b`, with `b` along the shared-out side."""


@dataclass(frozen=True)
class Target:
    language: str
    """triton, wgsl or glsl."""
    name: str = ""
    """The device's own name, which keys its tuning table."""
    architecture: str = ""
    """For Triton: sm_90, gfx942 and so on, or `interpreter`. Empty is any GPU."""
    cores: int = 32
    """Multiprocessors or compute units, or a guess."""
    max_threads: int = 256
    shared_bytes: int = 16384
    max_buffers: int = 8
    binding_bytes: int = 2**27
    """A power of two. A larger buffer is bound in pieces of this size."""
    subgroup: int = 0
    """The least size that a subgroup can have, or 0 to use no subgroup operation."""
    matrices: tuple[MatrixShape, ...] = ()
    """If there are any, `subgroup` is the exact size."""
    fragments: tuple[Fragments, ...] = ()
    """For those of `matrices` whose layout is known, and of that form."""
    f64: bool = False
    rounds_f16: bool = False
    """Whether the shader builtin that packs f16 is known to round to nearest even. Neither API promises it."""
    browser: bool = False
    """Browsers require `enable subgroups;`, which wgpu refuses."""
    loop_limit: int = 0
    """If not 0, the device silently ends an invocation's loops after this many iterations in all."""
    tuning: tuple[tuple[str, Any], ...] = ()
    """Choices of tile that stand in place of the rules'."""

    @property
    def multiplies_bytes(self) -> bool:
        """Whether products of i8 values go to matrix units."""
        return self.architecture in ("sm_90", "interpreter")

    def multiplies(self, dtype: str) -> bool:
        """Whether matrix units take operands of this type of one byte as they are."""
        return self.architecture == "sm_90" if dtype in FP8 else dtype == "i8" and self.multiplies_bytes

    @property
    def converts_fp8(self) -> bool:
        """Whether Triton converts it with NVIDIA's instructions. Elsewhere deg does that itself."""
        return self.architecture.startswith("sm_") and int(self.architecture[3:]) >= 90

    @property
    def declares_arrays(self) -> bool:
        """Whether code can hold a constant array that it reads like any other memory."""
        return self.architecture.startswith(("sm_", "interpreter"))

    @property
    def overlaps_dispatches(self) -> bool:
        """Whether a dispatch may begin before the last one has ended."""
        return self.architecture == "sm_90"

    @property
    def is_shader(self) -> bool:
        return self.language != "triton"
