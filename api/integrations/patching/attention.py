"""deg as one of transformers' attention implementations. Importing this registers it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from deg.compiler.errors import ArgumentError
from deg.integrations.patching import masks
from deg.integrations.patching.masks import Ranges
from deg.integrations.patching.operations import Backend, autocast, operation, ops, own
from deg.integrations.patching.packing import DESCRIPTIONS, Packing

NAME, WITH_WHOLE_MASKS = NAMES = "deg", "deg_with_whole_masks"
BACKEND_ATTRIBUTE = "deg_backend"

IGNORED = {"position_ids", "cache_position", *DESCRIPTIONS}
"""The tensors that a layer may pass which the mask or the packing already stands for."""
UNDERSTOOD = {"s_aux", "position_bias"}


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, scaling: float | None = None,
    dropout: float = 0.0, is_causal: bool | None = None, softcap: float | None = None, s_aux: Tensor | None = None,
    position_bias: Tensor | None = None, deg_packing: Packing | None = None, **more: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    backend = getattr(module, BACKEND_ATTRIBUTE, None)
    if callable(backend):
        passed = {"scaling": scaling, "softcap": softcap, "s_aux": s_aux, "position_bias": position_bias, **more}
        backend.meet_attention(module, query, key, value, attention_mask, deg_packing, passed)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options = (scaling, dropout, is_causal, softcap, s_aux, position_bias, deg_packing)
    return attend(backend, query, key, value, attention_mask, *options), None


def attend(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None, dropout: float, is_causal: bool,
    softcap: float | None, sink: Tensor | None, position_bias: Tensor | None, packing: Packing | None,
) -> Tensor:  # fmt: skip
    """From [B, H, L, D] to [B, L, H, D]."""
    q, width = autocast(q), v.shape[3]
    if k.dtype != q.dtype or v.dtype != q.dtype:
        k, v = k.to(q.dtype), v.to(q.dtype)
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    if width != q.shape[3]:  # as in latent attention; zeros change no sum
        q, k, v = (functional.pad(one, (0, max(width, q.shape[3]) - one.shape[3])) for one in (q, k, v))
    q, options = q.transpose(1, 2), (scale, float(softcap or 0), None if sink is None else sink.float().flatten())
    if packing is not None and (q.shape[:2] != packing.shape or k.shape[2] != q.shape[1]):
        raise ArgumentError("packed sequences should be all of the keys, but this model adds others, or has a cache")
    if dropout:  # which is random, so there are no bits to keep
        o = _in_torch(q, k, v, _bias(mask, is_causal, position_bias, packing, q, k), *options, dropout)
    elif not isinstance(mask, Ranges) or position_bias is not None:
        o = masked_attention(backend, q, k, v, _bias(mask, is_causal, position_bias, packing, q, k), *options)
    elif packing is None:
        o = cached_attention(backend, q, k, v, mask, *options)
    else:
        o = ragged_attention(backend, q, k.transpose(1, 2), v.transpose(1, 2), packing, mask.window, *options)
        o = o.unflatten(0, packing.shape)
    return o if o.shape[3] == width else o[..., :width].contiguous()


def _bias(mask: Any, is_causal: bool, more: Tensor | None, packing: Packing | None, q: Tensor, k: Tensor) -> Tensor:
    """Any mask as an additive one, with -inf where a key is hidden. One of integers counts as one of bools."""
    (batch, length), slots = q.shape[:2], k.shape[2]
    if mask is None:
        mask = q.new_ones((1, 1, length, slots), dtype=torch.bool)
        mask = mask.tril() if is_causal and length > 1 else mask
    mask = mask.whole(slots) if isinstance(mask, Ranges) else mask[..., :slots]
    if mask.is_floating_point():
        bias = mask.masked_fill(mask <= torch.finfo(mask.dtype).min, -math.inf)
    else:
        bias = q.new_zeros(()).where(mask != 0, -math.inf)
    if packing is not None:
        seq = packing.seq.to(q.device).view(batch, 1, length, 1)
        bias = bias.where(seq == seq.mT, -math.inf)
    return (bias if more is None else bias + more).expand(batch, -1, length, slots)


def _in_torch(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float, sink: Tensor | None,
    dropout: float = 0.0,
) -> Tensor:  # fmt: skip
    """`q` and the result are [B, L, H, D]. No mask means a causal one, and a query that sees no key gets 0."""
    q, group = q.transpose(1, 2), q.shape[2] // k.shape[1]
    is_plain = not softcap and sink is None
    if is_plain and mask is None and (not q.is_cuda or (q.dtype != torch.float32 and q.shape[3] <= 256)):
        o = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return o.transpose(1, 2)
    if group > 1:  # torch's fused kernels take grouped heads only in the case above
        k, v = (one[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for one in (k, v))
    if is_plain and mask is None:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)
    if mask is None:
        mask = q.new_ones((q.shape[2], k.shape[2]), dtype=torch.bool).tril()
    bias = q.new_zeros(()).where(mask, -math.inf) if mask.dtype == torch.bool else mask.to(q.dtype)
    is_blind = bias.amax(dim=-1, keepdim=True) == -math.inf
    bias = bias.masked_fill(is_blind, 0)
    if is_plain:
        o = functional.scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale)
    else:
        scores = q @ k.mT * scale
        scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
        if sink is not None:
            scores = torch.cat([scores, sink.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        o = functional.dropout(scores.softmax(-1)[..., : k.shape[2]].to(v.dtype), dropout) @ v
    return o.masked_fill(is_blind, 0).transpose(1, 2)


def _cached(
    q: Tensor, k: Tensor, v: Tensor, mask: Ranges, scale: float, softcap: float, sink: Any, backend: Any
) -> Any:
    if softcap or sink is not None:
        return own.capped_attention(q, k, v, mask.pos, mask.shift, scale, mask.window, softcap, sink, backend=backend)
    return ops.cached_attention(q, k, v, mask.pos, mask.shift, scale, mask.window, backend=backend)


@operation(_cached)
def cached_attention(q: Tensor, k: Tensor, v: Tensor, mask: Ranges, *options: Any) -> Tensor:
    return _in_torch(q, k, v, None if mask.is_triangle else mask.whole(k.shape[2]), *options)


def _masked(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *options: Any, backend: Any) -> Tensor:
    start = (bias > -math.inf).flatten(1, 2).any(dim=1).int().argmax(dim=1)
    return own.masked_attention(q, k, v, bias, start, *options, backend=backend)


@operation(_masked)
def masked_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *options: Any) -> Tensor:
    return _in_torch(q, k, v, bias, *options)


def _ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    window: int,
    scale: float,
    softcap: float,
    sink: Any,
    backend: Any,
) -> Tensor:
    """Each token is a page, so the keys are read where they lie."""
    k, v = k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None]
    places = [one.to(q.device) for one in (packing.table, packing.seq, packing.pos)]
    return ops.ragged_attention(q.flatten(0, 1), k, v, *places, scale, window, softcap, None, sink, backend=backend)


@operation(_ragged)
def ragged_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, window: int, *options: Any) -> Tensor:
    def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        length = q.shape[1]
        mask = q.new_ones((length, length), dtype=torch.bool).tril().triu(1 - window) if 0 < window < length else None
        return _in_torch(q, k.transpose(1, 2), v.transpose(1, 2), mask, *options)

    return packing.apart(causal, q, k, v).flatten(0, 1)


for _name, _mask in ((NAME, masks.ranges_or_bools), (WITH_WHOLE_MASKS, masks.additive)):
    AttentionInterface.register(_name, attention)
    AttentionMaskInterface.register(_name, _mask)
