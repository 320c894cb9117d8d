"""The *short* form of attention: a few rows whose keys fit in one chunk need no merge, and so take one dispatch."""

import dataclasses

from deg.compiler.ir.expr import Expr, const
from deg.compiler.ir.plan import Step
from deg.compiler.schedules.attend_forms import Forms
from deg.compiler.schedules.tiles import AttendTile

_GROUPS_A_CORE = 2  # more would wait for one another, and might do better to share their keys


def choices(
    forms: Forms, tile: AttendTile, apart: frozenset[Expr], wanted: Expr
) -> list[tuple[Expr, tuple[Step, ...]]]:
    """A guard and its pass, if there may be such a call. Rows that differ in `apart` share no workgroup."""
    segment, *others = forms.attention.ranged
    keys = forms.span(segment)[0]
    if others or keys is None or (short := wanted & (keys <= forms.tiles.split)) is const(False):
        return []
    kernel = dataclasses.replace(forms, tiles=dataclasses.replace(forms.tiles, serial=tile)).serial(apart=apart)
    return [(short & (kernel.groups <= _GROUPS_A_CORE * forms.context.target.cores), (kernel,))]
