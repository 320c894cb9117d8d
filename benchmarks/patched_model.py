"""Times a dense and a mixture-of-experts model with and without `deg.patch`, and counts the bits that the batch moves.

Both have random bf16 weights, and run eagerly. `--tiny` runs small ones, which need no GPU.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import deg

MODELS: dict[str, dict[str, Any]] = {
    "dense": {  # Llama 3.2 1B
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
    },
    "experts": {  # 4 of the 48 layers of Qwen3-30B-A3B
        "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 4, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": True,
    },
}  # fmt: skip
TINY = {
    "vocab_size": 99, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
}  # fmt: skip
LENGTHS = (512, 431, 377, 300, 256, 129, 64, 37)
STEPS = 8
TRAINED = (4, 1024)


@dataclass(frozen=True)
class Costs:
    prefill: float
    decode_step: float
    training_step: float
    training_memory: float


GOALS = Costs(1, 1, 1.15, 1.15)
"""The most that each may be, as a share of the unpatched model's."""


def timed(work: Callable[[], Any], place: str) -> tuple[Any, float]:
    """The result, and the milliseconds that it took."""
    wait = torch.cuda.synchronize if place == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return result, 1000 * (time.perf_counter() - start)


@torch.no_grad()
def run(model: Any, tokens: Tensor, mask: Tensor) -> tuple[Tensor, float, float]:
    """Reads the prompts, then decodes the last tokens one by one. Gives all the logits and the two times."""
    # The unpatched model gets the right positions too, so that only its arithmetic can differ.
    positions, cache = (mask.cumsum(1) - 1).clamp(min=0), transformers.DynamicCache(config=model.config)
    parts, times = [], []
    prompt = tokens.shape[1] - STEPS
    for start, end in [(0, prompt), *((at, at + 1) for at in range(prompt, tokens.shape[1]))]:
        inputs = (tokens[:, start:end], mask[:, :end], positions[:, start:end], cache)
        output, spent = timed(partial(model, *inputs), tokens.device.type)
        parts.append(output.logits)
        times.append(spent)
    return torch.cat(parts, dim=1), times[0], statistics.median(times[1:])


def moved_bits(model: Any, tokens: Tensor, mask: Tensor) -> tuple[int, int]:
    """How many logits of two rows differ from those of the row alone, and how many there are."""
    batch, differing, total = run(model, tokens, mask)[0], 0, 0
    for row in (1, len(mask) - 1):
        real = mask[row].bool()
        alone = run(model, tokens[row, real][None], mask[row, real][None])[0][0]
        differing += int((alone.view(torch.int16) != batch[row, real].view(torch.int16)).sum())
        total += alone.numel()
    return differing, total


def training_step(model: Any, tokens: Tensor) -> tuple[float, float]:
    """The time of a forward and a backward pass, and their peak in GiB. An optimiser would add the same to both."""
    model.train()
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    _, spent = timed(lambda: model(tokens, labels=tokens, use_cache=False).loss.backward(), tokens.device.type)
    model.eval().zero_grad()
    return spent, torch.cuda.max_memory_allocated() / 2**30 if tokens.is_cuda else float("nan")


def measure(label: str, model: Any, tokens: Tensor, mask: Tensor, trained: Tensor, repeats: int) -> tuple[Costs, int]:
    differing, total = moved_bits(model, tokens, mask)
    prefills, steps = zip(*(run(model, tokens, mask)[1:] for _ in range(repeats)), strict=True)
    times, peaks = zip(*[training_step(model, trained) for _ in range(repeats + 1)][1:], strict=True)
    costs = Costs(min(prefills), min(steps), min(times), max(peaks))
    print(
        f"| {label} | {differing:,} of {total:,} | {' | '.join(f'{one:.2f}' for one in astuple(costs))} |", flush=True
    )
    return costs, differing


def compare(name: str, place: str, tiny: bool) -> list[str]:
    """Prints a model's rows, and gives the goals that it missed."""
    lengths = [STEPS + (length // 64 + 1 if tiny else length) for length in LENGTHS]
    settings: dict[str, Any] = {key: TINY.get(key, value) if tiny else value for key, value in MODELS[name].items()}
    torch.manual_seed(0)
    with torch.device(place):
        config = transformers.AutoConfig.for_model(**settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (len(lengths), lengths[0]))
        mask = (torch.arange(lengths[0], 0, -1) <= torch.tensor(lengths)[:, None]).long()
        given = (model, tokens, mask, torch.randint(config.vocab_size, (2, 8) if tiny else TRAINED), 1 if tiny else 5)
    before, _ = measure(f"{name}, transformers", *given)
    with deg.patch(model) as patch:
        after, differing = measure(f"{name}, with `deg.patch`", *given)
        verdict = patch.check()
    ratios = {key: getattr(after, key) / getattr(before, key) for key in vars(GOALS)}
    print(f"| {name}, ratio | | {' | '.join(f'{one:.2f}' for one in ratios.values())} |", flush=True)
    missed = [f"{key} is {one:.2f} times" for key, one in ratios.items() if not tiny and one > getattr(GOALS, key)]
    missed += ["its bits follow the batch"] * bool(differing) + [str(verdict)] * (not verdict)
    return [f"{name}: {one}" for one in missed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--model", choices=MODELS, help="only this one")
    options = parser.parse_args()
    if not options.tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU; try --tiny")
    place = "cuda" if torch.cuda.is_available() else "cpu"
    machine = torch.cuda.get_device_name() if place == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    columns = (
        "Logits that differ from the sequence alone | Prefill, ms | Decode step, ms | Training step, ms | Peak, GiB"
    )
    print(f"| Model | {columns} |\n|---{'|--:' * 5}|")
    missed = []
    for name in [options.model] if options.model else MODELS:
        missed += compare(name, place, options.tiny)
        gc.collect()
    raise SystemExit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
