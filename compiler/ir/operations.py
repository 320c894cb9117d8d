"""What each elementwise operation means, as NumPy. Constant folding and the reference evaluator both read this.

Floats of every type are held as float64, integers as int32, and truth values as bool.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from deg.compiler.dtypes import DTYPES, FLOATS


def held_as(dtype: str) -> type[np.generic]:
    if dtype in FLOATS:
        return np.float64
    return {"bool": np.bool_, "i64": np.int64}.get(dtype, np.int32)


def convert(value: Any, dtype: str) -> Any:
    """Rounds to a float type, or truncates and saturates to an integer type."""
    value = np.asarray(value)
    if DTYPES[dtype].wraps:  # `algebra.convert` has made it an integer
        value = value.astype(np.int64)
    elif limits := DTYPES[dtype].limits:
        value = np.clip(np.nan_to_num(value.astype(np.float64)), *limits)
    elif largest := DTYPES[dtype].largest:
        value = np.clip(value.astype(np.float64), -largest, largest).astype(DTYPES[dtype].numpy)
    elif dtype != "f32":  # f32 is the working type: only `round32` and stores round to it
        value = value.astype(DTYPES[dtype].numpy)
    return value.astype(held_as(dtype), copy=False)


def bitcast(value: Any, source: str, dtype: str) -> Any:
    """The low bits of an integer as a stored type, or the bits of a float as an integer."""
    if source in FLOATS:
        return np.asarray(value).astype(DTYPES[source].numpy).view(f"u{DTYPES[source].size}").astype(np.int32)
    return np.asarray(value).astype(f"u{DTYPES[dtype].size}").view(DTYPES[dtype].numpy).astype(held_as(dtype))


def _sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1.0, small) / (1 + small)


UNARY_FLOAT: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **UNARY_FLOAT,
    "abs": np.abs,
    "floor": np.floor,
    "round": np.rint,
    "round32": lambda x: np.asarray(x).astype(np.float32).astype(np.float64),
    "neg": np.negative,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a * b + c,
    "div": np.divide,
    "quick_div": np.divide,  # may be two units in the last place off
    "pow": np.power,
    "floordiv": np.floor_divide,  # NumPy too gives 0 for a zero divisor
    "mod": np.mod,
    "quot": np.floor_divide,  # quot and rem: the dividend is not negative and the divisor is positive
    "rem": np.mod,
    "shl": np.left_shift,  # the count is from 0 to 31
    "shr": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.logical_not,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "select": np.where,
}
