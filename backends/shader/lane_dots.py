"""A `Dot` on cooperative matrices whose layout is known, so that a fragment is just some of a thread's registers.

The left operand and the total never leave their threads, and the right one comes from a shelf. The summed axis says
which thread has which terms, and so which terms share an instruction. Per-thread code gains these nodes:

    half (args: a word; attr: which), elements (args: a fragment's, in the driver's order), element (attr: which)
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from deg.backends.shader import words
from deg.backends.shader.instructions import Share
from deg.backends.shader.pairs import decoded_pair
from deg.backends.shader.shelves import PER_RUN, Put, Shelf
from deg.backends.shader.threads import Layout, Threads
from deg.backends.tiles import log2
from deg.compiler.ir.algebra import apply
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.tile import Axis, Dot, Instruction, Stage, flatten
from deg.compiler.target import Fragments

Words = dict[tuple[int, int], Expr]
"""An operand, by the register of its free axis and the pair of registers of its summed one."""


class LaneDots:
    def __init__(self, code: Threads, layout: Fragments) -> None:
        self.code, self.layout, self.shape = code, layout, layout.shape
        self.groups = self.shape.m * self.shape.k // len(layout.lefts) // layout.across
        self.terms = self.shape.k // layout.across
        """That a thread gives one instruction, for each of its rows."""
        self.kept: dict[Expr, Words] = {}
        puts = [one for one in flatten(code.kernel.body) if isinstance(one, Put)]
        code.shared_size = max((one.start.high + one.shelf.runs for one in puts), default=0)

    def lower(self, one: Instruction) -> None:
        match one:
            case Stage(value, free, summed):
                found = self.words_of(value, free, summed, self.code.own)
                self.kept[value] = {at: self.code.let("kept", word) for at, word in found.items()}
            case Put(value, start, shelf):
                self.put(value, self.code.own.at(start, {}), shelf)
            case Dot(total, _, _, scale):
                if static(scale) != 1:
                    self.code.assign(total, total * scale)
                self.multiply(one)

    def register(self, place: int) -> tuple[int, int]:
        """Of the first thread's element at a place in a fragment, along each side."""
        (row, column), vector = divmod(place, 16), self.layout.vector
        return row // self.groups, column // (self.layout.across * vector) * vector + column % vector

    def words_of(self, value: Expr, free: Axis, summed: Axis, layout: Layout) -> Words:
        found, first = {}, dict.fromkeys(self.code.axes(value), 0)
        for row, pair in itertools.product(range(layout.spread(free).registers), range(summed.registers // 2)):
            both = [layout.at(value, first | {free: row, summed: 2 * pair + place}) for place in range(2)]
            found[row, pair] = decoded_pair(*both) or self.code.codec.word(both)
        return found

    def loaders(self, value: Expr, shelf: Shelf) -> Layout:
        """Neighbours load neighbouring runs, unless a variable ties an axis to the threads that hold it."""
        outer, inner, threads = shelf.outer, shelf.inner, self.code.kernel.threads
        tied = {axis for leaf in value.free if leaf.op == "var" for axis in leaf.attr.axes}
        if inner in tied:
            return self.code.layout_for([inner, outer])
        low = outer.threads if tied else 1
        across = min(shelf.slab // PER_RUN, threads // low)
        down = Axis(f"load_{outer.name}", outer.size, 0, min(outer.size, threads // across), 1, log2(across))
        along = Axis(f"load_{inner.name}", inner.size, 0, across, PER_RUN, log2(low))
        return Layout(self.code, {inner: along, outer: outer if tied else down})

    def put(self, value: Expr, start: Expr, shelf: Shelf) -> None:
        layout, outer, inner = self.loaders(value, shelf), shelf.outer, shelf.inner
        leads, count = layout.leads([outer, inner]), min(layout.spread(inner).vector, PER_RUN)
        for row in range(layout.spread(outer).registers):
            place = layout.position(outer, row)
            place = shelf.row_of(place) if shelf.along_free else place
            for first in range(0, layout.spread(inner).registers, count):
                run = [layout.at(value, {outer: row, inner: first + within}) for within in range(count)]
                offset = start * PER_RUN + shelf.offset(place, layout.position(inner, first))
                self.code.add(Share(leads, offset // count, self.code.codec.pack(run)))

    def shelved_fragment(self, shelf: Shelf, start: Expr, reader: words.Reader, number: int, step: int) -> Expr:
        first = number * self.shape.n
        if not shelf.by_words:
            at = const(first), const(step * self.shape.k)
            index = start + shelf.offset(*(at[::-1] if shelf.along_free else at)) // PER_RUN
            return node("fragment", "rights", (index, const(shelf.pitch)), not shelf.along_free)
        group, halves = apply("quot", self.code.thread, self.layout.across) & (self.groups - 1), []
        for column, term in map(self.register, self.layout.rights):
            pair, which = divmod(step * self.terms + term, 2)
            place = self.code.own.position(shelf.summed, 2 * pair)
            offset = start * PER_RUN + shelf.offset(group + first + column * self.groups, place)
            halves.append(node("half", "half", (words.word_at(offset, 2, reader),), which))
        return node("elements", "rights", tuple(halves))

    def fragment(self, kind: str, places: Sequence[int], operand: Words, first: int, step: int) -> Expr:
        """An operand's fragment from this register of its free axis on. What the axis lacks is zeros."""
        halves = []
        for register, term in map(self.register, places):
            pair, which = divmod(step * self.terms + term, 2)
            halves.append(node("half", "half", (operand.get((first + register, pair), const(0, "u32")),), which))
        return node("elements", kind, tuple(halves))

    def right_fragments(self, dot: Dot) -> Callable[[int, int], Expr]:
        """Gives each by its number along the columns, and its step."""
        code, columns = self.code, dot.target.attr.axes[-1]
        if dot.right.op == "shelved":
            start = code.let("shelf", code.own.at(dot.right.args[0], {}))
            return partial(self.shelved_fragment, dot.right.attr, start, code.shared_reader())
        spread = Axis(f"load_{columns.name}", columns.size, 0, self.groups, 1, log2(self.layout.across))
        own, each = (
            self.words_of(dot.right, columns, dot.axis, Layout(code, {columns: spread})),
            self.shape.n // self.groups,
        )
        return lambda number, step: self.fragment("rights", self.layout.rights, own, number * each, step)

    def multiply(self, dot: Dot) -> None:
        code, (*_, rows, columns) = self.code, dot.target.attr.axes
        registers = {point[-2:]: register for point, register in code.registers[dot.target].items()}
        left = self.kept.get(dot.left) or self.words_of(dot.left, rows, dot.axis, code.own)
        height, width = self.shape.m // self.groups, self.shape.n // self.layout.across
        downs, acrosses = range(-(-rows.registers // height)), range(columns.registers // width)
        right_fragment = self.right_fragments(dot)

        # An axis may fill only part of a fragment. The rest are zeros.
        held = {
            (down, across): [
                registers.get((down * height + row, across * width + column), const(0.0))
                for row, column in map(self.register, self.layout.sums)
            ]
            for down, across in itertools.product(downs, acrosses)
        }
        sums = {at: code.variable("sums", node("elements", "sums", tuple(own))) for at, own in held.items()}

        def left_fragment(down: int, step: int) -> Expr:
            return code.let("lefts", self.fragment("lefts", self.layout.lefts, left, down * height, step))

        # The steps that one read of a shelf serves are taken together, so that its registers are soon free.
        steps, together = dot.axis.size // self.shape.k, max(min(dot.axis.vector, PER_RUN) // self.terms, 1)
        for first in range(0, steps, together):
            lefts = {step: [left_fragment(down, step) for down in downs] for step in range(first, first + together)}
            for across, step in itertools.product(acrosses, lefts):
                right = code.let("rights", right_fragment(across, step))
                for down, one in enumerate(lefts[step]):
                    code.set(sums[down, across], node("mma", "sums", (one, right, sums[down, across])))
        for at, own in held.items():
            for place, register in enumerate(own):
                if register.op == "var":
                    code.set(register, node("element", "f32", (sums[at],), place))
