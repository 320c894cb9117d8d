"""The masks that transformers builds for deg's attention, once a forward pass, and hands to every layer."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils


class Ranges:
    """A causal mask over padded sequences, as `cached_attention` takes it. No tensor can be mistaken for it."""

    ndim = 4
    """transformers passes on a mask of four axes as it is."""

    def __init__(self, pos: Tensor, shift: Tensor, window: int, is_triangle: bool) -> None:
        self.pos, self.shift, self.window = pos, shift, window
        self.is_triangle = is_triangle
        """Whether query l is known to see just the keys up to l."""

    def to(self, device: Any, **options: Any) -> "Ranges":
        """For a model that accelerate has spread over devices."""
        pos, shift = self.pos.to(device, **options), self.shift.to(device, **options)
        return Ranges(pos, shift, self.window, self.is_triangle)

    def __getitem__(self, index: Any) -> "Ranges":
        """A model may keep the rows of some queries, as `mask[:, :, kept, :]`."""
        batch, heads, queries, keys = index
        if not all(one == slice(None) for one in (batch, heads, keys)):
            raise TypeError("deg's mask can be cut only along its queries")
        is_whole = isinstance(queries, slice) and not queries.start and queries.stop is None and queries.step is None
        return self if is_whole else Ranges(self.pos[:, queries], self.shift, self.window, False)

    def whole(self, slots: int) -> Tensor:
        """As bools, [B, 1, L, slots]."""
        keys = torch.arange(slots, dtype=torch.int32, device=self.pos.device) - self.shift[:, None, None, None]
        last = self.pos[:, None, :, None]
        return (keys <= last) & (keys >= ((last + 1 - self.window).clamp(min=0) if self.window else 0))


def ranges_or_bools(**request: Any) -> Ranges | Tensor | None:
    padding, device, length = request.get("attention_mask"), request["device"], request["q_length"]
    if isinstance(padding, Ranges):  # `generate` makes it beforehand for a static cache
        return padding
    window = _window_of(request)
    is_padded, has_gaps = (False, False) if window is None or padding is None else _look_at(padding)
    if window is None or has_gaps:
        return masking_utils.sdpa_mask(**request | _NO_SKIPS)
    slots = (torch.arange(length, dtype=torch.int32, device=device) + request["q_offset"]).expand(
        request["batch_size"], -1
    )
    if padding is not None and is_padded:
        first = padding.int().argmax(dim=1, keepdim=True)
        pos = (slots.minimum(first + padding.sum(dim=1, keepdim=True) - 1) - first).clamp(min=-1).int()
        return Ranges(pos, (first[:, 0] - request["kv_offset"]).int(), window, False)
    is_first = isinstance(request["q_offset"], int) and request["q_offset"] == 0 and request["kv_length"] == length
    shift = slots.new_zeros(len(slots)) - request["kv_offset"]
    return Ranges(slots.int().contiguous(), shift.int(), window, is_first and not 0 < window < length)


def additive(**request: Any) -> Tensor:
    """For a model that computes with its mask."""
    return masking_utils.eager_mask(**request | _NO_SKIPS)


_NO_SKIPS: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def _window_of(request: dict[str, Any]) -> int | None:
    """0 for a plain causal mask. A window's function cannot be compared, but any addition to it forbids the skip."""
    if request["mask_function"] is masking_utils.causal_mask_function:
        return 0
    size, config = request.get("local_size"), request.get("config")
    if not size or size == getattr(config, "attention_chunk_size", None):
        return None
    if request.get("use_vmap") or "allow_is_bidirectional_skip" in request:
        return None
    return size if request.get("allow_is_causal_skip") or request["q_length"] == 1 else None


def no_padding(tokens: Tensor) -> Tensor:
    """Given a mask, transformers looks for no packed sequences. This one's strides show that it hides nothing."""
    return torch.ones((), dtype=torch.bool, device=tokens.device).expand(tokens.shape[:2])


def can_look(tensor: Tensor) -> bool:
    """Reading a tensor waits for the GPU, which a graph cannot do."""
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def _look_at(padding: Tensor) -> tuple[bool, bool]:
    """Whether there may be any padding, and any between real tokens. transformers' own masks look too."""
    if padding.stride(1) == 0:
        return False, False
    if not can_look(padding):
        return True, True
    real = padding.cpu().numpy()
    starts = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(axis=1)
    return not real.all(), bool((starts > 1).any())
