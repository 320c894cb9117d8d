"""Two remedies for a *mixed* tile, which takes a whole round for each set of keys among its rows, such as a prefix.

The host cannot tell how many sets there are. Where a tile's time follows its height, a smaller one is dispatched too,
and the workgroups that are not needed leave at once. Where it does not, the rounds are *spread*: slots are counted for
the whole pool of keys, so several prefixes leave most of them empty, and those slots' workgroups take rounds.
"""

import copy
from collections.abc import Sequence
from functools import partial

from deg.compiler.ir.algebra import convert, equal, maximum, minimum, select
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import If, Kernel, While
from deg.compiler.schedules.attend_forms import Forms, Partials
from deg.compiler.schedules.attend_tile import Queries, in_order
from deg.compiler.schedules.attention_form import Segment
from deg.compiler.schedules.parts.emit import Emitter
from deg.compiler.schedules.parts.rounds import Ends, agreeing, any_of, block_start, ends_of
from deg.compiler.schedules.parts.softmax import ABSENT
from deg.compiler.schedules.tiles import AttendTile


def for_many_rows(forms: Forms, partials: Partials, segment: Segment, kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """The passes that fill a segment's slots for the most rows, given a kernel for each of the parallel tiles."""
    if forms.tiles.spreads_rounds and segment.selectors and not segment.before:
        share = partial(_share_of_rounds, forms, partials, segment)
        return (forms.parallel(forms.tiles.parallel[-1][1], segment, partials, segment.own, share),)
    if not (forms.tiles.parts_mixed_rows and segment.selectors):
        return (kernels[-1],)
    (_, small), (_, large) = forms.tiles.parallel[-2:]
    assert large.rows.size % small.rows.size == 0, "a small tile lies within a large one"
    slots = forms.room(segment).chunks + bool(segment.before)
    left = forms.context.new_scratch("left", "i32", [slots, *forms.attention.rows.values()])

    def placed(tile: AttendTile) -> tuple[Emitter, Queries, Expr]:
        code = Emitter(forms.context)
        queries, slot, _ = in_order(code, forms.attention, (tile.rows, tile.columns), segment.own, slots)
        return code, queries, slot

    code, queries, slot = placed(large)
    ends = ends_of(code, segment, queries.scope)
    active = code.let("active", queries.row_ok & (ends.low < ends.high))
    mixed = _is_mixed(queries, segment, active)
    leaves = code.variable("leaves", mixed)
    if not segment.before:  # most slots are often empty, and one workgroup marks them sooner than many
        with code.block(If(mixed)):
            start = _first_chunk(code, ends, active, forms.tiles.split) + slot * forms.tiles.split
            code.set(leaves, any_of(code, active & (start < ends.high)))
            at = [partials.first[segment] + slot, *queries.at]
            partials.slots.put_statistics(queries, at, const(ABSENT), const(0.0), queries.row_ok & ~leaves)
    code.put(left, [slot, *queries.at], convert(leaves, "i32"), queries.row_ok & queries.first_column)
    first = _only_if(code, ~mixed, kernels[-1], "leaves a tile with several sets of keys to the next pass")

    code, queries, slot = placed(small)
    wanted = any_of(code, code.fetch(left, [slot, *queries.at], queries.row_ok) > 0)
    return first, _only_if(code, wanted, kernels[-2], "only for the rows that the last pass left")


def _share_of_rounds(
    forms: Forms, partials: Partials, segment: Segment, queries: Queries, number: Expr
) -> tuple[Queries, Expr]:
    """The rows and the slot that a workgroup takes. If it is past the slots in use, it marks its own as empty."""
    code, scope, chunk, slots = queries.code, queries.scope, forms.tiles.split, forms.room(segment).chunks
    ends, picks = ends_of(code, segment, scope), _picks(queries, segment)
    waiting = code.variable("waiting", queries.row_ok & (ends.low < ends.high), [queries.rows])
    first = _first_chunk(code, ends, waiting, chunk)
    # This is in chunks, since the distance between two keys might overflow.
    reached = select(
        waiting, ends.high // chunk - first // chunk + convert(ends.high % chunk > first % chunk, "i32"), 1
    )
    used = code.let("used", maximum(minimum(code.reduce("used", Reducer.MAX, reached), slots), 1))
    at = [partials.first[segment] + number, *queries.at]
    partials.slots.put_statistics(queries, at, const(ABSENT), const(0.0), queries.row_ok & (number >= used))
    shares, share = code.let("shares", slots // used), code.let("share", number // used)
    mine = code.variable("mine", equal(share, 0), [queries.rows])
    turn, more = code.variable("turn", const(0)), code.variable("more", shares > 1)
    with code.block(While(more)):
        active = agreeing(code, picks, scope, queries.varying, waiting)[0]
        code.set(mine, select(active, equal(turn % shares, share), mine))
        code.set(waiting, waiting & ~active)
        code.set(turn, turn + 1)
        code.set(more, any_of(code, waiting))
    fewer = copy.copy(queries)
    fewer.row_ok = code.let("mine", queries.row_ok & mine)
    return fewer, code.let("slot", number % used, below=LARGEST_SIZE)


def _picks(queries: Queries, segment: Segment) -> dict[Expr, Expr]:
    return {one: queries.code.let("selector", queries.code.value(one, queries.scope)) for one in segment.selectors}


def _is_mixed(queries: Queries, segment: Segment, active: Expr) -> Expr:
    same = agreeing(queries.code, _picks(queries, segment), queries.scope, queries.varying, active)[0]
    return queries.code.let("mixed", any_of(queries.code, active & ~same))


def _first_chunk(code: Emitter, ends: Ends, active: Expr, chunk: int) -> Expr:
    """No round's slots count from an earlier key."""
    return code.reduce("first", Reducer.MIN, select(active, block_start(ends.low, ends.origin, chunk), LARGEST_SIZE))


def _only_if(code: Emitter, condition: Expr, kernel: Kernel, note: str) -> Kernel:
    """Puts a kernel after `code`, which has worked out the condition."""
    code.add(If(condition, body=kernel.body))
    code.labels |= kernel.labels
    notes = (*kernel.notes, note)
    return code.kernel(kernel.schedule, kernel.groups, kernel.threads, notes, kernel.stages, kernel.options)
