"""Writes tile IR."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from deg.compiler.ir import host, tile
from deg.compiler.ir.algebra import ceil_div, lift, maximum, minimum
from deg.compiler.ir.expr import Expr, Operand, const, node
from deg.compiler.ir.facts import LARGEST_SIZE, UNKNOWN, power_of_two_in
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, Instruction, Var, axes_of


class Builder:
    def __init__(self, chains: int = 0) -> None:
        self.blocks: list[list[Instruction]] = [[]]
        self.labels: dict[Expr, str] = {}
        self.chains = chains
        """For each `Reduce`."""

    def add(self, instruction: Instruction) -> None:
        self.blocks[-1].append(instruction)

    def named(self, name: str, value: Expr) -> Expr:
        self.labels.setdefault(value, name)
        return value

    def let(self, name: str, value: Expr, *, below: int | None = None) -> Expr:
        """Freezes a value. `below` vouches that it lies from 0 up to that."""
        if value.op == "const" or (value.op == "var" and not value.attr.mutable):
            return value
        low, high = (value.low, value.high) if below is None else (max(value.low, 0), min(value.high, below - 1))
        target = node("var", value.dtype, (), Var(name, axes_of(value), (low, high, value.multiple)))
        self.add(tile.Let(target, value))
        return target

    def variable(self, name: str, value: Expr, axes: Iterable[Axis] = ()) -> Expr:
        target = node("var", value.dtype, (), Var(name, axes_of(value, *(axis.lane for axis in axes)), mutable=True))
        self.add(tile.Let(target, value))
        return target

    def set(self, target: Expr, value: Expr) -> None:
        self.add(tile.Assign(target, value))

    def reduce(self, name: str, reducer: Reducer, value: Expr, axes: Iterable[Axis] | None = None) -> Expr:
        """Along these axes, or else along all."""
        for axis in reversed(axes_of(value) if axes is None else list(axes)):
            rest = tuple(other for other in axes_of(value) if other is not axis)
            facts = UNKNOWN if reducer is Reducer.SUM else (value.low, value.high, value.multiple)
            target = node("var", value.dtype, (), Var(name, rest, facts))
            self.add(tile.Reduce(target, value, reducer, axis, self.chains))
            value = target
        return value

    def sum_in_turn(self, name: str, value: Expr) -> Expr:
        """Along its first axis."""
        first, *rest = axes_of(value)
        target = node("var", value.dtype, (), Var(name, tuple(rest)))
        self.add(tile.Reduce(target, value, Reducer.SUM, first, in_turn=True))
        return target

    @contextmanager
    def block(self, head: tile.Block) -> Iterator[None]:
        """What is added meanwhile becomes the body of `head`."""
        self.blocks.append([])
        yield
        body = tuple(self.blocks.pop())
        if isinstance(head, tile.If) and head.condition is const(True):
            self.blocks[-1] += body
        elif const(False) not in head.operands:
            self.add(dataclasses.replace(head, body=body))

    @contextmanager
    def loop(
        self, name: str, low: Operand, high: Operand, step: int = 1, span: Expr | None = None,
        prefetch: tile.Prefetch = tile.Prefetch.NONE,
    ) -> Iterator[Expr]:  # fmt: skip
        """`span` is the host's estimate of `high - low`, where that depends on the data."""
        low, high = lift(low), lift(high)
        if low.op == high.op == "const" and 0 < high.attr - low.attr <= step:
            yield low
            return
        proved = min(high.high - low.low, LARGEST_SIZE)
        span = high - low if host.is_host(high - low) else minimum(span or const(step), max(proved, 0))
        facts = (low.low, min(high.high, LARGEST_SIZE) - 1, min(low.multiple, power_of_two_in(step)))
        counter = node("var", "i32", (), Var(name, (), facts))
        with self.block(tile.For(counter, low, high, tile.Stepping(step, ceil_div(maximum(span, 0), step), prefetch))):
            yield counter
