"""Copies of modules with other weights, on the CPU. A probe runs one, so it needs no real weight and disturbs nothing.

The real weights may be on a GPU, offloaded or sharded, and a real call would run hooks and move counters.
"""

import contextlib
import copy
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from deg.integrations.patching import sites

_WRAPPED = ("_fsdp_wrapped_module", "_orig_mod")
_NOT_COPIED = {"forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "init_continuous_batching"}
_SMALL, _LARGE = 2**16, 2**20


def unwrapped(module: nn.Module) -> nn.Module:
    """What FSDP or `torch.compile` has wrapped, which changes no maths."""
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    return module if inner is None else unwrapped(inner)


def ghost(module: nn.Module, weights: Callable[[Tensor], Tensor]) -> Any:
    """It has no hooks and no patch. `weights` stands in for each parameter."""
    return ghosts_of(module, weights)[unwrapped(module)]


def ghosts_of(
    root: nn.Module, weights: Callable[[Tensor], Tensor], holder: nn.Module | None = None
) -> dict[nn.Module, Any]:
    """The ghost of each module within. `holder` is a module around it, where FSDP may have put its weights."""
    flattened = _flattened(root if holder is None else holder)
    made = {module: object.__new__(type(module)) for module in root.modules() if unwrapped(module) is module}
    for module, twin in made.items():
        nn.Module.__init__(twin)
        parameters, state = module._parameters | flattened[module], vars(twin)
        parameters.pop("_flat_param", None)
        for name, value in vars(module).items():
            if not (name in state or name in parameters or name in _NOT_COPIED or sites.is_ours(name)):
                state[name] = _attribute(value, module, twin)
        for name, one in parameters.items():
            twin._parameters[name] = None if one is None else nn.Parameter(weights(one), requires_grad=False)
        twin._buffers.update({name: None if one is None else _values(one) for name, one in module._buffers.items()})
        twin._modules.update(
            {name: None if one is None else made[unwrapped(one)] for name, one in module._modules.items()}
        )
        twin.training = False
    return made


def _flattened(root: nn.Module) -> defaultdict[nn.Module, dict[str, Any]]:
    """The first FSDP joins weights into one flat parameter. Between calls, only that knows their shapes."""
    found: defaultdict[nn.Module, dict[str, Any]] = defaultdict(dict)
    for module in root.modules():
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            for (name, owner, _), shape in zip(flat._param_infos, flat._shapes, strict=True):
                found[owner][name] = torch.empty(shape, device="meta")
            for shared in flat._shared_param_infos:
                found[shared.module][shared.param_name] = found[shared.prim_module][shared.prim_param_name]
    return found


def _attribute(value: Any, module: nn.Module, twin: nn.Module) -> Any:
    if isinstance(value, Tensor):
        return _values(value)
    if isinstance(value, types.MethodType) and value.__self__ is module:
        return types.MethodType(value.__func__, twin)
    return copy.copy(value) if type(value) in (list, dict, set) else value


def _values(buffer: Tensor) -> Tensor:
    if buffer.is_meta or buffer.numel() > 4 * _LARGE or type(buffer) is not Tensor:
        return zeros(buffer)
    return buffer.detach().to("cpu", _plain_type(buffer), copy=True)


def _plain_type(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_floating_point() else like.dtype


def zeros(like: Tensor) -> Tensor:
    """A large one takes no memory."""
    shape = tuple(like.shape)
    return torch.zeros(shape if like.numel() <= _SMALL else (), dtype=_plain_type(like)).expand(shape)


def cheaply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of torch's functions. Of a large weight it works out only the shape, so any ghost is quick."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    if any(isinstance(one, Tensor) and one.numel() > _LARGE for one in leaves):
        args_, kwargs_ = structure.unflatten([one.to("meta") if isinstance(one, Tensor) else one for one in leaves])
        with contextlib.suppress(NotImplementedError, RuntimeError):  # it needs values
            if isinstance(result := function(*args_, **kwargs_), Tensor):
                return zeros(result)
    return function(*args, **kwargs)


def noise(like: Tensor) -> Tensor:
    """Small enough that a product with a matrix is about the size of its input."""
    if not like.is_floating_point():
        return zeros(like)
    return torch.empty(tuple(like.shape), dtype=torch.float32).uniform_(-1, 1) * (
        like.shape[-1] ** -0.5 if like.ndim > 1 else 1
    )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Where ghosts run. The caller's random numbers, log and modes neither reach them nor change."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with (
            torch.random.fork_rng(devices=[]), torch.no_grad(),
            torch.autocast("cpu", enabled=False), torch.device("cpu"), warnings.catch_warnings(action="ignore"),
        ):  # fmt: skip
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
