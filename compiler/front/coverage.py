"""Checks that a kernel stores all of each `out`."""

import ast
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from deg.compiler.evaluate import run_statements
from deg.compiler.front.source import nearest
from deg.compiler.front.spec import Parameter, Spec
from deg.compiler.front.substitution import Substitutions
from deg.compiler.ir import host
from deg.compiler.ir.algebra import all_of, conjuncts, replace, terms
from deg.compiler.ir.expr import Expr, const, index, walk
from deg.compiler.ir.program import Domain, Loop, Statement, Store, Tensor, expressions_of, loads_in, whole_domain

_LARGEST_TRIAL = 2**21
_GUESSES = (12, 768)  # sizes that most things divide, for a kernel with no case


def ensure_stored(spec: Spec) -> None:
    """Raises if an output has no store. A misspelt store reads as a definition, so that is looked for first."""
    subscripted = [one for one in ast.walk(spec.syntax) if isinstance(one, ast.Subscript)]
    assigned = {spec.source.quote(one.value): one.value for one in subscripted if isinstance(one.ctx, ast.Store)}
    mentions = [one for one in ast.walk(spec.syntax) if isinstance(one, ast.Name)]
    used = {one.id for one in mentions if one is not assigned.get(one.id)}
    written = {name: parameter for name, parameter in spec.parameters.items() if parameter.is_written}
    for name in (name for name in written if name not in assigned):
        if near := nearest(name, assigned.keys() - used - written.keys()):
            what = f"`{near}` is not an output, and `{name}` is never stored"
            raise spec.source.error(assigned[near], what, f"Did you mean `{name}`?")
        if written[name].kind == "out" or written.keys().isdisjoint(assigned):
            mend = f"Add a line `{name}[...] = ...`."
            raise spec.source.error(written[name].syntax, f"the output `{name}` is never stored", mend)


def trial_sizes(spec: Spec, asserts: Sequence[tuple[Expr, str]]) -> list[dict[str, int]]:
    """The sizes at which to look for an element that is never stored: the cases', or else guesses."""
    candidates = [case.sizes for case in spec.cases] or [dict.fromkeys(spec.dimensions, guess) for guess in _GUESSES]
    tests = [test for test, _ in asserts if not _depends_on_data([test])]
    return [sizes for sizes in candidates if 0 not in sizes.values() and all(host.evaluate(t, sizes) for t in tests)]


def ensure_covered(
    spec: Spec,
    outputs: Mapping[Parameter, tuple[Tensor, tuple[Expr, ...]]],
    body: Sequence[Statement],
    trials: Sequence[host.Values],
) -> list[Store]:
    """Raises if part of an output is surely never stored. Where that hangs on the arguments, returns a zero fill.

    Each output comes with its shape as declared, which the input that it reuses may spell otherwise.
    """
    stores: dict[Tensor, list[tuple[Loop | None, Store]]] = {}
    for loop, store in _unrolled(body, None, {}):
        stores.setdefault(store.tensor, []).append((loop, store))
    fills = []
    for parameter, (tensor, shape) in reversed([*outputs.items()]):
        declared = dataclasses.replace(tensor, shape=shape)
        own = [(loop, dataclasses.replace(store, tensor=declared)) for loop, store in stores.get(tensor, [])]
        if covered := const(0) in shape or _is_covered(spec, declared, own, trials):
            continue
        if covered is False and tensor.role != "inout":
            mend = "Store a value for every element first, or make it `inout` to keep what it held."
            raise spec.source.error(parameter.syntax, f"part of the output `{parameter.name}` is never stored", mend)
        domain = whole_domain(tensor)
        missed = all_of(_outside_offsets(loop, store, list(domain)) for loop, store in own if loop)
        fills.append(Store(tensor, tuple(domain), const(0, tensor.dtype), domain, missed, f"{parameter.name} = 0"))
    return fills


def _outside_offsets(loop: Loop, store: Store, places: Sequence[Expr]) -> Expr:
    """Where a store may miss. In any order, offsets' ranges reach all that lies from the first to the last."""
    at = loop.index + loop.first
    if not (row := loop.offsets_row) or store.guard is not loop.running or at not in store.subscripts:
        return const(True)
    if any(load.attr.role != "in" for load in loads_in([loop.first])):  # the fill comes before any state has a value
        return const(True)
    axis = store.subscripts.index(at)
    swept = {_sweeper(store, other) for other in range(len(places)) if other != axis}
    if len(swept) < len(places) - 1 or swept != store.domain.keys() - {row, loop.index}:
        return const(True)
    low, high = (replace(loop.first, {row: one}) for one in (const(0), store.domain[row]))
    return (places[axis] < low) | (places[axis] >= high)


def _is_covered(
    spec: Spec, tensor: Tensor, placed: Sequence[tuple[Loop | None, Store]], trials: Sequence[host.Values]
) -> bool | None:
    """None if only the call can tell."""
    stores, substitutions = [store for _, store in placed], Substitutions()
    guards: dict[Loop | None, list[Expr]] = {}
    for loop, store in placed:
        if (guard := _guard_if_whole(store, substitutions)) is not None:
            guards.setdefault(loop, []).append(guard)
    whole = [guard for some in guards.values() for guard in some]
    # A test of a state means one thing among a loop's steps, and another after them.
    stateful = any(load.attr.role == "state" for load in loads_in(whole))
    if any(map(_always, guards.values() if stateful else [whole])):
        return True
    if _depends_on_data(store.guard for store in stores):
        return False if len(whole) == len(stores) == 1 else None
    ragged = not all(extent.host for store in stores for extent in store.domain.values())
    if ragged or _depends_on_data(subscript for store in stores for subscript in store.subscripts):
        return None
    return _covered_in_trials(spec, tensor, stores, trials)


def _unrolled(body: Sequence[Statement], loop: Loop | None, steps: Domain) -> Iterator[tuple[Loop | None, Store]]:
    """Each store, with the loops around it as part of its domain, and the innermost of them."""
    for one in body:
        if isinstance(one, Loop):
            yield from _unrolled(one.body, one, steps | {one.index: one.extent})
        else:
            yield loop, _joined(Store(one.tensor, one.subscripts, const(True), steps | one.domain, one.guard))


def _joined(store: Store) -> Store:
    """With one index for `c * 64 + t`, where the chunks `c` reach the end of the axis and nothing else uses the two."""
    for axis, (at, extent) in enumerate(zip(store.subscripts, store.tensor.shape, strict=True)):
        strides, rest = terms(at)[0], (*store.subscripts[:axis], *store.subscripts[axis + 1 :])
        if len(strides) != 2 or any(not one.free.isdisjoint(strides) for one in (store.guard, *rest)):
            continue
        within, chunk = sorted(strides, key=strides.__getitem__)
        length = strides[chunk]
        ranges = store.domain.get(within), store.domain.get(chunk)
        if at - chunk * length is within and ranges == (const(length), (extent + length - 1) // length):
            domain = {one: count for one, count in store.domain.items() if one is not chunk} | {within: extent}
            store = dataclasses.replace(store, subscripts=(*rest[:axis], within, *rest[axis:]), domain=domain)
    return store


def _depends_on_data(values: Iterable[Expr]) -> bool:
    return any(found.op in ("load", "scalar") for found in walk(values))


def _sweeper(store: Store, axis: int) -> Expr | None:
    """The index that takes a subscript over the whole of its axis, forwards or backwards."""
    subscript, extent = store.subscripts[axis], store.tensor.shape[axis]
    return next((one for one in (subscript, extent - 1 - subscript) if store.domain.get(one) is extent), None)


def _guard_if_whole(store: Store, substitutions: Substitutions) -> Expr | None:
    """For a store to every element, its guard in terms of the tensor's axes."""
    axes = {}
    for axis, (subscript, extent) in enumerate(zip(store.subscripts, store.tensor.shape, strict=True)):
        if (sweeper := _sweeper(store, axis)) and sweeper not in axes:
            place = index(f"axis.{axis}")
            axes[sweeper] = place if sweeper is subscript else extent - 1 - place
        elif (subscript, extent) != (const(0), const(1)):
            return None
    if any(extent.low < 1 for one, extent in store.domain.items() if one not in axes):
        return None  # in a loop that may not run
    return substitutions.apply(store.guard, axes)


def _always(guards: list[Expr]) -> bool:
    """Whether one of the guards holds, however their tests come out."""
    if const(True) in guards:
        return True
    parts = [part for guard in guards for part in conjuncts(guard)]
    tests = list(dict.fromkeys(part.args[0] if part.op == "not" else part for part in parts))

    def holds(guard: Expr, outcome: dict[Expr, bool]) -> bool:
        if guard in outcome:
            return outcome[guard]
        return all(not outcome[part.args[0]] if part.op == "not" else outcome[part] for part in conjuncts(guard))

    outcomes = (dict(zip(tests, one, strict=True)) for one in itertools.product([False, True], repeat=len(tests)))
    return len(tests) <= 8 and all(any(holds(guard, outcome) for guard in guards) for outcome in outcomes)


def _without_swept_axes(tensor: Tensor, stores: list[Store]) -> tuple[Tensor, list[Store]]:
    """The same question with fewer axes: one that every store sweeps, whatever else it does, cannot matter."""

    def swept(store: Store, axis: int) -> bool:
        others = [store.guard, *store.subscripts[:axis], *store.subscripts[axis + 1 :]]
        return (sweeper := _sweeper(store, axis)) is not None and all(sweeper not in other.free for other in others)

    gone = [axis for axis in range(len(tensor.shape)) if all(swept(store, axis) for store in stores)]

    def rest(items: tuple[Expr, ...], spare: int) -> tuple[Expr, ...]:
        return (const(spare), *(item for axis, item in enumerate(items) if axis not in gone))

    marks, smaller = Tensor("marks", "bool", rest(tensor.shape, 1), "out"), []
    for store in stores:
        sweepers = {_sweeper(store, axis) for axis in gone}
        domain = {one: extent for one, extent in store.domain.items() if one not in sweepers}
        smaller.append(Store(marks, rest(store.subscripts, 0), store.value, domain, store.guard))
    return marks, smaller


def _covered_in_trials(spec: Spec, tensor: Tensor, stores: list[Store], trials: Sequence[host.Values]) -> bool | None:
    """Runs the subscripts. That settles it if their sizes are compiled in; else it can only find a miss."""
    marks, stores = _without_swept_axes(tensor, stores)
    extents = [*marks.shape, *(extent for store in stores for extent in store.domain.values())]
    unknown = host.inputs([*extents, *expressions_of(stores)])
    if not unknown:
        return _trial(marks, stores, {})
    # Guesses cannot tell how the dimensions of different tensors are tied together.
    if any(leaf.op == "scalar" for leaf in unknown) or not (
        spec.cases or set(unknown) <= set(host.inputs(tensor.shape))
    ):
        return None
    results = [_trial(marks, stores, sizes) for sizes in trials]
    return False if False in results and (spec.cases or True not in results) else None


def _trial(marks: Tensor, stores: list[Store], sizes: host.Values) -> bool | None:
    extents = [marks.shape, *(store.domain.values() for store in stores)]
    shapes = [[max(host.evaluate(extent, sizes), 0) for extent in shape] for shape in extents]
    if sum(map(math.prod, shapes)) > _LARGEST_TRIAL or any(p.heavy for one in stores for p in one.expressions):
        return None
    marked = np.zeros(shapes[0], bool)
    run_statements(stores, {"marks": marked}, sizes)
    return bool(marked.all())
