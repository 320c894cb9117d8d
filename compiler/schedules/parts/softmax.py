"""The fold of attention: the running state of an online softmax, how it takes in keys, and how two are merged."""

from __future__ import annotations

import math
from dataclasses import dataclass

from deg.compiler.ir.algebra import apply, convert, maximum, select
from deg.compiler.ir.builder import Builder
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, Dot, Rarely, axes_of
from deg.compiler.schedules.tiles import AttendTile

ABSENT = -math.inf


@dataclass(frozen=True)
class State:
    top: Expr
    """The highest score so far, or one within the tile's slack of it."""
    mass: Expr
    """The sum of the weights, each relative to `top`."""
    total: Expr
    """The weighted sum of the values."""

    @staticmethod
    def empty(code: Builder, prefix: str, rows: Axis, columns: Axis) -> State:
        return EMPTY.held(code, prefix, rows, columns)

    def held(self, code: Builder, prefix: str, rows: Axis, columns: Axis, keys: Axis | None = None) -> State:
        """Variables that start with these values. With `keys`, the mass is kept apart for each of its lanes."""
        return State(
            code.variable(f"{prefix}top", self.top, [rows]),
            code.variable(f"{prefix}mass", self.mass, [rows, keys] if keys else [rows]),
            code.variable(f"{prefix}total", self.total, [rows, columns]),
        )

    def summed(self, code: Builder, keys: Axis) -> State:
        """With one mass for each row."""
        apart = keys in axes_of(self.mass)
        return State(self.top, code.reduce("mass", Reducer.SUM, self.mass, [keys]), self.total) if apart else self

    def close(self, code: Builder, closing: Expr, merged: State, keys: Axis, log2_base: Expr) -> None:
        """Moves some rows' states into `merged`. The next block's decay of 0 clears their mass and total."""
        whole = self.summed(code, keys)
        merged.merge(code, State(select(closing, whole.top, ABSENT), whole.mass, whole.total), log2_base)
        code.set(self.top, select(closing, ABSENT, self.top))

    def absorb(self, code: Builder, score: Expr, values: Expr, tile: AttendTile, log2_base: Expr, dtype: str) -> None:
        """Takes in a block of keys. A `mass` that has the keys' axis is left for the caller to sum along it."""
        keys, top = tile.keys, self.top
        if tile.slack:
            self.keep_up(code, score, tile, log2_base)
        else:
            top = code.let("new_top", maximum(top, code.reduce("block_top", Reducer.MAX, score, [keys])))
        base = code.let("base", finite(top))
        decay = const(1.0) if tile.slack else code.let("decay", weight(self.top, base, log2_base))
        weights = code.let("weights", weight(score, base, log2_base))
        more = weights if keys in axes_of(self.mass) else code.reduce("block_mass", Reducer.SUM, weights, [keys])
        code.set(self.mass, apply("fma", self.mass, decay, more))
        if not tile.slack:
            code.set(self.top, top)
        code.add(Dot(self.total, convert(weights, dtype if tile.round_weights else "f32"), values, decay, keys))

    def keep_up(self, code: Builder, score: Expr, tile: AttendTile, log2_base: Expr) -> None:
        """Moves `top` only in the rows where a weight would outgrow the slack. The others are multiplied by 1."""
        slack = tile.slack / log2_base.attr if log2_base.op == "const" and log2_base.attr else 0.0
        limit = code.let("limit", self.top + slack)
        with code.block(Rarely(score, limit)):
            highest = code.reduce("block_top", Reducer.MAX, score, [tile.keys])
            top = code.let("new_top", select(highest > limit, highest, self.top))
            decay = code.let("decay", weight(self.top, finite(top), log2_base))
            code.set(self.mass, self.mass * decay)
            code.set(self.total, self.total * decay)
            code.set(self.top, top)

    def merge(self, code: Builder, other: State, log2_base: Expr) -> None:
        """Merging an empty state changes no bit, so it does not matter how many of them a schedule meets."""
        top = code.let("merged_top", maximum(self.top, other.top))
        mine, theirs = (code.let("share", weight(one.top, finite(top), log2_base)) for one in (self, other))
        code.set(self.mass, apply("fma", self.mass, mine, other.mass * theirs))
        code.set(self.total, apply("fma", self.total, mine, other.total * theirs))
        code.set(self.top, top)


EMPTY = State(const(ABSENT), const(0.0), const(0.0))


def finite(top: Expr) -> Expr:
    """Something safe to subtract while a row has seen no score."""
    return select(top > ABSENT, top, 0)


def weight(score: Expr, top: Expr, log2_base: Expr) -> Expr:
    # Subtracting before scaling keeps large scores exact.
    return apply("exp2", (score - top) * log2_base)
