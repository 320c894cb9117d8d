"""From a program to its launch plan: cuts the stores into passes, and gives each pass its schedule."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from deg.compiler.ir.algebra import Rewriter
from deg.compiler.ir.expansion import expand_operations
from deg.compiler.ir.expr import const, deep_recursion
from deg.compiler.ir.plan import Branch, Plan, Repeat, Step, kernels_in
from deg.compiler.ir.program import Program, Store, Tensor, tensors_read
from deg.compiler.ir.tile import Dot, flatten
from deg.compiler.ir.verify import Passes, checked, run_passes
from deg.compiler.loop_planner import plan_statements
from deg.compiler.passes import bindings, long_sums
from deg.compiler.passes.branches import split_on_scalars
from deg.compiler.passes.epilogues import reduce_in_epilogues
from deg.compiler.passes.filters import narrow_ranges
from deg.compiler.passes.fission import Fission, Pass, Schedule
from deg.compiler.passes.fusion import fuse, join_stores
from deg.compiler.passes.layers import cut_layers
from deg.compiler.passes.orders import lift_orders
from deg.compiler.passes.snapshots import take_snapshots
from deg.compiler.passes.tables import load_large_tables
from deg.compiler.schedules import attend, attention_form, contract, rows, sieve, sort
from deg.compiler.schedules.parts.dispatches import together
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.in_place import Hazard
from deg.compiler.schedules.tiles import Tiler
from deg.compiler.target import Target


def make_plan(program: Program, target: Target, tiler: Tiler) -> Plan:
    saved: list[Tensor] = []
    with deep_recursion():
        branches = split_on_scalars(checked(program, "the front end"))
        while True:
            planner = _Planner(Context(program, target, tiler))
            try:
                choices = [(test, planner.whole(one, saved)) for test, one in branches]
            except Hazard as hazard:
                saved.append(hazard.tensor)
                continue
            steps = list(planner.fit_and_name([Branch(tuple(choices))] if len(choices) > 1 else choices[0][1]))
            used = {buffer.name for kernel in kernels_in(steps) for buffer in kernel.buffers}
            scratch = {name: tensor for name, tensor in planner.context.scratch.items() if name in used}
            return Plan(program, target, tuple(steps), scratch, tuple(dict.fromkeys(planner.context.notes)))


class _Planner:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.written: set[Tensor] = set()
        self.numbers = itertools.count()

    def whole(self, program: Program, saved: Sequence[Tensor]) -> tuple[Step, ...]:
        self.written = set()
        passes: Passes[Program] = [
            join_stores,
            narrow_ranges,
            partial(take_snapshots, tensors=saved, context=self.context),
        ]
        return tuple(plan_statements(run_passes(program, passes).body, self))

    def record(self, stores: Sequence[Store]) -> None:
        for tensor in tensors_read(stores) & self.written:
            raise Hazard(tensor)
        self.written |= {store.tensor for store in stores if store.tensor.is_argument}

    def stores(self, stores: Sequence[Store]) -> list[Step]:
        stores = cut_layers(lift_orders(stores, self.context), self.context)
        return self.whole_or_in_parts(reduce_in_epilogues(stores, self.context))

    def whole_or_in_parts(self, stores: Sequence[Store]) -> list[Step]:
        extents = long_sums.long_extents(stores)
        if (short := long_sums.is_short(extents)) is const(True):
            return self.straight(stores)
        stores = [long_sums.with_products_fused(store) for store in stores]
        folds, written = self.context.folds, set(self.written)
        folds.clear()
        parted = self.straight([long_sums.in_parts(store, extents) for store in stores])
        if short is const(False):
            return parted
        self.written, in_parts, notes = written, len(folds), len(self.context.notes)
        whole = self.straight(stores)
        multiplies = any(
            isinstance(one, Dot) for kernel in kernels_in([*whole, *parted]) for one in flatten(kernel.body)
        )
        if not multiplies and long_sums.are_alike(folds[in_parts:], folds[:in_parts]):
            return [Branch(((short, tuple(whole)), (const(True), tuple(parted))))]
        del self.context.notes[notes:]
        return parted

    def straight(self, stores: Sequence[Store]) -> list[Step]:
        for store in stores:
            if not store.tensor.is_argument:
                self.context.scratch.setdefault(store.tensor.name, store.tensor)
        fission = Fission(self.context)
        fused = fuse(new for store in stores for new in fission.passes(store))
        steps: list[Step] = []
        for is_rows, group in itertools.groupby(fused, lambda one: one.schedule is Schedule.ROWS):
            made = [step for one in group for step in self.one_pass(one)]
            steps += together(kernels_in(made), self.context) if is_rows else made
        return steps

    def one_pass(self, one: Pass) -> list[Step]:
        self.record(one.stores)
        checked(dataclasses.replace(self.context.program, body=one.stores), "fission and fusion")
        if one.schedule is Schedule.ROWS:
            return [rows.schedule(one.stores, self.context)]
        if one.schedule is Schedule.SIEVE:
            return [sieve.schedule(one.stores, self.context)]
        if one.schedule is Schedule.SORT:
            return sort.schedule(one.stores[0], self.context)
        if one.schedule is Schedule.CONTRACT:
            return contract.schedule(one.stores, self.context)
        found = [
            attention
            for store in one.stores
            for top in rows.outermost_heavy(store.expressions)
            if (attention := attention_form.match(top, store.domain, self.context.program))
        ]
        return [attend.schedule(one.stores, min(found, key=lambda form: form.node.attr != "value"), self.context)]

    def fit_and_name(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Fits each kernel to the device's bindings, and gives it a name of its own."""
        for step in steps:
            if isinstance(step, Branch):
                yield Branch(tuple((guard, tuple(self.fit_and_name(chosen))) for guard, chosen in step.choices))
            elif isinstance(step, Repeat):
                yield Repeat(step.counter, step.count, tuple(self.fit_and_name(step.steps)))
            else:
                fitted = [
                    new for one in load_large_tables(step, self.context) for new in bindings.fit(one, self.context)
                ]
                for kernel in (kernel for kernel in fitted if kernel.body):
                    if roundings := self.context.program.roundings:
                        kernel = kernel.rewritten(Rewriter.replacing(roundings))
                    kernel = run_passes(kernel, [expand_operations])
                    yield dataclasses.replace(kernel, name=f"{kernel.name}_{kernel.schedule}{next(self.numbers)}")
