"""Expressions over sizes and scalars alone, which the host works out: shapes, defaults, asserts, grids.

As data, an expression is a *tree*: a number, a truth value, the name of a value, or `[op, operand, ...]`. `op` is one
of `operations`, a type to convert to, or `inf` or `nan` with no operand. `["let", name, value, ..., result]` names
each value in turn.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir import operations
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.templates.binder import EXACT_OPERATIONS, deg_evaluate

Values = Mapping[str, Any]

_PLAIN_TREE, _SMALL_PART = 200, 4  # in nodes


def _quietly(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(function(*operands, **options)).item()


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_quietly, function) for name, function in operations.OPERATIONS.items()},
    **{name: partial(_quietly, operations.convert, dtype=name) for name in DTYPES},
    **EXACT_OPERATIONS,
}


def name_of(leaf: Expr) -> str:
    """The name of a size or a scalar."""
    return leaf.attr[0] if leaf.op == "size" else leaf.attr


def inputs(roots: Iterable[Expr]) -> list[Expr]:
    """The sizes and scalars that these expressions use."""
    return [found for found in walk(roots) if found.op in ("size", "scalar")]


def is_host(value: Expr) -> bool:
    return value.host


def evaluate(root: Expr, values: Values) -> Any:
    done: dict[Expr, Any] = {}
    for value in _operands_first(root):
        if value.op == "lookup":
            done[value] = value.attr.at(done[value.args[0]]).item()
        elif value.args:
            done[value] = OPERATIONS[_operation(value)](*[done[arg] for arg in value.args])
        else:
            done[value] = value.attr if value.op == "const" else values[name_of(value)]
    return done[root]


def tree(root: Expr, largest_part: int = _PLAIN_TREE) -> Any:
    """A tree that would be large names its parts, so that it is shallow and linear in the expression's size."""
    trees: dict[Expr, Any] = {}
    sizes: dict[Expr, int] = {}
    named: list[Any] = []
    for value in _operands_first(root):
        sizes[value] = 1 + sum(sizes[arg] for arg in value.args)
        if value.op == "lookup":  # both ends of the list are the 0 of an index out of range
            place = ["min", ["max", ["add", trees[value.args[0]], 1], 0], len(value.attr) + 1]
            trees[value] = ["at", ["list", 0, *map(number, value.attr), 0], place]
        elif value.args:
            trees[value] = [_operation(value), *[trees[arg] for arg in value.args]]
        else:
            trees[value] = number(value.attr) if value.op == "const" else name_of(value)
        if sizes[value] > largest_part and value is not root:
            if largest_part > _SMALL_PART:
                return tree(root, _SMALL_PART)
            named += [f"#{len(named) // 2}", trees[value]]
            trees[value], sizes[value] = named[-2], 1
    return ["let", *named, trees[root]] if named else trees[root]


def _operands_first(root: Expr) -> Iterable[Expr]:
    """Each node once. It does not recurse, since a chain of constants is as deep as the spec is long."""
    order: dict[Expr, None] = {}
    stack = [root]
    while stack:
        if waiting := [arg for arg in stack[-1].args if arg not in order]:
            stack += waiting
        else:
            order[stack.pop()] = None
    return order


def number(value: float) -> Any:
    """JSON has only finite numbers."""
    if math.isfinite(value):
        return value
    return ["nan"] if math.isnan(value) else ["inf"] if value > 0 else ["neg", ["inf"]]


def _operation(value: Expr) -> str:
    return value.dtype if value.op == "convert" else value.op


def solve(equations: Iterable[tuple[Expr, int]], known: Values) -> dict[str, Any]:
    """Finds the dimensions from the extents of tensors. The caller checks that every equation then holds.

    A bare name binds first. An expression with one unknown, such as `P + 1`, then gives the least value that fits.
    """
    values = dict(known)
    pending = sorted(equations, key=lambda equation: equation[0].op != "size")
    progress = True
    while progress:
        progress = False
        for extent, actual in pending:
            unknown = [leaf for leaf in inputs([extent]) if name_of(leaf) not in values]
            if len(unknown) == 1:
                values[name_of(unknown[0])] = deg_evaluate(inverse(extent, unknown[0], actual), values, OPERATIONS)
                progress = True
    return values


def inverse(extent: Expr, unknown: Expr, length: Any) -> Any:
    """A tree for the least value of `unknown`, from 0 up, with which `extent` reaches the tree `length`."""
    if extent is unknown:
        return length
    if (offset := extent - unknown).op == "const":
        return ["max", ["sub", length, offset.attr], 0]
    # A bisection with every step written out, so that a host needs no loop of its own.
    name, size = name_of(unknown), tree(extent)
    falls = ["lt", ["let", name, LARGEST_SIZE, size], ["let", name, 1, size]]
    step = [name, ["quot", ["add", "#low", "#high"], 2], "#short", ["lt", ["mul", "#sign", ["sub", size, "#"]], 0]]
    step += ["#low", ["select", "#short", ["min", ["add", name, 1], "#high"], "#low"]]
    step += ["#high", ["select", "#short", "#high", name]]
    start = ["#", length, "#sign", ["select", falls, -1, 1], "#low", 0, "#high", LARGEST_SIZE]
    return ["let", *start, *step * LARGEST_SIZE.bit_length(), "#low"]
