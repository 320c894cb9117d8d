"""Has Triton fetch a product's operand with its contiguous axis last, as it needs to copy one asynchronously.

A matrix stored as `w[k, n]` would else be pipelined through registers, and with deep tiles they spill.
"""

import dataclasses

from deg.backends.triton.options import TritonOptions
from deg.compiler.ir.algebra import replace, terms
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.tile import Axis, Dot, Instruction, Kernel, axes_of


def transpose_operands(kernel: Kernel) -> Kernel:
    """An axis that should come last is replaced, in that operand, by a twin that sorts last."""
    twins: dict[tuple[Axis, int], Axis] = {}

    def transposed(operand: Expr, summed: Axis) -> Expr:
        axes = axes_of(operand)
        held = any(one.op == "var" and one.attr.axes for one in operand.free)
        if len(axes) != 2 or axes[1].name != summed.name or held:
            return operand
        matrices = [one for one in walk([operand]) if one.op == "fetch" and axes_of(one) == axes]
        if not matrices or any(terms(one.args[0])[0].get(axes[0].lane) != 1 for one in matrices):
            return operand
        twin = twins.setdefault((axes[0], axes[1].order), dataclasses.replace(axes[0], order=axes[1].order + 1))
        return replace(operand, {axes[0].lane: twin.lane})

    def change(one: Instruction) -> list[Instruction]:
        if isinstance(one, Dot):
            one = dataclasses.replace(one, left=transposed(one.left, one.axis), right=transposed(one.right, one.axis))
        return [one]

    return kernel.expanded(change) if TritonOptions.of(kernel).transposes else kernel
