"""`manifest.json`: signatures and launch plans as plain JSON, for whatever launches code built ahead of time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from deg.backends.build.packings import packed_entry, packed_in
from deg.compiler.binding import all_of, assert_steps, names_in_body, signature_entry
from deg.compiler.formats.format import Format
from deg.compiler.front.spec import Spec
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.host import tree
from deg.compiler.ir.plan import Branch, Plan, Repeat, Step
from deg.compiler.ir.program import Variant
from deg.compiler.ir.tile import Kernel
from deg.templates.binder import Json

VERSION, TARGETED_VERSION = 1, 2
"""The second is for a build with a target, whose needs a reader of the first would not check.

Raise them, here and in the browser module, with any change that an older reader would misread.
"""

DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
"""What reading JSON raises when it does not have the form expected."""

_SETS = ("absent", "aliased", "even")


def kernel_entry(spec: Spec, variants: Sequence[Json], backend: str) -> Json:
    words = ("a torch tensor", "True or False") if backend == "triton" else ("a tensor", "true or false")
    entry: Json = {"doc": spec.doc, "dimensions": spec.dimensions, "runTime": spec.run_time}
    entry |= {"typeVariables": spec.type_variables, "typesInBody": sorted(names_in_body(spec) & {*spec.type_variables})}
    entry |= signature_entry(spec, *words)
    for name in dict.fromkeys(name for one in variants for name in one["packed"]):
        # `serves` evaluates all its operands, so this has a value in every call.
        rows = ["text", "", f"{name}.format", " ", ["at", f"{name}.shape", -1]]
        entry["checks"].append({"name": f"{name}.rows", "needs": [f"{name}.format"], "value": rows})
        entry["checks"].append({"name": f"{name}.rows", "value": ["text", ""]})
    return entry | {"variants": [one | {"serves": _serves(entry, one)} for one in variants]}


def _serves(signature: Json, variant: Json) -> Any:
    """Whether code that was built ahead of time fits a call. The host adds `y.same` if `y` is what it reuses."""
    tests = [["eq", name, size] for name, size in variant["sizes"].items()]
    tests += [["eq", ["rem", name, 8], 0] for name in variant["even"]]
    tests += [["has", f"{name}.same"] for name in variant["aliased"]]
    tensors = [one for one in signature["parameters"] if "shape" in one]
    present = {one["name"]: ["or", *(["has", f"{one['name']}.{fact}"] for fact in ("shape", "new"))] for one in tensors}
    for name in (one["name"] for one in tensors if one["kind"] == "in"):
        rows = "{format} {width}".format(**variant["packed"][name]) if name in variant["packed"] else ""
        tests.append(["eq", f"{name}.rows", ["text", rows]] if rows else ["not", ["has", f"{name}.format"]])
    for name in (one["name"] for one in tensors if one["optional"]):
        tests.append(["not", present[name] if name in variant["absent"] else ["has", f"{name}.unsized"]])
    for name, dtype in variant["types"].items():
        same, users = ["eq", name, ["text", dtype]], [one for one in tensors if one["type"] == name]
        if name in signature["typeVariables"] and name not in signature["typesInBody"]:
            # The type of absent tensors matters only if it cannot hold their constants.
            unused = [["not", present[one["name"]]] for one in users]
            exact = [["eq", [dtype, one["fill"]], ["round32", one["fill"]]] for one in users if "fill" in one]
            same = ["or", same, all_of(unused + exact)] if all(one["optional"] for one in users) else same
        tests.append(same)
    return all_of(tests)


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

    rounded = [{"name": leaf.attr, "value": tree(one)} for one, leaf in program.roundings.items()]
    return {
        "sizes": dict(variant.sizes),
        "types": dict(variant.types),
        **{name: sorted(getattr(variant, name)) for name in _SETS},
        "packed": packed_entry(variant),
        "pieces": dict(variant.pieces),
        "wide": variant.wide,
        "asserts": [[tree(condition), text] for condition, text in program.asserts if condition.attr is not True],
        "checks": [*assert_steps(program), *rounded],
        "grains": {name: tensor.grain for name, tensor in program.tensors.items()},
        "scratch": {name: {"dtype": one.dtype, "shape": [*map(tree, one.shape)]} for name, one in plan.scratch.items()},
        "steps": steps(plan.steps),
    }


def variant_in(entry: Json, formats: Mapping[str, Format]) -> Variant:
    """The variant that an entry of a manifest or a trace describes. If it is damaged, this raises one of DAMAGE."""
    sizes, types, pieces = entry["sizes"], entry["types"], entry.get("pieces", {})
    sets = {name: entry[name] for name in _SETS} | {"strided": entry.get("strided", [])}
    names = [*types.values(), *(name for some in sets.values() for name in some)]
    if not (
        all(type(some) is list for some in sets.values())
        and all(type(name) is str for name in names)
        and all(type(size) is int and 0 <= size <= LARGEST_SIZE for size in sizes.values())
        and all(type(count) is int and 1 < count <= LARGEST_SIZE for count in pieces.values())
        and type(wide := entry.get("wide", False)) is bool
    ):
        raise ValueError
    frozen: Json = {name: frozenset(some) for name, some in sets.items()}
    frozen["packed"] = packed_in(entry.get("packed", {}), formats)
    return Variant(
        tuple(sizes.items()), tuple(sorted(types.items())), pieces=tuple(pieces.items()), wide=wide, **frozen
    )


def dispatches_in(steps: Iterable[Json]) -> Iterable[Json]:
    for step in steps:
        if "kernel" in step:
            yield step
        for block in step.get("branch", [step] if "repeat" in step else []):
            yield from dispatches_in(block["steps"])
