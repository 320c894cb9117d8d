"""The listed form of attention: any order and skew of tokens, within bounded work and memory."""

import math

import numpy as np
import pytest
from calls import adjusted, assert_close, assert_same_bits, call, ints, normal
from stored_keys import Sequence, paged, plain, ragged, ragged_arguments
from support import HOPPER, library
from test_where_keys_are_stored import slow

import deg
from deg.backends.code import plan_for
from deg.backends.triton import tiles
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant
from deg.compiler.schedules import attend_listed
from deg.compiler.schedules.parts import work_lists


def step(chunk):
    """Decodes of several lengths, a few speculated tokens, a prompt, and the end of a long one."""
    counts = [(1, 2 * chunk + 7), (1, 3), (2, chunk + 1), (11, 11), (9, chunk + 5)]
    return [Sequence.of(*one, seed=seed) for seed, one in enumerate(counts)]


def assert_as_alone(device, sequences, outputs, **options):
    for one, got in zip(sequences, outputs, strict=True):
        assert_same_bits(got[-1:], ragged(device, [one.last(1)], 16, **options)[0])
        assert_close(got, paged("reference", one, 16, **options))


@pytest.mark.parametrize("name", ["vulkan", pytest.param("webgpu", marks=slow)])
def test_shuffled_tokens_have_the_bits_that_they_have_alone(name):
    """A large GPU's rules give two sizes of tile. With no limit on loops, the grids are for a usual call."""
    device, sequences = adjusted(name, cores=33, loop_limit=0, matrices=()), step(512)
    assert_as_alone(device, sequences, ragged(device, sequences, 16, shuffled=True))


@pytest.mark.parametrize("scarce", ["slots", "workgroups", "window"])
def test_a_step_that_outgrows_what_is_set_aside(scarce, monkeypatch):
    monkeypatch.setattr(tiles, "_SPLIT", 64)
    match scarce:
        case "slots":  # the longest decode then gets two items for its three chunks, and the other tiles one
            monkeypatch.setattr(attend_listed, "MOST_SLOTS", 2)
        case "workgroups":
            monkeypatch.setattr(attend_listed, "_THREADS_A_CORE", 1)
        case "window":
            monkeypatch.setattr(work_lists, "WINDOW", 8)
    device, sequences, window = adjusted("triton", cores=1, name=scarce), step(64), 70 * (scarce == "window")
    assert_as_alone(device, sequences, ragged(device, sequences, 16, True, window=window), window=window)


def test_a_tile_that_comes_after_the_last_slot_in_a_shader(monkeypatch):
    monkeypatch.setattr(attend_listed, "MOST_SLOTS", 5)
    device, sequences = adjusted("vulkan", name="five slots"), [Sequence.of(2, 600, seed=n) for n in range(3)]
    for one, got in zip(sequences, ragged(device, sequences, 16), strict=True):
        assert_close(got, paged("reference", one, 16))


def test_indices_out_of_range_are_padding(compiled_backend):
    one = Sequence.of(6, 30)
    q, k, v, table, seq, pos = ragged_arguments([one], 16)
    seq[:3], pos[3:5] = (-1, 1, 2**31 - 1), (-1, -(2**31))
    o = call(deg.ops.ragged_attention, compiled_backend, q, k, v, table, seq, pos)
    assert not o[:5].any()
    assert_same_bits(o[5:], ragged(compiled_backend, [one.last(1)], 16)[0])
    # A page that does not exist holds zeros, and no position reaches beyond the table.
    wild = (
        q,
        np.nan_to_num(k),
        np.nan_to_num(v),
        ints(-5, 2**31 - 1, 1)[None],
        0 * seq,
        ints(0, 9, 20, 47, 48, 2**31 - 1),
    )
    assert_close(*(call(deg.ops.ragged_attention, device, *wild) for device in (compiled_backend, "reference")))


def test_a_recorded_call_replays_with_other_lengths(shader_backend):
    device, sequences = deg.device(shader_backend), [Sequence.of(6, n, seed=n) for n in (600, 40)]
    q, k, v, table, seq, pos = ragged_arguments(sequences, 16)
    arrays = [device.array(one) for one in (q, k, v, table, np.full_like(seq, -1), pos)]
    with device.record() as graph:
        o = deg.ops.ragged_attention(*arrays)
    for places in ((seq, pos), (0 * seq, ints(*range(505, 517))), (seq[::-1].copy(), 0 * pos + 30)):
        for array, values in zip(arrays[4:], places, strict=True):
            array.write(values)
        graph.replay()
        assert_close(o.numpy(), call(deg.ops.ragged_attention, "reference", q, k, v, table, *places))


USERS = """
    @kernel(batch=B, dynamic=[L, N, SLOTS])
    def by_slot(q: f32[B, L, 3, 16], k: f32[SLOTS, N, 16], slot: i32[B], past: i32[B], *, o: out(f32[B, L, 3, 16]),
                lse: out(f32[B, L, 3])):
        score[b, l, h, n] = sum(q[b, l, h, d] * k[slot[b], n, d] for d in 16) / 4
        o[b, l, h, e], lse[b, l, h] = attend({score[b, l, h, n]: k[slot[b], n, e] for n in range(past[b] + l + 1)})

    @kernel(batch=B, dynamic=[N])
    def many_heads(q: f32[B, 2, 20, 16], k: f32[2, N, 16], first: i32[B, 2], count: i32[B], *,
                   o: out(f32[B, 2, 20, 16])):
        score[b, g, h, n] = sum(q[b, g, h, d] * k[g, n, d] for d in 16) / 4
        o[b, g, h, e] = attend({score[b, g, h, n]: k[g, n, e] for n in range(first[b, g], first[b, g] + count[b])})
"""


def test_users_specs_are_listed_too(load, monkeypatch):
    monkeypatch.setattr(tiles, "_SPLIT", 64)
    kernels, device = load(USERS), adjusted("triton", cores=4, name="for users' specs")
    calls = [
        (kernels.by_slot, normal(3, 3, 3, 16), normal(2, 90, 16), ints(1, 0, 1), ints(70, 0, 62)),
        (
            kernels.many_heads,
            normal(2, 2, 20, 16),
            normal(2, 99, 16),
            np.array([[0, 9], [9, 9]], np.int32),
            ints(70, 5),
        ),
    ]
    for kernel, *arguments in calls:
        assert "list" in [one.schedule for one in plan_for(elaborate(kernel.spec, Variant()), HOPPER).kernels]
        for got, want in zip(*(call(kernel, one, *arguments) for one in (device, "reference")), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize(
    ("tokens", "pages", "slots"),
    [(1, 4, 8192), (4, 64, 2048), (64, 9088, 268), (2048, 5599, 256), (200_000, 10**6, 8192)],
)
def test_scratch_and_grids_follow_the_call_and_not_the_table(tokens, pages, slots):
    sizes, types = (("HQ", 32), ("D", 128), ("SIZE", 16), ("HK", 8)), (("C", "bf16"), ("T", "bf16"))
    plan = plan_for(elaborate(library()["ragged_attention"], Variant(sizes, types)), HOPPER)
    values = {"S": tokens, "PAGES": pages, "B": 64, "SLOTS": slots}
    launches = plan.launches(values)
    inputs_and_outputs = 2 * 2 * 128 * (tokens * 32 + pages * 16 * 8) + 4 * 64 * slots
    assert sum(plan.scratch_bytes(launches, values).values()) <= min(inputs_and_outputs / 3, 2**27)
    assert max(one.groups for one in launches) <= 32 * HOPPER.cores + math.ceil(0.6 * tokens)


@pytest.mark.parametrize(
    ("name", "sizes", "dispatches"),
    [
        ("ragged_attention", {"S": 16, "SLOTS": 64}, 1),
        ("ragged_attention", {"S": 1, "SLOTS": 65}, 2),
        ("ragged_attention", {"S": 512, "SLOTS": 64}, 4),
        ("paged_attention", {"L": 1, "SLOTS": 64}, 1),
    ],
)
def test_few_tokens_with_one_chunk_take_one_dispatch(name, sizes, dispatches):
    fixed, types = (("HQ", 32), ("D", 128), ("SIZE", 16), ("HK", 8)), (("C", "bf16"), ("T", "bf16"))
    plan = plan_for(elaborate(library()[name], Variant(fixed, types[name == "paged_attention" :])), HOPPER)
    assert len(plan.launches({"PAGES": 1000, "B": 16, **sizes})) == dispatches


@pytest.mark.gpu
def test_one_dispatch_gives_the_bits_of_prefill(compiled_backend):
    one = Sequence.of(400, 490, (32, 8), 128, "f16")
    want, step = plain(compiled_backend, one)[-2:], one.last(2)
    assert_same_bits(plain(compiled_backend, step), want)
    assert_same_bits(ragged(compiled_backend, [step], 16)[0], want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "depth"), [("bf16", (32, 8), 128), ("f16", (28, 4), 64), ("f32", (4, 4), 64)]
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_serving_step_at_a_models_size(dtype, heads, depth, shuffled, compiled_backend):
    counts = [(1, 200 + 170 * n) for n in range(24)] + [(5, 3000), (9, 4100), (40, 4000), (1100, 1100), (1500, 4096)]
    sequences = [Sequence.of(*one, heads, depth, dtype, seed) for seed, one in enumerate(counts)]
    for one, got in zip(sequences, ragged(compiled_backend, sequences, 16, shuffled), strict=True):
        assert_same_bits(got, paged(compiled_backend, one, 16))
    assert_close(got[-1:], paged("reference", one.last(1), 16))
