"""How a Triton function holds a constant table, for which the language has no form of its own."""

import hashlib
from dataclasses import dataclass

from deg.compiler.ir.expr import Expr, static
from deg.compiler.ir.table import Table

_WARP = 32
_ROW = 64  # the entries that one chain of selects builds


@dataclass(frozen=True)
class HeldTable:
    name: str
    form: str
    """lanes: each lane of a warp holds an entry, and a lookup is a shuffle.
    global: an array that PTX declares.
    host: an array of the interpreter's process.
    tensor: a value that selects build and `tl.gather` reads, which any GPU can do."""
    words: list[int]

    @property
    def rows(self) -> list[list[int]]:
        """The words padded to a power of two, in rows that give them back when interleaved pair by pair."""
        rows = [self.words + [0] * ((1 << max(len(self.words) - 1, 1).bit_length()) - len(self.words))]
        while len(rows[0]) > _ROW:
            rows = [row[start::2] for row in rows for start in (0, 1)]
        return rows

    @property
    def period(self) -> int:
        """After how many lanes a warp holds the same entries again."""
        return len(self.rows[0])

    def needed_of(self, index: Expr) -> Expr:
        """A shuffle needs no mask that keeps the bits which tell its lanes apart."""
        masked = self.form == "lanes" and index.op == "and" and static(index.args[1]) == self.period - 1
        return index.args[0] if masked else index

    def entry(self, index: str) -> str:
        """The code that looks up an entry."""
        if self.form == "lanes":
            return f"deg_{self.name}({index})"
        return f"deg_{'gather' if self.form == 'tensor' else 'entry'}({self.name}, {index})"


def hold(table: Table, architecture: str) -> HeldTable:
    # A generated module holds many functions, which share their helpers by name.
    name = f"table_{hashlib.sha256(str(table.words).encode()).hexdigest()[:10]}"
    if architecture.startswith("sm_"):
        return HeldTable(name, "lanes" if len(table) <= _WARP else "global", table.words)
    return HeldTable(name, "host" if architecture == "interpreter" else "tensor", table.words)
