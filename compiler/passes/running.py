"""Gives a running sum, max or min linear time.

The terms are added up in blocks, those totals in larger blocks, and so on. A result is the whole blocks before it, the
largest first, and then the terms of its own block. Every block counts from the start of the range and is taken in
turn, so a result's bits depend on nothing that follows it, the length included.
"""

from collections.abc import Callable, Sequence
from functools import partial

from deg.compiler.ir import ordering
from deg.compiler.ir.algebra import maximum, minimum, replace, select
from deg.compiler.ir.bounds import Ranges, capacity, most_terms, never_negative
from deg.compiler.ir.expr import Expr, const, fresh_index
from deg.compiler.ir.program import Domain, Store, loads_in
from deg.compiler.ir.reductions import combine, identity, in_turn, reduction
from deg.compiler.passes.lifting import Lifter, box_of, is_costly
from deg.compiler.schedules.parts.emit import UNROLLED, Context

_FAN = 32  # totals in a larger block
_LEVELS = 5  # of totals. The last has at most 256, however long the range is.
_SHORT = 64  # terms, up to which each result adds up the blocks for itself

Entry = Callable[[Expr], Expr]
"""The term or total at a place."""


def accumulate(stores: Sequence[Store], context: Context) -> list[Store]:
    lifter = Lifter(context)
    return lifter.rewrite(stores, partial(_in_blocks, lifter))


def _in_blocks(lifter: Lifter, value: Expr, ranges: Ranges) -> Expr:
    if not ordering.is_running(value):
        return value
    (kind, bound), (low, high, body) = value.attr, value.args
    rows, length = box_of(low.free | (body.free - {bound}), ranges), most_terms(low, high, ranges)
    if rows is None or length is None:
        return value
    if loads_in([low, high]) and length is not capacity(value, ranges):  # a loose bound, which the ends seldom reach
        return value
    place = fresh_index("block", [*ranges, bound])
    within = in_turn(bound.attr, [*ranges, bound])
    name = lifter.context.program.labels.get(value, f"running_{kind}")
    first_access = next((load.args for load in loads_in([body]) if bound in load.free), ())
    inner = {one for at in first_access[-1:] if bound not in at.free for one in at.free}

    def table(entry: Entry, count: Expr) -> Entry:
        """Indices that run along memory in the terms do so here too."""
        domain: Domain = dict(sorted((rows | {place: count}).items(), key=lambda item: item[0] in inner))
        load = lifter.lift(name, entry(place), domain)
        return lambda at: replace(load, {place: at})

    def total(entry: Entry, first: Expr, count: Expr | int) -> Expr:
        return reduction(kind, within, const(0), const(0) + count, entry(first + within))

    def term(at: Expr) -> Expr:
        return replace(body, {bound: low + at})

    terms = table(term, length) if is_costly(body, bound) else term
    empty = const(False) if never_negative(high - low - 1, ranges) else high <= low
    last, neutral = select(empty, 0, high - low - 1), identity(kind, value.dtype)
    counts = ~empty & (within <= last % UNROLLED)
    own_block = total(lambda at: select(counts, terms(at), neutral), last // UNROLLED * UNROLLED, UNROLLED)
    blocks = maximum(length - 1, 0) // UNROLLED
    if length.high <= _SHORT:
        counter = in_turn("block", [*ranges, within])
        before = reduction(kind, counter, const(0), last // UNROLLED, total(terms, counter * UNROLLED, UNROLLED))
        result = combine(kind, before, own_block) if blocks.high else own_block
    else:
        levels, count = [table(lambda at: total(terms, at * UNROLLED, UNROLLED), blocks)], blocks // _FAN
        while len(levels) < _LEVELS and count.high:
            levels.append(table(lambda at: total(levels[-1], at * _FAN, _FAN), count))
            count //= _FAN

        def all_before(at: Expr) -> Expr:
            found = neutral
            for level, entry in reversed([*enumerate(levels)]):
                end = at // _FAN**level
                some = minimum(end, blocks // _FAN**level) if entry is levels[-1] else end % _FAN
                found = combine(kind, found, total(entry, end - some, some))
            return found

        result = combine(kind, table(all_before, blocks + 1)(last // UNROLLED), own_block)
        lifter.note(f"`{name}` is a running {kind}, which is taken from the totals of blocks")
    whole = box_of(value.free, ranges)
    return result if whole is None or whole.keys() == ranges.keys() else lifter.lift(name, result, whole)
