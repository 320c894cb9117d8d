"""Every operation that a manifest's expression can hold, with operands and the host's result."""

from deg.compiler.ir import host
from deg.compiler.ir.expr import node
from deg.compiler.ir.operations import OPERATIONS, UNARY_FLOAT

_INTEGER = ("floordiv", "mod", "quot", "rem", "shl", "shr", "and", "or", "xor")
_UNARY = (*UNARY_FLOAT, "abs", "floor", "round", "round32", "neg", "not")
_INTEGERS = [(7, 2, 1), (-7, 2, 0), (2**30 + 1, 3, 5), (5, 0, 1)]
_REALS = [(2.5, 0.3, 1.0), (-3.5, 2.0, 4.0), (0.0, 0.0, 2.0), (300.1, -1.0, 0.0)]


def host_samples():
    """(tree, values, result) triples."""
    samples = []
    for op, dtype in [
        *((op, "f32") for op in OPERATIONS),
        *(("convert", one) for one in ("f16", "bf16", "i32", "i8", "u8")),
    ]:
        count = 3 if op in ("fma", "select") else 1 if op in (*_UNARY, "convert") else 2
        expression = node(op, dtype, tuple(node("scalar", "f32", (), name) for name in "abc"[:count]))
        for operands in _INTEGERS if op in _INTEGER else _REALS:
            values = dict(zip("abc", operands, strict=True))
            samples.append((host.tree(expression), values, float(host.evaluate(expression, values))))
    return samples
