"""Rows that select their operand through an index share tiles, under any skew, and keep their bits."""

import invariance
import numpy as np
import pytest
from calls import adjusted, assert_close, assert_passes, assert_same_bits, call, normal, trial_of
from support import F16, HOPPER, in_turn, load_text

import deg
from deg.backends.code import plan_for
from deg.compiler.target import Target

USERS = load_text("""
    @kernel(batch=S, dynamic=[A])
    def adapters(x: T[S, K], down: T[A, R, K], up: T[A, R, N], adapter: i32[B], seq: i32[S], *, y: out(T[S, N])):
        small[s, r] = T(sum(x[s, k] * down[adapter[seq[s]], r, k] for k in K))
        y[s, n] = sum(small[s, r] * up[adapter[seq[s]], r, n] for r in R)

    @kernel(batch=S)
    def gated(x: T[S, K], a: T[E, N, K], b: T[E, N, K], bias: T[E, N], e: i32[S, TOP], *, y: out(T[S, TOP, N])):
        gate[s, j, n] = sum(x[s, k] * a[e[s, j], n, k] for k in K) + bias[e[s, j], n]
        y[s, j, n] = silu(gate[s, j, n]) * sum(x[s, k] * b[e[s, j], n, k] for k in K)

    @kernel(batch=S)
    def combined(x: T[S, TOP, K], w: T[E, N, K], e: i32[S, TOP], weight: f32[S, TOP], *, y: inout(T[S, N])):
        y[s, n] = y[s, n] + sum(weight[s, j] * sum(x[s, j, k] * w[e[s, j], n, k] for k in K) for j in TOP)

    @kernel(batch=S)
    def offset_bytes(x: T[S, H, K], w: u8[E, H, N, K], scale: T[E, N], e: i32[S], first: i32, *, y: out(T[S, H, N])):
        y[s, h, n] = sum(x[s, h, k] * T((w[e[s] - first, h, n, k] - 128) * scale[e[s] - first, n] + 1) for k in K)

    @kernel(batch=S)
    def wrapped(x: T[S, K], w: T[E, N, K], e: i32[S], *, y: out(T[S, N])):
        y[s, n] = sum(x[s, k] * w[e[s] % E, n, k] for k in K)

    @kernel(batch=S)
    def own_ranks(x: T[S, K], w: T[E, F, N, K], rank: i32[E + 2], e: i32[S], f: i32[S], *, y: out(T[S, N])):
        y[s, n] = sum(x[s, k] * T(w[e[s], f[s], n, k] + 1) for k in range(min(rank[e[s]], K)))

    @kernel(batch=S)
    def by_value(x: T[S, K], w: T[E, N, K], e: i32[S], *, y: out(T[S, N])):
        y[s, n] = sum(x[s, k] * T(w[e[s], n, k] + e[s]) for k in K)
""")


def ids(*shape, low=-2, high=7):
    return np.random.default_rng(shape).integers(low, high, shape).tolist()


CASES = {
    "adapters": dict(K=40, R=16, N=24, A=3, adapter=[2, -1, 0, 2], seq=ids(40, high=5)),
    "gated": dict(K=40, N=24, E=5, e=ids(20, 2)),
    "combined": dict(K=40, N=24, E=5, e=ids(20, 2)),
    "offset_bytes": dict(H=2, K=24, N=16, E=3, first=2, e=ids(20)),
    "own_ranks": dict(K=40, N=16, E=2, F=2, rank=[3, 40, 17, 9], e=ids(20, high=5), f=[0, 1, 1, -1] * 5),
    "wrapped": dict(K=24, N=16, E=4, e=ids(20)),
}
SKEWS = {
    "even": ids(45, 2, low=0, high=5),
    "one expert": [[3, 3]] * 45,
    "two of five": (np.array(ids(45, 2, low=0, high=2)) * 4).tolist(),
    "out of range": [[-1, 5], [2**31 - 1, 1], [-(2**31), 0]] * 15,
    "more than a step of the sort": ids(2100, 2),
}


def experts_in_f64(x, w, expert):
    padded = np.concatenate([w, np.zeros_like(w[:1])]).astype(np.float64)
    return np.einsum("sk,sjnk->sjn", x[:, 0], padded[np.where((expert >= 0) & (expert < len(w)), expert, -1)])


@pytest.mark.parametrize("skew", SKEWS)
def test_any_skew(skew, compiled_backend):
    expert = np.array(SKEWS[skew], np.int32)
    x, w = normal(len(expert), 1, 16, dtype=F16), normal(5, 24, 16, dtype=F16)
    got = call(deg.ops.expert_linear, compiled_backend, x, w, expert)
    assert_close(got, experts_in_f64(x, w, expert))
    for rows in (slice(0, 1), slice(-9, None)):
        assert_same_bits(call(deg.ops.expert_linear, compiled_backend, x[rows], w, expert[rows]), got[rows])


def test_a_bad_row_stays_in_its_place(compiled_backend):
    expert, x, w = np.zeros((20, 2), np.int32), normal(20, 1, 16, dtype=F16), normal(5, 24, 16, dtype=F16)
    x[0], w[1:] = np.nan, np.nan
    got = call(deg.ops.expert_linear, compiled_backend, x, w, expert)
    assert np.isnan(got).any(axis=(1, 2)).tolist() == [True] + [False] * 19


@pytest.mark.parametrize(("name", "backend"), [(name, one) for n, name in enumerate(CASES) for one in in_turn(n)[1:]])
def test_users_kernels(name, backend):
    invariance.check_batches(USERS[name], backend, (2,), T="f16", **CASES[name])
    assert_passes(trial_of(USERS[name], T="f16", **CASES[name]), backend)


@pytest.mark.parametrize("target", [HOPPER, Target("wgsl")], ids=["hopper", "wgsl"])
@pytest.mark.parametrize("name", CASES)
def test_they_are_grouped(name, target):
    kinds = [
        kernel.schedule for kernel in plan_for(trial_of(USERS[name], T="f16", **CASES[name]).program, target).kernels
    ]
    assert kinds.count("group") == 1 + (name == "adapters")


def test_a_computed_operand_gets_its_own_pass_on_hopper():
    kernel = load_text("""
        @kernel(batch=S)
        def squares(x: T[S, K], w: T[E, N, K], e: i32[S], *, y: out(T[S, N])):
            y[s, n] = sum(T(x[s, k] ** 2) * w[e[s], n, k] for k in K)
    """).squares
    plan = plan_for(trial_of(kernel, S=1, E=8, N=512, K=64, T="bf16").program, HOPPER)
    assert [launch.kernel.schedule for launch in plan.launches({"S": 99})] == ["rows", "group", "contract"]


def test_a_subscript_that_is_also_a_value_is_not_shared(compiled_backend):
    """Rows out of range then differ from one another."""
    assert_passes(trial_of(USERS.by_value, K=24, N=16, E=4, e=ids(20)), compiled_backend)


def test_packed_experts(compiled_backend):
    case = dict(J=2, E=3, N=24, K=256, T="bf16", W="q4_k", expert=ids(12, 2, low=-1, high=3))
    invariance.check_batches(deg.ops.expert_linear, compiled_backend, (1,), **case)


def test_every_tile_of_a_large_gpu():
    device = adjusted("vulkan", cores=132, matrices=())
    invariance.check_batches(deg.ops.expert_linear, device, (1, 9, 30, 60), J=1, E=4, N=24, K=16, expert=ids(130, 2))


def test_a_recording_follows_other_routes(shader_backend):
    device, w, x = deg.device(shader_backend), normal(5, 24, 16, dtype=F16), normal(45, 1, 16, dtype=F16)
    routes = [np.array(SKEWS[skew], np.int32) for skew in ("even", "one expert")]
    arrays = [device.array(one) for one in (x, w, routes[0])]
    with device.record() as graph:
        y = deg.ops.expert_linear(*arrays)
    for expert in routes:
        arrays[2].write(expert)
        graph.replay()
        assert_close(y.numpy(), experts_in_f64(x, w, expert))


@pytest.mark.parametrize("target", [HOPPER, Target("wgsl", cores=132)], ids=["hopper", "wgsl"])
def test_work_and_scratch_follow_the_rows(target):
    trial = trial_of(deg.ops.expert_linear, S=1, J=1, TOP=8, E=128, N=1536, K=2048, T="bf16", W="bf16")
    plan = plan_for(trial.program, target)
    assert [launch.kernel.schedule for launch in plan.launches({"S": 1})] == ["contract"]
    for tokens in (4096, 40960):
        sort, product = launches = plan.launches({"S": tokens})
        assert sort.groups == 129
        assert product.groups <= (tokens * 8 // 128 + 129) * 12
        assert sum(plan.scratch_bytes(launches, {"S": tokens}).values()) < tokens * 8 * 8


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["bf16", "q4_k"])
def test_a_token_keeps_its_bits_at_real_sizes(weights, compiled_backend):
    case = dict(J=1, E=32, N=768, K=1024, T="bf16", W=weights, expert=ids(2048, 4, low=-1, high=32))
    invariance.check_batches(deg.ops.expert_linear, compiled_backend, (1, 4, 40, 150, 300), **case)
