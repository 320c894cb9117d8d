"""Moves matrices between memory, shared memory and the layouts of the matrix units, which plain Triton does unasked."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from deg.backends.triton.gluon.instructions import MATRIX_ROWS, MOVED, Fill, Hold, Relay, Ring, Unsuited
from deg.compiler.dtypes import DTYPES, HALVES
from deg.compiler.ir.algebra import Rewriter, all_of, conjuncts, equal, replace
from deg.compiler.ir.builder import Builder
from deg.compiler.ir.expr import Expr, const, node, walk
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis, Dot, If, Var, Write, axes_of


def slot_of(ring: Expr, number: Expr) -> Expr:
    return node("slot", ring.dtype, (ring, number))


def size_of(axis: Axis) -> int:
    """With its repeats."""
    return max(axis.size, MATRIX_ROWS) if axis.name == "query" else axis.size


def bytes_of(matrix: Expr) -> int:
    if len(axes := axes_of(matrix)) != 2:
        raise Unsuited
    return size_of(axes[0]) * axes[1].size * DTYPES[matrix.dtype].size


def new_ring(name: str, value: Expr) -> Expr:
    if len(axes_of(value)) != 2 or DTYPES[value.dtype].size not in (2, 4):
        raise Unsuited
    return node("var", value.dtype, (), Var(f"{name}_slots", axes_of(value), mutable=True))


def as_vectors(fetch: Expr) -> tuple[Expr, Expr] | None:
    """A test of the call's sizes, and the same fetch in a form that shows it to be in vectors where that holds."""
    if fetch.op != "fetch" or len(axes_of(fetch)) != 2 or DTYPES[fetch.dtype].size not in (2, 4):
        return None
    tensor, count = fetch.attr, VECTOR_BYTES // DTYPES[fetch.dtype].size
    if tensor.grain == count:
        return (const(True), fetch) if _is_in_vectors(fetch) else None
    strides = [tensor.stride(axis) for axis in range(len(tensor.shape) - 1) if tensor.strided]
    sizes = [one for one in walk([tensor.shape[-1], *strides]) if one.op == "size"]
    rounded = replace(fetch, {one: one // count * count for one in sizes})
    test = all_of([node("aligned", "bool", (), tensor), *(equal(one % count, 0) for one in sizes)])
    return (test, rounded) if _is_in_vectors(rounded) else None


def _is_in_vectors(fetch: Expr) -> bool:
    """Whether every 16 bytes along its last axis lie together, on such a boundary, and have one mask."""
    last, count = axes_of(fetch)[-1], VECTOR_BYTES // DTYPES[fetch.dtype].size

    def runs(value: Expr) -> bool:
        return last not in axes_of(start := value - last.lane) and start.multiple % count == 0

    def is_even(test: Expr) -> bool:
        below = test.args[0] if test.op == "not" else test
        return last not in axes_of(test) or (below.op == "lt" and runs(below.args[0] - below.args[1]))

    return runs(fetch.args[0]) and all(map(is_even, conjuncts(fetch.args[1])))


class Mover(Builder):
    """A kernel's own axes lie as the matrix units leave them. Their *twins* lie as suits wide accesses to memory."""

    def __init__(self, labels: dict[Expr, str]) -> None:
        super().__init__()
        self.labels = dict(labels)
        self.twins: dict[tuple[Axis, int], Axis] = {}

    def twin(self, axis: Axis, axes: tuple[Axis, ...]) -> Axis:
        place = axes.index(axis)
        return self.twins.setdefault((axis, place), dataclasses.replace(axis, order=MOVED + place))

    @contextmanager
    def other_warps(self) -> Iterator[None]:
        """They have twins of their own."""
        outside, self.twins = self.twins, {}
        yield
        self.twins = outside

    def relayed(self, value: Expr, axes: tuple[Axis, ...]) -> Expr:
        facts, twins = (value.low, value.high, value.multiple), [self.twin(one, axes).lane for one in axes_of(value)]
        target = node("var", value.dtype, (), Var("moved", axes_of(*twins), facts))
        self.add(Relay(target, value))
        return target

    def moved(self, value: Expr, axes: tuple[Axis, ...]) -> Expr:
        """`value` on the twins of a matrix's axes. All but its variables is computed anew."""
        changes = {axis.lane: self.twin(axis, axes).lane for axis in axes}
        changes |= {one: self.relayed(one, axes) for one in walk([value]) if one.op == "var" and one.attr.axes}
        return Rewriter.replacing(changes)(value)

    def on_twins(self, matrix: Expr) -> Expr:
        return self.moved(matrix, axes_of(matrix))

    def ring(self, value: Expr, slots: int) -> Expr:
        self.add(Ring(ring := new_ring(self.labels.get(value, "operand"), value), slots))
        return ring

    def shared(self, value: Expr) -> Expr:
        """A slot of its own, which has the value after the next `Settle`."""
        slot, value = slot_of(self.ring(value, 1), const(0)), self.on_twins(value)
        test, fetch = as_vectors(value) or (const(False), value)
        with self.block(If(test)):
            self.add(Fill(slot, fetch, copied=True))
        with self.block(If(~test)):
            self.add(Fill(slot, value))
        return slot

    def held(self, value: Expr, dot: Dot) -> Expr:
        axes = dot.target.attr.axes
        target = node("var", value.dtype, (), Var("left", (axes[0], dot.axis), mutable=True))
        self.add(Hold(target, value, axes))
        return target

    def write(self, one: Write) -> None:
        axes, offset, value, mask = axes_of(*one.operands), one.offset, one.value, one.mask
        mask &= all_of(node("original", "bool", (axis.lane,)) for axis in axes if size_of(axis) > axis.size)
        if len(axes_of(value)) == 2 and value.dtype in HALVES:  # the matrix units leave a thread only 4 bytes in a row
            offset, value, mask = self.moved(offset, axes), self.relayed(value, axes), self.moved(mask, axes)
        self.add(Write(one.tensor, offset, value, mask))
