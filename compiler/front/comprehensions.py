"""Builds reductions and `attend` from their translated clauses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from deg.compiler.front.functions import number, real
from deg.compiler.front.substitution import Substitutions
from deg.compiler.ir import host, reductions
from deg.compiler.ir.algebra import all_of, apply, conjuncts, convert, equal, maximum, product, select
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.program import Store
from deg.compiler.ir.reductions import Clause

_LARGEST_BASE = 3.4e38
_FLAT = 1e-30  # the log of a base of 1: every score then weighs 1, and yet -inf times it is not NaN


@dataclass(frozen=True)
class Comprehension:
    clauses: list[Clause]
    kept: Expr
    """All of its filters."""
    bodies: list[Expr]


def reduction(name: str, terms: Comprehension, substitutions: Substitutions) -> Expr:
    kind, (body,) = "sum" if name == "mean" else name, terms.bodies

    def over_clauses(value: Expr) -> Expr:
        value = select(terms.kept, value, reductions.identity(kind, value.dtype))
        nest, (value,) = _flatten(terms.clauses, [value], substitutions)
        for bound, low, high in reversed(nest):
            value = reductions.reduction(kind, bound, low, high, value)
        return value

    if name != "mean":
        return over_clauses(number(body))
    if terms.kept is const(True) and _rectangular(terms.clauses):
        count = product(maximum(high, low) - low for _, low, high in terms.clauses)
    else:
        count = over_clauses(const(1))
    return apply("div", over_clauses(real(body)), maximum(count, 1))


def attend(
    base: Expr, segments: Sequence[Comprehension], once: Expr, substitutions: Substitutions
) -> tuple[Expr, Expr]:
    """The weighted mean and the log-sum-exp. `once` is an unused index, for a segment that has none.

    The IR takes the highest score to weigh most. Below a base of 1 the lowest does, so the scores are negated.
    """
    wide = any(one.dtype == "f64" for one in (base, *(body for segment in segments for body in segment.bodies)))
    dtype, falling, parts = "f64" if wide else "f32", base < 1, []
    for segment in segments:
        score, value = (convert(body, dtype) for body in segment.bodies)
        score = select(segment.kept, _negated_if(falling, score), -math.inf)
        clauses, (score, value) = _flatten(segment.clauses, [score, value], substitutions)
        parts.append((clauses, score, value))
    if wide or any(len(clauses) > 1 for clauses, _, _ in parts):
        mean, log_sum = reductions.softmax_mean(log2_of(convert(base, dtype)), parts)
    else:
        single = [(once, const(0), const(1))]
        nodes = [reductions.segment(*(clauses or single)[0], *rest) for clauses, *rest in parts]
        mean = reductions.attend(log2_of(base), nodes)
        log_sum = reductions.log_sum_exp(mean)
    return mean, _negated_if(falling, log_sum)


def log2_of(base: Expr) -> Expr:
    """The base as the IR has it."""
    return select(equal(base, 1), _FLAT, apply("abs", apply("log2", base)))


def unlikely_tests(base: Expr) -> list[Expr]:
    """Those that only a base of 1 or less needs."""
    return [test for test in (base < 1, equal(base, 1)) if test.op != "const"]


def is_base(base: Expr) -> Expr:
    return (base > 0) & (base < _LARGEST_BASE)


def scalar_tests(guard: Expr) -> Expr:
    """The part of a guard that the host can work out."""
    return all_of(test for test in conjuncts(guard) if host.is_host(test))


def when_used(base: Expr, stores: Sequence[Store]) -> Expr:
    """A test on the host that fails only if no store needs an `attend` in this base, as under `if base > 0`."""
    done = {log2_of(convert(base, dtype)): const(True) for dtype in ("f32", "f64")}

    def any_of(tests: Sequence[Expr]) -> Expr:
        return reduce(lambda a, b: a | b, dict.fromkeys(tests), const(False))

    def visit(value: Expr) -> Expr:
        if value not in done:
            tests = [visit(arg) for arg in value.args]
            if value.op == "select" and tests[1] is not tests[2] and host.is_host(value.args[0]):
                tests[1:] = [select(value.args[0], *tests[1:])]
            done[value] = any_of(tests)
        return done[value]

    used = {store: any_of([visit(part) for part in store.expressions]) for store in stores}
    return any_of([test & scalar_tests(store.guard) for store, test in used.items() if test is not const(False)])


def _negated_if(condition: Expr, score: Expr) -> Expr:
    """`-inf` stands for an absent score in any base."""
    return select(condition & (score > -math.inf), -score, score)


def _rectangular(clauses: Sequence[Clause]) -> bool:
    bound = {clause[0] for clause in clauses}
    return all(bound.isdisjoint(low.free | high.free) for _, low, high in clauses)


def _flatten(
    clauses: list[Clause], bodies: list[Expr], substitutions: Substitutions
) -> tuple[list[Clause], list[Expr]]:
    """Joins nested clauses over fixed extents into one, which lanes and matrix units can then run along."""
    while len(clauses) > 1:
        (outer, low, high), (inner, start, width) = clauses[-2:]
        if low is not const(0) or start is not const(0) or width.op != "const" or width.attr < 1 or high.low < 0:
            break
        changes = {outer: outer // width, inner: outer % width}
        clauses = [*clauses[:-2], (outer, low, high * width)]
        bodies = [substitutions.apply(body, changes) for body in bodies]
    return clauses, bodies
