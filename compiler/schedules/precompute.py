"""Gives a product's computed or misaligned operands a pass of their own, so that it reads them as plain matrices."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import Rewriter, ceil_div, convert, maximum, replace, select
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.program import Store, Tensor, map_store
from deg.compiler.ir.tile import Kernel
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import Product, is_direct

_PADDED = 64  # terms, of which a padded row has a multiple

Rewritten = tuple[list[Kernel], list[Store]]
"""The passes, and the stores as they read their results."""


def precomputed(
    stores: Sequence[Store], products: Sequence[Product], side: Literal["left", "right"], dtype: str, context: Context
) -> Rewritten | None:
    """`dtype` holds each operand exactly."""
    copies = _Copies(stores, products[0], dtype, context)
    for one in products:
        if not is_direct(getattr(one, side)) and one.ends[0] is const(0):
            copies.replace(one, [side], one.ends[1])
    return copies.rewritten() if copies.passes else None


def padded(stores: Sequence[Store], products: Sequence[Product], dtype: str, context: Context) -> Rewritten:
    """Copies plain operands into aligned rows. The zeros that end those change no sum."""
    copies = _Copies(stores, products[0], dtype, context)
    for one in products:
        copies.replace(one, ["left", "right"], ceil_div(one.ends[1], _PADDED) * _PADDED)
    return copies.rewritten()


class _Copies:
    def __init__(self, stores: Sequence[Store], first: Product, dtype: str, context: Context) -> None:
        self.stores, self.first, self.dtype, self.context = stores, first, dtype, context
        self.passes: list[Kernel] = []
        self.changes: dict[Expr, Expr] = {}
        self.made: dict[Expr, Tensor] = {}

    def replace(self, product: Product, sides: Sequence[str], length: Expr) -> None:
        factors = {"left": product.left, "right": product.right}
        factors |= {side: self.copy(factors[side], product, length) for side in sides}
        term = factors["left"] * factors["right"] * product.outside
        self.changes[product.reduction] = reductions.reduction("sum", product.bound, const(0), length, term)

    def copy(self, operand: Expr, product: Product, length: Expr) -> Expr:
        outer = {index: extent for index, extent in self.stores[0].domain.items() if index in operand.free}
        # Two products often share an operand under indices of different names.
        bound, high = self.first.bound, product.ends[1]
        value, domain = replace(operand, {product.bound: bound}), outer | {bound: length}
        value = value if length is high else select(bound < high, value, 0)
        if value not in self.made:
            shape = [maximum(extent, 0) for extent in domain.values()]
            self.made[value] = tensor = self.context.new_scratch("operand", self.dtype, shape)
            store = Store(tensor, tuple(domain), convert(value, self.dtype), domain, text="an operand of the product")
            self.passes.append(rows.schedule([store], self.context))
        return self.made[value].read([*outer, product.bound])

    def rewritten(self) -> Rewritten:
        # A product whose columns are reduced stands under that reduction's index, where `replace` would not look.
        outermost = self.first.reduction.free <= self.stores[0].domain.keys()
        change = partial(replace, changes=self.changes) if outermost else Rewriter.replacing(self.changes)
        return self.passes, [map_store(store, change) for store in self.stores]
