"""Takes the wait for memory out of a recurrence's steps on Triton.

Triton's own pipeline goes through shared memory, which measured slower for the short vectors of a step, and leaves
out loads of under 4 bytes a thread. Here each load is issued a step early, into registers. A 16-bit vector is loaded
two steps early and widened one step early, so that Triton spreads it over the threads as f32, with wide reads.
"""

import dataclasses

from deg.compiler.dtypes import HALVES
from deg.compiler.ir.algebra import convert, minimum
from deg.compiler.ir.expr import Expr, node, replace, walk
from deg.compiler.ir.tile import Axis, Builder, Instruction, Kernel, axes_of, expressions, flatten, substitute

_HINTED = 3  # steps


def load_early(kernel: Kernel, hints: bool) -> Kernel:
    """With `hints`, an instruction `hint` (args: an offset; attr: the Tensor) warms the cache from further ahead."""
    for place, loop in reversed(list(enumerate(kernel.body))):
        if kernel.schedule == "scan" and loop.kind == "for" and loop.target and loop.attr.prefetch:
            kernel = _rotate(kernel, place, loop.target, hints)
    return kernel


def _rotate(kernel: Kernel, place: int, counter: Expr, hints: bool) -> Kernel:
    loop = kernel.body[place]
    inner = {one.target for one in flatten(loop.body)}
    low, high = loop.args

    def at(fetch: Expr, step: Expr) -> Expr:
        if kernel.options.get("reads_last_again") and counter in step.free:  # which takes fewer instructions
            return replace(fetch, {counter: minimum(step, high - 1)})
        offset, mask = (replace(arg, {counter: step}) for arg in fetch.args)
        return node("fetch", fetch.dtype, (offset, mask & (step < high)), fetch.attr)

    before, head, current = Builder(), Builder(), {}
    for fetch in walk(expressions(loop.body), lambda one: one.op != "fetch"):
        if fetch.op != "fetch" or counter not in fetch.free or not fetch.free.isdisjoint(inner):
            continue
        name, axes = fetch.attr.name, axes_of(fetch)
        lead = 2 if axes and fetch.dtype in HALVES else 1
        raw = before.variable(f"next_{name}", at(fetch, low + (lead - 1)), axes)
        if lead == 2:
            wide = before.variable(f"ready_{name}", convert(at(fetch, low), "f32"), axes)
            current[convert(fetch, "f32")] = now = head.let(name, wide)
            current[fetch] = convert(now, fetch.dtype)
            head.set(wide, convert(raw, "f32"))
        else:
            current[fetch] = head.let(name, raw)
        head.set(raw, at(fetch, counter + lead))
        if hints:
            ahead = at(fetch, minimum(counter + kernel.options.get("hinted", _HINTED), high - 1)).args[0]
            head.add("hint", None, [_sampled(ahead)], fetch.attr)
    inside = substitute(dataclasses.replace(kernel, body=loop.body), current)
    rotated = Instruction("for", counter, loop.args, loop.attr, (*head.blocks[0], *inside.body))
    body = (*kernel.body[:place], *before.blocks[0], rotated, *kernel.body[place + 1 :])
    return dataclasses.replace(kernel, body=body, labels=kernel.labels | inside.labels)


def _sampled(offset: Expr) -> Expr:
    """A hint brings in a whole line, so one for each thread of a warp covers a vector."""
    axes = axes_of(offset)
    if len(axes) != 1 or axes[0].size <= 32:
        return offset
    return replace(offset, {axes[0].lane: Axis("sample", 32, axes[0].order).lane * (axes[0].size // 32)})
