"""Fits a kernel to a device's limit on storage buffers, by copying its smallest tensors into one."""

import dataclasses
import math

from deg.compiler.dtypes import DTYPES
from deg.compiler.errors import UnsupportedError
from deg.compiler.ir import host
from deg.compiler.ir.algebra import Rewriter, ceil_div, maximum, product, replace
from deg.compiler.ir.expr import Expr, const, node, size
from deg.compiler.ir.program import VECTOR_BYTES, Tensor, copy_store
from deg.compiler.ir.tile import Instruction, Kernel, Write
from deg.compiler.ir.verify import checked
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.dispatches import bindings, together
from deg.compiler.schedules.parts.emit import Context

_LIKELY = 1024  # a dynamic size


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
    chosen = sorted(whole, key=lambda one: (kernel.tensors[one], *_bulk(one, context)))[: excess + 1]
    starts = [const(0)]
    for tensor in chosen:
        starts.append(starts[-1] + ceil_div(_span(tensor), VECTOR_BYTES // DTYPES[tensor.dtype].size))
    home = context.new_scratch("packed", "i32", [starts[-1], const(VECTOR_BYTES // 4)])
    twins = {}
    for tensor, start in zip(chosen, starts, strict=False):
        first = start * (VECTOR_BYTES // DTYPES[tensor.dtype].size)
        twins[tensor] = dataclasses.replace(tensor, role="scratch", within=(home.name, first))

    def copy(source: Tensor, destination: Tensor) -> Kernel:
        return rows.schedule([copy_store(source, destination)], context)

    before = together([copy(tensor, twin) for tensor, twin in twins.items()], context)
    after = together([copy(twin, tensor) for tensor, twin in twins.items() if kernel.tensors[tensor]], context)
    return [*before, checked(_redirect(kernel, twins), "fitting the bindings"), *after]


def _bulk(tensor: Tensor, context: Context) -> tuple[int, bool]:
    """Its bytes at some likely sizes, and whether it is other than indices."""
    sizes = {host.name_of(one): _LIKELY for one in host.inputs(tensor.shape)} | {context.program.batch or "": 8}
    count = math.prod(host.evaluate(extent, sizes | context.program.typical) for extent in tensor.shape)
    return count * DTYPES[tensor.dtype].size, tensor.dtype != "i32"


def _span(tensor: Tensor) -> Expr:
    """The elements from a tensor's first to its last. A twin has the same strides, so no address needs remaking."""
    if not tensor.strided:
        return product(maximum(extent, 0) for extent in tensor.shape)
    return sum((maximum(n - 1, 0) * tensor.stride(axis) for axis, n in enumerate(tensor.shape)), const(1))


def _redirect(kernel: Kernel, twins: dict[Tensor, Tensor]) -> Kernel:
    def moved(tensor: Tensor, offset: Expr) -> Expr:
        within = twins[tensor].within
        assert within
        return (
            replace(offset, {size(f"{tensor.name}.offset"): const(0)}) + within[1]
            if tensor.is_argument
            else offset + within[1]
        )

    def move_fetch(one: Expr) -> Expr:
        if one.op != "fetch" or one.attr not in twins:
            return one
        return node("fetch", one.dtype, (moved(one.attr, one.args[0]), one.args[1]), twins[one.attr])

    def move_write(one: Instruction) -> list[Instruction]:
        if isinstance(one, Write) and one.tensor in twins:
            one = Write(twins[one.tensor], moved(one.tensor, one.offset), one.value, one.mask)
        return [one]

    return kernel.rewritten(Rewriter(move_fetch)).expanded(move_write)
