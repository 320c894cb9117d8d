"""Spells per-thread code as WGSL or GLSL."""

from __future__ import annotations

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deg.backends.compiled import Binding, Shader
from deg.backends.fp8 import code_of
from deg.backends.listing import ATOM, OTHER, Line, Listing, Text, spell, template
from deg.backends.shader import instructions
from deg.backends.shader.dialects import DIALECTS, Dialect
from deg.backends.shader.instructions import Butterfly, WriteBits, WriteWords
from deg.backends.shader.lookups import hold
from deg.backends.shader.options import InLanes, InRegisters, ShaderOptions
from deg.backends.shader.words import COUNTS
from deg.compiler.dtypes import DTYPES, FLOATS, FP8, HALVES, I32_MIN
from deg.compiler.errors import UnsupportedError
from deg.compiler.ir import host
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.table import Table
from deg.compiler.ir.tile import Assign, Barrier, Block, Instruction, Kernel, Let, While
from deg.compiler.target import Target

_SHARED_FAN_IN = 8  # threads whose values one step of a butterfly reads from workgroup memory


@dataclass
class Storage:
    """How a shader uses a buffer. Its helpers are named after it."""

    name: str
    writable: bool
    pieces: int
    whole: bool
    """Whether it is only read, and is known to end with a whole access of the widest kind."""
    loads: set[int] = field(default_factory=set)
    stores: set[int] = field(default_factory=set)
    """The widths of its accesses, in words."""
    atomic: bool = False
    """Whether part of a word is written, which takes a compare-and-swap."""
    coherent: bool = False
    """Whether a thread may read what another has written."""

    @property
    def unit(self) -> int:
        """The words in an element of its array: no access may touch more than it needs, or a word past the end."""
        if self.whole:  # NVIDIA's drivers do not join the loads of neighbouring words
            return max(self.loads, default=1)
        return 1 if self.atomic else min(self.loads | self.stores, default=1)


class _Shader(Listing):
    always_named = ("words",)
    never_named = ("part", "half", "element", "shared", "fragment", "row_scales", "uniform", "across")

    def __init__(self, kernel: Kernel, code: Kernel, plan: Plan, dialect: Dialect) -> None:
        super().__init__(code.body[1:], code.labels)
        self.rolled = ShaderOptions.of(kernel).rolled
        self.dialect, pieces = dialect, dict(plan.program.variant.pieces)
        self.butterflies: dict[Butterfly, int] = {}
        """Each with the highest base at which it runs."""
        self.tables: dict[Table, str] = {}
        ragged = {tensor.buffer for tensor in kernel.tensors if not tensor.packing or tensor.packing.stored[1] % 4}
        self.storage = {
            one.name: Storage(
                self.namer.suffixed(one.name, "_data"), one.writable, pieces.get(one.name, 1), one.name not in ragged
            )
            for one in kernel.buffers
        }
        self.fields = {host.name_of(one): self.namer.suffixed(host.name_of(one), "_") for one in kernel.parameters}

    def literal(self, value: Expr) -> Text:
        if value.dtype == "bool":
            return Text("true" if value.attr else "false")
        if value.dtype in FP8:
            return Text(str(code_of(value)))
        if DTYPES[value.dtype].wraps:
            return Text(f"{value.attr % 2**32}u")
        if value.dtype not in FLOATS:
            return Text(
                f"({I32_MIN + 1} - 1)" if value.attr == I32_MIN else str(value.attr), OTHER if value.attr < 0 else ATOM
            )
        with np.errstate(over="ignore"):
            number = np.float32(value.attr)
        if not math.isfinite(value.attr if value.dtype == "f64" else number):
            return Text(f"{self.dialect.types[value.dtype]}(deg_from_bits({int(number.view(np.uint32)):#x}u))")
        code = (
            f"{value.attr!r}lf" if value.dtype == "f64" else f"{number:.9g}f" if abs(number) > 3e38 else f"{number!s}f"
        )
        return Text(code.replace("3.40282347e+38", "3.4028234e+38"), OTHER if code[0] == "-" else ATOM)

    def expression(self, value: Expr) -> Text:
        op, args, types = value.op, value.args, self.dialect.types
        if op == "const":
            return self.literal(value)
        if op in ("size", "scalar"):
            name = f"args.{self.fields[host.name_of(value)]}"
            return Text(f"({name} != 0)" if value.dtype == "bool" else name)
        if op in ("group", "thread"):
            return Text(op)
        if op == "not" and args[0].op in ("lt", "eq") and args[0].args[0].dtype == "i32" and self.uses[args[0]] == 1:
            op, args = "ge" if args[0].op == "lt" else "ne", args[0].args
        elif (
            op in ("floordiv", "mod", "quot", "rem") and (static(args[1]) or 0) > 0 and args[1].multiple == args[1].attr
        ):
            quotient = op in ("floordiv", "quot")
            op, args = (
                ("shr", (args[0], const(args[1].attr.bit_length() - 1)))
                if quotient
                else ("and", (args[0], args[1] - 1))
            )
        elif op == "div" and (known := static(args[1])) and math.frexp(known)[0] == 0.5:
            op, args = "mul", (args[0], const(1 / known, value.dtype))
        operands = [self.text(arg) for arg in args]
        codes = ", ".join([one.code for one in operands])
        match op:
            case "words":
                storage = self.storage[value.attr.buffer]
                storage.loads.add(COUNTS[value.dtype])
                return Text(f"{storage.name}_load{COUNTS[value.dtype]}({codes})")
            case "shared":
                return Text(f"tile[{codes}]" if value.dtype == "u32x4" else f"deg_shared_word({codes})")
            case "lookup":
                return Text(f"deg_{self.tables.setdefault(value.attr, f'table{len(self.tables)}')}({codes})")
            case "part":
                return Text(f"{operands[0].within(ATOM)}.{'xyzw'[value.attr]}")
            case "vector":
                return Text(f"{types[value.dtype]}({codes})")
            case "across":
                self.butterflies[value.attr] = max(self.butterflies.get(value.attr, 0), args[1].attr)
                return Text(f"{_name(value.attr)}({codes})")
            case "element":
                return Text(f"{operands[0].code}[{value.attr}]")
            case "half":
                return Text(f"deg_{'high' if value.attr else 'low'}_half({codes})")
            case "elements":
                return Text(f"deg_{value.dtype}_of({codes})")
            case "fragment":
                return Text(f"deg_{value.dtype}_by_{'columns' if value.attr else 'rows'}({codes})")
            case "convert" if value.dtype == "i32" and args[0].dtype in FLOATS:
                op, operands = "saturate", [Text(f"{types['f32']}({codes})")] if args[0].dtype == "f64" else operands
            case "convert" if value.dtype not in HALVES:
                return (
                    operands[0]
                    if types[value.dtype] == types[args[0].dtype]
                    else Text(f"{types[value.dtype]}({codes})")
                )
        forms = self.dialect.operations
        return spell(forms.get(f"{op}.{value.dtype}") or forms[op], operands)

    def instruction(self, one: Instruction) -> Line:
        if isinstance(one, While) and one.condition.args:  # it is read anew each time round
            return self.nested(one, [self.expression(one.condition).code])
        args = [self.text(operand).code for operand in one.operands]
        match one:
            case Let(target):
                return Line("var" if target.attr.mutable else "let", self.declare(target), args, target.dtype)
            case Assign(target):
                return Line("set", self.text(target).code, args)
            case WriteWords(tensor, _, _, words):
                self.storage[tensor.buffer].stores.add(COUNTS[words.dtype])
                return Line("call", f"{self.storage[tensor.buffer].name}_store{COUNTS[words.dtype]}", args)
            case WriteBits(tensor):
                self.storage[tensor.buffer].atomic = True
                return Line("call", f"{self.storage[tensor.buffer].name}_store_bits", args)
            case instructions.Share(_, _, words):
                return Line(
                    "call", "deg_share" if COUNTS[words.dtype] == 4 else f"deg_share{COUNTS[words.dtype]}", args
                )
            case instructions.ShareScale() | instructions.ShareFragment():
                return Line("call", "deg_scale" if isinstance(one, instructions.ShareScale) else "deg_unload", args)
            case Barrier(publishes):
                for storage in self.storage.values():
                    storage.coherent |= publishes and storage.writable
                return Line("barrier", "shared" if isinstance(one, instructions.SharedBarrier) else "storage")
        assert isinstance(one, Block)
        line = self.nested(one, args)
        return dataclasses.replace(line, args=[*line.args, "rolled"]) if self.rolled and line.kind == "for" else line


def _name(butterfly: Butterfly) -> str:
    way = "in_turn" if butterfly.in_turn else "across"
    return f"{butterfly.reducer}_{butterfly.dtype}_{way}{butterfly.count}by{butterfly.stride}_{butterfly.used}"


def _steps(butterfly: Butterfly, subgroup: int) -> tuple[list[int], list[tuple[int, int]]]:
    """The strides that shuffles cover, and then the (stride, count) of each exchange through workgroup memory.

    Either way the partial results pair up as one tree, so the subgroup's size changes no bit.
    """
    if butterfly.in_turn:
        return [], [(butterfly.stride, butterfly.count)]
    stride, end, shuffles, exchanges = butterfly.stride, butterfly.stride * butterfly.count, [], []
    while stride < min(subgroup, end):
        shuffles.append(stride)
        stride *= 2
    while stride < end:
        exchanges.append((stride, min(end // stride, _SHARED_FAN_IN)))
        stride *= exchanges[-1][1]
    return shuffles, exchanges


@dataclass(frozen=True)
class Main:
    """The text of `main` and what it needs around it. This is nearly all the work, and no subgroup size changes it."""

    text: str
    helpers: set[str]
    storage: dict[str, Storage]
    fields: list[tuple[str, str]]
    runs: int
    butterflies: dict[Butterfly, int]
    scaled_rows: int
    tables: dict[Table, str]


def main_of(kernel: Kernel, code: Kernel, plan: Plan, language: str) -> Main:
    """`code` is `kernel` after its passes."""
    listing, memory = _Shader(kernel, code, plan, DIALECTS[language]), code.body[0]
    assert isinstance(memory, instructions.Reserve)
    macros: Any = template(f"shader/{language}.jinja").module
    text = macros.block(listing.block(listing.body), "  ", listing.dialect.types)
    fields = [(listing.fields[host.name_of(one)], "f32" if one.dtype == "f32" else "i32") for one in kernel.parameters]
    helpers = set(re.findall(r"\bdeg_(\w+)\(", text))
    return Main(
        text, helpers, listing.storage, fields, memory.runs, listing.butterflies, memory.scaled_rows, listing.tables
    )


def render(kernel: Kernel, body: Main, plan: Plan, target: Target) -> Shader:
    dialect, dots = DIALECTS[target.language], ShaderOptions.of(kernel).dots
    butterflies = [(_name(one), one, *_steps(one, target.subgroup)) for one in body.butterflies]
    exchanging = [body.butterflies[one] + kernel.threads for _, one, _, exchanges in butterflies if exchanges]
    runs = max([body.runs, *exchanging])
    needed = (runs + ("uniform" in body.helpers)) * VECTOR_BYTES + 4 * body.scaled_rows
    if needed > target.shared_bytes:
        limit = target.shared_bytes
        raise UnsupportedError(f"{kernel.name} needs {needed} bytes of workgroup memory; the limit is {limit}")
    matrix = None if isinstance(dots, InRegisters) else dots.shape
    source = template("shader/module.jinja").render(
        body=body.text,
        helpers=body.helpers,
        storage=body.storage,
        fields=body.fields,
        scaled_rows=body.scaled_rows,
        tables=hold(body.tables, target.shared_bytes - needed),
        program=plan.program,
        kernel=kernel,
        target=target,
        butterflies=butterflies,
        shuffles=any(shuffles for _, _, shuffles, _ in butterflies),
        runs=runs,
        matrix=matrix,
        fragments=dots.fragments if isinstance(dots, InLanes) else None,
        types=dialect.types,
        op=lambda name, *operands: spell(dialect.operations[name], [Text(one) for one in operands]).code,
    )
    bindings = [Binding(name, piece, one.writable) for name, one in body.storage.items() for piece in range(one.pieces)]
    parameters = tuple((host.name_of(one), one.dtype) for one in kernel.parameters)
    return Shader(kernel.name, source, parameters, tuple(bindings), target.subgroup if matrix else 0)
