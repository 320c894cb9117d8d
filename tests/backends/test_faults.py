"""The ways in which GPU kernels go wrong in their arithmetic and at their edges, each with its right result."""

import math

import numpy as np
import pytest
from calls import assert_close, assert_passes, assert_same_bits, call, ints, normal, trial_of
from support import BF16, F16, F32

import deg
from deg import ops

INF = math.inf


def test_a_sum_is_not_held_in_16_bits(backend):
    assert (call(ops.rms_norm, backend, np.full((1, 4096), 20000, F16)) == 1).all()


@pytest.mark.parametrize(("name", "want"), [("rms_norm", 1.46875), ("rms_norm_llama", 1.4765625)])
def test_rounding_is_where_the_spec_puts_it(name, want, backend):
    assert call(ops[name], backend, np.array([2, 3], BF16), np.full(2, 1.25, BF16))[1] == want


def test_eps_is_under_the_root(backend):
    assert call(ops.rms_norm, backend, np.full((2, 96), 1e-4, F32)) == pytest.approx(0.0995037, rel=1e-5)


@pytest.mark.parametrize("name", ["linear", "linear_small"])
def test_f16_rounds_to_nearest_even(name, backend):
    assert call(ops[name], backend, np.array([1, 3 / 2048], F16), np.ones((1, 2), F16)) == [1.001953125]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_value_and_tie_rounds_as_numpy_does(dtype, backend, load):
    narrow = load("""
        @kernel(batch=R)
        def narrow(x: f32[R, C], like: T[1], *, y: out(T[R, C]), z: out(f32[R, C])):
            y[r, c] = x[r, c]
            z[r, c] = T(x[r, c])
    """).narrow
    values = np.arange(0x7C00 if dtype == F16 else 0x7F80, dtype=np.uint16).view(dtype).astype(F32)
    values = values[(values == 0) | (values >= np.finfo(F32).tiny)]  # a GPU may flush what is subnormal in f32
    ties = values[2:] / 2 + values[1:-1] / 2
    x = np.concatenate([values, ties, np.nextafter(ties, F32.type(0)), np.nextafter(ties, F32.type(INF))])
    x = np.concatenate([x, np.array([65519, 65520, 1e-10, 3.4e38, INF], F32)])
    x = np.resize(np.concatenate([x, -x[1:]]), (1024, 256))
    y, z = call(narrow, backend, x, np.zeros(1, dtype))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y.astype(F32), x.astype(dtype).astype(F32))
    np.testing.assert_array_equal(z, y.astype(F32))


@pytest.mark.parametrize("name", ["linear", "linear_small"])
def test_f32_is_not_tf32(name, backend):
    x = np.full((33, 64), 1 + 2**-12, F32)
    assert_same_bits(call(ops[name], backend, x, np.eye(64, dtype=F32)), x)


def test_f32_attention_is_not_tf32(backend):
    v = np.full((1, 1, 1, 16), 1 + 2**-12, F32)
    assert_same_bits(call(ops.attention, backend, v, v, v), v)


def test_activations_reach_their_limits(backend, load):
    limits = load("""
        @kernel
        def limits(x: f32[N], *, a: out(f32[N]), b: out(f32[N]), c: out(f32[N]), d: out(f32[N])):
            a[n] = silu(x[n])
            b[n] = sigmoid(x[n])
            c[n] = tanh(x[n])
            d[n] = erf(x[n])
    """).limits
    got = call(limits, backend, np.array([100, -100, 1e4, -1e4], F32))
    want = [[100, 0, 1e4, 0], [1, 0, 1, 0], [1, -1, 1, -1], [1, -1, 1, -1]]
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("junk", [math.nan, INF])
@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.gpu)], ids=str)
def test_unwritten_slots_change_nothing(dtype, junk, backend):
    q, pool = normal(1, 1, 2, 16, dtype=dtype), np.full((1, 9, 16), junk, dtype)
    cache = np.full((1, 1, 32, 16), junk, dtype)
    cache[:, :, 0] = 1
    assert (call(ops.fork_attention, backend, q, pool, pool, cache, cache, ints(0), ints(0), ints(0)) == 1).all()


def test_keys_behind_the_window_change_nothing(backend):
    q, pool, cache = normal(2, 2, 2, 16), np.full((1, 9, 16), np.nan, F32), np.full((2, 1, 80, 16), np.nan, F32)
    cache[0, :, 8:12], cache[1, :, 68:72] = 1, 1
    got = call(ops.fork_attention, backend, q, pool, pool, cache, cache, ints(10, 70), ints(0, 0), ints(9, 9), window=3)
    assert_close(got, 1)


def test_two_empty_states(backend):
    v, s = np.full((2, 3, 8), np.nan, F32), np.full((2, 3), -INF, F32)
    for got_v, got_s in (
        call(ops.merge_state, backend, v, s, v, s, base=2),
        call(ops.merge_states, backend, np.stack([v, v], 1), np.stack([s, s], 1), base=2),
    ):
        assert (got_v == 0).all()
        assert (got_s == -INF).all()


def test_an_empty_state_leaves_the_other(backend):
    v, s = normal(2, 3, 8), normal(2, 3)
    got_v, got_s = call(ops.merge_state, backend, np.full_like(v, np.nan), np.full_like(s, -INF), v, s, base=2)
    assert_close(got_v, v)
    assert_close(got_s, s)


@pytest.mark.parametrize(("base", "want"), [(2, 0.666667), (math.e, 0.731059)])
def test_the_base_of_a_merge(base, want, backend):
    zero, one = np.zeros((2, 3, 8), F32), np.ones((2, 3, 8), F32)
    v, s = call(ops.merge_state, backend, zero, zero[..., 0], one, one[..., 0], base=base)
    assert v == pytest.approx(want, rel=1e-5)
    assert s == pytest.approx(math.log(1 + base, base), rel=1e-5)


@pytest.mark.parametrize("low", [-60000, -1e6])
def test_very_low_scores_are_real(low, backend):
    q, k, v = (np.zeros((1, count, 1, 16), F32) for count in (1, 2, 2))
    q[..., 0], k[0, :, 0, 0], v[0, 1] = 1, [low, low + 1], 1
    o, lse = call(ops.attention, backend, q, k, v, scale=1, lse=True)
    assert o == pytest.approx(0.731059, rel=1e-5)
    assert lse == pytest.approx(low + math.log(1 + math.e), rel=1e-6)
    assert call(ops.softmax, backend, k[0, :, 0, 0]) == pytest.approx([0.268941, 0.731059], rel=1e-5)


def test_attention_over_nothing(backend):
    q, k = normal(1, 3, 2, 16), normal(1, 1, 1, 16)
    o, lse = call(ops.attention, backend, q, k, k, causal=True, lse=True)
    assert (o[:, :2] == 0).all()
    assert (lse[:, :2] == -INF).all()
    assert_close(o[0, 2], k[0, 0])


def test_masked_logits(backend):
    logits = np.full((2, 300), -INF, F32)
    logits[:, [7, 290]] = [[1, 1], [-3, -INF]]
    want = np.zeros_like(logits)
    want[:, [7, 290]] = [[0.5, 0.5], [1, 0]]
    assert_close(call(ops.softmax, backend, logits), want)
    assert call(ops.sample, backend, logits, np.array([0, 1], F32), ints(1, 2), ints(0, 0)).tolist() == [7, 7]


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_a_copy_keeps_every_bit(dtype, backend):
    """NaN payloads, subnormals and negative zero too."""
    bits = np.arange(2**16, dtype=np.uint16)
    past = (np.stack([bits[::-1], bits], 1) if dtype == F32 else bits).view(dtype).reshape(2, 2, -1, 256)
    for present in call(ops.kv_retain, backend, past, past):
        assert_same_bits(present, past)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_16_bit_elements_that_share_a_word(dtype, backend):
    device, x = deg.device(backend), normal(3, 3, dtype=dtype)
    want = ops.rms_norm(x, backend="reference")
    for shape, view in [((11,), np.s_[1:10]), ((11,), np.s_[:9]), ((4, 5), np.s_[1:, 1:4])]:
        whole = device.array(np.full(shape, 7, dtype))
        ops.rms_norm(device.array(x), y=whole[view].reshape((3, 3)) if len(shape) == 1 else whole[view])
        got = whole.numpy()
        assert_close(got[view].reshape(3, 3), want)
        got[view] = 7
        assert (got == 7).all()


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *[("rms_norm", dict(R=3, C=width, T="f16")) for width in (1, 3, 257)],
        *[("softmax", dict(R=3, C=width, T="bf16")) for width in (1, 3, 257)],
        *[("attention", dict(B=1, L=3, N=19, HQ=2, HK=1, D=depth, T="f16")) for depth in (72, 80, 96, 512)],
        ("attention", dict(B=1, L=3, N=19, HQ=2, HK=1, D=512)),
        ("fork_delta_rule", dict(B=2, L=3, H=1, HV=2, K=20, V=12, N=1)),
        *[(name, dict(M=17, N=33, K=65, T=T, W=T)) for name in ("linear", "linear_small") for T in ("f32", "bf16")],
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_sizes_off_the_tile(name, case, compiled_backend):
    assert_passes(trial_of(ops[name], **case), compiled_backend)


@pytest.mark.parametrize("name", ["linear", "linear_small"])
def test_products_with_an_empty_axis(name, backend):
    bias = normal(5)
    assert call(ops[name], backend, normal(0, 8), normal(5, 8), bias).shape == (0, 5)
    assert_same_bits(call(ops[name], backend, normal(3, 0), normal(5, 0), bias), np.tile(bias, (3, 1)))


def test_an_empty_prefix_pool(backend):
    q, k, v, pool = normal(2, 5, 2, 16), normal(2, 1, 5, 16), normal(2, 1, 5, 16, seed=1), normal(1, 0, 16)
    got = call(ops.fork_attention, backend, q, pool, pool, k, v, *[ints(0, 0)] * 3)
    assert_close(got, ops.attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), causal=True, backend="reference"))


def test_an_empty_sequence_leaves_the_state(backend):
    trial = trial_of(ops.fork_delta_rule, B=3, L=0, H=2, HV=4, K=32, V=24, N=2, h0_idx=[1, 1, 0])
    assert_same_bits(assert_passes(trial, backend)["store"], trial.arguments["h0"][[1, 1, 0]])
    trial = trial_of(ops.causal_conv_silu, B=2, L=0, D=40, K=4)
    assert_same_bits(assert_passes(trial, backend)["new_history"], trial.arguments["history"])


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("rms_norm", dict(R=0, C=96)),
        ("softmax", dict(R=3, C=0)),
        ("attention", dict(B=2, L=3, N=0, HQ=4, HK=2, D=64)),
        ("attention", dict(B=2, L=0, N=3, HQ=4, HK=2, D=64)),
        ("merge_states", dict(P=2, N=0, H=3, D=64, base=2)),
        ("embedding", dict(V=0, C=96, ids=[0, 1])),
        ("causal_conv_silu", dict(B=2, L=3, D=8, K=1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_empty_tensors(name, case, compiled_backend):
    assert_passes(trial_of(ops[name], **case), compiled_backend)


def test_no_index_touches_other_memory(backend):
    wild = ints(-1, 3, -(2**31), 2**31 - 1, 2**30, 2**28 + 1)
    assert (call(ops.embedding, backend, normal(3, 16), wild) == 0).all()
    cache, new = normal(6, 2, 3, 16), normal(6, 1, 2, 16)
    for got in call(ops.kv_append, backend, cache, cache, new, new, wild):
        assert_same_bits(got, cache)
    trial = trial_of(ops.paged_attention, L=1, HQ=2, HK=1, D=16, PAGES=3, SIZE=8, table=[wild.tolist()], length=[2**30])
    trial.arguments["slope"][...] = 0
    assert (assert_passes(trial, backend)["o"] == 0).all()


def test_int64_indices_saturate(backend):
    table = normal(3, 16)
    got = ops.embedding(table, np.array([2**32 + 1, 1, -(2**32) + 1], np.int64), backend=backend)
    assert_same_bits(got + 0, table[[1, 1, 1]] * np.array([[0], [1], [0]], F32) + 0)


def test_names_that_a_target_reserves(backend, load):
    kernel = load('''
        def fn(let, var):
            return let * var

        @kernel(batch=größe, dynamic=[N])
        def main(
            shared: T[größe, N], filter: T[N, float], in_: T[float], tl: f32, gl_Position: i32, __x: bool, *,
            out_: out(T[größe, float]), 输出: out(f32[größe]),
        ):
            """Ends a comment: */ \\"\\"\\" \\\\"""
            uniform = 2  # */ \\
            triton[int, vec4] = fn(shared[int, vec4], tl)
            out_[self, _] = sum(triton[self, loop] * filter[loop, _] for loop in N) + in_[_] * uniform
            输出[sample] = max(shared[sample, range_] for range_ in N) + gl_Position + __x
    ''').main
    x, w, bias = normal(3, 20), normal(20, 24), normal(24)
    product, top = call(kernel, backend, x, w, bias, 0.5, 3, True)
    assert_close(product, x.astype(float) * 0.5 @ w + bias * 2)
    assert_close(top, x.max(1) + 4)
