"""Moves large constant tables to scratch memory, on devices whose code has no cheap way to hold an array.

There each workgroup builds its own copy of a table, in time that follows the table's length and in memory that a
product's tiles may have taken. A pass of its own builds it once.
"""

from deg.compiler.ir.algebra import Rewriter, convert, lookup, widen
from deg.compiler.ir.expr import Expr, const, index, node, walk
from deg.compiler.ir.program import VECTOR_BYTES, Store
from deg.compiler.ir.table import Table
from deg.compiler.ir.tile import Dot, Kernel, expressions, flatten
from deg.compiler.schedules import rows
from deg.compiler.schedules.parts.emit import Context

_MOST_HELD, _MOST_HELD_BESIDE_TILES = 256, 32  # entries


def load_large_tables(kernel: Kernel, context: Context) -> list[Kernel]:
    """The passes that fill the tables, and then the kernel as it reads them."""
    if context.target.declares_arrays:
        return [kernel]
    most = _MOST_HELD_BESIDE_TILES if any(isinstance(one, Dot) for one in flatten(kernel.body)) else _MOST_HELD
    large = dict.fromkeys(
        one.attr for one in walk(expressions(kernel.body)) if one.op == "lookup" and len(one.attr) > most
    )
    stores = {table: _filling(table, context) for table in large}

    def change(value: Expr) -> Expr:
        if value.op != "lookup" or value.attr not in stores:
            return value
        tensor, (at,) = stores[value.attr].tensor, value.args
        return convert(
            widen(node("fetch", tensor.dtype, (at, (at >= 0) & (at < len(value.attr))), tensor)), value.dtype
        )

    fills = [rows.schedule([store], context) for store in stores.values()]
    return [*fills, kernel.rewritten(Rewriter(change))] if fills else [kernel]


def _filling(table: Table, context: Context) -> Store:
    entry, length = index("entry"), const(len(table) + -len(table) % VECTOR_BYTES)
    tensor = context.new_scratch("table", table.byte_type or table.dtype, [length])
    return Store(tensor, (entry,), convert(lookup(table, entry), tensor.dtype), {entry: length}, text="a table")
