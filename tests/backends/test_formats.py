"""Any format gives its values in any kernel, on every backend, and a row keeps its bits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from packed_samples import GGUF, OWN, format_of, sample
from support import BF16, F16, F32

import deg
from deg.checking import TOLERANCES, compare

KERNELS = """
    @kernel(dynamic=[K])
    def values(w: W[N, K], *, y: out(f32[N, K])):
        y[n, k] = w[n, k]

    @kernel
    def shifted(w: f16[N, K], at: i32[2], *, y: out(f32[N, K])):
        y[n, k] = w[n + at[0], k + at[1]]

    @kernel
    def doubled(w: W[*R], *, y: out(f32[*R])):
        y[r] = 2 * w[r]

    @kernel(batch=M)
    def product(x: T[M, K], w: W[N, K], *, y: out(f32[M, N])):
        y[m, n] = sum(x[m, k] * w[n, k] for k in K)

    @kernel(batch=M, typical={M: 1})
    def product_small(x: T[M, K], w: W[N, K], *, y: out(f32[M, N])):
        y[m, n] = sum(x[m, k] * w[n, k] for k in K)

    @kernel(batch=M)
    def across(x: T[M, K], w: W[K, N], *, y: out(f32[M, N])):
        y[m, n] = sum(x[m, k] * w[k, n] for k in K)

    @kernel(batch=S)
    def experts(x: T[S, K], w: W[E, N, K], expert: i32[S], *, y: out(T[S, N])):
        y[s, n] = sum(x[s, k] * T(w[expert[s], n, k]) for k in K)

    @kernel(batch=B, dynamic=[N])
    def cached(q: T[B, H, D], k: C[B, N, D], v: C[B, N, D], *, o: out(T[B, H, D])):
        o[b, h, e] = attend({sum(q[b, h, d] * k[b, n, d] for d in D): v[b, n, e] for n in N})
"""
EVERY = [*GGUF, *OWN]
NAMES = {F32: "f32", F16: "f16", BF16: "bf16"}


def normal(dtype, *shape):
    return (np.random.default_rng(1).standard_normal(shape) + 0.25).astype(dtype)


def assert_close(got, want, dtype):
    compare(got.astype(np.float64), want.astype(np.float64), TOLERANCES[NAMES[dtype]])


@pytest.mark.parametrize("name", EVERY)
def test_values_are_exact(name, load, backend):
    """One block is too short for some formats' planes, and seventeen end inside a word."""
    for blocks in (1, 17) if format_of(name).values < 256 else (3,):
        w, want = sample(name, 5, blocks * format_of(name).values)
        got = load(KERNELS).values(w, backend=backend)
        if name in GGUF:
            assert_array_equal(got, want)
        else:
            assert_allclose(got, want, rtol=2e-7)


@pytest.mark.parametrize("name", EVERY)
def test_the_layout_takes_at_most_a_tenth_more(name):
    format = format_of(name)
    for blocks in (*range(1, 20), 128):
        w = deg.packed(np.zeros((3, blocks * format.block_bytes), np.uint8), format)
        assert w.shape == (3, blocks * format.values)
        assert w.nbytes == w.data.nbytes <= 1.1 * 3 * blocks * format.block_bytes
    assert bool(w.packing.starts) == (name not in ("ternary", "palette"))


@pytest.mark.parametrize("name", ["q4_1", "palette"])
def test_values_are_rounded_to_their_type_and_zero_out_of_range(name, load, backend):
    w, want = sample(name, 4, 128)
    padded = np.pad(want.astype(F16), [(2, 2), (40, 40)])
    for rows, columns in ((1, -33), (-2, 5)):
        got = load(KERNELS).shifted(w, [rows, columns], backend=backend)
        assert_array_equal(got, padded[2 + rows : 6 + rows, 40 + columns : 168 + columns])


def test_leading_axes_can_be_sliced_and_flattened(load, backend):
    w, want = sample("q5_0", 4, 6, 256)
    on_device = deg.device(backend).array(w)
    for key in (1, np.s_[::2, 3], np.s_[2, 1:5, :], np.s_[:, -1, ...]):
        assert on_device[key].shape == want[key].shape
        assert_array_equal(load(KERNELS).values(on_device[key]).numpy(), want[key])
    assert_array_equal(load(KERNELS).doubled(w[:2], backend=backend), 2 * want[:2])


@pytest.mark.parametrize("name", EVERY)
def test_products(name, load, compiled_backend):
    dtype = (BF16, F16)[EVERY.index(name) % 2]
    kernel = load(KERNELS)["product_small" if EVERY.index(name) % 4 < 2 else "product"]
    depth = np.lcm(format_of(name).values, 64) * (1 if name.endswith(("k", "xs")) else 3)
    (w, values), x = sample(name, 70, depth), normal(dtype, 3, depth)
    assert_close(kernel(x, w, backend=compiled_backend), x.astype(float) @ values.T, dtype)


@pytest.mark.parametrize(("kernel", "name"), [("product", "q4_k"), ("product_small", "q8_0")])
def test_a_row_keeps_its_bits(kernel, name, load, compiled_backend):
    (w, _), x = sample(name, 24, 512), normal(BF16, 40, 512)
    whole = load(KERNELS)[kernel](x, w, backend=compiled_backend)
    for count in (1, 3):
        assert_array_equal(load(KERNELS)[kernel](x[-count:], w, backend=compiled_backend), whole[-count:])


def test_a_split_sum_has_the_same_bits_within_a_workgroup_and_in_two_passes(load):
    (w, values), x = sample("q4_k", 24, 2048), normal(F16, 6, 2048)
    whole = load(KERNELS).product_small(x, w, backend="triton")
    assert_close(whole, x.astype(float) @ values.T, F16)
    for count in (1, 3):
        assert_array_equal(load(KERNELS).product_small(x[-count:], w, backend="triton"), whole[-count:])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["product", "product_small"])
@pytest.mark.parametrize("name", EVERY)
def test_a_row_keeps_its_bits_at_real_sizes(kernel, name, load, compiled_backend):
    dtype, depth = (BF16, F16)[EVERY.index(name) % 2], np.lcm(format_of(name).values, 2048)
    (w, values), x = sample(name, 2112, depth), normal(dtype, 1100, depth)
    w, run = deg.device(compiled_backend).array(w), load(KERNELS)[kernel]
    whole = run(x, w).numpy()
    assert_close(whole, x.astype(np.float32) @ values.T, dtype)
    for count in (1, 3, 17, 60, 130):
        assert_array_equal(run(x[-count:], w).numpy(), whole[-count:])


def test_the_librarys_kernels(backend):
    (w, a), (up, b), x = sample("q4_0", 40, 256), sample("q6_k", 40, 256, seed=1), normal(F32, 5, 256)
    assert_close(deg.ops.linear(x, w, backend=backend), x @ a.T, F32)
    assert_array_equal(deg.ops.embedding(up, [7, -1, 39], backend=backend), [b[7], 0 * b[0], b[39]])
    x = (x / 16).astype(F16)
    gate = x.astype(float) @ a.T
    want = gate / (1 + np.exp(-gate)) * (x.astype(float) @ b.T)
    assert_close(deg.ops.swiglu(x, w, up, backend=backend), want, F16)


def test_kernels_of_other_forms(load, backend):
    mine, x = load(KERNELS), normal(F16, 3, 128)
    w, values = sample("q4_1", 128, 64)
    assert_close(mine.across(x, w, backend=backend), x.astype(float) @ values, F16)
    w, values = sample("iq4_nl", 4, 9, 128)
    want = np.einsum("sk,snk->sn", x.astype(float), values[[3, 0, 0]]) * [[1], [1], [0]]
    assert_close(mine.experts(x, w, [3, 0, 4], backend=backend), want, F16)
    (k, keys), (v, values), q = sample("q8_0", 2, 70, 128), sample("q4_0", 2, 70, 128), normal(F16, 2, 4, 128) / 8
    weights = np.exp(q.astype(float) @ keys.swapaxes(1, 2))
    assert_close(mine.cached(q, k, v, backend=backend), weights / weights.sum(2, keepdims=True) @ values, F16)
