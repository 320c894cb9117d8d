"""Library kernels on the inputs at which a plainer formula goes wrong."""

import math

import numpy as np
import pytest
from calls import assert_close, call, ints, normal
from support import BF16, F16, F32

import deg
from deg import ops

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(("width", "group"), [(960, 128), (960, 120), (576, 128), (200, 48), (101, 32), (40, 64)])
def test_linear_int4_with_a_short_last_group(width, group, backend):
    x, scales = normal(2, width), normal(5, math.ceil(width / group))
    q = np.random.default_rng(0).integers(0, 16, (5, width + width % 2), np.uint8)
    got = call(ops.linear_int4, backend, x, q[:, ::2] | q[:, 1::2] << 4, scales, group=group)
    assert_close(got, x @ ((q[:, :width] - 8.0) * scales[:, np.arange(width) // group]).T)


@pytest.mark.parametrize("group", [None, 0, -128, 64, 256])
def test_linear_int4_refuses_a_group_that_does_not_fit_the_scales(group):
    with pytest.raises(deg.ArgumentError, match="`group` is the count of values that share a scale"):
        ops.linear_int4(normal(2, 576), np.zeros((3, 288), np.uint8), normal(3, 5), group, backend="reference")


@pytest.mark.parametrize("width", [3, 768, 5000])
def test_layer_norm_of_rows_with_little_or_no_variance(width, backend):
    x = np.array([[777.7], [-1e9], [1e4]], F32) + np.array([[0], [0], [1]], F32) * normal(width)
    got, last = call(ops.layer_norm, backend, x), x[2].astype(float)
    assert (got[:2] == 0).all()
    assert_close(got[2], (last - last.mean()) / math.sqrt(last.var() + 1e-5))


@pytest.mark.parametrize(("width", "dtype"), [(4, F32), (301, F16), (9001, BF16)], ids=str)
@pytest.mark.parametrize("temperature", [0, 1])
def test_sample_takes_a_nan_logit_as_absent(width, dtype, temperature, backend):
    logits = np.full((5, width), NAN, dtype)
    logits[0, -4:], logits[1, 2], logits[2, 1:3], logits[3] = [0, NAN, 90, 1], -1e4, [7, INF], -INF
    got = call(ops.sample, backend, logits, np.full(5, temperature, F32), ints(1, 2, 3, 4, 5), ints(0, 1, 0, 1, 0))
    assert got.tolist() == [width - 2, 2, 2, 0, 0]


FACTORS = (569420461, 1935289751)


def hashed(x, factors=FACTORS):
    for factor in (*factors, 1):
        x = (x ^ x >> 16) * np.uint32(factor)
    return x


def unhashed(x):
    return hashed(x, [pow(factor, -1, 2**32) for factor in reversed(FACTORS)])


def draws(backend, *arguments):
    """The reference's tokens for many rows. The backend must agree on a few of the least and the greatest."""
    tokens = call(ops.sample, "reference", *arguments)
    some = np.argsort(tokens, kind="stable")[np.r_[:5, -5:0]]
    assert call(ops.sample, backend, *(one[some] for one in arguments)).tolist() == tokens[some].tolist()
    return tokens


def test_sample_draws_by_the_softmax(backend):
    rows, logits = 20000, np.array([0, 1, -2, 0.5, -4], F32)
    seeds, places = np.arange(rows, dtype=np.int32) // 50, np.arange(rows, dtype=np.int32) % 50
    tokens = draws(backend, np.tile(logits, (rows, 1)), np.full(rows, 2, F32), seeds, places)
    expected = np.exp(logits / 2) / np.exp(logits / 2).sum() * rows
    assert (np.abs(np.bincount(tokens) - expected) < 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize(("logit", "rarity"), [(-9, 12), (-16, 23), (-22, 31), (-24, 31)])
def test_sample_draws_unlikely_tokens_as_often_as_it_should(logit, rarity, backend):
    """No test can wait for a chance of e**-24. So each row's position is solved for, to give the unlikely token a hash
    among the luckiest 2**-rarity of all, and the count is held to the probability given that.
    """
    rows, width, generator = 2000, 256, np.random.default_rng(0)
    seeds, unlikely = generator.integers(0, 2**32, rows, np.uint32), generator.integers(1, width, rows, np.uint32)
    gap = generator.integers(0, 2 ** (31 - rarity), rows, np.uint32)
    bits = (gap >> 8 ^ np.uint32(2**23 - 1)) | (gap & 255) << 24 | generator.integers(0, 2, rows, np.uint32) << 23
    places = unhashed(unhashed(bits) ^ unlikely) - hashed(seeds)
    logits = np.full((rows, width), -INF, F32)
    logits[:, 0], logits[np.arange(rows), unlikely] = 0, logit
    tokens = draws(backend, logits, np.ones(rows, F32), seeds.view(np.int32), places.view(np.int32))
    # Its exponential variate is then uniform below 2**-rarity, and must be under e**logit times that of token 0.
    ratio = math.exp(logit) * 2**rarity
    expected = rows * ratio * -math.expm1(-1 / ratio)
    assert abs((tokens == unlikely).sum() - expected) < 4 * math.sqrt(expected)
