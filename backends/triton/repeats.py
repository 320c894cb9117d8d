"""Has Triton load once a word that several elements of a tile share, as packed weights and their scales do.

Left alone, it would load the word for each. These nodes join the tile IR:

    spread     attr: a Spread; args: a value along a coarse axis, and the lane of the axis that it is spread over
    lane_bit   attr: a power of two; args: a lane. That bit of it, as 0 or 1.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from deg.compiler.ir.algebra import Rewriter, apply, from_terms, replace, terms
from deg.compiler.ir.expr import Expr, const, node, static, walk
from deg.compiler.ir.tabulate import Tabulator
from deg.compiler.ir.tile import Axis, Dot, Instruction, Kernel, axes_of, expressions


@dataclass(frozen=True)
class Spread:
    axis: Axis
    """The coarse one."""
    bits: int
    """Those of the fine lane that count along it. An element is repeated along the others."""
    halves: bool = False
    """Whether neighbours get the two halves of one word, in place of copies."""


def is_positional(value: Expr, axis: Axis) -> bool:
    """Whether it depends on an axis through its lane alone, and not through a variable that lies along it."""
    return not any(leaf.op == "var" and axis in leaf.attr.axes for leaf in value.free)


def split_division(value: Expr) -> Expr:
    """Divides a tile's start and its lane apart, so that what a lane adds is known as the kernel compiles."""
    if value.op in ("quot", "rem") and (divisor := static(value.args[1])) and (axes := axes_of(value)):
        found = terms(value.args[0])[0]
        within = from_terms({term: factor for term, factor in found.items() if term.free == {axes[-1].lane}}, 0)
        start = value.args[0] - within
        if axes[-1] not in axes_of(start) and start.low >= 0 and within.low >= 0 and start.multiple % divisor == 0:
            return apply(value.op, start, divisor) + apply(value.op, within, divisor)
    return value


def load_words_once(kernel: Kernel) -> Kernel:
    divided = Rewriter(split_division)
    fetches = [one for one in walk(expressions(kernel.body)) if one.op == "fetch"]
    changes = {one: found for one in fetches if (found := _spread(one, divided))}
    return kernel.rewritten(Rewriter.replacing(changes)) if changes else kernel


def _spread(fetch: Expr, divided: Rewriter) -> Expr | None:
    """The same, from a fetch that has each word once, if there are fewer of those and they step evenly."""
    # A vector is cheap to load as it is, and Triton 3.6 can fail to compile the loops that share a reshaped one.
    if len(axes := axes_of(fetch)) < 2 or not is_positional(fetch, last := axes[-1]):
        return None
    lane, (offset, mask) = last.lane, fetch.args
    reached = list(walk([offset], lambda one: one.dtype == "i64"))
    holders = [one for one in reached if one.dtype == "i32" and lane in one.free]
    if len(holders) != 1 or not any(term.op == "quot" and lane in term.free for term in terms(holders[0])[0]):
        return None
    whole = divided(holders[0])
    along = from_terms({term: factor for term, factor in terms(whole)[0].items() if lane in term.free}, 0)
    if (steps := Tabulator(lane, last.size)(along)) is None or not (bits := _bits_that_matter(steps)):
        return None
    block = 1 << (last.size - 1 & ~bits).bit_length()  # neighbours that hold all of a word's elements
    strides = set(np.diff(steps[np.arange(last.size) & ~bits == 0]).tolist())
    coarse = dataclasses.replace(last, name=f"{last.name}_word", size=1 << bits.bit_count())
    first = coarse.lane // (1 << (bits & block - 1).bit_count()) * block
    masks = {replace(mask, {lane: first + place}) for place in range(block)}
    if block == 1 or len(strides) > 1 or len(masks) > 1:
        return None
    offset = replace(offset, {holders[0]: whole - along + int(steps[0]) + coarse.lane * strides.pop()})
    return node(
        "spread", fetch.dtype, (node("fetch", fetch.dtype, (offset, *masks), fetch.attr), lane), Spread(coarse, bits)
    )


def _bits_that_matter(table: np.ndarray) -> int:
    places = np.arange(len(table))
    return sum(1 << bit for bit in range(len(table).bit_length() - 1) if (table != table[places ^ 1 << bit]).any())


def make_positions_constant(kernel: Kernel) -> Kernel:
    """Triton computes an operand in the matrix units' own layout only if it is made of loads and constants alone.

    Else the result goes through shared memory. So what follows a word's place is built from bits, and not from a range.
    """

    def operand(value: Expr) -> Expr:
        if not any(one.op == "spread" for one in walk([value])):
            return value
        value = Rewriter(split_division, lambda one: one.op not in ("spread", "fetch") or _is_pairs(one))(value)
        changes = {}
        for one in walk([value], lambda one: one.op != "fetch" and not _lane_of(one)):
            lane = _lane_of(one)
            if lane and one.args and (table := Tabulator(lane, lane.attr.size)(one)) is not None:
                bits = [1 << bit for bit in range(12) if _bits_that_matter(table) >> bit & 1]
                changes[one] = replace(
                    one, {lane: sum((node("lane_bit", "i32", (lane,), bit) * bit for bit in bits), const(0))}
                )
        return Rewriter.replacing(changes)(value)

    def change(one: Instruction) -> list[Instruction]:
        if isinstance(one, Dot):
            one = dataclasses.replace(one, left=operand(one.left), right=operand(one.right))
        return [one]

    return kernel.expanded(change)


def _is_pairs(value: Expr) -> bool:
    return value.op == "spread" and value.attr.halves


def _lane_of(value: Expr) -> Expr | None:
    """The one lane of which an integer or a truth value is a function."""
    plain = value.dtype in ("i32", "bool") and len(value.free) == 1 and next(iter(value.free)).op == "lane"
    return (
        next(iter(value.free))
        if plain and all(one.op not in ("fetch", "size", "scalar") for one in walk([value]))
        else None
    )
