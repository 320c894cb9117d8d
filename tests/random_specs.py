"""Writes small valid specs at random, with arguments for them.

Whatever feeds a comparison, a subscript or a conversion is *exact*: small whole numbers, which no order of summing and
no float type can change. *Smooth* values, such as `exp` and `attend`, only flow on to a store. So any two correct
implementations agree. An index is named after its dimension: `b2` ranges over `B`.
"""

import itertools
import math
import random
from dataclasses import dataclass

import numpy as np

from deg.compiler.dtypes import DTYPES

SMALL = (1, 2, 2, 3, 3, 4, 5)
EMPTY = (0, 0, 1, 2, 3, 9, 16)
TILED = (1, 2, 3, 5, 8, 9, 12, 16, 17, 24, 33, 40, 64, 70, 130)
LONG = (256, 600, 1030, 2100)
EDGES = (0, 1, -1, 2, 3, -7, 8, 31, 32, 33, 255, 65536, 2**31 - 1, -(2**31), 2**30 + 1)

_KINDS = {
    "float": ("T", "T", "T", "f32", "f16", "bf16"),
    "int": ("i32", "i32", "i8", "u8", "u4"),
    "bool": ("bool",),
    "near": ("i32",),  # around the range of a dimension, for subscripts and bounds
    "distinct": ("i32",),  # for scatters, of which colliding ones could go either way
}
_MOST_WORK = 40_000


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: str
    type: str
    dimensions: tuple[str, ...]
    role: str = "in"
    default: str = ""


@dataclass(frozen=True)
class Sample:
    text: str
    sizes: dict
    arguments: dict
    """All but the `out`s."""
    outputs: dict
    """The shape and type of each `out`."""


def random_spec(seed, sizes=TILED):
    return _Writer(seed, sizes).sample()


def _dimension(index):
    return index[0].upper()


class _Writer:
    def __init__(self, seed, pool):
        self.random, self.seed = random.Random(seed), seed
        self.sizes = {"A": self.pick(*pool[:5])} | {name: self.pick(*pool) for name in "BCD"}
        if pool is TILED and self.chance(0.15):
            self.sizes = {name: min(size, 12) for name, size in self.sizes.items()} | {"D": self.pick(*LONG)}
        self.type = self.pick("f32", "f16", "bf16")
        self.tensors, self.lines, self.indent = [], [], 1
        self.numbers = itertools.count()

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def write(self, line):
        self.lines.append("    " * self.indent + line)

    def fresh(self, scope, dimensions="ABCD"):
        """A new index, over a dimension that keeps the work small if there is one."""
        work = math.prod(self.sizes[_dimension(index)] for index in scope)
        fitting = [one for one in dimensions if work * self.sizes[one] <= _MOST_WORK]
        return self.name(self.pick(*fitting or [min(dimensions, key=self.sizes.get)]).lower())

    def indices(self, count, scope=()):
        found = []
        for _ in range(count):
            found.append(self.fresh([*scope, *found]))
        return found

    def some(self, scope, most=3):
        """A few of the indices, mostly in their order and with the innermost."""
        chosen = [index for index in scope[:-1] if self.chance(0.55)][-most + 1 :]
        chosen += scope[-1:] if not chosen or self.chance(0.8) else []
        return self.random.sample(chosen, len(chosen)) if self.chance(0.2) else chosen

    def tensor(self, kind, indices, role="in"):
        dimensions = tuple(map(_dimension, indices))
        known = [one for one in self.tensors if (one.kind, one.dimensions) == (kind, dimensions) and one.role != "out"]
        if role == "in" and known and self.chance(0.7):
            return self.pick(*known)
        default = self.pick("1", "0") if role == "in" and kind != "distinct" and self.chance(0.08) else ""
        name = self.name("x" if role == "in" else "y")
        self.tensors.append(Tensor(name, kind, self.pick(*_KINDS[kind]), dimensions, role, default))
        return self.tensors[-1]

    def plain(self, kind, indices):
        return f"{self.tensor(kind, indices).name}[{', '.join(indices)}]"

    def subscript(self, index, scope, odds=0.2):
        if not self.chance(odds):
            return index
        size, other = _dimension(index), self.pick(*scope)
        if self.chance(0.3):
            return self.plain(self.pick("near", "near", "int"), [other]) + self.pick("", f" + {index}")
        return self.pick(
            f"{index} + 1", f"{index} - 2", f"{size} - 1 - {index}", f"{index} // 2", f"{index} // 4", f"{index} % 3",
            f"{index} * 2", f"{index} + {other}", f"{index} - {other}", f"{index} + n", f"({index} + 3) % {size}",
            f"min({index} + 4, {size} - 1)", f"{index} ^ 1", f"{index} + 8", f"{index} * {size} + {other}", "0",
        )  # fmt: skip

    def read(self, kind, scope, indices=None):
        indices = indices or self.some(scope)
        return f"{self.tensor(kind, indices).name}[{', '.join(self.subscript(one, scope) for one in indices)}]"

    def clause(self, scope, index=None):
        """`for ... in ...` with any filter, and the scope inside it."""
        index = index or self.fresh(scope)
        size, other, inner = _dimension(index), self.pick(*scope), [*scope, index]
        bounds = size
        if self.chance(0.25):
            bounds = self.pick(
                f"range({other} + 1)", f"range({other} - 3, {other})", f"range(1, {size} + 2)", "range(n)"
            )
        elif self.chance(0.2):
            low = self.plain("near", [other]) if self.chance(0.5) else 0
            bounds = f"range({low}, {self.plain('near', self.some(scope, 2))})"
        test = f" if {self.condition(inner, 0)}" if self.chance(0.15) else ""
        return f"for {index} in {bounds}{test}", inner

    def clauses(self, scope):
        text, inner = self.clause(scope)
        if self.chance(0.12):
            more, inner = self.clause(inner)
            text += f" {more}"
        return text, inner

    def defined(self, make, scope, depth):
        """A value by way of a definition."""
        used = self.some(scope)
        formals = [self.name(index[0]) if self.chance(0.5) else index for index in used]
        name, body = self.name("g"), make(formals, depth)
        self.write(f"{name}[{', '.join(formals)}] = {body}")
        return f"{name}[{', '.join(self.subscript(index, scope) for index in used)}]"

    def condition(self, scope, depth):
        match self.random.randrange(7 if depth > 0 else 4):
            case 0:
                return self.read("bool", scope) if self.chance(0.8) else "flag"
            case 1 | 2:
                right = self.pick(*scope, "2", "n", f"{_dimension(scope[-1])} // 2")
                return f"({self.pick(*scope[-2:])} {self.pick('<', '<=', '!=', '>', '% 2 !=')} {right})"
            case 3 | 4:
                make = self.pick(self.exact, self.integer)
                return f"({make(scope, depth - 1)} {self.pick('<', '>=', '==', '!=')} {make(scope, depth - 1)})"
            case 5:
                return f"(not {self.condition(scope, depth - 1)})"
        return f"({self.condition(scope, depth - 1)} {self.pick('and', 'or')} {self.condition(scope, depth - 1)})"

    def integer(self, scope, depth):
        def part():
            return self.integer(scope, depth - 1)

        match self.random.randrange(2, 14) if depth > 0 else self.random.randrange(4):
            case 0:
                return f"({self.pick(*EDGES)})"
            case 1:
                return self.pick(*scope, "n", _dimension(scope[0]))
            case 2 | 3:
                return self.read("int", scope)
            case 4 | 5 | 6 | 7:
                return f"({part()} {self.pick('+', '-', '*', '//', '%', '<<', '>>', '&', '|', '^')} {part()})"
            case 8:
                return f"({part()} {self.pick('//', '%', '*', '>>', '<<', '&')} {self.pick(2, 3, 4, 8, 16, -4)})"
            case 9:
                return self.pick("min({}, {})", "max({}, {})", "abs({})", "(-{})", "({} ** 3)").format(part(), part())
            case 10:
                return f"({part()} if {self.condition(scope, depth - 1)} else {part()})"
            case 11:
                value = self.pick(part, lambda: f"{self.exact(scope, depth - 1)} * {self.pick(0.5, 100.0, 2.0**31)}")
                return f"{self.pick('i32', 'i8', 'u8', 'u4')}({value()})"
            case 12:
                return f"({self.condition(scope, depth - 1)} + {part()})"
        clauses, inner = self.clauses(scope)
        return f"{self.pick('sum', 'min', 'max')}({self.integer(inner, depth - 1)} {clauses})"

    def exact(self, scope, depth):
        def part():
            return self.exact(scope, depth - 1)

        match self.random.randrange(2, 15) if depth > 0 else self.random.randrange(4):
            case 0:
                return self.pick("2.0", "(-1.0)", "scale", "0.0", f"f32({self.pick(*scope)} % 3)")
            case 1 | 2 | 3:
                return self.read("float", scope)
            case 4 | 5 | 6:
                return f"({part()} {self.pick('+', '-', '*')} {part()})"
            case 7:
                form = self.pick("min({}, {})", "max({}, {})", "abs({})", "T({})", "round({} / 2)", "floor({} / 4)")
                return form.format(part(), part()) if self.chance(0.8) else f"({part()} {self.pick('%', '//')} 4)"
            case 8:
                return f"({part()} if {self.condition(scope, depth - 1)} else {part()})"
            case 9:
                return f"f32({self.integer(scope, depth - 1)} % 5)"
            case 10:
                return self.defined(self.exact, scope, depth - 1)
            case 11:
                rows = self.some(scope, 2)
                return f"total({self.tensor('float', [*rows, self.fresh(scope)]).name}[{', '.join(rows)}, :])"
        clauses, inner = self.clauses(scope)
        form = self.pick(*["sum({} {})"] * 3, "f32(sum(ACC({}) {}))", "max(max({} {}), -9.0)", "min(min({} {}), 9.0)")
        return form.format(self.exact(inner, depth - 1), clauses)

    def factor(self, scope, indices):
        value = self.read("float", scope, indices)
        if self.chance(0.7):
            return value
        return f"({value} {self.pick('*', '+')} {self.exact(indices, self.pick(0, 1))})"

    def product(self, scope, left, right):
        """A sum that matrix units could take."""
        index = self.fresh(scope, "BCD")
        clause = self.clause(scope, index)[0] if self.chance(0.25) else f"for {index} in {_dimension(index)}"
        sides = [[*side, index] if self.chance(0.75) else [index, *side] for side in (left, right)]
        return f"sum({self.factor(sides[0], sides[0])} * {self.factor(sides[1], sides[1])} {clause})"

    def segment(self, rows, columns):
        if self.chance(0.2):
            return f"{{{self.exact(rows, 1)}: {self.exact([*rows, *columns], 0)}}}"
        clauses, inner = self.clauses(rows)
        key = [*(one for one in rows[:-1] if self.chance(0.7)), *inner[len(rows) :]]
        score = f"{self.product(inner, rows, key)} / 8" if self.chance(0.75) else self.exact(inner, 1)
        if self.chance(0.25):
            score = f"({score} + {self.exact(inner, 0)} if {self.condition(inner, 0)} else -inf)"
        return f"{{{score}: {self.factor([*key, *columns], [*key, *columns])} {clauses}}}"

    def attend(self, rows, columns):
        segments = [self.segment(rows, columns) for _ in range(self.pick(1, 1, 2))]
        return f"attend({', '.join(segments)}{self.pick('', '', ', base=2')})"

    def smooth(self, scope, depth):
        match self.random.randrange(9) if depth > 0 else 0:
            case 0 | 1:
                return self.exact(scope, depth + 1)
            case 2:
                form = self.pick(
                    "tanh({})", "sigmoid({})", "silu({})", "erf({})", "exp(-abs({}))", "exp2(min({}, 3))",
                    "sin({} % 8)", "cos({} % 8)", "log(1 + abs({}))", "log2(2 + abs({}))", "sqrt(abs({}))",
                    "rsqrt(1 + abs({}))", "(1 + abs({})) ** 0.3", "(min(max({}, -3), 3) ** n)", "(1 / (1 + abs({})))",
                )  # fmt: skip
                return form.format(self.exact(scope, depth - 1))
            case 3:
                return f"({self.smooth(scope, depth - 1)} {self.pick('+', '*')} {self.smooth(scope, depth - 1)})"
            case 4:
                clauses, inner = self.clauses(scope)
                return f"mean({self.smooth(inner, depth - 1)} {clauses})"
            case 5:
                return self.defined(self.smooth, scope, depth - 1)
            case 6 if len(scope) > 1:
                return self.attend(scope[:-1], scope[-1:])
        return self.product(scope, scope[:-1], [*scope[:-2], scope[-1]])

    def value(self, kind, scope, role):
        if kind == "float":
            return (self.smooth if role == "out" else self.exact)(scope, 2)
        return (self.integer if kind == "int" else self.condition)(scope, 3 if kind == "int" else 2)

    def guarded(self, scope, *stores):
        """Writes stores under `if`, and under `else`."""
        for head, store in zip([f"if {self.condition(scope, 1)}:", "else:"], stores, strict=False):
            self.write(head)
            self.indent += 1
            store()
            self.indent -= 1

    def stores(self):
        scope = self.indices(self.pick(1, 2, 2, 3))
        kind, role = self.pick("float", "float", "float", "int", "int", "bool"), self.pick("out", "out", "inout")
        target = self.tensor(kind, scope, role)

        def whole():
            self.write(f"{target.name}[{', '.join(scope)}] = {self.value(kind, scope, role)}")

        def scatter():
            moved = self.pick(*scope)
            place = self.pick(f"{{}}[{moved}]", f"2 * {{}}[{moved}] + 1").format(self.tensor("distinct", [moved]).name)
            at = ", ".join(place if index == moved else index for index in scope)
            self.write(f"{target.name}[{at}] = {self.value(kind, scope, role)}")

        def shifted():
            moved = self.pick(*scope)
            at = ", ".join(f"{index} + {self.pick(1, 'n', 4)}" if index == moved else index for index in scope)
            self.write(f"{target.name}[{at}] = {self.plain('near', [moved])} + {self.integer(scope, 1)} % 8")

        if role == "out" or self.chance(0.5):
            self.guarded(scope, whole, whole) if self.chance(0.15) else whole()
        elif self.chance(0.5):
            return self.guarded(scope, self.pick(whole, scatter))
        else:
            self.pick(scatter, shifted)()
        if self.chance(0.2):
            self.pick(scatter, shifted, lambda: self.guarded(scope, whole))()

    def attention(self):
        *rows, column = self.indices(self.pick(2, 3, 3, 4))
        value = self.attend(rows, [column])
        targets = [self.tensor("float", at, "out").name + f"[{', '.join(at)}]" for at in ([*rows, column], rows)]
        self.write(f"{', '.join(targets)} = {value}")

    def recurrence(self):
        step = self.name(min("BCD", key=self.sizes.get).lower())
        scope = self.indices(self.pick(1, 2, 3, 3), [step])
        axes = [scope] + [self.some(scope)] * self.chance(0.4)
        states = {self.name("s"): indices for indices in axes}
        for name, indices in states.items():
            self.write(f"{name}: state({self.pick('f32', 'f32', 'T', 'i32')}[{', '.join(map(_dimension, indices))}])")
            if self.chance(0.7):
                self.write(f"{name}[{', '.join(indices)}] = {self.exact(indices, 1)}")

        def recalled(visible):
            """One of the states, summed over the axes that are not in sight."""
            name, indices = self.pick(*states.items())
            inner = [index if index in visible and self.chance(0.9) else self.name(index[0]) for index in indices]
            clauses = " ".join(f"for {index} in {_dimension(index)}" for index in inner if index not in visible)
            at = ", ".join(self.subscript(index, inner, 0.05) for index in inner)
            term = f"{name}[{at}] * {self.read('float', [step, *inner])}"
            return f"sum({term} {clauses})" if clauses else term

        def update(name):
            indices = states[name]
            target, inner = f"{name}[{', '.join(indices)}]", [step, *indices]
            if self.chance(0.3):
                return self.write(f"{target} {self.pick('+=', '-=')} {self.read('float', inner)}")
            self.write(f"{target} = ({target} + {recalled(indices)} + {self.exact(inner, 1)}) % 8")

        def emit():
            kept = self.some(scope)
            at = [*kept[:1], step, *kept[1:]]
            self.write(f"{self.tensor('float', at, 'out').name}[{', '.join(at)}] = {recalled(kept)}")

        self.write(f"for {step} in {_dimension(step)}:")
        self.indent += 1
        for name in [*states, *([self.pick(*states)] * self.chance(0.3))]:
            if self.chance(0.2):
                self.guarded([step, states[name][0]], lambda name=name: update(name))
            else:
                update(name)
            if self.chance(0.6):
                emit()
        self.indent -= 1
        for name, indices in states.items():
            at = ", ".join(indices)
            self.write(f"{self.tensor('float', indices, 'out').name}[{at}] = {name}[{at}]")

    def sweep(self):
        """Loops, perhaps nested, that store to one tensor again and again. One of them may declare a state."""
        steps = [self.name(min("ABC", key=self.sizes.get).lower()) for _ in range(self.pick(1, 1, 2))]
        scope = self.indices(self.pick(1, 2), steps)
        at, state, declared = ", ".join(scope), self.name("s"), self.random.randrange(len(steps) + 1)
        for depth in range(len(steps) + 1):
            if depth == declared:
                self.write(f"{state}: state(f32[{', '.join(map(_dimension, scope))}])")
            for step in steps[depth : depth + 1]:
                self.write(f"for {step} in {self.pick(_dimension(step), 'n', 'range(1, 3)')}:")
                self.indent += 1
        self.write(f"{state}[{at}] = ({state}[{at}] * 2 + {self.exact([*steps, *scope], 1)}) % 8")
        places = self.pick(scope, [steps[-1], *scope], [*scope, steps[0]])
        target = self.tensor("float", places, "inout")

        def store():
            self.write(f"{target.name}[{', '.join(places)}] = {state}[{at}] + {self.exact([*steps, *scope], 1)}")

        self.guarded([*steps, *scope], store) if self.chance(0.4) else store()
        self.indent -= len(steps)

    def declaration(self, tensor):
        form = f"{tensor.type}[{', '.join(tensor.dimensions)}]"
        form = form if tensor.role == "in" else f"{tensor.role}({form})"
        return f"{tensor.name}: {form}" + (f" = {tensor.default}" if tensor.default else "")

    def stored(self, tensor):
        """The shape and the NumPy type."""
        *rows, width = (self.sizes[name] for name in tensor.dimensions)
        dtype = DTYPES[self.type if tensor.type == "T" else tensor.type].numpy
        return (*rows, (width + 1) // 2 if tensor.type == "u4" else width), dtype

    def contents(self, tensor, generator):
        shape, dtype = self.stored(tensor)
        largest = max(self.sizes.values())
        match tensor.kind:
            case "distinct":
                values = generator.permutation(shape[0] + 3)[: shape[0]] - 1
            case "near":
                values = generator.integers(-2, self.pick(6, largest + 3), shape)
            case "int" if tensor.type == "i32":
                values = np.where(
                    generator.random(shape) < 0.4, generator.choice(EDGES, shape), generator.integers(-4, 9, shape)
                )
            case "int":
                values = generator.integers(0, 256, shape)
                if tensor.type == "u4" and tensor.role == "inout":  # the spare half of a byte is not kept
                    values[..., -1:] %= 16 if self.sizes[tensor.dimensions[-1]] % 2 else 256
            case _:
                values = generator.integers(0, 2, shape) if tensor.kind == "bool" else generator.integers(-2, 4, shape)
        return values.astype(dtype)

    def sample(self):
        for _ in range(self.pick(1, 1, 1, 2, 3)):
            self.pick(*[self.stores] * 4, self.attention, self.recurrence, self.sweep)()
        # One tensor for each dimension and for T binds them, whatever else the spec has.
        self.tensors += [Tensor(f"like_{name}", "float", "T", (name,)) for name in self.sizes]
        dynamic = ", ".join(name for name in "BCD" if self.chance(0.25))
        options = self.pick("", "batch=A, ", "batch=A, ", "batch=A, typical={A: 1}, ") + f"dynamic=[{dynamic}]"
        head = ["def total(row):", "    return sum(row[i] for i in len(row))", f"@kernel({options})", "def random("]
        head += [
            "    *, n: i32, scale: f32, flag: bool, ACC: dtype = f32,",
            *(f"    {self.declaration(one)}," for one in self.tensors),
            "):",
        ]
        generator = np.random.default_rng(self.seed)
        given = [one for one in self.tensors if one.role != "out" and not (one.default and self.chance(0.6))]
        arguments = {"n": self.pick(-1, 0, 1, 2, 3, 5), "scale": self.pick(2.0, -1.0), "flag": self.chance(0.5)}
        arguments |= {tensor.name: self.contents(tensor, generator) for tensor in given}
        outputs = {tensor.name: self.stored(tensor) for tensor in self.tensors if tensor.role == "out"}
        return Sample(
            "\n".join([*head, *self.lines, ""]), self.sizes | {"T": self.type, "ACC": "f32"}, arguments, outputs
        )
