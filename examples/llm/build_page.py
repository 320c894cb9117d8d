"""Writes a static site that runs a model in a browser: python examples/llm/build_page.py -o site"""

import dataclasses
import hashlib
import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import gguf
import numpy as np
import vocabulary
from checkpoint import DEFAULT_MODEL, Checkpoint, plain_errors
from config import Config, Shape
from convert import write_gguf
from gguf_file import FLOATS, FORMATS
from layers import KERNELS
from model import Model
from server import Server, Step
from weights import Stored, Weights

import deg
import deg.specs
from deg.commands.compile import compile_specs

MESSAGE = "\0"
"""Stands for the user's message in the chat template."""
KINDS = {kind.value: (kind.name.lower(), *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}


@click.command(context_settings={"show_default": True})
@click.option("--model", "name", default=DEFAULT_MODEL, help="A GGUF file, a folder, or a name on Hugging Face.")
@click.option("--also", multiple=True, help="A GGUF file that visitors may open from their disk. Repeat for several.")
@click.option("--formats", is_flag=True, help="Lets visitors open these models in any other formats too.")
@click.option("-o", "site", type=click.Path(file_okay=False, path_type=Path), default="site")
def main(name: str, also: tuple[str, ...], formats: bool, site: Path) -> None:
    """Builds the models' kernels as WGSL, and puts them in a folder with the page and the first model's file."""
    with plain_errors(), tempfile.TemporaryDirectory() as folder:
        checkpoint, calls, file = Checkpoint(name), Path(folder, "calls.json"), site / "model.gguf"
        if checkpoint.path.is_dir():
            write_gguf(checkpoint, converted := Path(folder, file.name))
            checkpoint = Checkpoint(converted)
        checkpoints = [checkpoint, *map(Checkpoint, also)]
        templates = [template_of(one) for one in checkpoints]
        stored = checkpoint.weights()["model.embed_tokens.weight"].dtype
        dtype = next((name for name, kind in FLOATS.items() if kind == stored), "f16")
        with deg.trace(calls):
            for one in checkpoints:
                trace(one.config, one.weights(), dtype)
                for layer, weights in other_formats(one) if formats else ():
                    trace(layer, weights, dtype)
        arguments = [deg.specs.__path__[0], KERNELS, "--backend", "wgsl", "--from", calls, "-o", site / "generated"]
        compile_specs.main([str(argument) for argument in arguments], "deg-compile", standalone_mode=False)
        shutil.copytree(Path(__file__).with_name("web"), site, dirs_exist_ok=True)
        if checkpoint.path.resolve() != file.resolve():
            shutil.copyfile(checkpoint.path, file)
        with file.open("rb") as data:
            version = hashlib.file_digest(data, "sha256").hexdigest()
        description = {
            "name": Path(name).name,
            "file": file.name,
            "bytes": file.stat().st_size,
            "version": version,
            "dtype": dtype,
            "templates": templates,
            "kinds": {number: kind for number, kind in KINDS.items() if kind[0] in (*FLOATS, *FORMATS)},
            "splitters": vocabulary.SPLITTERS,
            "likeLlama3": vocabulary.LIKE_LLAMA3,
            "endings": vocabulary.ENDINGS,
        }
        (site / "model.json").write_text(json.dumps(description), encoding="utf-8")
    click.echo(f"Serve it with: python -m http.server --bind 127.0.0.1 --directory {site}")


def template_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The page has no Jinja, so it gets the text on each side of a message."""
    checkpoint.prompt("")  # An unknown tokenizer is refused here, and not by the page.
    if {path for weight in checkpoint.weights().values() for path, _, _ in weight.spans} != {checkpoint.path}:
        raise ValueError(f"the page opens a model that is one GGUF file, and {checkpoint.path} is not")
    text = checkpoint.chat_text(MESSAGE)
    trims = text == checkpoint.chat_text(f" {MESSAGE} ")
    return {"source": checkpoint.source.template, "around": text.split(MESSAGE), "trims": trims}


class Blank(Stored):
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.zeros(self.nbytes, np.uint8).reshape(*self.shape[:-1], -1)


def other_formats(checkpoint: Checkpoint) -> Iterator[tuple[Config, Weights]]:
    """One layer of blank weights, in each format, and with k or v in another, which parts their product."""
    config = dataclasses.replace(checkpoint.config, layers=1)
    shapes, widths = config.shapes(), {name: (values, size) for name, values, size in KINDS.values()}

    def blank(shape: Shape, format: str) -> Stored | np.ndarray:
        values, size = widths[format]
        if len(shape) == 1 or format in FLOATS or shape[-1] % values:
            return np.zeros(shape, np.float16)
        return Blank(((checkpoint.path, 0, math.prod(shape) // values * size),), shape, np.dtype(np.uint8), format)

    for format, odd in itertools.product(("f16", *FORMATS), ("", "k_proj", "v_proj")):
        other = "q8_0" if format == "f16" else "f16"
        choices = {name: "f16" if "mlp.gate." in name else other if odd and odd in name else format for name in shapes}
        yield config, {name: blank(shape, choices[name]) for name, shape in shapes.items()}


def trace(config: Config, weights: Weights, dtype: str) -> None:
    """Recording a step makes its calls, and runs none. Odd sizes get the variants that serve any size."""
    device = deg.device("reference")
    model = Model(device, config, weights, dtype, "few")
    server = Server(model, rows=2, context=33, pages=3)
    for filters in (False, True):
        Step(server, tokens=3, sequences=3, filters=filters)
    deg.ops.advance(device.zeros(3, "i32"))


if __name__ == "__main__":
    main()
