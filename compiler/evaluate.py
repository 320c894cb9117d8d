"""The `reference` backend: runs the index IR on NumPy arrays, in f64 between the spec's roundings.

Each index is an array with an axis of its own, so an expression is evaluated for all of them by broadcasting.
Reductions take their terms strictly in order, which gives a row the same bits in any batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir import host, operations, reductions
from deg.compiler.ir.algebra import replace
from deg.compiler.ir.expr import Expr, const, deep_recursion
from deg.compiler.ir.program import (
    Loop,
    Program,
    Statement,
    Store,
    Tensor,
    expressions_of,
    loads_in,
    map_body,
    stores_in,
)

_BLOCK = 2**20  # the elements of a reduction that are evaluated at once
_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def run(program: Program, arrays: Mapping[str, np.ndarray], values: host.Values) -> None:
    """Fills the outputs among `arrays`, which holds each of `program.tensors` in its shape there."""
    rounded = {one: const(host.evaluate(one, values), one.dtype) for one in program.roundings}
    with deep_recursion():
        body = map_body(program.body, partial(replace, changes=rounded, memo={})) if rounded else program.body
    run_statements(body, arrays, values)


def run_statements(body: Iterable[Statement], arrays: Mapping[str, np.ndarray], values: host.Values) -> None:
    body = list(body)
    loads = loads_in(expressions_of(stores_in(body)))
    on_entry = {
        tensor: arrays[tensor.name].copy() for tensor in {load.attr for load in loads} if tensor.role == "inout"
    }
    with deep_recursion(), np.errstate(all="ignore"):
        _Machine(dict(arrays), on_entry, values).run(body, _Frame(None, {}, 0))


@dataclass
class _Frame:
    """The values of some indices, and of the expressions that depend on them and on no index further in."""

    parent: _Frame | None
    indices: dict[Expr, Any]
    rank: int
    known: dict[Expr, Any] = field(default_factory=dict)


@dataclass
class _Machine:
    arrays: dict[str, np.ndarray]
    on_entry: dict[Tensor, np.ndarray]
    values: host.Values

    def extent(self, value: Expr) -> int:
        return max(host.evaluate(value, self.values), 0)

    def array(self, tensor: Tensor) -> np.ndarray:
        if tensor.name not in self.arrays:
            self.arrays[tensor.name] = np.zeros([self.extent(n) for n in tensor.shape], DTYPES[tensor.dtype].numpy)
        return self.arrays[tensor.name]

    def run(self, body: Iterable[Statement], steps: _Frame) -> None:
        for statement in body:
            if isinstance(statement, Loop):
                for step in range(self.extent(statement.extent)):
                    self.run(statement.body, _Frame(None, steps.indices | {statement.index: np.int32(step)}, 0))
            else:
                self.store(statement, steps)

    def store(self, store: Store, steps: _Frame) -> None:
        array = self.array(store.tensor)
        shape = [self.extent(extent) for extent in store.domain.values()]
        if 0 in shape or array.size == 0:
            return
        grids = np.ix_(*[np.arange(extent, dtype=np.int32) for extent in shape])
        frame = _Frame(None, steps.indices | dict(zip(store.domain, grids, strict=True)), len(shape))
        wanted, *at = [self.value(part, frame) for part in (store.guard, *store.subscripts)]
        if store.value.op == "load":  # a copy, which keeps even the payload of a NaN
            value = self.load(store.value, frame, array.dtype.type)
        else:
            value = self.value(store.value, frame)
        if store.subscripts == tuple(store.domain) and tuple(shape) == array.shape and np.all(wanted):
            array[...] = value
            return
        for subscript, extent in zip(at, array.shape, strict=True):
            wanted = wanted & (subscript >= 0) & (subscript < extent)
        wanted, value, *at = np.broadcast_arrays(np.broadcast_to(wanted, shape), value, *at)
        array[tuple(subscript[wanted] for subscript in at)] = value[wanted]

    def value(self, node: Expr, frame: _Frame) -> Any:
        while frame.parent and node.free.isdisjoint(frame.indices):
            frame = frame.parent
        if node not in frame.known:
            frame.known[node] = self.compute(node, frame)
        return frame.known[node]

    def compute(self, node: Expr, frame: _Frame) -> Any:
        held = operations.held_as(node.dtype)
        match node.op:
            case "const":
                return held(node.attr)
            case "size" | "scalar":
                return held(DTYPES[node.dtype].numpy.type(self.values[host.name_of(node)]))
            case "index":
                return frame.indices[node]
            case "reduce":
                return self.reduce(node, frame)
            case "load":
                return self.load(node, frame, held)
            case "attend":
                return self.value(reductions.expand_attend(node), frame)
        args = [self.value(arg, frame) for arg in node.args]
        if node.op == "convert":
            exact = node.args[0].op == "load" and node.dtype == "f32" and node.args[0].dtype != "f64"
            return np.asarray(args[0], held) if exact else operations.convert(args[0], node.dtype)
        return operations.OPERATIONS[node.op](*args)

    def load(self, node: Expr, frame: _Frame, held: type[np.generic]) -> Any:
        tensor, at = node.attr, [self.value(subscript, frame) for subscript in node.args]
        shape = [self.extent(extent) for extent in tensor.shape]
        inside: Any = np.True_
        for axis, (subscript, extent) in enumerate(zip(at, shape, strict=True)):
            if not np.all(within := (subscript >= 0) & (subscript < extent)):
                inside, at[axis] = inside & within, np.where(within, subscript, 0)
        if 0 in shape:
            return np.zeros((), held)
        if tensor.fill is not None:
            found = self.value(tensor.fill, frame)
        else:
            found = (self.on_entry[tensor] if tensor in self.on_entry else self.array(tensor))[tuple(at)].astype(held)
        return found if inside is np.True_ else np.where(inside, found, np.zeros((), held))

    def reduce(self, node: Expr, frame: _Frame) -> Any:
        kind, bound = node.attr
        low, high = (np.asarray(self.value(end, frame), np.int64) for end in node.args[:2])
        low, high = np.broadcast_arrays(low, high)
        neutral = operations.held_as(node.dtype)(reductions.identity(kind, node.dtype).attr)
        if not (some := low < high).any():
            return neutral
        start: Any = low[some].min()
        count, longest = int(high[some].max() - start), int((high - low).max())
        if count > 2 * longest:  # the ranges lie far apart, so each counts from its own start
            start, count = low, longest
        shape = np.broadcast_shapes((1,) * frame.rank, *[np.shape(self.value(one, frame)) for one in node.free])
        total = np.full(shape, neutral)
        step = max(_BLOCK // math.prod(shape), 1)
        for first in range(0, count, step):
            at = start + np.arange(first, min(first + step, count)).reshape(-1, *[1] * frame.rank)
            terms = self.value(node.args[2], _Frame(frame, {bound: at.astype(np.int32)}, frame.rank + 1))
            if not np.all(within := (at >= low) & (at < high)):
                terms = np.where(within, terms, neutral)
            terms = np.broadcast_to(terms, (len(at), *shape))
            if total.size < 128:
                total = _UFUNCS[kind].accumulate(np.concatenate([total[None], terms]), dtype=total.dtype)[-1]
            else:
                for term in terms:
                    _UFUNCS[kind](total, term, out=total)
        return total
