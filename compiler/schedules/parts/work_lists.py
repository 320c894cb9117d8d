"""Lists on the device the tiles of an attention whose rows pick their keys through tensors.

A *token* is the rows that have one range of one sequence, such as the query heads of a group. Two small passes work on
windows of tokens, and compare every pair in a window, so they need no atomics and their time is linear:

1. `sort` ranks the tokens by their sequence, and then by the end of their range. It cuts each sequence into tiles, from
   the end. A tile's last token *leads* it, and records its size.
2. `number` gives the tiles their places in a list for each size of tile, the longest first. A tile that is thin or long
   is *cut*, for as long as the slots last: each of its later chunks becomes an item of its own.

A tile's first item may be any run of chunks from the sequence's start, since they are merged from the left. Its last
item is seldom a whole chunk, so those are taken after all the others, the longest first, and even out the cores' loads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from deg.compiler.dtypes import I32_MIN
from deg.compiler.ir.algebra import apply, ceil_div, convert, equal, maximum, minimum, select
from deg.compiler.ir.expr import Expr, Operand, const, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Domain, Tensor, loads_in
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import If, Kernel
from deg.compiler.schedules.attention_form import Attention, Segment
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.places import Scope, extent_of
from deg.compiler.schedules.parts.rounds import any_of, block_start, ends_of
from deg.compiler.schedules.tiles import RowsShape, RowsTile

WINDOW = 2048
MOST_SLOTS = 2**18  # in one window; sums of slots over a window then fit in 32 bits

_ORDER, _MERGES, _ITEMS = range(3)
"""The lists. Each size of tile has two from `_ITEMS` on: its tiles' last items, and their earlier ones."""


@dataclass(frozen=True)
class Tokens:
    """How an attention's rows fall into tokens."""

    indices: Domain
    members: Domain
    """A token's rows."""
    outer: Domain
    """Indices with keys of their own, which share one list."""
    names: tuple[Expr, ...]
    """Tokens that agree in these are of one sequence."""

    @property
    def count(self) -> Expr:
        return extent_of(self.indices)


def tokens_of(attention: Attention) -> Tokens | None:
    """If rows that could share a tile may find in tensors that they have different keys."""
    if len(attention.ranged) != 1 or not static(extent_of(attention.columns)):
        return None
    (segment,) = attention.ranged
    moving = [segment.origin] if segment.origin.free - segment.own else []
    placing = [*segment.selectors, segment.origin, segment.low, segment.high]
    if not (segment.selectors or loads_in(moving)) or any(one.heavy for one in placing):
        return None
    used = frozenset().union(*[one.free for one in placing])
    indices = {one: extent for one, extent in attention.rows.items() if one in used or not static(extent)}
    rest = {one: extent for one, extent in attention.rows.items() if one not in indices}
    members, outer = ({one: n for one, n in rest.items() if (one in segment.own) == own} for own in (False, True))
    return Tokens(
        indices, members, outer, (*(one for one in indices if one in segment.own), *segment.selectors, *moving)
    )


@dataclass(frozen=True)
class Item:
    """One workgroup's work."""

    rank: Expr
    count: Expr
    """It has so many tokens from that rank on."""
    start: Expr
    stop: Expr
    """The keys between which its chunks begin."""
    slot: Expr
    """Of its first token, or -1 if it has all its tokens' keys."""


@dataclass(frozen=True)
class Merge:
    """The slots of a token that was cut."""

    token: Expr
    first: Expr
    step: Expr
    count: Expr


@dataclass(frozen=True)
class _Tile:
    """What `sort` found, as `number` sees it."""

    count: Expr
    length: Expr
    chunks: Expr
    size: Expr


@dataclass(frozen=True)
class WorkLists:
    context: Context
    segment: Segment
    tokens: Tokens
    sizes: tuple[int, ...]
    """The most tokens in each size of tile: one number, or two that rise."""
    chunk: int
    slots: Expr
    """That a window may use."""
    ranked: Tensor
    lists: Tensor

    @staticmethod
    def of(
        context: Context, segment: Segment, tokens: Tokens, sizes: tuple[int, ...], chunk: int, slots: Expr
    ) -> "WorkLists":
        length = maximum(maximum(window_size(tokens), slots), len(sizes))
        ranked = context.new_scratch("ranked", "i32", [const(4), tokens.count])
        shape = [length, windows(tokens), const(_ITEMS + 2 * len(sizes)), const(5)]
        return WorkLists(
            context, segment, tokens, sizes, chunk, slots, ranked, context.new_scratch("work", "i32", shape)
        )

    @property
    def few(self) -> int:
        """Up to this many tokens go in small tiles."""
        return max(self.sizes[0], self.sizes[-1] // 4)

    @cached_property
    def tile(self) -> RowsTile:
        return self.context.tiler.rows(RowsShape(512, True, 4, latency_bound=True))

    def most_tiles(self, size: int) -> Expr:
        """Of one size, in a window."""
        return window_size(self.tokens) // (self.few + 1 if size else 1)

    def read(self, code: Emitter, window: Expr, which: Operand, place: Expr, field: int, mask: Expr) -> Expr:
        return code.fetch(self.lists, [place, window, const(0) + which, const(field)], mask)

    def token_at(self, code: Emitter, window: Expr, rank: Expr, mask: Expr) -> Expr:
        return self.read(code, window, _ORDER, rank, 0, mask)

    def totals(self, code: Emitter, window: Expr, size: int) -> tuple[Expr, Expr, Expr]:
        """The lengths of this size's lists of last and earlier items, and of the list of merges."""
        last, earlier, merges = (self.read(code, window, _ORDER, const(size), n, const(True)) for n in (1, 2, 3))
        return code.let("tiles", last), code.let("earlier", earlier), code.let("merges", merges)

    def item(self, code: Emitter, window: Expr, size: int, number: Expr, earlier: Expr) -> Item:
        which = _ITEMS + 2 * size + convert(number < earlier, "i32")
        place, names = select(number < earlier, number, number - earlier), ("rank", "tokens", "start", "stop", "slot")
        return Item(
            *(code.let(name, self.read(code, window, which, place, n, const(True))) for n, name in enumerate(names))
        )

    def merge(self, code: Emitter, window: Expr, number: Expr, mask: Expr) -> Merge:
        names = enumerate(("token", "slot", "step", "count"))
        return Merge(*(code.let(name, self.read(code, window, _MERGES, number, n, mask)) for n, name in names))

    def sort(self) -> Kernel:
        code, tile, total = Emitter(self.context), self.tile, self.tokens.count
        (group,) = code.places.group_digits([const(0)])
        first = code.let("first_token", group * tile.rows.size, below=LARGEST_SIZE)
        scope, ok = code.places.along(tile.rows, self.tokens.indices, first)
        start, token = code.let("window_start", first // WINDOW * WINDOW), first + tile.rows.lane
        names, end, (low, high, origin) = *self.describe(code, scope), ends_of(code, self.segment, scope)
        counters = [code.variable(name, const(0), [tile.rows, tile.lanes]) for name in ("lower", "ahead", "behind")]
        with code.loop("others", start, minimum(start + WINDOW, total), tile.lanes.size, const(WINDOW)) as others:
            other = others + tile.lanes.lane
            there = (other < total) & (other < start + WINDOW)
            its_names, its_end = self.describe(code, code.places.place(self.tokens.indices, other, there))
            lower, same = const(False), there
            for its, mine in zip(its_names, names, strict=True):
                lower, same = lower | (same & (its < mine)), same & equal(its, mine)
            ahead = (its_end < end) | (equal(its_end, end) & (other < token))
            for counter, test in zip(counters, (lower, same & ahead, same & ~ahead), strict=True):
                code.set(counter, counter + convert(test, "i32"))
        lower, ahead, rest = (code.reduce("count", Reducer.SUM, one, [tile.lanes]) for one in counters)
        small, large = self.sizes[0], self.sizes[-1]
        behind = code.let("behind", (rest - 1) % large)
        is_small = code.let("small", behind + ahead < self.few)
        leads = equal(select(is_small, behind % small, behind), 0)
        count = select(leads, minimum(select(is_small, small, large), ahead + 1), 0)
        length = select(low < high, maximum(high - block_start(low, origin, self.chunk), 1), 1)
        stop = select(low < high, block_start(high - 1, origin, self.chunk) + self.chunk, 0)
        for field, value in enumerate((token, count, length, stop)):
            code.put(self.ranked, [const(field), start + lower + ahead], value, ok)
        notes = ["sorts the tokens by sequence and position, and cuts them into tiles"]
        return code.kernel("sort", ceil_div(total, tile.rows.size), tile.threads, notes)

    def describe(self, code: Emitter, scope: Scope) -> tuple[list[Expr], Expr]:
        """What tokens are sorted by. Those with no keys come first, so a tile's last token has its last key."""
        names = [code.let("name", code.value(one, scope)) for one in self.tokens.names]
        low, high, _ = ends_of(code, self.segment, scope)
        return names, code.let("end", select(low < high, high, I32_MIN))

    def tile_at(self, code: Emitter, at: Expr, mask: Expr) -> _Tile:
        count, length = (code.let("tile", code.fetch(self.ranked, [const(field), at], mask)) for field in (1, 2))
        chunks = minimum(maximum(length - 1, 0) // self.chunk + 1, MOST_SLOTS)
        return _Tile(count, length, chunks, convert(count > self.sizes[0], "i32"))

    def number(self) -> Kernel:
        code, tile, kinds = Emitter(self.context), self.tile, len(self.sizes)
        # After a window's tokens comes an empty tile of each size, whose place is the length of its lists.
        each = ceil_div(window_size(self.tokens) + kinds, tile.rows.size)
        window, group = code.places.group_digits([windows(self.tokens), each])
        start = code.let("window_start", window * WINDOW, below=LARGEST_SIZE)
        size = code.let("window_size", minimum(self.tokens.count - start, WINDOW))
        rank = code.let("first_rank", group * tile.rows.size, below=LARGEST_SIZE) + tile.rows.lane
        real, closing = rank < size, (rank >= size) & (rank < size + kinds)

        def put(which: Operand, place: Expr, values: Sequence[Expr], mask: Expr, first: int = 0) -> None:
            for field, value in enumerate(values, first):
                code.put(self.lists, [place, window, const(0) + which, const(field)], value, mask)

        put(_ORDER, rank, [code.fetch(self.ranked, [const(0), start + rank], real)], real)
        mine = self.tile_at(code, start + rank, real)
        mine, leads = replace(mine, size=select(real, mine.size, rank - size)), mine.count > 0
        with code.block(If(any_of(code, leads | closing))):
            wanted, (tiles, earlier, slot, merges) = self.ahead_of(code, mine, rank, start, size)
            put(_ORDER, mine.size, [tiles, minimum(earlier, self.slots), merges], closing, first=1)
            fitting = apply("quot", maximum(self.slots - slot, 0), maximum(mine.count, 1))
            items = code.let("items", select(wanted, maximum(minimum(fitting, mine.chunks), 1), 1))
            first = rank + 1 - mine.count
            stop = code.let("stop", code.fetch(self.ranked, [const(3), start + rank], leads) - (items - 1) * self.chunk)

            def item(step: Expr) -> list[Expr]:
                ends = select(step > 0, stop + (step - 1) * self.chunk, I32_MIN), stop + step * self.chunk
                return [*ends, select(items > 1, slot + step * mine.count, -1)]

            put(_ITEMS + 2 * mine.size, tiles, [first, mine.count, *item(items - 1)], leads)
            # Places that were kept for items with no slots get items with no tokens.
            kept = code.let("kept", select(wanted, minimum(mine.chunks - 1, self.slots - earlier), 0))
            most = code.reduce("most", Reducer.MAX, kept)
            with code.loop("item", 0, most, tile.lanes.size, self.slots) as done:
                step = done + tile.lanes.lane
                fields = first, select(step + 1 < items, mine.count, 0), *item(step)
                put(_ITEMS + 2 * mine.size + 1, earlier + step, fields, step < kept)
            with code.loop("member", 0, self.sizes[-1], tile.lanes.size) as done:
                member = done + tile.lanes.lane
                listed = wanted & (member < mine.count)
                token = code.fetch(self.ranked, [const(0), start + first + member], listed)
                put(_MERGES, merges + member, [token, slot + member, mine.count, select(items > 1, items, 0)], listed)
        notes = ["lists the tiles, the longest first, and cuts some into chunks"]
        return code.kernel("list", windows(self.tokens) * each, tile.threads, notes)

    def ahead_of(self, code: Emitter, mine: _Tile, rank: Expr, start: Expr, size: Expr) -> tuple[Expr, list[Expr]]:
        """Whether these tiles are to be cut, and the tiles, earlier items, slots and merges that come before theirs."""
        tile, large = self.tile, len(self.sizes) - 1
        load = code.variable("load", const(0), [tile.lanes])
        with code.loop("others", 0, size, tile.lanes.size, const(WINDOW)) as others:
            its = self.tile_at(code, start + others + tile.lanes.lane, others + tile.lanes.lane < size)
            code.set(load, load + select((its.count > 0) & equal(its.size, large), its.chunks, 0))
        share = convert(extent_of(self.tokens.outer) * windows(self.tokens), "f32") * (0.5 / self.context.target.cores)
        # Half of what each core has to do, in chunks. A longer tile would still run when the others have ended.
        longest = code.let("longest", convert(code.reduce("load", Reducer.SUM, load), "f32") * share)

        def is_cut(one: _Tile) -> Expr:
            thin = (one.count <= self.sizes[-1] // 2) | (convert(one.chunks, "f32") > longest)
            return (one.count > 0) & (one.chunks > 1) & thin

        def last_item(one: _Tile) -> Expr:
            return select(is_cut(one), (one.length - 1) % self.chunk + 1, one.length)

        names = "tiles", "earlier", "slot", "merges"
        sums = [code.variable(name, const(0), [tile.rows, tile.lanes]) for name in names]
        with code.loop("others", 0, size, tile.lanes.size, const(WINDOW)) as others:
            other = others + tile.lanes.lane
            its = self.tile_at(code, start + other, other < size)
            before, ends_before = (
                (its.count > 0) & ((theirs > own) | (equal(theirs, own) & (other < rank)))
                for theirs, own in ((its.length, mine.length), (last_item(its), last_item(mine)))
            )
            alike, cut = equal(its.size, mine.size), convert(is_cut(its), "i32")
            items = (ends_before & alike, const(1)), (before & alike, cut * (its.chunks - 1))
            states = (before, cut * its.chunks * its.count), (before, cut * its.count)
            for total, (counts, amount) in zip(sums, (*items, *states), strict=True):
                code.set(total, total + select(counts, amount, 0))
        return code.let("cut", is_cut(mine)), [code.reduce("sum", Reducer.SUM, one, [tile.lanes]) for one in sums]


def windows(tokens: Tokens) -> Expr:
    return ceil_div(tokens.count, WINDOW)


def window_size(tokens: Tokens) -> Expr:
    return minimum(tokens.count, WINDOW)
