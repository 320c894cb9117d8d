"""Binds a call in Python: to NumPy's, torch's and deg's own tensors, and to the variant that is compiled for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from deg.compiler.binding import assert_steps, signature_entry, stored_as
from deg.compiler.dtypes import DTYPES, I32_MAX, I32_MIN
from deg.compiler.errors import ArgumentError
from deg.compiler.formats.packing import Packing
from deg.compiler.front.source import suggest
from deg.compiler.front.spec import Spec
from deg.compiler.ir import host
from deg.compiler.ir.expr import walk
from deg.compiler.ir.program import Program, Variant, stores_in
from deg.runtime import tensors
from deg.runtime.device import Array
from deg.runtime.layout import Shape
from deg.runtime.plans import KEPT, program_of
from deg.templates.binder import Binding, Json, deg_message

signature_of = lru_cache(KEPT)(lambda spec: signature_entry(spec, "a NumPy array, a torch tensor or a device array"))
_asserts_of = lru_cache(KEPT)(lambda program: list(assert_steps(program)))


@dataclass(frozen=True)
class Call:
    spec: Spec
    given: dict[str, Any]
    """The tensors that the caller passed, by name."""
    fresh: dict[str, tuple[Shape, str]]
    """The shape and type of each output to allocate."""
    results: tuple[str, ...]
    values: dict[str, Any]
    """Dimensions and scalars."""
    variant: Variant
    """As far as shapes and types decide it."""


class Arguments(Binding):
    operations = host.OPERATIONS
    error = ArgumentError
    type_name = staticmethod(tensors.dtype_name)

    def tensor(self, parameter: Json, value: Any) -> Any:
        if isinstance(value, list | tuple) and parameter["kind"] == "in" and parameter["type"] in DTYPES:
            return tensors.from_list(value, stored_as(parameter["type"]), f"`{parameter['name']}`")
        return value if isinstance(value, np.ndarray | Array) or tensors.is_torch(value) else None

    def on_host(self, tensor: Any) -> list[int] | None:
        """Left to `bind`, since the tensors that torch traces with have no values."""
        return None

    def mark_packed(self, packings: Mapping[str, Packing]) -> None:
        """These arguments are stored rows. The steps are to see their formats and their values' shapes."""
        for name, packing in packings.items():
            del self.values[f"{name}.dtype"]
            self.values[f"{name}.format"] = packing.format.name
            self.values[f"{name}.shape"][-1] = packing.width


def by_name(spec: Spec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as Python would bind them, in the order given."""
    positional = [name for name, parameter in spec.parameters.items() if not parameter.keyword_only]
    if len(args) > len(positional):
        most = f"{len(positional)} positional arguments ({', '.join(positional)})"
        raise ArgumentError(deg_message(signature_of(spec), "count", most=most, count=len(args)))
    named = dict(zip(positional, args, strict=False))
    for name, value in kwargs.items():
        if name in named or name not in spec.parameters:
            signature = signature_of(spec)
            hint = suggest(name, [*spec.parameters, "backend"], deg_message(signature, "hint"))
            raise ArgumentError(deg_message(signature, "twice" if name in named else "unknown", name=name, hint=hint))
        named[name] = value
    return named


def bind(spec: Spec, arguments: Mapping[str, Any], packings: Mapping[str, Packing] | None = None) -> Call:
    """The arguments that have `packings` are stored rows."""
    signature, packings = signature_of(spec), packings or {}
    call = Arguments(signature, arguments)
    call.mark_packed(packings)
    for name in distinct_on_host(spec, call.given):
        call.values[f"{name}.values"] = call.given[name].flatten().tolist()
    call.follow(signature["sizes"])
    call.follow(signature["checks"])
    found, present = call.values, call.given | call.wanted
    variant = Variant(
        sizes=tuple((name, found[name]) for name in spec.dimensions if name not in spec.run_time),
        types=tuple((name, found[name]) for name in sorted(signature["types"])),
        absent=frozenset(name for name, one in spec.parameters.items() if one.is_tensor and name not in present),
        even=frozenset(name for name in spec.alignable if found[name] % 8 == 0),
        packed=tuple(sorted(packings.items())),
    )
    program = program_of(spec, variant)
    call.follow(_asserts_of(program))
    for name in call.given:
        if _would_saturate(arguments[name], spec.parameters[name].type) and name in _bits_used(program):
            raise ArgumentError(
                f"the kernel uses the bits of `{name}`, so its values should fit in i32, but some do not and would "
                "all become one; pass them as uint32"
            )
    forms = {name: call.form_of(parameter) for name, parameter in call.wanted.items()}
    fresh = {name: (shape, tensors.stored_type(dtype)) for name, (shape, dtype) in forms.items()}
    return Call(spec, call.given, fresh, tuple(call.results), {n: found[n] for n in signature["numbers"]}, variant)


def distinct_on_host(spec: Spec, given: Mapping[str, Any]) -> list[str]:
    """The tensors whose values every call must check."""
    slots = {name: given[name] for name in spec.distinct}
    return [name for name, one in slots.items() if isinstance(one, np.ndarray) or getattr(one, "is_cpu", False)]


def _would_saturate(argument: Any, declared: str) -> bool:
    """Values on a GPU are not looked at, since that would wait for it."""
    if declared != "i32" or isinstance(argument, Array) or not getattr(argument, "is_cpu", True):
        return False
    if not isinstance(argument, list | tuple) and tensors.dtype_name(argument.dtype) != "i64":
        return False
    values = tensors.to_numpy(argument)
    return bool(values.size) and not I32_MIN <= values.min() <= values.max() <= I32_MAX


def _bits_used(program: Program) -> set[str]:
    """The tensors that stored values take through bitwise operations. In a subscript, saturating does no harm."""
    parts = walk([store.value for store in stores_in(program.body)], lambda one: one.op != "load")
    counts = {"and": 2, "or": 2, "xor": 2, "shl": 1, "shr": 1}
    operands = [arg for one in parts if one.dtype == "i32" for arg in one.args[: counts.get(one.op, 0)]]
    sources = walk(operands, lambda one: one.op != "load" and one.op not in counts)
    return {one.attr.name for one in sources if one.op == "load"}
