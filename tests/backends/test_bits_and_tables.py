"""`bitcast`, constant tables, and the integer types of 16 and 32 bits."""

import textwrap

import numpy as np
import pytest
import torch
from calls import assert_close, assert_same_bits, call
from generated_modules import generated
from support import BF16, F16, F32, has_gpu


def test_bitcast_of_integers(backend, load):
    kernel = load("""
        @kernel
        def views(a: i32[N], *, x: out(f32[N]), h: out(f32[N]), b: out(bf16[N]), n: out(i32[5, N])):
            x[i] = bitcast(f32, a[i])
            h[i] = bitcast(f16, a[i])
            b[i] = bitcast(bf16, a[i] >> 16)
            n[0, i] = bitcast(i8, a[i])
            n[1, i] = bitcast(u16, a[i])
            n[2, i] = bitcast(i16, a[i] >> 8)
            n[3, i] = bitcast(u4, a[i]) + bitcast(u32, a[i])
            n[4, i] = bitcast(f16, 0x4500) + bitcast(u16, f16(1))
    """).views
    a = np.random.default_rng(0).integers(0, 2**32, 300, np.uint32) & 0xBFFFBFFF | 0x01000000  # no NaN
    x, h, b, n = call(kernel, backend, a := a.view(np.int32))
    assert_same_bits(x, a.view(F32))
    assert_same_bits(h, a.astype(np.uint16).view(F16).astype(F32))
    assert_same_bits(b, (a >> 16).astype(np.uint16).view(BF16))
    want = [a.astype(np.int8), a.astype(np.uint16), (a >> 8).astype(np.int16), (a & 15) + a, a * 0 + 5 + 0x3C00]
    assert n.tolist() == [row.tolist() for row in want]


def test_bitcast_of_floats(backend, load):
    kernel = load("""
        @kernel
        def bits(x: f32[N], h: f16[N], *, y: out(i32[5, N])):
            y[0, i] = bitcast(i32, x[i])
            y[1, i] = bitcast(u32, h[i])
            y[2, i] = bitcast(u16, h[i])
            y[3, i] = bitcast(i16, f16(x[i]))
            y[4, i] = bitcast(u16, bf16(x[i]))
    """).bits
    x = np.array([0, -0.0, 1.5, -3.1415, 1e-3, np.inf, -np.inf, 60000], F32)
    h = x.astype(F16)
    want = [x.view("i4"), h.astype(F32).view("i4"), h.view("u2"), h.view("i2"), x.astype(BF16).view("u2")]
    assert call(kernel, backend, x, h).tolist() == [row.tolist() for row in want]


def tables(count):
    """Tables of that many words, floats and bytes, with a kernel that reads each."""
    generator = np.random.default_rng(count)
    words, floats = generator.integers(-(2**31), 2**31, count), generator.standard_normal(count, F32)
    small = generator.integers(-128, 128, (count, 4))
    text = f"""
        WORDS = {words.tolist()}
        FLOATS = {floats.tolist()}
        BYTES = {small.tolist()}

        @kernel
        def read(at: i32[N], one: i32, *, w: out(i32[N]), f: out(f32[N]), b: out(f32[N, 5])):
            w[n] = WORDS[at[n]] ^ WORDS[one]
            f[n] = FLOATS[at[n]]
            b[n, j] = BYTES[at[n], j] + len(BYTES)
    """
    return text, words, floats, small


def check_tables(run, count):
    _, words, floats, small = tables(count)
    at = np.array([*range(-2, count + 2), 2**30, 2**31 - 1, -(2**31)], np.int32)
    inside, place = (at >= 0) & (at < count), np.clip(at, 0, count - 1)
    w, f, b = run(at, count - 1)
    assert w.tolist() == (words[place] * inside ^ words[-1]).tolist()
    assert f.tolist() == (floats[place] * inside).tolist()
    assert b.tolist() == (np.pad(small[place] * inside[:, None], [(0, 0), (0, 1)]) + count).tolist()


@pytest.mark.parametrize("count", [5, 100, 4096])
def test_tables(backend, load, count):
    kernel = load(tables(count)[0]).read
    check_tables(lambda *arguments: call(kernel, backend, *arguments), count)


LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]


def product(count):
    return f"""
    @kernel(batch=M)
    @case(M=40, N=64, K=128)
    def product(x: f16[M, K], w: u8[N, K], *, y: out(f32[M, N])):
        LEVELS = {LEVELS * (count // 16)}
        y[m, n] = sum(x[m, k] * LEVELS[w[n, k] % len(LEVELS)] for k in K)
"""


def test_tables_in_a_generated_module(tmp_path):
    (tmp_path / "tables.deg").write_text(textwrap.dedent(tables(100)[0]))
    read = generated(tmp_path, tmp_path / "tables.deg", "--set", "N=107")["read"]
    place = "cuda" if has_gpu() else "cpu"
    check_tables(lambda at, one: read(torch.tensor(at, device=place), one), 100)


@pytest.mark.parametrize("count", [16, 256])
def test_a_table_in_a_product(backend, load, count):
    generator = np.random.default_rng(0)
    x, w = generator.standard_normal((20, 72)).astype(F16), generator.integers(0, 256, (24, 72), np.uint8)
    got = call(load(product(count)).product, backend, x, w)
    assert_close(got, (x.astype(float) @ np.array(LEVELS * 16)[w].T).astype(F32))


def test_a_table_on_the_host(backend, load):
    kernel = load("""
        WIDTHS = [3, 0x80000005 & 7]

        def pick(table, i):
            return table[i] + [0.25, 0.5][i]

        @kernel
        def spread(mode: i32, scale: f32 = pick(WIDTHS, mode), *, y: out(f32[WIDTHS[mode] + 1])):
            y[n] = scale
    """).spread
    assert [call(kernel, backend, mode).tolist() for mode in (-3, 0, 1, 2)] == [[0], [3.25] * 4, [5.5] * 6, [0]]


def test_integers_of_16_and_32_bits(backend, load):
    kernel = load("""
        @kernel
        def mix(
            a: i16[N], b: u16[N], c: u32[N], x: f32[N], absent: u32[N] = 0xFFFFFFFE, *,
            read: out(i32[3, N]), s: out(i16[N]), u: out(u16[N]), w: out(u32[N]), r: out(u32[N]),
        ):
            read[j, n] = a[n] if j == 0 else b[n] if j == 1 else c[n]
            s[n] = a[n] * 2
            u[n] = b[n] + a[n]
            w[n] = c[n] + absent[n]
            r[n] = x[n]
    """).mix
    a, b = np.array([-32768, -3, 0, 20000, 32767], np.int16), np.array([5, 65535, 0, 40000, 65535], np.uint16)
    c, x = np.array([0, 1, 2**31, 2**32 - 1, 7], np.uint32), np.array([-5, 2.9, 2**31, 3e9, 5e9], F32)
    read, s, u, w, r = call(kernel, backend, a, b, c, x)
    assert read.tolist() == [a.tolist(), b.tolist(), c.view(np.int32).tolist()]
    assert_same_bits(s, np.array([-32768, -6, 0, 32767, 32767], np.int16))
    assert_same_bits(u, np.array([0, 65532, 0, 60000, 65535], np.uint16))
    assert_same_bits(w, c - np.uint32(2))
    assert_same_bits(r, np.array([0, 2, 2**31, 3e9, 2**32 - 1], np.uint32))


@pytest.mark.parametrize("word", ["bitcast", "ceil", "u32", "e4m3"])
def test_a_spec_keeps_its_own_names(load, word):
    kernels = load(f"""
        @kernel
        def dimension(x: f32[{word}], *, y: out(f32[{word}])):
            y[n] = x[n] * {word}

        @kernel
        def leading(x: f32[*{word}, 1], *, y: out(f32[*{word}, 1])):
            y[n, 0] = x[n, 0] * 2

        @kernel
        def index(x: f32[N], *, y: out(f32[N])):
            y[{word}] = x[{word}] * 2

        @kernel
        def scalar(x: f32[N], {word}: f32 = 2, *, y: out(f32[N])):
            y[n] = x[n] * {word}

        @kernel
        def tensor({word}: f32[N], *, y: out(f32[N])):
            y[n] = {word}[n] * 2

        @kernel
        def kind(x: {word}[N], {word}: dtype = f32, *, y: out({word}[N])):
            y[n] = {word}(x[n] * 2)

        @kernel
        def definition(x: f32[N], *, y: out(f32[N])):
            {word}[n] = x[n] * 2
            y[n] = {word}[n]
    """)
    x = np.array([1.25, 3], F32)
    for name in ("dimension", "index", "scalar", "tensor", "kind", "definition"):
        assert getattr(kernels, name)(x, backend="reference").tolist() == [2.5, 6], name
    assert kernels.leading(x[:, None], backend="reference").tolist() == [[2.5], [6]]
    for meaning, use in [(f"{word} = 2", f"x[n] * {word}"), (f"def {word}(a): return a * 2", f"{word}(x[n])")]:
        kernel = load(f"{meaning}\n@kernel\ndef own(x: f32[N], *, y: out(f32[N])):\n    y[n] = {use}").own
        assert kernel(x, backend="reference").tolist() == [2.5, 6]


def test_complement_and_ceiling(backend, load):
    kernel = load("""
        @kernel
        def small(a: i32[N], x: f32[N], *, b: out(i32[N]), y: out(f32[i32(ceil(N / 2)) * 2])):
            b[n] = ~a[n] + ceil(a[n]) * 2 + ~(a[n] > 0)
            y[n] = ceil(x[n])
    """).small
    a, x = np.array([0, -1, 5, 2**24 + 1, -7], np.int32), np.array([-1.5, -0.25, 2, 2.01, 1e20], F32)
    b, y = call(kernel, backend, a, x)
    assert b.tolist() == (~a + a * 2 + ~(a > 0).astype(int)).tolist()
    assert y.tolist() == [*np.ceil(x).tolist(), 0]


def test_log1p_and_expm1_keep_their_digits_near_zero(backend, load):
    double = "f32" if backend == "webgpu" else "f64"
    kernel = load(f"""
        @kernel
        def near(x: f32[N], tiny: f32 = expm1(log1p(N * 1e-20)), *, y: out(f32[4, N])):
            y[0, n] = log1p(x[n])
            y[1, n] = expm1(x[n])
            y[2, n] = log1p(expm1({double}(min(x[n], 20)))) - min(x[n], 20)
            y[3, n] = tiny
    """).near
    sizes = np.concatenate([np.logspace(-30, -1, 30), np.linspace(0.1, 0.99, 90)])
    x = np.concatenate([sizes, -sizes, [0, 1, 3, 9]]).astype(F32)
    y = call(kernel, backend, x)
    np.testing.assert_allclose(y[:2], [np.log1p(x.astype(float)), np.expm1(x.astype(float))], 3e-6)
    assert (np.abs(y[2]) <= np.abs(x) * (1e-13 if double == "f64" else 1e-5)).all()
    np.testing.assert_allclose(y[3], len(x) * 1e-20, 1e-6)
