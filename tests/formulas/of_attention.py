"""Attention, its caches and its merges."""

import math

import torch


def kv_retain(a):
    return {"present_k": a.past_k, "present_v": a.past_v}


def _appended(cache, new, pos):
    cache = cache.clone()
    for row, start in enumerate(pos.expand(len(cache)).tolist()):
        for slot, token in enumerate(new[row], start):
            if 0 <= slot < cache.shape[2]:
                cache[row, :, slot] = token
    return cache


def kv_append(a):
    return {"cache_k": _appended(a.cache_k, a.key, a.pos), "cache_v": _appended(a.cache_v, a.value, a.pos)}


def kv_update(a):
    return {"present_k": _appended(a.past_k, a.key, a.pos), "present_v": _appended(a.past_v, a.value, a.pos)}


def ragged_append(a):
    k, v, size = a.k.clone(), a.v.clone(), a.k.shape[1]
    for token, (row, at) in enumerate(zip(a.seq.tolist(), a.pos.tolist(), strict=True)):
        listed = row in range(len(a.table)) and at // size in range(a.table.shape[1])
        if listed and (page := int(a.table[row, at // size])) in range(len(k)):
            k[page, at % size], v[page, at % size] = a.key[token], a.value[token]
    return {"k": k, "v": v}


def _causal(now, count, window):
    """[queries, keys]: whether the query at each position of `now` sees each of `count` keys."""
    age = now[:, None] - torch.arange(count)
    return (age >= 0) & (age < (window or math.inf))


def _attend(a, row, k, v, seen, change=lambda scores: scores, sink=None):
    """One row's attention over k and v of [heads, keys, D]. Gives [queries, heads, D] and the log-sum-exp."""
    q = a.q[row].transpose(0, 1)
    k, v = (part.repeat_interleave(len(q) // len(k), 0) for part in (k, v))
    scores = change(q @ k.mT * a.get("scale", q.shape[-1] ** -0.5)).masked_fill(~seen, -math.inf)
    lse = scores.logsumexp(-1) if sink is None else torch.logaddexp(scores.logsumexp(-1), sink[:, None])
    weights = (scores - lse[..., None]).exp().nan_to_num()
    return (weights @ v).transpose(0, 1), lse.T


def _stacked(rows, names=("o", "lse")):
    return {name: torch.stack(parts) for name, parts in zip(names, zip(*rows, strict=True), strict=False)}


def fork_attention(a):
    rows = []
    for row, (start, offset, length) in enumerate(zip(a.qstart, a.poff, a.plen, strict=True)):
        k = torch.cat([a.pk[:, offset : offset + length], a.ok[row]], 1)
        v = torch.cat([a.pv[:, offset : offset + length], a.ov[row]], 1)
        now = length + start + torch.arange(a.q.shape[1])
        rows.append(_attend(a, row, k, v, _causal(now, k.shape[1], a.get("window", 0))))
    return _stacked(rows)


def attention(a):
    queries, keys = a.q.shape[1], a.k.shape[1]
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if a.get("causal", False) else keys)
    return _stacked([_attend(a, row, *(x[row].transpose(0, 1) for x in (a.k, a.v)), seen) for row in range(len(a.q))])


def cached_attention(a):
    rows = []
    for row, shift in enumerate(a.shift):
        k, v = a.k[row, :, shift:], a.v[row, :, shift:]
        rows.append(_attend(a, row, k, v, _causal(a.pos[row], k.shape[1], a.get("window", 0))))
    return _stacked(rows, ["o"])


def _over_pages(a, row, pages, now):
    k, v = (x[pages].flatten(0, 1).transpose(0, 1) for x in (a.k, a.v))
    alibi, cap = a.slope[:, None, None] * (torch.arange(k.shape[1]) - now[:, None]), a.get("softcap", 0)

    def change(scores):
        return (cap * torch.tanh(scores / cap) if cap else scores) + alibi

    return _attend(a, row, k, v, _causal(now, k.shape[1], a.get("window", 0)), change, a.sink)[0]


def paged_attention(a):
    now = a.length[:, None] + torch.arange(-a.q.shape[1], 0)
    return {"o": torch.stack([_over_pages(a, row, pages, now[row]) for row, pages in enumerate(a.table)])}


def ragged_attention(a):
    o = torch.zeros_like(a.q)
    for row, pages in enumerate(a.table):
        if (mine := a.seq == row).any():
            o[mine] = _over_pages(a, mine, pages, a.pos[mine])
    return {"o": o}


def _merged(values, sums, base):
    """Merges along the first axis."""
    natural = sums * math.log(base)
    return (natural.softmax(0)[..., None] * values).sum(0), natural.logsumexp(0) / math.log(base)


def merge_state(a):
    return dict(zip("vs", _merged(torch.stack([a.va, a.vb]), torch.stack([a.sa, a.sb]), a.base), strict=True))


def merge_state_in_place(a):
    v, s = _merged(torch.stack([a.v, a.vb]), torch.stack([a.s, a.sb]), a.base)
    return {"v": torch.where(a.mask[:, None, None], v, a.v), "s": torch.where(a.mask[:, None], s, a.s)}


def merge_states(a):
    return _stacked([_merged(v, s, a.base) for v, s in zip(a.vs, a.ss, strict=True)], "vs")


def variable_length_merge_states(a):
    spans = [slice(low, high) for low, high in zip(a.indptr[:-1], a.indptr[1:], strict=True)]
    return _stacked([_merged(a.vs[span], a.ss[span], a.base) for span in spans], "vs")
