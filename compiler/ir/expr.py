"""Expressions, shared by the index IR, the tile IR and the per-thread code.

An expression is an immutable node of a DAG. Equal nodes are one object, so `is` compares them and common
subexpressions are shared from the start. Build them with `algebra` or with the operators here, which simplify.

Besides the elementwise operations of `operations`, `op` is one of:

    const     attr: the value
    size      attr: (name, a number that divides it). A run-time dimension, stride or offset; never negative.
    scalar    attr: the name of a scalar argument
    convert   args: the value, to `dtype`
    bitcast   args: an i32, whose low bits are a value of `dtype`; or a float, whose bits are the low ones of this i32
    lookup    attr: a Table; args: the index. Out of range it is 0.

  in the index IR (`program`):
    index     attr: its name
    load      attr: the Tensor; args: the subscripts
    reduce    attr: (sum, max, min or a kind in `ordering`; the index); args: low, high, body
    terms     args: the parts of a term of a reduction that puts them in order (`ordering`)
    segment   attr: ("attend", the index); args: low, high, score, value
    attend    attr: "value" or "lse"; args: log2 of the base, then the segments

  in the tile IR (`tile`):
    group     the number of this workgroup
    lane      attr: an Axis. Counts along it.
    var       attr: a Var
    fetch     attr: the Tensor; args: offset, mask
    tma       attr: a matrix; args: the first row and column of a block of it, and the lanes along each
    between   args: first, a lane, low, high. Whether `first + lane` is in that range. attr: if registers are scarce
    decoded   args: a packed tensor's value in a product, where a backend may round it as it likes
    opaque    args: an integer, which later code computes from anew, so that nothing made of it was held until now
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias

from deg.compiler.dtypes import FLOATS
from deg.compiler.ir.facts import integer_facts

BINDERS = ("reduce", "segment")
NOTHING: frozenset[Expr] = frozenset()

Operand: TypeAlias = "Expr | int | float"


class Expr:
    __slots__ = ("__weakref__", "args", "attr", "dtype", "free", "heavy", "high", "host", "low", "multiple", "op")
    __match_args__ = ("op", "args")

    op: str
    dtype: str
    args: tuple[Expr, ...]
    attr: Any
    free: frozenset[Expr]
    """The indices, lanes and variables on which the value depends."""
    heavy: bool
    """Whether it holds a reduction or an attend."""
    host: bool
    """Whether it depends on sizes and scalars alone."""
    low: int
    high: int
    """Inclusive bounds of an integer."""
    multiple: int
    """A power of two that divides an integer."""

    apply: ClassVar[Callable[..., Expr]]
    """What the operators call. It is `algebra.apply`, whose rules are themselves written with the operators."""

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.dtype, self.args, self.attr)

    def __repr__(self, depth: int = 6) -> str:
        """Only the top, since shared parts would be written over and over. `text` prints the whole."""
        if self.op in ("const", "scalar", "index"):
            return str(self.attr)
        name = getattr(self.attr, "name", None) or (self.attr[0] if self.op == "size" else self.op)
        operands = ", ".join(arg.__repr__(depth - 1) for arg in self.args) if depth else "..."
        return f"{name}({operands})" if self.args else name

    def __add__(self, other: Operand) -> Expr:
        return self.apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return self.apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return self.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return self.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return self.apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return self.apply("mul", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return self.apply("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return self.apply("mod", self, other)

    def __neg__(self) -> Expr:
        return self.apply("neg", self)

    def __and__(self, other: Operand) -> Expr:
        return self.apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return self.apply("or", self, other)

    def __invert__(self) -> Expr:
        return self.apply("not", self)

    def __lt__(self, other: Operand) -> Expr:
        return self.apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return self.apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return self.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return self.apply("le", other, self)


class _Entry(weakref.ref[Expr]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


# WeakValueDictionary does the same, but its methods took a tenth of a whole build.
_interned: dict[tuple[Any, ...], _Entry] = {}
_lock = threading.RLock()


def _forget(entry: _Entry, table: dict[tuple[Any, ...], _Entry] = _interned, lock: Any = _lock) -> None:
    with lock:
        if table.get(entry.key) is entry:
            del table[entry.key]


def node(op: str, dtype: str, args: tuple[Expr, ...] = (), attr: Any = None) -> Expr:
    """The one node with these parts, as given: nothing is simplified."""
    key = (op, dtype, args, attr.hex() if type(attr) is float else attr)  # as text, -0.0 differs from 0.0
    if (entry := _interned.get(key)) and (known := entry()) is not None:
        return known
    new = Expr()
    new.op, new.dtype, new.args, new.attr = op, dtype, args, attr
    free, heavy = NOTHING, op in BINDERS
    for arg in args:
        heavy = heavy or arg.heavy
        if not arg.free <= free:
            free = free | arg.free if free else arg.free
    if op in BINDERS:
        free = free - {attr[1]} | args[0].free | args[1].free
    elif op in ("index", "lane", "thread"):
        free = frozenset([new])
    elif op == "spread":
        free = free - {attr.axis.lane}
    elif op == "var":
        free = frozenset([new, *(axis.lane for axis in attr.axes)])
    new.free, new.heavy = free, heavy
    new.host = not (free or heavy or op in ("load", "fetch", "group", "bitcast")) and all(arg.host for arg in args)
    new.low, new.high, new.multiple = integer_facts(new)
    mine = _Entry(new, _forget)
    mine.key = key
    with _lock:
        if (known := _interned.setdefault(key, mine)()) is None:
            _interned[key] = mine
    return new if known is None else known


def const(value: float, dtype: str | None = None) -> Expr:
    return _integer(value) if type(value) is int and dtype is None else _constant(value, dtype)


@lru_cache(4096)
def _integer(value: int) -> Expr:
    return _constant(value, "i32")


def _constant(value: float, dtype: str | None) -> Expr:
    dtype = dtype or ("bool" if isinstance(value, bool) else "i32" if isinstance(value, int) else "f32")
    if dtype == "i32":
        return node("const", dtype, (), (int(value) + 2**31) % 2**32 - 2**31)
    kind = bool if dtype == "bool" else float if dtype in FLOATS else int
    return node("const", dtype, (), kind(value))


def size(name: str, multiple: int = 1) -> Expr:
    return node("size", "i32", (), (name, multiple))


def index(name: str) -> Expr:
    return node("index", "i32", (), name)


def fresh_index(name: str, taken: Iterable[Expr]) -> Expr:
    """An index called `name`, with as many primes as set it apart from those `taken`."""
    names = {other.attr for other in taken if other.op == "index"}
    while name in names:
        name += "'"
    return index(name)


def static(value: Expr) -> Any:
    """The value of a constant, or None."""
    return value.attr if value.op == "const" else None


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each node once, parents first and from the left. It goes below a node only if `enter` says so."""
    seen: set[Expr] = set()
    stack = list(roots)[::-1]
    while stack:
        current = stack.pop()
        if current not in seen:
            seen.add(current)
            yield current
            if enter(current):
                stack.extend(reversed(current.args))


_limits: list[int] = []


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Lifts Python's recursion limit, since a chain of definitions makes an expression as deep as the spec is long."""
    with _lock:
        _limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(1_000_000)
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_limits.pop())
