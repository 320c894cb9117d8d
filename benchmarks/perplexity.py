"""Compares examples/llm with llama.cpp on one GGUF file: a text's tokens, its perplexity, and a greedy answer.

    python benchmarks/perplexity.py model.gguf text.txt [--backend vulkan]

llama-tokenize, llama-perplexity and llama-completion must be on the PATH. As in llama-perplexity, the text is cut into
chunks, and the second half of each is scored.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import click
import numpy as np

import deg

sys.path.insert(0, str(Path(__file__).parent.parent / "examples" / "llm"))


def llama(tool: str, *arguments: object) -> tuple[str, str]:
    result = subprocess.run([f"llama-{tool}", *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL)
    out, log = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
    if result.returncode:
        raise click.ClickException(f"llama-{tool} failed:\n{log[-2000:]}")
    return out, log


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("path", type=click.Path(exists=True, dir_okay=False))
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--backend")
@click.option("--dtype", default="f16")
@click.option("--context", default=128, help="The tokens in a chunk.")
@click.option("--chunks", default=4)
@click.option("--prompt", default="The capital of France is")
@click.option("--tokens", default=16, help="In the greedy answer.")
def main(
    path: str, text: Path, backend: str | None, dtype: str, context: int, chunks: int, prompt: str, tokens: int
) -> None:
    from checkpoint import Checkpoint
    from model import Model
    from server import Sampling, Server

    checkpoint = Checkpoint(path)
    tokenizer, common = checkpoint.tokenizer, ("-m", path, "--no-escape")
    ours = tokenizer.encode(text.read_bytes().decode()).ids
    theirs = json.loads(llama("tokenize", *common, "-f", text, "--ids", "--log-disable")[0])
    print(f"tokens: deg {len(ours):,}, llama.cpp {len(theirs):,}, {'the same' if ours == theirs else 'DIFFERENT'}")

    model = Model(deg.device(backend), checkpoint.config, checkpoint.weights(), dtype)
    bos, quick = tokenizer.encode("").ids, (*common, "--no-warmup", "-t", 1)
    pieces = [bos + ours[first + len(bos) : first + context] for first in range(0, chunks * context, context)]
    perplexity = np.exp(-np.mean([model.score(piece)[context // 2 :] for piece in pieces], dtype=float))
    # llama-perplexity sometimes exits before its log has been written to the end.
    sizes = ("-c", context, "-b", context, "--chunks", chunks)
    logs = (llama("perplexity", *quick, "-f", text, *sizes) for _ in range(9))
    figures = (figure for log in logs for figure in re.findall(r"Final estimate: PPL = ([0-9.]+)", "".join(log)))
    print(f"perplexity: deg {perplexity:.4f}, llama.cpp {next(figures, 'gave none: is the text long enough?')}")

    words = tokenizer.encode(prompt).ids
    server = Server(model, 1, len(words) + tokens)
    [request] = server.submit(words, tokens, Sampling(temperature=0))
    list(server)
    flags = ("-p", prompt, "-n", tokens, "-c", 256, "--temp", 0, "-no-cnv", "--no-display-prompt")
    print(f"deg:       {tokenizer.decode(request.tokens).strip()!r}")
    print(f"llama.cpp: {llama('completion', *quick, *flags)[0].strip()!r}")
    sys.exit(ours != theirs)


if __name__ == "__main__":
    main()
