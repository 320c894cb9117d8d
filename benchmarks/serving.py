"""Times examples/llm beside llama.cpp, on the same GGUF files, in tokens a second.

    python benchmarks/serving.py FOLDER [--model llama-8b] [--backend vulkan] [--order few] [--json FILE]

FOLDER holds MODEL.gguf for each model. One that is missing is written, with random weights: 22 GB for all three.
llama-bench and llama-batched-bench must be on the PATH. Each figure is a median. deg's times include sampling, the
log-probabilities and the server's Python; llama.cpp's have none of these.
"""

import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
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

    @property
    def drawn(self) -> int:
        """Those that began first decode while the others' prompts are read, so they need some more tokens."""
        return 1 + self.steps + 2 * (self.sequences - 1)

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


def file_of(name: str, folder: Path) -> Path:
    if not (path := folder / f"{name}.gguf").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_model(SHAPES[name], unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return path


def output_of(path: Path, *command: object) -> str:
    result = subprocess.run([*map(str, command), "-m", str(path), "-ngl", "999"], capture_output=True, text=True)
    if result.returncode:
        raise click.ClickException(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def llama_cpp(path: Path, works: list[Workload], prompts: int, decodes: int) -> dict[Workload, float]:
    """Each of its two programs loads the model once. The first run of a batch compiles, and is left out."""
    samples, alone = defaultdict[Workload, list[float]](list), [work for work in works if work.sequences == 1]
    if alone:
        sizes = ("-p", max(work.prompt for work in alone), "-n", max(work.steps for work in alone))
        for result in json.loads(output_of(path, "llama-bench", "-fa", 1, *sizes, "-r", prompts, "-o", "json")):
            samples[Workload(1, result["n_prompt"], result["n_gen"])] = result["samples_ts"]
    if several := [work for work in works if work.sequences > 1]:
        most, counts = several[-1], ",".join(str(work.sequences) for work in several[::-1] * (1 + decodes))
        sizes = ("-npp", most.prompt, "-ntg", most.steps)
        options = ("-fa", "on", "-c", most.sequences * (most.prompt + most.steps), "--output-format", "jsonl")
        lines = output_of(path, "llama-batched-bench", *sizes, "-npl", counts, *options).splitlines()
        for result in [json.loads(line) for line in lines if line.startswith("{")][len(several) :]:
            samples[Workload(result["pl"], result["pp"], result["tg"])].append(result["speed_tg"])
    return {work: statistics.median(samples[work]) for work in works}


def seconds(task: Callable[[], None]) -> float:
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def rate(server: Any, work: Workload, random: np.random.Generator) -> float:
    from server import Sampling

    prompts = random.integers(server.network.config.vocabulary, size=(work.sequences, max(work.prompt, 1))).tolist()
    requests = [server.submit(one, work.drawn, Sampling(seed), stop=())[0] for seed, one in enumerate(prompts)]

    def read() -> None:
        while not all(request.tokens for request in requests):
            server.step()

    def decode() -> None:
        end = len(requests[-1].tokens) + work.steps
        while left := end - len(requests[-1].tokens):
            server.step(left)

    if work.steps:
        read()
    spent = seconds(decode if work.steps else read)
    if not np.isfinite([request.logprobs[-1] for request in requests]).all():
        raise click.ClickException("the model's log-probabilities are not finite")
    for request in requests:
        server.cancel(request)
    return (work.sequences * work.steps or work.prompt) / spent


def median_rate(model: Any, work: Workload, repeats: int) -> float:
    """A first run compiles and records."""
    from server import Server

    server, random = Server(model, work.sequences, max(work.prompt, 1) + work.drawn - 1), np.random.default_rng(0)
    return statistics.median([rate(server, work, random) for _ in range(1 + repeats)][1:])


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", "names", type=click.Choice(list(GOALS)), multiple=True, default=list(GOALS)[:-1])
@click.option("--backend", "backends", type=click.Choice(BACKENDS), multiple=True, default=BACKENDS)
@click.option("--order", "orders", multiple=True, default=["mixed"], help="Also timed, for one sequence.")
@click.option("--prompts", type=click.IntRange(1), default=12, help="Runs of a prompt, and all of llama-bench's.")
@click.option("--decodes", type=click.IntRange(1), default=3, help="Runs of the rest.")
@click.option("--json", "output", type=click.Path(dir_okay=False, path_type=Path), help="Also write the results here.")
def main(
    folder: Path, names: list[str], backends: list[str], orders: list[str], prompts: int, decodes: int,
    output: Path | None,
) -> None:  # fmt: skip
    from checkpoint import Checkpoint
    from model import Model

    rows = []
    for name in names:
        checkpoint = Checkpoint(path := file_of(name, folder))
        works = [work for work, goals in GOALS[name].items() if goals.keys() & backends]
        theirs = llama_cpp(path, works, prompts, decodes)
        for backend in backends:
            if not (goals := {work: one[backend] for work, one in GOALS[name].items() if backend in one}):
                continue
            model = Model(deg.device(backend), checkpoint.config, checkpoint.weights(), "f16")
            default = model.order
            for work, goal in goals.items():
                ours = {}
                for model.order in dict.fromkeys([default, *orders] if work.sequences == 1 else [default]):
                    ours[model.order] = median_rate(model, work, decodes if work.steps else prompts)
                ratio = ours[default] / theirs[work]
                line = f"{name}, {work}: llama.cpp {theirs[work]:,.0f}, {backend} {ours[default]:,.0f} ({ratio:.2f}x)"
                line += "".join(f"; {order} {rate:,.0f}" for order, rate in ours.items() if order != default)
                line += f"  MISSES {goal}x" * (ratio < goal)
                line += "  MIXED IS TOO FAR AHEAD" * (ours.get("mixed", 0) > EXACT_WITHIN * ours[default])
                print(line, flush=True)
                place = {"model": name, "device": model.device.description, "backend": backend, "default": default}
                rows.append(place | asdict(work) | {"llama.cpp": theirs[work], "deg": ours})
                if output:
                    output.write_text(json.dumps(rows, indent=1))
            del model


if __name__ == "__main__":
    main()
