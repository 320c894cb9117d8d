"""Builds `argmax`, `argmin`, `argsort` and `cutoff` from their translated clauses."""

from deg.compiler.dtypes import FLOATS
from deg.compiler.front.comprehensions import Comprehension
from deg.compiler.front.functions import number
from deg.compiler.front.substitution import Substitutions
from deg.compiler.ir import ordering
from deg.compiler.ir.algebra import equal, maximum, select
from deg.compiler.ir.expr import Expr, const, fresh_index
from deg.compiler.ir.ordering import ABSENT, Labelled, Weighted
from deg.compiler.ir.reductions import reduction


def extreme(terms: Comprehension, greatest: bool, substitutions: Substitutions) -> Expr:
    key = number(terms.bodies[0])
    present = terms.kept & ~ordering.is_nan(key)
    in_order = Comprehension(terms.clauses, present, [ordering.reversed_key(key) if greatest else key])
    return index_at(in_order, const(0), substitutions)


def index_at(terms: Comprehension, position: Expr, substitutions: Substitutions) -> Expr:
    """The index that is at a position once the keys are in order, or -1."""
    ((bound, low, high),) = terms.clauses
    own = _apart_from(position, bound, terms)
    kept, key = (substitutions.apply(one, {bound: own}) for one in (terms.kept, number(terms.bodies[0])))
    found = ordering.nth(own, low, high, Labelled(position, select(kept, own - low, ABSENT), key))
    return select(equal(found, ABSENT), -1, found + low)


def cutoff(terms: Comprehension, mass: Expr, substitutions: Substitutions) -> Expr:
    while len(terms.clauses) > 1:
        terms = _joined(terms, substitutions)
    ((bound, low, high),) = terms.clauses
    own = _apart_from(mass, bound, terms)
    kept, key, weight = (substitutions.apply(one, {bound: own}) for one in (terms.kept, *map(number, terms.bodies)))
    weight = select(ordering.is_nan(weight), 0, maximum(weight, 0)) if weight.dtype in FLOATS else maximum(weight, 0)
    return ordering.cutoff(own, low, high, Weighted(number(mass), kept, weight, key))


def _apart_from(operand: Expr, bound: Expr, terms: Comprehension) -> Expr:
    """The reduction's index, under another name if an operand that is to stand among its terms has one like it."""
    taken = operand.free.union(terms.kept.free, *[body.free for body in terms.bodies])
    return fresh_index(bound.attr, taken) if bound in operand.free else bound


def _joined(terms: Comprehension, substitutions: Substitutions) -> Comprehension:
    """The last two clauses as one, over a rectangle that holds them."""
    *rest, (outer, low, high), (inner, start, end) = terms.clauses
    length = maximum(end, start) - start
    width = maximum(reduction("max", outer, low, high, length), 0) if outer in length.free else length
    row = {outer: low + outer // width}
    changes = row | {inner: substitutions.apply(start, row) + outer % width}
    kept = terms.kept if width is length else terms.kept & (inner < end)
    kept, *bodies = (substitutions.apply(one, changes) for one in (kept, *terms.bodies))
    return Comprehension([*rest, (outer, const(0), (maximum(high, low) - low) * width)], kept, bodies)
