"""`deg-compile --explain`: a launch plan in words, and what would make it faster."""

from collections.abc import Iterable, Iterator

from deg.backends.listing import Text, spell
from deg.commands.variants import label
from deg.compiler import advice, invariance
from deg.compiler.front.spec import Spec
from deg.compiler.ir import host
from deg.compiler.ir.expr import Expr
from deg.compiler.ir.plan import Branch, Plan, Repeat, Step
from deg.compiler.ir.text import kernel_text, program_text
from deg.compiler.ir.tile import Comment, Kernel, flatten
from deg.compiler.spec_lines import SpecLines

_INFIX = {"add": " + ", "sub": " - ", "mul": " * ", "lt": " < ", "le": " <= ", "eq": " == ", "and": " & ", "or": " | "}
_INFIX |= {"floordiv": " // ", "quot": " // ", "mod": " % ", "rem": " % "}


def explanation(spec: Spec, plan: Plan, where: str, with_ir: bool = False) -> str:
    """`where` names the backend and the device."""
    findings = advice.findings(spec, plan)
    notes = [note for note in plan.notes if not any(note.startswith(one.problem) for one in findings)]
    lines = [f"invariance: {invariance.verdict(plan.program)}", *(f"note: {one}" for one in notes + _hints(spec, plan))]
    for name, tensor in plan.scratch.items():
        lines.append(f"scratch {name}: {tensor.dtype}[{', '.join(map(_formula, tensor.shape))}]")
    lines += _steps(plan.steps, SpecLines(spec, plan.program.labels)) if plan.steps else ["nothing to run"]
    for one in findings:
        first, *rest = str(spec.source.error(one.syntax, one.problem, f"  {one.mend}")).split("\n")
        lines += [f"slow: {first}", *rest]
    lines += ["no line of the spec is known to keep it from a faster schedule"] * (not findings)
    if with_ir:
        lines += "\n".join([program_text(plan.program), *map(kernel_text, plan.kernels)]).splitlines()
    title = " ".join(filter(None, [plan.program.name, label(plan.program.variant), f"for {where}"]))
    return "\n".join([title, *_indented(lines)])


def _hints(spec: Spec, plan: Plan) -> list[str]:
    if spec.batch and not spec.typical and any(kernel.schedule == "contract" for kernel in plan.kernels):
        return [
            f"its products are ordered for many rows; for 16 or fewer, add `typical={{{spec.batch}: 4}}` to `@kernel`"
        ]
    return []


def _steps(steps: Iterable[Step], lines: SpecLines) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Branch):
            for place, (guard, chosen) in enumerate(step.choices, 1):
                yield "else:" if place == len(step.choices) else f"{'if' if place == 1 else 'elif'} {_formula(guard)}:"
                yield from _indented(_steps(chosen, lines))
        elif isinstance(step, Repeat):
            yield f"repeat {_formula(step.count)} times:"
            yield from _indented(_steps(step.steps, lines))
        else:
            written = ", ".join(buffer.name for buffer in step.buffers if buffer.writable)
            yield f"pass {step.name}: the {step.schedule} schedule, writing {written}{_origin(step, lines)}"
            yield from _indented([f"workgroups: {_formula(step.groups)}", *step.notes])


def _origin(kernel: Kernel, lines: SpecLines) -> str:
    """The lines of the spec that a pass carries out."""
    texts = (text for one in flatten(kernel.body) if isinstance(one, Comment) for text in one.text.split("; "))
    numbers = sorted({line.lineno for text in texts if (line := lines.statement(text))})
    return f", for line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}" * bool(numbers)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _formula(value: Expr) -> str:
    def text(tree: object) -> Text:
        if not isinstance(tree, list):
            return Text(str(tree))
        op, operands = tree[0], [text(one) for one in tree[1:]]
        return spell(_INFIX[op], operands) if op in _INFIX else Text(f"{op}({', '.join(one.code for one in operands)})")

    return text(host.tree(value)).code
