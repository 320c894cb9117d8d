"""Makes floats of the small integers that are packed in a word, with few shifts and no conversion.

A field becomes a float by being put under an exponent that makes its lowest bit worth 1. Two nodes join the tile IR,
each for one instruction that LLVM would split:

    under  args: a word, a mask and the exponent's bits. `word & mask ^ exponent`.
    blend  args: a mask, the word that gives those bits, and the word that gives the others
"""

from typing import NamedTuple

import ml_dtypes

from deg.backends.affine import BOTH
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.algebra import apply, bitcast, convert, maximum, split_constant
from deg.compiler.ir.expr import Expr, const, node, static, walk


class Field(NamedTuple):
    """The integer `((word >> shift & mask) ^ flip) + least`, whose shift follows the lane alone."""

    word: Expr
    shift: Expr
    mask: int
    flip: int = 0
    least: int = 0

    def under(self, dtype: str, step: int) -> tuple[Expr, Expr]:
        """As a float, or a pair of them, and what that exceeds it by.

        The word is shifted by a multiple of `step`, which several fields share. The exponent makes up for the rest.
        """
        bits, copies = fraction_bits(dtype), 1 if dtype == "f32" else BOTH
        rest = self.shift % step
        unit = (bitcast(convert(const(2.0**bits), dtype), "i32") - rest * 2**bits) * copies
        kept, flip = (apply("shl", const(one * copies), rest) for one in (self.mask, self.flip))
        found = node("under", "i32", (apply("shr", self.word, self.shift - rest), kept, unit | flip))
        return found, unit + apply("shl", const(-self.least * copies), rest)


def fraction_bits(dtype: str) -> int:
    return int(ml_dtypes.finfo(DTYPES[dtype].numpy).nmant)


def field_of(code: Expr) -> Field | None:
    value, least = split_constant(code)
    flip = 0
    if value.op == "xor" and (bits := static(value.args[1])):
        value, flip = value.args[0], bits
    if value.op != "and" or (mask := static(value.args[1]) or 0) <= 0 or mask & mask + 1 or flip & ~mask:
        return None
    word, shift = value.args[0], const(0)
    while word.op == "shr" and _follows_lanes(word.args[1]):
        word, shift = word.args[0], shift + word.args[1]
    if mask <= 255 and (shift.multiple % 8 == 0 or shift is const(0)):  # it starts a byte
        if word.op == "xor" and (bits := _in_every_byte(word.args[1])):
            word, flip = word.args[0], flip ^ bits & mask
        word = _blended(word, mask)
    fits = shift.low >= 0 and shift.high + mask.bit_length() <= 32 and -mask <= least <= 0
    return Field(word, shift, mask, flip, least) if fits else None


def _in_every_byte(value: Expr) -> int:
    found = set(((static(value) or 0) % 2**32).to_bytes(4, "little"))
    return found.pop() if len(found) == 1 else 0


def _blended(word: Expr, wanted: int) -> Expr:
    """The same in these bits of each byte. Where those come from two words, the upper one needs no mask."""
    match word:
        case Expr("or", (Expr("and", (low, below)), Expr("mul", (Expr("and", (upper, above)), by)))):
            high, down = upper.args if upper.op == "shr" else (upper, const(0))
            kept, up = _in_every_byte(below), _in_every_byte(below).bit_length()
            whole = static(by) == kept + 1 == 1 << up and wanted == kept | _in_every_byte(above) << up
            if whole and down.low >= 0 and down.high < 32:
                moved = apply("shl", apply("shr", high, maximum(down - up, 0)), maximum(up - down, 0))
                return node("blend", "i32", (below, low, moved))
    return word


def _follows_lanes(value: Expr) -> bool:
    """If so, Triton knows it for each register as it compiles."""
    return all(one.op in ("lane", "const") or (one.args and one.op != "fetch") for one in walk([value]))
