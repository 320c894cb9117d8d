"""Tiles for Triton, by rule."""

from deg.backends.tiles import Rules, clamp, power_of_two
from deg.backends.tuning import Numbers
from deg.compiler.dtypes import DTYPES
from deg.compiler.facts import power_of_two_in
from deg.compiler.schedules.tiles import (
    AttendShape,
    AttendTile,
    AttendTiles,
    ContractShape,
    ContractTile,
    RowsShape,
    RowsTile,
    ScanShape,
    ScanTile,
)
from deg.compiler.tile import Axis

_LONGEST_ROW = 16384
_SPLIT = 1280  # on an H100, forks of a prefix of 8192 then leave room for their own keys in one wave
_ROW_COUNTS = (16, 32, 64, 128, 256, 512, 1024, 2048, None)

LOADS, WINDOWS, RESIDENT = range(3)
"""How a product gets its operands: by pointers, by Hopper's copy engine, or by that in workgroups that stay."""

# (rows, columns, depth, warps, stages, form), each with the share of the H100's peak rate that it reaches.
_MANY_ROWS = {
    (128, 256, 64, 8, 4, WINDOWS): 1.0,
    (128, 128, 64, 4, 6, WINDOWS): 0.92,
    (64, 128, 128, 4, 4, WINDOWS): 0.65,
    (64, 64, 128, 4, 6, WINDOWS): 0.45,
    (64, 32, 256, 4, 4, WINDOWS): 0.25,
}
# These wait on memory, so the first with enough workgroups is the best.
_FEW_ROWS = (
    (32, 64, 128, 4, 4, LOADS),
    (32, 32, 256, 4, 6, LOADS),
    (16, 64, 128, 4, 4, LOADS),
    (16, 32, 256, 4, 8, LOADS),
    (16, 16, 512, 2, 4, LOADS),
)
_ALSO_TRIED = (
    (128, 256, 64, 8, 3, RESIDENT),
    (128, 128, 64, 4, 5, RESIDENT),
    (256, 128, 64, 8, 4, WINDOWS),
    (128, 128, 64, 4, 3, WINDOWS),
    (128, 64, 64, 4, 4, WINDOWS),
    (64, 128, 64, 4, 3, LOADS),
)


class TritonTiles(Rules):
    @property
    def hopper(self) -> bool:
        """Only there have tiles of different sizes been seen to give the same bits."""
        return self.target.architecture == "sm_90"

    def rows(self, shape: RowsShape) -> RowsTile:
        width = shape.width or 2048
        if shape.urgent:
            lanes = min(power_of_two(width), 128)
            return RowsTile(Axis("row", 128 // lanes, 0), Axis("column", lanes, 3), 32)
        if shape.down:
            lanes = min(power_of_two(width), 64)
            return RowsTile(Axis("row", min(4096 // lanes, 512), 0), Axis("column", lanes, 3), 256)
        if shape.reduces:
            lanes = power_of_two(width) if width <= _LONGEST_ROW else 4096
            elements, warps = max(lanes, 2048), clamp(lanes // 512, 4, 16)
        else:
            lanes = power_of_two(width) if width <= 256 else clamp(power_of_two_in(width), 64, 256)
            elements, warps = 4096 if lanes == 256 else 1024, 4
        return RowsTile(Axis("row", clamp(elements // lanes, 1, 512), 0), Axis("column", lanes, 3), 32 * warps)

    def splits(self, shape: ContractShape) -> int:
        splits = 1
        if shape.typical_rows and shape.typical_rows <= 64 and shape.columns and shape.depth:
            # An operand that is computed stalls the pipeline, and only other workgroups can hide that.
            wanted = self.target.cores * (0.9 if shape.direct else 6)
            while splits < 16 and max(shape.columns // 32, 1) * splits < wanted and shape.depth % (splits * 1024) == 0:
                splits *= 2
        return splits

    def contract(self, shape: ContractShape) -> tuple[ContractTile, ...]:
        few = bool(shape.typical_rows and shape.typical_rows <= 64)
        if shape.dtype == "f32":
            small, large = (16, 32, 32, 2, 3, LOADS), (64, 64, 16, 4, 3, LOADS)
            return self.fit(shape, {32: small if few or self.hopper else large, None: small if few else large})
        tiles: dict[int | None, Numbers] = {}
        for most in _ROW_COUNTS:
            rows = most or 4096
            if not self.hopper:
                by_rule: Numbers = (16, 32, 128, 4, 3, LOADS) if few else (64, 128, 64, 4, 3, LOADS)
            elif shape.direct:
                by_rule = self.hopper_tile(shape, rows)
            else:
                # Triton orders the terms of a computed operand to suit the instruction, and small tiles use another.
                by_rule = self.hopper_tile(shape, min(rows, 32) if few else max(rows, 64))
            others = [
                tile for tile in (*_MANY_ROWS, *_FEW_ROWS, *_ALSO_TRIED) if min(rows // 4, 128) <= tile[0] <= rows
            ]
            tiles[most] = self.choose(shape.key(most), by_rule, others) if shape.direct else by_rule
        return self.fit(shape, tiles)

    def hopper_tile(self, shape: ContractShape, rows: int) -> Numbers:
        def groups(tile: Numbers) -> int:
            return rows // tile[0] * -(-(shape.columns or 4096) * shape.products // tile[1]) * shape.copies

        if rows >= 64:
            times = {
                tile: -(-groups(tile) // self.target.cores) * tile[0] * tile[1] / rate
                for tile, rate in _MANY_ROWS.items()
            }
            return min((tile for tile in times if tile[0] <= rows), key=times.__getitem__)
        usable = [tile for tile in _FEW_ROWS if tile[0] <= rows]
        return next((tile for tile in usable if groups(tile) >= self.target.cores * 0.7), usable[-1])

    def fit(self, shape: ContractShape, by_rows: dict[int | None, Numbers]) -> tuple[ContractTile, ...]:
        """Shrinks each tile to the problem and to shared memory, and drops one that the next repeats."""
        tiles, listed = [], list(by_rows.items())
        for (most, numbers), following in zip(listed, [*list(by_rows.values())[1:], None], strict=True):
            if numbers == following:
                continue
            rows, columns, depth, warps, stages, form = numbers
            columns = clamp(
                power_of_two(shape.columns or columns), 16, max(columns // power_of_two(shape.products), 16)
            )
            depth = clamp(power_of_two(shape.depth or depth), 16, depth if shape.direct else min(depth, 128))
            # Operands that are computed, such as dequantised weights, take room beside the pipeline's stages.
            room = max(self.target.shared_bytes, 49152) * (1 if shape.direct else 0.5) - 1024
            stage_bytes = (rows + columns) * shape.products * DTYPES[shape.dtype].size
            while depth > 16 and 2 * stage_bytes * depth > room:
                depth //= 2
            stages = stages if shape.direct else min(stages, 3)
            stages = clamp(int(room // (stage_bytes * depth)), 2, stages)
            aligned = shape.plain and shape.dtype != "f32" and (shape.depth or 1) % 8 == 0
            windows = self.hopper and aligned and self.splits(shape) == 1 and depth <= 256 and form != LOADS
            resident = self.target.cores if windows and form == RESIDENT else 0
            axes = Axis("row", rows, 0), Axis("column", columns, 1), Axis("k", depth, 2)
            options = {"flatten": True} if resident else {}
            tiles.append(ContractTile(most, *axes, 32 * warps, stages, 0, windows, resident, options))
        return tuple(tiles)

    def attend(self, shape: AttendShape) -> AttendTiles:
        half = shape.dtype != "f32"
        depths = [clamp(power_of_two(depth or 64), 16, 512 if half else 64) for depth in shape.depths]
        width, element = max(power_of_two(shape.width or 64), 16), DTYPES[shape.dtype].size
        room = max(self.target.shared_bytes, 49152) - 2048

        def fits(rows: int, columns: int, stages: int) -> bool:
            weights = 0 if self.hopper and half else rows * keys
            return (rows * sum(depths) + stages * keys * (sum(depths) + columns) + weights) * element <= room

        rows, keys = (64, 64) if half else (16, 32)
        while not fits(rows, min(width, 256), 2) and max(keys, rows, *depths) > 16:
            if keys > 16 or rows > 16:
                rows, keys = (rows, keys // 2) if keys > 16 else (rows // 2, keys)
            elif width > max(depths):
                width //= 2
            else:
                depths = [min(depth, max(depths) // 2) for depth in depths]

        def tile(rows: int, stages: int, widest: int = 128) -> AttendTile:
            columns = min(width, widest)
            while stages > 1 and not fits(rows, columns, stages):
                stages -= 1
            axes = Axis("query", rows, 0), Axis("key", keys, 1), tuple(Axis("d", depth, 2) for depth in depths)
            # A warp to every 16 rows keeps a row's sum within one warp, and so in one order.
            threads = 2 * rows if half else 128
            # Triton shares the stages out between reading an address and reading from it.
            stages = 2 * stages - 1 if shape.gathers and self.hopper else stages
            return AttendTile(*axes, Axis("column", columns, 3), threads, stages, round_weights=True)

        if not (self.hopper and half and rows == 64):
            return AttendTiles(_SPLIT, ((None, tile(rows, 2)),), tile(rows, 2), 4)
        serial = [(count, stages) for count in (128, 64) for stages in (3, 2, 4) if fits(count, min(width, 128), 2)]
        # The parallel form holds one total, not two, so it has the registers for wider values.
        (stages,) = self.choose(shape.key("parallel"), (3,), [(2,), (4,)])
        parallel = tile(64, stages, 256 if sum(depths) <= 256 else 128)
        return AttendTiles(_SPLIT, ((None, parallel),), tile(*self.choose(shape.key("serial"), serial[0], serial)), 12)

    def scan(self, shape: ScanShape) -> ScanTile:
        inner = power_of_two(shape.inner)
        columns = min(power_of_two(shape.columns or 32), clamp(4096 // inner, 2, 32))
        orders = (1, 0) if shape.inner_last else (0, 1)
        # One warp, so that a step has no barrier to wait at.
        return ScanTile(Axis("inner", inner, orders[0]), Axis("column", columns, orders[1]), 32)
