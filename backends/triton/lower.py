"""From a tile kernel to a Triton function: the passes, in order."""

import dataclasses
import itertools
from functools import partial

from deg.backends.compiled import TritonFunction
from deg.backends.fp8 import emulate_fp8
from deg.backends.lookups import bound_lookups
from deg.backends.triton.gluon.printer import gluon_twin
from deg.backends.triton.options import TritonOptions
from deg.backends.triton.pairs import decode_in_pairs
from deg.backends.triton.prefetch import keep_bounds_current, prefetch_steps
from deg.backends.triton.printer import render
from deg.backends.triton.repeats import load_words_once, make_positions_constant
from deg.backends.triton.transpose import transpose_operands
from deg.compiler.ir.algebra import Rewriter, convert, equal, maximum, minimum, select
from deg.compiler.ir.cleanup import expand_range_tests
from deg.compiler.ir.expr import Expr, node, walk
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.tile import GROUP, Assign, Await, Dot, Instruction, Kernel, Rarely, expressions, flatten
from deg.compiler.ir.verify import Passes, run_passes


def lower(kernel: Kernel, plan: Plan) -> TritonFunction:
    passes: Passes[Kernel] = [
        partial(mask_accumulators, architecture=plan.target.architecture),
        expand_range_tests,
        bound_lookups,
        transpose_operands,
        decode_in_pairs,
        pin_sums,
        partial(restage_operands, architecture=plan.target.architecture),
        partial(prefetch_steps, hints=plan.target.architecture.startswith("sm_")),
        keep_bounds_current,
        *([] if plan.target.converts_fp8 else [emulate_fp8]),
        keep_roundings,
        load_words_once,
        make_positions_constant,
        end_after_earlier,
    ]
    lowered = run_passes(kernel, passes)
    return render(never_skip(lowered), plan, gluon_twin(lowered, plan))


def never_skip(kernel: Kernel) -> Kernel:
    """Plain Triton has no branch that a warp takes alone."""
    return kernel.expanded(lambda one: one.body if isinstance(one, Rarely) else [one])


def end_after_earlier(kernel: Kernel) -> Kernel:
    """A later dispatch waits for this one alone, which therefore must not end before those that it ran beside."""
    return dataclasses.replace(kernel, body=(*kernel.body, Await(equal(GROUP, 0)))) if kernel.begins_early else kernel


def keep_roundings(kernel: Kernel) -> Kernel:
    """Triton regroups nothing, but where it may fuse, it would do so through the `f32` in `f32(a * b) + c`."""
    options = TritonOptions.of(kernel)
    if options.fuses and any(
        one.op == "round32" and one.args[0].op != "convert" for one in walk(expressions(kernel.body))
    ):
        return dataclasses.replace(kernel, options=dataclasses.replace(options, fuses=False))
    return kernel


def pin_sums(kernel: Kernel) -> Kernel:
    """LLVM would put off the use of each product's result to the end of the loop, and run out of registers for them."""
    results = {one.target for one in flatten(kernel.body) if isinstance(one, Dot)}

    def change(one: Instruction) -> list[Instruction]:
        uses = isinstance(one, Assign) and not results.isdisjoint(one.value.free)
        return [one.mapped(lambda value: node("pinned", value.dtype, (value,))) if uses else one]

    return kernel.expanded(change) if TritonOptions.of(kernel).pins_sums else kernel


def restage_operands(kernel: Kernel, architecture: str) -> Kernel:
    """Triton loads a shared operand from shared memory once. A test that no workgroup fails sets each use apart."""
    beyond = itertools.count(LARGEST_SIZE)

    def change(one: Instruction) -> list[Instruction]:
        if not isinstance(one, Dot):
            return [one]
        copy = select(equal(GROUP, next(beyond)), 0, convert(one.right, "f32"))
        dot = dataclasses.replace(one, right=convert(copy, one.right.dtype))
        # On AMD, plain multiply-adds would be put off until their sum is used, and their operands held.
        pins = one.right.dtype == "f32" and architecture.startswith("gfx")
        return [dot, *[Assign(one.target, node("pinned", "f32", (one.target,)))] * pins]

    return kernel.expanded(change) if TritonOptions.of(kernel).restages else kernel


def mask_accumulators(kernel: Kernel, architecture: str) -> Kernel:
    """Of a column's place in the result of Hopper's matrix units, only bits 1 and 2 follow the thread.

    With those moved to the ends of a range, a test compares constants with two registers.
    """

    def change(value: Expr) -> Expr:
        if value.op != "between" or not value.attr:
            return value
        first, lane, *ends = value.args
        low, high = (minimum(maximum(end, first), first + lane.attr.size) - first - (lane & 6) for end in ends)
        return ((lane & ~6) >= low) & ((lane & ~6) < high)

    return kernel.rewritten(Rewriter(change)) if architecture == "sm_90" else kernel
