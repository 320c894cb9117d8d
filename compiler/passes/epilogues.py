"""Reduces a wide product's columns in its own epilogue, so that its results never reach memory.

A reduction over the columns becomes one over blocks, and each block is one tile wide. The block follows the spec and
the device alone. A softmax's `sum(exp(a - top))` would need a second pass through the product, since `top` comes from
the first. So each block counts from its own greatest `a`, and is rescaled afterwards, as in `attend`.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from deg.compiler.ir import host
from deg.compiler.ir.algebra import apply, ceil_div, maximum, minimum, replace, select
from deg.compiler.ir.bounds import Ranges
from deg.compiler.ir.expr import Expr, const, walk
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Domain, Store, Tensor, expressions_of, loads_in
from deg.compiler.ir.reductions import Reducer, reduction
from deg.compiler.passes.fission import domain_of, key_of
from deg.compiler.passes.lifting import Lifter
from deg.compiler.schedules import contract_form
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import flat_product, multiply
from deg.compiler.schedules.parts.scaled_blocks import take_out_scales

_WIDE = 16384  # columns; with fewer, tiles of one width leave a large GPU part idle on a few rows
_WIDE_SOFTMAX = 1024  # whose scores would otherwise be read twice
_FEW_ROWS = 64  # if no more are typical, the results are small, and the tiles for few rows are quicker


class _NeededTwice(Exception):
    """A reduction needs another's result in each term, so the product is better kept in memory."""


@dataclass
class _Wide:
    """A product, with the reductions that its epilogue takes."""

    product: Expr
    rows: Domain
    column: Expr
    extent: Expr
    block: Expr
    width: int
    partials: dict[Expr, Tensor] = field(default_factory=dict)
    rescales: bool = False

    @property
    def blocks(self) -> Expr:
        return ceil_div(maximum(self.extent, 0), self.width)

    def in_block(self, kind: str, term: Expr) -> Expr:
        first = self.block * self.width
        return reduction(kind, self.column, first, minimum(first + self.width, self.extent), term)

    def waits(self, value: Expr) -> bool:
        return any(load.attr in self.partials.values() for load in loads_in([value]))


def reduce_in_epilogues(stores: Sequence[Store], context: Context) -> list[Store]:
    finder = _Finder(context)
    try:
        finder.rewrite(stores, finder.rule, lambda one: one.heavy and one.op != "attend")
    except _NeededTwice:
        return list(stores)
    if not any(one.rescales or (context.typical(one.extent) or 0) >= _WIDE for one in finder.products.values()):
        return list(stores)
    taken = [_tensors_in(one.product) for one in finder.products.values()]
    rest = [store for store in finder.stores if not any(map(contract_form.is_block, store.domain))]
    for one in walk(expressions_of(rest), lambda one: one.heavy):
        anywhere = dict.fromkeys(one.free, const(LARGEST_SIZE))
        if one.op == "reduce" and _tensors_in(one) in taken and contract_form.match(one, anywhere):
            return list(stores)
    context.notes.append("a product's columns are reduced in its epilogue, so its results take no memory")
    return finder.stores


def _tensors_in(value: Expr) -> set[Tensor]:
    return {load.attr for load in loads_in([value])}


class _Finder(Lifter):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.products: dict[Hashable, _Wide] = {}

    def rule(self, value: Expr, ranges: Ranges) -> Expr:
        rows = domain_of(value, ranges) if self.is_wide(value) else None
        wide = self.product_in(value, rows) if rows else None
        return self.in_blocks(value, rows, wide) if rows and wide else value

    def is_wide(self, value: Expr) -> bool:
        if value.op != "reduce" or value.attr[0] not in tuple(Reducer) or value.dtype not in ("f32", "i32"):
            return False
        low, high = value.args[:2]
        return low is const(0) and host.is_host(high) and (self.context.typical(high) or 0) >= _WIDE_SOFTMAX

    def product_in(self, value: Expr, rows: Domain) -> _Wide | None:
        column, extent = value.attr[1], value.args[1]
        whole = rows | {column: extent}
        if column in rows or not (found := contract_form.match_columns(value, whole)):
            return None
        layout, product = found
        shape = contract_form.shape_of([product], layout, whole, self.context)
        scaled = take_out_scales([product], layout.columns, self.context.target)[0].blocks
        if scaled or (shape.typical_rows or math.inf) <= _FEW_ROWS:
            return None
        key = key_of(product.reduction, whole)
        block = contract_form.block_index(column, len(self.products))
        width = self.context.tiler.reduced_columns(shape)
        return self.products.setdefault(key, _Wide(product.reduction, rows, column, extent, block, width))

    def in_blocks(self, value: Expr, rows: Domain, wide: _Wide) -> Expr:
        kind, column = value.attr
        term = replace(value.args[2], dict(zip([*rows, column], [*wide.rows, wide.column], strict=True)))
        each = self.rescaled(kind, term, wide) if wide.waits(term) else self.partial(kind, term, wide)
        total = reduction(kind, wide.block, const(0), wide.blocks, each)
        return replace(total, dict(zip(wide.rows, rows, strict=True)))

    def partial(self, kind: str, term: Expr, wide: _Wide) -> Expr:
        """A block's result."""
        value, domain = wide.in_block(kind, term), wide.rows | {wide.block: wide.blocks}
        if value not in wide.partials:
            extents = [maximum(extent, 0) for extent in domain.values()]
            wide.partials[value] = tensor = self.context.new_scratch(f"block_{kind}", value.dtype, extents)
            # It goes beside the product's other stores if it can, since only neighbours share a pass.
            needs = {*wide.partials.values(), *_tensors_in(value)}
            after = max((place + 1 for place, one in enumerate(self.stores) if one.tensor in needs), default=0)
            self.stores.insert(after, Store(tensor, tuple(domain), value, domain, text=f"the {kind} of some columns"))
        return wide.partials[value].read(tuple(domain))

    def rescaled(self, kind: str, term: Expr, wide: _Wide) -> Expr:
        """A block's share of `sum(exp(a - top) * others)`."""
        factors = flat_product(term) if kind == "sum" and term.dtype == "f32" else []
        match [one for one in factors if wide.waits(one)]:
            case [Expr(op="exp" | "exp2" as power, args=(Expr(op="sub", args=(score, top)),)) as weight] if (
                wide.column not in top.free and not wide.waits(score)
            ):
                wide.rescales = True
                others = multiply(one for one in factors if one is not weight)
                peak = wide.in_block("max", score)
                scale = apply(power, self.partial("max", score, wide) - top)
                own = apply(power, score - select(peak > -math.inf, peak, 0))
                return self.partial("sum", own * others, wide) * scale
        raise _NeededTwice
