"""Tiles for products on Triton, by rule."""

import dataclasses
import itertools

from deg.backends.tiles import Rules, clamp, log2, power_of_two
from deg.backends.triton import block_tiles
from deg.backends.triton.options import TritonOptions
from deg.backends.tuning import Numbers
from deg.compiler.dtypes import DTYPES, HALVES
from deg.compiler.ir.facts import power_of_two_in
from deg.compiler.ir.tile import Axis
from deg.compiler.schedules.tiles import ContractShape, ContractTile

_ROW_COUNTS = (16, 32, 64, 128, 256, 512, 1024, 2048, None)
_HOPPER_ROW_COUNTS = (16, 32, 64, *range(128, 4096 + 1, 128), None)  # one more row of tiles can add a whole wave
_GROUP_ROW_COUNTS = (16, 32, 64, 128)  # a group's last tile is part empty, so higher ones waste more than they gain

_FEWEST_ROWS = (1, 8)

_WIDE_BAND = 16  # tiles twice as wide as they are high, of which a wave then covers a square
_MOST_PRECOMPUTED = 2**27  # weights, which then take scratch memory

LOADS, TMA, PERSISTENT = range(3)
"""How a product gets its operands: by pointers, by TMA, or by TMA in persistent workgroups."""

_LARGEST = (128, 256, 64, 8, 4, TMA)
# (rows, columns, depth, warps, stages, form), each with the share of the H100's peak rate that it reaches.
_MANY_ROWS: dict[Numbers, float] = {
    _LARGEST: 1.0,
    (128, 128, 64, 4, 6, TMA): 0.92,
    (64, 128, 128, 4, 4, TMA): 0.65,
    (64, 64, 128, 4, 6, TMA): 0.45,
    (64, 32, 256, 4, 4, TMA): 0.25,
}
# Two strips side by side, for sizes at which the others would leave much of the last wave empty.
_ODD_WIDTHS: dict[Numbers, float] = {
    (128, 384, 64, 8, 3, TMA): 0.98,
    (128, 320, 64, 8, 4, TMA): 0.95,
    (128, 192, 64, 4, 5, TMA): 0.95,
    (128, 160, 64, 4, 6, TMA): 0.85,
    (128, 96, 64, 4, 7, TMA): 0.72,
    (64, 96, 128, 4, 5, TMA): 0.52,
}
# These wait on memory, so the first with enough workgroups is the best.
_FEW_ROWS = (
    (32, 64, 128, 4, 4, LOADS),
    (32, 32, 256, 4, 6, LOADS),
    (16, 64, 128, 4, 4, LOADS),
    (16, 32, 256, 4, 8, LOADS),
    (16, 16, 512, 2, 4, LOADS),
)
# For more workgroups than cores: two of these fit on one.
_SHALLOWER: dict[Numbers, Numbers] = {
    (32, 32, 256, 4, 6, LOADS): (32, 32, 256, 4, 3, LOADS),
    (16, 32, 256, 4, 8, LOADS): (16, 32, 256, 4, 4, LOADS),
}
_ALSO_TRIED = (
    (128, 256, 64, 8, 3, PERSISTENT),
    (128, 128, 64, 4, 5, PERSISTENT),
    (256, 128, 64, 8, 4, TMA),
    (128, 128, 64, 4, 3, TMA),
    (128, 64, 64, 4, 4, TMA),
    (128, 32, 128, 4, 5, TMA),
    (64, 128, 64, 4, 3, LOADS),
)
# For a packed right operand, which takes the matrix units' first side, in registers. Their rates are as above.
_PACKED: dict[Numbers, float] = {
    (256, 128, 128, 8, 3, TMA): 1.0,
    (256, 64, 64, 4, 3, TMA): 0.86,
    (128, 64, 128, 4, 3, TMA): 0.78,
    (64, 64, 128, 4, 4, TMA): 0.45,
    (32, 64, 128, 4, 4, LOADS): 0.25,
    (16, 64, 256, 4, 3, LOADS): 0.14,
}
# With 5 to 7 bits, codes lie in two planes. A step of this tile reads enough of the narrow one to keep memory busy.
_PACKED_DEEP = (16, 64, 512, 4, 3, LOADS)


def _typically_few(shape: ContractShape) -> bool:
    return bool(shape.typical_rows and shape.typical_rows <= 64)


def _writes_blocks(shape: ContractShape) -> bool:
    """Whether the result may leave through TMA. Persistent tiles of two products measured a sixth slower so."""
    return shape.plain_result and shape.products == 1


class ProductTiles(Rules):
    @property
    def hopper(self) -> bool:
        """Only there have tiles of different sizes been seen to give the same bits."""
        return self.target.architecture == "sm_90"

    @property
    def few_registers(self) -> bool:
        """RDNA gives a thread 256 registers in all, and both halves of a warp hold each operand of a matrix unit."""
        return self.target.architecture.startswith("gfx1")

    def decodes(self, shape: ContractShape) -> bool:
        """Whether a packed operand is decoded in registers, as the matrix units want it."""
        return (
            bool(shape.packed) and shape.dtype in HALVES and (self.hopper or self.target.architecture == "interpreter")
        )

    def splits(self, shape: ContractShape) -> int:
        splits = 1
        if _typically_few(shape) and shape.columns and shape.depth and not shape.block:
            # An operand that is computed stalls the pipeline, and only other workgroups can hide that.
            wanted = self.target.cores * (0.9 if shape.direct else 3 if self.decodes(shape) else 6)
            while splits < 16 and max(shape.columns // 32, 1) * splits < wanted and shape.depth % (splits * 1024) == 0:
                splits *= 2
        return splits

    def precomputes(self, shape: ContractShape) -> tuple[bool, int | None]:
        """Each tile computes its operands anew, and cannot pipeline them. With many tiles a pass costs less."""
        if shape.block or not (self.hopper and shape.dtype != "f32" and shape.columns and shape.depth):
            return False, None
        # A tile for a typical few rows takes a computed operand's terms in an order of its own, so it must keep it.
        few = _typically_few(shape)
        small = shape.columns * shape.depth * shape.products * shape.copies <= _MOST_PRECOMPUTED
        repaid = small and not (shape.direct and min(shape.columns, shape.depth) < 512)  # a copy that only aligns
        return shape.columns >= 512, 128 if repaid and not (few or self.decodes(shape) or shape.reduced) else None

    def reduced_columns(self, shape: ContractShape) -> int:
        if shape.dtype == "f32" or shape.packed:
            return 64
        return 256 if self.hopper and (shape.columns or 0) >= 256 * self.target.cores else 128

    def reducing_tile(self, shape: ContractShape) -> Numbers:
        """One tile serves any number of rows, since `tl.sum` follows the layout. With few it still waits on memory."""
        if shape.dtype == "f32" or not self.hopper:
            return 64, shape.reduced, 16 if shape.dtype == "f32" else 64, 4, 3, LOADS
        if shape.packed:
            return 128, shape.reduced, 128, 4, 3, TMA
        return 128, shape.reduced, 64, 8 if shape.reduced > 128 else 4, 4, TMA

    def contract(self, shape: ContractShape) -> tuple[ContractTile, ...]:
        few = _typically_few(shape)
        if shape.reduced:
            return self.fit(shape, {None: self.reducing_tile(shape)})
        if shape.dtype == "f32":
            small, large = (16, 32, 32, 2, 3, LOADS), (64, 64, 16, 4, 3, LOADS)
            return self.fit(shape, {32: small if few or self.hopper else large, None: small if few else large})
        counts = _GROUP_ROW_COUNTS if shape.grouped else _HOPPER_ROW_COUNTS
        if self.decodes(shape):
            return self.fit(shape, {most: self.packed_tile(shape, most) for most in (*self.fewest(shape), *counts)})
        if shape.block:
            return self.fit(shape, {most: block_tiles.choose(self, shape, most) for most in counts})
        tiles: dict[int | None, Numbers] = {}
        odd = shape.products == 1 and shape.direct and self.copies_blocks(shape)
        rates = _MANY_ROWS | (_ODD_WIDTHS if odd else {})
        known = (*rates, *_FEW_ROWS, *_SHALLOWER.values(), *_ALSO_TRIED)
        for most in counts if self.hopper or shape.grouped else _ROW_COUNTS:
            rows = most or 2**16
            if not self.hopper:
                by_rule: Numbers = (16, 32, 128, 4, 3, LOADS) if few else (64, 128, 64, 4, 3, LOADS)
            elif shape.direct:
                by_rule = self.hopper_tile(shape, rows, rates)
            else:
                # Triton orders the terms of a computed operand to suit the instruction, and small tiles use another.
                by_rule = self.hopper_tile(shape, min(rows, 32) if few else max(rows, 64), rates)
            others = [tile for tile in known if min(rows // 4, 64 if self.hopper else 128) <= tile[0] <= rows]
            tiles[most] = self.choose(shape.key(most), by_rule, others) if shape.direct else by_rule
        return self.fit(shape, tiles)

    def fewest(self, shape: ContractShape) -> tuple[int, ...]:
        """The counts of rows for which a warp decodes 16 columns by itself.

        Each warp reads the left operand anew. Above one row that pays only if it saves a pass.
        """
        if shape.is_part or not (shape.stored_left and shape.packed_bits):
            return ()
        if not shape.intricate and shape.packed_bits <= 7:  # these have not measured faster so
            return ()
        saves_pass = self.splits(shape) > 1 and shape.products == 1 and not shape.grouped
        return _FEWEST_ROWS if saves_pass else _FEWEST_ROWS[:1]

    def packed_tile(self, shape: ContractShape, most: int | None) -> Numbers:
        if most in _FEWEST_ROWS:
            return most, 16, 512 if 6 < shape.packed_bits <= 7 else 256, 1, 3, LOADS
        rows = most or 2**16
        usable = {tile: rate for tile, rate in _PACKED.items() if tile[0] <= rows and (self.hopper or tile[0] == 16)}
        tile = self.quickest(shape, rows, usable)
        tile = _PACKED_DEEP if self.hopper and tile[0] == 16 and 5 < shape.packed_bits <= 7 else tile
        return self.choose(shape.key(most), tile, [*usable, _PACKED_DEEP])

    def groups(self, shape: ContractShape, rows: int, tile: Numbers) -> int:
        return rows // tile[0] * -(-(shape.columns or 4096) * shape.products // tile[1]) * shape.copies

    def quickest(self, shape: ContractShape, rows: int, rates: dict[Numbers, float]) -> Numbers:
        def time(tile: Numbers) -> float:
            return -(-self.groups(shape, rows, tile) // self.target.cores) * tile[0] * tile[1] / rates[tile]

        return min((tile for tile in rates if tile[0] <= rows), key=time)

    def copies_blocks(self, shape: ContractShape) -> bool:
        """Whether TMA can fetch the operands."""
        plain = shape.plain_left if shape.packed else shape.plain
        aligned = plain and shape.dtype != "f32" and (shape.depth or 1) * DTYPES[shape.dtype].size % 16 == 0
        return self.hopper and aligned and self.splits(shape) == 1

    @property
    def residents(self) -> int:
        """Persistent workgroups. They take whole columns of a band, and so keep in step through the cache."""
        return max(self.target.cores // _WIDE_BAND, 1) * _WIDE_BAND

    def persists(self, tiles: int) -> bool:
        """Whether they have several tiles each, and the cores that they leave idle cost little."""
        turns, waves = -(-tiles // self.residents), -(-tiles // self.target.cores)
        return 1 < turns <= waves * 1.05

    def hopper_tile(self, shape: ContractShape, rows: int, rates: dict[Numbers, float]) -> Numbers:
        if rows >= 64:
            tile = self.quickest(shape, rows, rates)
            if tile == _LARGEST and _writes_blocks(shape) and self.persists(self.groups(shape, rows, tile)):
                return (*tile[:5], PERSISTENT)  # one tile's result leaves while the next one's operands arrive
            # Up to half of 64 rows are missing. That slows TMA, and a narrow tile does not hide it.
            return (*tile[:5], LOADS) if rows == 64 and tile[1] <= 32 else tile
        usable = [tile for tile in _FEW_ROWS if tile[0] <= rows]
        tile = next((tile for tile in usable if self.groups(shape, rows, tile) >= self.target.cores * 0.7), usable[-1])
        return _SHALLOWER.get(tile, tile) if self.groups(shape, rows, tile) > self.target.cores else tile

    def fit(self, shape: ContractShape, by_rows: dict[int | None, Numbers]) -> tuple[ContractTile, ...]:
        """Makes each tile once, in the order of the most rows that it is for."""
        ranges = list(zip(itertools.pairwise([0, *by_rows]), by_rows.values(), strict=True))
        last = {numbers: place for place, (_, numbers) in enumerate(ranges)}
        tiles = []
        for numbers, place in sorted(last.items(), key=lambda item: item[1]):
            gaps: list[tuple[int, int]] = []
            for (low, high), other in ranges[:place]:
                if last[other] > place and low is not None and high:
                    gaps.append((gaps.pop()[0] if gaps and gaps[-1][1] == low else low, high))
            tiles.append(dataclasses.replace(self.shrunk(shape, numbers), most_rows=ranges[place][0][1], gaps=(*gaps,)))
        return (*tiles[:-1], dataclasses.replace(tiles[-1], most_rows=None))

    def shrunk(self, shape: ContractShape, numbers: Numbers) -> ContractTile:
        """The tile, cut down to the problem and to shared memory."""
        if self.decodes(shape):
            return self.decoding(shape, numbers)
        if shape.block:
            tile = block_tiles.BlockTile(*numbers)
            return block_tiles.shrunk(shape, tile, self.target, self.copies_blocks(shape))
        rows, columns, depth, warps, stages, form = numbers
        if self.few_registers and (rows >= 64 or shape.dtype == "f32"):
            warps = min(2 * warps, 8)
        columns = clamp(power_of_two(shape.columns or columns), 16, max(columns // power_of_two(shape.products), 16))
        depth = depth if shape.direct else min(depth, 32 if self.few_registers else 128)
        if DTYPES[shape.dtype].size == 1:  # as many bytes, as far as TMA allows
            depth = min(2 * depth, max(depth, 256))
        depth = clamp(power_of_two(shape.depth or depth), 16, depth)
        # Operands that are computed, such as dequantised weights, take room beside the pipeline's stages.
        room = max(self.target.shared_bytes, 49152) * (1 if shape.direct else 0.5) - 1024
        stage_bytes = (rows + columns) * shape.products * DTYPES[shape.dtype].size
        while depth > 16 and 2 * stage_bytes * depth > room:
            depth //= 2
        stages = clamp(int(room // (stage_bytes * depth)), 2, stages if shape.direct else min(stages, 3))
        tma = self.copies_blocks(shape) and depth <= 256 and form != LOADS
        persistent = self.residents if tma and form == PERSISTENT else 0
        strip = 1 << log2(columns)
        axes = Axis("row", rows, 0), Axis("column", strip, 1), Axis("k", depth, 2)
        more = Axis("more_column", columns - strip, 1) if columns > strip else None
        # A single wave of workgroups that each fill a core measured 5% slower with the next kernel's let in early.
        options = TritonOptions(transposes=True, launch_dependents=not tma or columns > 128)
        return ContractTile(
            None, *axes, 32 * warps, stages, 0, tma, persistent, options, False, more,
            writes_blocks=tma and _writes_blocks(shape) and rows >= 128 and columns >= 64,
            band=_WIDE_BAND if columns >= 2 * rows >= 256 else ContractTile.band,
        )  # fmt: skip

    def decoding(self, shape: ContractShape, numbers: Numbers) -> ContractTile:
        """A warp takes 16 columns, and a group of four warps 64."""
        rows, columns, depth, warps, stages, form = numbers
        rows = max(rows // power_of_two(shape.products), min(rows, 64))
        by_warps = rows < 16
        columns = clamp(power_of_two(shape.columns or columns), 16 if by_warps else 64, columns)
        splits = self.splits(shape) if by_warps and not shape.grouped else 1
        # A mask that cuts a word in two would make Triton load it for each value.
        depth = max(min(depth, power_of_two_in((shape.depth or depth) // splits)), min(shape.packed, 256), 64)
        stages = clamp(self.target.shared_bytes // (depth * (2 * rows + columns * shape.products // 2)), 2, stages)
        axes = Axis("row", rows, 1), Axis("column", columns, 0), Axis("k", depth, 2)
        tma = form != LOADS and self.copies_blocks(shape)
        # The next kernel's workgroups would take whichever places are free, and some cores would get three for two.
        options = TritonOptions(decodes_pairs=True, by_warps=by_warps and self.hopper, launch_dependents=False)
        threads, parts = min(32 * warps, 2 * columns) * splits, Axis("part", splits, -2) if splits > 1 else None
        return ContractTile(None, *axes, threads, stages, tma=tma, options=options, parts=parts)
