"""Reads the structure of a sum of products: which indices are its rows, its columns and its batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from deg.compiler.dtypes import FP8
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.program import Domain
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import (
    Product,
    is_direct,
    operand_type,
    packed_bits,
    separate,
    separate_bytes,
    shared_span,
)
from deg.compiler.schedules.parts.places import extent_of
from deg.compiler.schedules.tiles import ContractShape


@dataclass(frozen=True)
class Layout:
    """The part that each index of the output plays. Sums with equal layouts share one pass."""

    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    ends: tuple[Expr, Expr]
    dtype: str
    """Of the sum."""


def match(reduction: Expr, domain: Domain, bytes_too: bool = False) -> tuple[Layout, Product] | None:
    if reduction.free != set(domain):
        return None
    sort = separate_bytes if bytes_too and reduction.dtype == "i32" else separate
    for column in reversed(domain):
        found = sort(reduction, lambda factor, column=column: column in factor.free)  # type: ignore[misc]
        if found is None:
            continue
        left = tuple(one for one in domain if one in found.left.free and one not in found.right.free)
        right = tuple(one for one in domain if one in found.right.free and one not in found.left.free)
        batch = tuple(one for one in domain if one not in (*left, *right))
        if left and right and found.ends[0].free | found.ends[1].free <= set(batch):
            return Layout(batch, left, right, found.ends, reduction.dtype), found
    return None


def _is_plain(operand: Expr, product: Product, side: Sequence[Expr], dtype: str) -> bool:
    """Whether a block of memory is a block of the operand. Past the end of a shorter sum it would not be zeros."""
    load = operand.args[0] if operand.op == "convert" else operand
    if load.op != "load" or (load.dtype in FP8 and load.dtype != dtype) or load.attr.shape[-1] is not product.ends[1]:
        return False
    return load.args == (*side, product.bound) and len(side) == 1 and not (load.attr.fill or load.attr.stored)


def shape_of(products: Sequence[Product], layout: Layout, domain: Domain, context: Context) -> ContractShape:
    low, high = layout.ends
    sides = [side for one in products for side in (one.left, one.right)]
    blocks = products[0].blocks
    dtype = blocks.dtype if blocks else operand_type(sides)
    plain_left = low is const(0) and all(_is_plain(one.left, one, layout.rows, dtype) for one in products)
    plain = plain_left and all(_is_plain(one.right, one, layout.columns, dtype) for one in products)
    as_stored = all(side.op == "convert" and side.args[0].dtype == dtype for side in sides)
    return ContractShape(
        columns=context.typical(count_of(layout.columns, domain)),
        depth=static(high - low),
        typical_rows=context.typical(count_of(layout.rows, domain)) if context.program.typical else None,
        dtype=dtype,
        products=len(products),
        plain=plain,
        direct=as_stored if blocks else all(map(is_direct, sides)),
        block=blocks.size if blocks else 0,
        copies=context.typical(count_of(layout.batch, domain)) or 1,
        packed=0 if blocks else max(shared_span(one.right, one.bound) for one in products),
        packed_bits=max(packed_bits(one.right) for one in products),
        plain_left=plain_left,
    )


def count_of(side: Sequence[Expr], domain: Domain) -> Expr:
    return extent_of({one: domain[one] for one in side})
