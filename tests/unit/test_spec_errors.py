"""Mistakes in specs: the full text of each error, the limits, and text that has been damaged at random."""

import contextlib
import random
import re
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, SPECS, calls_in, load_text, parse_text

import deg
from deg import SpecError
from deg.backends.code import plan_for, shader_for, triton_for
from deg.compiler.errors import UnsupportedError
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.front.parser import load_specs
from deg.compiler.ir.expr import walk
from deg.compiler.ir.program import Variant, stores_in
from deg.compiler.target import Target

PINNED = [
    entry.split("\n-----\n")
    for entry in Path(__file__).with_name("spec_errors.txt").read_text("utf-8").split("=====\n")
]
"""Each is a spec, its error, and the change that following the hint makes."""
HEAD = "@kernel\ndef f(x: f32[N], *, y: out(f32[N])):\n"


def error_of(text):
    with pytest.raises(SpecError) as caught:
        parse_text(text)
    return str(caught.value)


@pytest.mark.parametrize(("text", "message", "mend"), PINNED, ids=[entry[1].split("\n")[0][9:] for entry in PINNED])
def test_the_text_of_an_error_and_that_its_hint_mends_the_spec(text, message, mend):
    assert error_of(text) == message
    old, new = mend.removesuffix("\n").replace("\\n", "\n").split(" ==> ")
    if meant := re.search(r"Did you mean `(\w+)`", message):
        assert meant[1] in re.findall(r"\w+", new)
    assert vars(load_text(text.replace(old, new, 1)))  # its kernels and formats


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_byte_order_marks_line_endings_tabs_and_accents(mark, ending, tmp_path):
    path = tmp_path / "größe.deg"
    lines = ["# é\f", "@kernel", "def f(größe: f32[N], *, µ: out(f32[N])):", "\tµ[n] = größe[n] * größe[n]", ""]
    path.write_bytes((mark + ending.join(lines)).encode())
    assert list(load_specs([path])["f"].parameters) == ["größe", "μ"]
    path.write_bytes(path.read_bytes().replace("* größe".encode(), "* gröse".encode()))
    with pytest.raises(SpecError) as caught:
        load_specs([path])
    assert str(caught.value).split("\n") == [
        f"{path}:4:20: `gröse` is not defined",
        "     µ[n] = größe[n] * gröse[n]",
        "                       ^^^^^",
        "Did you mean `größe`?",
    ]


@pytest.mark.parametrize(("mark", "ending"), [("\ufeff", "\r\n"), ("", "\r")])
def test_a_format_with_a_byte_order_mark_tabs_and_accents(mark, ending, tmp_path):
    text = "# é\n@format(values=4)\ndef größe(maß: f16, µ: i8[4], í):\n\treturn maß * µ[í]\n"
    (tmp_path / "a.deg").write_bytes((mark + text.replace("\n", ending)).encode())
    w = deg.packed(np.uint8([[0, 0x38, 1, 2, 3, 255]]), deg.load(tmp_path).größe)
    assert w.format == load_text(text.replace("\t", "    ")).größe
    assert deg.ops.embedding(w, [0], backend="vulkan").tolist() == [[0.5, 1, 1.5, -0.5]]


def test_a_block_past_the_limit_is_refused_at_the_field_that_passes_it():
    fields = lines("a{i}: u8[4000], ", 5000)
    assert "8,000 bytes with `a1`" in error_of(f"@format(values=1)\ndef f({fields}i):\n    return a0[i]")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"@kernel\n# gr\xf6\xdfe\n", ":2:1: the file is not UTF-8 text"),
        (HEAD.encode("utf-16"), ":1:1: the file is not UTF-8 text"),
        (b"@kernel\n\0", ":2:1: this is not text"),
        (b"", ":1:1: the file holds no kernel"),
        (b"#" * (2**20 + 1), ":1:1: the file is larger than 1 MiB"),
    ],
    ids=["latin-1", "utf-16", "nul", "empty", "huge"],
)
def test_files_that_are_not_specs(contents, message, tmp_path):
    (tmp_path / "a.deg").write_bytes(contents)
    with pytest.raises(SpecError, match=re.escape(f"a.deg{message}")):
        load_specs([tmp_path])


def test_missing_files_and_kernels_in_two_files(tmp_path):
    with pytest.raises(SpecError, match=r"holds no \.deg file"):
        load_specs([tmp_path])
    with pytest.raises(SpecError, match=r"a\.deg: cannot be read"):
        load_specs([tmp_path / "a.deg"])
    for name in ("a.deg", "b.deg"):
        (tmp_path / name).write_text(f"{HEAD}    y[n] = x[n]\n")
    with pytest.raises(SpecError, match=r"b\.deg:2:1: `f` is also a kernel of .*a\.deg"):
        load_specs([tmp_path])


@pytest.mark.parametrize(
    "name", ["a" * 5000, "a/" * 5000, "a\0.deg", "\ud800.deg", "loop"], ids=lambda name: ascii(name[:4])
)
def test_a_path_that_the_system_refuses(name, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(SpecError, match="cannot be read: ") as caught:
        deg.load(tmp_path / name)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 500


def test_a_spec_is_never_executed(tmp_path):
    call = f"open({str(tmp_path / 'made')!r}, 'w')"
    for text in (
        call,
        f"A = {call}",
        f"@{call}\n{HEAD} y[n] = 0",
        f"{HEAD} y[n] = {call}",
        HEAD.replace("f32[N]", call) + " y[n] = 0",
    ):
        error_of(text)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("nest", ["abs({})", "({} + 1) * 2 if N else 0", "-{}", "x[i32({})]", "1 ** {}"])
@pytest.mark.parametrize("depth", [201, 5000])
def test_nesting_is_limited(nest, depth):
    before, after = nest.split("{}")
    assert "nests more than 200 levels" in error_of(f"{HEAD}    y[n] = {before * depth}x[n]{after * depth}")


def test_deep_and_long_expressions_within_the_limits():
    assert parse_text(f"{HEAD}    y[n] = {'abs(' * 190}x[n]{')' * 190}")
    assert parse_text(f"{HEAD}    y[n] = {' + '.join(['x[n]'] * 1000)}")


def test_inlining_is_limited():
    doubling = "".join(f"def h{level + 1}(a):\n    return h{level}(a + 1) * h{level}(2 * a)\n" for level in range(60))
    assert "more than 100,000 nodes" in error_of(f"def h0(a):\n    return a\n{doubling}{HEAD}    y[n] = h60(x[n])")
    doubling = "".join(f"    d{level + 1}[n] = d{level}[2 * n] + d{level}[2 * n + 1]\n" for level in range(60))
    assert "more than 100,000 nodes" in error_of(f"{HEAD}    d0[n] = x[n % N]\n{doubling}    y[n] = d60[n]")
    chain = "".join(f"def h{level + 1}(a):\n    return h{level}(a)\n" for level in range(300))
    assert "helpers nest more than 200" in error_of(f"def h0(a):\n    return a\n{chain}{HEAD}    y[n] = h300(x[n])")


def generated_code(spec, variant):
    program = elaborate(spec, variant)
    for target, render in ((Target("triton"), triton_for), (Target("wgsl"), shader_for)):
        plan = plan_for(program, target)
        yield from (render(kernel, plan).source for kernel in plan.kernels)


def lines(pattern, count):
    return "".join(pattern.format(i=i, j=i + 1) for i in range(count))


GROWING = {
    "definitions": lambda n: (
        HEAD + " d0[n] = x[n]\n" + lines(" d{j}[n] = tanh(d{i}[n]) * d{i}[n]\n", n) + f" y[n] = d{n}[n]"
    ),
    "terms": lambda n: HEAD + " y[n] = " + lines("x[n + {i}] + ", n) + "1",
    "guards": lambda n: HEAD + " y[n] = 0\n" + lines(" d{i}[n] = x[n] + {i}\n if x[n] > {i}:\n  y[n] = d{i}[n]\n", n),
    "reductions": lambda n: HEAD + " y[n] = " + lines("max(x[k] * x[n] + {i} for k in N) + ", n) + "1",
    "updates": lambda n: (
        HEAD + " s: state(f32[N])\n for t in 4:\n" + lines("  s[n] += x[t + {i}]\n", n) + " y[n] = s[n]"
    ),
    "kernels": lambda n: lines(
        "def h{i}(a):\n return a + {i}\n" + HEAD.replace(" f(", " f{i}(") + " y[n] = h{i}(x[n])\n", n
    ),
}


@pytest.mark.parametrize("form", GROWING)
def test_compiling_grows_linearly(form):
    def cost(count):
        """The Python calls made, the nodes held, and the code written."""
        spec, code = None, ""

        def compile_it():
            nonlocal spec, code
            spec = next(iter(parse_text(GROWING[form](count)).values()))
            code = "".join(generated_code(spec, Variant()))

        calls = calls_in(compile_it)
        stores = stores_in(elaborate(spec, Variant()).body)
        return calls, len(list(walk(part for store in stores for part in store.expressions))), len(code)

    cost(2)  # loads the templates
    for small, large in zip(cost(30), cost(120), strict=True):
        assert large < small * 4 * 1.3


WORDS = re.compile(r"\w+|\s+|.")
STRAYS = (
    "0", "-1", "0.5", "1e999", "2**31", "True", "None", "''", "()", "[]", "{}", ":", "...", "*", "**", "=", ",", "é",
    "inf", "f64", "u4", "bool", "dtype", "out", "state", "range", "len", "attend", "lambda: 0", "\n", "\n    ", "\t",
)  # fmt: skip


def damaged(seed):
    """One kernel and its file's helpers, with a few words dropped, replaced or doubled, or lines moved."""
    generator = random.Random(seed)
    paths = sorted([*SPECS.glob("*.deg"), *ROOT.glob("examples/*.deg")])
    path = generator.choice([one for one in paths if "@kernel" in one.read_text("utf-8")])
    blocks = re.sub(r'(?s) *""".*?"""\n|#[^\n]*', "", path.read_text("utf-8")).split("\n\n\n")
    kernel = generator.choice([block for block in blocks if "@kernel" in block])
    words = WORDS.findall("\n".join([*(block for block in blocks if "@kernel" not in block), kernel]))
    for _ in range(generator.choice([1, 1, 2])):
        names = [place for place, word in enumerate(words) if word[-1:].isalnum()]
        place, other = generator.choice(names), words[generator.choice(names)]
        match generator.randrange(7):
            case 0 | 1 | 2:
                words[place] = other
            case 3 | 4:
                words[place] = generator.choice(STRAYS)
            case 5:
                words[generator.randrange(len(words))] = generator.choice(["", *STRAYS])
            case 6:
                rows = "".join(words).split("\n")
                rows.insert(generator.randrange(len(rows)), generator.choice(rows))
                words = WORDS.findall("\n".join(rows))
    return "".join(words)


def is_accepted(text):
    """Raises unless the text compiles to code, or is refused with a place."""
    try:
        specs = parse_text(text)
    except SpecError as error:
        assert re.fullmatch(r"test\.deg:\d+:\d+: .+\n    .*\n +\^+\n.+", str(error)), text
        return False
    for spec in specs.values():
        with contextlib.suppress(UnsupportedError, SpecError):
            assert all(generated_code(spec, variant_of(spec, spec.cases[0]) if spec.cases else Variant()))
    return True


def test_damaged_text_compiles_or_is_a_spec_error():
    accepted = [is_accepted(damaged(seed)) for seed in range(600)]
    assert 20 < sum(accepted) < 300
