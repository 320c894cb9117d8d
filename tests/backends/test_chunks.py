"""Recurrences in chunks: their results, the schedules that they get, and the bits that `chunk_delta_rule` promises."""

from functools import cache

import numpy as np
import pytest
from calls import assert_close, assert_passes, assert_same_bits, call, ints, normal, trial_of
from support import BF16, F16, HOPPER, ROOT, is_thorough

import deg
from deg.backends.code import plan_for
from deg.checking import Trial
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir import host
from deg.compiler.ir.plan import Repeat
from deg.compiler.ir.program import Variant
from deg.compiler.ir.tile import Dot, flatten
from deg.compiler.target import Target

# The last schedule of each, and a backend to run it on. A GPU, or DEG_TEST_SLOW, runs each on all.
KERNELS = {
    "gla": ("carry", "triton"),
    "normalised": ("carry", "vulkan"),
    "packed": ("carry", "triton"),
    "squares": ("carry", "vulkan"),
    "outer_only": ("carry", "vulkan"),
    "projected": ("scan", "webgpu"),
    "chosen": ("scan", "vulkan"),
    "block_sums": ("scan", "vulkan"),
    "two_levels": ("scan", "webgpu"),
}
EVERYWHERE = is_thorough()
RUNS = [
    (name, one)
    for name, (_, own) in KERNELS.items()
    for one in ("triton", "vulkan", "webgpu")
    if EVERYWHERE or one == own
]


@cache
def trial(name):
    kernel = deg.load(ROOT / "tests/kernels/loops.deg")[name]
    return Trial(kernel, kernel.spec, kernel.spec.cases[0])


@pytest.mark.parametrize(("name", "device"), RUNS)
def test_results(name, device):
    assert_passes(trial(name), device)


@pytest.mark.parametrize("target", [Target("wgsl"), HOPPER], ids=["wgsl", "hopper"])
@pytest.mark.parametrize("name", KERNELS)
def test_only_the_carry_is_serial(name, target):
    plan = plan_for(trial(name).program, target)
    assert plan.kernels[-1].schedule == KERNELS[name][0]
    assert not any(isinstance(step, Repeat) for step in plan.steps)
    types = {one.left.dtype for kernel in plan.kernels for one in flatten(kernel.body) if isinstance(one, Dot)}
    assert types == (set() if name in ("block_sums", "two_levels") else {"f16"})


def test_scratch_and_work_at_a_models_size():
    variant = Variant((("H", 16), ("HV", 32), ("K", 128), ("V", 128)), (("G", "f32"), ("T", "bf16"), ("U", "bf16")))
    plan = plan_for(elaborate(deg.ops.chunk_delta_rule.spec, variant), HOPPER)
    for length in (4096, 40960):
        values = {"B": 1, "L": length, "N": 1}
        launches = plan.launches(values)
        assert [one.kernel.schedule for one in launches] == ["rows", "contract", "scan", "carry"]
        assert sum(plan.scratch_bytes(launches, values).values()) < length * 128 * 2 * (16 + 16 + 32 + 32)
    dots = [one for one in flatten(launches[-1].kernel.body) if isinstance(one, Dot)]
    assert [one.left.dtype for one in dots] == ["bf16"] * 8  # no product is taken twice


def delta_inputs(rows, length, heads, width, columns, dtype):
    q, k = (normal(rows, length, 1, width, dtype=dtype, seed=seed) for seed in (0, 1))
    g, beta = -abs(normal(rows, length, heads)) / 16, abs(normal(rows, length, heads, seed=1)) % 1
    g[:, 40] = -np.inf
    tokens = [q, k, normal(rows, length, heads, columns, dtype=dtype), g.astype(dtype), beta.astype(dtype)]
    return tokens, normal(rows, heads, width, columns)


def check_promises(device, tokens, state):
    def run(kernel, part, before, rows=slice(None)):
        order = ints(*range(len(before[rows])))
        return call(kernel, device, *(one[rows, part] for one in tokens), before[rows], order, store=before[rows])

    o, last = run(deg.ops.chunk_delta_rule, slice(None), state)
    for got, want in zip((o, last), run(deg.ops.fork_delta_rule, slice(None), state), strict=True):
        assert_close(got, want, o.dtype)
    head, middle = run(deg.ops.chunk_delta_rule, slice(64), state)
    tail, end = run(deg.ops.chunk_delta_rule, slice(64, None), middle)
    assert_same_bits(np.concatenate([head, tail], 1), o)
    assert_same_bits(end, last)
    # One row alone decodes a token by running its open chunk again.
    assert_same_bits(run(deg.ops.chunk_delta_rule, slice(64, 67), middle, slice(-1, None))[0], o[-1:, 64:67])


def test_the_promises_of_chunk_delta_rule(shader_backend):
    """These sizes and types are the library's case's, whose code has been compiled."""
    check_promises(shader_backend, *delta_inputs(2, 70, 1, 24, 20, F16))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16, np.float32], ids=str)
def test_the_promises_at_a_models_size(dtype, compiled_backend):
    check_promises(compiled_backend, *delta_inputs(3, 1000, 4, 128, 128, dtype))


@pytest.mark.parametrize(("keys", "values"), [(1, 3), (8, 8)])
def test_a_small_state_is_carried_as_a_large_one_is(keys, values):
    small = trial_of(deg.ops.chunk_delta_rule, B=1, L=70, H=1, HV=1, K=keys, V=values, N=1, h0_idx=[0])
    assert plan_for(small.program, Target("wgsl")).kernels[-1].schedule == "carry"
    assert_passes(small, "triton")


def test_a_loop_of_proved_length_is_not_estimated_by_the_sequences():
    """The estimate cuts a dispatch into submissions, so their number would grow with the square of the tokens."""
    program = trial_of(deg.ops.chunk_delta_rule, B=1, L=3, H=1, HV=1, K=16, V=16, N=1, h0_idx=[0]).program
    running_sums = plan_for(program, Target("glsl")).kernels[0]
    short, long = (host.evaluate(running_sums.iterations, {"B": 1, "L": tokens, "N": 1}) for tokens in (4096, 40960))
    assert 0 < short == long < 100
