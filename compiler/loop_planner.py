"""The planner's part for loops and states: which schedule each recurrence gets, or else how its steps are run."""

import itertools
from collections.abc import Container, Sequence
from functools import partial
from typing import Protocol

from deg.compiler.ir.algebra import replace
from deg.compiler.ir.expr import size
from deg.compiler.ir.plan import Repeat, Step
from deg.compiler.ir.program import Loop, Statement, Store, Tensor, loops_in, map_body, stores_in
from deg.compiler.passes.hoisting import Hoisted, hoist
from deg.compiler.passes.stateless import split_off, touches_state
from deg.compiler.schedules import carry, ragged, scan, serial
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.states import Unfit
from deg.compiler.schedules.parts.steps import host_count


class Planner(Protocol):
    context: Context
    written: set[Tensor]
    """The arguments that earlier steps store to."""

    def record(self, stores: Sequence[Store]) -> None:
        """Notes the stores of one dispatch. Raises Hazard if they read what has been written."""

    def stores(self, stores: Sequence[Store]) -> list[Step]:
        """Plans stores that stand in no loop."""


def plan_statements(body: Sequence[Statement], planner: Planner) -> list[Step]:
    first, run, after, unordered = _around_states(body, planner.context)
    hoisted = hoist(run, planner.context)
    if not hoisted.earlier:
        return [*_in_turn(first, planner, unordered), *_recurrence(hoisted, after, planner)]
    planner.context.notes.append("what does not need the recurrence's state is done first, for all its steps at once")
    steps = plan_statements([*first, *hoisted.earlier], planner)
    first, run, after, unordered = _around_states([*hoisted.body, *after], planner.context)
    steps += _in_turn(first, planner, unordered)
    return [*steps, *_recurrence(Hoisted([], run, hoisted.is_chunked), after, planner)]


def _around_states(
    body: Sequence[Statement], context: Context
) -> tuple[list[Statement], list[Statement], list[Statement], list[Statement]]:
    """What comes before the first use of a state, the rest up to its last, and what follows.

    Last come the statements that were moved to the front, whose loops need no order.
    """
    places = [place for place, one in enumerate(body) if isinstance(one, Loop) or touches_state(one)] or [len(body)]
    free, rest = split_off(body[places[0] : places[-1] + 1], context)
    body = [*body[: places[0]], *free, *rest, *body[places[-1] + 1 :]]
    places = [place for place, one in enumerate(body) if touches_state(one)] or [len(body)]
    loops: list[Statement] = [one for one in free if isinstance(one, Loop)]
    return body[: places[0]], body[places[0] : places[-1] + 1], body[places[-1] + 1 :], loops


def _recurrence(run: Hoisted, after: Sequence[Statement], planner: Planner) -> list[Step]:
    notes, reason = planner.context.notes, None
    if not run.body:
        return _in_turn(after, planner)
    for schedule in [carry.schedule] * run.is_chunked + [scan.schedule]:
        try:
            steps = schedule(run.body, planner.context)
        except Unfit as unfit:
            reason = reason or unfit
            continue
        if reason:
            notes.append(f"the recurrence's products get no matrix units: {reason}")
        planner.record(list(stores_in(run.body)))
        return [*steps, *_in_turn(after, planner)]
    counted = all(map(host_count, loops_in(run.body)))
    how = "each step of the recurrence is dispatched alone" if counted else "the recurrence takes few workgroups"
    notes.append(f"{how}, with the state in memory: {reason}")
    return _in_turn([*run.body, *after], planner)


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
    if not unordered and (count := host_count(loop)):
        counter = f"{loop.index.attr}.step"
        body = map_body(loop.body, partial(replace, changes={loop.index: size(counter)}))
        return Repeat(counter, count, tuple(_in_turn(body, planner)))
    planner.record(stores)
    context.scratch.update({store.tensor.name: store.tensor for store in stores if not store.tensor.is_argument})
    return (ragged if unordered else serial).schedule(loop, context)
