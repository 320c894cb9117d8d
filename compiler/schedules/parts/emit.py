"""Turns expressions of the index IR into tile code. Every schedule uses this for its operands and epilogues.

Bounds checks, masks and addresses are made here and nowhere else. Any reduction can be emitted: along a free axis
that the schedule offers, or else as a loop.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from deg.compiler.dtypes import FLOATS
from deg.compiler.errors import UnsupportedError
from deg.compiler.ir import host, ordering, reductions, tile
from deg.compiler.ir.algebra import (
    Rewriter,
    all_of,
    apply,
    conjuncts,
    convert,
    maximum,
    minimum,
    rebuild,
    select,
    widen,
)
from deg.compiler.ir.bounds import capacity, never_negative
from deg.compiler.ir.builder import Builder
from deg.compiler.ir.cleanup import drop_dead_code, hoist_invariant_loads
from deg.compiler.ir.expr import Expr, const, node, size, static, walk
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.operations import UNARY_FLOAT
from deg.compiler.ir.program import Program, Store, Tensor
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, Instruction, Kernel, axes_of, expressions
from deg.compiler.ir.verify import checked, run_passes
from deg.compiler.schedules.parts import choosing
from deg.compiler.schedules.parts.places import Place, Placer, Scope, entered, scope_ranges, valid_in
from deg.compiler.schedules.tiles import Tiler
from deg.compiler.target import Target

UNROLLED = 8
"""A reduction of up to this many terms is written out."""
MOST_VALUES = 200_000


@dataclass(frozen=True)
class Context:
    program: Program
    target: Target
    tiler: Tiler
    scratch: dict[str, Tensor] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """For `--explain`."""
    folds: list[tile.Fold] = field(default_factory=list)
    """Of each sum that has been emitted, but for those of `Dot`s."""

    def new_scratch(self, name: str, dtype: str, shape: Iterable[Expr]) -> Tensor:
        unique = f"{name}.s{len(self.scratch)}"
        self.scratch[unique] = Tensor(unique, dtype, tuple(shape) or (const(1),), "scratch")
        return self.scratch[unique]

    def typical(self, extent: Expr) -> int | None:
        known = self.program.typical
        return host.evaluate(extent, known) if all(host.name_of(n) in known for n in host.inputs([extent])) else None


def zeroed(value: Expr, valid: Expr) -> Expr:
    """`value` where `valid` holds, and else 0. A masked fetch is that already, as is most formats' value of one."""
    source = value
    while source.op == "convert":
        source = source.args[0]
    fetches = [one for one in walk([value], lambda one: one.op != "fetch") if one.op == "fetch"]
    masked = [one for one in fetches if {*conjuncts(valid)} <= {*conjuncts(one.args[1]), const(True)}]
    if source in masked:
        return value
    blank = {one: const(0, one.dtype) for one in masked if one.attr.packing}
    if blank and static(Rewriter.replacing(blank)(source)) == 0:
        return value
    return select(valid, value, const(0, value.dtype))


def plus(a: Expr, b: Expr) -> Expr:
    """A sum, fused with a product where there is one. Fusing is decided here so that no driver decides it."""
    if a.dtype == b.dtype and a.dtype in FLOATS:
        for one, other in ((b, a), (a, b)):
            if one.op == "mul":
                return apply("fma", *one.args, other)
    return a + b


class Emitter(Builder):
    def __init__(self, context: Context, chains: int = 0) -> None:
        super().__init__(chains)
        self.context, self.places = context, Placer(self)
        self.known: dict[tuple[Expr | Place, ...], tuple[Expr, list[Instruction]]] = {}
        """Each value emitted so far, with the block in which it is valid."""
        self.axes_for: Callable[[Expr], Iterable[Axis]] = lambda _: ()
        """The axes along which the schedule lets a reduction run, best first."""
        self.special: Callable[[Expr, Scope], Expr | None] = lambda *_: None
        """Emits the values that a part has its own way with, such as a state in registers."""

    def kernel(
        self,
        schedule: str,
        groups: Expr,
        threads: int,
        notes: Sequence[str],
        stages: int = 1,
        options: tile.Options | None = None,
    ) -> Kernel:
        body, counts = tuple(self.blocks[0]), tuple(self.places.counts)
        made = Kernel(
            self.context.program.name,
            schedule,
            body,
            groups,
            threads,
            self.labels,
            counts,
            stages,
            options or tile.Options(),
            (*notes,),
        )
        return run_passes(checked(made, schedule), [hoist_invariant_loads, drop_dead_code])

    def remember(self, value: Expr, scope: Scope, result: Expr) -> Expr:
        self.known[value, *[scope[one] for one in value.free]] = result, self.blocks[-1]
        if len(self.known) > MOST_VALUES:
            raise UnsupportedError(
                f"{self.context.program.name}: one pass would compute over {MOST_VALUES:,} values, since a definition "
                "is computed anew inside each reduction that reads it; split the kernel, or end its ranges at "
                "`min(..., N)` for a dimension N, so that its layers can be stored"
            )
        if label := self.context.program.labels.get(value):
            self.labels.setdefault(result, label)
        return result

    def value(self, value: Expr, scope: Scope) -> Expr:
        if not value.args or value in self.context.program.roundings:
            return scope[value].value if value.op == "index" else value
        known = self.known.get((value, *[scope[one] for one in value.free]))
        if known and any(block is known[1] for block in self.blocks):
            return known[0]
        if value.dtype == "f64" and not self.context.target.f64:
            device = "WebGPU" if self.context.target.language == "wgsl" else "this device"
            raise UnsupportedError(
                f"{self.context.program.name} computes in f64 here, and {device} has no f64; use f32"
            )
        return self.remember(value, scope, self.special(value, scope) or self.compute(value, scope))

    def compute(self, value: Expr, scope: Scope) -> Expr:
        match value.op:
            case "load":
                return self.load(value.attr, value.args, scope)
            case "reduce" if value.args[2].op == "terms":
                return self.choice(value, scope)
            case "reduce":
                return self.reduction(value, scope)
            case "attend":
                return self.value(reductions.expand_attend(value), scope)
            case "select" if host.is_host(value.args[0]) and (result := self.branch(value, scope)):
                return result
        args = [self.value(arg, scope) for arg in value.args]
        if value.op == "add":
            return plus(*args)
        if (
            value.op == "select"
            and const(0, value.dtype) in args[1:]
            and value.dtype != "bool"
            and args[0].op != "const"
        ):
            kept, wanted = (args[1], args[0]) if args[2] is const(0, value.dtype) else (args[2], ~args[0])
            fetch = kept.args[0] if kept.op == "convert" else kept
            if fetch.op == "fetch" and {*axes_of(wanted)} < {*axes_of(fetch)}:  # a mask is cheaper than a select
                masked = node("fetch", fetch.dtype, (fetch.args[0], all_of([fetch.args[1], wanted])), fetch.attr)
                return convert(self.named(fetch.attr.name, masked), value.dtype)
        return rebuild(value, args)

    def branch(self, choice: Expr, scope: Scope) -> Expr | None:
        """A choice by scalars alone, such as an optional soft cap, skips a side that costs much."""
        test, *sides = (self.value(arg, scope) for arg in choice.args)
        for wanted, costly, plain in ((test, *sides), (~test, *reversed(sides))):
            own = set(walk([costly])) - set(walk([plain]))
            slow = any(one.op in UNARY_FLOAT and axes_of(one) for one in own)
            # An operand of `dot` is best left free of variables, so only what follows one is branched on.
            if slow and any(leaf.op == "var" and len(leaf.attr.axes) == 2 for leaf in plain.free):
                result = self.variable("chosen", plain, axes_of(costly))
                with self.block(tile.If(wanted)):
                    self.set(result, costly)
                return result
        return None

    def load(self, tensor: Tensor, subscripts: Sequence[Expr], scope: Scope) -> Expr:
        at, inside = self.locate(tensor, subscripts, scope)
        if tensor.fill is not None:
            return select(inside, tensor.fill, const(0, tensor.dtype))
        mask = all_of([valid_in((one for subscript in subscripts for one in subscript.free), scope), inside])
        if (stored := tensor.stored) and stored.packing:
            value = stored.packing.decode(lambda word: widen(self.fetch(stored, [*at[:-1], word], mask)), at[-1])
            return convert(zeroed(value, inside), tensor.dtype)
        return self.fetch(tensor, at, mask)

    def fetch(self, tensor: Tensor, at: Sequence[Expr], mask: Expr) -> Expr:
        if mask is const(False):
            return const(0, tensor.dtype)
        return self.named(tensor.name, node("fetch", tensor.dtype, (self.offset(tensor, at), mask), tensor))

    def locate(self, tensor: Tensor, subscripts: Sequence[Expr], scope: Scope) -> tuple[list[Expr], Expr]:
        """The subscripts' values, and the checks of their range that cannot be done without."""
        at, checks, ranges = [self.value(subscript, scope) for subscript in subscripts], [], scope_ranges(scope)
        for subscript, value, extent in zip(subscripts, at, tensor.shape, strict=True):
            above, below = never_negative(subscript, ranges), never_negative(extent - 1 - subscript, ranges)
            if subscript.op in ("add", "sub", "mul"):  # past one end, a sum can wrap round to beyond the other
                above = below = above and below
            checks += [value >= 0] * (not above) + [value < extent] * (not below)
        return at, all_of(checks)

    def offset(self, tensor: Tensor, at: Sequence[Expr]) -> Expr:
        dtype = "i64" if self.context.program.variant.wide else "i32"
        runs: list[tuple[Expr, int]] = []
        for axis, value in enumerate(at):
            whole = (
                self.places.joined.get((runs[-1][0], value, tensor.shape[axis]))
                if runs and not tensor.strided
                else None
            )
            runs[len(runs) - bool(whole) :] = [(whole or value, axis)]
        total = tensor.within[1] if tensor.within else const(0, dtype)
        if tensor.is_argument and self.context.target.is_shader:
            total = size(f"{tensor.name}.offset") * tensor.grain
        for value, axis in runs:
            total += convert(value, dtype) * tensor.stride(axis, dtype)
        return total

    def put(self, tensor: Tensor, at: Sequence[Expr], value: Expr, mask: Expr) -> None:
        if mask is not const(False):
            self.add(tile.Write(tensor, self.offset(tensor, at), value, mask))

    def store(self, stores: Sequence[Store], scope: Scope, also: Expr | None = None, barrier: bool = False) -> None:
        """Carries out stores where `also` holds. With `barrier`, all their reads come before any of their writes."""
        ready = []
        for store in stores:
            self.add(tile.Comment(store.text))
            value, guard = self.value(store.value, scope), self.value(store.guard, scope)
            at, inside = self.locate(store.tensor, store.subscripts, scope)
            mask = all_of([valid_in(store.domain, scope), inside, guard, also or const(True)])
            ready.append((store.tensor, at, value, mask))
            if barrier:
                for part in (value, mask, self.offset(store.tensor, at)):
                    self.add(tile.Evaluate(part))
            else:
                self.put(*ready.pop())
        if barrier and not (self.context.target.is_shader and self._reads_only_its_own(ready)):
            self.add(tile.Barrier())
        for one in ready:
            self.put(*one)

    def _reads_only_its_own(self, puts: Sequence[tuple[Tensor, list[Expr], Expr, Expr]]) -> bool:
        """Whether each element that is overwritten has been read by the thread that overwrites it, and by no other."""
        offsets = {tensor: self.offset(tensor, at) for tensor, at, _, _ in puts}
        so_far = list(walk(expressions(one for block in self.blocks for one in block)))
        axes = {one.attr for one in so_far if one.op == "lane"}
        reads = [one for one in so_far if one.op == "fetch" and one.attr in offsets]
        return len(axes) == 2 and all(
            one.args[0] is offsets[one.attr] and {*axes_of(one.args[0])} == axes for one in reads
        )

    def free_axis(self, reduction: Expr, scope: Scope) -> Axis | None:
        """The first axis on offer that no index of the reduction already runs along."""
        if reductions.is_in_turn(reduction):
            return None
        places = [scope[one] for one in ordering.own_indices(reduction)]
        taken = {leaf for place in places for leaf in place.value.free | place.valid.free}
        return next((axis for axis in self.axes_for(reduction) if axis.lane not in taken), None)

    def hoist(self, roots: Iterable[Expr], bound: Iterable[Expr], scope: Scope) -> None:
        """Emits, ahead of a loop, the reductions in it that do not depend on the loop's indices."""
        outer = scope.keys() - set(bound)
        for found in walk(roots, lambda one: one.heavy and not (one.op in ("reduce", "attend") and one.free <= outer)):
            if found.op in ("reduce", "attend") and found.free <= outer:
                self.value(found, scope)

    def choice(self, value: Expr, scope: Scope) -> Expr:
        bound, terms = value.attr[1], value.args[2]
        self.hoist([terms], [bound], scope)
        too_wide = self.context.target.is_shader and any(one.dtype == "f64" for one in terms.args)
        axis = None if too_wide else self.free_axis(value, scope)
        if ordering.adds_floats(value):
            spread = (axis.size, axis.threads, axis.vector) if axis else None
            self.context.folds.append(tile.Fold(bound.attr, spread, 2, self.chains))
        return choosing.choose(self, choosing.Site(value, scope, axis, self.value))

    def reduction(self, reduction: Expr, scope: Scope) -> Expr:
        (kind, bound), (low, high, body) = reduction.attr, reduction.args
        self.hoist([body], [bound], scope)
        start, usable = self.value(low, scope), valid_in(low.free | high.free, scope)
        count = high - low
        if count.op != "const":
            count = select(usable, maximum(self.value(high, scope), start) - start, 0)
        neutral = reductions.identity(kind, reduction.dtype)

        def term(number: Expr, inside: Expr) -> Expr:
            # Each row counts from its own start, so its terms meet the same lanes whatever its neighbours are.
            place = Place(self.named(bound.attr, start + number), all_of([usable, inside]), low, high)
            found = self.value(body, entered(scope, bound, place))
            return zeroed(found, inside) if kind == "sum" else select(inside, found, neutral)

        def combine(total: Expr, more: Expr) -> Expr:
            return plus(total, more) if kind == "sum" else apply(kind, total, more)

        crosses_threads = reduction.dtype != "f64" or not self.context.target.is_shader  # butterflies move 32 bits
        axis, known = self.free_axis(reduction, scope) if crosses_threads else None, static(count)
        varying = [part for one in reduction.free for part in (scope[one].value, scope[one].valid)]
        if kind == "sum" and reduction.dtype in FLOATS:
            spread = axis and ((axis.size, axis.threads, axis.vector), len(axes_of(*varying)) + 1, self.chains)
            self.context.folds.append(tile.Fold(bound.attr, *spread or ()))
        if axis and known is not None and known <= axis.size:
            return self.reduce(kind, Reducer(kind), term(axis.lane, axis.lane < count), [axis])
        if known is not None and known <= UNROLLED:
            total = neutral
            for step in range(known):
                total = combine(total, term(const(step), const(True)))
            return total
        lanes = [axis] if axis else []
        total = self.variable(kind, neutral, [*axes_of(*varying), *lanes])
        most = minimum(self.reduce("longest", Reducer.MAX, count), LARGEST_SIZE)
        span = capacity(reduction, scope_ranges(scope))
        span = span and minimum(span, (high - low).high)
        with self.loop(bound.attr, 0, most, axis.size if axis else 1, span) as first:
            number = first + axis.lane if axis else first
            always = not axes_of(count) and (not axis or (known or 1) % axis.size == 0)
            self.set(total, combine(total, term(number, const(True) if always else number < count)))
        return self.reduce(kind, Reducer(kind), total, lanes) if axis else total
