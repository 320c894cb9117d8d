"""Moves a filter such as `n >= first[b]` into the start of its range.

The order of a sum counts from that start, so padding on the left, or other sequences before, then change no bit.
"""

import dataclasses
import math

from deg.compiler.dtypes import FLOATS
from deg.compiler.ir import ordering
from deg.compiler.ir.algebra import Rewriter, conjuncts, maximum
from deg.compiler.ir.expr import BINDERS, Expr, const, node, static, walk
from deg.compiler.ir.program import Program, map_body


def narrow_ranges(program: Program) -> Program:
    def change(value: Expr) -> Expr:
        if value.op not in BINDERS:
            return value
        low = value.args[0]
        for test in filters_of(value):
            if (start := start_in(test, value.attr[1])) and (value.op == "segment" or _may_move(start)):
                low = maximum(low, start)
        return node(value.op, value.dtype, (low, *value.args[1:]), value.attr)

    return dataclasses.replace(program, body=map_body(program.body, Rewriter(change, lambda one: one.heavy)))


def filters_of(binder: Expr) -> list[Expr]:
    """The tests that a term must pass to count, where the order of the terms matters."""
    if ordering.kind_of(binder) == ordering.CUTOFF:
        return conjuncts(ordering.weighted(binder).kept) if ordering.adds_floats(binder) else []
    absent = -math.inf if binder.op == "segment" else 0 if binder.attr[0] == "sum" else None
    term, tests = binder.args[2], []
    while absent is not None and term.op == "select" and term.dtype in FLOATS:
        test, then, otherwise = term.args
        if absent not in (static(then), static(otherwise)):
            break
        test, term = (test, then) if static(otherwise) == absent else (~test, otherwise)
        tests += conjuncts(test)
    return tests


def start_in(test: Expr, bound: Expr) -> Expr | None:
    """The least value of `bound` that passes a test, if it is `n >= start`, `n > last` or `n - start >= 0`."""
    match test:
        case Expr("not", (Expr("lt", (index, start)),)) if index is bound and bound not in start.free:
            return start
        case Expr("lt", (last, index)) if index is bound and bound not in last.free:
            return last + 1
        case Expr("not", (Expr("lt", (distance, zero)),)) if zero is const(0) and bound not in (bound - distance).free:
            return bound - distance
    return None


def _may_move(start: Expr) -> bool:
    """A sum that starts at a bare index, as a suffix sum does, is quicker with all its rows in step."""
    return start.op != "index" and any(one.op in ("load", "size", "scalar", "mul") for one in walk([start]))
