"""Products with factors that are constant over blocks of the summed index, such as `scale[m, k // 128]`.

Those factors are taken out of each block's sum, so the rest go to the matrix units as they are stored. Each block's
sum starts at zero and is added, scaled, to an f32 total. That also bounds the error of Hopper's fp8 instructions,
which sum in fewer bits than f32. The block is part of the fold: it follows from the spec and the device alone.
"""

import dataclasses
import math
from collections.abc import Sequence

from deg.compiler.dtypes import DTYPES, FP8, HALVES
from deg.compiler.ir.algebra import convert, minimum
from deg.compiler.ir.expr import Expr, const, static, walk
from deg.compiler.ir.tile import Dot, Evaluate, Prefetch
from deg.compiler.schedules.parts.emit import Emitter, plus
from deg.compiler.schedules.parts.factors import Blocks, Product, flat_product, is_decoded, multiply, operand_type
from deg.compiler.schedules.parts.places import Place
from deg.compiler.schedules.parts.products import Sum, Terms, load_operand
from deg.compiler.schedules.tiles import ContractTile
from deg.compiler.target import Target

_SHORTEST, _LONGEST = 32, 128  # terms: one instruction's worth of bytes, and as many as fp8 should sum


def take_out_scales(products: Sequence[Product], columns: Sequence[Expr], target: Target) -> list[Product]:
    """The products in blocks, if that suits them all; else as they are."""
    found = [one for product in products if (one := _without_scales(product, columns))]
    # Elsewhere every warp would convert an operand anew, which takes as long as multiplying in f32.
    if not target.multiplies_bytes or len(found) < len(products):
        return list(products)
    size = math.gcd(_LONGEST, *(span for _, _, span in found))
    sides = [side for product, _, _ in found for side in (product.left, product.right)]
    stored, dtype = {_load_in(side).dtype for side in sides}, operand_type(sides)
    if len(stored) == 1 and target.multiplies(only := stored.pop()):
        dtype = only
    if size < _SHORTEST or dtype == "f32" or not (dtype in FP8 or any(scales for _, scales, _ in found)):
        return list(products)
    return [
        dataclasses.replace(
            product,
            left=_as_operand(product.left, dtype),
            right=_as_operand(product.right, dtype),
            blocks=Blocks(size, dtype, tuple(scales)),
        )
        for product, scales, _ in found
    ]


def _load_in(operand: Expr) -> Expr:
    while operand.op == "convert":
        operand = operand.args[0]
    return operand


def _as_operand(side: Expr, dtype: str) -> Expr:
    return side if dtype in HALVES else convert(_load_in(side), DTYPES[dtype].computed_in)


def _is_stored(factor: Expr) -> bool:
    """Whether it is a tensor's element, which is at most widened."""
    load = _load_in(factor)
    plain = load.op == "load" and not is_decoded(load)
    return plain and factor is convert(convert(load, DTYPES[load.dtype].computed_in), "f32")


def _without_scales(product: Product, columns: Sequence[Expr]) -> tuple[Product, list[Expr], int] | None:
    """The product of two stored operands, the other factors, and a length of block over which those are constant."""
    if product.reduction.dtype != "f32":
        return None
    factors = [one for side in (product.left, product.right) for one in flat_product(side)]
    spans = {one: _constant_over(one, product.bound) for one in factors}
    varying = sorted((one for one in factors if spans[one] < _SHORTEST), key=lambda one: columns[-1] in one.free)
    if [columns[-1] in one.free for one in varying] != [False, True] or not all(map(_is_stored, varying)):
        return None
    scales = [one for one in factors if one not in varying]
    span = math.gcd(product.ends[0].multiple, *(spans[one] for one in scales))
    return dataclasses.replace(product, left=varying[0], right=varying[1]), scales, span


def _constant_over(value: Expr, bound: Expr) -> int:
    """The length of the aligned blocks of `bound` over which a value does not change."""

    def span(one: Expr) -> int:
        if one.op != "floordiv" or (divisor := static(one.args[1]) or 0) <= 0:
            return 0
        return 0 if bound in (start := one.args[0] - bound).free else math.gcd(divisor, start.multiple)

    reached = list(walk([value], lambda one: bound in one.free and not span(one)))
    return 1 if bound in reached else math.gcd(_LONGEST, *(span(one) for one in reached if bound in one.free))


def run_blocks(
    code: Emitter, sums: Sequence[Sum], terms: Terms, tile: ContractTile, span: Expr | None, prefetch: Prefetch
) -> list[Expr]:
    """As `run_products`. The tile's depth is one block, and the loop takes `tile.blocks` of them at a time."""
    size, each = terms.axis.size, tile.blocks

    def scales_at(one: Sum, first: Expr) -> list[Expr]:
        """Past the end they are the last block's, whose sum is then 0."""
        product = one.product
        assert product.blocks
        place = Place(terms.low + minimum(first, terms.length - 1), terms.length > 0, *product.ends)
        return [code.value(scale, one.left.scope | {product.bound: place}) for scale in product.blocks.scales]

    def step_scales(first: Expr) -> list[list[Expr]]:
        return [scales_at(one, first + size * place) for place in range(each) for one in sums]

    totals = [code.variable(one.name, const(0.0), [one.left.axis, one.right.axis]) for one in sums]
    # Scales are read a step ahead, or the matrix units would wait for them.
    ahead = [[code.variable("next_scale", value) for value in own] for own in step_scales(const(0))]
    with code.loop(f"first_{terms.axis.name}", 0, terms.length, size * each, span, prefetch) as first:
        scales = [code.let("scale", multiply(own)) for own in ahead]
        for held, values in zip(ahead, step_scales(first + size * each), strict=True):
            for variable, value in zip(held, values, strict=True):
                code.set(variable, value)
        operands = [_operands(code, one, terms, first + size * place) for place in range(each) for one in sums]
        for operand in (one for pair in operands for one in pair if tile.fetches_together and one.op == "tma"):
            code.add(Evaluate(operand))
        for total, pair, scale in zip(totals * each, operands, scales, strict=True):
            block = code.variable("block", const(0, DTYPES[terms.dtype].computed_in), total.attr.axes)
            code.add(Dot(block, pair[0], pair[1], const(1.0), terms.axis))
            code.set(total, plus(total, convert(block, "f32") * scale))
    return [total * code.value(one.product.outside, one.left.scope) for total, one in zip(totals, sums, strict=True)]


def _operands(code: Emitter, one: Sum, terms: Terms, first: Expr) -> list[Expr]:
    """In the order of their axes."""
    sides = [(one.product.left, one.left), (one.product.right, one.right)]
    sides.sort(key=lambda pair: pair[1].axis.order)
    return [load_operand(code, value, one.product, side, terms, first) for value, side in sides]
