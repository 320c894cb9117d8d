"""`deg.h` and `deg.c`: a SPIR-V build as C99 that needs only Vulkan."""

import re
from collections.abc import Iterable, Mapping, Sequence

import ml_dtypes
import numpy as np

from deg.backends.build import vulkan_needs
from deg.backends.build.c_tables import OPERATIONS, KernelTables, Tables, row, string
from deg.backends.build.manifest import Json, dispatches_in
from deg.backends.build.profiles import Profile
from deg.backends.listing import comment, identifier, template
from deg.backends.shader.layouts import MOST_ELEMENTS
from deg.compiler.binding import annotation
from deg.compiler.dtypes import DTYPES, FLOATS, NAMED_TYPES
from deg.compiler.front.spec import Parameter, Spec
from deg.compiler.ir.facts import LARGEST_SIZE

SOURCES = (
    "errors.c", "values.c", "expression.c", "pipelines.c", "device.c", "layouts.c", "recorder.c", "call.c", "packed.c",
)  # fmt: skip
"""Of runtime/c, each after those that it uses."""

_NOWHERE = "{0, 0}"
_TABLES = {
    "types": ("deg_type_entry", ""),
    "extensions": ("char *const", "NULL"),
    "feature_names": ("char *const", "NULL"),
    "features": ("deg_feature_entry", row(0, 0)),
    "matrices": ("deg_matrix_entry", row("NULL", 0, 0, 0)),
    "layouts": ("deg_layout_entry", row(0, 0, 0, "{{0}}")),
    "kernels": ("deg_kernel_entry", ""),
    "parameters": ("deg_parameter_entry", ""),
    "rules": ("deg_rule_entry", ""),
    "variants": ("deg_variant_entry", ""),
    "buffers": ("deg_buffer_entry", row("NULL", *[0] * 7)),
    "steps": ("deg_step_entry", row(0, 0, 0, _NOWHERE)),
    "dispatches": ("deg_dispatch_entry", row(_NOWHERE, 0, *[_NOWHERE] * 3, 0)),
    "words": ("deg_word_entry", row(0, 0)),
    "bindings": ("deg_binding_entry", row(0, 0, 0)),
    "forms": ("deg_form_entry", row(0, 0)),
    "rows": ("deg_row_entry", row("NULL", 0, 0, 0, 0, _NOWHERE)),
    "planes": ("deg_plane_entry", row(*[0] * 5)),
    "moves": ("deg_move_entry", row(*[0] * 4)),
    "nodes": ("deg_node", ""),
    "operands": ("uint32_t", "0"),
    "wholes": ("int64_t", "0"),
    "reals": ("double", "0"),
    "strings": ("char *const", ""),
}
"""The type of each, and an entry that ends it, since C has no empty array."""

# The keywords of C and C++ that Python allows as names, and the lower-case macros of their usual headers.
_RESERVED = re.compile(
    r"alignas|alignof|and_eq|asm|auto|bitand|bitor|bool|case|catch|char(8_t|16_t|32_t)?|co_(await|return|yield)|compl"
    r"|concept|const(eval|expr|init)?|(const|dynamic|reinterpret|static)_cast|decltype|default|delete|do|double|enum"
    r"|explicit|export|extern|false|float|friend|goto|inline|int|long|mutable|namespace|new|noexcept|not_eq|nullptr"
    r"|operator|or_eq|private|protected|public|register|requires|restrict|short|signed|sizeof|static(_assert)?|struct"
    r"|switch|template|this|thread_local|throw|true|typedef|typeid|typename|typeof(_unqual)?|union|unsigned|using"
    r"|virtual|void|volatile|wchar_t|xor(_eq)?|errno|std(in|out|err)|linux|unix|i386|complex|imaginary|noreturn|near"
    r"|far|small|math_errhandling|I|NULL|NAN|INFINITY|EOF|IN|OUT|BUFSIZ|[A-Z][A-Z0-9]+_[A-Z0-9_]+|M_\w+|deg_\w+"
)


def render(
    specs: Iterable[Spec], document: Json, shaders: Mapping[str, bytes], profile: Profile, sources: Mapping[str, str]
) -> dict[str, bytes]:
    """`document` is the manifest, `shaders` are its files, and `sources` those of runtime/c."""
    tables, kernels, specs = Tables(), [], list(specs)
    for spec, name in zip(specs, _distinct(identifier(spec.name) for spec in specs), strict=True):
        entry = document["kernels"][spec.name]
        kernels.append(kernel := _declaration(spec, name, entry))
        places = [f"offsetof(deg_args_{name}, {field['name']})" for field in kernel["fields"]]
        KernelTables(tables, entry, document["formats"]).add(spec.name, places, document["command"])
        entry |= {"function": f"deg_ops_{name}"}
    tables.add_formats(document["formats"])
    tables.rows["types"] = [row('""', 0, 0, 0, 0, 0), *map(_type, NAMED_TYPES)]
    variants = [variant for entry in document["kernels"].values() for variant in entry["variants"]]
    dispatches = [one for variant in variants for one in dispatches_in(variant["steps"])]
    layouts = document.get("target", {}).get("layouts", [])
    tables.rows["layouts"] = [
        _layout(one, tables.shaders.setdefault(one["probe"], len(tables.shaders))) for one in layouts
    ]
    features = vulkan_needs.features_of(shaders.values())
    constants = {
        "LARGEST_SIZE": LARGEST_SIZE,
        "SHADERS": len(tables.shaders),
        "MOST_BINDINGS": max([1, *(len(one["bindings"]) for one in dispatches)]),
        "MOST_WORDS": 2 + max([0, *(len(one["parameters"]) for one in dispatches)]),
    }
    source = template("build/deg.c.jinja").render(
        forms=sources["tables.h"],
        host="\n".join(sources[name] for name in SOURCES),
        operations=OPERATIONS,
        constants=constants,
        target=_add_needs(tables, features, layouts, profile, constants["MOST_BINDINGS"]),
        tables=[
            (kind, name, _lines([*tables.rows[name], *[end] * bool(end)])) for name, (kind, end) in _TABLES.items()
        ],
        kernels=kernels,
        shaders=[(string(file), _words(shaders[file])) for file in tables.shaders],
    )
    header = template("build/deg.h.jinja").render(dtypes=NAMED_TYPES, api=sources["api.h"], kernels=kernels)
    return {"deg.h": header.encode(), "deg.c": source.encode()}


def _declaration(spec: Spec, name: str, entry: Json) -> Json:
    names = [one if re.fullmatch(r"[A-Za-z]\w{0,60}", one, re.ASCII) else identifier(one) for one in spec.parameters]
    names = _distinct(f"{one}_" if _RESERVED.fullmatch(one) else one for one in names)
    built = dict.fromkeys(variant["label"].partition(" (")[0] or "any call" for variant in entry["variants"])
    lines = [*spec.doc.splitlines(), *[""] * bool(spec.doc), "Built for:", *(f"  {one}" for one in built)]
    return {"name": name, "comment": [*map(_comment, lines)], "fields": [*map(_field, spec.parameters.values(), names)]}


def _field(one: Parameter, name: str) -> Json:
    kind = "deg_dtype" if one.kind == "dtype" else "deg_real" if one.type == "f32" else "deg_int"
    form = f"{one.kind}({annotation(one)})" if one.is_written else annotation(one)
    default = f" = {one.default_text}" * one.optional
    return {"type": "deg_tensor" if one.is_tensor else kind, "name": name, "comment": _comment(form + default)}


def _distinct(names: Iterable[str]) -> list[str]:
    given: dict[str, None] = {}
    for name in names:
        given[f"{name}_{len(given)}_" if name in given else name] = None
    return list(given)


def _comment(text: str) -> str:
    """`??/` would join the next line to it."""
    return re.sub(r"\?+", "?", comment(text))


def _type(name: str) -> str:
    one = DTYPES[name]
    low, high = one.limits or (-one.largest, one.largest)
    narrow = ml_dtypes.finfo(one.numpy) if name in FLOATS and one.size < 4 else None
    return row(
        string(name), one.size, float(low), float(high), *((narrow.nmant, 1 - narrow.minexp) if narrow else (0, 0))
    )


def _layout(one: Json, probe: int) -> str:
    sides = [row(*one[side], *[-1] * (MOST_ELEMENTS - len(one[side]))) for side in ("lefts", "rights", "sums")]
    return row(probe, one["across"], one["vector"], row(*sides))


def _add_needs(
    tables: Tables, features: Sequence[vulkan_needs.Feature], layouts: Sequence[Json], profile: Profile, bindings: int
) -> str:
    """Adds the tables of features, and gives the entry of the target."""
    target, operands = profile.target, {one.matrices for one in features}
    sizes = {
        one.dtype: one.m for one in sorted(target.matrices, key=lambda one: one.m) if one.m == one.n == one.k <= 16
    }
    shapes = [(name, size, size) for name, size in sizes.items() if name in operands]
    shapes += [(one["shape"]["dtype"], one["shape"]["m"], one["shape"]["n"]) for one in layouts]
    matrices = [row(string(name), vulkan_needs.COMPONENT_TYPES[name], m, n) for name, m, n in dict.fromkeys(shapes)]
    tables.rows["matrices"] = matrices
    tables.rows["extensions"] = [*dict.fromkeys(string(one.extension) for one in features if one.extension)]
    tables.rows["feature_names"] = [string(one.name) for one in features]
    tables.rows["features"] = [row(one.struct, one.member) for one in features]
    identity = string(profile.name), string(profile.device), profile.vendor, f"VK_API_VERSION_1_{3 if matrices else 1}"
    limits = target.max_threads, target.shared_bytes, bindings, target.subgroup, target.subgroup * bool(matrices)
    return row(*identity, *limits, f"{target.binding_bytes}u")


def _lines(entries: Sequence[str]) -> str:
    step = max(110 // (max(map(len, entries)) + 2), 1)
    return "\n".join(f"  {', '.join(entries[at : at + step])}," for at in range(0, len(entries), step))


def _words(shader: bytes) -> str:
    words = [*map(str, np.frombuffer(shader, "<u4").tolist())]
    return ",\n".join(",".join(words[at : at + 32]) for at in range(0, len(words), 32))
