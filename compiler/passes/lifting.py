"""What passes share that lift a value out of a store, into a scratch tensor that an earlier store fills."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial

from deg.compiler.ir.algebra import maximum, replace
from deg.compiler.ir.bounds import Ranges
from deg.compiler.ir.expr import Expr, const, index, node
from deg.compiler.ir.program import Domain, Store, map_store
from deg.compiler.passes.fission import domain_of, with_operands
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.places import ranges_of
from deg.compiler.schedules.rows import outermost_heavy

Rule = Callable[[Expr, Ranges], Expr]
Test = Callable[[Expr], bool]


class Lifter:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.stores: list[Store] = []
        self.made: dict[Hashable, Store] = {}

    def rewrite(
        self, stores: Iterable[Store], rule: Rule, enter: Test = lambda one: one.heavy, chosen: Test = lambda _: True
    ) -> list[Store]:
        """Applies a rule from the inside out, with the ranges that a value stands in. The tests see it as it was."""
        done: dict[Hashable, Expr] = {}

        def visit(value: Expr, ranges: Ranges) -> Expr:
            if not enter(value):
                return value
            key = (value, *[(one, ranges[one]) for one in ranges if one in value.free])
            if key not in done:
                new = with_operands(value, ranges, visit)
                done[key] = rule(new, ranges) if chosen(value) else new
            return done[key]

        for store in stores:
            self.stores.append(map_store(store, partial(visit, ranges=ranges_of(store.domain))))
        return self.stores

    def lift(self, name: str, value: Expr, domain: Domain) -> Expr:
        """A load that gives `value` within `domain`. Values that differ only in the names of indices share a tensor."""
        key = (anonymous(value, domain), *domain.values())
        at = tuple(domain) or (const(0),)
        if key not in self.made:
            domain = {one: maximum(extent, 0) for one, extent in domain.items()}
            tensor = self.context.new_scratch(name, value.dtype, domain.values())
            self.made[key] = Store(tensor, at, value, domain, text=name)
            self.stores.append(self.made[key])
        return node("load", value.dtype, at, self.made[key].tensor)

    def note(self, text: str) -> None:
        self.context.notes.append(text)


def anonymous(value: Expr, indices: Iterable[Expr]) -> Expr:
    """With these indices, and its own if it is a reduction, named by their places."""
    changes = {one: index(f"lifted.{axis}") for axis, one in enumerate(indices)}
    if value.op != "reduce":
        return replace(value, changes)
    (kind, bound), own = value.attr, index("lifted.term")
    ends = [replace(end, changes) for end in value.args[:2]]
    return node("reduce", value.dtype, (*ends, replace(value.args[2], changes | {bound: own})), (kind, own))


def box_of(indices: Iterable[Expr], ranges: Ranges) -> Domain | None:
    """A box that holds every value of these indices, if the host can size one."""
    return domain_of(node("terms", "i32", tuple(indices)), ranges)


def is_costly(term: Expr, bound: Expr) -> bool:
    """Whether each term has a reduction of its own, which had better be taken once."""
    return any(bound in one.free for one in outermost_heavy([term]))


def read_at(load: Expr, last: Expr) -> Expr:
    """The same load at another place on its last axis."""
    return node("load", load.dtype, (*load.args[:-1], last), load.attr)
