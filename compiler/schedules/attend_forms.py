"""The kernels of the attend schedule, for tiles of neighbouring rows. All of them do the same arithmetic."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from deg.compiler.ir.algebra import all_of, ceil_div, convert, equal, maximum, minimum, select
from deg.compiler.ir.bounds import capacity, host_limit, most_terms, never_negative
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Store, Tensor
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import If, Kernel
from deg.compiler.schedules.attend_tile import Queries, in_order
from deg.compiler.schedules.attention_form import Attention, Segment
from deg.compiler.schedules.parts.dispatches import admit_next, wait_if
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.places import extent_of, ranges_of
from deg.compiler.schedules.parts.products import matrix_note
from deg.compiler.schedules.parts.rounds import Ends, Room, any_of, block_start, fits
from deg.compiler.schedules.parts.seams import Stretch
from deg.compiler.schedules.parts.slots import Slots
from deg.compiler.schedules.parts.softmax import ABSENT, EMPTY, State
from deg.compiler.schedules.tiles import AttendTile, AttendTiles, RowsShape, RowsTile

MOST_SCRATCH = 2**27  # bytes; beyond this, chunks are taken in turn, which needs none
_SPARE_REGISTERS = 64  # for the loads of slots, beside a tile that is made for products


def spare_states(tile: AttendTile) -> int:
    """How many more totals a tile has registers for."""
    return _SPARE_REGISTERS * tile.threads // (tile.rows.size * tile.columns.size)


@dataclass(frozen=True)
class Partials:
    """Every segment's chunks, in order along the slots' first axis. After them come the states that are handed on."""

    slots: Slots
    first: dict[Segment, Expr]
    count: Expr
    handed: dict[Segment, int]
    """For each segment that another continues, the number of its state."""
    masses: Tensor | None
    """Of the states that are handed on, where a mass is kept apart for each lane of a block."""


@dataclass(frozen=True)
class Forms:
    context: Context
    attention: Attention
    stores: Sequence[Store]
    tiles: AttendTiles
    dtype: str

    @property
    def block(self) -> int:
        return self.tiles.serial.keys.size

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
        """A segment that continues another needs a slot beyond this, for the chunk that it takes over."""
        keys = minimum(maximum(self.span(segment)[0] or const(1), 1), LARGEST_SIZE)
        chunks = ceil_div(keys, self.tiles.split)
        if self.is_within_bounds(segment):
            end = segment.end and not segment.before and host_limit(segment.end, ranges_of(self.attention.rows))
            # Less than a block is all in the next seam.
            return Room(select(end < self.block, 0, chunks) if end else chunks, self.tiles.split)
        # A range that starts anywhere may reach into one more chunk.
        whole = segment.origin is segment.low and not segment.before
        return Room(chunks if whole else select(keys > 1, chunks + 1, 1), self.tiles.split)

    def partials(self, segments: Sequence[Segment]) -> Partials:
        first, count, rows = {}, const(0), self.attention.rows.values()
        for one in segments:
            first[one], count = count, count + self.room(one).chunks + bool(one.before)
        handed = {one: number for number, one in enumerate(one for one in segments if one.end is not None)}
        slots, masses = Slots.of(self.context, [count + len(handed), *rows], extent_of(self.attention.columns)), None
        if handed and self.tiles.serial.deferred_mass:
            masses = self.context.new_scratch("masses", "f32", [const(len(handed)), *rows, const(self.block)])
        return Partials(slots, first, count, handed, masses)

    def kernel(self, code: Emitter, groups: Expr, tile: AttendTile, form: str) -> Kernel:
        sizes = f"{tile.rows.size} queries x {tile.keys.size} keys x {tile.columns.size} columns"
        notes = (
            f"tile: {sizes}, {tile.threads} threads; {form}",
            matrix_note(self.dtype, self.context, tile.round_weights),
        )
        return code.kernel("attend", groups, tile.threads, notes, tile.stages, tile.options)

    def whole_blocks(self, code: Emitter, stretch: Stretch) -> Ends:
        ends = stretch.whole_blocks(self.block, self.tiles.split)
        return Ends(*(code.let(name, end) for name, end in zip(Ends._fields, ends, strict=True)))

    def serial(self, beyond: Mapping[Segment, Room] | None = None, apart: frozenset[Expr] = frozenset()) -> Kernel:
        """With `beyond`, a workgroup leaves at once unless one of its rows has more keys than those rooms hold."""
        tile, segments = self.tiles.serial, self.attention.ranged
        code, own = Emitter(self.context, tile.chains), frozenset.intersection(*[one.own for one in segments]) | apart
        queries, _, groups = in_order(code, self.attention, (tile.rows, tile.columns), own, const(1))
        with code.block(If(self.any_outgrows(queries, beyond))) if beyond else contextlib.nullcontext():
            queries.stage(segments, tile, self.dtype)
            merged = queries.empty_state("merged_")
            for last in (one for one in segments if one.end is None):
                if last.before:
                    self.take_sequence(queries, tile, (*last.before, last), merged, EMPTY, const(0))
                else:
                    self.take_chunks(queries, tile, last, merged)
            if tile.scarce_registers:
                queries = in_order(code, self.attention, (tile.rows, tile.columns), own, const(1), again=True)[0]
            queries.conclude(self.stores, merged)
        only = ", for rows with more keys than were expected" if beyond else ""
        return self.kernel(code, groups, tile, f"chunks of {self.tiles.split} keys in turn{only}")

    def any_outgrows(self, queries: Queries, rooms: Mapping[Segment, Room]) -> Expr:
        """Whether some row has more keys in one of these segments than there is room for."""
        found = const(False)
        for segment, room in rooms.items():
            low, high, origin = self.whole_blocks(queries.code, queries.sequence(segment)[-1])
            found |= (low < high) & ~fits(low, high, origin, room)
        return queries.code.reduce("outgrown", Reducer.MAX, convert(queries.row_ok & found, "i32")) > 0

    def take_chunks(
        self, queries: Queries, tile: AttendTile, segment: Segment, merged: State, only: tuple[Expr, Expr] | None = None
    ) -> None:
        """Merges in turn the chunks of a segment that stands alone, or `only` those between two keys."""
        code, size, (keys, span) = queries.code, self.tiles.split, self.span(segment)
        with queries.rounds(segment, queries.sequence(segment)[-1].ends) as this:
            first, end = block_start(this.first, this.origin, size), this.end
            if only:
                first, end = maximum(first, only[0]), minimum(end, only[1])
            with code.loop("chunk", first, end, size, keys) as chunk:
                state = queries.empty_state()
                queries.take_keys(segment, this, state, (chunk, chunk + size), span, tile, self.dtype)
                merged.merge(code, state, queries.log2_base)

    def take_sequence(
        self, queries: Queries, tile: AttendTile, segments: Sequence[Segment], merged: State, start: State, at: Expr
    ) -> None:
        """Merges in turn the chunks of a sequence's last segments. `start` is the state of the chunk at position `at`.

        A row's chunk stays open until the row meets a key of another, so rows in one tile may cross a seam anywhere.
        """
        code, size, state = queries.code, self.tiles.split, queries.running(start, tile)
        opened = code.variable("opened", at, [queries.rows])
        # Where the merged total is not in registers, it is worth a branch not to merge an empty state into it.
        begun = code.variable("begun", const(False)) if start is EMPTY and tile.scarce_registers else const(True)

        def enter(position: Expr, wanted: Expr) -> None:
            closing = code.let("closing", wanted & ~equal(opened, position))
            with code.block(If(begun)):
                state.close(code, closing, merged, tile.keys, base)
            if tile.scarce_registers:  # ptxas would otherwise run every matrix instruction of the kernel alone
                code.set(state.total, select(closing, 0, state.total))
            if begun is not const(True):
                code.set(begun, const(True))
            code.set(opened, select(wanted, position, opened))

        base = queries.log2_base
        for segment in segments:
            sequence, (keys, span) = queries.sequence(segment), self.span(segment)
            position = code.let("position", sequence[-1].first_chunk(size))
            if segment.before:
                with queries.at_seam(sequence, tile) as wanted:
                    enter(position, wanted.rows)
                    queries.take_seam(sequence, wanted, state, tile, self.dtype)
            with (
                queries.rounds(segment, self.whole_blocks(code, sequence[-1])) as this,
                code.loop("chunk", block_start(this.first, this.origin, size), this.end, size, keys) as chunk,
            ):
                enter(position + chunk - this.origin, maximum(this.low, chunk) < minimum(this.high, chunk + size))
                queries.take_keys(segment, this, state, (chunk, chunk + size), span, tile, self.dtype)
        merged.merge(code, state.summed(code, tile.keys), base)

    def parallel(
        self, tile: AttendTile, segment: Segment, partials: Partials, own: frozenset[Expr],
        share: Callable[[Queries, Expr], tuple[Queries, Expr]] | None = None,
    ) -> Kernel:  # fmt: skip
        """Each chunk has a workgroup. In a segment that continues another, slot 0 takes over the open chunk."""
        code, size, room = Emitter(self.context, tile.chains), self.tiles.split, self.room(segment)
        axes, joined = (tile.rows, tile.columns), bool(segment.before) or segment.end is not None
        self.begin_early(code, segment)
        queries, slot, groups = in_order(code, self.attention, axes, own, room.chunks + bool(segment.before))
        queries, slot = share(queries, slot) if share else (queries, slot)
        state = None if joined else queries.empty_state()
        sequence = queries.sequence(segment)
        state = state or queries.running(self.taken_over(queries, tile, sequence, partials, equal(slot, 0)), tile)
        if segment.before:
            with code.block(If(equal(slot, 0))), queries.at_seam(sequence, tile) as wanted:
                queries.stage([*segment.before, segment], tile, self.dtype)
                queries.take_seam(sequence, wanted, state, tile, self.dtype)
        stretch, handing = sequence[-1], None
        if segment.end is not None:
            handing = code.variable("handing", stretch.passes_through(size) & equal(slot, 0), [queries.rows])
        ends = self.whole_blocks(code, stretch)
        with queries.rounds(segment, ends, None if self.is_within_bounds(segment) else room) as this:
            first = block_start(this.first, this.origin, size)
            if segment.before:
                first = select(equal(slot, 0), this.origin, maximum(first - size, this.origin))
            chunk = code.let("chunk", first + slot * size)
            with code.block(If(chunk < this.end)):
                queries.stage([segment], tile, self.dtype)
                queries.take_keys(segment, this, state, (chunk, chunk + size), self.span(segment)[1], tile, self.dtype)
            if handing is not None:
                reaches = (this.low < this.high) & (this.high > chunk)
                code.set(handing, handing | (reaches & equal(chunk, stretch.last_chunk(size))))
        if segment.end is None:  # the merge is slower if it begins any sooner
            admit_next(code)
        number, whole = partials.first[segment] + slot, state.summed(code, tile.keys)
        if handing is not None:
            giving, handed = queries.row_ok & handing, const(partials.handed[segment])
            partials.slots.put_statistics(queries, [number, *queries.at], const(ABSENT), const(0.0), giving)
            if partials.masses:
                at = [handed, *queries.at, tile.keys.lane]
                code.put(partials.masses, at, state.mass, giving & queries.first_column)
            number = select(handing, partials.count + handed, number)
        partials.slots.put(queries, [number, *queries.at], whole)
        return self.kernel(code, groups, tile, f"a workgroup for each chunk of {size} keys")

    def begin_early(self, code: Emitter, segment: Segment) -> None:
        """A segment that continues another may run beside it, unless that had no keys and so no dispatch."""
        if segment.before:
            wait_if(code, self.room(segment.before[0]).chunks < 1)
        if segment.end is not None:
            admit_next(code)

    def taken_over(
        self, queries: Queries, tile: AttendTile, sequence: Sequence[Stretch], partials: Partials, wanted: Expr
    ) -> State:
        """What the segment before the last of these has handed on."""
        if len(sequence) == 1:
            return EMPTY
        code, number = queries.code, const(partials.handed[sequence[-2].segment])
        exists = code.let("handed", wanted & sequence[-2].hands_on(self.block, self.tiles.split))
        wait_if(code, any_of(code, queries.row_ok & exists))
        state = partials.slots.fetch(queries, [partials.count + number, *queries.at], exists)
        if partials.masses is None:
            return state
        masses = code.fetch(partials.masses, [number, *queries.at, tile.keys.lane], all_of([queries.row_ok, exists]))
        return State(state.top, masses, state.total)

    def resume(self, tile: AttendTile, segment: Segment, partials: Partials) -> Kernel:
        """Merges the slots of the other segments, and then takes this one's chunks in turn."""
        code, at_once = Emitter(self.context, tile.chains), min(self.tiles.merged_at_once, spare_states(tile))
        self.begin_early(code, segment)
        queries, _, groups = in_order(code, self.attention, (tile.rows, tile.columns), segment.own, const(1))
        merged, sequence = queries.empty_state("merged_"), queries.sequence(segment)
        queries.stage([*segment.before, segment], tile, self.dtype)
        wait_if(code, const(True))
        partials.slots.merge_into(merged, queries, partials.first[segment], lambda slot: [slot, *queries.at], at_once)
        start = self.taken_over(queries, tile, sequence, partials, const(True))
        self.take_sequence(queries, tile, [segment], merged, start, sequence[-1].first_chunk(self.tiles.split))
        queries.conclude(self.stores, merged)
        return self.kernel(code, groups, tile, "merges the earlier chunks' states, and takes the last keys in turn")

    def merging_tile(self, few: bool = False) -> RowsTile:
        width = static(extent_of(self.attention.columns))
        return self.context.tiler.rows(RowsShape(width, False, 2, True, few=few))

    def merging_kernel(self, code: Emitter, groups: Expr, tile: RowsTile) -> Kernel:
        notes = ["merges the chunks' states from the left"]
        return code.kernel("merge", groups, tile.threads, notes, options=self.tiles.merge_options)

    def merge(self, partials: Partials) -> Kernel:
        code, tile = Emitter(self.context), self.merging_tile(few=True)
        queries, _, groups = in_order(code, self.attention, (tile.rows, tile.lanes), frozenset(), const(1))
        admit_next(code, groups <= self.context.target.cores)  # beside more, the next call's would be spread unevenly
        merged, at_once = queries.empty_state("merged_"), self.tiles.merged_at_once
        partials.slots.merge_into(merged, queries, partials.count, lambda slot: [slot, *queries.at], at_once)
        queries.conclude(self.stores, merged)
        return self.merging_kernel(code, groups, tile)
