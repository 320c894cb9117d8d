"""Neither a guess at a range's length, nor where its keys are stored, nor its padding moves a bit."""

import numpy as np
import pytest
from calls import adjusted, assert_close, assert_same_bits, call, ints, normal

import deg
from deg.backends.triton import tiles

SPECS = """
    @kernel(batch=B, dynamic=[N])
    def short_mask(q: f32[B, L, D], k: f32[B, N, D], tree: bool[L, L], past: i32[B], *, o: out(f32[B, L, D])):
        score[b, l, n] = sum(q[b, l, d] * k[b, n, d] for d in D) / 4
        seen[b, l, n] = n < past[b] or tree[l, n - past[b]]
        o[b, l, e] = attend({score[b, l, n]: k[b, n, e] for n in range(past[b] + L) if seen[b, l, n]})

    @kernel(batch=B, dynamic=[P, N])
    def two_sources(
        q: f32[B, H, D], pk: f32[P, D], ok: f32[B, N, D], plen: i32[B], olen: i32[B], *, o: out(f32[B, H, D]),
    ):
        key[b, n, d] = pk[n, d] if n < plen[b] else ok[b, n - plen[b], d]
        score[b, h, n] = sum(q[b, h, d] * key[b, n, d] for d in D) / 4
        o[b, h, e] = attend({score[b, h, n]: key[b, n, e] for n in range(plen[b] + olen[b])})

    @kernel(batch=B, dynamic=[N])
    def repeating(q: f32[B, H, D], k: f32[N, D], period: i32, count: i32[B], *, o: out(f32[B, H, D])):
        score[b, h, n] = sum(q[b, h, d] * k[n % period, d] for d in D) / 4 + sin(n)
        o[b, h, e] = attend({score[b, h, n]: k[n, e] + 1 for n in range(count[b])})

    @kernel(batch=B, dynamic=[N])
    def at_a_multiple(q: f32[B, H, D], k: f32[N, D], *, o: out(f32[B, H, D])):
        score[b, h, n] = sum(q[b, h, d] * k[n, d] for d in D) / 4
        o[b, h, e] = attend({score[b, h, n]: k[n, e] for n in range(b * 100, b * 100 + 100)})

    @kernel(batch=N, dynamic=[S])
    def packed_window(q: f32[N, D], k: f32[N, D], seq: i32[N], cu: i32[S], window: i32 = 24, *, o: out(f32[N, D])):
        score[i, n] = sum(q[i, d] * k[n, d] for d in D) / 4
        o[i, e] = attend({score[i, n]: k[n, e] for n in range(max(cu[seq[i]], i - window + 1), i + 1)})

    @kernel(batch=B, dynamic=[N])
    def long_windows(q: f32[B, D], k: f32[N, D], pos: i32[B], window: i32, *, o: out(f32[B, D])):
        score[b, n] = sum(q[b, d] * k[n, d] for d in D) / 4
        o[b, e] = attend({score[b, n]: k[n, e] for n in range(max(pos[b] - window, 0), pos[b])})

    @kernel(batch=B, dynamic=[N])
    def masked_sum(q: f32[B, C], x: f32[B, N], length: i32[B], *, y: out(f32[B, C])):
        y[b, c] = q[b, c] / sum(abs(x[b, n]) for n in N if n < length[b])
"""


@pytest.fixture
def chunk(compiled_backend, monkeypatch):
    """The keys in a chunk, or a few more. Triton's interpreter is slow, and gets short ones."""
    if compiled_backend == "triton" and deg.device("triton").software:
        monkeypatch.setattr(tiles, "_SPLIT", 64)
        return 64
    return 512 if deg.device(compiled_backend).software else 1024


def test_a_mask_shorter_than_its_keys(load, compiled_backend, chunk):
    kernel, device, keys = load(SPECS).short_mask, adjusted(compiled_backend, cores=2), 3 * chunk + 20
    q, k, tree, past = normal(3, 16, 16), normal(3, keys, 16), np.tri(16, dtype=bool), ints(keys - 16, 0, 0)
    alone = call(kernel, device, q[:1], k[:1], tree, past[:1])
    assert_same_bits(alone, call(kernel, device, q, k, tree, past)[:1])
    assert_close(alone, call(kernel, "reference", q[:1], k[:1], tree, past[:1]))


def test_keys_from_two_tensors(load, compiled_backend, chunk):
    q, pk, ok = normal(1, 4, 16), normal(4 * chunk, 16), normal(1, 2 * chunk, 16)
    lengths = ints(chunk - 9), ints(2 * chunk)
    tight, roomy = (call(load(SPECS).two_sources, compiled_backend, q, one, ok, *lengths) for one in (pk[:chunk], pk))
    assert_same_bits(tight, roomy)


def test_a_range_longer_than_any_tensor(load, compiled_backend, chunk):
    kernel, q, k, count = load(SPECS).repeating, normal(2, 4, 16), normal(40, 16), ints(3 * chunk + 5, 30)
    got = call(kernel, compiled_backend, q, k, 40, count)
    assert_same_bits(got, call(kernel, compiled_backend, q, np.pad(k, [(0, 4 * chunk), (0, 0)]), 40, count))
    assert_close(got, call(kernel, "reference", q, k, 40, count))


def test_windows_that_overlap_into_more_chunks_than_one_has(load, compiled_backend, chunk):
    kernel, q, k = load(SPECS).long_windows, normal(2, 16), normal(4 * chunk, 16)
    pos = ints(2 * chunk - 3, 3 * chunk - 5)
    together = call(kernel, compiled_backend, q, k, pos, chunk)
    assert_same_bits(call(kernel, compiled_backend, q[1:], k, pos[1:], chunk), together[1:])
    assert_close(together, call(kernel, "reference", q, k, pos, chunk))


def test_keys_that_start_at_a_multiple_of_the_row(load, compiled_backend):
    kernel, q, k = load(SPECS).at_a_multiple, normal(2, 4, 16), normal(200, 16)
    assert_same_bits(call(kernel, compiled_backend, q[1:], k[100:]), call(kernel, compiled_backend, q, k)[1:])


def test_a_window_over_packed_sequences(load, compiled_backend):
    kernel, q, k = load(SPECS).packed_window, normal(53, 16), normal(53, 16, seed=1)
    tables = ints(*[0] * 13, *[1] * 40), ints(0, 13, 53)
    packed = call(kernel, compiled_backend, q, k, *tables)
    assert_same_bits(call(kernel, compiled_backend, q[13:], k[13:], ints(*[0] * 40), ints(0, 40)), packed[13:])
    assert_close(packed, call(kernel, "reference", q, k, *tables))


def test_a_masked_sum_whose_padding_grows_past_8192(load, compiled_backend):
    q, x, length = normal(2, 16), normal(2, 8200), ints(5000, 4321)
    first, *others = (call(load(SPECS).masked_sum, compiled_backend, q, x[:, :n], length) for n in (8200, 8192, 5001))
    for other in others:
        assert_same_bits(other, first)


def test_a_softmax_padded_with_minus_infinity(compiled_backend):
    """Widths that are multiples of 8 get code of their own, and so do those over 8,192."""
    x = np.pad(normal(2, 3001), [(0, 0), (0, 5200)], constant_values=-np.inf)
    first, *others = (call(deg.ops.softmax, compiled_backend, x[:, :n])[:, :3001] for n in (3001, 3008, 8200, 8201))
    for other in others:
        assert_same_bits(other, first)
