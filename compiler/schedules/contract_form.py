"""Reads the structure of a sum of products: which indices are its rows, its columns and its batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.program import Domain
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import Product, is_direct, operand_type, separate, separate_bytes, shared_span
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


def _is_plain(operand: Expr, bound: Expr, side: Sequence[Expr]) -> bool:
    load = operand.args[0] if operand.op == "convert" else operand
    return (
        load.op == "load"
        and load.args == (*side, bound)
        and len(side) == 1
        and not (load.attr.fill or load.attr.stored)
    )


def shape_of(products: Sequence[Product], layout: Layout, domain: Domain, context: Context) -> ContractShape:
    low, high = layout.ends
    plain_left = low is const(0) and all(_is_plain(one.left, one.bound, layout.rows) for one in products)
    plain = plain_left and all(_is_plain(one.right, one.bound, layout.columns) for one in products)
    sides = [side for one in products for side in (one.left, one.right)]
    return ContractShape(
        columns=context.typical(count_of(layout.columns, domain)),
        depth=static(high - low),
        typical_rows=context.typical(count_of(layout.rows, domain)) if context.program.typical else None,
        dtype=operand_type(sides),
        products=len(products),
        plain=plain,
        direct=all(map(is_direct, sides)),
        copies=context.typical(count_of(layout.batch, domain)) or 1,
        packed=max(shared_span(one.right, one.bound) for one in products),
        plain_left=plain_left,
    )


def count_of(side: Sequence[Expr], domain: Domain) -> Expr:
    return extent_of({one: domain[one] for one in side})
