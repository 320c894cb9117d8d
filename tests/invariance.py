"""The promises about bits, as checks that take a device and sizes.

Each also holds some of its results to the reference, since wrong values can agree with each other.
"""

import numpy as np
from calls import assert_close, assert_same_bits, call, ints, normal, outputs_of, trial_of

import deg
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.expr import size


def take_rows(spec, tensors, rows):
    """These tensors with the batch made of the given rows."""
    taken = dict(tensors)
    for name, value in tensors.items():
        for axis, extent in enumerate(spec.parameters[name].shape):
            if extent is size(spec.batch):
                taken[name] = np.take(value, rows, axis)
    return taken


def check_batches(kernel, device, counts, **case):
    """Rows of the case get the same bits in shuffled batches of each size in `counts`."""
    trial, spec = trial_of(kernel, **case), kernel.spec
    total = trial.case.sizes[spec.batch]
    whole = outputs_of(kernel, device, **trial.arguments)
    generator = np.random.default_rng(0)
    for count in counts:
        rows = np.resize(generator.permutation(total), count)
        among = take_rows(spec, whole, rows)
        for name, got in outputs_of(kernel, device, **take_rows(spec, trial.arguments, rows)).items():
            assert_same_bits(got, among[name], f"`{name}`, in a batch of {count} and of {total},")
    last = [total - 1]
    trial.__dict__["arguments"] = take_rows(spec, trial.arguments, last)
    trial.error_of(take_rows(spec, whole, last))


def check_scene(kernel, device, calls):
    """Rows of one name get the same bits in every call. See `random_sequences`."""
    seen = {}
    for number, (arguments, names) in enumerate(calls):
        got = outputs_of(kernel, device, **arguments)["y"]
        for name, row in zip(names, got.reshape(len(names), -1), strict=True):
            first, want = seen.setdefault(name, (number, row))
            assert_same_bits(row, want, f"row {name}, in calls {number} and {first},")
        if number == 0:
            want = outputs_of(kernel, "reference", **arguments)["y"]
            np.testing.assert_allclose(got, want, atol=0.03 * max(np.abs(want).max(), 1))


def _pieces(tokens, length):
    """Single tokens, then a short run of them, as in speculative decoding."""
    return [slice(token, token + 1) for token in tokens] + [slice(length // 2, min(length // 2 + 3, length))]


def _compare_pieces(device, run, tokens, length, dtype):
    """`run(device, piece)` gives the outputs for a slice of the queries."""
    prefill = run(device, slice(0, length))
    for piece in _pieces(tokens, length):
        for name, got in run(device, piece).items():
            assert_same_bits(got, prefill[name][:, piece], f"`{name}`, for tokens {piece.start} to {piece.stop},")
    piece = slice(length - 1, length)
    for name, want in run("reference", piece).items():
        assert_close(prefill[name][:, piece], want, dtype)


def check_attention(device, *, length, keys, tokens, heads=(2, 1), depth=16, dtype="f32"):
    dtype = DTYPES[dtype].numpy
    q = normal(1, length, heads[0], depth, dtype=dtype)
    k, v = (normal(1, keys, heads[1], depth, dtype=dtype, seed=seed) for seed in (1, 2))

    def run(device, piece):
        end = keys - length + piece.stop
        return outputs_of(deg.ops.attention, device, q[:, piece], k[:, :end], v[:, :end], causal=True, lse=True)

    _compare_pieces(device, run, tokens, length, dtype)


def check_fork_attention(device, *, length, forks, tokens, window=0, heads=(2, 1), depth=16, dtype="f32"):
    """`forks` holds each row's qstart, poff and plen. Slots that a call has not reached hold NaN."""
    dtype = DTYPES[dtype].numpy
    qstart, poff, plen = (ints(*column) for column in zip(*forks, strict=True))
    q = normal(len(forks), length, heads[0], depth, dtype=dtype)
    pool = [normal(heads[1], max(poff + plen), depth, dtype=dtype, seed=seed) for seed in (1, 2)]
    own = [normal(len(forks), heads[1], max(qstart) + length + 5, depth, dtype=dtype, seed=seed) for seed in (3, 4)]

    def run(device, piece, rows=slice(None)):
        caches = [cache[rows, :, : max(qstart[rows]) + piece.stop + 5].copy() for cache in own]
        for cache in caches:
            for row, start in zip(cache, qstart[rows], strict=True):
                row[:, start + piece.stop :] = np.nan
        places = qstart[rows] + piece.start, poff[rows], plen[rows]
        return outputs_of(
            deg.ops.fork_attention, device, q[rows, piece], *pool, *caches, *places, window=window, lse=True
        )

    _compare_pieces(device, run, tokens, length, dtype)
    step = slice(length - 1, length)
    together = run(device, step)
    for rows in ([0], [len(forks) - 1], list(reversed(range(len(forks))))):
        for name, got in run(device, step, rows).items():
            assert_same_bits(got, together[name][rows], f"`{name}`, for forks {rows},")


def check_cached_attention(device, *, length, keys, tokens, window=0, heads=(2, 1), depth=16, dtype="f32"):
    """Each call pads its cache with another count of NaN slots."""
    dtype = DTYPES[dtype].numpy
    q = normal(1, length, heads[0], depth, dtype=dtype)
    caches = [normal(1, heads[1], keys, depth, dtype=dtype, seed=seed) for seed in (1, 2)]
    pos = np.arange(keys - length, keys, dtype=np.int32)[None]

    def run(device, piece):
        shift, end = piece.start * 7 % 45, keys - length + piece.stop
        padding = np.full((1, heads[1], shift, depth), np.nan, dtype)
        padded = [np.concatenate([padding, cache[:, :, :end]], 2) for cache in caches]
        return outputs_of(
            deg.ops.cached_attention, device, q[:, piece], *padded, pos[:, piece], ints(shift), window=window
        )

    _compare_pieces(device, run, tokens, length, dtype)


def check_paged_attention(device, *, length, keys, tokens, window=0, heads=(2, 1), depth=16, dtype="f32"):
    """Each call has the pages in another order."""
    dtype, pages = DTYPES[dtype].numpy, -(-keys // 16)
    q = normal(1, length, heads[0], depth, dtype=dtype)
    caches = [normal(pages, 16, heads[1], depth, dtype=dtype, seed=seed) for seed in (1, 2)]
    extras = {"window": window, "softcap": 20.0, "slope": abs(normal(heads[0])) / 64, "sink": normal(heads[0], seed=1)}

    def run(device, piece):
        order = np.random.default_rng(piece.start).permutation(pages)
        table, end = np.argsort(order).astype(np.int32)[None], ints(keys - length + piece.stop)
        return outputs_of(
            deg.ops.paged_attention, device, q[:, piece], *(x[order] for x in caches), table, end, **extras
        )

    _compare_pieces(device, run, tokens, length, dtype)


# For each kernel that carries something along a sequence: where it comes in, and where it goes out.
_CARRIED = {
    "fork_delta_rule": ("h0", "store"),
    "selective_scan": ("h0", "store"),
    "causal_conv_silu": ("history", "new_history"),
    "causal_conv": ("history", "history"),
}


def check_steps(name, device, cuts, **case):
    """A sequence gives the same bits whole, and in calls that begin at each of `cuts`."""
    kernel, (source, target) = deg.ops[name], _CARRIED[name]
    trial = trial_of(kernel, **case)
    arguments, length = dict(trial.arguments), case["L"]
    whole = outputs_of(kernel, device, **arguments)
    trial.error_of(whole)
    along = [name for name in arguments if kernel.spec.parameters[name].shape[1:2] == (size("L"),)]
    (output,) = set(whole) - {target}
    for start, stop in zip([0, *cuts], [*cuts, length], strict=True):
        piece = {name: trial.arguments[name][:, start:stop] for name in along}
        if "count" in arguments:
            piece["count"] = np.full_like(arguments["count"], stop - start)
        got = outputs_of(kernel, device, **arguments | piece)
        assert_same_bits(got[output], whole[output][:, start:stop], f"`{output}`, from token {start},")
        arguments[source] = got[target]
        if "h0_idx" in arguments:
            arguments["h0_idx"] = np.arange(len(got[target]), dtype=np.int32)
    assert_same_bits(arguments[source], whole[target], f"`{target}`")


def check_ragged_merge(device, counts, *, heads=2, depth=16, dtype="f32"):
    """A row of states gives the same bits wherever it starts in the packed tensor."""
    merge, dtype = deg.ops.variable_length_merge_states, DTYPES[dtype].numpy
    ends = np.cumsum([0, *counts], dtype=np.int32)
    vs, ss = normal(ends[-1], heads, depth, dtype=dtype), normal(ends[-1], heads)
    together = call(merge, device, vs, ss, ends, base=2)
    for got, want in zip(together, call(merge, "reference", vs, ss, ends, base=2), strict=True):
        assert_close(got, want, dtype)
    for row, count in enumerate(counts):
        span = slice(ends[row], ends[row + 1])
        for got, among in zip(call(merge, device, vs[span], ss[span], ints(0, count), base=2), together, strict=True):
            assert_same_bits(got[0], among[row], f"row {row}")
