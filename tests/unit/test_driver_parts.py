"""The parts of the shader drivers that need no device."""

import struct

import pytest

from deg.compiler.errors import BackendError
from deg.compiler.target import Target
from deg.runtime.driver import Dispatch
from deg.runtime.drivers.launches import launches, submissions, work_budget
from deg.runtime.drivers.pool import Block, OutOfMemory, Pool
from deg.runtime.drivers.vulkan.commands import Hazards

MIB = 2**20


def dispatch(groups, work=0):
    return Dispatch(None, b"\x07\0\0\0", (), groups, work)


@pytest.mark.parametrize("groups", [1, 7, 65535, 65536, 131071, 2**31 - 1])
@pytest.mark.parametrize("work", [0, 100, 101, 950])
def test_launches_cover_each_group_once_within_the_limits(groups, work):
    reached = 0
    for launch in launches([dispatch(groups, work)], 100, 65535, 1):
        first, last, parameter, padding = struct.unpack("4I", launch.uniform)
        assert (first, parameter, padding) == (reached, 7, 0)
        assert max(launch.width, launch.height) <= 65535
        assert 0 <= launch.width * launch.height - (last - first) < launch.height
        assert launch.work <= 100 or last - first == 1
        reached = last
    assert reached == groups


def test_submissions_keep_to_the_budget_and_the_order():
    parts = submissions(launches([dispatch(1, work) for work in (40, 60, 1, 500, 0, 99)], 100, 65535, 1), 100)
    assert [[launch.work for launch in part] for part in parts] == [[40, 60], [1], [500], [0, 99]]


def test_a_large_gpu_cuts_a_large_product_just_once():
    assert len(list(launches([dispatch(6144, 1e12)], work_budget(Target("glsl", cores=132)), 65535, 132))) == 2


def test_workgroups_that_run_side_by_side_are_not_cut_apart():
    assert [len(list(launches([dispatch(groups, 1e6)], 100, 65535, 132))) for groups in (128, 264)] == [1, 2]


@pytest.mark.parametrize(
    ("first", "second", "barrier"),
    [
        ((0, 32, False), (0, 32, False), False),
        ((0, 32, True), (16, 48, False), True),
        ((0, 32, False), (16, 48, True), True),
        ((0, 32, True), (0, 32, True), True),
        ((0, 32, True), (32, 64, True), False),
    ],
)
def test_a_barrier_comes_only_between_dependent_dispatches(first, second, barrier):
    hazards, block, other = Hazards(), Block(None, 0, 64), Block(None, 0, 64)
    assert not hazards.add([(block, *first)])
    assert not hazards.add([(other, 0, 64, True)])
    assert hazards.add([(block, *second)]) == barrier
    assert hazards.add([(other, 0, 64, False)]) != barrier, "one barrier serves all that came before it"


class Heap:
    """Stands for a device with this many bytes."""

    def __init__(self, capacity):
        self.capacity, self.blocks, self.made = capacity, set(), 0
        self.pool = Pool(self.create, self.blocks.difference_update, largest=capacity)

    def create(self, size):
        if size + sum(block.size for block in self.blocks) > self.capacity:
            raise OutOfMemory("full")
        self.made += 1
        self.blocks.add(block := Block(None, 0, size))
        return block


def test_a_loop_soon_stops_allocating():
    heap = Heap(2**40)
    made = []
    for _ in range(5):
        for size in (0, 1000, 900 * MIB, 2000 * MIB, 1500 * MIB):
            assert heap.pool.allocate(size).size >= max(size, 16)
        made.append(heap.made)
    assert made[2] == made[-1]


def test_growing_sizes_do_not_pile_up():
    heap = Heap(2**40)
    for size in range(100, 2000, 10):
        heap.pool.allocate(size * MIB)
    assert sum(block.size for block in heap.blocks) <= 3 * 2048 * MIB


def test_idle_blocks_give_way_when_the_device_is_full():
    heap = Heap(100 * MIB)
    heap.pool.allocate(64 * MIB)
    kept = heap.pool.allocate(80 * MIB)
    with pytest.raises(BackendError, match="full"):
        heap.pool.allocate(64 * MIB)
    assert heap.blocks == {kept.block}
