"""The layers that mix tokens without attention: short convolutions, and the gated delta rule."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deg.integrations.patching.operations import Backend, autocast, operation, ops, own
from deg.integrations.patching.packing import KEYWORD, Packing
from deg.integrations.patching.sites import Site

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""Releases of transformers name this argument in three ways."""

_CHUNK = 64


def cache_among(keywords: Mapping[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if keywords.get(name) is not None:
            return keywords[name]
    return None


def short_convolution(
    site: Site, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **more: Any
) -> Tensor:
    """A convolution between two gates, as in LFM2."""
    module, cache = site.module, cache_among(more) if cache is None else cache
    before, after, x = module.in_proj(hidden_states).chunk(3, dim=-1)
    mixed = _convolve(site, module.conv, before * x, attention_mask, cache, more.get(KEYWORD), False)
    return module.out_proj(after * mixed)


def gated_delta_net(
    site: Site, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **more: Any
) -> Tensor:
    """A convolution, the gated delta rule and a gated norm, as in Qwen3.5 and Qwen3-Next."""
    module, x, packing = site.module, hidden_states, more.get(KEYWORD)
    cache, layer = cache_among(more) if cache is None else cache, module.layer_idx
    resumed = cache is not None and cache.has_previous_state(layer, state_idx=0)
    # The cache is written in place, and a backward pass needs the state as it was.
    state = cache.layers[layer].recurrent_states[0].to(torch.float32, copy=torch.is_grad_enabled()) if resumed else None
    if "in_proj_qkvz" in module._modules:
        *heads, z, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
        qkv = torch.cat([one.flatten(2) for one in heads], dim=-1)
    else:
        qkv, z, b, a = module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
    mixed = _convolve(site, module.conv1d, qkv, attention_mask, cache, packing, True)
    q, k, v = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
    key_heads, value_heads = (-1, module.head_k_dim), (-1, module.head_v_dim)
    gates = delta_gates(site.backend, a, b, module.A_log, module.dt_bias)
    inputs = [q.unflatten(-1, key_heads), k.unflatten(-1, key_heads), v.unflatten(-1, value_heads), *gates]
    if packing is None:
        recalled = _recall(site.backend, inputs, state, cache, layer)
    else:
        recalled = ragged_delta_rule(site.backend, *inputs, packing).unflatten(0, packing.shape)
    return module.out_proj(module.norm(recalled, z.reshape(recalled.shape)).flatten(-2))


def _recall(backend: Backend, inputs: list[Tensor], state: Tensor | None, cache: Any, layer: int) -> Tensor:
    """Speculative decoding asks for the states after each of the last few tokens, so that it can take those back."""
    length = inputs[0].shape[1]
    kept = (
        min(cache.get_recurrent_states_to_keep(layer), length) if hasattr(cache, "get_recurrent_states_to_keep") else 0
    )
    outputs, states = [], []
    for start, end in itertools.pairwise([0, *(length - back for back in range(kept, -1, -1) if back < length)]):
        output, state = fork_delta_rule(backend, *[one[:, start:end] for one in inputs], state)
        outputs.append(output)
        states.append(state)
    if cache is not None:
        cache.update_recurrent_state(states if kept else state, layer)
    return torch.cat(outputs, dim=1) if kept else outputs[0]


def lend_weights(site: Site, x: Tensor, deg_use: Callable[..., Tensor] | None = None) -> Tensor:
    """A mixer's convolution. Offloaded or sharded weights are there only while their own module is being called."""
    return site.original(x) if deg_use is None else deg_use(x, site.module.weight[:, 0], site.module.bias)


def _convolve(
    site: Site, conv: Any, x: Tensor, mask: Any, cache: Any, packing: Packing | None, activate: bool
) -> Tensor:
    """`x` is [B, L, D]. transformers keeps the earlier inputs as [B, D, K], one more than the kernel looks back."""

    def use(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        (batch, length, width), taps, x = x.shape, w.shape[1], autocast(x)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            x = x.masked_fill(mask[:, -length:, None].to(x.device) == 0, 0)
        if packing is not None:
            return ragged_conv(site.backend, x, w, bias, activate, packing).unflatten(0, packing.shape)
        history = x.new_zeros((batch, taps - 1, width))
        if cache is not None:
            joined = cache.update_conv_state(x.mT, site.module.layer_idx, conv_kernel_size=taps).mT
            if known := min(joined.shape[1] - length, taps - 1):
                history[:, -known:] = joined[:, -length - known : -length]
        return causal_conv(site.backend, x, w, bias, activate, history)

    return conv(x, deg_use=use)


def _causal_conv(x: Tensor, w: Tensor, bias: Tensor | None, activate: bool, history: Tensor, backend: Any) -> Tensor:
    count = x.new_zeros(len(x), dtype=torch.int32)  # the cache has moved on by itself
    return ops.causal_conv(x, w, history.clone(), count, bias, activate, backend=backend)


@operation(_causal_conv)
def causal_conv(x: Tensor, w: Tensor, bias: Tensor | None, activate: bool, history: Tensor | None = None) -> Tensor:
    padded = functional.pad(x, (0, 0, w.shape[1] - 1, 0)) if history is None else torch.cat([history, x], dim=1)
    bias = None if bias is None else bias.to(x.dtype)
    y = functional.conv1d(padded.mT, w[:, None].to(x.dtype), bias, groups=len(w)).mT
    return functional.silu(y) if activate else y


def _without_slots(packing: Packing, like: Tensor) -> tuple[Tensor, Tensor]:
    """A sequence with no slot starts from zeros, and is not kept."""
    return like.new_full((packing.count,), -1, dtype=torch.int32), packing.start.to(like.device)


def _ragged_conv(x: Tensor, w: Tensor, bias: Tensor | None, activate: bool, packing: Packing, backend: Any) -> Tensor:
    pool = x.new_zeros((1, w.shape[1] - 1, len(w)))
    return ops.ragged_conv(x.flatten(0, 1), w, pool, *_without_slots(packing, x), bias, activate, backend=backend)


@operation(_ragged_conv)
def ragged_conv(x: Tensor, w: Tensor, bias: Tensor | None, activate: bool, packing: Packing) -> Tensor:
    return packing.apart(lambda rows: causal_conv.formula(rows, w, bias, activate), x).flatten(0, 1)


@operation(own.delta_gates)
def delta_gates(a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return -log_rate.float().exp() * functional.softplus(a.float() + bias), b.sigmoid()


def _no_state(q: Tensor, v: Tensor) -> Tensor:
    return q.new_zeros((1, v.shape[2], q.shape[3], v.shape[3]), dtype=torch.float32)


def _fork_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Any, backend: Any) -> Any:
    state = _no_state(q, v) if state is None else state  # a row beyond the end reads as zeros, so one serves all
    rows = torch.arange(len(q), dtype=torch.int32, device=q.device)
    return ops.fork_delta_rule(q, k, v, g, beta, state, rows, store=True, backend=backend)


@operation(_fork_delta_rule)
def fork_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Any = None
) -> tuple[Tensor, Tensor]:
    """A chunk at a time. What each token writes depends on the chunk's earlier writes, which is a triangular system."""
    dtype, state = v.dtype, _no_state(q, v) if state is None else state
    q, k = (one.float().repeat_interleave(v.shape[2] // one.shape[2], dim=2) for one in (q, k))
    q, k = (one * (one.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for one in (q, k))
    whole, outputs = (q * q.shape[3] ** -0.5, k, v.float(), g[..., None].float(), beta[..., None].float()), []
    for q, k, v, g, beta in zip(*(one.transpose(1, 2).split(_CHUNK, dim=2) for one in whole), strict=True):
        so_far = g.cumsum(2)
        between = (so_far - so_far.mT).tril().exp().tril()
        wanted = beta * (v - so_far.exp() * k @ state)
        written = torch.linalg.solve_triangular(beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
        outputs.append(so_far.exp() * q @ state + (between * (q @ k.mT)) @ written)
        state = so_far[:, :, -1:].exp() * state + ((so_far[:, :, -1:] - so_far).exp() * k).mT @ written
    return torch.cat(outputs, dim=2).transpose(1, 2).to(dtype), state


def _ragged_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, packing: Packing, backend: Any) -> Any:
    tokens = [one.flatten(0, 1) for one in (q, k, v, g, beta)]
    return ops.ragged_delta_rule(*tokens, _no_state(q, v), *_without_slots(packing, q), backend=backend)


@operation(_ragged_delta_rule)
def ragged_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, packing: Packing) -> Tensor:
    return packing.apart(lambda *rows: fork_delta_rule.formula(*rows)[0], q, k, v, g, beta).flatten(0, 1)
