"""Fission: cuts a store into passes that each fit a schedule, with scratch tensors between them.

A reduction is cut out when it would get matrix units in a pass of its own, or when it would otherwise be computed
over and over. What cannot be cut, because its indices have ranges that only the device knows, stays where it is.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from deg.compiler.ir import host, ordering, reductions, shadows
from deg.compiler.ir.algebra import convert, maximum, rebuild, replace
from deg.compiler.ir.bounds import Ranges, host_limit, never_negative
from deg.compiler.ir.expr import BINDERS, Expr, const, index, node, walk
from deg.compiler.ir.program import Domain, Store, Tensor, map_store
from deg.compiler.passes.blocks import split_blocks
from deg.compiler.passes.long_sums import is_part
from deg.compiler.schedules import attention_form, contract_form, rows
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import operand_type
from deg.compiler.schedules.parts.places import ranges_of

_MANY_COLUMNS = 512  # from here, storing an operand costs less than computing it in each tile


class Schedule(Enum):
    ROWS = auto()
    CONTRACT = auto()
    ATTEND = auto()
    SIEVE = auto()
    SORT = auto()


@dataclass(frozen=True)
class Pass:
    schedule: Schedule
    stores: tuple[Store, ...]
    key: Hashable = None
    """Neighbouring passes with one schedule and one key can be fused."""


def _matrix_work(value: Expr, domain: Domain, context: Context) -> tuple[Schedule, Hashable] | None:
    if value.op == "attend":
        tiled = attention_form.match(value, domain, context.program)
        return (Schedule.ATTEND, reductions.log_sum_exp(value)) if tiled else None
    found = contract_form.match(value, domain, context.target.multiplies_bytes)
    return found and (Schedule.CONTRACT, found[0])


def _describe(heavy: Expr) -> str:
    return "attention" if heavy.op == "attend" else f"{heavy.attr[0]}_over_{heavy.attr[1].attr}"


def domain_of(value: Expr, ranges: Ranges) -> Domain | None:
    """A box that holds every point at which `value` is needed, if the host can size one."""
    domain = {}
    for one, (low, high) in ranges.items():
        if one in value.free:
            limit = high if host.is_host(high) else host_limit(high, ranges)
            if limit is None or not never_negative(low, ranges):
                return None
            domain[one] = limit
    return dict(sorted(domain.items(), key=lambda item: not is_part(item[0])))


def with_operands(value: Expr, ranges: Ranges, visit: Callable[[Expr, Ranges], Expr]) -> Expr:
    """The same operation on what `visit` makes of its operands, each with the ranges that it stands in."""
    if value.op not in BINDERS:
        return rebuild(value, [visit(arg, ranges) for arg in value.args])
    low, high = (visit(end, ranges) for end in value.args[:2])
    bound = value.attr[1]
    inner = shadows.inside(ranges, bound, low, high)
    return node(value.op, value.dtype, (low, high, *[visit(arg, inner) for arg in value.args[2:]]), value.attr)


class Fission:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.made: dict[Hashable, Tensor] = {}

    def passes(self, store: Store) -> list[Pass]:
        """The passes that carry out a store, its own last."""
        store = split_blocks(attention_form.split_groups(store))
        store = map_store(store, partial(replace, changes=self.already_made(store)))
        tops = rows.outermost_heavy(store.expressions)
        kinds = {top: _matrix_work(top, store.domain, self.context) for top in tops}
        kind = next(filter(None, kinds.values()), None)
        anchors = [top for top in tops if kind and kinds[top] == kind]
        kept = set(anchors)
        if kind and kind[0] is Schedule.ATTEND:
            products = [attention_form.products_in(part.args[2], part.attr[1]) for part in anchors[0].args[1:]]
            kept = {anchors[0], *(one.reduction for found in products for one in found)}
        elif kind and isinstance(layout := kind[1], contract_form.Layout) and layout.blocks:
            own = {layout.blocks.index, *layout.columns}
            inside = walk(anchors, lambda one: one.heavy)
            kept = {one for one in inside if one.op == "reduce" and one.free & own and one.free >= {*layout.rows}}
        visitor = _Visitor(self, store, kept, None if kind else rows.column_of([store]))
        if kind and kind[0] is Schedule.CONTRACT:
            visitor.operands = {one for anchor in anchors if (one := self.normalised_operand(anchor, store.domain))}
        result = map_store(store, lambda value: visitor.visit(value, ranges_of(store.domain)))
        if visitor.earlier or result.expressions != store.expressions:
            return [*visitor.earlier, *self.passes(result)]
        if ordering.kind_of(store.value) == ordering.SIEVED:
            return [Pass(Schedule.SIEVE, (store,))]
        if ordering.kind_of(store.value) == ordering.SORTED:
            return [Pass(Schedule.SORT, (store,), store)]
        return [Pass(kind[0], (store,), kind[1]) if kind else Pass(Schedule.ROWS, (store,))]

    def normalised_operand(self, anchor: Expr, domain: Domain) -> Expr | None:
        """A wide product's left operand, if it needs a reduction of each row. One pass then reads the row for both."""
        if not (found := contract_form.match(anchor, domain)):
            return None
        layout, product = found
        parts = rows.outermost_heavy([product.left])
        wide = self.context.typical(contract_form.count_of(layout.columns, layout.of_product(domain))) or 0
        by_row = all(one.op == "reduce" and product.bound not in one.free for one in parts)
        return product.left if wide >= _MANY_COLUMNS and by_row and any(map(rows.is_long, parts)) else None

    def already_made(self, store: Store) -> dict[Expr, Expr]:
        """The store's products that an earlier pass has left in memory, each with the read of it."""
        tops = [top for top in rows.outermost_heavy(store.expressions) if top.free == store.domain.keys()]
        found = {
            top: self.made.get(key_of(top, store.domain)) for top in tops if contract_form.match(top, store.domain)
        }
        return {top: tensor.read(tuple(store.domain)) for top, tensor in found.items() if tensor}


def key_of(value: Expr, domain: Domain) -> Hashable:
    """The same for values that differ only in the names of their indices."""
    return replace(value, {one: index(f"cut.{axis}") for axis, one in enumerate(domain)}), *domain.values()


class _Visitor:
    def __init__(self, fission: Fission, store: Store, kept: set[Expr], column: Expr | None) -> None:
        self.fission, self.store, self.kept, self.column = fission, store, kept, column
        self.operands: set[Expr] = set()
        """These are cut out whole."""
        self.earlier: list[Pass] = []
        self.done: dict[Hashable, Expr] = {}
        self.tops: dict[Expr, frozenset[Expr]] = {}

    def visit(self, value: Expr, ranges: Ranges) -> Expr:
        if not value.heavy:
            return value
        key = (value, *[(one, ranges[one]) for one in ranges if one in value.free])
        if key not in self.done:
            self.done[key] = self.rewrite(value, ranges)
        return self.done[key]

    def heavy_parts(self, value: Expr) -> frozenset[Expr]:
        if value.op in ("reduce", "attend") or not value.heavy:
            return frozenset([value] if value.heavy else [])
        if value not in self.tops:
            self.tops[value] = frozenset().union(*[self.heavy_parts(arg) for arg in value.args])
        return self.tops[value]

    def rewrite(self, value: Expr, ranges: Ranges) -> Expr:
        if value.op not in ("segment", "terms") and (domain := domain_of(value, ranges)) is not None:
            parts = self.heavy_parts(value)
            whole = value in parts or (len(parts) < 4 and value.free != set(self.store.domain) and value.dtype == "f32")
            cut = whole and all(part.free == value.free and self.should_cut(part, domain, ranges) for part in parts)
            if cut or value in self.operands:
                return self.materialise(value, domain)
        return with_operands(value, ranges, self.visit)

    def should_cut(self, part: Expr, domain: Domain, ranges: Ranges) -> bool:
        if part in self.kept:
            return False
        if _matrix_work(part, domain, self.fission.context) or any(
            is_part(one) and one not in self.store.domain for one in part.free
        ):
            return True
        if part.op == "attend" and all(one.args[1] - one.args[0] is const(1) for one in part.args[1:]):
            return False
        if part.op == "reduce" and not rows.is_long(part) and not part.args[2].heavy:
            return False
        if self.kept:
            return True
        # In a rows pass, a reduction is shared along the lanes, and hoisted out of the loops inside its last index.
        order = list(ranges)
        last = max((order.index(one) for one in part.free), default=-1)
        lacking = [one for one in order if one not in part.free and ranges[one][1] is not const(1)]
        return any(one is not self.column and (one in self.store.domain or order.index(one) < last) for one in lacking)

    def materialise(self, value: Expr, domain: Domain) -> Expr:
        context = self.fission.context
        if (found := contract_form.match(value, domain)) and found[0].selection:  # each row of a group is elsewhere
            domain = dict(sorted(domain.items(), key=lambda item: item[0] in found[0].columns))
        key, at = key_of(value, domain), tuple(domain) or (const(0),)
        if key not in self.fission.made:
            dtype = operand_type([value]) if value.dtype == "f32" else value.dtype
            label = context.program.labels.get(value) or _describe(next(iter(rows.outermost_heavy([value]))))
            tensor = context.new_scratch(label, dtype, [maximum(extent, 0) for extent in domain.values()])
            self.earlier += self.fission.passes(Store(tensor, at, convert(value, dtype), domain, text=label))
            self.fission.made[key] = tensor
            context.notes.append(
                f"`{label}` gets a pass and scratch memory of its own: where it stands, it would be computed many "
                "times over, without matrix units, or by too few workgroups"
            )
        return self.fission.made[key].read(at)
