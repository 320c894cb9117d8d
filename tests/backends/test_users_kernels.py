"""Kernels from real models that are not in the library: the examples, and those in tests/kernels."""

from functools import cache

import formulas_of_users_kernels
import pytest
from calls import assert_passes
from formulas import assert_follows_formula
from support import ROOT

import deg
from deg.backends.code import plan_for
from deg.checking import Trial
from deg.compiler.target import Target

KERNELS = deg.load(ROOT / "examples", ROOT / "tests" / "kernels")


@cache
def first_trial(name):
    kernel = KERNELS[name]
    return Trial(kernel, kernel.spec, kernel.spec.cases[0])


@pytest.mark.parametrize("name", list(KERNELS))
def test_kernel(name, backend):
    trial = first_trial(name)
    got = assert_passes(trial, backend)
    assert_follows_formula(getattr(formulas_of_users_kernels, name), trial, got)
    for row in trial.rows[:1]:
        trial.ensure_invariant(got, row, backend)


@pytest.mark.parametrize(
    ("schedule", "names"),
    [
        ("contract", "geglu norm_linear conv2d bmm bmm_transposed cross_entropy router lora"),
        ("attend", "latent_attention packed_attention masked_attention"),
        ("scan", "rwkv6 discounted_returns linear_attention"),
    ],
)
def test_they_get_the_fast_schedules(schedule, names):
    for name in names.split():
        plan = plan_for(first_trial(name).program, Target("triton", architecture="sm_90", cores=132))
        assert schedule in {kernel.schedule for kernel in plan.kernels}, name


def test_stores_that_tile_an_output_need_no_zero_fill():
    assert len(first_trial("interleaved_rope").program.body) == 2
