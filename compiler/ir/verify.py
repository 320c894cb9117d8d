"""Checks the rules of both IRs. With DEG_VERIFY=1, as in the tests, that happens after every pass."""

import math
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from deg.compiler.ir import host, tile
from deg.compiler.ir.algebra import terms
from deg.compiler.ir.expr import BINDERS, Expr, walk
from deg.compiler.ir.operations import OPERATIONS
from deg.compiler.ir.program import Loop, Program, Statement, Tensor, expressions_of, loads_in, stores_in
from deg.compiler.ir.text import kernel_text, program_text
from deg.compiler.ir.tile import Body, Instruction, Kernel, axes_of, expressions

IR = TypeVar("IR", Program, Kernel)
Passes = list[Callable[[IR], IR]]

_INDEX_ONLY = ("index", "load", "attend", "terms", *BINDERS)
_TILE_ONLY = ("group", "lane", "var", "fetch", "tma", "between")


class Malformed(AssertionError):
    """A fault of the compiler's own."""


def run_passes(code: IR, passes: Passes[IR]) -> IR:
    for one in passes:
        code = checked(one(code), getattr(one, "func", one).__name__)
    return code


def checked(code: IR, origin: str) -> IR:
    try:
        if os.environ.get("DEG_VERIFY"):
            verify(code)
    except Malformed as fault:
        text = program_text(code) if isinstance(code, Program) else kernel_text(code)
        raise Malformed(f"after {origin}, {fault}\n{text}") from None
    return code


def verify(code: Program | Kernel) -> None:
    if isinstance(code, Program):
        _nodes(expressions_of(stores_in(code.body)), _TILE_ONLY)
        _statements(code.body, frozenset())
    else:
        _nodes(expressions(code.body), _INDEX_ONLY)
        _instructions(code.body, set(), set(), False)


def _need(holds: object, fault: str) -> None:
    if not holds:
        raise Malformed(fault)


def _nodes(roots: list[Expr], foreign: tuple[str, ...]) -> None:
    for value in walk(roots):
        _need(value.op not in foreign, f"`{value.op}` belongs to the other IR")
        if value.op in OPERATIONS:
            types = [arg.dtype for arg in value.args]
            _need(value.op != "select" or types.pop(0) == "bool", "a select's condition is not a truth value")
            result = "bool" if value.op in ("lt", "le", "eq") else types[0]
            _need(len(set(types)) == 1 and value.dtype == result, f"the types in `{value.op}` differ")
        elif value.op == "load":
            _subscripts(value.attr, value.args, value.dtype)
        elif value.op == "fetch":
            _access(value.attr, value.args[0], value.args[1], value.dtype)


def _subscripts(tensor: Tensor, at: tuple[Expr, ...], dtype: str) -> None:
    _need([one.dtype for one in at] == ["i32"] * len(tensor.shape), f"`{tensor.name}` needs an integer for each axis")
    _need(dtype == tensor.dtype, f"`{tensor.name}` is not of type {dtype}")


def _statements(body: Iterable[Statement], steps: frozenset[Expr]) -> None:
    for one in body:
        if isinstance(one, Loop):
            _statements(one.body, steps | {one.index})
            continue
        _subscripts(one.tensor, one.subscripts, one.value.dtype)
        _need(one.tensor.role != "in", f"the input `{one.tensor.name}` is stored to")
        _need(one.guard.dtype == "bool", "a guard is not a truth value")
        _need(all(map(host.is_host, one.domain.values())), "the host cannot work out an extent")
        _need(all(part.free <= steps | {*one.domain} for part in one.expressions), "an index is out of scope")
        reads_itself = any(load.attr is one.tensor for load in loads_in(one.expressions))
        _need(
            one.tensor.is_argument or not reads_itself, f"a store reads `{one.tensor.name}`, the scratch that it writes"
        )


def _access(tensor: Tensor, offset: Expr, mask: Expr, dtype: str) -> None:
    _need(dtype == tensor.dtype, f"`{tensor.name}` is not of type {dtype}")
    _need(offset.dtype in ("i32", "i64") and mask.dtype == "bool", "an access needs an integer and a truth value")
    if (
        offset.dtype == "i32"
        and not tensor.strided
        and all(extent.op == "const" and extent.attr for extent in tensor.shape)
    ):
        found = terms(offset)[0]
        checked = mask.free.union(*[term.free for term in found if term.op != "lane"])
        reach = sum(abs(step) * term.high for term, step in found.items() if term.op == "lane" and term not in checked)
        _need(
            reach < math.prod(extent.attr for extent in tensor.shape), f"a tile overruns `{tensor.name}` with no mask"
        )


def _instructions(body: Body, outer: set[Expr], divergent: set[Expr], diverged: bool) -> None:
    """`divergent` holds the variables that differ by thread, once a shader's tiles have been given to threads."""
    declared = set(outer)
    for one in body:
        name, operands = type(one).__name__, one.operands
        free = {leaf for operand in operands for leaf in operand.free}
        _need({leaf for leaf in free if leaf.op == "var"} <= declared, f"{name} reads a variable that is out of scope")
        collective = any(operand.op in ("across", "uniform") for operand in operands)
        _need(not (diverged and (collective or isinstance(one, tile.Barrier))), "only some threads reach a barrier")
        differs = not collective and any(leaf.op == "thread" or leaf in divergent for leaf in free)
        if isinstance(one, tile.Defining):
            updates = isinstance(one, tile.Assign | tile.Dot)
            _need(updates == (one.target in declared), f"{name} finds its target {'un' * updates}declared")
            _need(not updates or one.target.attr.mutable, f"{name} changes a constant")
            divergent.update([one.target] * differs)
        _types_and_axes(one)
        if isinstance(one, tile.Block):
            _instructions(
                one.body,
                declared | ({one.target} if isinstance(one, tile.For) else set()),
                divergent,
                diverged or differs,
            )
        elif isinstance(one, tile.Defining):
            declared.add(one.target)


def _types_and_axes(one: Instruction) -> None:
    match one:
        case tile.Rarely(values, limit):
            _need(axes_of(limit) == axes_of(values)[:-1], "each row of values needs one limit")
        case tile.Block():
            _need(not axes_of(*one.operands), "control flow differs along an axis")
            wanted = "i32" if isinstance(one, tile.For) else "bool"
            _need(all(operand.dtype == wanted for operand in one.operands), f"control flow needs {wanted}")
        case tile.Let(target, value) | tile.Assign(target, value) | tile.Reduce(target, value):
            _need(target.dtype == value.dtype, f"`{target.attr.name}` is given another type")
            left = {*axes_of(value)} - ({one.axis} if isinstance(one, tile.Reduce) else set())
            _need(left <= {*target.attr.axes}, f"`{target.attr.name}` lacks an axis of its value")
        case tile.Dot(target, left, right, scale, axis):
            _need(
                left.dtype in (right.dtype, target.dtype) and len(target.attr.axes) in (2, 3),
                "a dot needs one type, and a matrix to sum in",
            )
            *batch, rows, columns = target.attr.axes
            # By name, since an operand's axis may be a twin that sorts otherwise.
            allowed = (left, {rows.name, axis.name}), (right, {columns.name, axis.name}), (scale, {rows.name})
            _need(
                all({own.name for own in axes_of(value) if own not in batch} <= axes for value, axes in allowed),
                "an operand of a dot has a wrong axis",
            )
        case tile.WriteBlock(tensor, _, _, value):
            _need(tensor.role != "in" and value.dtype == tensor.dtype, f"a block does not suit `{tensor.name}`")
            _need(len(axes_of(value)) == len(tensor.shape) == 2, "a block is a matrix")
        case tile.Write(tensor, offset, value, mask):
            _need(tensor.role != "in", f"the input `{tensor.name}` is written")
            _access(tensor, offset, mask, value.dtype)
