"""The `forward` of linears, norms and activations, on deg's kernels. Each reads its module's settings at the call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deg.integrations.patching import operations
from deg.integrations.patching.operations import Operation, autocast
from deg.integrations.patching.sites import Site


def linear(product: Operation, site: Site, x: Tensor) -> Tensor:
    return product(site.backend, autocast(x), site.module.weight, site.module.bias)


def rms_norm(norm: Operation, eps: str, promotes: bool, site: Site, x: Tensor) -> Tensor:
    """`eps` is the attribute's name. A norm that `promotes` gives the wider of its input's type and its weight's."""
    weight = getattr(site.module, "weight", None)
    y = norm(site.backend, x, weight, getattr(site.module, eps))
    if promotes and weight is not None and weight.dtype != x.dtype:
        return y.to(torch.promote_types(weight.dtype, x.dtype))
    return y


def gated_rms_norm(eps: str, site: Site, x: Tensor, gate: Tensor) -> Tensor:
    return operations.gated_rms_norm(site.backend, x, gate.to(x.dtype), site.module.weight, getattr(site.module, eps))


def layer_norm(eps: str, widens: bool, site: Site, x: Tensor) -> Tensor:
    """A norm that `widens` calls torch's, which `torch.autocast` runs in f32 on a GPU."""
    module = site.module
    if widens and x.is_cuda and torch.is_autocast_enabled("cuda"):
        x = x.float()
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    return operations.layer_norm(site.backend, x, weight, bias, getattr(module, eps))


def activation(function: Operation, site: Site, x: Tensor) -> Tensor:
    return function(site.backend, x)


def gated_mlp(function: Operation, names: tuple[str, str, str], site: Site, x: Tensor) -> Tensor:
    """It calls its children, so their hooks and adapters still apply."""
    children = site.module._modules
    gate, up = children[names[0]](x), children[names[1]](x)
    if gate.dtype != up.dtype:
        return children[names[2]](function(site.backend, gate) * up)
    return children[names[2]](function(site.backend, gate, up))


def users(forward: Callable[..., Any], takes_backend: bool, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    if takes_backend:
        kwargs["backend"] = site.backend
    return forward(site.module, *args, **kwargs)
