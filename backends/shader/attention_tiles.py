"""Tiles for attention in WGSL and GLSL, from the device's limits."""

import dataclasses

from deg.backends.shader.lane_tiles import LaneTiles
from deg.backends.shader.options import InFragments, InLanes, InRegisters, ShaderOptions
from deg.backends.shader.product_tiles import ProductTiles, beside, in_registers, staged_bytes
from deg.backends.tiles import clamp, power_of_two
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis
from deg.compiler.schedules.tiles import AttendShape, AttendTile, AttendTiles
from deg.compiler.target import MatrixShape

_WIDEST = 128  # of a head, in one piece
_KEYS = 64  # of attention, for fragments of 16


def in_strips(known: LaneTiles, shape: AttendShape, subgroups: int) -> AttendTile:
    """For matrices of a known layout. Each subgroup has a strip of the rows."""
    depths = (known.along("d", clamp(power_of_two(depth or 64), 16, _WIDEST), 2) for depth in shape.depths)
    return AttendTile(
        known.down("query", subgroups * known.side, subgroups), known.along("key", _KEYS * known.side // 16, 1),
        tuple(depths), known.along("column", clamp(power_of_two(shape.width or 64), known.side, _WIDEST), 3),
        subgroups * known.subgroup, round_weights=True, options=ShaderOptions(InLanes(known.wide)),
    )  # fmt: skip


class AttentionTiles(ProductTiles):
    def attend(self, shape: AttendShape) -> AttendTiles:
        at_once = 12 if self.large else 1
        if known := self.lanes(shape.dtype):
            many = in_strips(known, shape, 8)
            few = self.few_like(shape, many, known.wide.shape)
            return AttendTiles(1024, ((few.rows.size, few), (None, many)), many, at_once)
        if matrix := self.matrix(shape.dtype):
            keys, lanes, subgroup = 4 * matrix.n, matrix.n // 2, self.target.subgroup
            few = self.attend_tile(
                shape, max(matrix.m, 4 * subgroup // lanes), keys, lanes, 4 * subgroup, (matrix, 1, 4)
            )
            down, across = self.choose(shape.key("subgroups"), (2, 4), [(4, 2)])
            many = self.attend_tile(shape, 4 * matrix.m, keys, lanes, 8 * subgroup, (matrix, down, across))
            return AttendTiles(1024, ((few.rows.size, few), (None, many)), many, at_once)
        keys = 64 if self.target.shared_bytes >= 32768 and shape.dtype != "f32" else 32
        lanes = keys // 4
        by_rule = (64, 256) if self.large and self.target.shared_bytes >= 32768 else (16, min(16 * lanes, self.threads))
        others = [(rows, 128) for rows in (16, 32) if self.threads >= 128]
        rows, threads = self.choose(shape.key("rows"), by_rule, others)
        many = self.attend_tile(shape, rows, keys, lanes, threads)
        if not self.large:
            return AttendTiles(512, ((None, many),), many)
        return AttendTiles(
            512, ((8, self.attend_tile(shape, 64 // lanes, keys, lanes, 64)), (None, many)), many, at_once
        )

    def few_like(self, shape: AttendShape, many: AttendTile, matrix: MatrixShape) -> AttendTile:
        """One strip of rows with the same fold. Its subgroups share the keys, and so meet in workgroup memory."""
        keys, across = many.keys, many.keys.size // matrix.n
        tile = self.attend_tile(
            shape, matrix.m, keys.size, keys.threads, across * self.target.subgroup, (matrix, 1, across)
        )
        vector = max(2 // keys.vector, 1)  # a thread's weights must make whole words, one way or the other
        rows = dataclasses.replace(tile.rows, threads=min(tile.rows.threads, matrix.m // vector), vector=vector)
        return dataclasses.replace(tile, rows=rows, keys=keys, deferred_mass=False)

    def attend_tile(
        self, shape: AttendShape, rows: int, keys: int, lanes: int, threads: int,
        matrix: tuple[MatrixShape, int, int] | None = None,
    ) -> AttendTile:  # fmt: skip
        """`keys` and `lanes` fix the order of the sums. The rest is cut down until it fits in workgroup memory."""
        element, room = DTYPES[shape.dtype].size, self.room - 4 * rows
        least = max(2 * lanes, matrix[0].n * matrix[2] if matrix else 0)
        columns = clamp(power_of_two(shape.width or 64), least, 128)
        depths = [clamp(power_of_two(depth or 64), 16, 128) for depth in shape.depths]

        def weighing_bytes() -> int:
            product = staged_bytes(rows, keys, element if matrix else 4) + staged_bytes(keys, columns, element)
            unloading = staged_bytes(rows, max(keys, columns) + 4, 4) if matrix else 0
            return max(product, unloading, threads * VECTOR_BYTES)

        while weighing_bytes() > room and columns > least:
            columns //= 2
        queries, block = sum(staged_bytes(rows, n, element) for n in depths), staged_bytes(keys, max(depths), element)
        in_one_piece = all(whole and whole <= depth for whole, depth in zip(shape.depths, depths, strict=True))
        stays = in_one_piece and (max(queries, block) if matrix else queries + max(weighing_bytes(), block)) <= room
        while not stays and staged_bytes(rows + keys, max(depths), element) > room:
            depths = [min(depth, max(depths) // 2) for depth in depths]
        key_axis = Axis("key", keys, 1, lanes, 4)
        column_axis = Axis("column", columns, 3, lanes, min(columns // lanes, 4 if matrix else 8))
        dots = InFragments(*matrix, spare=2) if matrix else InRegisters(True, False, self.large, self.software)
        return AttendTile(
            beside("query", rows, key_axis, threads), key_axis, tuple(in_registers("d", depth) for depth in depths),
            column_axis, threads, round_weights=bool(matrix), stage_queries=stays, deferred_mass=True,
            options=ShaderOptions(dots, prefetch=self.large),
        )  # fmt: skip
