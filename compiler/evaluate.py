"""The `reference` backend: runs the index IR on NumPy arrays, in f64 between the spec's roundings.

Each index is an array with an axis of its own, so an expression is evaluated for all of them by broadcasting. A value
has just the axes of the indices that it depends on, and is the same wherever those have the same ranges. That lets
the reductions that share a subexpression share its value, however deeply they nest.
Reductions take their terms strictly in order, which gives a row the same bits in any batch.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from deg.compiler import evaluate_orders
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir import host, operations, ordering, reductions
from deg.compiler.ir.algebra import all_of, apply, convert, select
from deg.compiler.ir.expr import Expr, deep_recursion
from deg.compiler.ir.program import Loop, Program, Statement, Store, Tensor, expressions_of, loads_in, stores_in

_BLOCK = 2**20  # the elements of a reduction that are evaluated at once
_STEPS_APART = 64  # terms for each result, up to which all the steps of a running reduction are worked out
_KEPT_BYTES = 2**28  # of values that are kept for other reductions and stores
_ENTRY_BYTES = 512  # about what keeping one costs, besides its elements
_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def run(program: Program, arrays: Mapping[str, np.ndarray], values: host.Values) -> None:
    """Fills the outputs among `arrays`, which holds each of `program.tensors` in its shape there."""
    run_statements(program.body, arrays, values, program.roundings)


@lru_cache(256)
def _decoded(load: Expr) -> Expr:
    """A packed tensor's value, in terms of its stored rows."""
    stored, (*rows, k) = load.attr.stored, load.args
    inside = all_of((at >= 0) & (at < extent) for at, extent in zip(load.args, load.attr.shape, strict=True))
    value = apply("round32", stored.packing.decode(lambda word: stored.read([*rows, word]), k))
    return convert(select(inside, value, 0), load.dtype)


def run_statements(
    body: Iterable[Statement], arrays: Mapping[str, np.ndarray], values: host.Values, on_host: Container[Expr] = ()
) -> None:
    """The expressions `on_host` are evaluated as a shape is."""
    body = list(body)
    roots = expressions_of(stores_in(body))
    read = {load.attr for load in loads_in(roots)}
    on_entry = {tensor: arrays[tensor.name].copy() for tensor in read if tensor.role == "inout"}
    with deep_recursion(), np.errstate(all="ignore"):
        _Machine(dict(arrays), on_entry, values, on_host, roots).run(body, {})


def _survey(roots: list[Expr]) -> tuple[set[Expr], dict[Expr, Expr]]:
    """The nodes that are used more than once, and each `attend` as plain reductions."""
    seen, shared, expanded, pending = set(), set(), {}, list(roots)
    while pending:
        if (node := pending.pop()) in seen:
            shared.add(node)
            continue
        seen.add(node)
        if node.op == "attend":
            expanded[node] = reductions.expand_attend(node)
        pending += [expanded[node]] if node.op == "attend" else node.args
    return shared, expanded


Axes = tuple[int, ...]
"""Each axis has a number, and an array's axes are in the order of their numbers."""


@dataclass(frozen=True, eq=False)
class _Value:
    array: Any
    axes: Axes = ()

    def along(self, axes: Axes) -> Any:
        """The array, ready to broadcast over axes that include its own."""
        if not self.axes or axes == self.axes:
            return self.array
        return self.array[tuple([slice(None) if axis in self.axes else None for axis in axes])]


def _aligned(values: list[_Value]) -> tuple[list[Any], Axes]:
    axes = tuple(sorted({axis for value in values for axis in value.axes}))
    return [value.along(axes) for value in values], axes


def _result(array: Any, axes: Axes) -> _Value:
    return _Value(array, axes if np.ndim(array) else ())


@dataclass
class _Frame:
    """Some indices, and the values of the expressions that depend on them and on no index further in."""

    parent: _Frame | None
    own: frozenset[Expr]
    indices: dict[Expr, _Value]
    """Its own and its parents'."""
    known: dict[Expr, _Value] = field(default_factory=dict)


class _Kept:
    """The values that were used last, up to a size."""

    def __init__(self) -> None:
        self.values: OrderedDict[Hashable, _Value] = OrderedDict()
        self.bytes = 0

    def get(self, key: Hashable) -> _Value | None:
        if key in self.values:
            self.values.move_to_end(key)
        return self.values.get(key)

    def put(self, key: Hashable, value: _Value) -> _Value:
        self.values[key] = value
        self.bytes += value.array.nbytes + _ENTRY_BYTES
        while self.bytes > _KEPT_BYTES:
            self.bytes -= self.values.popitem(last=False)[1].array.nbytes + _ENTRY_BYTES
        return value


class _Machine:
    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        on_entry: dict[Tensor, np.ndarray],
        values: host.Values,
        on_host: Container[Expr],
        roots: list[Expr],
    ) -> None:
        self.arrays, self.on_entry, self.values, self.on_host = arrays, on_entry, values, on_host
        self.shared, self.expanded = _survey(roots)
        self.numbers = itertools.count(0, -1)  # so that a reduction's axis tends to come first
        self.kept = _Kept()
        self.read: set[Tensor] = set()
        """The tensors on which kept values may depend."""

    def extent(self, value: Expr) -> int:
        return max(host.evaluate(value, self.values), 0)

    def array(self, tensor: Tensor) -> np.ndarray:
        if tensor.name not in self.arrays:
            self.arrays[tensor.name] = np.zeros([self.extent(n) for n in tensor.shape], DTYPES[tensor.dtype].numpy)
        return self.arrays[tensor.name]

    def span(self, index: Expr, first: int, count: int, taken: Axes = ()) -> _Value:
        """The values of an index. The same range is the same object, unless its axis is taken."""
        known = self.kept.get((index, first, count))
        if known and known.axes[0] not in taken:
            return known
        new = _Value(np.arange(first, first + count, dtype=np.int32), (next(self.numbers),))
        return new if known else self.kept.put((index, first, count), new)

    def run(self, body: Iterable[Statement], steps: dict[Expr, _Value]) -> None:
        for statement in body:
            if isinstance(statement, Loop):
                ragged = statement.is_ragged and self.value(statement.longest(), _Frame(None, frozenset(), steps))
                for step in range(int(ragged.array) if ragged else self.extent(statement.extent)):
                    self.run(statement.body, steps | {statement.index: _Value(np.int32(step))})
            else:
                self.store(statement, steps)
                if statement.tensor in self.read:
                    self.kept, self.read = _Kept(), set()

    def store(self, store: Store, steps: dict[Expr, _Value]) -> None:
        array = self.array(store.tensor)
        shape = [self.extent(extent) for extent in store.domain.values()]
        if 0 in shape or array.size == 0:
            return
        spans = {one: self.span(one, 0, count) for one, count in reversed([*zip(store.domain, shape, strict=True)])}
        frame = _Frame(None, frozenset(), steps | spans)
        places = [self.value(part, frame) for part in (store.guard, *store.subscripts)]
        if store.value.op == "load":  # a copy, which keeps even the payload of a NaN
            stored = self.load(store.value, frame, array.dtype.type)
        else:
            stored = self.value(store.value, frame)
        # In the order of the domain, so that the same one of colliding scatters wins whatever came before.
        axes = tuple(sorted(span.axes[0] for span in spans.values()))
        order = [axes.index(spans[one].axes[0]) for one in store.domain]
        value, wanted, *at = (
            np.transpose(one.along(axes), order) if one.axes else one.array for one in (stored, *places)
        )
        if store.subscripts == tuple(store.domain) and tuple(shape) == array.shape and np.all(wanted):
            array[...] = value
            return
        for subscript, extent in zip(at, array.shape, strict=True):
            wanted = wanted & (subscript >= 0) & (subscript < extent)
        wanted, value, *at = np.broadcast_arrays(np.broadcast_to(wanted, shape), value, *at)
        array[tuple(subscript[wanted] for subscript in at)] = value[wanted]

    def value(self, node: Expr, frame: _Frame) -> _Value:
        while frame.parent and node.free.isdisjoint(frame.own):
            frame = frame.parent
        if node not in frame.known:
            if node.args and node in self.shared:
                key = (node, *[frame.indices[one] for one in node.free])
                frame.known[node] = self.kept.get(key) or self.kept.put(key, self.compute(node, frame))
            else:
                frame.known[node] = self.compute(node, frame)
        return frame.known[node]

    def compute(self, node: Expr, frame: _Frame) -> _Value:
        held = operations.held_as(node.dtype)
        if node in self.on_host:
            return _Value(held(host.evaluate(node, self.values)))
        match node.op:
            case "const":
                return _Value(held(node.attr))
            case "size" | "scalar":
                return _Value(held(DTYPES[node.dtype].numpy.type(self.values[host.name_of(node)])))
            case "index":
                return frame.indices[node]
            case "reduce" if node.args[2].op == "terms":
                return self.choose(node, frame)
            case "reduce" if ordering.is_running(node):
                return self.running(node, frame)
            case "reduce":
                return self.reduce(node, frame)
            case "load":
                return self.load(node, frame, held)
            case "attend":
                return self.value(self.expanded[node], frame)
            case "bitcast" if (source := node.args[0]).op == "load":  # as stored, which keeps the payload of a NaN
                stored = self.load(source, frame, DTYPES[source.dtype].numpy.type)
                return _Value(operations.bitcast(stored.array, source.dtype, node.dtype), stored.axes)
        args, axes = _aligned([self.value(arg, frame) for arg in node.args])
        if node.op == "lookup":
            return _Value(node.attr.at(args[0]), axes)
        if node.op == "bitcast":
            return _Value(operations.bitcast(args[0], node.args[0].dtype, node.dtype), axes)
        if node.op == "convert":
            exact = node.args[0].op == "load" and node.dtype == "f32" and node.args[0].dtype != "f64"
            return _Value(np.asarray(args[0], held) if exact else operations.convert(args[0], node.dtype), axes)
        return _Value(operations.OPERATIONS[node.op](*args), axes)

    def load(self, node: Expr, frame: _Frame, held: type[np.generic]) -> _Value:
        if node.attr.stored:
            decoded = self.value(_decoded(node), frame)
            return _Value(np.asarray(decoded.array).astype(held), decoded.axes)
        tensor, (at, axes) = node.attr, _aligned([self.value(subscript, frame) for subscript in node.args])
        shape = [self.extent(extent) for extent in tensor.shape]
        inside: Any = np.True_
        for axis, (subscript, extent) in enumerate(zip(at, shape, strict=True)):
            if not np.all(within := (subscript >= 0) & (subscript < extent)):
                inside, at[axis] = inside & within, np.where(within, subscript, 0)
        if 0 in shape:
            return _Value(np.zeros((), held))
        if tensor.fill is not None:
            found = self.value(tensor.fill, frame).array
        elif tensor in self.on_entry:
            found = self.on_entry[tensor][tuple(at)].astype(held)
        else:
            self.read.add(tensor)
            found = self.array(tensor)[tuple(at)].astype(held)
        return _result(found if inside is np.True_ else np.where(inside, found, np.zeros((), held)), axes)

    def all_terms(self, node: Expr, parts: Sequence[Expr], frame: _Frame) -> tuple[list[Any], Any, Axes]:
        """Expressions over a reduction's whole range, along a last axis; the range's length; and the other axes."""
        low, high = (self.value(end, frame) for end in node.args[:2])
        _, axes = _aligned([frame.indices[one] for one in node.free])
        lengths = np.asarray(high.along(axes), np.int64) - low.along(axes)
        longest = max(int(lengths.max()), 1)
        if low.axes:
            steps = np.arange(longest, dtype=np.int32).reshape(-1, *[1] * len(low.axes))
            span = _Value(steps + low.array, (next(self.numbers), *low.axes))
        else:
            span = self.span(node.attr[1], int(low.array), longest, axes)
        every = tuple(sorted((span.axes[0], *axes)))
        inner = _Frame(frame, frozenset([node.attr[1]]), frame.indices | {node.attr[1]: span})
        found = [np.array(self.value(one, inner).along(every), copy=None, ndmin=len(every)) for one in parts]
        last = [np.moveaxis(one, every.index(span.axes[0]), -1) for one in found]
        return last, np.array(lengths, ndmin=len(axes)), axes

    def shaped(self, array: Any, node: Expr, frame: _Frame, axes: Axes) -> _Value:
        shape = np.broadcast_shapes(*[np.shape(frame.indices[one].along(axes)) for one in node.free])
        return _Value(np.broadcast_to(np.asarray(array, operations.held_as(node.dtype)), shape), axes)

    def choose(self, node: Expr, frame: _Frame) -> _Value:
        parts, lengths, axes = self.all_terms(node, node.args[2].args, frame)
        inside = np.arange(max(lengths.max(), 1)) < lengths[..., None]
        if ordering.kind_of(node) == ordering.NTH:
            return self.shaped(evaluate_orders.nth(inside, *parts), node, frame, axes)
        return self.shaped(evaluate_orders.cutoff(node.dtype, inside, *parts), node, frame, axes)

    def running(self, node: Expr, frame: _Frame) -> _Value:
        """The same as `reduce`, where the results along some axis are the steps of one reduction."""
        (low, high), _ = _aligned([self.value(end, frame) for end in node.args[:2]])
        if np.max(np.asarray(high, np.int64) - low) > _STEPS_APART * np.size(high):
            return self.reduce(node, frame)  # which holds only a block of the terms at once
        (terms,), lengths, axes = self.all_terms(node, node.args[2:], frame)
        terms = np.broadcast_to(terms, (*terms.shape[:-1], max(lengths.max(), 1)))
        neutral = np.full_like(terms[..., :1], reductions.identity(node.attr[0], node.dtype).attr)
        totals = _UFUNCS[node.attr[0]].accumulate(np.concatenate([neutral, terms], -1), -1, terms.dtype)
        return self.shaped(np.take_along_axis(totals, lengths.clip(0)[..., None], -1)[..., 0], node, frame, axes)

    def reduce(self, node: Expr, frame: _Frame) -> _Value:
        kind, bound = node.attr
        ends = [self.value(end, frame) for end in node.args[:2]]
        (low, high, *indices), axes = _aligned([*ends, *[frame.indices[one] for one in node.free]])
        low, high = np.broadcast_arrays(np.asarray(low, np.int64), np.asarray(high, np.int64))
        neutral = operations.held_as(node.dtype)(reductions.identity(kind, node.dtype).attr)
        if not (some := low < high).any():
            return _Value(neutral)
        start = int(low[some].min())
        count, longest = int(high[some].max()) - start, int((high - low).max())
        apart = count > 2 * longest  # the ranges lie far apart, so each counts from its own start
        shape = np.broadcast_shapes(*map(np.shape, indices))
        total = np.full(shape, neutral)
        count, step = longest if apart else count, max(_BLOCK // math.prod(shape), 1)
        for first in range(0, count, step):
            length = min(step, count - first)
            at = (low if apart else start) + np.arange(first, first + length).reshape(-1, *[1] * len(axes))
            if apart:
                axis = next(self.numbers)
                own = tuple(sorted({axis, *ends[0].axes, *ends[1].axes}))
                sizes = [count for count, one in zip(at.shape, (axis, *axes), strict=True) if one in own]
                span = _Value(at.astype(np.int32).reshape(sizes), own)
            else:
                span = self.span(bound, start + first, length, axes)
                (axis,) = span.axes
            found = self.value(node.args[2], _Frame(frame, frozenset([bound]), frame.indices | {bound: span}))
            inner = tuple(sorted((axis, *axes)))
            terms = np.moveaxis(found.along(inner), inner.index(axis), 0) if found.axes else found.array
            if not np.all(within := (at >= low) & (at < high)):
                terms = np.where(within, terms, neutral)
            terms = np.broadcast_to(terms, (length, *shape))
            if total.size < 128:
                total = _UFUNCS[kind].accumulate(np.concatenate([total[None], terms]), dtype=total.dtype)[-1]
            else:
                for term in terms:
                    _UFUNCS[kind](total, term, out=total)
        return _Value(total, axes)
