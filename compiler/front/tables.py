"""Constant tables: `TABLE = [1, 2.5]`."""

import ast
import math
from collections.abc import Callable, Sequence

from deg.compiler.dtypes import FLOATS
from deg.compiler.front.source import Source
from deg.compiler.ir.algebra import all_of, lookup, select
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.table import MOST_BYTES, Table


def read_table(
    source: Source, syntax: ast.List, translate: Callable[[list[ast.expr]], list[Expr]]
) -> tuple[tuple[Expr, ...], Callable[[Sequence[Expr]], Expr]]:
    """A table's extents, and the function from subscripts to its entry."""
    shape: list[int] = []
    items: list[ast.expr] = [syntax]
    while rows := [item for item in items if isinstance(item, ast.List)]:
        if len(rows) < len(items) or any(len(row.elts) != len(rows[0].elts) for row in rows):
            raise source.error(syntax, "the rows of this table differ in length", "Make the list rectangular.")
        shape.append(len(rows[0].elts))
        items = [item for row in rows for item in row.elts]
    if not items:
        raise source.error(syntax, "this table is empty", "Give it at least one number.")
    entries = translate(items)
    for item, entry in zip(items, entries, strict=True):
        if entry.op != "const":
            mend = "Write a number, or choose among values with `a if c else b`."
            raise source.error(item, "a table's entry is a constant, which no call can change", mend)
    kind = float if any(entry.dtype in FLOATS for entry in entries) else int
    table = Table(kind(entry.attr) for entry in entries)
    if len(table) * table.entry_bytes > MOST_BYTES:
        limit = f"{MOST_BYTES // 4:,}, or {MOST_BYTES:,} whole numbers that fit in a byte"
        raise source.error(syntax, f"this table has {len(table):,} entries; the limit is {limit}", "Pass a tensor.")

    def read(at: Sequence[Expr]) -> Expr:
        if len(shape) == 1:
            return lookup(table, at[0])
        inside = all_of((one >= 0) & (one < extent) for one, extent in zip(at, shape, strict=True))
        flat = sum((one * math.prod(shape[axis + 1 :]) for axis, one in enumerate(at)), const(0))
        return lookup(table, select(inside, flat, -1))

    return tuple(map(const, shape)), read
