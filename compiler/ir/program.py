"""The index IR: what one variant of a kernel computes, with helpers and definitions inlined.

A Program is a list of stores and loops. A Store writes `value` to `tensor[subscripts]` for every point of its domain
at which `guard` holds. Expressions (see `expr`) are functions of the domain's indices.

A load of an argument sees the value that it had on entry. A load of scratch sees what was last stored, and no store
reads the scratch that it writes. Each update of a recurrence's state is a store to a scratch tensor of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from deg.compiler.dtypes import DTYPES, FLOATS
from deg.compiler.formats.packing import Packing
from deg.compiler.ir import algebra, reductions
from deg.compiler.ir.expr import BINDERS, Expr, const, index, node, size, walk

Domain = dict[Expr, Expr]
"""Indices, outermost first, each with the extent that it ranges over from 0."""

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Variant:
    """All that is compiled into a kernel. The sets hold names of parameters."""

    sizes: tuple[tuple[str, int], ...] = ()
    """The dimensions that are neither batch nor dynamic."""
    types: tuple[tuple[str, str], ...] = ()
    """Type variables and `dtype` parameters."""
    absent: frozenset[str] = frozenset()
    """Optional inputs that are not given, and optional outputs that are not wanted."""
    aliased: frozenset[str] = frozenset()
    """Outputs that are the very input that they reuse. The program then knows only the input's name."""
    strided: frozenset[str] = frozenset()
    """Tensors whose outer strides are run-time values. The others are dense."""
    int64: frozenset[str] = frozenset()
    """i32 tensors that are held as int64 (Triton only)."""
    even: frozenset[str] = frozenset()
    """Dynamic dimensions, among `Spec.alignable`, that are multiples of 8."""
    pieces: tuple[tuple[str, int], ...] = ()
    """Buffers that are too large for one binding, each with its count of bindings (shaders only)."""
    wide: bool = False
    """Whether offsets need 64 bits (Triton only)."""
    packed: tuple[tuple[str, Packing], ...] = ()
    """Inputs that are blocks of a format."""


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str
    shape: tuple[Expr, ...]
    role: str
    """in, out, inout, scratch or state."""
    strided: bool = False
    fill: Expr | None = None
    """What an absent input reads as."""
    within: tuple[str, Expr] | None = None
    """For a tensor that shares a buffer: that buffer's name, and the offset of its first element."""
    packing: Packing | None = None
    """For the stored rows of a packed tensor: how they hold values."""
    stored: Tensor | None = None
    """For the values of a packed tensor, which is what loads name: its stored rows."""

    @property
    def buffer(self) -> str:
        return self.within[0] if self.within else self.name

    @property
    def is_argument(self) -> bool:
        return self.role in ("in", "out", "inout")

    @property
    def grain(self) -> int:
        """A count of elements, 16 bytes at most, that divides the tensor's address and each of its outer strides."""
        return min(self.shape[-1].multiple, VECTOR_BYTES // DTYPES[self.dtype].size)

    def stride(self, axis: int, dtype: str = "i32") -> Expr:
        if self.strided and axis < len(self.shape) - 1:
            return algebra.convert(size(f"{self.name}.stride{axis}"), dtype) * self.grain
        return algebra.product(algebra.convert(extent, dtype) for extent in self.shape[axis + 1 :])

    def read(self, subscripts: Sequence[Expr]) -> Expr:
        """An element, in the type that it is computed in."""
        return algebra.widen(node("load", self.dtype, tuple(subscripts), self))


@dataclass(frozen=True, eq=False)
class Store:
    tensor: Tensor
    subscripts: tuple[Expr, ...]
    value: Expr
    """In the tensor's own type."""
    domain: Domain
    guard: Expr = field(default_factory=lambda: const(True))
    text: str = ""
    """The line of the spec, for comments."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value, self.guard, *self.subscripts)


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs its body for `index` from 0 up to `extent`, in order.

    It is *ragged* if the host cannot work out `extent`, which may then depend on tensors, on outer steps and on
    `rows`. Its stores are guarded by `running`, so more steps than a row's own do no harm. Rows need not keep in step:
    if two of them store to one element, either wins.
    """

    index: Expr
    extent: Expr
    body: tuple[Statement, ...]
    text: str = ""
    rows: Domain = field(default_factory=dict)
    """The indices of its stores that its ends depend on."""
    first: Expr = field(default_factory=lambda: const(0))
    """What the spec's own index is at step 0."""

    @property
    def is_ragged(self) -> bool:
        return not self.extent.host

    @property
    def running(self) -> Expr:
        return self.index < self.extent

    @property
    def offsets_row(self) -> Expr | None:
        """Its one row index, if each row's range starts where that of the row before ends."""
        if len(self.rows) != 1 or not self.first.free <= self.rows.keys():
            return None
        (row,) = self.rows
        return row if algebra.replace(self.first, {row: row + 1}) - self.first - self.extent is const(0) else None

    def longest(self, but: Container[Expr] = ()) -> Expr:
        """The most steps that any row takes. The indices in `but` stay free."""
        steps = self.extent
        for row, count in self.rows.items():
            if row in steps.free and row not in but:
                steps = reductions.reduction("max", row, const(0), count, steps)
        return steps


Statement = Store | Loop


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    variant: Variant
    tensors: dict[str, Tensor]
    """The arguments that are present, as they are stored: a u4 tensor is a u8 tensor of half the width."""
    body: tuple[Statement, ...]
    asserts: tuple[tuple[Expr, str], ...]
    """Conditions on sizes and scalars, with their text."""
    labels: dict[Expr, str]
    """The spec's names for expressions."""
    typical: dict[str, int]
    trusted: frozenset[Expr]
    """Loads of a reused input through an index tensor, which the caller promises stay in their own row."""
    text: str = ""
    unlikely: tuple[Expr, ...] = ()
    """Tests on scalars that seldom hold. The usual call gets code without them."""
    batch: str | None = None
    """The name of the dimension whose rows are promised the same bits in any batch."""
    distinct: frozenset[str] = frozenset()
    """Index tensors whose values that are in range all differ, as the caller promises."""

    def told_apart(self, subscript: Expr, domain: Domain) -> tuple[Expr, ...]:
        """The indices of `slot[b]`, where `slot` is distinct: each of their values has an element of its own."""
        load = subscript.args[0] if subscript.op == "convert" else subscript
        if load.op != "load" or load.attr.name not in self.distinct:
            return ()
        # Past its end a tensor reads as zeros, which are not distinct.
        axes = zip(load.args, load.attr.shape, strict=True)
        return load.args if all(domain.get(one) is extent for one, extent in axes) else ()

    def rows_in(self, domain: Domain) -> frozenset[Expr]:
        """The indices that run over the batch."""
        uses = {one: (leaf.attr[0] for leaf in walk([extent]) if leaf.op == "size") for one, extent in domain.items()}
        return frozenset(one for one, names in uses.items() if self.batch in names)

    @cached_property
    def roundings(self) -> dict[Expr, Expr]:
        """Where floats that the host knows decide a whole number, each with the scalar that a kernel takes for it.

        `i32(N * p)` can differ by one between f64 and a device's f32, and a shape must mean what the body does.
        """
        stores = list(stores_in(self.body))
        parts = list(walk(expressions_of(stores)))
        tensors = [
            *self.tensors.values(),
            *(one.tensor for one in stores),
            *(one.attr for one in parts if one.op == "load"),
        ]
        extents = [extent for one in tensors for extent in one.shape]
        extents += [extent for store in stores for extent in store.domain.values()]
        extents += [end for one in parts if one.op in BINDERS for end in one.args[:2] if end.host]
        found = [one for one in parts if one.op == "convert" and one.host] + list(walk(extents))
        found = [
            one for one in dict.fromkeys(found) if one.dtype not in FLOATS and one.args and one.args[0].dtype in FLOATS
        ]
        return {one: node("scalar", one.dtype, (), f"rounded.{place}") for place, one in enumerate(found)}


def stores_in(body: Iterable[Statement]) -> Iterator[Store]:
    for statement in body:
        if isinstance(statement, Loop):
            yield from stores_in(statement.body)
        else:
            yield statement


def loops_in(body: Iterable[Statement]) -> Iterator[Loop]:
    for statement in body:
        if isinstance(statement, Loop):
            yield statement
            yield from loops_in(statement.body)


def expressions_of(stores: Iterable[Store]) -> list[Expr]:
    return [part for store in stores for part in store.expressions]


def map_store(store: Store, change: Callable[[Expr], Expr]) -> Store:
    value, guard, *subscripts = [change(part) for part in store.expressions]
    return Store(store.tensor, tuple(subscripts), value, store.domain, guard, store.text)


def map_body(body: Iterable[Statement], change: Callable[[Expr], Expr]) -> tuple[Statement, ...]:
    return tuple(
        replace(one, extent=change(one.extent), first=change(one.first), body=map_body(one.body, change))
        if isinstance(one, Loop)
        else map_store(one, change)
        for one in body
    )


def loads_in(roots: Iterable[Expr]) -> list[Expr]:
    return [found for found in walk(roots) if found.op == "load"]


def tensors_read(stores: Iterable[Store]) -> set[Tensor]:
    return {load.attr for load in loads_in(expressions_of(stores))}


def whole_domain(tensor: Tensor) -> Domain:
    return {index(f"i.{axis}"): extent for axis, extent in enumerate(tensor.shape)}


def copy_store(source: Tensor, target: Tensor) -> Store:
    domain = whole_domain(target)
    value = node("load", source.dtype, tuple(domain), source)
    return Store(target, tuple(domain), value, domain, text=f"{target.name} = {source.name}")
