"""Kernels as PyTorch sees them: custom operators for `torch.compile`, and a backward pass that says there is none.

An operator's schema must say which arguments it mutates and how many tensors it returns. For a kernel both depend on
the call, so there is one operator for each form of call, registered when it is first met.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from deg.compiler.errors import BackendError
from deg.compiler.formats.packing import Packing
from deg.compiler.front.spec import Spec
from deg.compiler.ir import host
from deg.runtime import binding, tensors
from deg.runtime.device import Array
from deg.runtime.dispatch import Dispatcher, find_dispatcher
from deg.runtime.packed import Packed, formats_in_use


@dataclasses.dataclass(frozen=True)
class _Form:
    fingerprint: str
    backend: str | None
    operands: tuple[str, ...]
    """The tensors and scalars that the operator takes."""
    aliased: tuple[str, ...]
    """Outputs that are the input they reuse. The operator takes that once, so that torch never copies it."""
    wanted: tuple[str, ...]
    """The outputs that the operator returns."""
    results: tuple[str, ...]
    types: tuple[tuple[str, str], ...]
    packed: tuple[tuple[str, Packing], ...]
    """The operands that are the stored rows of packed tensors."""


_operators: dict[_Form, torch.library.CustomOpDef] = {}


def operator_for(kernel: Any, /, *args: Any, backend: str | None = None, **kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
    """The custom operator that carries out this call, and its arguments, as `torch.library.opcheck` takes them."""
    arguments = binding.by_name(kernel.spec, args, kwargs)
    form, operands = _form_of(kernel.dispatcher, arguments, backend)
    return _operator(kernel.dispatcher, form), operands


def traced_call(fingerprint: str, args: Sequence[Any], kwargs: Mapping[str, Any], backend: str | None) -> Any:
    """A graph holds only tensors and constants, so a packed argument is its rows, and a note of its place and form."""
    values = [*args, *kwargs.values()]
    notes = [(at, one.format.fingerprint, one.packing.width) for at, one in enumerate(values) if type(one) is Packed]
    stored = [one.data if type(one) is Packed else one for one in values]
    call = _outside_the_graph if any(isinstance(one, Array) for one in stored) else compiled_call
    return call(fingerprint, stored[: len(args)], dict(zip(kwargs, stored[len(args) :], strict=True)), notes, backend)


@torch.compiler.allow_in_graph
def compiled_call(
    fingerprint: str, args: Sequence[Any], kwargs: Mapping[str, Any], packed: Sequence[Any], backend: str | None
) -> Any:
    """Dynamo records a call of this and does not look inside. The later stages see the operator that it calls."""
    kernel = find_dispatcher(fingerprint)
    arguments = binding.by_name(kernel.spec, args, kwargs)
    is_eager = any(isinstance(value, np.ndarray | Array) for value in arguments.values())
    for place, format, width in packed:
        name = list(arguments)[place]
        arguments[name] = Packed(arguments[name], Packing(formats_in_use[format], int(width)))
    if is_eager:  # after a graph break, or while another thread compiles
        return kernel.call((), arguments, backend)

    def run() -> Any:
        form, operands = _form_of(kernel, arguments, backend)
        made = _operator(kernel, form)(*(one.detach() if _needs_grad(one) else one for one in operands))
        named = arguments | dict(zip(form.wanted, _as_tuple(made), strict=True))
        return _as_returned([named[name] for name in form.results])

    return without_backward(kernel.spec, arguments, run)


# A device array breaks the graph, and Dynamo would then go on to trace the runtime and the compiler.
_outside_the_graph = torch.compiler.disable(compiled_call)


def without_backward(spec: Spec, arguments: Mapping[str, Any], run: Callable[[], Any]) -> Any:
    """Runs a call, and makes a backward pass through its results raise. Else the gradient would silently stop."""
    sources = [value for value in arguments.values() if _needs_grad(value)]
    if not (sources and torch.is_grad_enabled()):
        return run()
    written = [value for name, value in arguments.items() if spec.parameters[name].is_written]
    _tie(spec.name, written, sources)  # first, since torch refuses to have a leaf that needs a gradient written
    results = run()
    _tie(spec.name, [one for one in _as_tuple(results) if all(one is not other for other in written)], sources)
    return results


def _needs_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _tie(name: str, outputs: Sequence[Any], sources: Sequence[torch.Tensor]) -> None:
    for output in outputs:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            _NoBackward.apply(output, name, *(source for source in sources if source is not output))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, name: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(output)
        ctx.kernel, ctx.forms = name, [(one.shape, one.dtype, one.device) for one in (output, *sources)]
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refusal = _refuse_backward(gradient, ctx.kernel)
        first, *rest = (refusal.to(device, dtype).expand(shape) for shape, dtype, device in ctx.forms)
        return first, None, *rest


# An operator, because `torch.compile` traces the backward pass beforehand, and the forward one must still compile.
@torch.library.custom_op("deg::refuse_backward", mutates_args=())
def _refuse_backward(gradient: torch.Tensor, kernel: str) -> torch.Tensor:
    raise BackendError(
        f"{kernel}: deg is for inference and has no backward pass of its own for a kernel; attach one with "
        "`with_backward`, or detach its results"
    )


_refuse_backward.register_fake(lambda gradient, kernel: gradient.new_empty(()))


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return () if returned is None else tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def _as_returned(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _form_of(kernel: Dispatcher, arguments: Mapping[str, Any], backend: str | None) -> tuple[_Form, tuple[Any, ...]]:
    parameters = kernel.spec.parameters
    call, scalars = _sorted(kernel.spec, arguments)
    given = call.given
    place = next((one.device for one in given.values() if isinstance(one, torch.Tensor)), None)
    for name, value in given.items():
        if not isinstance(value, torch.Tensor):
            given[name] = torch.tensor(value.tolist(), device=place).to(
                tensors.torch_dtype(tensors.stored_type(value.dtype))
            )
    aliased = tuple(name for name in given if given[name] is given.get(parameters[name].reuses or ""))
    operands = {name: value for name, value in (given | scalars).items() if name not in aliased}
    types = tuple((name, call.values[name]) for name, one in parameters.items() if one.kind == "dtype")
    outputs, packed = (tuple(call.wanted), tuple(call.results)), tuple(_packings(arguments).items())
    form = _Form(kernel.fingerprint, backend, tuple(operands), aliased, *outputs, types, packed)
    return form, tuple(operands.values())


def _sorted(spec: Spec, arguments: Mapping[str, Any]) -> tuple[binding.Arguments, dict[str, Any]]:
    """A scalar may be symbolic here, so it is set apart. It is checked when the operator runs."""
    scalars = {n: one for n, one in arguments.items() if spec.parameters[n].kind == "scalar" and one is not None}
    stored = {name: one.data if isinstance(one, Packed) else one for name, one in arguments.items()}
    call = binding.Arguments(binding.signature_of(spec), stored | dict.fromkeys(scalars, 0))
    call.mark_packed(_packings(arguments))
    return call, scalars


def _packings(arguments: Mapping[str, Any]) -> dict[str, Packing]:
    return {name: one.packing for name, one in arguments.items() if isinstance(one, Packed)}


def _operator(kernel: Dispatcher, form: _Form) -> torch.library.CustomOpDef:
    if form not in _operators:
        _operators[form] = _register(kernel, form)
    return _operators[form]


def _register(kernel: Dispatcher, form: _Form) -> torch.library.CustomOpDef:
    spec, parameters = kernel.spec, kernel.spec.parameters
    reused = {name: parameters[name].reuses or "" for name in form.aliased}
    fixed = dict(form.types) | {name: True for name in form.wanted if parameters[name].optional}

    def named(operands: Sequence[Any]) -> dict[str, Any]:
        arguments = dict(zip(form.operands, operands, strict=True))
        arguments |= {name: arguments[source] for name, source in reused.items()}
        return arguments | {name: Packed(arguments[name], packing) for name, packing in form.packed} | fixed

    def run(*operands: Any) -> Any:
        results = _as_tuple(kernel.call((), named(operands), form.backend))
        return _as_returned([results[form.results.index(name)] for name in form.wanted])

    def fake(*operands: Any) -> Any:
        return _as_returned(_empty_outputs(spec, named(operands)))

    # The spec's own names need not be ones that a schema allows.
    declared, mutated = [], []
    for place, name in enumerate(form.operands):
        if parameters[name].is_written or name in reused.values():
            mutated.append(f"arg{place}")
        kind = (
            f"Tensor(a{place}!)" if f"arg{place}" in mutated else "Tensor" if parameters[name].is_tensor else "Scalar"
        )
        declared.append(f"{kind} arg{place}")
    returns = "Tensor" if len(form.wanted) == 1 else f"({', '.join(['Tensor'] * len(form.wanted))})"
    # torch's caches on disk know an operator by its name, so that covers all that its outputs depend on.
    digest = hashlib.sha256(repr([form, *(one.format.fingerprint for _, one in form.packed)]).encode()).hexdigest()
    label = f"{spec.name if spec.name.isascii() else 'kernel'}_{digest[:12]}"
    operator = torch.library.custom_op(
        f"deg::{label}", run, mutates_args=mutated, schema=f"({', '.join(declared)}) -> {returns}"
    )
    operator.register_fake(fake)
    return operator


def _empty_outputs(spec: Spec, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    """Sizes may be symbolic here, and any test of one would tie the compiled graph to its present value."""
    call, scalars = _sorted(spec, arguments)
    call.values |= scalars
    call.operations = host.OPERATIONS | {"min": torch.sym_min, "max": torch.sym_max}
    call.follow(binding.signature_of(spec)["sizes"])
    place = next((one.device for one in call.given.values() if not one.is_cpu), torch.device("cpu"))
    forms = map(call.form_of, call.wanted.values())
    return [torch.empty(shape, dtype=tensors.torch_dtype(dtype), device=place) for shape, dtype in forms]
