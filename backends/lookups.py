"""The pass that every backend runs on lookups, after which each is a plain read of a word that exists."""

import numpy as np

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.algebra import Rewriter, apply, bitcast, convert, lookup, maximum, minimum, select, widen
from deg.compiler.ir.expr import Expr, const, walk
from deg.compiler.ir.table import Table
from deg.compiler.ir.tile import Kernel, expressions

_MOST_UNPACKED = 256  # entries. Up to here a word each is cheap to hold, and spares each lookup a shift and a mask.


def bound_lookups(kernel: Kernel) -> Kernel:
    """Checks each index that may be out of range, and packs large tables of bytes four to a word."""
    found = any(value.op == "lookup" for value in walk(expressions(kernel.body)))
    return kernel.rewritten(Rewriter(_bounded)) if found else kernel


def _bounded(value: Expr) -> Expr:
    if value.op != "lookup":
        return value
    table, (index,) = value.attr, value.args
    entry = _entry(table, minimum(maximum(index, 0), len(table) - 1))
    return select((index >= 0) & (index < len(table)), entry, const(0, value.dtype))


def _entry(table: Table, index: Expr) -> Expr:
    if len(table) <= _MOST_UNPACKED or not table.byte_type:
        return lookup(table, index)
    packed = np.pad(table.array.astype(DTYPES[table.byte_type].numpy), (0, -len(table) % 4)).view("<i4")
    word = lookup(tuple(packed.tolist()), apply("shr", index, 2))
    return convert(widen(bitcast(apply("shr", word, (index & 3) * 8), table.byte_type)), table.dtype)
