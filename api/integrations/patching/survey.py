"""Runs the ghost of a patched model on a few tokens, to see what each module still computes in torch."""

import copy
import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from deg.integrations.patching import attention, experts, ghosts, layers, mixers, operations, packing, recognition
from deg.integrations.patching.inline import Inline, Kind, Need
from deg.integrations.patching.masks import Ranges
from deg.integrations.patching.operations import Operation, by_formula
from deg.integrations.patching.sites import Layer, Site, own_forward


@dataclass
class Findings:
    """By the real modules."""

    implementation: str | None = None
    """The name of deg's attention that the model can use."""
    failure: str = ""
    """Why it can use none, or if nothing is in `needs`, why the model could not be run."""
    needs: dict[nn.Module, Need] = field(default_factory=dict)
    """Has every module that ran."""
    kernels: defaultdict[nn.Module, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    reasons: dict[nn.Module, str] = field(default_factory=dict)
    attentions: dict[nn.Module, str] = field(default_factory=dict)
    decodes: bool = False
    counts_slots: bool = False
    """Whether its default positions are 0, 1, 2 and so on, padding included."""
    takes_packing: bool = False
    """Whether a packing reaches every layer that mixes tokens, and each has a ragged kernel."""


def survey(model: PreTrainedModel, holder: nn.Module, chosen: Mapping[nn.Module, Layer]) -> Findings:
    """It tries deg's attention with ranges, then with whole masks, and then the model's own."""
    if model.main_input_name != "input_ids":
        return Findings(failure=f"it takes `{model.main_input_name}`")
    failure = ""
    for implementation in (*attention.NAMES, None):
        try:
            found = _Survey(model, holder, chosen, implementation).findings()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            continue
        if found.attentions or not implementation:
            found.failure = "" if implementation else failure
            return found
        failure = ""
    return Findings(failure=failure)


def cache_in(output: Any) -> dict[str, Any]:
    """As the keyword that passes it back."""
    found = {name: output[name] for name in mixers.CACHE_NAMES if isinstance(output, Mapping) and name in list(output)}
    return dict(list(found.items())[:1])


def keywords_of(model: PreTrainedModel) -> set[str]:
    """Those that it or a model within it names. The outer ones pass on the rest."""
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return {name for module in models for name in inspect.signature(own_forward(module)).parameters}


def inputs_for(model: PreTrainedModel, tokens: Tensor, mask: Tensor | None = None) -> dict[str, Any]:
    given = {"input_ids": tokens} | ({} if mask is None else {"attention_mask": mask})
    if model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        given["decoder_input_ids"] = tokens
    return given


class _Survey(Inline):
    """It is both the mode that sees torch's functions, and the backend that sees deg's operations."""

    def __init__(
        self, model: PreTrainedModel, holder: nn.Module, chosen: Mapping[nn.Module, Layer], implementation: str | None
    ) -> None:
        super().__init__(self, self._report)
        self.found, self.chosen, self.stack = Findings(implementation), chosen, [model]
        self.muted, self.keywords = False, keywords_of(model)
        self.extents: defaultdict[tuple[nn.Module, str], set[int]] = defaultdict(set)
        self.embedded: list[list[Any]] = []
        self.packed: list[bool] = []
        self.probed: set[type] = set()
        made = ghosts.ghosts_of(model, ghosts.zeros, holder)
        self.model, self.real = made[model], {twin: module for module, twin in made.items()}
        configs: dict[int, Any] = {}
        for module, twin in made.items():
            if isinstance(vars(twin).get("config"), PreTrainedConfig):
                twin.config = copy.deepcopy(twin.config, configs)
                vars(twin)[attention.BACKEND_ATTRIBUTE] = self
                if implementation or twin.config._attn_implementation not in ("eager", None):
                    twin.config._attn_implementation_internal = implementation or "sdpa"
                twin.config.return_dict = True
            site = Site(twin, SimpleNamespace(active=True), self)
            site.layer = None if _is_users(chosen.get(module)) else chosen.get(module)
            twin.forward = partial(self._enter, module, site)
            twin.forward.__signature__ = site.__signature__

    def findings(self) -> Findings:
        found, model = self.found, self.model
        tokens = torch.arange(3, 13).view(2, 5)
        mask = (tokens != 8).long()
        given = inputs_for(model, tokens, mask)
        with self:
            cache = cache_in(model(**given, **self._accepted(use_cache=True)))
        extents, embedded = self._take_notes()
        if cache and not model.config.is_encoder_decoder:
            step = inputs_for(model, tokens[:, :1], torch.cat([mask, mask[:, -1:]], dim=1))
            with self:
                model(**step, **cache, **self._accepted(position_ids=torch.tensor([[5], [4]])))
            found.decodes = True
            self._take_notes()
        if positions := self._accepted(position_ids=torch.arange(5)[None]):
            found.counts_slots = self._runs(**given, **positions) and self._take_notes()[1] == embedded
        self._take_notes()
        tokens = torch.arange(3, 24).view(3, 7)
        given = inputs_for(model, tokens, torch.ones_like(tokens)) | self._accepted(use_cache=False)
        packed = {packing.KEYWORD: packing.Packing(tokens % 7 % 3 == 0, tokens.device)}
        if found.decodes and found.counts_slots and self._runs(**given, **packed):
            found.takes_packing = bool(self.packed) and all(self.packed)
        else:
            self._take_notes()
            self._runs(**given)
        for (module, name), later in self.extents.items():
            if extents.get((module, name), later) != later:
                found.reasons.setdefault(module, f"takes `{name}` across tokens or rows, padding included")
        found.takes_packing &= not found.reasons
        return found

    def _accepted(self, **keywords: Any) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if name in self.keywords}

    def _runs(self, **given: Any) -> bool:
        try:
            with self:
                self.model(**given)
        except Exception:
            return False
        return True

    def _take_notes(self) -> tuple[dict[tuple[nn.Module, str], set[int]], list[list[Any]]]:
        notes = self.extents, self.embedded
        self.extents, self.embedded, self.packed = defaultdict(set), [], []
        return notes

    def _enter(self, module: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
        self.found.needs.setdefault(module, Need.NOTHING)
        if site.layer is not None and recognition.convolution_of(module, site.layer) is not None:
            self.packed.append(packing.KEYWORD in kwargs)
        muted, self.muted = self.muted, _is_users(self.chosen.get(module))
        self.stack.append(module)
        try:
            if recognition.is_quantised(module) and hasattr(module, "out_features"):
                self._report("has quantised weights, which deg does not read")
                return args[0].new_zeros((*args[0].shape[:-1], module.out_features))
            return site(*args, **kwargs)
        except Exception as error:
            if module._modules or not args or not isinstance(args[0], Tensor) or not args[0].is_floating_point():
                raise
            self._report(f"could not be examined on the CPU ({type(error).__name__})")
            self._need(Need.UNKNOWN)
            return args[0].new_zeros((*args[0].shape[:-1], getattr(module, "out_features", args[0].shape[-1])))
        finally:
            self.stack.pop()
            self.muted = muted

    def _report(self, reason: str) -> None:
        if not self.muted:
            self.found.reasons.setdefault(self.stack[-1], reason)

    def _need(self, need: Need) -> None:
        needs, module = self.found.needs, self.stack[-1]
        if not self.muted and need.value > needs[module].value:
            needs[module] = need

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.embedding:
            self.embedded.append(args[0].flatten().unique().tolist())
            return torch.zeros((*args[0].shape, args[1].shape[1]), dtype=torch.float32)
        if name := getattr(function, "__name__", "__get__").replace("__get__", ""):
            function = partial(ghosts.cheaply, function)
            function.__name__ = name
        return super().__torch_function__(function, types, args, kwargs)

    def compute(self, function: Any, name: str, kind: Kind, args: Any, kwargs: Any) -> Any:
        if kind is Kind.POINTWISE:
            self._need(Need.ON_THE_CPU)
            return function(*args, **kwargs)
        self.function = name
        try:
            result = super().compute(function, name, kind, args, kwargs)
        finally:
            self.function = ""
        first = result[0] if isinstance(result, tuple) else result
        if kind is Kind.CHOICE and not self.muted and args and first.numel():
            self.extents[self.stack[-1], name].add(args[0].numel() // first.numel())
        return result

    function = ""
    """The one of torch's that an operation is standing in for."""

    def __call__(self, operation: Operation, args: Sequence[Any]) -> Any:
        if self.function and not self.muted:
            self._need(Need.KERNELS)
            self.found.kernels[self.stack[-1]][operation.name] = None
            self.extents[self.stack[-1], self.function].add(args[0].shape[-1])
        if operation in _SHAPES:
            return self._unwatched(lambda: ghosts.zeros(torch.empty(_SHAPES[operation](*args), device="meta")))
        result = self._unwatched(operation.formula, *args)
        return result.contiguous() if isinstance(result, Tensor) else result

    def _unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args)

    def meet_attention(
        self, twin: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, packed: Any, passed: dict[str, Any]
    ) -> None:
        """deg's attention calls this first. It raises if the module asks for more than that computes."""
        module, name = self.real[twin], type(twin).__name__
        tensors = {key for key, value in passed.items() if isinstance(value, Tensor)}
        if unknown := tensors - attention.IGNORED - attention.UNDERSTOOD:
            raise NotImplementedError(f"{name} passes `{min(unknown)}`, which deg's attention does not take")
        is_ranged = isinstance(mask, Ranges) and "position_bias" not in tensors
        is_capped = passed["softcap"] or "s_aux" in tensors
        kernel = "masked_attention" if not is_ranged else "capped_attention" if is_capped else "cached_attention"
        self.found.attentions.setdefault(module, kernel)
        self.packed.append(is_ranged and packed is not None)
        if type(twin) not in self.probed:
            self.probed.add(type(twin))
            if not self._unwatched(_is_like_its_own, twin, q, k, v, passed):
                raise NotImplementedError(f"{name} has an attention formula of its own")


def _is_users(layer: Layer | None) -> bool:
    return layer is not None and getattr(layer.run, "func", None) is layers.users


def _is_like_its_own(twin: Any, q: Tensor, k: Tensor, v: Tensor, passed: dict[str, Any]) -> bool:
    """Each of transformers' models has its attention in plain torch, which may use more than the interface is given."""
    plain = getattr(sys.modules[type(twin).__module__], "eager_attention_forward", None)
    q, k, v = (4 * torch.randn_like(one) for one in (q, k, v))
    mask = torch.randn(len(q), 1, q.shape[2], k.shape[2])
    try:
        want, _ = plain(twin, q, k, v, mask, **{name: one for name, one in passed.items() if one is not None})  # type: ignore[misc]
    except Exception:  # it has none, or one that takes other arguments
        return True
    options = (passed["scaling"], 0.0, False, passed["softcap"], passed["s_aux"], passed["position_bias"], None)
    got = attention.attend(by_formula, q, k, v, mask, *options)
    return got.numel() != want.numel() or math.isclose(
        (got - want.reshape(got.shape)).norm() / want.norm(), 0, abs_tol=1e-3
    )


_SHAPES: dict[Operation, Callable[..., tuple[int, ...]]] = {
    operations.linear: lambda x, w, _: (*x.shape[:-1], w.shape[0]),
    operations.linear_by_columns: lambda x, w, _: (*x.shape[:-1], w.shape[1]),
    operations.batched_product: lambda x, w: (*x.shape[:-1], w.shape[-1]),
    experts.expert_linear: lambda x, w, expert, _, by_columns: (*expert.shape, w.shape[1 + by_columns]),
}
"""Of the results that would take long to compute."""
