"""Translates the expressions of a spec to the index IR, checking them and inlining helpers and definitions."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, TypeVar

from deg.compiler.dtypes import FLOATS, I32_MAX
from deg.compiler.front import choices, comprehensions
from deg.compiler.front.comprehensions import Comprehension
from deg.compiler.front.functions import (
    BINARY,
    BITWISE,
    CHOICES,
    FUNCTIONS,
    REDUCTIONS,
    cast,
    number,
    real,
    reinterpret,
    truth,
)
from deg.compiler.front.source import MAX_NESTING, MAX_NODES, Source, mend_for, suggest
from deg.compiler.front.substitution import Substitutions
from deg.compiler.front.tables import read_table
from deg.compiler.front.values import (
    Bare,
    Builtin,
    Helper,
    Indexed,
    Large,
    Number,
    Scope,
    Type,
    Value,
    bare_index,
    kind_of,
)
from deg.compiler.ir.algebra import all_of, apply, select
from deg.compiler.ir.expr import Expr, const, fresh_index, static

_Result = TypeVar("_Result")


def without_docstring(body: list[ast.stmt]) -> list[ast.stmt]:
    match body:
        case [ast.Expr(ast.Constant(str())), *rest]:
            return rest
    return body


def items_of(syntax: ast.Subscript) -> list[ast.expr]:
    return list(syntax.slice.elts) if isinstance(syntax.slice, ast.Tuple) else [syntax.slice]


class Translator:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.fail = source.error
        self.labels: dict[Expr, str] = {}
        self.spans: dict[Expr, Expr] = {}
        """For each index, the first dimension that it has subscripted bare in this statement."""
        self.log_sums: dict[Expr, tuple[Expr, Expr]] = {}
        """The log-sum-exp and the base that go with the value of each `attend`."""
        self.bases: dict[Expr, ast.expr] = {}
        """Each base that an `attend` has been given."""
        self.live: list[Expr] = []
        """The indices in scope, those hidden behind a helper's arguments included."""
        self._inlining: list[ast.FunctionDef] = []
        self.substitutions = Substitutions()
        self.translated: dict[Hashable, tuple[Any, dict[Expr, Expr]]] = {}
        self._nodes = 0

    @contextmanager
    def indices(self, names: Sequence[str], scope: Scope) -> Iterator[tuple[list[Expr], Scope]]:
        start = len(self.live)
        for name in names:
            self.live.append(fresh_index(name, self.live))
        new = self.live[start:]
        yield new, scope.new_child({name: Bare(one) for name, one in zip(names, new, strict=True)})
        del self.live[start:]

    def once(self, key: Hashable, translate: Callable[[], _Result]) -> _Result:
        """What `translate` gave the first time for this key. The ranges that it found are found again."""
        outer = self.spans
        if key not in self.translated:
            self.spans = {}
            self.translated[key] = translate(), self.spans
        result, found = self.translated[key]
        self.spans = found | outer
        return result

    def operand(self, syntax: ast.expr, scope: Scope) -> Number:
        value = self.value(syntax, scope)
        if isinstance(value, Expr | Large):
            return value
        name = self.source.quote(syntax)
        match value:
            case Indexed(extents):
                mend = f"Give it {len(extents)} subscript{'s' * (len(extents) != 1)}, in `[...]`."
            case _:
                mend = f"Call it, as in `{name}(...)`."
        raise self.fail(syntax, f"`{name}` is {kind_of(value)}, not a number", mend)

    def settle(self, value: Number, floats: bool) -> Expr:
        """A literal from 2**31 up is its own value among floats, and a bit pattern among integers."""
        if isinstance(value, Expr):
            return value
        if (settled := value.real if floats else value.bits) is None:
            raise self.fail(value.literal, "this integer does not fit in 32 bits", "Write it as a float.")
        return settled

    def number(self, syntax: ast.expr, scope: Scope, floats: bool = False) -> Expr:
        return self.settle(self.operand(syntax, scope), floats)

    def numbers(self, syntax: Sequence[ast.expr], scope: Scope) -> list[Expr]:
        """The operands of one operation."""
        values = [self.operand(one, scope) for one in syntax]
        floats = _any_float(values)
        return [self.settle(value, floats) for value in values]

    def integer(self, syntax: ast.expr, scope: Scope, role: str) -> Expr:
        return self._whole(syntax, self.operand(syntax, scope), role)

    def _whole(self, syntax: ast.expr, operand: Number, role: str) -> Expr:
        value = number(self.settle(operand, floats=False))
        if value.dtype != "i32":
            raise self.fail(syntax, f"{role} must be an integer", "Divide with `//`, or convert with `i32(...)`.")
        return value

    def value(self, syntax: ast.expr, scope: Scope) -> Value:
        self._nodes += 1
        if self._nodes + len(self.substitutions) > MAX_NODES:
            what = f"the kernel has more than {MAX_NODES:,} nodes once its helpers and definitions are inlined"
            raise self.fail(syntax, what, "Split it into several kernels.")
        match syntax:
            case ast.Constant(int() as literal) if literal >= 2**128:
                raise self.fail(syntax, "this integer does not fit in 32 bits", "Write it as a float.")
            case ast.Constant(int() as literal) if literal > I32_MAX:
                return Large(const(float(literal)), const(literal) if literal < 2**32 else None, syntax)
            case ast.Constant(int() | float() as literal):
                return const(literal)
            case ast.Name(name) if name in scope:
                found = scope[name]
                return found.index if isinstance(found, Bare) else found
            case ast.Name(name):
                mend = "Define it before this line. An index must appear on the left, or in a `for` clause."
                raise self.fail(syntax, f"`{name}` is not defined", suggest(name, scope, mend))
            case ast.BinOp(_, op) if type(op) in BINARY:
                return self._binary(syntax, scope)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return mapped(
                    partial(apply, "neg") if isinstance(sign, ast.USub) else number, self.operand(operand, scope)
                )
            case ast.UnaryOp(ast.Invert(), operand):
                if (inverted := self.number(operand, scope)).dtype in FLOATS:
                    raise self.fail(syntax, "`~` needs an integer", "Convert with `i32(...)`.")
                return apply("xor", inverted, -1)
            case ast.UnaryOp(ast.Not(), operand):
                return ~truth(self.number(operand, scope))
            case ast.BoolOp(op, operands):
                truths = [truth(self.number(operand, scope)) for operand in operands]
                return reduce(lambda a, b: a & b if isinstance(op, ast.And) else a | b, truths)
            case ast.Compare(_, ops) if all(type(op) in BINARY for op in ops):
                return self._compare(syntax, scope)
            case ast.IfExp(test, body, orelse):
                choose = partial(select, truth(self.number(test, scope)))
                return self._both_ways(choose, self.operand(body, scope), self.operand(orelse, scope))
            case ast.List():
                return Indexed(*read_table(self.source, syntax, partial(self.numbers, scope=scope)))
            case ast.Subscript():
                return self._subscript(syntax, scope)
            case ast.Call():
                return self._call(syntax, scope)
        raise self.fail(syntax, "this kind of expression is not in the language", mend_for(syntax))

    def _both_ways(self, combine: Callable[[Expr, Expr], Expr], a: Number, b: Number) -> Number:
        """Until a large literal meets a float or an integer, it is followed as both."""
        large = [side for side in (a, b) if isinstance(side, Large)]
        value = combine(self.settle(a, True), self.settle(b, True))
        if not large or _any_float([a, b]):
            return value
        if too_large := [side for side in large if side.bits is None]:
            return Large(value, None, too_large[0].literal)
        return Large(value, combine(self.settle(a, False), self.settle(b, False)), large[0].literal)

    def _binary(self, syntax: ast.BinOp, scope: Scope) -> Number:
        left, right = self.operand(syntax.left, scope), self.operand(syntax.right, scope)
        if isinstance(syntax.op, ast.Add | ast.Sub | ast.Mult) and _are_large_constants(left, right):
            return self._both_ways(BINARY[type(syntax.op)], left, right)
        floats = _gives_float(syntax, right)
        a, b = (self.settle(side, floats or _any_float([left, right])) for side in (left, right))
        if isinstance(syntax.op, BITWISE) and _any_float([a, b]):
            raise self.fail(syntax, "bitwise operators need integers", "Convert with `i32(...)`; a power is `**`.")
        return BINARY[type(syntax.op)](real(a) if floats and not _any_float([b]) else a, b)

    def _compare(self, syntax: ast.Compare, scope: Scope) -> Expr:
        operands = [syntax.left, *syntax.comparators]
        sides: Sequence[Value]
        if isinstance(syntax.left, ast.Name) and isinstance(scope.get(syntax.left.id), Type):
            sides = [self.value(operand, scope) for operand in operands]
        else:
            sides = self.numbers(operands, scope)
        results = []
        for op, a, b in zip(syntax.ops, sides, sides[1:], strict=False):
            if isinstance(a, Expr) and isinstance(b, Expr):
                results.append(BINARY[type(op)](a, b))
            elif isinstance(a, Type) and isinstance(b, Type) and isinstance(op, ast.Eq | ast.NotEq):
                results.append(const((a == b) == isinstance(op, ast.Eq)))
            else:
                what = "types have no order" if type(a) is type(b) else "a type compares only with a type"
                raise self.fail(syntax, what, "Write `T == f32` or `T != W`.")
        return all_of(results)

    def subscripts(self, syntax: ast.Subscript, rank: int) -> list[ast.expr]:
        if len(items := items_of(syntax)) != rank:
            what = f"`{self.source.quote(syntax.value)}` takes {rank} subscript{'s' * (rank != 1)}, not {len(items)}"
            raise self.fail(syntax, what, "Give one subscript for each axis.")
        return items

    def _subscript(self, syntax: ast.Subscript, scope: Scope) -> Value:
        target, name = self.value(syntax.value, scope), self.source.quote(syntax.value)
        if not isinstance(target, Indexed):
            raise self.fail(syntax, f"`{name}` is {kind_of(target)} and takes no subscripts", "Remove them.")
        if (read := target.read) is None:
            mend = "Name the value with a definition and use that, or make the tensor `inout`."
            raise self.fail(syntax, f"`{name}` is an `out`, which cannot be read", mend)
        given: list[Expr | None] = []
        for item, extent in zip(self.subscripts(syntax, len(target.extents)), target.extents, strict=True):
            if isinstance(item, ast.Slice) and (item.lower or item.upper or item.step):
                mend = "Name the elements with an index, as in `sum(x[k] for k in range(low, high))`."
                raise self.fail(item, "the only slice is `:`, a whole axis", mend)
            given.append(None if isinstance(item, ast.Slice) else self.integer(item, scope, "a subscript"))
            if extent and (bare := bare_index(item, scope)):
                self.spans.setdefault(bare, extent)

        def read_rest(rest: Sequence[Expr]) -> Number:
            remaining = iter(rest)
            return read([subscript or next(remaining) for subscript in given])

        open_extents = tuple(extent for item, extent in zip(given, target.extents, strict=True) if item is None)
        # Equal rows are one object, so that a helper is inlined once for them.
        return self.once((target, *given), lambda: Indexed(open_extents, read_rest)) if open_extents else read_rest(())

    def _call(self, syntax: ast.Call, scope: Scope) -> Value:
        callee, name = self.value(syntax.func, scope), self.source.quote(syntax.func)
        if isinstance(callee, Helper):
            return self._inline(callee, syntax, scope)
        if callee == Builtin("attend"):
            return self._attend(syntax, scope)
        if syntax.keywords:
            raise self.fail(syntax.keywords[0], f"`{name}` takes no keyword arguments", "Pass them by position.")
        match callee, syntax.args:
            case Type(dtype), [operand]:
                return cast(self.number(operand, scope, dtype in FLOATS), dtype)
            case Builtin("abs" | "ceil" | "floor" | "round" as function), [operand]:  # these keep an integer one
                return mapped(FUNCTIONS[function], self.operand(operand, scope))
            case Builtin(function), [operand] if function in FUNCTIONS:
                return FUNCTIONS[function](self.number(operand, scope, floats=True))
            case Builtin(kind), [ast.GeneratorExp() as generator] if kind in REDUCTIONS:
                terms = self._comprehension(generator.generators, [generator.elt], scope, kind == "mean")
                return comprehensions.reduction(kind, terms, self.substitutions)
            case Builtin("min" | "max" as kind), [_, _]:
                return apply(kind, *self.numbers(syntax.args, scope))
            case Builtin(kind), _ if kind in CHOICES:
                return self._choice(kind, syntax, scope)
            case Builtin("cutoff"), [ast.DictComp(key, weight, generators), mass]:
                terms = self._comprehension(generators, [key, weight], scope, floats=False)
                return choices.cutoff(terms, self.number(mass, scope, floats=True), self.substitutions)
            case Builtin("cutoff"), _:
                mend = f"Write `{name}({{key: weight for j in V}}, mass)`."
                raise self.fail(syntax, f"`{name}` takes keys with their weights, and a mass", mend)
            case Builtin("bitcast"), _:
                return self._bitcast(syntax, scope)
            case Builtin("len"), [operand]:
                match self.value(operand, scope):
                    case Indexed((Expr() as extent, *_)):
                        return extent
                mend = "Pass a row such as `x[r, :]`, whose index subscripts some tensor bare."
                raise self.fail(operand, "the length of this is not known", mend)
            case Builtin("range"), _:
                raise self.fail(syntax, "`range` belongs in a `for` clause", "Write `sum(... for k in range(a, b))`.")
            case Builtin(kind), _ if kind in REDUCTIONS:
                pairs = f", or take two values at a time: `{kind}(a, {kind}(b, c))`."
                mend = f"Write `{kind}(x[k] for k in K)`" + (pairs if kind in ("min", "max") else ".")
                raise self.fail(syntax, f"`{name}` does not take these arguments", mend)
            case Builtin() | Type(), _:
                raise self.fail(syntax, f"`{name}` takes one argument, not {len(syntax.args)}", f"Write `{name}(x)`.")
        raise self.fail(syntax, f"`{name}` is {kind_of(callee)}, not a function", "Subscripts go in `[...]`.")

    def _choice(self, kind: str, call: ast.Call, scope: Scope) -> Value:
        match call.args:
            case [ast.GeneratorExp(key, [clause])]:
                terms = self._comprehension([clause], [key], scope, floats=False)
            case [ast.GeneratorExp(_, [_, second, *_])]:
                mend = "Range over one index, and take it apart with `//` and `%`."
                raise self.fail(second.target, f"`{kind}` gives one index, so it takes one `for` clause", mend)
            case _:
                mend = f"Write `{kind}(x[k] for k in K){'[i]' * (kind == 'argsort')}`."
                raise self.fail(call, f"`{kind}` does not take these arguments", mend)
        if kind != "argsort":
            return choices.extreme(terms, kind == "argmax", self.substitutions)
        ((_, low, high),) = terms.clauses
        extent = high - low if (high - low).host else None
        return Indexed((extent,), lambda at: choices.index_at(terms, at[0], self.substitutions))

    def _bitcast(self, call: ast.Call, scope: Scope) -> Expr:
        if len(call.args) != 2 or not isinstance(dtype := self.value(call.args[0], scope), Type):
            raise self.fail(call, "`bitcast` takes a type and a number", "Write `bitcast(f16, x)`.")
        operand = call.args[1]
        inner = self.value(operand.func, scope) if isinstance(operand, ast.Call) else None
        value = self.number(operand, scope)
        try:
            return reinterpret(value, dtype.name, inner.name if isinstance(inner, Type) else "")
        except ValueError as refusal:
            raise self.fail(call, *refusal.args) from None

    def _inline(self, helper: Helper, call: ast.Call, scope: Scope) -> Value:
        definition = helper.syntax
        if definition in self._inlining:
            mend = "Helpers are inlined, so write the steps out, or repeat them with a state and a `for`."
            raise self.fail(call, f"`{definition.name}` calls itself", mend)
        if len(self._inlining) >= MAX_NESTING:
            raise self.fail(call, f"helpers nest more than {MAX_NESTING} levels deep", "Merge some of them.")
        names = [argument.arg for argument in definition.args.args]
        given: dict[Any, ast.expr] = dict(zip(names, call.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in call.keywords}
        defaults = dict(zip(reversed(names), reversed(definition.args.defaults), strict=False))
        if len(given) != len(call.args) + len(call.keywords) or {*given, *defaults} != {*names}:
            mend = f"Call it as `{definition.name}({', '.join(names)})`."
            raise self.fail(call, f"these are not the arguments of `{definition.name}`", mend)
        local = {name: self._passed(operand, scope) for name, operand in given.items()}
        return self.once((helper, *local.items()), lambda: self.body_of(helper, local, defaults))

    def body_of(self, helper: Helper, local: dict[str, Value | Bare], defaults: dict[str, ast.expr]) -> Value:
        definition = helper.syntax
        self._inlining.append(definition)
        local |= {name: self.value(operand, helper.scope) for name, operand in defaults.items() if name not in local}
        inner = helper.scope.new_child(local)
        result: Any = None
        for line in without_docstring(definition.body):
            match line:
                case ast.Assign([ast.Name(name)], operand):
                    inner[name] = self._passed(operand, inner)
                case ast.Return(ast.expr() as operand):
                    result = self.value(operand, inner)
        self._inlining.pop()
        if isinstance(result, Expr):
            self.labels.setdefault(result, definition.name)
        return result

    def _passed(self, syntax: ast.expr, scope: Scope) -> Value | Bare:
        """An index stays bare under another name."""
        return Bare(index) if (index := bare_index(syntax, scope)) else self.value(syntax, scope)

    def bounds(self, syntax: ast.expr, scope: Scope) -> tuple[Expr, Expr]:
        """The range that follows `in`."""
        match syntax:
            case ast.Call(ast.Name("range"), [_] | [_, _] as ends, []):
                values = [self.integer(end, scope, "the end of a range") for end in ends]
                return values[0] if len(values) == 2 else const(0), values[-1]
            case ast.Call(ast.Name("range")):
                raise self.fail(syntax, "`range` takes a low and a high end", "For a step, multiply the index.")
        if not isinstance(end := self.value(syntax, scope), Expr | Large):
            raise self.fail(syntax, "an index ranges over a dimension", "Write `for k in K` or `for k in len(row)`.")
        return const(0), self._whole(syntax, end, "the end of a range")

    def _comprehension(
        self, generators: list[ast.comprehension], bodies: list[ast.expr], scope: Scope, floats: bool
    ) -> Comprehension:
        if not generators:
            return Comprehension([], const(True), [self.number(body, scope, floats) for body in bodies])
        first = generators[0]
        if not isinstance(first.target, ast.Name) or first.is_async:
            raise self.fail(first.target, "a `for` clause binds one index", "Nest them: `for i in I for j in J`.")
        low, high = self.bounds(first.iter, scope)
        with self.indices([first.target.id], scope) as ((bound,), inner):
            filters = [truth(self.number(test, inner)) for test in first.ifs]
            rest = self._comprehension(generators[1:], bodies, inner, floats)
        self.spans.pop(bound, None)
        return Comprehension([(bound, low, high), *rest.clauses], all_of([*filters, rest.kept]), rest.bodies)

    def _attend(self, syntax: ast.Call, scope: Scope) -> Expr:
        base = const(math.e)
        for keyword in syntax.keywords:
            if keyword.arg != "base":
                mend = "Remove this. To scale the scores, multiply them."
                raise self.fail(keyword, "`attend` has one keyword, `base`", mend)
            base = real(self.number(keyword.value, scope, floats=True))
            self.bases.setdefault(base, keyword.value)
        segments = []
        generators: list[ast.comprehension]
        for argument in syntax.args or [syntax]:
            match argument:
                case ast.DictComp(key, entry, generators):
                    pairs = [[key, entry]]
                case ast.Dict([_, *_] as keys, entries) if all(keys):
                    generators, pairs = [], [[key, entry] for key, entry in zip(keys, entries, strict=True) if key]
                case _:
                    raise self.fail(argument, "`attend` takes segments", "Write `{score: value for n in N}`.")
            segments += [self._comprehension(generators, pair, scope, floats=True) for pair in pairs]
        mean, log_sum = comprehensions.attend(base, segments, fresh_index("once", self.live), self.substitutions)
        self.log_sums[mean] = log_sum, base
        return mean


def mapped(change: Callable[[Expr], Expr], value: Number) -> Number:
    return value.map(change) if isinstance(value, Large) else change(value)


def _any_float(values: Sequence[Number]) -> bool:
    return any(isinstance(value, Expr) and value.dtype in FLOATS for value in values)


def _are_large_constants(*values: Number) -> bool:
    constant = all((one.real if isinstance(one, Large) else one).op == "const" for one in values)
    return constant and any(isinstance(one, Large) for one in values)


def _gives_float(syntax: ast.BinOp, right: Number) -> bool:
    negated = isinstance(syntax.right, ast.UnaryOp) and isinstance(syntax.right.op, ast.USub)
    negative = negated or (isinstance(right, Expr) and (static(right) or 0) < 0)
    return isinstance(syntax.op, ast.Div) or (isinstance(syntax.op, ast.Pow) and negative)
