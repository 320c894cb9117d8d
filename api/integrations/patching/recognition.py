"""Says which formula a module computes. Its structure suggests candidates, and a probe of its ghost picks among them.

No class is known by name. A module that matches nothing is not an error: `inline` then catches its sums and products.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from deg.integrations.patching import experts, ghosts, layers, mixers, operations
from deg.integrations.patching.operations import ACTIVATIONS, Backend, by_formula
from deg.integrations.patching.sites import Layer, Site, foreign_forward, own_forward

LENDS_WEIGHTS = Layer("", mixers.lend_weights)

_ACTIVE = SimpleNamespace(active=True)
_WIDTH = 24
_PLAIN = (bool, int, float, str, tuple, type(None))


class Recogniser:
    """It probes modules of one class and settings once."""

    def __init__(self, model: nn.Module) -> None:
        self._ghosts = ghosts.ghosts_of(model, ghosts.zeros)
        self._known: dict[str, Layer | None] = {}

    def __call__(self, module: nn.Module) -> Layer | None:
        if module not in self._ghosts or foreign_forward(module) is not None or is_quantised(module):
            return None
        if layer := _linear(module):
            return layer
        if any(one.element_size() == 1 for one in module.parameters(recurse=False)):  # fp8, whose scales lie elsewhere
            return None
        if any(isinstance(child, nn.Conv1d) and foreign_forward(child) for child in module.children()):
            return None
        key = _description(self._ghosts[module])
        if key not in self._known:
            self._known[key] = _probe(self._ghosts[module])
        return self._known[key]


def convolution_of(module: Any, layer: Layer | None) -> nn.Module | None:
    """The child whose weights a mixer borrows."""
    if layer is None or layer.run not in (mixers.short_convolution, mixers.gated_delta_net):
        return None
    return ghosts.unwrapped(module.conv if layer.run is mixers.short_convolution else module.conv1d)


def is_quantised(module: nn.Module) -> bool:
    """Whether its weights are not simply floats in memory. A sharded one is whole during its module's call."""
    return any(
        not one.is_floating_point()
        or (type(one).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not hasattr(one, "device_mesh"))
        for one in module.parameters(recurse=False)
    )


def _description(module: nn.Module) -> str:
    settings = {name: one for name, one in vars(module).items() if isinstance(one, _PLAIN) and name != "layer_idx"}
    functions = [id(one) for one in vars(module).values() if inspect.isfunction(one) or inspect.isbuiltin(one)]
    shapes = [(name, one.shape) for name, one in module.named_parameters(recurse=False)]
    children = [
        (name, id(type(child)) if child._modules else _description(child)) for name, child in module.named_children()
    ]
    keywords = [one.keywords for one in vars(module).values() if type(one) is partial and one.keywords]
    return repr((id(type(module)), id(vars(module).get("config")), settings, functions, keywords, shapes, children))


def _linear(module: Any) -> Layer | None:
    """A subclass with a `forward` of its own may do anything."""
    for kind, product in ((nn.Linear, operations.linear), (Conv1D, operations.linear_by_columns)):
        if type(module).forward is kind.forward:
            return Layer(product.name, partial(layers.linear, product), _parameters(module))
    return None


def _parameters(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(own_forward(module)).parameters)


def _probe(module: Any) -> Layer | None:
    children, count = dict(module.named_children()), len(_parameters(module))
    small = all(one.ndim <= 1 for one in module.parameters(recurse=False))
    tries: list[Callable[[Any], Layer | None]] = []
    if all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
        tries = [_experts]
    elif not children and small and count <= 2:
        tries = [_activation, _norm] if count == 1 else [_gated_norm]
    elif not children and count == 1:
        tries = [_router]
    elif any(isinstance(child, nn.Conv1d) for child in children.values()):
        tries = [_mixer]
    elif len(children) in (3, 4) and count == 1 and not any(True for _ in module.parameters(recurse=False)):
        tries = [_gated_mlp]
    for attempt in tries:
        try:
            if layer := attempt(module):
                return layer
        except Exception:  # it takes other inputs than a module of this kind would
            continue
    return None


def _through(layer: Layer, twin: nn.Module, backend: Backend = by_formula) -> Site:
    site = Site(twin, _ACTIVE, backend)
    site.layer = layer
    return site


def _rows(width: int, low: float = -4, high: float = 3) -> Tensor:
    """Tiny rows show the epsilon, and large ones any clamp. Their mean is not 0."""
    return (torch.randn(2, 8, width, dtype=torch.float32) + 0.5) * torch.logspace(low, high, 16).view(2, 8, 1)


def _agree(got: Any, want: Any, tolerance: float = 2e-5) -> bool:
    """Row by row, since their sizes differ widely."""
    if isinstance(got, tuple):
        return type(want) is tuple and len(got) == len(want) and all(map(_agree, got, want))
    if not isinstance(want, Tensor) or (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    got, want = got.double(), want.double()
    return bool(((got - want).norm(dim=-1) <= tolerance * want.norm(dim=-1)).all())


def _matching(twin: nn.Module, candidates: Iterator[Layer], *inputs: Tensor) -> list[Layer]:
    """It must be the same formula in training, where a module may add dropout or noise."""
    want = twin(*[one.clone() for one in inputs])
    if not _agree(twin.train()(*[one.clone() for one in inputs]), want):
        return []
    return [layer for layer in candidates if _agree(_through(layer, twin)(*inputs), want)]


def _activation(module: nn.Module) -> Layer | None:
    if any(True for _ in module.parameters()) or getattr(module, "inplace", False):
        return None
    candidates = (Layer(one.name, partial(layers.activation, one), _parameters(module)) for one in ACTIVATIONS)
    return next(iter(_matching(ghosts.ghost(module, ghosts.noise), candidates, _rows(_WIDTH))), None)


def _epsilons(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if isinstance(value, float)]


def _width(twin: Any) -> int:
    weight = getattr(twin, "weight", None)
    return len(weight) if weight is not None else getattr(twin, "normalized_shape", [_WIDTH])[-1]


def _norm(module: nn.Module) -> Layer | None:
    twin, names = ghosts.ghost(module, ghosts.noise), _parameters(module)
    if len(getattr(twin, "normalized_shape", [1])) != 1 or module._buffers:
        return None
    x, weighted = _rows(_width(twin)), getattr(twin, "weight", None) is not None
    try:
        promotes = twin(x.bfloat16()).dtype == torch.float32
    except RuntimeError:  # it takes only its weight's type
        promotes = False
    forms = [operations.rms_norm, *[operations.rms_norm_llama, operations.rms_norm_qwen] * weighted]

    def candidates() -> Iterator[Layer]:
        for eps in _epsilons(module):
            yield Layer("layer_norm", partial(layers.layer_norm, eps, isinstance(module, nn.LayerNorm)), names)
            yield from (Layer(form.name, partial(layers.rms_norm, form, eps, promotes), names) for form in forms)

    found = _matching(twin, candidates(), x)
    if len(found) < 2:
        return found[0] if found else None
    # In f32 these are one formula. In bf16 they differ in where they round.
    twin, x = ghosts.ghost(module, lambda like: ghosts.noise(like).bfloat16()), x.bfloat16()
    want = twin(x)
    return min(found, key=lambda layer: int((_through(layer, twin, "reference")(x) != want).sum()))


def _gated_norm(module: nn.Module) -> Layer | None:
    twin, names = ghosts.ghost(module, ghosts.noise), _parameters(module)
    if any(one.default is not one.empty for one in inspect.signature(own_forward(module)).parameters.values()):
        return None
    candidates = (Layer("gated_rms_norm", partial(layers.gated_rms_norm, eps), names) for eps in _epsilons(module))
    return next(iter(_matching(twin, candidates, _rows(_width(twin)), _rows(_width(twin), -1, 1))), None)


def _gated_mlp(module: nn.Module) -> Layer | None:
    """Its projections may be adapters or quantised, so small ones stand in for them."""
    projections = [name for name, child in module.named_children() if hasattr(child, "in_features")]
    if len(projections) != 3:
        return None
    twin = ghosts.ghost(module, ghosts.zeros)
    twin._modules.update({name: nn.Linear(_WIDTH, _WIDTH, dtype=torch.float32) for name in projections})
    if any(True for name, child in twin.named_children() if name not in projections for _ in child.parameters()):
        return None
    candidates = (
        Layer("gated MLP", partial(layers.gated_mlp, function, order), _parameters(module))  # type: ignore[arg-type]
        for function, order in itertools.product(ACTIVATIONS, itertools.permutations(projections))
    )
    return next(iter(_matching(twin, candidates, _rows(_WIDTH))), None)


def _router(module: Any) -> Layer | None:
    """Its buffers would be more than a weight and a bias, such as a correction that is still all zeros."""
    if module.weight.ndim != 2 or module._buffers or not module._parameters.keys() <= {"weight", "bias"}:
        return None
    if isinstance(module, nn.Embedding) or len(module.weight) > 4096:
        return None
    twin, x = ghosts.ghost(module, ghosts.noise), _rows(module.weight.shape[1], -1, 1).flatten(0, 1)
    logits, weights, _ = ghosts.ghost(module, lambda like: ghosts.noise(like).bfloat16())(x.bfloat16())
    if logits.dtype != torch.bfloat16:
        return None
    counts = [name for name, value in vars(module).items() if type(value) is int and value == weights.shape[-1]]
    counts.sort(key=lambda name: "top" not in name)
    candidates = (
        Layer("route", partial(experts.router, top, renormalise, weights.dtype == torch.float32), _parameters(module))
        for top, renormalise in itertools.product(counts[:1], (True, False))
    )
    return next(iter(_matching(twin, candidates, x)), None)


def _experts(module: Any) -> Layer | None:
    """transformers' interface says what its weights mean. Only the gate is the module's own."""
    weights = getattr(module, "gate_up_proj" if module.has_gate else "up_proj"), module.down_proj
    if any(one.ndim != 3 for one in weights) or len(_parameters(module)) != 3:
        return None
    function, twin, x = None, ghosts.ghost(module, ghosts.zeros), _rows(2 * _WIDTH).flatten(0, 1)
    if module.has_gate and all(one.ndim > 1 for one in module.parameters()):
        try:
            want = twin._apply_gate(x.clone())
            function = next((one for one in ACTIVATIONS if _agree(one.formula(*x.chunk(2, dim=-1)), want)), None)
        except RuntimeError:  # it knows its width
            function = None
    return Layer("expert_linear", partial(experts.experts, function), _parameters(module))


def _mixer(module: Any) -> Layer | None:
    if hasattr(module, "A_log"):
        layer = Layer("causal_conv with fork_delta_rule", mixers.gated_delta_net)
    else:
        layer = Layer("causal_conv", mixers.short_convolution)
    conv: Any = convolution_of(module, layer)
    if type(conv).forward is not nn.Conv1d.forward or conv.groups != conv.out_channels or conv.dilation != (1,):
        return None
    if _parameters(module)[2:3] != ("attention_mask",):
        return None
    twin = ghosts.ghost(module, ghosts.zeros)
    for name, child in module.named_children():
        if hasattr(child, "in_features"):  # of rank 8, which is quick to make
            inner, outer = nn.Linear(child.in_features, 8), nn.Linear(8, child.out_features)
            twin._modules[name] = nn.Sequential(inner, outer).float()
        else:
            twin._modules[name] = ghosts.ghost(child, ghosts.noise)
    twin._parameters.update(
        {name: nn.Parameter(ghosts.noise(one)) for name, one in module.named_parameters(recurse=False)}
    )
    borrowed: Any = convolution_of(twin, layer)
    borrowed.forward = _through(LENDS_WEIGHTS, borrowed)
    x = 3 * torch.randn(2, 6, module.out_proj.out_features, dtype=torch.float32)
    got = _through(layer, twin)(x)
    try:
        want = twin(x)
    except Exception:  # with `fla` or `causal_conv1d` installed it runs only on a GPU, and the structure must do
        return layer if _is_standard(module) else None
    return layer if _agree(got, want, 1e-3) else None


def _is_standard(module: Any) -> bool:
    return type(module).__module__.startswith("transformers.") and getattr(module, "activation", "silu") in (
        "silu",
        "swish",
    )
