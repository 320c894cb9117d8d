"""Splits a loop over keys between warps that feed a ring in shared memory and warps that compute.

Each group of four computing warps takes a block's weights while the next block's scores are multiplied, and looks over
those scores while the weights are multiplied by their values. A warp rescales its total only if one of its rows needs
that. The arithmetic stays as it was.

Step n of a ring holds the values of block n - 1, and all else that block n reads.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from deg.backends.triton.gluon.instructions import (
    Fill,
    Finish,
    Hold,
    Lend,
    Role,
    Roles,
    Settle,
    Signal,
    Start,
    Unsuited,
    Vote,
)
from deg.backends.triton.gluon.moves import Mover, as_vectors, bytes_of, size_of, slot_of
from deg.compiler.ir.algebra import Rewriter, all_of
from deg.compiler.ir.expr import Expr, const, node, walk
from deg.compiler.ir.tile import (
    Body,
    Dot,
    For,
    If,
    Instruction,
    Kernel,
    Let,
    Prefetch,
    Rarely,
    Var,
    expressions,
    flatten,
    targets,
)


def is_over_keys(one: Instruction) -> bool:
    return isinstance(one, For) and one.stepping.prefetch is Prefetch.OPERANDS


@dataclass(frozen=True)
class Pipeline:
    nest: For
    """`loop`, or a loop over chunks that holds it. The ring runs on from one chunk to the next."""
    loop: For
    scores: tuple[Dot, ...]
    softmax: Body
    values: Dot
    sources: dict[Expr, Expr]
    """Each matrix that goes through the ring, as a fetch that the feeding warps can work out."""

    @property
    def step_bytes(self) -> int:
        return sum(map(bytes_of, self.sources))

    @property
    def registers(self) -> int:
        """That a computing thread needs for the products' results and the weights."""
        return self.registers_for([self.values.target, self.values.left, *(one.target for one in self.scores)])

    def registers_for(self, matrices: Iterable[Expr]) -> int:
        return sum(map(bytes_of, matrices)) // (8 * size_of(self.values.target.attr.axes[0]))

    def emit(self, code: Mover, staged: dict[Expr, Expr], slots: int, spare: int) -> None:
        if not all(one.left in staged for one in self.scores):
            raise Unsuited
        rings = {one: code.ring(one, slots) for one in self.sources}
        with code.block(Roles()):
            with code.block(Role("compute")):
                self.compute(code, _Steps(code, rings, slots), staged, spare)
            with code.block(Role("feed")), code.other_warps():
                aligned = all_of(test for one in self.sources.values() for test, _ in filter(None, [as_vectors(one)]))
                for test in aligned, ~aligned:
                    with code.block(If(test)):
                        self.feed(code, _Steps(code, rings, slots), test is aligned)

    @contextlib.contextmanager
    def chunks(self, code: Mover) -> Iterator[Body]:
        with contextlib.nullcontext() if self.nest is self.loop else code.block(self.nest):
            yield (self.loop,) if self.nest is self.loop else self.nest.body

    def feed(self, code: Mover, steps: "_Steps", aligned: bool) -> None:
        def fill(value: Expr) -> None:
            source = self.sources[value]
            test, fetch = as_vectors(source) or (const(False), source)
            copied = aligned or test is const(True)
            code.add(Fill(steps.slot(value), code.on_twins(fetch if copied else source), copied))

        with self.chunks(code), code.block(self.loop):
            for value in self.sources:
                if value is not self.values.right:
                    fill(value)
            steps.signal("pass_on")
            steps.advance()
            fill(self.values.right)
        steps.signal("drain")

    def compute(self, code: Mover, steps: "_Steps", staged: dict[Expr, Expr], spare: int) -> None:
        total, scores = self.values.target, tuple(one.target for one in self.scores)
        for score in scores:
            code.add(Let(score, const(0.0)))
        code.add(Settle())
        queries = self.queries(code, staged, spare)

        def start_scores() -> None:
            steps.signal("await")
            firsts = [Dot(one.target, queries[one], steps.slot(one.right), const(0.0), one.axis) for one in self.scores]
            code.add(Start(body=tuple(firsts)))

        start_scores()
        code.add(Finish(scores))
        softmax = Kernel("", "", self.softmax, const(0), 0, {})
        softmax = softmax.rewritten(Rewriter.replacing({one: steps.slot(one) for one in self.sources}))
        place, rescale = next(pair for pair in enumerate(softmax.body) if isinstance(pair[1], Rarely))
        assert isinstance(rescale, Rarely)
        with self.chunks(code) as body:
            for one in body:
                if one is not self.loop:
                    code.add(one)
                    continue
                weights = code.held(const(0.0, self.values.left.dtype), self.values)
                if self.nest is not self.loop:  # read anew, so that their registers are free while chunks are merged
                    queries.update(self.queries(code, staged, spare))
                code.add(Lend(total))
                with code.block(self.loop):
                    code.blocks[-1] += softmax.body[:place]
                    code.add(Vote(needed := node("var", "bool", (), Var("needed")), rescale.values, rescale.limit))
                    with code.block(If(needed)):
                        code.blocks[-1] += [Finish((total, weights)), *rescale.body, Lend(total)]
                    code.add(Finish((total, weights)))
                    steps.signal("release")
                    steps.advance()
                    start_scores()
                    code.blocks[-1] += softmax.body[place + 1 :]
                    code.add(Hold(weights, self.values.left, total.attr.axes))
                    values = dataclasses.replace(self.values, left=weights, right=steps.slot(self.values.right))
                    code.add(Start(body=(values,)))
                    code.add(Finish(scores, 1))
                code.add(Finish((total, weights)))
        steps.signal("release")

    def queries(self, code: Mover, staged: dict[Expr, Expr], spare: int) -> dict[Dot, Expr]:
        """In registers if so many are spare, which halves what a product of scores reads from shared memory."""
        if self.registers_for(one.left for one in self.scores) <= spare:
            return {one: code.held(staged[one.left], one) for one in self.scores}
        # Addresses that never change would be held in registers, sixteen of them.
        return {one: slot_of(staged[one.left].args[0], node("opaque", "i32", (const(0),))) for one in self.scores}


class _Steps:
    """One role's count of the ring's steps."""

    def __init__(self, code: Mover, rings: dict[Expr, Expr], slots: int) -> None:
        self.code, self.rings, self.slots, self.step = code, rings, slots, code.variable("step", const(0))

    def slot(self, value: Expr) -> Expr:
        return slot_of(self.rings[value], self.step % self.slots)

    def signal(self, kind: str) -> None:
        self.code.add(Signal(kind, self.step, self.slots))

    def advance(self) -> None:
        self.code.set(self.step, self.step + 1)


def pipeline_of(nest: Instruction) -> Pipeline:
    assert isinstance(nest, For)
    loop = nest if is_over_keys(nest) else next(one for one in nest.body if is_over_keys(one))
    assert isinstance(loop, For)
    changing, known = targets(nest.body) - {loop.target}, Rewriter.replacing({})

    def is_early(value: Expr) -> bool:
        """Whether the feeding warps can work it out."""
        return not any(one in changing or (one.op == "var" and one.attr.axes) for one in known(value).free)

    def alignment(value: Expr) -> Expr:
        found = is_early(value) and as_vectors(known(value))
        return found[0] if found else const(False)

    for one in loop.body:
        if isinstance(one, Let) and not one.target.attr.mutable and is_early(one.value):
            known.done[one.target] = known(one.value)
    dots = [one for one in flatten(nest.body) if isinstance(one, Dot)]
    if len(dots) < 2 or dots[-1] is not loop.body[-1] or any(alignment(one.right) is not const(True) for one in dots):
        raise Unsuited
    *scores, values = dots
    if values.scale is not const(1.0) or not any(isinstance(one, Rarely) for one in loop.body):
        raise Unsuited
    cleared = [one for one in loop.body if isinstance(one, Let) and one.value is const(0.0)]
    cleared = [one for one in cleared if any(one.target is dot.target for dot in scores)]
    softmax = tuple(one for one in loop.body if one not in (*dots, *cleared))
    if len(softmax) + 2 * len(scores) + 1 != len(loop.body) or not all(map(is_early, loop.operands)):
        raise Unsuited
    others = [one for one in walk(expressions(softmax)) if one.op == "fetch" and loop.target in known(one).free]
    others = [one for one in others if alignment(one) is not const(False)]
    sources = {one: known(one) for one in (*(dot.right for dot in dots), *others)}
    if len(sources) != len(dots) + len(others):
        raise Unsuited
    return Pipeline(nest, loop, tuple(scores), softmax, values, sources)
