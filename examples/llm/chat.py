"""Answers messages, each in several ways at once: python examples/llm/chat.py "Name a colour." --forks 4"""

import time

import click
from checkpoint import DEFAULT_MODEL, Checkpoint, plain_errors
from model import Model
from network import ORDERS, PAGE, pages_for
from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.progress import DownloadColumn, Progress
from server import Request, Sampling, Server, room_for, shared_length
from weights import check_weights

import deg

CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})
"""Left out of what is shown, or a model's text could drive the terminal."""


@click.command(context_settings={"show_default": True})
@click.argument("messages", nargs=-1, required=True)
@click.option("--model", "name", default=DEFAULT_MODEL, help="A GGUF file, a folder, or a name on Hugging Face.")
@click.option("--backend", help="triton, vulkan, webgpu or reference.  [default: the best present]")
@click.option("--dtype", type=click.Choice(["f32", "f16", "bf16"]), help="[default: f16 for GGUF, else bf16]")
@click.option("--forks", type=click.IntRange(1, 4096), default=3, help="How many answers to each message.")
@click.option("--tokens", type=click.IntRange(1), default=128, help="The most in an answer.")
@click.option("--temperature", type=click.FloatRange(0), default=0.7, help="0 is greedy.")
@click.option("--top-k", type=click.IntRange(0), default=0, help="Draws among this many best tokens. 0 is all.")
@click.option("--top-p", type=click.FloatRange(0, 1), default=1.0, help="Draws among the best that have this mass.")
@click.option("--min-p", type=click.FloatRange(0, 1), default=0.0, help="Drops tokens under this share of the best's.")
@click.option("--seed", type=click.IntRange(0, 2**30), default=0, help="The first fork's.")
@click.option("--batch", type=click.IntRange(1), default=64, help="The most answers at once. Others wait.")
@click.option("--order", type=click.Choice(ORDERS), help="Of sums; by default, what suits the device.")
def main(
    messages: tuple[str, ...], name: str, backend: str | None, dtype: str | None, forks: int, tokens: int,
    temperature: float, top_k: int, top_p: float, min_p: float, seed: int, batch: int, order: str | None,
) -> None:  # fmt: skip
    """Reads each of MESSAGES once, and streams several answers that share it."""
    console = Console(highlight=False, markup=False)
    with plain_errors():
        samplings = [Sampling(seed + fork, temperature, top_k, top_p, min_p) for fork in range(forks)]
        checkpoint, device = Checkpoint(name), deg.device(backend)
        config, weights, dtype = checkpoint.config, checkpoint.weights(), dtype or checkpoint.dtype
        prompts = [checkpoint.prompt(message) for message in messages]
        for prompt in prompts:
            config.check_prompt(prompt, tokens)
        sizes, total = server_sizes(prompts, forks, tokens, batch), check_weights(config, weights, dtype)
        room_for(*sizes).check(device, config, dtype, total)

        with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as progress:
            task = progress.add_task("Loading", total=total)
            model = Model(device, config, weights, dtype, order, lambda count: progress.advance(task, count))
        server = Server(model, *sizes)
        titles = {
            request: f"Message {number}, fork {fork}" if len(prompts) > 1 else f"Fork {fork}"
            for number, prompt in enumerate(prompts, 1)
            for fork, request in enumerate(server.submit(prompt, tokens, *samplings), 1)
        }
        seconds = stream(server, titles, checkpoint, console)
    count = sum(len(request.tokens) for request in titles)
    console.print(f"\n{count} tokens in {seconds:.2f} s: {count / seconds:.1f} tokens a second")
    console.print(f"{device.name} on {device.description}, {dtype}; {server.preparing:.1f} s more went to compiling")


def server_sizes(prompts: list[list[int]], forks: int, tokens: int, batch: int) -> tuple[int, int, int]:
    """The rows, the context and the pages that these answers need."""
    rows, context, pages = min(len(prompts) * forks, batch), max(map(len, prompts)) + tokens - 1, 0
    for prompt in prompts:
        shared = shared_length(prompt) // PAGE
        pages += shared + min(forks, rows) * (pages_for(len(prompt) + tokens - 1) - shared)
    return rows, context, min(pages, rows * pages_for(context))


def stream(server: Server, titles: dict[Request, str], checkpoint: Checkpoint, console: Console) -> float:
    """Shows the answers as they grow, until each has ended. Gives the seconds that they took."""

    def panel(request: Request, title: str) -> Panel:
        text = checkpoint.tokenizer.decode(request.tokens[:]).translate(CONTROLS)
        return Panel(console.render_str(text, emoji=False), title=title, title_align="left")

    with Live(
        console=console, get_renderable=lambda: Group(*map(panel, titles, titles.values())), refresh_per_second=10
    ):
        start = time.perf_counter()
        for _ in server:
            pass
        return time.perf_counter() - start - server.preparing


if __name__ == "__main__":
    main()
