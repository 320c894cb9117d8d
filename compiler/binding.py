"""Solves a signature once, into the steps that every host follows to bind a call. manifest.d.ts declares their form.

A host describes each argument in a table of values: `x.shape` and `x.dtype` for a tensor, with `x.format` in place of
the type if it is packed, and for anything else `x.kind`, `x.value` and `x.shown`. Each step then adds a value or
refuses the call. A step is skipped if its name has a value, or if one that it needs has none, so one list serves every
choice of optional arguments. A `distinct` tensor that is on the host also has `x.values`, as a flat list.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from deg.compiler.dtypes import DTYPES, FLOATS, NAMED_TYPES, VARIABLE_TYPES
from deg.compiler.front.spec import Parameter, Spec
from deg.compiler.ir import host
from deg.compiler.ir.expr import Expr
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Program
from deg.templates.binder import Json

Steps = Iterator[Json]

_FACTS = ("shape", "dtype", "format", "kind", "values")


def signature_entry(spec: Spec, tensor: str, truth: str = "True or False") -> Json:
    """`tensor` and `truth` say what the host takes as such."""
    parameters = spec.parameters.values()
    tensors = [one for one in parameters if one.is_tensor]
    defaults = [_rule(one.name, one.default) for one in parameters if one.kind == "scalar" and one.default]
    order = _Order(spec)
    kinds = order.keep(step for one in parameters for step in _kind_steps(one, tensor, truth))
    sizes = order.keep(step for one in tensors for step in _type_steps(spec, one))
    sizes += order.keep(step for one in tensors for step in _rank_steps(one))
    for stage in _size_stages(spec, defaults):
        for _ in range(len(spec.dimensions) + len(defaults)):  # each round settles one more, or is a call's last
            if not (kept := order.keep(stage)):
                break
            sizes += kept
    sizes += order.keep(_unsettled_steps(spec, order.settled))
    return {
        "types": [*spec.type_variables, *(one.name for one in parameters if one.kind == "dtype")],
        "numbers": [*spec.dimensions, *(one.name for one in parameters if one.kind == "scalar")],
        "parameters": [_parameter_entry(spec, one) for one in parameters],
        "results": [one.name for one in tensors if one.kind == "out" and not one.optional],
        "kinds": kinds,
        "sizes": sizes,
        "checks": order.keep([*defaults, *_shape_steps(spec, tensors), *_distinct_steps(spec)]),
        "messages": {
            "count": ["text", "it takes at most ", "most", ", but was given ", "count"],
            "hint": ["text", f"It has {', '.join(spec.parameters)}."],
            "unknown": ["text", "it has no parameter `", "name", "`. ", "hint"],
            "twice": ["text", "`", "name", "` is given twice, by position and by name"],
            "unbuilt": ["text", "no variant was built for this call. Build it with:\n  ", "command"],
        },
    }


def assert_steps(program: Program) -> Steps:
    for condition, text in program.asserts:
        if condition.attr is not True:
            known = [*dict(program.variant.sizes), *_names([condition]), *dict(program.variant.types)]
            shown = [word for word in dict.fromkeys(re.findall(r"\w+", text)) if word in known] or known
            facts = [part for at, name in enumerate(shown) for part in (f"{', ' if at else ', but '}{name} = ", name)]
            yield _check(host.tree(condition), "", ["text", f"it needs `{text}`"], *facts)


def names_in_body(spec: Spec) -> set[str]:
    return {one.id for line in spec.syntax.body for one in ast.walk(line) if isinstance(one, ast.Name)}


def annotation(parameter: Parameter) -> str:
    """As the spec has it, without `out` or `inout`."""
    if parameter.is_tensor:
        return parameter.type + _form(parameter)
    return "dtype" if parameter.kind == "dtype" else parameter.type


def stored_as(dtype: str) -> str:
    """The type of a tensor that holds such values."""
    return DTYPES[dtype].packed_in or dtype


def packing(dtype: str) -> int:
    """The values in one stored element."""
    return 2 if DTYPES[dtype].packed_in else 1


class _Order:
    """Leaves out the steps that no call would take."""

    def __init__(self, spec: Spec) -> None:
        self.settled: set[str] = set()
        """The names that have a value in every call."""
        self.places = {f"{name}.{fact}": 0 for name in spec.parameters for fact in _FACTS}
        """Where each name that may have a value was last offered one."""
        self.steps: list[Json] = []

    def keep(self, steps: Iterable[Json]) -> list[Json]:
        kept = []
        for step in steps:
            name, needs = step.get("name"), step.get("needs", [])
            if name in self.settled or not all(one in self.places for one in needs):
                continue
            if name in self.places and step in self.steps[max(map(self.places.__getitem__, needs), default=0) :]:
                continue  # it has been tried since what it needs last changed
            self.steps.append(step)
            needs = [one for one in needs if one not in self.settled]
            if name:
                self.places[name] = len(self.steps)
                self.settled.update([name] * (not needs and "unless" not in step))
            kept.append({key: one for key, one in (step | {"needs": needs}).items() if one != []})
        return kept


def _kind_steps(parameter: Parameter, tensor: str, truth: str) -> Steps:
    name, dtype = parameter.name, parameter.type
    kind, value = f"{name}.kind", f"{name}.value"
    fits: Any = ["in", kind, {"bool": True}] if parameter.kind == "out" and parameter.optional else False
    taken: Any = value
    should = f"{tensor} of {annotation(parameter)}"
    if parameter.kind == "dtype":
        fits, should = ["in", value, dict.fromkeys(NAMED_TYPES, True)], f"one of {', '.join(NAMED_TYPES)}"
    elif parameter.kind == "scalar":
        should, kinds, limits, taken = {
            "bool": (truth, ["bool", "int"], (0, 1), ["eq", value, 1]),
            "i32": ("a whole number that fits in 32 bits", ["int"], DTYPES["i32"].limits, value),
            "f32": ("a number", ["int", "float"], None, ["mul", value, 1.0]),
        }[dtype]
        bounds = [["le", limits[0], value], ["le", value, limits[1]]] if limits else []
        fits = all_of([["in", kind, dict.fromkeys(kinds, True)], *bounds])
    yield {"needs": [kind], **_check(fits, f"`{name}` should be {should}, but is ", f"{name}.shown")}
    if not parameter.is_tensor:
        yield {"name": name, "needs": [kind], "value": taken}
    if parameter.kind == "out":
        unasked = ["not", value] if parameter.optional else ["has", f"{name}.shape"]
        yield {"name": f"{name}.new", "needs": [kind] * parameter.optional, "unless": unasked, "value": True}
    elif not parameter.optional:
        missing = ["text", f"`{name}` is missing; it should be {annotation(parameter)}"]
        yield {"name": f"{name}.shape" if parameter.is_tensor else name, "refuse": missing}
    elif parameter.kind == "dtype":
        yield {"name": name, "value": ["text", parameter.default_text]}


def _type_steps(spec: Spec, tensor: Parameter) -> Steps:
    name, variable = tensor.name, tensor.type
    given, actual, should = {"needs": [f"{name}.dtype"]}, f"{name}.dtype", f"`{name}` should be "
    if (floats := tensor.kind == "in" and _by_type(spec, tensor, lambda one: one in FLOATS)) is not True:
        why = f"{should}{annotation(tensor)}" if tensor.kind == "in" else f"`{name}` is written"
        refusal = f"{why}, and a packed tensor is read-only floats, but it is ", f"{name}.format", "", f"{name}.shape"
        yield {"needs": [f"{name}.format"], **_check(floats, *refusal)}
    if variable in spec.type_variables:
        choices = f"{should}{', '.join(VARIABLE_TYPES[:-1])} or {VARIABLE_TYPES[-1]}, but is "
        yield given | {"name": variable, **_check(["in", actual, dict.fromkeys(VARIABLE_TYPES, True)], choices, actual)}
        yield given | {"name": variable, "value": actual}
        yield given | {"name": f"{variable}.source", "value": ["text", name]}
        like = [should, variable, ", like `", f"{variable}.source", "`, but is ", actual]
        yield given | _check(["eq", actual, variable], *like)
        return

    def accepted(dtype: str) -> dict[str, bool]:
        others = [other for other, one in DTYPES.items() if one.limits and one.size >= 4 and one.computed_in == dtype]
        return dict.fromkeys([stored_as(dtype), *others], True)

    expected = _by_type(spec, tensor, lambda one: one if packing(one) == 1 else f"{one}, packed in {stored_as(one)}")
    reason = "" if spec.has_fixed_type(tensor) else f", like the parameter `{variable}`"
    fits = ["in", actual, _by_type(spec, tensor, accepted)]
    yield given | _check(fits, should, expected, f"{reason}, but is ", actual)


def _rank_steps(tensor: Parameter) -> Steps:
    shape, rank, should = f"{tensor.name}.shape", len(tensor.shape), f"`{tensor.name}` should have the "
    given = {"needs": [shape]}
    fits = ["le", rank - 1, ["len", shape]] if tensor.leading else ["eq", rank, ["len", shape]]
    yield given | _check(fits, f"{should}shape {_form(tensor)}, but has ", shape)
    if tensor.leading:
        star, axes = tensor.shape_text[0], ["front", shape, rank - 1]
        like = [f"{should}leading axes ", star, ", like `", f"{star}.source", "`, but has ", axes]
        yield {"needs": [shape, star], **_check(["eq", star, axes], *like)}
        yield given | {"name": star, "value": axes}
        yield given | {"name": f"{star}.source", "value": ["text", tensor.name]}


def _size_stages(spec: Spec, defaults: list[Json]) -> list[list[Json]]:
    """Bare names come first. A packed axis comes last, since its end may be spare."""
    used = set(_names([extent for one in spec.parameters.values() for extent in one.shape]))
    for rule in reversed(defaults):
        used.update(rule["needs"] * (rule["name"] in used))
    defaults = [rule for rule in defaults if rule["name"] in used]
    found: dict[tuple[bool, bool], list[Json]] = {(a, b): [] for a in (False, True) for b in (False, True)}
    for tensor in spec.parameters.values():
        for axis, extent in enumerate(tensor.shape):
            length: Any = ["at", f"{tensor.name}.shape", axis - len(tensor.shape)]
            length = ["product", tensor.shape_text[0]] if tensor.leading and axis == 0 else length
            each = _by_type(spec, tensor, packing) if axis == len(tensor.shape) - 1 else 1
            if each != 1:
                found[True, extent.op == "size"] += _readings(spec, tensor, extent, ["mul", length, each])
            if each == 1 or not spec.has_fixed_type(tensor):
                guard = {} if each == 1 else {"unless": ["lt", 1, each]}
                found[False, extent.op == "size"] += [one | guard for one in _readings(spec, tensor, extent, length)]
    exact, every = found[False, False], found[False, False] + found[True, False]
    return [defaults, found[False, True], exact, exact + defaults, found[True, True], every, every + defaults]


def _readings(spec: Spec, tensor: Parameter, extent: Expr, length: Any) -> Steps:
    """Every way to get a value from one axis."""
    for leaf in (leaf for leaf in host.inputs([extent]) if leaf.dtype == "i32"):
        name, value = host.name_of(leaf), host.inverse(extent, leaf, length)
        needs = [f"{tensor.name}.shape", *(other for other in _names([extent]) if other != name)]
        if leaf.op == "scalar" and (default := spec.parameters[name].default):
            # Several values may fit the axis. If the default is one, it stands.
            rule = _rule(name, default)
            kept = ["let", name, rule["value"], ["select", ["eq", host.tree(extent), length], name, value]]
            yield rule | {"needs": needs + rule["needs"], "value": kept}
        yield {"name": name, "needs": needs, "value": value}


def _unsettled_steps(spec: Spec, settled: set[str]) -> Steps:
    for tensor in spec.parameters.values():
        for name in (one for one in _names(tensor.shape) if one not in settled):
            text = f"no argument settles {name}, on which the shape of `{tensor.name}` depends"
            mend = ["text", f"{text}; pass `{tensor.name}` as a tensor"]
            yield {"name": name, "needs": [f"{tensor.name}.shape"], "refuse": ["text", text]}
            yield {"name": name, "needs": [f"{tensor.name}.new"], "refuse": mend}
            # Code built ahead of time mostly takes an absent tensor as a filled one, which must have a size.
            for note in (f"{tensor.name}.unsized", "#unsized"):
                yield {"name": note, "unless": ["has", name], "value": mend}
    for name in (one for one in spec.dimensions if one not in settled):
        # Where the body cannot see it, an absent input has no end to read beyond.
        yield {"name": name, "value": 1 if names_in_body(spec) & {name, "len"} else LARGEST_SIZE}
    for tensor in (one for one in spec.parameters.values() if one.leading):
        yield {"name": tensor.shape_text[0], "value": ["list", host.tree(tensor.shape[0])]}
    yield from ({"name": name, "value": ["text", "f32"]} for name in spec.type_variables)


def _shape_steps(spec: Spec, tensors: Sequence[Parameter]) -> Steps:
    for name in spec.dimensions:
        limit = f"{name} should be within the limit of {LARGEST_SIZE:,}, but is "
        yield _check(["le", name, LARGEST_SIZE], limit, ["commas", name])
    places = [(one, extent, axis == len(one.shape)) for one in tensors for axis, extent in enumerate(one.shape, 1)]
    places.sort(key=lambda place: place[2] and _by_type(spec, place[0], packing) != 1)  # as they are read
    for tensor in tensors:
        name, shape, extents = tensor.name, f"{tensor.name}.shape", [host.tree(extent) for extent in tensor.shape]
        sizes = [leaf for leaf in host.inputs(tensor.shape) if leaf.op == "size"]
        notes = [_source([one for one, extent, _ in places if extent is leaf], leaf, tensor) for leaf in sizes]
        notes.append(_by_type(spec, tensor, lambda one: f"{packing(one)} values a byte" if packing(one) > 1 else None))
        form = ["text", f"the shape {_form(tensor)} = ", ["list", *extents], "", ["aside", *filter(None, notes)]]
        fits = ["eq", shape, _stored_shape(spec, tensor)]
        yield {"needs": [shape], **_check(fits, f"`{name}` should have ", form, ", but has ", shape)}
        computed = [tree for tree, extent in zip(extents, tensor.shape, strict=True) if extent.op != "size"]
        within = all_of([test for one in computed for test in (["le", 0, one], ["le", one, LARGEST_SIZE])])
        outside = _check(within, f"`{name}` would have ", form, f", outside the limits of 0 and {LARGEST_SIZE:,}")
        yield from ({"needs": [f"{name}.{fact}"], **outside} for fact in ("shape", "new") if computed)


def _distinct_steps(spec: Spec) -> Steps:
    for name, end in spec.distinct.items():
        values, twice = f"{name}.values", f"{name}.twice"
        yield {"name": twice, "needs": [values], "value": ["repeated", values, host.tree(end)]}
        message = f"the values of `{name}` should differ, but ", twice, " is there twice; mark an unused row with -1"
        yield {"needs": [twice], **_check(["lt", twice, 0], *message)}


def _source(tensors: Sequence[Parameter], leaf: Expr, blamed: Parameter) -> Any:
    """Such as "C from `x`", unless the tensor at fault gave the size itself."""
    note: Any = None
    for one in reversed(tensors):
        text = None if one is blamed else ["text", f"{host.name_of(leaf)} from `{one.name}`"]
        certain = not (one.optional or one.kind == "out") or not (note or text)
        note = text if certain else ["select", ["has", f"{one.name}.shape"], text, note]
    return note


def _parameter_entry(spec: Spec, parameter: Parameter) -> Json:
    entry: Json = {"name": parameter.name, "kind": parameter.kind, "type": parameter.type}
    entry |= {"keywordOnly": parameter.keyword_only, "optional": parameter.optional}
    if parameter.is_tensor:
        entry |= {"shape": [*map(host.tree, parameter.shape)], "shapeText": parameter.shape_text}
        entry |= {"leading": parameter.leading, "reuses": parameter.reuses}
        entry |= {"storedShape": _stored_shape(spec, parameter), "storedType": _by_type(spec, parameter, stored_as)}
    if parameter.name in spec.distinct:
        entry["distinct"] = True
    if parameter.optional:
        entry |= {"default": parameter.default and host.tree(parameter.default), "defaultText": parameter.default_text}
    if parameter.kind == "in" and parameter.optional:
        ones = _by_type(spec, parameter, lambda one: sum(1 << at for at in range(0, 8, 8 // packing(one))))
        entry["fill"] = entry["default"] if ones == 1 else ["mul", entry["default"], ones]
        if spec.has_fixed_type(parameter) and DTYPES[parameter.type].wraps:
            entry["fill"] = ["mod", entry["fill"], 2**32]
    return entry


def _stored_shape(spec: Spec, tensor: Parameter) -> Any:
    (*outer, last), each = map(host.tree, tensor.shape), _by_type(spec, tensor, packing)
    first, *rest = *outer, last if each == 1 else ["floordiv", ["add", last, ["sub", each, 1]], each]
    if not tensor.leading:
        return ["list", first, *rest]
    star = tensor.shape_text[0]
    return ["append", ["select", ["eq", ["product", star], first], star, ["list", first]], *rest]


def _by_type(spec: Spec, tensor: Parameter, fact: Callable[[str], Any]) -> Any:
    """A tree for a fact about a tensor's type, which the call may choose."""
    choices = VARIABLE_TYPES if tensor.type in spec.type_variables else NAMED_TYPES
    first, *others = table = {one: fact(one) for one in ([tensor.type] if spec.has_fixed_type(tensor) else choices)}
    if any(table[one] != table[first] for one in others):
        return ["at", table, tensor.type]
    return ["text", table[first]] if isinstance(table[first], str) else table[first]


def _check(holds: Any, *message: Any) -> Json:
    """The message's parts are text and trees in turn."""
    return {"unless": holds, "refuse": ["text", *message]}


def _rule(name: str, value: Expr) -> Json:
    return {"name": name, "needs": _names([value]), "value": host.tree(value)}


def all_of(tests: Sequence[Any]) -> Any:
    half = len(tests) // 2
    return ["and", all_of(tests[:half]), all_of(tests[half:])] if half else tests[0] if tests else True


def _names(roots: Sequence[Expr]) -> list[str]:
    return [host.name_of(leaf) for leaf in host.inputs(roots)]


def _form(tensor: Parameter) -> str:
    return f"[{', '.join(tensor.shape_text)}]"
