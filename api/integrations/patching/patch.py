"""Decides what each module of a model will run, puts that in, keeps it up to date, and takes it out again."""

from __future__ import annotations

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from deg.compiler.dtypes import OPEN_TYPES
from deg.compiler.errors import ArgumentError
from deg.integrations.patching import attention, comparison, configs, ghosts, layers, recognition, sites
from deg.integrations.patching.inline import Need
from deg.integrations.patching.inputs import Entrance, pass_on_packing
from deg.integrations.patching.sites import Layer
from deg.integrations.patching.survey import Findings, keywords_of, survey
from deg.runtime import discovery
from deg.runtime.tensors import dtype_name

Forwards = Mapping[type, Callable[..., Any]]

_HANDLE = "deg_patch"
_CONTINUOUS = "init_continuous_batching"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Sequential)

_registrations = 0
"""Of any module in any other. While this stands still, no model has a new layer."""


@nn.modules.module.register_module_module_registration_hook
def _count_registration(*_: Any) -> None:
    global _registrations
    _registrations += 1


@dataclass
class _Choice:
    layer: Layer | None = None
    need: Need = Need.NOTHING
    label: str = ""
    reason: str = ""


class Patch:
    """What `deg.patch` did to a model. Print it for a summary. As a context manager, it undoes itself at the end."""

    def __init__(self, model: nn.Module, backend: str | None, forwards: Forwards) -> None:
        self.model, self.backend, self.active = model, backend, True
        self._forwards, self._configs = dict(forwards), configs.Copies()
        self._choices: dict[nn.Module, _Choice] = {}
        self._attentions: list[Any] = []
        self._names: dict[nn.Module, str] = {}
        self._registrations = -1
        self._set_forwards: list[Any] = []
        self._had_hub_kernels: list[Any] = []

    @property
    def swapped(self) -> dict[str, str]:
        """The kernels that each swapped module now runs, by the module's name."""
        self._look_again()
        return {
            name: self._choices[module].label for module, name in self._names.items() if self._choices[module].label
        }

    @property
    def risks(self) -> dict[str, str]:
        """Why a module could give a sequence other bits in another batch, by the module's name."""
        self._look_again()
        reasons = {module: self._choices[module].reason for module in self._names}
        for module in self._attentions if self.active else ():
            if (chosen := module.config._attn_implementation) not in attention.NAMES:
                reasons[module] = f"has been set to use `{chosen}` attention"
        return {self._names[module]: reason for module, reason in reasons.items() if reason}

    @property
    def left(self) -> dict[str, str]:
        """The class of each module that still computes in torch. If it could move a bit, the reason follows."""
        risks, found = self.risks, {}
        for module, name in self._names.items():
            choice = self._choices[module]
            computes = not any(module.children()) or any(True for _ in module.parameters(recurse=False))
            if name in risks:
                found[name] = f"{type(module).__name__}: {risks[name]}"
            elif computes and not (choice.label or choice.layer or isinstance(module, _CONTAINERS)):
                found[name] = type(module).__name__
        return found

    def check(self, tokens: Tensor | None = None) -> comparison.Verdict:
        """Runs one sequence alone, batched, packed and token by token, where the model lies, and compares every module.

        The result is true if all have the same bits. If not, its `module` is the first that differs.
        """
        if not self.active:
            raise ArgumentError("this patch has been undone, so there is nothing to check")
        self._look_again()
        return comparison.compare(self.model, _outermost(self.model)[0], tokens)

    def undo(self) -> None:
        if not self.active:
            return
        modules = {*self._choices, *self.model.modules()}
        self.active = False
        for module in modules:
            _release(module)
        self._configs.restore(modules)
        for model in self._had_hub_kernels:
            model.use_kernels = True

    def refresh(self) -> None:
        """Each forward pass begins with this. It takes in new layers, and any `forward` that others have set."""
        is_disturbed = self._set_forwards != self._forwards_now()
        if (is_disturbed or self._registrations != _registrations) and self.active:
            seen, names = _registrations, {module: name for name, module in self.model.named_modules()}
            if is_disturbed or names != self._names:
                self._apply(names)
            self._registrations, self._set_forwards = seen, self._forwards_now()

    def _forwards_now(self) -> list[Any]:
        return [module.__dict__.get("forward") for module in self._names]

    def _begin(self) -> None:
        """With the Hub's kernels on, transformers would put them in place of deg's at each `train()` and `eval()`."""
        self._had_hub_kernels = [model for model in _outermost(self.model) if getattr(model, "use_kernels", False)]
        try:
            for model in self._had_hub_kernels:
                model.use_kernels = False
            self.refresh()
        except BaseException:
            self.undo()
            raise

    def _look_again(self) -> None:
        """Losing a layer registers nothing."""
        self._registrations = -1
        self.refresh()

    def note(self, module: nn.Module, reason: str) -> None:
        if module in self._choices and not self._choices[module].reason:
            self._choices[module].reason = reason

    def _apply(self, names: dict[nn.Module, str]) -> None:
        """Nothing is changed until nothing more can be refused."""
        with ghosts.quietly():
            chosen = self._recognise(names)
            findings = {root: survey(root, self.model, chosen) for root in _outermost(self.model)}
        choices = {module: _Choice(chosen.get(module)) for module in names}
        for root, found in findings.items():
            _choose(root, found, choices)
        for module, choice in choices.items():
            if module not in self._choices:
                _refuse_if_unfit(module, names[module], choice, names)
            choice.label = choice.layer.label if choice.layer and choice.layer.label else choice.label
            choice.reason = choice.reason or _plain_reason(module)

        for module in self._choices.keys() - choices.keys():
            _release(module)
        self._choices, self._names = choices, names
        for found in findings.values():
            if found.implementation:
                self._configs.select(self.model.modules(), found.attentions, found.implementation)
        self._attentions = [module for found in findings.values() for module in found.attentions]
        vars(self.model)[_HANDLE] = self
        for module, choice in choices.items():
            if choice.layer or choice.need is not Need.NOTHING or sites.site_of(module):
                site = sites.install(module, self, self.backend, isinstance(module, PreTrainedModel))
                site.layer, site.need = choice.layer, choice.need
            if configs.config_of(module) is not None:
                vars(module)[attention.BACKEND_ATTRIBUTE] = self.backend
            if isinstance(module, PreTrainedModel):
                vars(module)[_HANDLE] = self
                if hasattr(module, _CONTINUOUS):
                    vars(module)[_CONTINUOUS] = _refuse_continuous_batching

    def _recognise(self, names: dict[nn.Module, str]) -> dict[nn.Module, Layer]:
        chosen, recognise = {}, recognition.Recogniser(self.model)
        for module in names:
            if forward := next((self._forwards[kind] for kind in type(module).__mro__ if kind in self._forwards), None):
                run = partial(layers.users, forward, "backend" in inspect.signature(forward).parameters)
                chosen[module] = Layer(getattr(forward, "__name__", type(forward).__name__), run)
            elif layer := recognise(module):
                chosen[module] = layer
                if conv := recognition.convolution_of(module, layer):
                    chosen[conv] = recognition.LENDS_WEIGHTS
        return chosen

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __deepcopy__(self, memo: dict[int, Any]) -> Patch:
        """A copy of a model has a patch of its own. A copy of one layer stays with this one, and is undone with it."""
        models = (module for module in self._names if module is self.model or isinstance(module, PreTrainedModel))
        root = next((module for module in models if id(module) in memo), None)
        if root is None or not self.active:
            return self
        twin = memo[id(self)] = Patch(memo[id(root)], self.backend, self._forwards)
        twin._configs = copy.deepcopy(self._configs, memo)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Another process has its own count."""
        return vars(self) | {"_registrations": -1}

    def __repr__(self) -> str:
        def counted(kinds: Iterator[str]) -> str:
            return ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common()) or "nothing"

        left = self.left.values()
        lines = [f"swapped in: {counted(iter(self.swapped.values()))}"]
        lines.append(f"left to torch: {counted(kind.partition(':')[0] for kind in left)}")
        lines += [f"could move a bit: {kind}" for kind in dict.fromkeys(left) if ":" in kind]
        return "\n".join(lines)


def patch_model(model: nn.Module, backend: str | None, forwards: Forwards) -> Patch:
    if not isinstance(model, nn.Module) or not _outermost(model):
        raise ArgumentError(
            f"`patch` takes a transformers model, or a module that holds one, but was given a {type(model).__name__}"
        )
    if not isinstance(forwards, Mapping):
        raise ArgumentError(f"`layers` should be a dict from classes to functions, but is a {type(forwards).__name__}")
    for kind, forward in forwards.items():
        if not (isinstance(kind, type) and issubclass(kind, nn.Module) and callable(forward)):
            raise ArgumentError(
                f"`layers` should map a module's class to a function, but maps {kind!r:.60} to {forward!r:.60}"
            )
    if any(_HANDLE in vars(module) for module in model.modules()):
        raise ArgumentError(
            "this model is already patched; call `undo()` on the earlier patch first, which is its `deg_patch`"
        )
    if backend is not None:
        discovery.device(backend)
    patch = Patch(model, backend, forwards)
    patch._begin()
    return patch


def _release(module: nn.Module) -> None:
    sites.remove(module)
    for name in (_HANDLE, attention.BACKEND_ATTRIBUTE, _CONTINUOUS):
        vars(module).pop(name, None)


def _outermost(module: nn.Module) -> list[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return list(dict.fromkeys(model for child in module.children() for model in _outermost(child)))


def _choose(root: PreTrainedModel, found: Findings, choices: dict[nn.Module, _Choice]) -> None:
    """Adds what the survey found to the layers that were recognised."""
    ran = [module for module in found.needs if isinstance(module, PreTrainedModel)]
    towers = [
        module for module in root.modules()
        if isinstance(module, PreTrainedModel) and ran and not any(one in found.needs for one in module.modules())
    ]  # fmt: skip
    outside = {module for tower in towers for module in tower.modules()}
    attends_only = not found.reasons and all(choices[one].layer is not recognition.LENDS_WEIGHTS for one in found.needs)
    for module in root.modules():
        choice = choices[module]
        if module in outside:
            choices[module] = _Choice(reason="does not run for text, so it is left whole" if module in towers else "")
            continue
        is_wrapper = ghosts.unwrapped(module) is not module or isinstance(module, (*_CONTAINERS, PreTrainedModel))
        is_foreign = sites.foreign_forward(module) is not None and not isinstance(module, PreTrainedModel)
        if is_foreign or (module not in found.needs and not is_wrapper and choice.layer is None):
            choice.need = Need.UNKNOWN
        else:
            choice.need = found.needs.get(module, Need.NOTHING)
        choice.label = found.attentions.get(module) or ", ".join(found.kernels.get(module, ()))
        choice.reason = "has a `forward` that other code has set" if is_foreign else found.reasons.get(module, "")
        if choice.reason and found.failure and hasattr(module, "is_causal"):
            choice.reason += f" ({found.failure})"
        if choice.label == "masked_attention" and found.decodes and _trims_its_cache(module.config):
            choice.reason = choice.reason or "reads a whole mask, so decoding past its window may move bits"
        if choice.layer is None and (entrance := _entrance(module, found, attends_only)):
            choice.layer = Layer("", entrance)
    if found.needs and "position_ids" not in keywords_of(root):
        choices[root].reason = choices[root].reason or "takes no `position_ids`, so padding on the left may count"
    if not found.needs:
        choices[
            root
        ].reason = f"could not be run on a few tokens, so its modules are listed as they run ({found.failure})"


def _trims_its_cache(config: Any) -> bool:
    return bool(getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None))


def _entrance(module: nn.Module, found: Findings, attends_only: bool) -> Callable[..., Any] | None:
    """A model that works out positions for images does so only when given none, so only its text model counts."""
    if not isinstance(module, PreTrainedModel) or hasattr(module, "get_rope_index"):
        return None
    parameters = inspect.signature(sites.own_forward(module)).parameters
    if "labels" in parameters and (module.base_model is not module or module.get_output_embeddings() is not None):
        return None if found.takes_packing else pass_on_packing
    names = tuple(name for name, one in parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD)
    counts = found.counts_slots and "position_ids" in names
    return Entrance(names, counts, found.decodes, found.takes_packing and counts, attends_only)


def _plain_reason(module: Any) -> str:
    """What a run in `eval()` on a few tokens cannot show."""
    kinds = getattr(module, "rope_type", "")
    for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
        if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope"):
            return f"has `{kind}` frequencies, which follow the batch's longest sequence"
    if isinstance(module, nn.Dropout) and module.p:
        return "is random in training"
    dropout = getattr(module, "attention_dropout", 0)
    if isinstance(dropout, float) and dropout:
        return "is random in training, where its attention is torch's"
    return ""


def _refuse_if_unfit(module: Any, name: str, choice: _Choice, names: dict[nn.Module, str]) -> None:
    if choice.layer is None or getattr(choice.layer.run, "func", None) is layers.users:
        return
    for weight in module.parameters(recurse=False):
        if (dtype := dtype_name(weight.dtype)) not in OPEN_TYPES:
            raise ArgumentError(f"`{name}` should be in f32, f16 or bf16, but has {dtype} weights")
        if hasattr(weight, "device_mesh") and not _is_gathered(name, names):
            raise ArgumentError(f"`{name}` has its weights split over devices, so its sums would not be deg's")
    if getattr(module, "_is_expert_parallel", False):
        raise ArgumentError(f"`{name}` has its experts split over devices, so its sums would not be deg's")


def _is_gathered(name: str, names: dict[nn.Module, str]) -> bool:
    """Whether FSDP makes a module's weights whole for its call."""
    around = (module for module, other in names.items() if not other or f"{name}.".startswith(f"{other}."))
    return any(hasattr(module, "unshard") for module in around)


def _refuse_continuous_batching(*_: Any, **__: Any) -> None:
    raise ArgumentError(
        "continuous batching takes only transformers' own attention; use `generate`, or undo the patch"
    )
