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


def chained_spec(count):
    """Each link uses the last one three times, so as a plain tree the length would have 3**count leaves."""
    links = [f"def link{n + 1}(a):\n    b = link{n}(a)\n    return (b * b + b + {n}) % 7\n" for n in range(count)]
    return "def link0(a):\n    return a\n" + "".join(links) + (
        "@kernel(dynamic=[N])\n@case(N=2)\n"
        f"def chain(x: f32[N], k: i32 = link{count}(N), *, y: out(i32[1 + link{count}(N)])):\n"
        f"    assert link{count}(N) < 7\n    y[i] = k + 1\n"
    )  # fmt: skip


def chained_length(count, length):
    for n in range(count):
        length = (length * length + length + n) % 7
    return length + 1
