"""The attend schedule: tiled online softmax, which never holds the matrix of scores.

Keys are summed in chunks of a fixed size, counted from their sequence's origin. The chunks are merged from the left.
The *serial* form does that in registers. The *parallel* form gives each chunk a workgroup and a slot in scratch, and
merges in a second pass. Both do the same arithmetic, so decoding gives the bits of prefill.

The host counts the slots. Where it can only estimate a range's length, the serial form runs after the merge, for just
the tiles that turn out to need more.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from deg.compiler.ir import algebra
from deg.compiler.ir.algebra import all_of, ceil_div, convert, maximum, minimum, select
from deg.compiler.ir.bounds import capacity, host_limit, most_terms, never_negative
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.plan import Branch, Step, first_of
from deg.compiler.ir.program import Store, Tensor, loads_in
from deg.compiler.ir.tile import Evaluate, If, Kernel
from deg.compiler.schedules.attend_tile import Queries
from deg.compiler.schedules.attention_form import Attention, Segment
from deg.compiler.schedules.parts.dispatches import side_by_side
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.factors import is_direct, operand_type
from deg.compiler.schedules.parts.in_place import Hazard, overwritten_reads
from deg.compiler.schedules.parts.places import extent_of, ranges_of
from deg.compiler.schedules.parts.products import matrix_note
from deg.compiler.schedules.parts.rounds import Room, block_start
from deg.compiler.schedules.parts.softmax import ABSENT, State
from deg.compiler.schedules.tiles import AttendShape, AttendTile, AttendTiles, RowsShape

_MOST_SCRATCH = 2**27  # bytes; beyond this the serial form runs, which needs none


@dataclass(frozen=True)
class _Slots:
    """The partial states of every segment's chunks, in order along the first axis."""

    statistics: Tensor
    totals: Tensor


def schedule(stores: Sequence[Store], attention: Attention, context: Context) -> Step:
    for store, _ in overwritten_reads(stores):
        raise Hazard(store.tensor)
    ranged = [one for one in attention.segments if not one.is_single]
    depths = max(([static(p.ends[1] - p.ends[0]) for p in one.products] for one in ranged), key=len)
    sides = [side for one in ranged for dot in one.products for side in (dot.left, dot.right)]
    width = extent_of(attention.columns)
    operands = [*sides, *(one.value for one in ranged)]
    dtype = operand_type(operands)
    gathers = all(
        any(one.key in inner.free for load in loads_in([one.value]) for inner in loads_in(load.args)) for one in ranged
    )
    direct = all(map(is_direct, operands))
    tiles = context.tiler.attend(AttendShape(tuple(depths), static(width), dtype, gathers, direct))

    forms = _Forms(context, attention, tiles, dtype)

    rooms = {one: forms.room(one) for one in ranged}
    starts = [*itertools.accumulate((room.chunks for room in rooms.values()), initial=const(0))]
    shape = [starts[-1], *attention.rows.values()]
    slots = _Slots(
        context.new_scratch("statistics", "f32", [*shape, const(2)]),
        context.new_scratch("totals", "f32", [*shape, width]),
    )

    sharing = [extent_of({n: extent for n, extent in attention.rows.items() if n not in one.own}) for one in ranged]
    choices = [
        [forms.parallel(tile, one, slots, first, rooms[one]) for _, tile in tiles.parallel]
        for one, first in zip(ranged, starts, strict=False)
    ]
    guards = [[const(True) if most is None else count <= most for most, _ in tiles.parallel] for count in sharing]
    if len({tile.threads for _, tile in tiles.parallel}) == 1:
        partial = _in_one_dispatch(guards, choices)
    else:
        partial = [
            Branch(tuple((guard, (kernel,)) for guard, kernel in zip(*pair, strict=True)))
            for pair in zip(guards, choices, strict=True)
        ]
    partial.append(forms.merge(stores, slots))
    if guessed := {one: room for one, room in rooms.items() if not forms.is_proved(one)}:
        partial.append(forms.serial(stores, ranged, guessed))
        context.notes.append(
            f"the length of the range of `{next(iter(guessed)).key.attr}` has no proved bound, which costs calls with "
            "few rows a dispatch; ending it at `min(..., N)`, for a dimension N, would spare that"
        )
    serial = forms.serial(stores, ranged)

    scratch = algebra.product(convert(extent, "f32") for extent in [*shape, width + 2]) * 4.0
    idle = (serial.groups < context.target.cores) | (reduce(minimum, sharing) * 2 <= tiles.serial.rows.size)
    small = scratch <= float(min(_MOST_SCRATCH, context.target.binding_bytes))
    return Branch(((idle & small, tuple(partial)), (const(True), (serial,))))


def _in_one_dispatch(guards: Sequence[Sequence[Expr]], kernels: Sequence[Sequence[Kernel]]) -> list[Step]:
    """Takes each segment's first kernel whose guard holds. Of more than two segments, all take the same one."""
    choices = []
    count, tiles = len(kernels), range(len(kernels[0]))
    for picks in itertools.product(tiles, repeat=count) if count <= 2 else [(pick,) * count for pick in tiles]:
        guard = all_of(own[pick] for own, pick in zip(guards, picks, strict=True))
        if guard is not const(False):
            choices.append((guard, (side_by_side([own[pick] for own, pick in zip(kernels, picks, strict=True)]),)))
        if guard is const(True):
            break
    return first_of(choices)


@dataclass(frozen=True)
class _Forms:
    context: Context
    attention: Attention
    tiles: AttendTiles
    dtype: str

    def span(self, segment: Segment) -> tuple[Expr | None, Expr | None]:
        """The host's estimates of a segment's keys, and of one chunk's."""
        keys = capacity(segment.node, ranges_of(self.attention.rows))
        return keys, keys and minimum(keys, self.tiles.split)

    def is_proved(self, segment: Segment) -> bool:
        """Whether no row can have more keys than the estimate."""
        most = most_terms(segment.low, segment.high, ranges_of(self.attention.rows))
        return most is not None and most is self.span(segment)[0]

    def is_within_bounds(self, segment: Segment) -> bool:
        """Whether every row's keys lie between 0 and one bound, and count from 0."""
        ranges = ranges_of(self.attention.rows)
        limit = host_limit(segment.high, ranges) if never_negative(segment.low, ranges) else None
        return limit is not None and limit is self.span(segment)[0] and segment.origin is const(0)

    def room(self, segment: Segment) -> Room:
        keys = minimum(maximum(self.span(segment)[0] or const(1), 1), LARGEST_SIZE)
        chunks = ceil_div(keys, self.tiles.split)
        # A range that starts anywhere may reach into one more chunk, unless it is known to end within the last.
        whole = self.is_within_bounds(segment) or segment.origin is segment.low
        return Room(chunks if whole else select(keys > 1, chunks + 1, 1), self.tiles.split)

    def kernel(self, queries: Queries, tile: AttendTile, form: str) -> Kernel:
        sizes = f"{tile.rows.size} queries x {tile.keys.size} keys x {tile.columns.size} columns"
        notes = (
            f"tile: {sizes}, {tile.threads} threads; {form}",
            matrix_note(self.dtype, self.context, tile.round_weights),
        )
        return queries.code.kernel("attend", queries.groups, tile.threads, notes, tile.stages, tile.options)

    def serial(
        self, stores: Sequence[Store], segments: Sequence[Segment], beyond: Mapping[Segment, Room] | None = None
    ) -> Kernel:
        """With `beyond`, a workgroup leaves at once unless one of its rows has more keys than those rooms hold."""
        tile, size, own = self.tiles.serial, self.tiles.split, frozenset.intersection(*[one.own for one in segments])
        code = Emitter(self.context, tile.chains)
        queries = Queries(code, self.attention, (tile.rows, tile.columns), own, const(1))
        with code.block(If(queries.any_outgrows(beyond))) if beyond else contextlib.nullcontext():
            merged = queries.empty_state("merged_")
            queries.stage(segments, tile, self.dtype)
            for segment in segments:
                keys, span = self.span(segment)
                with (
                    queries.rounds(segment) as this,
                    code.loop("chunk", block_start(this.first, this.origin, size), this.end, size, keys) as chunk,
                ):
                    state = queries.empty_state()
                    queries.take_keys(segment, this, state, (chunk, chunk + size), span, tile, self.dtype)
                    merged.merge(code, state, queries.log2_base)
            if tile.scarce_registers:
                queries = Queries(code, self.attention, (tile.rows, tile.columns), own, const(1), again=True)
            queries.conclude(stores, merged)
        only = ", for rows with more keys than were expected" if beyond else ""
        return self.kernel(queries, tile, f"chunks of {size} keys in turn{only}")

    def parallel(self, tile: AttendTile, segment: Segment, slots: _Slots, first: Expr, room: Room) -> Kernel:
        code, size = Emitter(self.context, tile.chains), room.size
        queries = Queries(code, self.attention, (tile.rows, tile.columns), segment.own, room.chunks)
        state = queries.empty_state()
        with queries.rounds(segment, None if self.is_within_bounds(segment) else room) as this:
            chunk = code.let("chunk", block_start(this.first, this.origin, size) + queries.slot * size)
            with code.block(If(chunk < this.end)):
                queries.stage([segment], tile, self.dtype)
                queries.take_keys(segment, this, state, (chunk, chunk + size), self.span(segment)[1], tile, self.dtype)
        at = [first + queries.slot, *queries.at]
        for number, value in enumerate((state.top, state.mass)):
            code.put(slots.statistics, [*at, const(number)], value, queries.row_ok & queries.first_column)
        wanted = all_of([queries.row_ok, queries.column_ok, state.top > ABSENT])
        code.put(slots.totals, [*at, queries.column], state.total, wanted)
        return self.kernel(queries, tile, f"a workgroup for each chunk of {size} keys")

    def merge(self, stores: Sequence[Store], slots: _Slots) -> Kernel:
        width, code = static(extent_of(self.attention.columns)), Emitter(self.context)
        tile = self.context.tiler.rows(RowsShape(width, False, 2, latency_bound=True))
        queries = Queries(code, self.attention, (tile.rows, tile.lanes), frozenset(), const(1))
        merged, count, at_once = queries.empty_state("merged_"), slots.totals.shape[0], self.tiles.merged_at_once
        with code.loop("slot", 0, count, at_once) as first:
            states = []
            for slot in (first + number for number in range(at_once)):
                there = queries.row_ok & (slot < count)
                top, mass = (code.fetch(slots.statistics, [slot, *queries.at, const(n)], there) for n in range(2))
                top = select(slot < count, top, ABSENT)
                filled = all_of([there, queries.column_ok, top > ABSENT])
                states.append(State(top, mass, code.fetch(slots.totals, [slot, *queries.at, queries.column], filled)))
            for part in [state.mass for state in states] + [state.total for state in states]:
                code.add(Evaluate(part))
            for state in states:
                merged.merge(code, state, queries.log2_base)
        queries.conclude(stores, merged)
        notes = ["merges the chunks' states from the left"]
        return code.kernel("merge", queries.groups, tile.threads, notes, options=self.tiles.merge_options)
