"""Keeps what is known of ranges true when a reduction's index hides an outer one of the same name."""

from deg.compiler.dtypes import I32_MAX, I32_MIN
from deg.compiler.ir.bounds import Ranges, host_limit, never_negative
from deg.compiler.ir.expr import Expr, const


def inside(ranges: Ranges, bound: Expr, low: Expr, high: Expr) -> dict[Expr, tuple[Expr, Expr]]:
    """The ranges within a reduction, its own last. An end that names the hidden index gives way to a looser one."""

    def loosened(low: Expr, high: Expr) -> tuple[Expr, Expr]:
        if bound in low.free:
            low = const(0 if never_negative(low, ranges) else I32_MIN)
        return low, (host_limit(high, ranges) or const(I32_MAX)) if bound in high.free else high

    return {one: loosened(*ends) for one, ends in ranges.items() if one is not bound} | {bound: loosened(low, high)}
