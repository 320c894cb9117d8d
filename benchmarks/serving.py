"""Times examples/llm beside llama.cpp, on the same GGUF files, in tokens a second.

    python benchmarks/serving.py FOLDER [--model llama-8b] [--backend vulkan] [--order mixed] [--json FILE]

FOLDER holds MODEL.gguf for each model. One that is missing is written, with random weights: 22 GB for all three.
llama-bench and llama-batched-bench must be on the PATH. Each figure is a median. deg's times include sampling, the
log-probabilities and the server's Python; llama.cpp's have none of these.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from random_models import SHAPES, write_model

import deg

sys.path.insert(0, str(Path(__file__).parent.parent / "examples" / "llm"))

BACKENDS = ("triton", "vulkan", "webgpu")
EXACT_WITHIN = 1.25
"""The default order may take this many times as long as `mixed`."""


@dataclass(frozen=True)
class Workload:
    sequences: int
    prompt: int
    steps: int
    """With none, it is the prompt that is timed."""

    def __str__(self) -> str:
        if not self.steps:
            return f"a prompt of {self.prompt}"
        return f"decoding {self.sequences} sequences after {self.prompt}" if self.prompt else "decoding"


DECODING, PROMPT = Workload(1, 0, 128), Workload(1, 512, 0)
GOALS: dict[str, dict[Workload, dict[str, float]]] = {
    "llama-8b": {
        DECODING: {"triton": 1.6, "vulkan": 1.15, "webgpu": 0.9},
        PROMPT: {"triton": 2, "vulkan": 1},
        Workload(16, 512, 128): {"triton": 3, "vulkan": 1.3},
        Workload(64, 512, 128): {"triton": 2.5, "vulkan": 1.2},
    },
    "qwen3-30b-a3b": {DECODING: {"triton": 1.6, "vulkan": 1}, PROMPT: {"triton": 2, "vulkan": 1}},
    "smollm2-135m": {DECODING: {"triton": 0, "vulkan": 1.1, "webgpu": 0}},
    "tiny": {work: {"vulkan": 0} for work in (Workload(1, 0, 8), Workload(1, 16, 0), Workload(2, 16, 8))},
}
"""Times as fast as llama.cpp on Vulkan. A backend runs the workloads that name it."""


def llama_cpp(path: Path, work: Workload, repeats: int) -> float:
    def run(*command: object) -> str:
        result = subprocess.run([*map(str, command), "-m", str(path), "-ngl", "999"], capture_output=True, text=True)
        if result.returncode:
            raise click.ClickException(f"{command[0]} failed:\n{result.stderr[-2000:]}")
        return result.stdout

    if work.sequences == 1:
        [result] = json.loads(
            run("llama-bench", "-fa", 1, "-p", work.prompt, "-n", work.steps, "-r", repeats, "-o", "json")
        )
        return statistics.median(result["samples_ts"])
    counts, context = ",".join([str(work.sequences)] * min(repeats, 3)), work.sequences * (work.prompt + work.steps)
    sizes = ("-c", context, "-npp", work.prompt, "-ntg", work.steps, "-npl", counts)
    lines = run("llama-batched-bench", "-fa", "on", *sizes, "--output-format", "jsonl").splitlines()
    return statistics.median(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))


def rates(model: Any, work: Workload) -> Iterator[float]:
    from server import Sampling, Server

    # Those that began first decode while the others' prompts are read, so they need some more tokens.
    length, spare = max(work.prompt, 1), 2 * (work.sequences - 1)
    server, random = Server(model, work.sequences, length + work.steps + spare), np.random.default_rng(0)
    while True:
        prompts = random.integers(model.config.vocabulary, size=(work.sequences, length)).tolist()
        most = 1 + work.steps + spare
        requests = [server.submit(prompt, most, Sampling(seed), stop=())[0] for seed, prompt in enumerate(prompts)]
        start = time.perf_counter()
        while not all(request.tokens for request in requests):
            server.step()
        count, first = length, len(requests[-1].tokens)
        if work.steps:
            start = time.perf_counter()
            while left := work.steps - (len(requests[-1].tokens) - first):
                server.step(left)
            count = work.sequences * work.steps
        yield count / (time.perf_counter() - start)
        if not np.isfinite([request.logprobs[-1] for request in requests]).all():
            raise click.ClickException("the model's log-probabilities are not finite")
        for request in requests:
            server.cancel(request)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", "names", type=click.Choice(list(GOALS)), multiple=True, default=list(GOALS)[:-1])
@click.option("--backend", "backends", type=click.Choice(BACKENDS), multiple=True, default=BACKENDS)
@click.option("--order", "orders", multiple=True, default=["many", "mixed"], help="Timed beside the default.")
@click.option("--repeats", type=click.IntRange(1), default=12, help="At most 3 with several sequences.")
@click.option("--json", "output", type=click.Path(dir_okay=False, path_type=Path), help="Also write the results here.")
def main(
    folder: Path, names: list[str], backends: list[str], orders: list[str], repeats: int, output: Path | None
) -> None:
    from checkpoint import Checkpoint
    from model import Model

    rows = []
    for name in names:
        if not (path := folder / f"{name}.gguf").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_model(SHAPES[name], unfinished := path.with_suffix(".part"))
            unfinished.rename(path)
        checkpoint = Checkpoint(path)
        theirs = {
            work: llama_cpp(path, work, repeats) for work, goals in GOALS[name].items() if goals.keys() & backends
        }
        for backend in backends:
            if not (goals := {work: one[backend] for work, one in GOALS[name].items() if backend in one}):
                continue
            model = Model(deg.device(backend), checkpoint.config, checkpoint.weights(), "f16")
            default = model.order
            for work, goal in goals.items():
                ours = {}
                for model.order in dict.fromkeys([default, *orders]):
                    runs = rates(model, work)
                    next(runs)  # It compiles and records.
                    count = min(repeats, 3) if work.sequences > 1 else repeats
                    ours[model.order] = statistics.median(next(runs) for _ in range(count))
                ratio = ours[default] / theirs[work]
                line = f"{name}, {work}: llama.cpp {theirs[work]:,.0f}, {backend} {ours[default]:,.0f} ({ratio:.2f}x)"
                line += "".join(f"; {order} {rate:,.0f}" for order, rate in ours.items() if order != default)
                line += f"  MISSES {goal}x" * (ratio < goal)
                print(
                    line + "  MIXED IS TOO FAR AHEAD" * (ours.get("mixed", 0) > EXACT_WITHIN * ours[default]),
                    flush=True,
                )
                place = {"model": name, "device": model.device.description, "backend": backend, "default": default}
                rows.append(place | asdict(work) | {"llama.cpp": theirs[work], "deg": ours})
                if output:
                    output.write_text(json.dumps(rows, indent=1))
            del model, runs


if __name__ == "__main__":
    main()
