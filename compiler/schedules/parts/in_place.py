"""Decides whether a pass can update a tensor in place, so that every read still sees the value on entry."""

from collections.abc import Iterable, Sequence

from deg.compiler.ir.expr import BINDERS, Expr, static, walk
from deg.compiler.ir.program import Domain, Program, Statement, Store, Tensor, expressions_of, loads_in, stores_in
from deg.compiler.schedules.parts.states import Unfit, slots_of, state_loads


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


def _own_places(subscripts: Sequence[Expr], store: Store, program: Program) -> tuple[Expr, ...]:
    """With `b` for each `slot[b]` that is distinct."""
    return tuple(one for at in subscripts for one in program.told_apart(at, store.domain) or [at])


def _slots(subscripts: Sequence[Expr]) -> list[list[Tensor]]:
    return [[load.attr for load in loads_in([one])] for one in subscripts]


def states_in_place(body: Sequence[Statement], program: Program) -> set[Tensor]:
    """A tensor may be read into the state before the loop, and stored from the same elements after it."""
    stores = list(stores_in(body))
    outputs = [one.tensor for one in stores if one.tensor.role != "state"]
    if len(set(outputs)) < len(outputs):
        raise Unfit("an output is stored twice")
    found = set()
    for writer, load in overwritten_reads(stores):
        if writer.tensor.role == "state":
            continue
        readers = [one for one in stores if load in walk(one.expressions)]
        written = _own_places(writer.subscripts, writer, program)
        sources = [one.attr for one in state_loads([writer.value]) if one.args == written]
        for reader in readers:
            at = (reader.subscripts[0], *load.args[1:]) if load in program.trusted else load.args
            if written != writer.subscripts:
                at = _own_places(load.args, reader, program) if _slots(load.args) == _slots(writer.subscripts) else ()
            direct = reader in body and writer in body and stores.index(reader) < stores.index(writer)
            same = reader.tensor.role == "state" and at == reader.subscripts and not reader.value.heavy
            widest = len(at) == max(len(one.tensor.shape) for one in stores if one.tensor.role == "state")
            if not (direct and same and widest and slots_of(reader.tensor) in map(slots_of, sources)):
                raise Hazard(writer.tensor)
        found.add(writer.tensor)
    return found
