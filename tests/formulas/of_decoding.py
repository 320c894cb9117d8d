"""Choosing tokens and experts."""

import torch


def _mix(x):
    """In unsigned 32-bit arithmetic."""
    for factor in (569420461, 1935289751, 1):
        x = x % 2**32
        x = (x ^ x >> 16) * factor
    return x


def sample(a):
    bits = _mix(_mix(_mix(a.seed) + a.pos)[:, None] ^ torch.arange(a.logits.shape[1]))
    fraction = (_mix(_mix(a.pos ^ 1540483477) + a.seed) % 2**23).double().add(0.5) / 2**23
    gap = ((2**23 - 1 - bits % 2**23) * 256 + (bits >> 24) + fraction[:, None]) / 2**31
    gumbel = -(-(-gap).log1p()).log()
    return {"token": (_filtered(a) + a.temperature[:, None] * gumbel).argmax(-1)}


def _filtered(a):
    """The logits, with -inf for those that top-k, top-p and min-p drop."""
    rows = []
    for b, row in enumerate(a.logits):
        top_k, top_p, min_p = (getattr(a, name)[b] for name in ("top_k", "top_p", "min_p"))
        best = row.sort(descending=True).values
        best = best[best >= best[top_k - 1]] if 0 < top_k < len(row) else best
        if a.temperature[b] > 0:
            p = (best / a.temperature[b]).softmax(0)
            kept = ((p.cumsum(0) - p < top_p) | (top_p >= 1)) & (p >= min_p * p[0])
            best = best[: max(int(kept.sum()), 1)]
        rows.append(row.where(row >= best[-1], -torch.inf))
    return torch.stack(rows)


def route(a):
    scores, expert = a.logits.sort(descending=True, stable=True)
    return {"expert": expert[:, : a.top], "weight": scores[:, : a.top].softmax(-1)}


def advance(a):
    return {"pos": a.pos + a.get("by", 1)}
