"""Decodes two neighbours of a quantised operand at once, in f16. That takes three or four instructions a pair.

These nodes join per-thread code. Each gives a word of two f16 values.

    pair_codes  args: a word, a mask for both halves, the exponents to put those bits under, and what then to take off
    pair_line   args: a pair of codes, and a word that holds the scale and the offset
"""

import numpy as np

from deg.backends.affine import BOTH, affine_in
from deg.compiler.ir.algebra import apply, lookup, split_constant
from deg.compiler.ir.expr import Expr, const, node, static

_FRACTION = 10  # bits


def decoded_pair(even: Expr, odd: Expr) -> Expr | None:
    if (even.op, odd.op, even.dtype) != ("convert", "convert", "f16"):
        return None
    if not (form := affine_in("f16", *even.args, *odd.args)):
        return None
    first, second = form.codes
    codes = _entries(first, second) if first.op == "lookup" else _floats(*first.args, *second.args)
    return codes and node("pair_line", "u32", (codes, node("f16_bits", "u32", (form.scale, form.offset))))


def _bits(value: float) -> int:
    return int(np.float16(value).view(np.uint16))


def _word(value: Expr) -> Expr:
    return node("i32_bits", "u32", (value,))


def _entries(even: Expr, odd: Expr) -> Expr | None:
    if even.attr != odd.attr or not all(abs(entry) <= np.finfo(np.float16).max for entry in even.attr):
        return None
    low, high = (_word(lookup(tuple(map(_bits, one.attr)), *one.args)) for one in (even, odd))
    return node("insert", "u32", (low, high, const(16)))


def _floats(even: Expr, odd: Expr) -> Expr | None:
    """Two small integers, exactly. Under the right exponent, the lowest bit of a field is worth 1 wherever it lies."""
    (low, least), (high, other) = split_constant(even), split_constant(odd)
    if least != other or min(low.low, high.low) < 0 or abs(least) + (most := max(low.high, high.high)) >= 2**8 * 2:
        return None
    mask, (word, shift), (twin, further) = 2 ** most.bit_length() - 1, _field(low), _field(high)
    if word is not twin or further - shift is not const(16) or further.high + most.bit_length() > 32:
        word, shift = low + high * 2**16, const(0)
    within = split_constant(shift)[1] % 8
    within = within if within + most.bit_length() <= _FRACTION and shift.low >= within else 0
    unit = 2 ** (_FRACTION - within)
    constants = (const(one * BOTH, "u32") for one in (mask << within, _bits(unit), _bits(unit - least)))
    return node("pair_codes", "u32", (_word(apply("shr", word, shift - within)), *constants))


def _field(code: Expr) -> tuple[Expr, Expr]:
    """A word and a shift that bring the code to the bottom, with nothing but other bits above its greatest value's."""
    word, shift = code, const(0)
    if code.op == "and" and static(code.args[1]) == 2 ** code.high.bit_length() - 1:
        word = code.args[0]
        while word.op == "shr":
            word, shift = word.args[0], shift + word.args[1]
    return word, shift
