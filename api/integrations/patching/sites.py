"""The `forward` that a patched module gets, and how it is put in and taken out among those of others."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from deg.integrations.patching.inline import Need, catching
from deg.integrations.patching.operations import Backend


@dataclass(frozen=True)
class Layer:
    """What a module does in place of its own `forward`."""

    label: str
    """Its kernels, for the report."""
    run: Callable[..., Any]
    """Takes the site, and then the call's arguments."""
    parameters: tuple[str, ...] = ()
    """The module's names for those arguments, if `run` has others."""


class Site:
    """Once its patch is undone it passes calls on to the original, since a copy or a wrapper may still hold it."""

    def __init__(self, module: Any, patch: Any, backend: Backend, previous: Callable[..., Any] | None = None) -> None:
        self.module, self.patch, self.backend, self.previous = module, patch, backend, previous
        self.layer: Layer | None = None
        self.need = Need.NOTHING

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.patch.active:
            return self.original(*args, **kwargs)
        if self.need is not Need.NOTHING and self.need.applies_to(args, kwargs):
            with catching(self.backend, self.note if self.need is Need.UNKNOWN else None):
                return self._run(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = self.layer
        if layer is None:
            return self.original(*args, **kwargs)
        if kwargs and layer.parameters:
            return layer.run(self, *args, *[kwargs[name] for name in layer.parameters[len(args) :]])
        return layer.run(self, *args, **kwargs)

    def note(self, reason: str) -> None:
        self.patch.note(self.module, reason)

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """As a method has. accelerate wraps this to add autocast, and binds it again when it unwraps."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return (site_of(module) or self.previous or own_forward(module))(*args, **kwargs)

        forward.__signature__ = inspect.signature(type(self.module).forward)  # type: ignore[attr-defined]
        return forward

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` pass a model only what its `forward` names."""
        return inspect.signature(self.previous or own_forward(self.module))


_HELD = "deg_site"


def is_ours(attribute: str) -> bool:
    return attribute in (_HELD, "deg_patch", "deg_backend")


def site_of(module: nn.Module) -> Site | None:
    return vars(module).get(_HELD)


def own_forward(module: nn.Module) -> Callable[..., Any]:
    return types.MethodType(type(module).forward, module)


def foreign_forward(module: nn.Module) -> Callable[..., Any] | None:
    """A `forward` that someone else set on this module. accelerate's hooks do not count: they only move tensors."""
    forward: Any = vars(module).get(_slot(module))
    if isinstance(forward, Site) and forward is site_of(module):
        forward = forward.previous
    return None if forward is None or forward == own_forward(module) else forward


def install(module: nn.Module, patch: Any, backend: Backend, under_wrappers: bool) -> Site:
    """A site that another `forward` has displaced gets a new one on top, unless that is known to be a wrapper."""
    site, current = site_of(module), vars(module).get(_slot(module))
    if site is None or not (current is site or (under_wrappers and foreign_forward(module))):
        site = Site(module, patch, backend, foreign_forward(module))
        vars(module).update({_HELD: site, _slot(module): site})
    site.patch, site.backend = patch, backend
    return site


def remove(module: nn.Module) -> None:
    attributes = vars(module)
    if site := attributes.pop(_HELD, None):
        for name in [name for name, value in attributes.items() if value is site]:
            if name == "forward" and site.previous is None:
                del attributes[name]
            else:
                attributes[name] = site.previous or own_forward(module)


def _slot(module: nn.Module) -> str:
    """accelerate wraps `forward` to move tensors between devices, and keeps the real one under this name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"
