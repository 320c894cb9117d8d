"""No driver regroups a spec's float arithmetic, and no helper needs `fma` to be fused."""

import dataclasses

import numpy as np
import pytest
from calls import assert_same_bits, call, normal
from support import F32

import deg
from deg.backends.shader import printer

REGROUPABLE = (
    "f32(x + 12582912.0) - 12582912.0",
    "(x + 12582912.0) - 12582912.0",
    "(x + a) - a",
    "a - (a - x)",
    "x + 0.1 + 0.7",
    "x * 0.1 * 0.7",
    "x * (a * b * 0.3)",
    "(x + 1000.0) * 0.3",
    "f32(x * a) + f32(x * b)",
    "f32(x * a) - b",
    "x * a / a",
    "x / 3.0 / a",
    "(-(x + a) if b > 0 else x + a) + a",
    "x if x * 1e-9 + a == a else b",
)


def test_expressions_have_the_bits_of_numpy(load, compiled_backend):
    cases = " else ".join(f"({formula}) if i == {place}" for place, formula in enumerate(REGROUPABLE))
    kernel = load(f"""
        def formula(i, x, a, b):
            return {cases} else 0
        @kernel
        def all_of_them(x: f32[N], a: f32[N], b: f32[N], *, y: out(f32[{len(REGROUPABLE)}, N])):
            {"; ".join(f"y[{place}, n] = formula({place}, x[n], a[n], b[n])" for place in range(len(REGROUPABLE)))}
    """).all_of_them
    x, a, b = (normal(200, seed=seed) * scale for seed, scale in enumerate([3, 100, 1]))
    for formula, got in zip(REGROUPABLE, call(kernel, compiled_backend, x, a, b), strict=True):
        want = [
            eval(formula, {"f32": np.float32}, dict(zip("xab", one, strict=True))) for one in zip(x, a, b, strict=True)
        ]
        assert_same_bits(got, np.array(want, F32), formula)


def test_a_logarithm_or_a_quotient_is_rounded_before_a_sum(load, shader_backend):
    """NVIDIA's driver fused the product that ends `log` into the sum for only some of a thread's elements."""
    kernel = load("""
        @kernel
        def both(x: f32[N], a: f32[N], *, term: out(f32[3, N]), total: out(f32[3, N])):
            term[i, n] = log(x[n]) if i == 0 else sigmoid(x[n]) if i == 1 else 3 / x[n]
            total[0, n] = a[n] - log(x[n]); total[1, n] = a[n] - sigmoid(x[n]); total[2, n] = a[n] - 3 / x[n]
    """).both
    x, a = np.abs(normal(200)) * 9 + 0.1, normal(200, seed=1)
    term, total = kernel(x, a, backend=shader_backend)
    assert total.tobytes() == (a - term).tobytes()


def test_an_epilogue_of_three_factors_in_any_tile(load, shader_backend):
    kernel = load("""
        @kernel(batch=M)
        def scaled(x: f32[M, K], w: f32[N, K], s: f32[N], t: f32[N], *, y: out(f32[M, N])):
            y[m, n] = sum(x[m, k] * w[n, k] for k in K) * (s[n] * t[n] * 0.3)
    """).scaled
    x, rest = normal(300, 32), (normal(64, 32), normal(64), normal(64, seed=1))
    assert_same_bits(call(kernel, shader_backend, x[:1], *rest), call(kernel, shader_backend, x, *rest)[:1])


@pytest.mark.parametrize("dynamic", ["", "(dynamic=[L])"])
def test_kahan_summation(dynamic, load, compiled_backend):
    kernel = load(f"""
        @kernel{dynamic}
        def kahan(x: f32[B, L], *, y: out(f32[B])):
            total: state(f32[B])
            lost: state(f32[B])
            for t in L:
                term[b] = x[b, t] - lost[b]
                new[b] = total[b] + term[b]
                lost[b] = (new[b] - total[b]) - term[b]
                total[b] = new[b]
            y[b] = total[b]
    """).kahan
    assert call(kernel, compiled_backend, np.array([[2.0**24] + [1.0] * 10], F32)).tolist() == [2**24 + 10]


def test_a_rounded_product_in_a_recurrence_is_not_fused(load, compiled_backend):
    kernel = load("""
        @kernel
        def decaying(x: f32[L, D], keep: f32[D], *, y: out(f32[D])):
            s: state(f32[D])
            for t in L:
                s[d] = f32(s[d] * keep[d]) + x[t, d]
            y[d] = s[d]
    """).decaying
    x, keep, want = normal(5, 64), normal(64), np.zeros(64, F32)
    for row in x:
        want = want * keep + row
    assert_same_bits(call(kernel, compiled_backend, x, keep), want)


@pytest.fixture
def at_worst(shader_backend, monkeypatch, tmp_path):
    """A device whose `fma` rounds twice, and whose `/` is two units in the last place off, as both APIs allow."""
    render = printer.render

    def worsened(*arguments):
        shader = render(*arguments)
        head, fence, rest = shader.source.partition("// The first 12 of 24 bits")
        wgsl = shader_backend == "webgpu"
        unfused = "fn unfused(a: f32, b: f32, c: f32) -> f32" if wgsl else "float unfused(float a, float b, float c)"
        inexact = "bitcast<f32>(bitcast<u32>(a / b) + 2u)" if wgsl else "uintBitsToFloat(floatBitsToUint(a / b) + 2u)"
        assert fence
        rest = rest.replace("fma(", "unfused(").replace("deg_fence(a / b)", f"deg_fence({inexact})")
        changed.append(shader.name)
        return dataclasses.replace(shader, source=f"{head}{unfused} {{ return deg_fence(a * b) + c; }}\n{fence}{rest}")

    changed = []
    monkeypatch.setattr("deg.backends.shader.lower.render", worsened)
    monkeypatch.setenv("DEG_CACHE_DIR", str(tmp_path))
    yield deg.device(shader_backend)
    assert changed


def test_division_is_exact_with_no_fused_multiply_add(load, at_worst):
    kernel = load("""
        @kernel
        def quotients(a: f32[N], b: f32[N], *, y: out(f32[N])):
            y[n] = a[n] / b[n]
    """).quotients
    whole, divisors = np.random.default_rng(0).integers(1, 4096, (2, 2000)).astype(F32)
    a, b = np.concatenate([whole * divisors, normal(2000)]), np.concatenate([divisors, normal(2000, seed=1)])
    assert_same_bits(call(kernel, at_worst, a, b), a / b)
    tiny = np.ldexp(np.abs(a) % 1 + 1, np.arange(4000) % 30 - 124).astype(F32)
    np.testing.assert_allclose(call(kernel, at_worst, tiny, np.full(4000, 0.7, F32)), tiny / F32.type(0.7), rtol=1e-6)


def test_large_angles_with_no_fused_multiply_add(load, at_worst):
    kernel = load("""
        @kernel
        def turned(x: f32[N], *, y: out(f32[N]), z: out(f32[N])):
            y[n] = sin(x[n])
            z[n] = cos(x[n])
    """).turned
    x = (normal(600) * np.logspace(0, 6.3, 600)).astype(F32)
    for got, function in zip(call(kernel, at_worst, x), (np.sin, np.cos), strict=True):
        np.testing.assert_allclose(got, function(x.astype(float)), atol=3e-6)
