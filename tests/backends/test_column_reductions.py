"""Reductions over a wide product's columns are taken in its epilogue."""

import invariance
import numpy as np
import pytest
from calls import adjusted, assert_close, assert_passes, call, normal, trial_of
from support import HOPPER, load_text

import deg
from deg.backends.code import plan_for
from deg.compiler.target import Target

USERS = load_text("""
    @kernel(batch=M)
    def entropy(x: T[M, K], w: T[V, K], allowed: f32[V], *, y: out(f32[M]), positive: out(i32[M])):
        scale[m] = rsqrt(sum(x[m, k] * x[m, k] for k in K) / K)
        logit[m, v] = 3 * tanh(sum(T(x[m, k] * scale[m]) * w[v, k] for k in K) / 3)
        score[m, v] = logit[m, v] if allowed[v] > 0 else -inf
        top[m] = max(score[m, v] for v in V)
        mass[m] = sum(exp(score[m, v] - top[m]) for v in V)
        y[m] = top[m] + log(mass[m]) - sum(exp(score[m, u] - top[m]) * logit[m, u] for u in V) / mass[m]
        positive[m] = sum(1 for v in V if logit[m, v] > 2.99999 or allowed[v] > 1)

    @kernel(batch=B, dynamic=[V], typical={V: 16384})
    def best_matches(q: T[B, L, K], docs: T[B, V, K], *, y: out(f32[B])):
        y[b] = sum(max(sum(q[b, l, k] * docs[b, v, k] for k in K) for v in V) for l in L)

    @kernel(batch=M)
    def nearest(x: T[M, K], w: T[V, K], *, distance: out(f32[M])):
        distance[m] = min(sum(w[v, k] ** 2 for k in K) - 2 * sum(x[m, k] * w[v, k] for k in K) for v in V)

    @kernel(batch=M)
    def greedy(x: T[M, K], w: T[V, K], *, y: out(i32[M])):
        y[m] = argmax(sum(x[m, k] * w[v, k] for k in K) for v in V)

    @kernel(batch=M)
    def spread(x: T[M, K], w: T[V, K], *, y: out(f32[M])):
        logit[m, v] = sum(x[m, k] * w[v, k] for k in K)
        y[m] = sum(abs(logit[m, v] - max(logit[m, u] for u in V)) for v in V) / V

    @kernel(batch=M)
    def with_logits(x: T[M, K], w: T[V, K], *, y: out(f32[M, V])):
        logit[m, v] = sum(x[m, k] * w[v, k] for k in K)
        y[m, v] = logit[m, v] - max(logit[m, u] for u in V)
""")
TARGETS = pytest.mark.parametrize("target", [HOPPER, Target("wgsl")], ids=["hopper", "wgsl"])


def products_and_scratch(trial, target):
    plan, values = plan_for(trial.program, target), trial.case.sizes
    launches = plan.launches(values)
    products = sum(launch.kernel.schedule == "contract" for launch in launches)
    return products, sum(plan.scratch_bytes(launches, values).values())


@TARGETS
@pytest.mark.parametrize(
    "kernel", [deg.ops.token_logprobs, USERS.entropy, USERS.nearest], ids=lambda one: one.spec.name
)
def test_the_logits_are_computed_once_and_never_held(kernel, target):
    weights = {"W": "bf16"} if "W" in kernel.spec.type_variables else {}
    products, scratch = products_and_scratch(trial_of(kernel, M=4096, V=151936, K=64, T="bf16", **weights), target)
    assert products == 1
    assert scratch < 4096 * 151936 * 4 / 14


@TARGETS
@pytest.mark.parametrize("name", ["spread", "with_logits", "greedy"])
def test_logits_that_are_needed_twice_are_computed_once(name, target):
    assert products_and_scratch(trial_of(USERS[name], M=512, V=32768, K=64, T="bf16"), target)[0] == 1


def test_a_term_with_a_sum_for_each_column():
    assert_passes(trial_of(USERS.nearest, M=3, V=16400, K=16, T="f16"), "webgpu")


def test_blocks_that_are_all_masked(compiled_backend):
    trial = trial_of(USERS.entropy, M=3, V=1100, K=16, T="f16")
    trial.arguments["allowed"][:600] = 0
    assert_passes(trial, compiled_backend)


@pytest.mark.parametrize("length", [0, 5, 200])
def test_a_batch_of_products_with_run_time_columns(length, compiled_backend):
    q, docs = normal(2, 3, 16), normal(2, length, 16) - 2
    want = np.einsum("blk,bvk->blv", q, docs).max(axis=2, initial=-np.inf).sum(axis=1)
    assert_close(call(USERS.best_matches, compiled_backend, q, docs), want)


def test_a_sure_token_has_no_probability_above_one(compiled_backend):
    w, target = normal(1100, 32).astype(np.float16), np.array([0, 77, 1099], np.int32)
    assert call(deg.ops.token_logprobs, compiled_backend, 9 * w[target], w, target).tolist() == [0, 0, 0]


def test_a_row_keeps_its_bits(compiled_backend):
    invariance.check_batches(deg.ops.token_logprobs, compiled_backend, (1, 9), M=40, V=1100, K=32, T="f16", W="f16")


def test_the_tiles_of_a_large_gpu():
    device = adjusted("vulkan", cores=132, matrices=())
    invariance.check_batches(deg.ops.token_logprobs, device, (1,), M=40, V=1100, K=32, T="f16", W="f16")


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["bf16", "q6_k"])
def test_a_row_keeps_its_bits_at_real_sizes(weights, compiled_backend):
    case = dict(M=700, V=50257, K=1024, T="bf16", W=weights)
    invariance.check_batches(deg.ops.token_logprobs, compiled_backend, (1, 9, 33, 200), **case)
