"""One workgroup's share of an `attend`: its queries, and the keys that they take in."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from deg.compiler.dtypes import I32_MAX, I32_MIN
from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import ceil_div, convert, equal, maximum, minimum, select
from deg.compiler.ir.bounds import host_limit, never_negative
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Store
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, If, Prefetch, Stage, axes_of
from deg.compiler.schedules.attention_form import Attention, Segment
from deg.compiler.schedules.parts.emit import Emitter, zeroed
from deg.compiler.schedules.parts.factors import Product
from deg.compiler.schedules.parts.places import Place, extent_of, ranges_of
from deg.compiler.schedules.parts.products import Side, Sum, Terms, load_operand, run_products
from deg.compiler.schedules.parts.rounds import Room, Round, block_start, ends_of, fits, rounds
from deg.compiler.schedules.parts.softmax import ABSENT, State
from deg.compiler.schedules.tiles import AttendTile


class Queries:
    """Places a tile of rows and columns. Each value of the indices in `own`, and each slot, has workgroups of its own.

    Placing them `again` after the keys frees the registers that would hold the outputs' addresses meanwhile.
    """

    def __init__(
        self, code: Emitter, attention: Attention, axes: tuple[Axis, Axis], own: frozenset[Expr], slots: Expr,
        again: bool = False,
    ) -> None:  # fmt: skip
        self.code, self.attention, (self.rows, self.columns) = code, attention, axes
        outer = {one: extent for one, extent in attention.rows.items() if one in own}
        self.inner = {one: extent for one, extent in attention.rows.items() if one not in own}
        tiles, width = ceil_div(extent_of(self.inner), self.rows.size), extent_of(attention.columns)
        chunks = maximum(ceil_div(width, self.columns.size), 1)
        self.slot, tile, which, chunk = code.places.group_digits([slots, tiles, extent_of(outer), chunks])
        tile = node("opaque", "i32", (tile,)) if again and tile.op != "const" else tile
        # Later queries have more keys when attention is causal, so their tiles go first.
        placed, self.row_ok = code.places.along(self.rows, self.inner, (tiles - 1 - tile) * self.rows.size)
        first = code.let("first_column", chunk * self.columns.size, below=LARGEST_SIZE)
        along, self.column_ok = code.places.along(self.columns, attention.columns, first)
        placed |= code.places.place(outer, which, const(True))
        self.scope = {one: placed[one] for one in attention.rows} | along
        self.at = [placed[one].value for one in attention.rows]
        self.column, self.first_column = first + self.columns.lane, equal(chunk, 0)
        self.log2_base = code.value(attention.node.args[0], self.scope)
        self.groups = slots * tiles * extent_of(outer) * chunks

    def empty_state(self, prefix: str = "") -> State:
        return State.empty(self.code, prefix, self.rows, self.columns)

    def rounds(self, segment: Segment, room: Room | None = None) -> AbstractContextManager[Round]:
        return rounds(self.code, segment, self.scope, self.rows, self.row_ok, set(self.inner), room)

    def any_outgrows(self, rooms: Mapping[Segment, Room]) -> Expr:
        """Whether some row has more keys in one of these segments than there is room for."""
        found = const(False)
        for segment, room in rooms.items():
            low, high, origin = ends_of(self.code, segment, self.scope)
            found |= (low < high) & ~fits(low, high, origin, room)
        return self.code.reduce("outgrown", Reducer.MAX, convert(self.row_ok & found, "i32")) > 0

    def terms(self, product: Product, axis: Axis, dtype: str) -> Terms:
        low, high = (self.code.value(end, self.scope) for end in product.ends)
        return Terms(axis, dtype, low, high - low)

    def stage(self, segments: Sequence[Segment], tile: AttendTile, dtype: str) -> None:
        """Loads the queries once, if they fit beside the keys and values."""
        side = Side(self.rows, self.scope)
        queries = {
            load_operand(self.code, product.left, product, side, self.terms(product, axis, dtype), const(0)): axis
            for segment in segments
            for product, axis in zip(segment.products, tile.depths, strict=False)
            if (static(product.ends[1] - product.ends[0]) or I32_MAX) <= axis.size
        }
        if tile.stage_queries and len(queries) <= len(tile.depths):
            for query, axis in queries.items():
                self.code.add(Stage(query, self.rows, axis))

    def take_keys(
        self, segment: Segment, this: Round, state: State, ends: tuple[Expr, Expr], span: Expr | None, tile: AttendTile,
        dtype: str,
    ) -> None:  # fmt: skip
        """Takes a round's keys between two ends into `state`, a block at a time."""
        code, keys, running = self.code, tile.keys, state
        first, end = maximum(ends[0], block_start(this.first, this.origin, keys.size)), minimum(ends[1], this.end)
        if tile.deferred_mass:
            running = State(state.top, code.variable("masses", const(0.0), [self.rows, keys]), state.total)
        with code.loop("block", first, end, keys.size, span, Prefetch.OPERANDS) as block:
            key = code.named(segment.key.attr, block + keys.lane)
            inside = code.named("key_ok", (key >= this.first) & (key < this.end))
            # A row meets its neighbours' keys too, so only what is true of every row's range may spare a check.
            ranges = ranges_of(self.attention.rows)
            lowest = const(0 if never_negative(segment.low, ranges) else I32_MIN)
            read = place = Place(key, inside, lowest, host_limit(segment.high, ranges) or const(I32_MAX))
            if tile.scarce_registers:  # past an end it reads that end's key, which gets no weight and so needs no mask
                nearest = code.let("nearest", minimum(maximum(key, this.first), this.end - 1))
                read = Place(nearest, const(True), place.low, place.high)
            scope, shared = self.scope | {segment.key: place}, this.scope | {segment.key: read}
            for product, axis in zip(segment.products, tile.depths, strict=False):
                one = Sum(product, Side(self.rows, scope), Side(keys, shared), "dots")
                code.remember(product.reduction, scope, *run_products(code, [one], self.terms(product, axis, dtype)))
            score = code.variable("score", code.value(segment.score, scope), [self.rows, keys])
            with code.block(If((block < this.common_first) | (block + keys.size > this.common_end))):
                seen = node("between", "bool", (block, keys.lane, this.low, this.high), tile.scarce_registers)
                code.set(score, select(seen, score, ABSENT))
            kept = read.valid
            if segment.score.op == "select" and const(ABSENT) in segment.score.args:
                # A filter: a key that no row keeps may hold NaN, which a weight of 0 would not hide.
                test = code.value(segment.score.args[0], scope)
                if self.rows in axes_of(test):
                    test = code.reduce("best", Reducer.MAX, select(self.row_ok, score, ABSENT), [self.rows]) > ABSENT
                elif segment.score.args[2] is not const(ABSENT):
                    test = ~test
                kept = inside & test
            values = convert(zeroed(code.value(segment.value, shared), kept), dtype)
            running.absorb(code, score, values, keys, self.log2_base, dtype if tile.round_weights else "f32")
        if tile.deferred_mass:  # a row is in one round only, so the state's own mass is still 0 for those in this one
            code.set(state.mass, state.mass + code.reduce("mass", Reducer.SUM, running.mass, [keys]))

    def conclude(self, stores: Sequence[Store], state: State) -> None:
        """Takes in the segments of one entry, and carries out the stores."""
        code, scope, attention = self.code, self.scope, self.attention
        for segment in attention.segments:
            if segment.is_single:
                score = code.value(segment.score, scope)
                value = select(score > ABSENT, code.value(segment.value, scope), 0)
                state.merge(code, State(score, const(1.0), value), self.log2_base)
        mean, lse = reductions.normalise(state.top, state.mass, state.total, self.log2_base)
        code.remember(reductions.log_sum_exp(attention.node), scope, lse)
        if attention.node.attr == "value":
            code.remember(attention.node, scope, mean)
        for store in stores:
            per_row = store.domain.keys().isdisjoint(attention.columns)
            code.store([store], scope, self.row_ok & (self.first_column if per_row else self.column_ok))
