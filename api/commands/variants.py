"""Decides which variants a build holds: from the cases, from `--set`, or from a list of variants."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import click
import numpy as np

from deg.commands.common import formats_in
from deg.compiler.binding import packing
from deg.compiler.dtypes import DTYPES, FLOATS, NAMED_TYPES, OPEN_TYPES, VARIABLE_TYPES
from deg.compiler.errors import ArgumentError, UnsupportedError
from deg.compiler.formats.format import Format
from deg.compiler.front.cases import packable, packings_of, ragged, scalar_values, unbound_types, variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.front.source import suggest
from deg.compiler.front.spec import Case, Spec
from deg.compiler.ir import host
from deg.compiler.ir.expr import walk
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Variant, expressions_of, loads_in, stores_in
from deg.compiler.target import Target

Settings = dict[str, list[int | str | Format]]
"""The values that `--set` gives each name."""

BINDING_ALIGNMENT = 256
"""A binding starts on a multiple of this, so up to this many bytes before a view count toward its size."""

set_option = click.option(
    "--set",
    "sets",
    metavar="NAME=VALUE",
    multiple=True,
    help="A size, a type or a format in place of the cases' own. Repeatable.",
)


def read_settings(texts: Sequence[str], specs: Sequence[Spec], paths: tuple[Path, ...]) -> Settings:
    settings: Settings = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        sizes = [spec for spec in specs if name in spec.dimensions]
        types = [spec for spec in specs if name in _type_names(spec)]
        allowed = NAMED_TYPES if any(name in spec.parameters for spec in types) else VARIABLE_TYPES
        packs = value not in NAMED_TYPES and any(packable(spec, name) for spec in specs)
        formats = formats_in(paths) if packs else {}
        if not equals:
            problem = "write NAME=VALUE, as in C=4096 or T=f16"
        elif value in formats:
            settings.setdefault(name, []).append(formats[value])
            continue
        elif packs and not sizes and not types:
            problem = f"`{name}` is a tensor, and can be given a format: one of {', '.join(formats)}"
        elif not sizes and not types:
            known = sorted({one for spec in specs for one in (*spec.dimensions, *_type_names(spec))})
            mend = suggest(name, known, f"They are {', '.join(known) or 'all fixed'}.")
            scalar = any(one.kind == "scalar" for spec in specs if (one := spec.parameters.get(name)))
            problem = f"`{name}` is not a dimension or a type. {'Scalars are given at the call.' if scalar else mend}"
        elif sizes and value.isdecimal() and len(value) <= 10 and int(value) <= LARGEST_SIZE:
            settings.setdefault(name, []).append(int(value))
            continue
        elif types and value in allowed:
            settings.setdefault(name, []).append(value)
            continue
        else:
            kinds = [f"a whole number from 0 to {LARGEST_SIZE}"] * bool(sizes)
            kinds += [f"one of {', '.join(allowed)}"] * bool(types) + [f"a format: {', '.join(formats)}"] * packs
            problem = f"`{name}` is {', or '.join(kinds)}"
        raise click.BadParameter(f"{text}: {problem}", param_hint="--set")
    return settings


def unknown_sizes(spec: Spec, settings: Settings) -> list[str]:
    """The compiled-in dimensions that neither a case nor `--set` gives."""
    given = _own_settings(spec, settings)
    packed = [one for name in given if any(isinstance(v, Format) for v in given[name]) for one in packable(spec, name)]
    widths = [host.name_of(leaf) for leaf in host.inputs([spec.parameters[one].shape[-1] for one in packed])]
    needed = [name for name in spec.dimensions if name not in spec.run_time or name in widths]
    needed += [name for name in widths if name in spec.parameters and not spec.parameters[name].optional]
    return [] if spec.cases else [name for name in needed if name not in given]


def from_cases(spec: Spec, settings: Settings, target: Target, specialised: bool = False) -> Iterator[Variant]:
    """Each case with all its optional tensors present, and again in place if an output can reuse an input.

    If `specialised`, also as the runtime would compile the usual call: with no optional tensor, and with the dynamic
    widths that are multiples of 8 known to be.
    """
    optional = frozenset(name for name, one in spec.parameters.items() if one.is_tensor and one.optional)
    for case, _ in cases_with(spec, settings):
        reusing = frozenset(name for name, one in spec.parameters.items() if one.reuses not in (None, *case.formats))
        for aliased in dict.fromkeys([frozenset(), reusing]):
            variant = dataclasses.replace(variant_of(spec, case), aliased=aliased)
            needed = {*aliased, *(spec.parameters[name].reuses for name in aliased), *case.formats}
            choices = [(frozenset[str](), frozenset[str]())]
            if specialised:
                choices = list(itertools.product([frozenset(), optional - needed], [frozenset(), spec.alignable]))
            elif _orders_by_option(spec, variant, optional - needed):
                choices.append((optional - needed, frozenset()))
            for absent, even in dict.fromkeys(choices):
                special = dataclasses.replace(variant, absent=absent, even=even)
                yield for_target(spec, special, case.sizes | case.scalars, target)


def _orders_by_option(spec: Spec, variant: Variant, optional: frozenset[str]) -> bool:
    """Whether an optional tensor feeds a `cutoff` or an `argsort`, whose passes a call without it would not need."""
    if not (optional and any(word in spec.source.text for word in ("cutoff", "argsort"))):
        return False
    try:
        parts = walk(expressions_of(stores_in(elaborate(spec, dataclasses.replace(variant, packed=())).body)))
    except (ArgumentError, UnsupportedError):  # building the variant will say why
        return False
    return any(load.attr.name in optional for load in loads_in(one for one in parts if one.op == "terms"))


def tensor_bytes(spec: Spec, values: host.Values, variant: Variant) -> dict[str, int]:
    """The size of each tensor whose shape these values fix."""
    values, sizes, types, packed = scalar_values(spec, values), {}, dict(variant.types), dict(variant.packed)
    for name, parameter in spec.parameters.items():
        if parameter.is_tensor and all(host.name_of(leaf) in values for leaf in host.inputs(parameter.shape)):
            dtype = types.get(parameter.type, parameter.type)
            *outer, last = (host.evaluate(extent, values) for extent in parameter.shape)
            if (rows := packed.get(name)) and rows.width:
                dtype, last = rows.stored[0], last // rows.width * rows.stored[1]
            sizes[name] = math.prod(outer) * -(-last // packing(dtype)) * DTYPES[dtype].size
    return sizes


def for_target(spec: Spec, variant: Variant, values: host.Values, target: Target) -> Variant:
    """The variant as it is built ahead of time: for dense tensors, as large as these values make them."""
    sizes = tensor_bytes(spec, values, variant)
    dense = dataclasses.replace(variant, types=tuple(sorted(variant.types)), strided=frozenset())
    if not target.is_shader:
        return dataclasses.replace(dense, wide=max(sizes.values(), default=0) > LARGEST_SIZE)
    pieces = {
        name: -(-(size + BINDING_ALIGNMENT) // target.binding_bytes)
        for name, size in sizes.items()
        if size > target.binding_bytes and name not in variant.absent | variant.aliased
    }
    return dataclasses.replace(dense, pieces=tuple(sorted(pieces.items())))


def brought_up_to_date(spec: Spec, variant: Variant, known: Container[str]) -> Variant:
    """A variant that was noted when the kernel had only the `known` tensors. It goes without any that is newer."""
    newer = {name for name, one in spec.parameters.items() if one.is_tensor and one.optional and name not in known}
    pointless = set(spec.dynamic) - spec.alignable
    return dataclasses.replace(
        variant, absent=variant.absent | (newer - variant.aliased), even=variant.even - pointless
    )


def fits(spec: Spec, variant: Variant) -> bool:
    """Whether a variant that was noted earlier still describes this kernel."""
    sizes = {name for name in spec.dimensions if name not in spec.run_time}
    optional = {name for name, one in spec.parameters.items() if one.is_tensor and one.optional}
    reusing = {name for name, one in spec.parameters.items() if one.reuses}
    names = dict(variant.sizes).keys() == sizes and dict(variant.types).keys() == set(_type_names(spec))
    known = all(dtype in (NAMED_TYPES if name in spec.parameters else VARIABLE_TYPES) for name, dtype in variant.types)
    tensors = {name for name, one in spec.parameters.items() if one.is_tensor}
    sets = variant.absent <= optional and variant.aliased <= reusing and variant.even <= spec.alignable
    reused = {spec.parameters[name].reuses for name in variant.aliased & reusing}
    present = variant.absent.isdisjoint(variant.aliased | reused)
    inputs = {name for name, one in spec.parameters.items() if one.kind == "in"} - variant.absent - reused
    return (
        names
        and known
        and sets
        and present
        and dict(variant.packed).keys() <= inputs
        and dict(variant.pieces).keys() <= tensors
    )


def values_fit(spec: Spec, values: host.Values) -> bool:
    """Whether those of the dimensions and scalars that were noted are ones that a call can have."""
    limits = dict.fromkeys(spec.dimensions, (0, LARGEST_SIZE))
    for name, one in spec.parameters.items():
        if one.kind == "scalar" and one.type not in FLOATS:
            limits[name] = DTYPES[one.type].limits or (0, 1)
    noted = ((values[name], *limits[name]) for name in limits.keys() & values.keys())
    return all(isinstance(value, int) and low <= value <= high for value, low, high in noted)


def label(variant: Variant) -> str:
    """A variant on one line."""
    words = [f"{name}={value}" for name, value in (*variant.sizes, *variant.types)]
    words += [f"{name}={packing.format.name}" for name, packing in variant.packed]
    groups = {"without": variant.absent, "in place": variant.aliased, "multiple of 8": variant.even}
    groups["in pieces"] = frozenset(dict(variant.pieces))
    words += [f"({what}: {', '.join(sorted(names))})" for what, names in groups.items() if names]
    return " ".join(words + ["(64-bit offsets)"] * variant.wide)


def _type_names(spec: Spec) -> list[str]:
    return [*spec.type_variables, *(name for name, parameter in spec.parameters.items() if parameter.kind == "dtype")]


def _own_settings(spec: Spec, settings: Settings) -> Settings:
    """One kernel's `G` can be a size and another's a type."""

    def suits(name: str, value: int | str | Format) -> bool:
        if isinstance(value, Format):
            return bool(packable(spec, name))
        if isinstance(value, int):
            return name in spec.dimensions
        return name in _type_names(spec) and (name in spec.parameters or value in VARIABLE_TYPES)

    return {name: own for name, values in settings.items() if (own := [one for one in values if suits(name, one)])}


def cases_with(spec: Spec, settings: Settings) -> Iterator[tuple[Case, bool]]:
    """The cases with each combination of settings put in, and whether each can still be run."""
    settings = _own_settings(spec, settings)
    for values in itertools.product(*settings.values()):
        chosen = dict(zip(settings, values, strict=True))
        sizes = {name: value for name, value in chosen.items() if isinstance(value, int)}
        types = {name: value for name, value in chosen.items() if isinstance(value, str)}
        # `--set T=f16` starts from the cases that have it, so that their other types are f16 too.
        cases = spec.cases or _blank_cases(spec)
        nearest = max(len(types.items() & case.types.items()) for case in cases)
        asked = [(name, value) for name, value in chosen.items() if isinstance(value, Format)]
        asked.sort(key=lambda one: one[0] in spec.parameters)  # a tensor's own name has the last word
        formats = {tensor: format for name, format in asked for tensor in packable(spec, name)}
        near = [case for case in cases if len(types.items() & case.types.items()) == nearest]
        changed = [_changed(spec, case, sizes, types, formats) for case in near]
        whole = [one for one in changed if not any(ragged(*item) for item in packings_of(spec, one).items())]
        for case in whole or changed:
            yield case, bool(spec.cases and whole) and _values_fit(spec, case)


def _changed(spec: Spec, case: Case, sizes: dict[str, int], types: dict[str, str], formats: dict[str, Format]) -> Case:
    """A tensor whose type is set is no longer packed, unless it is given a format too."""
    kept = {name: one for name, one in case.formats.items() if spec.parameters[name].type not in types}
    return dataclasses.replace(
        case,
        sizes=case.sizes | sizes,
        types=case.types | unbound_types(spec, formats) | types,
        tensors={name: one for name, one in case.tensors.items() if name not in formats},
        formats=kept | formats,
    )


def _blank_cases(spec: Spec) -> list[Case]:
    chosen = {name: one.default_text for name, one in spec.parameters.items() if one.kind == "dtype" and one.optional}
    return [Case({}, dict.fromkeys(_type_names(spec), dtype) | chosen, {}, {}) for dtype in OPEN_TYPES]


def _values_fit(spec: Spec, case: Case) -> bool:
    values = scalar_values(spec, case.sizes | case.scalars)
    shapes = {name: [host.evaluate(extent, values) for extent in one.shape] for name, one in spec.parameters.items()}
    possible = all(extent >= 0 for shape in shapes.values() for extent in shape)
    return possible and all(np.size(given) == math.prod(shapes[name]) for name, given in case.tensors.items())
