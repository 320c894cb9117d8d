"""Norms, products, and what lies around the layers."""

import torch
import torch.nn.functional as F


def _rms(x, a):
    return F.rms_norm(x, x.shape[-1:], eps=a.get("eps", 1e-6))


def rms_norm(a):
    return {"y": _rms(a.x, a) * a.w}


def rms_norm_qwen(a):
    return {"y": _rms(a.x, a) * (1 + a.w)}


def rms_norm_llama(a):
    return {"y": a.w * a.rounded(_rms(a.x, a), "x")}


def gated_rms_norm(a):
    scaled = rms_norm_llama(a)["y"]
    return {"y": (a.rounded(scaled, "x") if a.type_of("w") == a.type_of("x") else scaled) * F.silu(a.gate)}


def qk_norm(a):
    return {"q": _rms(a.q, a) * a.qw, "k": _rms(a.k, a) * a.kw}


def add_rms_norm(a):
    total = a.rounded(a.x + a.residual, "x")
    return {"residual": total, "y": a.w * a.rounded(_rms(total, a), "x")}


def layer_norm(a):
    return {"y": F.layer_norm(a.x, a.x.shape[-1:], a.w, a.bias, a.get("eps", 1e-5))}


def softmax(a):
    return {"y": a.x.softmax(-1)}


def linear(a):
    return {"y": F.linear(a.x, a.rounded(a.w, "x"), a.bias)}


linear_small = linear


def expert_linear(a):
    known = (a.expert >= 0) & (a.expert < len(a.w))
    return {"y": (a.rounded(a.w, "x")[a.expert * known] @ a.x[..., None])[..., 0] * known[..., None]}


def token_logprobs(a):
    return {"logprob": F.linear(a.x, a.rounded(a.w, "x")).log_softmax(-1).gather(-1, a.target[..., None])[..., 0]}


def swiglu(a):
    return {"y": F.silu(F.linear(a.x, a.w_gate)) * F.linear(a.x, a.w_up)}


def linear_int4(a):
    width = a.x.shape[-1]
    values = torch.stack([a.wq % 16, a.wq // 16], -1).flatten(1)[:, :width]
    scales = a.scales.repeat_interleave(a.get("group", width // a.scales.shape[1]), 1)[:, :width]
    return {"y": F.linear(a.x, a.rounded((values - 8) * scales, "x"))}


def linear_fp8(a):
    (columns, depth), spread = a.w.shape, lambda scales, axis: scales.repeat_interleave(128, axis)
    return {"y": F.linear(a.x * spread(a.xs, 1)[:, :depth], a.w * spread(spread(a.ws, 0), 1)[:columns, :depth])}


def quantize_fp8(a):
    depth = a.x.shape[1]
    scales = (F.pad(a.x, (0, -depth % 128)).unflatten(1, (-1, 128)).abs().amax(-1) / 448).float().double()
    return {"q": a.x / scales.repeat_interleave(128, 1)[:, :depth], "xs": scales}


def embedding(a):
    known = (a.ids >= 0) & (a.ids < len(a.table))
    return {"y": F.embedding(a.ids * known, a.table) * known[..., None]}


def rope(a):
    half = a.cosines.shape[1]
    turns = torch.complex(a.cosines, a.sines)[a.pos].unsqueeze(-2)
    turned = torch.complex(a.x[..., :half], a.x[..., half : 2 * half]) * turns
    return {"y": torch.cat([turned.real, turned.imag, a.x[..., 2 * half :]], -1)}
