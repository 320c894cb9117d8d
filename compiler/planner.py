"""From a program to its launch plan: groups the stores into passes, and gives each pass its schedule."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from functools import partial

from deg.compiler.ir.algebra import convert, select, widen
from deg.compiler.ir.expr import Expr, const, deep_recursion, node, replace, size
from deg.compiler.ir.plan import Branch, Plan, Repeat, Step, kernels_in
from deg.compiler.ir.program import (
    Loop,
    Program,
    Statement,
    Store,
    Tensor,
    copy_store,
    expressions_of,
    loads_in,
    map_body,
    stores_in,
)
from deg.compiler.ir.tile import Kernel
from deg.compiler.passes import long_sums, packing
from deg.compiler.passes.fission import Cutter, Pass
from deg.compiler.schedules import attend, attention_form, contract, rows, scan
from deg.compiler.schedules.emit import Context
from deg.compiler.schedules.in_place import Hazard
from deg.compiler.schedules.tiles import Tiler
from deg.compiler.target import Target


def make_plan(program: Program, target: Target, tiler: Tiler) -> Plan:
    saved: list[Tensor] = []
    with deep_recursion():
        body = _joined(program.body)
        while True:
            planner = _Planner(Context(program, target, tiler, {}))
            try:
                steps = planner.finish(planner.block(planner.with_snapshots(body, saved)))
            except Hazard as hazard:
                saved.append(hazard.tensor)
                continue
            used = {buffer.name for kernel in kernels_in(steps) for buffer in kernel.buffers}
            scratch = {name: tensor for name, tensor in planner.context.scratch.items() if name in used}
            return Plan(program, target, steps, scratch, tuple(dict.fromkeys(planner.notes)))


def _joined(body: Sequence[Statement]) -> list[Statement]:
    """Makes one store of those to the same elements of an output, as the two sides of an `if` often are."""
    result: list[Statement | None] = []
    latest: dict[Tensor, tuple[int, Store]] = {}
    for one in body:
        if isinstance(one, Loop):
            result.append(dataclasses.replace(one, body=tuple(_joined(one.body))))
            latest.clear()
            continue
        place, last = latest.get(one.tensor, (0, None))
        same = last and (last.subscripts, last.domain) == (one.subscripts, one.domain)
        if last and same and one.tensor.is_argument and set(one.domain) <= set(one.subscripts):
            guard = const(True) if last.guard is ~one.guard else last.guard | one.guard
            value = convert(select(one.guard, widen(one.value), widen(last.value)), one.tensor.dtype)
            result[place], one = (
                None,
                Store(one.tensor, one.subscripts, value, one.domain, guard, f"{last.text}; {one.text}"[:400]),
            )
        latest[one.tensor] = len(result), one
        result.append(one)
    return [one for one in result if one]


def _reads(stores: Iterable[Store]) -> set[Tensor]:
    return {load.attr for load in loads_in(expressions_of(stores))}


def _touches_state(statement: Statement) -> bool:
    stores = list(stores_in([statement]))
    return any(tensor.role == "state" for tensor in _reads(stores) | {store.tensor for store in stores})


def _fuses(first: Pass, second: Pass) -> bool:
    (store,) = second.stores
    written = {one.tensor for one in first.stores}
    needs = {tensor for tensor in _reads([store]) if not tensor.is_argument} | {store.tensor}
    overwrites = not store.tensor.is_argument and store.tensor in _reads(first.stores)
    if (
        (first.schedule, first.key) != (second.schedule, second.key)
        or needs & written
        or overwrites
        or len(written) >= 4
    ):
        return False
    short, long = sorted(
        [list(max((one.domain for one in first.stores), key=len).items()), list(store.domain.items())], key=len
    )
    if first.schedule == "attend":
        values = {top for one in (*first.stores, store) for top in rows.outermost_heavy(one.expressions)}
        return sum(top.attr == "value" for top in values) <= 1 and set(short) <= set(long)
    if short == long:
        return first.schedule != "rows" or rows.column_of(first.stores) is rows.column_of([store])
    per_row = first.schedule == "rows" and short == long[:-1]
    return per_row and rows.column_of([*first.stores, store]) is long[-1][0]


class _Planner:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.notes: list[str] = []
        self.written: set[Tensor] = set()
        self.numbers = itertools.count()

    def with_snapshots(self, body: Sequence[Statement], saved: Sequence[Tensor]) -> Sequence[Statement]:
        """Copies these tensors first, and reads the copies in their place."""
        copies = []
        for tensor in saved:
            twin = self.context.new_scratch(f"{tensor.name}_on_entry", tensor.dtype, tensor.shape)
            copies.append(copy_store(tensor, twin))
            body = map_body(body, partial(_read_instead, tensor=tensor, twin=twin, done={}))
            self.notes.append(
                f"`{tensor.name}` is copied first, since it is read after other threads may have overwritten it; "
                "reading only the row that is being stored would spare the copy"
            )
        return [*copies, *body]

    def block(self, body: Sequence[Statement], in_loop: bool = False) -> list[Step]:
        places = [place for place, statement in enumerate(body) if _touches_state(statement)]
        if in_loop or not places:
            return self.passes(body)
        before, run, after = body[: places[0]], body[places[0] : places[-1] + 1], body[places[-1] + 1 :]
        steps = self.passes(before)
        try:
            step = scan.schedule(run, self.context)
        except scan.Unfit as reason:
            self.notes.append(f"each step of the recurrence is dispatched alone, with the state in memory: {reason}")
            return [*steps, *self.passes([*run, *after])]
        self.record(list(stores_in(run)))
        return [*steps, step, *self.passes(after)]

    def record(self, stores: Sequence[Store]) -> None:
        for tensor in _reads(stores) & self.written:
            raise Hazard(tensor)
        self.written |= {store.tensor for store in stores if store.tensor.is_argument}

    def passes(self, body: Sequence[Statement]) -> list[Step]:
        steps: list[Step] = []
        for is_loop, run in itertools.groupby(body, lambda one: isinstance(one, Loop)):
            if is_loop:
                steps += [self.repeat(loop) for loop in run if isinstance(loop, Loop)]
                continue
            stores = list(stores_in(run))
            extents = long_sums.long_extents(stores)
            short, written = long_sums.is_short(stores, extents), set(self.written)
            whole = self.straight(stores) if short is not const(False) else []
            if short is const(True):
                steps += whole
                continue
            self.written = written
            parted = self.straight([long_sums.in_parts(store, extents) for store in stores])
            steps += [Branch(((short, tuple(whole)), (const(True), tuple(parted))))] if whole else parted
        return steps

    def straight(self, stores: Sequence[Store]) -> list[Step]:
        cutter = Cutter(self.context, self.notes)
        fused: list[Pass] = []
        for store in stores:
            if not store.tensor.is_argument:
                self.context.scratch.setdefault(store.tensor.name, store.tensor)
            for new in cutter.passes(store):
                if fused and _fuses(fused[-1], new):
                    fused[-1] = dataclasses.replace(new, stores=fused[-1].stores + new.stores)
                else:
                    fused.append(new)
        steps: list[Step] = []
        for is_rows, group in itertools.groupby(fused, lambda one: one.schedule == "rows"):
            made = [step for one in group for step in self.one_pass(one)]
            steps += packing.together(kernels_in(made), self.context) if is_rows else made
        return steps

    def repeat(self, loop: Loop) -> Repeat:
        counter = f"{loop.index.attr}.step"
        body = map_body(loop.body, partial(replace, changes={loop.index: size(counter)}))
        self.written |= {store.tensor for store in stores_in(body) if store.tensor.is_argument}
        return Repeat(counter, loop.extent, tuple(self.block(body, in_loop=True)))

    def one_pass(self, one: Pass) -> list[Step]:
        self.record(one.stores)
        if one.schedule == "rows":
            return [rows.schedule(one.stores, self.context)]
        if one.schedule == "contract":
            return contract.schedule(one.stores, self.context)
        found = [
            attention
            for store in one.stores
            for top in rows.outermost_heavy(store.expressions)
            if (attention := attention_form.match(top, store.domain))
        ]
        return [attend.schedule(one.stores, min(found, key=lambda form: form.node.attr != "value"), self.context)]

    def finish(self, steps: Iterable[Step]) -> tuple[Step, ...]:
        """Fits each kernel to the device's bindings, and gives it a name of its own."""
        done: list[Step] = []
        for step in steps:
            if isinstance(step, Branch):
                done.append(Branch(tuple((guard, self.finish(chosen)) for guard, chosen in step.choices)))
            elif isinstance(step, Repeat):
                done.append(Repeat(step.counter, step.count, self.finish(step.steps)))
            else:
                done += [self.number(kernel) for kernel in packing.fit(step, self.context) if kernel.body]
        return tuple(done)

    def number(self, kernel: Kernel) -> Kernel:
        return dataclasses.replace(kernel, name=f"{kernel.name}_{kernel.schedule}{next(self.numbers)}")


def _read_instead(value: Expr, tensor: Tensor, twin: Tensor, done: dict[Expr, Expr]) -> Expr:
    if value.args and value not in done:
        args = tuple([_read_instead(arg, tensor, twin, done) for arg in value.args])
        done[value] = node(value.op, value.dtype, args, twin if value.attr is tensor else value.attr)
    return done.get(value, value)
