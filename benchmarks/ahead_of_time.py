"""Times a build for a target beside the Python runtime: its Triton modules, and its SPIR-V through the C host.

python benchmarks/ahead_of_time.py results.json [-k REGEX] [-b BACKEND]... [--target sm_90]

Each workload is built from a trace of one call. It exits with 1 if a build has other bits, or is over 5% slower.
"""

import contextlib
import importlib.util
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import timing
from workloads import QUANTISED, SERVING, WORKLOADS, Workload

import deg
from deg.commands.common import LIBRARY
from deg.commands.compile import compile_specs

_MOST_RATIO = 1.05
_ROUNDS = 3  # the two take turns, so that a drift in the clock's rate falls on both

Tensors = dict[str, Any]
Timer = Callable[[], float]


def built(work: Workload, tensors: Tensors, backend: str, target: str, folder: Path) -> Path:
    """Makes the call in Python, which writes `tensors`, and builds what that used."""
    with deg.trace(folder / "calls.json"):
        deg.ops[work.kernel](**tensors, **work.scalars)
    specs = [LIBRARY, Path(__file__).with_name("nf4.deg")]
    flags = [*specs, "-b", backend, "-t", target, "--from", folder / "calls.json", "-o", folder]
    with contextlib.redirect_stdout(None):
        compile_specs.main([*map(str, flags)], standalone_mode=False)
    return folder / backend


def twin_of(tensors: Tensors) -> Tensors:
    return {name: timing.copy_of(one) for name, one in tensors.items()}


def compared(same_bits: bool, runtime: Timer, build: Timer) -> dict[str, Any]:
    times = map(statistics.median, zip(*[(runtime(), build()) for _ in range(_ROUNDS)], strict=True))
    return dict(zip(("runtime", "build"), (round(one, 2) for one in times), strict=True)) | {"same bits": same_bits}


def written(work: Workload, tensors: Tensors) -> list[str]:
    return [name for name in tensors if deg.ops[work.kernel].spec.parameters[name].is_written]


def on_triton(work: Workload, target: str, folder: Path) -> dict[str, Any]:
    import speed
    import torch

    sets = speed.torch_sets(work)
    want, got = twin_of(sets[0]), twin_of(sets[0])
    folder = built(work, want, "triton", target, folder)
    entry = json.loads((folder / "manifest.json").read_text())["kernels"][work.kernel]
    found = importlib.util.spec_from_file_location("built", folder / entry["module"])
    assert found and found.loader
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    function = partial(getattr(module, entry["function"]), **work.scalars)
    function(**got)
    same = all(torch.equal(got[name].view(torch.uint8), want[name].view(torch.uint8)) for name in written(work, got))
    calls, kernel = timing.calls_for(work, len(sets)), partial(deg.ops[work.kernel], **work.scalars)
    return compared(same, *(partial(speed.time_in_torch, one, sets, calls) for one in (kernel, function)))


def on_vulkan(work: Workload, target: str, folder: Path) -> dict[str, Any]:
    from c_caller import CHost

    device = deg.device("vulkan")
    sets = timing.make_arguments(work, device, "f16")
    want, got = twin_of(sets[0]), twin_of(sets[0])
    with contextlib.closing(CHost(built(work, want, "spirv", target, folder), device)) as host:
        host.record(work.kernel, [got | work.scalars])()
        same = all(got[name].numpy().tobytes() == want[name].numpy().tobytes() for name in written(work, got))
        calls = timing.calls_for(work, len(sets))
        graph = timing.record(deg.ops[work.kernel], work, device, sets, calls)
        submit = host.record(work.kernel, [sets[call % len(sets)] | work.scalars for call in range(calls)])
        timers = (
            partial(timing.microseconds_a_call, one, device.synchronize, calls, 3) for one in (graph.replay, submit)
        )
        return compared(same, *timers)


_BACKENDS = {"triton": on_triton, "vulkan": on_vulkan}


@click.command(help=__doc__)
@click.argument("output", type=click.Path(path_type=Path))
@click.option("-k", "pattern", default="", help="Only the workloads whose names match.")
@click.option("-b", "backends", type=click.Choice(list(_BACKENDS)), multiple=True, default=tuple(_BACKENDS))
@click.option("--target", default="native", help="As for deg-compile.")
def main(output: Path, pattern: str, backends: tuple[str, ...], target: str) -> None:
    results: dict[str, dict[str, Any]] = {}
    missed = []
    for work in (one for one in (*WORKLOADS, *QUANTISED, *SERVING) if re.search(pattern, one.name)):
        for backend in backends:
            with tempfile.TemporaryDirectory() as folder:
                found = results.setdefault(work.name, {})[backend] = _BACKENDS[backend](work, target, Path(folder))
            ratio = found["build"] / found["runtime"]
            missed += [f"{work.name} on {backend}"] * (ratio > _MOST_RATIO or not found["same bits"])
            click.echo(f"{work.name} on {backend}: {found}, {ratio:.3f} times")
            output.write_text(json.dumps({"target": target, "times": results}, indent=1) + "\n")
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
