"""Sequences that lie end to end in the rows of a batch."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from deg.compiler.errors import ArgumentError

KEYWORD = "deg_packing"
"""A model hands its layers the keywords that it does not know, and a checkpoint keeps them for the second pass."""

BOUNDS = ("cu_seq_lens_q", "seq_idx")
"""transformers' keywords that say where sequences begin."""
DESCRIPTIONS = (*BOUNDS, "cu_seq_lens_k", "max_length_q", "max_length_k")


class Packing:
    """Tokens are numbered through the whole batch. The tensors are i32, on the model's device."""

    def __init__(self, begins: Tensor, place: torch.device) -> None:
        """`begins` is [B, L] on the host, and true at each sequence's first token."""
        self.shape, self.place, flat = begins.shape, place, begins.flatten()
        self._first = flat.nonzero()[:, 0]
        ends = torch.cat([self._first[1:], torch.tensor([len(flat)], device="cpu")])
        self._lengths, seq = ends - self._first, flat.cumsum(0) - 1
        self.count, self.longest = len(ends), int(self._lengths.max())
        parts = [seq, torch.arange(len(flat), device="cpu") - self._first[seq], self._first[:1], ends]
        together = torch.cat(parts).int().to(place)
        self.seq, self.pos, self.start = (one.clone() for one in together.split([len(flat), len(flat), self.count + 1]))

    @cached_property
    def table(self) -> Tensor:
        """The number of each sequence's tokens, with its last one repeated: a table of pages of one token."""
        steps = torch.arange(self.longest, dtype=torch.int32, device=self.place)
        return (self.start[:-1, None] + steps).minimum(self.start[1:, None] - 1)

    @cached_property
    def _groups(self) -> tuple[list[Tensor], Tensor]:
        """Tables of sequences whose lengths are within a factor of two, and where each token lies in them all."""
        sizes, tables = self._lengths.double().log2().ceil(), []
        for size in sizes.unique():
            first, lengths = self._first[sizes == size, None], self._lengths[sizes == size, None]
            steps = torch.arange(int(lengths.max()), device="cpu")
            tables.append((first + steps).where(steps < lengths, -1))
        tokens = torch.cat([table.flatten() for table in tables])
        places = tokens.argsort()[-self.shape.numel() :]
        return [table.clamp(min=0).to(self.place) for table in tables], places.to(self.place)

    def apart(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Applies a causal function of [B, L, ...] tensors to each sequence alone, with at most twice the tokens."""
        tables, places = self._groups
        flat, device = [one.flatten(0, 1) for one in tensors], tensors[0].device
        parts = [function(*[one[table.to(device)] for one in flat]).flatten(0, 1) for table in tables]
        return torch.cat(parts)[places.to(device)].unflatten(0, self.shape)


def find(given: Mapping[str, Any], tokens: Tensor, by_positions: bool, caches: bool) -> Packing | None:
    """From a model's arguments. It reads them on the host, as transformers does with `position_ids`."""
    shape, mask = tokens.shape[:2], given.get("attention_mask")
    begins = torch.zeros(shape, dtype=torch.bool, device="cpu")
    if (offsets := given.get("cu_seq_lens_q")) is not None:
        offsets = offsets.cpu().long().flatten()
        if not len(offsets) or offsets[0] != 0 or offsets[-1] > shape.numel() or (offsets.diff() < 0).any():
            raise ArgumentError(
                f"`cu_seq_lens_q` should rise from 0 to {shape.numel()}, but is {offsets.tolist()!s:.80}"
            )
        begins.view(-1)[offsets[offsets < shape.numel()]] = True
    if (numbers := given.get("seq_idx")) is not None:
        if numbers.shape != shape:
            raise ArgumentError(f"`seq_idx` should have the shape {tuple(shape)}, but has {tuple(numbers.shape)}")
        begins[:, 1:] |= numbers.cpu().diff() != 0
    if by_positions:
        positions = given["position_ids"].cpu()
        positions = positions[0] if positions.ndim == 3 else positions  # the text's, before those of images
        # Without a cache, transformers takes any jump for a new sequence. With one, only FlashAttention looks, for 0.
        begins[:, 1:] |= positions[:, 1:] == 0 if caches else positions.diff() != 1
    if not begins[:, 1:].any():
        return None
    if isinstance(mask, Tensor) and mask.shape == shape:
        begins[:, 1:] |= (mask.cpu() != 0).diff()  # padding is a sequence of its own
    begins[:, 0] = True
    return Packing(begins, tokens.device)
