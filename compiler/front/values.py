"""What the names of a spec can stand for, and the scope that holds them."""

from __future__ import annotations

import ast
import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from deg.compiler.dtypes import NAMED_TYPES
from deg.compiler.front.functions import BUILTINS
from deg.compiler.ir.expr import Expr, const


@dataclass(frozen=True)
class Type:
    name: str


@dataclass(frozen=True)
class Builtin:
    name: str


@dataclass(frozen=True)
class Large:
    """An integer that is written out and too large for i32. What it meets decides which of these it is."""

    real: Expr
    """Its value, among floats."""
    bits: Expr | None
    """Its bit pattern, among integers. None from 2**32 up."""
    literal: ast.expr = field(compare=False)

    def map(self, change: Callable[[Expr], Expr]) -> Large:
        return Large(change(self.real), self.bits and change(self.bits), self.literal)


Number = Expr | Large


@dataclass(frozen=True, eq=False)
class Indexed:
    """What takes subscripts: a tensor, a state, a definition or a row of one."""

    extents: tuple[Expr | None, ...]
    read: Callable[[Sequence[Expr]], Number] | None
    """None for an `out`."""


@dataclass(frozen=True, eq=False)
class Helper:
    syntax: ast.FunctionDef
    scope: Scope


@dataclass(frozen=True)
class Bare:
    """What the name of an index stands for. `h // G` is also that index when G is 1, but it is not bare."""

    index: Expr


Value = Number | Type | Builtin | Indexed | Helper
Scope = ChainMap[str, Value | Bare]


def kind_of(value: Value) -> str:
    """For messages."""
    kinds = {Type: "a type", Builtin: "a function", Helper: "a function", Indexed: "a tensor"}
    return kinds.get(type(value), "a number")


def builtin_scope() -> Scope:
    names: dict[str, Value | Bare] = {name: Builtin(name) for name in BUILTINS}
    return ChainMap({}, names | {name: Type(name) for name in NAMED_TYPES} | {"inf": const(math.inf)})


def bare_index(syntax: ast.expr, scope: Scope) -> Expr | None:
    found = scope.get(syntax.id) if isinstance(syntax, ast.Name) else None
    return found.index if isinstance(found, Bare) else None
