"""Fits a kernel to a device's limit on storage buffers, by copying its smallest tensors into one."""

import dataclasses
from collections.abc import Iterable, Sequence

from deg.compiler.dtypes import DTYPES
from deg.compiler.errors import UnsupportedError
from deg.compiler.ir import tile
from deg.compiler.ir.algebra import ceil_div, maximum, product
from deg.compiler.ir.expr import Expr, const, node, replace, size, walk
from deg.compiler.ir.program import VECTOR_BYTES, Tensor, copy_store
from deg.compiler.ir.tile import Instruction, Kernel
from deg.compiler.schedules import rows
from deg.compiler.schedules.emit import Context


def bindings(kernels: Iterable[Kernel], context: Context) -> int:
    pieces = dict(context.program.variant.pieces)
    return sum(pieces.get(name, 1) for name in {buffer.name for kernel in kernels for buffer in kernel.buffers})


def independent(kernels: Sequence[Kernel], other: Kernel, context: Context) -> bool:
    """Whether `other` can share one dispatch with `kernels`."""
    clash = any(
        writes or other.tensors[one] for k in kernels for one, writes in k.tensors.items() if one in other.tensors
    )
    fits = not context.target.is_shader or bindings([*kernels, other], context) <= context.target.max_buffers
    return fits and not clash and other.threads == kernels[0].threads and len(kernels) < 4


def together(kernels: Iterable[Kernel], context: Context) -> list[Kernel]:
    """The same work in fewer dispatches."""
    runs: list[list[Kernel]] = []
    for kernel in kernels:
        if not any(kernel.tensors.values()):
            continue
        if runs and independent(runs[-1], kernel, context):
            runs[-1].append(kernel)
        else:
            runs.append([kernel])
    return [tile.side_by_side(run) for run in runs]


def fit(kernel: Kernel, context: Context) -> list[Kernel]:
    """The kernel, with any copies that must come before and after it."""
    target = context.target
    excess = bindings([kernel], context) - target.max_buffers
    if not target.is_shader or excess <= 0:
        return [kernel]
    pieces = dict(context.program.variant.pieces)
    whole = [tensor for tensor in kernel.tensors if tensor.name not in pieces]
    if len(whole) <= excess:
        raise UnsupportedError(
            f"{kernel.name}: its tensors need more than the device's {target.max_buffers} bindings, whose limit is "
            f"{target.binding_bytes // 2**20} MiB each; split the largest tensor"
        )
    chosen = sorted(whole, key=lambda one: (kernel.tensors[one], len(one.shape), one.dtype != "i32"))[: excess + 1]
    starts = [const(0)]
    for tensor in chosen:
        starts.append(starts[-1] + ceil_div(_span(tensor), VECTOR_BYTES // DTYPES[tensor.dtype].size))
    home = context.new_scratch("packed", "i32", [starts[-1], const(VECTOR_BYTES // 4)])
    twins = {}
    for tensor, start in zip(chosen, starts, strict=False):
        first = start * (VECTOR_BYTES // DTYPES[tensor.dtype].size)
        twins[tensor] = dataclasses.replace(tensor, role="scratch", packed=(home.name, first))

    def copy(source: Tensor, destination: Tensor) -> Kernel:
        return rows.schedule([copy_store(source, destination)], context)

    before = together([copy(tensor, twin) for tensor, twin in twins.items()], context)
    after = together([copy(twin, tensor) for tensor, twin in twins.items() if kernel.tensors[tensor]], context)
    return [*before, _redirect(kernel, twins), *after]


def _span(tensor: Tensor) -> Expr:
    """The elements from a tensor's first to its last. A twin has the same strides, so no address needs remaking."""
    if not tensor.strided:
        return product(maximum(extent, 0) for extent in tensor.shape)
    return sum((maximum(n - 1, 0) * tensor.stride(axis) for axis, n in enumerate(tensor.shape)), const(1))


def _redirect(kernel: Kernel, twins: dict[Tensor, Tensor]) -> Kernel:
    def moved(tensor: Tensor, offset: Expr) -> Expr:
        packed = twins[tensor].packed
        assert packed
        return (
            replace(offset, {size(f"{tensor.name}.offset"): const(0)}) + packed[1]
            if tensor.is_argument
            else offset + packed[1]
        )

    def move_put(one: Instruction) -> Instruction:
        if one.kind != "put" or one.attr not in twins:
            return one
        return dataclasses.replace(one, args=(moved(one.attr, one.args[0]), *one.args[1:]), attr=twins[one.attr])

    # A fetch may hold others in its address, which surface once it has been replaced.
    while fetches := [one for one in walk(tile.expressions(kernel.body)) if one.op == "fetch" and one.attr in twins]:
        inmost = [one for one in fetches if not any(part in fetches for part in walk(one.args))]
        changes = {
            one: node("fetch", one.dtype, (moved(one.attr, one.args[0]), one.args[1]), twins[one.attr])
            for one in inmost
        }
        kernel = tile.substitute(kernel, changes)
    return dataclasses.replace(kernel, body=tile.rewrite(kernel.body, move_put))
