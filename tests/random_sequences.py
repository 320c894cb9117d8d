"""Seeded kernels over sequences, each with calls that lay the same sequences out in different ways.

A scene's `calls` gives the arguments of each call, and a name for each of its rows. Rows of one name must have the
same bits. The first call is small, and is held to the reference.
"""

import random
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from calls import ints, normal
from random_kernels import epilogue

from deg.compiler.dtypes import DTYPES


class Scene(NamedTuple):
    text: str
    calls: Iterable[tuple[dict, list]]


# Each: the type of the keys, where a sequence starts in the range, and the subscripts of key `n`.
_STORAGE = {
    "padded": ("S, N", "0", "seq[b], n"),
    "padded on the left": ("S, N", "first[seq[b]]", "seq[b], n"),
    "shifted": ("S, N", "0", "seq[b], n + first[seq[b]]"),
    "packed": ("N", "first[seq[b]]", "n"),
    "packed, by its end": ("N", "(first[seq[b]] + length[seq[b]] - count[b])", "n"),
    "packed, by offset": ("N", "0", "first[seq[b]] + n"),
    "at a stride": ("N", "seq[b] * stride", "n"),
    "paged": ("N", "0", "table[seq[b], n // 16] * 16 + n % 16"),
}
# `{s}` is the sequence's start, and `{p}` the query's position in it.
_RANGES = (
    "range({s}, {s} + {p} + 1)",
    "range({s}, min({s} + {p} + 1, N))",
    "range({s}, {s} + length[seq[b]])",
    "range(max({s}, {s} + {p} - window), {s} + {p} + 1)",
    "range(max({s} + {p} + 1 - window, {s}), min({s} + {p} + 1, N))",
    "range({s} + max({p} - window, 0), {s} + {p} + 1)",
    "range({s} + {p} - min({p}, window + h), {s} + {p} + 1)",
    "range({s} + {p} - window if {p} > window else {s}, {s} + {p} + 1)",
    "range({s} + {p} // 100 * 100, {s} + {p} + 1)",
    "range({s} + {p} - 5, {s} + {p} + 1)",
    "range({s} + {p} // 2, {s} + length[seq[b]])",
    "range({s} + {p} + 1) if n >= {s}",
    "N if 0 <= n - {s} <= {p}",
    "range({s} + {p} + 1) if n >= {s} and n > {s} + {p} - window",
)
_MASKS = ("", "", "n - {s} < {p} - 7 or tree[h, n - {s} - {p} + 7]", "tree[h, (n - {s}) % 8]", "(n - {s}) % 3 != 1")
_SCORES = ("dots / 4", "dots * 0.2 + slope[h] * (n - {s} - {p}) * 0.01", "3 * tanh(dots / 9) - slope[h] * 0.5")
_QUERIES = 12  # the last of each sequence


def attention(seed, chunk, large):
    """`chunk` is about the keys in a chunk. A `large` scene has heads and batches for a GPU."""
    choices = random.Random(seed)
    pick = choices.choice
    storage = list(_STORAGE)[seed % len(_STORAGE)]
    shape, start, at = _STORAGE[storage]
    span, mask, score, sources = pick(_RANGES), pick(_MASKS), pick(_SCORES), pick(["one", "one", "choice", "segments"])
    key, value, before = f"k[{at}, h // 2, d]", f"v[{at}, h // 2, e]", ""
    if sources == "choice":
        key = f"(prefix[n - {{s}}, d] if n - {{s}} < shared else {key})"
    elif sources == "segments":
        end = pick(["shared", "min(shared, P)", "count[b] // 2"])
        before = f"{{{{sum(q[b, l, h, d] * prefix[n, d] for d in D) / 4: prefix[n, e] for n in range({end})}}}}, "
    score = score.replace("dots", f"sum(q[b, l, h, d] * {key} for d in D)")
    keys = f"{{{{({score}): {value} for n in {span}{f' if {mask}' * bool(mask)}}}}}"
    mean = f"attend({before}{keys}{pick(['', ', {{slope[h]: 0}}'])})".format(s=start, p="(past[b] + l)")
    text = f"""
        @kernel(batch=B, dynamic=[L, S, N, P, PAGES])
        def random(
            q: T[B, L, H, D], k: T[{shape}, HK, D], v: T[{shape}, HK, D], prefix: T[P, D], tree: bool[H, 8],
            slope: f32[H], seq: i32[B], past: i32[B], count: i32[B], first: i32[S], length: i32[S],
            table: i32[S, PAGES], window: i32, shared: i32, stride: i32, *, y: out(f32[B, L, H, D]),
        ):
            mixed[b, l, h, e] = {mean}
            y[b, l, h, e] = {epilogue(choices, "mixed[b, l, h, e]", ["slope[h]", "q[b, l, h, e]"])}
    """
    dtype = DTYPES[pick(["bf16", "f16", "f32"] if large else ["f32", "f16"])].numpy
    heads, depth = (pick([2, 8]), pick([16, 64, 128])) if large else (2, 16)
    lengths = [chunk * pick([1, 2, 3] if large else [1, 2]) + choices.randrange(-9, 40), choices.randrange(20, 90)]
    window, shared = pick([7, 50, chunk + 30]), pick([10, chunk + 9])
    queries, prefix = normal(2, _QUERIES, heads, depth, dtype=dtype), normal(max(shared, *lengths), depth, dtype=dtype)
    caches = [[normal(count, heads // 2, depth, dtype=dtype, seed=n) for count in lengths] for n in (1, 2)]
    fixed = dict(tree=normal(heads, 8) > 0, slope=normal(heads), window=window, shared=shared)

    def call(rows, each, spare):
        """`rows` holds a sequence and its first query. Those that are present lie in turn, each after `spare` slots."""
        present = list(dict.fromkeys(sequence for sequence, _ in rows))
        counts = [lengths[sequence] for sequence in present]
        arguments = _laid_out(storage, [[cache[sequence] for sequence in present] for cache in caches], spare)
        arguments |= dict(seq=ints(*(present.index(sequence) for sequence, _ in rows)), length=ints(*counts))
        arguments["q"] = np.stack([queries[sequence, first : first + each] for sequence, first in rows])
        arguments["past"] = ints(*(lengths[sequence] - _QUERIES + first for sequence, first in rows))
        arguments["count"] = ints(*(lengths[sequence] for sequence, _ in rows))
        arguments["prefix"] = np.pad(prefix, [(0, spare), (0, 0)])
        return arguments | fixed, [(sequence, first + step) for sequence, first in rows for step in range(each)]

    def some(count):
        return [(choices.randrange(2), choices.randrange(_QUERIES)) for _ in range(count)]

    calls = [call([(0, _QUERIES - 1)], 1, 0), call([(1, 0), (0, 0)], _QUERIES, 13), call(some(3), 1, chunk + 1)]
    if large:
        calls += [call(some(count), 1, choices.randrange(2 * chunk)) for count in (17, 70, 600)]
        calls += [call([(one, 0) for one, _ in some(150)], _QUERIES, 64), call([(1, 3)], 4, 0)]
    return Scene(text, calls)


def _laid_out(storage, caches, spare):
    """The keys and values of some sequences in one tensor each, and the tables that find them."""
    counts, model = [len(one) for one in caches[0]], caches[0][0]
    stride, pages = max(counts) + spare, -(-max(counts) // 16)
    table = np.random.default_rng(spare).permutation(len(counts) * pages).astype(np.int32).reshape(-1, pages)
    if storage == "paged":
        places = [(row[:, None] * 16 + np.arange(16)).ravel()[:count] for row, count in zip(table, counts, strict=True)]
        first, room = [0] * len(counts), table.size * 16 + spare
    elif storage.startswith("packed"):
        first = np.cumsum([spare, *(count + spare for count in counts)])
        places, room = [start + np.arange(count) for start, count in zip(first, counts, strict=False)], first[-1]
    else:
        first = [0 if storage in ("padded", "at a stride") else stride - count for count in counts]
        places = [row * stride + first[row] + np.arange(count) for row, count in enumerate(counts)]
        room = len(counts) * stride
    arguments = dict(first=ints(*first[: len(counts)]), table=table, stride=stride)
    for name, cache in zip("kv", caches, strict=True):
        whole = np.full((room, *model.shape[1:]), 3, model.dtype)
        for at, sequence in zip(places, cache, strict=True):
            whole[at] = sequence
        arguments[name] = whole.reshape(len(counts), -1, *model.shape[1:]) if "S" in _STORAGE[storage][0] else whole
    return arguments


# Each: where a row starts, and its terms.
_TERMS = (
    ("0", "for n in N if n < length[b]"),
    ("0", "for n in N if n < length[b]"),
    ("0", "for n in range(length[b])"),
    ("0", "for n in range(min(length[b], N)) if n % 5 != 0"),
    ("N - length[b]", "for n in N if n >= N - length[b]"),
    ("N - length[b]", "for n in N if n - (N - length[b]) >= 0"),
    ("N - length[b]", "for n in range(N - length[b], N)"),
)
_TOTALS = (
    "sum(abs(x[b, n]) {over})",
    "sum(x[b, n] * x[b, n] {over}) * g[b, c]",
    "sum(x[b, n] * z[b, n, c] {over})",
    "sum(z[b, n, c] {over}) / sum(abs(x[b, n]) {over})",
    "sum(exp(x[b, n] - max(x[b, n] {over})) {over})",
    "sum(x[b, n] + g[b, c] {over})",
    "sum(x[b, n] {over}) * 0.3 + sum(g[b, j] * g[b, j] for j in C)",
    "sum(tanh(sum(z[b, n, j] * g[b, j] for j in C)) {over})",
    "sum((x[b, n] - sum(x[b, n] {over}) / length[b]) ** 2 {over})",
    "attend({{x[b, n]: z[b, n, c] {over}}})",
)


def sums(seed, part, large):
    """Masked sums whose padding passes a multiple of 8, a tile, and one and two parts of `part` terms."""
    choices = random.Random(seed)
    pick = choices.choice
    (start, over), total = pick(_TERMS), _TOTALS[seed % len(_TOTALS)]
    result = epilogue(choices, "total[b, c]", ["g[b, c]", "g[b, 0]"])
    width = "C" if "c]" in total else pick(["C", 1])
    text = f"""
        @kernel(batch=B, dynamic=[N])
        def random(x: T[B, N], z: T[B, N, C], g: f32[B, C], length: i32[B], *, y: out(f32[B, 1, {width}])):
            total[b, c] = {total.format(over=over)}
            y[b, 0, c] = {result}
    """
    dtype, columns = DTYPES[pick(["f32", "f16"])].numpy, pick([1, 3, 16, 40, 300] if large else [3, 16])
    lengths = [choices.randrange(30, 90), part // 2 + choices.randrange(part // 3), part + choices.randrange(50)]
    x, z, g = normal(3, max(lengths), dtype=dtype), normal(3, max(lengths), columns, dtype=dtype), normal(3, columns)

    def call(rows, room):
        def padded(tensor):
            whole = np.full((len(rows), room, *tensor.shape[2:]), 5, dtype)
            for place, row in enumerate(rows):
                whole[place, 0 if start == "0" else room - lengths[row] :][: lengths[row]] = tensor[row, : lengths[row]]
            return whole

        return dict(x=padded(x), z=padded(z), g=g[rows], length=ints(*(lengths[row] for row in rows))), rows

    calls = [call([0], lengths[0]), call([1, 0], part), call([0, 2, 1], part + 51), call([1, 0], part - 3)]
    if large:
        calls += [call([0], 96), call([0], 2049), call([2, 1, 0] * 5, 2 * part + 8), call([2], 4 * part + 1)]
    return Scene(text, calls)
