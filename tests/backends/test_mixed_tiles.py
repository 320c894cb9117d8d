"""Forks of several prefixes keep their bits, whichever tiles and workgroups take them."""

import dataclasses

import numpy as np
import pytest
from calls import adjusted, assert_close, assert_same_bits, call, ints, normal
from stored_keys import Sequence, plain

import deg
from deg.backends.triton import tiles
from deg.compiler.ir.tile import Axis
from deg.compiler.schedules.tiles import AttendTiles

SPEC = """
    @kernel(batch=B, dynamic=[P])
    def by_prefix(q: f16[B, 4, 16], k: f16[P, 16], start: i32[B], length: i32[B], own: f16[B, 4, 16], *,
                  o: out(f16[B, 4, 16])):
        o[b, h, e] = attend(
            {sum(q[b, h, d] * k[start[b] + n, d] for d in 16): k[start[b] + n, e] for n in range(min(length[b], P))},
            {sum(q[b, h, d] * own[b, n, d] for d in 16): own[b, n, e] for n in range(1, 4)},
        )
"""


@pytest.mark.parametrize("remedy", ["parts_mixed_rows", "spreads_rounds"])
def test_mixed_tiles_beside_a_plain_one(remedy, load, monkeypatch):
    """A tile has 8 forks, and the pool 5 slots. Only shaders' rules ask for these, but they compile slowly."""
    by_rule = tiles.TritonTiles.attend

    def with_remedy(rules, shape):
        found = by_rule(rules, shape)
        small, large = (
            dataclasses.replace(found.serial, rows=Axis("query", rows, 0), threads=2 * rows) for rows in (16, 32)
        )
        return AttendTiles(64, ((16, small), (None, large)), large, **{remedy: True})

    monkeypatch.setattr(tiles.TritonTiles, "attend", with_remedy)
    device, kernel = adjusted("triton", name=remedy), load(SPEC).by_prefix
    q, k, own = (normal(*shape, dtype=np.float16) for shape in [(22, 4, 16), (300, 16), (22, 4, 16)])
    start, length = ints(*[5] * 10, *[50] * 3, *[0] * 4, *range(5)), ints(*[290] * 8, *[70] * 7, 0, *[64] * 6)
    got = call(kernel, device, q, k, start, length, own)
    assert_close(got, call(kernel, "reference", q, k, start, length, own))


def test_tiles_of_8_and_16_lanes_agree_without_matrix_units():
    device, one = adjusted("vulkan", cores=33, matrices=()), Sequence.of(20, 150, (4, 1), 80, "f16")
    want = plain(device, one)
    assert_close(want, plain("reference", one))
    assert_same_bits(plain(device, one.last(1)), want[-1:])


@pytest.mark.gpu
@pytest.mark.parametrize("run", [1, 7, 16, 40])
def test_forks_of_several_prefixes_at_a_models_size(run, compiled_backend):
    rows, lengths = 70, ints(2048, 1500, 0, 77, 1024)
    prefix, starts = np.arange(rows) // run % len(lengths), np.cumsum(lengths, dtype=np.int32) - lengths
    pools = [normal(8, lengths.sum(), 128, dtype=np.float16, seed=seed) for seed in (1, 2)]
    own = [normal(rows, 8, 90, 128, dtype=np.float16, seed=seed) for seed in (3, 4)]
    q, places = normal(rows, 1, 32, 128, dtype=np.float16), (ints(*range(rows)), starts[prefix], lengths[prefix])

    def outputs(device, some):
        return call(deg.ops.fork_attention, device, q[some], *pools, *(one[some] for one in (*own, *places)))

    together = outputs(compiled_backend, slice(None))
    for row in range(0, rows, 3):
        assert_same_bits(outputs(compiled_backend, [row])[0], together[row])
    assert_close(together[-1:], outputs("reference", [-1]))
