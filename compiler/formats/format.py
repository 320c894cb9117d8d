"""A checked `@format`."""

from dataclasses import dataclass, field

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.expr import Expr, index

PLACE = index("i.block")
"""A value's place in its block."""


@dataclass(frozen=True)
class Field:
    name: str
    dtype: str
    count: int
    offset: int
    """In bytes, from the block's start."""

    @property
    def size(self) -> int:
        return DTYPES[self.dtype].size


@dataclass(frozen=True, repr=False)
class Format:
    """How a block of bytes holds values. Two are equal if they have one name and say the same."""

    name: str
    values: int
    """In a block."""
    fields: tuple[Field, ...]
    body: Expr
    """An f32, in terms of `PLACE` and of nodes `field` (attr: the Field; args: a subscript)."""
    doc: str = field(default="", compare=False)
    fingerprint: str = field(default="", compare=False)
    """The same for two formats, in any process, only if they say the same."""

    @property
    def block_bytes(self) -> int:
        return sum(one.size * one.count for one in self.fields)

    def __repr__(self) -> str:
        return f"<deg format {self.name}: {self.values} values in {self.block_bytes} bytes>"
