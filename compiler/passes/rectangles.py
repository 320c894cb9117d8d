"""Sees the terms of an `nth` or a `cutoff` as rows of one length that the host knows, so that scratch can hold them."""

from dataclasses import dataclass

from deg.compiler.ir import ordering
from deg.compiler.ir.algebra import maximum, replace, select
from deg.compiler.ir.bounds import Ranges, capacity, most_terms
from deg.compiler.ir.expr import Expr, const, fresh_index, node
from deg.compiler.ir.program import Domain
from deg.compiler.passes.lifting import Lifter, box_of, is_costly


@dataclass(frozen=True)
class Rectangle:
    value: Expr
    rows: Domain
    bound: Expr
    """Counts from the start of the range."""
    length: Expr
    proved: bool
    """Whether no range is longer than `length`."""

    @property
    def count(self) -> Expr:
        low, high, _ = self.value.args
        return high - low if low is const(0) else maximum(high, low) - low

    @property
    def inside(self) -> Expr:
        low, high, _ = self.value.args
        return const(True) if (high - low).host else self.bound < self.count

    def shifted(self, lifter: Lifter, *parts: Expr) -> list[Expr]:
        """Parts of a term, at `bound`."""
        found = [replace(one, {self.value.attr[1]: self.value.args[0] + self.bound}) for one in parts]
        whole = self.rows | {self.bound: self.length}
        return [
            lifter.lift("terms", one, {at: whole[at] for at in whole if at in one.free})
            if one.dtype != "bool" and is_costly(one, self.bound)
            else one
            for one in found
        ]

    def or_in_place(self, result: Expr) -> Expr:
        """`result` for the rows that fit. One that runs off the end of its tensors is worked out where it stands."""
        if self.proved:
            return result
        (low, high, terms), fits = self.value.args, self.count <= self.length
        return select(fits, result, node("reduce", terms.dtype, (low, select(fits, low, high), terms), self.value.attr))


def rectangle_of(value: Expr, ranges: Ranges) -> Rectangle | None:
    rows, length = box_of(ordering.own_indices(value), ranges), capacity(value, ranges)
    if rows is None or length is None:
        return None
    bound, (low, high, _) = fresh_index(value.attr[1].attr, ranges), value.args
    return Rectangle(value, rows, bound, maximum(length, 0), length is most_terms(low, high, ranges))
