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
    return {"token": (a.logits + a.temperature[:, None] * gumbel).argmax(-1)}


def route(a):
    scores, expert = a.logits.sort(descending=True, stable=True)
    return {"expert": expert[:, : a.top], "weight": scores[:, : a.top].softmax(-1)}


def advance(a):
    return {"pos": a.pos + a.get("by", 1)}
