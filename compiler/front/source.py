"""The text of a spec file: reading it, its syntax tree, and errors that point into it."""

import ast
import difflib
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from deg.compiler.errors import SpecError

MAX_BYTES = 2**20
MAX_NESTING = 200
MAX_NODES = 100_000

_TOO_DEEP = f"this nests more than {MAX_NESTING} levels deep", "Name its parts with definitions."


@dataclass(frozen=True, eq=False)
class Source:
    path: str
    text: str

    @staticmethod
    def read(path: Path) -> "Source":
        try:
            if path.stat().st_size > MAX_BYTES:
                raise SpecError(f"{path}:1:1: the file is larger than 1 MiB\nSplit it into several files.")
            return Source(str(path), path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise SpecError(f"{path}:{line}:1: the file is not UTF-8 text\nSave it as UTF-8.") from None
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from None

    @cached_property
    def lines(self) -> list[str]:
        return re.split(r"\r\n?|\n", self.text)

    @cached_property
    def _encoded(self) -> list[bytes]:
        """Columns in a syntax tree count bytes."""
        return [line.encode() for line in self.lines]

    def parse(self) -> ast.Module:
        if len(self.text.encode(errors="replace")) > MAX_BYTES:
            raise self.error_at(1, 0, 1, "the file is larger than 1 MiB", "Split it into several files.")
        for number, line in enumerate(self.lines, 1):
            if bad := re.search("[\0\ud800-\udfff]", line):
                raise self.error_at(number, bad.start(), bad.end(), "this is not text", "Save the file as UTF-8.")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.text)
        except SyntaxError as error:
            column = max((error.offset or 1) - 1, 0)
            what, mend = _TOO_DEEP if "too many" in error.msg else (error.msg, "A spec uses Python's grammar.")
            raise self.error_at(error.lineno or 1, column, column + 1, what, mend) from None
        except (RecursionError, MemoryError):
            raise self.error_at(1, 0, 1, *_TOO_DEEP) from None
        self._check_tree(tree)
        return tree

    def _check_tree(self, tree: ast.Module) -> None:
        stack: list[tuple[ast.AST, int]] = [(tree, 0)]
        while stack:
            parent, depth = stack.pop()
            if depth > MAX_NESTING and hasattr(parent, "lineno"):
                raise self.error(parent, *_TOO_DEEP)
            if getattr(parent, "type_params", None):
                raise self.error(parent, "type parameters are not in the language", "Use `T` without declaring it.")
            keywords = set()
            for keyword in parent.keywords if isinstance(parent, ast.Call) else []:
                if keyword.arg and keyword.arg in keywords:
                    raise self.error(keyword, f"`{keyword.arg}` is given twice", "Remove one.")
                keywords.add(keyword.arg)
            for child in ast.iter_child_nodes(parent):
                chained = isinstance(parent, ast.BinOp) and child is parent.left  # a + b + c is flat to its author
                stack.append((child, depth + (not chained)))

    def error(self, where: Any, what: str, mend: str) -> SpecError:
        """An error that underlines the syntax node `where`."""
        line = self._encoded[where.lineno - 1]
        end = where.end_col_offset if where.end_lineno == where.lineno else len(line)
        return self.error_at(where.lineno, len(line[: where.col_offset].decode()), len(line[:end].decode()), what, mend)

    def error_at(self, number: int, start: int, end: int, what: str, mend: str) -> SpecError:
        line = self.lines[min(number, len(self.lines)) - 1]
        skipped = max(start - 100, 0)
        shown = "".join(char if char.isprintable() else " " for char in line[skipped : skipped + 200])
        underline = " " * (start - skipped) + "^" * max(min(end, skipped + 200) - start, 1)
        return SpecError(f"{self.path}:{number}:{start + 1}: {what}\n    {shown}\n    {underline}\n{mend}")

    def quote(self, where: Any) -> str:
        """The text of a syntax node, on one line."""
        if isinstance(where, ast.Name):  # Python normalises names: a micro sign becomes a mu
            return where.id
        lines = [memoryview(line) for line in self._encoded[where.lineno - 1 : where.end_lineno]]
        lines[-1] = lines[-1][: where.end_col_offset]
        lines[0] = lines[0][where.col_offset :]
        return " ".join(b" ".join(lines).decode().split())


def unreadable(path: Path, error: OSError | ValueError) -> SpecError:
    """Python itself refuses some paths, such as one that holds a NUL, with a ValueError."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(path))
    shown = shown if len(shown) <= 300 else f"{shown[:150]}...{shown[-150:]}"
    return SpecError(f"{shown}: cannot be read: {error.strerror if isinstance(error, OSError) else error}")


def mend_for(syntax: ast.AST) -> str:
    """For Python that is not in the language."""
    match syntax:
        case ast.Return():
            return "A kernel returns its outputs. Store to one: `y[...] = ...`."
        case ast.While():
            return "Write `for t in L:`, with an `if` for the steps that are wanted."
        case ast.stmt():
            return "A body holds constants, asserts, definitions, stores, `if`, states and `for`."
        case ast.Attribute():
            return "Nothing has attributes. Use the dimensions by name, and swap subscripts to transpose."
    return "Use numbers, subscripts, operators, functions and reductions; docs/language.md lists them."


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name of which `name` is most likely a misspelling."""
    names = sorted(set(known) - {name})
    alike = [other for other in names if sorted(other.lower()) == sorted(name.lower())]
    return next(iter(alike or difflib.get_close_matches(name, names, 1)), None)


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """The mend for a name that is not known. A name of one letter is near others by chance, so it gets both."""
    if (other := nearest(name, known)) is None:
        return otherwise
    return f"Did you mean `{other}`?" + (f" {otherwise}" if len(name) == 1 else "")
