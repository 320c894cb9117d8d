"""Gives a product's computed operands a pass of their own, so that the product reads them as plain matrices."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import Rewriter, convert, maximum, replace
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.program import Store, Tensor, map_store
from deg.compiler.ir.tile import Kernel
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import Product, is_direct


def precomputed(
    stores: Sequence[Store], products: Sequence[Product], side: Literal["left", "right"], dtype: str, context: Context
) -> tuple[list[Kernel], list[Store]] | None:
    """The passes, and the stores as they read their results. `dtype` holds each operand exactly."""
    passes, changes = [], {}
    made: dict[Expr, Tensor] = {}
    first = products[0].bound
    for one in products:
        operand, (low, high) = getattr(one, side), one.ends
        if is_direct(operand) or low is not const(0):
            continue
        outer = {index: extent for index, extent in stores[0].domain.items() if index in operand.free}
        # Two products often share an operand under indices of different names.
        value, domain = replace(operand, {one.bound: first}), outer | {first: high}
        if value not in made:
            made[value] = context.new_scratch("operand", dtype, [maximum(extent, 0) for extent in domain.values()])
            store = Store(made[value], tuple(domain), convert(value, dtype), domain, text="an operand of the product")
            passes.append(rows.schedule([store], context))
        sides = {"left": one.left, "right": one.right, side: made[value].read([*outer, one.bound])}
        term = sides["left"] * sides["right"] * one.outside
        changes[one.reduction] = reductions.reduction("sum", one.bound, low, high, term)
    # A product whose columns are reduced stands under that reduction's index, where `replace` would not look.
    outermost = products[0].reduction.free <= stores[0].domain.keys()
    change = partial(replace, changes=changes) if outermost else Rewriter.replacing(changes)
    return (passes, [map_store(store, change) for store in stores]) if passes else None
