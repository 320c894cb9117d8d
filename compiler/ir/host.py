"""Expressions over sizes and scalars alone, which the host works out: shapes, defaults, asserts, grids."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from deg.compiler.ir import operations
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.facts import LARGEST_SIZE

Values = Mapping[str, Any]

# On the host integers do not wrap, so that a count too large for a device is seen to be.
_UNBOUNDED: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "eq": operator.eq,
    "not": operator.not_,
    "and": operator.and_,
    "or": operator.or_,
    "select": lambda condition, a, b: a if condition else b,
    **dict.fromkeys(["quot", "floordiv"], lambda a, b: a // b if b else 0),
    **dict.fromkeys(["rem", "mod"], lambda a, b: a % b if b else 0),
}


def name_of(leaf: Expr) -> str:
    """The name of a size or a scalar."""
    return leaf.attr[0] if leaf.op == "size" else leaf.attr


def inputs(roots: Iterable[Expr]) -> list[Expr]:
    """The sizes and scalars that these expressions use."""
    return [found for found in walk(roots) if found.op in ("size", "scalar")]


def is_host(value: Expr) -> bool:
    return not value.free and not any(found.op in ("load", "fetch", "group") or found.heavy for found in walk([value]))


def evaluate(root: Expr, values: Values) -> Any:
    done: dict[Expr, Any] = {}

    def visit(value: Expr) -> Any:
        if not value.args:
            return value.attr if value.op == "const" else values[name_of(value)]
        if value not in done:
            args = [visit(arg) for arg in value.args]
            if value.op in _UNBOUNDED:
                done[value] = _UNBOUNDED[value.op](*args)
            else:
                with np.errstate(all="ignore"):
                    if value.op == "convert":
                        done[value] = operations.convert(args[0], value.dtype).item()
                    else:
                        done[value] = np.asarray(operations.OPERATIONS[value.op](*args)).item()
        return done[value]

    return visit(root)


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
            unknown = [name_of(leaf) for leaf in inputs([extent]) if name_of(leaf) not in values]
            if len(unknown) == 1:
                values[unknown[0]] = actual if extent.op == "size" else _least(extent, unknown[0], actual, values)
                progress = True
    return values


def _least(extent: Expr, name: str, actual: int, values: Values) -> int:
    def at(guess: int) -> int:
        return evaluate(extent, {**values, name: guess})

    sign = -1 if at(LARGEST_SIZE) < at(1) else 1
    low, high = 0, LARGEST_SIZE
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if sign * at(middle) < sign * actual else (low, middle)
    return low
