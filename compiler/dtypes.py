"""The types of tensors and values. A type is its name; this table holds the rest."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

I32_MIN, I32_MAX = -(2**31), 2**31 - 1


@dataclass(frozen=True)
class DType:
    numpy: np.dtype
    computed_in: str
    limits: tuple[int, int] | None = None
    tensor: bool = True
    """Whether a spec's tensor can have it."""
    open: bool = False
    """Whether it is among those that a case stands for when it leaves a type variable open."""
    largest: float = 0
    """If given, it is a float whose conversions saturate here."""
    matrix: bool = False
    """Whether matrix units take it as it is."""
    packed_in: str = ""
    """If given, two of its values share an element of this type, the first in the low bits."""

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def wraps(self) -> bool:
        """Whether it is an integer that is computed on as the i32 with the same bits."""
        return self.numpy.kind == "u" and self.size == 4


DTYPES = {
    "f32": DType(np.dtype(np.float32), "f32", open=True),
    "f16": DType(np.dtype(np.float16), "f32", open=True, matrix=True),
    "bf16": DType(np.dtype(ml_dtypes.bfloat16), "f32", open=True, matrix=True),
    "e4m3": DType(np.dtype(ml_dtypes.float8_e4m3fn), "f32", largest=448),
    "e5m2": DType(np.dtype(ml_dtypes.float8_e5m2), "f32", largest=57344),
    "i32": DType(np.dtype(np.int32), "i32", (I32_MIN, I32_MAX)),
    "u32": DType(np.dtype(np.uint32), "i32", (0, 2**32 - 1)),
    "i16": DType(np.dtype(np.int16), "i32", (-(2**15), 2**15 - 1)),
    "u16": DType(np.dtype(np.uint16), "i32", (0, 2**16 - 1)),
    "i8": DType(np.dtype(np.int8), "i32", (-128, 127), matrix=True),
    "u8": DType(np.dtype(np.uint8), "i32", (0, 255)),
    "u4": DType(np.dtype(np.uint8), "i32", (0, 15), packed_in="u8"),
    "bool": DType(np.dtype(np.bool_), "bool"),
    "f64": DType(np.dtype(np.float64), "f64", tensor=False),
    "i64": DType(np.dtype(np.int64), "i32", (-(2**63), 2**63 - 1), tensor=False),
}

FLOATS = tuple(name for name, row in DTYPES.items() if row.computed_in in ("f32", "f64"))
HALVES = tuple(name for name in FLOATS if DTYPES[name].size == 2)
FP8 = tuple(name for name in FLOATS if DTYPES[name].size == 1)
OPEN_TYPES = tuple(name for name, row in DTYPES.items() if row.open)
TENSOR_TYPES = tuple(name for name, row in DTYPES.items() if row.tensor)
VARIABLE_TYPES = tuple(name for name in TENSOR_TYPES if name in FLOATS)
"""The types that a type variable such as `T` may stand for."""
SCALAR_TYPES = tuple(name for name in TENSOR_TYPES if DTYPES[name].computed_in == name)
NAMED_TYPES = (*TENSOR_TYPES, "f64")
"""The types that a spec can name."""
RESERVED_TYPES = ("f64", "f32", "f16", "bf16", "i32", "i8", "u8", "u4", "bool")
"""Any other type's name may also be a spec's own dimension or index, so that a new type breaks no spec."""
