"""A kernel's Triton code and launch plans as one Python module, which runs with only torch and triton."""

import builtins
import json
import keyword
import re
import sys

from deg.backends.build import manifest
from deg.backends.build.manifest import Json
from deg.backends.build.profiles import Profile
from deg.backends.listing import Namer, identifier, template
from deg.compiler.dtypes import DTYPES, FP8
from deg.compiler.front.spec import Spec
from deg.compiler.ir.facts import LARGEST_SIZE

_IMPORTED = ("async_copy", "contextlib", "gl", "gluon", "hopper", "math", "tl", "torch", "triton")


def module_name(spec: Spec) -> str:
    """ASCII, and never that of a module which Python or the kernel imports, nor a device name on Windows."""
    name = identifier(spec.name)
    special = re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d|numpy|torch|triton|deg", name, re.IGNORECASE)
    return f"{name}_" if special or name in sys.stdlib_module_names or keyword.iskeyword(name) else name


def function_name(spec: Spec) -> str:
    taken = spec.name in (*_IMPORTED, *vars(builtins)) or spec.name.startswith(("_", "deg_"))
    return f"{identifier(spec.name)}_" if taken else spec.name


def render(spec: Spec, entry: Json, formats: Json, profile: Profile, command: str) -> str:
    """`entry` is the kernel's in the manifest, and `formats` the build's. Each `source` is moved out of the entry."""
    namer = Namer()
    helpers: dict[str, None] = {}
    functions: dict[str, tuple[str, str]] = {}  # for each text, its name there and its name in this module
    for variant in entry["variants"]:
        tag = identifier(variant["tag"])
        for dispatch in manifest.dispatches_in(variant["steps"]):
            _, *shared, own = dispatch.pop("source").strip().split("\n\n\n")
            helpers |= dict.fromkeys(shared)
            if own not in functions:
                functions[own] = dispatch["function"], namer.local(f"{dispatch['function']}_{tag}")
            dispatch["function"] = functions[own][1]
    renamed = [text.replace(f"\ndef {old}(", f"\ndef {new}(") for text, (old, new) in functions.items()]
    used = {one["format"] for variant in entry["variants"] for one in variant["packed"].values()}
    return template("build/launcher.py.jinja").render(
        spec=spec,
        entry=_literal(entry),
        formats=_literal({name: formats[name] for name in sorted(used)}) if used else "",
        dtypes=DTYPES,
        as_bytes=() if profile.target.converts_fp8 else FP8,
        architecture=profile.target.architecture,
        device=profile.device and repr(profile.device),
        name=function_name(spec),
        signature=_signature(spec),
        docstring=_docstring(spec.doc),
        functions=[*helpers, *renamed],
        command=repr(command),
        largest=LARGEST_SIZE,
    )


def _literal(value: object, indent: str = "") -> str:
    """Python's, with a line for each step. `pprint` would take longer than the compiling does."""
    text, inner = repr(value), indent + "    "
    if len(text) > 120 and isinstance(value, dict) and not value.keys() & {"refuse", "value"}:
        return (
            "{\n" + "".join(f"{inner}{key!r}: {_literal(one, inner)},\n" for key, one in value.items()) + indent + "}"
        )
    if len(text) > 120 and isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + "".join(f"{inner}{_literal(one, inner)},\n" for one in value) + indent + "]"
    return text


def _signature(spec: Spec) -> str:
    words, defaulted = [], False
    for name, parameter in spec.parameters.items():
        if parameter.keyword_only and "*" not in words:
            words.append("*")
        defaulted = parameter.optional or parameter.kind == "out" or (defaulted and not parameter.keyword_only)
        words.append(f"{name}=None" if defaulted else name)
    return ", ".join(words)


def _docstring(text: str) -> str:
    lines = [json.dumps(line, ensure_ascii=False)[1:-1] for line in text.encode(errors="replace").decode().splitlines()]
    body = "\n".join(f"    {line}".rstrip() for line in lines).lstrip()
    return f'"""{body}\n    """' if len(lines) > 1 else f'"""{body}"""'
