"""Does ahead of a recurrence, for all steps at once, the work that does not need what it carries.

That is a product or an attention that reads no state, and an inner recurrence that starts anew at each step, whose
states gain an axis for the step. What the steps need of them goes through scratch memory.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cache, partial

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir import host
from deg.compiler.ir.algebra import Rewriter, convert, maximum, replace
from deg.compiler.ir.bounds import Ranges
from deg.compiler.ir.expr import Expr, const, node, walk
from deg.compiler.ir.forms import Forms
from deg.compiler.ir.program import (
    Domain,
    Loop,
    Statement,
    Store,
    Tensor,
    copy_store,
    expressions_of,
    loads_in,
    map_store,
    stores_in,
    tensors_read,
)
from deg.compiler.passes.chunks import Chunked, as_chunked
from deg.compiler.passes.fission import domain_of, with_operands
from deg.compiler.passes.stateless import along_memory
from deg.compiler.schedules import contract_form
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import factors_of, operand_type
from deg.compiler.schedules.parts.places import ranges_of
from deg.compiler.schedules.parts.states import name_of
from deg.compiler.schedules.parts.step_order import determined
from deg.compiler.schedules.parts.steps import host_count

_AFTER_STATES = 2**30
_PROBE = 1024  # the value of every run-time size, when scratch is weighed against the arguments
_MOST_SCRATCH = 2  # times the tensors that the steps go through


@dataclasses.dataclass(frozen=True)
class Hoisted:
    earlier: list[Statement]
    body: list[Statement]
    is_chunked: bool = False


def hoist(body: Sequence[Statement], context: Context) -> Hoisted:
    """`body` runs from the first statement that touches a state to the last."""
    if not (loops := [one for one in body if isinstance(one, Loop)]):
        return Hoisted([], list(body))
    main, count = loops[-1], host_count(loops[-1])
    for outside_too in (True, False):
        early = _early(body, main, count, outside_too, context)
        if not (rest := _without(body, main, early)):
            break
        chunked = as_chunked(rest, context)
        if chunked or not outside_too:
            cutter = _Cutter(context, main, count, early, chunked)
            hoisted = cutter.split(chunked.body if chunked else rest)
            if chunked or cutter.is_modest(body):
                return Hoisted(*hoisted, bool(chunked))
    return Hoisted([], list(body))


def _early(
    body: Sequence[Statement], main: Loop, count: Expr | None, outside_too: bool, context: Context
) -> list[Statement]:
    """The statements, in `main` and around it, that need nothing which it carries from step to step."""
    around, within = [one for one in body if one is not main], list(main.body)
    outside, inside = ({store.tensor for store in stores_in(some)} for some in (around, within))
    late = {name_of(one) for one in (outside if not outside_too else outside & inside) | (set() if count else inside)}
    writers = Counter(store.tensor for store in stores_in(body))
    for store in (one for one in stores_in(body) if one.tensor.role != "state"):
        domain = {main.index: count or main.extent} | store.domain
        ordered = store.tensor in inside and main.index not in determined(
            store.subscripts, domain | _steps_around(store, main), context.program, main.rows if main.is_ragged else ()
        )
        late.update([name_of(store.tensor)] * (ordered or writers[store.tensor] > 1))
    names = {}
    for one in (*around, *within):
        stores = list(stores_in([one]))
        reads = {name_of(tensor) for tensor in tensors_read(stores) if tensor in writers and not tensor.is_argument}
        names[one] = {name_of(store.tensor) for store in stores}, reads
    while spread := [one for one, (writes, reads) in names.items() if late & (writes | reads)]:
        for one in spread:
            late |= names.pop(one)[0]
    return [one for one in (*around[: body.index(main)], *within, *around[body.index(main) :]) if one in names]


def _steps_around(store: Store, loop: Loop) -> Domain:
    for one in loop.body:
        if isinstance(one, Loop) and store in stores_in([one]):
            return {one.index: one.extent} | _steps_around(store, one)
    return {}


def _without(body: Sequence[Statement], main: Loop, early: Sequence[Statement]) -> list[Statement]:
    kept = dataclasses.replace(main, body=tuple(one for one in main.body if one not in early))
    return [kept if one is main else one for one in body if one not in early and (one is not main or kept.body)]


class _Cutter:
    def __init__(
        self, context: Context, main: Loop, count: Expr | None, early: Sequence[Statement], chunked: Chunked | None
    ) -> None:
        """A chunked recurrence keeps only the products that have its columns, and shares every other reduction."""
        self.context, self.main, self.count, self.early, self.chunked = context, main, count, early, chunked
        self.ready = {store.tensor for store in stores_in(early)}
        self.cuts: list[Store] = []
        self.made: dict[Hashable, tuple[Tensor, list[int]]] = {}
        self.done: dict[Hashable, Expr] = {}
        self.form, self.states = Forms(), cache(self._states)
        inside = (store.tensor for store in stores_in(one for one in early if one in main.body))
        self.wider = {
            one: dataclasses.replace(one, shape=(maximum(count, 0), *one.shape))
            for one in inside
            if count and one.role == "state"
        }
        """The states that gain an axis for the step."""
        self.widen = Rewriter(self._widened)

    def split(self, rest: Sequence[Statement]) -> tuple[list[Statement], list[Statement]]:
        steps = {self.main.index: (const(0), self.count or self.main.extent)}
        moved = [
            self.for_all_steps(self.statement(one, steps, True)) if one in self.main.body else one for one in self.early
        ]
        rest = [self.statement(one, {}, False) for one in rest]
        # Those of one depth are neighbours, so that they can share a dispatch.
        depths = dict.fromkeys([*self.ready, *self.wider.values()], _AFTER_STATES)
        for one in self.cuts:
            depths[one.tensor] = 1 + max((depths.get(tensor, 0) for tensor in tensors_read([one])), default=0)
        cuts = sorted(self.cuts, key=lambda one: depths[one.tensor])
        before = [one for one in cuts if depths[one.tensor] < _AFTER_STATES]
        return [*before, *moved, *cuts[len(before) :]], rest

    def _states(self, value: Expr) -> frozenset[Tensor]:
        own = [value.attr] if value.op == "load" and value.attr.role == "state" else []
        return frozenset(own).union(*map(self.states, value.args))

    def _widened(self, value: Expr) -> Expr:
        if value.op != "load" or value.attr not in self.wider:
            return value
        return node("load", value.dtype, (self.main.index, *value.args), self.wider[value.attr])

    def for_all_steps(self, one: Statement) -> Statement:
        assert self.count
        step = {self.main.index: self.count}
        if isinstance(one, Loop):
            ends = [self.widen(one.extent), self.widen(one.first)]
            rows = (step if any(self.main.index in end.free for end in ends) else {}) | one.rows
            return Loop(one.index, ends[0], tuple(map(self.for_all_steps, one.body)), one.text, rows, ends[1])
        one = map_store(one, self.widen)
        if one.tensor not in self.wider:
            return dataclasses.replace(one, domain=along_memory(step | one.domain, one.subscripts))
        wide = self.wider[one.tensor]
        at = (self.main.index, *one.subscripts)
        return Store(wide, at, one.value, {self.main.index: wide.shape[0]} | one.domain, one.guard, one.text)

    def statement(self, one: Statement, steps: Ranges, moves: bool) -> Statement:
        if isinstance(one, Loop):
            inner = {**steps, one.index: (const(0), host_count(one) or one.extent)}
            ranges = {**steps, **ranges_of(one.rows)}
            extent, first = (self.visit(end, ranges, None, moves) for end in (one.extent, one.first))
            body = tuple(self.statement(line, inner, moves) for line in one.body)
            return dataclasses.replace(one, extent=extent, first=first, body=body)
        column, ranges = self.chunked.columns.get(one) if self.chunked else None, {**steps, **ranges_of(one.domain)}
        return map_store(one, partial(self.visit, ranges=ranges, column=column, moves=moves))

    def visit(self, value: Expr, ranges: Ranges, column: Expr | None, moves: bool, operand: bool = False) -> Expr:
        """`moves` says that the statement goes first itself, and so keeps its own reads of the early states."""
        states = self.states(value)
        if not value.heavy and (moves or states.isdisjoint(self.ready)):
            return value
        # A state that is declared in the loop is another at each step, though no read of it names the step.
        step = [self.main.index] * (not states.isdisjoint(self.wider))
        key = (value, column, moves, operand, *[(one, ranges[one]) for one in ranges if one in {*value.free, *step}])
        if key not in self.done:
            free = states <= (set() if moves else self.ready) and value.op not in ("segment", "terms")
            domain = domain_of(self.widen(value), ranges) if free else None
            if domain is None and value.op == "load" and value.attr in self.ready and not moves:
                self.done[key] = self.from_copy(self.descend(value, ranges, column, moves))
            elif domain is not None and (order := self.worth_cutting(value, domain, column, operand)) is not None:
                self.done[key] = self.cut(value, order, ranges)
            else:
                self.done[key] = self.descend(value, ranges, column, moves)
        return self.done[key]

    def descend(self, value: Expr, ranges: Ranges, column: Expr | None, moves: bool) -> Expr:
        if not (column in value.free and (factors := factors_of(value))):
            return with_operands(value, ranges, partial(self.visit, column=column, moves=moves))
        # Each workgroup has some of the columns, and would compute the other operand anew.
        left = {one for one in factors if column not in one.free and len(one.free - {value.attr[1]}) > 0}

        def term(part: Expr, inner: Ranges) -> Expr:
            if part.op == "mul" and part not in factors:
                return with_operands(part, inner, term)
            return self.visit(part, inner, column, moves, part in left and operand_type([part]) != "f32")

        return with_operands(value, ranges, term)

    def worth_cutting(self, value: Expr, domain: Domain, column: Expr | None, operand: bool) -> Domain | None:
        """If a value is to be stored: its indices, in the order of their axes."""
        tops = [one for one in walk([value], lambda one: not _is_source(one)) if _is_source(one)]
        whole = [one for one in tops if self.widen(one).free == self.widen(value).free]
        if any(self.is_kept(one, column) for one in tops):
            return None
        for one in whole:
            if one.op == "reduce" and (found := contract_form.match(one, domain)):
                layout = found[0]
                return {index: domain[index] for index in (*layout.batch, *layout.rows, *layout.columns)}
        early_state = any(one.op == "load" for one in whole)
        if not (operand or early_state or value.op == "attend" or (self.chunked and value.op == "reduce")):
            return None
        outer = {self.main.index, *(self.chunked.outer if self.chunked else ())}
        return dict(sorted(domain.items(), key=lambda item: item[0] not in outer))

    def is_kept(self, value: Expr, column: Expr | None) -> bool:
        return column in value.free and len([one for one in factors_of(value) if value.attr[1] in one.free]) > 1

    def cut(self, value: Expr, domain: Domain, ranges: Ranges) -> Expr:
        number, indices = self.form(self.widen(value))
        if (key := (number, *[domain[one] for one in indices])) not in self.made:
            rest = self.of_small_parts(value, ranges) if self.chunked else value
            dtype = operand_type([rest]) if value.dtype == "f32" else value.dtype
            label = self.label_of(value)
            tensor = self.context.new_scratch(label, dtype, [maximum(extent, 0) for extent in domain.values()])
            # With the same indices as an earlier one, a product can share that one's pass and operands.
            alike = next((one.domain for one in self.cuts if one.tensor.shape == tensor.shape), domain)
            alike = alike if len(alike) == len(domain) else domain
            rest = replace(convert(self.widen(rest), dtype), dict(zip(domain, alike, strict=True)))
            self.cuts.append(Store(tensor, tuple(alike) or (const(0),), rest, alike, text=label))
            self.made[key] = tensor, [indices.index(one) for one in domain]
        tensor, axes = self.made[key]
        return convert(tensor.read([indices[axis] for axis in axes] or [const(0)]), value.dtype)

    def from_copy(self, load: Expr) -> Expr:
        """A read of an early state at places that the host cannot bound."""
        load = self.widen(load)
        if load.attr not in self.made:
            copy = self.context.new_scratch(name_of(load.attr), load.dtype, load.attr.shape)
            self.cuts.append(copy_store(load.attr, copy))
            self.made[load.attr] = copy, []
        return node("load", load.dtype, load.args, self.made[load.attr][0])

    def of_small_parts(self, value: Expr, ranges: Ranges) -> Expr:
        """With the reductions that lack some of its indices, such as a norm, stored too, for others to share."""

        def part(one: Expr, inner: Ranges) -> Expr:
            if not one.heavy:
                return one
            if one.op == "reduce" and (inner is not ranges or one.free != value.free) and not self.states(one):
                return self.visit(one, inner, None, True)
            if (one, id(inner)) not in done:
                done[one, id(inner)] = with_operands(one, inner, part), inner
            return done[one, id(inner)][0]

        done: dict[tuple[Expr, int], tuple[Expr, Ranges]] = {}
        return part(value, ranges)

    def label_of(self, value: Expr) -> str:
        """The name of the definition, whatever indices it is read at."""
        labels = {self.form(one)[0]: label for one, label in self.context.program.labels.items() if one.free}
        within = (one for one in walk([value], lambda one: one.op != "reduce") if one.heavy)
        usual = f"{value.attr[0]}_over_{value.attr[1].attr}" if value.op == "reduce" else "ahead"
        return next((labels[number] for one in within if (number := self.form(one)[0]) in labels), usual)

    def is_modest(self, body: Sequence[Statement]) -> bool:
        """Whether the scratch is about as small as the states, and the tensors that the steps go through."""
        stores = list(stores_in(body))
        accesses = [(one.attr, one.args) for one in loads_in(expressions_of(stores))]
        accesses += [(one.tensor, one.subscripts) for one in stores]
        streamed = {tensor for tensor, at in accesses if any(self.main.index in one.free for one in at)}
        states = {name_of(one.tensor): one.tensor for one in stores if one.tensor.role == "state"}
        scratch = _bytes(one.tensor for one in self.cuts)
        return scratch <= _MOST_SCRATCH * _bytes([*streamed, *states.values()])


def _is_source(value: Expr) -> bool:
    return value.op in ("reduce", "attend") or (value.op == "load" and value.attr.role == "state")


def _bytes(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        sizes = dict.fromkeys(map(host.name_of, host.inputs(tensor.shape)), _PROBE)
        total += DTYPES[tensor.dtype].size * math.prod(host.evaluate(extent, sizes) for extent in tensor.shape)
    return total
