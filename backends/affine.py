"""Finds the form `scale * code + offset` in two neighbouring values of a quantised operand."""

from typing import NamedTuple

from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.schedules.parts.factors import narrow_types

BOTH = 0x10001
"""A factor that copies the low half of a word to the high one."""


class Affine(NamedTuple):
    """The two neighbours share all but their codes, each of which is a converted integer or a table's entry."""

    codes: tuple[Expr, Expr]
    scale: Expr
    offset: Expr


def affine_in(dtype: str, even: Expr, odd: Expr) -> Affine | None:
    """Of two f32 values, if they may be computed in this 16-bit type."""
    if not (form := _affine(even, odd, {})):
        return None
    # A product of two 16-bit values rounds as the spec says. Anything else is for a decoded value alone.
    exact = static(form.offset) == 0 and dtype in narrow_types(form.scale) & narrow_types(form.codes[0])
    return form if exact or even.op == "decoded" else None


def _affine(even: Expr, odd: Expr, done: dict[Expr, Affine | None]) -> Affine | None:
    if even not in done:
        done[even] = _derive(even, odd, done) if even.op == odd.op and even.dtype == "f32" else None
    return done[even]


def _derive(even: Expr, odd: Expr, done: dict[Expr, Affine | None]) -> Affine | None:
    if even.op == "lookup" or (even.op == "convert" and even.args[0].dtype == "i32"):
        return Affine((even, odd), const(1.0), const(0.0))
    differing = [place for place, (a, b) in enumerate(zip(even.args, odd.args, strict=True)) if a is not b]
    if len(differing) != 1 or not (inner := _affine(even.args[differing[0]], odd.args[differing[0]], done)):
        return None
    (codes, scale, offset), others = inner, [arg for place, arg in enumerate(even.args) if place != differing[0]]

    def times(factor: Expr) -> tuple[Expr, Expr]:
        return scale * factor, offset if static(offset) == 0 else offset * factor

    match even.op, differing[0]:
        case "decoded" | "fence", _:
            return inner
        case "neg", _:
            return Affine(codes, -scale, -offset)
        case "mul", _:
            return Affine(codes, *times(others[0]))
        case "add", _:
            return Affine(codes, scale, _plus(offset, others[0]))
        case "sub", place:
            difference = _plus(offset, -others[0])
            return Affine(codes, -scale, -difference) if place else Affine(codes, scale, difference)
        case "fma", 0 | 1:
            return Affine(codes, times(others[0])[0], _plus(times(others[0])[1], others[1]))
    return None


def _plus(offset: Expr, more: Expr) -> Expr:
    return more if static(offset) == 0 else offset + more
