"""Loading an operand, and running a product."""

from collections.abc import Sequence
from typing import NamedTuple

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.algebra import apply, convert
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, Dot, Prefetch, axes_of
from deg.compiler.schedules.parts.emit import Context, Emitter, plus, zeroed
from deg.compiler.schedules.parts.factors import Product, is_decoded, shared_span, unrounded
from deg.compiler.schedules.parts.places import Place, Scope


class Side(NamedTuple):
    """Where an operand's rows are in the tile."""

    axis: Axis
    scope: Scope
    first: Expr | None = None
    """If given, the operand is a plain matrix, read from this row on through a TMA descriptor."""
    reads: Scope | None = None
    """Where its operand is read, if that differs."""


class Sum(NamedTuple):
    """What one accumulator holds."""

    product: Product
    left: Side
    right: Side
    name: str = "total"


class Terms(NamedTuple):
    """A run of a product's range, and how a tile takes it."""

    axis: Axis
    dtype: str
    """Of the operands."""
    low: Expr
    length: Expr
    run: int = 0
    """If not 0, each lane sums runs of this many terms for itself, and the lanes are reduced last."""

    @property
    def step(self) -> int:
        return self.axis.size * max(self.run, 1)


def load_operand(code: Emitter, value: Expr, product: Product, side: Side, terms: Terms, first: Expr) -> Expr:
    """One factor of a product at the terms from `first` on, which is 0 past the last."""
    if side.first:
        block = side.first, terms.low + first, side.axis.lane, terms.axis.lane
        return node("tma", terms.dtype, block, value.args[0].attr)
    at = first + terms.axis.lane * max(terms.run, 1)
    inside = const(True) if (static(terms.length) or terms.length.multiple) % terms.step == 0 else at < terms.length
    place = Place(code.named(product.bound.attr, terms.low + at), inside, *product.ends)
    found = zeroed(code.value(value, side.scope | (side.reads or {}) | {product.bound: place}), inside)
    found = (
        node("decoded", "f32", (convert(unrounded(found), "f32"),))
        if is_decoded(value) and shared_span(value, product.bound)
        else found
    )
    return found if terms.run else convert(found, terms.dtype)


def run_products(
    code: Emitter, sums: Sequence[Sum], terms: Terms, span: Expr | None = None, prefetch: Prefetch = Prefetch.NONE
) -> list[Expr]:
    """Takes products over the same terms in one loop. `span` is the host's estimate of their count."""
    zero, lanes = const(0, DTYPES[terms.dtype].computed_in), [terms.axis] if terms.run else []
    axes = [*axes_of(terms.low), *lanes]
    totals = [code.variable(one.name, zero, [one.left.axis, one.right.axis, *axes]) for one in sums]
    with code.loop(f"first_{terms.axis.name}", 0, terms.length, terms.step, span, prefetch) as first:
        multiply(code, totals, sums, terms, first)
    return with_outside(code, sums, [code.reduce("sum", Reducer.SUM, total, lanes) for total in totals])


def multiply(code: Emitter, totals: Sequence[Expr], sums: Sequence[Sum], terms: Terms, first: Expr) -> None:
    """Adds one step's terms to the totals."""
    for offset in range(max(terms.run, 1)):
        for total, (product, *sides, _) in zip(totals, sums, strict=True):
            pairs = zip((product.left, product.right), sides, strict=True)
            left, right = (load_operand(code, value, product, side, terms, first + offset) for value, side in pairs)
            if terms.run:
                code.set(total, plus(total, apply("mul", left, right)))
            else:
                first_side, second_side = (left, right) if sides[0].axis.order < sides[1].axis.order else (right, left)
                code.add(Dot(total, first_side, second_side, const(1.0), terms.axis))


def with_outside(code: Emitter, sums: Sequence[Sum], totals: Sequence[Expr]) -> list[Expr]:
    """Times the factors that were taken out of each sum."""
    return [total * code.value(one.product.outside, one.left.scope) for total, one in zip(totals, sums, strict=True)]


def matrix_note(dtype: str, context: Context, cooperative: bool) -> str:
    """Why a product does or does not run on matrix units."""
    if dtype == "f32":
        return "no matrix units: they need both factors to be values of one 16-bit type; round them with `T(...)`"
    if context.target.is_shader and not cooperative:
        return f"no matrix units: this target offers none for {dtype}"
    return f"matrix units: both factors are {dtype}"
