"""The attend schedule: tiled online softmax, which never holds the matrix of scores.

Keys are summed in chunks of a fixed size, counted from their sequence's origin. The chunks are merged from the left.
The *serial* form does that in registers. The *parallel* form gives each chunk a workgroup and a slot in scratch, and
merges in a last pass. Both do the same arithmetic, so decoding gives the bits of prefill. A segment that continues
another takes over its unfinished chunk, so in the parallel form it runs in a later dispatch. Where dispatches can
overlap, only the workgroups that find such a chunk wait for the earlier one.

The host counts the slots. Where it can only estimate a range's length, the serial form runs after the merge, for just
the tiles that turn out to need more.
"""

import itertools
from collections.abc import Sequence
from functools import reduce

from deg.compiler.ir import algebra
from deg.compiler.ir.algebra import all_of, convert, minimum
from deg.compiler.ir.expr import Expr, const, static
from deg.compiler.ir.plan import Branch, Step, first_of
from deg.compiler.ir.program import Store, loads_in
from deg.compiler.ir.tile import Kernel
from deg.compiler.schedules import attend_listed, attend_short
from deg.compiler.schedules.attend_forms import MOST_SCRATCH, Forms, Partials, spare_states
from deg.compiler.schedules.attend_mixed import for_many_rows
from deg.compiler.schedules.attention_form import Attention, Segment
from deg.compiler.schedules.parts.dispatches import side_by_side
from deg.compiler.schedules.parts.emit import Context
from deg.compiler.schedules.parts.factors import is_direct, operand_type
from deg.compiler.schedules.parts.in_place import Hazard, overwritten_reads
from deg.compiler.schedules.parts.places import extent_of
from deg.compiler.schedules.parts.work_lists import tokens_of
from deg.compiler.schedules.sequences import joined
from deg.compiler.schedules.tiles import AttendShape

_CHUNKS_IN_A_WAVE = 4  # with more, one long row among short ones would keep the device waiting


def schedule(stores: Sequence[Store], attention: Attention, context: Context) -> Step:
    for store, _ in overwritten_reads(stores):
        raise Hazard(store.tensor)
    attention = joined(attention, context.notes)
    ranged = attention.ranged
    depths = max(([static(p.ends[1] - p.ends[0]) for p in one.products] for one in ranged), key=len)
    sides = [side for one in ranged for dot in one.products for side in (dot.left, dot.right)]
    width = extent_of(attention.columns)
    operands = [*sides, *(one.value for one in ranged)]
    dtype = operand_type(operands)
    gathers = all(
        any(one.key in inner.free for load in loads_in([one.value]) for inner in loads_in(load.args)) for one in ranged
    )
    direct = all(map(is_direct, operands))
    tiles = context.tiler.attend(AttendShape(tuple(depths), static(width), dtype, gathers, direct))
    forms = Forms(context, attention, stores, tiles, dtype)
    if tokens := tokens_of(attention):
        return attend_listed.schedule(forms, tokens)

    partials = forms.partials(ranged)
    parallel, serial = _parallel(forms, partials), forms.serial()
    shape = partials.slots.totals.shape[:-1]
    scratch = algebra.product(convert(extent, "f32") for extent in [*shape, width + 2]) * 4.0
    sharing = reduce(minimum, (_sharing(attention, one) for one in ranged))
    idle = (serial.groups < context.target.cores) | (sharing * 2 <= tiles.serial.rows.size)
    small = scratch <= float(min(MOST_SCRATCH, context.target.binding_bytes))
    most, tile = tiles.parallel[0]
    short = attend_short.choices(forms, tile, frozenset(), sharing <= most) if most else []
    return Branch((*short, (idle & small, tuple(parallel)), (const(True), (serial,))))


def _sharing(attention: Attention, segment: Segment) -> Expr:
    """The most rows that can share a segment's keys."""
    return extent_of({one: extent for one, extent in attention.rows.items() if one not in segment.own})


def _parallel(forms: Forms, partials: Partials) -> list[Step]:
    ranged = forms.attention.ranged
    last, (most, tile), ending = ranged[-1], forms.tiles.parallel[0], []
    keys = forms.span(last)[0]
    resumes = bool(last.before) and keys is not None and spare_states(tile) > 1
    steps = _chunks(forms, partials, ranged[:-1] if resumes else ranged)
    if resumes and keys is not None:
        # A few last keys, such as a fork's own, need neither slots nor a pass of their own to merge them.
        few = const(True) if most is None else _sharing(forms.attention, last) <= most
        resume, short = forms.resume(tile, last, partials), keys <= forms.tiles.split
        if forms.tiles.crowded:  # a second wave of such workgroups costs more than that pass
            limit, small = forms.tiles.crowded
            apart = [forms.parallel(small, last, partials, last.own), forms.merge(partials)]
            ending.append((few & short & (resume.groups > limit) & (partials.first[last] > 0), apart))
            # One full wave takes a few chunks in turn faster than several waves take them side by side.
            full = (resume.groups <= limit) & (resume.groups >= limit * 7 // 8)
            short |= full & (keys <= _CHUNKS_IN_A_WAVE * forms.tiles.split)
        ending.append((few & short, [resume]))
    rest = [*_chunks(forms, partials, [last] * resumes), forms.merge(partials)]
    steps += first_of([*ending, (const(True), rest)])
    if guessed := {one: forms.room(one) for one in ranged if not forms.is_proved(one)}:
        steps.append(forms.serial(guessed))
        forms.context.notes.append(
            f"the length of the range of `{next(iter(guessed)).key.attr}` has no proved bound, which costs calls with "
            "few rows a dispatch; ending it at `min(..., N)`, for a dimension N, would spare that"
        )
    return steps


def _chunks(forms: Forms, partials: Partials, segments: Sequence[Segment]) -> list[Step]:
    """Fills these segments' slots. Those that wait for equally many others run together, if their tiles allow."""
    steps: list[Step] = []
    offered = forms.tiles.parallel
    for depth in sorted({len(one.before) for one in segments}):
        level = [one for one in segments if len(one.before) == depth]
        choices = [[forms.parallel(tile, one, partials, one.own) for _, tile in offered] for one in level]
        counts = [_sharing(forms.attention, one) for one in level]
        guards = [[const(True) if most is None else count <= most for most, _ in offered] for count in counts]
        if len({tile.threads for _, tile in offered}) == 1:
            steps += _in_one_dispatch(guards, choices)
        else:
            for segment, own, kernels in zip(level, guards, choices, strict=True):
                passes = [*((kernel,) for kernel in kernels[:-1]), for_many_rows(forms, partials, segment, kernels)]
                steps.append(Branch(tuple(zip(own, passes, strict=True))))
    return steps


def _in_one_dispatch(guards: Sequence[Sequence[Expr]], kernels: Sequence[Sequence[Kernel]]) -> list[Step]:
    """Takes each segment's first kernel whose guard holds. Of more than two segments, all take the same one."""
    choices = []
    count, tiles = len(kernels), range(len(kernels[0]))
    for picks in itertools.product(tiles, repeat=count) if count <= 2 else [(pick,) * count for pick in tiles]:
        guard = all_of(own[pick] for own, pick in zip(guards, picks, strict=True))
        if guard is not const(False):
            choices.append((guard, (side_by_side([own[pick] for own, pick in zip(kernels, picks, strict=True)]),)))
        if guard is const(True):
            break
    return first_of(choices)
