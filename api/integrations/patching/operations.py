"""Each kernel that a patched model runs, with its formula in torch. The formula gives the kernel its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deg.integrations.gradients import Backward, Function, differentiably, needs_gradient
from deg.kernels import library, load

ops = library()
own = load(Path(__file__).with_name("kernels.deg"))

Backend = str | None | Callable[["Operation", Sequence[Any]], Any]
"""As for a kernel. A probe passes a function instead, which is given each operation and its arguments."""


class Operation:
    def __init__(self, run: Function, backward: Backward | None, formula: Function) -> None:
        self.run, self.backward, self.formula = run, backward, formula
        self.name, self.__module__ = formula.__name__, formula.__module__

    def __call__(self, backend: Backend, *args: Any) -> Any:
        if callable(backend):
            return backend(self, args)
        if needs_gradient(args):
            return differentiably(partial(self.run, backend=backend), args, self.formula, self.backward)
        return self.run(*args, backend=backend)

    def __reduce__(self) -> str:
        """Like a function, it is pickled by name and is its own copy."""
        return self.name


def operation(run: Function, backward: Backward | None = None) -> Callable[[Function], Operation]:
    """Decorates a formula. A `backward` spares running it again, where that would cost as much as the kernel."""
    return partial(Operation, run, backward)


def by_formula(one: Operation, args: Sequence[Any]) -> Any:
    """The backend that computes in torch."""
    return one.formula(*args)


def autocast(x: Tensor) -> Tensor:
    """An operand of a product, as `torch.autocast` would pass it. Kernels round the weights as they read them."""
    place = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(place)) if torch.is_autocast_enabled(place) else x


def _linear_backward(by_columns: bool, gradients: Sequence[Tensor], args: Sequence[Any], needed: Sequence[bool]) -> Any:
    x, w, _ = args
    g, rows = gradients[0].reshape(-1, gradients[0].shape[-1]), x.reshape(-1, x.shape[-1])
    return (
        (g @ (w.T if by_columns else w).to(g.dtype)).view(x.shape) if needed[0] else None,
        (rows.T @ g if by_columns else g.T @ rows) if needed[1] else None,
        g.sum(0) if needed[2] else None,
    )


@operation(ops.linear, partial(_linear_backward, False))
def linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, w.to(x.dtype), None if bias is None else bias.to(x.dtype))


@operation(own.linear_by_columns, partial(_linear_backward, True))
def linear_by_columns(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return linear.formula(x, w.T, bias)


@operation(own.batched_product)
def batched_product(x: Tensor, w: Tensor) -> Tensor:
    return x @ w


def _normalised(x: Tensor, w: Tensor | None, eps: float) -> Tensor:
    """torch fuses this only if the two have one type."""
    if w is None or w.dtype == x.dtype:
        return functional.rms_norm(x, x.shape[-1:], w, eps)
    return functional.rms_norm(x.float(), x.shape[-1:], w.float(), eps).to(x.dtype)


@operation(ops.rms_norm)
def rms_norm(x: Tensor, w: Tensor | None, eps: float) -> Tensor:
    return _normalised(x, w, eps)


@operation(ops.rms_norm_llama)
def rms_norm_llama(x: Tensor, w: Tensor, eps: float) -> Tensor:
    return _normalised(x, w, eps)


@operation(ops.rms_norm_qwen)
def rms_norm_qwen(x: Tensor, w: Tensor, eps: float) -> Tensor:
    return _normalised(x, 1 + w.float(), eps)


@operation(ops.gated_rms_norm)
def gated_rms_norm(x: Tensor, gate: Tensor, w: Tensor, eps: float) -> Tensor:
    return (_normalised(x, w, eps) * functional.silu(gate.float())).to(x.dtype)


@operation(ops.layer_norm)
def layer_norm(x: Tensor, w: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    wide = x if w is None or w.dtype == x.dtype else x.float()
    w, bias = (None if one is None else one.to(wide.dtype) for one in (w, bias))
    return functional.layer_norm(wide, x.shape[-1:], w, bias, eps).to(x.dtype)


def _times(y: Tensor, times: Tensor | None) -> Tensor:
    return y if times is None else y * times


@operation(own.silu_times)
def silu_times(x: Tensor, times: Tensor | None = None) -> Tensor:
    return _times(functional.silu(x), times)


@operation(own.gelu_times)
def gelu_times(x: Tensor, times: Tensor | None = None) -> Tensor:
    return _times(functional.gelu(x), times)


@operation(own.gelu_tanh_times)
def gelu_tanh_times(x: Tensor, times: Tensor | None = None) -> Tensor:
    return _times(functional.gelu(x, approximate="tanh"), times)


ACTIVATIONS = (silu_times, gelu_times, gelu_tanh_times)


@operation(ops.softmax)
def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


@operation(own.log_softmax)
def log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(-1)


@operation(own.row_sum)
def row_sum(x: Tensor, scale: float) -> Tensor:
    return x.sum(-1) * scale


@operation(ops.route)
def route(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """A stable sort breaks ties as the kernel does, which `topk` need not."""
    best, expert = logits.sort(dim=-1, descending=True, stable=True)
    return expert[:, :top].int(), best[:, :top].float().softmax(-1)
