"""Tiles for WGSL and GLSL, from the device's limits. Products and attention have files of their own."""

from deg.backends.shader.attention_tiles import AttentionTiles
from deg.backends.shader.options import InFragments, InRegisters, ShaderOptions
from deg.backends.shader.product_tiles import beside, in_registers, staged_bytes
from deg.backends.tiles import log2, power_of_two
from deg.compiler.ir.facts import power_of_two_in
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.ir.tile import Axis
from deg.compiler.schedules.tiles import (
    CarryShape,
    CarryTile,
    RowsShape,
    RowsTile,
    ScanShape,
    ScanTile,
    SieveTile,
    SortTile,
)

_MOST_RUNS = 8  # of a row, in one thread's registers


class ShaderTiles(AttentionTiles):
    def rows(self, shape: RowsShape) -> RowsTile:
        width = shape.width or 2048
        vector = min(4 if shape.latency_bound else VECTOR_BYTES // shape.element_bytes, 8, power_of_two_in(width))
        if shape.few and self.large:
            vector = min(vector, 2)
        if shape.latency_bound and shape.reduces:
            width, vector = min(width, 128), 1  # the shortest code, which is the quickest to run once
        runs = -(-width // vector)
        across, each = self.row_spread(runs) if shape.reduces else (min(power_of_two(runs), 8 if shape.down else 32), 1)
        across = min(power_of_two(runs), 64) if shape.few and self.large else across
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
