"""Sums that are taken in parts or shared out down a tile, and stores that are joined."""

import numpy as np
import pytest
from calls import assert_passes, assert_same_bits, call, normal, trial_of
from support import F16, HOPPER, load_text

import deg
from deg.backends.code import plan_for
from deg.checking import Trial
from deg.compiler.target import Target

KERNELS = load_text("""
    @kernel(batch=B, dynamic=[L])
    @case(B=3, L=300, C=72, T=f16)
    @case(B=2, L=8200, C=3, T=f32)
    def pool_over_time(x: T[B, L, C], *, y: out(T[B, C])):
        y[b, c] = mean(x[b, l, c] for l in L)

    @kernel(batch=R)
    @case(R=2, C=33000, T=f16)
    def normalise_in_place(x: inout(T[R, C]), *, length: out(f32[R])):
        square[r] = sum(x[r, c] ** 2 for c in C)
        length[r] = sqrt(square[r])
        x[r, c] = x[r, c] * rsqrt(square[r] / C)

    @kernel(batch=B, dynamic=[L])
    @case(L=6, D=40, length=[6, 2], T=f16)
    def ragged(x: T[B, L, D], a: f32[D], length: i32[B], *, y: out(T[B, L, D]), last: out(f32[B, D])):
        s: state(f32[B, D])
        for t in L:
            if t < length[b]:
                s[b, d] = s[b, d] * sigmoid(a[d]) + x[b, t, d]
                y[b, t, d] = s[b, d]
            else:
                y[b, t, d] = 0
        last[b, d] = s[b, d]
""")


@pytest.mark.parametrize(
    ("name", "case"), [("pool_over_time", 0), ("pool_over_time", 1), ("normalise_in_place", 0), ("ragged", 0)]
)
def test_against_the_reference(name, case, compiled_backend):
    kernel = KERNELS[name]
    trial = Trial(kernel, kernel.spec, kernel.spec.cases[case])
    trial.ensure_invariant(assert_passes(trial, compiled_backend), 1, compiled_backend)


def test_a_split_product_has_the_same_bits_in_scratch_and_in_registers():
    """Up to 64 rows, each part of the sum has a workgroup of its own."""
    random = np.random.default_rng(0)
    x, w = (random.standard_normal((rows, 1024)).astype(F16) for rows in (65, 32))
    many = deg.ops.linear_small(x, w, backend="triton")
    assert_same_bits(deg.ops.linear_small(x[:3], w, backend="triton"), many[:3])
    np.testing.assert_allclose(many, x.astype(float) @ w.T, atol=0.1)


@pytest.mark.parametrize(("name", "schedules"), [("ragged", ["scan"]), ("normalise_in_place", ["rows", "rows"])])
def test_the_passes(name, schedules):
    kernel = KERNELS[name]
    plan = plan_for(Trial(kernel, kernel.spec, kernel.spec.cases[0]).program, Target("wgsl"))
    assert [one.schedule for one in plan.kernels] == schedules


def test_a_recurrence_that_never_stores_gets_no_pass(load, compiled_backend):
    kernel = load("""
        @kernel(batch=B, dynamic=[L])
        def idle(x: f32[B, L], y: inout(f32[B, L])):
            s: state(f32[B])
            for t in L:
                s[b] += x[b, t]
                if b < b:
                    y[b, t] = s[b]
    """).idle
    y = normal(3, 4, seed=1)
    assert_same_bits(call(kernel, compiled_backend, normal(3, 4), y), y)


def test_tiles_in_one_dispatch_get_the_pipeline_that_both_have_room_for(load):
    """Three stages fit beside the 16 rows of a row's own keys, and only two beside the 64 of the shared ones."""
    kernel = load("""
        @kernel(batch=B, dynamic=[P, N])
        def latent(
            q: T[B, H, D], r: T[B, H, R], k: T[B, N, D], kr: T[B, N, R], pk: T[P, D], pr: T[P, R], *,
            o: out(T[B, H, D]),
        ):
            own[b, h, n] = sum(q[b, h, d] * k[b, n, d] for d in D) + sum(r[b, h, d] * kr[b, n, d] for d in R)
            shared[b, h, n] = sum(q[b, h, d] * pk[n, d] for d in D) + sum(r[b, h, d] * pr[n, d] for d in R)
            o[b, h, e] = attend({own[b, h, n]: k[b, n, e] for n in N}, {shared[b, h, n]: pk[n, e] for n in P})
    """).latent
    sizes = dict(B=8, P=3, N=3)
    program = trial_of(kernel, H=4, D=512, R=64, T="bf16", **sizes).program
    plan = plan_for(program, HOPPER)
    assert plan.launches(sizes)[0].kernel.stages == 2
