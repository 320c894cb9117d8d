"""Copies the tensors that a kernel cannot update in place, so that every read sees the value on entry."""

import dataclasses
from collections.abc import Callable, Sequence

from deg.compiler.ir.algebra import Rewriter, select
from deg.compiler.ir.expr import Expr, node
from deg.compiler.ir.program import (
    Program,
    Store,
    Tensor,
    copy_store,
    expressions_of,
    loads_in,
    map_body,
    stores_in,
    whole_domain,
)
from deg.compiler.schedules.parts.emit import Context

Snapshot = tuple[Store, Callable[[Expr], tuple[Expr, ...]]]
"""A copy, and where in it the element of a load is."""


def take_snapshots(program: Program, tensors: Sequence[Tensor], context: Context) -> Program:
    taken = {one: _of_slots(one, program, context) or _whole(one, context) for one in tensors}

    def redirect(one: Expr) -> Expr:
        if one.attr not in taken:
            return one
        copy, place = taken[one.attr]
        return node("load", one.dtype, place(one), copy.tensor)

    body = map_body(program.body, Rewriter(redirect)) if taken else program.body
    return dataclasses.replace(program, body=(*(copy for copy, _ in taken.values()), *body))


def _whole(tensor: Tensor, context: Context) -> Snapshot:
    context.notes.append(
        f"`{tensor.name}` is copied first, since it is read after other threads may have overwritten it; "
        "reading only the row that is being stored would spare the copy"
    )
    twin = context.new_scratch(f"{tensor.name}_on_entry", tensor.dtype, tensor.shape)
    return copy_store(tensor, twin), lambda load: load.args


def _slot_read(subscript: Expr, program: Program) -> Expr | None:
    load = subscript.args[0] if subscript.op == "convert" else subscript
    return load if load.op == "load" and load.attr.name in program.distinct else None


def _of_slots(pool: Tensor, program: Program, context: Context) -> Snapshot | None:
    """Of a pool that is only read through one distinct tensor, just the entries that it names."""
    loads = [load for load in loads_in(expressions_of(stores_in(program.body))) if load.attr is pool]
    for axis in range(len(pool.shape)):
        reads = {_slot_read(load.args[axis], program) for load in loads}
        if len(slots := {read.attr for read in reads if read}) == 1 and None not in reads:
            return _gathered(pool, axis, slots.pop(), context)
    return None


def _gathered(pool: Tensor, axis: int, slot: Tensor, context: Context) -> Snapshot:
    context.notes.append(f"the entries of `{pool.name}` that `{slot.name}` names are copied first")
    # Each axis of `slot` gains a place beyond its end, for the reads that are out of range there.
    shape = (*pool.shape[:axis], *(extent + 1 for extent in slot.shape), *pool.shape[axis + 1 :])
    twin = context.new_scratch(f"{pool.name}_on_entry", pool.dtype, shape)
    at, end = tuple(whole_domain(twin)), axis + len(slot.shape)
    value = node("load", pool.dtype, (*at[:axis], slot.read(at[axis:end]), *at[end:]), pool)

    def place(load: Expr) -> tuple[Expr, ...]:
        read = _slot_read(load.args[axis], context.program)
        assert read
        own = [select((one >= 0) & (one < n), one, n) for one, n in zip(read.args, slot.shape, strict=True)]
        return (*load.args[:axis], *own, *load.args[axis + 1 :])

    return Store(twin, at, value, whole_domain(twin), text=f"the entries of {pool.name} in use"), place
