"""`manifest.json`: signatures and launch plans as plain JSON, for whatever launches code that was built ahead of time.

An expression is a number, a truth value, the name of one of the call's values, or `[op, operand, ...]`, where `op` is
one of `compiler.operations`, a type to convert to, or `inf` or `nan` with no operand. `compiler.host` defines them.
"""

import ast
import math
from collections.abc import Callable, Iterable
from typing import Any

from deg.compiler.front.spec import Parameter, Spec
from deg.compiler.ir import host
from deg.compiler.ir.expr import Expr
from deg.compiler.ir.plan import Branch, Plan, Repeat, Step
from deg.compiler.ir.program import Variant
from deg.compiler.ir.tile import Kernel

VERSION = 1
"""Raise it, here and in the browser module, with any change that an older reader would misread."""

Json = dict[str, Any]

_SETS = ("absent", "aliased", "even")


def tree(value: Expr) -> Any:
    if value.op == "const":
        return number(value.attr)
    if not value.args:
        return host.name_of(value)
    return [value.dtype if value.op == "convert" else value.op, *map(tree, value.args)]


def number(value: float) -> Any:
    """JSON has only finite numbers."""
    if math.isfinite(value):
        return value
    return ["nan"] if math.isnan(value) else ["inf"] if value > 0 else ["neg", ["inf"]]


def signature_entry(spec: Spec) -> Json:
    mentioned = {one.id for line in spec.syntax.body for one in ast.walk(line) if isinstance(one, ast.Name)}
    return {
        "doc": spec.doc,
        "dimensions": spec.dimensions,
        "runTime": spec.run_time,
        "typeVariables": spec.type_variables,
        "typesInBody": [name for name in spec.type_variables if name in mentioned],
        "parameters": [_parameter_entry(parameter) for parameter in spec.parameters.values()],
    }


def _parameter_entry(parameter: Parameter) -> Json:
    entry: Json = {"name": parameter.name, "kind": parameter.kind, "type": parameter.type}
    entry |= {"keywordOnly": parameter.keyword_only, "optional": parameter.optional}
    if parameter.is_tensor:
        entry |= {"shape": [*map(tree, parameter.shape)], "shapeText": parameter.shape_text}
        entry |= {"leading": parameter.leading, "reuses": parameter.reuses}
    if parameter.optional:
        entry |= {"default": parameter.default and tree(parameter.default), "defaultText": parameter.default_text}
    return entry


def variant_entry(plan: Plan, code_entry: Callable[[Kernel], Json]) -> Json:
    """`code_entry` says where a kernel's code is, and what it takes."""
    program, variant = plan.program, plan.program.variant

    def steps(some: Iterable[Step]) -> list[Json]:
        return [step(one) for one in some]

    def step(one: Step) -> Json:
        if isinstance(one, Branch):
            return {"branch": [{"guard": tree(guard), "steps": steps(chosen)} for guard, chosen in one.choices]}
        if isinstance(one, Repeat):
            return {"repeat": one.counter, "count": tree(one.count), "steps": steps(one.steps)}
        counts = [tree(count) for count in dict.fromkeys(one.counts) if count.op != "const"]
        return {"kernel": one.name, "groups": tree(one.groups), "counts": counts, **code_entry(one)}

    return {
        "sizes": dict(variant.sizes),
        "types": dict(variant.types),
        **{name: sorted(getattr(variant, name)) for name in _SETS},
        "pieces": dict(variant.pieces),
        "wide": variant.wide,
        "asserts": [[tree(condition), text] for condition, text in program.asserts if condition.attr is not True],
        "grains": {name: tensor.grain for name, tensor in program.tensors.items()},
        "scratch": {name: {"dtype": one.dtype, "shape": [*map(tree, one.shape)]} for name, one in plan.scratch.items()},
        "steps": steps(plan.steps),
    }


def variant_in(entry: Json) -> Variant:
    """The variant that an entry was built for."""
    return Variant(
        sizes=tuple(entry["sizes"].items()),
        types=tuple(entry["types"].items()),
        pieces=tuple(entry["pieces"].items()),
        wide=entry["wide"],
        **{name: frozenset(entry[name]) for name in _SETS},
    )


def dispatches_in(steps: Iterable[Json]) -> Iterable[Json]:
    for step in steps:
        if "kernel" in step:
            yield step
        for block in step.get("branch", [step] if "repeat" in step else []):
            yield from dispatches_in(block["steps"])
