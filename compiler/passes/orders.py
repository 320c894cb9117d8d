"""The passes that keep running sums, `argsort` and `cutoff` quick over long ranges, in order."""

from collections.abc import Sequence

from deg.compiler.dtypes import FLOATS
from deg.compiler.ir import ordering
from deg.compiler.ir.bounds import Ranges, never_negative
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.program import Store, expressions_of
from deg.compiler.passes.lifting import Lifter, anonymous, box_of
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
        stores = sieve_cutoffs(select_or_sort(_keys_summed_once(stores, context), context), context)
    return list(stores)


def _keys_summed_once(stores: Sequence[Store], context: Context) -> list[Store]:
    """A key must equal itself wherever it is compared with its cutoff, but two passes may add in different orders.

    So each sum in such a key, as a softmax has, is stored once for all of its uses.
    """

    def indices(value: Expr) -> list[Expr]:
        return [one for one in walk([value], lambda one: bool(one.free)) if one in value.free]

    def rounds(value: Expr) -> bool:
        return value.op == "attend" or (ordering.kind_of(value) == "sum" and value.dtype in FLOATS)

    def lift(value: Expr, ranges: Ranges) -> Expr:
        if (box := box_of(value.free, ranges)) is None:
            return value
        return lifter.lift("in_key", value, {one: box[one] for one in indices(value)})

    heavy = walk(expressions_of(stores), lambda one: one.heavy)
    keys = [ordering.weighted(one).key for one in heavy if ordering.kind_of(one) == ordering.CUTOFF]
    if not (sums := {anonymous(one, indices(one)) for one in walk(keys, lambda one: one.heavy) if rounds(one)}):
        return list(stores)
    lifter = Lifter(context)
    return lifter.rewrite(stores, lift, chosen=lambda one: rounds(one) and anonymous(one, indices(one)) in sums)


def _without_absent_inputs(value: Expr, ranges: Ranges) -> Expr:
    """An option that a call leaves out is a constant, so a choice by it may drop an order before that gets passes."""
    if value.op != "load" or value.attr.fill is None:
        return value
    axes = zip(value.args, value.attr.shape, strict=True)
    inside = all(never_negative(at, ranges) and never_negative(extent - 1 - at, ranges) for at, extent in axes)
    return value.attr.fill if inside else value
