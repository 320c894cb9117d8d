"""Writes out the operations that not every device has, in terms of those that all do."""

from collections.abc import Callable
from functools import partial

from deg.compiler.dtypes import FLOATS
from deg.compiler.ir import doubles, near_zero, remainders
from deg.compiler.ir.algebra import Rewriter, apply
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.tile import Kernel, expressions

_OF_FLOATS = {"mod": remainders.modulo, "floordiv": remainders.floor_divide}
_NEAR_ZERO: dict[str, tuple[Callable[..., Expr], str]] = {
    "log1p": (near_zero.log1p, "log"),
    "expm1": (near_zero.expm1, "exp"),
}


def _expansion(value: Expr) -> Callable[..., Expr] | None:
    if value.op == "convert":
        return doubles.to_integer if (value.args[0].dtype, value.dtype) == ("f64", "i32") else None
    if value.op in _NEAR_ZERO:
        expand, far = _NEAR_ZERO[value.op]
        return partial(expand, **{far: doubles.FUNCTIONS[far] if value.dtype == "f64" else partial(apply, far)})
    if value.dtype == "f64" and value.op in doubles.FUNCTIONS:
        return doubles.FUNCTIONS[value.op]
    return _OF_FLOATS.get(value.op) if value.dtype in FLOATS else None


def expand_operations(kernel: Kernel) -> Kernel:
    def change(value: Expr) -> Expr:
        return expand(*value.args) if (expand := _expansion(value)) else value

    return kernel.rewritten(Rewriter(change)) if any(map(_expansion, walk(expressions(kernel.body)))) else kernel
