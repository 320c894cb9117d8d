"""The language's operators and functions, in terms of the IR's operations."""

import ast
from collections.abc import Callable
from functools import partial

from deg.compiler.dtypes import DTYPES, FLOATS
from deg.compiler.ir.algebra import apply, bitcast, convert, equal, maximum, minimum, select, widen
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.operations import UNARY_FLOAT


def number(value: Expr) -> Expr:
    return convert(value, "i32") if value.dtype == "bool" else value


def real(value: Expr) -> Expr:
    return value if value.dtype in FLOATS else convert(value, "f32")


def truth(value: Expr) -> Expr:
    return convert(value, "bool")


def cast(value: Expr, dtype: str) -> Expr:
    """A type used as a function: rounds or saturates, and gives a value to compute on."""
    if dtype == "u4":
        return minimum(maximum(convert(value, "i32"), 0), 15)
    rounded = widen(convert(value, dtype))
    return apply("round32", rounded) if dtype == "f32" and rounded.op != "load" else rounded


def reinterpret(value: Expr, dtype: str, rounded_to: str = "") -> Expr:
    """`bitcast`, giving a value to compute on. `rounded_to` is the type of a conversion that `value` came from.

    Raises ValueError, with the cause and how to mend it.
    """
    row, value = DTYPES[dtype], number(value)
    if dtype in ("bool", "f64") or value.dtype == "f64":
        raise ValueError("`bitcast` takes neither bool nor f64", "Convert with `bool(...)` or `f32(...)`.")
    if value.dtype in FLOATS:
        if dtype in FLOATS:
            raise ValueError("`bitcast` to a float type takes an integer", f"To round a float, write `{dtype}(x)`.")
        if row.size < 4:
            source = value.args[0].dtype if value.op == "convert" else rounded_to
            alike = [name for name in FLOATS if DTYPES[name].size == row.size and not row.packed_in]
            if source not in alike:
                mend = f"round it first, as in `bitcast({dtype}, {alike[0]}(x))`" if alike else "mask them"
                raise ValueError(f"this float's bits do not fit {dtype}", f"Take them as i32, or {mend}.")
            value = convert(value, source)
        value = bitcast(value, "i32")
    return value & row.limits[1] if row.limits and row.packed_in else widen(bitcast(value, dtype))


def _divide(op: str, a: Expr, b: Expr) -> Expr:
    """`//` or `%`. These magnify a rounding, so the reference too takes f32 operands as a device holds them."""
    types = {a.dtype, b.dtype}
    if "f32" in types and "f64" not in types and not a.op == b.op == "const":
        a, b = cast(a, "f32"), cast(b, "f32")
    return apply(op, a, b)


def _shift(op: str, a: Expr, count: Expr) -> Expr:
    """A count outside 0 to 31 shifts every bit out."""
    a, count = number(a), number(count)
    within = (count >= 0) & (count < 32)
    shifted = apply(op, a, select(within, count, 31))
    return shifted if op == "shr" else select(within, shifted, 0)


def _power(base: Expr, exponent: Expr) -> Expr:
    base, exponent = number(base), number(exponent)
    known = static(exponent)
    if known is None and base.dtype == exponent.dtype == "i32":
        result = const(1)
        for bit in range(31):
            result, base = select(equal(exponent & (1 << bit), 0), result, result * base), base * base
        return select(exponent < 0, 0, result)
    if known in (0.5, -0.5):
        return apply("sqrt" if known > 0 else "rsqrt", base)
    if known is None or not float(known).is_integer() or abs(known) >= 2**31:
        return apply("pow", base, exponent)
    if known < 0:
        return apply("div", 1, _power(real(base), const(-known)))
    base = real(base) if exponent.dtype in FLOATS else base
    result = const(1, base.dtype)
    for digit in f"{int(known):b}":
        result = result * result * base if digit == "1" else result * result
    return result


BINARY: dict[type[ast.AST], Callable[[Expr, Expr], Expr]] = {
    ast.Add: partial(apply, "add"),
    ast.Sub: partial(apply, "sub"),
    ast.Mult: partial(apply, "mul"),
    ast.Div: partial(apply, "div"),
    ast.FloorDiv: partial(_divide, "floordiv"),
    ast.Mod: partial(_divide, "mod"),
    ast.Pow: _power,
    ast.LShift: partial(_shift, "shl"),
    ast.RShift: partial(_shift, "shr"),
    ast.BitAnd: partial(apply, "and"),
    ast.BitOr: partial(apply, "or"),
    ast.BitXor: partial(apply, "xor"),
    ast.Lt: lambda a, b: a < b,
    ast.LtE: lambda a, b: a <= b,
    ast.Gt: lambda a, b: a > b,
    ast.GtE: lambda a, b: a >= b,
    ast.Eq: equal,
    ast.NotEq: lambda a, b: ~equal(a, b),
}
BITWISE = (ast.LShift, ast.RShift, ast.BitAnd, ast.BitOr, ast.BitXor)

FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    **{name: partial(apply, name) for name in (*UNARY_FLOAT, "abs", "floor", "round")},
    "ceil": lambda x: -apply("floor", -x),
    "silu": lambda x: x * apply("sigmoid", x),
}
REDUCTIONS = ("sum", "mean", "max", "min")
CHOICES = ("argmax", "argmin", "argsort")
BUILTINS = (*FUNCTIONS, *REDUCTIONS, *CHOICES, "cutoff", "attend", "bitcast", "len", "range")
