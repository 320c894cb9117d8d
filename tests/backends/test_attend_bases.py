"""The weights of an `attend` are powers of its base, whatever that is."""

import math

import numpy as np
import pytest
from calls import assert_close, call, normal
from support import F32

import deg

POOL = """
    @kernel
    def f(s: f32[R, N], v: f32[R, N], base: f32 = 2, *, y: out(f32[R]), lse: out(f32[R]) = None):
        y[r], lse[r] = attend({{s[r, n]: v[r, n] for n in N}}, base={})
"""
SCORES = np.array([[0, 1, 200], [-math.inf, -300, -299], [-math.inf] * 3], F32)
VALUES = np.array([[3, 6, 100]] * 3, F32)


@pytest.mark.parametrize("base", ["0.5", "base"])
def test_a_base_below_one(base, backend, load):
    y, lse = call(load(POOL.format(base)).f, backend, SCORES, VALUES, 0.5, lse=True)
    assert_close(y, [4, 112 / 3, 0])
    assert_close(lse, [-math.log2(1.5), -300 - math.log2(1.5), -math.inf])


@pytest.mark.parametrize("base", [0.3, 1, 3])
def test_a_base_of_attention_at_run_time(base, backend, load):
    kernel = load("""
        @kernel(batch=L)
        def f(q: f32[L, D], k: f32[N, D], base: f32, *, o: out(f32[L, D])):
            o[l, e] = attend({sum(q[l, d] * k[n, d] for d in D): k[n, e] for n in N if n <= l + 30}, base=base)
    """).f
    q, k = normal(5, 16), normal(37, 16)
    weights = base ** (q.astype(float) @ k.T) * np.tri(5, 37, 30)
    assert_close(call(kernel, backend, q, k, base), weights @ k / weights.sum(1, keepdims=True))


def test_a_base_for_each_row(backend, load):
    kernel = load("""
        @kernel
        def f(s: f32[N], v: f32[N], base: f32[R], *, y: out(f32[R])):
            y[r] = attend({s[n]: v[n] for n in N}, base=base[r])
    """).f
    assert_close(call(kernel, backend, SCORES[0], VALUES[0], np.array([0.5, 1, 2], F32)), [4, 109 / 3, 100])


def test_states_merge_in_a_base_below_one(backend):
    v, s = VALUES[:1, :, None, None], SCORES[:1, :, None]
    merged, lse = call(deg.ops.merge_states, backend, v, s, base=0.5)
    assert_close(merged, 4)
    assert_close(lse, -math.log2(1.5))


@pytest.mark.parametrize(
    ("base", "reason"), [(0, "positive"), (-2, "positive"), (math.inf, "finite"), (1, "no log-sum-exp in base 1")]
)
def test_a_base_with_no_meaning_is_refused(base, reason, load):
    with pytest.raises(deg.SpecError, match=reason):
        load(POOL.format(base))
    with pytest.raises(deg.ArgumentError, match=reason):
        load(POOL.format("base")).f(SCORES, VALUES, base, lse=True, backend="reference")


def test_a_base_is_checked_only_where_it_is_used(load):
    kernel = load("""
        @kernel
        def f(s: f32[N], v: f32[N], base: f32, *, y: out(f32[1])):
            y[0] = attend({s[n]: v[n] for n in N}, base=base) if base != 0 else -1
    """).f
    assert call(kernel, "reference", SCORES[0], VALUES[0], 0).tolist() == [-1]
    with pytest.raises(deg.ArgumentError, match="positive"):
        call(kernel, "reference", SCORES[0], VALUES[0], -2)
    assert_close(call(load(POOL.format("base")).f, "reference", SCORES, VALUES, 1), [109 / 3, 53, 0])
