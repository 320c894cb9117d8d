"""Tiles for Triton, by rule."""

from deg.backends.tiles import Rules, clamp, power_of_two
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
_ROW_COUNTS = (16, 32, 64, 128, 256, 512, 1024, 2048, None)

# (rows, columns, depth, warps, stages), the largest first.
_HOPPER_TILES = (
    (128, 256, 64, 8, 4), (128, 128, 64, 4, 6), (64, 128, 128, 4, 4), (64, 64, 128, 4, 6), (64, 32, 256, 4, 4),
    (32, 64, 128, 4, 4), (32, 32, 256, 4, 4), (16, 64, 128, 4, 4), (16, 32, 256, 4, 8), (16, 16, 512, 2, 4),
)  # fmt: skip


class TritonTiles(Rules):
    @property
    def hopper(self) -> bool:
        """Only there have tiles of different sizes been seen to give the same bits."""
        return self.target.architecture == "sm_90"

    def rows(self, shape: RowsShape) -> RowsTile:
        width = shape.width or 2048
        if shape.urgent:
            lanes = min(power_of_two(width), 128)
            rows, warps = self.tuned("rows.urgent", (1, 1))
            return RowsTile(Axis("row", 128 * rows // lanes, 0), Axis("column", lanes, 3), 32 * warps)
        if shape.reduces:
            lanes = power_of_two(width) if width <= _LONGEST_ROW else 4096
            elements, warps = self.tuned("rows.reduce", (max(lanes, 2048), clamp(lanes // 512, 4, 16)))
        else:
            lanes = power_of_two(width) if width <= 256 else clamp(power_of_two_in(width), 64, 256)
            lanes, elements, warps = self.tuned("rows.map", (lanes, 4096 if lanes == 256 else 1024, 4))
        return RowsTile(Axis("row", clamp(elements // lanes, 1, 512), 0), Axis("column", lanes, 3), 32 * warps)

    def splits(self, shape: ContractShape) -> int:
        splits = 1
        if shape.typical_rows and shape.typical_rows <= 64 and shape.columns and shape.depth:
            while shape.columns // 32 * splits < self.target.cores * 0.9 and shape.depth % (splits * 1024) == 0:
                splits *= 2
        return self.tuned("contract.splits", splits)

    def contract(self, shape: ContractShape) -> tuple[ContractTile, ...]:
        few = bool(shape.typical_rows and shape.typical_rows <= 64)
        if shape.dtype == "f32":
            tiles = {16: (16, 32, 32, 2, 3)} if self.hopper else {}
            return self.fit(shape, tiles | {None: (16, 32, 32, 2, 3) if few else (64, 64, 16, 4, 3)})
        if not self.hopper:
            return self.fit(shape, {None: (16, 32, 128, 4, 3) if few else (64, 128, 64, 4, 3)})
        return self.fit(shape, {rows: self.hopper_tile(shape, rows or 4096) for rows in _ROW_COUNTS})

    def hopper_tile(self, shape: ContractShape, rows: int) -> tuple[int, ...]:
        """The largest tile that still gives most multiprocessors work."""
        columns = (shape.columns or 4096) * shape.products * shape.copies
        usable = [tile for tile in _HOPPER_TILES if tile[0] <= rows]
        busy = [tile for tile in usable if rows // tile[0] * -(-columns // tile[1]) >= self.target.cores * 0.7]
        default = busy[0] if busy else usable[-1]
        return self.tuned(shape.key(rows), default)

    def fit(self, shape: ContractShape, by_rows: dict[int | None, tuple[int, ...]]) -> tuple[ContractTile, ...]:
        """Shrinks each tile to the problem and to shared memory, and drops one that the next repeats."""
        tiles, listed = [], list(by_rows.items())
        for (most, numbers), (_, following) in zip(listed, [*listed[1:], (None, None)], strict=True):
            if numbers == following:
                continue
            rows, columns, depth, warps, stages, *form = numbers
            columns = clamp(
                power_of_two(shape.columns or columns), 16, max(columns // power_of_two(shape.products), 16)
            )
            depth = clamp(power_of_two(shape.depth or depth), 16, depth if shape.plain else min(depth, 128))
            # Operands that are computed, such as dequantised weights, take room beside the pipeline's stages.
            room = max(self.target.shared_bytes, 49152) * (1 if shape.plain else 0.5) - 1024
            stage_bytes = (rows + columns) * shape.products * DTYPES[shape.dtype].size
            while depth > 16 and 2 * stage_bytes * depth > room:
                depth //= 2
            stages = clamp(int(room // (stage_bytes * depth)), 2, stages)
            aligned = shape.plain and shape.dtype != "f32" and (shape.depth or 1) % 8 == 0
            windows = self.hopper and aligned and depth <= 256 and bool(form[0] if form else rows >= 64)
            resident = self.target.cores if windows and form and form[0] == 2 else 0
            axes = Axis("row", rows, 0), Axis("column", columns, 1), Axis("k", depth, 2)
            options = {"flatten": True} if resident else {}
            tiles.append(ContractTile(most, *axes, 32 * warps, stages, 0, windows, resident, options))
        return tuple(tiles)

    def attend(self, shape: AttendShape) -> AttendTiles:
        depths = [clamp(power_of_two(depth or 64), 16, 512 if shape.dtype != "f32" else 64) for depth in shape.depths]
        columns = clamp(power_of_two(shape.width or 64), 16, 128)
        element = DTYPES[shape.dtype].size
        room = max(self.target.shared_bytes, 49152) - 2048

        def needs(rows: int, keys: int, stages: int) -> int:
            return (rows * sum(depths) + stages * keys * (sum(depths) + columns)) * element + rows * keys * element

        fast = self.hopper and shape.dtype != "f32"
        rows, keys = (64, self.tuned("attend.keys", 64)) if shape.dtype != "f32" else (16, 32)
        while needs(rows, keys, 2) > room and (keys > 16 or rows > 16):
            rows, keys = (rows, keys // 2) if keys > 16 else (rows // 2, keys)

        def tile(most: int | None, rows: int, stages: int) -> AttendTile:
            while stages > 1 and needs(rows, keys, stages) > room:
                stages -= 1
            axes = Axis("query", rows, 0), Axis("key", keys, 1), tuple(Axis("d", depth, 2) for depth in depths)
            # A warp to every 16 rows keeps a row's sum within one warp, and so in one order.
            threads = 2 * rows if shape.dtype != "f32" else 128
            return AttendTile(most, *axes, Axis("column", columns, 3), threads, stages, round_weights=True)

        split = self.tuned("attend.split", 1024)
        if not fast or rows < 64 or needs(128, keys, 2) > room:
            return AttendTiles(split, (tile(None, rows, 2),), tile(None, rows, 2), 4)
        parallel = self.tuned("attend.parallel", ((None, 64, 3),))
        return AttendTiles(
            split,
            tuple(tile(*one) for one in parallel),
            tile(None, *self.tuned("attend.serial", (128, 3))),
            self.tuned("attend.merge", 12),
        )

    def scan(self, shape: ScanShape) -> ScanTile:
        inner = power_of_two(shape.inner)
        columns = min(power_of_two(shape.columns or 32), clamp(4096 // inner, 2, 32))
        columns, warps, stages = self.tuned("scan", (columns, 1, 1))
        orders = (1, 0) if shape.inner_last else (0, 1)
        return ScanTile(Axis("inner", inner, orders[0]), Axis("column", columns, orders[1]), 32 * warps, stages)
