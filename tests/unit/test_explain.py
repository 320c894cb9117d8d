"""`--explain` names the line that makes a kernel slow, and the change that it advises does mend that."""

import re
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import SPECS

import deg
from deg.commands import common
from deg.commands.compile import compile_specs

PRODUCT = """\
@kernel(batch=M)
@case(M=2, N=64, K=64, T=f16)
def slow(x: T[M, K], w: T[N, K], u: T[N, K], s: f32[K], end: i32[M], a: i8[M, K], b: i8[N, K], *, y: out(T[M, N])):
    norm[m] = sum(x[m, k] for k in K)
    y[m, n] = norm[m] + {}
"""
ATTENTION = """\
@kernel(batch=B, dynamic=[L])
@case(B=1, L=4, D=32, T=f16)
def slow(q: T[B, L, D], k: T[B, L, D], v: T[B, L, D], length: i32[B], *, o: out(T[B, L, D])):
    score[b, l, n] = sum(q[b, l, d] * k[b, n, d] for d in D)
    o[b, l, e] = {}
"""
RECURRENCE = """\
@kernel(batch=B, dynamic=[L{}])
@case(B=1, L=4, K=16, V=16)
def slow(x: f32[B, L, K], *, y: out(f32[B, L, V]), last: out(f32[B, K, V])):
    s: state(f32[B, K, V])
    for t in L:
        s[b, k, v] = s[b, k, v] * 0.5 + x[b, t, k]
        y[b, t, v] = sum(s[b, k, v] for k in K)
    last[b, k, v] = s[b, k, v]
"""
NORM = """\
@kernel(batch=R{})
@case(R=2, C=64)
def slow(x: f32[R, C], *, y: out(f32[R, C])):
    y[r, c] = x[r, c] / sum(x[r, j] for j in C)
"""
POOL = """\
@kernel(batch=B, dynamic=[N]{})
@case(N=4, D=8, slot=[2, 0])
def slow(pool: inout(f32[N, D]), slot: i32[B]):
    old[b, d] = pool[slot[b], d]
    pool[slot[b], d] = old[b, d] + 1
"""
HELPER = """\
def dot(a, b):
    return {}

@kernel(batch=M)
@case(M=2, N=64, K=64)
def slow(x: f16[M, K], w: f16[N, K], *, y: out(f16[M, N])):
    y[m, n] = dot(x[m, :], w[n, :])
"""
PLAIN = "sum(x[m, k] * w[n, k] for k in K)"
MASKED = "sum((x[m, k] if k < end[m] else 0) * w[n, k] for k in K)"
CAUSAL = "attend({score[b, l, n]: v[b, n, e] for n in range(0, l + 1)})"

# The spec, its slow part, the line, some words of the cause and of the mend, and the part as the mend would have it.
SLOW = {
    "range": (PRODUCT, "sum(x[m, k] * w[n, k] for k in range(0, end[m]))", 5, "range differs.*mask one factor", MASKED),
    "filter": (PRODUCT, "sum(x[m, k] * w[n, k] for k in K if k < end[m])", 5, "whole term.*one factor", MASKED),
    "two products": (
        PRODUCT, "sum(x[m, k] * w[n, k] + x[m, k] * u[n, k] for k in K)", 5, "term is a sum.*of its own",
        f"{PLAIN} + sum(x[m, k] * u[n, k] for k in K)",
    ),
    "distance": (
        PRODUCT, "sum((x[m, k] - w[n, k]) ** 2 for k in K)", 5, "reads `w` and `x` depends on both `m` and `n`.*Expand",
        f"sum(x[m, k] ** 2 for k in K) - 2 * {PLAIN} + sum(w[n, k] ** 2 for k in K)",
    ),
    "integers": (
        PRODUCT, "sum(a[m, k] * b[n, k] for k in K)", 5, r"of integers.*f16\(a\)",
        "sum(f16(a[m, k]) * f16(b[n, k]) for k in K)",
    ),
    "f64": (PRODUCT, "sum(f64(x[m, k]) * w[n, k] for k in K)", 5, "in f64.*f32", PLAIN),
    "unrounded": (
        PRODUCT, "sum(x[m, k] * s[k] * w[n, k] for k in K)", 5, r"factor from `s` and `x` would lose.*T\(\.\.\.\)",
        "sum(T(x[m, k] * s[k]) * w[n, k] for k in K)",
    ),
    "two halves": (PRODUCT, "sum(x[m, k] * bf16(w[n, k]) for k in K)", 5, "f16 and the other bf16", PLAIN),
    "helper": (
        HELPER, "sum(a[j] * 0.3 * b[j] * a[j] for j in range(0, len(a)))", 2, "factor from `x`",
        "0.3 * sum(f16(a[j] * a[j]) * b[j] for j in range(0, len(a)))",
    ),
    "softmax": (
        ATTENTION, "sum(exp(score[b, l, n]) * v[b, n, e] for n in L) / sum(exp(score[b, l, n]) for n in L)", 5,
        "scores pass through memory.*attend", "attend({score[b, l, n]: v[b, n, e] for n in L})",
    ),
    "mask": (ATTENTION, "attend({score[b, l, n]: v[b, n, e] for n in L if n <= l})", 5, "all visited.*range", CAUSAL),
    "values": (
        ATTENTION, CAUSAL.replace("v[b, n, e]", "silu(v[b, n, e])"), 5, "the values from `v`",
        CAUSAL.replace("v[b, n, e]", "T(silu(v[b, n, e]))"),
    ),
    "bound": (
        ATTENTION, CAUSAL.replace("l + 1", "length[b]"), 5, r"no proved bound.*min\(",
        CAUSAL.replace("l + 1", "min(length[b], L)"),
    ),
    "state": (RECURRENCE, ", K", 5, "state in memory.*out of `dynamic`", ""),
    "width": (NORM, ", dynamic=[C]", 1, "length C is read once for each.*out of `dynamic`", ""),
    "pool": (POOL, "", 4, "`pool` is copied first.*distinct", ", distinct=[slot]"),
}  # fmt: skip


@pytest.fixture
def explain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags):
        common.defined_in.cache_clear()
        Path("a.deg").write_text(textwrap.dedent(text))
        result = CliRunner().invoke(compile_specs, ["a.deg", "--explain", "-j1", *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.mark.parametrize(("spec", "slow", "line", "words", "mended"), SLOW.values(), ids=SLOW)
def test_the_line_is_named_and_the_mend_works(explain, spec, slow, line, words, mended):
    before, after = (explain(spec.replace("{}", part), "-t", "sm_80") for part in (slow, mended))
    (finding,) = re.findall(r"slow: .*\n.*\n.*\n.*", before)
    assert finding.startswith(f"slow: a.deg:{line}:") and re.search(words, finding, re.S)
    assert slow.strip(", ")[5:25] in finding.splitlines()[1]
    assert "slow: " not in after and "no line of the spec is known" in after
    assert ("matrix units: both factors" in after) == (spec in (PRODUCT, HELPER, ATTENTION))


def test_the_answer_follows_the_target(explain):
    integers, unrounded = (PRODUCT.format(SLOW[name][1]) for name in ("integers", "unrounded"))
    assert "slow: " not in explain(integers, "-t", "sm_90")
    assert "slow: " not in explain(unrounded, "-t", "portable", "-b", "wgsl")  # rounding would gain nothing


def test_each_pass_names_its_lines(explain):
    text = explain(PRODUCT.format(PLAIN), "-t", "sm_90")
    assert text.startswith("slow K=64 N=64 T=f16 for triton on sm_90")
    assert re.search(r"the rows schedule, writing norm\S*, for line 4\n", text)
    assert "the contract schedule, writing y, for line 5\n" in text and "`typical={M: 4}`" in text
    assert not Path("generated").exists()


def test_with_no_target_it_is_for_the_device_present(explain):
    text, name = explain(NORM.format(""), "-b", "glsl"), deg.device("vulkan").target.name
    assert f"for glsl on {name}\n" in text and "The files are portable" in text
    assert '"target"' not in Path("generated/glsl/manifest.json").read_text()
    assert "on any device\n" in explain(NORM.format(""), "-b", "glsl", "-t", "portable")
    best = next(one for one in deg.devices() if one != "reference")
    assert f" on {deg.device(best).target.name}\n" in explain(NORM.format(""))


def test_the_librarys_fast_kernels_get_no_advice(explain):
    names = ["linear", "linear_small", "swiglu", "rms_norm", "paged_attention", "fork_delta_rule", "token_logprobs"]
    flags = [str(SPECS), "-t", "sm_90", "--set", "T=bf16", *(f"-k{name}" for name in names)]
    text = explain(NORM.format(""), *flags)
    assert "slow: " not in text and text.count("no line of the spec") >= len(names)
