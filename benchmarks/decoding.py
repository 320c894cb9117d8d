"""Times decoding with SmolLM2-135M's configuration and random weights: deg's example beside transformers.

    python benchmarks/decoding.py [--only triton --only eager] [--forks 1 --forks 64] [--json FILE]

A step is one token for each fork, chosen on the device and read by the host. The figure is the median step. Each
contender has a process of its own. They all compile at once, and then are timed one at a time.
"""

import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "examples" / "llm"))

SMOLLM2 = {
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
    "num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5,
    "rope_theta": 1e5, "tie_word_embeddings": True,
}  # fmt: skip
TINY = SMOLLM2 | {"hidden_size": 144, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 128}

BACKENDS = ("triton", "vulkan", "webgpu")
CONTENDERS = (*BACKENDS, "eager", "compiled")
GOALS = {"triton": 3, "vulkan": 3, "webgpu": 1}
"""Times as fast as eager transformers."""
WARM_STEPS = 4

Step = Callable[[], list[int]]


@dataclass(frozen=True)
class Workload:
    fields: dict[str, Any]
    dtype: str
    prompt: int
    steps: int
    forks: int

    def tokens(self) -> list[int]:
        return np.random.default_rng(0).integers(self.fields["vocab_size"], size=self.prompt).tolist()


def random_weights(fields: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    hidden, inner = fields["hidden_size"], fields["intermediate_size"]
    kv = hidden // fields["num_attention_heads"] * fields["num_key_value_heads"]
    layer = {
        "self_attn.q_proj": (hidden, hidden), "self_attn.k_proj": (kv, hidden), "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden), "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner), "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,),
    }  # fmt: skip
    shapes = {f"layers.{n}.{name}": shape for n in range(fields["num_hidden_layers"]) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in (shapes | {"embed_tokens": (fields["vocab_size"], hidden), "norm": (hidden,)}).items():
        yield f"model.{name}.weight", (random.random(shape, np.float32) - 0.5) * 0.07 + (len(shape) == 1)


def deg_step(backend: str, work: Workload) -> tuple[Step, str]:
    from checkpoint import Config
    from model import Forks, Model

    import deg

    device = deg.device(backend)
    model = Model(device, Config.of(work.fields), dict(random_weights(work.fields)), work.dtype)
    forks = Forks(model, model.read(work.tokens()), range(work.forks), 0.7, WARM_STEPS + work.steps)
    return forks.__next__, device.description


def transformers_step(compiled: bool, work: Workload) -> tuple[Step, str]:
    """A bare greedy loop, which is quicker than `generate`. Each fork has its own copy of the prompt's cache."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    place = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[work.dtype]
    config = transformers.LlamaConfig(**work.fields)
    with torch.device(place):
        model = transformers.LlamaForCausalLM(config).to(dtype).eval()
    cache: Any
    if compiled:
        cache = transformers.StaticCache(config=config, max_cache_len=work.prompt + WARM_STEPS + work.steps)
    else:
        cache = transformers.DynamicCache(config=config)
        # cuDNN's attention makes a plan for each new length, which with a growing cache is every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    prompt = torch.tensor([work.tokens()] * work.forks, device=place)
    model(prompt[:, :-1], past_key_values=cache, logits_to_keep=1)
    tokens, position = prompt[:, -1:].clone(), torch.full((1, 1), work.prompt - 1, device=place)

    def choose(tokens: Any, position: Any) -> Any:
        return model(tokens, position_ids=position, past_key_values=cache).logits.argmax(-1)

    run = torch.compile(choose, mode="reduce-overhead", dynamic=False) if compiled else choose

    def step() -> list[int]:
        tokens.copy_(run(tokens, position))
        position.add_(1)
        return tokens[:, 0].tolist()

    name = torch.cuda.get_device_name() if place == "cuda" else "CPU"
    return step, f"{name}, transformers {transformers.__version__}"


def contend(name: str, work: Workload, parent: Connection) -> None:
    """Says that it is ready, waits for its turn, and sends its result. Either message may be an error."""
    try:
        step, device = deg_step(name, work) if name in BACKENDS else transformers_step(name == "compiled", work)
        for _ in range(WARM_STEPS):
            step()
        parent.send({})
        parent.recv()
        times = []
        for _ in range(work.steps):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        parent.send({"step_ms": statistics.median(times) * 1e3, "device": device})
    except Exception as error:
        parent.send({"error": f"{type(error).__name__}: {error}"})


def answer(child: Connection, deadline: float) -> dict[str, Any]:
    try:
        return child.recv() if child.poll(max(deadline - time.monotonic(), 0)) else {"error": "it took too long"}
    except EOFError:
        return {"error": "its process died"}


def race(entries: list[tuple[str, Workload]], limit: float) -> Iterator[dict[str, Any]]:
    spawn = multiprocessing.get_context("spawn")
    children = []
    for name, work in entries:
        ours, theirs = spawn.Pipe()
        process = spawn.Process(target=contend, args=(name, work, theirs))
        process.start()
        theirs.close()
        children.append((process, ours))
    try:
        deadline = time.monotonic() + limit
        failures = [answer(pipe, deadline) for _, pipe in children]
        for (process, _), failure in zip(children, failures, strict=True):
            if failure:
                process.kill()
        for (name, work), (process, pipe), failure in zip(entries, children, failures, strict=True):
            if not failure:
                pipe.send("go")
            result = failure or answer(pipe, time.monotonic() + limit)
            process.join(10)  # Its exit should not disturb the next one's timing.
            yield {"contender": name, "forks": work.forks, **result}
    finally:
        for process, _ in children:
            process.kill()


def describe(row: dict[str, Any], eager_ms: float | None) -> str:
    line = f"{row['forks']:3} forks  {row['contender']:9}"
    if "error" in row:
        return f"{line} FAILED: {row['error'][:1000]}"
    line += f"{row['step_ms']:8.2f} ms a step {row['forks'] / row['step_ms'] * 1e3:9,.0f} tokens/s"
    if eager_ms:
        ratio, goal = eager_ms / row["step_ms"], GOALS.get(row["contender"], 0)
        line += f" {ratio:6.2f}x eager" + f" (misses the goal of {goal}x)" * (ratio < goal)
    return f"{line}  {row['device']}"


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(CONTENDERS), multiple=True, default=CONTENDERS, help="Repeat for several.")
@click.option("--forks", type=click.IntRange(1), multiple=True, default=(1, 64), show_default=True)
@click.option("--prompt", type=click.IntRange(2), default=512, show_default=True, help="Its length in tokens.")
@click.option("--steps", type=click.IntRange(1), default=60, show_default=True)
@click.option("--dtype", type=click.Choice(["f32", "f16", "bf16"]), default="bf16", show_default=True)
@click.option("--limit", default=240.0, show_default=True, help="Seconds that a contender may take to get ready.")
@click.option("--tiny", is_flag=True, help="A one-layer model, to try the script without a GPU.")
@click.option("--json", "path", type=click.Path(dir_okay=False, path_type=Path), help="Also write the results here.")
def main(
    only: tuple[str, ...], forks: tuple[int, ...], prompt: int, steps: int, dtype: str, limit: float, tiny: bool,
    path: Path | None,
) -> None:  # fmt: skip
    names = sorted(set(only), key=lambda name: (name != "eager", CONTENDERS.index(name)))
    entries = [(name, Workload(TINY if tiny else SMOLLM2, dtype, prompt, steps, n)) for n in forks for name in names]
    rows, eager = [], {}
    for row in race(entries, limit):
        rows.append(row)
        if row["contender"] == "eager":
            eager[row["forks"]] = row.get("step_ms")
        print(describe(row, eager.get(row["forks"])), flush=True)
        if path:
            path.write_text(json.dumps(rows, indent=1))
    sys.exit(any("error" in row for row in rows))


if __name__ == "__main__":
    main()
