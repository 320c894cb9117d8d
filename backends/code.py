"""The way in: a plan for a program on a target, and the code of each kernel in it."""

from dataclasses import dataclass

from deg.backends.shader.tiles import ShaderTiles
from deg.backends.triton.tiles import TritonTiles
from deg.compiler.ir.expr import deep_recursion
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.program import Program
from deg.compiler.ir.tile import Kernel
from deg.compiler.planner import make_plan
from deg.compiler.target import Target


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
class Window:
    """A matrix argument that is passed as a Triton tensor descriptor."""

    buffer: str
    block: tuple[int, int]


@dataclass(frozen=True)
class TritonFunction:
    """A `@triton.jit` function. Its arguments are the buffers, then the windows, then the parameters.

    It is launched on a grid of one axis. It specialises on no integer, and on the address of no tensor but those
    whose grain is 16 bytes, so every call with arguments on their grain runs one compiled kernel.
    """

    name: str
    """The function's name in `source`."""
    source: str
    """A whole module."""
    buffers: tuple[tuple[str, str], ...]
    """The name and type of each."""
    windows: tuple[Window, ...]
    parameters: tuple[tuple[str, str], ...]
    """As in Shader."""
    options: dict[str, int | bool]
    """Keywords for the launch."""


def rules_for(target: Target) -> ShaderTiles | TritonTiles:
    return ShaderTiles(target) if target.is_shader else TritonTiles(target)


def plan_for(program: Program, target: Target) -> Plan:
    return make_plan(program, target, rules_for(target))


def shader_for(kernel: Kernel, plan: Plan, target: Target | None = None) -> Shader:
    """`target` may differ from the plan's in `language`, `subgroup` and `browser`, unless it has matrices."""
    from deg.backends.shader.printer import render

    with deep_recursion():
        return render(kernel, plan, target or plan.target)


def triton_for(kernel: Kernel, plan: Plan) -> TritonFunction:
    from deg.backends.triton.printer import render

    with deep_recursion():
        return render(kernel, plan)
