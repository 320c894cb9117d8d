"""Reads `@case` decorators."""

import ast
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from deg.compiler.dtypes import DTYPES, FLOATS, NAMED_TYPES, OPEN_TYPES, VARIABLE_TYPES
from deg.compiler.formats.format import Format
from deg.compiler.formats.packing import Packing
from deg.compiler.front.source import suggest
from deg.compiler.front.spec import Case, Spec
from deg.compiler.front.translate import Translator
from deg.compiler.ir import host
from deg.compiler.ir.expr import static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Variant


def variant_of(spec: Spec, case: Case) -> Variant:
    """The variant that runs a case on dense tensors, with every optional tensor present."""
    sizes = tuple((name, case.sizes[name]) for name in spec.dimensions if name not in spec.run_time)
    return Variant(sizes, tuple(sorted(case.types.items())), packed=tuple(sorted(packings_of(spec, case).items())))


def packings_of(spec: Spec, case: Case) -> dict[str, Packing]:
    values = scalar_values(spec, case.sizes | case.scalars) if case.formats else {}
    widths = {name: host.evaluate(spec.parameters[name].shape[-1], values) for name in case.formats}
    return {name: Packing(format, widths[name]) for name, format in case.formats.items()}


def packable(spec: Spec, name: str) -> list[str]:
    """What `name=FORMAT` packs: that input, or those of that type variable that have the most axes."""
    inputs = [one for one in spec.parameters.values() if one.kind == "in"]
    if name not in spec.type_variables:
        return [one.name for one in inputs if one.name == name and one.type in (*FLOATS, *spec.type_variables)]
    most = max((len(one.shape) for one in inputs if one.type == name), default=0)
    return [one.name for one in inputs if one.type == name and len(one.shape) == most]


def unbound_types(spec: Spec, packed: Collection[str]) -> dict[str, str]:
    """The type variables that a call need not bind once these inputs are packed, with the type that they then have."""
    needed = [one for one in spec.parameters.values() if one.kind in ("in", "inout") and not one.optional]
    bound = {one.type for one in needed if one.name not in packed}
    return {name: "f32" for one in packed if (name := spec.parameters[one].type) in {*spec.type_variables} - bound}


def scalar_values(spec: Spec, values: host.Values) -> dict[str, Any]:
    """Adds the defaults of the scalars that `values` lacks, as far as the dimensions in it allow."""
    found = dict(values)
    for name, parameter in spec.parameters.items():
        wanted = parameter.kind == "scalar" and name not in found
        if (
            wanted
            and parameter.default
            and all(host.name_of(leaf) in found for leaf in host.inputs([parameter.default]))
        ):
            found[name] = host.evaluate(parameter.default, found)
    return found


def read_case(spec: Spec, decorator: ast.expr, known: Callable[[], Mapping[str, Format]] = dict) -> list[Case]:
    """`known` gives the formats, which few cases need."""
    fail = spec.source.error
    if not isinstance(decorator, ast.Call) or decorator.args or not all(option.arg for option in decorator.keywords):
        raise fail(decorator, "a case names its values", "Write `@case(R=5, C=96, T=f16)`.")
    sizes: dict[str, int] = {}
    types = {name: one.default_text for name, one in spec.parameters.items() if one.kind == "dtype" and one.optional}
    scalars, tensors, tolerance = {}, {}, None
    formats: dict[str, Format] = {}
    for option in decorator.keywords:
        name = option.arg or ""
        parameter = spec.parameters.get(name)
        word = spec.source.quote(option.value).strip("\"'")
        named = word.isidentifier() and word not in NAMED_TYPES and packable(spec, name)
        if named and word in known():
            chosen = dict.fromkeys(named, known()[word])
            formats = formats | chosen if parameter else chosen | formats
        elif name in spec.dimensions:
            sizes[name] = _literal(spec, option.value, "i32")
            if not 0 <= sizes[name] <= LARGEST_SIZE:
                raise fail(option.value, "this is not a size", f"Give a whole number from 0 to {LARGEST_SIZE}.")
        elif name in spec.type_variables or (parameter and parameter.kind == "dtype"):
            typed = any(other.is_tensor and other.type == name for other in spec.parameters.values())
            allowed = [one for one in NAMED_TYPES if one != "f64" or not typed] if parameter else VARIABLE_TYPES
            types[name] = word
            if word not in allowed:
                mend = f"Choose from {', '.join(allowed)}{', or name a format' * bool(named)}."
                raise fail(option.value, f"`{name}` cannot be this", suggest(word, known(), mend) if named else mend)
        elif parameter and parameter.kind == "scalar":
            scalars[name] = _literal(spec, option.value, parameter.type)
        elif parameter and parameter.kind != "out":
            tensors[name] = _nested(spec, option.value, parameter.type if spec.has_fixed_type(parameter) else "f32")
        elif name == "tolerance":
            tolerance = float(_literal(spec, option.value, "f32"))
            if not tolerance >= 0:
                raise fail(option.value, "a tolerance is a relative error", "Give a number from 0 up, such as 1e-3.")
        else:
            names = [*spec.dimensions, *spec.type_variables, *spec.parameters, "tolerance"]
            mend = suggest(name, names, "Name a dimension, a type, a scalar or an input.")
            raise fail(option, f"a case cannot set `{name}`", mend)
    sizes = _all_sizes(spec, decorator, sizes | scalars, tensors)
    for name, parameter in spec.parameters.items():
        if not parameter.is_tensor and not parameter.optional and name not in scalars | types:
            raise fail(decorator, f"the case does not give `{name}`", f"Add `{name}=...`.")
    formats = {name: one for name, one in formats.items() if name not in tensors}
    for name, packing in packings_of(spec, Case(sizes, types, scalars, tensors, formats=formats)).items():
        if problem := ragged(name, packing):
            raise fail(decorator, problem, f"Make `{spec.parameters[name].shape_text[-1]}` a multiple of that.")
    types |= {name: dtype for name, dtype in unbound_types(spec, formats).items() if name not in types}
    unset = [name for name in spec.type_variables if name not in types]
    choices = OPEN_TYPES if unset else OPEN_TYPES[:1]
    return [Case(sizes, types | dict.fromkeys(unset, dtype), scalars, tensors, tolerance, formats) for dtype in choices]


def ragged(name: str, packing: Packing) -> str:
    """Why this tensor's rows cannot be packed so, if they cannot."""
    format = packing.format
    problem = f"a row of `{name}` has {packing.width} values, and a block of {format.name} has {format.values}"
    return problem if packing.width % format.values else ""


def _literal(spec: Spec, syntax: ast.expr, dtype: str) -> Any:
    value = static(Translator(spec.source).number(syntax, spec.shared, dtype in FLOATS))
    limits = DTYPES[dtype].limits or (0, 1)
    value = value % 2**32 if isinstance(value, int) and DTYPES[dtype].wraps else value
    if value is None or (dtype not in FLOATS and (isinstance(value, float) or not limits[0] <= value <= limits[1])):
        raise spec.source.error(syntax, f"this is not a value of type {dtype}", "Give a plain number that fits it.")
    return value


def _nested(spec: Spec, syntax: ast.expr, dtype: str) -> Any:
    if not isinstance(syntax, ast.List | ast.Tuple):
        return _literal(spec, syntax, dtype)
    items = [_nested(spec, item, dtype) for item in syntax.elts]
    if len({_shape(item) for item in items}) > 1:
        raise spec.source.error(syntax, "these rows differ in length", "Make the list rectangular.")
    return items


def _shape(values: Any) -> tuple[int, ...]:
    return (len(values), *(_shape(values[0]) if values else ())) if isinstance(values, list) else ()


def _all_sizes(spec: Spec, decorator: ast.Call, given: dict[str, Any], tensors: dict[str, Any]) -> dict[str, int]:
    fail = spec.source.error
    places = {option.arg: option.value for option in decorator.keywords}
    equations = []
    for name, values in tensors.items():
        parameter, shape = spec.parameters[name], _shape(values)
        if parameter.leading and (lead := len(shape) - len(parameter.shape) + 1) >= 0:
            shape = (int(np.prod(shape[:lead])), *shape[lead:])
        if len(shape) != len(parameter.shape):
            what = f"`{name}` has the shape [{', '.join(parameter.shape_text)}]"
            raise fail(places[name], what, f"Nest the list {len(parameter.shape)} deep.")
        equations += [(name, extent, actual) for extent, actual in zip(parameter.shape, shape, strict=True)]
    values = scalar_values(spec, host.solve([equation[1:] for equation in equations], scalar_values(spec, given)))
    shapes = [extent for parameter in spec.parameters.values() for extent in parameter.shape]
    for name in [*spec.dimensions, *map(host.name_of, host.inputs(shapes))]:
        if name not in values:
            raise fail(decorator, f"the case does not give `{name}`", f"Add `{name}=...`.")
    for name, extent, actual in equations:
        if (expected := host.evaluate(extent, values)) != actual:
            what = f"`{name}` has an axis of {actual} where the case's sizes make it {expected}"
            raise fail(places[name], what, "Change the list or the sizes.")
    if any(host.evaluate(extent, values) < 0 for extent in shapes):
        raise fail(decorator, "these sizes make a dimension negative", "Give larger ones.")
    return {name: values[name] for name in spec.dimensions}
