"""A number keeps its value on its way: large literals, functions of f64, and `%` and `//` of floats."""

import math

import numpy as np
import pytest
from calls import call, ints
from support import F32, parse_text

import deg

BIG = 3_000_000_000
WAYS = {
    "x[n] / BIG": 2,
    "over(x[n], 3000000000)": 2,
    "over(x[n])": 2,
    "x[n] / same(BIG)": 2,
    "x[n] / LOCAL": 2,
    "x[n] / defined[n]": 2,
    "x[n] / first(defined[:])": 2,
    "x[n] * MINUS": -6e9 * BIG,
    "x[n] + abs(MINUS)": 9e9,
    "x[n] + (+BIG if n == 0 else 1)": 9e9,
    "x[n] / HUGE": 0.5,
    "x[n] / (2 * BIG - HUGE + 1)": -1,
    "0x9E3779B9 * (n + 2)": 2 * 0x9E3779B9 - 2**32,
    "BIG / (n + 2)": 1.5e9,
    "BIG ** LESS": 1 / BIG,
    "BIG": BIG,
    "f32(BIG)": BIG,
    "sqrt(BIG)": BIG**0.5,
    "min(x[n], BIG)": BIG,
    "x[n] / 2 > BIG - 1e9": 1,
    "x[n] / 4 < BIG": 1,
    "mean(BIG for k in 3)": BIG,
    "attend({BIG: BIG}, {0: 1})": BIG,
    "scale": BIG,
    "absent[n]": BIG,
    "s[n]": 2 * BIG,
}


def test_a_large_literal_has_its_value_among_floats(backend, load):
    choice = " else ".join(f"f32({text}) if row == {row}" for row, text in enumerate(WAYS))
    kernel = load(f"""
        BIG = {BIG}
        MINUS = -BIG
        HUGE = 12000000000
        LESS = -1

        def over(a, b=BIG):
            return a / b

        def same(a):
            again = a
            return again

        def first(row):
            return row[0]

        @kernel
        def f(
            x: f32[N], scale: f32 = BIG, absent: T[N] = BIG, word: i32 = BIG, *,
            y: out(f32[{len(WAYS)}, N]), stored: out(f32[N]), bits: out(i32[3]),
        ):
            LOCAL = BIG
            defined[n] = BIG
            s: state(f32[N])
            s[n] = BIG
            s[n] += BIG
            y[row, n] = {choice} else 0
            stored[n] = defined[n]
            bits[i] = word if i == 0 else BIG if i == 1 else same(BIG) ^ i32(x[0] < 0)
    """).f
    y, stored, bits = call(kernel, backend, np.array([6e9], F32))
    assert dict(zip(WAYS, y[:, 0], strict=True)) == pytest.approx(WAYS, rel=1e-6, abs=0)
    assert (stored.tolist(), bits.tolist()) == ([BIG], [BIG - 2**32] * 3)


def test_a_large_literal_in_a_case():
    (case,) = parse_text(f"""
        @kernel
        @case(x=[{BIG}], scale={BIG}, word={BIG})
        def f(x: f32[N], scale: f32, word: i32, *, y: out(f32[N])):
            y[n] = x[n] * scale + word
    """)["f"].cases
    assert (case.tensors, case.scalars) == ({"x": [BIG]}, {"scale": BIG, "word": BIG - 2**32})


def in_f64(load, backend, formulas, a, b):
    """Each formula of `u` and `v`, which are `a[n]` and `b[n]` as f64. Its digits come back in three f32 parts."""
    choice = " else ".join(f"({text}) if row == {row}" for row, text in enumerate(formulas))
    kernel = load(f"""
        @kernel
        def f(a: f32[N], b: f32[N], *, {", ".join(f"y{part}: out(f32[{len(formulas)}, N])" for part in range(3))}):
            def formula(row, u, v):
                return {choice} else 0
            whole[row, n] = formula(row, f64(a[n]), f64(b[n]))
            rest[row, n] = whole[row, n] - f32(whole[row, n])
            y0[row, n] = whole[row, n]
            y1[row, n] = rest[row, n]
            y2[row, n] = rest[row, n] - f32(rest[row, n])
    """).f
    if backend == "webgpu":
        with pytest.raises(deg.UnsupportedError, match="WebGPU has no f64"):
            call(kernel, backend, a, b)
        return []
    return list(zip(formulas, sum(part.astype(float) for part in call(kernel, backend, a, b)), strict=True))


def test_functions_of_f64_have_its_digits(backend, load):
    rules = {
        **{f"{name}(u)": lambda u, v, name=name: getattr(math, name)(u) for name in ("exp", "exp2", "tanh", "erf")},
        "sigmoid(u)": lambda u, v: 1 / (1 + math.exp(-u)),
        "silu(u)": lambda u, v: u / (1 + math.exp(-u)),
        "log(v)": lambda u, v: math.log(v),
        "log2(v)": lambda u, v: math.log2(v),
        "rsqrt(v)": lambda u, v: v**-0.5,
        "v ** 1.25": lambda u, v: v**1.25,
        "(-2.5) ** floor(u)": lambda u, v: (-2.5) ** math.floor(u),
        "sin(u * v)": lambda u, v: math.sin(u * v),
        "cos(u * v)": lambda u, v: math.cos(u * v),
        "log(exp(u * 16 - 200))": lambda u, v: u * 16 - 200,
        "f64(i32(v * 256 + 16777216))": lambda u, v: int(v * 256 + 16777216),
    }
    sizes = np.concatenate([np.geomspace(1e-9, 30, 40), np.linspace(0.3, 6.5, 40)])
    a = np.concatenate([sizes, -sizes]).astype(F32)
    b = np.concatenate([np.geomspace(1e-12, 3e6, 140), 1 + np.linspace(-1e-5, 1e-5, 20)]).astype(F32)
    for text, got in in_f64(load, backend, rules, a, b):
        want = [rules[text](u, v) for u, v in zip(a.tolist(), b.tolist(), strict=True)]
        np.testing.assert_allclose(got, want, rtol=2e-14 if "**" in text else 2e-15, err_msg=text)


@pytest.mark.parametrize("backend", ["reference", "triton", "vulkan"])
def test_functions_of_f64_at_their_limits(backend, load):
    kernel = load("""
        @kernel
        def f(x: f32[N], *, a: out(f32[N]), b: out(f32[N]), c: out(f32[N]), d: out(f32[N]), e: out(f32[N])):
            a[n] = exp(f64(x[n]))
            b[n] = tanh(f64(x[n]))
            c[n] = erf(f64(x[n]))
            d[n] = sigmoid(f64(x[n]))
            e[n] = log(f64(x[n] > 0))
    """).f
    got = call(kernel, backend, np.array([-math.inf, -1e30, 0, 1e30], F32))
    want = [[0, 0, 1, math.inf], [-1, -1, 0, 1], [-1, -1, 0, 1], [0, 0, 0.5, 1], [-math.inf] * 3 + [0]]
    assert np.array(got).tolist() == want


@pytest.mark.parametrize("backend", ["reference", "triton", "vulkan"])
def test_attend_in_f64(backend, load):
    kernel = load("""
        @kernel(batch=B)
        def f(s: f32[B, N], base: f32, *, y: out(f32[B])):
            y[b] = attend({f64(s[b, n]): f64(s[b, n]) + 16777216 for n in N}, base=base) - 16777216
    """).f
    s = np.random.default_rng(0).random((3, 21), F32)
    weights = 3.0 ** s.astype(float)
    np.testing.assert_allclose(call(kernel, backend, s, 3), (weights * s).sum(1) / weights.sum(1), rtol=2e-7)


def operands_of_a_remainder():
    """Near multiples, where a rounded quotient is one too many, and quotients of every size."""
    generator = np.random.default_rng(0)
    b = (generator.random(600) + 1) * 2.0 ** generator.integers(-90, 20, 600)
    a = b.astype(F32) * np.concatenate(
        [generator.integers(0, 2**24, 300) >> np.arange(300) % 24, 2.0 ** np.linspace(-9, 100, 300)]
    )
    a, b = (one * generator.choice([-1, 1], 600) for one in (a, b))
    chosen = [(1e8, 7), (1, 0.1), (6, 0.2), (-6, 3), (0, -3), (3e38, 3e-30), (-1e-20, 5), (5, 5), (16777215, 1)]
    return np.concatenate([np.stack([a, b], 1), chosen]).astype(F32).T.copy()


def test_remainders_and_floored_quotients_are_pythons(backend, load):
    kernel = load("""
        @kernel
        def f(a: f32[N], b: f32[N], c: f32, d: f32, *, rest: out(f32[4, N]), count: out(f32[N])):
            rest[i, n] = a[n] % b[n] if i == 0 else a[n] % -4 if i == 1 else a[n] % 0.1 if i == 2 else c % d
            count[n] = a[n] // b[n]
    """).f
    a, b = operands_of_a_remainder()
    rest, count = call(kernel, backend, a, b, 1e8, 7)
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    want = [[u % v, u % -4, u % float(F32.type(0.1)), 2] for u, v in pairs]
    np.testing.assert_array_equal(rest.T, np.array(want, F32))
    want = np.array([u // v for u, v in pairs])
    small, finite = np.abs(want) < 2**21, np.abs(want) < 3e38
    np.testing.assert_array_equal(count[small], want[small])
    np.testing.assert_allclose(count[finite], want[finite], rtol=3e-7)


def test_remainders_in_f64(backend, load):
    rules = {
        "(u * 1.1) % (v * 0.7) / v": lambda u, v: (u * 1.1) % (v * 0.7) / v,
        "min(abs((u * 1.1) // (v * 0.7)), 1e15)": lambda u, v: min(abs((u * 1.1) // (v * 0.7)), 1e15),
    }
    a, b = operands_of_a_remainder()
    for text, got in in_f64(load, backend, rules, a, b):
        want = [rules[text](u, v) for u, v in zip(a.tolist(), b.tolist(), strict=True)]
        np.testing.assert_allclose(got, want, rtol=5e-16, err_msg=text)


def test_a_floored_quotient_in_a_shape(backend, load):
    kernel = load("""
        @kernel(dynamic=[N])
        def f(x: i32[N], step: f32, *, y: out(i32[i32(N // step)])):
            y[j] = x[i32(j * step)]
    """).f
    assert call(kernel, backend, ints(*range(10, 19)), 2.5).tolist() == [10, 12, 15]


def test_a_floored_quotient_is_one_number_in_a_shape_and_in_the_body(backend, load):
    kernel = load("""
        @kernel(dynamic=[N])
        def f(x: i32[N], step: f32, *, y: out(i32[i32(N * 0.7 // step)])):
            y[j] = i32(N * 0.7 // step)
    """).f
    for count in (10, 30, 90):
        y = call(kernel, backend, ints(*range(count)), 7)
        assert y.tolist() == [len(y)] * len(y)
        assert count // 10 - len(y) in (0, 1)
