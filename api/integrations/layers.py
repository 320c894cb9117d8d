"""The `forward` of each kind of layer in transformers, on deg's kernels."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deg.kernels import Kernel, library, load

Module = Any
Backend = str | None

ops = library()
own = load(Path(__file__).with_suffix(".deg"))

ACTIVATIONS = {
    "SiLU": own.silu_times,
    "SiLUActivation": own.silu_times,
    "GELUActivation": own.gelu_times,
    "GELUTanh": own.gelu_tanh_times,
    "NewGELUActivation": own.gelu_tanh_times,
}
"""By the name of the module's class."""


def linear(module: Module, backend: Backend, x: Tensor) -> Tensor:
    return ops.linear(x, module.weight, module.bias, backend=backend)


def norm(kernel: Kernel, module: Module, backend: Backend, *inputs: Tensor) -> Tensor:
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return kernel(*inputs, getattr(module, "weight", None), eps, backend=backend)


def activation(kernel: Kernel, module: Module, backend: Backend, x: Tensor) -> Tensor:
    return kernel(x, backend=backend)


def gated_mlp(kernel: Kernel, names: tuple[str, ...], module: Module, backend: Backend, x: Tensor) -> Tensor:
    gate, up, down = (getattr(module, name) for name in names)
    return down(kernel(gate(x), up(x), backend=backend))


def short_convolution(
    module: Module, backend: Backend, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **more: Any
) -> Tensor:
    """LFM2's mixer: a convolution between two gates."""
    before, after, x = module.in_proj(hidden_states).chunk(3, dim=-1)
    cache = cache_among(cache, more)
    mixed = _convolve(module.conv, before * x, attention_mask, cache, module.layer_idx, False, backend)
    return module.out_proj(after * mixed)


def gated_delta_net(
    module: Module, backend: Backend, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **more: Any
) -> Tensor:
    """Qwen3.5's mixer: a convolution, the gated delta rule and a gated norm."""
    cache, layer, x = cache_among(cache, more), module.layer_idx, hidden_states
    resumed = cache is not None and cache.has_previous_state(layer, state_idx=0)
    state = cache.layers[layer].recurrent_states[0].float() if resumed else None
    mixed = _convolve(module.conv1d, module.in_proj_qkv(x), attention_mask, cache, layer, True, backend)
    q, k, v = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
    gates = own.delta_gates(module.in_proj_a(x), module.in_proj_b(x), module.A_log, module.dt_bias, backend=backend)
    key_heads, value_heads = (-1, module.head_k_dim), (-1, module.head_v_dim)
    inputs = (q.unflatten(-1, key_heads), k.unflatten(-1, key_heads), v.unflatten(-1, value_heads), *gates)
    # Speculative decoding asks for the states after each of the last few tokens, so that it can take those back.
    length = x.shape[1]
    kept = (
        min(cache.get_recurrent_states_to_keep(layer), length) if hasattr(cache, "get_recurrent_states_to_keep") else 0
    )
    outputs, states = [], []
    for start, end in itertools.pairwise([0, *(length - back for back in range(kept, -1, -1) if back < length)]):
        output, state = _delta_rule([one[:, start:end] for one in inputs], state, backend)
        outputs.append(output)
        states.append(state)
    if cache is not None:
        cache.update_recurrent_state(states if kept else state, layer)
    recalled = torch.cat(outputs, dim=1) if kept else outputs[0]
    return module.out_proj(module.norm(recalled, module.in_proj_z(x).unflatten(-1, value_heads)).flatten(-2))


def cache_among(cache: Any, keywords: dict[str, Any]) -> Any:
    """Releases of transformers name this argument in three ways."""
    return keywords.get("past_key_values", keywords.get("cache_params")) if cache is None else cache


def _delta_rule(inputs: list[Tensor], state: Tensor | None, backend: Backend) -> tuple[Tensor, Tensor]:
    q, _, v, _, _ = inputs
    if state is None:  # a row beyond the end reads as zeros, so one serves all
        state = q.new_zeros((1, v.shape[2], q.shape[3], v.shape[3]), dtype=torch.float32)
    rows = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)
    return ops.fork_delta_rule(*inputs, state, rows, store=True, backend=backend)


def _convolve(conv: Module, x: Tensor, mask: Any, cache: Any, layer: int, activate: bool, backend: Backend) -> Tensor:
    """`x` is [B, L, D]. transformers keeps the earlier inputs as [B, D, K], one more than the kernel looks back."""
    batch, length, width = x.shape
    taps = conv.weight.shape[-1]
    if mask is not None:
        x = x.masked_fill(mask[:, -length:, None] == 0, 0)
    history = x.new_zeros((batch, taps - 1, width))
    if cache is not None:
        joined = cache.update_conv_state(x.transpose(1, 2), layer, conv_kernel_size=taps).transpose(1, 2)
        if known := min(joined.shape[1] - length, taps - 1):
            history[:, -known:] = joined[:, -length - known : -length]
    count = x.new_zeros(batch, dtype=torch.int32)  # the cache has moved on by itself
    return ops.causal_conv(x, conv.weight[:, 0], history, count, conv.bias, activate, backend=backend)
