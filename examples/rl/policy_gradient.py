"""A few steps of policy gradient, which reward a model for using short words.

Each step samples with `generate`, and then scores the same tokens in one training pass. The update is on-policy only if
the two give the same log-probabilities. It prints their largest difference, for the model as it comes and patched.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import deg

QUESTIONS = ("Why is the sky blue?", "How does a spider make its web?")


def in_torch(logits: Tensor, token: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, token[..., None])[..., 0]


log_probability = deg.load(Path(__file__).with_suffix(".deg")).log_probability.with_backward(like=in_torch)


def sample(model: Any, prompts: Any, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The replies, which of their tokens are real, and the log-probabilities that they were drawn with."""
    drawn = model.eval().generate(
        **prompts, max_new_tokens=length, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    replies = drawn.sequences[:, prompts["input_ids"].shape[1] :]
    ends = torch.isin(replies, torch.tensor(model.generation_config.eos_token_id, device=replies.device)).long()
    return replies, ends.cumsum(1) - ends == 0, log_probability(torch.stack(drawn.logits, dim=1), replies)


def score(model: Any, prompts: Any, replies: Tensor, real: Tensor) -> Tensor:
    tokens = torch.cat([prompts["input_ids"], replies], dim=1)[:, :-1]
    mask = torch.cat([prompts["attention_mask"], real.long()], dim=1)[:, :-1]
    positions = (mask.cumsum(1) - 1).clamp(min=0)  # as `generate` counts them, which a patched model does anyway
    output = model.train()(tokens, mask, positions, use_cache=False, logits_to_keep=replies.shape[1])
    return log_probability(output.logits.float(), replies)


def train(model: Any, tokenizer: Any, options: argparse.Namespace) -> list[tuple[float, float]]:
    """The mean reward at each step, and the largest difference between sampling and scoring."""
    texts = [f"Q: {question}\nA:" for question in QUESTIONS for _ in range(options.group)]
    prompts = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(model.device)
    optimiser, found = torch.optim.AdamW(model.parameters(), lr=options.rate), []
    for _ in range(options.steps):
        replies, real, sampled = sample(model, prompts, options.tokens)
        answers = tokenizer.batch_decode(replies, skip_special_tokens=True)
        shares = [len(answer.split()) / max(len(answer), 1) for answer in answers]
        rewards = torch.tensor(shares, device=model.device).view(len(QUESTIONS), -1)
        advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
        scored = score(model, prompts, replies, real)
        optimiser.zero_grad()
        (-advantages * (scored - sampled).exp())[real].mean().backward()
        optimiser.step()
        found.append((float(rewards.mean()), float((scored.detach() - sampled)[real].abs().max())))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--group", type=int, default=8, help="replies to each question")
    parser.add_argument("--tokens", type=int, default=16, help="in a reply, at most")
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--backend", help="as for a kernel")
    options = parser.parse_args()
    if min(options.steps, options.tokens, options.group - 1) < 1:
        parser.error("it needs a step, a token, and two replies to compare")
    place = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    print("| Model | Step | Mean reward | Largest difference in log-probability |\n|---|--:|--:|--:|")
    for label in ("transformers", "with `deg.patch`"):
        torch.manual_seed(0)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
        model.to(place)
        if label != "transformers":
            deg.patch(model, options.backend)
        for step, (reward, difference) in enumerate(train(model, tokenizer, options), 1):
            print(f"| {label} | {step} | {reward:.3f} | {difference:.3g} |", flush=True)


if __name__ == "__main__":
    main()
