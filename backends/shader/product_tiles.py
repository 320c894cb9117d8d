"""Tiles for products in WGSL and GLSL, from the device's limits."""

import dataclasses
from collections.abc import Mapping

from deg.backends.shader.lane_tiles import LEAST_STRAND, PACKED_RUN, LaneTiles, is_narrow
from deg.backends.shader.options import InFragments, InRegisters, ShaderOptions
from deg.backends.tiles import Rules, clamp, log2, power_of_two
from deg.backends.tuning import Numbers
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.facts import LARGEST_SIZE, power_of_two_in
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis
from deg.compiler.schedules.tiles import ContractShape, ContractTile, Strands
from deg.compiler.target import MatrixShape

_FEW_ROWS = 16

# By the most rows that each serves: (rows, columns, depth, threads).
_SMALL_TILES = {8: (8, 32, 32, 64), None: (64, 64, 16, 256)}
_LARGE_TILES = {8: (8, 16, 128, 64), 32: (16, 32, 64, 128), 256: (64, 64, 32, 256), None: (128, 128, 32, 256)}
_OTHER_TILES = ((32, 32, 32, 64), (32, 64, 32, 128), (64, 64, 32, 128), (128, 64, 16, 128), (128, 128, 16, 256))
_GROUP_TILES = {8: (8, 32, 128, 128), 32: (32, 64, 32, 128), 64: (64, 64, 32, 256), None: (128, 128, 32, 256)}

# With strands side by side: (rows, a thread's columns, threads along the columns, whether those are neighbours).
_STRANDED = {1: (1, 2, 4, 0), 4: (4, 4, 4, 0), 32: (8, 4, 4, 0)}
_NARROW_STRANDED = {1: _STRANDED[1], 4: _STRANDED[4], 64: _STRANDED[32]}
_PACKED_STRANDED = {1: (1, 2, 2, 1), 4: (4, 4, 4, 1), 32: (8, 4, 4, 1)}
_SMALL_STRANDED = {8: (4, 2, 4, 0)}
_STRAND_BYTES = 32  # of a run
_DIRECT_ROWS = 64

# (rows, columns, depth, subgroups down, subgroups across), for fragments of 16.
_MATRIX_TILES = {
    16: (16, 32, 256, 1, 2),
    256: (64, 64, 128, 2, 4),
    512: (128, 128, 64, 2, 4),
    None: (128, 128, 32, 2, 2),
}
_GROUP_MATRIX_TILES = {16: (16, 64, 256, 1, 4), 64: (64, 64, 128, 2, 4), None: _MATRIX_TILES[None]}
_OTHER_MATRIX_TILES = ((16, 16, 256, 1, 1), (16, 64, 256, 1, 4), (32, 64, 128, 2, 4), (128, 256, 32, 2, 4))


def in_registers(name: str, size: int) -> Axis:
    return Axis(name, size, 2, vector=size)


def beside(name: str, size: int, columns: Axis, threads: int, vector: int = 1) -> Axis:
    """The rows that go with these columns, over the threads that the columns leave."""
    return Axis(name, size, 0, threads // columns.threads, vector, log2(columns.threads))


def staged_bytes(outer: int, inner: int, element: int) -> int:
    """Of a matrix in workgroup memory, with its padding."""
    return outer * (inner * element + VECTOR_BYTES)


class ProductTiles(Rules):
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
        if shape.along_terms and (lanes := self.lanes(shape.dtype)):
            if shape.packed or not few:
                return lanes.contract(shape)
            if tile := lanes.for_few_rows(shape):
                return (tile,)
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
        return self.without_matrices(shape)

    def strands(self, shape: ContractShape) -> Strands | None:
        """Without them, a few rows would keep only a thread for each column busy."""
        run, depth = PACKED_RUN if shape.packed else _STRAND_BYTES // DTYPES[shape.dtype].size, shape.depth or 0
        most = 32 if shape.packed and not shape.grouped and is_narrow(shape, self.target) else 16
        count = min(most, power_of_two_in(depth // run), 1 << log2(max(depth // LEAST_STRAND, 1)))
        return Strands(count, run) if shape.along_terms and depth % run == 0 and count >= 4 else None

    def without_matrices(self, shape: ContractShape) -> tuple[ContractTile, ...]:
        fitting = [
            tile for tile in (*_LARGE_TILES.values(), *_SMALL_TILES.values(), *_OTHER_TILES) if tile[3] <= self.threads
        ]
        large = _GROUP_TILES if shape.grouped else _LARGE_TILES
        by_rule = large if self.large else _SMALL_TILES if self.threads == 256 else {None: _OTHER_TILES[0]}
        strands, few = self.strands(shape), self.side_by_side_tiles(shape)
        tiles = [self.side_by_side(shape, most, tile, strands) for most, tile in few.items() if strands]
        for most, tile in by_rule.items():
            if strands and most and most <= max(few):
                if tuned := self.choose(shape.key(most), (), fitting):  # only a tuning table asks for another here
                    tiles = [one for one in tiles if not one.run or (one.most_rows or 0) > most]
                    tiles.append(self.register_tile(shape, most, tuned, strands))
            elif shape.grouped and shape.packed and most == _DIRECT_ROWS:
                tiles.append(self.direct_tile(shape, _DIRECT_ROWS, strands))
            else:
                tiles.append(self.register_tile(shape, most, self.choose(shape.key(most), tile, fitting), strands))
        return tuple(sorted(tiles, key=lambda one: one.most_rows or LARGEST_SIZE))

    def side_by_side_tiles(self, shape: ContractShape) -> Mapping[int, Numbers]:
        if not self.large:
            return _SMALL_STRANDED
        if shape.packed:
            return _PACKED_STRANDED
        return _NARROW_STRANDED if is_narrow(shape, self.target) and not shape.grouped else _STRANDED

    def matrix_vector(self, shape: ContractShape, most: int | None, rows: int) -> ContractTile:
        if shape.packed:
            # Neighbouring threads take neighbouring columns, and so read the same activations.
            lanes = clamp(power_of_two((shape.depth or 2048) // (2 * PACKED_RUN)), 8, min(32, self.threads // 4))
            across = max(4 if rows > 2 else 1 if shape.packed_bits > 7 else 2, 32 // lanes)
            each = (4 if rows > 2 else 2) if self.large and shape.products == 1 else 1
            columns, terms = Axis("column", across * each, 1, across, each), Axis("k", lanes, 2, lanes, 1, log2(across))
            return ContractTile(
                most, Axis("row", rows, 0), columns, terms, across * lanes, run=PACKED_RUN, clamps_rows=True
            )
        run = VECTOR_BYTES // DTYPES[shape.dtype].size
        lanes = clamp(power_of_two((shape.depth or 2048) // (run * 8)), 16, min(self.threads, 128))
        each = 4 if self.large and shape.products == 1 else 2
        threads = max(lanes, 64)
        columns = Axis("column", threads // lanes * each, 1, threads // lanes, each, log2(lanes))
        return ContractTile(most, Axis("row", rows, 0), columns, Axis("k", lanes, 2, lanes), threads, run=run)

    def side_by_side(self, shape: ContractShape, most: int | None, numbers: Numbers, strands: Strands) -> ContractTile:
        rows, each, across, near = numbers
        count, each = strands.count, max(each // power_of_two(shape.products), 1)
        across = min(max(across, 32 // count), self.threads // count)
        columns = Axis("column", across * each, 1, across, each, 0 if near else log2(count))
        lanes = Axis("k", count, -1, count, 1, log2(across) if near else 0)
        return ContractTile(
            most, Axis("row", rows, 0), columns, lanes, across * count, run=strands.run, clamps_rows=True,
            options=ShaderOptions(rereads=True, hoists=shape.grouped), strands=dataclasses.replace(strands, axis=lanes),
        )  # fmt: skip

    def register_tile(
        self, shape: ContractShape, most: int | None, numbers: Numbers, strands: Strands | None = None
    ) -> ContractTile:
        rows, columns, depth, threads = numbers
        while shape.products * rows * columns // threads > 64 and columns > 32:
            columns //= 2
        across = max(min(columns // 4, 16), threads // rows)
        lanes = Axis("column", columns, 1, across, min(columns // across, 4))
        depth = clamp(power_of_two(shape.depth or depth), 8, depth)
        depth = min(depth, power_of_two_in(shape.depth // strands.count)) if strands and shape.depth else depth
        overlaps = self.large and across == 16 and min(rows * across // threads, lanes.vector) >= 4
        held = 2 * (rows + shape.products * columns) if overlaps else rows + columns
        while staged_bytes(held, depth, 4) > self.room and depth > 8:
            depth //= 2
        down = beside("row", rows, lanes, threads, 4 if overlaps else 1)
        if overlaps:
            # NVIDIA serves a 16-byte read in half the time if neighbours share it. This makes them, for both operands.
            down, lanes = (dataclasses.replace(axis, rotated=0) for axis in (down, lanes))
        dots = InRegisters(unrolled=self.large, rolled=self.software, overlapped=overlaps)
        return ContractTile(
            most, down, lanes, in_registers("k", depth), threads, clamps_rows=overlaps or shape.grouped,
            options=ShaderOptions(dots, rereads=overlaps, hoists=shape.grouped), strands=strands,
        )  # fmt: skip

    def direct_tile(self, shape: ContractShape, most: int, strands: Strands | None) -> ContractTile:
        """Each thread decodes columns of its own, for all the tile's rows."""
        each = 2 if shape.products == 1 else 1
        lanes = Axis("column", 64 * each, 1, 64, each)
        axes = beside("row", 16, lanes, 64), lanes, in_registers("k", PACKED_RUN)
        options = ShaderOptions(InRegisters(direct=True), rereads=True, hoists=True)
        return ContractTile(most, *axes, 64, options=options, clamps_rows=True, strands=strands)

    def matrix_tile(
        self, shape: ContractShape, most: int | None, matrix: MatrixShape, numbers: Numbers
    ) -> ContractTile:
        rows, columns, depth = (count * matrix.m // 16 for count in numbers[:3])
        down, across = numbers[3:]
        if shape.products > 1 and columns >= 2 * across * matrix.n:
            columns //= 2
        depth = clamp(power_of_two(shape.depth or depth), matrix.k, depth)
        while staged_bytes(rows + columns, depth, 2) + 2 * depth * VECTOR_BYTES > self.room:
            depth //= 2
        threads = down * across * self.target.subgroup
        vector = min(8, rows * columns // threads)
        lanes = Axis("column", columns, 1, columns // vector, vector)
        axes = beside("row", rows, lanes, threads), lanes, in_registers("k", depth)
        return ContractTile(
            most,
            *axes,
            threads,
            options=ShaderOptions(InFragments(matrix, down, across), hoists=shape.grouped),
            cooperative=True,
            clamps_rows=bool(shape.packed) or shape.grouped,
        )
