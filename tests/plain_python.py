"""Runs a spec from `random_specs` one element at a time, straight from its syntax.

The reference backend shares its front end and its algebra with the others. This shares neither.
"""

import ast
import itertools
import math
import operator

import ml_dtypes
import numpy as np

_LIMITS = {"i32": (-(2**31), 2**31 - 1), "i8": (-128, 127), "u8": (0, 255), "u4": (0, 15)}
_FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def _wrapped(value):
    return value if isinstance(value, float) else (int(value) + 2**31) % 2**32 - 2**31


def _converted(value, dtype):
    if dtype in _LIMITS:
        return int(min(max(value, _LIMITS[dtype][0]), _LIMITS[dtype][1]))
    with np.errstate(over="ignore"):
        return bool(value) if dtype == "bool" else float(np.float64(value).astype(_FLOATS[dtype]))


_OPERATORS = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.Pow: lambda a, b: math.inf if a == 0 and b < 0 else a**b,
    ast.FloorDiv: lambda a, b: a // b if b else 0,
    ast.Mod: lambda a, b: a % b if b else 0,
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
    "abs": lambda x: _wrapped(abs(x)),
    "floor": lambda x: float(math.floor(x)),
    "round": lambda x: float(round(x)),
    "min": lambda a, b: type(a + b)(min(a, b)),
    "max": lambda a, b: type(a + b)(max(a, b)),
    "range": range,
}


def _items(subscript):
    return subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]


class _Table:
    """A tensor or a state."""

    def __init__(self, dtype, shape, values):
        self.dtype, self.shape, self.values = dtype, shape, values

    def __call__(self, *at):
        return self.values.get(at, _converted(0, self.dtype))

    def copy(self):
        return _Table(self.dtype, self.shape, dict(self.values))


class _Machine:
    def __init__(self, sample):
        self.sizes, self.written = sample.sizes, {}
        kernel = ast.parse(sample.text).body[-1]
        names = {"inf": math.inf} | self.sizes | sample.arguments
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
        shape = [self.sizes[item.id] for item in _items(form)]
        if dtype == "u4" and np.ndim(contents):
            contents = np.stack([contents % 16, contents // 16], -1).reshape(*shape[:-1], -1)[..., : shape[-1]]
        contents = np.broadcast_to(contents, shape).astype(float)
        return _Table(dtype, shape, {at: _converted(contents[at], dtype) for at in np.ndindex(*shape)})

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
                case ast.AugAssign(target, op, value):
                    self.store(target, ast.BinOp(target, op, value), names, guards)
                case ast.Assign([ast.Tuple([first, second])], value):
                    self.store(first, value, names, guards)
                    self.store(second, ast.Call(ast.Name("lse"), value.args, value.keywords), names, guards)
                case ast.Assign([target], value) if target.value.id.startswith("g"):
                    names[target.value.id] = self.definition([item.id for item in _items(target)], value, dict(names))
                case ast.Assign([target], value):
                    self.store(target, value, names, guards)

    def definition(self, formals, body, names):
        return lambda *at: self.value(body, names | dict(zip(formals, at, strict=True)))

    def store(self, target, value, names, guards):
        name = target.value.id
        table = self.written.get(name) or names[name].copy()
        indices = {one.id for one in ast.walk(target.slice) if isinstance(one, ast.Name) and one.id not in names}
        for point in itertools.product(*[range(self.sizes[index[0].upper()]) for index in indices]):
            place = dict(zip(indices, point, strict=True))
            at = tuple(self.value(item, names | place) for item in _items(target))
            if at in table.values and all(self.value(test, then | place) == want for test, want, then in guards):
                table.values[at] = _converted(self.value(value, names | place), table.dtype)
        if name not in self.written:
            names[name] = table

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
                else _wrapped({"sum": sum, "max": max, "min": min}[kind](terms))
            )
        probe = self.value(generator.elt, names | {clause.target.id: 0 for clause in generator.generators})
        empty = {"max": -math.inf, "min": math.inf}.get(kind, 0.0)
        return empty if isinstance(probe, float) else _converted(empty, "i32")

    def attend(self, call, names):
        base, pairs = self.value(call.keywords[0].value, names) if call.keywords else math.e, []
        for segment in call.args:
            key, value = (
                (segment.keys[0], segment.values[0]) if isinstance(segment, ast.Dict) else (segment.key, segment.value)
            )
            for inner in self.scopes(getattr(segment, "generators", []), names):
                if (score := self.value(key, inner)) > -math.inf:
                    pairs.append((score, self.value(value, inner) if call.func.id == "attend" else 0))
        top = max((score for score, _ in pairs), default=-math.inf)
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
            case ast.Subscript(ast.Name(name)):
                return names[name](*[self.value(item, names) for item in _items(syntax)])
            case ast.BinOp(left, op, right):
                return _wrapped(_OPERATORS[type(op)](self.value(left, names), self.value(right, names)))
            case ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](self.value(left, names), self.value(right, names))
            case ast.UnaryOp(op, operand):
                return (
                    not self.value(operand, names) if isinstance(op, ast.Not) else _wrapped(-self.value(operand, names))
                )
            case ast.BoolOp(op, operands):
                return (all if isinstance(op, ast.And) else any)(self.value(one, names) for one in operands)
            case ast.IfExp(test, body, orelse):
                return self.value(body if self.value(test, names) else orelse, names)
            case ast.Call(ast.Name("attend" | "lse")):
                return self.attend(syntax, names)
            case ast.Call(ast.Name("total"), [row]):
                table, at = names[row.value.id], [self.value(item, names) for item in _items(row)[:-1]]
                return sum(table(*at, last) for last in range(table.shape[-1]))
            case ast.Call(ast.Name(kind), [ast.GeneratorExp() as generator]):
                return self.reduce(kind, generator, names)
            case ast.Call(ast.Name(name), operands) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*[self.value(one, names) for one in operands])
            case ast.Call(ast.Name(dtype), [operand]):
                return _converted(self.value(operand, names), self.sizes.get(dtype, dtype))
        raise NotImplementedError(ast.unparse(syntax))


def run(sample):
    """The tensors that the sample's kernel writes, as f64 arrays, with u4 values packed."""
    results = {}
    for name, table in _Machine(sample).written.items():
        array = np.array(list(table.values.values()), float).reshape(table.shape)
        if table.dtype == "u4":
            array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, array.shape[-1] % 2)])
            array = array[..., ::2] + 16 * array[..., 1::2]
        results[name] = array
    return results
