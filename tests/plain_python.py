"""Runs a spec from `random_specs` one element at a time, straight from its syntax.

The reference backend shares its front end and its algebra with the others. This shares neither. It takes two
things from the way that such specs are written: an index is named after its dimension, and the two sides of a choice
are both floats or both integers.
"""

import ast
import itertools
import math
import operator
from functools import partial

import ml_dtypes
import numpy as np

_LIMITS = {"i32": (-(2**31), 2**31 - 1), "i8": (-128, 127), "u8": (0, 255), "u4": (0, 15)}
_FLOATS = {"f64": np.float64, "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def _wrapped(value):
    return value if isinstance(value, float) else (int(value) + 2**31) % 2**32 - 2**31


def _operands(*values):
    """A literal from 2**31 up has been left as it is. Among integers it now becomes its bit pattern."""
    return values if any(isinstance(one, float) for one in values) else [_wrapped(one) for one in values]


def _divided(operation, a, b):
    """`//` or `%`, of floats as f32 holds them."""
    if isinstance(a + b, float):
        a, b = _converted(a, "f32"), _converted(b, "f32")
    return operation(a, b) if b else 0


def _converted(value, dtype):
    if dtype in _LIMITS:
        value = _wrapped(value)
        return int(min(max(value, _LIMITS[dtype][0]), _LIMITS[dtype][1]))
    with np.errstate(over="ignore"):
        return bool(value) if dtype == "bool" else float(np.float64(value).astype(_FLOATS[dtype]))


_OPERATORS = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.Pow: lambda a, b: math.inf if a == 0 and b < 0 else a**b,
    ast.FloorDiv: partial(_divided, operator.floordiv),
    ast.Mod: partial(_divided, operator.mod),
    ast.LShift: lambda a, b: a << (b if 0 <= b < 32 else 32),
    ast.RShift: lambda a, b: a >> (b if 0 <= b < 32 else 32),
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip

_FUNCTIONS = {
    **{name: getattr(math, name) for name in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "erf", "sin", "cos")},
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + math.tanh(x / 2)) / 2,
    "abs": lambda x: x if x == -(2**31) and isinstance(x, int) else abs(x),
    "floor": lambda x: float(math.floor(x)),
    "round": lambda x: float(round(x)),
    "min": lambda a, b: type(a + b)(min(_operands(a, b))),
    "max": lambda a, b: type(a + b)(max(_operands(a, b))),
    "range": lambda *ends: range(*map(_wrapped, ends)),
    "len": len,
}


def _items(subscript):
    return subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]


class _Table:
    """A tensor or a state."""

    def __init__(self, dtype, shape, values):
        self.dtype, self.shape, self.values = dtype, shape, values

    def __call__(self, *at):
        return self.values.get(at, _converted(0, self.dtype))

    def row(self, at):
        """`x[r, :]`"""
        return _Table(self.dtype, self.shape[-1:], {(last,): self(*at, last) for last in range(self.shape[-1])})

    def __len__(self):
        return self.shape[0]

    def copy(self):
        return _Table(self.dtype, self.shape, dict(self.values))


class _Machine:
    def __init__(self, sample, accumulator):
        self.sizes, self.written = sample.sizes | {"ACC": accumulator}, {}
        *shared, kernel = ast.parse(sample.text).body
        names = {"inf": math.inf} | {name: name for name in [*_LIMITS, *_FLOATS]}
        self.block(shared, names, [])
        names = names | self.sizes | sample.arguments
        for parameter, default in zip(kernel.args.kwonlyargs, kernel.args.kw_defaults, strict=True):
            name, form = parameter.arg, parameter.annotation
            if not isinstance(form, ast.Name):
                contents = sample.arguments.get(name, default.value if default else 0)
                names[name] = self.table(form.args[0] if isinstance(form, ast.Call) else form, contents)
                if isinstance(form, ast.Call):
                    self.written[name] = names[name].copy()
        self.block(kernel.body, names, [])

    def table(self, form, contents):
        dtype = self.sizes.get(form.value.id, form.value.id)
        shape = [self.value(item, self.sizes) for item in _items(form)]
        if dtype == "u4" and np.ndim(contents):
            contents = np.stack([contents % 16, contents // 16], -1).reshape(*shape[:-1], -1)[..., : shape[-1]]
        contents = np.broadcast_to(contents, shape).astype(float)
        return _Table(dtype, shape, {at: _converted(float(contents[at]), dtype) for at in np.ndindex(*shape)})

    def block(self, lines, names, guards):
        for line in lines:
            match line:
                case ast.AnnAssign(ast.Name(name), ast.Call(_, [form])):
                    names[name] = self.table(form, 0)
                case ast.For(ast.Name(name), steps, body):
                    for step in self.span(steps, names):
                        names[name] = step
                        self.block(body, names, guards)
                case ast.If(test, body, orelse):
                    before = dict(names)
                    self.block(body, names, [*guards, (test, True, before)])
                    self.block(orelse, names, [*guards, (test, False, before)])
                case ast.FunctionDef(name):
                    names[name] = partial(self.inline, line, dict(names))
                case ast.Return(value):
                    return self.value(value, names)
                case ast.Assign([ast.Name(name)], value):
                    names[name] = self.value(value, names)
                case ast.AugAssign(target, op, value):
                    names |= self.store(target, ast.BinOp(target, op, value), names, guards)
                case ast.Assign([ast.Tuple([first, second])], value):
                    lse = ast.Call(ast.Name("lse"), value.args, value.keywords)
                    names |= self.store(first, value, names, guards) | self.store(second, lse, names, guards)
                case ast.Assign([target], value) if isinstance(names.get(target.value.id), _Table):
                    names |= self.store(target, value, names, guards)
                case ast.Assign([target], value):
                    names[target.value.id] = self.definition([item.id for item in _items(target)], value, dict(names))
                case _:
                    raise NotImplementedError(ast.unparse(line))

    def inline(self, helper, names, *given):
        formals = [one.arg for one in helper.args.args]
        defaults = zip(reversed(formals), reversed(helper.args.defaults), strict=False)
        local = {name: self.value(value, names) for name, value in defaults} | dict(zip(formals, given, strict=False))
        return self.block(helper.body, names | local, [])

    def definition(self, formals, body, names):
        return lambda *at: self.value(body, names | dict(zip(formals, at, strict=True)))

    def store(self, target, value, names, guards):
        """An output is changed where it is, and reads do not see that. For a state, this returns the new one."""
        name = target.value.id
        table = self.written[name] if name in self.written else names[name].copy()
        indices = {one.id for one in ast.walk(target.slice) if isinstance(one, ast.Name) and one.id not in names}
        for point in itertools.product(*[range(self.sizes[index[0].upper()]) for index in indices]):
            place = dict(zip(indices, point, strict=True))
            at = tuple(self.value(item, names | place) for item in _items(target))
            if at in table.values and all(bool(self.value(test, then | place)) == want for test, want, then in guards):
                table.values[at] = _converted(self.value(value, names | place), table.dtype)
        return {} if name in self.written else {name: table}

    def span(self, syntax, names):
        found = self.value(syntax, names)
        return found if isinstance(found, range) else range(found)

    def scopes(self, clauses, names):
        if not clauses:
            yield names
            return
        for index in self.span(clauses[0].iter, names):
            inner = names | {clauses[0].target.id: index}
            if all(self.value(test, inner) for test in clauses[0].ifs):
                yield from self.scopes(clauses[1:], inner)

    def reduce(self, kind, generator, names):
        terms = [self.value(generator.elt, inner) for inner in self.scopes(generator.generators, names)]
        if terms:
            return (
                sum(terms) / len(terms)
                if kind == "mean"
                else _wrapped({"sum": sum, "max": max, "min": min}[kind](_operands(*terms)))
            )
        probe = self.value(generator.elt, names | {clause.target.id: 0 for clause in generator.generators})
        empty = {"max": -math.inf, "min": math.inf}.get(kind, 0.0)
        return empty if isinstance(probe, float) else _converted(empty, "i32")

    def order(self, generator, names):
        """Each index with its key, least key first, and then NaN."""
        index = generator.generators[0].target.id
        scopes = self.scopes(generator.generators, names)
        pairs = [(inner[index], _wrapped(self.value(generator.elt, inner))) for inner in scopes]
        return sorted(pairs, key=lambda pair: (math.isnan(pair[1]), 0 if math.isnan(pair[1]) else pair[1]))

    def extreme(self, pick, generator, names):
        pairs = [pair for pair in self.order(generator, names) if not math.isnan(pair[1])]
        return pick(pairs, key=lambda pair: pair[1], default=[-1])[0]

    def cutoff(self, terms, mass, names):
        scopes = self.scopes(terms.generators, names)
        pairs = [(self.value(terms.key, inner), max(self.value(terms.value, inner), 0)) for inner in scopes]
        enough = [key for key, _ in pairs if sum(weight for other, weight in pairs if other >= key) >= mass]
        return max(enough, default=-math.inf)

    def attend(self, call, names):
        base, pairs = self.value(call.keywords[0].value, names) if call.keywords else math.e, []
        for segment in call.args:
            key, value = (
                (segment.keys[0], segment.values[0]) if isinstance(segment, ast.Dict) else (segment.key, segment.value)
            )
            for inner in self.scopes(getattr(segment, "generators", []), names):
                if (score := self.value(key, inner)) > -math.inf:
                    pairs.append((score, self.value(value, inner) if call.func.id == "attend" else 0))
        top = (max if base > 1 else min)((score for score, _ in pairs), default=-math.inf)
        mass = sum(base ** (score - top) for score, _ in pairs) or 1
        if call.func.id == "lse":
            return top + math.log(mass, base)
        return sum(base ** (score - top) * value for score, value in pairs) / mass

    def value(self, syntax, names):
        match syntax:
            case ast.Constant(literal):
                return literal
            case ast.Name(name):
                return names[name]
            case ast.Subscript(ast.Call(ast.Name("argsort"), [generator]), position):
                indices = dict(enumerate(index for index, _ in self.order(generator, names)))
                return indices.get(self.value(position, names), -1)
            case ast.Call(ast.Name("argmax" | "argmin" as kind), [generator]):
                return self.extreme(max if kind == "argmax" else min, generator, names)
            case ast.Call(ast.Name("cutoff"), [terms, mass]):
                return self.cutoff(terms, self.value(mass, names), names)
            case ast.Subscript(ast.Name(name), ast.Tuple([*rows, ast.Slice()])):
                return names[name].row([self.value(item, names) for item in rows])
            case ast.Subscript(ast.Name(name)):
                return names[name](*[self.value(item, names) for item in _items(syntax)])
            case ast.BinOp(left, ast.Div(), right):
                return self.value(left, names) / self.value(right, names)
            case ast.Compare(ast.Name("ACC"), [op], [right]):
                return _OPERATORS[type(op)](names["ACC"], self.value(right, names))
            case ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](*_operands(self.value(left, names), self.value(right, names)))
            case ast.BinOp(left, op, right):
                return _wrapped(_OPERATORS[type(op)](*_operands(self.value(left, names), self.value(right, names))))
            case ast.UnaryOp(ast.Not(), operand):
                return not self.value(operand, names)
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(operand, names)
            case ast.BoolOp(op, operands):
                return (all if isinstance(op, ast.And) else any)(self.value(one, names) for one in operands)
            case ast.IfExp(test, body, orelse):
                return self.value(body if self.value(test, names) else orelse, names)
            case ast.Call(ast.Name("attend" | "lse")):
                return self.attend(syntax, names)
            case ast.Call(ast.Name(kind), [ast.GeneratorExp() as generator]):
                return self.reduce(kind, generator, names)
            case ast.Call(ast.Name(name), operands) if name in _FUNCTIONS or callable(names.get(name)):
                return names.get(name, _FUNCTIONS.get(name))(*[self.value(one, names) for one in operands])
            case ast.Call(ast.Name(dtype), [operand]):
                return _converted(self.value(operand, names), self.sizes.get(dtype, dtype))
        raise NotImplementedError(ast.unparse(syntax))


def run(sample, accumulator):
    """The tensors that the sample's kernel writes, as f64 arrays, with u4 values packed. `accumulator` is `ACC`."""
    results = {}
    for name, table in _Machine(sample, accumulator).written.items():
        array = np.array(list(table.values.values()), float).reshape(table.shape)
        if table.dtype == "u4":
            if array.shape[-1] % 2:  # the spare half of the last byte is an inout's own, and else 0
                spare = sample.arguments.get(name, np.zeros(array.shape))[..., -1:] // 16
                array = np.concatenate([array, spare], -1)
            array = array[..., ::2] + 16 * array[..., 1::2]
        results[name] = array
    return results
