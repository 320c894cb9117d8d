"""The ragged schedule: a store whose steps need no order, in a loop whose length differs by row.

Each row has a few workgroups for each strip of columns, which take its tiles of steps in turn. So the work follows the
sum of the lengths, and the host need not know any of them.
"""

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.algebra import apply, ceil_div, maximum, minimum
from deg.compiler.ir.expr import const, static
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Loop, Store
from deg.compiler.ir.tile import Comment, Kernel
from deg.compiler.schedules.parts.emit import Context, Emitter
from deg.compiler.schedules.parts.places import Place, extent_of
from deg.compiler.schedules.parts.steps import likely_steps, without_own_guard
from deg.compiler.schedules.tiles import RowsShape

_SPARE = 4  # a row gets this many times the workgroups that a row of the mean length would fill
_MOST_SHARES = 1024


def schedule(loop: Loop, context: Context) -> Kernel:
    (store,) = without_own_guard(loop)
    assert isinstance(store, Store)
    rows = {one: extent for one, extent in store.domain.items() if one in loop.rows}
    others = {one: extent for one, extent in store.domain.items() if one not in rows}
    width = extent_of(others)
    tile = context.tiler.rows(RowsShape(static(width), False, DTYPES[store.tensor.dtype].size))
    code, height, span = Emitter(context), tile.rows.size, likely_steps(loop)

    tiles, strips = ceil_div(maximum(span or const(0), 0), height), ceil_div(width, tile.lanes.size)
    fair = apply("quot", minimum(tiles, _MOST_SHARES**2) * _SPARE, maximum(extent_of(rows), 1))
    shares = maximum(minimum(minimum(tiles, fair), _MOST_SHARES), 1)
    row, share, strip = code.places.group_digits([extent_of(rows), shares, strips])
    scope = code.places.place(rows, row, const(True))
    columns, inside = code.places.along(tile.lanes, others, strip * tile.lanes.size)
    count = code.let("steps", minimum(maximum(code.value(loop.extent, scope), 0), LARGEST_SIZE))
    turns = apply("quot", ceil_div(count, height) - share + shares - 1, shares)
    code.add(Comment(loop.text))
    with code.loop("turn", 0, turns, span=apply("quot", tiles, shares) + 1) as turn:
        first = code.let("first", (turn * shares + share) * height, below=LARGEST_SIZE)
        step = Place(first + tile.rows.lane, first + tile.rows.lane < count, const(0), const(LARGEST_SIZE))
        code.store([store], scope | columns | {loop.index: step}, step.valid & inside)
    note = f"tile: {height} steps x {tile.lanes.size} lanes, {tile.threads} threads"
    return code.kernel("ragged", extent_of(rows) * shares * strips, tile.threads, [note])
