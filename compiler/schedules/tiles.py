"""What schedules ask about tiles, and the answers' form. Each backend's `tiles` gives the answers for a device.

A question holds compiled-in and typical sizes only, never a batch or dynamic size, so nothing in an answer can make
the order of arithmetic follow them. Where an answer offers several tiles for the host to choose from by the number of
rows, they all take each sum in one order.
"""

from dataclasses import dataclass, field
from typing import Protocol

from deg.compiler.ir.tile import Axis, Options


@dataclass(frozen=True)
class RowsShape:
    width: int | None
    """The extent that lanes run along; None if it is known only at run time."""
    reduces: bool
    """Whether lanes are reduced across. A row that fits in one tile is then read once."""
    element_bytes: int
    """Of the narrowest tensor that is read or written along the lanes."""
    latency_bound: bool = False
    """Whether the pass is short and waits on memory, so that it wants many small workgroups."""
    down: bool = False
    """Whether each lane has a long reduction of its own, which the tile's rows then share out."""
    has_twins: bool = False
    """Whether a run-time size may pick other code for the same sums, which must take them in the same order."""
    reads_scratch: bool = False
    """Whether all that it reads along the lanes was left by an earlier pass, as the parts of a long reduction are."""
    few: bool = False
    """Whether such a short pass is likely to have too few rows to fill the device."""


@dataclass(frozen=True)
class RowsTile:
    rows: Axis
    lanes: Axis
    threads: int
    chains: int = 0
    """See `Reduce`."""


@dataclass(frozen=True)
class ContractShape:
    columns: int | None
    depth: int | None
    typical_rows: int | None
    dtype: str
    """Of the operands."""
    products: int
    """The number of accumulators."""
    plain: bool
    """Whether each operand is one tensor, read as it is along the summed axis."""
    direct: bool = True
    """Whether each operand is read as it is stored, with no arithmetic or conversion."""
    copies: int = 1
    """How many such products one pass is likely to hold."""
    copies_known: bool = True
    block: int = 0
    """If not 0, each block of this many terms is summed alone and then scaled. A tile's `depth` is one block."""
    packed: int = 0
    """If the right operand's neighbouring terms share words: the depth at which each has a fixed place in its word."""
    packed_bits: float = 0
    """Of a value of such an operand, with its share of the scales."""
    intricate: bool = False
    """Whether such an operand's format has a table, or long blocks, and so takes more to decode."""
    stored_left: bool = False
    """As `direct`, of the left operand alone."""
    plain_left: bool = False
    """As `plain`, of the left operand alone."""
    along_terms: bool = False
    """Whether neighbouring terms of the right operand are neighbours in memory."""
    plain_result: bool = False
    """Whether all that is stored is one whole matrix of 16-bit values, with aligned rows."""
    grouped: bool = False
    """Whether rows select their right operand. Rows are then counted by the group, and each group is a copy."""
    reduced: int = 0
    """If not 0, the epilogue reduces blocks of this many columns. Every tile is that wide, and takes them one way."""
    is_part: bool = False
    """Whether the copies are the parts of a split sum, which is not split again."""

    def key(self, rows: int | None) -> str:
        """Names the choice of a tile for up to this many rows, in a tuning table."""
        layout = "contract, packed," if self.packed else "contract" if self.plain else "contract, gathered,"
        layout += " grouped," * self.grouped
        layout += f" in blocks of {self.block}" * bool(self.block)
        copies = self.copies if self.copies_known else 1  # a guess may change, and stored keys may not
        return f"{layout} {copies} x {self.products} x {self.dtype} {rows or 'any'} x {self.columns} x {self.depth}"


@dataclass(frozen=True)
class Strands:
    """A sum's terms are dealt out in runs among so many strands. See `parts/strands.py`."""

    count: int
    run: int
    axis: Axis | None = None
    """If given, they are taken side by side along it."""


@dataclass(frozen=True)
class ContractTile:
    most_rows: int | None
    """Used up to this many rows; None on the last."""
    rows: Axis
    columns: Axis
    depth: Axis
    threads: int
    stages: int = 1
    run: int = 0
    """If not 0, the matrix-vector form: each lane of `depth` sums runs of this many terms, and is reduced last."""
    tma: bool = False
    """Whether plain operands are fetched as whole blocks, through TMA descriptors."""
    persistent: int = 0
    """If not 0, this many workgroups stay on the device and take the tiles in turn."""
    options: Options = field(default_factory=Options)
    cooperative: bool = False
    """Whether a shader's products use cooperative matrices."""
    more_columns: Axis | None = None
    """Columns beside the first, with accumulators of their own, for a width that is not a power of two."""
    gaps: tuple[tuple[int, int], ...] = ()
    """Ranges of the number of rows, without their starts, that are left to a later tile."""
    blocks: int = 1
    """For a product in blocks: how many one step of its loop takes."""
    fetches_together: bool = False
    """Whether all of a step's blocks are fetched first. One product can then overlap the scaling of the last."""
    clamps_rows: bool = False
    """Whether rows past the end read the last one again. A mask on each load costs more than an address."""
    writes_blocks: bool = False
    """Whether a plain result leaves through a TMA descriptor."""
    band: int = 8
    """How many tiles, one above another, go through the columns together."""
    parts: Axis | None = None
    """If given, the parts of a split sum lie side by side along this, and need no second pass."""
    strands: Strands | None = None

    @property
    def strips(self) -> tuple[Axis, ...]:
        return (self.columns, self.more_columns) if self.more_columns else (self.columns,)

    @property
    def width(self) -> int:
        return sum(axis.size for axis in self.strips)


@dataclass(frozen=True)
class SortTile:
    """For sorting rows into groups. Each element of `rows` by `lanes` takes `depth` keys at a time."""

    rows: Axis
    lanes: Axis
    spare: Axis
    """As long as either, and in registers."""
    depth: int
    threads: int


@dataclass(frozen=True)
class AttendShape:
    depths: tuple[int | None, ...]
    """The length of each dot product in a score."""
    width: int | None
    """Of a value."""
    dtype: str
    """Of the operands, if all have one 16-bit type; else f32."""
    gathers: bool = False
    """Whether in every segment a key's address is itself read from a tensor, as with pages."""
    direct: bool = True
    """As for a product."""

    def key(self, form: str) -> str:
        sizes = f"{'+'.join(map(str, self.depths))} x {self.width}"
        return f"attend, {form}{', gathered' * self.gathers}, {self.dtype} {sizes}"


@dataclass(frozen=True)
class AttendTile:
    rows: Axis
    keys: Axis
    depths: tuple[Axis, ...]
    columns: Axis
    threads: int
    stages: int = 1
    round_weights: bool = False
    """Whether weights are rounded to the values' type, for matrix units."""
    stage_queries: bool = True
    deferred_mass: bool = False
    """Whether weights are added up across the keys' lanes only at the end of a chunk."""
    scarce_registers: bool = False
    """Whether masks and addresses are worth computing anew, so that no register holds them."""
    chains: int = 0
    """See `Reduce`."""
    options: Options = field(default_factory=Options)
    slack: float = 0
    """A row's sums are rescaled only when a weight would pass 2 to this power."""


@dataclass(frozen=True)
class AttendTiles:
    split: int
    """Keys are summed in chunks of this many, anchored at 0, and the chunks are merged from the left."""
    parallel: tuple[tuple[int | None, AttendTile], ...]
    """For a workgroup a chunk: each with the most rows that it is used for, and None for the last."""
    serial: AttendTile
    """For a workgroup that takes every chunk of its rows."""
    merged_at_once: int = 1
    """The chunks whose loads are in flight together as they are merged."""
    merge_options: Options = field(default_factory=Options)
    crowded: tuple[int, AttendTile] | None = None
    """For a few last keys in more than so many workgroups: like the first parallel tile, but a core holds more."""
    parts_mixed_rows: bool = False
    """Whether the last parallel tile leaves its rows to the one before, if they turn out not to share their keys."""
    spreads_rounds: bool = False
    """Whether that tile's workgroups that find their slots empty take some of the other slots' rounds."""

    def __post_init__(self) -> None:
        tiles = [self.serial, *(tile for _, tile in self.parallel), *(self.crowded or ())[1:]]
        folds = {(one.keys.size, one.round_weights, one.deferred_mass, one.chains, one.slack) for one in tiles}
        lanes = {one.keys.vector if one.chains else one.keys.threads for one in tiles}
        assert len(folds) == len(lanes) == 1, "the number of rows picks among these tiles, so they must have one fold"


@dataclass(frozen=True)
class ScanShape:
    inner: int
    """The extent of the state's axis that is summed over; 1 if there is none."""
    columns: int | None
    inner_last: bool
    """Whether the inner axis is the state's last."""


@dataclass(frozen=True)
class ScanTile:
    inner: Axis
    columns: Axis
    threads: int
    most_groups: int | None = None
    """Used while it makes no more workgroups than this; None on the last."""
    chains: int = 0
    """See `Reduce`."""
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class CarryShape:
    inner: int
    """The extent of the state's axis that products run along."""
    tokens: int
    """The longest other side of a product."""
    columns: int
    dtype: str
    """Of the operands, if all have one 16-bit type; else f32."""
    operand_bytes: int = 0
    """Of the matrices that one step's products read from memory."""
    square: bool = False
    """Whether some product has a strip for its columns too, as one that gives a left operand has."""


@dataclass(frozen=True)
class CarryTile:
    tokens: Axis
    inner: Axis
    across: dict[Axis, Axis]
    """For each of those, a twin of the same name that lies as columns do. A left operand sums along it."""
    columns: Axis
    threads: int
    stages: int = 1
    options: Options = field(default_factory=Options)
    cooperative: bool = False


@dataclass(frozen=True)
class SieveTile:
    slots: Axis
    within: Axis
    """Along a block of a cutoff's terms, or an equal part of one. Each slot reads a block."""
    flat: Axis
    """For other reductions."""
    threads: int
    depth: int
    """The blocks whose loads each slot has in flight together."""
    layers: int
    """The blocks whose greatest keys each lane looks at together."""


class Tiler(Protocol):
    def rows(self, shape: RowsShape) -> RowsTile: ...

    def splits(self, shape: ContractShape) -> int:
        """Into how many equal parts the sum is cut, to be added up in a second pass."""

    def precomputes(self, shape: ContractShape) -> tuple[bool, int | None]:
        """Whether a computed left operand gets a pass of its own, and above how many rows a right one does.

        Above that many, plain operands whose rows are misaligned are copied too.
        """

    def contract(self, shape: ContractShape) -> tuple[ContractTile, ...]: ...

    def reduced_columns(self, shape: ContractShape) -> int:
        """The columns of a product that one tile reduces, where its results are not wanted for themselves."""

    def sort(self) -> SortTile: ...

    def sieve(self, block: int) -> SieveTile: ...

    def attend(self, shape: AttendShape) -> AttendTiles: ...

    def scan(self, shape: ScanShape) -> tuple[ScanTile, ...]: ...

    def carry(self, shape: CarryShape) -> CarryTile: ...
