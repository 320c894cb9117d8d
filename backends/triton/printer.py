"""Spells a tile kernel as Triton, almost line for line."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deg.backends.compiled import Descriptor, TritonFunction
from deg.backends.fp8 import code_of
from deg.backends.listing import ATOM, OTHER, Line, Listing, Text, identifier, spell, template
from deg.backends.triton.lookups import hold
from deg.backends.triton.options import Hint, TritonOptions, Use
from deg.backends.triton.repeats import Spread
from deg.backends.triton.warp_products import run_of
from deg.compiler.dtypes import DTYPES, FLOATS, FP8, HALVES
from deg.compiler.ir import host, tile
from deg.compiler.ir.algebra import apply
from deg.compiler.ir.expr import Expr, const, static, walk
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.program import VECTOR_BYTES, Tensor
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.tile import Axis, Instruction, Kernel, axes_of, expressions

TYPES = {
    "f64": "tl.float64", "f32": "tl.float32", "f16": "tl.float16", "bf16": "tl.bfloat16", "i64": "tl.int64",
    "i32": "tl.int32", "u32": "tl.uint32", "i16": "tl.int16", "u16": "tl.uint16", "i8": "tl.int8", "u8": "tl.uint8",
    "bool": "tl.int1", "e4m3": "tl.float8e4nv", "e5m2": "tl.float8e5",
}  # fmt: skip

_SAME_NAME = ("exp", "exp2", "log", "log2", "rsqrt", "erf", "sin", "cos", "abs", "floor")
OPERATIONS = {
    **{name: f"tl.{name}({{0}})" for name in _SAME_NAME},
    **{name: f"deg_{name}({{0}})" for name in ("tanh", "sigmoid", "round", "pinned")},
    **{name: f"deg_{name}({{0}}, {{1}})" for name in ("pow", "floordiv", "mod")},
    "sqrt": "tl.sqrt_rn({0})", "sqrt.f64": "tl.sqrt({0})", "div": "tl.div_rn({0}, {1})", "div.f64": " / ",
    "round32": "{1}", "decoded": "{1}", **{name: f"deg_{name}({{0}}, {{1}}, {{2}})" for name in ("under", "blend")},
    "neg": "(-{1})", "not": "({1} == 0)", "fma": "tl.fma({0}, {1}, {2})",
    "add": " + ", "sub": " - ", "mul": " * ", "quick_div": " / ", "quot": " // ", "rem": " % ",
    "shl": " << ", "shr": " >> ", "and": " & ", "or": " | ", "xor": " ^ ", "lt": " < ", "le": " <= ", "eq": " == ",
    "min": "tl.minimum({0}, {1})", "max": "tl.maximum({0}, {1})", "select": "tl.where({0}, {1}, {2})",
}  # fmt: skip

Axes = tuple[Axis, ...]
Twin = Callable[["TritonListing", str, dict[str, Any]], tuple[list[str], str]]
"""Spells a kernel another way, given its name and arguments. It gives functions, and the arguments of `deg_prefer`."""


def _shape(axes: Axes) -> str:
    return str([axis.size for axis in axes])


class TritonListing(Listing):
    always_named = ("fetch", "tma")

    def __init__(self, kernel: Kernel, plan: Plan) -> None:
        super().__init__(kernel.body, kernel.labels)
        self.options = TritonOptions.of(kernel)
        # The interpreter truncates to bf16, and its `dot` is NumPy's, whose order of summing follows a row's place.
        self.interpreted = plan.target.architecture == "interpreter"
        self.interpretable = plan.target.architecture in ("interpreter", "")
        self.held_as = {} if plan.target.converts_fp8 else dict.fromkeys(FP8, "u8")
        """The types that are only moved here, which Triton then need not know."""
        nodes = list(walk(expressions(kernel.body)))
        addressed = {one.attr for one in nodes if one.op == "fetch"} | {
            t for t, writes in kernel.tensors.items() if writes
        }
        self.pointers = {one: self.namer.suffixed(one.name, "_ptr") for one in kernel.tensors if one in addressed}
        descriptors = dict.fromkeys(self.descriptor_of(one) for one in nodes if one.op == "tma")
        blocks = [one for one in tile.flatten(kernel.body) if isinstance(one, tile.WriteBlock)]
        descriptors |= dict.fromkeys(map(_written_through, blocks))
        self.descriptors = {one: self.namer.suffixed(one.buffer, "_blocks") for one in descriptors}
        self.parameters = {host.name_of(one): self.namer.suffixed(host.name_of(one), "_") for one in kernel.parameters}
        self.lanes = {one: self.namer.local(f"along_{one.attr.name}") for one in nodes if one.op == "lane"}
        tables = dict.fromkeys(one.attr for one in nodes if one.op == "lookup")
        self.tables = {one: hold(one, plan.target.architecture) for one in tables}

    @staticmethod
    def descriptor_of(value: Expr) -> Descriptor:
        return Descriptor(value.attr.name, (value.args[2].attr.size, value.args[3].attr.size))

    def held(self, dtype: str) -> str:
        return self.held_as.get(dtype, dtype)

    def expanded(self, value: Expr, axes: Axes) -> Text:
        """`value`, ready to broadcast over these axes."""
        text, own = self.text(value), axes_of(value)
        if axes and not own and value.dtype == "bool" and self.interpretable:
            # The interpreter turns a scalar truth into an integer when it broadcasts it.
            return Text(f"(tl.full({[1] * len(axes)}, tl.cast({text.code}, tl.int32), tl.int32) != 0)")
        if not own or own == axes:
            return text
        return Text(f"{text.within(ATOM)}[{', '.join(':' if axis in own else 'None' for axis in axes)}]")

    def filled(self, value: Expr, axes: Axes) -> Text:
        """`value` with just these axes."""
        text, own = self.expanded(value, axes), axes_of(value)
        if value.op == "const":
            return Text(self.full(value, axes))
        if own == axes:
            return text
        if own or (value.dtype == "bool" and self.interpretable):
            return Text(f"tl.broadcast_to({text.code}, {self.shape(axes)})")
        return Text(self.splat(text.code, self.held(value.dtype), axes))

    def full(self, value: Expr, axes: Axes) -> str:
        if value.dtype in FP8:
            return _bitcast(self.full(const(code_of(value)), axes), "i32", self.held(value.dtype))
        if value.dtype in HALVES:
            return self.convert(self.full(const(value.attr, "f32"), axes), "f32", value.dtype)
        return self.splat(_literal(value), value.dtype, axes)

    def shape(self, axes: Axes) -> str:
        return _shape(axes)

    def splat(self, code: str, dtype: str, axes: Axes) -> str:
        return f"tl.full({self.shape(axes)}, {code}, {TYPES[dtype]})"

    def convert(self, code: str, source: str, dtype: str) -> str:
        if dtype == "i32" and (source in FLOATS or source == "i64"):
            return f"deg_saturate({code})"
        if self.interpreted and "bf16" in (source, dtype):
            return f"deg_{'to' if dtype == 'bf16' else 'from'}_bf16({code})"
        return f"tl.cast({code}, {TYPES[dtype]})"

    def address(self, tensor: Tensor, offset: Expr, axes: Axes) -> str:
        text = self.filled(offset, axes) if axes else self.text(offset)
        if len(axes) == 2 and self.options.scalar_accesses:
            # Triton lays a tile out by its widest possible access, and now knows of none wider than an element.
            text = Text(f"tl.multiple_of({text.code}, [1, 1])")
        return spell(" + ", [Text(self.pointers[tensor]), text]).code

    def reduce(self, one: tile.Reduce) -> str:
        value, axis, axes = one.value, one.axis, axes_of(one.value, one.axis.lane)
        if one.in_turn:
            return f"deg_sum_in_turn({self.filled(value, axes).code}, None)"
        if not (one.chains and one.reducer is Reducer.SUM and value.dtype in FLOATS and axis.size > 2):
            return f"tl.{one.reducer}({self.filled(value, axes).code}, {axes.index(axis)})"
        if axes[0] is not axis:
            return f"deg_sum_{'long_' * (axis.size > 128)}rows({self.filled(value, axes).code})"
        if len(axes) == 1:
            return f"deg_sum_neighbours({self.filled(value, axes).code})"
        if value.op != "mul":
            return f"deg_sum_halves({self.filled(value, axes).code})"
        factors = ", ".join(self.filled(factor, axes).code for factor in value.args)
        return f"deg_sum_halves(deg_chain(tl.join({factors}), None, {one.chains}))"

    def expression(self, value: Expr) -> Text:
        axes = axes_of(value)
        match value.op, value.args:
            case "const", _:
                # Triton gives a bare literal another type if it is tiny or huge, or if nothing beside it has its type.
                extreme = 0 < abs(value.attr) < 2**-126 or 3.402e38 < abs(value.attr) < math.inf
                bare = value.dtype == "i32" or (value.dtype == "f32" and not extreme)
                return Text(_literal(value), OTHER if value.attr < 0 else ATOM) if bare else Text(self.full(value, ()))
            case "size" | "scalar", _:
                name = self.parameters[host.name_of(value)]
                return Text(f"({name} != 0)" if value.dtype == "bool" else name)
            case "opaque", (source,):
                return Text(f"deg_opaque({self.text(source).code})")
            case "group", _:
                return Text("tl.program_id(0)")
            case "lane", _:
                return Text(self.lanes[value])
            case "convert", (source,):
                return Text(self.convert(self.text(source).code, source.dtype, value.dtype))
            case "bitcast", (source,):
                return Text(_bitcast(self.text(source).code, self.held(source.dtype), self.held(value.dtype)))
            case "lookup", (index,):
                word = (table := self.tables[value.attr]).entry(self.text(table.needed_of(index)).code)
                return Text(word if value.dtype == "i32" else _bitcast(word, "i32", value.dtype))
            case "spread", (coarse, _):
                return Text(self.spread(coarse, value.attr, axes, value.dtype))
            case "lane_bit", _:
                return Text(f"deg_lane_bit({value.attr}, {axes[0].size})")
            case "pair_of" | "pair_fma" | "pair_line", _:
                return Text(
                    f"deg_{value.op}_{value.attr}({', '.join(self.expanded(arg, axes).code for arg in value.args)})"
                )
            case "fetch", (offset, mask):
                zero = 0.0 if self.held(value.dtype) in FLOATS else 0
                masked = "" if mask is const(True) else f", mask={self.expanded(mask, axes).code}, other={zero}"
                return Text(f"tl.load({self.address(value.attr, offset, axes)}{masked})")
            case "tma", (row, column, *_):
                name = self.descriptors[self.descriptor_of(value)]
                return Text(f"{name}.load([{self.text(row).code}, {self.text(column).code}])")
            case "not", (test,) if test.op in ("lt", "eq") and test.args[0].dtype == "i32" and self.uses[test] == 1:
                return spell(" >= " if test.op == "lt" else " != ", [self.expanded(arg, axes) for arg in test.args])
            case "rem", (dividend, divisor) if _starts_on_a_multiple(dividend, divisor):
                return self.text(apply("rem", axes[0].lane, divisor))
            case "floordiv" | "mod", (dividend, divisor) if (
                static(divisor) or 0
            ) > 0 and divisor.multiple == divisor.attr:
                operand = divisor.attr.bit_length() - 1 if value.op == "floordiv" else divisor.attr - 1
                return spell(" >> " if value.op == "floordiv" else " & ", [self.text(dividend), Text(str(operand))])
            case "div", (_, divisor) if (
                value.dtype == "f32" and len(axes_of(divisor)) < len(axes) and not self.interpretable
            ):
                return spell("deg_divide({0}, {1})", [self.expanded(arg, axes) for arg in value.args])
        form = OPERATIONS.get(f"{value.op}.{value.dtype}") or OPERATIONS[value.op]
        return spell(form, [self.expanded(arg, axes) for arg in value.args])

    def spread(self, value: Expr, how: Spread, axes: Axes, dtype: str) -> str:
        code, outer = self.filled(value, (*axes[:-1], how.axis)).code, [axis.size for axis in axes[:-1]]
        if how.halves:
            return f"tl.cast(tl.reshape(deg_halves({code}), {_shape(axes)}), {TYPES[dtype]}, bitcast=True)"
        counted = [how.bits >> bit & 1 for bit in reversed(range(axes[-1].size.bit_length() - 1))]
        runs = [(counts, 1 << len([*run])) for counts, run in itertools.groupby(counted)]
        narrow, wide = [size if counts else 1 for counts, size in runs], [size for _, size in runs]
        return f"tl.reshape(tl.broadcast_to(tl.reshape({code}, {outer + narrow}), {outer + wide}), {_shape(axes)})"

    def operand(self, value: Expr, batch: Sequence[Axis], first: Axis, second: Axis, run: int) -> str:
        whole = len(axes_of(value)) == len(batch) + 2
        axes = axes_of(value) if whole else axes_of(*(axis.lane for axis in (*batch, first, second)))
        code = self.filled(value, axes).code
        if self.interpreted and value.dtype != "f32":
            code = self.convert(code, value.dtype, DTYPES[value.dtype].computed_in)
        code = f"deg_dealt({code}, {run})" if run else code
        return code if axes[-2] is first else f"tl.trans({code}{', 0, 2, 1' * len(batch)})"

    def instruction(self, one: Instruction) -> Line:
        match one:
            case tile.Let(target, value):
                code = self.filled(value, target.attr.axes).code
                return Line("let", self.declare(target), [code])
            case tile.Assign(target, value):
                return Line("let", self.text(target).code, [self.filled(value, target.attr.axes).code])
            case tile.Reduce(target):
                code = self.reduce(one)
                return Line("let", self.declare(target), [code])
            case tile.Dot(target, left, right, scale, summed):
                axes, total = target.attr.axes, self.text(target)
                (*batch, down, across), run = axes, run_of(one) if self.options.by_warps else 0
                args = [self.operand(left, batch, down, summed, run), self.operand(right, batch, summed, across, run)]
                args.append((total if static(scale) == 1 else spell(" * ", [total, self.expanded(scale, axes)])).code)
                if self.interpreted:
                    return Line("let", total.code, [f"deg_dot({', '.join(args)})"])
                return Line("dot", total.code, args, left.dtype)
            case tile.Write(tensor, offset, value, mask):
                axes = axes_of(offset, value, mask)
                stored = self.text(value) if not axes_of(value) else self.expanded(value, axes)
                masks = [] if mask is const(True) else [f"mask={self.expanded(mask, axes).code}"]
                return Line("put", args=[self.address(tensor, offset, axes), stored.code, *masks])
            case tile.WriteBlock(_, row, column, value):
                name, *place = self.descriptors[_written_through(one)], self.text(row).code, self.text(column).code
                return Line("put_block", args=[name, *place, self.text(value).code])
            case Hint(tensor, offset):
                return Line("hint", args=[self.address(tensor, offset, axes_of(offset))])
            case Use(value):
                return Line("use", args=[self.text(value, named=True).code])
            case tile.Await(condition) | tile.Admit(condition):
                call = Line(
                    "call", f"tl.extra.cuda.gdc_{'wait' if isinstance(one, tile.Await) else 'launch_dependents'}"
                )
                return call if condition is const(True) else Line("if", args=[self.text(condition).code], body=[call])
            case tile.Barrier():
                return Line("barrier")
        assert isinstance(one, tile.Block)
        line = self.nested(one, [self.text(operand).code for operand in one.operands])
        if (
            isinstance(one, tile.For)
            and one.stepping.prefetch is tile.Prefetch.TILES
            and any(inner.body for inner in line.body)
        ):
            line.args.append("flatten=True")
        return line


def _written_through(write: tile.WriteBlock) -> Descriptor:
    """A wide value leaves in pieces, which take less of the shared memory that the next tile's operands need."""
    rows, columns = axes_of(write.value)
    return Descriptor(write.tensor.name, (rows.size, min(columns.size, 128)))


def _bitcast(code: str, source: str, dtype: str) -> str:
    if source not in FLOATS and dtype not in FLOATS:
        return f"tl.cast({code}, {TYPES[dtype]})"
    if (bits := 8 * DTYPES[dtype if source == "i32" else source].size) == 32:
        return f"tl.cast({code}, {TYPES[dtype]}, bitcast=True)"
    if source == "i32":
        return f"tl.cast(tl.cast({code}, tl.uint{bits}), {TYPES[dtype]}, bitcast=True)"
    return f"tl.cast(tl.cast({code}, tl.uint{bits}, bitcast=True), tl.int32)"


def _starts_on_a_multiple(count: Expr, divisor: Expr) -> bool:
    """If so, the remainder is the lane's, which Triton knows for each register as it compiles."""
    axes, size = axes_of(count), static(divisor)
    if len(axes) != 1 or not size or count is axes[0].lane:
        return False
    start = count - axes[0].lane
    return not axes_of(start) and start.low >= 0 and start.multiple % size == 0


def _literal(value: Expr) -> str:
    if value.dtype not in FLOATS:
        return str(int(value.attr) % 2**32 if DTYPES[value.dtype].wraps else int(value.attr))
    with np.errstate(over="ignore"):
        number = value.attr if value.dtype == "f64" else np.float32(value.attr)
    return str(number) if math.isfinite(number) else f'float("{number}")'


def render(kernel: Kernel, plan: Plan, twin: Twin | None = None) -> TritonFunction:
    listing = TritonListing(kernel, plan)
    lines = listing.block(kernel.body)
    parameters = tuple((host.name_of(one), one.dtype) for one in kernel.parameters)
    name = identifier(kernel.name)
    unaligned = [name for one, name in listing.pointers.items() if one.grain * DTYPES[one.dtype].size < VECTOR_BYTES]
    overlap = plan.target.overlaps_dispatches
    entry = {
        "tensors": [*listing.pointers.values(), *listing.descriptors.values()],
        "unaligned": unaligned,
        "overlap": overlap,
        "waits": not kernel.begins_early,
        "options": listing.options,
        "parameters": [(listing.parameters[host.name_of(one)], one.dtype, one.multiple) for one in kernel.parameters],
    }
    twins, preferred = twin(listing, name, entry) if twin else ([], "")
    function = template("triton/function.jinja").render(
        name=name,
        kernel=kernel,
        lines=lines,
        preferred=preferred,
        floats=FLOATS,
        fp8=FP8,
        lanes=[(name, lane.attr.size) for lane, name in listing.lanes.items()],
        tables=listing.tables.values(),
        **entry,
    )
    function = "\n\n".join([*twins, function])
    helpers = set(re.findall(r"\bdeg_(\w+)\(", function))
    helpers |= {"to_bf16", "from_bf16"} if listing.interpreted and "halves" in helpers else set()
    halves = [
        (
            half,
            listing.convert("%s", "f32", half),
            listing.convert(f"tl.cast(%s, {TYPES[half]}, bitcast=True)", half, "f32"),
        )
        for half in HALVES
    ]
    source = template("triton/module.jinja").render(
        program=plan.program,
        target=plan.target,
        helpers=helpers,
        function=function,
        tables=listing.tables.values(),
        halves=halves,
    )
    warp = 64 if plan.target.architecture.startswith("gfx9") else 32
    options = {
        "num_warps": max(kernel.threads // warp, 1),
        "num_stages": kernel.stages,
        "enable_fp_fusion": listing.options.fuses,
    }
    options |= {"launch_pdl": True} if overlap else {}
    options |= {"maxnreg": listing.options.most_registers} if listing.options.most_registers else {}
    buffers = tuple((one.name, listing.held(one.dtype)) for one in listing.pointers)
    return TritonFunction(name, source, buffers, tuple(listing.descriptors), parameters, options)
