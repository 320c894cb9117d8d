"""From dispatches to what a device is given: grids that it accepts, in submissions that its watchdog lets finish."""

import math
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from deg.compiler.target import Target
from deg.runtime.driver import Dispatch

WORK_PER_CORE = 4e9
"""Multiply-adds in one submission. A core peaks near 1e11 a second, so at a tenth of that this is 0.4 s."""

BATCH_LAUNCHES = 32
"""Eager launches wait for this many others, because a submission costs the host far more than a launch."""


class Launch(NamedTuple):
    """A run of one dispatch's workgroups."""

    dispatch: Dispatch
    first: int
    uniform: bytes
    width: int
    height: int
    work: float


def work_budget(target: Target) -> float:
    return target.cores * WORK_PER_CORE


def launches(dispatches: Iterable[Dispatch], budget: float, max_width: int, cores: int) -> Iterator[Launch]:
    """Each has at most `budget` of work, unless a workgroup for each core has more. Fewer would take just as long."""
    for dispatch in dispatches:
        groups = dispatch.groups
        step = groups if dispatch.work <= budget else _even_step(groups, budget / dispatch.work, cores)
        tail = dispatch.parameters + bytes(-(8 + len(dispatch.parameters)) % 16)
        for first in range(0, groups, step):
            count = min(step, groups - first)
            height = -(-count // max_width)
            uniform = struct.pack("<II", first, first + count) + tail
            yield Launch(dispatch, first, uniform, -(-count // height), height, dispatch.work * count / groups)


def submissions(all_launches: Iterable[Launch], budget: float) -> list[list[Launch]]:
    result: list[list[Launch]] = []
    work = math.inf
    for launch in all_launches:
        work += launch.work
        if work > budget:
            result.append([])
            work = launch.work
        result[-1].append(launch)
    return result


def uniform_table(all_launches: Iterable[Launch], alignment: int) -> tuple[bytes, dict[bytes, int]]:
    """The distinct uniforms in one buffer, and where each one starts."""
    table = bytearray()
    offsets: dict[bytes, int] = {}
    for launch in all_launches:
        if launch.uniform not in offsets:
            offsets[launch.uniform] = len(table)
            table += launch.uniform + bytes(-len(launch.uniform) % alignment)
    return bytes(table), offsets


def _even_step(groups: int, share: float, cores: int) -> int:
    parts = -(-groups // max(int(groups * share), cores))
    return -(-groups // parts)
