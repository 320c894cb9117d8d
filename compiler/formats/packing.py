"""How a packed tensor's rows are stored, and how a kernel gets a value out of one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

from deg.compiler.formats.codes import Code
from deg.compiler.formats.format import PLACE, Format
from deg.compiler.formats.planes import Arrangement, Part, Plane, arrange, half_and_byte
from deg.compiler.ir.algebra import Rewriter, apply, bitcast, lookup, select
from deg.compiler.ir.expr import Expr, const, walk

MOST_GROWTH = 1.1
_EVERY_BYTE = 0x01010101

Reader = Callable[[Expr], Expr]
"""Gives an element of the stored row, as an i32."""


@dataclass(frozen=True)
class Packing:
    """A row is its planes, one after another. If that would take too much memory, it is the blocks as they came."""

    format: Format
    width: int
    """The values of a row."""

    def __hash__(self) -> int:
        return hash(self.format.body) + self.width  # an eager call looks it up

    @property
    def raw_bytes(self) -> int:
        return self.width // self.format.values * self.format.block_bytes

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The first word of each plane, and then the row's length. Empty if the row is not in planes."""
        arrangement = arrange(self.format)
        for alignment in (4, 2, 1) if arrangement and self.width else ():
            starts = [0]
            for plane in arrangement.planes if arrangement else ():
                starts.append(starts[-1] - plane.words(self.width) // -alignment * alignment)
            if starts[-1] * 4 <= self.raw_bytes * MOST_GROWTH:
                return tuple(starts)
        return ()

    @property
    def stored(self) -> tuple[str, int]:
        """The type of a row's elements, and their count."""
        return ("i32", self.starts[-1]) if self.starts else ("u8", self.raw_bytes)

    @property
    def span(self) -> int:
        """After how many values their places in their words repeat. 0 without planes."""
        planes = arrangement.planes if (arrangement := arrange(self.format)) and self.starts else ()
        return max((max(32, plane.span * (plane.width < 32)) for plane in planes), default=0)

    def decode(self, read: Reader, k: Expr) -> Expr:
        """Value `k` of a row, as an f32."""
        arrangement = arrange(self.format)
        if not (arrangement and self.starts):
            return _from_blocks(self.format, read, k)
        starts = dict(zip(arrangement.planes, self.starts, strict=False))
        return _Planes(arrangement, lambda plane, word: read(word + starts[plane]), k).decode(self.format)


def _from_blocks(format: Format, read: Reader, k: Expr) -> Expr:
    def change(value: Expr) -> Expr:
        if value.op != "field":
            return value
        field, (at,) = value.attr, value.args
        inside = (at >= 0) & (at < field.count)
        first = k // format.values * format.block_bytes + field.offset + select(inside, at, 0) * field.size
        bits = reduce(lambda a, b: a | b, [apply("shl", read(first + byte), 8 * byte) for byte in range(field.size)])
        return bitcast(select(inside, bits, 0), field.dtype)

    rewriter = Rewriter(change)
    rewriter.done[PLACE] = k % format.values
    return rewriter(format.body)


def _low(value: Expr, width: int) -> Expr:
    return value if width == 32 else value & (1 << width) - 1


@dataclass(frozen=True)
class _Planes:
    arrangement: Arrangement
    read: Callable[[Plane, Expr], Expr]
    k: Expr

    def decode(self, format: Format) -> Expr:
        place = self.k % format.values
        changes = {PLACE: place}
        for code in (*self.arrangement.parts, *self.arrangement.slices):
            shifts = code.shifts.tolist()
            value = apply("shl", self.value_of(code), lookup(tuple(shifts), place) if len({*shifts}) > 1 else shifts[0])
            changes[code.node] = bitcast(value, code.node.dtype)
        return Rewriter.replacing(changes)(Rewriter(self.fused)(format.body))

    def fused(self, value: Expr) -> Expr:
        """Of two products that are added, the one that each value has for itself joins the addition."""
        if value.op not in ("add", "sub") or value.dtype != "f32" or any(one.op != "mul" for one in value.args):
            return value
        own = {code.node for code, parts in self.arrangement.parts.items() if parts[0].plane.interleaved}
        first, second = value.args
        if own.isdisjoint(walk([second])):
            return apply("fma", *first.args, second if value.op == "add" else -second.args[0] * second.args[1])
        return value

    def entry(self, part: Part) -> Expr:
        """The word that holds a part, moved down to it."""
        word, first = part.plane.locate(self.k)
        return apply("shr", self.read(part.plane, word), first + part.first)

    def value_of(self, code: Code) -> Expr:
        """A signed code has its top bit turned over, and that bit's worth taken off."""
        sign, (whole, first) = code.signed << code.width - 1, self.arrangement.slices.get(code, (code, 0))
        parts = self.arrangement.parts[whole]
        if not parts[0].plane.interleaved:
            return apply("xor", _low(apply("shr", self.entry(parts[0]), first), code.width), sign) - sign
        # The word's four codes are put together at once, one to a byte.
        four, at = const(0), 0
        for part in parts:
            piece = (
                apply("shl", self.entry(part) & ((1 << part.width) - 1) * _EVERY_BYTE, at)
                if parts[1:]
                else self.entry(part)
            )
            four, at = four | piece if at else piece, at + part.width
        four = apply("xor", apply("shr", four, first), sign * _EVERY_BYTE)
        return _low(apply("shr", four, sum(half_and_byte(self.k))), code.width) - sign
