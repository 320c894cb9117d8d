"""Keeps a driver from regrouping float arithmetic.

WGSL allows any reassociation and has no way to forbid it. GLSL's `precise` spreads to all that feeds a value, the sums
of `Dot`s included, and glslang does not apply it to `fma`. So in both languages a value that could be regrouped with
its user passes through a *fence*: an integer operation that changes no bit, though no compiler can know that.

This runs on tiles, so the chains that a `Dot` or a `Reduce` later becomes have no fences inside.
"""

import dataclasses
from collections import Counter
from enum import Flag, auto

from deg.compiler.dtypes import FLOATS
from deg.compiler.ir import host, tile
from deg.compiler.ir.algebra import Rewriter, fused
from deg.compiler.ir.expr import Expr, node, walk
from deg.compiler.ir.operations import UNARY_FLOAT
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Instruction, Kernel, expressions, flatten


class Made(Flag):
    """How a value may have come about, as far as a driver can see."""

    SUM = auto()
    CHAIN = auto()  # a sum whose last step multiplies and adds
    PRODUCT = auto()
    SCALED = auto()  # a function whose last step is a product, which a driver may or may not fuse into a sum
    POWER = auto()  # an exponential, a logarithm or a root
    ROUNDED = auto()  # by the spec's own `f32(...)`, which no arithmetic may be fused through


_NOHOW, _SUMS = Made(0), Made.SUM | Made.CHAIN
_TERMS = _SUMS | Made.SCALED
_MADE = {
    **dict.fromkeys(("add", "sub"), Made.SUM),
    "mul": Made.PRODUCT,
    **dict.fromkeys(("quick_div", "div", "sigmoid"), Made.PRODUCT | Made.SCALED),
    **dict.fromkeys(("exp", "exp2", "log2", "sqrt", "rsqrt", "pow"), Made.POWER),
    "log": Made.POWER | Made.PRODUCT | Made.SCALED,
    "fma": Made.CHAIN,
}
_TRANSPARENT = ("neg", "abs", "select")
_BUILTINS = ("exp", "exp2", "sqrt", "rsqrt")  # the other functions are helpers, which a driver inlines


def fence_regroupings(kernel: Kernel) -> Kernel:
    fences = _Fences(kernel)

    def change(one: Instruction) -> list[Instruction]:
        if isinstance(one, tile.Assign) and one.value.op == "add" and one.value.args[0] is one.target:
            # A running total. Its loop is the order of the sum.
            return [tile.Assign(one.target, one.target + fences.against(_TERMS, fences.rewriter(one.value.args[1])))]
        one = one.mapped(fences.rewriter)
        if isinstance(one, tile.Reduce) and one.reducer is Reducer.SUM and one.value.op != "var":
            one = one.mapped(lambda term: fences.against(_TERMS, term))
        return [one]

    body = kernel.expanded(change).body
    labels = {fences.rewriter.done.get(value, value): label for value, label in kernel.labels.items()}
    return dataclasses.replace(kernel, body=body, labels=labels)


class _Fences:
    def __init__(self, kernel: Kernel) -> None:
        self.rewriter = Rewriter(self.fenced)
        self.made: dict[Expr, Made] = {}
        self.variables: dict[Expr, Made] = {}
        readers = Counter(arg for value in walk(expressions(kernel.body)) for arg in value.args)
        for _ in range(2):  # a loop's last assignment reaches its first use
            for one in flatten(kernel.body):
                if isinstance(one, tile.Defining) and one.target.dtype in FLOATS:
                    made = self.assigned(one)
                    # Regrouping a product that is needed anyway would only add work.
                    made &= ~Made.PRODUCT if readers[one.target] > 1 else made
                    self.variables[one.target] = self.variables.get(one.target, _NOHOW) | made
            self.made.clear()

    def assigned(self, one: tile.Defining) -> Made:
        match one:
            case tile.Let(_, value) | tile.Assign(_, value):
                return self.origin(value)
            case tile.Reduce(reducer=Reducer.SUM) | tile.Dot():
                return Made.CHAIN
        return _NOHOW

    def origin(self, value: Expr) -> Made:
        if value.op == "round32":
            narrows = value.args[0].op == "convert" and value.args[0].args[0].dtype == "f64"
            return Made.ROUNDED if narrows or self.origin(value.args[0]) else _NOHOW
        if value.op not in _TRANSPARENT:
            return self.variables.get(value) or _MADE.get(value.op, _NOHOW) if value.dtype in FLOATS else _NOHOW
        if value not in self.made:
            self.made[value] = self.origin(value.args[-1]) | self.origin(value.args[-2:][0])
        return self.made[value]

    def against(self, ways: Made, value: Expr) -> Expr:
        return node("fence", value.dtype, (value,)) if self.origin(value) & (ways | Made.ROUNDED) else value

    def fenced(self, value: Expr) -> Expr:
        """A node whose operands have been dealt with, and a fence before each one that could be regrouped with it."""
        if not value.args or value.args[-1].dtype not in FLOATS:
            return value
        value = fused(value) if value.op == "sub" else value  # a driver would fuse it in some tiles, and not in others
        op, args = value.op, value.args
        match op:
            case "add" | "sub":
                args = tuple([self.against(_TERMS, arg) for arg in args])
            case "lt" | "le" | "eq":
                args = tuple([self.against(_SUMS, arg) for arg in args])
            case "mul" | "quick_div":
                args = self.factors(*args)
            case "fma":
                args = (*self.factors(*args[:2]), self.addend(*args))
            case "div":
                args = tuple([self.against(_SUMS | Made.PRODUCT, arg) for arg in args])
            case "convert" if value.dtype == "f64":
                args = (self.against(_NOHOW, args[0]),)
            case _ if op in _BUILTINS:
                args = (self.against(Made.POWER, args[0]),)
            case _ if op in UNARY_FLOAT or op == "pow":
                args = tuple([self.against(~_NOHOW, arg) for arg in args])
        return node(op, value.dtype, args, value.attr)

    def factors(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        def factor(one: Expr, other: Expr) -> Expr:
            ways = Made.PRODUCT | (self.origin(other) & Made.POWER)
            # Multiplying out a sum pays where the factor and a term can be multiplied beforehand.
            folds = host.is_host(other) and any(_bare(arg).op != "var" for arg in one.args)
            return self.against(ways | _SUMS if folds or any(map(host.is_host, one.args)) else ways, one)

        is_silu = b.op == "sigmoid" and _bare(b.args[0]) is _bare(a)  # one function, with one shape in any tile
        return factor(a, b), b if is_silu else factor(b, a)

    def addend(self, a: Expr, b: Expr, c: Expr) -> Expr:
        """A chain of multiply-adds is left whole, unless two steps share a factor or it starts at a constant."""
        inner = c.args[0] if c.op == "neg" else c
        joins = inner.op in ("mul", "fma") and not {_bare(a), _bare(b)}.isdisjoint(map(_bare, inner.args[:2]))
        constant = inner.op == "fma" and host.is_host(inner.args[2])
        return self.against(~_NOHOW if joins or constant else Made.SUM, c)


def _bare(value: Expr) -> Expr:
    return _bare(value.args[0]) if value.op in ("neg", "fence") else value
