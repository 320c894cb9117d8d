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
_QUARTER_OF_A_CORE = 11 * 1024  # bytes; under Vulkan and WebGPU, the workgroups on an H100's core share 48 KB
_LEAST_SLICES = 14 * 1024  # bytes, beside queries that stay


def in_strips(known: LaneTiles, shape: AttendShape, subgroups: int) -> AttendTile:
    """For matrices of a known layout. Each subgroup has a strip of the rows."""
    depths = (known.along("d", clamp(power_of_two(depth or 64), 16, _WIDEST), 2) for depth in shape.depths)
    return AttendTile(
        known.down("query", subgroups * known.side, subgroups), known.along("key", _KEYS * known.side // 16, 1),
        tuple(depths), known.along("column", clamp(power_of_two(shape.width or 64), known.side, _WIDEST), 3),
        subgroups * known.subgroup, round_weights=True, options=ShaderOptions(InLanes(known.wide)),
    )  # fmt: skip


def _in_slices(
    shape: AttendShape, rows: int, lanes: int, threads: int, for_queries: int, dots: InRegisters, prefetch: bool = False
) -> AttendTile:
    """For a large GPU with no matrix units. The queries stay in workgroup memory if they fit in so many bytes."""
    width = clamp(power_of_two(shape.width or 64), 64, _WIDEST)
    depths = tuple(in_registers("d", clamp(power_of_two(depth or 64), 16, _WIDEST)) for depth in shape.depths)
    keys = Axis("key", _KEYS, 1, lanes, 4)
    columns = Axis("column", width, 3, lanes, min(width // lanes, 8 if dots.packed else 4))
    down = beside("query", rows, keys, threads, 4 if dots.transposed else 1)
    # NVIDIA serves a 16-byte read in half the time if neighbours share it. This makes them, for both operands.
    down, keys, columns = (dataclasses.replace(axis, rotated=0) for axis in (down, keys, columns))
    whole = all(depth and depth <= _WIDEST for depth in shape.depths)
    stays = whole and sum(staged_bytes(rows, axis.size, 4) for axis in depths) <= for_queries
    options = ShaderOptions(dots, prefetch=prefetch, together=prefetch)
    return AttendTile(down, keys, depths, columns, threads, stage_queries=stays, chains=1, options=options)


def _widest(shape: AttendShape) -> int:
    return max(sum(depth or 64 for depth in shape.depths), shape.width or 64)


class AttentionTiles(ProductTiles):
    def attend(self, shape: AttendShape) -> AttendTiles:
        at_once = 18 if self.large else 1
        if known := self.lanes(shape.dtype):
            many = in_strips(known, shape, 8)
            few = self.few_like(shape, many, known.wide.shape)
            return AttendTiles(1024, ((few.rows.size, few), (None, many)), many, at_once, spreads_rounds=self.large)
        if matrix := self.matrix(shape.dtype):
            keys, lanes, subgroup = 4 * matrix.n, matrix.n // 2, self.target.subgroup
            few = self.attend_tile(
                shape, max(matrix.m, 4 * subgroup // lanes), keys, lanes, 4 * subgroup, (matrix, 1, 4)
            )
            down, across = self.choose(shape.key("subgroups"), (2, 4), [(4, 2)])
            many = self.attend_tile(shape, 4 * matrix.m, keys, lanes, 8 * subgroup, (matrix, down, across))
            return AttendTiles(1024, ((few.rows.size, few), (None, many)), many, at_once)
        roomy = self.target.shared_bytes >= 32768
        keys = 64 if roomy and shape.dtype != "f32" else 32
        if self.large and keys == 64 and _widest(shape) > 64:
            return self.wide_heads(shape, at_once)
        lanes = keys // 4
        by_rule = (64, 256) if self.large and roomy else (16, min(16 * lanes, self.threads))
        others = [(rows, 128) for rows in (16, 32) if self.threads >= 128]
        rows, threads = self.choose(shape.key("rows"), by_rule, others)
        many = self.attend_tile(shape, rows, keys, lanes, threads)
        if not self.large:
            return AttendTiles(512, ((None, many),), many)
        return AttendTiles(
            512, ((8, self.attend_tile(shape, 64 // lanes, keys, lanes, 64)), (None, many)), many, at_once
        )

    def wide_heads(self, shape: AttendShape, at_once: int) -> AttendTiles:
        """With no matrix units. Many rows widen their operands once, as they stage them, and so need slices."""
        streaming = InRegisters(True, unrolled=True, rolled=self.software, widens_kept=True, room=_QUARTER_OF_A_CORE)
        few = _in_slices(shape, 4, 16, 64, _QUARTER_OF_A_CORE // 3, streaming)
        dots = InRegisters(transposed=True, rolled=self.software, room=self.room - 1024, step=4 if self.software else 8)
        longer, spare = dataclasses.replace(dots, step=dots.step if self.software else 16), self.room - _LEAST_SLICES
        some, many = _in_slices(shape, 64, 16, 256, spare, longer, True), _in_slices(shape, 128, 8, 256, spare, dots)
        serial = {128: many, 64: some}[self.choose(shape.key("serial"), (128,), [(64,)])[0]]
        return AttendTiles(512, ((8, few), (64, some), (None, many)), serial, at_once, parts_mixed_rows=True)

    def few_like(self, shape: AttendShape, many: AttendTile, matrix: MatrixShape) -> AttendTile:
        """One strip of rows with the same fold. Its subgroups share the keys, and so meet in workgroup memory."""
        keys, across = many.keys, many.keys.size // matrix.n
        tile = self.attend_tile(
            shape, matrix.m, keys.size, keys.threads, across * self.target.subgroup, (matrix, 1, across)
        )
        vector = max(2 // keys.vector, 1)  # a thread's weights must make whole words, one way or the other
        rows = dataclasses.replace(tile.rows, threads=min(tile.rows.threads, matrix.m // vector), vector=vector)
        together = self.large and _widest(shape) <= _WIDEST
        options = ShaderOptions(InFragments(matrix, 1, across, spare=2), self.large, together, rolled=together)
        return dataclasses.replace(tile, rows=rows, keys=keys, deferred_mass=False, options=options)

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
