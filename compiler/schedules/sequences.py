"""Decides which segments of an `attend` are stretches of one sequence, whose keys are then counted through them.

A segment continues the one before it, unless that would make a row's bits follow its padding, or stop queries from
sharing keys. `parts/seams.py` does the counting.
"""

import dataclasses
from functools import reduce

from deg.compiler.ir import host
from deg.compiler.ir.algebra import minimum, terms
from deg.compiler.ir.bounds import Ranges, never_negative
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.passes.filters import filters_of, start_in
from deg.compiler.schedules.attention_form import Attention, Segment
from deg.compiler.schedules.parts.places import ranges_of

MOST_JOINED = 4  # the code of a sequence's seams grows with the square of its segments


class _Apart(Exception):
    """Why a segment begins a sequence of its own."""


def joined(attention: Attention, notes: list[str]) -> Attention:
    found = attention.ranged[:1]
    for number, later in enumerate(attention.ranged[1:], 2):
        try:
            last = found[-1] = _continued(found[-1], later, ranges_of(attention.rows))
        except _Apart as reason:
            found.append(later)
            notes.append(f"range {number} of the attend begins a sequence, so a key moved there moves bits: {reason}")
        else:
            found.append(dataclasses.replace(later, before=(*last.before, last)))
            notes.append(f"range {number} of the attend continues the sequence of the one before it")
    return dataclasses.replace(attention, segments=(*found, *(one for one in attention.segments if one.is_single)))


def _continued(last: Segment, later: Segment, ranges: Ranges) -> Segment:
    """`last`, with its end."""
    if len(last.before) + 2 > MOST_JOINED:
        raise _Apart(f"a sequence has at most {MOST_JOINED} segments")
    if not never_negative(later.low - later.origin, ranges):
        raise _Apart("nothing clamps its window")
    filters = [test for test in filters_of(last.node) if last.key in test.free and not start_in(test, last.key)]
    ends = [*_sides(last.high), *(side for test in filters for side in _sides(_end_in(test, last.key)))]
    fixed = [one for one in ends if _stays(one, last, later)]
    end = reduce(minimum, fixed) if fixed else None
    # An end at the query does no harm if the next segment's keys all lie beyond the query.
    lengths = [high - later.origin for high in _sides(later.high)]
    if end is None or not all(
        any(never_negative(one - end - length, ranges) for length in lengths) for one in ends if one not in fixed
    ):
        raise _Apart("the range before it ends elsewhere for each query that shares its keys")
    last = dataclasses.replace(last, end=end)
    if not all(one.end and _stays(one.end - one.origin, one, later) for one in (*last.before, last)):
        raise _Apart("the keys before it differ in number among the queries that share its keys")
    hidden = any(_end_in(test, last.key) is None for test in filters) and (end - last.origin).op != "const"
    if hidden or (_has_bias(last) and all(_is_room(one - last.origin) for one in fixed)):
        raise _Apart("a mask may hide padding at the end of the range before it")
    return last


def _sides(end: Expr | None) -> list[Expr]:
    return [one for one in walk([end] if end else [], lambda one: one.op == "min") if one.op != "min"]


def _end_in(test: Expr, key: Expr) -> Expr | None:
    """The first key that fails a test, if it is `n < end` or `n <= last`."""
    match test:
        case Expr("lt", (index, end)) if index is key and key not in end.free:
            return end
        case Expr("not", (Expr("lt", (last, index)),)) if index is key and key not in last.free:
            return last + 1
    return None


def _stays(value: Expr, earlier: Segment, later: Segment) -> bool:
    """Whether rows that share the later segment's keys can be taken to agree in a value of the earlier one.

    An index that picks those keys through a tensor may count sequences or tokens, so there only a position is refused.
    """
    picking = frozenset().union(*[one.free for one in (*later.selectors, later.origin)]) - earlier.own

    def is_position(part: Expr) -> bool:
        """As `pos[s] + 1` and `pos[s] - window` are."""
        found, constant = terms(part)
        return bool(constant) or any(factor < 0 and host.is_host(term) for term, factor in found.items())

    sums = [one for one in walk([value], lambda one: one.op != "load") if one.op in ("add", "sub")]
    return value.free <= later.own | picking and not any(is_position(one) for one in sums if one.free - later.own)


def _has_bias(segment: Segment) -> bool:
    """Whether a score reads or tests anything of a key, beside its products and its filters."""
    tests = {part for test in filters_of(segment.node) for part in (test, ~test)}
    parts = walk([segment.score], lambda one: one.op != "reduce" and one not in tests)
    return any(one.op in ("load", "lt", "eq") and segment.key in one.free and one not in tests for one in parts)


def _is_room(length: Expr) -> bool:
    """Whether it follows a size that is known only at run time, which padding may grow."""
    return any(one.op == "size" for one in host.inputs([length]))
