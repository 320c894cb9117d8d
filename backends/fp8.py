"""Converts to and from the 8-bit floats with integer arithmetic, for devices that have no instruction for it.

After this pass a value of such a type is only moved, so a backend holds it as the byte that encodes it.
"""

import ml_dtypes
import numpy as np

from deg.compiler.dtypes import DTYPES, FP8
from deg.compiler.ir.algebra import Rewriter, apply, bitcast, convert, equal, minimum, select, widen
from deg.compiler.ir.expr import Expr, const, walk
from deg.compiler.ir.tile import Kernel, expressions

_NAN = 0x7F  # in both types


def emulate_fp8(kernel: Kernel) -> Kernel:
    found = any(value.dtype in FP8 for value in walk(expressions(kernel.body)))
    return kernel.rewritten(Rewriter(_emulated)) if found else kernel


def code_of(constant: Expr) -> int:
    return int(np.array(constant.attr).astype(DTYPES[constant.dtype].numpy).view(np.uint8))


def _emulated(value: Expr) -> Expr:
    if value.op == "convert" and value.dtype in FP8:
        return bitcast(_encoded(value.args[0], value.dtype), value.dtype)
    if value.op == "convert" and value.args[0].dtype in FP8:
        return convert(_decoded(bitcast(value.args[0], "i32"), value.args[0].dtype), value.dtype)
    return value


def _decoded(code: Expr, dtype: str) -> Expr:
    """Through the f16 with the same fields, whose subnormals line up with this type's."""
    form, half = ml_dtypes.finfo(DTYPES[dtype].numpy), np.finfo(np.float16)
    if form.nexp == half.nexp:
        return widen(bitcast(code * 256, "f16"))
    size = code & 0x7F
    fields = select(equal(size, _NAN), 0x7E00, size * 2 ** (half.nmant - form.nmant) | (code & 0x80) * 256)
    return widen(bitcast(fields, "f16")) * 2.0 ** (form.minexp - half.minexp)


def _encoded(value: Expr, dtype: str) -> Expr:
    """To nearest even, and no further than the largest finite value."""
    form, bits = ml_dtypes.finfo(DTYPES[dtype].numpy), bitcast(value, "i32")
    dropped, least_normal = 23 - form.nmant, _bits(2.0**form.minexp)
    size = minimum(bits & 0x7FFFFFFF, _bits(float(form.max)))
    half_way = (1 << dropped - 1) - 1 + (apply("shr", size, dropped) & 1)
    normal = apply("shr", size - least_normal + (1 << 23) + half_way, dropped)
    # The last place of this f32 is the step between subnormals, so adding to it rounds to one of them.
    anchor = 2.0 ** (form.minexp + dropped)
    subnormal = bitcast(bitcast(size, "f32") + anchor, "i32") - _bits(anchor)
    code = select((bits & 0x7FFFFFFF) > _bits(np.inf), _NAN, select(size < least_normal, subnormal, normal))
    return code | (apply("shr", bits, 24) & 0x80)


def _bits(value: float) -> Expr:
    return bitcast(const(value), "i32")
