"""TypeScript declarations for the kernels of a browser build."""

import json
from collections.abc import Mapping, Sequence

from deg.backends.build.manifest import Json
from deg.backends.listing import Namer, template
from deg.compiler.binding import annotation, stored_as
from deg.compiler.front.spec import Parameter, Spec


def render(kernels: Mapping[Spec, Sequence[Json]]) -> str:
    """`kernels` holds the manifest entry of each variant."""
    return template("build/deg.d.ts.jinja").render(kernels=[_kernel(*item) for item in kernels.items()])


def _kernel(spec: Spec, variants: Sequence[Json]) -> Json:
    parameters = list(spec.parameters.values())
    used = [*spec.type_variables, *(one.name for one in parameters if one.kind == "dtype")]
    namer = Namer()
    # A suffix keeps the spec's names clear of TypeScript's reserved words.
    generics = {name: namer.suffixed(name, "_") for name in used}

    def tensor(parameter: Parameter) -> str:
        packed = " | Packed" * any(parameter.name in variant["packed"] for variant in variants)
        listed = " | Int32Array | readonly number[]" * (parameter.name in spec.distinct and len(parameter.shape) == 1)
        return f"Tensor<{generics.get(parameter.type) or json.dumps(stored_as(parameter.type))}>{packed}{listed}"

    def option(parameter: Parameter) -> str:
        if parameter.is_tensor:
            return tensor(parameter) + " | boolean" * (parameter.kind == "out" and parameter.optional)
        return generics.get(parameter.name) or ("boolean" if parameter.type == "bool" else "number")

    def built(name: str) -> str:
        return " | ".join(dict.fromkeys(json.dumps(variant["types"][name]) for variant in variants))

    def options(some: Sequence[Parameter], asked: Sequence[Parameter]) -> str:
        fields = []
        for one in some:
            needed = one in asked or not (one.optional or one.kind == "out")
            kind = "true" if one in asked else option(one).replace("| boolean", "| false")
            fields.append(f"{json.dumps(one.name)}{'' if needed else '?'}: {kind}")
        optional = all('"?:' in field for field in fields)
        return f"options{'?' * optional}: {{ {'; '.join(fields)} }}" if fields else ""

    ordered = [one for one in parameters if one.is_tensor and not one.keyword_only]
    least = max((place + 1 for place, one in enumerate(ordered) if not one.optional), default=0)
    required = [one for one in parameters if one.kind == "out" and not one.optional]
    extra = [one for one in parameters if one.kind == "out" and one.optional]
    names = {one: namer.suffixed(one.name, "_") for one in ordered}
    choices = [[], *([one] for one in extra), *[extra] * (len(extra) > 1)]
    overloads = []
    # The object can follow any number of the optional tensors, and what is returned follows what it asks for.
    for count in range(least, len(ordered) + 1):
        for asked in choices:
            arguments = [
                f"{names[one]}: {tensor(one)}{' | null | undefined' * one.optional}" for one in ordered[:count]
            ]
            arguments.append(options([one for one in parameters if one not in ordered[:count]], asked))
            results = [tensor(one) for one in (*required, *asked)]
            result = f"[{', '.join(results)}]" if len(results) > 1 else results[0] if results else "void"
            overloads.append((", ".join(filter(None, arguments)), result))
    forms = [f"{one.name}: {annotation(one)}" for one in parameters if one.is_tensor]
    doc = [*spec.doc.splitlines(), *[""] * bool(spec.doc), *(f"- `{form}`" for form in forms)]
    doc += ["", f"Built for: {'; '.join(variant['label'] or 'any call' for variant in variants)}"]
    return {
        "name": json.dumps(spec.name),
        "doc": [line.replace("*/", "*\\/").encode(errors="replace").decode() for line in doc],
        "generics": ", ".join(f"{alias} extends {built(name)}" for name, alias in generics.items()),
        "overloads": overloads,
    }
