"""The index IR's nodes that bind an index: reductions, and `attend` with its segments."""

import math
from collections.abc import Iterable, Sequence
from enum import StrEnum

from deg.compiler.dtypes import FLOATS, I32_MAX, I32_MIN
from deg.compiler.ir.algebra import apply, select
from deg.compiler.ir.expr import Expr, const, fresh_index, node

_IN_TURN = ".turn"


class Reducer(StrEnum):
    SUM = "sum"
    MAX = "max"
    MIN = "min"


def identity(kind: str, dtype: str) -> Expr:
    """The result of a sum, max or min over nothing."""
    far = {"max": -math.inf, "min": math.inf} if dtype in FLOATS else {"max": I32_MIN, "min": I32_MAX}
    return const(far.get(kind, 0), dtype)


def combine(kind: str, a: Expr, b: Expr) -> Expr:
    return apply("add" if kind == "sum" else kind, a, b)


def reduction(kind: str, bound: Expr, low: Expr, high: Expr, body: Expr) -> Expr:
    return node("reduce", body.dtype, (low, high, body), (kind, bound))


def in_turn(name: str, taken: Iterable[Expr]) -> Expr:
    """An index for a reduction whose terms one thread takes from first to last, so that it has one order anywhere."""
    return fresh_index(name + _IN_TURN, taken)


def is_in_turn(value: Expr) -> bool:
    return value.attr[1].attr.rstrip("'").endswith(_IN_TURN)


def segment(bound: Expr, low: Expr, high: Expr, score: Expr, value: Expr) -> Expr:
    return node("segment", value.dtype, (low, high, score, value), ("attend", bound))


def attend(log2_base: Expr, segments: Sequence[Expr]) -> Expr:
    """A score's weight is `2 ** (score * log2_base)`, where `log2_base` is positive."""
    return node("attend", segments[0].dtype, (log2_base, *segments), "value")


def log_sum_exp(attention: Expr) -> Expr:
    """The log-sum-exp of an attend's scores."""
    log2_base, *segments = attention.args
    bare = [node("segment", part.dtype, (*part.args[:3], const(0, part.dtype)), part.attr) for part in segments]
    return node("attend", attention.dtype, (log2_base, *bare), "lse")


Clause = tuple[Expr, Expr, Expr]
"""An index, and the low and high end of its range."""


def softmax_mean(log2_base: Expr, parts: Sequence[tuple[Sequence[Clause], Expr, Expr]]) -> tuple[Expr, Expr]:
    """An attend and its log-sum-exp as plain reductions. A part is the clauses, score and value of a segment."""

    def over_all(kind: str, bodies: Iterable[Expr]) -> Expr:
        total = identity(kind, "f32")
        for (clauses, _, _), body in zip(parts, bodies, strict=True):
            for bound, low, high in reversed(clauses):
                body = reduction(kind, bound, low, high, body)
            total = combine(kind, total, body)
        return total

    top = over_all("max", [score for _, score, _ in parts])
    present = [score > -math.inf for _, score, _ in parts]
    weights = [apply("exp2", (score - top) * log2_base) for _, score, _ in parts]
    mass = over_all("sum", [select(there, weight, 0) for there, weight in zip(present, weights, strict=True)])
    weighted = [select(there, weight * part[2], 0) for there, weight, part in zip(present, weights, parts, strict=True)]
    return normalise(top, mass, over_all("sum", weighted), log2_base)


def normalise(top: Expr, mass: Expr, total: Expr, log2_base: Expr) -> tuple[Expr, Expr]:
    """The mean and the log-sum-exp, from the top score, the sum of weights and the weighted sum."""
    some = top > -math.inf
    safe = select(some, mass, 1)
    lse = select(some, top + apply("quick_div", apply("log2", safe), log2_base), -math.inf)
    return total * apply("quick_div", 1, safe), lse


def expand_attend(attention: Expr) -> Expr:
    parts = []
    for part in attention.args[1:]:
        low, high, score, value = part.args
        single = part.attr[1] not in score.free | value.free and (high - low) is const(1)
        parts.append(([] if single else [(part.attr[1], low, high)], score, value))
    return softmax_mean(attention.args[0], parts)[attention.attr == "lse"]
