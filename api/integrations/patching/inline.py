"""Catches what a module computes with torch's functions, where there is no child to swap.

Sums and products go to deg's kernels. A function of one element at a time stays in torch, where it has the same bits
in any batch, given a little care on the CPU. Anything else stays too, and is reported.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from deg.integrations.patching import operations
from deg.integrations.patching.operations import Backend, autocast


class Need(enum.Enum):
    """What a module's own code needs of `Inline`."""

    NOTHING = 0
    ON_THE_CPU = 1
    KERNELS = 2
    UNKNOWN = 3
    """The survey did not see it run, so what stays in torch is reported as it is met."""

    def applies_to(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """A compiler generates its own code for these functions. On a GPU, pointwise ones need no care."""
        if torch.compiler.is_compiling():
            return False
        if self is not Need.ON_THE_CPU:
            return True
        return all(one.is_cpu for one in (*args, *kwargs.values()) if isinstance(one, Tensor))


class Kind(enum.Enum):
    EXACT = enum.auto()
    """It moves, compares or makes values, or rounds each once as IEEE 754 says."""
    CHOICE = enum.auto()
    """It is exact, but looks along an axis."""
    POINTWISE = enum.auto()
    OTHER = enum.auto()


_EXACT = """
    get set getitem setitem len bool int float index iter format repr deepcopy item tolist numpy size dim numel stride
    to type type_as half bfloat16 double long cpu cuda contiguous clone detach copy data_ptr requires_grad tensor
    as_tensor cat concat concatenate stack hstack vstack split chunk tensor_split unbind repeat repeat_interleave tile
    pad roll flip flatten unflatten reshape reshape_as view view_as expand_as broadcast_to broadcast_tensors unfold
    tril triu outer gather scatter index_select index_copy index_put index_fill masked_fill masked_scatter
    masked_select take_along_dim embedding one_hot where fill zero zeros_like ones_like empty_like full_like new_zeros
    new_ones new_empty new_full new_tensor arange full view_as_real view_as_complex nonzero bucketize multiply divide
    subtract negative add sub mul div true_divide truediv floor_divide floordiv mod rsub rtruediv rdiv neg abs sign
    square sqrt reciprocal floor ceil round trunc clamp clip clamp_min clamp_max maximum minimum relu nan_to_num eq ne
    lt le gt ge dropout
"""
_CHOICES = "max min amax amin argmax argmin"
_POINTWISE = "pow rpow gelu silu softplus logsigmoid log_sigmoid elu selu celu mish leaky_relu hardswish hardtanh polar"
_KINDS = {
    name: kind
    for kind, names in ((Kind.EXACT, _EXACT), (Kind.CHOICE, _CHOICES), (Kind.POINTWISE, _POINTWISE))
    for name in names.split()
}


@functools.cache
def _kind_of(spelling: str) -> tuple[str, Kind]:
    """A function's plain name, which is `add` for `add_`, `__iadd__` and `__radd__` too, and its kind."""
    name = spelling.strip("_")
    if spelling.startswith("__") and name not in _KINDS and name[0] in "ir" and name[1:] in _KINDS:
        name = name[1:]
    if name in _KINDS:
        return name, _KINDS[name]
    packet: Any = getattr(torch.ops.aten, name, None)
    forms = [getattr(packet, form) for form in packet.overloads()] if hasattr(packet, "overloads") else []
    if any(form.is_view for form in forms):
        return name, Kind.EXACT
    return name, Kind.POINTWISE if any(torch.Tag.pointwise in form.tags for form in forms) else Kind.OTHER


class Inline(TorchFunctionMode):
    def __init__(self, backend: Backend, report: Callable[[str], None] | None) -> None:
        self.backend, self.report = backend, report

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        spelling = getattr(function, "__name__", "a function")
        name, kind = _kind_of(spelling)
        if kind is Kind.EXACT or not any(map(_is_inexact, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        return self.compute(function, name, kind, args, kwargs)

    def compute(self, function: Any, name: str, kind: Kind, args: Any, kwargs: Any) -> Any:
        if kind is Kind.POINTWISE:
            return _pointwise(function, args, kwargs)
        if kind is Kind.OTHER:
            if name in _REPLACEMENTS and _fit_kernels(args, kwargs):
                result = _REPLACEMENTS[name](self.backend, *args, **kwargs)
                if result is not None:
                    return result
            result = function(*args, **kwargs)
            if self.report and _is_inexact(result) and not _is_empty(result) and not _is_orderly(name, args, kwargs):
                self.report(f"calls torch's `{name}`, whose bits may follow the batch")
            return result
        return function(*args, **kwargs)


_entered: ContextVar[Inline | None] = ContextVar("entered", default=None)


@contextlib.contextmanager
def catching(backend: Backend, report: Callable[[str], None] | None) -> Iterator[None]:
    """A module within another shares its mode, so that each function is caught once, and reported for the inner one."""
    mode = _entered.get()
    if mode is not None:
        outer, mode.backend, mode.report = (mode.backend, mode.report), backend, report
        try:
            yield
        finally:
            mode.backend, mode.report = outer
        return
    with Inline(backend, report) as mode:
        before = _entered.set(mode)
        try:
            yield
        finally:
            _entered.reset(before)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_inexact, value))
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _is_empty(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.numel()


def _is_orderly(name: str, args: Any, kwargs: Any) -> bool:
    """The forms of a function that have no order to choose."""
    if name in ("matmul", "bmm"):
        return args[0].shape[-1] == 1
    if name == "index_add" and len(args) > 2:
        return len(args[2].unique()) == len(args[2])
    return name == "sort" and bool(kwargs.get("stable"))


def _fit_kernels(args: Any, kwargs: Any) -> bool:
    tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)]
    floats = (torch.float32, torch.float16, torch.bfloat16)
    plain = all(type(one).__torch_dispatch__ is Tensor.__torch_dispatch__ for one in tensors)
    known = kwargs.keys() <= _KEYWORDS and kwargs.get("out") is None and kwargs.get("dtype") in (None, *floats)
    return plain and known and all(one.dtype in floats and one.ndim and one.numel() for one in tensors)


def _pointwise(function: Any, args: Any, kwargs: Any) -> Any:
    """On the CPU, torch rounds one way in whole vectors and another in the tail. A strided tensor has no vectors."""
    x = args[0] if args else None
    if not (isinstance(x, Tensor) and x.is_cpu and _is_inexact(x)):
        return function(*args, **kwargs)
    result = function(torch.stack([x, x], dim=-1)[..., 0], *args[1:], **kwargs)
    spelling = function.__name__
    in_place = kwargs.get("inplace") or (spelling.startswith("__i") if spelling.endswith("__") else spelling[-1] == "_")
    return x.copy_(result) if in_place else result


def _kept(x: Tensor) -> Tensor:
    """An operation saves its input for the backward pass. torch's sum does not, so a module may overwrite it."""
    return x.clone() if x.requires_grad and torch.is_grad_enabled() else x


# Each replacement has the parameters of torch's function. It returns None for a form that it has no kernel for.


def _linear(backend: Backend, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    bias = None if bias is None else bias.to(weight.dtype)
    if weight.stride(1) != 1:
        return operations.linear_by_columns(backend, autocast(input), weight.T, bias)
    return operations.linear(backend, autocast(input), weight, bias)


def _matmul(backend: Backend, input: Tensor, other: Tensor, out: None = None) -> Tensor | None:
    if other.ndim == 2:
        return _linear(backend, input, other.T)
    if min(input.ndim, other.ndim) < 2 or input.shape[-1] == 1:  # which has no sum to order
        return None
    x, w = autocast(input), autocast(other)
    lead = torch.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    return operations.batched_product(backend, x.expand(*lead, -1, -1), w.to(x.dtype).expand(*lead, -1, -1))


def _baddbmm(
    backend: Backend, input: Tensor, batch1: Tensor, batch2: Tensor, beta: float = 1, alpha: float = 1, out: None = None
) -> Tensor | None:
    product = _matmul(backend, batch1, batch2)
    if product is None:
        return None
    return product * alpha + (input * beta).to(product.dtype) if beta else product * alpha


def _addmm(
    backend: Backend, input: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1, out: None = None
) -> Tensor | None:
    if input.shape == mat2.shape[1:] and beta == alpha == 1:
        return _linear(backend, mat1, mat2.T, input)
    return _baddbmm(backend, input, mat1, mat2, beta, alpha)


def _along(
    function: Any, backend: Backend, input: Tensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0
) -> Tensor | None:
    if dim is None:
        return None
    widened = input.is_cuda and torch.is_autocast_enabled("cuda")
    x = input.to(dtype or (torch.float32 if widened else input.dtype))
    return function(backend, _kept(x).movedim(dim, -1)).movedim(-1, dim)


def _sum(
    backend: Backend, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None, out: None = None,
    mean: bool = False,
) -> Tensor | None:  # fmt: skip
    if dim is None or dim in ((), []):
        return None
    axes = [axis % input.ndim for axis in ([dim] if isinstance(dim, int) else dim)]
    rows = _kept(input.to(dtype or input.dtype)).movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
    y = operations.row_sum(backend, rows, 1 / rows.shape[-1] if mean else 1.0)
    return y.reshape([1 if axis in axes else size for axis, size in enumerate(input.shape)]) if keepdim else y


def _norm(
    backend: Backend, input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, out: None = None,
    dtype: Any = None, ord: Any = 2,
) -> Tensor | None:  # fmt: skip
    if p not in (2, "fro", None) or ord not in (2, None) or (isinstance(dim, tuple | list) and len(dim) > 1):
        return None
    squares = _sum(backend, input.float().square(), dim, keepdim)
    if squares is None:
        return None
    some = squares != 0  # at 0 the root has no gradient, where torch's norm gives 0
    return (squares.where(some, 1).sqrt() * some).to(dtype or input.dtype)


def _normalize(
    backend: Backend, input: Tensor, p: Any = 2, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Tensor | None:
    length = _norm(backend, input, p, dim, keepdim=True)
    return None if length is None else input / length.clamp(min=eps)


def _layer_norm(
    backend: Backend, input: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None,
    eps: float = 1e-5, cudnn_enable: bool = True,
) -> Tensor:  # fmt: skip
    x = input.float() if input.is_cuda and torch.is_autocast_enabled("cuda") else input
    weight, bias = (None if one is None else one.flatten().float() for one in (weight, bias))
    rows = x.reshape(-1, math.prod(normalized_shape))
    return operations.layer_norm(backend, rows, weight, bias, eps).view(x.shape)


def _rms_norm(
    backend: Backend, input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Tensor:
    rows, eps = input.reshape(-1, math.prod(normalized_shape)), torch.finfo(torch.float32).eps if eps is None else eps
    return operations.rms_norm(backend, rows, None if weight is None else weight.flatten(), eps).view(input.shape)


def _topk(
    backend: Backend, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, out: None = None
) -> Any:
    """torch picks its algorithm by the number of rows, and each breaks ties and orders the result in its own way."""
    if not 0 < k <= input.shape[dim]:
        return None
    rows = input.detach().movedim(dim, -1)
    places, _ = operations.route(backend, (rows if largest else -rows).reshape(-1, rows.shape[-1]), k)
    places = places.long().view(*rows.shape[:-1], k).movedim(-1, dim)
    return torch.return_types.topk((input.gather(dim, places), places))


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "addmm": _addmm,
    "baddbmm": _baddbmm,
    **dict.fromkeys(["matmul", "mm", "bmm"], _matmul),
    "softmax": functools.partial(_along, operations.softmax),
    "log_softmax": functools.partial(_along, operations.log_softmax),
    "sum": _sum,
    "mean": functools.partial(_sum, mean=True),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], _norm),
    "normalize": _normalize,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "topk": _topk,
}
_KEYWORDS = {
    "input", "weight", "bias", "other", "dim", "keepdim", "dtype", "out", "_stacklevel", "p", "ord", "eps",
    "normalized_shape", "k", "largest", "sorted", "batch1", "batch2", "alpha", "beta",
}  # fmt: skip
