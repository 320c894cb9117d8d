"""The pass from tiles to threads, which WGSL and GLSL share.

A reduction adds up a thread's registers and runs a butterfly over the axis's bits of the thread index. Only a `Dot`
moves other data between threads, and the kernel's options pick the part that does it.
"""

import dataclasses
import itertools

from deg.backends.shader import words
from deg.backends.shader.instructions import Butterfly, Reserve, WriteBits, WriteWords
from deg.backends.shader.lane_dots import LaneDots
from deg.backends.shader.matrix_dots import MatrixDots
from deg.backends.shader.options import InFragments, InLanes, InRegisters, ShaderOptions
from deg.backends.shader.overlapped_dots import OverlappedDots
from deg.backends.shader.register_dots import RegisterDots
from deg.backends.shader.threads import Threads
from deg.compiler.ir import tile
from deg.compiler.ir.algebra import apply
from deg.compiler.ir.expr import Expr, const, node
from deg.compiler.ir.reductions import Reducer, combine
from deg.compiler.ir.tile import Axis, Body, Instruction, Kernel, axes_of


def distribute(kernel: Kernel, shared_bytes: int) -> Kernel:
    code = Threads(kernel)
    dots = _dots(code, shared_bytes)

    def block(body: Body) -> None:
        base = code.shared_base
        for one in body:
            if isinstance(one, tile.Block):
                if isinstance(one, tile.For):
                    code.registers[one.target] = {(): one.target}
                code.blocks.append([])
                head = one.mapped(lambda operand: code.own.at(operand, {}))
                block(one.body)
                inner = tuple(code.blocks.pop())
                code.add(dataclasses.replace(head, body=inner))
            elif not _elementwise(code, one):
                dots.lower(one)
        code.shared_base = base

    block(kernel.body)
    body = Reserve(code.shared_size, code.scaled_rows), *code.blocks[0]
    return dataclasses.replace(kernel, body=body, labels=code.labels)


def _dots(code: Threads, shared_bytes: int) -> RegisterDots | MatrixDots | LaneDots:
    match way := ShaderOptions.of(code.kernel).dots:
        case InLanes(fragments):
            return LaneDots(code, fragments)
        case InFragments():
            return MatrixDots(code, way, shared_bytes)
    return (OverlappedDots if way.overlapped else RegisterDots)(code, way)


def _elementwise(code: Threads, one: Instruction) -> bool:
    """Lowers an instruction, unless it is one of a `Dot`'s."""
    axes = one.target.attr.axes if isinstance(one, tile.Let) else axes_of(*one.operands)
    layout = code.layout_for(axes)
    match one:
        case tile.Let(target, value):
            found = {tuple(at.values()): code.declare(target, layout.at(value, at)) for at in layout.points(axes)}
            code.registers[target] = found
        case tile.Assign(target, value):
            code.assign(target, value)
        case tile.Evaluate(value):
            code.start_loads([layout.at(value, at) for at in layout.points(axes)])
        case tile.Write(tensor, offset, value, mask):
            leads, at = layout.leads(axes), layout.at
            elements = [(at(offset, p), at(value, p), at(mask, p) & leads) for p in layout.points(axes)]
            for write in code.codec.writes(elements):
                code.add((WriteWords if len(write) == 3 else WriteBits)(tensor, *write))
        case tile.Reduce():
            _reduce(code, one)
        case tile.Barrier() | tile.Comment():
            code.add(one)
        case _:
            return False
    return True


def _reduce(code: Threads, one: tile.Reduce) -> None:
    target, axis, partials = one.target, one.axis, []
    # Where each run is summed over the threads before the runs pair up, the number of threads changes no bit.
    run = axis.vector if one.chains and one.reducer is Reducer.SUM else axis.registers
    for point in (points := code.own.points(target.attr.axes)):
        terms = [code.own.at(one.value, point | {axis: register}) for register in range(axis.registers)]
        partials += [_reduce_registers(one.reducer, terms[first : first + run]) for first in range(0, len(terms), run)]
    for (stride, count), first in itertools.product(_spans(axis), range(0, len(partials), 4)):
        batch = partials[first : first + 4]
        butterfly = Butterfly(one.reducer, target.dtype, stride, count, "xyzw"[: len(batch)], one.in_turn)
        packed = words.vector([*batch, *[const(0, target.dtype)] * (4 - len(batch))])
        result = code.let(target.attr.name, node("across", packed.dtype, (packed, const(code.shared_base)), butterfly))
        partials[first : first + 4] = [words.part(result, which) for which in range(len(batch))]
    while len(partials) > len(points):
        partials = [combine(one.reducer, a, b) for a, b in zip(partials[::2], partials[1::2], strict=True)]
    if (
        target.dtype == "i32"
        and not target.attr.axes
        and not isinstance(ShaderOptions.of(code.kernel).dots, InRegisters)
    ):
        # A driver that cannot tell that a loop's ends are the same for all checks for stragglers at each shuffle in it.
        partials = [node("same_in_subgroup", "i32", (partials[0],))]
    pairs = zip(points, partials, strict=True)
    code.registers[target] = {tuple(point.values()): code.declare(target, total) for point, total in pairs}


def _spans(axis: Axis) -> list[tuple[int, int]]:
    """The strides and counts of an axis's threads. A rotation moves four bits up by one, and the fifth down to 0."""
    stride, count = 1 << axis.shift, axis.threads
    if axis.rotated == 0 and stride < 32:
        spans = [(2 * stride, count)] if stride * count < 32 else [(1, 2), (2 * stride, count // 2)]
    else:
        spans = [(stride, count)]
    return [span for span in spans if span[1] > 1]


def _reduce_registers(reducer: Reducer, terms: list[Expr]) -> Expr:
    """Four chains from the left, and then a tree over them: a fixed order that leaves the hardware some overlap."""
    chains = terms[:4] if len(terms) >= 16 else terms[:1]
    for place, term in enumerate(terms[len(chains) :]):
        chain = chains[place % len(chains)]
        fused = reducer is Reducer.SUM and term.op == "mul" and term.dtype == "f32"
        chains[place % len(chains)] = apply("fma", *term.args, chain) if fused else combine(reducer, chain, term)
    while len(chains) > 1:
        chains = [combine(reducer, a, b) for a, b in zip(chains[::2], chains[1::2], strict=True)]
    return chains[0]
