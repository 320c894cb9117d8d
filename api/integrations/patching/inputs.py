"""Before its layers run, a patched model counts positions, and finds packed sequences."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deg.compiler.errors import ArgumentError
from deg.integrations.patching import masks, mixers, packing
from deg.integrations.patching.packing import Packing
from deg.integrations.patching.sites import Site

_described: ContextVar[dict[str, Any] | None] = ContextVar("described", default=None)


def pass_on_packing(site: Site, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a model with a head, which may drop the keywords that it has no use for."""
    if torch.compiler.is_compiling():
        return site.original(*args, **kwargs)
    before = _described.set({name: kwargs.get(name) for name in ("position_ids", *packing.BOUNDS)})
    try:
        return site.original(*args, **kwargs)
    finally:
        _described.reset(before)


@dataclass(frozen=True)
class Entrance:
    """The `forward` of a model that takes tokens and has no head."""

    parameters: tuple[str, ...]
    counts_positions: bool
    decodes: bool
    is_ragged: bool
    """Whether its layers take a packing. If not, packed sequences get a row each."""
    attends_only: bool
    """Whether transformers' own mask would keep packed sequences apart."""

    def __call__(self, site: Site, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            site.patch.refresh()
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if (
            not isinstance(tokens, Tensor)
            or tokens.ndim < 2
            or len(args) > len(self.parameters)
            or packing.KEYWORD in given
        ):
            return site.original(*args, **kwargs)
        mask, cache = given.get("attention_mask"), mixers.cache_among(given)
        if tokens.shape[1] > 1 and (packed := self._packing(site, given, tokens, cache)):
            return self._run_packed(site, given, packed)
        if self.counts_positions and given.get("position_ids") is None and isinstance(mask, Tensor) and mask.ndim == 2:
            given["position_ids"] = _positions(mask, tokens, cache)
        is_unpacked = given.get("position_ids") is None or masks.can_look(tokens)
        if self.is_ragged and mask is None and cache is None and is_unpacked:
            given["attention_mask"] = masks.no_padding(tokens)
        return site.original(**given)

    def _packing(self, site: Site, given: dict[str, Any], tokens: Tensor, cache: Any) -> Packing | None:
        if not (self.is_ragged or torch.compiler.is_compiling()) and (described := _described.get()):
            given = described | {name: one for name, one in given.items() if one is not None}
        is_stated = any(given.get(name) is not None for name in packing.BOUNDS)
        is_bare = given.get("attention_mask") is None and cache is None
        by_positions = self.decodes and is_bare and given.get("position_ids") is not None
        if not (is_stated or by_positions):
            return None
        caches = given.get("use_cache")
        caches = getattr(site.module.config, "use_cache", False) if caches is None else caches
        if not masks.can_look(tokens) and not is_stated and self.attends_only:
            return None
        found = _find(given, tokens, by_positions, caches and not site.module.training)
        if found is not None and cache is not None:
            raise ArgumentError("a cache holds one sequence a row, so it cannot take packed sequences; pass none")
        return found

    def _run_packed(self, site: Site, given: dict[str, Any], packed: Packing) -> Any:
        if "use_cache" in self.parameters:
            given["use_cache"] = False
        if self.counts_positions and given.get("position_ids") is None:
            given["position_ids"] = packed.pos.view(packed.shape).long()
        if not self.is_ragged:
            return _in_rows(site, given, packed)
        mask = given.get("attention_mask")
        if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):  # or transformers would build a whole one
            given["attention_mask"] = masks.no_padding(packed.pos.view(packed.shape))
        return site.original(**given, **{packing.KEYWORD: packed})


def _find(*args: Any) -> Packing | None:
    return torch.compiler.disable(packing.find)(*args) if torch.compiler.is_compiling() else packing.find(*args)


def _positions(mask: Tensor, tokens: Tensor, cache: Any) -> Tensor:
    """From each sequence's first real token. `generate` counts so, but a plain `forward` does not."""
    slots = torch.arange(tokens.shape[1], device=mask.device) + (0 if cache is None else cache.get_seq_length())
    seen = (mask != 0).cumsum(dim=1)
    counted = ((mask != 0) | (seen == seen[:, -1:])).cumsum(dim=1)  # padding on the right goes on counting
    return (counted[:, slots.clamp(max=mask.shape[1] - 1)] - 1).clamp(min=0).to(tokens.device)


def _in_rows(site: Site, given: dict[str, Any], packed: Packing) -> Any:
    """Gives each sequence a row, padded on the right, and packs the results again."""
    table, mask = packed.table.long(), given.get("attention_mask")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        raise ArgumentError(f"{type(site.module).__name__} takes packed sequences or a mask of four axes, but not both")
    is_real = torch.arange(packed.longest, device=packed.place) < packed.start.diff()[:, None]
    places = (packed.seq * packed.longest + packed.pos).long()

    def spread(name: str, value: Any) -> Any:
        if name == "position_ids" and value is not None:
            rows = value.expand(*value.shape[:-2], *packed.shape).flatten(-2)
            return rows[..., table.to(value.device)]
        is_tokens = isinstance(value, Tensor) and value.shape[:2] == packed.shape
        return value.flatten(0, 1)[table.to(value.device)] if is_tokens else value

    def gathered(value: Any) -> Any:
        if isinstance(value, Tensor) and value.shape[:2] == table.shape:
            return value.flatten(0, 1)[places.to(value.device)].unflatten(0, packed.shape)
        if isinstance(value, Tensor) and value.shape[:1] == (table.numel(),):  # a router's logits
            return value[places.to(value.device)]
        return tuple(map(gathered, value)) if isinstance(value, tuple) else value

    rows = {name: spread(name, one) for name, one in given.items() if name not in packing.DESCRIPTIONS}
    before = _described.set(None)
    try:
        output = site.original(**rows | {"attention_mask": is_real.long()})
    finally:
        _described.reset(before)
    if isinstance(output, tuple):
        return gathered(output)
    for name in list(output):
        output[name] = gathered(output[name])
    return output
