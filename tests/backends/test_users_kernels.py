"""Kernels from real models that are not in the library: the examples, and some in tests/kernels."""

from functools import cache

import formulas_of_users_kernels
import pytest
from calls import assert_passes, trial_of
from formulas import assert_follows_formula
from support import HOPPER, ROOT, in_turn

import deg
from deg.backends.code import plan_for
from deg.checking import Trial
from deg.compiler.target import Target

KERNELS = deg.load(ROOT / "examples", *(ROOT / "tests" / "kernels" / name for name in ("language.deg", "vision.deg")))


@cache
def first_trial(name):
    kernel = KERNELS[name]
    return Trial(kernel, kernel.spec, kernel.spec.cases[0])


@pytest.mark.parametrize(("name", "backend"), [(name, one) for n, name in enumerate(KERNELS) for one in in_turn(n)])
def test_kernel(name, backend):
    trial = first_trial(name)
    got = assert_passes(trial, backend)
    assert_follows_formula(getattr(formulas_of_users_kernels, name), trial, got)
    for row in trial.rows[:1]:
        trial.ensure_invariant(got, row, backend)


@pytest.mark.parametrize(
    ("schedule", "names"),
    [
        ("contract", "geglu norm_linear conv2d bmm bmm_transposed cross_entropy router lora linear_int8"),
        ("attend", "latent_attention packed_attention masked_attention"),
        ("scan", "rwkv6 discounted_returns linear_attention"),
    ],
)
def test_they_get_the_fast_schedules(schedule, names):
    for name in names.split():
        plan = plan_for(first_trial(name).program, Target("triton", architecture="sm_90", cores=132))
        assert schedule in {kernel.schedule for kernel in plan.kernels}, name


def test_a_norm_before_a_wide_product_is_one_pass(compiled_backend):
    trial = trial_of(KERNELS["norm_linear"], M=3, N=512, K=40, T="f16")
    for target in (HOPPER, deg.device(compiled_backend).target):
        assert [one.kernel.schedule for one in plan_for(trial.program, target).launches({"M": 3})] == [
            "rows",
            "contract",
        ]
    assert_passes(trial, compiled_backend)


REAL_SIZES = {
    "geglu": dict(M=200, N=512, K=576),
    "norm_linear": dict(M=200, N=512, K=576),
    "lora": dict(M=200, N=512, K=576, RANK=64),
    "router": dict(S=200, E=128, K=1024),
    "bmm": dict(B=3, M=200, N=256, K=320),
    "bmm_transposed": dict(B=3, M=200, N=256, K=320),
    "conv2d": dict(B=2, C=64, H=16, WIDTH=16, O=64, R=3, stride=1),
    "latent_attention": dict(L=2, H=16, RANK=512, ROPE=64, N=1100, length=[1100, 300], scale=0.04),
    "masked_attention": dict(B=2, N=197, H=4, D=64),
    "rwkv6": dict(B=2, L=40, H=4, D=64),
    "linear_attention": dict(B=2, L=40, K=128, V=128),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_SIZES)
def test_real_sizes(name, compiled_backend):
    trial = trial_of(KERNELS[name], T="bf16", **REAL_SIZES[name])
    got = assert_passes(trial, compiled_backend)
    for row in trial.rows[:1]:
        trial.ensure_invariant(got, row, compiled_backend)


def test_stores_that_tile_an_output_need_no_zero_fill():
    assert len(first_trial("interleaved_rope").program.body) == 2
