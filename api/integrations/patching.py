"""`deg.patch`: finds the layers of a transformers model that deg has kernels for, and swaps them reversibly."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deg.compiler.dtypes import OPEN_TYPES
from deg.compiler.errors import ArgumentError
from deg.integrations import attention, layers
from deg.integrations.layers import Backend, ops, own
from deg.runtime import discovery
from deg.runtime.tensors import dtype_name

_FAMILIES = "Llama, Qwen3, Qwen3.5, LFM2 and Gemma 4"

# Layers are known by the names of their classes, which spares importing five families to patch one.
_TEXT_MODELS = {"LlamaModel", "Qwen3Model", "Qwen3_5TextModel", "Lfm2Model", "Gemma4TextModel"}
_ATTENTIONS = {"LlamaAttention", "Qwen3Attention", "Qwen3_5Attention", "Lfm2Attention", "Gemma4TextAttention"}
_MLPS = {"LlamaMLP", "Qwen3MLP", "Qwen3_5MLP", "Gemma4TextMLP"}
_NORMS = {
    "LlamaRMSNorm": ops.rms_norm_llama,
    "Qwen3RMSNorm": ops.rms_norm_llama,
    "Lfm2RMSNorm": ops.rms_norm_llama,
    "Qwen3_5RMSNorm": ops.rms_norm_qwen,
    "Qwen3_5RMSNormGated": ops.gated_rms_norm,
    "Gemma4RMSNorm": ops.rms_norm,
}
_COUNT_POSITIONS = {*_TEXT_MODELS, "Gemma4Model"}
_CALL_ACTIVATIONS = {"Qwen3_5Attention", "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"}

_ABSENT = object()
_MARK = "deg_patched"


class Patch:
    """What `deg.patch` did to a model. Print it for a summary. As a context manager, it undoes itself at the end."""

    def __init__(self) -> None:
        self.swapped: dict[str, str] = {}
        """The kernels that each swapped module now runs, by the module's name."""
        self.left: dict[str, str] = {}
        """The class of each module that still computes in torch."""
        self._before: list[tuple[nn.Module, str, Any]] = []

    def undo(self) -> None:
        while self._before:
            module, attribute, value = self._before.pop()
            if value is _ABSENT:
                delattr(module, attribute)
            else:
                setattr(module, attribute, value)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        def counted(names: dict[str, str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in Counter(names.values()).most_common()) or "nothing"

        return f"swapped in: {counted(self.swapped)}\nleft to torch: {counted(self.left)}"

    def _set(self, module: nn.Module, attribute: str, value: Any) -> None:
        self._before.append((module, attribute, vars(module).get(attribute, _ABSENT)))
        setattr(module, attribute, value)

    def _wrap(self, module: nn.Module, wrapper: Callable[..., Any], *settings: Any) -> None:
        """`generate` reads a `forward`'s signature, so that is kept."""
        forward = getattr(module, _forward_of(module))
        self._set(module, _forward_of(module), functools.update_wrapper(partial(wrapper, forward, *settings), forward))


def patch_model(model: nn.Module, backend: Backend) -> Patch:
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    texts = [module for module in modules.values() if type(module).__name__ in _TEXT_MODELS]
    if not texts:
        raise ArgumentError(f"`patch` knows the models of {_FAMILIES}, but was given a {type(model).__name__}")
    if any(hasattr(text, _MARK) for text in texts):
        raise ArgumentError("this model is already patched; call `undo()` on the earlier patch first")
    heads = [module for name, module in modules.items() if name.rpartition(".")[2] in ("lm_head", "score")]
    inside = {module for root in (*texts, *heads) for module in root.modules()}
    if backend is not None:
        discovery.device(backend)
    for weight in (one.weight for one in inside if type(one) is nn.Linear):
        if dtype_name(weight.dtype) not in OPEN_TYPES:
            raise ArgumentError(f"the model should be in f32, f16 or bf16, but has {dtype_name(weight.dtype)} weights")

    done = Patch()
    _select_attention(done, list(modules.values()), texts)
    for name, module in modules.items():
        kind = type(module).__name__
        if module in inside and kind in _ATTENTIONS:
            done._set(module, attention.BACKEND_ATTRIBUTE, backend)
            done.swapped[name] = "cached_attention"
        elif module in inside and (replacement := _replacement(module)):
            done.swapped[name], forward = replacement
            done._set(module, _forward_of(module), partial(forward, module, backend))
        if kind in _COUNT_POSITIONS:
            done._set(module, _MARK, True)
            done._wrap(module, _with_positions, tuple(inspect.signature(module.forward).parameters))
        if kind in _CALL_ACTIVATIONS:
            done._wrap(module, _with_activations, next(module.parameters()), backend)
    for name, module in modules.items():
        absorbed = isinstance(module, nn.Conv1d) and name.rpartition(".")[0] in done.swapped
        computes = not any(module.children()) or any(True for _ in module.parameters(recurse=False))
        if computes and name not in done.swapped and not absorbed:
            done.left[name] = type(module).__name__
    return done


def _replacement(module: Any) -> tuple[str, Callable[..., Any]] | None:
    """The kernels that stand in for a module, and its new `forward`."""
    kind = type(module).__name__
    if type(module) is nn.Linear:  # a subclass may hold quantised weights
        return "linear", layers.linear
    if kernel := _NORMS.get(kind):
        return kernel.__name__, partial(layers.norm, kernel)
    if kernel := layers.ACTIVATIONS.get(kind):
        return kernel.__name__, partial(layers.activation, kernel)
    if kind in _MLPS and (kernel := layers.ACTIVATIONS.get(type(module.act_fn).__name__)):
        return "gated MLP", partial(layers.gated_mlp, kernel, ("gate_proj", "up_proj", "down_proj"))
    if kind == "Lfm2MLP":
        return "gated MLP", partial(layers.gated_mlp, own.silu_times, ("w1", "w3", "w2"))
    if kind == "Lfm2ShortConv":
        return "causal_conv", layers.short_convolution
    if kind == "Qwen3_5GatedDeltaNet" and module.activation in ("silu", "swish"):
        return "causal_conv with fork_delta_rule", layers.gated_delta_net
    return None


def _forward_of(module: nn.Module) -> str:
    """accelerate wraps `forward` to move tensors between devices, and keeps the real one under this name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _select_attention(done: Patch, modules: list[nn.Module], texts: list[Any]) -> None:
    """The choice lives in the configuration, which another model may share, so this one gets a copy."""
    attention.register()
    owners = [module for module in modules if "config" in vars(module)]
    for module, config in zip(owners, copy.deepcopy([module.config for module in owners]), strict=True):
        done._set(module, "config", config)
    for text in texts:
        text.config._attn_implementation = attention.NAME


def _with_positions(forward: Callable[..., Any], names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    """Counts positions from each sequence's first real token. `generate` does that, but a plain `forward` does not."""
    given = dict(zip(names, args, strict=False)) | kwargs
    mask, tokens = given.get("attention_mask"), given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    if given.get("position_ids") is None and isinstance(mask, Tensor) and mask.ndim == 2 and tokens is not None:
        cache, length = layers.cache_among(given.get("cache"), given), tokens.shape[1]
        slots = torch.arange(length, device=mask.device) + (0 if cache is None else cache.get_seq_length())
        given["position_ids"] = (
            (mask.long().cumsum(dim=1)[:, slots.clamp(max=mask.shape[1] - 1)] - 1).clamp(min=0).to(tokens.device)
        )
    return forward(**given)


def _with_activations(
    forward: Callable[..., Any], weight: Tensor, backend: Backend, /, *args: Any, **kwargs: Any
) -> Any:
    """On the CPU, torch rounds an activation one way in whole vectors and another in the tail of the batch."""
    if not weight.is_cpu or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with _Activations(backend):
        return forward(*args, **kwargs)


class _Activations(TorchFunctionMode):
    """Catches the activations that a `forward` calls as functions, where there is no module to swap."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.kernels = backend, {torch.sigmoid: own.sigmoid_of, torch.tanh: own.tanh_of}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self.kernels and not kwargs and args[0].ndim:
            return self.kernels[function](*args, backend=self.backend)
        return function(*args, **kwargs or {})
