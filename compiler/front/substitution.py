"""Puts subscripts in the place of a definition's indices, without visiting any node twice for the same ones."""

from collections.abc import Mapping

from deg.compiler.ir.algebra import rebuild
from deg.compiler.ir.expr import BINDERS, NOTHING, Expr, fresh_index, node

Changes = frozenset[tuple[Expr, Expr]]


class Substitutions:
    """Remembers each result under just the changes that reach the node, so that all uses in a kernel share it."""

    def __init__(self) -> None:
        self._done: dict[tuple[Expr, Changes], Expr] = {}

    def __len__(self) -> int:
        """The nodes that have been rebuilt."""
        return len(self._done)

    def apply(self, root: Expr, changes: Mapping[Expr, Expr]) -> Expr:
        """The keys of `changes` are indices."""
        return self._visit(root, frozenset((old, new) for old, new in changes.items() if old is not new))

    def _visit(self, value: Expr, changes: Changes) -> Expr:
        changes = frozenset([change for change in changes if change[0] in value.free])
        if not changes:
            return value
        if value.op == "index":
            return dict(changes)[value]
        if (value, changes) not in self._done:
            if value.op in BINDERS:
                self._done[value, changes] = self._visit_binder(value, changes)
            else:
                self._done[value, changes] = rebuild(value, [self._visit(arg, changes) for arg in value.args])
        return self._done[value, changes]

    def _visit_binder(self, binder: Expr, changes: Changes) -> Expr:
        kind, bound = binder.attr
        inner = {old: new for old, new in changes if old is not bound}
        incoming = NOTHING.union(*[new.free for new in inner.values()])
        if bound in incoming:  # it would capture one. The fewest primes will do, so a deep nest repeats its names.
            inner[bound] = bound = fresh_index(bound.attr.rstrip("'"), incoming | binder.free)
        ends = [self._visit(end, changes) for end in binder.args[:2]]
        bodies = [self.apply(body, inner) for body in binder.args[2:]]
        return node(binder.op, bodies[-1].dtype, (*ends, *bodies), (kind, bound))
