"""The shader that shows a driver's layout of cooperative matrices, and the reading of what it wrote."""

import itertools

import numpy as np

from deg.backends.listing import template
from deg.compiler.target import Fragments, MatrixShape

MOST_ELEMENTS = 16
"""That are read of one thread's share of a matrix."""
_ACROSS, _VECTORS = (2, 4, 8, 16), (1, 2, 4)


def worth_probing(shape: MatrixShape) -> bool:
    return shape.m == shape.k and shape.m in (8, 16) and shape.n in (8, shape.m)


def probe_source(shape: MatrixShape, subgroup: int) -> str:
    return template("shader/layout_probe.jinja").render(matrix=shape, subgroup=subgroup, most=MOST_ELEMENTS)


def layout_from(shape: MatrixShape, held: np.ndarray) -> Fragments | None:
    """`held` has the probe's elements by side and thread. There is no answer unless all of them fit `Fragments`."""
    firsts = [tuple(int(one) for one in side[0] if one >= 0) for side in held]
    options = (Fragments(shape, across, vector, *firsts) for across in _ACROSS for vector in _VECTORS)
    subgroup = held.shape[1]
    return next((one for one in options if is_whole(one, subgroup) and (held == elements(one, subgroup)).all()), None)


def is_whole(layout: Fragments, subgroup: int) -> bool:
    """Whether the threads hold each element once."""
    if layout.across not in _ACROSS or layout.vector not in _VECTORS:
        return False
    shape, groups, run = layout.shape, subgroup // layout.across, layout.across * layout.vector
    sides = (layout.lefts, shape.m, shape.k), (layout.rights, shape.n, shape.k), (layout.sums, shape.m, shape.n)

    def first_thread(rows: int, columns: int) -> list[int]:
        places = itertools.product(range(0, rows, groups), range(0, columns, run), range(layout.vector))
        return [16 * row + start + within for row, start, within in places]

    fits = 0 < groups <= shape.n and run <= shape.n
    return fits and all(sorted(side) == first_thread(rows, columns) for side, rows, columns in sides)


def elements(layout: Fragments, subgroup: int) -> np.ndarray:
    """What the probe writes on a driver with this layout."""
    threads, held = np.arange(subgroup), np.full((3, subgroup, MOST_ELEMENTS), -1)
    starts = threads // layout.across * 16 + threads % layout.across * layout.vector
    for side, firsts in zip(held, (layout.lefts, layout.rights, layout.sums), strict=True):
        side[:, : len(firsts)] = starts[:, None] + firsts
    return held
