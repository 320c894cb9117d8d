"""Tiles for WGSL and GLSL, from the device's limits. Those of products are in `product_tiles.py`."""

import dataclasses

from deg.backends.shader.options import InFragments, InRegisters, ShaderOptions
from deg.backends.shader.product_tiles import ProductTiles, beside, in_registers, staged_bytes
from deg.backends.tiles import clamp, log2, power_of_two
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.facts import power_of_two_in
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis
from deg.compiler.schedules.tiles import (
    AttendShape,
    AttendTile,
    AttendTiles,
    CarryShape,
    CarryTile,
    RowsShape,
    RowsTile,
    ScanShape,
    ScanTile,
    SieveTile,
    SortTile,
)
from deg.compiler.target import MatrixShape

_MOST_RUNS = 8  # of a row, in one thread's registers


class ShaderTiles(ProductTiles):
    def rows(self, shape: RowsShape) -> RowsTile:
        width = shape.width or 2048
        vector = min(4 if shape.latency_bound else VECTOR_BYTES // shape.element_bytes, 8, power_of_two_in(width))
        runs = -(-width // vector)
        across, each = self.row_spread(runs) if shape.reduces else (min(power_of_two(runs), 8 if shape.down else 32), 1)
        lanes = Axis("column", across * each * vector, 3, across, vector)
        threads = self.threads if shape.down else max(across, min(self.threads, 128))
        # Several rows a thread keep more loads in flight, and share the loads of what is the same for every row.
        deep = (
            (4 if width >= 1024 else 2) if self.large and each == 1 and across <= 32 and not shape.latency_bound else 1
        )
        return RowsTile(beside("row", threads // across * deep, lanes, threads), lanes, threads)

    def row_spread(self, runs: int) -> tuple[int, int]:
        """The threads that share a row of this many vectors, and how many each holds."""
        if runs > self.threads * _MOST_RUNS:
            return self.threads, 2
        most = min(self.threads, power_of_two(runs))
        for across in (most, most // 2, most // 4):
            if across >= 8 and (each := -(-runs // across)) <= 5 and across * each <= runs * 1.1:
                return across, each
        return most, -(-runs // most)

    def sieve(self, block: int) -> SieveTile:
        slots, depth, layers, threads = (16, 4, 8, 256) if self.large else (8, 2, 4, 128)
        threads, within = min(threads, self.threads), Axis("within", block // 2, 2, block // 4, 2)
        down = Axis("slot", slots, 1, threads // within.threads, shift=log2(within.threads))
        return SieveTile(down, within, Axis("term", threads, 3, threads), threads, depth, layers)

    def sort(self) -> SortTile:
        side = 1 << log2(self.threads) // 2
        lanes = Axis("column", side, 1, side)
        rows = beside("row", side, lanes, side * side)
        return SortTile(rows, lanes, in_registers("place", side), 8 if self.large else 2, side * side)

    def attend(self, shape: AttendShape) -> AttendTiles:
        at_once = 12 if self.large else 1
        if known := self.lanes(shape.dtype):
            many = known.attend(shape, 8)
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

    def scan(self, shape: ScanShape) -> tuple[ScanTile, ...]:
        inner = power_of_two(shape.inner)
        lanes = max(inner // (16 if inner >= 64 else 8), 1)
        each = min(4 if inner > 16 and self.large else 2, power_of_two(shape.columns or 4))
        threads = max(lanes, 32)
        orders = (1, 0) if shape.inner_last else (0, 1)
        columns = Axis("column", threads // lanes * each, orders[1], threads // lanes, each, log2(lanes))
        return (ScanTile(Axis("inner", inner, orders[0], lanes, min(inner // lanes, 8)), columns, threads),)

    def carry(self, shape: CarryShape) -> CarryTile:
        """A row's columns are on eight neighbouring threads, in runs of four."""
        matrix = self.matrix(shape.dtype)
        tall = self.room >= staged_bytes(128 if shape.square else 104, 64, 4) and self.threads == 256
        threads = 8 * self.target.subgroup if matrix else self.threads if tall else min(self.threads, 128)
        columns = Axis("column", 32, 4, 8, 4)
        tokens, inner = (
            Axis(name, 4 * matrix.m if matrix else 64 if tall and side > 32 else 32, order, threads // 8, 1, 3)
            for order, (name, side) in enumerate([("token", shape.tokens), ("inner", shape.inner)])
        )
        across = {axis: Axis(axis.name, axis.size, axis.order + 2, 8, 4) for axis in (tokens, inner)}
        dots = InFragments(matrix, 4, 2) if matrix else InRegisters(unrolled=self.large, rolled=not self.large)
        options = ShaderOptions(dots, prefetch=self.large)
        return CarryTile(tokens, inner, across, columns, threads, 1, options, bool(matrix))
