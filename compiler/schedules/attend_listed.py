"""The *listed* form of attention, for rows that pick their keys through tensors, as the tokens of a ragged batch do.

The device lists the work (`parts/work_lists.py`), so that a tile holds tokens of one sequence wherever they are in the
batch. A few tokens go in a small tile, and many in a large one. The host sizes each grid for a usual call: surplus
workgroups leave at once, and too few take several items each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.algebra import apply, ceil_div, maximum, minimum, select
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.plan import Branch, Step
from deg.compiler.ir.program import Tensor, tensors_read
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import If, Kernel, While
from deg.compiler.schedules import attend_short
from deg.compiler.schedules.attend_forms import MOST_SCRATCH, Forms
from deg.compiler.schedules.attend_tile import Queries, strips_of
from deg.compiler.schedules.parts.dispatches import admit_next, wait_if
from deg.compiler.schedules.parts.emit import Emitter
from deg.compiler.schedules.parts.places import extent_of
from deg.compiler.schedules.parts.slots import Slots
from deg.compiler.schedules.parts.work_lists import MOST_SLOTS, Tokens, WorkLists, window_size, windows
from deg.compiler.schedules.tiles import AttendTile

_UNLISTED = 4  # tokens; the two passes of a list cost more than so few can save by sharing
_THREADS_A_CORE = 2048  # in a grid of small tiles: several waves, but few enough that empty ones cost little
_SHADER_THREADS_A_CORE = 1024  # where they cost more
_MERGED_AT_ONCE = 8  # each slot has an address of its own here, which takes registers
_LIST_BYTES = 120  # for each slot


def schedule(forms: Forms, tokens: Tokens) -> Step:
    (segment,), members = forms.attention.ranged, _size(extent_of(tokens.members))
    offered = [tile for _, tile in forms.tiles.parallel]
    small = next((tile for tile in offered if tile.rows.size >= members), offered[-1])
    large = forms.tiles.serial
    tiles = (small, large) if _tokens_in(small, members) < _tokens_in(large, members) else (large,)
    chunks, allowed = minimum(forms.room(segment).chunks, MOST_SLOTS), _affordable_slots(forms, tokens)
    choices = attend_short.choices(forms, small, frozenset(tokens.indices), const(True))
    if forms.is_proved(segment):
        partials = forms.partials([segment])
        each = forms.parallel(small, segment, partials, segment.own | set(tokens.indices))
        few = (tokens.count <= _UNLISTED) & (minimum(tokens.count, _UNLISTED) * forms.room(segment).chunks <= allowed)
        choices.append((few, (each, forms.merge(partials))))
    slots = minimum(allowed // maximum(windows(tokens), 1), select(chunks > 1, window_size(tokens) * chunks, 0))
    sizes = tuple(_tokens_in(tile, members) for tile in tiles)
    lists = WorkLists.of(forms.context, segment, tokens, sizes, forms.tiles.split, slots)
    listed = _Listed(forms, lists, chunks)
    attends: list[Kernel] = []
    for size, tile in reversed(list(enumerate(tiles))):
        attends.append(listed.attend(tile, size, attends[-1] if attends else None))
    return Branch((*choices, (const(True), (lists.sort(), lists.number(), *attends, listed.merge()))))


def _size(extent: Expr) -> int:
    return int(static(extent) or 1)


def _tokens_in(tile: AttendTile, members: int) -> int:
    return max(tile.rows.size // members, 1)


def _affordable_slots(forms: Forms, tokens: Tokens) -> Expr:
    """The tokens' states that fit in a quarter of the memory of the attention's own tensors."""
    rows = _size(extent_of(tokens.members | tokens.outer))
    cost = rows * (_size(extent_of(forms.attention.columns)) + 2) * 4 + _LIST_BYTES
    most = min(min(MOST_SCRATCH // 2, forms.context.target.binding_bytes) // cost, MOST_SLOTS)
    used = tensors_read(forms.stores) | {store.tensor for store in forms.stores}
    present = sorted((one.stored or one for one in used if one.fill is None), key=lambda one: one.name)
    return minimum(sum((_times_in(one, 4 * cost, most) for one in present if len(one.shape) > 1), const(0)), most)


def _times_in(tensor: Tensor, size: int, most: int) -> Expr:
    """About how many times a tensor holds `size` bytes, up to `most`. No step of it overflows."""
    fixed, count = DTYPES[tensor.dtype].size, const(1)
    for extent in tensor.shape:
        if extent.op == "const":
            fixed *= extent.attr
        elif count is const(1):
            count = maximum(extent, 0)
        else:
            count = minimum(count, const(LARGEST_SIZE) // maximum(extent, 1)) * maximum(extent, 0)
    if fixed < size:
        return minimum(count // -(-size // max(fixed, 1)), most)
    each = min(fixed // size, max(most, 1))
    return minimum(count, most // each + 1) * each


@contextmanager
def _in_turn(code: Emitter, first: Expr, total: Expr, step: Expr) -> Iterator[Expr]:
    number = code.variable("next", first)
    with code.block(If(first < total)), code.block(While(number < total)):
        yield code.let("number", number, below=LARGEST_SIZE)
        code.set(number, number + step)


@contextmanager
def _last_apart(code: Emitter, first: Expr, total: Expr, grid: Expr) -> Iterator[Expr]:
    """As `_in_turn`, but each workgroup ends with one of the last items. Those that start late then have the least."""
    surplus = code.let("surplus", maximum(total - grid, 0))
    with _in_turn(code, first, select(first < total, surplus + grid, 0), grid) as turn:
        yield code.let("number", select(turn < surplus, turn, surplus + first), below=LARGEST_SIZE)


@dataclass(frozen=True)
class _Listed:
    forms: Forms
    lists: WorkLists
    chunks: Expr
    """The host's estimate of the most that a token has."""

    @cached_property
    def slots(self) -> Slots:
        tokens, width = self.lists.tokens, extent_of(self.forms.attention.columns)
        shape = [self.lists.slots, windows(tokens), *tokens.outer.values(), *tokens.members.values()]
        return Slots.of(self.forms.context, shape, width)

    def at(self, queries: Queries, window: Expr, slot: Expr) -> list[Expr]:
        tokens = self.lists.tokens
        return [slot, window, *(queries.scope[one].value for one in tokens.outer | tokens.members)]

    def grid(self, most: Expr, usual: Expr) -> Expr:
        """A device that limits loops gets a workgroup for each item."""
        return most if self.forms.context.target.loop_limit else minimum(most, maximum(usual, 1))

    def attend(self, tile: AttendTile, size: int, beside: Kernel | None) -> Kernel:
        """`beside` is the dispatch before, if that takes other tiles, and so need not be waited for."""
        forms, lists, tokens = self.forms, self.lists, self.lists.tokens
        code, attention, cores = Emitter(forms.context, tile.chains), forms.attention, forms.context.target.cores
        members = _size(extent_of(tokens.members))
        extents = [windows(tokens), extent_of(tokens.outer), const(-(-members // tile.rows.size))]
        extents.append(strips_of(attention, tile.columns))
        others = extents[0] * extents[1] * extents[2] * extents[3]
        tiles = lists.most_tiles(size)
        small, large = (_SHADER_THREADS_A_CORE, 1) if forms.context.target.is_shader else (_THREADS_A_CORE, 2)
        usual = const(large * cores if size else small * cores // tile.threads) // maximum(others, 1)
        if size == len(lists.sizes) - 1:
            usual = maximum(usual, 2 * ceil_div(window_size(tokens), lists.sizes[size]))
        grid = self.grid(tiles + minimum(tiles * (maximum(self.chunks, 1) - 1), lists.slots), usual)
        first, window, which, piece, strip = code.places.group_digits([grid, *extents])
        outer = code.places.place(tokens.outer, which, const(True))
        row = piece * tile.rows.size + tile.rows.lane

        def placed(rank: Expr, count: Expr) -> Queries:
            ok = code.named("query_ok", row // members < count)
            # The tokens stay loads, not variables, so that any thread can load any row's query.
            scope = code.places.place(tokens.indices, lists.token_at(code, window, rank + row // members, ok), ok)
            scope |= code.places.place(tokens.members, row % members, ok)
            return Queries(code, attention, (tile.rows, tile.columns), scope | outer, ok, set(scope), strip)

        if beside:
            wait_if(code, beside.groups < 1)
        elif len(lists.sizes) > 1:
            admit_next(code)
        count, earlier, _ = lists.totals(code, window, size)
        with _last_apart(code, first, count + earlier, grid) as number:
            item = lists.item(code, window, size, number, earlier)
            with code.block(If(item.count > 0)):
                queries = placed(item.rank, item.count)
                merged = queries.empty_state("merged_")
                queries.stage(attention.ranged, tile, forms.dtype)
                forms.take_chunks(queries, tile, lists.segment, merged, (item.start, item.stop))
                if tile.scarce_registers:
                    queries = placed(*(node("opaque", "i32", (one,)) for one in (item.rank, item.count)))
                with code.block(If(item.slot < 0)):
                    queries.conclude(forms.stores, merged)
                with code.block(If(item.slot >= 0)):
                    self.slots.put(queries, self.at(queries, window, item.slot + row // members), merged)
        form = f"listed tiles of up to {lists.sizes[size]} tokens of one sequence, in chunks of {lists.chunk} keys"
        return forms.kernel(code, grid * others, tile, form)

    def merge(self) -> Kernel:
        forms, lists, tokens = self.forms, self.lists, self.lists.tokens
        code, tile, rows = Emitter(forms.context), forms.merging_tile(), tokens.outer | tokens.members
        each, strips = _size(extent_of(rows)), strips_of(forms.attention, tile.lanes)
        most = ceil_div(minimum(window_size(tokens), lists.slots // 2) * each, tile.rows.size)
        usual = const(_THREADS_A_CORE * forms.context.target.cores // max(tile.threads, 64))
        grid = self.grid(most, usual // maximum(windows(tokens) * strips, 1))
        first, window, strip = code.places.group_digits([grid, windows(tokens), strips])
        total = code.let("rows", lists.totals(code, window, 0)[2] * each)
        with _in_turn(code, first * tile.rows.size, total, grid * tile.rows.size) as number:
            row = number + tile.rows.lane
            merge = lists.merge(code, window, apply("quot", row, each), row < total)
            token, slot, step, count = merge.token, merge.first, merge.step, merge.count
            ok = code.let("row_ok", count > 0)
            scope = code.places.place(tokens.indices, token, ok) | code.places.place(rows, apply("rem", row, each), ok)
            queries = Queries(code, forms.attention, (tile.rows, tile.lanes), scope, ok, set(scope), strip)
            merged, at_once = queries.empty_state("merged_"), min(forms.tiles.merged_at_once, _MERGED_AT_ONCE)
            longest = code.reduce("longest", Reducer.MAX, count)
            self.slots.merge_into(
                merged,
                queries,
                count,
                lambda n: self.at(queries, window, slot + n * step),
                at_once,
                longest,
                self.chunks,
            )
            queries.conclude(forms.stores, merged)
        return forms.merging_kernel(code, grid * windows(tokens) * strips, tile)
