"""Checks that a kernel stores all of each `out`."""

import ast
import itertools
import math
from collections.abc import Sequence

import numpy as np

from deg.compiler import host, ir
from deg.compiler.algebra import conjuncts
from deg.compiler.evaluate import run_statements
from deg.compiler.expr import Expr, const, index, replace, walk
from deg.compiler.ir import Loop, Statement, Store, Tensor
from deg.compiler.source import suggest
from deg.compiler.spec import Parameter, Spec

_LARGEST_TRIAL = 2**20


def ensure_covered(
    spec: Spec, parameter: Parameter, tensor: Tensor, body: Sequence[Statement], asserts: Sequence[tuple[Expr, str]]
) -> list[Store]:
    """Raises if part of `tensor` is surely never stored. Where that hangs on the arguments, returns a zero fill."""
    name = parameter.name
    stores = [store for store in ir.stores_in(body) if store.tensor is tensor]
    if tensor.role == "inout" or const(0) in tensor.shape:
        return []
    if not stores:
        assigned = [one for one in ast.walk(spec.syntax) if isinstance(getattr(one, "ctx", None), ast.Store)]
        names = [one.value.id for one in assigned if isinstance(one, ast.Subscript) and isinstance(one.value, ast.Name)]
        near = suggest(name, names, "").replace("Did you mean", f"Should `{name}` stand in place of")
        mend = near or f"Add a line `{name}[...] = ...`."
        raise spec.source.error(parameter.syntax, f"the output `{name}` is never stored", mend)
    steps = _loop_extents(body)
    guards = [guard for store in stores if (guard := _guard_if_whole(store, steps)) is not None]
    if _always(guards):
        return []
    if any(_depends_on_data(store.guard) for store in stores):
        missed = len(guards) == len(stores) == 1
    else:
        scattered = any(_depends_on_data(subscript) for store in stores for subscript in store.subscripts)
        missed = not scattered and _misses_in_trial(spec, tensor, stores, steps, asserts)
    if missed:
        mend = "Store a value for every element first, or make it `inout` to keep what it held."
        raise spec.source.error(parameter.syntax, f"part of the output `{name}` is never stored", mend)
    domain = ir.whole_domain(tensor)
    return [Store(tensor, tuple(domain), const(0, tensor.dtype), domain, text=f"{name} = 0")]


def _loop_extents(body: Sequence[Statement]) -> ir.Domain:
    loops = [one for one in body if isinstance(one, Loop)]
    return {step: n for loop in loops for step, n in {loop.index: loop.extent, **_loop_extents(loop.body)}.items()}


def _depends_on_data(value: Expr) -> bool:
    return any(found.op in ("load", "scalar") for found in walk([value]))


def _guard_if_whole(store: Store, steps: ir.Domain) -> Expr | None:
    """For a store to every element, its guard in terms of the tensor's axes."""
    extents, axes = steps | store.domain, {}
    for axis, (subscript, extent) in enumerate(zip(store.subscripts, store.tensor.shape, strict=True)):
        if extents.get(subscript) is extent and subscript not in axes:
            axes[subscript] = index(f"axis.{axis}")
        elif (subscript, extent) != (const(0), const(1)):
            return None
    return replace(store.guard, axes)


def _always(guards: list[Expr]) -> bool:
    """Whether one of the guards holds, however their tests come out."""
    if const(True) in guards:
        return True
    parts = [part for guard in guards for part in conjuncts(guard)]
    tests = list(dict.fromkeys(part.args[0] if part.op == "not" else part for part in parts))
    return len(tests) <= 8 and all(
        any(replace(guard, dict(zip(tests, outcome, strict=True))) is const(True) for guard in guards)
        for outcome in itertools.product([const(False), const(True)], repeat=len(tests))
    )


def _misses_in_trial(
    spec: Spec, tensor: Tensor, stores: list[Store], steps: ir.Domain, asserts: Sequence[tuple[Expr, str]]
) -> bool:
    """Runs the subscripts at the first case's sizes, or else at a size that most things divide."""
    sizes = spec.cases[0].sizes if spec.cases else dict.fromkeys(spec.dimensions, 12)
    extents = [*tensor.shape, *steps.values(), *(extent for store in stores for extent in store.domain.values())]
    if any(map(_depends_on_data, extents)) or (not spec.cases and len(host.inputs(extents)) > len(tensor.shape)):
        return False
    if any(_depends_on_data(test) or not host.evaluate(test, sizes) for test, _ in asserts):
        return False
    marks = Tensor("marks", "bool", tensor.shape, "out")
    trial = [Store(marks, store.subscripts, const(True), steps | store.domain, store.guard) for store in stores]
    shapes = [[max(host.evaluate(n, sizes), 0) for n in one] for one in (marks.shape, *(s.domain.values() for s in trial))]
    if max(map(math.prod, shapes)) > _LARGEST_TRIAL:
        return False
    marked = np.zeros(shapes[0], bool)
    run_statements(trial, {"marks": marked}, sizes)
    return not marked.all()
