"""On Hopper a softmax rescales its sums only when a weight would grow too large. The interpreter is given that rule."""

import dataclasses

import numpy as np
import pytest
import stored_keys
from calls import adjusted, assert_close, assert_same_bits
from stored_keys import Sequence

import deg
from deg.backends.triton.tiles import SLACK, TritonTiles


def steep(queries, keys, *sizes):
    """Scores that rise along the sequence at another rate for each query, far past what f16 weights could hold."""
    one = Sequence.of(queries, keys, *sizes)
    k = one.k.astype(np.float32) * np.linspace(0.2, 15, keys)[:, None, None]
    return one._replace(k=k.astype(one.k.dtype))


def test_weights_stay_in_range_and_follow_no_other_row(monkeypatch):
    if not deg.device("triton").software:
        pytest.skip("a GPU has the test below")
    by_rule = TritonTiles.attend

    def attend(self, shape):
        tiles = by_rule(self, shape)
        tile = dataclasses.replace(tiles.serial, slack=SLACK)
        return dataclasses.replace(tiles, split=256, parallel=((None, tile),), serial=tile)

    monkeypatch.setattr(TritonTiles, "attend", attend)
    device, one = adjusted("triton", cores=1, name="with slack"), steep(20, 330, (2, 1), 16, "f16")
    want = stored_keys.plain(device, one)
    assert_close(want, stored_keys.plain("reference", one))
    assert_same_bits(stored_keys.forked(device, one.last(1), [150])[0], want[-1:])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "depth"), [("bf16", 128), ("f16", 64)])
def test_warps_that_skip_the_rescaling_have_the_same_bits(dtype, depth):
    one = steep(700, 2048 + 750, (32, 8), depth, dtype)
    want = stored_keys.plain("triton", one)
    assert_close(want[-2:], stored_keys.plain("reference", one.last(2)))
    assert_same_bits(stored_keys.paged("triton", one.last(1), 16), want[-1:])
    for tokens in one, one.last(1):
        stored_keys.check_forks("triton", tokens, want, [5, 1024, 1500])
