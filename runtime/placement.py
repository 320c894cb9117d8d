"""Decides which of a call's tensors a kernel can use where they lie, and which go through a dense copy."""

import dataclasses
import itertools
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from deg.compiler.errors import ArgumentError
from deg.compiler.ir import host
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Program, stores_in
from deg.runtime import tensors
from deg.runtime.binding import Call
from deg.runtime.device import Array
from deg.runtime.jobs import Job
from deg.runtime.layout import Layout, dense
from deg.runtime.plans import program_of


@dataclasses.dataclass(frozen=True)
class Sharing:
    """How the tensors of a call share memory."""

    layouts: dict[str, Layout]
    """Of the tensors given, less the outputs that are their reused input."""
    aliased: frozenset[str]
    written: frozenset[str]
    endangered: frozenset[str]
    """Inputs that a written tensor overlaps. The kernel must read a copy."""


def sharing_of(call: Call) -> Sharing:
    parameters, layouts = call.spec.parameters, {}
    for name, tensor in call.given.items():
        layouts[name] = tensor.layout if isinstance(tensor, Array) else tensors.layout_of(tensor)
    written, aliased = {name for name in layouts if parameters[name].is_written}, set()
    for name in sorted(written):
        if isinstance(call.given[name], np.ndarray) and not call.given[name].flags.writeable:
            raise ArgumentError(f"`{name}` is written, so it should be writable, but is read-only")
        if layouts[name].repeats:
            raise ArgumentError(f"`{name}` is written, so its elements should be distinct, but it is a broadcast view")
        reused = parameters[name].reuses
        if reused in layouts and layouts[name].same_as(layouts[reused]):
            del layouts[name]
            aliased.add(name)
            written ^= {name, reused}
    endangered = set()
    for first, second in itertools.combinations(layouts, 2):
        if (writers := written & {first, second}) and layouts[first].overlaps(layouts[second]):
            if len(writers) == 2:
                raise ArgumentError(f"`{first}` and `{second}` are both written, so they should not overlap, but do")
            endangered |= {first, second} - writers
    return Sharing(layouts, frozenset(aliased), frozenset(written), frozenset(endangered))


def place(call: Call, sharing: Sharing, foreign: Set[str], copied: Set[str]) -> tuple[Job, set[str]]:
    """The job, and the tensors that it needs dense copies of: the `foreign`, the `copied`, and any that do not fit."""
    int64 = frozenset(name for name, one in sharing.layouts.items() if one.dtype == "i64" and name not in foreign)
    variant = dataclasses.replace(call.variant, aliased=sharing.aliased, int64=int64)
    staged, layouts, values, strided = {*foreign, *copied}, {}, dict(call.values), set()
    for name, tensor in program_of(call.spec, variant).tensors.items():
        shape = tuple(host.evaluate(extent, values) for extent in tensor.shape)
        layouts[name] = dense(tensor.dtype, shape)
        if name in staged or name in call.fresh or 0 in shape:
            continue
        layout = sharing.layouts[name].reshaped(shape)
        if layout is None or not _fits(layout, tensor.grain):
            staged.add(name)
            continue
        layouts[name] = layout
        if not layout.is_dense:
            strided.add(name)
            for axis, stride in enumerate(layout.strides[:-1]):
                values[f"{name}.stride{axis}"] = stride // tensor.grain if shape[axis] > 1 else 0
    program = program_of(call.spec, dataclasses.replace(variant, strided=frozenset(strided)))
    return Job(program, layouts, values), staged


def _fits(layout: Layout, grain: int) -> bool:
    outer = [stride for extent, stride in zip(layout.shape[:-1], layout.strides, strict=False) if extent > 1]
    return (
        layout.address % (grain * layout.itemsize) == 0
        and (layout.shape[-1] == 1 or layout.strides[-1] == 1)
        and all(0 <= stride <= LARGEST_SIZE * grain and stride % grain == 0 for stride in outer)
    )


def host_indices(program: Program, given: Mapping[str, Any]) -> dict[str, str]:
    """The index tensors on the host that choose which row of a reused input is read, each with that input's name."""
    found = {}
    for load in program.trusted:
        row = load.args[0]
        if all(store.subscripts[0] is row for store in stores_in(program.body) if store.tensor is load.attr):
            continue  # the row that it reads is the row that it stores
        while row.op == "convert":
            row = row.args[0]
        index = given.get(row.attr.name) if row.op == "load" else None
        if isinstance(index, np.ndarray) or (tensors.is_torch(index) and index.is_cpu):  # type: ignore[union-attr]
            found[row.attr.name] = load.attr.name
    return found


def check_own_rows(call: Call, job: Job, index_name: str, reused: str) -> None:
    rows = tensors.to_numpy(call.given[index_name]).reshape(job.layouts[index_name].shape)
    stolen = (rows != np.indices(rows.shape)[0]) & (rows >= 0) & (rows < job.layouts[reused].shape[0])
    if stolen.any():
        at = [int(one) for one in np.argwhere(stolen)[0]]
        output = next(name for name, one in call.spec.parameters.items() if one.reuses == reused)
        raise ArgumentError(
            f"`{output}` is `{reused}` itself, so `{index_name}` should be the identity, but {index_name}{at} is "
            f"{rows[tuple(at)]}; pass another tensor for `{output}`"
        )
