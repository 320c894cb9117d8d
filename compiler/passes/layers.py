"""Cuts a deep nest of reductions into layers, each stored once in scratch memory.

An unrolled iteration reads each round's result under several names of indices, inside and outside the next round's
sums. Fission would meet it anew each time, and would look through the whole nest at every level. This goes from the
inside out, so what fission gets is shallow.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache, partial

from deg.compiler.ir.algebra import convert, maximum
from deg.compiler.ir.bounds import Ranges
from deg.compiler.ir.expr import BINDERS, Expr, const, walk
from deg.compiler.ir.forms import Forms
from deg.compiler.ir.program import Store, Tensor, expressions_of, map_store
from deg.compiler.passes.fission import domain_of, with_operands
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import operand_type
from deg.compiler.schedules.parts.places import ranges_of

_DEEPEST = 4  # reductions inside one another, up to which a store is left to fission
_LAYER = 2


def cut_layers(stores: Sequence[Store], context: Context) -> list[Store]:
    cutter = _Cutter(context)
    if all(cutter.depth(part) <= _DEEPEST for part in expressions_of(stores)):
        return list(stores)
    context.notes.append(f"reductions nest more than {_DEEPEST} deep, so their layers get passes of their own")
    forms = {cutter.form(one)[0]: one for one in walk(expressions_of(stores), lambda one: one.heavy) if one.heavy}
    cutter.uses.update(cutter.form(arg)[0] for one in forms.values() for arg in one.args)
    for store in stores:
        cutter.stores.append(map_store(store, partial(cutter.visit, ranges=ranges_of(store.domain))))
    return cutter.stores


class _Cutter:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.stores: list[Store] = []
        self.uses: Counter[int] = Counter()
        self.done: dict[Hashable, Expr] = {}
        self.made: dict[Hashable, tuple[Tensor, list[int]]] = {}
        """Each layer, with the index of its form that each of its axes stands for."""
        self.depth, self.form = cache(self._depth), Forms()

    def _depth(self, value: Expr) -> int:
        return (value.op in BINDERS) + max(map(self.depth, value.args)) if value.heavy else 0

    def visit(self, value: Expr, ranges: Ranges) -> Expr:
        if not value.heavy:
            return value
        key = (value, *[(one, ranges[one]) for one in ranges if one in value.free])
        if key not in self.done:
            self.done[key] = self.layer(value, ranges)
        return self.done[key]

    def layer(self, value: Expr, ranges: Ranges) -> Expr:
        if value.op in ("segment", "terms") or (domain := domain_of(value, ranges)) is None:
            return with_operands(value, ranges, self.visit)
        number, indices = self.form(value)
        key = (number, *[domain[one] for one in indices])
        if key not in self.made:
            rest = with_operands(value, ranges, self.visit)
            ends_layer = self.uses[number] > 1 or (value.op in ("reduce", "attend") and self.depth(rest) > _LAYER)
            if not (ends_layer and self.depth(rest) >= _LAYER and value.dtype in ("f32", "f64", "i32")):
                return rest
            dtype = operand_type([rest]) if value.dtype == "f32" else value.dtype
            label = self.context.program.labels.get(value, "layer")
            tensor = self.context.new_scratch(label, dtype, [maximum(extent, 0) for extent in domain.values()])
            self.stores.append(Store(tensor, tuple(domain) or (const(0),), convert(rest, dtype), domain, text=label))
            self.made[key] = tensor, [indices.index(one) for one in domain]
        tensor, axes = self.made[key]
        return tensor.read([indices[axis] for axis in axes] or [const(0)])
