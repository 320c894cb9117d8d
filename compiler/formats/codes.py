"""Finds a format's *codes*: the largest parts of its body that only pick bits out of the block.

A quantised value, its scale and its minimum are each a code, however the body gathers their bits. The body is run for
every place in the block at once, on integers whose bits say where they came from.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deg.compiler.dtypes import DTYPES
from deg.compiler.formats.format import PLACE, Format
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.tabulate import Tabulator

ZERO, _ONE = -1, -2
"""In place of the number of a bit of the block."""
_BITS = np.arange(32)


@dataclass(frozen=True, eq=False)
class Code:
    node: Expr
    bits: np.ndarray
    """For each place in the block, the bits of the block that make the code, lowest first."""
    shifts: np.ndarray
    """For each place, how far up the code lies in the node's value."""
    signed: bool

    @property
    def width(self) -> int:
        return self.bits.shape[1]

    @cached_property
    def period(self) -> int:
        """How many neighbouring values share it."""
        count = len(self.bits)
        sizes = (size for size in range(count, 0, -1) if count % size == 0)
        return next(size for size in sizes if (self.bits == self.bits[::size].repeat(size, 0)).all())


class Tracer:
    def __init__(self, format: Format) -> None:
        self.value = Tabulator(PLACE, format.values)
        self.traced: dict[Expr, np.ndarray | None] = {}

    def bits(self, node: Expr) -> np.ndarray | None:
        """For each place, where each of its 32 bits comes from, unless one is worked out from several."""
        if node not in self.traced:
            self.traced[node] = self._trace(node)
        return self.traced[node]

    def _trace(self, node: Expr) -> np.ndarray | None:
        if (known := self.value(node)) is not None:
            return np.where(known[:, None] >> _BITS & 1, _ONE, ZERO) if node.dtype == "i32" else None
        count = self.value(node.args[-1]) if node.args else None
        match node.op:
            case "field" if count is not None:
                field, row = node.attr, DTYPES[node.dtype]
                top, signed = 8 * field.size - 1, row.limits is not None and row.limits[0] < 0
                found = 8 * (field.offset + count[:, None] * field.size) + np.minimum(_BITS, top)
                inside = ((count >= 0) & (count < field.count))[:, None]
                return np.where(inside & (signed | (top >= _BITS)), found, ZERO)
            case "convert" if node.dtype == "i32" and node.args[0].op == "field" and DTYPES[node.args[0].dtype].limits:
                return self.bits(node.args[0])
            case "select" if (test := self.value(node.args[0])) is not None and node.dtype == "i32":
                a, b = (self.bits(arg) for arg in node.args[1:])
                return None if a is None or b is None else np.where(test[:, None], a, b)
        if node.dtype != "i32" or len(node.args) != 2 or any(arg.dtype != "i32" for arg in node.args):
            return None
        first, second = node.args[::-1] if node.op == "mul" and count is None else node.args
        a, b = self.bits(first), self.bits(second)
        return None if a is None or b is None else _combined(node.op, a, b, self.value(second))


def _combined(op: str, a: np.ndarray, b: np.ndarray, count: np.ndarray | None) -> np.ndarray | None:
    """`count` is the value of `b`, if it is known."""
    if op == "and":
        settled = (a < 0) | (b < 0)
        return np.where(a == _ONE, b, np.where(b == _ONE, a, ZERO)) if settled.all() else None
    if op in ("or", "xor", "add"):
        return np.where(a == ZERO, b, a) if ((a == ZERO) | (b == ZERO)).all() else None
    if count is None:
        return None
    if op in ("mul", "floordiv", "quot", "mod", "rem") and ((count > 0) & (count & count - 1 == 0)).all():
        op, count = {"mul": "shl", "mod": "low", "rem": "low"}.get(op, "shr"), np.log2(count).astype(int)
    source = _BITS + count[:, None] * {"shl": -1, "shr": 1}.get(op, 0)
    kept = count[:, None] > _BITS if op == "low" else source >= 0
    return np.where(kept, np.take_along_axis(a, source.clip(0, 31), 1), ZERO) if op in ("shl", "shr", "low") else None


def codes_of(format: Format) -> list[Code] | None:
    """None if the block's contents say where some field is read."""
    tracer, codes = Tracer(format), []

    def enter(node: Expr) -> bool:
        if tracer.value(node) is not None:
            return False
        if (bits := tracer.bits(node)) is None or (bits == _ONE).any():
            return True
        codes.append(_code(node, bits))
        return False

    reached = list(walk([format.body], enter))
    return None if any(node.op == "field" and tracer.bits(node) is None for node in reached) else codes


def _code(node: Expr, bits: np.ndarray) -> Code:
    used = bits != ZERO
    if signed := bool(used[:, -1].any() and (bits[:, -1] == bits[:, -2]).all()):
        top = 1 + max((bit for bit in range(31) if (bits[:, bit] != bits[:, -1]).any()), default=-1)
        return Code(node, bits[:, : top + 1], np.zeros(len(bits), int), signed)
    shifts = used.argmax(1)
    lowered = np.take_along_axis(np.pad(bits, ((0, 0), (0, 32)), constant_values=ZERO), _BITS + shifts[:, None], 1)
    return Code(node, lowered[:, : 1 + max(np.flatnonzero((lowered != ZERO).any(0)), default=0)], shifts, False)


def overrun(format: Format) -> tuple[Expr, int, int] | None:
    """A read past a field's ends that some value always makes: its node, that value's place, and the subscript."""
    value, needed = Tabulator(PLACE, format.values), {format.body: np.ones(format.values, bool)}
    for node in _parents_first(format.body):
        wanted, test = needed[node], value(node.args[0]) if node.args else None
        if node.op == "field" and test is not None and (bad := wanted & ((test < 0) | (test >= node.attr.count))).any():
            return node, int(bad.argmax()), int(test[bad.argmax()])
        masks = [wanted] * len(node.args)
        if node.op == "select":
            masks[1:] = [wanted & False] * 2 if test is None else [wanted & test, wanted & ~test]
        for arg, mask in zip(node.args, masks, strict=True):
            needed[arg] = needed.get(arg, False) | mask
    return None


def _parents_first(root: Expr) -> list[Expr]:
    order: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in order:
            for arg in node.args:
                visit(arg)
            order[node] = None

    visit(root)
    return list(order)[::-1]
