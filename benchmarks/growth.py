"""Times the serving kernels at two sizes, to show that time follows the work and not the size of a pool.

python benchmarks/growth.py [-b BACKEND]... [-k REGEX]
"""

import re

import click
import timing
from workloads import TENFOLD, Workload

import deg


def microseconds(work: Workload, device: deg.Device) -> float:
    sets = timing.make_arguments(work, device, "f16")
    calls = timing.calls_for(work, len(sets))
    graph = timing.record(deg.ops[work.kernel], work, device, sets, calls)
    return timing.microseconds_a_call(graph.replay, device.synchronize, calls, runs=3)


@click.command(help=__doc__)
@click.option("-b", "backends", multiple=True, default=("triton", "vulkan", "webgpu"))
@click.option("-k", "pattern", default="", help="Only the workloads whose names match.")
def main(backends: tuple[str, ...], pattern: str) -> None:
    click.echo("| Workload | Ten times the | Backend | Before, µs | After, µs | Ratio |\n|---|---|---|--:|--:|--:|")
    for what, *pair in (one for one in TENFOLD if re.search(pattern, one[1].name)):
        for backend in backends:
            before, after = (microseconds(work, deg.device(backend)) for work in pair)
            click.echo(f"| {pair[0].name} | {what} | {backend} | {before:,.1f} | {after:,.1f} | {after / before:.2f} |")


if __name__ == "__main__":
    main()
