"""Answers one message in several ways at once: python examples/llm/chat.py "Name a colour." --forks 4"""

import time

import click
from checkpoint import DEFAULT_MODEL, Checkpoint, plain_errors
from model import Forks, Model
from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel

import deg


@click.command()
@click.argument("message")
@click.option("--model", "name", default=DEFAULT_MODEL, show_default=True, help="A name on Hugging Face, or a folder.")
@click.option("--backend", help="triton, vulkan, webgpu or reference.  [default: the best present]")
@click.option("--dtype", type=click.Choice(["f32", "f16", "bf16"]), default="bf16", show_default=True)
@click.option("--forks", type=click.IntRange(1), default=3, show_default=True, help="How many answers.")
@click.option("--tokens", type=click.IntRange(1), default=128, show_default=True, help="The most in an answer.")
@click.option("--temperature", type=click.FloatRange(0), default=0.7, show_default=True, help="0 is greedy.")
@click.option("--seed", type=click.IntRange(0, 2**30), default=0, show_default=True, help="The first fork's.")
def main(
    message: str, name: str, backend: str | None, dtype: str, forks: int, tokens: int, temperature: float, seed: int
) -> None:
    """Reads MESSAGE once, and streams several answers that share it."""
    console = Console(highlight=False, markup=False)
    with plain_errors():
        device = deg.device(backend)
        checkpoint = Checkpoint(name)
        with Console(stderr=True).status("Loading the weights and compiling the kernels"):
            model = Model(device, checkpoint.config, checkpoint.weights(), dtype)
            steps = Forks(model, model.read(checkpoint.prompt(message)), range(seed, seed + forks), temperature, tokens)
            device.synchronize()
        start = time.perf_counter()
        count = sum(map(len, stream(steps, forks, checkpoint, console)))
        seconds = time.perf_counter() - start
    console.print(f"\n{count} tokens in {seconds:.2f} s: {count / seconds:.1f} tokens a second")
    console.print(f"{device.name} on {device.description}, {dtype}")


def stream(steps: Forks, forks: int, checkpoint: Checkpoint, console: Console) -> list[list[int]]:
    """Shows the answers as they grow, until each has ended."""
    answers: list[list[int]] = [[] for _ in range(forks)]

    def panels() -> Group:
        texts = (console.render_str(checkpoint.tokenizer.decode(answer), emoji=False) for answer in answers)
        return Group(*(Panel(text, title=f"Fork {number}", title_align="left") for number, text in enumerate(texts, 1)))

    running = set(range(forks))
    with Live(console=console, get_renderable=panels, refresh_per_second=10):
        for tokens in steps:
            for fork in running:
                answers[fork].append(tokens[fork])
            running = {fork for fork in running if tokens[fork] not in checkpoint.config.stop_tokens}
            if not running:
                break
    return answers


if __name__ == "__main__":
    main()
