"""A running sum, max or min takes linear time, and an element has the same bits at any length."""

import numpy as np
import pytest
from calls import assert_close, assert_same_bits, call, ints, normal
from support import HOPPER, load_text, on

from deg.backends.code import plan_for
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir import host
from deg.compiler.ir.program import Variant

SPECS = """
    @kernel(batch=B, dynamic=[N])
    def growing(x: f32[B, N], w: f32[B, N], *, y: out(f32[B, N])):
        y[b, i] = sum(x[b, j] * w[b, j] for j in range(0, i + 1))

    @kernel(batch=B)
    def fixed(x: f32[B, N], w: f32[B, N], *, y: out(f32[B, N])):
        y[b, i] = sum(x[b, j] * w[b, j] for j in range(0, i + 1))

    @kernel(batch=B)
    def others(x: f32[B, N], first: i32[B], *, high: out(f32[B, N]), low: out(f32[B, N]), count: out(i32[B, N])):
        high[b, i] = max(x[b, j] for j in range(i + 1))
        low[b, i] = min(x[b, j] for j in range(max(first[b], 0), i))
        count[b, i] = sum(1 for j in range(min(i - 1, first[b] * 9)) if x[b, j] > 0)

    @kernel(batch=B)
    def down(x: f32[B, N, D], w: f32[D], *, mean_: out(f32[B, N, D]), gap: out(f32[B, N, N])):
        mean_[b, i, d] = mean(x[b, j, d] for j in range(i + 1))
        decay[b, i] = sum(sum(x[b, j, d] * w[d] for d in D) for j in range(i + 1))
        gap[b, i, j] = decay[b, i] - decay[b, j]
"""


@on("reference", "vulkan")
def test_an_element_has_the_same_bits_at_any_length(backend):
    kernels, x, w = load_text(SPECS), normal(2, 8300), normal(2, 8300, seed=1)
    whole = call(kernels.growing, backend, x, w)
    assert_close(whole, (x.astype(float) * w).cumsum(1))
    for kernel, lengths in ((kernels.growing, [0, 1, 9, 257]), (kernels.fixed, [5, 64, 300])):
        for n in lengths:
            assert_same_bits(call(kernel, backend, x[1:, :n], w[1:, :n]), whole[1:, :n], f"a row of {n}")


@pytest.mark.parametrize("length", [20, 300])
@on("reference", "webgpu")
def test_other_reductions_and_ends(length, backend):
    x, first = normal(3, length), ints(0, 13, 400)
    high, low, count = call(load_text(SPECS).others, backend, x, first)
    assert (high == np.maximum.accumulate(x, 1)).all()
    for b, i in np.ndindex(x.shape):
        assert low[b, i] == x[b, first[b] : i].min(initial=np.inf)
        assert count[b, i] == (x[b, : max(min(i - 1, first[b] * 9), 0)] > 0).sum()


@on("reference", "triton")
def test_down_a_column_and_of_terms_that_are_sums(backend):
    x, w = normal(2, 70, 12), normal(12)
    mean, gap = call(load_text(SPECS).down, backend, x, w)
    decay = (x.astype(float) @ w).cumsum(1)
    assert_close(mean, x.cumsum(1) / np.arange(1, 71)[:, None])
    assert_close(gap, decay[:, :, None] - decay[:, None])


@on("reference", "vulkan")
def test_what_comes_later_changes_nothing_even_if_it_is_nan(backend):
    x = normal(1, 300)
    want = call(load_text(SPECS).growing, backend, x, x)
    x[0, 259] = np.nan
    assert_same_bits(call(load_text(SPECS).growing, backend, x, x)[:, :259], want[:, :259])


@on("reference", "vulkan")
def test_running_sums_of_running_sums(load, backend):
    """The ranges' indices come to hide outer ones of the same names."""
    lines = "".join(f"    a{n + 1}[i] = sum(a{n}[j] for j in range(i + 1))\n" for n in range(8))
    kernel = load(f"@kernel\ndef k(a0: i32[N], *, y: out(i32[N])):\n{lines}    y[i] = a8[i]").k
    want = x = ints(1, -2, 0, 3, 1, 1, 0, 2, -1, 4, 2)
    for _ in range(8):
        want = want.cumsum()
    assert (call(kernel, backend, x) == want).all()


def test_a_loose_bound_on_an_end_from_a_tensor_sizes_no_table(load):
    text = "@kernel\ndef k(x: i32[N], *, y: out(i32[N])):\n    y[n] = sum(x[j] for j in range(min(x[n], 2**28)))"
    assert not plan_for(elaborate(load(text).k.spec, Variant((("N", 4),))), HOPPER).scratch


def test_the_work_for_each_element_does_not_grow_with_the_row():
    plan = plan_for(elaborate(load_text(SPECS).growing.spec, Variant()), HOPPER)
    loops = {}
    for length in (2**16, 2**28):
        launches = plan.launches(values := {"B": 1, "N": length})
        assert len(launches) <= 7
        loops[length] = sum(one.groups * host.evaluate(one.kernel.iterations, values) for one in launches) / length
        assert sum(plan.scratch_bytes(launches, values).values()) <= 1.1 * length
    assert 0 < loops[2**28] <= 3 * loops[2**16]
