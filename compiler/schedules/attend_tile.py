"""One workgroup's share of an `attend`: its queries, and the keys that they take in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from deg.compiler.dtypes import I32_MAX, I32_MIN
from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import bitcast, ceil_div, convert, equal, maximum, minimum, select
from deg.compiler.ir.bounds import host_limit, never_negative
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Store
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, If, Prefetch, Stage, axes_of
from deg.compiler.schedules.attention_form import Attention, Segment
from deg.compiler.schedules.parts.emit import Emitter, zeroed
from deg.compiler.schedules.parts.factors import Product
from deg.compiler.schedules.parts.places import Place, Scope, extent_of, ranges_of
from deg.compiler.schedules.parts.products import Side, Sum, Terms, load_operand, run_products
from deg.compiler.schedules.parts.rounds import Ends, Room, Round, any_of, block_start, rounds
from deg.compiler.schedules.parts.seams import Piece, Stretch, Wanted, meets_seam, seams, stretches, through_scalars
from deg.compiler.schedules.parts.softmax import ABSENT, State
from deg.compiler.schedules.tiles import AttendTile


def strips_of(attention: Attention, columns: Axis) -> Expr:
    """The workgroups that share out a row's columns."""
    return maximum(ceil_div(extent_of(attention.columns), columns.size), 1)


def in_order(
    code: Emitter, attention: Attention, axes: tuple[Axis, Axis], own: frozenset[Expr], slots: Expr, again: bool = False
) -> tuple[Queries, Expr, Expr]:
    """Places a tile of neighbouring rows. Each value of the indices in `own`, and each slot, has workgroups of its own.

    Also gives the workgroup's slot, and the number of workgroups. Placing the rows `again` after the keys frees the
    registers that would hold the outputs' addresses meanwhile.
    """
    outer = {one: extent for one, extent in attention.rows.items() if one in own}
    inner = {one: extent for one, extent in attention.rows.items() if one not in own}
    tiles, strips = ceil_div(extent_of(inner), axes[0].size), strips_of(attention, axes[1])
    slot, tile, which, strip = code.places.group_digits([slots, tiles, extent_of(outer), strips])
    tile = node("opaque", "i32", (tile,)) if again and tile.op != "const" else tile
    # Later queries have more keys when attention is causal, so their tiles go first.
    placed, row_ok = code.places.along(axes[0], inner, (tiles - 1 - tile) * axes[0].size)
    placed |= code.places.place(outer, which, const(True))
    queries = Queries(code, attention, axes, placed, row_ok, set(inner), strip)
    return queries, slot, slots * tiles * extent_of(outer) * strips


def _is_whole(product: Product, axis: Axis) -> bool:
    return (static(product.ends[1] - product.ends[0]) or I32_MAX) <= axis.size


class Queries:
    """A tile of rows, with one strip of their columns. The indices in `varying` differ among the rows."""

    def __init__(
        self, code: Emitter, attention: Attention, axes: tuple[Axis, Axis], placed: Scope, row_ok: Expr,
        varying: set[Expr], strip: Expr,
    ) -> None:  # fmt: skip
        self.code, self.attention, (self.rows, self.columns) = code, attention, axes
        self.row_ok, self.varying = row_ok, varying
        first = code.let("first_column", strip * self.columns.size, below=LARGEST_SIZE)
        along, self.column_ok = code.places.along(self.columns, attention.columns, first)
        self.scope = {one: placed[one] for one in attention.rows} | along
        self.at = [placed[one].value for one in attention.rows]
        self.column, self.first_column = first + self.columns.lane, equal(strip, 0)
        self.log2_base = code.value(attention.node.args[0], self.scope)

    def empty_state(self, prefix: str = "") -> State:
        return State.empty(self.code, prefix, self.rows, self.columns)

    def running(self, start: State, tile: AttendTile) -> State:
        """A state that a chunk's keys in several segments can go into."""
        return start.held(self.code, "", self.rows, self.columns, tile.keys if tile.deferred_mass else None)

    def sequence(self, last: Segment) -> list[Stretch]:
        for segment in (*last.before, last):
            self.code.hoist([segment.score, segment.value], [segment.key], self.scope)
        return stretches(self.code, last, self.scope)

    def rounds(self, segment: Segment, ends: Ends, room: Room | None = None) -> AbstractContextManager[Round]:
        return rounds(self.code, segment, ends, self.scope, self.rows, self.row_ok, self.varying, room)

    @contextmanager
    def at_seam(self, sequence: list[Stretch], tile: AttendTile) -> Iterator[Wanted]:
        """Gives the rows that meet the seam where the last stretch begins, in a block that may be skipped if none do.

        Where Triton holds the queries in registers, it would load a second copy of them for such a block.
        """
        rows = self.code.let("at_seam", self.row_ok & meets_seam(sequence, tile.keys.size))
        wanted, skips = (
            Wanted(rows, any_of(self.code, rows)),
            tile.scarce_registers or self.code.context.target.is_shader,
        )
        with self.code.block(If(wanted.any if skips else const(True))):
            yield wanted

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
            if _is_whole(product, axis)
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
        if tile.deferred_mass and keys not in axes_of(state.mass):
            running = State(state.top, code.variable("masses", const(0.0), [self.rows, keys]), state.total)
        with code.loop("block", first, end, keys.size, span, Prefetch.OPERANDS) as block:
            key, nearest = block + keys.lane, None
            if tile.scarce_registers:  # past an end it reads that end's key, which gets no weight and so needs no mask
                nearest = code.let("nearest", minimum(maximum(key, this.first), this.end - 1))
            piece = Piece(segment, this.scope, block, (key >= this.first) & (key < this.end), this.low, this.high)
            partly = (block < this.common_first) | (block + keys.size > this.common_end)
            score, scope, shared = self.scores(piece, partly, tile, dtype, nearest)
            kept = shared[segment.key].valid
            if segment.score.op == "select" and const(ABSENT) in segment.score.args:
                # A filter: a key that no row keeps may hold NaN, which a weight of 0 would not hide.
                test = code.value(segment.score.args[0], scope)
                if self.rows in axes_of(test):
                    test = self.best(select(self.row_ok, score, ABSENT)) > ABSENT
                elif segment.score.args[2] is not const(ABSENT):
                    test = ~test
                kept = piece.inside & test
            values = convert(zeroed(code.value(segment.value, shared), kept), dtype)
            running.absorb(code, score, values, tile, self.log2_base, dtype)
        if running is not state:  # a row is in one round only, so the state's own mass is still 0 for those in this one
            code.set(state.mass, state.mass + running.summed(code, keys).mass)

    def take_seam(self, sequence: list[Stretch], wanted: Wanted, state: State, tile: AttendTile, dtype: str) -> None:
        with seams(self.code, sequence, self.scope, (self.rows, tile.keys), wanted, self.varying) as pieces:
            self.take_pieces(pieces, state, tile, dtype)

    def take_pieces(self, pieces: Sequence[Piece], state: State, tile: AttendTile, dtype: str) -> None:
        """Takes one block, whose lanes come from several segments, into `state`."""
        code, keys = self.code, tile.keys
        score, reads = code.variable("score", const(ABSENT), [self.rows, keys]), []
        for piece in pieces:
            key, (low, high) = piece.block + keys.lane, self.limits(piece.segment)
            read = piece._replace(inside=piece.inside & (key >= low) & (key < high))
            # Queries that are read in parts would all stay in registers, from one piece to the next in a block.
            with code.block(If(const(True) if self.holds(piece.segment, tile) else piece.block < high)):
                scores, _, shared = self.scores(read, const(True), tile, dtype)
                code.set(score, select(piece.inside, scores, score))
            reads.append(convert(code.value(piece.segment.value, shared), dtype))
        seen = through_scalars(code, self.best(score) > ABSENT, keys)
        # A shader would widen a value to choose it, which might flush it, so there its bits are chosen.
        held = "i32" if code.context.target.is_shader else dtype
        chosen = const(0, held)
        for piece, values in zip(pieces, reads, strict=True):
            chosen = select(seen & piece.inside, values if held == dtype else bitcast(values, held), chosen)
        values = chosen if held == dtype else bitcast(chosen, dtype)
        state.absorb(code, score, values, tile, self.log2_base, dtype)

    def holds(self, segment: Segment, tile: AttendTile) -> bool:
        """Whether a segment's products each take all their terms at once."""
        return all(_is_whole(*pair) for pair in zip(segment.products, tile.depths, strict=False))

    def best(self, score: Expr) -> Expr:
        """Each key's highest score."""
        return self.code.reduce("best", Reducer.MAX, score, [self.rows])

    def limits(self, segment: Segment) -> tuple[Expr, Expr]:
        """A row meets its neighbours' keys too, so only what is true of every row's range may spare a check."""
        ranges = ranges_of(self.attention.rows)
        lowest = const(0 if never_negative(segment.low, ranges) else I32_MIN)
        return lowest, host_limit(segment.high, ranges) or const(I32_MAX)

    def scores(
        self, piece: Piece, partly: Expr, tile: AttendTile, dtype: str, nearest: Expr | None = None
    ) -> tuple[Expr, Scope, Scope]:
        """A block's scores, their scope, and that of its values. `partly` is whether some row does not see it all."""
        code, keys, segment, block = self.code, tile.keys, piece.segment, piece.block
        key, inside = code.named(segment.key.attr, block + keys.lane), code.named("key_ok", piece.inside)
        place = Place(key, inside, *self.limits(segment))
        read = place if nearest is None else Place(nearest, const(True), place.low, place.high)
        # A score outside the range is dropped, so a bias needs only its tensor's mask, and can be read in vectors.
        scored = Place(key, (key >= place.low) & (key < place.high), place.low, place.high)
        scope, shared = self.scope | {segment.key: scored}, piece.scope | {segment.key: read}
        for product, axis in zip(segment.products, tile.depths, strict=False):
            one = Sum(product, Side(self.rows, scope), Side(keys, shared), "dots")
            code.remember(product.reduction, scope, *run_products(code, [one], self.terms(product, axis, dtype)))
        score = code.variable("score", code.value(segment.score, scope), [self.rows, keys])
        with code.block(If(partly)):
            seen = node("between", "bool", (block, keys.lane, piece.low, piece.high), tile.scarce_registers)
            code.set(score, select(seen, score, ABSENT))
        return score, scope, shared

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
