"""Writes small valid specs at random, with arguments for them. Their expressions come from `random_expressions`."""

import dataclasses
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from random_expressions import EDGES, SHARED, ExpressionWriter, Tensor, dimension_of

from deg.compiler.dtypes import DTYPES

SMALL = (1, 2, 2, 3, 3, 4, 5)
EMPTY = (0, 0, 1, 2, 3, 9, 16)
TILED = (1, 2, 3, 5, 8, 9, 12, 16, 17, 24, 33, 40, 64, 70, 130)
LONG = (256, 600, 1030, 2100)


@dataclass(frozen=True)
class Sample:
    text: str
    sizes: dict
    arguments: dict
    """All but the `out`s."""
    outputs: dict
    """The shape and type of each `out`."""
    in_place: dict
    """The outputs that are to be the very input that they reuse, each with that input."""


def random_spec(seed, sizes=TILED, orders=False):
    return _Writer(seed, sizes, orders).sample()


class _Writer(ExpressionWriter):
    def __init__(self, seed, pool, orders):
        super().__init__(seed)
        self.seed, self.orders = seed, orders
        self.sizes = {"A": self.pick(*pool[:5])} | {name: self.pick(*pool) for name in "BCD"}
        if pool is TILED and self.chance(0.15):
            self.sizes = {name: min(size, 12) for name, size in self.sizes.items()} | {"D": self.pick(*LONG)}
        self.type = self.pick("f32", "f16", "bf16")

    @contextmanager
    def under(self, head):
        self.write(head)
        self.indent += 1
        yield
        self.indent -= 1

    def value(self, kind, scope, role):
        if kind == "float":
            return (self.smooth if role == "out" else self.exact)(scope, 2)
        return (self.integer if kind == "int" else self.condition)(scope, 3 if kind == "int" else 2)

    def guarded(self, scope, *stores):
        """Writes stores under `if`, and under `else`."""
        for head, store in zip([f"if {self.condition(scope, 1)}:", "else:"], stores, strict=False):
            with self.under(head):
                store()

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

    def partial_stores(self):
        """An output of which only the data says what is stored. It may be the input that it is computed from."""
        scope, kind = self.indices(self.pick(1, 2, 2)), self.pick("float", "float", "int")
        source = self.tensor(kind, scope, "reused")
        target = dataclasses.replace(source, name=self.name("y"), role="out", reuses=source.name)
        self.tensors.append(target)

        def store(scatters):
            moved = self.pick(*scope)
            # The first axis is not read through an index tensor, which the language leaves undefined in place.
            first = self.pick(scope[0], scope[0], f"{scope[0]} + 1", f"{dimension_of(scope[0])} - 1 - {scope[0]}")
            value = f"{source.name}[{', '.join([first, *(self.subscript(one, scope) for one in scope[1:])])}]"
            if self.chance(0.6):
                value += f" + {self.exact(scope, 1) if kind == 'float' else self.integer(scope, 1)}"
            place = moved
            if scatters:
                offsets = Tensor(self.name("x"), "distinct", "i32", (dimension_of(moved) + self.pick("", " + 1"),))
                self.tensors.append(offsets)
                place = f"{offsets.name}[{moved}]"
                value += f" + {self.plain('near', [moved])} % 2"
            self.write(f"{target.name}[{', '.join(place if one == moved else one for one in scope)}] = {value}")

        match self.random.randrange(4):
            case 0:
                store(scatters=True)
            case 1:
                self.guarded(scope, lambda: store(scatters=True), lambda: store(self.chance(0.5)))
            case 2:
                for _ in range(2):
                    with self.under(f"if {self.condition(scope, 1)} != flag:"):  # never on the indices alone
                        store(self.chance(0.3))
            case 3:
                store(scatters=False)
                store(self.chance(0.7))

    def machine(self):
        """Branches and loops, nested in any order, that test the states which they update."""
        short = min("BCD", key=self.sizes.get)
        scope = self.indices(self.pick(1, 1, 2), [short.lower()] * 2)
        at, states = ", ".join(scope), [self.name("s") for _ in range(self.pick(1, 2))]

        def recalled(names):
            return f"{self.pick(*names)}[{', '.join(self.subscript(one, scope, 0.04) for one in scope)}]"

        def test(steps, names):
            compared = f"{recalled(names)} {self.pick('<', '<', '>=', '!=')} {self.pick(2, 3, 4, recalled(names))}"
            if self.chance(0.25):
                return f"{compared} {self.pick('and', 'or')} {self.condition([*steps, *scope], 0)}"
            return compared

        def store(steps, names):
            state, places = f"{self.pick(*states)}[{at}]", [*scope, *steps[-1:] * self.chance(0.7)]
            value = f"({recalled(names)} + {self.exact([*steps, *scope], 0)} + {self.pick(1, 2, 3)}) % 8"
            if (form := self.random.randrange(8)) < 5:
                return self.write(
                    self.pick(*[f"{state} = {value}"] * 3, f"{state} += 1", f"{state} -= 2", f"{state} = 0")
                )
            target = f"{self.tensor('float', places, 'inout').name}[{', '.join(places)}]"
            if form == 5:
                return self.write(f"{state}, {target} = attend({{{recalled(names)}: {value}}})")
            self.write(f"{target} = {value}")

        def block(steps, names, depth):
            names = list(names)
            for _ in range(self.pick(1, 1, 2)):
                if self.chance(0.25):
                    self.write(f"{(name := self.name('g'))}[{at}] = {recalled(names)} + 1")
                    names.append(name)
                form = self.random.randrange(6) if depth else 0
                if form in (2, 3, 4):
                    heads = [f"{word} {test(steps, names)}:" for word in ["if", *["elif"] * self.pick(0, 0, 1, 2)]]
                    for head in [*heads, *["else:"] * self.chance(0.7)]:
                        with self.under(head):
                            block(steps, names, self.pick(0, depth - 1))
                elif form == 5 and len(steps) < 2:
                    loop(steps, names, depth - 1)
                else:
                    store(steps, names)

        def loop(steps, names, depth):
            step = self.name(short.lower())
            lengths = ["range(1, 3)", "range(n, n + 2)", "n", *[short] * (3 * (self.sizes[short] < 10))]
            with self.under(f"for {step} in {self.pick(*lengths)}:"):
                block([*steps, step], names, depth)

        for state in states:
            self.write(f"{state}: state({self.pick('f32', 'T', 'i32')}[{', '.join(map(dimension_of, scope))}])")
            self.write(f"{state}[{at}] = {self.exact(scope, 0)} % 8")
        self.pick(loop, loop, block)([], states, 2)
        for state in states:
            self.write(f"{self.tensor('float', scope, 'out').name}[{at}] = {state}[{at}]")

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
            self.write(f"{name}: state({self.pick('f32', 'f32', 'T', 'i32')}[{', '.join(map(dimension_of, indices))}])")
            if self.chance(0.7):
                self.write(f"{name}[{', '.join(indices)}] = {self.exact(indices, 1)}")

        def recalled(visible):
            """One of the states, summed over the axes that are not in sight."""
            name, indices = self.pick(*states.items())
            inner = [index if index in visible and self.chance(0.9) else self.name(index[0]) for index in indices]
            clauses = " ".join(f"for {index} in {dimension_of(index)}" for index in inner if index not in visible)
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

        self.write(f"for {step} in {dimension_of(step)}:")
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
                self.write(f"{state}: state(f32[{', '.join(map(dimension_of, scope))}])")
            for step in steps[depth : depth + 1]:
                self.write(f"for {step} in {self.pick(dimension_of(step), 'n', 'range(1, 3)')}:")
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
        form += f", reuses={tensor.reuses}" if tensor.reuses else ""
        form = form if tensor.role in ("in", "reused") else f"{tensor.role}({form})"
        return f"{tensor.name}: {form}" + (f" = {tensor.default}" if tensor.default else "")

    def stored(self, tensor):
        """The shape and the NumPy type."""
        *rows, width = (self.sizes[name[0]] + name.endswith("+ 1") for name in tensor.dimensions)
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
            case "wide":
                values = generator.choice([-1, 1, 1], shape) * 10 ** generator.uniform(-2, 8, shape)
            case _:
                values = generator.integers(0, 2, shape) if tensor.kind == "bool" else generator.integers(-2, 4, shape)
        return values.astype(dtype)

    def sample(self):
        for _ in range(self.pick(1, 1, 1, 2, 3)):
            self.pick(
                *[self.stores] * 4,
                *[self.machine] * 2,
                self.partial_stores,
                self.attention,
                self.recurrence,
                self.sweep,
            )()
        # One tensor for each dimension and for T binds them, whatever else the spec has.
        self.tensors += [Tensor(f"like_{name}", "float", "T", (name,)) for name in self.sizes]
        dynamic = ", ".join(name for name in "BCD" if self.chance(0.25))
        options = self.pick("", "batch=A, ", "batch=A, ", "batch=A, typical={A: 1}, ") + f"dynamic=[{dynamic}]"
        head = [SHARED, f"@kernel({options})", "def random("]
        head += [
            "    *, n: i32, scale: f32, base: f32, flag: bool, ACC: dtype = f32,",
            *(f"    {self.declaration(one)}," for one in self.tensors),
            "):",
        ]
        generator = np.random.default_rng(self.seed)
        given = [one for one in self.tensors if one.role != "out" and not (one.default and self.chance(0.6))]
        arguments = {"n": self.pick(-1, 0, 1, 2, 3, 5), "scale": self.pick(2.0, -1.0), "flag": self.chance(0.5)}
        arguments["base"] = self.pick(3.0, 0.25)
        arguments |= {tensor.name: self.contents(tensor, generator) for tensor in given}
        outputs = {tensor.name: self.stored(tensor) for tensor in self.tensors if tensor.role == "out"}
        in_place = {one.name: one.reuses for one in self.tensors if one.reuses and self.chance(0.75)}
        return Sample("\n".join([*head, *self.lines, ""]), self.sizes | {"T": self.type}, arguments, outputs, in_place)
