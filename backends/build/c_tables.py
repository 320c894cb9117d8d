"""A manifest as the tables that the C host interprets. runtime/c/tables.h declares their form."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from deg.backends.build.manifest import Json
from deg.compiler.dtypes import DTYPES, NAMED_TYPES
from deg.compiler.ir import host
from deg.templates.binder import deg_evaluate

NOTHING = "DEG_NOTHING"

ON_HOST_DATA = ("repeated",)
"""Operations on the values of a tensor that is on the host. Here none is, so their steps are left out."""

OPERATIONS = (
    *("null", "truth", "whole", "real", "string", "table", "name", "convert", "has", "let", "text"),
    *(name for name in host.OPERATIONS if name not in (*DTYPES, *ON_HOST_DATA)),
)

_FACTS = ("", ".shape", ".dtype", ".format", ".kind", ".value", ".shown", ".new", ".same", ".offset")
_KINDS = {"in": "DEG_IN", "out": "DEG_OUT", "inout": "DEG_INOUT", "dtype": "DEG_TYPE_ARGUMENT"}


def string(text: str) -> str:
    """A literal of C that holds this text in UTF-8, and no trigraph."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data) + '"'


def row(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


class Tables:
    """Equal nodes, and equal runs of entries, are stored once."""

    def __init__(self) -> None:
        self.rows: dict[str, list[str]] = defaultdict(list)
        self.shaders: dict[str, int] = {}
        """The number of each file."""
        self._places: dict[tuple[str, ...], int] = {}

    def add(self, table: str, *entries: str) -> int:
        if (table, *entries) not in self._places:
            self._places[table, *entries] = len(self.rows[table])
            self.rows[table] += entries
        return self._places[table, *entries]

    def span(self, table: str, entries: Iterable[object]) -> str:
        texts = [str(one) for one in entries]
        return row(self.add(table, *texts), len(texts))

    def leaf(self, op: str, first: int = 0) -> int:
        return self.add("nodes", row(f"DEG_OP_{op.upper()}", row(first, 0)))

    def node(self, op: str, operands: Iterable[int]) -> int:
        return self.add("nodes", row(f"DEG_OP_{op.upper()}", self.span("operands", operands)))

    def constant(self, value: Any) -> int:
        match value:
            case None:
                return self.leaf("null")
            case bool():
                return self.leaf("truth", int(value))
            case int() if abs(value) < 9e18:
                return self.leaf("whole", self.add("wholes", str(value)))
            case int() | float():
                return self.leaf("real", self.add("reals", repr(float(value))))
            case str():
                return self.leaf("string", self.add("strings", string(value)))
        return self.node("table", [self.constant(part) for pair in value.items() for part in pair])

    def add_formats(self, formats: Json) -> None:
        for name, entry in formats.items():
            for width, stored in entry["rows"].items():
                planes = []
                for (start, size), table in zip(stored["planes"], entry.get("moves", ()), strict=False):
                    count, period = len(table[0]), len(table[0][0])
                    moves = [row(*(part[move][at] for part in table)) for at in range(period) for move in range(count)]
                    planes.append(row(start, size, count, period, self.add("moves", *moves)))
                sizes = int(width) // entry["values"] * entry["bytes"], stored["length"] * DTYPES[stored["dtype"]].size
                self.add(
                    "rows", row(string(name), width, *sizes, entry.get("spanBytes", 0), self.span("planes", planes))
                )


class KernelTables:
    """Adds one kernel. Its names become slots."""

    def __init__(self, tables: Tables, entry: Json, formats: Json) -> None:
        self.tables, self.entry, self.formats = tables, entry, formats
        self.numbers = {one["name"]: number for number, one in enumerate(entry["parameters"])}
        self.slots = {name: at for at, name in enumerate(name + fact for name in self.numbers for fact in _FACTS)}

    def slot(self, name: str) -> int:
        return self.slots.setdefault(name, len(self.slots))

    def add(self, name: str, places: Sequence[str], command: str) -> None:
        """`places` says where each parameter is in the kernel's struct."""
        entry, tables = self.entry, self.tables
        parameters = tables.span("parameters", map(self.parameter, entry["parameters"], places))
        rules = self.rules([*entry["kinds"], *entry["sizes"], *entry["checks"]])
        variants = tables.span("variants", [*map(self.variant, sorted(entry["variants"], key=_merit))])
        messages = [*map(self.expression, _messages(entry, f"{command} --add -k {shlex.quote(name)}"))]
        tables.rows["kernels"].append(row(string(name), len(self.slots), parameters, rules, variants, *messages))

    def expression(self, tree: Any) -> int:
        tables = self.tables
        match tree:
            case str():
                return tables.leaf("name", self.slot(tree))
            case ["has", name]:
                return tables.leaf("has", self.slot(name))
            case ["text", *parts]:
                spelt = [self.expression(one) if at % 2 else tables.constant(one) for at, one in enumerate(parts)]
                return tables.node("text", spelt)
            case [dtype, value] if dtype in DTYPES:
                number = NAMED_TYPES.index(dtype if dtype in NAMED_TYPES else DTYPES[dtype].computed_in) + 1
                return tables.node("convert", [self.expression(value), tables.constant(number)])
            case [op, *operands]:
                return tables.node(op, [*map(self.expression, operands)])
        return tables.constant(tree)

    def parameter(self, one: Json, place: str) -> str:
        kind = _KINDS.get(one["kind"]) or ("DEG_REAL_SCALAR" if one["type"] == "f32" else "DEG_INT_SCALAR")
        form = self.expression(
            ["text", "", one["storedType"], "", one["storedShape"]] if one["kind"] == "out" else None
        )
        return row(string(one["name"]), kind, place, self.numbers.get(one.get("reuses"), NOTHING), form)

    def rules(self, steps: Iterable[Json]) -> str:
        def rule(step: Json) -> str:
            needs = self.tables.span("operands", map(self.slot, step.get("needs", ())))
            unless, value = self.expression(step.get("unless", False)), self.expression(step.get("value"))
            refuse = self.expression(step["refuse"]) if "refuse" in step else NOTHING
            return row(self.slot(step["name"]) if "name" in step else NOTHING, needs, unless, value, refuse)

        possible = (step for step in steps if not any(name.endswith(".values") for name in step.get("needs", ())))
        return self.tables.span("rules", map(rule, possible))

    def variant(self, variant: Json) -> str:
        names = [*variant["grains"], *variant["scratch"]]
        types = self.rules({"name": name, "value": ["text", dtype]} for name, dtype in variant["types"].items())
        buffers = self.tables.span("buffers", (self.buffer(name, variant) for name in names))
        steps = self.steps(variant["steps"], {name: number for number, name in enumerate(names)})
        return row(self.expression(variant["serves"]), types, self.rules(variant["checks"]), buffers, steps)

    def buffer(self, name: str, variant: Json) -> str:
        fill, written = None, True
        if scratch := variant["scratch"].get(name):
            dtype, shape = scratch["dtype"], ["list", *scratch["shape"]]
        else:
            parameters = self.entry["parameters"]
            one, reused = (
                parameters[self.numbers[name]],
                [parameters[self.numbers[y]]["reuses"] for y in variant["aliased"]],
            )
            dtype, shape = deg_evaluate(one["storedType"], variant["types"], host.OPERATIONS), one["storedShape"]
            fill, written = one.get("fill"), one["kind"] != "in" or name in reused
        if packed := variant["packed"].get(name):
            stored = self.formats[packed["format"]]["rows"][str(packed["width"])]
            dtype, shape = stored["dtype"], ["append", ["front", f"{name}.shape", 1], stored["length"]]
        nodes = self.expression(shape), NOTHING if fill is None else self.expression(fill)
        counts = variant["grains"].get(name, 1), variant["pieces"].get(name, 1), int(written)
        return row(string(name), self.numbers.get(name, NOTHING), f"DEG_{dtype.upper()}", *nodes, *counts)

    def steps(self, steps: Iterable[Json], buffers: dict[str, int]) -> str:
        def step(one: Json) -> str:
            if "branch" in one:
                return row("DEG_BRANCH", self.expression(True), 0, self.steps(one["branch"], buffers))
            if "guard" in one:
                return row("DEG_CHOICE", self.expression(one["guard"]), 0, self.steps(one["steps"], buffers))
            if "repeat" in one:
                inner = self.steps(one["steps"], buffers)
                return row("DEG_REPEAT", self.expression(one["count"]), self.slot(one["repeat"]), inner)
            return row("DEG_DISPATCH", self.expression(one["groups"]), self.dispatch(one, buffers), row(0, 0))

        return self.tables.span("steps", map(step, steps))

    def dispatch(self, one: Json, buffers: dict[str, int]) -> int:
        span, shaders = self.tables.span, self.tables.shaders
        counts = span("operands", map(self.expression, one["counts"]))
        words = span("words", (row(self.slot(name), int(dtype == "f32")) for name, dtype in one["parameters"]))
        bindings = span(
            "bindings", (row(buffers[b["buffer"]], b["piece"], int(b["writable"])) for b in one["bindings"])
        )
        forms = span("forms", (row(f["subgroup"], shaders.setdefault(f["file"], len(shaders))) for f in one["forms"]))
        iterations, exact = self.expression(one["iterations"]), one.get("exactSubgroup", 0)
        return self.tables.add("dispatches", row(counts, iterations, words, bindings, forms, exact))


def _merit(variant: Json) -> tuple[int, ...]:
    """In place comes first, then the most specialised, then the fewest bindings."""
    return -len(variant["aliased"]), -len(variant["absent"] + variant["even"]), sum(variant["pieces"].values())


def _messages(entry: Json, command: str) -> tuple[Any, Any]:
    """The refusal of a call that no variant serves, and the command that builds one for the very sizes of a call."""

    def flags(names: Iterable[str]) -> list[Any]:
        return [part for name in names for part in (f" --set {name}=", name)]

    inputs = [one["name"] for one in entry["parameters"] if one["kind"] == "in"]
    each = [["select", ["has", f"{x}.format"], ["text", f" --set {x}=", f"{x}.format"], ["text"]] for x in inputs]
    formats = ["text", *(part for one in each for part in ("", one))]
    fixed = [name for name in entry["dimensions"] if name not in entry["runTime"]]
    usual = ["text", "", ["text", command], *flags([*fixed, *entry["types"]])]
    exact = ["text", "", ["text", command], *flags([*entry["dimensions"], *entry["types"]]), "", formats]
    # The length of a packed row is compiled in, even if it is dynamic.
    unbuilt = ["let", "command", ["select", ["eq", formats, ["text"]], usual, exact], entry["messages"]["unbuilt"]]
    return ["select", ["has", "#unsized"], "#unsized", unbuilt], exact
