"""Passes over the control flow of per-thread code."""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import cache

from deg.backends.shader.instructions import SharedBarrier
from deg.backends.shader.options import ShaderOptions
from deg.compiler.ir import tile
from deg.compiler.ir.algebra import Rewriter, replace, select
from deg.compiler.ir.builder import Builder
from deg.compiler.ir.expr import Expr, const, node, walk
from deg.compiler.ir.tile import Body, Instruction, Kernel, Var, expressions, flatten, targets


def mark_uniform(kernel: Kernel) -> Kernel:
    """A browser allows a barrier only where it can see that all threads arrive, so control flow tells it."""
    definitions = {one.target: one.value for one in flatten(kernel.body) if isinstance(one, tile.Let)}

    @cache
    def varies(value: Expr) -> bool:
        if value.op == "var":
            return value.attr.mutable or (value in definitions and varies(definitions[value]))
        return value.op in ("thread", "words", "shared", "across") or any(map(varies, value.args))

    def waits(one: Instruction) -> bool:
        return isinstance(one, tile.Barrier) or (isinstance(one, tile.Let) and one.value.op == "across")

    def change(one: Instruction) -> list[Instruction]:
        if isinstance(one, tile.Block) and any(map(varies, one.operands)) and any(map(waits, flatten(one.body))):
            one = one.mapped(lambda value: node("uniform", value.dtype, (value,)) if varies(value) else value)
        return [one]

    return kernel.expanded(change)


def name_loop_bounds(kernel: Kernel) -> Kernel:
    """A shader's loop would work them out anew each time round."""

    def change(one: Instruction) -> list[Instruction]:
        if not isinstance(one, tile.For):
            return [one]
        code = Builder()
        code.add(dataclasses.replace(one, low=code.let("from", one.low), high=code.let("to", one.high)))
        return code.blocks[0]

    return kernel.expanded(change)


def nest_periods(kernel: Kernel) -> Kernel:
    """Makes two loops of one that ends in an `Every`. A driver would copy, at each step, all that a branch changes."""

    def change(one: Instruction) -> list[Instruction]:
        if not (isinstance(one, tile.For) and one.body and isinstance(last := one.body[-1], tile.Every)):
            return [one]
        code, stepping = Builder(), dataclasses.replace(one.stepping, trips=const(last.period // one.stepping.step))
        with code.loop("period", one.low, one.high, last.period) as first:
            code.add(tile.For(one.target, first, first + last.period, stepping, body=one.body[:-1]))
            code.blocks[-1] += last.body
        return code.blocks[0]

    return kernel.expanded(change)


def prefetch_loads(kernel: Kernel) -> Kernel:
    """Loads into registers before a loop, and fills them for the next iteration as soon as they are free."""
    labels = dict(kernel.labels)

    def change(one: Instruction) -> list[Instruction]:
        wanted = isinstance(one, tile.For) and one.stepping.prefetch is not tile.Prefetch.NONE
        return _prefetched(one, kernel, labels) if wanted and isinstance(one, tile.For) else [one]

    return dataclasses.replace(kernel.expanded(change), labels=labels) if ShaderOptions.of(kernel).prefetch else kernel


def next_or_last(loop: tile.For) -> Expr:
    """The counter of the next iteration, or of this one if it is the last."""
    following = loop.target + loop.stepping.step
    return select(following < loop.high, following, loop.target)


def _outside_inner_loops(body: Body) -> list[Expr]:
    inside = (
        _outside_inner_loops(one.body) if isinstance(one, tile.Block) and not isinstance(one, tile.For) else []
        for one in body
    )
    return [value for one, inner in zip(body, inside, strict=True) for value in (*one.operands, *inner)]


def _prefetched(loop: tile.For, kernel: Kernel, labels: dict[Expr, str]) -> list[Instruction]:
    counter, changing = loop.target, targets(loop.body)
    reached = walk(_outside_inner_loops(loop.body), lambda value: counter in value.free)
    # Integers are left where they are, since the addresses of the loads that matter are made from them.
    found = {
        one
        for one in reached
        if one.op == "words" and counter in one.free and (one.attr.dtype != "i32" or one.attr.packing)
    }
    loads = {
        load: node("var", load.dtype, (), Var(load.attr.name))
        for load in kernel.labels  # which has them in the order in which they were made
        if load in found and found.isdisjoint(walk(load.args))
        if not any(leaf in changing or (leaf.op == "var" and leaf.attr.mutable) for leaf in load.free)
    }
    rewriter = Rewriter(lambda value: value, lambda value: counter in value.free)
    rewriter.done.update(loads)
    body = dataclasses.replace(kernel, body=loop.body, labels={}).rewritten(rewriter).body
    labels.update({new: labels[old] for old, new in rewriter.done.items() if old in labels})

    def at(load: Expr, step: Expr, exists: Expr, memo: dict[Expr, Expr]) -> Expr:
        index, mask = (replace(arg, {counter: step}, memo) for arg in load.args)
        return node("words", load.dtype, (index, mask & exists), load.attr)

    following = counter + loop.stepping.step
    later = (
        (next_or_last(loop), const(True)) if ShaderOptions.of(kernel).rereads else (following, following < loop.high)
    )

    # An operand's registers are free once it is in workgroup memory. Other loads are copied out first.
    staged = not ShaderOptions.of(kernel).together and any(isinstance(one, SharedBarrier) for one in flatten(body))
    last_use = {leaf: place for place, one in enumerate(body) for value in expressions([one]) for leaf in value.free}
    before, head = Builder(), []
    refills: dict[int, list[Instruction]] = {}
    memos: tuple[dict[Expr, Expr], ...] = ({}, {})
    for load, current in loads.items():
        ahead = before.variable(f"next_{current.attr.name}", at(load, loop.low, loop.low < loop.high, memos[0]))
        head.append(tile.Let(current, ahead))
        refill = tile.Assign(ahead, at(load, *later, memos[1]))
        refills.setdefault(last_use[current] if staged else -1, []).append(refill)
    lines = [new for place, line in enumerate(body) for new in (line, *refills.get(place, []))]
    body = (*head, *_address_loads([*itertools.chain(*refills.values())]), *refills.get(-1, []), *lines)
    return [*_address_loads(before.blocks[0]), *before.blocks[0], dataclasses.replace(loop, body=body)]


def _address_loads(fills: Sequence[Instruction]) -> list[Instruction]:
    """The loads that these loads' addresses need. If they all come first, the waits for them overlap."""
    addresses = [arg for one in expressions(fills) if one.op == "words" for arg in one.args]
    return [tile.Evaluate(one) for one in walk(addresses) if one.op == "words"]
