"""Spells a kernel whose warps have roles as Gluon. It is Triton's spelling, with a layout for every tile."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from deg.backends.listing import ATOM, Line, Text, spell, template
from deg.backends.triton.gluon.instructions import (
    MOVED,
    Fill,
    Finish,
    Hold,
    Lend,
    Relay,
    Ring,
    Role,
    Roles,
    Settle,
    Signal,
    Start,
    Unsuited,
    Vote,
)
from deg.backends.triton.gluon.moves import size_of
from deg.backends.triton.gluon.pipeline import is_over_keys
from deg.backends.triton.gluon.roles import assign_roles
from deg.backends.triton.options import TritonOptions
from deg.backends.triton.printer import TYPES, Axes, TritonListing, Twin
from deg.compiler.ir import tile
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.tile import Instruction, Kernel, axes_of, flatten, targets

_REGISTERS = 65536  # of a core


class GluonListing(TritonListing):
    never_named = ("slot", "opaque")

    def __init__(self, kernel: Kernel, plan: Plan, plain: TritonListing) -> None:
        super().__init__(kernel, plan)
        self.pointers, self.parameters, self.warps = plain.pointers, plain.parameters, kernel.threads // 32
        self.sums = [*dict.fromkeys(one.target.attr.axes for one in flatten(kernel.body) if isinstance(one, tile.Dot))]
        """The axes of each product's result."""
        self.layouts: dict[str, str] = {}
        self.functions: list[str] = []

    def shape(self, axes: Axes) -> str:
        return str([size_of(axis) for axis in axes])

    def layout(self, axes: Axes, within: Axes | None = None) -> str:
        """A vector lies as it would in a matrix: the one given, or else the first that has its axis."""
        if len(axes) == 1:
            within = within or next((one for one in self.sums if axes[0] in one), ())
            across = 1 - within.index(axes[0]) if within else int(axes[0].order == MOVED)
            name = f"{self.layout(within)}_{('columns', 'rows')[across]}"
            text = f"gl.SliceLayout({across}, {self.layout(within)})"
        elif axes in self.sums:
            name = f"sums_of_{axes[1].size}"
            text = f"gl.NVMMADistributedLayout([3, 0], [{self.warps}, 1], [16, {min(axes[1].size, 256)}, 16])"
        else:
            name, text = "in_vectors", "gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])"
        self.layouts.setdefault(name, text)
        return name

    def splat(self, code: str, dtype: str, axes: Axes) -> str:
        return f"gl.full({self.shape(axes)}, {code}, {TYPES[dtype]}{f', {self.layout(axes)}' if axes else ''})"

    def expanded(self, value: Expr, axes: Axes) -> Text:
        own = axes_of(value)
        if len(own) == 1 < len(axes) and (wanted := self.layout(own, axes)) != self.layout(own):
            spread = ", ".join(":" if axis in own else "None" for axis in axes)
            return Text(f"gl.convert_layout({self.text(value).code}, {wanted})[{spread}]")
        return super().expanded(value, axes)

    def reduce(self, one: tile.Reduce) -> str:
        if axes := one.target.attr.axes:
            return f"gl.convert_layout({super().reduce(one)}, {self.layout(axes)})"
        if one.target.dtype != "i32":
            return super().reduce(one)
        return f"deg_uniform(tl.{one.reducer}(deg_in_each_warp({self.filled(one.value, (one.axis,)).code}), 0))"

    def expression(self, value: Expr) -> Text:
        if value.op == "slot":
            return Text(f"{self.slot(value)}.load({self.layout(axes_of(value))})")
        if value.op == "original":
            axis = value.args[0].attr
            return Text(f"(gl.arange(0, {size_of(axis)}, {self.layout((axis,))}) < {axis.size})")
        if value.op == "aligned":
            return Text(f"(({self.pointers[value.attr]}.to(tl.int64) & 15) == 0)")
        return super().expression(value)

    def slot(self, value: Expr) -> str:
        return f"{self.text(value.args[0]).code}.index({self.text(value.args[1]).code})"

    def start(self, one: Instruction) -> Line:
        assert isinstance(one, tile.Dot)
        axes, total = one.target.attr.axes, self.text(one.target)
        left = self.slot(one.left) if one.left.op == "slot" else self.text(one.left).code
        right = self.slot(one.right) + ".permute((1, 0))" * (axes_of(one.right)[0] is not one.axis)
        start = total if static(one.scale) in (0, 1) else spell(" * ", [total, self.expanded(one.scale, axes)])
        self.forget(one.target)
        return Line("start", total.code, [left, right, start.code, *["use_acc=False"] * (static(one.scale) == 0)])

    def hold(self, one: Hold) -> Line:
        layout = f"gl.DotOperandLayout(0, {self.layout(one.total)}, 2)"
        if one.value.op == "slot":
            code = f"{self.slot(one.value)}.load({layout})"
        else:
            code = f"gl.convert_layout({self.filled(one.value, one.target.attr.axes).code}, {layout})"
        return Line(
            "let", self.names[one.target].code if one.target in self.names else self.declare(one.target), [code]
        )

    def outlined(self, role: Role, results: list[str]) -> str:
        """A role as a function of its own, and what Gluon needs to call it."""
        known = [*self.pointers.values(), *self.parameters.values(), *(one.code for one in self.names.values())]
        lines = self.block(role.body) + [Line("return", args=results)] * bool(results)
        words = _words(lines)
        arguments = [one for one in dict.fromkeys(known) if one in words]
        return f"({self.function(role.name, arguments, lines)}, ({', '.join(arguments)},))"

    def function(self, name: str, arguments: list[str], lines: list[Line], **entry: object) -> str:
        """Its name ends in a digest of its text, since a module may hold many."""
        lanes = [(one, lane.attr) for lane, one in self.lanes.items() if one in _words(lines)]
        counts = [(one, size_of(axis), self.layout((axis,)), axis.size) for one, axis in lanes]
        words = _words(lines) | {layout for _, _, layout, _ in counts}
        layouts = [(one, text) for one, text in self.layouts.items() if any(word.startswith(one) for word in words)]
        form = template("triton/gluon_function.jinja")
        text = form.render(arguments=arguments, lines=lines, lanes=counts, layouts=layouts, entry=bool(entry), **entry)
        name = f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        self.functions.append(text.replace("\ndef NAME(", f"\ndef {name}("))
        return name

    def instruction(self, one: Instruction) -> Line:
        match one:
            case Ring(target, slots):
                args = [TYPES[target.dtype], str(slots), *(str(size_of(axis)) for axis in target.attr.axes)]
                return Line("ring", self.declare(target), args)
            case Fill(slot, value, True):
                axes, (offset, mask) = axes_of(value), value.args
                masks = [] if mask is const(True) else [self.expanded(mask, axes).code]
                address = f"tl.multiple_of({self.address(value.attr, offset, axes)}, [16, 16])"
                return Line("call", "async_copy.async_copy_global_to_shared", [self.slot(slot), address, *masks])
            case Fill(slot, value):
                line = Line(
                    "call", f"{self.slot(slot)}.store", [self.filled(value, axes_of(value) or axes_of(slot)).code]
                )
                self.forget(slot.args[0])
                return line
            case Relay(target, value):
                code = f"gl.convert_layout({self.text(value).within(ATOM)}, {self.layout(target.attr.axes)})"
                return Line("let", self.declare(target), [code])
            case Vote(target, values, limit):
                code = f"deg_exceeds({self.text(values).code}, {self.text(limit).code})"
                return Line("let", self.declare(target), [code])
            case Settle():
                return Line("call", "deg_settle")
            case Signal(kind, step, slots):
                return Line("call", f"deg_{kind}", [self.text(step).code, str(slots), str(self.warps // 4)])
            case Start():
                return Line("starts", body=[self.start(dot) for dot in one.body])
            case Finish(freed, running):
                return Line("finish", str(running), [self.text(value).code for value in freed])
            case Lend(target):
                return Line("let", self.text(target).code, [f"hopper.warpgroup_mma_init({self.text(target).code})"])
            case Hold():
                return self.hold(one)
            case Roles(body=(Role() as compute, Role() as feed)):
                changed = [value for value in self.names if value in targets(compute.body)]
                results = [self.text(value).code for value in changed]
                line = Line("roles", ", ".join(results), [self.outlined(compute, results), self.outlined(feed, [])])
                for value in changed:
                    self.forget(value)
                return line
            case tile.While() | tile.For() if not is_over_keys(one) and any(map(is_over_keys, flatten(one.body))):
                # What LLVM hoists this far is spilled.
                line, option = super().instruction(one), "disable_licm=True"
                is_while = isinstance(one, tile.While)
                line.args = [f"tl.condition({line.args[0]}, {option})"] if is_while else [*line.args, option]
                return line
        return super().instruction(one)


def gluon_twin(kernel: Kernel, plan: Plan) -> Twin | None:
    """If the kernel's tile asks for one, and its loops suit that."""
    if not TritonOptions.of(kernel).has_roles:
        return None
    try:
        assigned, resident = assign_roles(kernel, plan.target.shared_bytes)
    except Unsuited:
        return None

    def twin(plain: TritonListing, name: str, entry: dict[str, Any]) -> tuple[list[str], str]:
        listing = GluonListing(assigned, plan, plain)
        name = listing.function(name, [], listing.block(assigned.body), **entry)
        registers = f", maxnreg={_REGISTERS // resident // (assigned.threads + 128) // 8 * 8}" * (resident > 1)
        return listing.functions, f"{name}, num_warps={listing.warps}{registers}"

    return twin


def _words(lines: Iterable[Line]) -> set[str]:
    return {word for one in lines for word in {*re.findall(r"\w+", " ".join([one.name, *one.args])), *_words(one.body)}}
