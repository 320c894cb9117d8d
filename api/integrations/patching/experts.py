"""Routers and experts. Their gradients sort the tokens by expert, and take torch's grouped products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deg.integrations.patching import operations
from deg.integrations.patching.operations import Operation, autocast, operation, ops, own
from deg.integrations.patching.sites import Site


def router(top: str, renormalise: bool, wide: bool, site: Site, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, and the weights and numbers of the best. `top` names their count, and `wide` weights stay in f32."""
    module, backend = site.module, site.backend
    logits = operations.linear(
        backend, autocast(x).reshape(-1, x.shape[-1]), module.weight, getattr(module, "bias", None)
    )
    expert, weight = operations.route(backend, logits, getattr(module, top))
    expert = expert.long()
    if not renormalise:
        weight = operations.softmax(backend, logits.float()).gather(1, expert)
    return logits, weight if wide else weight.to(logits.dtype), expert


def experts(activation: Operation | None, site: Site, x: Tensor, expert: Tensor, weight: Tensor) -> Tensor:
    """For a module of transformers' experts interface. Without an `activation`, it applies its own gate."""
    module, backend = site.module, site.backend

    def project(rows: Tensor, name: str) -> Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return expert_linear(backend, rows, getattr(module, name), expert, bias, module.is_transposed)

    hidden = project(autocast(x)[:, None], "gate_up_proj" if module.has_gate else "up_proj")
    if activation:
        hidden = activation(backend, *hidden.chunk(2, dim=-1))
    else:
        gate = module._apply_gate if module.has_gate else module.act_fn
        hidden = gate(hidden.flatten(0, 1)).unflatten(0, expert.shape)
    results = project(hidden, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results.flatten(0, 1), expert.flatten()).unflatten(0, expert.shape)
    return weighted_sum(backend, results, weight).to(x.dtype)


def _expert_linear(x: Tensor, w: Tensor, expert: Tensor, bias: Tensor | None, by_columns: bool, backend: Any) -> Tensor:
    if by_columns:
        return own.expert_linear_by_columns(x, w, expert, bias, backend=backend)
    if bias is not None:
        return own.expert_linear_with_bias(x, w, expert, bias, backend=backend)
    return ops.expert_linear(x, w, expert, backend=backend)


class _Sorted:
    """The (token, choice) pairs, in the order of their experts. Those out of range come last, and are in no group."""

    def __init__(self, expert: Tensor, count: int) -> None:
        self.shape, chosen = expert.shape, expert.flatten()
        self.expert, self.order = chosen.where(chosen >= 0, count).sort()
        numbers = torch.arange(count, device=expert.device, dtype=expert.dtype)
        self.ends = torch.searchsorted(self.expert, numbers, right=True, out_int32=True)
        self.absent = ((expert < 0) | (expert >= count))[..., None]

    def rows(self, x: Tensor) -> Tensor:
        """`x` is [S, 1 or TOP, K]."""
        return x[:, 0][self.order // self.shape[1]] if x.shape[1] == 1 else x.flatten(0, 1)[self.order]

    def product(self, rows: Tensor, w: Tensor) -> Tensor:
        """Each row by its expert's [K, N], back in the order of the tokens."""
        if _groups_natively(rows, *w.shape[1:]):
            y = functional.grouped_mm(rows, w, offs=self.ends)
        else:
            *parts, rest = rows.tensor_split(self.ends.tolist())
            y = torch.cat([*map(torch.mm, parts, w), rows.new_zeros(len(rest), w.shape[2])])
        return torch.empty_like(y).index_copy_(0, self.order, y).unflatten(0, self.shape).masked_fill_(self.absent, 0)

    def outer_products(self, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right` over each expert's rows."""
        if _groups_natively(left, left.shape[1], right.shape[1]):
            return functional.grouped_mm(left.T, right, offs=self.ends)
        ends = self.ends.tolist()
        return torch.stack(
            [a.T @ b for a, b in zip(left.tensor_split(ends), right.tensor_split(ends), strict=True)][:-1]
        )


def _groups_natively(rows: Tensor, *widths: int) -> bool:
    """`grouped_mm` wants rows of whole 16 bytes, and compiles only in bf16."""
    if torch.compiler.is_compiling() and rows.dtype != torch.bfloat16:
        return False
    able = not rows.is_cuda or torch.cuda.get_device_capability(rows.device) >= (8, 0)
    return able and all(width * rows.element_size() % 16 == 0 for width in widths)


def _expert_linear_backward(gradients: Sequence[Tensor], args: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
    x, w, expert, bias, by_columns = args
    found: list[Any] = [None] * len(args)
    pairs = _Sorted(expert, len(w))
    g = pairs.rows(gradients[0])
    if needed[0]:
        found[0] = pairs.product(g, (w.mT if by_columns else w).to(g.dtype)).sum_to_size(x.shape)
    if needed[1]:
        found[1] = pairs.outer_products(*((pairs.rows(x), g) if by_columns else (g, pairs.rows(x))))
    if needed[3]:
        found[3] = (torch.arange(len(bias), device=g.device)[:, None] == pairs.expert).to(g.dtype) @ g
    return found


@operation(_expert_linear, _expert_linear_backward)
def expert_linear(x: Tensor, w: Tensor, expert: Tensor, bias: Tensor | None, by_columns: bool) -> Tensor:
    pairs = _Sorted(expert, len(w))
    y = pairs.product(pairs.rows(x), (w if by_columns else w.mT).to(x.dtype))
    return y if bias is None else y + bias[expert.clamp(0, len(w) - 1)].to(x.dtype).masked_fill(pairs.absent, 0)


def _weighted_sum_backward(gradients: Sequence[Tensor], args: Sequence[Any], needed: Sequence[bool]) -> Any:
    (g,), (x, weight) = gradients, args
    return (
        g[:, None] * weight[..., None].to(g.dtype) if needed[0] else None,
        (x @ g[..., None])[..., 0] if needed[1] else None,
    )


@operation(own.weighted_sum, _weighted_sum_backward)
def weighted_sum(x: Tensor, weight: Tensor) -> Tensor:
    return (x * weight[..., None]).sum(1).to(x.dtype)
