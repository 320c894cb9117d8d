"""Placing rows: which workgroup, and which lane of its tile, has each value of an index."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from deg.compiler.ir import shadows
from deg.compiler.ir.algebra import all_of, apply, maximum, minimum, product
from deg.compiler.ir.bounds import Ranges
from deg.compiler.ir.builder import Builder
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Domain
from deg.compiler.ir.tile import GROUP, Axis, axes_of


@dataclass(frozen=True, eq=False)
class Place:
    """Where an index is in a tile. Wherever `valid` holds, `value` lies in the range from `low` to `high`."""

    value: Expr
    valid: Expr
    low: Expr
    high: Expr


Scope = dict[Expr, Place]


def ranges_of(domain: Domain) -> dict[Expr, tuple[Expr, Expr]]:
    return {one: (const(0), extent) for one, extent in domain.items()}


def scope_ranges(scope: Scope) -> Ranges:
    return {one: (place.low, place.high) for one, place in scope.items()}


def entered(scope: Scope, bound: Expr, place: Place) -> Scope:
    """The scope within a reduction."""
    places, ranges = scope | {bound: place}, shadows.inside(scope_ranges(scope), bound, place.low, place.high)
    return {
        one: old if ends == ((old := places[one]).low, old.high) else Place(old.value, old.valid, *ends)
        for one, ends in ranges.items()
    }


def extent_of(domain: Domain) -> Expr:
    return product(maximum(extent, 0) for extent in domain.values())


def valid_in(indices: Iterable[Expr], scope: Scope) -> Expr:
    wanted = set(indices)
    return all_of(place.valid for one, place in scope.items() if one in wanted)


class Placer:
    def __init__(self, code: Builder) -> None:
        self.code = code
        self.joined: dict[tuple[Expr, Expr, Expr], Expr] = {}
        """(quotient, remainder, divisor) of each count that has been taken apart."""
        self.counts: list[Expr] = []

    def split(self, count: Expr, extents: Sequence[Expr]) -> list[Expr]:
        """The digits of `count`, the slowest first. The first extent is not needed."""
        digits = []
        for extent in reversed(extents[1:]):
            rest, digit = apply("quot", count, extent), apply("rem", count, extent)
            self.joined[rest, digit, extent] = count
            digits.append(digit)
            count = rest
        return [count, *reversed(digits)][: len(extents)]

    def group_digits(self, extents: Sequence[Expr]) -> list[Expr]:
        return self.split(self.code.let("group", GROUP, below=LARGEST_SIZE), extents)

    def place(self, domain: Domain, count: Expr, valid: Expr) -> Scope:
        """Places the indices of `domain`, flattened, at `count`."""
        if len(domain) == 1 and valid is const(True) and not axes_of(count):
            ((one, extent),) = domain.items()
            count = self.code.let(one.attr, count, below=extent.high)
        digits = self.split(count, list(domain.values()))
        return {
            one: Place(self.code.named(one.attr, digit), valid, const(0), extent)
            for (one, extent), digit in zip(domain.items(), digits, strict=True)
        }

    def along(self, axis: Axis, domain: Domain, first: Expr, step: int = 0) -> tuple[Scope, Expr]:
        """Places the indices of `domain`, flattened, on an axis that starts at `first`. Also gives the axis's mask.

        `step` is the distance between tiles, if the axis is only a part of one.
        """
        total = extent_of(domain)
        self.counts.append(total)
        count = self.code.let(f"first_{axis.name}", first, below=LARGEST_SIZE) + axis.lane
        whole = (static(total) or total.multiple) % (step or axis.size) == 0 and static(total) != 0
        valid = const(True) if whole else self.code.named(f"{axis.name}_ok", count < total)
        scope = self.place(domain, count, valid)
        self.code.named(axis.name, count)
        return scope, valid

    def clamped(self, axis: Axis, domain: Domain, first: Expr) -> Scope:
        """As `along`, but lanes past the end repeat the last place, and so need no mask to read."""
        return self.place(domain, minimum(first + axis.lane, maximum(extent_of(domain) - 1, 0)), const(True))

    def in_bands(self, number: Expr, row_tiles: Expr, column_tiles: Expr, most: int) -> tuple[Expr, Expr]:
        """The row and column of a tile. Rows go through the columns in bands, so both operands stay in cache."""
        band, within = self.split(number, [const(0), column_tiles * most])
        height = self.code.named("band_height", minimum(row_tiles - band * most, most))
        column, row_in_band = self.split(within, [const(0), height])
        return band * most + row_in_band, column
