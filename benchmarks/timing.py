"""How everything is timed: many calls are recorded once, over enough inputs to overflow the cache, and replayed."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from workloads import Workload

import deg
from deg.blocks import random_blocks
from deg.compiler.dtypes import DTYPES

_BEYOND_THE_CACHE = 2e8  # bytes
_NOISE = np.random.default_rng(0).standard_normal(2**20 + 1, np.float32)


def host_arguments(work: Workload, half: str) -> dict[str, Any]:
    """A workload's tensors, outputs included."""
    spec = deg.ops[work.kernel].spec
    found: dict[str, Any] = {}
    for name, (shape, stored) in work.tensors(spec).items():
        dtype = DTYPES[half if stored == "half" else stored].numpy
        if name in work.integers:
            found[name] = np.array(work.integers[name], np.int32)
        elif name in work.floats:
            found[name] = np.full(shape, work.floats[name], dtype)
        elif spec.parameters[name].kind == "out":
            found[name] = np.zeros(shape, dtype)
        elif name == "w" and work.format:
            found[name] = random_blocks(work.format, list(shape), np.random.default_rng(0))
        else:
            found[name] = np.resize(noise_for(name, shape, len(found)).astype(dtype), shape)
    return found


def make_arguments(work: Workload, device: deg.Device, half: str) -> list[dict[str, Any]]:
    """Several sets of them on a device. They share their outputs, so that each call waits for the last."""
    parameters = deg.ops[work.kernel].spec.parameters
    first = {name: device.array(tensor) for name, tensor in host_arguments(work, half).items()}
    inputs = {name: array for name, array in first.items() if parameters[name].kind != "out"}
    return [first, *(first | {name: copy_of(one) for name, one in inputs.items()} for _ in range(sets_for(work) - 1))]


def copy_of(tensor: Any) -> Any:
    if isinstance(tensor, deg.Packed):
        return deg.Packed(copy_of(tensor.data), tensor.packing)
    return tensor.clone() if hasattr(tensor, "clone") else tensor.copy()


def sets_for(work: Workload) -> int:
    return min(16, math.ceil(_BEYOND_THE_CACHE / work.traffic(deg.ops[work.kernel].spec)))


def noise_for(name: str, shape: Sequence[int], turn: int) -> np.ndarray:
    """Random values to repeat through a tensor, under which a kernel's results stay in range however often it runs."""
    noise = np.roll(_NOISE, 7919 * turn)
    match name:
        case "g":
            return -np.abs(noise) / 8
        case "beta":
            return 1 / (1 + np.exp(noise))
        case "wq":
            return noise.view(np.uint8)[::4].copy()
        case "temperature":
            return np.abs(noise)
        case "qw" | "kw":
            return np.sign(noise)
    return noise * shape[-1] ** -0.5 if name.startswith("w") and len(shape) == 2 else noise


def calls_for(work: Workload, sets: int) -> int:
    """Enough for about 4 ms on a large GPU."""
    microseconds = max(work.traffic(deg.ops[work.kernel].spec) / 3e6, work.flops / 7e8)
    return max(sets, min(400, int(4000 / microseconds)))


def record(
    kernel: Callable[..., Any], work: Workload, device: deg.Device, sets: list[dict[str, Any]], calls: int
) -> deg.Graph:
    with device.record() as graph:
        for call in range(calls):
            kernel(**sets[call % len(sets)], **work.scalars)
    return graph


def microseconds_a_call(replay: Callable[[], Any], synchronize: Callable[[], Any], calls: int, runs: int = 7) -> float:
    """The median over `runs` replays by the host's clock, after two to warm up."""
    times = []
    for _ in range(runs + 2):
        start = time.perf_counter()
        replay()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) / calls * 1e6
