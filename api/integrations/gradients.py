"""Gives a kernel's call a backward pass. The forward pass stays the kernel's, with the same bits."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deg.compiler.errors import ArgumentError
from deg.runtime import binding

Function = Callable[..., Any]
Backward = Callable[[Sequence[Tensor], Sequence[Any], Sequence[bool]], Sequence[Tensor | None]]
"""From the results' gradients, the arguments and which of them need a gradient, to a gradient for each argument."""


def needs_gradient(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(one, Tensor) and one.requires_grad for one in args)


def differentiably(run: Function, args: Sequence[Any], formula: Function | None, backward: Backward | None) -> Any:
    """`run(*args)`, with `backward` or else the gradients of `formula`. It saves the arguments, and nothing else."""
    if formula is not None and torch.compiler.is_compiling():
        # The compiler cannot trace a nested backward pass. It drops whatever of the formula the gradients do not use.
        with torch.no_grad():
            results = run(*args)
        if isinstance(results, Tensor):
            return _InPlaceOf.apply(formula(*args), results)
        return tuple(_InPlaceOf.apply(like, one) for like, one in zip(formula(*args), results, strict=True))
    return _Attached.apply(run, backward or partial(_recomputed, formula), *args)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, backward: Backward, *args: Any) -> Any:
        ctx.save_for_backward(*[one if isinstance(one, Tensor) else None for one in args])
        ctx.gradients, ctx.others = backward, [None if isinstance(one, Tensor) else one for one in args]
        return run(*args)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        args = [other if one is None else one for one, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        return None, None, *ctx.gradients(gradients, args, ctx.needs_input_grad[2:])


class _InPlaceOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, like: Tensor, result: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


def _recomputed(formula: Any, gradients: Sequence[Tensor], args: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
    twice = torch.is_grad_enabled()  # as under `create_graph=True`
    with torch.enable_grad():
        # Each is a new tensor, so that one which is passed twice gets each use's gradient once.
        args = [
            (one.view_as(one) if twice else one.detach().requires_grad_()) if need else one
            for one, need in zip(args, needed, strict=True)
        ]
        results = formula(*args)
    results = (results,) if isinstance(results, Tensor) else results
    if [one.shape for one in results] != [one.shape for one in gradients]:
        got, want = ([tuple(one.shape) for one in tensors] for tensors in (results, gradients))
        raise ArgumentError(f"`like` should give results of the kernel's shapes, {want}, but gave {got}")
    live = [
        (one, gradient.to(one.dtype)) for one, gradient in zip(results, gradients, strict=True) if one.requires_grad
    ]
    if not live:
        return [None] * len(args)
    outputs, seeds = zip(*live, strict=True)
    sources = [one for one, need in zip(args, needed, strict=True) if need]
    found = iter(torch.autograd.grad(outputs, sources, seeds, create_graph=twice, allow_unused=True))
    return [next(found) if need else None for need in needed]


class Trainable:
    """A kernel with a backward pass. `Kernel.with_backward` makes one."""

    def __init__(self, kernel: Any, backward: Any, like: Function | None) -> None:
        name, parameters = kernel.spec.name, kernel.spec.parameters
        if (backward is None) == (like is None) or not callable(backward or like):
            raise ArgumentError(f"{name}: `with_backward` takes one function, as `backward` or as `like`")
        if written := [one.name for one in parameters.values() if one.kind == "inout"]:
            raise ArgumentError(f"{name}: it updates `{written[0]}` in place, so its inputs cannot be saved for later")
        self.kernel, self.backward, self.like = kernel, backward, like
        self._inputs = tuple(one.name for one in parameters.values() if not one.keyword_only)
        self._outputs = tuple(one.name for one in parameters.values() if one.kind == "out")

    def __call__(self, /, *args: Any, backend: Any = None, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if not needs_gradient(values):
            return self.kernel(*args, backend=backend, **kwargs)
        if len(args) > len(self._inputs):
            binding.by_name(self.kernel.spec, args, kwargs)  # which says what is wrong
        for name in self._outputs:
            if isinstance(kwargs.get(name), Tensor):
                raise ArgumentError(f"{self.kernel.spec.name}: with gradients it makes `{name}` itself; leave it out")
        count, keywords = len(args), tuple(kwargs)

        def applied(function: Any, *values: Any, **more: Any) -> Any:
            return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)), **more)

        def backward(gradients: Sequence[Tensor], values: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
            found = applied(partial(self.backward, *gradients), *values)
            return self._in_order(found, (*self._inputs[:count], *keywords), needed)

        run = partial(applied, self.kernel, backend=backend)
        if self.like is None:
            return differentiably(run, values, None, backward)
        return differentiably(run, values, partial(applied, self.like), None)

    def _in_order(self, found: Any, names: Sequence[str], needed: Sequence[bool]) -> list[Any]:
        kernel = self.kernel.spec.name
        if not isinstance(found, Mapping):
            kind = type(found).__name__
            raise ArgumentError(f"{kernel}: its backward should return a dict of gradients by name, but gave a {kind}")
        for name, need in zip(names, needed, strict=True):
            if need and name not in found:
                raise ArgumentError(f"{kernel}: `{name}` needs a gradient, but its backward gave none for that name")
        return [found[name] if need else None for name, need in zip(names, needed, strict=True)]

    def __repr__(self) -> str:
        return f"<deg kernel {self.kernel.spec.name}, with a backward pass>"
