"""What the backends give the runtime: a kernel's text, and how to call it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Binding:
    buffer: str
    piece: int
    """It starts `piece * Target.binding_bytes` after the first binding of its buffer."""
    writable: bool


@dataclass(frozen=True)
class Shader:
    """A WGSL or GLSL compute shader, whose entry point is `main`.

    Binding 0 of group 0 is a uniform buffer of 32-bit words, padded to a multiple of 16 bytes: the number of the
    dispatch's first workgroup, the number after its last, and then `parameters`. A workgroup's number is that first
    one plus `x + y * width` of its place in the grid, and one beyond the last does nothing. The storage buffers in
    `bindings` follow from binding 1. Each is a multiple of 16 bytes long, and none is empty.
    """

    name: str
    source: str
    parameters: tuple[tuple[str, str], ...]
    """The name of each among the call's values, and its type: f32, i32, or bool, which is sent as an i32."""
    bindings: tuple[Binding, ...]
    subgroup: int = 0
    """If not 0, it uses cooperative matrices and needs full subgroups of just this size."""


@dataclass(frozen=True)
class Descriptor:
    """A matrix argument that is passed as a TMA descriptor."""

    buffer: str
    block: tuple[int, int]


@dataclass(frozen=True)
class TritonFunction:
    """A `@triton.jit` function. Its arguments are the buffers, then the descriptors, then the parameters.

    It is launched on a grid of one axis. It specialises on no integer, and on the address of no tensor but those
    whose grain is 16 bytes, so every call with arguments on their grain runs one compiled kernel.
    """

    name: str
    """The function's name in `source`."""
    source: str
    """A whole module."""
    buffers: tuple[tuple[str, str], ...]
    """The name and type of each."""
    descriptors: tuple[Descriptor, ...]
    parameters: tuple[tuple[str, str], ...]
    """As in Shader."""
    options: dict[str, int | bool]
    """Keywords for the launch."""
