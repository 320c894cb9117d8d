"""Loops whose ends come from tensors or from outer loops, against the same steps in Python."""

import itertools

import numpy as np
import pytest
from calls import assert_close, assert_same_bits, call, ints, normal
from support import BACKENDS, is_thorough

from deg.backends.code import plan_for
from deg.compiler.front.elaborate import elaborate
from deg.compiler.invariance import doubts
from deg.compiler.ir.program import Variant
from deg.compiler.target import Target

SPECS = """
@kernel(batch=B, dynamic=[S])
def decay(x: f32[S, D], start: i32[B + 1], *, y: out(f32[S, D]), last: out(f32[B, D])):
    s: state(f32[B, D])
    for t in range(start[b], start[b + 1]):
        s[b, d] = 0.5 * s[b, d] + x[t, d] + 1
        y[t, d] = s[b, d]
    last[b, d] = s[b, d]

@kernel(batch=B, dynamic=[S])
def rnn(x: f32[S, D], w: f32[D, D], start: i32[B + 1], *, y: out(f32[S, D]), last: out(f32[B, D])):
    s: state(f32[B, D])
    for t in range(start[b], start[b + 1]):
        hidden[b, j] = sum((s[b, k] + x[t, k]) * w[j, k] for k in D) / 8
        s[b, i] = tanh(x[t, i] + sum((s[b, j] + hidden[b, j]) * w[i, j] for j in D) / 8)
        y[t, i] = s[b, i]
    last[b, d] = s[b, d]

@kernel(batch=B, dynamic=[S])
def project(x: f32[S, D], w: f32[D, D], start: i32[B + 1], *, y: out(f32[S, D])):
    for t in range(start[b], start[b + 1]):
        y[t, i] = sum(x[t, j] * w[i, j] for j in D) + t - start[b]

@kernel(batch=B, dynamic=[L])
def padded_rnn(x: f32[B, L, D], w: f32[D, D], length: i32[B], *, y: out(f32[B, D])):
    s: state(f32[B, D])
    for t in range(min(length[b], L)):
        hidden[b, j] = sum((s[b, k] + x[b, t, k]) * w[j, k] for k in D) / 8
        s[b, i] = tanh(x[b, t, i] + sum((s[b, j] + hidden[b, j]) * w[i, j] for j in D) / 8)
    y[b, d] = s[b, d]

@kernel(batch=B)
def on_lanes(low: i32[B], high: i32[B], *, y: out(i32[B])):
    s: state(i32[B])
    for t in range(low[b], high[b]):
        s[b] = s[b] * 3 + t
    y[b] = s[b]

@kernel(batch=B)
def nested(low: i32[B], high: i32[B], more: i32[D], *, y: out(i32[B, D])):
    s: state(i32[B, D])
    for t in range(low[b], high[b]):
        s[b, d] += 1
        for u in range(t, high[b] + more[d]):
            if u != 4:
                s[b, d] = s[b, d] * 3 + u
    y[b, d] = s[b, d]

@kernel(batch=B)
def nested_shift(low: i32[B], high: i32[B], more: i32[D], *, y: out(i32[B, D])):
    s: state(i32[B, D])
    for t in range(low[b], high[b]):
        for u in range(more[d]):
            s[b, d] = s[b, d - 1] * 3 + u + t
    y[b, d] = s[b, d]

@kernel
def mixing(low: i32[B], high: i32[B], *, y: out(i32[B])):
    s: state(i32[B])
    for t in range(low[b], high[b]):
        s[b] = s[b] + sum(s[r] for r in B) + t
    y[b] = s[b]

@kernel
def triangle(x: i32[N], *, y: out(i32[N]), z: out(i32[N, N])):
    s: state(i32[N])
    for i in N:
        for j in range(i):
            s[n] = s[n] * 3 + x[n] + j
            z[i, j] = x[i] - x[j]
    y[n] = s[n]

@kernel(batch=B)
def reversed_rows(x: f32[S, D], start: i32[B + 1], *, y: out(f32[S, D])):
    for t in range(start[b], start[b + 1]):
        y[start[b + 1] - 1 - (t - start[b]), d] = x[t, d]
"""
D = 12
START, X, W = ints(1, 2, 2, 5, 6), normal(7, D), normal(D, D, seed=1)
LOW, HIGH, MORE = ints(2, -3, 5, 0, 7), ints(6, 1, 5, 1, 2), ints(1, -2, 0)


@pytest.fixture(params=BACKENDS if is_thorough() else ["reference", "triton", "webgpu"])
def backend(request):
    """Vulkan has the same passes as WebGPU, and runs the library's loops."""
    return request.param


def wrapped(values):
    return np.array([int(one) % 2**32 for one in values.flat], np.uint32).view(np.int32).reshape(values.shape)


def packed(step, x, start):
    y, last = np.zeros((len(x), D)), np.zeros((len(start) - 1, D))
    for b in range(len(last)):
        for t in range(start[b], start[b + 1]):
            inside = 0 <= t < len(x)
            last[b] = step(last[b], x[t] if inside else 0)
            if inside:
                y[t] = last[b]
    return y, last


STEPS = {"decay": lambda s, x: 0.5 * s + x + 1, "rnn": lambda s, x: np.tanh(x + W @ (s + W @ (s + x) / 8) / 8)}


@pytest.mark.parametrize("name", STEPS)
def test_packed_recurrences(name, load, backend):
    kernel, weights = load(SPECS)[name], [W] * (name == "rnn")
    for start in (ints(-1, 1, 8), START):  # steps beyond the tensor read zeros
        got = call(kernel, backend, X, *weights, start)
        for one, want in zip(got, packed(STEPS[name], X, start), strict=True):
            assert_close(one, want)
    y, last = call(kernel, backend, X[2:5], *weights, ints(0, 3))
    assert_same_bits(y, got[0][2:5])
    assert_same_bits(last[0], got[1][2])


def test_a_product_with_no_state(load, backend):
    want = np.zeros(X.shape)
    for low, high in itertools.pairwise(START):
        want[low:high] = X[low:high] @ W.T + np.arange(high - low)[:, None]
    assert_close(call(load(SPECS).project, backend, X, W, START), want)


def test_a_store_at_a_computed_place(load, backend):
    x, start = normal(300, D), ints(1, 4, 4, 290, *range(291, 300))
    want = np.zeros_like(x)
    for low, high in itertools.pairwise(start):
        want[low:high] = x[low:high][::-1]
    assert_same_bits(call(load(SPECS).reversed_rows, backend, x, start), want)


def test_a_bounded_length(load, backend):
    x, length = normal(3, 4, D), ints(2, 9, -1)
    want = [packed(STEPS["rnn"], row, [0, min(count, 4)])[1][0] for row, count in zip(x, length, strict=True)]
    assert_close(call(load(SPECS).padded_rnn, backend, x, W, length), want)


def test_rows_that_share_a_tile(load, backend):
    want = [sum(t * 3 ** int(high - 1 - t) for t in range(low, high)) for low, high in zip(LOW, HIGH, strict=True)]
    assert call(load(SPECS).on_lanes, backend, LOW, HIGH).tolist() == want


def test_nested_ranges(load, backend):
    want = np.zeros((5, 3), object)
    for b, d in np.ndindex(5, 3):
        for t in range(LOW[b], HIGH[b]):
            want[b, d] += 1
            for u in range(t, HIGH[b] + MORE[d]):
                want[b, d] = want[b, d] * 3 + u if u != 4 else want[b, d]
    assert_same_bits(call(load(SPECS).nested, backend, LOW, HIGH, MORE), wrapped(want))


def test_nested_ranges_whose_elements_need_one_another(load, backend):
    want, more = np.zeros((5, 4), object), ints(1, 3, 0, 2)
    for b in range(5):
        for t, u in itertools.product(range(LOW[b], HIGH[b]), range(3)):
            want[b] = np.where(u < more, np.array([0, *want[b, :-1]], object) * 3 + u + t, want[b])
    assert_same_bits(call(load(SPECS).nested_shift, backend, LOW, HIGH, more), wrapped(want))


def test_rows_take_their_steps_together(load, backend):
    want = np.zeros(5, np.int32)
    for step in range(4):
        want = np.where(LOW + step < HIGH, want + want.sum() + LOW + step, want)
    assert call(load(SPECS).mixing, backend, LOW, HIGH).tolist() == want.tolist()


def test_an_end_that_follows_an_outer_loop(load, backend):
    x = ints(3, -1, 4, 1, 5)
    want = np.zeros(5, np.int32)
    for j in (j for i in range(5) for j in range(i)):
        want = want * 3 + x + j
    y, z = call(load(SPECS).triangle, backend, x)
    assert (y.tolist(), z.tolist()) == (want.tolist(), np.tril(x[:, None] - x, -1).tolist())


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("decay", "scan"), ("rnn", "serial"), ("project", "contract"), ("padded_rnn", "contract"), ("nested", "scan"),
     ("reversed_rows", "ragged")],
)  # fmt: skip
def test_schedules(name, schedule, load):
    program = elaborate(load(SPECS)[name].spec, Variant((("D", D),)))
    assert schedule in {one.schedule for one in plan_for(program, Target("wgsl")).kernels}
    assert bool(doubts(program)) == (name == "reversed_rows")
