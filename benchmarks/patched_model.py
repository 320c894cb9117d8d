"""Whether a sequence's logits have the same bits alone and in a padded batch, with and without `deg.patch`.

The model has the shape of Llama 3.2 1B and random bf16 weights. `--tiny` runs a small one, which needs no GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import deg

FULL: dict[str, Any] = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip
TINY = FULL | {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}
LENGTHS = (512, 431, 377, 300, 256, 129, 64, 37)
STEPS = 8


def timed(work: Callable[[], Any], place: str) -> tuple[Any, float]:
    """The result, and the milliseconds that it took."""
    wait = torch.cuda.synchronize if place == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return result, 1000 * (time.perf_counter() - start)


def run(model: Any, tokens: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, float, float]:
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


def report(label: str, model: Any, tokens: torch.Tensor, mask: torch.Tensor, repeats: int) -> tuple[torch.Tensor, int]:
    batch, _, _ = run(model, tokens, mask)
    prefills, steps = zip(*(run(model, tokens, mask)[1:] for _ in range(repeats)), strict=True)
    differing, largest, total = 0, 0.0, 0
    for row in (1, len(mask) - 1):
        real = mask[row].bool()
        alone = run(model, tokens[row, real][None], mask[row, real][None])[0][0]
        differing += int((alone.view(torch.int16) != batch[row, real].view(torch.int16)).sum())
        largest = max(largest, float((alone.float() - batch[row, real].float()).abs().max()))
        total += alone.numel()
    cells = [f"{differing:,} of {total:,}", f"{largest:.3g}", f"{min(prefills):.1f}", f"{min(steps):.2f}"]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)
    return batch[-1, -1].float(), differing


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    if not tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU; try --tiny")
    place = "cuda" if torch.cuda.is_available() else "cpu"
    lengths = [STEPS + length // (32 if tiny else 1) for length in LENGTHS]
    torch.manual_seed(0)
    with torch.device(place):
        config = transformers.LlamaConfig(**TINY if tiny else FULL)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (len(lengths), lengths[0]))
        mask = (torch.arange(lengths[0], 0, -1) <= torch.tensor(lengths)[:, None]).long()
    machine = torch.cuda.get_device_name() if place == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{len(lengths)} left-padded prompts of up to {lengths[0] - STEPS} tokens, then {STEPS} decode steps\n")
    print("| Model | Logits that differ from the sequence alone | Largest difference | Prefill, ms | Decode step, ms |")
    print("|---|---|---|---|---|")
    want, _ = report("transformers", model, tokens, mask, 1 if tiny else 3)
    with deg.patch(model) as patch:
        got, differing = report("with `deg.patch`", model, tokens, mask, 1 if tiny else 3)
    print(f"\nRelative distance between the two models' last logits: {(got - want).norm() / want.norm():.2g}\n{patch}")
    raise SystemExit("the patched model's bits depend on the batch" if differing else 0)


if __name__ == "__main__":
    main()
