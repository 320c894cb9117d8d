"""Numbers that pass from the host to a kernel arrive as they were meant."""

import numpy as np
import pytest
import torch
from support import load_text

import deg

SPEC = """
    @kernel
    def fixed(x: f32[N], p: f32, *, y: out(i32[i32(N * p)])):
        y[j] = i32(N * p)

    @kernel(dynamic=[N])
    def counted(x: f32[N], p: f32, k: i32 = i32(N * p + 1), *, y: out(i32[i32(N * p + 1)])):
        y[j] = sum(1 for n in range(0, i32(N * p + 1))) + 1000 * (k - i32(N * p + 1))

    @kernel
    def copy(x: i32[N], *, y: out(i32[N])):
        y[n] = x[n]

    @kernel
    def gather(q: u4[V], at: i32[N], *, y: out(i32[N])):
        y[n] = q[at[n]] ^ 1
"""
SEEDS = np.arange(2**31, 2**31 + 8)


@pytest.mark.parametrize(("count", "p"), [(10, 0.7), (100, 0.29), (100, 0.57)])
def test_a_whole_number_made_from_floats_is_the_same_in_a_shape_and_in_the_body(backend, count, p):
    ops, x = load_text(SPEC), np.zeros(count, np.float32)
    assert ops.fixed(x, p, backend=backend).tolist() == [int(count * p)] * int(count * p)
    assert ops.counted(x, p, backend=backend).tolist() == [int(count * p + 1)] * int(count * p + 1)


def test_uint32_is_taken_as_its_bits(backend):
    copy, words = load_text(SPEC).copy, SEEDS.astype(np.uint32)
    want, out = words.view(np.int32).tolist(), np.zeros(8, np.uint32)
    for given in (words, torch.tensor(words), torch.tensor(words.repeat(2))[::2], deg.device(backend).array(words)):
        assert np.asarray(copy(given, backend=backend)).tolist() == want
    assert copy(words, y=out, backend=backend).tolist() == SEEDS.tolist()


def test_large_seeds_draw_different_tokens_or_are_refused(backend):
    def sample(seeds):
        return deg.ops.sample(np.zeros((8, 1000), np.float32), [1] * 8, seeds, [0] * 8, backend=backend).tolist()

    assert len(set(sample(SEEDS.astype(np.uint32)))) >= 6
    assert sample(SEEDS - 8) == sample((SEEDS - 8).astype(np.int32))
    for seeds in (SEEDS, SEEDS.tolist(), torch.tensor(SEEDS)):
        with pytest.raises(deg.ArgumentError, match=r"uses the bits of `seed`, .* pass them as uint32"):
            sample(seeds)


def test_other_int64_values_saturate(backend):
    ops, far = load_text(SPEC), np.array([2**40, -(2**40), 1])
    assert ops.copy(far, backend=backend).tolist() == [2**31 - 1, -(2**31), 1]
    assert ops.gather(np.array([0x21], np.uint8), far, backend=backend).tolist() == [1, 1, 3]
