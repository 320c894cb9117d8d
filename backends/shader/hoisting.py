"""Reads before a loop the integers that all its iterations make their addresses from."""

from deg.backends.shader.options import ShaderOptions
from deg.compiler.ir.expr import walk
from deg.compiler.ir.tile import Evaluate, For, Instruction, Kernel, expressions, targets


def hoist_address_loads(kernel: Kernel) -> Kernel:
    """On per-thread code, since only there is it known which thread loads which rows of an operand."""

    def change(loop: Instruction) -> list[Instruction]:
        if not isinstance(loop, For):
            return [loop]
        changing = targets([loop])
        loads = [one for one in walk(expressions(loop.body)) if one.op == "words" and one.attr.dtype == "i32"]
        return [*(Evaluate(one) for one in loads if one.free.isdisjoint(changing)), loop]

    return kernel.expanded(change) if ShaderOptions.of(kernel).hoists else kernel
