"""The passes that keep running sums, `argsort` and `cutoff` quick over long ranges, in order."""

from collections.abc import Sequence

from deg.compiler.ir import ordering
from deg.compiler.ir.bounds import Ranges, never_negative
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.program import Store, expressions_of
from deg.compiler.passes.lifting import Lifter
from deg.compiler.passes.running import accumulate
from deg.compiler.passes.selection import select_or_sort
from deg.compiler.passes.sieve import sieve_cutoffs
from deg.compiler.schedules.parts.emit import Context


def lift_orders(stores: Sequence[Store], context: Context) -> list[Store]:
    heavy = list(walk(expressions_of(stores), lambda one: one.heavy))
    if any(map(ordering.is_running, heavy)):
        stores = accumulate(stores, context)
    if any(one.op == "terms" for one in heavy):
        stores = Lifter(context).rewrite(stores, _without_absent_inputs, lambda one: bool(one.args))
        stores = sieve_cutoffs(select_or_sort(stores, context), context)
    return list(stores)


def _without_absent_inputs(value: Expr, ranges: Ranges) -> Expr:
    """An option that a call leaves out is a constant, so a choice by it may drop an order before that gets passes."""
    if value.op != "load" or value.attr.fill is None:
        return value
    axes = zip(value.args, value.attr.shape, strict=True)
    inside = all(never_negative(at, ranges) and never_negative(extent - 1 - at, ranges) for at, extent in axes)
    return value.attr.fill if inside else value
