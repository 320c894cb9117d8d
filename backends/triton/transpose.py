"""Has Triton fetch a product's operand with its contiguous axis last, as it needs to copy one asynchronously.

A matrix stored as `w[k, n]` would else be pipelined through registers, and with deep tiles they spill.
"""

import dataclasses

from deg.compiler.ir.algebra import terms
from deg.compiler.ir.expr import Expr, replace, walk
from deg.compiler.ir.tile import Axis, Instruction, Kernel, axes_of, rewrite


def turn_operands(kernel: Kernel) -> Kernel:
    """An axis that should come last is replaced, in that operand, by a twin that sorts last."""
    twins: dict[Axis, Axis] = {}

    def turned(operand: Expr, summed: Axis) -> Expr:
        axes = axes_of(operand)
        if len(axes) != 2 or axes[1] is not summed or any(one.op == "var" and one.attr.axes for one in operand.free):
            return operand
        matrices = [one for one in walk([operand]) if one.op == "fetch" and axes_of(one) == axes]
        if not matrices or any(terms(one.args[0])[0].get(axes[0].lane) != 1 for one in matrices):
            return operand
        twin = twins.setdefault(axes[0], dataclasses.replace(axes[0], order=summed.order + 1))
        return replace(operand, {axes[0].lane: twin.lane})

    def change(one: Instruction) -> Instruction:
        if one.kind != "dot":
            return one
        return dataclasses.replace(one, args=(*(turned(side, one.attr) for side in one.args[:2]), one.args[2]))

    return dataclasses.replace(kernel, body=rewrite(kernel.body, change)) if kernel.schedule == "contract" else kernel
