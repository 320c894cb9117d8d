"""The functions of f64, from its arithmetic and comparisons alone. GLSL has none of them but the square root.

Each brings its argument into a small interval, and sums a series there to the last digit of f64.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from deg.compiler.ir.algebra import apply, convert, equal, maximum, minimum, select
from deg.compiler.ir.expr import Expr, Operand, const

_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510") / 2
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
_LOG2_E = float(1 / _LN2)


def _over(a: Operand, b: Operand) -> Expr:
    return apply("div", a, b)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = const(coefficients[-1], "f64")
    for coefficient in reversed(coefficients[:-1]):
        total = apply("fma", total, x, float(coefficient))
    return total


def _nearest(x: Expr) -> Expr:
    return apply("floor", x + 0.5)


def _clamped(x: Expr, limit: float) -> Expr:
    return minimum(maximum(x, -limit), limit)


def _minus_multiple(x: Expr, count: Expr, step: Fraction, parts: int) -> Expr:
    """`x - count * step`. All parts of the step but the last have 22 bits, so their products are exact."""
    for _ in range(parts - 1):
        mantissa, exponent = math.frexp(step)
        part = math.ldexp(round(math.ldexp(mantissa, 22)), exponent - 22)
        x, step = x - count * part, step - Fraction(part)
    return x - count * float(step)


def split(x: Expr) -> tuple[Expr, Expr, Expr]:
    """A positive f32 or f64 as a mantissa from 1 up to 2, an exponent, and 2 to that power.

    A subnormal number has the least normal exponent, and a mantissa below 1.
    """
    bias = 1022 if x.dtype == "f64" else 126
    small = x < 1
    exponent, unit = select(small, -bias, 0), select(small, const(2.0**-bias, x.dtype), 1)
    x = select(small, x * 2.0**bias, x)
    for step in (2**bit for bit in reversed(range(bias.bit_length()))):
        large = x >= 2.0**step
        x, unit = select(large, x * 2.0**-step, x), select(large, unit * 2.0**step, unit)
        exponent = exponent + select(large, step, 0)
    return x, exponent, unit


def _scaled(x: Expr, whole: Expr) -> Expr:
    """`x * 2**whole`. The power is applied a quarter at a time, so it overflows only if the result does."""
    count = convert(whole, "i32")
    quarter = apply("shr", count, 2)
    factor = select(quarter < 0, const(2.0**-512, "f64"), 1) * convert(apply("shl", 1, quarter & 15), "f64")
    for bit in (16, 32, 64, 128, 256):
        factor = select(equal(quarter & bit, 0), factor, factor * 2.0**bit)
    return x * convert(apply("shl", 1, count & 3), "f64") * factor * factor * factor * factor


def _small_expm1(x: Expr) -> Expr:
    """Within half of ln 2 of 0."""
    return x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 14)])


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`exp(x)` is `(1 + first) * 2**second`."""
    x = _clamped(x, 760.0)
    whole = _nearest(x * _LOG2_E)
    return _small_expm1(_minus_multiple(x, whole, _LN2, 2)), whole


def _exp(x: Expr) -> Expr:
    rest, whole = _exp_parts(x)
    return _scaled(rest + 1, whole)


def _exp2(x: Expr) -> Expr:
    x = _clamped(x, 1100.0)
    whole = _nearest(x)
    return _scaled(_small_expm1((x - whole) * float(_LN2)) + 1, whole)


def _logarithm(x: Expr, of_two: float, of_e: float) -> Expr:
    """In the base in which 2 and e have these logarithms."""
    tiny = x < 2.0**-1000
    mantissa, exponent, _ = split(select(tiny, x * 2.0**64, x))
    high = mantissa > math.sqrt(2)
    mantissa = select(high, mantissa * 0.5, mantissa)
    exponent = exponent + high - select(tiny, 64, 0)
    z = _over(mantissa - 1, mantissa + 1)
    result = convert(exponent, "f64") * of_two + z * _polynomial(z * z, [2 * of_e / n for n in range(1, 23, 2)])
    return select(x > 0, select(x < math.inf, result, x), select(equal(x, 0), const(-math.inf, "f64"), math.nan))


def _pow(x: Expr, y: Expr) -> Expr:
    size = _exp2(y * _logarithm(apply("abs", x), 1, _LOG2_E))
    signed = select(equal(y, apply("floor", y * 0.5) * 2), size, -size)
    return select(equal(y, 0), 1, select(x < 0, select(equal(y, apply("floor", y)), signed, math.nan), size))


def _tanh(x: Expr) -> Expr:
    rest, whole = _exp_parts(apply("abs", x) * -2)
    scale = _scaled(const(1, "f64"), whole)
    expm1 = rest * scale + (scale - 1)
    return _over(select(x < 0, expm1, -expm1), expm1 + 2)


def _sigmoid(x: Expr) -> Expr:
    small = _exp(-apply("abs", x))
    return _over(select(x < 0, small, 1), small + 1)


def _erf(x: Expr) -> Expr:
    """The Taylor series near 0. Elsewhere the trapezoidal rule, in steps of a half, on the integral for erfc."""
    size = minimum(apply("abs", x), 6.0)
    square = size * size
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)]
    nodes = sum(_over(2 * math.exp(-n * n / 4), square + n * n / 4) for n in range(12, 0, -1)) + _over(1, square)
    pole = _over(2, _exp(size * (4 * math.pi)) - 1)
    result = select(
        size < 1, size * _polynomial(square, series), 1 - (size * _exp(-square) * nodes * (0.5 / math.pi) - pole)
    )
    return select(x < 0, -result, result)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """Of `x` plus some quarter turns."""
    count = _nearest(x * float(1 / _HALF_PI))
    rest = _clamped(_minus_multiple(x, count, _HALF_PI, 4), 1.0)
    quadrant = convert(count - apply("floor", count * 0.25) * 4, "i32") + quarter_turns
    even, odd = ([(-1) ** (n // 2) / math.factorial(n) for n in range(first, 18, 2)] for first in (0, 1))
    size = select(equal(quadrant & 1, 0), rest * _polynomial(rest * rest, odd), _polynomial(rest * rest, even))
    return select(equal(quadrant & 2, 0), size, -size)


def to_integer(x: Expr) -> Expr:
    """Toward zero, saturating. Shaders convert by way of f32, so it goes in two halves that f32 can hold."""
    whole = apply("floor", apply("abs", x))
    whole = select(x < 0, -minimum(whole, 2.0**31), select(x > 0, minimum(whole, 2.0**31 - 1), 0))
    high = apply("floor", whole * 2.0**-16)
    return convert(high, "i32") * 2**16 + convert(whole - high * 2.0**16, "i32")


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": _exp2,
    "log": lambda x: _logarithm(x, float(_LN2), 1),
    "log2": lambda x: _logarithm(x, 1, _LOG2_E),
    "pow": _pow,
    "rsqrt": lambda x: _over(1, apply("sqrt", x)),
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
}
