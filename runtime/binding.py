"""Checks a call's arguments against a kernel's signature, and finds its dimensions and types. It touches no data."""

import ast
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deg.compiler.dtypes import I32_MAX, I32_MIN, NAMED_TYPES, OPEN_TYPES
from deg.compiler.errors import ArgumentError
from deg.compiler.front.cases import scalar_values
from deg.compiler.front.source import suggest
from deg.compiler.front.spec import Parameter, Spec
from deg.compiler.ir import host
from deg.compiler.ir.expr import Expr
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Variant
from deg.runtime import tensors
from deg.runtime.device import Array
from deg.runtime.layout import Shape
from deg.runtime.plans import program_of


@dataclass(frozen=True)
class Call:
    spec: Spec
    given: dict[str, Any]
    """The tensors that the caller passed, by name."""
    fresh: dict[str, tuple[Shape, str]]
    """The shape and type of each output to allocate."""
    results: tuple[str, ...]
    values: dict[str, Any]
    """Dimensions and scalars."""
    variant: Variant
    """As far as shapes and types decide it."""


def by_name(spec: Spec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as Python would bind them, in the order given."""
    positional = [name for name, parameter in spec.parameters.items() if not parameter.keyword_only]
    if len(args) > len(positional):
        limit = f"at most {len(positional)} positional arguments ({', '.join(positional)})"
        raise ArgumentError(f"it takes {limit}, but was given {len(args)}")
    named = dict(zip(positional, args, strict=False))
    for name, value in kwargs.items():
        if name not in spec.parameters:
            mend = suggest(name, [*spec.parameters, "backend"], f"It has {', '.join(spec.parameters)}.")
            raise ArgumentError(f"it has no parameter `{name}`. {mend}")
        if name in named:
            raise ArgumentError(f"`{name}` is given twice, by position and by name")
        named[name] = value
    return named


def bind(spec: Spec, arguments: Mapping[str, Any]) -> Call:
    given, scalars, types, wanted = sort_arguments(spec, arguments)
    types = bind_types(spec, given, types)
    shapes = {name: tuple(tensor.shape) for name, tensor in given.items()}
    leading, extents = flatten_leading(spec, shapes)
    values = find_dimensions(spec, extents, scalars, types, wanted)
    for name in spec.dimensions:
        if values[name] > LARGEST_SIZE:
            raise ArgumentError(f"{name} should be within the limit of {LARGEST_SIZE:,}, but is {values[name]:,}")
    for name in [*given, *wanted]:
        parameter = spec.parameters[name]
        expected = _stored_extents(parameter, values, types)
        if name in given and extents[name] != expected:
            form = _shape_form(spec, parameter, values, extents)
            raise ArgumentError(f"`{name}` should have the shape {form}, but has {list(shapes[name])}")
        if not 0 <= min(expected) <= max(expected) <= LARGEST_SIZE:
            form = _shape_form(spec, parameter, values, extents)
            raise ArgumentError(f"`{name}` would have the shape {form}, outside the limits of 0 and {LARGEST_SIZE:,}")
    absent = [name for name, one in spec.parameters.items() if one.is_tensor and name not in (*given, *wanted)]
    variant = Variant(
        sizes=tuple((name, values[name]) for name in spec.dimensions if name not in spec.run_time),
        types=tuple(sorted(types.items())),
        absent=frozenset(absent),
        even=frozenset(name for name in spec.alignable if values[name] % 8 == 0),
    )
    _check_asserts(spec, variant, values)
    fresh = {name: output_form(spec.parameters[name], values, types, leading) for name in wanted}
    return Call(spec, given, fresh, result_names(spec, wanted), values, variant)


def sort_arguments(
    spec: Spec, arguments: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], dict[str, str], list[str]]:
    """The tensors, the scalars, the `dtype` parameters, and the outputs to allocate."""
    given, scalars, types, wanted = {}, {}, {}, []
    for name, parameter in spec.parameters.items():
        value = arguments.get(name)
        if parameter.kind == "out" and (value is None or (parameter.optional and isinstance(value, bool))):
            wanted += [name] * bool(value or not parameter.optional)
        elif value is None and not parameter.optional:
            raise ArgumentError(f"`{name}` is missing; it should be {annotation(parameter)}")
        elif parameter.kind == "dtype":
            types[name] = parameter.default_text if value is None else tensors.dtype_name(value)
            if types[name] not in NAMED_TYPES:
                raise ArgumentError(f"`{name}` should be one of {', '.join(NAMED_TYPES)}, but is {_shown(value)}")
        elif value is not None and parameter.kind == "scalar":
            scalars[name] = _scalar(parameter, value)
        elif value is not None:
            given[name] = _tensor(parameter, value)
    return given, scalars, types, wanted


def result_names(spec: Spec, wanted: Sequence[str]) -> tuple[str, ...]:
    required = [name for name, one in spec.parameters.items() if one.kind == "out" and not one.optional]
    return (*required, *(name for name in wanted if name not in required))


def annotation(parameter: Parameter) -> str:
    """As the spec has it, without `out` or `inout`."""
    if parameter.is_tensor:
        return f"{parameter.type}[{', '.join(parameter.shape_text)}]"
    return "dtype" if parameter.kind == "dtype" else parameter.type


def _shown(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a whole number of {value.bit_length()} bits"
    return f"{value!r:.40}" if isinstance(value, numbers.Number | str) else f"of type {type(value).__name__}"


def _scalar(parameter: Parameter, value: Any) -> float | int | bool:
    value = value.item() if isinstance(value, np.generic) else value
    whole = isinstance(value, int) and not isinstance(value, bool)
    if parameter.type == "bool" and isinstance(value, int) and value in (0, 1):
        return bool(value)
    if parameter.type == "i32" and whole and I32_MIN <= value <= I32_MAX:
        return int(value)
    if parameter.type == "f32" and (isinstance(value, float) or (whole and value.bit_length() <= 128)):
        return float(value)
    should = {"bool": "True or False", "i32": "a whole number that fits in 32 bits", "f32": "a number"}
    raise ArgumentError(f"`{parameter.name}` should be {should[parameter.type]}, but is {_shown(value)}")


def _tensor(parameter: Parameter, value: Any) -> Any:
    what = f"`{parameter.name}`"
    if isinstance(value, list | tuple) and parameter.kind == "in" and parameter.type in NAMED_TYPES:
        return tensors.from_list(value, tensors.stored_type(parameter.type), what)
    if not (isinstance(value, np.ndarray | Array) or tensors.is_torch(value)):
        kinds = "a NumPy array, a torch tensor or a device array"
        raise ArgumentError(f"{what} should be {kinds} of {annotation(parameter)}, but is {_shown(value)}")
    return value


def bind_types(spec: Spec, given: Mapping[str, Any], named: Mapping[str, str]) -> dict[str, str]:
    types, sources = dict(named), {name: f"the parameter `{name}`" for name in named}
    for name, tensor in given.items():
        variable, actual = spec.parameters[name].type, tensors.dtype_name(tensor.dtype)
        if variable in spec.type_variables and variable not in types:
            if actual not in OPEN_TYPES:
                raise ArgumentError(f"`{name}` should be f32, f16 or bf16, but is {actual}")
            types[variable], sources[variable] = actual, f"`{name}`"
        expected = types.get(variable, variable)
        if actual not in {"i32": ("i32", "i64"), "u4": ("u8",)}.get(expected, (expected,)):
            reason = f", like {sources[variable]}" if variable in sources else ", packed in u8" * (expected == "u4")
            raise ArgumentError(f"`{name}` should be {expected}{reason}, but is {actual}")
    return dict.fromkeys(spec.type_variables, "f32") | types


def flatten_leading(spec: Spec, shapes: Mapping[str, Shape]) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The axes that each `*R` stands for, and each tensor's extents with those axes as one."""
    leading: dict[str, Shape] = {}
    sources: dict[str, str] = {}
    extents = dict(shapes)
    for name, shape in shapes.items():
        parameter = spec.parameters[name]
        count = len(shape) - len(parameter.shape) + 1
        if count < 0 or (count != 1 and not parameter.leading):
            raise ArgumentError(
                f"`{name}` should have the shape [{', '.join(parameter.shape_text)}], but has {list(shape)}"
            )
        if parameter.leading:
            star = parameter.shape_text[0]
            sources.setdefault(star, name)
            if leading.setdefault(star, shape[:count]) != shape[:count]:
                should = f"{list(leading[star])}, like `{sources[star]}`"
                raise ArgumentError(f"`{name}` should have the leading axes {should}, but has {list(shape[:count])}")
            extents[name] = (math.prod(shape[:count]), *shape[count:])
    return leading, extents


def _is_packed(parameter: Parameter, types: Mapping[str, str]) -> bool:
    return types.get(parameter.type, parameter.type) == "u4"


def _stored_extents(parameter: Parameter, values: host.Values, types: Mapping[str, str]) -> Shape:
    *outer, last = (host.evaluate(extent, values) for extent in parameter.shape)
    return (*outer, (last + 1) // 2 if _is_packed(parameter, types) else last)


def output_form(
    parameter: Parameter, values: host.Values, types: Mapping[str, str], leading: Mapping[str, Shape]
) -> tuple[Shape, str]:
    first, *rest = _stored_extents(parameter, values, types)
    shape = (*leading.get(parameter.shape_text[0], (first,)), *rest)
    return shape, tensors.stored_type(types.get(parameter.type, parameter.type))


def _solve(spec: Spec, extents: Mapping[str, Shape], scalars: host.Values, types: Mapping[str, str]) -> dict[str, Any]:
    """The dimensions and scalars that these extents settle."""
    exact: list[tuple[Expr, int]] = []
    doubled = []
    for name, actual in extents.items():
        parameter = spec.parameters[name]
        exact += zip(parameter.shape, actual, strict=True)
        if _is_packed(parameter, types):  # its last byte may be half empty, so any other tensor knows better
            doubled.append((exact.pop()[0], 2 * actual[-1]))
    values = scalar_values(spec, host.solve(exact, scalar_values(spec, scalars)))
    return scalar_values(spec, host.solve(exact + doubled, values)) if doubled else values


def find_dimensions(
    spec: Spec, extents: Mapping[str, Shape], scalars: host.Values, types: Mapping[str, str], wanted: Sequence[str]
) -> dict[str, Any]:
    values = _solve(spec, extents, scalars, types)
    for name in [*extents, *wanted]:
        for unknown in map(host.name_of, host.inputs(spec.parameters[name].shape)):
            if unknown not in values:
                mend = f"; pass `{name}` as a tensor" * (name in wanted)
                raise ArgumentError(f"no argument settles {unknown}, on which the shape of `{name}` depends{mend}")
    if unset := [name for name in spec.dimensions if name not in values]:
        # Only absent tensors have these. Where the body cannot see it, an absent input has no end to read beyond.
        seen = {part.id for line in spec.syntax.body for part in ast.walk(line) if isinstance(part, ast.Name)}
        values |= {name: 1 if name in seen or "len" in seen else LARGEST_SIZE for name in unset}
    return scalar_values(spec, values)


def _shape_form(spec: Spec, parameter: Parameter, values: host.Values, extents: Mapping[str, Shape]) -> str:
    """Such as `[N, K] = [72, 200] (K from x)`."""
    origins: dict[str, str] = {}
    for name in extents:
        for extent in spec.parameters[name].shape:
            if extent.op == "size":
                origins.setdefault(host.name_of(extent), name)
    used = map(host.name_of, host.inputs(parameter.shape))
    notes = [f"{name} from `{origins[name]}`" for name in used if origins.get(name, parameter.name) != parameter.name]
    notes += ["two values a byte"] * (parameter.type == "u4")
    sizes = [host.evaluate(extent, values) for extent in parameter.shape]
    return f"[{', '.join(parameter.shape_text)}] = {sizes}" + f" ({', '.join(notes)})" * bool(notes)


def _check_asserts(spec: Spec, variant: Variant, values: host.Values) -> None:
    for condition, text in program_of(spec, variant).asserts:
        if not host.evaluate(condition, values):
            known = {**values, **dict(variant.types)}
            words = dict.fromkeys(re.findall(r"\w+", text))
            facts = ", ".join(f"{name} = {known[name]}" for name in [w for w in words if w in known] or known)
            raise ArgumentError(f"it needs `{text}`, but {facts}")
