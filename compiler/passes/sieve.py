"""Lets a `cutoff` over a long range look only at the blocks of terms that can matter.

One pass takes the greatest key of each block. The search for the cutoff then reads the blocks that reach its pivot
(`schedules/sieve.py`). Other reductions that keep only such keys above a threshold skip the parts that have none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from deg.compiler.ir import ordering
from deg.compiler.ir.algebra import all_of, ceil_div, conjuncts, maximum, replace, select
from deg.compiler.ir.bounds import Ranges
from deg.compiler.ir.expr import Expr, const, fresh_index, node
from deg.compiler.ir.ordering import ABSENT, BLOCK, Weighted
from deg.compiler.ir.program import Store
from deg.compiler.ir.reductions import Reducer, identity, reduction
from deg.compiler.passes import long_sums
from deg.compiler.passes.lifting import Lifter, box_of, read_at
from deg.compiler.passes.rectangles import rectangle_of
from deg.compiler.schedules.parts.emit import Context

_SHORT = 8192  # terms, which a search reads whole in each round
_PART = 2048  # terms, which are skipped together


@dataclass(frozen=True)
class _Keys:
    """Those of a cutoff."""

    bound: Expr
    length: Expr
    key: Expr
    filters: frozenset[Expr]
    """Those that are not thresholds."""

    @staticmethod
    def of(value: Expr) -> "tuple[_Keys, list[Expr]]":
        """Also gives the cutoff's thresholds."""
        bound, terms = value.attr[1], ordering.weighted(value)
        tests = conjuncts(terms.kept)
        thresholds = [test for test in tests if _threshold(test, terms.key, bound)]
        filters = frozenset(tests) - {*thresholds, const(True)}
        return _Keys(bound, value.args[1], terms.key, filters), thresholds


def sieve_cutoffs(stores: Sequence[Store], context: Context) -> list[Store]:
    first, cutoffs = Lifter(context), set()

    def own_store(value: Expr, ranges: Ranges) -> Expr:
        if ordering.kind_of(value) != ordering.CUTOFF or any(one.dtype == "f64" for one in value.args[2].args):
            return value
        if not (box := rectangle_of(value, ranges)) or box.length.high <= _SHORT:
            return value
        mass, kept, weight, key = box.shifted(first, *ordering.weighted(value))
        whole = ordering.cutoff(box.bound, const(0), box.length, Weighted(mass, kept & box.inside, weight, key))
        cutoffs.add(whole)
        first.note(f"a `cutoff` reads only those blocks of {BLOCK} terms whose greatest key can matter")
        return box.or_in_place(first.lift(context.program.labels.get(value, "cutoff"), whole, box.rows))

    stores = first.rewrite(stores, own_store)
    lifted = [store for store in stores if store.value in cutoffs]
    return _Sieve(context, lifted).rewrite_all(stores) if lifted else stores


class _Sieve(Lifter):
    def __init__(self, context: Context, cutoffs: Sequence[Store]) -> None:
        super().__init__(context)
        self.cutoffs = cutoffs
        self.keys = dict.fromkeys(_Keys.of(store.value)[0] for store in cutoffs)

    def rewrite_all(self, stores: Sequence[Store]) -> list[Store]:
        for store in stores:
            self.rewrite([store], self.skipping)
            if store in self.cutoffs:
                new = self.stores.pop()
                ranges = {one: (const(0), extent) for one, extent in new.domain.items()}
                value = self.sieved(new.value, ranges)
                self.stores.append(Store(new.tensor, new.subscripts, value, new.domain, text=new.text))
        return self.stores

    def maxima(self, keys: _Keys, kept: Expr, ranges: Ranges) -> Expr:
        """A load of the greatest rank in a block."""
        ranks = ordering.rank_if(kept & (keys.bound < keys.length), keys.key)
        rows = box_of(ranks.free - {keys.bound}, ranges)
        assert rows is not None
        block = fresh_index("block", [*ranges, keys.bound])
        term = replace(ranks, {keys.bound: block * BLOCK + keys.bound})
        greatest = reduction("max", keys.bound, const(0), const(BLOCK), term)
        return self.lift("maxima", greatest, rows | {block: ceil_div(keys.length, BLOCK)})

    def sieved(self, value: Expr, ranges: Ranges) -> Expr:
        (keys, thresholds), terms = _Keys.of(value), ordering.weighted(value)
        maxima = self.maxima(keys, all_of(one for one in conjuncts(terms.kept) if one in keys.filters), ranges)
        floors = [ordering.rank(found) for test in thresholds if (found := _threshold(test, keys.key, keys.bound))]
        floor = reduce(maximum, floors, ordering.lowest_rank(value.dtype) + 1)
        parts = node("terms", value.dtype, (*terms, read_at(maxima, keys.bound // BLOCK), floor))
        return reduction(ordering.SIEVED, keys.bound, const(0), keys.length, parts)

    def skipping(self, value: Expr, ranges: Ranges) -> Expr:
        """A reduction that the maxima can spare some work, or else the same one."""
        if value.op != "reduce" or not long_sums.has_parts(value) or box_of(value.free, ranges) is None:
            return value
        bound, (tests, term) = value.attr[1], _filtered(value)
        for known in self.keys:
            if known.length is not maximum(value.args[1], 0) or bound in known.key.free - {known.bound}:
                continue
            key, *filters = (replace(one, {known.bound: bound}) for one in (known.key, *known.filters))
            thresholds = [test for test in tests if _threshold(test, key, bound)]
            if not thresholds or not {*filters} <= {*tests}:
                continue
            keys = _Keys(bound, known.length, key, frozenset(filters))
            kept = all_of(one for one in tests if one in filters)
            if value.attr[0] == "max" and term is key and {*tests} == {*thresholds, *filters}:
                return self.greatest(keys, kept, thresholds, ranges)
            return self.in_parts(value, keys, kept, thresholds, ranges)
        return value

    def greatest(self, keys: _Keys, kept: Expr, thresholds: Sequence[Expr], ranges: Ranges) -> Expr:
        """The cutoff for a mass of 0, which shares a dispatch with another of the same keys."""
        whole = ordering.cutoff(keys.bound, const(0), keys.length, Weighted(const(0), kept, const(1), keys.key))
        top = self.lift("greatest", self.sieved(whole, ranges), box_of(whole.free, ranges) or {})
        return select(replace(all_of(thresholds), {keys.key: top}), top, identity("max", top.dtype))

    def in_parts(self, value: Expr, keys: _Keys, kept: Expr, thresholds: Sequence[Expr], ranges: Ranges) -> Expr:
        maxima, blocks, bound = self.maxima(keys, kept, ranges), _PART // BLOCK, keys.bound

        def needed(part: Expr) -> Expr:
            block = part * blocks + bound
            found = select(block * BLOCK < keys.length, read_at(maxima, block), ordering.lowest_rank(keys.key.dtype))
            top = ordering.key_at(reduction("max", bound, const(0), const(blocks), found), keys.key.dtype)
            return replace(all_of(thresholds), {keys.key: top})

        return long_sums.two_levels(value, _PART, needed)


def _filtered(value: Expr) -> tuple[list[Expr], Expr]:
    """The tests that a reduction's terms must pass, and what is left of a term."""
    kind, term, tests = value.attr[0], value.args[2], []
    absent = identity(kind, value.dtype) if kind in tuple(Reducer) else ABSENT
    term = ordering.labelled(value).label if kind == ordering.NTH else term
    while term.op == "select" and absent in term.args[1:]:
        test, then, otherwise = term.args
        test, term = (test, then) if otherwise is absent else (~test, otherwise)
        tests += conjuncts(test)
    return tests, term


def _threshold(test: Expr, key: Expr, bound: Expr) -> Expr | None:
    """What a test compares the key with, if it is `key >= t` or `key > t`."""
    match test:
        case Expr("le" | "lt", (limit, one)) if one is key and bound not in limit.free:
            return limit
        case Expr("not", (Expr("lt", (one, limit)),)) if one is key and key.dtype == "i32" and bound not in limit.free:
            return limit
    return None
