"""Tiles for WGSL and GLSL, from the device's limits."""

import dataclasses

from deg.backends.shader.lane_tiles import LaneTiles
from deg.backends.shader.options import InFragments, InRegisters, ShaderOptions
from deg.backends.tiles import Rules, clamp, log2, power_of_two
from deg.backends.tuning import Numbers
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
    ContractShape,
    ContractTile,
    RowsShape,
    RowsTile,
    ScanShape,
    ScanTile,
    SieveTile,
    SortTile,
)
from deg.compiler.target import MatrixShape

_MOST_RUNS = 8  # of a row, in one thread's registers
_FEW_ROWS = 16
_PACKED_RUN = 32  # values that a thread decodes together, which are whole words and most often share a scale

# By the most rows that each serves: (rows, columns, depth, threads).
_SMALL_TILES = {8: (8, 32, 32, 64), None: (64, 64, 16, 256)}
_LARGE_TILES = {8: (8, 16, 128, 64), 32: (16, 32, 64, 128), 256: (64, 64, 32, 256), None: (128, 128, 32, 256)}
_OTHER_TILES = ((32, 32, 32, 64), (32, 64, 32, 128), (64, 64, 32, 128), (128, 64, 16, 128), (128, 128, 16, 256))
_GROUP_TILES = {8: (8, 32, 128, 128), 32: (32, 64, 32, 128), 64: (64, 64, 32, 256), None: (128, 128, 32, 256)}

# (rows, columns, depth, subgroups down, subgroups across), for fragments of 16.
_MATRIX_TILES = {
    16: (16, 32, 256, 1, 2),
    256: (64, 64, 128, 2, 4),
    512: (128, 128, 64, 2, 4),
    None: (128, 128, 32, 2, 2),
}
_GROUP_MATRIX_TILES = {16: (16, 64, 256, 1, 4), 64: (64, 64, 128, 2, 4), None: _MATRIX_TILES[None]}
_OTHER_MATRIX_TILES = ((16, 16, 256, 1, 1), (16, 64, 256, 1, 4), (32, 64, 128, 2, 4), (128, 256, 32, 2, 4))


def _in_registers(name: str, size: int) -> Axis:
    return Axis(name, size, 2, vector=size)


def _beside(name: str, size: int, columns: Axis, threads: int, vector: int = 1) -> Axis:
    """The rows that go with these columns, over the threads that the columns leave."""
    return Axis(name, size, 0, threads // columns.threads, vector, log2(columns.threads))


def _staged_bytes(outer: int, inner: int, element: int) -> int:
    """Of a matrix in workgroup memory, with its padding."""
    return outer * (inner * element + VECTOR_BYTES)


class ShaderTiles(Rules):
    @property
    def threads(self) -> int:
        return min(self.target.max_threads, 256)

    @property
    def room(self) -> int:
        return self.target.shared_bytes - VECTOR_BYTES  # a browser needs a word for uniform control flow

    @property
    def large(self) -> bool:
        """Whether this GPU has the cores, and so most likely the registers, for large tiles."""
        return self.target.cores > 32 and self.threads == 256

    @property
    def software(self) -> bool:
        """Only Mesa's driver for CPUs limits loops. It takes far longer to unroll a product than to run it."""
        return bool(self.target.loop_limit)

    def matrix(self, dtype: str) -> MatrixShape | None:
        target = self.target
        usable = [one for one in target.matrices if one.dtype == dtype and one.m == one.n == one.k and one.m in (8, 16)]
        fits = target.shared_bytes >= 32768 and target.max_threads >= 8 * target.subgroup
        usable = [one for one in usable if fits and one.m <= target.subgroup <= 4 * one.m]
        return max(usable, key=lambda one: one.m, default=None)

    def lanes(self, dtype: str) -> LaneTiles | None:
        matrix = self.matrix(dtype)
        known = [
            one for one in self.target.fragments if one.shape.dtype == dtype and matrix and one.shape.m == matrix.m
        ]
        return LaneTiles(self, known) if any(one.shape == matrix for one in known) else None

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
        return RowsTile(_beside("row", threads // across * deep, lanes, threads), lanes, threads)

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

    def splits(self, shape: ContractShape) -> int:
        return 1

    def precomputes(self, shape: ContractShape) -> tuple[bool, int | None]:
        return False, None

    def reduced_columns(self, shape: ContractShape) -> int:
        return 128 if self.large else 64

    def reducing_tiles(self, shape: ContractShape) -> tuple[ContractTile, ...]:
        width = shape.reduced
        if matrix := self.matrix(shape.dtype):
            columns = width * 16 // matrix.m
            few = self.matrix_tile(shape, 32, matrix, (32, columns, 64, 1, 4))
            many = self.matrix_tile(shape, None, matrix, (128, columns, 32, 2, 2))
        else:
            few = self.register_tile(shape, 8, (8, width, 32, min(width, self.threads)))
            many = self.register_tile(shape, None, (width * self.threads // 256, width, width // 4, self.threads))
        assert len({(one.width, one.columns.threads, one.columns.vector) for one in (few, many)}) == 1, "one fold"
        return few, many

    def contract(self, shape: ContractShape) -> tuple[ContractTile, ...]:
        few = not shape.reduced and shape.typical_rows and shape.typical_rows <= _FEW_ROWS
        if shape.along_terms and (shape.packed or not few) and (lanes := self.lanes(shape.dtype)):
            return lanes.contract(shape)
        if shape.reduced:
            return self.reducing_tiles(shape)
        if few:
            counts = {1: 1, 2: 2, 4: 4, None: 8} if self.large else {1: 1, None: 4}
            return tuple(self.matrix_vector(shape, most, rows) for most, rows in counts.items())
        if matrix := self.matrix(shape.dtype):
            others = (*_MATRIX_TILES.values(), *_OTHER_MATRIX_TILES)
            # With two workgroups for each core, one can load while the other multiplies, and smaller ones do better.
            wide = (shape.columns or 0) * shape.copies * 512 >= 2 * self.target.cores * 128 * 128 and self.large
            tiles = _MATRIX_TILES | ({512: _MATRIX_TILES[None]} if wide else {})
            tiles = _GROUP_MATRIX_TILES if shape.grouped else tiles
            chosen = {most: self.choose(shape.key(most), tile, others) for most, tile in tiles.items()}
            return tuple(self.matrix_tile(shape, most, matrix, tile) for most, tile in chosen.items())
        fitting = [
            tile for tile in (*_LARGE_TILES.values(), *_SMALL_TILES.values(), *_OTHER_TILES) if tile[3] <= self.threads
        ]
        large = _GROUP_TILES if shape.grouped else _LARGE_TILES
        by_rule = large if self.large else _SMALL_TILES if self.threads == 256 else {None: _OTHER_TILES[0]}
        return tuple(
            self.register_tile(shape, most, self.choose(shape.key(most), tile, fitting))
            for most, tile in by_rule.items()
        )

    def matrix_vector(self, shape: ContractShape, most: int | None, rows: int) -> ContractTile:
        if shape.packed:
            # Neighbouring threads take neighbouring columns, and so read the same activations.
            lanes = clamp(power_of_two((shape.depth or 2048) // (2 * _PACKED_RUN)), 8, min(32, self.threads // 4))
            across = max(4 if rows > 2 else 1 if shape.packed_bits > 7 else 2, 32 // lanes)
            each = (4 if rows > 2 else 2) if self.large and shape.products == 1 else 1
            columns, terms = Axis("column", across * each, 1, across, each), Axis("k", lanes, 2, lanes, 1, log2(across))
            return ContractTile(
                most, Axis("row", rows, 0), columns, terms, across * lanes, run=_PACKED_RUN, clamps_rows=True
            )
        run = VECTOR_BYTES // DTYPES[shape.dtype].size
        lanes = clamp(power_of_two((shape.depth or 2048) // (run * 8)), 16, min(self.threads, 128))
        each = 4 if self.large and shape.products == 1 else 2
        threads = max(lanes, 64)
        columns = Axis("column", threads // lanes * each, 1, threads // lanes, each, log2(lanes))
        return ContractTile(most, Axis("row", rows, 0), columns, Axis("k", lanes, 2, lanes), threads, run=run)

    def register_tile(self, shape: ContractShape, most: int | None, numbers: Numbers) -> ContractTile:
        rows, columns, depth, threads = numbers
        while shape.products * rows * columns // threads > 64 and columns > 32:
            columns //= 2
        across = max(min(columns // 4, 16), threads // rows)
        lanes = Axis("column", columns, 1, across, min(columns // across, 4))
        depth = clamp(power_of_two(shape.depth or depth), 8, depth)
        while _staged_bytes(rows + columns, depth, 4) > self.room and depth > 8:
            depth //= 2
        transposed = self.large and across == 16 and depth >= 16 and rows * columns // threads >= 64
        down = _beside("row", rows, lanes, threads, 4 if transposed else 1)
        if self.large and across == 16 and rows * columns // threads >= 16:
            # NVIDIA serves a 16-byte read in half the time if neighbours share it. This makes them, for both operands.
            down, lanes = (dataclasses.replace(axis, rotated=0) for axis in (down, lanes))
        return ContractTile(
            most,
            down,
            lanes,
            _in_registers("k", depth),
            threads,
            options=ShaderOptions(InRegisters(False, transposed, self.large, self.software), hoists=shape.grouped),
            clamps_rows=shape.grouped,
        )

    def direct_tile(self, shape: ContractShape, most: int | None, numbers: Numbers) -> ContractTile:
        rows, columns, depth, threads, down = numbers
        lanes = Axis("column", columns, 1, threads // down, columns * down // threads)
        depth = clamp(power_of_two(shape.depth or depth), 8, depth // shape.products)
        options = ShaderOptions(InRegisters(direct=True), rereads=True, hoists=shape.grouped)
        axes = _beside("row", rows, lanes, threads), lanes, _in_registers("k", depth)
        return ContractTile(most, *axes, threads, options=options, clamps_rows=True)

    def matrix_tile(
        self, shape: ContractShape, most: int | None, matrix: MatrixShape, numbers: Numbers
    ) -> ContractTile:
        rows, columns, depth = (count * matrix.m // 16 for count in numbers[:3])
        down, across = numbers[3:]
        if shape.products > 1 and columns >= 2 * across * matrix.n:
            columns //= 2
        depth = clamp(power_of_two(shape.depth or depth), matrix.k, depth)
        while _staged_bytes(rows + columns, depth, 2) + 2 * depth * VECTOR_BYTES > self.room:
            depth //= 2
        threads = down * across * self.target.subgroup
        vector = min(8, rows * columns // threads)
        lanes = Axis("column", columns, 1, columns // vector, vector)
        axes = _beside("row", rows, lanes, threads), lanes, _in_registers("k", depth)
        return ContractTile(
            most,
            *axes,
            threads,
            options=ShaderOptions(InFragments(matrix, down, across), hoists=shape.grouped),
            cooperative=True,
            clamps_rows=bool(shape.packed) or shape.grouped,
        )

    def sort(self) -> SortTile:
        side = 1 << log2(self.threads) // 2
        lanes = Axis("column", side, 1, side)
        rows = _beside("row", side, lanes, side * side)
        return SortTile(rows, lanes, _in_registers("place", side), 8 if self.large else 2, side * side)

    def attend(self, shape: AttendShape) -> AttendTiles:
        at_once = 12 if self.large else 1
        if known := self.lanes(shape.dtype):
            return known.attend(shape, at_once)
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
            product = _staged_bytes(rows, keys, element if matrix else 4) + _staged_bytes(keys, columns, element)
            unloading = _staged_bytes(rows, max(keys, columns) + 4, 4) if matrix else 0
            return max(product, unloading, threads * VECTOR_BYTES)

        while weighing_bytes() > room and columns > least:
            columns //= 2
        queries, block = sum(_staged_bytes(rows, n, element) for n in depths), _staged_bytes(keys, max(depths), element)
        in_one_piece = all(whole and whole <= depth for whole, depth in zip(shape.depths, depths, strict=True))
        stays = in_one_piece and (max(queries, block) if matrix else queries + max(weighing_bytes(), block)) <= room
        while not stays and _staged_bytes(rows + keys, max(depths), element) > room:
            depths = [min(depth, max(depths) // 2) for depth in depths]
        key_axis = Axis("key", keys, 1, lanes, 4)
        column_axis = Axis("column", columns, 3, lanes, min(columns // lanes, 4 if matrix else 8))
        dots = InFragments(*matrix, spare=2) if matrix else InRegisters(True, False, self.large, self.software)
        return AttendTile(
            _beside("query", rows, key_axis, threads), key_axis, tuple(_in_registers("d", depth) for depth in depths),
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
        tall = self.room >= _staged_bytes(128 if shape.square else 104, 64, 4) and self.threads == 256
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
