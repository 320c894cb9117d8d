"""Writes a static site that runs the model in a browser: python examples/llm/build_page.py -o site"""

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import click
from checkpoint import DEFAULT_MODEL, Checkpoint, plain_errors
from model import KERNELS, Forks, Model

import deg
import deg.specs
from deg.commands.compile import compile_specs

DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
MESSAGE = "\0"
"""Stands for the user's message in the chat template."""


@click.command()
@click.option("--model", "name", default=DEFAULT_MODEL, show_default=True, help="A name on Hugging Face, or a folder.")
@click.option("-o", "site", type=click.Path(file_okay=False, path_type=Path), default="site", show_default=True)
def main(name: str, site: Path) -> None:
    """Builds the model's kernels as WGSL, and puts them in a folder with the page and the weights."""
    with plain_errors(), tempfile.TemporaryDirectory() as folder:
        checkpoint, calls = Checkpoint(name), Path(folder, "calls.json")
        dtype = trace_one_layer(checkpoint, calls)
        arguments = [deg.specs.__path__[0], KERNELS, "--backend", "wgsl", "--from", calls, "-o", site / "generated"]
        compile_specs.main([str(argument) for argument in arguments], "deg-compile", standalone_mode=False)
        shutil.copytree(Path(__file__).with_name("web"), site, dirs_exist_ok=True)
        files = [checkpoint.folder / "tokenizer.json", *checkpoint.weight_files()]
        for file in files:
            shutil.copyfile(file, site / file.name)
        description = {
            "name": Path(name).name,
            "dtype": dtype,
            "config": dataclasses.asdict(checkpoint.config),
            "aroundMessage": checkpoint.chat_text(MESSAGE).split(MESSAGE),
            "files": [{"name": file.name, "bytes": file.stat().st_size} for file in files],
        }
        (site / "model.json").write_text(json.dumps(description, indent=1), encoding="utf-8")
    click.echo(f"Serve it with: python -m http.server --bind 127.0.0.1 --directory {site}")


def trace_one_layer(checkpoint: Checkpoint, calls: Path) -> str:
    """Every layer calls the same variants. Odd lengths get those that serve any length. Gives the weights' type."""
    weights = checkpoint.weights()
    dtype = DTYPES[weights["model.embed_tokens.weight"].dtype.name]
    model = Model(deg.device("reference"), dataclasses.replace(checkpoint.config, layers=1), weights, dtype)
    with deg.trace(calls):
        next(Forks(model, model.read([0] * 4), seeds=[0], temperature=0, steps=1))
    return dtype


if __name__ == "__main__":
    main()
