"""Tiles for Triton, by rule."""

import dataclasses

from deg.backends.tiles import clamp, power_of_two
from deg.backends.triton.options import TritonOptions
from deg.backends.triton.product_tiles import ProductTiles
from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.facts import power_of_two_in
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

_LONGEST_ROW = 16384
_SPLIT = 1024
SLACK = 6  # rounding a large score's limit can double it, and f16 still holds such a weight
_ALONE = TritonOptions(launch_dependents=False)  # attention is slower with the next kernel's workgroups beside its own


class TritonTiles(ProductTiles):
    def rows(self, shape: RowsShape) -> RowsTile:
        tile = self.rows_in_any_order(shape)
        # The order of `tl.sum` follows the layout, and so the alignment of whatever else a kernel accesses.
        return dataclasses.replace(tile, chains=tile.rows.size) if shape.has_twins else tile

    def rows_in_any_order(self, shape: RowsShape) -> RowsTile:
        width = shape.width or 2048
        if shape.latency_bound and not shape.reduces:
            lanes = min(power_of_two(width), 128)
            return RowsTile(Axis("row", 128 // lanes, 0), Axis("column", lanes, 3), 32)
        if shape.down and shape.reads_scratch and not shape.width:  # the lanes are a batch, which is often small
            return RowsTile(Axis("row", 128, 0), Axis("column", 8, 3), 256)
        if shape.down:
            lanes = min(power_of_two(width), 64)
            return RowsTile(Axis("row", min(4096 // lanes, 512), 0), Axis("column", lanes, 3), 256)
        if shape.reduces:
            lanes = power_of_two(width) if width <= _LONGEST_ROW else 4096
            elements, warps = max(lanes, 2048), clamp(lanes // 512, 4 if shape.width else 8, 16)
        else:
            lanes = power_of_two(width) if width <= 256 else clamp(power_of_two_in(width), 64, 256)
            elements, warps = (2048 if self.few_registers else 4096) if lanes == 256 else 1024, 4
        return RowsTile(Axis("row", clamp(elements // lanes, 1, 512), 0), Axis("column", lanes, 3), 32 * warps)

    def sort(self) -> SortTile:
        # Triton lays a scattered store out along its first axis, so the keys are read along that too.
        return SortTile(Axis("row", 16, 2), Axis("column", 32, 1), Axis("place", 32, 0), 8, 512)

    def sieve(self, block: int) -> SieveTile:
        """With one element a thread, every value has the same layout, and a slot is a warp."""
        # Triton's time to compile grows steeply with the loads: at a depth of 7 and 16 layers it is half a minute.
        slots, depth, layers = (16, 2, 5) if self.target.architecture.startswith("sm_") else (8, 1, 4)
        axes = Axis("slot", slots, 2), Axis("within", block // 2, 1), Axis("term", 256, 3)
        return SieveTile(*axes, 32 * slots, depth, layers)

    def attend(self, shape: AttendShape) -> AttendTiles:
        if self.few_registers:
            return self.attend_in_few_registers(shape)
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

        varies = self.hopper and half and rows == 64

        def tile(rows: int, stages: int, widest: int = 128) -> AttendTile:
            columns = min(width, widest)
            while columns > 128 and not fits(rows, columns, 2):
                columns //= 2
            while stages > 1 and not fits(rows, columns, stages):
                stages -= 1
            axes = Axis("query", rows, 0), Axis("key", keys, 1), tuple(Axis("d", depth, 2) for depth in depths)
            # Triton shares the stages out between reading an address and reading from it.
            stages = 2 * stages - 1 if shape.gathers and self.hopper else stages
            if not varies:
                # A warp to every 16 rows keeps a row's sum within one warp, and so in one order.
                return AttendTile(
                    *axes, Axis("column", columns, 3), 2 * rows if half else 128, stages, True, options=_ALONE
                )
            threads = 256 if rows > 64 and max(sum(depths), columns) > 64 else 128
            registers = 255 if rows < 64 and shape.gathers and columns >= 128 else None
            # Few rows gain 1% from roles, and lose 20% on pages.
            roles = width <= 128 and (rows >= 64 or (not shape.gathers and columns == 128))
            options = dataclasses.replace(_ALONE, has_roles=roles, most_registers=registers)
            tile = AttendTile(*axes, Axis("column", columns, 3), threads, stages, True, chains=1, options=options)
            scarce = rows >= 64 or (shape.gathers and columns == 128)
            return dataclasses.replace(tile, scarce_registers=scarce, slack=SLACK)

        if not varies:
            return AttendTiles(_SPLIT, ((None, tile(rows, 2)),), tile(rows, 2), 4, _ALONE)
        offered = [(count, stages) for count in (128, 64) for stages in (3, 2, 4) if fits(count, min(width, 128), 2)]
        if width == sum(depths) == 64 and not shape.gathers:  # a core holds two, and one works while the other begins
            offered.sort(key=lambda one: one[0])
        # With 256 columns, the merged total is spilled between chunks. That costs less than taking the scores twice.
        count, stages = self.choose(shape.key("serial"), offered[0], offered)
        serial = tile(count, stages, 256)
        (stages,) = self.choose(shape.key("parallel"), (3,), [(2,), (4,)])
        many = tile(64, stages, 256)
        # Triton orders the terms of a computed operand to suit the instruction, and 16 rows use another.
        few = ((16, tile(16, stages, 512)),) if shape.direct else ()
        crowded = None
        if few and not shape.gathers and width == sum(depths) == 128:  # a core holds two of `few`, and four of these
            options = dataclasses.replace(_ALONE, most_registers=128)
            crowded = 2 * self.target.cores, dataclasses.replace(tile(16, 2), scarce_registers=True, options=options)
        # With fewer registers, ptxas uses each slot before it loads the next.
        merging = dataclasses.replace(_ALONE, most_registers=128)
        return AttendTiles(_SPLIT, (*few, (None, many)), serial, 12, merging, crowded)

    def attend_in_few_registers(self, shape: AttendShape) -> AttendTiles:
        """Eight warps share the accumulators, and the queries are read in pieces, so that nothing is spilled."""
        rows, keys, piece = (64, 16, 32) if shape.dtype != "f32" else (16, 16, 64)
        depths = tuple(Axis("d", clamp(power_of_two(depth or 64), 16, piece), 2) for depth in shape.depths)
        columns = Axis("column", clamp(power_of_two(shape.width or 64), 16, 64), 3)
        tile = AttendTile(Axis("query", rows, 0), Axis("key", keys, 1), depths, columns, 256, 2, True, options=_ALONE)
        return AttendTiles(_SPLIT, ((None, tile),), tile, 4, _ALONE)

    def scan(self, shape: ScanShape) -> tuple[ScanTile, ...]:
        inner = power_of_two(shape.inner)
        columns = min(power_of_two(shape.columns or 32), clamp(4096 // inner, 2, 32))
        orders = (1, 0) if shape.inner_last else (0, 1)
        axis = Axis("inner", inner, orders[0])
        # One warp, so that a step has no barrier to wait at.
        if shape.inner_last or inner < 32 or columns < 16 or self.target.architecture == "interpreter":
            return (ScanTile(axis, Axis("column", columns, orders[1]), 32, options=TritonOptions(fuses=True)),)
        # A thread holds four columns, or one where a few long rows would otherwise leave schedulers without a warp.
        # Two chains of products a thread measured fastest.
        wide = min(power_of_two(shape.columns or 32), 64) if inner == 64 else columns  # the registers of 128 x 32
        chains = 256 // wide
        narrow = TritonOptions(scalar_accesses=True, hinted_steps=4)  # its steps are shorter, so it looks further ahead
        return (
            ScanTile(axis, Axis("column", columns // 4, 1), 32, 8 * self.target.cores, chains, narrow),
            ScanTile(axis, Axis("column", wide, 1), 32, None, chains, TritonOptions(clamps_prefetch=True)),
        )

    def carry(self, shape: CarryShape) -> CarryTile:
        """Hopper's matrix units take 64 rows. With 32 columns, 32 heads of 128 give each of its cores a workgroup."""
        strip = 64 if shape.dtype != "f32" and not self.few_registers else 32
        tokens = Axis("token", clamp(power_of_two(shape.tokens), 16, strip), 0)
        inner = Axis("inner", clamp(power_of_two(shape.inner), 16, strip), 1)
        across = {axis: dataclasses.replace(axis, order=axis.order + 2) for axis in (tokens, inner)}
        columns = Axis("column", clamp(power_of_two(shape.columns), 16, 32), 5)
        # Triton starts a step's copies at the end of another, so it takes three stages to hide any of their wait.
        stages = 3 if self.hopper and 3 * shape.operand_bytes + 24 * 1024 <= self.target.shared_bytes else 1
        options = TritonOptions(transposes=True, launch_dependents=False, restages=strip < 64)
        threads = 128 if self.target.architecture.startswith("sm_") and shape.dtype != "f32" else 256
        return CarryTile(tokens, inner, across, columns, threads, stages, options)
