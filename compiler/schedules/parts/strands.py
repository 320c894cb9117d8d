"""A product whose terms are dealt out among *strands*. Each is summed in order, and they are added up from the left.

With few rows the strands are taken side by side, on threads of their own, and with many in turn. The bits are the same.
"""

from collections.abc import Sequence

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.algebra import equal
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.tile import Every, Prefetch
from deg.compiler.schedules.parts.emit import Emitter
from deg.compiler.schedules.parts.products import Sum, Terms, multiply, with_outside
from deg.compiler.schedules.tiles import Strands


def run_strands(code: Emitter, sums: Sequence[Sum], terms: Terms, strands: Strands, prefetch: Prefetch) -> list[Expr]:
    """The strands must have whole runs, and whole steps of the tile."""
    take = _side_by_side if strands.axis else _in_turn
    return with_outside(code, sums, take(code, sums, terms, strands, prefetch))


def _first(terms: Terms, strands: Strands, strand: Expr, done: Expr) -> Expr:
    """What a lane adds its number to, to find its term in the step that follows so many of a strand's."""
    contiguous = static(terms.length) == strands.run * strands.count
    runs = 0 if contiguous else done // strands.run + terms.axis.lane // strands.run
    return done + (strand + runs * (strands.count - 1)) * strands.run


def _side_by_side(code: Emitter, sums: Sequence[Sum], terms: Terms, strands: Strands, prefetch: Prefetch) -> list[Expr]:
    axis = strands.axis
    assert axis
    zero = const(0, DTYPES[terms.dtype].computed_in)
    totals = [code.variable(one.name, zero, [one.left.axis, one.right.axis, axis]) for one in sums]
    step = terms.run or terms.axis.size
    with code.loop("done", 0, terms.length // strands.count, step, prefetch=prefetch) as done:
        multiply(
            code, totals, sums, terms, done * strands.count if terms.run else _first(terms, strands, axis.lane, done)
        )
    return [code.sum_in_turn("sum", total) for total in totals]


def _in_turn(code: Emitter, sums: Sequence[Sum], terms: Terms, strands: Strands, prefetch: Prefetch) -> list[Expr]:
    """One loop takes them all, so that its loads run on from one strand into the next."""
    zero, each = const(0, DTYPES[terms.dtype].computed_in), terms.length // strands.count
    wholes, totals = (
        [code.variable(name or one.name, zero, [one.left.axis, one.right.axis]) for one in sums] for name in ("sum", "")
    )
    with code.loop("done", 0, terms.length, terms.step, prefetch=prefetch) as done:
        contiguous = static(each) == strands.run
        multiply(code, totals, sums, terms, done if contiguous else _first(terms, strands, done // each, done % each))
        with code.block(Every(equal((done + terms.step) % each, 0), each.attr)):
            for whole, total in zip(wholes, totals, strict=True):
                code.set(whole, whole + total)
                code.set(total, zero)
    return wholes
