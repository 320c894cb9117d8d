"""Reductions that put their terms in order, and the order itself.

They are `reduce` nodes, so whatever moves a reduction or gives it a pass does the same for them. The body of each is a
`terms` node, which only holds several expressions. It has the reduction's type, and no value of its own.

    nth       terms: position, label, key. The label at that position, with the terms in order of key and then label.
    cutoff    terms: mass, kept, weight, key. The greatest key such that those at or above it weigh at least `mass`.

A position and a mass do not depend on the reduction's index. Passes make two more kinds, each the whole value of a
store, with a range from 0 that the host knows. They have schedules of their own.

    sorted    an `nth` whose position is the store's last index
    sieved    terms: those of a cutoff, then the greatest rank in the term's block and the least that is kept
"""

from collections.abc import Sequence
from typing import NamedTuple

from deg.compiler.dtypes import FLOATS, I32_MAX, I32_MIN
from deg.compiler.ir.algebra import apply, bitcast, convert, equal, select
from deg.compiler.ir.expr import Expr, const, node
from deg.compiler.ir.reductions import Reducer, identity, reduction

NTH, CUTOFF, SORTED, SIEVED = "nth", "cutoff", "sorted", "sieved"

BLOCK = 64
"""The terms of a sieved cutoff that share a greatest rank."""

ABSENT = const(I32_MAX)
"""The label of a term that does not count, and the result at a position that no term has."""

_INFINITY = 0x7F800000  # the bits of an f32


class Labelled(NamedTuple):
    position: Expr
    label: Expr
    key: Expr


class Weighted(NamedTuple):
    mass: Expr
    kept: Expr
    weight: Expr
    key: Expr


def terms_of(parts: Labelled | Weighted) -> Expr:
    return node("terms", "i32" if isinstance(parts, Labelled) else parts.key.dtype, tuple(parts))


def nth(bound: Expr, low: Expr, high: Expr, terms: Labelled) -> Expr:
    return reduction(NTH, bound, low, high, terms_of(terms))


def cutoff(bound: Expr, low: Expr, high: Expr, terms: Weighted) -> Expr:
    return reduction(CUTOFF, bound, low, high, terms_of(terms))


def kind_of(value: Expr) -> str | None:
    """Which reduction this is, if it is one."""
    return value.attr[0] if value.op == "reduce" else None


def labelled(value: Expr) -> Labelled:
    return Labelled(*value.args[2].args)


def weighted(value: Expr) -> Weighted:
    return Weighted(*value.args[2].args[:4])


def own_indices(value: Expr) -> frozenset[Expr]:
    """Those along which a reduction has other terms. The positions of an `nth` share theirs."""
    if kind_of(value) != NTH:
        return value.free
    (low, high, _), (_, label, key) = value.args, labelled(value)
    return (label.free | key.free) - {value.attr[1]} | low.free | high.free


def adds_floats(value: Expr) -> bool:
    """Whether a reduction's result follows the order in which it takes its terms."""
    term = weighted(value).weight if kind_of(value) == CUTOFF else value
    return kind_of(value) in ("sum", CUTOFF) and term.dtype in FLOATS


def is_running(value: Expr) -> bool:
    """Whether a sum, max or min has the same terms along some index, of which it takes more or fewer."""
    if kind_of(value) not in tuple(Reducer):
        return False
    low, high, body = value.args
    return bool(high.free - low.free - (body.free - {value.attr[1]}))


def is_nan(key: Expr) -> Expr:
    """By its bits, since a shader's compiler may assume that a float equals itself."""
    return bitcast(convert(key, "f32"), "i32") & I32_MAX > _INFINITY if key.dtype in FLOATS else const(False)


def reversed_key(key: Expr) -> Expr:
    return -key if key.dtype in FLOATS else apply("xor", key, -1)


def rank(key: Expr) -> Expr:
    """A number in the same order as a key that is not NaN. That of an f32 is an integer, the same for both zeros."""
    if key.dtype != "f32":
        return key
    bits = bitcast(key, "i32")
    return select(bits < 0, const(I32_MIN) - bits, bits)


def key_at(found: Expr, dtype: str) -> Expr:
    """The key that has this rank."""
    return bitcast(select(found < 0, const(I32_MIN) - found, found), dtype) if dtype == "f32" else found


def lowest_rank(dtype: str) -> Expr:
    """That of the cutoff when all keys fall short. So a key that has it might as well be absent."""
    return rank(identity("max", dtype))


def rank_if(kept: Expr, key: Expr) -> Expr:
    return select(kept & ~is_nan(key), rank(key), lowest_rank(key.dtype))


def words(label: Expr, key: Expr) -> list[Expr]:
    """Numbers that order the terms of an `nth`, the first foremost. No two terms that count agree in the last."""
    if key.dtype == "f64":
        return [convert(is_nan(key), "i32"), select(is_nan(key), 0, key), label]
    return [select(is_nan(key), I32_MAX, rank(key)), label]


def precedes(these: Sequence[Expr], those: Sequence[Expr]) -> Expr:
    """Whether one term comes before another, by their words."""
    result = const(False)
    for this, that in zip(reversed(these), reversed(those), strict=True):
        result = (this < that) | (equal(this, that) & result)
    return result
