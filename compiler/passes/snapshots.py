"""Copies the tensors that a kernel cannot update in place, so that every read sees the value on entry."""

import dataclasses
from collections.abc import Sequence

from deg.compiler.ir.algebra import Rewriter
from deg.compiler.ir.expr import node
from deg.compiler.ir.program import Program, Tensor, copy_store, map_body
from deg.compiler.schedules.parts.emit import Context


def take_snapshots(program: Program, tensors: Sequence[Tensor], context: Context) -> Program:
    twins = {one: context.new_scratch(f"{one.name}_on_entry", one.dtype, one.shape) for one in tensors}
    context.notes.extend(
        f"`{one.name}` is copied first, since it is read after other threads may have overwritten it; "
        "reading only the row that is being stored would spare the copy"
        for one in tensors
    )
    redirect = Rewriter(lambda one: node("load", one.dtype, one.args, twins[one.attr]) if one.attr in twins else one)
    body = map_body(program.body, redirect) if twins else program.body
    return dataclasses.replace(program, body=(*(copy_store(*pair) for pair in twins.items()), *body))
