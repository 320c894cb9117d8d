"""The arguments of a `@case`: the values that it names, and seeded random ones for the rest.

What the random values look like follows from how the kernel uses each tensor, so that the result is finite and
well-conditioned: positive under a logarithm, negative in the decay of a recurrence, small in a long dot product.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from deg.blocks import random_blocks
from deg.compiler.dtypes import DTYPES, FLOATS
from deg.compiler.front.cases import scalar_values, variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.front.spec import Case, Spec
from deg.compiler.ir import host
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.program import Loop, Program, Store, expressions_of, loads_in, stores_in
from deg.runtime.packed import Packed

Arguments = dict[str, Any]
"""A call's arguments by name: NumPy arrays, packed tensors, numbers and the names of types."""

_MEAN = 0.25  # with a mean of zero, a term that is dropped or counted twice could hide
_EXPONENT_BIT = 0x40  # in the byte that holds a float's sign, the highest of its exponent
_NEEDS_POSITIVE = {"log": 0, "log1p": 0, "log2": 0, "sqrt": 0, "rsqrt": 0, "pow": 0, "div": 1, "quick_div": 1}
_KEEPS_SIGN = ("convert", "round32", "add", "min", "max", "div", "quick_div", "tanh", "erf")


def arguments_for(
    spec: Spec, case: Case, seed: int = 0, program: Program | None = None, tame: bool = False
) -> Arguments:
    """Every argument of a case, with the optional tensors present and the outputs poisoned.

    With `tame`, random bytes stand for finite floats in any format, should the kernel decode them as such.
    """
    program = program or elaborate(spec, variant_of(spec, case))
    values = scalar_values(spec, case.sizes | case.scalars)
    stores = list(stores_in(program.body))
    signs, scales, ranges = _signs(program), _scales(stores, values), _index_ranges(stores, values)
    generator = np.random.default_rng(seed)
    arguments = case.scalars | {name: case.types[name] for name, one in spec.parameters.items() if one.kind == "dtype"}
    for name, tensor in program.tensors.items():
        shape, dtype = [host.evaluate(extent, values) for extent in tensor.shape], DTYPES[tensor.dtype]
        if packing := tensor.packing:
            shape = [host.evaluate(extent, values) for extent in spec.parameters[name].shape]
            arguments[name] = random_blocks(packing.format, shape, generator)
            continue
        if tensor.role == "out":
            array = poison(shape, dtype.numpy)
        elif name in case.tensors:
            array = np.array(case.tensors[name])
            parameter = spec.parameters[name]
            array = _pack_nibbles(array) if DTYPES[case.types.get(parameter.type, parameter.type)].packed_in else array
        elif tensor.dtype in FLOATS and name in signs:
            array = signs[name] * generator.uniform(0.1, 1, shape) * scales.get(name, 1)
        elif tensor.dtype in FLOATS:
            array = (generator.standard_normal(shape, np.float32) + _MEAN) * scales.get(name, 1)
        elif name in ranges:  # distinct as far as possible, since of colliding scatters any one may win
            array = np.resize(generator.permutation(ranges[name]), shape)
        else:
            low, high = dtype.limits if dtype.limits and dtype.size == 1 else (0, 1 if tensor.dtype == "bool" else 15)
            array = generator.integers(low, high, shape, np.int16, endpoint=True)
            array &= ~_EXPONENT_BIT if tame else -1
        arguments[name] = array.astype(dtype.numpy).reshape(shape)
    return arguments


def as_stored(arguments: Arguments) -> Arguments:
    """With each packed tensor's stored rows in its place, as a program takes them."""
    return {name: one.data if isinstance(one, Packed) else one for name, one in arguments.items()}


def with_rows(spec: Spec, case: Case, count: int) -> Case:
    """The case with a larger batch. A tensor that it names repeats its last entry, so offsets gain empty rows."""
    sizes = case.sizes | {spec.batch or "": count}
    before, after = (scalar_values(spec, one | case.scalars) for one in (case.sizes, sizes))
    tensors = {}
    for name, values in case.tensors.items():
        old, new = ([host.evaluate(extent, one) for extent in spec.parameters[name].shape] for one in (before, after))
        array = np.reshape(values, old)[tuple(map(slice, new))]
        widths = [(0, extent - has) for extent, has in zip(new, array.shape, strict=True)]
        tensors[name] = np.pad(array, widths, "edge" if array.size else "constant").tolist()
    return dataclasses.replace(case, sizes=sizes, tensors=tensors)


def poison(shape: Iterable[int], dtype: np.dtype) -> np.ndarray:
    """Contents that show when an element is not written: NaN, or an unlikely integer."""
    return np.full(tuple(shape), {"i": -91, "u": 165, "b": True}.get(dtype.kind, math.nan), dtype)


def describe(case: Case) -> str:
    """A case on one line."""
    formats = {name: one.name for name, one in case.formats.items()}
    return " ".join(f"{name}={value}" for name, value in (case.sizes | case.types | formats | case.scalars).items())


def _pack_nibbles(values: np.ndarray) -> np.ndarray:
    even = np.pad(values.astype(np.uint8), [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
    return even[..., ::2] | even[..., 1::2] << 4


def _nodes(stores: Iterable[Store]) -> Iterable[Expr]:
    return walk(expressions_of(stores))


def _signs(program: Program) -> dict[str, int]:
    """The tensors that should have one sign throughout."""
    nodes = _nodes(stores_in(program.body))
    pending = [(one.args[_NEEDS_POSITIVE[one.op]], 1) for one in nodes if one.op in _NEEDS_POSITIVE]
    in_loops = stores_in(one for one in program.body if isinstance(one, Loop))
    decays = _nodes(store for store in in_loops if store.tensor.role == "state")
    pending += [(one.args[0], -1) for one in decays if one.op in ("exp", "exp2")]
    signs: dict[str, int] = {}
    seen = set()
    while pending:
        value, sign = wanted = pending.pop()
        if wanted not in seen:
            seen.add(wanted)
            if value.op == "load":
                signs.setdefault(value.attr.name, sign)
            operands = _operand_signs(value, sign)
            if value.op == "sub":  # of two sums of one tensor, as in a chunk's decays, the first decides
                pending.insert(0, operands.pop())
            pending += operands
    return signs


def _operand_signs(value: Expr, sign: int) -> list[tuple[Expr, int]]:
    """Signs for the operands that give the result this sign."""
    match value.op, value.args:
        case "mul", (a, b) if a is not b:
            fixed, free = (b, a) if host.is_host(b) else (a, b)
            return [(fixed, 1), (free, -sign if fixed.op == "const" and fixed.attr < 0 else sign)]
        case "fma", (a, b, c):
            return [*_operand_signs(a * b, sign), (c, sign)]
        case "neg", (a,):
            return [(a, -sign)]
        case "sub", (a, b):
            return [(a, sign), (b, -sign)]
        case "select", (_, a, b):
            return [(a, sign), (b, sign)]
        case "reduce", (_, _, body):
            return [(body, sign)]
        case "max", (a, b) if any(one.op == "const" and one.attr >= 0 for one in (a, b)):
            return []
    return [(operand, sign) for operand in value.args] if value.op in _KEEPS_SIGN else []


def _scales(stores: Iterable[Store], values: host.Values) -> dict[str, float]:
    """Shrinks one factor of each dot product, so that its size does not grow with its length. Scores have a scale."""
    scales = {}
    for total in walk((store.value for store in stores), lambda one: one.op != "attend"):
        if total.op != "reduce" or total.attr[0] != "sum" or not host.is_host(length := total.args[1] - total.args[0]):
            continue
        term = total.args[2]
        loads = [load for load in loads_in([term]) if total.attr[1] in load.free and load.attr.is_argument]
        names = list(dict.fromkeys(load.attr.name for load in loads if load.dtype in FLOATS))
        if term.op == "mul" and term.args[0] is not term.args[1] and len(names) > 1:
            names.sort(key=lambda name: not any(load.attr.stored for load in loads if load.attr.name == name))
            scales[names[-1]] = max(host.evaluate(length, values), 1) ** -0.5  # a packed factor keeps its size
    return scales


def _index_ranges(stores: list[Store], values: host.Values) -> dict[str, int]:
    """For each integer tensor that is a subscript of another, the extent of that axis."""
    places = [(store.tensor, store.subscripts) for store in stores]
    places += [(load.attr, load.args) for load in _nodes(stores) if load.op == "load"]
    return {
        subscript.attr.name: host.evaluate(extent, values)
        for tensor, subscripts in places
        for subscript, extent in zip(subscripts, tensor.shape, strict=True)
        if subscript.op == "load"
    }
