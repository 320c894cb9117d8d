"""What in a spec kept it from a faster schedule, and the change that would get it one.

A form that is known to be slow is looked for in the spec's maths, and reported only if the plan bears it out.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from deg.compiler.dtypes import FLOATS, HALVES
from deg.compiler.front.spec import Spec
from deg.compiler.ir import host
from deg.compiler.ir.expr import Expr, deep_recursion, static, walk
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.program import expressions_of, loads_in, stores_in
from deg.compiler.ir.tile import Dot, Kernel, flatten
from deg.compiler.passes.filters import filters_of, start_in
from deg.compiler.schedules.parts.factors import SHORTEST, flat_product, is_decoded, multiply, narrow_types
from deg.compiler.spec_lines import SpecLines, own_name

_MOST_REDUCTIONS = 200  # that are looked at, since each is walked whole

_OF_RECURRENCES = {
    "dynamic": "Take the state's axes out of `dynamic`, and split one that is too long into heads.",
    "more than one axis": "Sum over one axis of the state, or make the two axes one.",
    "computed position": "Read the state at the bare indices of its update; keep a shifted copy as a state of its own.",
    "only part of the state": "Update the whole state, and keep the rest with `new if test else old`.",
    "same element": "Let each step store to places of its own, or store the last value once, after the loop.",
    "stored twice": "Store each output on one line, and choose with `a if test else b`.",
    "different extents": "Give each extent an index of its own.",
    "needs others": "Only a state whose elements, or whose columns, are each updated from their own has a faster "
    "schedule. Otherwise, give a call more rows.",
}
"""The mend for each reason that a schedule of loops gives, by some of its words."""


@dataclass(frozen=True)
class Finding:
    syntax: ast.AST
    problem: str
    mend: str


@dataclass(frozen=True)
class _Product:
    """A reduction whose terms reuse their operands as a matrix product does."""

    reduction: Expr
    rows: frozenset[Expr]
    columns: frozenset[Expr]
    """The indices that only one operand has, and those that only the other has."""

    @property
    def bound(self) -> Expr:
        return self.reduction.attr[1]

    def sides_of(self, *values: Expr) -> tuple[bool, bool]:
        free = frozenset().union(*(one.free for one in values))
        return bool(free & self.rows), bool(free & self.columns)


def findings(spec: Spec, plan: Plan) -> list[Finding]:
    with deep_recursion():
        lines, readers = SpecLines(spec, plan.program.labels), _readers(plan)
        parts = walk(expressions_of(stores_in(plan.program.body)), lambda one: one.heavy)
        found = []
        for one in itertools.islice((one for one in parts if one.op in ("reduce", "segment")), _MOST_REDUCTIONS):
            names = _names([one])
            kernels = [kernel for kernel, sources in readers if names <= sources]
            if not any(load.attr.role == "state" for load in loads_in([one])):
                advice = (_of_segment if one.op == "segment" else _of_reduction)(one, kernels, plan)
                found += [Finding(lines.comprehension(one.attr[1].attr, one), *pair) for pair in advice]
        found += _of_notes(spec, plan, lines)
    return sorted(dict.fromkeys(found), key=lambda one: getattr(one.syntax, "lineno", 0))


def _readers(plan: Plan) -> list[tuple[Kernel, set[str]]]:
    """Each pass with the arguments that it reads, be it through the scratch of others."""
    sources: dict[str, set[str]] = {}
    found = []
    for kernel in plan.kernels:
        read = {name for tensor in kernel.tensors for name in sources.get(tensor.name, {tensor.name})}
        for tensor in (tensor for tensor, writes in kernel.tensors.items() if writes):
            sources[tensor.name] = read
        found.append((kernel, read))
    return found


def _names(values: Iterable[Expr]) -> set[str]:
    return {load.attr.name for load in loads_in(values) if load.attr.fill is None}


def _listed(values: Iterable[Expr]) -> str:
    return " and ".join(f"`{name}`" for name in sorted(_names(values)))


def _multiplies(kernel: Kernel) -> bool:
    return kernel.schedule == "contract" or any(isinstance(one, Dot) for one in flatten(kernel.body))


def _says(kernels: Iterable[Kernel], words: str) -> bool:
    return any(words in note for kernel in kernels for note in kernel.notes)


def _product(reduction: Expr) -> _Product | None:
    """Its operands are the widest pair of those that it reads, or takes from reductions inside it."""
    (low, high, term), bound = reduction.args, reduction.attr[1]
    if (length := static(high - low)) is not None and length < SHORTEST:
        return None
    ends = ("load", "reduce", "attend")
    frees = {one.free: None for one in walk([term], lambda one: one.op not in ends) if one.op in ends}
    pairs = itertools.combinations([free for free in frees if bound in free][:16], 2)
    best = max(((a, b) for a, b in pairs if a - b and b - a), key=lambda pair: len(pair[0] | pair[1]), default=None)
    return best and _Product(reduction, best[0] - best[1], best[1] - best[0])


def _of_segment(segment: Expr, kernels: list[Kernel], plan: Plan) -> Iterator[tuple[str, str]]:
    key = segment.attr[1]
    for test in filters_of(segment):
        order = test.args[0] if test.op == "not" else test
        on_place = key in test.free and not any(key in load.free for load in loads_in([test]))
        if order.op == "lt" and on_place and key in order.args and not start_in(test, key):
            name = own_name(key.attr)
            yield (
                f"the keys over `{name}` are all visited, and those that fail the test are then dropped",
                f"End the range where the test does, as in `for {name} in range(0, last + 1)`.",
            )
    value = segment.args[3]
    if _lacks_units(kernels, plan) and _names([value]) and not (narrow_types(value) or is_decoded(value)):
        yield _rounding("the values", value)


def _lacks_units(kernels: Iterable[Kernel], plan: Plan) -> bool:
    """Whether the types of its operands keep a product from matrix units that the device has."""
    return _says(kernels, "no matrix units: they need") and bool(plan.target.matrices or not plan.target.is_shader)


def _rounding(what: str, value: Expr) -> tuple[str, str]:
    types = {load.dtype for load in loads_in([value]) if load.dtype in FLOATS and load.attr.fill is None}
    if types == {"f32"} and value.op == "load":
        return (
            f"this gets no matrix units, since {_listed([value])} is f32",
            "Pass f16 or bf16, or round with `f16(...)`.",
        )
    problem = f"this gets no matrix units, since {what} from {_listed([value])} would lose bits in a 16-bit type"
    return problem, "Round to the other side's type, as with `T(...)`, or move a scale out of the sum."


def _of_reduction(reduction: Expr, kernels: list[Kernel], plan: Plan) -> Iterator[tuple[str, str]]:
    if reduction.attr[0] != "sum" or not (product := _product(reduction)):
        return
    term, name = reduction.args[2], own_name(product.bound.attr)
    if _weighs_by_softmax(product):
        yield (
            f"the weights of this sum over `{name}` are a softmax of products, so all the scores pass through memory",
            f"Write it as `attend({{score: value for {name} in ...}})`, which keeps them in registers.",
        )
    elif not any(map(_multiplies, kernels)):
        cause, mend = _why_no_product(product)
        yield f"the sum over `{name}` is not tiled as a product, so each output reads its operands anew: {cause}", mend
    elif _lacks_units(kernels, plan):
        factors = [one for one in flat_product(term) if product.bound in one.free]
        sides = [multiply(one for one in factors if product.sides_of(one)[1] == right) for right in (False, True)]
        wide = [side for side in sides if not (narrow_types(side) or is_decoded(side))]
        if wide:
            yield _rounding("the factor", wide[0])
        elif not any(map(is_decoded, sides)) and not set(HALVES).intersection(*map(narrow_types, sides)):
            yield "this gets no matrix units, since one factor is f16 and the other bf16", "Round one with `T(...)`."


def _weighs_by_softmax(product: _Product) -> bool:
    """Whether a factor is the exponential of a product, and is summed against values that do not come from one."""
    parts = walk([product.reduction.args[2]], lambda one: one.heavy and one.op != "reduce")
    powers = [one for one in parts if one.op in ("exp", "exp2") and product.bound in one.free]
    inner = [one for one in walk(powers, lambda one: one.heavy) if one.op == "reduce" and product.bound in one.free]
    return any(one.attr[0] == "sum" and _product(one) for one in inner)


def _why_no_product(product: _Product) -> tuple[str, str]:
    (low, high, term), name = product.reduction.args, own_name(product.bound.attr)
    masked = f"`(a[..., {name}] if test else 0) * b[..., {name}]`"
    if term.dtype == "f64":
        return "it is in f64", "Sum in f32."
    if term.dtype not in FLOATS:
        return (
            "it is of integers, which only Triton on sm_90 tiles, and only as two factors of i8",
            "Convert each factor, as in `f16(a) * f16(b)`. That is exact for bytes while the sum is under 2**24.",
        )
    if any(product.sides_of(low, high)):
        return "its range differs between outputs", f"Sum over the whole dimension, and mask one factor: {masked}."
    if filters_of(product.reduction):
        return "its test covers the whole term", f"Put the test on the one factor that it concerns: {masked}."
    if term.op in ("add", "sub"):
        return "its term is a sum", "Give each product a `sum` of its own, and add those."
    mixed = [one for one in flat_product(term) if product.bound in one.free and all(product.sides_of(one))]
    rows, columns = (", ".join(sorted(own_name(one.attr) for one in some)) for some in (product.rows, product.columns))
    return (
        f"a factor that reads {_listed(mixed or [term])} depends on both `{rows}` and `{columns}`",
        "Expand the term into products whose factors each depend on one side: `(a - b) ** 2` is "
        "`a * a - 2 * a * b + b * b`, as three sums.",
    )


def _of_notes(spec: Spec, plan: Plan, lines: SpecLines) -> Iterator[Finding]:
    """What the passes themselves have noted."""
    for note in plan.notes:
        problem, _, last = note.rpartition("; ")
        name = "".join(re.findall(r"`([^`]+)`", note)[:1])
        if "with the state in memory" in note or "recurrence's products get no" in note:
            reason = note.partition(": ")[2]
            mends = [mend for words, mend in _OF_RECURRENCES.items() if words in reason]
            yield Finding(lines.loop(), note, [*mends, "Change the loop so that this does not hold."][0])
        elif "is copied first, since" in note:
            loads = (one for one in loads_in(expressions_of(stores_in(plan.program.body))) if one.attr.name == name)
            slots = sorted(_names(one.args[0] for one in loads))[:1]
            promise = "".join(f" If the values of `{one}` all differ, promise `distinct=[{one}]`." for one in slots)
            yield Finding(lines.read_of(name), problem, f"{last[0].upper()}{last[1:]}.{promise}")
        elif "has no proved bound" in note:
            yield Finding(lines.comprehension(name), problem, f"{last[0].upper()}{last[1:]}.")
    if _says(plan.kernels, "read once for each reduction"):
        parts = walk(expressions_of(stores_in(plan.program.body)), lambda one: one.heavy)
        lengths = [one.args[1] for one in parts if one.op == "reduce" and one.args[1].op == "size"]
        for name in (name for name in map(host.name_of, lengths) if name in spec.dynamic):
            yield Finding(
                lines.option("dynamic"),
                f"a row of length {name} is read once for each reduction, since that length is not known",
                f"If {name} takes few values, take it out of `dynamic`: a row that fits a tile is then read once.",
            )
