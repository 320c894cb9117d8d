"""Times the library's kernels beside PyTorch's on a CUDA GPU. `report.py` makes the manual's tables of the result.

python benchmarks/speed.py results.json [-k REGEX] [-b BACKEND]... [--llama-cpp PREFIX]

Workloads that are not timed keep the figures that the file has.
"""

import json
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import ggml_peer
import numpy as np
import timing
import torch
from peers import peers_of
from plain_triton import scaled
from workloads import OTHERS, QUANTISED, SERVING, WORKLOADS, Workload

import deg
from deg.blocks import random_blocks

Tensors = dict[str, Any]

_TYPES = {"half": torch.bfloat16, "bf16": torch.bfloat16, "i32": torch.int32, "e4m3": torch.float8_e4m3fn}


def time_in_torch(call: Callable[..., Any], sets: list[Tensors], calls: int) -> float:
    call(**sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for number in range(calls):
            call(**sets[number % len(sets)])
    return timing.microseconds_a_call(graph.replay, torch.cuda.synchronize, calls)


def ceilings() -> tuple[float, float]:
    """Bytes and floating-point operations a microsecond: of a large copy, and of a large product in cuBLAS."""
    a, b = (torch.randn(8192, 65536, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    copy = time_in_torch(lambda: torch.neg(a, out=b), [{}], 8)
    square = a[:, :8192].contiguous()
    return 2 * a.nbytes / copy, 2 * 8192**3 / time_in_torch(lambda: square @ square.T, [{}], 4)


def torch_sets(work: Workload) -> list[Tensors]:
    spec = deg.ops[work.kernel].spec
    first: Tensors = {}
    for name, (shape, dtype) in work.tensors(spec).items():
        if name in work.integers:
            first[name] = torch.tensor(work.integers[name], dtype=torch.int32, device="cuda")
        elif name in work.floats:
            first[name] = torch.full(shape, work.floats[name], device="cuda")
        elif name == "w" and work.format:
            first[name] = random_blocks(work.format, list(shape), np.random.default_rng(0)).to("cuda")
        else:
            noise = torch.from_numpy(timing.noise_for(name, shape, len(first))).cuda()
            noise = noise.to(_TYPES.get(dtype, noise.dtype))
            first[name] = noise.repeat(-(-torch.Size(shape).numel() // len(noise)))[: torch.Size(shape).numel()].view(
                shape
            )
    return [{name: timing.copy_of(tensor) for name, tensor in first.items()} for _ in range(timing.sets_for(work))]


def measure(work: Workload, backends: tuple[str, ...]) -> dict[str, float]:
    kernel, sets = deg.ops[work.kernel], torch_sets(work)
    calls = timing.calls_for(work, len(sets))
    times = {}
    for name, peer in peers_of(work).items():
        try:
            times[name] = time_in_torch(peer, torch_sets(replace(work, format=None)) if work.format else sets, calls)
        except RuntimeError as refusal:
            click.echo(f"{work.name}: {name} did not run: {refusal}", err=True)
    for backend in backends:
        if backend == "triton":
            times[backend] = time_in_torch(partial(kernel, **work.scalars), sets, calls)
            continue
        device = deg.device(backend)
        graph = timing.record(kernel, work, device, timing.make_arguments(work, device, "f16"), calls)
        times[backend] = timing.microseconds_a_call(graph.replay, device.synchronize, calls, runs=3)
    return times


def host_microseconds(call: Callable[[], Any]) -> float:
    """The host's time for one eager call, with the queue kept short."""
    times = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        times.append((time.perf_counter() - start) * 1e4)
    return round(sorted(times)[10], 1)


def eager_call(work: Workload) -> Callable[[], Any]:
    """It allocates its output."""
    kernel = deg.ops[work.kernel]
    inputs = [tensor for name, tensor in torch_sets(work)[0].items() if kernel.spec.parameters[name].kind != "out"]
    return lambda: kernel(*inputs)


@click.command(help=__doc__)
@click.argument("output", type=click.Path(path_type=Path))
@click.option("-k", "pattern", default="", help="Only the workloads whose names match.")
@click.option("-b", "backends", multiple=True, default=("triton", "vulkan", "webgpu"))
@click.option("--llama-cpp", type=click.Path(exists=True, path_type=Path), help="Where it is installed, to time ggml.")
def main(output: Path, pattern: str, backends: tuple[str, ...], llama_cpp: Path | None) -> None:
    ggml = ggml_peer.Ggml(llama_cpp) if llama_cpp else None
    bandwidth, rate = ceilings()
    results: dict[str, Any] = {"device": torch.cuda.get_device_name(), "bandwidth": bandwidth, "rate": rate}
    results = (json.loads(output.read_text()) if output.exists() else {"times": {}, "host": {}}) | results
    if "triton" in backends:
        x = torch.ones(8, 4096, device="cuda")
        results["host"]["A plain Triton kernel of three arguments"] = host_microseconds(lambda: scaled(x, 2.0))
    for work in (one for one in (*WORKLOADS, *QUANTISED, *SERVING, *OTHERS) if re.search(pattern, one.name)):
        floor = max(work.traffic(deg.ops[work.kernel].spec) / bandwidth, work.flops / rate)
        times = {"floor": floor} | measure(work, backends)
        if ggml and ggml_peer.can_run(work):
            times["ggml"] = ggml.microseconds(work)
        results["times"][work.name] = {name: round(value, 1) for name, value in times.items()}
        if "triton" in backends and re.search("norm 8x4096|linear M(1|128) N4096|B1 N32768|B64 T1$", work.name):
            results["host"][work.name] = host_microseconds(eager_call(work))
        click.echo(f"{work.name}: {results['times'][work.name]} {results['host'].get(work.name, '')}")
        output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
