"""Translates the expressions of a spec to the index IR, checking them and inlining helpers and definitions."""

from __future__ import annotations

import ast
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from deg.compiler.dtypes import FLOATS, I32_MAX, NAMED_TYPES
from deg.compiler.front.functions import BINARY, BITWISE, BUILTINS, FUNCTIONS, REDUCTIONS, cast, number, real, truth
from deg.compiler.front.source import MAX_NESTING, MAX_NODES, Source, suggest
from deg.compiler.ir import reductions
from deg.compiler.ir.algebra import all_of, apply, convert, maximum, product, replace, select
from deg.compiler.ir.expr import Expr, const, fresh_index


@dataclass(frozen=True)
class Type:
    name: str


@dataclass(frozen=True)
class Builtin:
    name: str


@dataclass(frozen=True, eq=False)
class Indexed:
    """What takes subscripts: a tensor, a state, a definition or a row of one."""

    extents: tuple[Expr | None, ...]
    read: Callable[[Sequence[Expr]], Expr] | None
    """None for an `out`."""


@dataclass(frozen=True, eq=False)
class Helper:
    syntax: ast.FunctionDef
    scope: Scope


@dataclass(frozen=True)
class Bare:
    """What the name of an index stands for. `h // G` is also that index when G is 1, but it is not bare."""

    index: Expr


Value = Expr | Type | Builtin | Indexed | Helper
Scope = ChainMap[str, Value | Bare]

_KINDS = {Type: "a type", Builtin: "a function", Helper: "a function", Indexed: "a tensor", Expr: "a number"}


def builtin_scope() -> Scope:
    names: dict[str, Value | Bare] = {name: Builtin(name) for name in BUILTINS}
    return ChainMap({}, names | {name: Type(name) for name in NAMED_TYPES} | {"inf": const(math.inf)})


def without_docstring(body: list[ast.stmt]) -> list[ast.stmt]:
    match body:
        case [ast.Expr(ast.Constant(str())), *rest]:
            return rest
    return body


def bare_index(syntax: ast.expr, scope: Scope) -> Expr | None:
    found = scope.get(syntax.id) if isinstance(syntax, ast.Name) else None
    return found.index if isinstance(found, Bare) else None


def items_of(syntax: ast.Subscript) -> list[ast.expr]:
    return list(syntax.slice.elts) if isinstance(syntax.slice, ast.Tuple) else [syntax.slice]


class Translator:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.fail = source.error
        self.labels: dict[Expr, str] = {}
        self.spans: dict[Expr, Expr] = {}
        """For each index, the first dimension that it has subscripted bare in this statement."""
        self.log_sums: dict[Expr, Expr] = {}
        """The log-sum-exp that goes with the value of each `attend`."""
        self.live: list[Expr] = []
        """The indices in scope, those hidden behind a helper's arguments included."""
        self._inlining: list[ast.FunctionDef] = []
        self._substituted: dict[tuple[tuple[Expr, Expr], ...], dict[Expr, Expr]] = {}
        self._nodes = 0

    @contextmanager
    def indices(self, names: Sequence[str], scope: Scope) -> Iterator[tuple[list[Expr], Scope]]:
        start = len(self.live)
        for name in names:
            self.live.append(fresh_index(name, self.live))
        new = self.live[start:]
        yield new, scope.new_child({name: Bare(one) for name, one in zip(names, new, strict=True)})
        del self.live[start:]

    def substitute(self, body: Expr, formals: Sequence[Expr], actuals: Sequence[Expr]) -> Expr:
        changes = {formal: actual for formal, actual in zip(formals, actuals, strict=True) if formal is not actual}
        memo = self._substituted.setdefault(tuple(changes.items()), {})
        before = len(memo)
        result = replace(body, changes, memo)
        self._nodes += len(memo) - before
        return result

    def number(self, syntax: ast.expr, scope: Scope) -> Expr:
        value = self.value(syntax, scope)
        if isinstance(value, Expr):
            return value
        mend = "Give it subscripts, as in `x[r, c]`." if isinstance(value, Indexed) else "Call it, as in `f(x)`."
        raise self.fail(syntax, f"`{self.source.quote(syntax)}` is {_KINDS[type(value)]}, not a number", mend)

    def integer(self, syntax: ast.expr, scope: Scope, role: str) -> Expr:
        value = number(self.number(syntax, scope))
        if value.dtype != "i32":
            raise self.fail(syntax, f"{role} must be an integer", "Divide with `//`, or convert with `i32(...)`.")
        return value

    def value(self, syntax: ast.expr, scope: Scope) -> Value:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            what = f"the kernel has more than {MAX_NODES:,} nodes once its helpers are inlined"
            raise self.fail(syntax, what, "Split it into several kernels.")
        match syntax:
            case ast.Constant(int() as literal) if literal >= 2**32:
                raise self.fail(syntax, "this integer does not fit in 32 bits", "Write it as a float.")
            case ast.Constant(int() | float() as literal):
                return const(literal)
            case ast.Name(name) if name in scope:
                found = scope[name]
                return found.index if isinstance(found, Bare) else found
            case ast.Name(name):
                mend = "Define it before this line. An index must appear on the left, or in a `for` clause."
                raise self.fail(syntax, f"`{name}` is not defined", suggest(name, scope, mend))
            case ast.BinOp(left, op, right) if type(op) in BINARY:
                return self.binary(syntax, op, *self._operands([left, right], scope, _gives_float(syntax)))
            case ast.UnaryOp(ast.USub(), operand):
                return -self.number(operand, scope)
            case ast.UnaryOp(ast.UAdd(), operand):
                return number(self.number(operand, scope))
            case ast.UnaryOp(ast.Not(), operand):
                return ~truth(self.number(operand, scope))
            case ast.BoolOp(op, operands):
                truths = [truth(self.number(operand, scope)) for operand in operands]
                return reduce(lambda a, b: a & b if isinstance(op, ast.And) else a | b, truths)
            case ast.Compare(_, ops) if all(type(op) in BINARY for op in ops):
                return self._compare(syntax, scope)
            case ast.IfExp(test, body, orelse):
                return select(truth(self.number(test, scope)), *self._operands([body, orelse], scope))
            case ast.Subscript():
                return self._subscript(syntax, scope)
            case ast.Call():
                return self._call(syntax, scope)
        mend = "Use numbers, subscripts, operators, functions and reductions; docs/language.md lists them."
        raise self.fail(syntax, "this kind of expression is not in the language", mend)

    def _operands(self, syntax: list[ast.expr], scope: Scope, floats: bool = False) -> list[Expr]:
        """A literal from 2**31 up is a bit pattern among integers, and its own value among floats."""
        values = [_large_literal(operand) or self.number(operand, scope) for operand in syntax]
        large = [_large_literal(operand) is not None for operand in syntax]
        if floats or any(value.dtype in FLOATS and not big for value, big in zip(values, large, strict=True)):
            return values
        return [
            self.number(one, scope) if big else value for one, value, big in zip(syntax, values, large, strict=True)
        ]

    def binary(self, where: ast.BinOp, op: ast.AST, a: Expr, b: Expr) -> Expr:
        if isinstance(op, BITWISE) and {a.dtype, b.dtype} & {*FLOATS}:
            raise self.fail(where, "bitwise operators need integers", "Convert with `i32(...)`; a power is `**`.")
        return BINARY[type(op)](real(a) if _gives_float(where) else a, b)

    def _compare(self, syntax: ast.Compare, scope: Scope) -> Expr:
        operands = [syntax.left, *syntax.comparators]
        sides: Sequence[Value]
        if isinstance(syntax.left, ast.Name) and isinstance(scope.get(syntax.left.id), Type):
            sides = [self.value(operand, scope) for operand in operands]
        else:
            sides = self._operands(operands, scope)
        results = []
        for op, a, b in zip(syntax.ops, sides, sides[1:], strict=False):
            if isinstance(a, Expr) and isinstance(b, Expr):
                results.append(BINARY[type(op)](a, b))
            elif isinstance(a, Type) and isinstance(b, Type) and isinstance(op, ast.Eq | ast.NotEq):
                results.append(const((a == b) == isinstance(op, ast.Eq)))
            else:
                raise self.fail(syntax, "a type compares only with a type", "Write `T == f32` or `T != W`.")
        return all_of(results)

    def subscripts(self, syntax: ast.Subscript, rank: int) -> list[ast.expr]:
        if len(items := items_of(syntax)) != rank:
            what = f"`{self.source.quote(syntax.value)}` takes {rank} subscript{'s' * (rank != 1)}, not {len(items)}"
            raise self.fail(syntax, what, "Give one subscript for each axis.")
        return items

    def _subscript(self, syntax: ast.Subscript, scope: Scope) -> Value:
        target, name = self.value(syntax.value, scope), self.source.quote(syntax.value)
        if not isinstance(target, Indexed):
            raise self.fail(syntax, f"`{name}` is {_KINDS[type(target)]} and takes no subscripts", "Remove them.")
        if (read := target.read) is None:
            mend = "Name the value with a definition and use that, or make the tensor `inout`."
            raise self.fail(syntax, f"`{name}` is an `out`, which cannot be read", mend)
        given: list[Expr | None] = []
        for item, extent in zip(self.subscripts(syntax, len(target.extents)), target.extents, strict=True):
            if isinstance(item, ast.Slice) and (item.lower or item.upper or item.step):
                raise self.fail(item, "the only slice is `:`, a whole axis", "Use an index with `range(low, high)`.")
            given.append(None if isinstance(item, ast.Slice) else self.integer(item, scope, "a subscript"))
            if extent and (bare := bare_index(item, scope)):
                self.spans.setdefault(bare, extent)

        def read_rest(rest: Sequence[Expr]) -> Expr:
            remaining = iter(rest)
            return read([subscript or next(remaining) for subscript in given])

        open_extents = tuple(extent for item, extent in zip(given, target.extents, strict=True) if item is None)
        return Indexed(open_extents, read_rest) if open_extents else read_rest(())

    def _call(self, syntax: ast.Call, scope: Scope) -> Value:
        callee, name = self.value(syntax.func, scope), self.source.quote(syntax.func)
        if isinstance(callee, Helper):
            return self._inline(callee, syntax, scope)
        if callee == Builtin("attend"):
            mean, log_sum = self._attend(syntax, scope)
            self.log_sums[mean] = log_sum
            return mean
        if syntax.keywords:
            raise self.fail(syntax.keywords[0], f"`{name}` takes no keyword arguments", "Pass them by position.")
        match callee, syntax.args:
            case Type(dtype), [operand]:
                return cast(self._operands([operand], scope, dtype in FLOATS)[0], dtype)
            case Builtin(function), [operand] if function in FUNCTIONS:
                return FUNCTIONS[function](self.number(operand, scope))
            case Builtin(kind), [ast.GeneratorExp() as generator] if kind in REDUCTIONS:
                return self._reduce(kind, generator, scope)
            case Builtin("min" | "max" as kind), [_, _]:
                return apply(kind, *self._operands(syntax.args, scope))
            case Builtin("len"), [operand]:
                match self.value(operand, scope):
                    case Indexed((Expr() as extent, *_)):
                        return extent
                mend = "Pass a row such as `x[r, :]`, whose index subscripts some tensor bare."
                raise self.fail(operand, "the length of this is not known", mend)
            case Builtin("range"), _:
                raise self.fail(syntax, "`range` belongs in a `for` clause", "Write `sum(... for k in range(a, b))`.")
            case Builtin(kind), _ if kind in REDUCTIONS:
                mend = f"Write `{kind}(x[k] for k in K)`" + (f" or `{kind}(a, b)`." if kind in ("min", "max") else ".")
                raise self.fail(syntax, f"`{name}` does not take these arguments", mend)
            case Builtin() | Type(), _:
                raise self.fail(syntax, f"`{name}` takes one argument, not {len(syntax.args)}", f"Write `{name}(x)`.")
        raise self.fail(syntax, f"`{name}` is {_KINDS[type(callee)]}, not a function", "Subscripts go in `[...]`.")

    def _inline(self, helper: Helper, call: ast.Call, scope: Scope) -> Value:
        definition = helper.syntax
        if definition in self._inlining:
            raise self.fail(call, f"`{definition.name}` calls itself", "Helpers are inlined, so none may recurse.")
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
        self._inlining.append(definition)
        local |= {name: self.value(operand, helper.scope) for name, operand in defaults.items() if name not in given}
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
        if not isinstance(self.value(syntax, scope), Expr):
            raise self.fail(syntax, "an index ranges over a dimension", "Write `for k in K` or `for k in len(row)`.")
        return const(0), self.integer(syntax, scope, "the end of a range")

    def _comprehension(
        self, generators: list[ast.comprehension], bodies: list[ast.expr], scope: Scope
    ) -> tuple[list[reductions.Clause], Expr, list[Expr]]:
        """The clauses, the filter, and the bodies."""
        if not generators:
            return [], const(True), [self.number(body, scope) for body in bodies]
        first = generators[0]
        if not isinstance(first.target, ast.Name) or first.is_async:
            raise self.fail(first.target, "a `for` clause binds one index", "Nest them: `for i in I for j in J`.")
        low, high = self.bounds(first.iter, scope)
        with self.indices([first.target.id], scope) as ((bound,), inner):
            filters = [truth(self.number(test, inner)) for test in first.ifs]
            clauses, kept, values = self._comprehension(generators[1:], bodies, inner)
        self.spans.pop(bound, None)
        return [(bound, low, high), *clauses], all_of([*filters, kept]), values

    def _reduce(self, name: str, syntax: ast.GeneratorExp, scope: Scope) -> Expr:
        clauses, kept, (body,) = self._comprehension(syntax.generators, [syntax.elt], scope)
        kind = "sum" if name == "mean" else name

        def over_clauses(value: Expr) -> Expr:
            nest, (value,) = _flatten(clauses, [select(kept, value, reductions.identity(kind, value.dtype))])
            for bound, low, high in reversed(nest):
                value = reductions.reduction(kind, bound, low, high, value)
            return value

        if name != "mean":
            return over_clauses(number(body))
        if kept is const(True) and _rectangular(clauses):
            count = product(maximum(high, low) - low for _, low, high in clauses)
        else:
            count = over_clauses(const(1))
        return apply("div", over_clauses(real(body)), maximum(count, 1))

    def _attend(self, syntax: ast.Call, scope: Scope) -> tuple[Expr, Expr]:
        """The weighted mean and the log-sum-exp."""
        base = const(math.e)
        for keyword in syntax.keywords:
            if keyword.arg != "base":
                raise self.fail(keyword, "`attend` has one keyword, `base`", "Write `attend({...}, base=2)`.")
            base = convert(self.number(keyword.value, scope), "f32")
        parts = []
        generators: list[ast.comprehension]
        for argument in syntax.args or [syntax]:
            match argument:
                case ast.DictComp(key, entry, generators):
                    pairs = [[key, entry]]
                case ast.Dict([_, *_] as keys, entries) if all(keys):
                    generators, pairs = [], [[key, entry] for key, entry in zip(keys, entries, strict=True) if key]
                case _:
                    raise self.fail(argument, "`attend` takes segments", "Write `{score: value for n in N}`.")
            for pair in pairs:
                clauses, kept, bodies = self._comprehension(generators, pair, scope)
                score, value = (convert(body, "f32") for body in bodies)
                clauses, (score, value) = _flatten(clauses, [select(kept, score, -math.inf), value])
                parts.append((clauses, score, value))
        if any(len(clauses) > 1 for clauses, _, _ in parts):
            return reductions.softmax_mean(base, parts)
        once = (fresh_index("once", self.live), const(0), const(1))
        attention = reductions.attend(
            base, [reductions.segment(*(clauses or [once])[0], *rest) for clauses, *rest in parts]
        )
        return attention, reductions.log_sum_exp(attention)


def _gives_float(syntax: ast.BinOp) -> bool:
    negated = isinstance(syntax.right, ast.UnaryOp) and isinstance(syntax.right.op, ast.USub)
    return isinstance(syntax.op, ast.Div) or (isinstance(syntax.op, ast.Pow) and negated)


def _large_literal(syntax: ast.expr) -> Expr | None:
    """An integer that is written out and too large for i32, as a float."""
    match syntax:
        case ast.Constant(int() as literal) if I32_MAX < literal < 2**128:
            return const(float(literal))
        case ast.UnaryOp(ast.USub(), ast.Constant() as operand) if large := _large_literal(operand):
            return -large
    return None


def _rectangular(clauses: Sequence[reductions.Clause]) -> bool:
    bound = {clause[0] for clause in clauses}
    return all(bound.isdisjoint(low.free | high.free) for _, low, high in clauses)


def _flatten(clauses: list[reductions.Clause], bodies: list[Expr]) -> tuple[list[reductions.Clause], list[Expr]]:
    """Joins nested clauses over fixed extents into one, which lanes and matrix units can then run along."""
    while len(clauses) > 1:
        (outer, low, high), (inner, start, width) = clauses[-2:]
        if low is not const(0) or start is not const(0) or width.op != "const" or width.attr < 1 or high.low < 0:
            break
        changes = {outer: outer // width, inner: outer % width}
        clauses, bodies = [*clauses[:-2], (outer, low, high * width)], [replace(body, changes) for body in bodies]
    return clauses, bodies
