"""Finds the syntax that a part of the index IR came from. The IR keeps only names, so this goes by those."""

import ast
import re
from functools import cached_property

from deg.compiler.front.spec import Spec
from deg.compiler.ir.expr import Expr, walk


def own_name(name: str) -> str:
    """The spec's name for an index or a tensor, without what the compiler has added to it."""
    return re.split(r"[.']", name)[0]


class SpecLines:
    def __init__(self, spec: Spec, labels: dict[Expr, str]) -> None:
        self.spec, self.labels = spec, labels
        self.body = [one for statement in spec.syntax.body for one in ast.walk(statement)]

    @cached_property
    def _statements(self) -> dict[str, ast.stmt]:
        """By their text, and a definition also by its name."""
        quote, found = self.spec.source.quote, dict[str, ast.stmt]()
        for one in reversed(self.body):
            if isinstance(one, ast.For):
                found[f"for {quote(one.target)} in {quote(one.iter)}:"] = one
            elif isinstance(one, ast.Assign | ast.AugAssign):
                target = one.targets[0] if isinstance(one, ast.Assign) else one.target
                found[quote(one)] = found[quote(target).partition("[")[0]] = one
        return found

    @cached_property
    def _comprehensions(self) -> dict[str, list[tuple[ast.expr, set[str]]]]:
        """By each index, with the names that each uses. The kernel's come first, then those of the helpers it calls."""
        helpers = {one.name: one for one in self.spec.source.parse().body if isinstance(one, ast.FunctionDef)}
        helpers.pop(self.spec.name, None)
        nodes, found = list(self.body), dict[str, list[tuple[ast.expr, set[str]]]]()
        for one in nodes:
            if isinstance(one, ast.Name) and one.id in helpers:
                nodes += ast.walk(helpers.pop(one.id))
            elif isinstance(one, ast.GeneratorExp | ast.DictComp):
                names = {part.id for part in ast.walk(one) if isinstance(part, ast.Name)}
                for clause in one.generators:
                    found.setdefault(self.spec.source.quote(clause.target), []).append((one, names))
        return found

    def statement(self, text: str) -> ast.stmt | ast.expr | None:
        """The one that a store's text quotes or names."""
        index = text.partition("_over_")[2]  # as fission calls a reduction that has no name
        return self._statements.get(text) or (self.comprehension(index) if index in self._comprehensions else None)

    def comprehension(self, index: str, value: Expr | None = None) -> ast.stmt | ast.expr:
        """The one over this index that shares the most names with `value`, and has the fewest others."""
        parts = list(walk([value])) if value is not None else []
        names = {own_name(one.attr.name) for one in parts if one.op == "load"}
        names |= {self.labels[one] for one in parts if one in self.labels}
        tensors = {name for name, one in self.spec.parameters.items() if one.is_tensor} | self._statements.keys()
        if not (candidates := self._comprehensions.get(own_name(index))):
            return self.spec.syntax
        return max(candidates, key=lambda one: len(one[1] & names) - len(one[1] & tensors - names))[0]

    def read_of(self, name: str) -> ast.AST:
        """The first read of a tensor that is not at the very place that its line stores to."""
        for line in (one for one in self.body if isinstance(one, ast.Assign | ast.AugAssign)):
            stored = ast.unparse(line.targets[0] if isinstance(line, ast.Assign) else line.target)
            for one in ast.walk(line.value):
                if isinstance(one, ast.Subscript) and ast.unparse(one.value) == name and ast.unparse(one) != stored:
                    return one
        return self.spec.parameters[name].syntax if name in self.spec.parameters else self.spec.syntax

    def loop(self) -> ast.AST:
        return next((one for one in self.body if isinstance(one, ast.For)), self.spec.syntax)

    def option(self, name: str) -> ast.AST:
        """A keyword of `@kernel`."""
        keywords = (one for mark in self.spec.syntax.decorator_list for one in getattr(mark, "keywords", ()))
        return next((one for one in keywords if one.arg == name), self.spec.syntax)
