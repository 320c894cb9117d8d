"""deg as one of transformers' attention implementations.

transformers builds a mask once a forward pass, and hands it to every layer. For causal attention over padded sequences
this one is an int32 tensor [B, 1, L, 2] that holds `cached_attention`'s `pos` and `shift`; it has four axes because
transformers passes such a mask on, and slices it along L. Any other mask stays a full one, of bools or additive.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from deg.compiler.errors import ArgumentError
from deg.integrations.layers import ops, own

NAME = "deg"
BACKEND_ATTRIBUTE = "deg_backend"


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)


def _mask(**request: Any) -> Tensor | None:
    padding, device = request.get("attention_mask"), request["device"]
    if not _is_causal(request) or (padding is not None and _may_have_gaps(padding)):
        request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return masking_utils.sdpa_mask(**request)
    slots = (torch.arange(request["q_length"], device=device) + request["q_offset"]).expand(request["batch_size"], -1)
    first = torch.zeros_like(slots[:, :1])
    if padding is not None:
        first = padding.int().argmax(dim=1, keepdim=True)
        slots = slots.minimum(first + padding.sum(dim=1, keepdim=True) - 1)
    positions, shift = (slots - first).clamp(min=-1), (first - request["kv_offset"]).expand_as(slots)
    # With the pair as the outer axis in memory, a layer reads the positions where they lie.
    return torch.stack([positions, shift]).int().permute(1, 2, 0)[:, None]


def _is_causal(request: dict[str, Any]) -> bool:
    """With or without a window. A window's function cannot be compared, but any addition to it forbids the skip."""
    if request["mask_function"] is masking_utils.causal_mask_function:
        return True
    windowed = (
        request.get("local_size") and not request.get("use_vmap") and "allow_is_bidirectional_skip" not in request
    )
    return bool(windowed and (request.get("allow_is_causal_skip") or request["q_length"] == 1))


def _may_have_gaps(padding: Tensor) -> bool:
    """Whether there is padding between real tokens. Looking waits for the GPU, which a graph cannot do."""
    if torch.compiler.is_compiling() or (padding.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    starts = padding[:, 0] + (padding[:, 1:] > padding[:, :-1]).sum(dim=1)
    return bool((starts > 1).any())


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, scaling: float | None = None,
    dropout: float = 0.0, sliding_window: int | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    if dropout:
        raise ArgumentError("deg's attention has no dropout; call `model.eval()`")
    q, mask, backend = query.transpose(1, 2), attention_mask, getattr(module, BACKEND_ATTRIBUTE, None)
    if mask is None:
        k, v = key.transpose(1, 2), value.transpose(1, 2)
        return ops.attention(q, k, v, scaling, module.is_causal, backend=backend), None
    if mask.dtype == torch.int32:
        positions, shift = mask[:, 0, :, 0], mask[:, 0, 0, 1]
        return ops.cached_attention(q, key, value, positions, shift, scaling, sliding_window, backend=backend), None
    mask = mask[..., : key.shape[2]].expand(q.shape[0], -1, q.shape[1], -1)
    bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
    start = (bias > torch.finfo(bias.dtype).min).flatten(1, 2).any(dim=1).int().argmax(dim=1)
    return own.masked_attention(q, key, value, bias, start, scaling, backend=backend), None
