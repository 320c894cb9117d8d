"""Joins stores: those to the same elements into one, and neighbours of one schedule into one pass."""

import dataclasses
from collections.abc import Iterable, Sequence

from deg.compiler.ir.algebra import convert, select, widen
from deg.compiler.ir.expr import const
from deg.compiler.ir.program import Loop, Program, Statement, Store, Tensor, tensors_read
from deg.compiler.passes.fission import Pass, Schedule
from deg.compiler.schedules import rows


def join_stores(program: Program) -> Program:
    """Makes one store of those to the same elements of an output, as the two sides of an `if` often are."""
    return dataclasses.replace(program, body=tuple(_joined(program.body)))


def _joined(body: Sequence[Statement]) -> list[Statement]:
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


def fuse(passes: Iterable[Pass]) -> list[Pass]:
    fused: list[Pass] = []
    for new in passes:
        joins = fused and _fuses(fused[-1], new)
        fused.append(dataclasses.replace(new, stores=fused.pop().stores + new.stores) if joins else new)
    return fused


def _fuses(first: Pass, second: Pass) -> bool:
    (store,) = second.stores
    written = {one.tensor for one in first.stores}
    needs = {tensor for tensor in tensors_read([store]) if not tensor.is_argument} | {store.tensor}
    overwrites = not store.tensor.is_argument and store.tensor in tensors_read(first.stores)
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
    if first.schedule is Schedule.ATTEND:
        values = {top for one in (*first.stores, store) for top in rows.outermost_heavy(one.expressions)}
        return sum(top.attr == "value" for top in values) <= 1 and set(short) <= set(long)
    if short == long:
        return first.schedule is not Schedule.ROWS or rows.column_of(first.stores) is rows.column_of([store])
    per_row = first.schedule is Schedule.ROWS and short == long[:-1]
    return per_row and rows.column_of([*first.stores, store]) is long[-1][0]
