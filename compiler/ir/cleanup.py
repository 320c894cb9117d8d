"""Passes over the tile IR that are right for any kernel."""

import dataclasses

from deg.compiler.ir import tile
from deg.compiler.ir.algebra import Rewriter
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.tile import Body, Instruction, Kernel, axes_of, expressions, flatten, targets


def hoist_invariant_loads(kernel: Kernel) -> Kernel:
    """Reads before a loop what all its iterations read, but for a `Dot`'s matrices, which may be too large to hold."""

    def change(loop: Instruction) -> list[Instruction]:
        if not isinstance(loop, tile.For):
            return [loop]
        changing = targets([loop])
        matrices = set(walk(expressions(one for one in flatten(loop.body) if isinstance(one, tile.Dot | tile.Stage))))
        fetches = [one for one in walk(expressions(loop.body)) if one.op == "fetch" and one.free.isdisjoint(changing)]
        return [*(tile.Evaluate(one) for one in fetches if one not in matrices or not axes_of(one)), loop]

    return kernel.expanded(change)


def drop_dead_code(kernel: Kernel) -> Kernel:
    """Keeps what some write depends on."""
    sources: dict[Expr, list[Expr]] = {}
    pending: list[Expr] = []
    writes = tile.Write | tile.WriteBlock | tile.Await | tile.Admit

    def collect(body: Body, control: list[Expr]) -> None:
        for one in body:
            if isinstance(one, tile.Block):
                collect(one.body, control + one.operands)
            elif isinstance(one, tile.Defining | writes):
                (sources.setdefault(one.target, []) if isinstance(one, tile.Defining) else pending).extend(
                    one.operands + control
                )

    def kept(one: Instruction) -> list[Instruction]:
        match one:
            case tile.Block(body=body):
                return [one] * any(isinstance(inner, tile.Defining | writes | tile.Block) for inner in body)
            case tile.Defining(value) | tile.Evaluate(value) | tile.Stage(value):
                return [one] * (value in live)
        return [one]

    collect(kernel.body, [])
    live: set[Expr] = set()
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += sources.get(value, value.args)
    return kernel.expanded(kept) if live else dataclasses.replace(kernel, body=())


def expand_range_tests(kernel: Kernel) -> Kernel:
    """Writes each `between` as two comparisons."""

    def change(value: Expr) -> Expr:
        if value.op != "between":
            return value
        first, lane, low, high = value.args
        return (first + lane >= low) & (first + lane < high)

    wanted = any(one.op == "between" for one in walk(expressions(kernel.body)))
    return kernel.rewritten(Rewriter(change)) if wanted else kernel
