"""Reasons about subscripts in the index IR: which are surely in range, and how far a range can reach."""

import itertools
from collections.abc import Mapping
from functools import cache, reduce

from deg.compiler.dtypes import I32_MIN
from deg.compiler.ir import host
from deg.compiler.ir.algebra import Terms, maximum, minimum, product, terms
from deg.compiler.ir.expr import Expr, const, static, walk
from deg.compiler.ir.program import loads_in

Ranges = Mapping[Expr, tuple[Expr, Expr]]
"""For each index, its low end and its (exclusive) high end."""

_BOUNDED = ("min", "max", "select", "add", "sub")
_LOOSE = 2**15  # a constant bound above this, such as the reach of a binary search, says little of a length


def never_negative(value: Expr, ranges: Ranges) -> bool:
    """Proves `value >= 0` of the true integer, before any wrapping."""
    return _prove(*terms(value), ranges, effort=8)


def _prove(found: Terms, constant: int, ranges: Ranges, effort: int) -> bool:
    """Puts a bound in the place of one term after another, inner indices first."""
    if constant + sum(factor * (term.low if factor > 0 else term.high) for term, factor in found.items()) >= 0:
        return True
    for term in sorted(found, key=lambda one: -list(ranges).index(one) if one in ranges else 1) if effort else []:
        factor, outcomes = found[term], []
        quantifier, ends = _ends(term, factor > 0, ranges)
        for inside, more in map(terms, ends):
            total = {one: times for one, times in found.items() if one is not term}
            total |= {one: total.get(one, 0) + times * factor for one, times in inside.items()}
            rest = {one: times for one, times in total.items() if times}
            outcomes.append(_prove(rest, constant + more * factor, ranges, effort - 1))
        if outcomes:
            return quantifier(outcomes)
    return False


def _exact(bound: Expr, lower: bool) -> Expr:
    """A sum of data, or a large multiple of an index, may have wrapped, so only its numeric bound can be trusted."""
    if bound.op not in ("add", "sub", "mul"):
        return bound
    large = any(
        term.free and (term.op != "index" or factor > 64 or factor < -(2**13))
        for term, factor in terms(bound)[0].items()
    )
    inexact = large or any(one.op in ("load", "scalar") for one in walk([bound]))
    return const(bound.low if lower else bound.high) if inexact else bound


def _below(end: Expr) -> Expr:
    return const(max(end.attr - 1, I32_MIN)) if end.op == "const" else end - 1


def _ends(term: Expr, lower: bool, ranges: Ranges) -> tuple:
    """Lower or upper bounds of a term, and whether `all` of them must do or `any`."""
    match term.op, term.args:
        case "index", _ if term in ranges:
            return any, [_exact(ranges[term][0], True) if lower else _below(_exact(ranges[term][1], False))]
        case "min" | "max", ends:
            return any if (term.op == "max") == lower else all, [_exact(end, lower) for end in ends]
        case "select", (_, *ends):
            return all, [_exact(end, lower) for end in ends]
        case "floordiv" | "quot", (dividend, divisor) if (static(divisor) or 0) > 0 and dividend in ranges:
            low, high = ranges[dividend]
            return any, [const((low.low if lower else high.high - 1) // divisor.attr)]
    return any, []


def host_limit(value: Expr, ranges: Ranges) -> Expr | None:
    """An upper bound that the host can work out, if there is one."""

    @cache
    def limit_of(value: Expr) -> Expr | None:
        if host.is_host(value):
            return value
        if value in ranges:
            limit = limit_of(ranges[value][1])
            return limit and limit - 1
        limits = [limit_of(arg) for arg in value.args[-2:]] if value.op in _BOUNDED else []
        match value.op, limits:
            case "min", [a, b]:
                return minimum(a, b) if a and b else a or b
            case "max" | "select", [Expr() as a, Expr() as b]:
                return maximum(a, b)
            case "add", [Expr() as a, Expr() as b]:
                return a + b
            case "sub", [Expr() as a, _] if host.is_host(value.args[1]):
                return a - value.args[1]
            case "sub", [Expr() as a, _] if never_negative(value.args[1], ranges):
                return a
        return None

    return limit_of(value)


def most_terms(low: Expr, high: Expr, ranges: Ranges) -> Expr | None:
    """A proved bound on the length of a range, as the host sees it."""
    if host.is_host(high - low):
        return high - low
    if never_negative(low, ranges) and (limit := host_limit(high, ranges)):
        return limit
    lengths = (host_limit(end - start, ranges) for end in _sides(high, "min") for start in _sides(low, "max"))
    return next(filter(None, lengths), None)


def _sides(value: Expr, op: str) -> list[Expr]:
    """The first few operands of a nest of `min` or of `max`."""
    return list(itertools.islice((one for one in walk([value], lambda one: one.op == op) if one.op != op), 4))


def capacity(binder: Expr, ranges: Ranges) -> Expr | None:
    """About the most terms that a reduction or segment can have, as the host sees it.

    Where no useful bound is proved, it is the longest axis that the index runs along. A range can be longer than
    that, so this may size work, but must neither cut the range short nor decide the order of its terms.
    """
    bound, (low, high) = binder.attr[1], binder.args[:2]
    proved = most_terms(low, high, ranges)
    if proved and (proved is high - low or proved.low <= _LOOSE):
        return proved
    # Where the same axis is read from several starts, the keys may come from several tensors in turn.
    longest: dict[Expr, Expr] = {}
    for load in loads_in(binder.args[2:]):
        for subscript, extent in zip(load.args, load.attr.shape, strict=True):
            for term in terms(subscript)[0]:
                if term.op == "floordiv" and bound in term.args[0].free and host.is_host(term.args[1]):
                    start, reach = term.args[0], product([extent, term.args[1]])
                elif term is bound:
                    start, reach = subscript, extent
                else:
                    continue
                longest[start] = maximum(longest.get(start, reach), reach)
    guess = reduce(lambda a, b: a + b, dict.fromkeys(longest.values())) if longest else None
    if guess:
        return minimum(proved, guess) if proved else guess
    # A loose bound on ends that come from tensors is no estimate at all. One on ends made of indices is reached.
    return None if loads_in([low, high]) else proved
