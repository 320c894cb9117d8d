"""Convolutions and recurrences."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def _convolved(a):
    padded = torch.cat([a.history, a.x], 1)
    return padded, a.rounded((padded.unfold(1, a.w.shape[1], 1) * a.w).sum(-1) + a.bias, "x")


def causal_conv_silu(a):
    padded, total = _convolved(a)
    return {"y": F.silu(total), "new_history": padded[:, a.x.shape[1] :]}


def causal_conv(a):
    padded, total = _convolved(a)
    kept = [row[count : count + a.history.shape[1]] for row, count in zip(padded, a.count, strict=True)]
    return {"y": F.silu(total) if a.get("activate", False) else total, "history": torch.stack(kept)}


def fork_delta_rule(a):
    group = a.v.shape[2] // a.q.shape[2]
    q, k = ((x / (x.square().sum(-1, True) + 1e-6).sqrt()).repeat_interleave(group, 2) for x in (a.q, a.k))
    state, outputs = a.h0[a.h0_idx], []
    for t in range(q.shape[1]):
        key, beta = k[:, t, :, :, None], a.beta[:, t, :, None, None]
        forget = torch.eye(k.shape[-1]) - beta * key @ key.mT
        state = forget @ state * a.g[:, t, :, None, None].exp() + beta * key @ a.v[:, t, :, None, :]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) / math.sqrt(k.shape[-1]))
    return {"o": torch.stack(outputs, 1), "store": state}


chunk_delta_rule = fork_delta_rule


def selective_scan(a):
    decays = torch.einsum("bld,dn->lbdn", a.dt, a.a).exp()
    states = [a.h0]
    for decay, drive in zip(decays, torch.einsum("bld,bln->lbdn", a.dt * a.x, a.u), strict=True):
        states.append(decay * states[-1] + drive)
    return {"y": torch.einsum("lbdn,bln->bld", torch.stack(states[1:]), a.c), "store": states[-1]}


def _each_sequence(a, formula, packed, output):
    """Runs a formula for batches on one sequence at a time. It takes the tokens and a state, and gives new ones."""
    pool = a.pool.clone()
    for slot, low, high in zip(a.slot, a.start, a.start[1:], strict=False):
        kept = 0 <= slot < len(pool)
        if low < high:
            tokens = {name: getattr(a, name)[None, low:high] for name in packed}
            before = pool[slot] if kept else torch.zeros_like(pool[0])
            output[low:high], after = formula(SimpleNamespace(**vars(a) | tokens), before[None])
            if kept:
                pool[slot] = after
    return output, pool


def ragged_delta_rule(a):
    def alone(one, state):
        one.h0, one.h0_idx = state, [0]
        return (result[0] for result in fork_delta_rule(one).values())

    o, pool = _each_sequence(a, alone, ["q", "k", "v", "g", "beta"], torch.zeros_like(a.v))
    return {"o": o, "pool": pool}


def ragged_conv(a):
    def alone(one, history):
        one.history, one.count = history, [one.x.shape[1]]
        return (result[0] for result in causal_conv(one).values())

    y, pool = _each_sequence(a, alone, ["x"], torch.zeros_like(a.x))
    return {"y": y, "pool": pool}
