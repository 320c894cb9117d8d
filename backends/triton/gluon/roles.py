"""Gives a kernel of attention what Gluon has to be told: where each matrix lies, and which warps do what."""

import dataclasses

from deg.backends.triton.gluon.instructions import MATRIX_ROWS, Fill, Finish, Ring, Settle, Start, Unsuited
from deg.backends.triton.gluon.moves import Mover, bytes_of, new_ring, slot_of
from deg.backends.triton.gluon.pipeline import is_over_keys, pipeline_of
from deg.compiler.ir.algebra import Rewriter
from deg.compiler.ir.expr import Expr, const, walk
from deg.compiler.ir.tile import (
    Assign,
    Block,
    Body,
    Dot,
    For,
    Instruction,
    Kernel,
    Let,
    Rarely,
    Stage,
    Write,
    axes_of,
    expressions,
    flatten,
    targets,
)

_MOST_HELD = 176  # registers of a thread for matrices, of the 232 that it has
_MOST_SLOTS = 4  # each takes three of a workgroup's sixteen barriers
_RESERVED = 1024  # bytes of shared memory: the driver's for each workgroup, and as many for Triton
_PLAIN_ONLY = ("lookup", "decoded", "spread", "tma")


def assign_roles(kernel: Kernel, shared_bytes: int) -> tuple[Kernel, int]:
    """Also gives the number of workgroups that a core is to hold."""
    values = list(walk(expressions(kernel.body)))
    if any(one.op in _PLAIN_ONLY or len(axes_of(one)) > 2 for one in values):
        raise Unsuited
    loops = [one for one in flatten(kernel.body) if is_over_keys(one)]
    if not loops:
        raise Unsuited
    rows = max(one.target.attr.axes[0].size for one in flatten(kernel.body) if isinstance(one, Dot))
    threads = 128 * -(-rows // MATRIX_ROWS)
    pipelines = [pipeline_of(one) for one in loops]
    step = max(one.step_bytes for one in pipelines)
    queries = max(sum(bytes_of(dot.left) for dot in one.scores) for one in pipelines)
    resident = 2 if threads == 128 else 1  # one group of warps leaves half the core to another workgroup

    def slots(idle: list[Expr]) -> int:
        room = (shared_bytes + _RESERVED) // resident - 2 * _RESERVED - queries - sum(map(bytes_of, idle))
        return min(room // step, _MOST_SLOTS)

    idle = _idle_totals(kernel, loops)
    parked = idle if slots(idle) >= 3 else []
    spare = _MOST_HELD - max(one.registers + one.registers_for({*idle} - {*parked}) for one in pipelines)
    if slots(parked) < 2 or spare < 0 or (idle and rows < MATRIX_ROWS):
        raise Unsuited
    kernel = _parked(kernel, parked)
    code = _Roles(kernel.labels, slots(parked), spare)
    code.take(kernel.body, {})
    return dataclasses.replace(kernel, body=tuple(code.blocks[0]), labels=code.labels, threads=threads), resident


def _idle_totals(kernel: Kernel, loops: list[Instruction]) -> list[Expr]:
    """The matrices that last through a loop over keys, and that no such loop changes."""
    bodies = [kernel.body, *(one.body for one in flatten(kernel.body) if isinstance(one, Block))]
    around = [one for body in bodies if any(map(is_over_keys, flatten(body))) for one in body]
    declared, changed = [one.target for one in around if isinstance(one, Let)], targets(loops)
    return [one for one in declared if one.attr.mutable and len(one.attr.axes) == 2 and one not in changed]


def _parked(kernel: Kernel, idle: list[Expr]) -> Kernel:
    """With these variables in shared memory. ptxas would spill them, and much else with them."""
    slots = {one: slot_of(new_ring(one.attr.name, one), const(0)) for one in idle}

    def change(one: Instruction) -> list[Instruction]:
        if isinstance(one, Let | Assign) and (slot := slots.get(one.target)):
            return [*[Ring(slot.args[0], 1)] * isinstance(one, Let), Fill(slot, one.value)]
        return [one]

    cut = 1 + max(place for place, one in enumerate(kernel.body) if any(map(is_over_keys, flatten([one]))))
    looping, ending = dataclasses.replace(kernel, body=kernel.body[:cut]), kernel.body[cut:]
    # After the last loop there are registers for them again.
    back = [Let(one.target, slots[one.target]) for one in looping.body if isinstance(one, Let) and one.target in slots]
    looping = looping.rewritten(Rewriter.replacing(slots)).expanded(change)
    return dataclasses.replace(looping, body=(*looping.body, *back, *ending))


class _Roles(Mover):
    def __init__(self, labels: dict[Expr, str], slots: int, spare: int) -> None:
        super().__init__(labels)
        self.slots, self.spare = slots, spare

    def take(self, body: Body, outer: dict[Expr, Expr]) -> None:
        """`outer` has the slot of each operand that was staged."""
        staged, mine = dict(outer), {one.value for one in body if isinstance(one, Stage)} - outer.keys()
        readers = [one for one in body if any(isinstance(dot, Dot) and dot.left in mine for dot in flatten([one]))]
        for one in body:
            self.instruction(one, staged)
            if one in readers[-1:]:  # if it had no keys, the copy may still be under way when the memory is used again
                self.add(Settle())

    def instruction(self, one: Instruction, staged: dict[Expr, Expr]) -> None:
        match one:
            case Stage(value):
                staged[value] = staged.get(value) or self.shared(value)
            case Dot(target, left, right):
                right = self.shared(right)
                self.add(Settle())
                held = [] if left in staged else [self.held(left, one)]
                self.add(Start(body=(dataclasses.replace(one, left=held[0] if held else staged[left], right=right),)))
                self.add(Finish((target, *held)))
            case Write():
                self.write(one)
            case For() if is_over_keys(one) or any(map(is_over_keys, one.body)):
                pipeline_of(one).emit(self, staged, self.slots, self.spare)
            case Rarely():
                self.take(one.body, staged)
            case Block():
                with self.block(one):
                    self.take(one.body, staged)
            case _:
                self.add(one)
