"""States of a softmax in scratch memory, between the dispatches of one attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deg.compiler.ir.algebra import all_of, select
from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.program import Tensor
from deg.compiler.ir.tile import Evaluate
from deg.compiler.schedules.attend_tile import Queries
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.softmax import ABSENT, State


@dataclass(frozen=True)
class Slots:
    statistics: Tensor
    totals: Tensor

    @staticmethod
    def of(context: Context, shape: Sequence[Expr], width: Expr) -> "Slots":
        statistics = context.new_scratch("statistics", "f32", [*shape, const(2)])
        return Slots(statistics, context.new_scratch("totals", "f32", [*shape, width]))

    def put_statistics(self, queries: Queries, at: Sequence[Expr], top: Expr, mass: Expr, wanted: Expr) -> None:
        for number, value in enumerate((top, mass)):
            queries.code.put(self.statistics, [*at, const(number)], value, wanted & queries.first_column)

    def put(self, queries: Queries, at: Sequence[Expr], state: State) -> None:
        """The total of an empty state is left out."""
        self.put_statistics(queries, at, state.top, state.mass, queries.row_ok)
        wanted = all_of([queries.row_ok, queries.column_ok, state.top > ABSENT])
        queries.code.put(self.totals, [*at, queries.column], state.total, wanted)

    def fetch(self, queries: Queries, at: Sequence[Expr], exists: Expr) -> State:
        """The state is empty where it does not exist."""
        code, there = queries.code, queries.row_ok & exists
        top, mass = (code.fetch(self.statistics, [*at, const(number)], there) for number in range(2))
        top = select(exists, top, ABSENT)
        filled = all_of([there, queries.column_ok, top > ABSENT])
        return State(top, mass, code.fetch(self.totals, [*at, queries.column], filled))

    def merge_into(
        self, merged: State, queries: Queries, count: Expr, at: Callable[[Expr], Sequence[Expr]], at_once: int,
        most: Expr | None = None, span: Expr | None = None,
    ) -> None:  # fmt: skip
        """Merges each row's `count` states from the left. `most` is the tile's greatest count, if they differ."""
        with queries.code.loop("slot", 0, most or count, at_once, span) as first:
            states = [self.fetch(queries, at(first + number), first + number < count) for number in range(at_once)]
            for part in [state.mass for state in states] + [state.total for state in states]:
                queries.code.add(Evaluate(part))
            for state in states:
                merged.merge(queries.code, state, queries.log2_base)
