"""Tells which expressions of the index IR differ only in the names of their indices."""

from collections.abc import Hashable

from deg.compiler.ir.expr import BINDERS, Expr

Form = tuple[int, tuple[Expr, ...]]
"""A number that such expressions share, and this one's free indices in the order in which they appear."""


class Forms:
    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.known: dict[Expr, Form] = {}

    def __call__(self, value: Expr) -> Form:
        if value not in self.known:
            self.known[value] = (-1, (value,)) if value.op == "index" else self._of_operation(value)
        return self.known[value]

    def _of_operation(self, value: Expr) -> Form:
        attr, bound = value.attr if value.op in BINDERS else (value.attr if value.args else value, None)
        indices: dict[Expr, int] = {}
        operands = []
        for place, (number, own) in enumerate(map(self, value.args)):
            at = [-1 if one is bound and place >= 2 else indices.setdefault(one, len(indices)) for one in own]
            operands.append((number, *at))
        return self.numbers.setdefault((value.op, value.dtype, attr, *operands), len(self.numbers)), tuple(indices)
