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

    @property
    def size(self) -> int:
        return self.numpy.itemsize


DTYPES = {
    "f64": DType(np.dtype(np.float64), "f64"),
    "f32": DType(np.dtype(np.float32), "f32"),
    "f16": DType(np.dtype(np.float16), "f32"),
    "bf16": DType(np.dtype(ml_dtypes.bfloat16), "f32"),
    "i64": DType(np.dtype(np.int64), "i32", (-(2**63), 2**63 - 1)),
    "i32": DType(np.dtype(np.int32), "i32", (I32_MIN, I32_MAX)),
    "i8": DType(np.dtype(np.int8), "i32", (-128, 127)),
    "u8": DType(np.dtype(np.uint8), "i32", (0, 255)),
    "u4": DType(np.dtype(np.uint8), "i32", (0, 15)),
    "bool": DType(np.dtype(np.bool_), "bool"),
}

HALVES = ("f16", "bf16")
OPEN_TYPES = ("f32", *HALVES)
"""What a type variable such as `T` may stand for."""
FLOATS = ("f64", *OPEN_TYPES)
TENSOR_TYPES = (*OPEN_TYPES, "i32", "i8", "u8", "u4", "bool")
SCALAR_TYPES = ("f32", "i32", "bool")
NAMED_TYPES = (*TENSOR_TYPES, "f64")
"""The types that a spec can name."""
