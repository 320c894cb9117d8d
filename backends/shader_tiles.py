"""Tiles for WGSL and GLSL, from the device's limits."""

import dataclasses

from deg.backends.tiles import Rules, clamp, log2, power_of_two
from deg.compiler.dtypes import DTYPES
from deg.compiler.facts import power_of_two_in
from deg.compiler.ir import VECTOR_BYTES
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
from deg.compiler.target import MatrixShape
from deg.compiler.tile import Axis

_MOST_RUNS = 8  # of a row, in one thread's registers
_FEW_ROWS = 16


def _in_registers(name: str, size: int) -> Axis:
    return Axis(name, size, 2, vector=size)


def _grid(name: str, rows: int, columns: Axis, threads: int) -> Axis:
    """The rows that go with these columns, over the threads that the columns leave."""
    return Axis(name, rows, 0, threads // columns.threads, 1, log2(columns.threads))


class ShaderTiles(Rules):
    @property
    def threads(self) -> int:
        return min(self.target.max_threads, 256)

    @property
    def roomy(self) -> bool:
        """Whether this is a GPU known to have the registers and the cores for large tiles."""
        return self.target.cores > 32

    def matrix(self, dtype: str) -> MatrixShape | None:
        usable = [
            one
            for one in self.target.matrices
            if one.dtype == dtype and min(one.m, one.n, one.k) >= 8 and max(one.m, one.n, one.k) <= 16
        ]
        fits = self.target.shared_bytes >= 32768 and self.target.max_threads >= 8 * self.target.subgroup >= 64
        return max(usable, key=lambda one: one.m * one.n * one.k) if usable and fits else None

    def rows(self, shape: RowsShape) -> RowsTile:
        width = shape.width or 2048
        vector = 4 if shape.urgent else min(VECTOR_BYTES // shape.element_bytes, 8)
        vector = min(vector, power_of_two_in(width))
        runs = -(-width // vector)
        if not shape.reduces:
            across, each = min(power_of_two(runs), 32), 1
        elif runs > self.threads * _MOST_RUNS:
            across, each = self.threads, 2
        else:
            # The fewest idle registers, and then the most threads.
            counts = [count for count in (1, 2, 4, 8, 16, 32, 64, 128, 256) if count <= self.threads]
            counts = [count for count in counts if -(-runs // count) <= 5 and count >= min(runs, 8)] or [self.threads]
            across = min(
                counts, key=lambda count: (-(-runs // count) * count > runs * 1.1, -min(count, power_of_two(runs)))
            )
            across = min(across, power_of_two(runs))
            each = -(-runs // across)
        lanes = Axis("column", across * each * vector, 3, across, vector)
        threads = max(across, min(self.threads, 128))
        deep = 2 if self.roomy and each == 1 and not shape.urgent and across <= 32 else 1
        deep = self.tuned("rows.deep", 4 if deep == 2 and width >= 1024 else deep)
        return RowsTile(_grid("row", threads // across * deep, lanes, threads), lanes, threads)

    def splits(self, shape: ContractShape) -> int:
        return 1

    def contract(self, shape: ContractShape) -> tuple[ContractTile, ...]:
        if shape.typical_rows and shape.typical_rows <= _FEW_ROWS:
            counts = (1, 2, 4, None) if self.roomy else (1, None)
            return tuple(self.matrix_vector(shape, most, most or (8 if self.roomy else 4)) for most in counts)
        if matrix := self.matrix(shape.dtype):
            return self.cooperative(shape, matrix)
        if self.threads < 256:
            return (self.register_tile(shape, None, 32, 32, 16, 64),)
        if not self.roomy:
            return self.register_tile(shape, 8, 8, 32, 32, 64), self.register_tile(shape, None, 64, 64, 16, 256)
        sizes = {
            8: (8, 16, 128, 64),
            32: (16, 32, 64, 128),
            128: (64, 64, 32, 256),
            512: (128, 128, 32, 256),
            None: (128, 128, 32, 256),
        }
        if (shape.columns or 4096) < 2048:
            sizes[512] = sizes[128]
        return tuple(
            self.register_tile(shape, most, *self.tuned(shape.key(most).replace("1 x 1 x ", ""), one))
            for most, one in sizes.items()
        )

    def matrix_vector(self, shape: ContractShape, most: int | None, rows: int) -> ContractTile:
        run = 8 if shape.dtype != "f32" else 4
        lanes, columns = self.tuned(
            "contract.lanes", (clamp(power_of_two((shape.depth or 2048) // (run * 8)), 16, 128), 4)
        )
        lanes, each = min(lanes, self.threads), max(columns // shape.products, 2) if self.roomy else 2
        threads = max(lanes, 64)
        down = threads // lanes
        axes = Axis("row", rows, 0), Axis("column", down * each, 1, down, each, log2(lanes)), Axis("k", lanes, 2, lanes)
        return ContractTile(most, *axes, threads, run=run)

    def register_tile(
        self,
        shape: ContractShape,
        most: int | None,
        rows: int,
        columns: int,
        depth: int,
        threads: int,
        packed: bool = False,
    ) -> ContractTile:
        columns = columns // 2 if shape.products > 1 and rows * columns // threads > 16 else columns
        across = max(min(columns // 4, 16), threads // rows)
        lanes = Axis("column", columns, 1, across, min(columns // across, 4))
        depth = clamp(power_of_two(shape.depth or depth), 8, depth)
        element = DTYPES[shape.dtype].size if packed else 4
        while (rows + columns) * (depth * element + VECTOR_BYTES) > self.target.shared_bytes - 16 and depth > 8:
            depth //= 2
        large = rows * columns // threads >= 16 and across == 16 and self.roomy
        turned = large and depth >= 16 and rows * columns // threads >= 64
        down = _grid("row", rows, lanes, threads)
        axes = dataclasses.replace(down, vector=4) if turned else down, lanes, _in_registers("k", depth)
        return ContractTile(
            most,
            *axes,
            threads,
            options={
                "packed": packed,
                "turned": turned,
                "paired": large,
            },
        )

    def cooperative(self, shape: ContractShape, matrix: MatrixShape) -> tuple[ContractTile, ...]:
        # (rows, columns, depth, subgroups down, subgroups across), in fragments of 16.
        sizes = {
            16: (16, 32, 256, 1, 2),
            128: (64, 64, 128, 2, 4),
            512: (128, 128, 64, 2, 4),
            None: (128, 128, 32, 2, 2),
        }
        tiles = []
        for most, one in sizes.items():
            rows, columns, depth, down, across = self.tuned(shape.key(most).replace("1 x 1 x ", ""), one)
            if shape.products > 1 and columns >= 32 * across:
                columns //= 2
            rows, columns = rows * matrix.m // 16, columns * matrix.n // 16
            depth = clamp(power_of_two(shape.depth or depth), matrix.k, depth * matrix.k // 16)
            while (rows + columns + depth // 2) * VECTOR_BYTES + (
                rows + columns
            ) * depth * 2 > self.target.shared_bytes:
                depth //= 2
            threads = down * across * self.target.subgroup
            vector = min(8, rows * columns // threads)
            lanes = Axis("column", columns, 1, columns // vector, vector)
            axes = _grid("row", rows, lanes, threads), lanes, _in_registers("k", depth)
            tiles.append(
                ContractTile(
                    most,
                    *axes,
                    threads,
                    options={
                        "matrix": (matrix, down, across),
                    },
                )
            )
        return tuple(tiles)

    def attend(self, shape: AttendShape) -> AttendTiles:
        split = self.tuned("attend.split", 1024)
        if matrix := self.matrix(shape.dtype):
            keys, lanes = self.tuned("attend.fold", (4 * matrix.n, matrix.n // 2))
            small, large = (
                self.attend_tile(
                    shape,
                    most,
                    rows * matrix.m,
                    keys,
                    lanes,
                    down * across * self.target.subgroup,
                    (matrix, down, across),
                )
                for most, (rows, down, across) in (
                    (matrix.m, self.tuned("attend.small", (1, 1, 4))),
                    (None, self.tuned("attend.matrix", (4, 2, 4))),
                )
            )
            return AttendTiles(split, (small, large), large, 12 if self.roomy else 1)
        split = 512
        keys = 64 if self.target.shared_bytes >= 32768 and shape.dtype != "f32" else 32
        keys = self.tuned("attend.keys", keys)
        lanes = keys // 4
        if not self.roomy:
            only = self.attend_tile(shape, None, 16, keys, lanes, min(16 * lanes, self.threads))
            return AttendTiles(split, (only,), only)
        small = self.attend_tile(shape, 8, max(4, 64 // lanes), keys, lanes, 64)
        rows, threads = self.tuned("attend.serial", (64, 256))
        large = self.attend_tile(shape, None, rows, keys, lanes, min(threads, self.threads))
        return AttendTiles(split, (small, large), large, 12 if self.roomy else 1)

    def attend_tile(
        self, shape: AttendShape, most: int | None, rows: int, keys: int, lanes: int, threads: int,
        matrix: tuple[MatrixShape, int, int] | None = None,
    ) -> AttendTile:  # fmt: skip
        """`keys` and `lanes` fix the order of the sums. The rest is cut down until it fits in workgroup memory."""
        element, room = DTYPES[shape.dtype].size, self.target.shared_bytes - 16 - 4 * rows
        least = max(lanes * 2, 16, matrix[0].n * matrix[2] if matrix else 0)
        columns = clamp(power_of_two(shape.width or 64), least, 128)
        depths = [clamp(power_of_two(depth or 64), 16, 128) for depth in shape.depths]

        def matrix_bytes(outer: int, inner: int, size: int = element) -> int:
            return outer * (inner * size + VECTOR_BYTES)

        def held() -> int:
            return sum(matrix_bytes(rows, depth) for depth in depths)

        def weighing() -> int:
            scores = matrix_bytes(rows, keys, element if matrix else 4) + matrix_bytes(keys, columns)
            return max(
                scores,
                threads * VECTOR_BYTES,
                matrix_bytes(rows, max(keys, columns), 4) + rows * VECTOR_BYTES if matrix else 0,
            )

        while weighing() > room and columns > least:
            columns //= 2
        keys_bytes = matrix_bytes(keys, max(depths))
        stays = (max(held(), keys_bytes) if matrix else held() + max(weighing(), keys_bytes)) <= room
        # Queries stay only if a product is taken in one piece.
        stays &= all((whole or 0) in range(1, depth + 1) for whole, depth in zip(shape.depths, depths, strict=True))
        while not stays and matrix_bytes(rows + keys, max(depths)) > room:
            depths = [min(depth, max(depths) // 2) for depth in depths]
        key_axis = Axis("key", keys, 1, lanes, self.tuned("kv", 4))
        column_axis = Axis("column", columns, 3, lanes, min(columns // lanes, self.tuned("cv", 4) if matrix else 8))
        options = {"matrix": matrix} if matrix else {"packed": True}
        options["spare"] = self.tuned("attend.spare", 2)
        options["prefetch"] = self.tuned("attend.prefetch", self.roomy)
        axes = _grid("query", rows, key_axis, threads), key_axis, tuple(_in_registers("d", depth) for depth in depths)
        return AttendTile(most, *axes, column_axis, threads, 1, bool(matrix), stays, self.tuned("late", True), options)

    def scan(self, shape: ScanShape) -> ScanTile:
        inner = power_of_two(shape.inner)
        lanes = clamp(inner // 16, 1, self.threads) if inner >= 64 else max(inner // 8, 1)
        each = min(4 if inner > 16 and self.roomy else 2, power_of_two(shape.columns or 4))
        lanes, each, threads = self.tuned("scan", (lanes, each, max(lanes, 32)))
        across = threads // lanes
        orders = (1, 0) if shape.inner_last else (0, 1)
        inner_axis = Axis("inner", inner, orders[0], lanes, min(inner // lanes, 8))
        return ScanTile(inner_axis, Axis("column", across * each, orders[1], across, each, log2(lanes)), threads)
