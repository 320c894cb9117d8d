"""The values of a constant table, which a `lookup` node holds."""

from functools import cached_property
from typing import Any

import numpy as np

from deg.compiler.dtypes import DTYPES

MOST_BYTES = 16384
"""Tables are part of the generated code, which takes longer to compile as they grow."""


class Table(tuple[Any, ...]):
    """All ints or all floats. Two are equal only if their bits are, so 0.0 is neither -0.0 nor 0."""

    @cached_property
    def dtype(self) -> str:
        return "f32" if any(isinstance(value, float) for value in self) else "i32"

    @cached_property
    def array(self) -> np.ndarray:
        return np.array(self, np.float64 if self.dtype == "f32" else np.int32)

    @cached_property
    def words(self) -> list[int]:
        """The bits of each entry, as an i32."""
        with np.errstate(over="ignore"):
            return self.array.astype(DTYPES[self.dtype].numpy).view(np.int32).tolist()

    @cached_property
    def byte_type(self) -> str | None:
        """The type of one byte that holds every entry, if there is one."""
        with np.errstate(invalid="ignore"):
            held = {name: self.array.astype(DTYPES[name].numpy).astype(self.array.dtype) for name in ("u8", "i8")}
        return next((name for name, values in held.items() if values.tobytes() == self.array.tobytes()), None)

    @property
    def entry_bytes(self) -> int:
        return 1 if self.byte_type else 4

    @cached_property
    def _key(self) -> tuple[str, bytes]:
        return self.dtype, self.array.tobytes()

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Table) else tuple(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"[{', '.join(map(repr, self[:16]))}{', ...' * (len(self) > 16)}]"

    def at(self, index: Any) -> Any:
        """The entries at these indices, and 0 for those out of range."""
        inside = (index >= 0) & (index < len(self))
        return np.where(inside, self.array[np.where(inside, index, 0)], self.array.dtype.type(0))
