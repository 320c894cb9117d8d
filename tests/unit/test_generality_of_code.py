"""The compiler treats the library's kernels as it would anyone's."""

import ast
import re
import string

import pytest
from support import HOPPER, ROOT, library, parse_text

from deg.backends.code import plan_for, shader_for, triton_for
from deg.compiler.front.cases import scalar_values, variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.front.parser import library_formats
from deg.compiler.front.values import builtin_scope
from deg.compiler.ir import host
from deg.compiler.target import Target

TARGETS = [
    HOPPER,
    Target("wgsl", subgroup=4, max_buffers=16),
]

# Ordinary words of the trade, which the compiler may use so long as it compares no name with them.
PLAIN_WORDS = {"attention", "linear", "softmax", "sample", "advance", "embedding"}

# Names keep their lengths, by which lines are broken.
CIPHER = str.maketrans(
    string.ascii_letters, "".join(row[3:] + row[:3] for row in (string.ascii_lowercase, string.ascii_uppercase))
)


def renamed(spec):
    """The spec's file with other names for everything, and no comments."""
    tree = ast.parse(spec.source.text)
    fixed = {*builtin_scope(), "kernel", "case", "out", "inout", "state", "dtype"}
    fixed |= {"batch", "dynamic", "typical", "distinct", "reuses", "tolerance", *library_formats()}
    attends = [one for one in ast.walk(tree) if isinstance(one, ast.Call) and ast.unparse(one.func) == "attend"]
    bases = [keyword for one in attends for keyword in one.keywords]
    for node in ast.walk(tree):
        for field in ("id", "arg", "name"):
            name = getattr(node, field, None)
            if isinstance(name, str) and name not in fixed and node not in bases:
                setattr(node, field, name.translate(CIPHER))
    return parse_text(ast.unparse(tree))[spec.name.translate(CIPHER)]


def code_without_names(spec, target):
    """Each kernel's code, with its comments dropped and its variables' names blanked."""
    plan = plan_for(elaborate(spec, variant_of(spec, spec.cases[-1])), target)
    texts = []
    for kernel in plan.kernels:
        if target.is_shader:
            text = re.sub(r"//.*", "", shader_for(kernel, plan).source)
        else:
            text = ast.unparse(ast.parse(triton_for(kernel, plan).source))
            text = re.sub(r'(?s)""".*?"""', "", text)
            text = re.sub(r"_[0-9a-f]{8}\b", "", text)  # a function in Gluon is named by a digest of its text
        text = re.sub(r"\w+?_data|" + kernel.name, "_", text)
        texts.append(re.sub(r"(?<!\w)(?<!tl\.)[^\W\d]\w*+(?!\()", "_", text).split())
    return texts


@pytest.mark.parametrize("name", library())
def test_a_renamed_copy_gets_the_same_code(name):
    spec = library()[name]
    copy = renamed(spec)
    assert all(a != b for a, b in zip(copy.parameters, spec.parameters, strict=True))
    for target in TARGETS:
        assert code_without_names(copy, target) == code_without_names(spec, target)


def test_no_library_kernel_is_named_in_the_compiler():
    distinctive = "|".join(library().keys() - PLAIN_WORDS)
    quoted = f"""["']({"|".join(PLAIN_WORDS)})["']"""
    pattern = re.compile(rf"\b({distinctive})\b|(==|!=|\bcase|\bin|with) ?[(\[{{]?{quoted}|{quoted}(:| in | ==)")
    assert found_in_the_compiler(pattern) == {}


def test_no_library_format_is_named_in_the_compiler():
    assert found_in_the_compiler(re.compile("|".join(library_formats()), re.IGNORECASE)) == {}


def found_in_the_compiler(pattern):
    folders = [ROOT / folder for folder in ("compiler", "backends", "templates", "runtime")]
    files = [
        path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".jinja", ".js", ".json")
    ]
    assert len(files) > 50
    return {str(path): found[0] for path in files if (found := pattern.search(path.read_text("utf-8")))}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.language)
@pytest.mark.parametrize("name", [name for name in library() if name.endswith("attention")])
def test_attention_never_holds_its_scores(name, target):
    spec = library()[name]
    case = spec.cases[0]
    plan = plan_for(elaborate(spec, variant_of(spec, case)), target)
    keys = 2**15
    for queries in (1, 64, keys):
        sizes = case.sizes | dict.fromkeys(spec.dynamic, keys) | {"B": 1, "L": queries, "SLOTS": keys // 16}
        values = scalar_values(spec, sizes) | {f"{tensor}.offset": 0 for tensor in plan.program.tensors}
        held = sum(plan.scratch_bytes(plan.launches(values), values).values())
        scores = 4 * queries * keys * host.evaluate(spec.parameters["q"].shape[2], values)
        assert held <= min(scores // 3, 2**27)
