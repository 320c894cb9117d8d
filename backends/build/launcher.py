"""A kernel's Triton code and launch plans as one Python module, which runs with only torch and triton."""

import builtins
import json
import keyword
import re
import sys
from collections.abc import Sequence
from typing import Any

from deg.backends.build import manifest
from deg.backends.build.manifest import Json
from deg.backends.listing import ATOM, OTHER, Namer, Text, identifier, spell, template
from deg.compiler.dtypes import DTYPES
from deg.compiler.front.spec import Spec
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.operations import UNARY_FLOAT

# In `listing.spell`'s notation. Where Python would raise, as on dividing by zero, torch gives infinity.
OPERATIONS = {
    "add": " + ", "sub": " - ", "mul": " * ", "lt": " < ", "le": " <= ", "eq": " == ", "and": " & ", "or": " | ",
    "xor": " ^ ", "shr": " >> ", "shl": " << ", "fma": "({3} * {4} + {5})",
    "neg": "(-{1})", "not": "(not {1})", "abs": "abs({0})", "min": "min({0}, {1})", "max": "max({0}, {1})",
    "select": "({4} if {3} else {5})", "inf": "math.inf", "nan": "math.nan", "f32": "float({0})", "f64": "float({0})",
    "pow": "(_real({0}) ** {3}).item()", "round32": "_real({0}).float().item()",
    "f16": "_real({0}).half().item()", "bf16": "_real({0}).bfloat16().item()",
    **dict.fromkeys(["div", "quick_div"], "(_real({0}) / {3}).item()"),
    **dict.fromkeys(["floordiv", "quot"], "({2} // {3} if {3} else 0)"),
    **dict.fromkeys(["mod", "rem"], "({2} % {3} if {3} else 0)"),
    **{name: f"_real({{0}}).{name}().item()" for name in (*UNARY_FLOAT, "floor", "round")},
    **{name: f"int(_real({{0}}).nan_to_num().clamp{DTYPES[name].limits}.item())" for name in ("i32", "i8", "u8")},
}  # fmt: skip
_BY_A_CONSTANT = {"floordiv": " // ", "quot": " // ", "mod": " % ", "rem": " % "}

_IMPORTED = ("collections", "contextlib", "math", "tl", "torch", "triton")


def python(*expressions: Any) -> str:
    """Expressions of the manifest, with commas between, in terms of the dictionary `v`."""
    return ", ".join(_text(one).code for one in expressions)


def _text(expression: Any) -> Text:
    if isinstance(expression, str):
        return Text(f"v[{_literal(expression)}]")
    if not isinstance(expression, list):
        return Text(repr(expression), OTHER if expression < 0 else ATOM)
    op, *operands = expression
    certain = op in _BY_A_CONSTANT and isinstance(operands[1], int) and operands[1] != 0
    return spell((_BY_A_CONSTANT if certain else OPERATIONS)[op], [_text(one) for one in operands])


def _literal(value: Any) -> str:
    """Strings, whole numbers, and lists and dictionaries of them."""
    return json.dumps(value, ensure_ascii=False)


def module_name(spec: Spec) -> str:
    """ASCII, and never that of a module which Python or the kernel imports, nor a device name on Windows."""
    name = identifier(spec.name)
    special = re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d|numpy|torch|triton|deg", name, re.IGNORECASE)
    return f"{name}_" if special or name in sys.stdlib_module_names or keyword.iskeyword(name) else name


def function_name(spec: Spec) -> str:
    taken = spec.name in (*_IMPORTED, *vars(builtins)) or spec.name.startswith(("_", "deg_"))
    return f"{identifier(spec.name)}_" if taken else spec.name


def render(spec: Spec, variants: Sequence[Json], command: str) -> str:
    """Each variant is a manifest entry with a `label` and a `tag`. Each dispatch's `source` is moved out of it."""
    namer, plans = Namer(), []
    helpers: dict[str, None] = {}
    functions: dict[str, tuple[str, str]] = {}  # for each text, its name there and its name in this module
    for variant in variants:
        tag = identifier(variant["tag"])
        plans.append(variant | {"plan": "_" + namer.local(f"plan_{tag}")})
        for dispatch in manifest.dispatches_in(variant["steps"]):
            _, *shared, own = dispatch.pop("source").strip().split("\n\n\n")
            helpers |= dict.fromkeys(shared)
            if own not in functions:
                functions[own] = dispatch["function"], namer.local(f"{dispatch['function']}_{tag}")
            dispatch["function"] = functions[own][1]
    renamed = [text.replace(f"\ndef {old}(", f"\ndef {new}(") for text, (old, new) in functions.items()]
    return template("build/launcher.py.jinja").render(
        spec=spec,
        entry=manifest.signature_entry(spec),
        name=function_name(spec),
        signature=_signature(spec),
        docstring=_docstring(spec.doc),
        functions=[*helpers, *renamed],
        variants=plans,
        command=command,
        largest=LARGEST_SIZE,
        python=python,
        literal=_literal,
    )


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
