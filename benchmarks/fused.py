"""Times kernels as a user would fuse them, beside the same work in separate calls.

python benchmarks/fused.py [-b BACKEND]... [--width 4096] [--rows 16]...
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import timing

import deg

MINE = deg.load(Path(__file__).with_name("fused.deg"))
_CALLS = 12  # each with weights of its own, which together overflow the cache

Work = Callable[[Any], Any]
"""Takes the weights."""


def contests(x: Any, gain: Any) -> dict[str, tuple[Work, Work]]:
    """All calls write the same outputs, so that each waits for the last, as in a model."""
    linear, between, y, means = deg.ops.linear, x.copy(), x.copy(), x.device.zeros(x.shape[:1])
    return {
        "a norm before": (
            lambda w: MINE.norm_linear(x, gain, w, y=y),
            lambda w: linear(deg.ops.rms_norm(x, gain, y=between), w, y=y),
        ),
        "SiLU and a residual after": (
            lambda w: MINE.linear_silu_add(x, w, x, y=y),
            lambda w: MINE.silu_add(linear(x, w, y=between), x, y=y),
        ),
        "a mean over columns": (
            lambda w: MINE.linear_mean(x, w, y=means),
            lambda w: MINE.tanh_mean(linear(x, w, y=between), y=means),
        ),
    }


def microseconds(work: Work, weights: list[Any], device: deg.Device) -> float:
    with device.record() as graph:
        for w in weights:
            work(w)
    return timing.microseconds_a_call(graph.replay, device.synchronize, len(weights))


@click.command(help=__doc__)
@click.option("-b", "backends", multiple=True, default=("triton", "vulkan", "webgpu"))
@click.option("--width", default=4096, help="Of the square matrix.")
@click.option("--rows", "counts", multiple=True, default=(16, 4096))
def main(backends: tuple[str, ...], width: int, counts: tuple[int, ...]) -> None:
    click.echo("| Beside a product | Backend | Rows | Fused, µs | Apart, µs |\n|---|---|--:|--:|--:|")
    for backend in backends:
        device = deg.device(backend)

        def noise(name: str, *shape: int, device: deg.Device = device) -> Any:
            return device.array(np.resize(timing.noise_for(name, shape, 0).astype(np.float16), shape))

        weights = [noise("w", width, width) for _ in range(_CALLS)]
        for rows in counts:
            for name, pair in contests(noise("x", rows, width), noise("gain", width)).items():
                fused, apart = (microseconds(work, weights, device) for work in pair)
                click.echo(f"| {name} | {backend} | {rows} | {fused:.1f} | {apart:.1f} |")


if __name__ == "__main__":
    main()
