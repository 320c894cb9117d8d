"""Tiles for cooperative matrices of a known layout. Subgroups lie along one axis, and each has its own left operand."""

from collections.abc import Iterable

from deg.backends.shader.options import InLanes, ShaderOptions
from deg.backends.shader.shelves import PER_RUN
from deg.backends.tiles import Rules, clamp, log2, power_of_two
from deg.backends.tuning import Numbers
from deg.compiler.ir.tile import Axis
from deg.compiler.schedules.tiles import AttendShape, AttendTile, AttendTiles, ContractShape, ContractTile
from deg.compiler.target import Fragments

_PACKED_RUN = 32  # values that are whole words, and most often share a scale
_WIDEST = 128  # of a head, in one piece
_KEYS, _CHUNK = 64, 1024  # of attention, for fragments of 16

# By the most rows that each serves: (rows, columns, depth, subgroups), for fragments of 16.
_DENSE = {
    8: (8, 32, 256, 2),
    16: (16, 32, 256, 2),
    32: (32, 64, 128, 4),
    256: (64, 64, 128, 4),
    512: (128, 128, 64, 8),
    None: (128, 256, 64, 8),
}
_PACKED = {
    8: (8, 64, 512, 4),
    16: (16, 64, 512, 4),
    32: (32, 64, 256, 4),
    256: (64, 64, 128, 4),
    None: (64, 128, 128, 4),
}
_SOFTWARE = {8: (16, 16, 64, 1), None: (32, 32, 64, 2)}  # Mesa's driver for CPUs takes minutes to compile a large tile


class LaneTiles:
    def __init__(self, rules: Rules, layouts: Iterable[Fragments]) -> None:
        self.rules, self.subgroup = rules, rules.target.subgroup
        by_width = sorted(layouts, key=lambda one: one.shape.n)
        self.narrow, self.wide = by_width[0], by_width[-1]
        self.across, self.side = self.wide.across, self.wide.shape.m

    def down(self, name: str, size: int, subgroups: int) -> Axis:
        """The left operand's free axis. Subgroups that it does not need repeat the others' work."""
        threads = min(subgroups * self.subgroup // self.across, size)
        return Axis(name, size, 0, threads, min(size // threads, PER_RUN), log2(self.across))

    def along(self, name: str, size: int, order: int, vector: int = 0) -> Axis:
        """Any other axis. Only one that is summed may have a `vector` other than the driver's."""
        return Axis(name, size, order, self.across, vector or self.wide.vector)

    def contract(self, shape: ContractShape) -> tuple[ContractTile, ...]:
        software = bool(self.rules.target.loop_limit)
        table = _SOFTWARE if software else _PACKED if shape.packed else _DENSE
        if shape.reduced:
            columns, heights = shape.reduced * 16 // self.side, {None: 16} if software else {32: 32, None: 128}
            subgroups = columns // (16 if software else 32)
            return tuple(self.product(shape, most, (rows, columns, 64, subgroups)) for most, rows in heights.items())
        return tuple(
            self.product(shape, most, self.rules.choose(f"{shape.key(most)}, in lanes", tile, table.values()))
            for most, tile in table.items()
        )

    def product(self, shape: ContractShape, most: int | None, numbers: Numbers) -> ContractTile:
        """The weights take the left side. They go from memory to the matrix units, and are decoded once."""
        rows, columns, depth, subgroups = numbers
        columns = columns * self.side // 16
        if shape.products > 1 and rows > 32:
            rows //= 2
        rows = max(rows * self.side // 16, self.narrow.shape.n)
        run = _PACKED_RUN if shape.packed else PER_RUN
        run = run * 4 // max(self.across, 4) if run > PER_RUN else run
        least = self.across * run
        depth = clamp(power_of_two(shape.depth or depth), least, max(depth * self.side // 16, least))
        return ContractTile(
            most, self.along("row", rows, 1), self.down("column", columns, subgroups), self.along("k", depth, 2, run),
            subgroups * self.subgroup, cooperative=True, clamps_rows=True,
            options=ShaderOptions(InLanes(self.narrow), rereads=True, hoists=shape.grouped),
        )  # fmt: skip

    def attend(self, shape: AttendShape, at_once: int) -> AttendTiles:
        def tile(form: str, by_rule: Numbers) -> AttendTile:
            strips, subgroups = self.rules.choose(shape.key(form), by_rule, [])
            keys, least = self.along("key", _KEYS * self.side // 16, 1), self.across * PER_RUN
            depths = [
                self.along("d", clamp(power_of_two(depth or 64), least, _WIDEST), 2, PER_RUN) for depth in shape.depths
            ]
            columns = self.along("column", clamp(power_of_two(shape.width or 64), self.side, _WIDEST), 3)
            rows = self.down("query", strips * self.side, min(strips, subgroups))
            return AttendTile(
                rows, keys, tuple(depths), columns, subgroups * self.subgroup, round_weights=True,
                options=ShaderOptions(InLanes(self.wide)),
            )  # fmt: skip

        few, many = tile("few in lanes", (1, 4)), tile("many in lanes", (8, 8))
        return AttendTiles(_CHUNK, ((few.rows.size, few), (None, many)), many, at_once)
