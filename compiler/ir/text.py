"""Both IRs as text, for people. A value that is used twice is written once, as `%n`."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum

from deg.compiler.ir import host
from deg.compiler.ir.expr import BINDERS, Expr, const, walk
from deg.compiler.ir.program import Loop, Program, Statement, Tensor, expressions_of, stores_in
from deg.compiler.ir.tile import Axis, Block, Instruction, Kernel, Stepping, expressions


class _Names:
    def __init__(self, roots: list[Expr]) -> None:
        self.uses = Counter([*roots, *(arg for value in walk(roots) for arg in value.args)])
        self.names: dict[Expr, str] = {}
        self.pending: list[str] = []

    def line(self, text: str, indent: str) -> list[str]:
        """A line, after those that name its shared values."""
        lines, self.pending = [*self.pending, text], []
        return [indent + line for line in lines]

    def __call__(self, value: object) -> str:
        match value:
            case Expr():
                return self.names.get(value) or self.expression(value)
            case Tensor(name) | Axis(name) | Enum(name=name):
                return name
            case Stepping(step, _, prefetch):
                return f"step {step}, prefetch {prefetch.name.lower()}"
        return repr(value)

    def expression(self, value: Expr) -> str:
        if value.op == "var":
            axes = ", ".join(f"{axis.name}:{axis.size}" for axis in value.attr.axes)
            return self.names.setdefault(value, f"{value.attr.name}.{len(self.names)}" + f"<{axes}>" * bool(axes))
        if value.op in ("const", "index", "size", "scalar"):
            return str(host.name_of(value))
        head = value.dtype if value.op == "convert" else value.op
        about = [] if value.attr is None else list(value.attr) if value.op in BINDERS else [value.attr]
        text = f"{head}({', '.join(map(self, [*about, *value.args]))})"
        if value.args and self.uses[value] > 1:
            self.names[value] = f"%{len(self.names)}"
            self.pending.append(f"{self.names[value]} = {text}")
        return self.names.get(value, text)


def program_text(program: Program) -> str:
    say = _Names(expressions_of(stores_in(program.body)))

    def lines(body: Iterable[Statement], indent: str) -> Iterator[str]:
        for one in body:
            if isinstance(one, Loop):
                yield from say.line(f"for {say(one.index)} < {say(one.extent)}:", indent)
                yield from lines(one.body, indent + "  ")
                continue
            domain = ", ".join(f"{say(index)} < {say(extent)}" for index, extent in one.domain.items())
            store = f"{one.tensor.name}[{', '.join(map(say, one.subscripts))}] = {say(one.value)} for {domain or '()'}"
            yield from say.line(store if one.guard is const(True) else f"{store} if {say(one.guard)}", indent)

    return "\n".join([f"program {program.name}", *lines(program.body, "  ")])


def kernel_text(kernel: Kernel) -> str:
    say = _Names(expressions(kernel.body))

    def lines(body: Iterable[Instruction], indent: str) -> Iterator[str]:
        for one in body:
            fields = [say(getattr(one, field.name)) for field in dataclasses.fields(one) if field.name != "body"]
            yield from say.line(f"{type(one).__name__.lower()} {', '.join(fields)}".strip(), indent)
            yield from lines(one.body, indent + "  ") if isinstance(one, Block) else ()

    return "\n".join([f"kernel {kernel.name}, {kernel.threads} threads", *lines(kernel.body, "  ")])
