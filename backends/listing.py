"""Turns instructions over a DAG into lines of text, for a template to lay out. Every target shares this.

A value that is used twice, or that the spec names, gets a line and a name of its own. The rest are written in place.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import jinja2

from deg import templates
from deg.compiler.ir.expr import Expr, walk
from deg.compiler.ir.tile import Block, Comment, Defining, Evaluate, For, If, Instruction, Stage, expressions, targets

ATOM, PRODUCT, SUM, OTHER = range(4)
_LEVELS = {" * ": PRODUCT, " / ": PRODUCT, " + ": SUM, " - ": SUM}
_COMPARE = ("<", "<=", ">=", "==", "!=")
_LONGEST_INLINE = 72
_QUOTED = 30


class Text(NamedTuple):
    code: str
    level: int = ATOM
    """How loosely it binds."""

    def within(self, level: int) -> str:
        return self.code if self.level <= level else f"({self.code})"


@dataclass
class Line:
    """What a template needs to spell one instruction."""

    kind: str
    """Which form of the template's `block` macro."""
    name: str = ""
    args: list[str] = field(default_factory=list)
    dtype: str = ""
    body: list[Line] = field(default_factory=list)


@cache
def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(templates.__file__).parent)
    environment = jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(comment=comment, excerpt=excerpt)
    return environment


def excerpt(spec: str) -> list[str]:
    """The first lines of a spec. Every pass quotes them, so all of a long one would make its code quadratic."""
    lines = spec.split("\n", _QUOTED)
    return [line[:200] for line in lines[:_QUOTED]] + ["..."] * (len(lines) > _QUOTED)


def comment(text: str) -> str:
    """Text that stays on one line of a comment in any target: printable ASCII, with no backslash."""
    return re.sub(r"[^ -\[\]-~]", "?", text.expandtabs(4)).rstrip()


@lru_cache(4096)
def identifier(name: str) -> str:
    """An ASCII name with no doubled or outer underscore, and clear of GLSL's reserved prefix."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    word = re.sub("[^A-Za-z0-9]+", "_", plain).strip("_")[:48].rstrip("_")
    return word if re.match("(?!(gl|GL)(_|$))[A-Za-z]", word) else f"v{word}"


class Namer:
    """Gives distinct names. None can be a keyword of any target, since each ends in a number or a given suffix."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.given: set[str] = set()

    def local(self, hint: str) -> str:
        word = identifier(hint)
        self.counts[word] += 1
        return f"{word}_{self.counts[word] - 1}"

    def suffixed(self, hint: str, suffix: str) -> str:
        name = identifier(hint) + suffix
        while name in self.given:
            name = self.local(hint) + suffix
        self.given.add(name)
        return name


def spell(form: str, operands: list[Text]) -> Text:
    """Fills in an entry of a dialect's table: a bare infix operator such as ` + `, or a format.

    A format's fields number the operands, and then the operands again in brackets where they need them.
    """
    if form[0] != " ":
        return Text(form.format(*[one.code for one in operands], *[one.within(ATOM) for one in operands]))
    level = _LEVELS.get(form, OTHER)
    left, right = (level, level - 1) if level < OTHER else (SUM, SUM) if form.strip() in _COMPARE else (ATOM, ATOM)
    return Text(operands[0].within(left) + form + operands[1].within(right), level)


class Listing:
    """A target supplies `expression`, which spells one node, and `instruction`, for all but the common kinds."""

    always_named: tuple[str, ...] = ()
    never_named: tuple[str, ...] = ()

    def __init__(self, body: Iterable[Instruction], labels: dict[Expr, str]) -> None:
        self.body, self.labels = tuple(body), labels
        roots = expressions(self.body)
        self.uses = Counter(roots)
        self.uses.update(arg for value in walk(roots) for arg in value.args)
        self.namer = Namer()
        self.names: dict[Expr, Text] = {}
        self.scopes: list[list[Expr]] = []
        self.readers: dict[Expr, list[Expr]] = {}
        """For each mutable variable, the named values that were computed from it."""
        self.lines: list[Line] = []

    def expression(self, value: Expr) -> Text:
        raise NotImplementedError

    def instruction(self, one: Instruction) -> Line:
        raise NotImplementedError

    def text(self, value: Expr, named: bool = False) -> Text:
        if (known := self.names.get(value)) is not None:
            return known
        text = self.expression(value)
        if not value.args or value.op in self.never_named or text.code.isidentifier():
            return text
        wanted = named or self.uses[value] > 1 or value in self.labels or value.op in self.always_named
        if wanted or len(text.code) > _LONGEST_INLINE:
            name = self.namer.local(self.labels.get(value, "t"))
            self.lines.append(Line("let", name, [text.code], value.dtype))
            self.names[value] = text = Text(name)
            self.scopes[-1].append(value)
            for leaf in value.free:
                if leaf in self.readers:
                    self.readers[leaf].append(value)
        return text

    def declare(self, variable: Expr) -> str:
        self.names[variable] = Text(self.namer.local(variable.attr.name))
        if variable.attr.mutable:
            self.readers[variable] = []
        return self.names[variable].code

    def forget(self, variable: Expr) -> None:
        """Drops what was computed from a variable that has changed."""
        if variable in self.readers:
            for value in self.readers[variable]:
                self.names.pop(value, None)
            self.readers[variable] = []

    def block(self, body: Iterable[Instruction]) -> list[Line]:
        outer, self.lines = self.lines, []
        self.scopes.append([])
        for one in body:
            match one:
                case Evaluate(value) | Stage(value):
                    self.text(value, named=True)
                case Comment(text):
                    self.lines += [Line("comment", args=[text])] * bool(text)
                case _:
                    line = self.instruction(one)
                    self.lines.append(line)
                    if isinstance(one, Defining):
                        self.forget(one.target)
        for value in self.scopes.pop():
            self.names.pop(value, None)
        inner, self.lines = self.lines, outer
        return inner

    def nested(self, one: Block, args: list[str]) -> Line:
        for changed in () if isinstance(one, If) else targets(one.body):
            self.forget(changed)
        name, step = (self.declare(one.target), [str(one.stepping.step)]) if isinstance(one, For) else ("", [])
        return Line(type(one).__name__.lower(), name, args + step, body=self.block(one.body))
