"""Convolutions and recurrences."""

import math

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


def selective_scan(a):
    decays = torch.einsum("bld,dn->lbdn", a.dt, a.a).exp()
    states = [a.h0]
    for decay, drive in zip(decays, torch.einsum("bld,bln->lbdn", a.dt * a.x, a.u), strict=True):
        states.append(decay * states[-1] + drive)
    return {"y": torch.einsum("lbdn,bln->bld", torch.stack(states[1:]), a.c), "store": states[-1]}
