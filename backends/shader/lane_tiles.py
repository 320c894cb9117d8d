"""Tiles for cooperative matrices of a known layout. Subgroups lie along one axis, and each has its own left operand."""

import dataclasses
from collections.abc import Iterable

from deg.backends.shader.options import InLanes, ShaderOptions
from deg.backends.shader.shelves import PER_RUN
from deg.backends.tiles import Rules, clamp, log2, power_of_two
from deg.backends.tuning import Numbers
from deg.compiler.ir.facts import power_of_two_in
from deg.compiler.ir.tile import Axis
from deg.compiler.schedules.tiles import ContractShape, ContractTile, Strands
from deg.compiler.target import Fragments, Target

PACKED_RUN = 32  # values that a thread decodes together, which are whole words and most often share a scale

# By the most rows that each serves: (rows, columns, depth, subgroups), for fragments of 16.
_SQUARE, _LARGEST = (128, 128, 64, 4), (128, 256, 64, 8)
_DENSE = {8: (8, 32, 256, 2), 16: (16, 64, 128, 4), 64: (64, 64, 128, 4), 256: (64, 128, 64, 4), None: _LARGEST}
_FEW = {8: _DENSE[8], 16: (16, 32, 256, 2)}
_NARROW = {128: (32, 64, 128, 4), 256: (64, 64, 128, 4), 512: (64, 128, 64, 4), None: _LARGEST}
_PACKED = {16: (16, 64, 256, 4), 32: (32, 64, 256, 4), 128: (64, 64, 128, 4), None: (64, 256, 128, 8)}
_NARROW_PACKED = _PACKED | {None: (64, 128, 128, 8)}
_GROUPED = _FEW | {64: (64, 64, 128, 4), None: _SQUARE}
_GROUPED_PACKED = {16: _PACKED[16], 64: (32, 128, 128, 4), None: (64, 128, 128, 4)}
_SOFTWARE = {8: (16, 16, 64, 1), None: (32, 32, 64, 2)}  # Mesa's driver for CPUs takes minutes to compile a large tile

# The same for tiles with no shelf, which come first. Each strand has so many subgroups.
_DIRECT = {16: (8, 16, 512, 1)}
_DIRECT_PACKED = {8: (8, 16, 256, 1), 16: (16, 32, 128, 1)}
_DIRECT_NARROW_PACKED = _DIRECT_PACKED | {64: (32, 32, 128, 1)}
_DIRECT_SOFTWARE = {8: _SOFTWARE[8]}

_NARROW_COLUMNS = 64  # for each core
_WIDE_TILES = 8  # across a matrix; with fewer, the largest tile leaves cores idle
_MOST_TOTALS = 128  # in a thread's registers
_LEAST_DIRECT = 2048  # terms; a shorter sum does not repay the long code of a dense tile with no shelf
LEAST_STRAND = 128  # terms


def is_narrow(shape: ContractShape, target: Target) -> bool:
    """Whether a product of few rows has too few columns to keep the device busy."""
    return (shape.columns or 0) * (1 if shape.grouped else shape.copies) <= _NARROW_COLUMNS * target.cores


class LaneTiles:
    def __init__(self, rules: Rules, layouts: Iterable[Fragments]) -> None:
        self.rules, self.subgroup = rules, rules.target.subgroup
        by_width = sorted(layouts, key=lambda one: one.shape.n)
        self.narrow, self.wide = by_width[0], by_width[-1]
        self.across, self.side = self.wide.across, self.wide.shape.m

    def down(self, name: str, size: int, subgroups: int) -> Axis:
        """The left operand's free axis. Subgroups that it does not need repeat the others' work."""
        threads = min(subgroups * self.subgroup // self.across, size)
        return Axis(name, size, 0, threads, min(size // threads, PER_RUN), log2(self.across))

    def along(self, name: str, size: int, order: int, vector: int = 0) -> Axis:
        """Any other axis. Only one that is summed may have a `vector` other than the driver's."""
        return Axis(name, size, order, self.across, vector or self.wide.vector)

    def contract(self, shape: ContractShape) -> tuple[ContractTile, ...]:
        software, narrow = bool(self.rules.target.loop_limit), is_narrow(shape, self.rules.target)
        if shape.reduced:
            columns, heights = shape.reduced * 16 // self.side, {None: 16} if software else {32: 32, None: 128}
            subgroups = columns // (16 if software else 32)
            return tuple(self.product(shape, most, (rows, columns, 64, subgroups)) for most, rows in heights.items())
        if software:
            direct, shelved = _DIRECT_SOFTWARE if shape.packed else {}, _SOFTWARE
        elif shape.grouped:
            direct, shelved = (_DIRECT_PACKED, _GROUPED_PACKED) if shape.packed else ({}, _GROUPED)
        elif shape.packed:
            direct, shelved = (_DIRECT_NARROW_PACKED, _NARROW_PACKED) if narrow else (_DIRECT_PACKED, _PACKED)
        else:
            direct = _DIRECT if narrow and (shape.depth or 0) >= _LEAST_DIRECT else {}
            shelved = _FEW | _NARROW if narrow else _DENSE
            shelved = shelved | {None: _SQUARE} if (shape.columns or 0) < _WIDE_TILES * _LARGEST[1] else shelved
        # Decoding needs more subgroups than the columns give. A tile for dense weights has no room for two totals.
        strands = self.strands(shape, 8 if narrow and not shape.grouped else 4) if shape.packed else None
        covered = max(direct, default=0)
        chosen = {
            most: self.rules.choose(f"{shape.key(most)}, in lanes", tile, shelved.values())
            for most, tile in shelved.items()
            if most is None or most > covered
        }
        few = (self.direct(shape, most, tile, strands) for most, tile in direct.items())
        return *few, *(self.product(shape, most, tile, strands) for most, tile in chosen.items())

    def for_few_rows(self, shape: ContractShape) -> ContractTile | None:
        """For dense weights and a typical few rows. One row of a wide matrix is quicker without the matrix units."""
        target = self.rules.target
        if not is_narrow(shape, target) or shape.grouped or shape.products > 1 or target.loop_limit:
            return None
        count = 8 if (shape.columns or 0) * shape.copies <= _NARROW_COLUMNS // 4 * target.cores else 4
        strands = self.strands(shape, count)
        return self.direct(shape, None, (8, 16, 32 * count, 1), strands) if strands and strands.count == count else None

    def strands(self, shape: ContractShape, most: int) -> Strands | None:
        count = min(most, power_of_two_in(shape.depth) // LEAST_STRAND) if shape.depth else 0
        return Strands(count, shape.depth // count) if shape.depth and count > 1 else None

    def direct(self, shape: ContractShape, most: int | None, numbers: Numbers, strands: Strands | None) -> ContractTile:
        """Each subgroup loads both its operands, and strands lie side by side."""
        tile, way = self.product(shape, most, numbers, strands), InLanes(self.narrow, direct=True)
        rolled = not shape.packed or tile.rows.size > self.narrow.shape.n
        options = ShaderOptions(way, rereads=True, rolled=rolled, hoists=shape.grouped)
        if strands:
            axis = Axis("strand", strands.count, -1, strands.count, 1, log2(tile.threads))
            strands = dataclasses.replace(strands, axis=axis)
            tile = dataclasses.replace(tile, threads=tile.threads * strands.count, strands=strands)
        return dataclasses.replace(tile, options=options)

    def product(
        self, shape: ContractShape, most: int | None, numbers: Numbers, strands: Strands | None = None
    ) -> ContractTile:
        """The weights take the left side. They go from memory to the matrix units, and are decoded once."""
        rows, columns, depth, subgroups = numbers
        columns = columns * self.side // 16
        while shape.products * rows * columns * (2 if strands else 1) > _MOST_TOTALS * subgroups * 32 and rows > 16:
            rows //= 2
        rows = max(rows * self.side // 16, self.narrow.shape.n)
        run = PACKED_RUN if shape.packed else PER_RUN
        run = run * 4 // max(self.across, 4) if run > PER_RUN else run
        least = self.across * run
        depth = clamp(power_of_two(shape.depth or depth), least, max(depth * self.side // 16, least))
        depth = min(depth, power_of_two_in(strands.run)) if strands else depth
        return ContractTile(
            most, self.along("row", rows, 1), self.down("column", columns, subgroups), self.along("k", depth, 2, run),
            subgroups * self.subgroup, cooperative=True, clamps_rows=True, strands=strands,
            options=ShaderOptions(InLanes(self.narrow), rereads=True, hoists=shape.grouped),
        )  # fmt: skip
