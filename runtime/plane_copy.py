"""Lays blocks out in planes on the device that holds them, by a program that is compiled like any other."""

from functools import cache, reduce

import numpy as np

from deg.compiler.formats.format import Format
from deg.compiler.formats.packing import Packing
from deg.compiler.formats.planes import arrange, moves
from deg.compiler.ir.algebra import apply, ceil_div, select
from deg.compiler.ir.expr import Expr, const, index, size
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Program, Store, Tensor, Variant
from deg.runtime.device import Array
from deg.runtime.jobs import Job
from deg.runtime.packed import Packed, pack, packing_for

_SCALARS = ("rows", "row_bytes", "row_words", "start", "words")


def pack_on_device(data: Array, format: Format) -> Packed:
    data.device.refuse_while_recording("`deg.packed`")
    packing, count = packing_for(data.dtype, data.shape, format), data.layout.elements
    if not 0 < count <= LARGEST_SIZE:
        return data.device.array(pack(data.numpy(), format))  # type: ignore[return-value]
    if not packing.starts:
        return Packed(data.copy(), packing)
    rows = (data if data.layout.is_dense and not data.offset else data.copy()).reshape(-1, data.shape[-1])
    return Packed(_laid_out(rows, packing).reshape(*data.shape[:-1], packing.stored[1]), packing)


def _laid_out(rows: Array, packing: Packing) -> Array:
    device, format, arrangement = rows.device, packing.format, arrange(packing.format)
    assert arrangement
    result = device.zeros((len(rows), packing.starts[-1]), "i32")
    span_bytes = arrangement.span // format.values * format.block_bytes
    for plane, start, (at, down, mask, up) in zip(arrangement.planes, packing.starts, moves(format), strict=False):
        table = device.array(np.stack([at, down << 16 | up << 8 | mask]), "i32")
        operands = {"blocks": rows, "moves": table, "planes": result}
        sizes = (*rows.shape, result.shape[1], start, plane.words(packing.width))
        layouts = {name: one.layout for name, one in operands.items()}
        job = Job(_program(span_bytes, *at.shape), layouts, dict(zip(_SCALARS, sizes, strict=True)))
        device.prepare(job)(list(operands.values()))
    return result


@cache
def _program(span_bytes: int, count: int, plane_bytes: int) -> Program:
    """Fills one plane. A span of blocks gives it `plane_bytes`, each by `count` moves. Bytes past a row read as 0."""
    rows, row_bytes, row_words, start, words = map(size, _SCALARS)
    blocks = Tensor("blocks", "u8", (rows, row_bytes), "in")
    table = Tensor("moves", "i32", (const(2), const(count), const(plane_bytes)), "in")
    planes = Tensor("planes", "i32", (rows, row_words), "inout")
    row, span, word, period = index("row"), index("span"), index("word"), plane_bytes // 4

    def moved(move: int, byte: int) -> Expr:
        at, how = (table.read([const(part), const(move), word * 4 + byte]) for part in range(2))
        bits = apply("shr", blocks.read([row, span * span_bytes + at]), apply("shr", how, 16)) & how & 255
        return apply("shl", bits, (apply("shr", how, 8) & 7) + 8 * byte)

    value = reduce(lambda a, b: a | b, [moved(move, byte) for move in range(count) for byte in range(4)])
    # With a span's words as the lanes, a thread has few, and they share their moves. That keeps the code short.
    place, domain = span * period + word, {row: rows, span: ceil_div(words, period), word: const(period)}
    store = Store(planes, (row, select(place < words, start + place, -1)), value, domain, text="planes = blocks")
    tensors = {one.name: one for one in (blocks, table, planes)}
    return Program("plane_copy", Variant(), tensors, (store,), (), {}, {}, frozenset())
