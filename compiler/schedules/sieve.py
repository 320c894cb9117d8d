"""The sieve schedule: a workgroup finds a row's `cutoff`, from the blocks whose greatest key reaches its pivot.

The tile is some slots by the terms of a block, and the blocks are dealt to the slots in turn. So a lane always gets
the same terms in the same order, and the weight above a pivot has the same bits however the search came to it.

The first pivots let through a few blocks, then eight times as many, and so on. Once the terms that pass weigh enough,
and no lane has more than two, the search ends among those in registers.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from deg.compiler.ir import ordering, tile
from deg.compiler.ir.algebra import apply, convert, equal, maximum, minimum, select
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.ordering import BLOCK
from deg.compiler.ir.program import Store
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, Kernel
from deg.compiler.schedules.parts import choosing
from deg.compiler.schedules.parts.choosing import ROUNDS, Sides, advance
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.places import Place, Scope, extent_of

_FIRST_BLOCKS = 32  # where the weights do not say how many terms are needed
_GROWTH = 8


def schedule(stores: Sequence[Store], context: Context) -> Kernel:
    """The stores have one domain."""
    form, domain = context.tiler.sieve(BLOCK), stores[0].domain
    code = Emitter(context, chains=1)  # the variant for an aligned length must add in the same order
    scope = code.places.place(domain, code.places.group_digits([const(0)])[0], const(True))
    code.places.counts.append(extent_of(domain))
    tops: dict[tuple[object, ...], tuple[Expr, Expr]] = {}
    for store in stores:
        code.axes_for = lambda _: [form.flat]
        code.hoist([store.value.args[2]], [store.value.attr[1]], scope)
        code.axes_for = lambda _: []
        search = _Search(code, store, scope, form.slots, form.within)
        if (row := (search.maxima.attr, *search.maxima.args[:-1])) not in tops:
            tops[row] = search.tops()
        code.remember(store.value, scope, search.result(*tops[row]))
    code.store(stores, scope)
    note = f"tile: {form.slots.size} blocks of {BLOCK} terms, {form.threads} threads"
    return code.kernel("sieve", extent_of(domain), form.threads, [note])


class _Gathered(NamedTuple):
    sides: Sides
    most: Expr
    """Of the terms at or above the pivot, in any one lane."""


class _Search:
    def __init__(self, code: Emitter, store: Store, scope: Scope, slots: Axis, within: Axis) -> None:
        self.code, self.scope, self.slots, self.within, self.axes = code, scope, slots, within, [slots, within]
        self.bound, (_, self.length, parts) = store.value.attr[1], store.value.args
        self.terms, (self.maxima, self.floor) = ordering.weighted(store.value), parts.args[4:]
        self.lanes = slots.size * BLOCK
        self.lowest, self.blocks = ordering.lowest_rank(store.value.dtype), self.maxima.attr.shape[-1]

    def ceilings(self, first: Expr) -> Expr:
        """The greatest ranks of a tile of blocks."""
        block = first + self.within.lane * self.slots.size + self.slots.lane
        at = [*(self.code.value(one, self.scope) for one in self.maxima.args[:-1]), block]
        found = self.code.fetch(self.maxima.attr, at, block < self.blocks)
        return self.code.let("ceiling", select(block < self.blocks, found, self.lowest))

    def tops(self) -> tuple[Expr, Expr]:
        """For each lane, the greatest rank among some blocks that no other lane has. Also the greatest of all."""
        tops = self.code.variable("tops", self.lowest, self.axes)
        with self.code.loop("first", 0, self.blocks, self.lanes) as first:
            self.code.set(tops, maximum(tops, self.ceilings(first)))
        return tops, self.code.reduce("top", Reducer.MAX, tops)

    def result(self, tops: Expr, top: Expr) -> Expr:
        code, lowest, weight = self.code, self.lowest, self.terms.weight
        if static(self.terms.mass) == 0 and self.floor is lowest + 1:
            return ordering.key_at(top, self.terms.key.dtype)
        mass, floor = (code.let("limit", code.value(one, self.scope)) for one in (self.terms.mass, self.floor))
        low = code.variable("low", lowest)
        high = code.variable("high", select(choosing.is_reachable(mass) & (top >= floor), top, lowest))
        needed = convert(apply("div", mass, weight), "i32") if static(weight) else const(_FIRST_BLOCKS)
        wanted = code.variable("wanted", minimum(maximum(needed, 1), self.lanes))
        ranks = [code.variable("rank", lowest, self.axes) for _ in range(2)]
        none = const(0, weight.dtype)
        held = [(rank, weight if weight.op == "const" else code.variable("weight", none, self.axes)) for rank in ranks]

        more = code.variable("more", low < high)
        with code.block(tile.While(more, ROUNDS)):
            pivot = code.variable("pivot", choosing.midpoint(low, high))
            with code.block(tile.If(low <= lowest)):
                code.set(pivot, minimum(self.letting_through(wanted, tops, floor, high), high))
                code.set(wanted, minimum(wanted * _GROWTH, self.lanes))
            sides, most = self.gather(code.let("pivot", pivot), held)
            enough = code.let("enough", (sides.weight >= mass) & (most > 0))
            lower = select(sides.greatest >= floor, maximum(sides.greatest, low), low)
            advance(code, [low, high], [select(enough, sides.least, low), select(enough, high, lower)])
            code.set(more, (low < high) & ~(enough & (most <= len(held))))

        def sides_in_registers(pivot: Expr) -> Sides:
            found = reduce(partial(choosing.with_term, pivot), held, choosing.no_sides(lowest, weight))
            return choosing.across(code, found, self.axes)

        choosing.bisect(code, low, high, mass, sides_in_registers)
        return ordering.key_at(code.let("cutoff", low), self.terms.key.dtype)

    def letting_through(self, wanted: Expr, tops: Expr, floor: Expr, top: Expr) -> Expr:
        """A rank that at least `wanted` blocks reach, and not many more; or else the floor."""
        code = self.code

        def reaching(rank: Expr) -> Expr:
            return code.reduce("reaching", Reducer.SUM, convert(tops >= rank, "i32"))

        low, high = code.variable("loose", floor), code.variable("tight", top)
        more = code.variable("more", (reaching(floor) > 2 * wanted) & (floor < top))
        with code.block(tile.If(more)):
            code.set(low, code.reduce("least", Reducer.MIN, select(tops >= floor, tops, top)))
        with code.block(tile.While(more, ROUNDS)):
            pivot = code.let("pivot", choosing.midpoint(low, high))
            count = reaching(pivot)
            advance(code, [low, high], [select(count >= wanted, pivot, low), select(count >= wanted, high, pivot - 1)])
            code.set(more, (low < high) & ((count < wanted) | (count > 2 * wanted)))
        return low

    def gather(self, pivot: Expr, held: Sequence[tuple[Expr, Expr]]) -> _Gathered:
        """Reads the blocks that reach a pivot. Each lane keeps its first two terms that do, as ranks and weights."""
        code, within, lowest = self.code, self.within, self.lowest
        sides = [code.variable("side", one, self.axes) for one in choosing.no_sides(lowest, self.terms.weight)]
        count = code.variable("count", const(0), self.axes)
        for rank, _ in held:
            code.set(rank, lowest)
        with code.loop("first", 0, self.blocks, self.lanes) as first:
            ceilings = self.ceilings(first)
            reaches = ceilings >= pivot
            code.set(sides[2], select(reaches, sides[2], maximum(sides[2], ceilings)))
            own = code.reduce("own", Reducer.SUM, convert(reaches, "i32"), [within])
            steps = code.reduce("steps", Reducer.MAX, own)
            last = code.variable("last", const(-1), [self.slots])
            with code.loop("step", 0, steps, span=minimum(self.blocks // self.slots.size + 1, BLOCK)):
                following = select(reaches & (within.lane > last), within.lane, BLOCK)
                which = code.reduce("which", Reducer.MIN, following, [within])
                code.set(last, which)
                term = self.term(first + which * self.slots.size + self.slots.lane, which < BLOCK)
                advance(code, sides, choosing.with_term(pivot, sides, term))
                for place, pair in enumerate(held):
                    for variable, new in zip(pair, term, strict=True):
                        if variable.op == "var":
                            code.set(variable, select((term[0] >= pivot) & equal(count, place), new, variable))
                code.set(count, count + (term[0] >= pivot))
        return _Gathered(choosing.across(code, sides, self.axes), code.reduce("most", Reducer.MAX, count))

    def term(self, block: Expr, wanted: Expr) -> list[Expr]:
        """The ranks and weights of a block in each slot."""
        code, (_, kept, weight, key) = self.code, self.terms
        at = code.named(self.bound.attr, block * BLOCK + self.within.lane)
        valid = wanted & (at < self.length)
        scope = self.scope | {self.bound: Place(at, valid, const(0), self.length)}
        rank = select(valid, code.value(ordering.rank_if(kept, key), scope), self.lowest)
        return [code.let("rank", rank), code.let("weight", code.value(weight, scope))]
