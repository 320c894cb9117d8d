"""`log1p` and `expm1`: a series near 0, where adding or subtracting 1 would lose the digits."""

import math
from collections.abc import Callable, Sequence

from deg.compiler.ir.algebra import apply, select
from deg.compiler.ir.expr import Expr, const


def log1p(x: Expr, log: Callable[[Expr], Expr]) -> Expr:
    """log(1 + x) is 2 atanh(z), for z = x / (2 + x)."""
    twice_z = x * apply("quick_div", 2.0, x + 2.0)
    terms = [1 / ((2 * n + 1) * 4**n) for n in range(4 if x.dtype == "f32" else 10)]
    return select(apply("abs", x) < 0.25, twice_z * _polynomial(terms, twice_z * twice_z), log(x + 1.0))


def expm1(x: Expr, exp: Callable[[Expr], Expr]) -> Expr:
    terms = [1 / math.factorial(n + 1) for n in range(8 if x.dtype == "f32" else 15)]
    return select(apply("abs", x) < 0.5, x * _polynomial(terms, x), exp(x) - 1.0)


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = apply("fma", total, x, const(coefficient, x.dtype))
    return total
