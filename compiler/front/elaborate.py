"""Turns the statements of a kernel into the index IR, for one variant."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce

from deg.compiler.dtypes import FLOATS, NAMED_TYPES, TENSOR_TYPES
from deg.compiler.errors import ArgumentError
from deg.compiler.front import comprehensions, formats, nibbles
from deg.compiler.front.coverage import ensure_covered, ensure_stored, trial_sizes
from deg.compiler.front.functions import BINARY, cast, truth
from deg.compiler.front.helpers import helper_of
from deg.compiler.front.offsets import Offsets
from deg.compiler.front.source import mend_for, suggest
from deg.compiler.front.spec import Parameter, Spec
from deg.compiler.front.translate import Translator, items_of, mapped, without_docstring
from deg.compiler.front.usage import assigned, gathered_rows, needed, new_names, row_names, without_idle_copies
from deg.compiler.front.values import Bare, Indexed, Number, Scope, Type, bare_index
from deg.compiler.ir import host
from deg.compiler.ir.algebra import all_of, convert, equal, maximum, replace, select, widen
from deg.compiler.ir.expr import Expr, const, deep_recursion, node, size
from deg.compiler.ir.program import (
    Domain,
    Loop,
    Program,
    Statement,
    Store,
    Tensor,
    Variant,
    copy_store,
    stores_in,
    whole_domain,
)


@dataclass(frozen=True, eq=False)
class _Test:
    """The test of an `if`. Both of its branches see the states as they were at that line."""

    syntax: ast.expr
    scope: Scope


@dataclass(frozen=True)
class _Block:
    """Where a statement stands."""

    scope: Scope
    body: list[Statement] = field(default_factory=list)
    guards: tuple[tuple[_Test, bool], ...] = ()
    """The tests of the enclosing `if`s, each with the outcome needed."""
    rows: dict[str, Expr] = field(default_factory=dict)
    """The indices that the ends of the enclosing loops use. They mean the same in every line."""
    spans: Domain = field(default_factory=dict)
    """The ranges that those ends give them."""
    running: Expr = field(default_factory=lambda: const(True))
    """Whether a row is within its range of each enclosing ragged loop."""


def elaborate(spec: Spec, variant: Variant) -> Program:
    """Dimensions that `variant` leaves out stay run-time values, and types take their defaults."""
    with deep_recursion():
        return _Elaborator(spec, variant).program()


def _stored(value: Expr, dtype: str) -> Expr:
    return convert(cast(value, "u4"), "u8") if dtype == "u4" else convert(value, dtype)


class _Elaborator(Translator):
    def __init__(self, spec: Spec, variant: Variant) -> None:
        super().__init__(spec.source)
        self.spec, self.variant = spec, variant
        self.types = dict.fromkeys(spec.type_variables, "f32")
        self.types |= {name: one.default_text or "f32" for name, one in spec.parameters.items() if one.kind == "dtype"}
        self.types |= dict(variant.types)
        self.sizes = {size(name): size(name, 8) for name in variant.even}
        self.sizes |= {size(name): const(value) for name, value in variant.sizes}
        self.tensors: dict[str, Tensor] = {}
        self.targets: dict[str, tuple[Tensor, str]] = {}
        """What a store to each name writes, and the type that it converts to. For a state, its newest version."""
        self.extents = {
            name: tuple(replace(extent, self.sizes) for extent in one.shape)
            for name, one in spec.parameters.items()
            if one.is_tensor
        }
        """Each argument's shape as declared, which the input that it reuses may spell otherwise."""
        self.offsets = Offsets(spec, self.extents)
        self.asserts: list[tuple[Expr, str]] = []
        self.versions = 0

    def program(self) -> Program:
        spec, variant = self.spec, self.variant
        block = _Block(spec.shared.new_child())
        block.scope.update({name: self.sizes.get(size(name), size(name)) for name in spec.dimensions})
        block.scope.update({name: Type(dtype) for name, dtype in self.types.items()})
        closing: list[Statement] = []
        for parameter in spec.parameters.values():
            if parameter.is_tensor:
                closing += self.declare(parameter, block)
            elif parameter.kind == "scalar":
                block.scope[parameter.name] = node("scalar", parameter.type, (), parameter.name)
        self.statements(without_docstring(spec.syntax.body), block)
        trials = []
        if variant == Variant():  # the spec is being checked
            ensure_stored(spec)
            trials = trial_sizes(spec, self.asserts)
        outputs = {
            parameter: (self.targets[name][0], self.extents[name])
            for name, parameter in spec.parameters.items()
            if parameter.kind == "out" and name not in variant.absent
        }
        fills = ensure_covered(spec, outputs, block.body, trials)
        dropped = {self.targets[name][0] for name in variant.absent if name in self.targets}
        body = needed(without_idle_copies([*fills, *block.body, *closing]), dropped)
        for base, syntax in self.bases.items():
            if host.is_host(base) and (valid := comprehensions.is_base(base)) is not const(True):
                used = comprehensions.when_used(base, list(stores_in(body)))
                self.require(valid, used, syntax, "{} > 0", "the base of `attend` must be positive and finite")
        reused = {spec.parameters[name].reuses for name in variant.aliased}
        trusted = gathered_rows(body, reused) if reused else frozenset()
        return Program(
            spec.name, variant, self.tensors, body, tuple(self.asserts), self.labels, spec.typical, trusted, spec.text,
            tuple(test for base in self.bases if base.host for test in comprehensions.unlikely_tests(base)),
            spec.batch, frozenset(spec.distinct),
        )  # fmt: skip

    def require(self, condition: Expr, when: Expr, base: ast.expr, form: str, reason: str) -> None:
        """Refuses a base now if it is written out, and else at the call."""
        if condition is const(False) and self.variant == Variant():
            raise self.fail(base, reason, "Give another, such as 2. Without `base`, it is e.")
        if (check := (condition | ~when, f"{form.format(self.source.quote(base))} ({reason})")) not in self.asserts:
            self.asserts += [check] * (check[0] is not const(True))

    def declare(self, parameter: Parameter, block: _Block) -> list[Store]:
        """Brings a tensor argument into scope. Returns the stores that must end the kernel."""
        name, variant = parameter.name, self.variant
        dtype = self.types.get(parameter.type, parameter.type)
        if dtype not in TENSOR_TYPES:
            raise ArgumentError(f"`{parameter.type}` is the type of `{name}`, and a tensor cannot be {dtype}")
        extents = self.extents[name]
        if packing := dict(variant.packed).get(name):
            self.tensors[name], block.scope[name] = formats.declare(parameter, dtype, extents, packing, variant)
            return []
        shape = (*extents[:-1], (extents[-1] + 1) // 2) if dtype == "u4" else extents
        stored = "u8" if dtype == "u4" else "i64" if name in variant.int64 else dtype
        if name in variant.aliased and parameter.reuses:
            tensor = self.tensors[parameter.reuses]
        else:
            reused = any(self.spec.parameters[other].reuses == name for other in variant.aliased)
            fill = None
            if name in variant.absent and parameter.default is not None:
                fill = _stored(replace(parameter.default, self.sizes), dtype)
                fill = convert(convert(fill, "i32") * 17, "u8") if dtype == "u4" else fill
            tensor = Tensor(name, stored, shape, "inout" if reused else parameter.kind, name in variant.strided, fill)
            if name not in variant.absent:
                self.tensors[name] = tensor
        read = partial(nibbles.read, tensor, extents[-1]) if dtype == "u4" else tensor.read
        block.scope[name] = Indexed(extents, None if parameter.kind == "out" else read)
        if not parameter.is_written:
            return []
        if dtype != "u4" or name in variant.absent:
            self.targets[name] = tensor if dtype != "u4" else Tensor(name, "u8", extents, "out"), dtype
            return []
        loose = Tensor(f"{name}.loose", "u8", extents, "scratch")
        self.targets[name] = loose, dtype
        if parameter.kind == "inout":
            block.body.append(nibbles.unpack(tensor, loose))
        return [nibbles.pack(loose, tensor, name, keep_spare=parameter.kind == "inout")]

    def statements(self, lines: list[ast.stmt], block: _Block) -> None:
        for line in lines:
            self.spans.clear()
            self.statement(line, block)

    def statement(self, line: ast.stmt, block: _Block) -> None:
        scope = block.scope
        match line:
            case ast.Assign([ast.Name(name) as target], value):
                self.claim(target, name, scope)
                scope[name] = named = self.value(value, scope)
                if isinstance(named, Expr):
                    self.labels.setdefault(named, name)
            case ast.Assign([ast.Subscript(ast.Name(name)) as target], value) if name not in self.targets:
                self.define(name, target, value, block)
            case ast.Assign([ast.Subscript() as target], value):
                self.store(line, [target], value, block)
            case ast.Assign([ast.Tuple([ast.Subscript() as first, ast.Subscript() as second])], value):
                self.store(line, [first, second], value, block)
            case ast.AugAssign(ast.Subscript() as target, ast.Add() | ast.Sub() | ast.Mult(), value):
                self.store(line, [target], value, block)
            case ast.AnnAssign(ast.Name(name), ast.Call(ast.Name("state"), [ast.Subscript() as form], []), None):
                self.claim(line.target, name, scope)
                self.declare_state(name, form, block)
            case ast.AnnAssign(_, annotation, value):
                constant = value and not isinstance(annotation, ast.Call)
                mend = "Remove the type." if constant else "Write `s: state(f32[B, D])`, which starts as zeros."
                raise self.fail(line, "only a state is declared with a type", mend)
            case ast.Assert(test, message):
                if message and not isinstance(message, ast.Constant | ast.JoinedStr):
                    raise self.fail(message, "an assert's message is a string", "Put it in quotes, or remove it.")
                condition = truth(self.number(test, scope))
                if not host.is_host(condition) or block.guards:
                    mend = "Test dimensions and scalars only, outside any `if`."
                    raise self.fail(line, "an assert is checked before the kernel runs", mend)
                reason = f" ({self.source.quote(message)})" if message else ""
                self.asserts.append((condition, self.source.quote(test) + reason))
            case ast.If(test, body, orelse):
                tested = _Test(test, self.frozen(scope))
                for outcome, lines in ((True, body), (False, orelse)):
                    guards = (*block.guards, (tested, outcome))
                    inner = _Block(scope.new_child(), block.body, guards, block.rows, block.spans, block.running)
                    self.statements(lines, inner)
                    self.leave(inner, scope)
                    if lines and not assigned(lines, self.targets):
                        raise self.fail(test, "this `if` guards no store", "To choose a value, write `a if c else b`.")
            case ast.For(ast.Name(name), _, _, []):
                self.loop(line, name, block)
            case ast.FunctionDef(name):
                self.claim(line, name, scope)
                scope[name] = helper_of(self, line, self.frozen(scope))
            case _:
                raise self.fail(line, "this kind of statement is not in the language", mend_for(line))

    def frozen(self, scope: Scope) -> Scope:
        """The names as they are now, whatever happens to a state later."""
        return scope.new_child({name: scope[name] for name in self.targets})

    def claim(self, where: ast.AST, name: str, scope: Scope) -> None:
        if name in self.spec.parameters and name not in self.targets:
            mend = "Make it `inout(...)` to store to it, or choose another name."
            raise self.fail(where, f"`{name}` is an input, which cannot be assigned", mend)
        if name in self.targets:
            raise self.fail(where, f"`{name}` is a tensor", f"Store to its elements: `{name}[...] = ...`.")
        if any(name in names for names in scope.maps[: -len(self.spec.shared.maps)]):
            raise self.fail(where, f"`{name}` is already defined", "Choose another name.")
        if name in self.spec.shared:  # to the kernel's own helpers, it now means something else
            self.translated.clear()

    @contextmanager
    def line_indices(self, names: Iterable[str], block: _Block) -> Iterator[tuple[dict[str, Expr], Scope]]:
        """New indices of these names, and the rows of the enclosing loops."""
        own = [name for name in names if name not in block.rows]
        with self.indices(own, block.scope) as (new, scope):
            scope.update({name: Bare(one) for name, one in block.rows.items()})
            yield dict(zip(own, new, strict=True)) | block.rows, scope

    def define(self, name: str, target: ast.Subscript, value: ast.expr, block: _Block) -> None:
        scope = block.scope
        self.claim(target.value, name, scope)
        names: list[str] = []
        for item in items_of(target):
            if not isinstance(item, ast.Name) or item.id in names:
                mend = suggest(name, self.targets, "Only a store to an output may have other subscripts.")
                raise self.fail(item, f"this defines `{name}`, so its subscripts must be distinct names", mend)
            names.append(item.id)
        with self.line_indices(names, block) as (bound, inner):
            formals, body = [bound[word] for word in names], self.operand(value, inner)

        def read(actuals: Sequence[Expr]) -> Number:
            result = mapped(partial(self.substitutions.apply, changes=dict(zip(formals, actuals, strict=True))), body)
            if isinstance(result, Expr):
                self.labels.setdefault(result, name)
            return result

        spans = [self.spans.get(formal) for formal in formals]
        extents = [
            span and self.offsets.range_of(formal, span, [], [self.settle(body, floats=True)])
            for formal, span in zip(formals, spans, strict=True)
        ]
        scope[name] = Indexed(tuple(extents), read)

    def store(self, line: ast.stmt, targets: list[ast.Subscript], value: ast.expr, block: _Block) -> None:
        names = [self.source.quote(target.value) for target in targets]
        for name, target in zip(names, targets, strict=True):
            if name not in self.targets:
                mend = suggest(name, self.targets, "Declare it with `out(...)`, `inout(...)` or `state(...)`.")
                raise self.fail(target.value, f"`{name}` is not an output or a state", mend)
        mentioned = [new_names(target.slice, block.scope) for target in targets]
        spelt = {name: where for found in mentioned for name, where in found.items()}
        with self.line_indices(spelt, block) as (bound, scope):
            places = [self.place(target, name, scope) for name, target in zip(names, targets, strict=True)]
            values = self.stored_values(line, targets, value, scope)
            tests = [(self.outcome(test, scope), wanted) for test, wanted in block.guards]
        guard = all_of([block.running, *(test if wanted else ~test for test, wanted in tests)])
        if len(targets) == 2 and names[1] not in self.variant.absent:
            base = self.log_sums[values[0]][1]
            if base in self.bases and host.is_host(base):
                when = comprehensions.scalar_tests(guard)
                self.require(~equal(base, 1), when, self.bases[base], "{} != 1", "there is no log-sum-exp in base 1")
        spans = self.spans | block.spans | places[-1][1] | places[0][1]
        for name, target, named, (at, bare), result in zip(names, targets, mentioned, places, values, strict=True):
            # A loop's index brings its row with it.
            own = {word: target for word, one in block.rows.items() if any(one in part.free for part in at)} | named
            if rangeless := [word for word in own if bound[word] not in spans]:
                word = max(rangeless, key=len)  # a long name is more likely a misspelt value than an index
                integers = [name for name, one in block.scope.items() if isinstance(one, Expr) and one.dtype == "i32"]
                mend = suggest(word, integers if len(word) > 1 else [], "Use it alone as a subscript of some tensor.")
                raise self.fail(own[word], f"the range of `{word}` is not known", mend)
            domain = {
                one: bare.get(one) or self.offsets.range_of(one, spans[one], at, [result, guard])
                for one in (bound[word] for word in own)
            }
            for word in bound:
                if word not in own and bound[word] in result.free | guard.free:
                    raise self.fail(target, f"this value varies with `{word}`", f"Add `{word}` to its subscripts.")
            # The index that runs along memory goes last.
            order = {one: axis for axis, subscript in enumerate(at) for one in subscript.free}
            domain = dict(sorted(domain.items(), key=lambda item: order.get(item[0], -1)))
            self.emit(line, target, Store(self.targets[name][0], at, result, domain, guard), block)

    def outcome(self, test: _Test, scope: Scope) -> Expr:
        """A test at the indices of a store, which are the innermost names of `scope`."""
        indices = scope.maps[0]
        return self.once(
            (test, *indices.items()), lambda: truth(self.number(test.syntax, test.scope.new_child(indices)))
        )

    def emit(self, line: ast.stmt, target: ast.Subscript, store: Store, block: _Block) -> None:
        """Converts the value. An update of a state goes to a new version, and keeps the old where its guard fails."""
        name = self.source.quote(target.value)
        tensor, at, value, domain, guard = store.tensor, store.subscripts, store.value, store.domain, store.guard
        dtype = self.targets[name][1]
        if tensor.role == "state":
            at, domain = self.whole_state(target, tensor, at, domain)
            value, guard = select(guard, widen(_stored(value, dtype)), tensor.read(at)), const(True)
            tensor = self.new_version(name, tensor, block.scope)
        value = convert(_stored(value, dtype), tensor.dtype)
        block.body.append(Store(tensor, at, value, domain, guard, self.source.quote(line)))

    def place(self, target: ast.Subscript, name: str, scope: Scope) -> tuple[tuple[Expr, ...], Domain]:
        """A store's subscripts, and the dimension that each index among them first subscripts bare."""
        shape, bare = self.extents.get(name, self.targets[name][0].shape), {}
        items = self.subscripts(target, len(shape))
        for item, extent in zip(items, shape, strict=True):
            if isinstance(item, ast.Slice):
                raise self.fail(item, "a store has no slices", "Name the axis with an index, on both sides.")
            if (index := bare_index(item, scope)) and index not in bare:
                bare[index] = extent
        return tuple(self.integer(item, scope, "a subscript") for item in items), bare

    def whole_state(
        self, target: ast.Subscript, state: Tensor, at: tuple[Expr, ...], domain: Domain
    ) -> tuple[tuple[Expr, ...], Domain]:
        """The subscripts and domain of an update. An axis of 1 may be written as `0`."""
        whole = {}
        for subscript, (spare, extent) in zip(at, whole_domain(state).items(), strict=True):
            single = subscript is const(0) and extent is const(1)
            if not single and (domain.get(subscript) is not extent or subscript in whole):
                mend = "Give each axis a new index of its own, and pick elements with an `if`."
                raise self.fail(target, "a state is updated all at once", mend)
            whole[spare if single else subscript] = extent
        return tuple(whole), whole

    def stored_values(self, line: ast.stmt, targets: list[ast.Subscript], value: ast.expr, scope: Scope) -> list[Expr]:
        if len(targets) == 2:
            mean = None if isinstance(value, ast.Tuple) else self.number(value, scope)
            if mean is None or mean not in self.log_sums:
                raise self.fail(value, "only `attend` gives two values", "Write one store a line.")
            return [mean, self.log_sums[mean][0]]
        name = self.source.quote(targets[0].value)
        tensor, dtype = self.targets[name]
        if isinstance(line, ast.AugAssign):
            if tensor.role != "state":
                readable = self.spec.parameters[name].kind == "inout"
                mend = f"Write `{name}[...] = {name}[...] + ...`" if readable else "Store the whole value with `=`"
                mend += "; to add many values, use `sum`."
                raise self.fail(line, "`+=`, `-=` and `*=` update a state only", mend)
            return [BINARY[type(line.op)](*self.numbers([targets[0], value], scope))]
        return [self.number(value, scope, dtype in FLOATS)]

    def declare_state(self, name: str, form: ast.Subscript, block: _Block) -> None:
        dtype = self.value(form.value, block.scope)
        if not isinstance(dtype, Type) or dtype.name not in NAMED_TYPES:
            raise self.fail(form.value, "this is not a type", "Write `s: state(f32[B, D])`.")
        items = [item.value if isinstance(item, ast.Starred) else item for item in items_of(form)]
        shape = tuple(self.integer(item, block.scope, "a dimension") for item in items)
        if not shape or not all(host.is_host(extent) for extent in shape):
            raise self.fail(form, "a state's shape is made of dimensions", "Write `s: state(f32[B, D])`.")
        model = Tensor(name, "u8" if dtype.name == "u4" else dtype.name, shape, "state")
        self.targets[name] = model, dtype.name
        tensor = self.new_version(name, model, block.scope)
        domain = whole_domain(tensor)
        block.body.append(Store(tensor, tuple(domain), const(0, tensor.dtype), domain, text=f"{name} = 0"))

    def new_version(self, name: str, model: Tensor, scope: Scope) -> Tensor:
        self.versions += 1
        return self.show(name, Tensor(f"{name}.{self.versions}", model.dtype, model.shape, "state"), scope)

    def show(self, name: str, version: Tensor, scope: Scope) -> Tensor:
        self.targets[name] = version, self.targets[name][1]
        scope[name] = Indexed(version.shape, version.read)
        return version

    def leave(self, inner: _Block, scope: Scope) -> None:
        """Ends a block: its own states go, and the others keep their newest versions."""
        for name, (tensor, _) in list(self.targets.items()):
            if tensor.role == "state" and name in inner.scope.maps[0]:
                if isinstance(scope.get(name), Indexed):
                    self.show(name, tensor, scope)
                else:
                    del self.targets[name]

    def loop(self, line: ast.For, name: str, block: _Block) -> None:
        with self.line_indices(row_names(line, block.scope), block) as (rows, scope):
            low, high = self.bounds(line.iter, scope)
            found = {one: self.spans[one] for one in rows.values() if one in self.spans}
            spans = {one: self.offsets.range_of(one, span, [], [low, high]) for one, span in found.items()}
            count = high - low if host.is_host(high - low) else select(block.running, high - low, 0)
            self.claim(line.target, name, scope)
            with self.indices([name], scope) as ((step,), scope):
                scope[name] = step + low
                running = block.running if host.is_host(count) else block.running & (step < count)
                body = self.loop_body(line, _Block(scope, [], block.guards, rows, spans | block.spans, running), block)
        stores = list(stores_in(body))
        ranges = {one: [store.domain[one] for store in stores if one in store.domain] for one in rows.values()}
        extents = {
            one: reduce(maximum, some or [const(0)]) for one, some in ranges.items() if one in (low.free | count.free)
        }
        block.body.append(Loop(step, count, body, f"for {name} in {self.source.quote(line.iter)}:", extents, low))

    def loop_body(self, line: ast.For, inner: _Block, block: _Block) -> tuple[Statement, ...]:
        """A state that it updates is carried in one version, which is set before the loop and at each step's end."""
        updated = dict.fromkeys(self.source.quote(target.value) for target in assigned(line.body, self.targets))
        carried = {}
        for state in updated:
            if (before := self.targets[state][0]).role == "state":
                carried[state] = self.new_version(state, before, block.scope)
                block.body.append(copy_store(before, carried[state]))
        self.statements(line.body, inner)
        if not updated:
            mend = "A definition needs no loop. Store to an output, or update a state."
            first = next((one.value for one in assigned(line.body, None)), None)
            mend = suggest(self.source.quote(first), self.targets, mend) if first else mend
            raise self.fail(first or line, "this loop stores nothing", mend)
        inner.body.extend(copy_store(self.targets[state][0], version) for state, version in carried.items())
        self.leave(inner, block.scope)
        for state, version in carried.items():
            self.show(state, version, block.scope)
        return tuple(inner.body)
