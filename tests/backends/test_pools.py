"""`distinct` slots of a pool, and the library's kernels for packed sequences."""

import math

import numpy as np
import pytest
from calls import assert_same_bits, call, ints, normal
from support import BF16, F32, HOPPER, has_gpu

import deg
from deg.backends.code import plan_for
from deg.checking import Mismatch, Trial
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant
from deg.compiler.target import Target

SPECS = """
@kernel(batch=B, dynamic=[N], distinct=[slot])
def bump(pool: inout(f32[N, K, D]), slot: i32[B], x: f32[B, D]):
    pool[slot[b], k, d] = 2 * pool[slot[b], k, d] + x[b, d]

@kernel(batch=B, dynamic=[N], distinct=[slot])
def shift(pool: inout(f32[N, K, D]), slot: i32[B], x: f32[B, D], *, y: out(f32[B, D])):
    pool[slot[b], k, d] = pool[slot[b], k + 1, d] if k < K - 1 else x[b, d]
    y[b, d] = pool[slot[b + 1], 0, d]
"""
SLOT, START = ints(3, -1, 0, 7, -1, 4), ints(1, 6, 8, 8, 9, 9, 11)


def test_a_pool_is_updated_in_place(load, backend):
    pool, x = normal(5, 3, 70), normal(6, 70)
    doubled, shifted = pool.copy(), pool.copy()
    for b in (0, 2, 5):
        doubled[SLOT[b]] = 2 * pool[SLOT[b]] + x[b]
        shifted[SLOT[b]] = [*pool[SLOT[b], 1:], x[b]]
    assert_same_bits(call(load(SPECS).bump, backend, pool, SLOT, x), doubled)
    got, y = call(load(SPECS).shift, backend, pool, SLOT, x)
    assert_same_bits(got, shifted)
    assert_same_bits(y, np.stack([pool[one, 0] if 0 <= one < 5 else np.zeros_like(x[0]) for one in [*SLOT[1:], 0]]))


@pytest.mark.parametrize("target", [Target("wgsl"), HOPPER], ids=["wgsl", "hopper"])
@pytest.mark.parametrize("name", ["bump", "shift", "ragged_delta_rule", "ragged_conv"])
def test_the_work_does_not_follow_the_size_of_the_pool(name, target, load):
    spec = (deg.ops if name.startswith("ragged") else load(SPECS))[name].spec
    sizes = {one: 4 if one == "K" and name != "ragged_delta_rule" else 32 for one in spec.dimensions}
    fixed = tuple(one for one in sizes.items() if one[0] not in spec.run_time)
    plan = plan_for(elaborate(spec, Variant(fixed)), target)

    def work(entries):
        values = sizes | {"N": entries, "activate": True}
        launches = plan.launches(values)
        return [one.groups for one in launches], sum(plan.scratch_bytes(launches, values).values())

    assert work(32) == work(32_000)
    touched = math.prod(sizes[one] for one in ("B", "K", "D") if one in sizes) * 4
    assert work(32)[1] <= (0 if name == "bump" else 1.1 * touched)


def test_repeats_on_the_host_are_refused(load, backend):
    import torch

    kernel, pool, x = load(SPECS).bump, torch.zeros(5, 3, 70), torch.ones(3, 70)
    for convert in (list, np.array, torch.tensor):
        for _ in range(3):  # a call that has been seen before takes a shorter way
            kernel(pool, convert([9, 9, 1]), x, backend=backend)
        before = pool.clone()
        with pytest.raises(deg.ArgumentError, match="values of `slot` should differ, but 4 is there twice"):
            kernel(pool, convert([4, 1, 4]), x, backend=backend)
        assert torch.equal(pool, before)


def delta_inputs(dtype):
    q, k, v = normal(12, 1, 32, dtype=dtype), normal(12, 1, 32, dtype=dtype, seed=1), normal(12, 2, 8, dtype=dtype)
    return [q, k, v, -abs(normal(12, 2)) / 4, abs(normal(12, 2, seed=1)) % 1], normal(5, 2, 32, 8)


def sequences(pool):
    for slot, low, high in zip(SLOT, START, START[1:], strict=False):
        kept = 0 <= slot < len(pool)
        yield slot if kept else None, slice(low, high), pool[slot][None] if kept else np.zeros_like(pool[:1])


@pytest.mark.parametrize("dtype", [F32, BF16] if has_gpu() else [F32], ids=str)
def test_ragged_delta_rule_has_the_bits_of_fork_delta_rule(dtype, backend):
    tokens, pool = delta_inputs(dtype)
    after, o = call(deg.ops.ragged_delta_rule, backend, *tokens, pool, SLOT, START)
    for slot, own, state in sequences(pool):
        arguments = [one[None, own] for one in tokens]
        want, store = call(deg.ops.fork_delta_rule, backend, *arguments, state, ints(0), store=state)
        assert_same_bits(o[own], want[0])
        if slot is not None:
            assert_same_bits(after[slot], store[0])
    assert_same_bits(after[1:3], pool[1:3])
    assert not o[[0, 11]].any()


@pytest.mark.parametrize("dtype", [F32, BF16] if has_gpu() else [F32], ids=str)
def test_ragged_conv_has_the_bits_of_causal_conv(dtype, backend):
    x, w, pool = normal(12, 40, dtype=dtype), normal(40, 4, dtype=dtype), normal(5, 3, 40, dtype=dtype)
    options = dict(bias=normal(40, dtype=dtype), activate=True)
    after, y = call(deg.ops.ragged_conv, backend, x, w, pool, SLOT, START, **options)
    for slot, own, history in sequences(pool):
        kept, want = call(deg.ops.causal_conv, backend, x[None, own], w, history, ints(len(x[own])), **options)
        assert_same_bits(y[own], want[0])
        if slot is not None:
            assert_same_bits(after[slot], kept[0])


def test_a_recorded_step_replays_with_other_lengths_and_slots(backend):
    device, (tokens, pool), w = deg.device(backend), delta_inputs(F32), normal(8, 4)
    histories = normal(5, 3, 8)

    def step(q, k, v, g, beta, pool, histories, w, slot, start):
        mixed = deg.ops.ragged_conv(v[:, 0], w, histories, slot, start, backend=backend)
        return mixed, deg.ops.ragged_delta_rule(q, k, v, g, beta, pool, slot, start, backend=backend), pool, histories

    held = [device.array(one) for one in (*tokens, pool, histories, w, -np.ones_like(SLOT), 0 * START)]
    with device.record() as graph:
        results = step(*held)
    for slot, start in ((SLOT, START), (ints(1, 3, -1, -1, -1, -1), ints(0, 1, 12, 12, 12, 12, 12))):
        held[-2].write(slot)
        held[-1].write(start)
        graph.replay()
        for got, want in zip(results, step(*tokens, pool, histories, w, slot, start), strict=True):
            assert_same_bits(got.numpy(), want)


def test_deg_check_holds_packed_rows_to_their_bits():
    spec = deg.ops.ragged_conv.spec
    trial = Trial(deg.ops.ragged_conv, spec, spec.cases[0])
    assert trial.check("reference").invariant
    for name, place in ("y", (19, 0)), ("pool", (4, 2, 0)):
        spoilt = {key: one.copy() for key, one in trial.expected.items()}
        spoilt[name][place] = np.nextafter(spoilt[name][place], np.inf)
        with pytest.raises(Mismatch, match=f"`{name}` is not invariant"):
            trial.ensure_invariant(spoilt, 3, "reference")
