"""Reads the structure of a sum of products: which indices are its rows, its columns and its batch."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from deg.compiler.dtypes import FP8, HALVES
from deg.compiler.ir.algebra import replace, terms
from deg.compiler.ir.expr import BINDERS, Expr, const, index, static, walk
from deg.compiler.ir.program import VECTOR_BYTES, Domain, Store, loads_in
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import (
    Product,
    is_direct,
    is_intricate,
    operand_type,
    packed_bits,
    separate,
    separate_bytes,
    shared_span,
)
from deg.compiler.schedules.parts.groups import Selection, crowd, selection_in
from deg.compiler.schedules.parts.places import extent_of
from deg.compiler.schedules.tiles import ContractShape

_FEWEST_COLUMNS = 8  # of an operand that rows select
_SMALL, _USUAL_SMALL_COPIES = 128, 1024  # such matrices come in large batches, as the chunks of a sequence do
_USUAL_GROUPS = 64
_BLOCK = ".block"


@dataclass(frozen=True)
class ColumnBlocks:
    """An output's index that counts blocks of a product's columns, which are reduced and not stored."""

    index: Expr
    width: int
    columns: Expr
    """How many there are in all."""


def block_index(column: Expr, number: int) -> Expr:
    return index(f"{column.attr}{number or ''}{_BLOCK}")


def is_block(one: Expr) -> bool:
    return one.attr.endswith(_BLOCK)


@dataclass(frozen=True)
class Layout:
    """The part that each index of the output plays. Sums with equal layouts share one pass."""

    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    ends: tuple[Expr, Expr]
    dtype: str
    """Of the sum."""
    selection: Selection | None = None
    """If the rows select their right operand."""
    blocks: ColumnBlocks | None = None

    def of_product(self, domain: Domain) -> Domain:
        """The product's own indices, given the output's."""
        if not self.blocks:
            return domain
        return {one: domain[one] for one in domain if not is_block(one)} | {self.columns[0]: self.blocks.columns}


def match(reduction: Expr, domain: Domain, bytes_too: bool = False) -> tuple[Layout, Product] | None:
    if reduction.free != set(domain):
        return None
    if reduction.op == "reduce" and (block := next(filter(is_block, reduction.args[0].free), None)):
        return _in_blocks(reduction, block, domain)
    sort = separate_bytes if bytes_too and reduction.dtype == "i32" else separate
    sorted_by = {one: sort(reduction, lambda factor, one=one: one in factor.free) for one in reversed(domain)}  # type: ignore[misc]
    products = {column: product for column, product in sorted_by.items() if product}
    plain = (_laid_out(product, domain) for product in products.values())
    grouped = (_grouped(product, column, domain) for column, product in products.items())
    return next(filter(None, plain), None) or next(filter(None, grouped), None)


def match_columns(reduction: Expr, domain: Domain) -> tuple[Layout, Product] | None:
    """The product, on `domain`, whose columns a reduction runs over, if no other work in its terms needs a row."""
    column = reduction.attr[1]
    inside = walk(reduction.args[2:], lambda one: one.heavy and one.op not in BINDERS)
    match [one for one in inside if one.op in (*BINDERS, "attend") and one.free > {column}]:
        case [only] if (found := match(only, domain)) and found[0].columns == (column,) and not found[0].selection:
            return found
    return None


def _in_blocks(reduction: Expr, block: Expr, domain: Domain) -> tuple[Layout, Product] | None:
    low, high = reduction.args[:2]
    blocks = ColumnBlocks(block, terms(low)[0][block], replace(high, {block: domain[block] - 1}))
    rows = {one: extent for one, extent in domain.items() if one is not block}
    found = match_columns(reduction, rows | {reduction.attr[1]: blocks.columns})
    return found and (dataclasses.replace(found[0], blocks=blocks), found[1])


def _laid_out(found: Product, domain: Domain, selection: Selection | None = None) -> tuple[Layout, Product] | None:
    of_rows = found.left.free | (selection.free if selection else frozenset())
    left = tuple(one for one in domain if one in of_rows and one not in found.right.free)
    right = tuple(one for one in domain if one in found.right.free and one not in of_rows)
    batch = tuple(one for one in domain if one not in (*left, *right))
    low, high = map(selection.shared, found.ends) if selection else found.ends
    if left and right and (low.free | high.free).isdisjoint([*left, *right]):
        return Layout(batch, left, right, (low, high), found.reduction.dtype, selection), found
    return None


def _grouped(found: Product, column: Expr, domain: Domain) -> tuple[Layout, Product] | None:
    """A product whose right operand sees the rows only through subscripts that they select."""
    if not (selection := selection_in(found, column, domain)):
        return None
    right = selection.shared(found.right)
    if not right.free.isdisjoint(selection.free) or domain[column].high < _FEWEST_COLUMNS:
        return None
    return _laid_out(dataclasses.replace(found, right=right), domain, selection)


def _is_plain(operand: Expr, product: Product, side: Sequence[Expr], dtype: str) -> bool:
    """Whether a block of memory is a block of the operand. Past the end of a shorter sum it would not be zeros."""
    load = operand.args[0] if operand.op == "convert" else operand
    if load.op != "load" or (load.dtype in FP8 and load.dtype != dtype) or load.attr.shape[-1] is not product.ends[1]:
        return False
    return load.args == (*side, product.bound) and len(side) == 1 and not (load.attr.fill or load.attr.stored)


def fills_matrix(stores: Sequence[Store], layout: Layout) -> bool:
    """See `ContractShape.plain_result`."""
    store, tensor = stores[0], stores[0].tensor
    if len(stores) > 1 or store.guard is not const(True) or layout.batch or layout.blocks:
        return False
    extents = [store.domain[one] for one in (*layout.rows, *layout.columns)]
    whole = store.subscripts == (*layout.rows, *layout.columns) and [*tensor.shape] == extents and len(extents) == 2
    return whole and tensor.dtype in HALVES and tensor.grain * 2 == VECTOR_BYTES


def _runs_along_terms(product: Product) -> bool:
    """Of the loads in the right operand that follow the terms, some do so in their last subscript alone."""
    loads = [one for one in loads_in([product.right]) if product.bound in one.free and len(one.free) > 1]
    return any(all(product.bound not in subscript.free for subscript in one.args[:-1]) for one in loads)


def shape_of(products: Sequence[Product], layout: Layout, domain: Domain, context: Context) -> ContractShape:
    low, high = layout.ends
    sides = [side for one in products for side in (one.left, one.right)]
    blocks = products[0].blocks
    dtype = blocks.dtype if blocks else operand_type(sides)
    in_order = low is const(0) and not layout.selection
    plain_left = in_order and all(_is_plain(one.left, one, layout.rows, dtype) for one in products)
    plain = plain_left and all(_is_plain(one.right, one, layout.columns, dtype) for one in products)
    as_stored = all(side.op == "convert" and side.args[0].dtype == dtype for side in sides)
    small = all((static(count_of(side, domain)) or _SMALL + 1) <= _SMALL for side in (layout.rows, layout.columns))
    known = context.typical(count_of(layout.batch, domain))
    copies = known or (_USUAL_SMALL_COPIES if small else 1)
    if layout.selection:
        copies *= context.typical(layout.selection.groups) or _USUAL_GROUPS
    return ContractShape(
        columns=context.typical(count_of(layout.columns, domain)),
        depth=static(high - low),
        typical_rows=context.typical(rows_of(layout, domain)) if context.program.typical else None,
        dtype=dtype,
        products=len(products),
        plain=plain,
        direct=as_stored if blocks else all(map(is_direct, sides)),
        block=blocks.size if blocks else 0,
        copies=copies,
        copies_known=bool(known),
        packed=0 if blocks else max(shared_span(one.right, one.bound) for one in products),
        packed_bits=max(packed_bits(one.right) for one in products),
        intricate=any(is_intricate(one.right) for one in products),
        stored_left=all(is_direct(one.left) for one in products),
        plain_left=plain_left,
        along_terms=all(_runs_along_terms(one) for one in products),
        grouped=bool(layout.selection),
        reduced=layout.blocks.width if layout.blocks else 0,
    )


def rows_of(layout: Layout, domain: Domain) -> Expr:
    """How many rows share a right operand, or are expected to."""
    count = count_of(layout.rows, domain)
    return crowd(layout.selection, count) if layout.selection else count


def count_of(side: Sequence[Expr], domain: Domain) -> Expr:
    return extent_of({one: domain[one] for one in side})
