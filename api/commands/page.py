"""The data behind `index.html`: each case's inputs, and what the reference makes of them.

Both stay small whatever the case's size: a long input repeats itself, and a long output is sampled.
"""

import base64
import math
from collections.abc import Iterator

import numpy as np

from deg.backends.build.manifest import Json
from deg.blocks import Blocks
from deg.checking import tolerances_for
from deg.commands.cost import cost_of
from deg.commands.variants import Settings, cases_with, tensor_bytes
from deg.compiler import evaluate
from deg.compiler.dtypes import FLOATS
from deg.compiler.front.cases import scalar_values, variant_of
from deg.compiler.front.spec import Case, Spec
from deg.compiler.ir import host
from deg.compiler.ir.program import Program, Variant
from deg.samples import arguments_for, as_stored, describe

_PERIOD = 1021  # a prime, so that no two rows of a tile are alike
_BLOCKS = 61  # the period of a packed tensor
_MOST_SAMPLES = 2**14
_MOST_BYTES = 2**26
_MOST_FLOPS = 2e8  # about a second of the reference's time


def cases_for(spec: Spec, program: Program) -> list[Json]:
    variant = program.variant
    return [] if variant.aliased or not spec.cases else [_entry(spec, case, program) for case in _cases(spec, program)]


def _cases(spec: Spec, program: Program) -> Iterator[Case]:
    """The cases that this variant runs, or else one that can be given its sizes and types."""
    variant = program.variant
    wanted = Variant(variant.sizes, variant.types, packed=variant.packed)
    own = [case for case in spec.cases if variant_of(spec, case) == wanted]
    settings: Settings = {name: [size] for name, size in variant.sizes}
    settings |= {name: [dtype] for name, dtype in variant.types}
    for name, packing in variant.packed:
        settings[name] = [packing.format]
        if (width := spec.parameters[name].shape[-1]).op == "size":  # which may be dynamic
            settings[host.name_of(width)] = [packing.width]
    others = (case for case, runs in cases_with(spec, settings) if runs)
    for case in own or [case for case in others if variant_of(spec, case).packed == variant.packed][:1]:
        values = scalar_values(spec, case.sizes | case.scalars)
        if all(values[name] % 8 == 0 for name in variant.even) and all(
            host.evaluate(one, values) for one, _ in program.asserts
        ):
            yield case


def _entry(spec: Spec, case: Case, program: Program) -> Json:
    values = scalar_values(spec, case.sizes | case.scalars)
    too_large = {"label": describe(case), "skipped": "too large for the reference to run during a build"}
    if sum(tensor_bytes(spec, values, program.variant).values()) > _MOST_BYTES:
        return too_large
    arguments = arguments_for(spec, case, program=program)
    tensors: Json = {}
    for name, tensor in program.tensors.items():
        array = arguments[name]
        if tensor.packing:
            period = array.raw.ravel()[: _BLOCKS * array.format.block_bytes]
            tensors[name] = {"dtype": "u8", "shape": array.raw.shape, "data": _encoded(period)}
            tensors[name]["packed"] = {"format": array.format.name, "shape": array.shape}
            arguments[name] = Blocks.of(np.resize(period, array.raw.shape), array.format)
            continue
        repeats = tensor.role == "out" or (name not in case.tensors and (tensor.dtype in FLOATS or array.itemsize == 1))
        period = array.ravel()[: 1 if tensor.role == "out" else _PERIOD if repeats else None]
        tensors[name] = {"dtype": tensor.dtype, "shape": array.shape, "data": _encoded(period)}
        arguments[name] = np.resize(period, array.shape)
    if cost_of(program, arguments, values).flops > _MOST_FLOPS:
        return too_large
    evaluate.run(program, as_stored({name: arguments[name] for name in program.tensors}), values)
    for name, tolerance in tolerances_for(program, case).items():
        step = math.ceil(arguments[name].size / _MOST_SAMPLES) | 1
        expected = _encoded(arguments[name].ravel()[::step])
        tensors[name] |= {"expected": expected, "step": step, "tolerance": host.number(tolerance)}
    options = {name: value for name, value in arguments.items() if name not in tensors}
    scalars = {name: host.number(value) for name, value in options.items() if name in case.scalars}
    return {
        "label": describe(case),
        "tensors": tensors,
        "scalars": scalars,
        "types": dict(options.items() - case.scalars.items()),
    }


def _encoded(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()
