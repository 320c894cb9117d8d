"""The memory traffic and the arithmetic that a call needs, counted from its maths and not from its schedule."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from deg.compiler import evaluate
from deg.compiler.dtypes import FLOATS
from deg.compiler.ir import host
from deg.compiler.ir.algebra import maximum
from deg.compiler.ir.expr import BINDERS, Expr, const, deep_recursion, walk
from deg.compiler.ir.operations import OPERATIONS
from deg.compiler.ir.program import Loop, Program, Statement, Store, Tensor, loads_in
from deg.samples import Arguments, as_stored

Extents = dict[Expr, float]
"""How many values each index takes. Where that varies, it is the mean."""


@dataclass(frozen=True)
class Cost:
    bytes: float
    """Each element that is used is counted once if read, and once if written."""
    flops: float


def cost_of(program: Program, arguments: Arguments, values: host.Values) -> Cost:
    arrays = as_stored(arguments)
    tally = _Tally(arrays, values)
    with deep_recursion():
        tally.statements(program.body, {})
    for name, packing in program.variant.packed:  # its loads count values
        tally.reads[name] = tally.reads[name] * packing.stored[1] // max(packing.width, 1)
    moved = sum(
        min(count, arrays[name].size) * arrays[name].itemsize
        for counts in (tally.reads, tally.writes)
        for name, count in counts.items()
        if name in program.tensors
    )
    return Cost(moved, tally.flops)


class _Tally:
    def __init__(self, arrays: Mapping[str, np.ndarray], values: host.Values) -> None:
        self.arrays, self.values = arrays, values
        self.reads: Counter[str] = Counter()
        self.writes: Counter[str] = Counter()
        self.flops = 0.0
        self.seen: set[tuple[Expr, int]] = set()

    def statements(self, body: Iterable[Statement], steps: Extents) -> None:
        for one in body:
            if isinstance(one, Loop):
                rows = {index: self.mean(extent, steps) for index, extent in one.rows.items()}
                self.statements(one.body, steps | {one.index: self.mean(one.extent, steps | rows)})
            else:
                extents = steps | {index: self.mean(extent, steps) for index, extent in one.domain.items()}
                self.writes[one.tensor.name] += round(math.prod(extents.values()))
                self.expressions(one.expressions, extents, frozenset(steps))

    def expressions(self, roots: Iterable[Expr], extents: Extents, steps: frozenset[Expr]) -> None:
        for node in walk(roots, lambda one: one.op not in BINDERS):
            # What reads a state is new at each step, whether or not it mentions the step's index.
            carried = steps and any(load.attr.role == "state" for load in loads_in([node]))
            times = round(math.prod(extents[index] for index in (node.free | steps if carried else node.free)))
            if (node, times) in self.seen:
                continue
            self.seen.add((node, times))
            if node.op == "load":
                self.reads[node.attr.name] += times
            elif node.op in BINDERS:
                length = self.mean(node.args[1] - node.args[0], extents)
                self.flops += times * length * (2 if node.op == "segment" else 1)
                self.expressions(node.args, extents | {node.attr[1]: length}, steps)
            elif node.op in OPERATIONS and node.dtype in FLOATS and node.op != "select":
                self.flops += times * (2 if node.op == "fma" else 1)

    def mean(self, length: Expr, extents: Extents) -> float:
        """The mean length of a range, which may depend on indices and on tensors."""
        if host.is_host(length):
            return max(host.evaluate(length, self.values), 0)
        domain = {index: const(math.ceil(extents[index])) for index in length.free}
        lengths = np.zeros([extent.attr for extent in domain.values()], np.int32)
        tensor = Tensor(".lengths", "i32", tuple(domain.values()), "scratch")
        store = Store(tensor, tuple(domain), maximum(length, 0), domain)
        evaluate.run_statements([store], {**self.arrays, tensor.name: lengths}, self.values)
        return float(lengths.mean()) if lengths.size else 0
