"""A checked kernel: its signature, its cases, and the syntax from which each variant is elaborated."""

import ast
from dataclasses import dataclass, field
from typing import Any

from deg.compiler.formats.format import Format
from deg.compiler.front.source import Source
from deg.compiler.front.values import Scope
from deg.compiler.ir.expr import Expr


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    kind: str
    """in, out or inout for a tensor; else scalar or dtype."""
    type: str
    """A fixed type, a type variable, or the name of a `dtype` parameter."""
    syntax: ast.arg
    keyword_only: bool = False
    shape: tuple[Expr, ...] = ()
    """In terms of dimensions and scalars. A u4 tensor's counts its values, not its bytes."""
    shape_text: tuple[str, ...] = ()
    leading: bool = False
    """Whether the first axis stands for any number of axes, as in `T[*R, C]`."""
    optional: bool = False
    default: Expr | None = None
    """A scalar's default, or what an absent input reads as."""
    default_text: str = ""
    """For a `dtype` parameter, this is its default type."""
    reuses: str | None = None

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("in", "out", "inout")

    @property
    def is_written(self) -> bool:
        return self.kind in ("out", "inout")


@dataclass(frozen=True, eq=False)
class Case:
    """Concrete arguments. A `@case` that leaves types open has become three of these."""

    sizes: dict[str, int]
    """Every dimension."""
    types: dict[str, str]
    """Every type variable and `dtype` parameter."""
    scalars: dict[str, Any]
    """Those that the case names."""
    tensors: dict[str, Any]
    """The values, as nested lists, of the tensors that the case names."""
    tolerance: float | None = None
    formats: dict[str, Format] = field(default_factory=dict)
    """The inputs that are packed."""


@dataclass(frozen=True, eq=False)
class Spec:
    name: str
    doc: str
    parameters: dict[str, Parameter]
    dimensions: tuple[str, ...]
    type_variables: tuple[str, ...]
    batch: str | None
    dynamic: tuple[str, ...]
    typical: dict[str, int]
    source: Source
    syntax: ast.FunctionDef
    shared: Scope
    """The builtins, and the file's helpers and constants."""
    cases: tuple[Case, ...] = ()
    alignable: frozenset[str] = field(default_factory=frozenset)
    """Dynamic dimensions worth a variant of their own when they are multiples of 8, which allows wide accesses."""
    distinct: dict[str, Expr] = field(default_factory=dict)
    """The index tensors whose values must all differ, each with the end of the range in which they count."""

    @property
    def run_time(self) -> tuple[str, ...]:
        """The dimensions that are not compiled in."""
        return (self.batch, *self.dynamic) if self.batch else self.dynamic

    def has_fixed_type(self, tensor: Parameter) -> bool:
        """Whether no call can choose it. A `dtype` parameter may have a type's name."""
        chosen = self.parameters.get(tensor.type)
        return tensor.type not in self.type_variables and not (chosen and chosen.kind == "dtype")

    @property
    def text(self) -> str:
        return "\n".join(self.source.lines[self.syntax.lineno - 1 : self.syntax.end_lineno])
