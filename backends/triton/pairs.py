"""Decodes a product's quantised operand two values at a time, in the 16-bit type that the matrix units take.

An operand `scale * code + offset` then costs four instructions a pair. These nodes work on the two halves of an i32,
and their attr is the type:

    pair_of    args: two f32, which are rounded into its halves
    pair_fma   args: three pairs
    pair_line  args: a pair, and a pair that holds the scale and the offset for both of those
"""

import dataclasses

from deg.backends.affine import BOTH, affine_in
from deg.backends.triton.fields import Field, field_of, fraction_bits
from deg.backends.triton.options import TritonOptions
from deg.backends.triton.repeats import Spread, is_positional, split_division
from deg.compiler.dtypes import HALVES
from deg.compiler.ir.algebra import Rewriter, apply, bitcast, convert, lookup, replace, split_constant
from deg.compiler.ir.expr import Expr, const, node, walk
from deg.compiler.ir.tile import Axis, Dot, Instruction, Kernel
from deg.compiler.schedules.parts.factors import narrow_types

_SIGNS = 0x80008000 - 2**32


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
    if fetches[0] != fetches[1] or not (form := affine_in(dtype, even, odd)):
        return None
    first, second = form.codes
    if not (
        codes := _entries(first, second, dtype)
        if first.op == "lookup"
        else _floats((first.args[0], second.args[0]), dtype)
    ):
        return None
    scale, offset = _without_conversions(form.scale), _without_conversions(form.offset)
    if "const" in (scale.op, offset.op):
        result = node("pair_fma", "i32", (codes, _pair(scale, dtype), _pair(offset, dtype)), dtype)
    else:
        result = node("pair_line", "i32", (codes, node("pair_of", "i32", (scale, offset), dtype)), dtype)
    return node("spread", dtype, (result, summed.lane), Spread(pairs, summed.size - 2, halves=True))


def _pair(value: Expr, dtype: str) -> Expr:
    return (
        bitcast(convert(value, dtype), "i32") * BOTH
        if value.op == "const"
        else node("pair_of", "i32", (value, value), dtype)
    )


def _entries(even: Expr, odd: Expr, dtype: str) -> Expr | None:
    """Two entries of one table as a pair."""
    table = tuple(_pair(const(float(entry)), dtype).attr for entry in even.attr)
    low, high = (lookup(table, one.args[0]) for one in (even, odd))
    return node("blend", "i32", (const(0xFFFF), low, high)) if even.attr == odd.attr else None


def _without_conversions(scale: Expr) -> Expr:
    """A product with a small integer has the same value, and no shift or conversion, which are slow instructions."""
    if scale.op != "mul":
        return scale
    for factor, code in (scale.args, scale.args[::-1]):
        if code.op == "convert" and code.args[0].dtype == "i32" and (one := field_of(code.args[0])) and one.mask <= 255:
            value, excess = (bitcast(bits, "f32") for bits in one.under("f32", 16))
            # Its product with a power of two is exact and finite, and so one instruction can take that off again.
            if "f16" in narrow_types(factor) and not one.least:
                return apply("fma", value, factor, factor * -excess)
            return factor * (value - excess)
    return scale


def _floats(codes: tuple[Expr, Expr], dtype: str) -> Expr | None:
    """Two small integers as a pair, exactly."""
    if not (field := _halves(*codes)):
        return None

    def fma(*args: Expr) -> Expr:
        return node("pair_fma", "i32", args, dtype)

    minus, room = _pair(const(-1.0), dtype), fraction_bits(dtype) - field.mask.bit_length()
    if room >= 0:
        apart = min(field.shift.multiple, 8)
        value, excess = field.under(dtype, (room // apart + 1) * apart)
        return fma(value, _pair(const(1.0), dtype), excess | _SIGNS)
    # The fraction lacks room for the top bit. Turned over, it doubles the unit that is taken off.
    low = field._replace(mask=127, flip=field.flip & 127).under(dtype, 1)[0]
    top = field._replace(mask=128, flip=~field.flip & 128).under(dtype, 1)[0]
    value, more = fma(top, minus, low), field.least + 128
    return fma(value, _pair(const(1.0), dtype), _pair(const(float(more)), dtype)) if more else value


def _halves(even: Expr, odd: Expr) -> Field | None:
    """Two codes as one field in each half of a word. Most often both came from one."""
    low, high = field_of(even), field_of(odd)
    alike = low and high and high == low._replace(shift=high.shift) and high.shift - low.shift is const(16)
    if alike and low and low.mask <= 255:
        return low
    least, most = min(even.low, odd.low), max(even.high, odd.high)
    if all(split_constant(one)[0].low >= 0 for one in (even, odd)):
        least = min(split_constant(one)[1] for one in (even, odd))
    if most - least > 255 or not -128 <= least <= 0:
        return None
    mask = (1 << max(most - least, -least).bit_length()) - 1
    return Field(even - least + (odd - least) * 2**16, const(0), mask, 0, least)
