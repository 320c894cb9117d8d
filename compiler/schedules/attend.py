"""The attend schedule: tiled online softmax, which never holds the matrix of scores.

The rows of a tile are queries that may share their keys. Which of them do is found on the device, in *rounds*: each
round takes the rows whose selectors agree and whose ranges touch, and reads the union of their keys once.

Keys are summed in chunks of a fixed size, anchored on the spec's own index, and the chunks are merged from the left.
The *serial* form does that in registers. The *parallel* form gives each chunk a workgroup and a slot in scratch, and
merges in a second pass. Both do the same arithmetic, so decoding gives the bits of prefill.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from deg.compiler.dtypes import I32_MAX, I32_MIN
from deg.compiler.ir import algebra, reductions
from deg.compiler.ir.algebra import all_of, apply, ceil_div, convert, equal, maximum, minimum, select
from deg.compiler.ir.bounds import capacity, host_limit, never_negative
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.plan import Branch, Step
from deg.compiler.ir.program import Domain, Store, Tensor, loads_in
from deg.compiler.ir.tile import Axis, Kernel, axes_of, opaque, side_by_side
from deg.compiler.schedules.attention_form import Attention, Segment
from deg.compiler.schedules.contract import matrix_note
from deg.compiler.schedules.emit import Context, Emitter, Place, Scope, extent_of, ranges_of, zeroed
from deg.compiler.schedules.in_place import Hazard, overwritten_reads
from deg.compiler.schedules.products import Product, is_direct, operand_type
from deg.compiler.schedules.softmax import ABSENT, State, finite, weight
from deg.compiler.schedules.tiles import AttendShape, AttendTile, RowsShape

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

    def emitter(tile: AttendTile) -> _Attend:
        return _Attend(context, attention, tile, tiles.split, dtype)

    starts = [const(0)]
    for one in ranged:
        keys = maximum(capacity(one.node, ranges_of(attention.rows)) or const(1), 1)
        chunks = ceil_div(keys, tiles.split)
        # A range that starts anywhere may reach into one more chunk, unless it is known to end within the last.
        bounded = never_negative(one.low, {}) and host_limit(one.high, ranges_of(attention.rows))
        starts.append(starts[-1] + (chunks if bounded or one.low is const(0) else select(keys > 1, chunks + 1, 1)))
    shape = [starts[-1], *attention.rows.values()]
    slots = _Slots(
        context.new_scratch("statistics", "f32", [*shape, const(2)]),
        context.new_scratch("totals", "f32", [*shape, width]),
    )

    sharing = [extent_of({n: extent for n, extent in attention.rows.items() if n not in one.own}) for one in ranged]
    choices = [
        [emitter(tile).parallel(one, slots, first, end - first) for _, tile in tiles.parallel]
        for one, first, end in zip(ranged, starts, starts[1:], strict=False)
    ]
    guards = [[const(True) if most is None else count <= most for most, _ in tiles.parallel] for count in sharing]
    if len({tile.threads for _, tile in tiles.parallel}) == 1:
        partial = [_in_one_dispatch(guards, choices)]
    else:
        partial = [
            Branch(tuple((guard, (kernel,)) for guard, kernel in zip(*pair, strict=True)))
            for pair in zip(guards, choices, strict=True)
        ]
    merge = emitter(tiles.serial).merge(stores, slots, tiles.merged_at_once)
    serial = emitter(tiles.serial).serial(stores, ranged)

    scratch = algebra.product(convert(extent, "f32") for extent in [*shape, width + 2]) * 4.0
    idle = (serial.groups < context.target.cores) | (reduce(minimum, sharing) * 2 <= tiles.serial.rows.size)
    small = scratch <= float(min(_MOST_SCRATCH, context.target.binding_bytes))
    return Branch(((idle & small, (*partial, merge)), (const(True), (serial,))))


def _in_one_dispatch(guards: Sequence[Sequence[Expr]], kernels: Sequence[Sequence[Kernel]]) -> Step:
    """Takes each segment's first kernel whose guard holds. Of more than two segments, all take the same one."""
    choices = []
    count, tiles = len(kernels), range(len(kernels[0]))
    for picks in itertools.product(tiles, repeat=count) if count <= 2 else [(pick,) * count for pick in tiles]:
        guard = all_of(own[pick] for own, pick in zip(guards, picks, strict=True))
        if guard is not const(False):
            choices.append((guard, (side_by_side([own[pick] for own, pick in zip(kernels, picks, strict=True)]),)))
        if guard is const(True):
            break
    return Branch(tuple(choices)) if len(choices) > 1 else choices[0][1][0]


@dataclass(frozen=True)
class _Round:
    scope: Scope
    """For keys and values, in which the indices and selectors that pick them have one value."""
    low: Expr
    high: Expr
    """Each row's range, which is empty for a row that sits this round out."""
    first: Expr
    end: Expr
    """The union of the ranges, which has no gap."""
    common_first: Expr
    common_end: Expr
    """The keys that every row sees."""


class _Attend(Emitter):
    def __init__(self, context: Context, attention: Attention, tile: AttendTile, split: int, dtype: str) -> None:
        super().__init__(context)
        self.attention, self.tile, self.chunk, self.dtype = attention, tile, split, dtype
        self.row_axis, self.column_axis = tile.rows, tile.columns
        self.scope: Scope = {}
        self.row_ok = self.first_column = const(True)
        self.column = Place(const(0), const(True), const(0), const(1))
        self.log2_base = const(1.0)

    def start(self, own: frozenset[Expr], slots: Expr, again: bool = False) -> tuple[Expr, Expr]:
        """Places the rows and columns. Gives the number of groups, and this one's slot.

        Placing them `again` after the keys frees the registers that would hold the outputs' addresses meanwhile.
        """
        rows, columns = self.attention.rows, self.attention.columns
        outer: Domain = {one: extent for one, extent in rows.items() if one in own}
        inner: Domain = {one: extent for one, extent in rows.items() if one not in own}
        tiles = ceil_div(extent_of(inner), self.row_axis.size)
        chunks = maximum(ceil_div(extent_of(columns), self.column_axis.size), 1)
        slot, tile, which, chunk = self.group_digits([slots, tiles, extent_of(outer), chunks])
        tile = opaque(tile) if again else tile
        # Later queries have more keys when attention is causal, so their tiles go first.
        placed, self.row_ok = self.along(self.row_axis, inner, (tiles - 1 - tile) * self.row_axis.size)
        first = self.let("first_column", chunk * self.column_axis.size, below=LARGEST_SIZE)
        along, column_ok = self.along(self.column_axis, columns, first)
        self.column = Place(first + self.column_axis.lane, column_ok, const(0), extent_of(columns))
        placed |= self.place(outer, which, const(True))
        self.scope = {one: placed[one] for one in rows} | along
        self.first_column = equal(chunk, 0)
        self.log2_base = apply("log2", self.value(self.attention.node.args[0], self.scope))
        return slots * tiles * extent_of(outer) * chunks, slot

    def done(self, groups: Expr, form: str) -> Kernel:
        tile = self.tile
        sizes = f"{tile.rows.size} queries x {tile.keys.size} keys x {tile.columns.size} columns"
        notes = (
            f"tile: {sizes}, {tile.threads} threads; {form}",
            matrix_note(self.dtype, self.context, tile.round_weights),
        )
        return self.kernel("attend", groups, tile.threads, stages=tile.stages, options=tile.options, notes=notes)

    def serial(self, stores: Sequence[Store], segments: Sequence[Segment]) -> Kernel:
        own = frozenset.intersection(*[one.own for one in segments])
        groups, _ = self.start(own, const(1))
        merged = State.empty(self, "merged_", self.row_axis, self.column_axis)
        self.stage_queries(segments)
        for segment in segments:
            span = capacity(segment.node, ranges_of(self.attention.rows))
            with (
                self.rounds(segment, own) as this,
                self.loop("chunk", self.floor(this.first, self.chunk), this.end, self.chunk, span) as chunk,
            ):
                state = State.empty(self, "", self.row_axis, self.column_axis)
                self.blocks_of(segment, this, state, chunk, chunk + self.chunk, span and minimum(span, self.chunk))
                merged.merge(self, state, self.log2_base)
        if self.tile.frugal:
            self.start(own, const(1), again=True)
        self.conclude(stores, merged)
        return self.done(groups, f"chunks of {self.chunk} keys in turn")

    def parallel(self, segment: Segment, slots: _Slots, first: Expr, count: Expr) -> Kernel:
        groups, slot = self.start(segment.own, count)
        state = State.empty(self, "", self.row_axis, self.column_axis)
        span = capacity(segment.node, ranges_of(self.attention.rows))
        with self.rounds(segment, segment.own) as this:
            chunk = self.let("chunk", self.floor(this.first, self.chunk) + slot * self.chunk)
            # Only a range that runs off its tensors has more chunks than slots; the last slot takes those too.
            end = select(slot < count - 1, chunk + self.chunk, LARGEST_SIZE)
            with self.block("if", None, [chunk < this.end]):
                self.stage_queries([segment])
                self.blocks_of(segment, this, state, chunk, end, span and minimum(span, self.chunk))
        at = [first + slot, *(self.scope[one].value for one in self.attention.rows)]
        for number, value in enumerate((state.top, state.mass)):
            self.put(slots.statistics, [*at, const(number)], value, self.row_ok & self.first_column)
        wanted = all_of([self.row_ok, self.column.valid, state.top > ABSENT])
        self.put(slots.totals, [*at, self.column.value], state.total, wanted)
        return self.done(groups, f"a workgroup for each chunk of {self.chunk} keys")

    def merge(self, stores: Sequence[Store], slots: _Slots, at_once: int) -> Kernel:
        tile = self.context.tiler.rows(RowsShape(static(extent_of(self.attention.columns)), False, 2, urgent=True))
        self.row_axis, self.column_axis = tile.rows, tile.lanes
        groups, _ = self.start(frozenset(), const(1))
        merged = State.empty(self, "merged_", self.row_axis, self.column_axis)
        rows = [self.scope[one].value for one in self.attention.rows]
        count = slots.totals.shape[0]
        with self.loop("slot", 0, count, at_once) as first:
            states = []
            for slot in (first + number for number in range(at_once)):
                there = self.row_ok & (slot < count)
                top, mass = (self.fetch(slots.statistics, [slot, *rows, const(n)], there) for n in range(2))
                top = select(slot < count, top, ABSENT)
                filled = all_of([there, self.column.valid, top > ABSENT])
                states.append(State(top, mass, self.fetch(slots.totals, [slot, *rows, self.column.value], filled)))
            for part in [state.mass for state in states] + [state.total for state in states]:
                self.add("keep", None, [part])
            for state in states:
                merged.merge(self, state, self.log2_base)
        self.conclude(stores, merged)
        return self.kernel("merge", groups, tile.threads, notes=("merges the chunks' states from the left",))

    def conclude(self, stores: Sequence[Store], state: State) -> None:
        scope, node = self.scope, self.attention.node
        for segment in self.attention.segments:
            if segment.is_single:
                score = self.value(segment.score, scope)
                value = select(score > ABSENT, self.value(segment.value, scope), 0)
                state.merge(self, State(score, const(1.0), value), self.log2_base)
        mean, lse = reductions.normalise(state.top, state.mass, state.total, self.log2_base)
        self.remember(reductions.log_sum_exp(node), scope, lse)
        if node.attr == "value":
            self.remember(node, scope, mean)
        for store in stores:
            per_row = store.domain.keys().isdisjoint(self.attention.columns)
            self.store([store], scope, self.row_ok & (self.first_column if per_row else self.column.valid))

    @staticmethod
    def floor(value: Expr, step: int) -> Expr:
        return value // step * step

    def least(self, name: str, value: Expr, among: Expr) -> Expr:
        return self.fold(name, "min", select(among, value, value.high)) if axes_of(value) else value

    def greatest(self, name: str, value: Expr, among: Expr) -> Expr:
        return self.fold(name, "max", select(among, value, value.low)) if axes_of(value) else value

    @contextlib.contextmanager
    def rounds(self, segment: Segment, uniform: frozenset[Expr]) -> Iterator[_Round]:
        scope, rows = self.scope, self.row_axis
        self.hoist([segment.score, segment.value], [segment.key], scope)
        low = self.let("low", maximum(self.value(segment.low, scope), -LARGEST_SIZE))
        high = self.let("high", minimum(self.value(segment.high, scope), LARGEST_SIZE))
        pickers = [one for one in scope if one in segment.own - uniform] + list(segment.selectors)
        picks = [self.let("selector", self.value(one, scope)) for one in pickers]
        active = self.row_ok & (low < high)

        def any_of(rows_wanted: Expr) -> Expr:
            return self.fold("any", "max", convert(rows_wanted, "i32")) > 0

        several = bool(axes_of(low, *picks))
        waiting = self.variable("waiting", active, [rows]) if several else active
        more = self.variable("more", any_of(waiting))
        with self.block("while" if several else "if", None, [more]):
            active, shared = waiting, dict(scope)
            chosen = {}
            for picker, pick in zip(pickers, picks, strict=True):
                chosen[picker] = self.least("chosen", pick, active)
                active = self.let("active", active & equal(pick, chosen[picker]))
            for one, place in scope.items():
                if one in self.attention.rows and one not in uniform:  # a place of its own keeps the two uses apart
                    shared[one] = Place(chosen.get(one, place.value), const(True), place.low, place.high)
            for selector in segment.selectors:
                self.remember(selector, shared, chosen[selector])
            first = self.let("first", self.least("first", low, active))
            if axes_of(low):
                active = self.let("active", active & (low <= self.greatest("reach", high, active & equal(low, first))))
            mine = self.let("my_high", select(active, high, low)) if several else high
            end = self.let("end", self.greatest("end", high, active))
            common = self.greatest("common_first", low, self.row_ok), self.least("common_end", mine, self.row_ok)
            yield _Round(shared, low, mine, first, end, *common)
            if several:
                self.set(waiting, waiting & ~active)
                self.set(more, any_of(waiting))

    def blocks_of(self, segment: Segment, this: _Round, state: State, low: Expr, high: Expr, span: Expr | None) -> None:
        """Takes a round's keys from `low` to `high` into `state`, a block at a time."""
        tile, keys = self.tile, self.tile.keys
        first, end = maximum(low, self.floor(this.first, keys.size)), minimum(high, this.end)
        running = state
        if tile.late_mass:
            running = State(state.top, self.variable("masses", const(0.0), [self.row_axis, keys]), state.total)
        with self.loop("block", first, end, keys.size, span, prefetch=True) as block:
            key = self.named(segment.key.attr, block + keys.lane)
            inside = self.named("key_ok", (key >= this.first) & (key < this.end))
            # A row meets its neighbours' keys too, so only what is true of every row's range may spare a check.
            ranges = ranges_of(self.attention.rows)
            lowest = const(0 if never_negative(segment.low, ranges) else I32_MIN)
            place = Place(key, inside, lowest, host_limit(segment.high, ranges) or const(I32_MAX))
            read = place
            if tile.frugal:  # past an end it reads that end's key again, which gets no weight, and so needs no mask
                nearest = self.let("nearest", minimum(maximum(key, this.first), this.end - 1))
                read = Place(nearest, const(True), place.low, place.high)
            scope, shared = self.scope | {segment.key: place}, this.scope | {segment.key: read}
            for product, axis in zip(segment.products, tile.depths, strict=False):
                dots = self.dots(product, axis, shared) * self.value(product.outside, scope)
                self.remember(product.reduction, scope, dots)
            score = self.variable("score", self.value(segment.score, scope), [self.row_axis, keys])
            with self.block("if", None, [(block < this.common_first) | (block + keys.size > this.common_end)]):
                self.set(score, select(self.in_range(this, block), score, ABSENT))
            kept = read.valid
            if segment.score.op == "select" and const(ABSENT) in segment.score.args:
                # A filter: a key that no row keeps may hold NaN, which a weight of 0 would not hide.
                test = self.value(segment.score.args[0], scope)
                if self.row_axis in axes_of(test):
                    best = self.fold("best", "max", select(self.row_ok, score, ABSENT), [self.row_axis])
                    kept = inside & (best > ABSENT)
                else:
                    kept = inside & (test if segment.score.args[2] is const(ABSENT) else ~test)
            self.absorb(running, score, zeroed(self.value(segment.value, shared), kept))
        if tile.late_mass:  # a row is in one round only, so the state's own mass is still 0 for those in this one
            self.set(state.mass, state.mass + self.fold("mass", "sum", running.mass, [keys]))

    def in_range(self, this: _Round, block: Expr) -> Expr:
        """Which rows see which keys of a block."""
        lane, ends = self.tile.keys.lane, (this.low, this.high)
        if not self.tile.frugal:
            return (block + lane >= this.low) & (block + lane < this.high)
        # Of a key's place in a matrix unit's result, only bits 1 and 2 follow the thread. The rest needs no register.
        low, high = (minimum(maximum(end, block), block + self.tile.keys.size) - block - (lane & 6) for end in ends)
        return ((lane & ~6) >= low) & ((lane & ~6) < high)

    def stage_queries(self, segments: Sequence[Segment]) -> None:
        """Loads the queries once, if they fit beside the keys and values."""
        queries = {
            self.operand(product.left, product, axis, const(0), self.scope): axis
            for segment in segments
            for product, axis in zip(segment.products, self.tile.depths, strict=False)
            if (static(product.ends[1] - product.ends[0]) or I32_MAX) <= axis.size
        }
        if self.tile.stage_queries and len(queries) <= len(self.tile.depths):
            for query, axis in queries.items():
                self.add("stage", None, [query], (self.row_axis, axis))

    def operand(self, side: Expr, product: Product, axis: Axis, first: Expr, scope: Scope) -> Expr:
        low, high = (self.value(end, scope) for end in product.ends)
        at = first + axis.lane
        inside = const(True) if (static(high - low) or 1) % axis.size == 0 else at < high - low
        place = Place(self.named(product.bound.attr, low + at), inside, *product.ends)
        return convert(zeroed(self.value(side, scope | {product.bound: place}), inside), self.dtype)

    def dots(self, product: Product, axis: Axis, shared: Scope) -> Expr:
        total = self.variable("dots", const(0.0), [self.row_axis, self.tile.keys])
        with self.loop("first_d", 0, self.value(product.ends[1] - product.ends[0], shared), axis.size) as first:
            query = self.operand(product.left, product, axis, first, self.scope)
            self.dot(total, query, self.operand(product.right, product, axis, first, shared), axis)
        return total

    def absorb(self, state: State, score: Expr, values: Expr) -> None:
        keys = self.tile.keys
        top = self.let("new_top", maximum(state.top, self.fold("block_top", "max", score, [keys])))
        base = self.let("base", finite(top))
        decay = self.let("decay", weight(state.top, base, self.log2_base))
        weights = self.let("weights", weight(score, base, self.log2_base))
        more = weights if self.tile.late_mass else self.fold("block_mass", "sum", weights, [keys])
        self.set(state.mass, apply("fma", state.mass, decay, more))
        self.set(state.top, top)
        weights = convert(weights, self.dtype) if self.tile.round_weights else weights
        self.dot(state.total, weights, convert(values, self.dtype), keys, decay)
