"""Tiles on Hopper for products that are summed a block at a time (compiler/schedules/parts/scaled_blocks.py).

A thread holds a block's sum beside the total, so a tile has fewer columns than a plain product's, or takes them in
two strips. Every tile has 64 lanes or more along its first side and whole groups of four warps. Each then
runs on the same kind of instruction, which matters for fp8: the kind that smaller tiles get sums in more bits.
"""

from typing import NamedTuple

from deg.backends.tiles import Rules, clamp, power_of_two
from deg.backends.triton.options import TritonOptions
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.tile import Axis
from deg.compiler.schedules.tiles import ContractShape, ContractTile
from deg.compiler.target import Target

_GROUP = 64  # the first side of Hopper's matrix instruction
_MOST_BLOCKS = 4  # in one step, each with scales in registers
_STRIP = 128  # columns

LOADS, TMA, TMA_IN_TURN = range(3)
"""How a step gets its operands: by pointers; by TMA behind one barrier; or by TMA, each as its product needs it."""


class BlockTile(NamedTuple):
    """With fewer rows than an instruction has, the columns take its first side."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    form: int


# Each with its rate on the H100, as a share of the first's. The last two are estimates.
_RATES = {
    BlockTile(128, 256, 128, 8, 4, TMA_IN_TURN): 1.0,
    BlockTile(128, 128, 128, 8, 6, TMA): 0.88,
    BlockTile(64, 128, 128, 4, 4, TMA): 0.74,
    BlockTile(64, 64, 128, 4, 6, TMA): 0.42,
    BlockTile(64, 32, 128, 4, 8, TMA): 0.23,
}
# These wait on memory, so the first with enough workgroups is the best.
_FEW_ROWS = (BlockTile(64, 64, 256, 4, 3, LOADS), BlockTile(64, 32, 256, 4, 4, LOADS))
_ALSO_TRIED = (
    BlockTile(128, 128, 256, 8, 3, TMA),
    BlockTile(128, 128, 256, 8, 3, TMA_IN_TURN),
    BlockTile(64, 256, 128, 4, 2, TMA_IN_TURN),
    BlockTile(64, 128, 256, 4, 4, TMA),
    BlockTile(64, 128, 128, 4, 3, TMA),
    BlockTile(64, 128, 256, 4, 4, LOADS),
    BlockTile(64, 64, 128, 4, 6, LOADS),
    BlockTile(32, 64, 128, 4, 8, LOADS),
    BlockTile(32, 64, 256, 4, 4, TMA),
    *(
        BlockTile(16, *sizes, form)
        for sizes in [(64, 128, 4, 8), (64, 256, 4, 5), (128, 256, 8, 5)]
        for form in (LOADS, TMA)
    ),
)
_INTERPRETED = BlockTile(64, 64, 32, 4, 2, LOADS)


def choose(rules: Rules, shape: ContractShape, most: int | None) -> BlockTile:
    """The tile for up to this many rows."""
    if rules.target.architecture != "sm_90":
        return _INTERPRETED
    rows, columns = most or 2**16, shape.columns or 4096

    def groups(tile: BlockTile) -> int:
        return -(-rows // tile.rows) * -(-columns * shape.products // tile.columns) * shape.copies

    def time(tile: BlockTile) -> float:
        return -(-groups(tile) // rules.target.cores) * tile.rows * tile.columns / _RATES[tile]

    if rows <= _GROUP:  # these wait on memory
        by_rule = next((tile for tile in _FEW_ROWS if groups(tile) >= rules.target.cores * 0.7), _FEW_ROWS[-1])
    else:
        # A tile that overhangs the last column no longer knows which of its columns share a scale.
        fitting = [tile for tile in _RATES if tile.rows <= rows]
        by_rule = min([tile for tile in fitting if columns % tile.columns == 0] or fitting[1:], key=time)
    others = [
        tile for tile in (*_RATES, *_FEW_ROWS, *_ALSO_TRIED) if min(rows, _GROUP) <= tile.rows <= max(rows, _GROUP)
    ]
    # Triton orders the terms of an operand that is converted to suit the side that it takes.
    return BlockTile(*rules.choose(shape.key(most), by_rule, others)) if shape.direct else by_rule


def shrunk(shape: ContractShape, tile: BlockTile, target: Target, copies_blocks: bool) -> ContractTile:
    """The tile, cut down to the problem and to shared memory."""
    rows, swapped = tile.rows, tile.rows < _GROUP
    least = tile.columns if swapped else 16
    columns = clamp(power_of_two(shape.columns or tile.columns), least, tile.columns // power_of_two(shape.products))
    columns = columns if shape.direct else min(columns, _STRIP)
    term_bytes = (rows + columns * shape.products) * DTYPES[shape.dtype].size
    room = max(target.shared_bytes, 49152) // (1 if shape.direct else 2) - 2048
    depth = max(min(tile.depth, power_of_two(shape.depth or tile.depth), _MOST_BLOCKS * shape.block), shape.block)
    while depth > shape.block and 3 * term_bytes * depth > room:
        depth //= 2
    stages = clamp(room // (term_bytes * depth), 1, tile.stages if shape.direct else min(tile.stages, 3))
    strip, pins = min(columns, _STRIP), target.architecture == "sm_90"
    return ContractTile(
        None,
        Axis("row", rows, int(swapped)),
        Axis("column", strip, int(not swapped)),
        Axis("k", shape.block, 2),
        32 * tile.warps,
        stages,
        tma=tile.form != LOADS and copies_blocks,
        options=TritonOptions(transposes=True, pins_sums=pins),
        more_columns=Axis("more_column", strip, 1) if columns > strip else None,
        blocks=depth // shape.block,
        fetches_together=tile.form == TMA,
    )
