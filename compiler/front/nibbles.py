"""Reads and writes `u4` tensors, which the IR sees as bytes."""

from collections.abc import Sequence

from deg.compiler.ir.algebra import apply, convert, select
from deg.compiler.ir.expr import Expr
from deg.compiler.ir.program import Store, Tensor, whole_domain


def read(tensor: Tensor, width: Expr, at: Sequence[Expr]) -> Expr:
    """`width` counts values."""
    nibble = apply("shr", tensor.read([*at[:-1], at[-1] // 2]), at[-1] % 2 * 4) & 15
    return nibble if width.multiple > 1 else select(at[-1] < width, nibble, 0)


def unpack(tensor: Tensor, loose: Tensor) -> Store:
    """Two values share a byte, so stores go to `loose`, which has a byte for each."""
    domain = whole_domain(loose)
    return Store(loose, tuple(domain), convert(read(tensor, loose.shape[-1], list(domain)), "u8"), domain)


def pack(loose: Tensor, tensor: Tensor, name: str, keep_spare: bool) -> Store:
    """The half of a byte that lies beyond an odd width is zeroed, or else keeps its bits."""
    domain, width = whole_domain(tensor), loose.shape[-1]
    *rows, column = domain
    high = loose.read([*rows, column * 2 + 1])
    if keep_spare and width.multiple == 1:
        high = select(column * 2 + 1 < width, high, apply("shr", tensor.read(list(domain)), 4))
    byte = loose.read([*rows, column * 2]) + high * 16
    return Store(tensor, tuple(domain), convert(byte, "u8"), domain, text=f"{name}, two values a byte")
