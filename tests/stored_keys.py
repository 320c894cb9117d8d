"""One sequence's keys and values, laid out as each attention kernel takes them. Spare memory holds NaN."""

from typing import NamedTuple

import numpy as np
from calls import assert_close, assert_same_bits, call, ints, normal, outputs_of

import deg
from deg.compiler.dtypes import DTYPES


class Sequence(NamedTuple):
    q: np.ndarray
    """The queries of its last positions."""
    k: np.ndarray
    v: np.ndarray

    @staticmethod
    def of(queries, keys, heads=(2, 1), depth=16, dtype="f32", seed=0):
        shapes = (queries, heads[0], depth), *[(keys, heads[1], depth)] * 2
        return Sequence(*(normal(*one, dtype=DTYPES[dtype].numpy, seed=3 * seed + n) for n, one in enumerate(shapes)))

    @property
    def positions(self):
        return np.arange(len(self.k) - len(self.q), len(self.k), dtype=np.int32)

    def last(self, count):
        return self._replace(q=self.q[-count:])


def padded(x, before, room):
    """`x` from row `before` on, among `room` rows."""
    whole = np.full((room, *x.shape[1:]), np.nan, x.dtype)
    whole[before : before + len(x)] = x
    return whole


def pages_of(sequences, size):
    """Keys, values and the table of their shuffled pages."""
    slots = -(-max(len(one.k) for one in sequences) // size)
    order = np.random.default_rng(size).permutation(len(sequences) * slots)
    caches = (np.concatenate([padded(one[side], 0, slots * size) for one in sequences]) for side in (1, 2))
    k, v = (cache.reshape(-1, size, *cache.shape[1:])[order] for cache in caches)
    return k, v, np.argsort(order).astype(np.int32).reshape(-1, slots)


def plain(device, one):
    return outputs_of(deg.ops.attention, device, one.q[None], one.k[None], one.v[None], causal=True, lse=True)["o"][0]


def cached(device, one, shift, **options):
    k, v = (padded(x, shift, shift + len(x) + 2).swapaxes(0, 1)[None] for x in (one.k, one.v))
    return call(deg.ops.cached_attention, device, one.q[None], k, v, one.positions[None], ints(shift), **options)[0]


def paged(device, one, size, **options):
    return call(deg.ops.paged_attention, device, one.q[None], *pages_of([one], size), ints(len(one.k)), **options)[0]


def forked(device, one, cuts, room=0, **options):
    """A row for each fork point. All share one prefix, as far as each uses it."""
    room = room or len(one.k) - min(cuts) + 3
    pool = [padded(x[: max(cuts)], 3, max(cuts) + 5).swapaxes(0, 1) for x in (one.k, one.v)]
    own = [np.stack([padded(x[cut:], 0, room).swapaxes(0, 1) for cut in cuts]) for x in (one.k, one.v)]
    q, places = np.stack([one.q] * len(cuts)), (one.positions[0] - ints(*cuts), ints(*[3] * len(cuts)), ints(*cuts))
    return outputs_of(deg.ops.fork_attention, device, q, *pool, *own, *places, lse=True, **options)["o"]


def ragged_arguments(sequences, size):
    seq = ints(*(row for row, one in enumerate(sequences) for _ in one.q))
    q, pos = (np.concatenate(part) for part in zip(*((one.q, one.positions) for one in sequences), strict=True))
    return q, *pages_of(sequences, size), seq, pos


def ragged(device, sequences, size, shuffled=False, **options):
    """Each sequence's outputs."""
    q, k, v, table, seq, pos = ragged_arguments(sequences, size)
    order = np.random.default_rng(0).permutation(len(q)) if shuffled else np.arange(len(q))
    o = call(deg.ops.ragged_attention, device, q[order], k, v, table, seq[order], pos[order], **options)
    return np.split(o[np.argsort(order)], np.cumsum([len(one.q) for one in sequences])[:-1])


def check_forks(device, one, want, cuts, **options):
    for cut, got in zip(cuts, forked(device, one, cuts, **options), strict=True):
        assert_same_bits(got, want[-len(one.q) :], f"a fork at {cut}, among {cuts},")


def check_five_kernels(device, one, chunk, sizes=(16,)):
    """`one` has over two chunks of keys, and few enough queries for all of them to lie in the last."""
    want, step, last = plain(device, one), one.last(1), int(one.positions[0])
    assert_close(want[-1:], plain("reference", step))
    assert_same_bits(cached(device, step, 7), want[-1:], "a padded cache")
    for size in sizes:
        assert_same_bits(paged(device, step, size), want[-1:], f"pages of {size}")
        assert_same_bits(ragged(device, [one], size)[0], want, f"ragged pages of {size}")
    for tokens in (step, one):
        check_forks(device, tokens, want, [0, 5, chunk - 3, chunk, chunk + 41])
        check_forks(device, tokens, want, [2 * chunk - 1, 2 * chunk, last])
