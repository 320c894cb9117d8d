"""The sieve schedule: a workgroup finds a row's `cutoff`, from the blocks whose greatest key reaches its pivot.

The tile is some slots by the terms of a block, and the blocks are dealt to the slots in turn. So a lane always gets
the same terms in the same order, and the weight above a pivot has the same bits however the search came to it.

The first pivots let through a few blocks, then eight times as many, and so on. Once the terms that pass weigh enough,
and no lane has more than a few, the search ends among those in registers. One workgroup's instructions bound its
time, so the tile is small, and a first look at a block only notes where the terms that pass are.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from deg.compiler.ir import ordering, tile
from deg.compiler.ir.algebra import apply, bitcast, convert, equal, maximum, minimum, select
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.ordering import BLOCK
from deg.compiler.ir.program import Store
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Kernel
from deg.compiler.schedules.parts import choosing
from deg.compiler.schedules.parts.choosing import ROUNDS, advance
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.places import Place, Scope, extent_of
from deg.compiler.schedules.tiles import SieveTile

_FIRST_BLOCKS = 32  # where the weights do not say how many terms are needed
_GROWTH = 8
_HELD = 4  # terms a lane: with 3, one of 64 rows would often have too many in some lane
_MOST_STEPS = 64  # blocks a slot, beyond which their terms are not likely to fit


def schedule(stores: Sequence[Store], context: Context) -> Kernel:
    """The stores have one domain."""
    form, domain = context.tiler.sieve(BLOCK), stores[0].domain
    code = Emitter(context, chains=1)  # the variant for an aligned length must add in the same order
    scope = code.places.place(domain, code.places.group_digits([const(0)])[0], const(True))
    code.places.counts.append(extent_of(domain))
    tops: dict[tuple[object, ...], tuple[list[Expr], Expr]] = {}
    for store in stores:
        code.axes_for = lambda _: [form.flat]
        code.hoist([store.value.args[2]], [store.value.attr[1]], scope)
        code.axes_for = lambda _: []
        search = _Search(code, store, scope, form)
        if (row := (search.maxima.attr, *search.maxima.args[:-1])) not in tops:
            tops[row] = search.tops()
        code.remember(store.value, scope, search.result(*tops[row]))
    code.store(stores, scope)
    note = f"tile: {form.slots.size} blocks of {BLOCK} terms, {form.threads} threads"
    return code.kernel("sieve", extent_of(domain), form.threads, [note])


class _Search:
    def __init__(self, code: Emitter, store: Store, scope: Scope, form: SieveTile) -> None:
        self.code, self.scope, self.form, self.slots, self.within = code, scope, form, form.slots, form.within
        self.bound, (_, self.length, parts) = store.value.attr[1], store.value.args
        self.terms, (self.maxima, self.floor) = ordering.weighted(store.value), parts.args[4:]
        self.axes, self.stretch = [form.slots, form.within], form.slots.size * form.within.size * form.layers
        self.lowest, self.blocks = ordering.lowest_rank(store.value.dtype), self.maxima.attr.shape[-1]

    def block_at(self, first: Expr, layer: Expr | int, within: Expr) -> Expr:
        """Of a stretch of blocks, each lane has one in each layer.

        The slots count down, or Triton would lay its threads along them, where the terms want them along a block.
        """
        return first + (within + layer * self.within.size + 1) * self.slots.size - 1 - self.slots.lane

    def ceilings(self, first: Expr) -> list[Expr]:
        """The greatest ranks of a stretch of blocks."""
        row, found = [self.code.value(one, self.scope) for one in self.maxima.args[:-1]], []
        for block in (self.block_at(first, layer, self.within.lane) for layer in range(self.form.layers)):
            rank = self.code.fetch(self.maxima.attr, [*row, block], block < self.blocks)
            found.append(self.code.let("ceiling", select(block < self.blocks, rank, self.lowest)))
        return found

    def tops(self) -> tuple[list[Expr], Expr]:
        """The greatest ranks among sets of blocks, of which each lane has its own. Also the greatest of all."""
        tops = [self.code.variable("tops", self.lowest, self.axes) for _ in range(self.form.layers)]
        with self.code.loop("first", 0, self.blocks, self.stretch) as first:
            advance(self.code, tops, [*map(maximum, tops, self.ceilings(first))])
        return tops, self.code.reduce("top", Reducer.MAX, reduce(maximum, tops), self.axes)

    def result(self, tops: Sequence[Expr], top: Expr) -> Expr:
        code, lowest, weight = self.code, self.lowest, self.terms.weight
        if static(self.terms.mass) == 0 and self.floor is lowest + 1:
            return ordering.key_at(top, self.terms.key.dtype)
        mass, floor = (code.let("limit", code.value(one, self.scope)) for one in (self.terms.mass, self.floor))
        low = code.variable("low", lowest)
        high = code.variable("high", select(choosing.is_reachable(mass) & (top >= floor), top, lowest))
        needed = convert(apply("div", mass, weight), "i32") if static(weight) else const(_FIRST_BLOCKS)
        wanted = code.variable("wanted", minimum(maximum(needed, 1), self.stretch))
        blank = choosing.no_sides(lowest, weight)
        ranks = [code.variable("rank", lowest, self.axes) for _ in range(_HELD)]
        held = [
            (one, weight if weight.op == "const" else code.variable("weight", blank[0], self.axes)) for one in ranks
        ]

        def in_registers(pivot: Expr) -> choosing.Sides:
            return reduce(partial(choosing.with_term, pivot), held, blank)

        more = code.variable("more", low < high)
        with code.block(tile.While(more, ROUNDS)):
            chosen = code.variable("pivot", choosing.midpoint(low, high))
            with code.block(tile.If(low <= lowest)):
                code.set(chosen, minimum(self.letting_through(wanted, tops, floor, high), high))
                code.set(wanted, minimum(wanted * _GROWTH, self.stretch))
            pivot = code.let("pivot", chosen)
            fits = self.collect(pivot, held)
            code.set(
                more, ~(fits & (code.reduce("weight", Reducer.SUM, in_registers(pivot).weight, self.axes) >= mass))
            )
            code.set(low, select(more, low, pivot))
            with code.block(tile.If(more)):
                sides, passes = self.weigh(pivot)
                enough, nearest = choosing.verdict(code, sides, mass, self.axes, passes)
                lower = select(nearest >= floor, maximum(nearest, low), low)
                advance(code, [low, high], [select(enough, nearest, low), select(enough, high, lower)])
                code.set(more, low < high)
        choosing.bisect(code, low, high, mass, in_registers, self.axes)
        return ordering.key_at(code.let("cutoff", low), self.terms.key.dtype)

    def letting_through(self, wanted: Expr, tops: Sequence[Expr], floor: Expr, top: Expr) -> Expr:
        """A rank that at least `wanted` blocks reach, and not many more; or else the floor."""
        code, plenty = self.code, wanted + wanted // 2

        def reaching(rank: Expr) -> Expr:
            counts = sum((convert(one >= rank, "i32") for one in tops), const(0))
            return code.reduce("reaching", Reducer.SUM, counts, self.axes)

        low, high = code.variable("loose", floor), code.variable("tight", top)
        more = code.variable("more", (reaching(floor) > 2 * wanted) & (floor < top))
        with code.block(tile.If(more)):
            least = reduce(minimum, [select(one >= floor, one, top) for one in tops])
            code.set(low, code.reduce("least", Reducer.MIN, least, self.axes))
        with code.block(tile.While(more, ROUNDS)):
            pivot = code.let("pivot", choosing.midpoint(low, high))
            count = reaching(pivot)
            advance(code, [low, high], [select(count >= wanted, pivot, low), select(count >= wanted, high, pivot - 1)])
            code.set(more, (low < high) & ((count < wanted) | (count > plenty)))
        return low

    def collect(self, pivot: Expr, held: Sequence[tuple[Expr, Expr]]) -> Expr:
        """Puts the terms that reach a pivot in registers, in order. Says whether there are some, and all fit."""
        code, limit = self.code, ordering.key_at(pivot, self.terms.key.dtype)
        places = [code.variable("place", const(-1), self.axes) for _ in range(_HELD + 1)]
        crowded = code.variable("crowded", const(False))

        def steps_if_few(steps: Expr) -> Expr:
            code.set(crowded, crowded | (steps > _MOST_STEPS))
            return code.let("steps", select(crowded, 0, steps))

        for at, valid in self.sweep(pivot, steps_if_few):
            passes = valid & code.value(self.terms.kept, self.scope_at(at, valid))
            passes = code.let("passes", passes & (code.value(self.terms.key, self.scope_at(at, valid)) >= limit))
            for place, new in zip(places, [*places[1:], at], strict=True):
                code.set(place, select(passes, new, place))
        for pair, at in zip(held, [code.let("place", one) for one in places[1:]], strict=True):
            for variable, new in zip(pair, self.term(at, at >= 0), strict=True):
                if variable.op == "var":
                    code.set(variable, new)
        some = convert(reduce(maximum, [rank for rank, _ in held]) >= pivot, "i32")
        state = code.reduce("state", Reducer.MAX, select(places[0] >= 0, 2, some), self.axes)
        return code.let("fits", equal(state, 1) & ~crowded)

    def weigh(self, pivot: Expr) -> tuple[choosing.Sides, Expr]:
        """What each lane has on each side of a pivot, and whether any term reaches it."""
        code = self.code
        sides = [code.variable("side", one, self.axes) for one in choosing.no_sides(self.lowest, self.terms.weight)]
        top = code.variable("top", self.lowest, self.axes)
        for at, valid in self.sweep(pivot, below=sides[2]):
            term = self.term(at, valid)
            advance(code, [*sides, top], [*choosing.with_term(pivot, sides, term), maximum(top, term[0])])
        return choosing.Sides(*sides), code.reduce("top", Reducer.MAX, top, self.axes) >= pivot

    def sweep(
        self, pivot: Expr, allowed: Callable[[Expr], Expr] = lambda steps: steps, below: Expr | None = None
    ) -> Iterator[tuple[Expr, Expr]]:
        """Gives, inside its loops, the places of the terms of the blocks that reach a pivot, and which are there.

        `allowed` has the last word on how many blocks a slot takes. `below` rises to the ranks of the other blocks.
        """
        code, lane, width, depth = self.code, self.within.lane, self.within.size, self.form.depth
        none = width << self.form.layers
        with code.loop("first", 0, self.blocks, self.stretch) as first:
            ceilings = self.ceilings(first)
            if below:
                code.set(below, reduce(maximum, [select(one >= pivot, self.lowest, one) for one in ceilings], below))
            reach = [convert(one >= pivot, "i32") for one in ceilings]
            # A bit for each layer, above the bits of the lane. The last stands for no block.
            left = code.variable("left", sum((one * (width << at) for at, one in enumerate(reach)), const(none)))
            own = code.reduce("own", Reducer.SUM, sum(reach, const(0)), [self.within])
            steps, span = allowed(code.reduce("steps", Reducer.MAX, own)), self.blocks // self.slots.size + 1
            with code.loop("step", 0, steps, depth, minimum(span, width * self.form.layers)):
                taken = []
                for _ in range(depth):
                    bit = code.let("bit", left & -left)
                    taken.append(which := code.reduce("which", Reducer.MIN, bit | lane, [self.within]))
                    code.set(left, select(equal(bit | lane, which), apply("xor", left, bit) | none, left))
                for which in taken:
                    layer = apply("shr", bitcast(convert(which, "f32"), "i32"), 23) - 126 - width.bit_length()
                    start = code.let("start", self.block_at(first, layer, which & width - 1) * BLOCK + lane)
                    for at in (start + offset for offset in range(0, BLOCK, width)):
                        yield at, (which < none) & (at < self.length)

    def scope_at(self, at: Expr, valid: Expr) -> Scope:
        return self.scope | {self.bound: Place(at, valid, const(0), self.length)}

    def term(self, at: Expr, valid: Expr) -> list[Expr]:
        """Ranks and weights."""
        code, scope, (_, kept, weight, key) = self.code, self.scope_at(at, valid), self.terms
        rank = select(valid, code.value(ordering.rank_if(kept, key), scope), self.lowest)
        return [code.let("rank", rank), code.let("weight", code.value(weight, scope))]
