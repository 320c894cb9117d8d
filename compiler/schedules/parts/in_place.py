"""Decides whether a pass can update a tensor in place, so that every read still sees the value on entry."""

from collections.abc import Iterable, Sequence

from deg.compiler.ir.expr import BINDERS, Expr, static, walk
from deg.compiler.ir.program import Domain, Program, Store, Tensor, expressions_of, loads_in


class Hazard(Exception):
    """A pass would read part of this tensor after some workgroup had overwritten it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def overwritten_reads(stores: Sequence[Store]) -> list[tuple[Store, Expr]]:
    """The loads, in these stores, of tensors that one of them writes: each with that store."""
    writers = {store.tensor: store for store in stores}
    loads = loads_in(expressions_of(stores))
    return [(writers[load.attr], load) for load in loads if load.attr in writers]


def crossings(store: Store, load: Expr, domain: Domain, bound: set[Expr], program: Program) -> set[Expr]:
    """The indices of `domain` along which `load` may read what another point of `store` writes."""
    same = {
        written
        for axis, (written, read) in enumerate(zip(store.subscripts, load.args, strict=True))
        if (read is written and read not in bound) or (axis == 0 and load in program.trusted)
    }
    same |= {one for written in same for one in program.told_apart(written, domain) if written.free.isdisjoint(bound)}
    return {one for one, extent in domain.items() if one not in same and static(extent) != 1}


def check_in_place(stores: Sequence[Store], domain: Domain, whole: Iterable[Expr], program: Program) -> bool:
    """Whether the stores update a tensor in place. Raises Hazard unless every crossing stays within one tile."""
    pairs = overwritten_reads(stores)
    binders = [one for one in walk(expressions_of(stores)) if one.op in BINDERS]
    for store, load in pairs:
        bound = {one.attr[1] for one in binders if one.attr[1] in domain and load in loads_in([one])}
        if not crossings(store, load, domain, bound, program) <= set(whole):
            raise Hazard(store.tensor)
    return bool(pairs)
