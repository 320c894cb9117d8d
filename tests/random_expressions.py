"""Writes the expressions of random specs, and keeps a list of the tensors that they read.

Whatever feeds a comparison, a subscript or a conversion is *exact*: small whole numbers, which no order of summing and
no float type can change. *Smooth* values, such as `exp` and `attend`, only flow on to a store. So any two correct
implementations agree. An index is named after its dimension: `b2` ranges over `B`.
"""

import itertools
import math
import random
from dataclasses import dataclass

EDGES = (0, 1, -1, 2, 3, -7, 8, 31, 32, 33, 255, 65536, 2**31 - 1, -(2**31), 2**30 + 1)

SHARED = """\
BIG = 3000000000
HUGE = 12000000000
def total(row):
    return sum(row[i] for i in len(row))
def over(a, b=BIG):
    return a / b
def nonzero(a):
    spare = -3.5
    return a if a != 0 else spare
"""

_KINDS = {
    "float": ("T", "T", "T", "f32", "f16", "bf16"),
    "int": ("i32", "i32", "i8", "u8", "u4"),
    "bool": ("bool",),
    "near": ("i32",),  # around the range of a dimension, for subscripts and bounds
    "wide": ("f32",),  # of any size and with all of their digits, for `%` and `//`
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
    """in, out, inout, or reused: an input that an output may be."""
    default: str = ""
    reuses: str = ""


def dimension_of(index):
    return index[0].upper()


class ExpressionWriter:
    def __init__(self, seed):
        self.random, self.sizes = random.Random(seed), {}
        self.tensors, self.lines, self.indent = [], [], 1
        self.numbers = itertools.count()
        self.orders = False
        """Whether to write choices, orders and running sums, and often."""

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
        work = math.prod(self.sizes[dimension_of(index)] for index in scope)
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
        dimensions = tuple(map(dimension_of, indices))
        known = [one for one in self.tensors if (one.kind, one.dimensions) == (kind, dimensions) and one.role != "out"]
        known = [one for one in known if one.role != "reused"]
        if role == "in" and known and self.chance(0.7):
            return self.pick(*known)
        default = self.pick("1", "0") if role == "in" and kind != "distinct" and self.chance(0.08) else ""
        name = self.name("x" if role in ("in", "reused") else "y")
        self.tensors.append(Tensor(name, kind, self.pick(*_KINDS[kind]), dimensions, role, default))
        return self.tensors[-1]

    def plain(self, kind, indices):
        return f"{self.tensor(kind, indices).name}[{', '.join(indices)}]"

    def subscript(self, index, scope, odds=0.2):
        if not self.chance(odds):
            return index
        size, other = dimension_of(index), self.pick(*scope)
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
        size, other, inner = dimension_of(index), self.pick(*scope), [*scope, index]
        bounds = size
        if self.chance(0.25):
            bounds = self.pick(
                f"range({other} + 1)", f"range({other} - 3, {other})", f"range(1, {size} + 2)", "range(n)"
            )
        elif self.chance(0.2):
            low = self.plain("near", [other]) if self.chance(0.5) else 0
            bounds = f"range({low}, {self.plain('near', self.some(scope, 2))})"
        elif self.chance(0.12):
            end = self.pick(self.plain("near", [other]), f"{other} * 3", f"({self.integer([other], 1)} % 7)")
            window = f"range(max({end} - n, 0), min({end} + 1, {size}))"
            bounds = self.pick(f"range({end}, {end} + 3)", f"range({end} // 2, {end})", window)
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
                right = self.pick(*scope, "2", "n", f"{dimension_of(scope[-1])} // 2")
                return f"({self.pick(*scope[-2:])} {self.pick('<', '<=', '!=', '>', '% 2 !=')} {right})"
            case 3 | 4:
                make = self.pick(self.exact, self.integer)
                return f"({make(scope, depth - 1)} {self.pick('<', '>=', '==', '!=')} {make(scope, depth - 1)})"
            case 5:
                return f"(not {self.condition(scope, depth - 1)})"
        return f"({self.condition(scope, depth - 1)} {self.pick('and', 'or')} {self.condition(scope, depth - 1)})"

    def choice(self, scope, depth):
        """An index, from keys with many ties."""
        rows = self.some(scope)
        clause, inner = self.clause(rows)
        keys = f"{self.pick(self.exact, self.exact, self.integer)(inner, depth)} {clause}"
        position = self.pick(scope[-1], self.subscript(self.pick(*scope), scope, 0.5), "1", "n")
        return self.pick(f"argmax({keys})", f"argmin({keys})", *[f"argsort({keys})[{position}]"] * 3)

    def cutoff(self, scope, depth):
        rows = self.some(scope)
        clauses, inner = self.clauses(rows)
        weight = self.pick("1", "0.5", f"{self.exact(inner, 0)} % 4", f"{self.integer(inner, 0)} % 4 - 1")
        mass = self.pick("1", "2.5", "n", self.exact(scope, 0), self.pick(*scope))
        key = self.exact(inner, depth)
        clauses += self.pick("", "", f" if {key} {self.pick('>', '>=')} {self.exact(rows, 0)}")
        return f"max(cutoff({{{key}: {weight} {clauses}}}, {mass}), -9.0)"

    def running(self, scope, depth):
        last = self.pick(*scope)
        rows, index = [one for one in scope if one != last and self.chance(0.7)], self.name(last[0])
        ends = self.pick(f"{last} + 1", f"0, {last} + 1", f"1, {last}", f"min({last} + 2, n)", f"n, {last} + 3")
        form = self.pick("sum({})", "sum({})", "max(max({}), -9.0)", "min(min({}), 9.0)")
        return form.format(f"{self.exact([*rows, index], depth)} for {index} in range({ends})")

    def integer(self, scope, depth):
        if self.orders and depth > 0 and self.chance(0.3):
            return self.choice(scope, depth - 1)

        def part():
            return self.integer(scope, depth - 1)

        match self.random.randrange(2, 14) if depth > 0 else self.random.randrange(4):
            case 0:
                return f"({self.pick(*EDGES, 'BIG', '-BIG', 0x9E3779B9)})"
            case 1:
                return self.pick(*scope, "n", dimension_of(scope[0]))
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
        if self.orders and depth > 0 and self.chance(0.3):
            return f"f32({self.pick(self.choice, self.cutoff, self.running)(scope, depth - 1)})"

        def part():
            return self.exact(scope, depth - 1)

        match self.random.randrange(2, 15) if depth > 0 else self.random.randrange(4):
            case 0:
                return self.pick("2.0", "(-1.0)", "scale", "0.0", f"f32({self.pick(*scope)} % 3)", "over(6e9)")
            case 1 | 2 | 3:
                return self.read("float", scope)
            case 4 | 5 | 6:
                return f"({part()} {self.pick('+', '-', '*')} {part()})"
            case 7:
                form = self.pick("min({}, {})", "max({}, {})", "abs({})", "T({})", "round({} / 2)", "floor({} / 4)")
                return (
                    form.format(part(), part())
                    if self.chance(0.8)
                    else f"({part()} {self.pick('%', '//')} {self.pick(4, 3, -3, -2.0)})"
                )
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
        clause = self.clause(scope, index)[0] if self.chance(0.25) else f"for {index} in {dimension_of(index)}"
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
        return f"attend({', '.join(segments)}{self.pick('', '', '', ', base=2', ', base=0.5', ', base=base')})"

    def large(self, scope):
        """A literal from 2**31 up, which reaches a float in some way."""
        name, value = self.pick("BIG", "HUGE", "3000000000", "-BIG"), self.exact(scope, 0)
        match self.random.randrange(4):
            case 0:
                self.write(f"{(constant := self.name('K'))} = {name}")
                name = constant
            case 1:
                name = self.defined(lambda *_: name, scope, 0)
            case 2:
                name = f"({name} if {self.condition(scope, 0)} else 2000000000)"
        return self.pick(f"over({value} * 1e9, {name})", f"({value} * {name} * 1e-9)", f"(sqrt(abs({name})) * 1e-5)")

    def remainder(self, scope):
        a, b = self.read("wide", scope), self.pick(f"nonzero({self.read('wide', scope)})", "0.1", "7", "(-2.5)")
        return self.pick(f"({a} % {b} / {b})", f"(min(max({a} // {b}, -1e6), 1e6) % 5)")

    def double(self, scope):
        """A value that hangs on digits beyond those of f32."""
        x = f"f64({self.exact(scope, 1)} % 8 + 1)"
        function = self.pick("exp2", "log", "log2", "rsqrt", "sigmoid", "silu", "sin", "cos")
        value = self.pick(*[f"{function}({x})"] * 4, f"exp(-{x})", f"erf({x} / 4)", f"tanh({x} / 4)", f"{x} ** 0.3")
        return f"(f32(sin({value} * 1048576)) if ACC == f64 else 0.0)"

    def smooth(self, scope, depth):
        match self.random.randrange(11) if depth > 0 else 0:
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
            case 9 | 10:
                return self.pick(self.large, self.remainder, self.double)(scope)
        return self.product(scope, scope[:-1], [*scope[:-2], scope[-1]])
