"""Builds expressions, simplifying as it goes.

Integer sums are kept as `a * 4 + b - c + 7`, the constant last. With the rules for `//`, `%` and `<`, which drop a
remainder that cannot matter, neighbouring elements come to share one base address and one mask: that is how the
shader backends find 16-byte accesses. Every integer rule is exact under wrapping, and no float rule reorders.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce

import numpy as np

from deg.compiler.dtypes import DTYPES, FLOATS, FP8, HALVES, I32_MIN
from deg.compiler.ir import operations
from deg.compiler.ir.expr import BINDERS, NOTHING, Expr, Operand, const, fresh_index, node, static, walk
from deg.compiler.ir.table import Table

Terms = dict[Expr, int]

_WIDTH = {"bool": 0, "i32": 1, "i64": 2, "f32": 3, "f64": 4}
_COMPARISONS = ("lt", "le", "eq")
_KEEPS_BOOL = ("and", "or", "xor", "not", "eq", "select")
_MOST_TERMS = 12  # longer sums are left as written, which keeps compile time linear


def lift(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else const(value)


@lru_cache(8192, typed=True)
def apply(op: str, *operands: Operand) -> Expr:
    """An elementwise operation. Its operands take the widest of their types."""
    if op == "add" and type(operands[1]) is int and isinstance(operands[0], Expr) and operands[0].dtype == "i32":
        return _shifted(operands[0], operands[1])  # most of the work of lowering to threads
    args = [lift(operand) for operand in operands]
    first = 1 if op == "select" else 0
    dtype = args[first].dtype
    if any(arg.dtype != dtype for arg in args[first + 1 :]):
        dtype = max((arg.dtype for arg in args[first:]), key=_WIDTH.__getitem__)
    if dtype not in FLOATS and (op in operations.UNARY_FLOAT or op in ("div", "quick_div", "pow")):
        dtype = "f32"
    elif dtype == "bool" and op not in _KEEPS_BOOL:
        dtype = "i32"
    args[first:] = [arg if arg.dtype == dtype else convert(arg, dtype) for arg in args[first:]]
    result = "bool" if op in _COMPARISONS else dtype

    if dtype == "i32" and op in ("add", "sub", "mul", "neg"):
        return _linear(op, args)
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            value = operations.OPERATIONS[op](*[operations.held_as(arg.dtype)(arg.attr) for arg in args])
        return const(value.item(), result)
    if op == "select":
        simpler = _select(*args)
    else:
        simpler = (_integer if dtype == "i32" else _logic if dtype == "bool" else _identity)(op, args)
    return simpler or node(op, result, tuple(args))


Expr.apply = staticmethod(apply)


def rebuild(original: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other operands."""
    if original.op in operations.OPERATIONS:
        return apply(original.op, *args)
    if original.op == "convert":
        return convert(args[0], original.dtype)
    if original.op == "bitcast":
        return bitcast(args[0], original.dtype)
    if original.op == "lookup":
        return lookup(original.attr, args[0])
    return node(original.op, original.dtype, tuple(args), original.attr)


def replace(root: Expr, changes: Mapping[Expr, Expr], memo: dict[Expr, Expr] | None = None) -> Expr:
    """Puts other nodes in the place of some, all at once, and simplifies. Bound indices are respected."""
    return _replace(root, changes, {} if memo is None else memo, {})


def _replace(
    root: Expr, changes: Mapping[Expr, Expr], done: dict[Expr, Expr], memos: dict[Hashable, dict[Expr, Expr]]
) -> Expr:
    """Fewer changes, or more, may apply under a binder. `memos` holds what is done for each such set."""
    leaves = frozenset(changes) if all(key in key.free for key in changes) else None

    def visit(current: Expr) -> Expr:
        if current in changes:
            return changes[current]
        if not current.args or (leaves is not None and leaves.isdisjoint(current.free)):
            return current
        if current not in done:
            if current.op in BINDERS:
                done[current] = visit_binder(current)
            else:
                done[current] = rebuild(current, [visit(arg) for arg in current.args])
        return done[current]

    def visit_binder(current: Expr) -> Expr:
        kind, bound = current.attr
        inner = {old: new for old, new in changes.items() if bound not in old.free and old.free <= current.free}
        incoming = NOTHING.union(*[new.free for new in inner.values()])
        if bound in incoming:
            inner[bound] = bound = fresh_index(bound.attr, incoming | current.free)
        same = len(inner) == len(changes) and bound is current.attr[1]
        shared = done if same else memos.setdefault(frozenset(inner.items()), {})
        rest = [_replace(arg, inner, shared, memos) for arg in current.args[2:]]
        return node(current.op, rest[-1].dtype, (visit(current.args[0]), visit(current.args[1]), *rest), (kind, bound))

    return visit(root) if changes else root


class Rewriter:
    """Rebuilds expressions from the leaves up, each node once. `change` sees a node with its new operands."""

    def __init__(self, change: Callable[[Expr], Expr], enter: Callable[[Expr], bool] = lambda _: True) -> None:
        self.change, self.enter = change, enter
        self.done: dict[Expr, Expr] = {}

    def __call__(self, value: Expr) -> Expr:
        if (known := self.done.get(value)) is None:
            if not self.enter(value):
                return value
            args = tuple([self(arg) for arg in value.args])
            known = self.done[value] = self.change(value if args == value.args else rebuild(value, args))
        return known

    @staticmethod
    def replacing(changes: Mapping[Expr, Expr]) -> "Rewriter":
        """`replace`, for expressions that bind no index."""
        rewriter = Rewriter(lambda value: value)
        rewriter.done.update(changes)
        return rewriter


def convert(value: Expr, dtype: str) -> Expr:
    """`value` as `dtype`. Stored types, such as f16, convert only to and from the type they are computed in."""
    if value.dtype == dtype:
        return value
    if DTYPES[dtype].wraps and value.dtype in FLOATS:
        upper = convert(value - 2.0**31, "i32") + I32_MIN
        value = select(value >= 2.0**31, upper, maximum(convert(value, "i32"), 0))
    if value.op == "const":
        with np.errstate(all="ignore"):
            return const(operations.convert(value.attr, dtype).item(), dtype)
    if value.op == "lookup" and dtype == "f32" and max(-value.low, value.high) <= 2**24:
        return lookup(Table(map(float, value.attr)), value.args[0])
    lossless = DTYPES[dtype].size < 4 or DTYPES[dtype].wraps or DTYPES[value.dtype].wraps
    if value.op == "convert" and value.args[0].dtype == dtype and lossless:
        return value.args[0]
    if dtype == "bool":
        return ~equal(value, 0)
    if (row := DTYPES[dtype]).size < 4:
        value = convert(value, row.computed_in)
        value = minimum(maximum(value, row.limits[0]), row.limits[1]) if row.limits else value
    return node("convert", dtype, (convert(value, "i32") if row.wraps else value,))


def bitcast(value: Expr, dtype: str) -> Expr:
    """An i32's low bits as a stored type, which `widen` brings to the type it is computed in; or a float's bits.

    A float is taken in its own type, so an f16 gives 16 bits, and `dtype` is then an integer type.
    """
    if value.dtype in FLOATS and dtype != "i32":
        return bitcast(bitcast(value, "i32"), dtype)
    if value.dtype == "i32" and (dtype == "i32" or DTYPES[dtype].wraps):
        return convert(value, dtype)
    if value.op == "bitcast" and value.args[0].dtype == dtype:
        bits = 8 * DTYPES[value.dtype].size
        return value.args[0] if bits == 32 else value.args[0] & (1 << bits) - 1
    if value.op == "const":
        with np.errstate(all="ignore"):
            return const(operations.bitcast(value.attr, value.dtype, dtype).item(), dtype)
    return node("bitcast", dtype, (value,))


def lookup(values: tuple[float, ...], index: Expr) -> Expr:
    """An entry of a constant table: an f32 if any entry is a float, else an i32. Out of range it is 0."""
    table = values if isinstance(values, Table) else Table(values)
    if index.low == index.high or index.high < 0 or index.low >= len(table):
        return const(table.at(index.low).item(), table.dtype)
    return node("lookup", table.dtype, (index,), table)


def widen(value: Expr) -> Expr:
    """A stored value in the type that it is computed in."""
    return convert(value, DTYPES[value.dtype].computed_in)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    return apply("select", condition, then, otherwise)


def equal(a: Operand, b: Operand) -> Expr:
    return apply("eq", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply("max", a, b)


def ceil_div(a: Operand, b: int) -> Expr:
    """For an `a` that is not negative."""
    return apply("quot", lift(a) + (b - 1), b)


def fused(value: Expr) -> Expr:
    """A sum or difference of floats as one multiply-add, if either side is a product."""
    if value.op not in ("add", "sub") or value.dtype not in FLOATS:
        return value
    (a, b), adds = value.args, value.op == "add"
    if b.op == "mul":
        return apply("fma", b.args[0] if adds else -b.args[0], b.args[1], a)
    return apply("fma", *a.args, b if adds else -b) if a.op == "mul" else value


def product(factors: Iterable[Operand]) -> Expr:
    return reduce(lambda a, b: a * b, factors, const(1))


def conjuncts(condition: Expr) -> list[Expr]:
    def joins(one: Expr) -> bool:
        return one.op == "and" and one.dtype == "bool"

    return [one for one in walk([condition], joins) if not joins(one)] if joins(condition) else [condition]


def all_of(conditions: Iterable[Expr]) -> Expr:
    distinct = dict.fromkeys(part for condition in conditions for part in conjuncts(condition))
    return reduce(lambda a, b: a & b, distinct, const(True))


def split_constant(value: Expr) -> tuple[Expr, int]:
    """An integer as a sum of the rest and a constant."""
    if value.op == "const":
        return const(0), value.attr
    if value.op == "add" and value.args[1].op == "const":
        return value.args[0], value.args[1].attr
    return value, 0


def terms(value: Expr) -> tuple[Terms, int]:
    """An integer as a sum of multiples of other expressions, and a constant."""
    if value.op not in ("add", "sub", "mul", "const"):
        return {value: 1}, 0
    found: Terms = {}
    constant = 0
    stack = [(value, 1)]
    while stack:
        current, factor = stack.pop()
        if current.op == "const":
            constant += factor * current.attr
        elif len(found) + len(stack) > _MOST_TERMS:
            return {value: 1}, 0
        elif current.op in ("add", "sub"):
            stack += [(current.args[1], factor if current.op == "add" else -factor), (current.args[0], factor)]
        elif current.op == "mul" and current.args[1].op == "const":
            stack.append((current.args[0], factor * current.args[1].attr))
        else:
            found[current] = found.get(current, 0) + factor
    return found, constant


def from_terms(found: Terms, constant: int) -> Expr:
    total = None
    # Terms with the fewest dependencies come first, so that a prefix of the sum is shared and hoisted.
    for term, factor in sorted(found.items(), key=lambda item: (item[1] < 0, len(item[0].free))):
        if factor % 2**32 == 0:
            continue
        op = "sub" if total is not None and factor < 0 else "add"
        factor = -factor if op == "sub" else factor
        scaled = term if factor == 1 else node("mul", "i32", (term, const(factor)))
        total = scaled if total is None else node(op, "i32", (total, scaled))
    return const(constant) if total is None else _plus(total, constant)


def _plus(value: Expr, constant: int) -> Expr:
    return node("add", "i32", (value, const(constant))) if constant % 2**32 else value


def _shifted(value: Expr, more: int) -> Expr:
    rest, constant = split_constant(value)
    return const(constant + more) if rest.op == "const" else _plus(rest, constant + more)


def _linear(op: str, args: list[Expr]) -> Expr:
    a, b = (args[0], const(-1)) if op == "neg" else args
    if a.op == "const" and op != "sub":
        a, b = b, a
    if op in ("mul", "neg"):
        if b.op != "const":
            return node("mul", "i32", (a, b))
        found, constant = terms(a)
        return from_terms({term: factor * b.attr for term, factor in found.items()}, constant * b.attr)
    sign = 1 if op == "add" else -1
    if b.op == "const":
        return _shifted(a, sign * b.attr)
    (found, constant), (other, more) = terms(a), terms(b)
    for term, factor in other.items():
        found[term] = found.get(term, 0) + sign * factor
    return from_terms(found, constant + sign * more)


def _integer(op: str, args: list[Expr]) -> Expr | None:
    a, b = args[0], args[-1]
    match op:
        case "lt":
            return _less(a, b)
        case "le":
            return ~(b < a)
        case "eq" if a is b or a.high < b.low or b.high < a.low:
            return const(a is b)
        case "min" | "max" if a is b or a.high <= b.low:
            return a if op == "min" else b
        case "min" | "max" if b.high <= a.low:
            return b if op == "min" else a
        case "floordiv" | "mod" | "quot" | "rem":
            return _divide(op, a, b)
        case "shl" if b.op == "const":
            return a * (1 << b.attr)
        case "shr" | "or" | "xor" if static(b) == 0:
            return a
        case "shl" | "shr" | "and" if static(a) == 0:
            return a
        case "floor" | "round":
            return a
    return None


def _less(a: Expr, b: Expr) -> Expr | None:
    if a.high < b.low or a.low >= b.high or a is b:
        return const(a.high < b.low)
    if a.op == "const":
        return ~(b < a.attr + 1)
    rest, constant = split_constant(a)
    if remainder := constant % min(rest.multiple, b.multiple):
        return a - remainder < b
    return None


def _divide(op: str, a: Expr, b: Expr) -> Expr | None:
    quotient = op in ("floordiv", "quot")
    divisor = static(b)
    if divisor == 0 or static(a) == 0:
        return const(0)
    if divisor == 1:
        return a if quotient else const(0)
    if a.low >= 0 and a.high < b.low:
        return const(0) if quotient else a
    if divisor and divisor > 0:
        rest, constant = split_constant(a)
        if rest.multiple % divisor == 0:
            if not quotient:
                return const(constant % divisor)
            if remainder := constant % rest.multiple:
                return apply(op, a - remainder, b) + remainder // divisor
        elif remainder := constant % math.gcd(rest.multiple, divisor):
            return apply(op, a - remainder, b) + (0 if quotient else remainder)
        found, constant = terms(a)
        for lane in (term for term, factor in found.items() if quotient and term.op == "lane" and factor == 1):
            if lane.high < math.gcd((a - lane).multiple, divisor):  # the whole tile has one quotient
                return apply(op, a - lane, b)
        if quotient and a.low >= 0 and all(part % divisor == 0 for part in (constant, *found.values())):
            exact = from_terms({term: factor // divisor for term, factor in found.items()}, constant // divisor)
            if exact.low >= 0 and exact.high * divisor < 2**31:
                return exact
    if op in ("floordiv", "mod") and a.low >= 0 and b.low > 0:
        return node("quot" if quotient else "rem", "i32", (a, b))
    return None


def _logic(op: str, args: list[Expr]) -> Expr | None:
    a, b = args[0], args[-1]
    if op == "not":
        return a.args[0] if a.op == "not" else None
    if op in ("xor", "eq"):
        same = equal(convert(a, "i32"), convert(b, "i32"))
        return same if op == "eq" else ~same
    for one, other in ((a, b), (b, a)):
        if one.op == "const":
            return other if one.attr == (op == "and") else one
    return a if a is b else None


def _identity(op: str, args: list[Expr]) -> Expr | None:
    a, b = args[0], args[-1]
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "quick_div": 1, "max": -math.inf, "min": math.inf}.get(op)
    if neutral is not None and static(b) == neutral:
        return a
    if op in ("add", "mul", "max", "min") and static(a) == neutral:
        return b
    if op == "mul" and any(
        static(x) == 0 and y.op == "convert" and y.args[0].dtype == "i32" for x, y in ((a, b), (b, a))
    ):
        return const(0, a.dtype)
    if op == "fma" and static(b) == 0:
        return a * args[1]
    if op == "round32" and (a.op == "round32" or (a.op == "convert" and a.args[0].dtype in (*HALVES, *FP8))):
        return a
    return None


def _select(condition: Expr, then: Expr, otherwise: Expr) -> Expr | None:
    if condition.op == "const":
        return then if condition.attr else otherwise
    if condition.op == "not":
        return select(condition.args[0], otherwise, then)
    if then.dtype == "bool":
        return (condition & then) | (~condition & otherwise)
    return then if then is otherwise else None
