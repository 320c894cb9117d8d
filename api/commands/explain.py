"""`deg-compile --explain`: a launch plan in words."""

from collections.abc import Iterable, Iterator

from deg.backends.listing import Text, spell
from deg.commands.variants import label
from deg.compiler import invariance
from deg.compiler.ir import host
from deg.compiler.ir.expr import Expr
from deg.compiler.ir.plan import Branch, Plan, Repeat, Step
from deg.compiler.ir.text import kernel_text, program_text

_INFIX = {"add": " + ", "sub": " - ", "mul": " * ", "lt": " < ", "le": " <= ", "eq": " == ", "and": " & ", "or": " | "}
_INFIX |= {"floordiv": " // ", "quot": " // ", "mod": " % ", "rem": " % "}


def explanation(plan: Plan, backend: str, with_ir: bool = False) -> str:
    lines = [f"invariance: {invariance.verdict(plan.program)}", *(f"note: {note}" for note in plan.notes)]
    for name, tensor in plan.scratch.items():
        lines.append(f"scratch {name}: {tensor.dtype}[{', '.join(map(_formula, tensor.shape))}]")
    lines += _steps(plan.steps) if plan.steps else ["nothing to run"]
    if with_ir:
        lines += "\n".join([program_text(plan.program), *map(kernel_text, plan.kernels)]).splitlines()
    title = " ".join(filter(None, [plan.program.name, label(plan.program.variant), f"for {backend}"]))
    return "\n".join([title, *_indented(lines)])


def _steps(steps: Iterable[Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Branch):
            for place, (guard, chosen) in enumerate(step.choices, 1):
                yield "else:" if place == len(step.choices) else f"{'if' if place == 1 else 'elif'} {_formula(guard)}:"
                yield from _indented(_steps(chosen))
        elif isinstance(step, Repeat):
            yield f"repeat {_formula(step.count)} times:"
            yield from _indented(_steps(step.steps))
        else:
            written = ", ".join(buffer.name for buffer in step.buffers if buffer.writable)
            yield f"pass {step.name}: the {step.schedule} schedule, writing {written}"
            yield from _indented([f"workgroups: {_formula(step.groups)}", *step.notes])


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _formula(value: Expr) -> str:
    def text(tree: object) -> Text:
        if not isinstance(tree, list):
            return Text(str(tree))
        op, operands = tree[0], [text(one) for one in tree[1:]]
        return spell(_INFIX[op], operands) if op in _INFIX else Text(f"{op}({', '.join(one.code for one in operands)})")

    return text(host.tree(value)).code
