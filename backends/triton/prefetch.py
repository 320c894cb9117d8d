"""Takes the wait for memory out of a recurrence's steps on Triton.

Triton's own pipeline goes through shared memory, which measured slower for the short vectors of a step, and leaves
out loads of under 4 bytes a thread. Here each load is issued a step ahead, into registers. A 16-bit vector is loaded
two steps ahead and widened one step ahead, so that Triton spreads it over the threads as f32, with wide reads.
"""

import dataclasses

from deg.backends.triton.options import Hint, TritonOptions, Use
from deg.compiler.dtypes import HALVES
from deg.compiler.ir import host
from deg.compiler.ir.algebra import Rewriter, convert, minimum, replace
from deg.compiler.ir.builder import Builder
from deg.compiler.ir.expr import Expr, node, walk
from deg.compiler.ir.tile import Axis, Dot, For, Instruction, Kernel, Prefetch, axes_of, expressions, flatten, targets


def _has_steps(one: Instruction) -> bool:
    return isinstance(one, For) and one.stepping.prefetch is Prefetch.STEPS


def prefetch_steps(kernel: Kernel, hints: bool) -> Kernel:
    """With `hints`, it also warms the cache from further ahead."""
    for place, loop in reversed(list(enumerate(kernel.body))):
        if isinstance(loop, For) and _has_steps(loop):
            kernel = _rotate(kernel, place, loop, hints)
    return kernel


def keep_bounds_current(kernel: Kernel) -> Kernel:
    """Triton 3.6 stops updating a loop's variable whose only use is to bound an inner loop."""
    counters = targets(inner for one in kernel.body if isinstance(one, For) and _has_steps(one) for inner in one.body)

    def change(one: Instruction) -> list[Instruction]:
        ends = one.operands if isinstance(one, For) and one.target in counters else []
        return [*(Use(end) for end in ends if not host.is_host(end)), one]

    return kernel.expanded(change) if counters else kernel


def _rotate(kernel: Kernel, place: int, loop: For, hints: bool) -> Kernel:
    counter, low, high, inner, options = loop.target, loop.low, loop.high, targets(loop.body), TritonOptions.of(kernel)

    def at(fetch: Expr, step: Expr) -> Expr:
        if options.clamps_prefetch and counter in step.free:
            return replace(fetch, {counter: minimum(step, high - 1)})
        offset, mask = (replace(arg, {counter: step}) for arg in fetch.args)
        return node("fetch", fetch.dtype, (offset, mask & (step < high)), fetch.attr)

    before, head, current = Builder(), Builder(), {}
    # The matrix units read their operands from shared memory, so those are left to Triton's pipeline.
    operands = {side for one in flatten(loop.body) if isinstance(one, Dot) for side in (one.left, one.right)}
    for fetch in walk(expressions(loop.body), lambda one: one.op != "fetch"):
        if fetch.op != "fetch" or counter not in fetch.free or not fetch.free.isdisjoint(inner) or fetch in operands:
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
        if hints and not operands:
            ahead = at(fetch, minimum(counter + options.hinted_steps, high - 1)).args[0]
            head.add(Hint(fetch.attr, _sampled(ahead)))
    inside = dataclasses.replace(kernel, body=loop.body).rewritten(Rewriter.replacing(current))
    rotated = dataclasses.replace(loop, body=(*head.blocks[0], *inside.body))
    body = (*kernel.body[:place], *before.blocks[0], rotated, *kernel.body[place + 1 :])
    return dataclasses.replace(kernel, body=body, labels=kernel.labels | inside.labels)


def _sampled(offset: Expr) -> Expr:
    """A hint brings in a whole line, so one for each thread of a warp covers a vector."""
    axes = axes_of(offset)
    if len(axes) != 1 or axes[0].size <= 32:
        return offset
    return replace(offset, {axes[0].lane: Axis("sample", 32, axes[0].order).lane * (axes[0].size // 32)})
