"""The choice of attention lives in the configuration. Another model may share that, so a patched one has a copy."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from deg.integrations.patching.attention import NAMES

_CHOICE = "_attn_implementation_internal"


def config_of(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config if isinstance(config, PreTrainedConfig) else None


class Copies:
    def __init__(self) -> None:
        self._made: list[tuple[Any, Any, dict[str, Any]]] = []
        """Each original, its copy, and the settings that both had at first."""

    def select(self, modules: Iterable[nn.Module], attentions: Iterable[nn.Module], name: str) -> None:
        """Once. Later choices are the user's."""
        if self._made:
            return
        owners = [module for module in modules if config_of(module) is not None]
        originals = list({id(one): one for module in owners for one in _within(module.config)}.values())
        copies = copy.deepcopy(originals)
        for original, own in zip(originals, copies, strict=True):
            self._made.append((original, own, copy.deepcopy(_settings(original))))
        by_original = {id(original): own for original, own, _ in self._made}
        for module in owners:
            vars(module)["config"] = by_original[id(module.config)]
        for module in attentions:
            setattr(module.config, _CHOICE, name)

    def restore(self, modules: Iterable[nn.Module]) -> None:
        """Each original comes back, with whatever has changed in its copy since, bar the patch's own choice."""
        made, self._made = self._made, []
        by_copy = {id(own): original for original, own, _ in made}
        choice = next((first[_CHOICE] for _, own, first in made if own._attn_implementation in NAMES), None)
        for original, own, first in made:
            if own._attn_implementation in NAMES:
                setattr(own, _CHOICE, first[_CHOICE])
            now = _settings(own)
            for name in first.keys() - now.keys():
                vars(original).pop(name, None)
            vars(original).update(
                {name: one for name, one in now.items() if name not in first or _differs(one, first[name])}
            )
        for module in modules:
            config = config_of(module)
            if id(config) in by_copy:
                vars(module)["config"] = by_copy[id(config)]
            elif config is not None and config._attn_implementation in NAMES:  # of a layer that was copied
                setattr(config, _CHOICE, choice)


def _within(config: Any) -> list[Any]:
    inner = [one for one in vars(config).values() if isinstance(one, PreTrainedConfig)]
    return [config, *(deeper for one in inner for deeper in _within(one))]


def _settings(config: Any) -> dict[str, Any]:
    return {name: one for name, one in vars(config).items() if not isinstance(one, PreTrainedConfig)}


def _differs(now: Any, first: Any) -> bool:
    """A setting may be an array, whose comparison is no bool."""
    return (now == first) is not True and repr(now) != repr(first)
