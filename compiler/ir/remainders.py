"""`%` and `//` of floats as Python has them, from operations that every device has.

`a - floor(a / b) * b` is wrong once the quotient or the product rounds. This is long division of the mantissas, in
which nothing rounds. It has a fixed number of steps, so that it can stand wherever an expression can.
"""

import math

from deg.compiler.ir.algebra import apply, convert, equal, maximum, minimum, select
from deg.compiler.ir.doubles import split
from deg.compiler.ir.expr import Expr, static

_STEPS = 13  # of 20 bits in f32, which spans all of its exponents, and of 25 bits in f64


def _single_step(rest: Expr, divisor: Expr, factor: Expr) -> Expr:
    """In i32. The products wrap, but the quotient is near enough that their difference is under two divisors."""
    scale = convert(factor, "f32") * apply("quick_div", 1, divisor)
    return rest * factor - convert(convert(rest, "f32") * scale, "i32") * divisor


def _double_step(rest: Expr, divisor: Expr, factor: Expr) -> Expr:
    """In f64. The divisor is taken in two halves, whose products with the quotient are exact."""
    rest = rest * convert(factor, "f64")
    quotient = apply("floor", rest * apply("div", 1, divisor) + 0.5)
    high = apply("floor", divisor * 2.0**-27 + 0.5) * 2.0**27
    return rest - quotient * high - quotient * (divisor - high)


def _of_sizes(a: Expr, b: Expr) -> Expr:
    """The remainder of two floats that are not negative."""
    if _is_power_of_two(b):
        return a - apply("floor", apply("div", a, b)) * b
    (top, above, _), (bottom, below, unit) = split(a), split(b)
    left, single = maximum(above - below, 0), a.dtype == "f32"
    digits, bits, step = (23, 20, _single_step) if single else (52, 25, _double_step)
    rest, divisor = (convert(one * 2.0**digits, "i32" if single else "f64") for one in (top, bottom))
    rest = rest % divisor if single else rest  # the mantissa of a subnormal divisor may be small
    for done in range(0, _STEPS * bits, bits):
        rest = step(rest, divisor, apply("shl", 1, minimum(maximum(left - done, 0), bits)))
    rest = convert(rest % divisor, "f32") if single else select(rest < 0, rest + divisor, rest)
    defined = (b > 0) & (a < math.inf) & (left <= _STEPS * bits)
    return select(a < b, a, select(defined, rest * 2.0**-digits * unit, math.nan))


def _is_power_of_two(b: Expr) -> bool:
    """A constant from 1 up, by which dividing neither rounds nor overflows."""
    size = abs(static(b) or 0)
    return size >= 1 and math.frexp(size)[0] == 0.5


def _signs_differ(a: Expr, b: Expr) -> Expr:
    return ~equal(a < 0, b < 0)


def modulo(a: Expr, b: Expr) -> Expr:
    size = apply("abs", b)
    rest = _of_sizes(apply("abs", a), size)
    rest = select(_signs_differ(a, b) & (rest > 0), size - rest, rest)
    return select(b < 0, -rest, rest)


def floor_divide(a: Expr, b: Expr) -> Expr:
    if _is_power_of_two(b):
        return apply("floor", apply("div", a, b))
    top, bottom = apply("abs", a), apply("abs", b)
    rest, quotient = _of_sizes(top, bottom), apply("div", top, bottom)
    # From 2**(digits + 1) up every float is whole, and so is the infinity that a divisor of 0 gives.
    whole = quotient >= (2.0**24 if a.dtype == "f32" else 2.0**53)
    count = select(whole, quotient, apply("round", quotient - apply("div", rest, bottom)))
    return select(_signs_differ(a, b), -(count + (rest > 0)), count)
