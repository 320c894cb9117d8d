"""Reads the structure of an `attend`: which indices are queries, which share their keys, and where the products are."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from deg.compiler.ir import host, reductions
from deg.compiler.ir.algebra import replace
from deg.compiler.ir.expr import BINDERS, Expr, const, fresh_index, static, walk
from deg.compiler.ir.origins import origin_of
from deg.compiler.ir.program import Domain, Program, Store, loads_in, map_store
from deg.compiler.schedules.parts.factors import Product, separate
from deg.compiler.schedules.rows import outermost_heavy


@dataclass(frozen=True, eq=False)
class Segment:
    node: Expr
    key: Expr
    low: Expr
    high: Expr
    score: Expr
    value: Expr
    products: tuple[Product, ...]
    """Each has the query on its left and the key on its right."""
    own: frozenset[Expr]
    """Rows that differ in one of these indices have different keys."""
    selectors: tuple[Expr, ...]
    """Integers read from tensors, such as an offset into a pool. Rows that agree in them, and in `own`, share keys."""
    origin: Expr
    """Where the row's sequence begins, or this stretch of it. Blocks and chunks count from the sequence's first key."""
    before: tuple[Segment, ...] = ()
    """The earlier segments of its sequence."""
    end: Expr | None = None
    """If another segment continues it: where its stretch ends. A row's own range may end sooner."""

    @property
    def is_single(self) -> bool:
        return self.high - self.low is const(1) and self.key not in self.score.free | self.value.free


@dataclass(frozen=True, eq=False)
class Attention:
    node: Expr
    rows: Domain
    columns: Domain
    """The indices that only the values depend on."""
    segments: tuple[Segment, ...]

    @property
    def ranged(self) -> list[Segment]:
        return [one for one in self.segments if not one.is_single]


def match(node: Expr, domain: Domain, program: Program) -> Attention | None:
    if node.op != "attend" or node.free != set(domain):
        return None
    scored = reductions.log_sum_exp(node).free
    rows = {one: extent for one, extent in domain.items() if one in scored}
    segments = tuple(_segment(part, frozenset(rows), program.rows_in(rows)) for part in node.args[1:])
    if not any(one.products for one in segments):
        return None
    return Attention(node, rows, {one: extent for one, extent in domain.items() if one not in scored}, segments)


def _segment(node: Expr, rows: frozenset[Expr], batch: frozenset[Expr]) -> Segment:
    key, (low, high, score, value) = node.attr[1], node.args
    products = products_in(score, key)
    anchors = _anchors([value, *(one.right for one in products)], rows)
    read = [one for one in anchors if one.dtype == "i32" and loads_in([one])]
    own = frozenset(index for one in anchors if one not in read for index in one.free)
    selectors = tuple(one for one in read if one.free - own)
    return Segment(node, key, low, high, score, value, tuple(products), own, selectors, origin_of(low, batch))


def products_in(score: Expr, key: Expr) -> list[Product]:
    found = [separate(reduction, lambda factor: key in factor.free) for reduction in outermost_heavy([score])]
    return [one for one in found if one and host.is_host(one.ends[0]) and host.is_host(one.ends[1])]


def _anchors(roots: Iterable[Expr], rows: frozenset[Expr]) -> list[Expr]:
    """The largest parts of these expressions that depend on the row and on nothing else."""
    return [found for found in walk(roots, lambda one: not one.free <= rows) if found.free and found.free <= rows]


def split_groups(store: Store) -> Store:
    """Splits each index that an attend sees as `h // G` in two, so that the heads of a group can share a tile."""
    nodes = list(walk(one for one in outermost_heavy(store.expressions) if one.op == "attend"))
    for found in nodes:
        if found.op != "floordiv" or (head := found.args[0]) not in store.domain:
            continue
        members, heads = static(found.args[1]), static(store.domain[head])
        if not members or members < 0 or not heads or heads % members:
            continue
        taken = [*store.domain, *(one.attr[1] for one in nodes if one.op in BINDERS)]
        group, member = (fresh_index(f"{head.attr}_{part}", taken) for part in ("group", "member"))
        changes = {found: group, head % members: member, head: group * members + member}
        domain: Domain = {}
        for one, extent in store.domain.items():
            domain |= {group: const(heads // members), member: const(members)} if one is head else {one: extent}
        return split_groups(dataclasses.replace(map_store(store, partial(replace, changes=changes)), domain=domain))
    return store
