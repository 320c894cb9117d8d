"""Decodes a product's quantised operand two values at a time, in the 16-bit type that the matrix units take.

An operand `scale * code + offset` then costs four instructions a pair. A code becomes a float by being put under an
exponent that makes its lowest bit worth 1. These nodes work on the two halves of an i32, and their attr is the type:

    pair_of     args: an f32, which is rounded into both halves
    pair_fma    args: three pairs
    pair_under  args: a word, a mask and the exponents' bits. `word & mask | exponents`, which LLVM would split.
"""

import dataclasses
from typing import NamedTuple

import ml_dtypes

from deg.backends.triton.options import TritonOptions
from deg.backends.triton.repeats import Spread, is_positional, split_division
from deg.compiler.dtypes import DTYPES, HALVES
from deg.compiler.ir.algebra import Rewriter, apply, bitcast, convert, lookup, replace, split_constant
from deg.compiler.ir.expr import Expr, const, node, static, walk
from deg.compiler.ir.tile import Axis, Dot, Instruction, Kernel
from deg.compiler.schedules.parts.factors import narrow_types

_BOTH = 0x10001


class _Affine(NamedTuple):
    """`scale * code + offset`, with the codes of two neighbours that share the rest."""

    codes: tuple[Expr, Expr]
    scale: Expr
    offset: Expr


def decode_in_pairs(kernel: Kernel) -> Kernel:
    def change(one: Instruction) -> list[Instruction]:
        if isinstance(one, Dot):
            one = dataclasses.replace(one, left=_in_pairs(one.left, one.axis) or one.left)
        return [one]

    return kernel.expanded(change) if TritonOptions.of(kernel).decodes_pairs else kernel


def _in_pairs(operand: Expr, summed: Axis) -> Expr | None:
    if operand.op != "convert" or operand.dtype not in HALVES or not is_positional(operand, summed):
        return None
    (value,), dtype = operand.args, operand.dtype
    pairs = dataclasses.replace(summed, name=f"{summed.name}_pair", size=summed.size // 2)
    divided = Rewriter(split_division)
    even, odd = (divided(replace(value, {summed.lane: pairs.lane * 2 + place})) for place in range(2))
    fetches = [{one for one in walk([side]) if one.op == "fetch"} for side in (even, odd)]
    if fetches[0] != fetches[1] or not (form := _affine(even, odd, {})):
        return None
    # A product of two 16-bit values rounds as the spec says. Anything else is for a decoded value alone.
    exact = static(form.offset) == 0 and dtype in narrow_types(form.scale) & narrow_types(form.codes[0])
    if not (exact or value.op == "decoded"):
        return None
    first, second = form.codes
    if not (
        codes := _entries(first, second, dtype)
        if first.op == "lookup"
        else _floats((first.args[0], second.args[0]), dtype)
    ):
        return None
    result = node("pair_fma", "i32", (codes, _pair(form.scale, dtype), _pair(form.offset, dtype)), dtype)
    return node("spread", dtype, (result, summed.lane), Spread(pairs, summed.size - 2, halves=True))


def _affine(even: Expr, odd: Expr, done: dict[Expr, _Affine | None]) -> _Affine | None:
    if even not in done:
        done[even] = _derive(even, odd, done) if even.op == odd.op and even.dtype == "f32" else None
    return done[even]


def _derive(even: Expr, odd: Expr, done: dict[Expr, _Affine | None]) -> _Affine | None:
    if even.op == "lookup" or (even.op == "convert" and even.args[0].dtype == "i32"):
        return _Affine((even, odd), const(1.0), const(0.0))
    differing = [place for place, (a, b) in enumerate(zip(even.args, odd.args, strict=True)) if a is not b]
    if len(differing) != 1 or not (inner := _affine(even.args[differing[0]], odd.args[differing[0]], done)):
        return None
    (codes, scale, offset), others = inner, [arg for place, arg in enumerate(even.args) if place != differing[0]]

    def times(factor: Expr) -> tuple[Expr, Expr]:
        return scale * factor, offset if static(offset) == 0 else offset * factor

    match even.op, differing[0]:
        case "decoded", _:
            return inner
        case "neg", _:
            return _Affine(codes, -scale, -offset)
        case "mul", _:
            return _Affine(codes, *times(others[0]))
        case "add", _:
            return _Affine(codes, scale, _plus(offset, others[0]))
        case "sub", place:
            difference = _plus(offset, -others[0])
            return _Affine(codes, -scale, -difference) if place else _Affine(codes, scale, difference)
        case "fma", 0 | 1:
            return _Affine(codes, times(others[0])[0], _plus(times(others[0])[1], others[1]))
    return None


def _plus(offset: Expr, more: Expr) -> Expr:
    return more if static(offset) == 0 else offset + more


def _pair(value: Expr, dtype: str) -> Expr:
    return (
        bitcast(convert(value, dtype), "i32") * _BOTH
        if value.op == "const"
        else node("pair_of", "i32", (value,), dtype)
    )


def _entries(even: Expr, odd: Expr, dtype: str) -> Expr | None:
    """Two entries of one table as a pair."""
    bits = [bitcast(convert(const(entry), dtype), "i32") for entry in even.attr]
    low, high = (tuple((entry * place).attr for entry in bits) for place in (1, 2**16))
    return lookup(low, even.args[0]) | lookup(high, odd.args[0]) if even.attr == odd.attr else None


def _floats(codes: tuple[Expr, Expr], dtype: str) -> Expr | None:
    """Two small integers as a pair, exactly."""
    least, most = min(one.low for one in codes), max(one.high for one in codes)
    if all(split_constant(one)[0].low >= 0 for one in codes):
        least = min(split_constant(one)[1] for one in codes)
    unit = 1 << ml_dtypes.finfo(DTYPES[dtype].numpy).nmant
    if most - least > 255 or not -128 <= least <= 0:
        return None
    word, mask = _word(codes[0] - least, codes[1] - least, (1 << (most - least).bit_length()) - 1)
    one, exponents = _pair(const(1.0), dtype), _pair(const(float(unit)), dtype)

    def under(bits: Expr, kept: int) -> Expr:
        return node("pair_under", "i32", (bits, const(kept * _BOTH), exponents), dtype)

    def plus(pair: Expr, amount: int) -> Expr:
        return node("pair_fma", "i32", (pair, one, _pair(const(float(amount)), dtype)), dtype) if amount else pair

    if mask < unit:
        return plus(under(word, mask), least - unit)
    # The fraction lacks room for the top bit. Turned over, it doubles the unit that is taken off.
    parts = under(apply("xor", word, -1), unit), _pair(const(-1.0), dtype), under(word, unit - 1)
    return plus(node("pair_fma", "i32", parts, dtype), least + unit)


def _word(even: Expr, odd: Expr, mask: int) -> tuple[Expr, int]:
    """A word with the two codes in the low bits of its halves, and those bits. Most often both came from one."""
    if even.op == odd.op == "and" and static(even.args[1]) == static(odd.args[1]) == mask:
        low, high = even.args[0], odd.args[0]
        word, shift = low.args if low.op == "shr" else (low, const(0))
        if high.op == "shr" and any(
            high.args[0] is a and high.args[1] - b is const(16) for a, b in ((word, shift), (low, const(0)))
        ):
            return low, mask
    return even + odd * 2**16, mask
