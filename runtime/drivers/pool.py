"""The pool of device memory that both shader drivers allocate from.

A driver has one queue, and orders all work that touches a block. So a dropped block can be handed out again at once:
its next owner's work comes after its last owner's.
"""

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from deg.compiler.errors import BackendError, UnsupportedError
from deg.runtime.driver import Memory

Item = TypeVar("Item")

LEAST_BLOCK = 256
LEAST_IDLE_BYTES = 2**28


class OutOfMemory(BackendError):
    """The device could not make a block."""


@dataclass(frozen=True, eq=False)
class Block:
    buffer: Any
    """The API's handle."""
    offset: int
    size: int


class PooledMemory:
    __slots__ = ("__weakref__", "block", "size")

    def __init__(self, block: Block, size: int) -> None:
        self.block, self.size = block, size


class Leases(Generic[Item]):
    """Things that are lent to an owner, and come back when it is dropped.

    That happens on any thread at any moment, so it runs no Python: a `__del__` would swallow a Ctrl-C that came in it.
    """

    def __init__(self) -> None:
        self._items: dict[weakref.ref, Item] = {}
        self._ended: deque[weakref.ref] = deque()

    def lend(self, item: Item, owner: object) -> None:
        self._items[weakref.ref(owner, self._ended.append)] = item

    def returned(self) -> Iterator[Item]:
        while self._ended:
            yield self._items.pop(self._ended.popleft())


def block_of(memory: Memory, offset: int = 0, size: int = 0) -> Block:
    """The block behind `memory`, once the span is known to lie inside: nothing on the device would check it."""
    assert isinstance(memory, PooledMemory)
    if offset < 0 or offset + size > memory.size:
        raise BackendError(f"Bytes {offset:,} to {offset + size:,} are outside a buffer of {memory.size:,} bytes.")
    return memory.block


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def size_class(size: int) -> int:
    """Eight classes to each power of two, so a block wastes an eighth at most."""
    return round_up(size, max(LEAST_BLOCK, 1 << max(size.bit_length() - 4, 0)))


class Pool:
    """Keeps as many idle bytes as were ever in use at once, and more if it finds that it freed a block too soon.

    Blocks of up to `kept_bytes` are parts of something larger, and are never destroyed. The driver's lock guards it.
    """

    def __init__(
        self, create: Callable[[int], Block], destroy: Callable[[list[Block]], None], largest: int, kept_bytes: int = 0
    ) -> None:
        self._create, self._destroy = create, destroy
        self._largest, self._kept_bytes = largest // 16 * 16, kept_bytes
        self._leases = Leases[Block]()
        self._idle: dict[int, list[Block]] = {}
        self._by_age: OrderedDict[Block, None] = OrderedDict()
        self._destroyed_sizes: set[int] = set()
        self._used, self._allowance = 0, LEAST_IDLE_BYTES
        self.held = 0
        """Bytes in all its blocks, idle or not."""

    def allocate(self, size: int) -> PooledMemory:
        size = round_up(max(size, 1), 16)
        if size > self._largest:
            raise UnsupportedError(
                f"An array of {size:,} bytes is over this device's limit of {self._largest:,} bytes for one buffer."
            )
        self._collect()
        block_size = min(size_class(size), self._largest)
        if idle := self._idle.get(block_size):
            block = idle.pop()
            self._by_age.pop(block, None)
        else:
            block = self._new_block(block_size)
        self._used += block_size
        self._allowance = max(self._allowance, self._used)
        self._leases.lend(block, memory := PooledMemory(block, size))
        return memory

    def _collect(self) -> None:
        for block in self._leases.returned():
            self._used -= block.size
            self._idle.setdefault(block.size, []).append(block)
            if block.size > self._kept_bytes:
                self._by_age[block] = None

    def _new_block(self, size: int) -> Block:
        if size in self._destroyed_sizes:
            self._destroyed_sizes.remove(size)
            self._allowance += size
        self._trim(self._allowance)
        try:
            block = self._create(size)
        except OutOfMemory:
            if not self._by_age:
                raise
            self._trim(0)
            block = self._create(size)
        self.held += size
        return block

    def _trim(self, idle_bytes: int) -> None:
        oldest = []
        while self._by_age and self.held - self._used > idle_bytes:
            block, _ = self._by_age.popitem(last=False)
            self._idle[block.size].remove(block)
            self.held -= block.size
            self._destroyed_sizes.add(block.size)
            oldest.append(block)
        if oldest:
            self._destroy(oldest)
