"""Puts independent kernels in one dispatch, or lets their dispatches overlap, since each costs microseconds."""

import dataclasses
from collections.abc import Iterable, Sequence

from deg.compiler.ir.algebra import Rewriter
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.tile import GROUP, Admit, Await, If, Kernel
from deg.compiler.ir.verify import checked
from deg.compiler.schedules.parts.emit import Context, Emitter


def wait_if(code: Emitter, condition: Expr) -> None:
    """Where dispatches can overlap, the kernel then waits for the one before it only where this says so."""
    if code.context.target.overlaps_dispatches:
        code.add(Await(condition))


def admit_next(code: Emitter, condition: Expr | None = None) -> None:
    """Where dispatches can overlap, the next may begin from here on."""
    if code.context.target.overlaps_dispatches:
        code.add(Admit(condition or const(True)))


def bindings(kernels: Iterable[Kernel], context: Context) -> int:
    pieces = dict(context.program.variant.pieces)
    return sum(pieces.get(name, 1) for name in {buffer.name for kernel in kernels for buffer in kernel.buffers})


def independent(kernels: Sequence[Kernel], other: Kernel, context: Context) -> bool:
    """Whether `other` can share one dispatch with `kernels`."""
    clash = any(
        writes or other.tensors[one] for k in kernels for one, writes in k.tensors.items() if one in other.tensors
    )
    fits = not context.target.is_shader or bindings([*kernels, other], context) <= context.target.max_buffers
    return fits and not clash and other.threads == kernels[0].threads and len(kernels) < 4


def together(kernels: Iterable[Kernel], context: Context) -> list[Kernel]:
    """The same work in fewer dispatches."""
    runs: list[list[Kernel]] = []
    for kernel in kernels:
        if not any(kernel.tensors.values()):
            continue
        if runs and independent(runs[-1], kernel, context):
            runs[-1].append(kernel)
        else:
            runs.append([kernel])
    return [side_by_side(run) for run in runs]


def side_by_side(kernels: Sequence[Kernel]) -> Kernel:
    """Runs kernels of one workgroup size, each on its own groups."""
    if len(kernels) == 1:
        return kernels[0]
    assert len({one.begins_early for one in kernels}) == 1
    body, start = [], const(0)
    labels: dict[Expr, str] = {}
    for kernel in kernels:
        moved = kernel.rewritten(Rewriter.replacing({GROUP: GROUP - start}))
        mine = (start <= GROUP) & (const(True) if kernel is kernels[-1] else start + kernel.groups > GROUP)
        body.append(If(mine, body=moved.body))
        labels |= moved.labels
        start += kernel.groups
    counts = tuple(count for kernel in kernels for count in kernel.counts)
    notes = tuple(dict.fromkeys(note for kernel in kernels for note in kernel.notes))
    stages = min(kernel.stages for kernel in kernels)  # each has as many as fit in shared memory beside its own tile
    whole = dataclasses.replace(
        kernels[0], body=tuple(body), groups=start, labels=labels, counts=counts, stages=stages, notes=notes
    )
    return checked(whole, "side_by_side")
