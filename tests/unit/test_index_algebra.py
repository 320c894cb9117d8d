"""The simplifier and the proofs that spare bounds checks, against plain integers that wrap."""

import operator
import random

import pytest
from support import parse_text

from deg.backends import code
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir import algebra
from deg.compiler.ir.algebra import replace
from deg.compiler.ir.expr import const, index, walk
from deg.compiler.ir.program import Variant
from deg.compiler.ir.tile import axes_of, expressions
from deg.compiler.target import Target

EDGES = [0, 1, -1, 2, 3, 7, 8, 16, 96, -8, 2**30, 2**31 - 1, -(2**31)]
OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "and": operator.and_,
    "lt": operator.lt,
}


def wrapped(value):
    return (int(value) + 2**31) % 2**32 - 2**31


def build(rng, values, depth):
    """An expression, and its value worked out without the simplifier."""
    if depth == 0:
        leaf = rng.choice([*values, None, None])
        return (leaf, values[leaf]) if leaf else (const(number := rng.choice(EDGES)), number)
    op = rng.choice([*OPERATIONS, "add", "add", "mul"])
    (a, x), (b, y) = build(rng, values, depth - 1), build(rng, values, rng.randrange(depth))
    return algebra.convert(algebra.apply(op, a, b), "i32"), wrapped(OPERATIONS[op](x, y))


def test_simplifying_keeps_the_value_and_the_facts_hold():
    rng = random.Random(0)
    for _ in range(4000):
        values = {index(name): wrapped(rng.choice(EDGES) + rng.randrange(-9, 9)) for name in "ij"}
        expression, expected = build(rng, values, 4)
        assert replace(expression, {leaf: const(value) for leaf, value in values.items()}) is const(expected)
        assert expression.low <= expected <= expression.high and expected % expression.multiple == 0


def checks_on(name, body):
    """The comparisons in the mask of each fetch of a tensor."""
    spec = parse_text(f"""
        @kernel
        def f(x: f32[N], q: f32[N, N], at: i32[N], *, y: out(f32[N])):
            y[i] = {body}
    """)["f"]
    plan = code.plan_for(elaborate(spec, Variant((("N", 128),))), Target("triton"))
    nodes = walk(part for kernel in plan.kernels for part in expressions(kernel.body))
    masks = [one.args[1] for one in nodes if one.op == "fetch" and one.attr.name == name]
    assert masks
    return [[part for part in algebra.conjuncts(mask) if part is not const(True)] for mask in masks]


@pytest.mark.parametrize(
    ("body", "checks"),
    [
        ("x[N - 1 - i]", 0),
        ("x[i + 1]", 1),
        ("x[at[i]]", 2),
        ("x[min(max(at[i], 0), N - 1)]", 0),
        ("x[max(at[i], 0) + i]", 2),  # it is not negative as a true integer, and can wrap
        ("sum(x[k - 1] for k in range(at[i] - 4, at[i]))", 2),
    ],
)
def test_only_proven_checks_are_left_out(body, checks):
    assert {len(found) for found in checks_on("x", body)} == {checks}


def test_a_query_checks_what_holds_only_for_its_own_keys():
    """In a tile, query i meets keys beyond i too, and must not read `x` before its start."""
    score = "sum(q[i, d] * q[n, d] for d in N) + x[i - n]"
    for found in checks_on("x", f"attend({{{score}: q[n, 0] for n in range(0, i + 1)}})"):
        assert any(len(axes_of(check)) == 2 for check in found)
