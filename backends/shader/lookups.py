"""Where a shader holds its constant tables."""

from collections.abc import Mapping
from typing import NamedTuple

from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.table import Table


class HeldTable(NamedTuple):
    name: str
    dtype: str
    words: list[int]
    staged: bool
    """Whether it is written to workgroup memory first. If not, it is a constant array."""


def hold(names: Mapping[Table, str], room: int) -> list[HeldTable]:
    """The smallest tables get the bytes of workgroup memory that the tiles have left."""
    held = []
    for table in sorted(names, key=len):
        room -= -(-4 * len(table) // VECTOR_BYTES) * VECTOR_BYTES
        held.append(HeldTable(names[table], table.dtype, [word % 2**32 for word in table.words], room >= 0))
    return held
