"""Formulas, as in `formulas`, for the kernels in examples/ and tests/kernels/."""

import math

import torch
import torch.nn.functional as F


def geglu(a):
    return {"y": F.gelu(a.x @ a.w[0].T) * (a.x @ a.w[1].T)}


def norm_linear(a):
    return {"y": a.rounded(F.rms_norm(a.x, a.scale.shape, a.scale, 1e-6), "x") @ a.w.T}


def sigmoid_route(a):
    experts = (a.logits.sigmoid() + a.bias).topk(a.top).indices
    return {"expert": experts, "weight": F.normalize(a.logits.sigmoid().gather(1, experts), 1)}


def expert_swiglu(a):
    gate, up = (torch.einsum("sk,sjnk->sjn", a.x, w[a.expert]) for w in (a.w_gate, a.w_up))
    return {"y": F.silu(gate) * up}


def add_adapters(a):
    small = a.rounded(torch.einsum("sk,srk->sr", a.x, a.down[a.adapter]), "x")
    return {"y": a.y + torch.einsum("sr,snr->sn", small, a.up[a.adapter]) * (a.adapter[:, None] >= 0)}


def combine_experts(a):
    return {"y": torch.einsum("sj,sjk,sjnk->sn", a.weight, a.hidden, a.w[a.expert])}


def _attention(q, k, v, mask, scale=None):
    """With heads after positions."""
    return F.scaled_dot_product_attention(*(x.transpose(-2, -3) for x in (q, k, v)), mask, scale=scale).transpose(
        -2, -3
    )


def latent_attention(a):
    now = a.length[:, None] + torch.arange(-a.q.shape[1], 0)
    seen = torch.arange(a.latent.shape[1]) <= now[:, None, :, None]
    k = torch.cat([a.latent, a.k_rope], -1)
    return {"o": _attention(torch.cat([a.q, a.q_rope], -1), k[:, :, None], a.latent[:, :, None], seen, a.scale)}


def packed_attention(a):
    return {"o": _attention(a.q, a.k, a.v, (a.start[:, None] == a.start).tril())}


def masked_attention(a):
    return {"o": _attention(*a.qkv.unbind(2), torch.where(a.keep[:, None, None], a.bias, -math.inf))}


def quantise_int8(a):
    scale = a.x.abs().amax(-1) / 127
    return {"q": (a.x / scale[:, None]).round(), "scale": scale}


def quantise_int4(a):
    groups = a.w.unflatten(1, (-1, 32))
    scale = groups.abs().amax(-1) / 7
    values = (groups / scale[..., None]).round().flatten(1) + 8
    return {"q": values[:, ::2] + 16 * values[:, 1::2], "scale": scale}


def linear_int8(a):
    return {"y": (a.x * a.x_scale[:, None]) @ (a.w * a.w_scale[:, None]).T}


def rwkv6(a):
    memory, outputs = a.memory, []
    for r, k, v, w in zip(*(x.unbind(1) for x in (a.r, a.k, a.v, a.w)), strict=True):
        outputs.append(torch.einsum("bhi,bhij->bhj", r, memory) + (r * a.bonus * k).sum(-1, True) * v)
        memory = (-w.exp()).exp()[..., None] * memory + k[..., None] * v[..., None, :]
    return {"y": torch.stack(outputs, 1), "memory": memory}


def mamba2(a):
    keys, queries = (one.repeat_interleave(a.x.shape[2] // one.shape[2], 2) for one in (a.keys, a.queries))
    memory, outputs = a.memory, []
    for x, step, key, query in zip(*(one.unbind(1) for one in (a.x, F.softplus(a.dt), keys, queries)), strict=True):
        kept = (-step * a.log_rate.exp()).exp()
        memory = kept[..., None, None] * memory + torch.einsum("bh,bhp,bhn->bhpn", step, x, key)
        outputs.append(torch.einsum("bhpn,bhn->bhp", memory, query))
    return {"y": torch.stack(outputs, 1), "memory": memory}


def lstm(a):
    width = a.w.shape[1]
    layer = torch.nn.LSTM(4 * width, width, bias=False, dtype=torch.float64).requires_grad_(False)
    layer.weight_ih_l0[:], layer.weight_hh_l0[:] = torch.eye(4 * width), a.w.flatten(0, 1)
    runs = [layer(row[:length].flatten(1)) for row, length in zip(a.x, a.length, strict=True)]
    held = [y[torch.arange(a.x.shape[1]).clamp(max=len(y) - 1)] for y, _ in runs]
    return {"y": torch.stack(held), "cell": torch.cat([cell for _, (_, cell) in runs])}


def conv2d(a):
    return {"y": F.conv2d(a.x, a.w, a.bias, a.stride, a.w.shape[-1] // 2)}


def group_norm(a):
    return {"y": F.group_norm(a.x, len(a.like), a.w)}


def max_pool(a):
    return {"y": F.max_pool2d(a.x, 3, 2, 1)}


def batch_norm(a):
    return {"y": F.batch_norm(a.x, a.running, torch.ones_like(a.running), training=True), "running": a.running}


def bmm(a):
    return {"y": a.a @ a.b}


def bmm_transposed(a):
    return {"y": a.a.mT @ a.b.mT}


def cross_entropy(a):
    return {"loss": F.cross_entropy(a.x @ a.w.T, a.label, reduction="none"), "best": (a.x @ a.w.T).argmax(-1)}


def router(a):
    return {"p": (a.x @ a.w.T).softmax(-1)}


def lora(a):
    return {"y": a.x @ (a.w + a.up @ a.down).T}


def interleaved_rope(a):
    turned = torch.view_as_complex(a.x.unflatten(-1, (-1, 2))) * (1j * a.angle[:, None]).exp()
    return {"y": torch.view_as_real(turned).flatten(-2)}


def embedding_bag(a):
    return {"y": F.embedding_bag(a.ids, a.table, a.offsets, include_last_offset=True)}


def repetition_penalty(a):
    seen = (a.seen[..., None] == torch.arange(a.logits.shape[1])).any(1)
    return {"logits": torch.where(seen, a.logits * a.penalty ** -a.logits.sign(), a.logits)}


def nucleus(a):
    shares, order = a.logits.softmax(-1).sort(descending=True)
    return {"keep": (shares.cumsum(-1) - shares < a.p).gather(1, order.argsort())}


def discounted_returns(a):
    steps = torch.arange(a.reward.shape[1], dtype=torch.float64)
    return {"y": (0.9 ** (steps - steps[:, None])).triu() @ a.reward}


def linear_attention(a):
    weights = (a.q.sigmoid() @ a.k.sigmoid().mT).tril()
    return {"y": weights / weights.sum(-1, True) @ a.v}
