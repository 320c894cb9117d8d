"""The sort schedule: a stable merge sort of each row, between two sets of scratch tensors.

In each pass a term works out its own new place, so no workgroup waits for another. First it counts the terms before
it in a short run. Then runs double: it finds by bisection how many of the neighbouring run come before it.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from deg.compiler.ir import ordering
from deg.compiler.ir.algebra import apply, ceil_div, convert, equal, minimum, replace, select
from deg.compiler.ir.expr import Expr, const, size
from deg.compiler.ir.ordering import ABSENT
from deg.compiler.ir.plan import Repeat, Step
from deg.compiler.ir.program import Domain, Store, Tensor
from deg.compiler.ir.tile import Kernel, axes_of
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.places import extent_of
from deg.compiler.schedules.tiles import RowsShape

_RUN_BITS = 4  # the first runs have 16 terms
_TILE = 512


@dataclass(frozen=True)
class _Term:
    """One in each lane."""

    code: Emitter
    at: Expr
    valid: Expr
    words_at: Callable[[Expr, Expr], list[Expr]]
    """What orders the term at a place in the same row, where a mask holds."""

    def follows(self, place: Expr, mask: Expr) -> Expr:
        theirs, mine = self.words_at(place, mask), self.words_at(self.at, self.valid)
        return mask & ordering.precedes([*theirs, place], [*mine, self.at])


def schedule(store: Store, context: Context) -> list[Step]:
    position, label, key = ordering.labelled(store.value)
    bound, length = store.value.attr[1], store.domain[position]
    words = ordering.words(label, key)
    words = words if label is bound else [convert(equal(label, ABSENT), "i32"), *words]
    shape = store.tensor.shape
    spare = [context.new_scratch("unsorted", word.dtype, shape) for word in words]
    home = [*(context.new_scratch("sorted", word.dtype, shape) for word in words[:-1]), store.tensor]
    fills = [
        Store(tensor, store.subscripts, replace(word, {bound: position}), store.domain, text=store.text)
        for tensor, word in zip(spare, words, strict=True)
    ]

    def in_run(term: _Term) -> Expr:
        first = term.code.let("first", term.at & -(1 << _RUN_BITS))
        found = term.code.variable("place", first)
        with term.code.loop("other", 0, 1 << _RUN_BITS) as other:
            term.code.set(found, found + term.follows(first + other, term.valid & (first + other < length)))
        return found

    def merged(bits: Expr) -> Callable[[_Term], Expr]:
        def place(term: _Term) -> Expr:
            code, run = term.code, apply("shl", 1, bits)
            first = code.let("first", apply("xor", term.at, run) & -run)
            count = code.let("count", select(term.valid & (first >= 0), minimum(length - first, run), 0))
            passed = code.variable("passed", const(0), axes_of(term.at))
            with code.loop("halving", 0, bits + 1) as halving:
                more = code.let("more", passed + apply("shl", 1, bits - halving))
                code.set(passed, select(term.follows(first + more - 1, (more > 0) & (more <= count)), more, passed))
            return (term.at & apply("xor", run, -1)) + passed

        return place

    counter = f"{store.tensor.name}.merge"
    bits = size(counter) * 2 + _RUN_BITS
    there = _moves(store.domain, home, spare, merged(bits), context)
    back = _moves(store.domain, spare, home, merged(bits + 1), context)
    rounds = sum((length > 1 << least for least in range(_RUN_BITS, 31, 2)), const(0))
    first_runs = _moves(store.domain, spare, home, in_run, context)
    fill = rows.schedule(fills, context)
    fill = dataclasses.replace(fill, groups=select(length > 0, fill.groups, 0))
    return [fill, first_runs, Repeat(counter, rounds, (there, back))]


def _moves(
    domain: Domain, sources: list[Tensor], targets: list[Tensor], place: Callable[[_Term], Expr], context: Context
) -> Kernel:
    """A pass that takes each term to its new place. The last tensors hold the labels."""
    tile, code = context.tiler.rows(RowsShape(_TILE, True, 4)), Emitter(context)
    (group,) = code.places.group_digits([const(0)])
    scope, valid = code.places.along(tile.lanes, domain, group * tile.lanes.size)
    *row, at = (code.let(one.attr, scope[one].value) for one in domain)

    def words_at(other: Expr, mask: Expr) -> list[Expr]:
        return [code.fetch(tensor, [*row, other], mask) for tensor in sources[:-1]]

    new = place(_Term(code, at, valid, words_at))
    for source, target in zip(sources, targets, strict=True):
        code.put(target, [*row, new], code.fetch(source, [*row, at], valid), valid)
    notes = [f"tile: {tile.lanes.size} terms, {tile.threads} threads"]
    return code.kernel("sort", ceil_div(extent_of(domain), tile.lanes.size), tile.threads, notes)
