"""Recognises sums of products, the shape that matrix units compute, and the operands that they can take."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce

from deg.compiler.dtypes import DTYPES, FLOATS, FP8, HALVES
from deg.compiler.formats.format import Format
from deg.compiler.ir.algebra import convert
from deg.compiler.ir.expr import Expr, const, static, walk
from deg.compiler.ir.program import loads_in

SHORTEST = 9
"""A sum of fewer terms is cheaper written out."""


@dataclass(frozen=True)
class Blocks:
    """How a product is summed a block of terms at a time."""

    size: int
    dtype: str
    """In which the matrix units take both operands."""
    scales: tuple[Expr, ...]
    """The term's other factors, which are constant over a block."""


@dataclass(frozen=True)
class Product:
    """`outside * sum(left * right for bound in range(low, high))`."""

    reduction: Expr
    left: Expr
    right: Expr
    outside: Expr
    blocks: Blocks | None = None

    @property
    def bound(self) -> Expr:
        return self.reduction.attr[1]

    @property
    def ends(self) -> tuple[Expr, Expr]:
        return self.reduction.args[0], self.reduction.args[1]


def factors_of(reduction: Expr, shortest: int = SHORTEST) -> list[Expr]:
    """The factors of a float sum's term; none for any other node."""
    if reduction.op != "reduce" or reduction.attr[0] != "sum" or reduction.dtype != "f32":
        return []
    length = static(reduction.args[1] - reduction.args[0])
    if length is not None and length < shortest:
        return []
    return flat_product(reduction.args[2])


def multiply(factors: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: a * b, factors, const(1.0))


def flat_product(value: Expr) -> list[Expr]:
    """The factors of a product, or none if there are very many."""
    found: list[Expr] = []
    pending = [value]
    while pending and len(found) + len(pending) <= 16:
        term = pending.pop()
        if term.op == "mul":
            pending += reversed(term.args)
        else:
            found.append(term)
    return [] if pending else found


def separate(reduction: Expr, is_right: Callable[[Expr], bool], shortest: int = SHORTEST) -> Product | None:
    """Sorts the factors of a sum into two sides. Those that are the same for every term go outside."""
    sides: tuple[list[Expr], ...] = ([], [], [])
    for factor in factors_of(reduction, shortest):
        sides[2 if reduction.attr[1] not in factor.free else is_right(factor)].append(factor)
    if not (sides[0] and sides[1]):
        return None
    left, right, outside = map(multiply, sides)
    return Product(reduction, left, right, outside)


def separate_bytes(reduction: Expr, is_right: Callable[[Expr], bool]) -> Product | None:
    """The same for an integer sum of two factors that each fit in a signed byte."""
    if reduction.op != "reduce" or reduction.attr[0] != "sum" or reduction.dtype != "i32":
        return None
    low, high, body = reduction.args
    # Matrix units take 32 terms at once. They saturate where integers should wrap, which takes 2**17.
    factors = body.args if body.op == "mul" and 32 <= (static(high - low) or 0) < 2**17 else ()
    sides = {
        is_right(one): one for one in factors if reduction.attr[1] in one.free and -128 <= one.low <= one.high < 128
    }
    return Product(reduction, sides[False], sides[True], const(1)) if len(sides) == 2 else None


@lru_cache(4096)
def narrow_types(value: Expr) -> set[str]:
    """The 16-bit types that hold this value exactly."""
    match value.op, value.args:
        case "const", _:
            return {half for half in HALVES if convert(convert(value, "f32"), half).attr == value.attr}
        case _ if value.dtype == "bool" or (value.dtype == "i32" and value.low >= -256 and value.high <= 256):
            return set(HALVES)
        case "convert", (source,) if source.dtype in FP8:
            return set(HALVES)
        case "lookup", _:
            return set.intersection(*[narrow_types(const(entry)) for entry in {*value.attr}])
        case "convert", (source,) if value.dtype == "f32":
            return (
                {source.dtype} if source.dtype in HALVES else set() if source.dtype == "f64" else narrow_types(source)
            )
        case ("select", (_, *parts)) | ("neg" | "abs" | "min" | "max", parts) if value.dtype == "f32":
            return set.intersection(*[narrow_types(part) for part in parts])
        case "mul", (a, b) if any(one.op == "convert" and one.args[0].dtype == "bool" for one in (a, b)):
            return narrow_types(a) & narrow_types(b)
    return set()


def unrounded(operand: Expr) -> Expr:
    """Without the conversions between float types around it."""
    while operand.op in ("convert", "round32") and operand.args[0].dtype in FLOATS:
        operand = operand.args[0]
    return operand


def is_decoded(operand: Expr) -> bool:
    """Whether it is a packed tensor's value, which a product may round as it likes."""
    return (load := unrounded(operand)).op == "load" and load.attr.stored is not None


def shared_span(operand: Expr, bound: Expr) -> int:
    """If neighbouring terms come out of one word: after how many their places in their words repeat. Else 0."""
    spans = [0]
    for load in (one for one in loads_in([operand]) if bound in one.args[-1].free):
        if (stored := load.attr.stored) and stored.packing:
            spans.append(stored.packing.span)
        elif load.args[-1].op == "floordiv" and DTYPES[load.dtype].limits and DTYPES[load.dtype].size == 1:
            spans.append(32)
    return max(spans)


def _formats_in(operand: Expr) -> list[Format]:
    return [stored.packing.format for one in loads_in([operand]) if (stored := one.attr.stored) and stored.packing]


def packed_bits(operand: Expr) -> float:
    """The bits that a value takes in the widest packed tensor that it reads. Else 0."""
    return max((8 * one.block_bytes / one.values for one in _formats_in(operand)), default=0)


def is_intricate(operand: Expr) -> bool:
    """Whether it reads a format with a table, or with blocks long enough to have scales within them."""
    return any(one.values > 32 or any(part.op == "lookup" for part in walk([one.body])) for one in _formats_in(operand))


def is_direct(operand: Expr) -> bool:
    """Whether it is read as it is stored, in a type that matrix units take."""
    stored = DTYPES[operand.args[0].dtype] if operand.op == "convert" and operand.args[0].op == "load" else None
    return stored is not None and not is_decoded(operand) and stored.matrix and stored.computed_in == operand.dtype


def operand_type(operands: Iterable[Expr]) -> str:
    """The type in which matrix units could take all of these exactly, or else f32."""
    if (operands := list(operands)) and all(one.dtype == "i32" for one in operands):
        return next(name for name, row in DTYPES.items() if row.matrix and row.limits)
    # Devices turn fp8 into f16 more cheaply than into bf16, and more of them have matrix units for it.
    prefer = max if any(one.op == "convert" and one.args[0].dtype in FP8 for one in operands) else min
    binding = [one for one in operands if not is_decoded(one)] or operands
    return prefer(set(HALVES).intersection(*map(narrow_types, binding)), default="f32")
