"""Shaders see memory as 32-bit words. This turns accesses to elements into the widest accesses to words that it can.

Per-thread code adds these nodes to those of `expr`:

    words      attr: the Tensor; args: an index, a mask. One, two or four words, by its dtype; 0 where masked.
    part       attr: which; args: a vector
    vector     args: its parts
    thread     attr: the workgroup's size. This thread's number.

and the conversions in the dialects' tables. A value of a stored type is held in the type that it is computed in.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

from deg.compiler.dtypes import DTYPES, HALVES
from deg.compiler.ir.algebra import apply, split_constant
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.facts import power_of_two_in

WORDS = {1: "u32", 2: "u32x2", 4: "u32x4"}
COUNTS = {dtype: count for count, dtype in WORDS.items()}

Reader = Callable[[Expr, int], Expr]
"""Gives the run of words with this index, counted in runs of this many."""


def part(vector: Expr, which: int) -> Expr:
    if vector.op == "vector":
        return vector.args[which]
    scalar, _, count = vector.dtype.partition("x")
    return node("part", scalar, (vector,), which) if count else vector


def vector(parts: Sequence[Expr]) -> Expr:
    if len(parts) == 1:
        return parts[0]
    dtype, whole = f"{parts[0].dtype}x{len(parts)}", parts[0].args[0] if parts[0].op == "part" else None
    if whole and whole.dtype == dtype and all(one is part(whole, which) for which, one in enumerate(parts)):
        return whole
    return node("vector", dtype, tuple(parts))


def _locate(offset: Expr, elements: int) -> tuple[Expr, int] | None:
    """The run of `elements` that holds an offset, and its place there, if that is known at compile time."""
    rest, constant = split_constant(offset)
    if rest.multiple % elements:
        return None
    return _run(rest, elements, constant // elements), constant % elements


@lru_cache(256)
def _run(rest: Expr, elements: int, more: int) -> Expr:
    return apply("shr", rest, elements.bit_length() - 1) + more


def word_at(offset: Expr, per_word: int, reader: Reader) -> Expr:
    """The word that starts with the element at an offset, out of a run of four whose start is known."""
    found = _locate(offset, 4 * per_word)
    assert found, "the threads' terms start on runs"
    return part(reader(found[0], 4), found[1] // per_word)


class Codec:
    """Converts between elements and words, and remembers where elements came from, so that a copy keeps its bits."""

    def __init__(self) -> None:
        self.origins: dict[Expr, Expr] = {}
        """For an element that was read: a word whose low bits are its own."""

    def read(self, dtype: str, offset: Expr, reader: Reader, counts: Sequence[int] = (4, 2, 1)) -> Expr:
        width = DTYPES[dtype].size
        if width == 8:
            return node("as_f64", dtype, (reader(offset, 2),))
        for count in counts:
            if found := _locate(offset, count * 4 // width):
                word, byte = divmod(found[1] * width, 4)
                return self.decode(dtype, part(reader(found[0], count), word), const(byte * 8))
        per_word = 4 // width
        word_index = apply("shr", offset, per_word.bit_length() - 1)
        return self.decode(dtype, reader(word_index, 1), (offset & (per_word - 1)) * (8 * width))

    def decode(self, dtype: str, word: Expr, shift: Expr) -> Expr:
        low = word if static(shift) == 0 else node("shift_down", "u32", (word, shift))
        if dtype in HALVES and static(shift) == 16:
            value = node(f"high_{dtype}", dtype, (word,))
        else:
            value = node(f"as_{dtype}", dtype, (low,))
        self.origins[value] = low
        return value

    def bits(self, value: Expr) -> Expr:
        """A word whose low bits are the element's, and whose others are 0."""
        width = DTYPES[value.dtype].size
        if value in self.origins:
            word = self.origins[value]
        elif value.dtype in HALVES:
            return node(f"{value.dtype}_bits", "u32", (_unrounded(value), const(0.0)))
        else:
            word = node(f"{value.dtype}_bits", "u32", (value,))
            if value.op == "const" and value.attr < 0 and DTYPES[value.dtype].limits:  # WGSL refuses `u32(-1)`
                word = const(value.attr % 2**32, "u32")
        return word if width == 4 else node("low_bits", "u32", (word, const(8 * width)))

    def bitcast(self, value: Expr, dtype: str) -> Expr:
        return self.decode(dtype, self.bits(value), const(0))

    def word(self, values: Sequence[Expr]) -> Expr:
        """The word that holds these neighbours."""
        dtype, step = values[0].dtype, 32 // len(values)
        whole = self.origins.get(values[0])
        parts = [self.decode(dtype, whole, const(step * place)) for place in range(len(values))] if whole else []
        if whole and whole.op != "shift_down" and parts == list(values):
            return whole
        if dtype in HALVES and all(_unrounded(value).op == "decoded" for value in values):
            return node(f"{dtype}_rough_bits", "u32", tuple(map(_unrounded, values)))
        if dtype in HALVES and not any(value in self.origins for value in values):
            return node(f"{dtype}_bits", "u32", tuple(map(_unrounded, values)))
        total = self.bits(values[0])
        for place, value in enumerate(values[1:], 1):
            total = node("insert", "u32", (total, self.bits(value), const(step * place)))
        return total

    def pack(self, values: Sequence[Expr]) -> Expr:
        """The one, two or four words that hold these neighbours."""
        if values[0].dtype == "f64":
            return node("f64_bits", WORDS[2], tuple(values))
        per_word = 4 // DTYPES[values[0].dtype].size
        return vector([self.word(values[first : first + per_word]) for first in range(0, len(values), per_word)])

    def writes(self, elements: Sequence[tuple[Expr, Expr, Expr]]) -> list[tuple[Expr, ...]]:
        """Groups one thread's (offset, value, mask) triples.

        Gives (mask, index, words) for whole words, and (mask, index, bits, shift, width) for part of one.
        """
        width = DTYPES[elements[0][1].dtype].size
        pending = {
            (*split_constant(offset), mask): value for offset, value, mask in elements if mask is not const(False)
        }
        found: list[tuple[Expr, ...]] = []
        while pending:
            rest, first, mask = next(iter(pending))
            for count in (2,) if width == 8 else (4, 2, 1):
                keys = [(rest, first + place, mask) for place in range(count * 4 // width)]
                aligned = min(rest.multiple, power_of_two_in(first)) % len(keys) == 0
                if aligned and all(key in pending for key in keys) and (at := _locate(rest + first, len(keys))):
                    found.append((mask, at[0], self.pack([pending.pop(key) for key in keys])))
                    break
            else:
                offset, per_word = rest + first, 4 // width
                bits, shift = self.bits(pending.pop((rest, first, mask))), (offset & (per_word - 1)) * (8 * width)
                found.append((mask, apply("shr", offset, per_word.bit_length() - 1), bits, shift, const(8 * width)))
        return found


def _unrounded(value: Expr) -> Expr:
    """Packing rounds, so a conversion just before it can go."""
    return value.args[0] if value.op == "convert" else value
