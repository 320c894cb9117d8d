"""The way in: a plan for a program on a target, and the code of each kernel in it."""

from deg.backends.compiled import Shader, TritonFunction
from deg.backends.shader import lower as shaders
from deg.backends.shader.tiles import ShaderTiles
from deg.backends.triton import lower as triton
from deg.backends.triton.tiles import TritonTiles
from deg.compiler.ir.expr import deep_recursion
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.program import Program
from deg.compiler.ir.tile import Kernel
from deg.compiler.planner import make_plan
from deg.compiler.target import Target


def rules_for(target: Target, program: Program | None = None) -> ShaderTiles | TritonTiles:
    rules = ShaderTiles(target) if target.is_shader else TritonTiles(target)
    rules.formats = [packing.format.name for _, packing in program.variant.packed] if program else []
    return rules


def plan_for(program: Program, target: Target) -> Plan:
    return make_plan(program, target, rules_for(target, program))


def shader_for(kernel: Kernel, plan: Plan, target: Target | None = None) -> Shader:
    """`target` may differ from the plan's in `language`, `subgroup` and `browser`, unless it has matrices."""
    with deep_recursion():
        return shaders.lower(kernel, plan, target or plan.target)


def triton_for(kernel: Kernel, plan: Plan) -> TritonFunction:
    with deep_recursion():
        return triton.lower(kernel, plan)
