"""The planner's part for loops and states: which schedule each recurrence gets, or else how its steps are run."""

import itertools
from collections.abc import Container, Sequence
from functools import partial
from typing import Protocol

from deg.compiler.ir.algebra import replace
from deg.compiler.ir.bounds import most_terms
from deg.compiler.ir.expr import Expr, const, size
from deg.compiler.ir.plan import Repeat, Step
from deg.compiler.ir.program import Loop, Statement, Store, Tensor, loops_in, map_body, stores_in
from deg.compiler.passes.stateless import split_off, touches_state
from deg.compiler.schedules import ragged, scan, serial
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.places import ranges_of
from deg.compiler.schedules.parts.states import Unfit

_LOOSE = 2**15  # a constant bound on a loop's length above this comes from a type, and not from the spec


class Planner(Protocol):
    context: Context
    written: set[Tensor]
    """The arguments that earlier steps store to."""

    def record(self, stores: Sequence[Store]) -> None:
        """Notes the stores of one dispatch. Raises Hazard if they read what has been written."""

    def stores(self, stores: Sequence[Store]) -> list[Step]:
        """Plans stores that stand in no loop."""


def plan_statements(body: Sequence[Statement], planner: Planner) -> list[Step]:
    places = [place for place, one in enumerate(body) if isinstance(one, Loop) or touches_state(one)]
    if not places:
        return _in_turn(body, planner)
    before, after = body[: places[0]], body[places[-1] + 1 :]
    free, rest = split_off(body[places[0] : places[-1] + 1], planner.context)
    places = [place for place, one in enumerate(rest) if touches_state(one)]
    if not places:
        return _in_turn([*before, *free, *rest, *after], planner, unordered=free)
    steps = _in_turn([*before, *free, *rest[: places[0]]], planner, unordered=free)
    run, after = rest[places[0] : places[-1] + 1], [*rest[places[-1] + 1 :], *after]
    try:
        recurrence = scan.schedule(run, planner.context)
    except Unfit as reason:
        counted = all(map(_host_count, loops_in(run)))
        how = "each step of the recurrence is dispatched alone" if counted else "the recurrence takes few workgroups"
        planner.context.notes.append(f"{how}, with the state in memory: {reason}")
        return [*steps, *_in_turn([*run, *after], planner)]
    planner.record(list(stores_in(run)))
    return [*steps, *recurrence, *_in_turn(after, planner)]


def _in_turn(body: Sequence[Statement], planner: Planner, unordered: Container[Statement] = ()) -> list[Step]:
    """With any states in memory. The steps of the loops among `unordered` need no order."""
    steps: list[Step] = []
    for is_loop, run in itertools.groupby(body, lambda one: isinstance(one, Loop)):
        if is_loop:
            steps += [_loop(one, planner, one in unordered) for one in run if isinstance(one, Loop)]
        else:
            steps += planner.stores(list(stores_in(run)))
    return steps


def _loop(loop: Loop, planner: Planner, unordered: bool) -> Step:
    context, stores = planner.context, list(stores_in(loop.body))
    planner.written |= {store.tensor for store in stores if store.tensor.is_argument}
    if not unordered and (count := _host_count(loop)):
        counter = f"{loop.index.attr}.step"
        body = map_body(loop.body, partial(replace, changes={loop.index: size(counter)}))
        return Repeat(counter, count, tuple(_in_turn(body, planner)))
    planner.record(stores)
    context.scratch.update({store.tensor.name: store.tensor for store in stores if not store.tensor.is_argument})
    return (ragged if unordered else serial).schedule(loop, context)


def _host_count(loop: Loop) -> Expr | None:
    """Enough steps for every row. Where offsets share one axis out among the rows, its length would be far too many."""
    if not loop.is_ragged:
        return loop.extent
    ranges = ranges_of(loop.rows)
    count = most_terms(loop.first, loop.first + loop.extent, ranges) or most_terms(const(0), loop.extent, ranges)
    return count if count and count.low <= _LOOSE and not loop.offsets_row else None
