"""A model in a folder, as Hugging Face stores it."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from config import Config, require
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from weights import Stored

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class Folder:
    dtype = "bf16"

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / "config.json").exists():
            raise FileNotFoundError(f"{path} holds no config.json; for a GGUF model, name the file itself")
        config, more = Config.of(self._json("config.json")), self._json("generation_config.json").get("eos_token_id")
        stops = (*config.stop_tokens, *(more if isinstance(more, list) else [] if more is None else [more]))
        self.config = dataclasses.replace(config, stop_tokens=tuple(dict.fromkeys(stops)))
        if not (files := sorted(path.glob("model*.safetensors"))):
            raise FileNotFoundError(f"{path} holds no model.safetensors")
        self.weights = _with_experts_stacked({name: one for file in files for name, one in _tensors(file).items()})

        settings = self._json("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:
            settings |= self._json("special_tokens_map.json")
        texts = {name: one.get("content") if isinstance(one, dict) else one for name, one in settings.items()}
        self.special_texts = {
            name: text for name, text in texts.items() if name.endswith("_token") and type(text) is str
        }
        template = settings.get("chat_template")
        if (separate := path / "chat_template.jinja").exists():
            template = separate.read_text(encoding="utf-8")
        elif isinstance(template, list):
            template = {one["name"]: one["template"] for one in template}["default"]
        self.template: str | None = template

    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_buffer((self.path / "tokenizer.json").read_bytes())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.path / name} is not a JSON object: {error}") from None


def _tensors(path: Path) -> dict[str, Stored]:
    """The file is a header's length, the header as JSON, and the data. safetensors checks it, and hides the offsets."""
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    with path.open("rb") as file:
        header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    tensors = {}
    for name, entry in header.items():
        if name.startswith(("model.", "lm_head.")):
            require(f"'{name}'", entry["dtype"], tuple(FLOATS))
            (first, end), dtype = entry["data_offsets"], np.dtype(FLOATS[entry["dtype"]])
            stored = Stored(((path, start + first, end - first),), tuple(entry["shape"]), dtype)
            tensors[name.replace("model.language_model.", "model.")] = stored
    return tensors


def _with_experts_stacked(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Experts are stored one by one, or together with gate and up as the halves of one matrix."""
    stacks: dict[str, dict[int, Stored]] = {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stacks.setdefault(found[1] + found[3], {})[int(found[2])] = tensor
        elif found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            (path, offset, length), parts = tensor.spans[0], found[2].split("_")
            count, rows, width = tensor.shape
            size, each = length // (count * len(parts)), (rows // len(parts), width)
            for place in range(count * len(parts)):
                stack = stacks.setdefault(f"{found[1]}.{parts[place % len(parts)]}_proj.weight", {})
                stack[place // len(parts)] = Stored(((path, offset + place * size, size),), each, tensor.dtype)
    for name, stack in stacks.items():
        ((shape, dtype), *others), numbers = {(one.shape, one.dtype) for one in stack.values()}, sorted(stack)
        if others:
            raise ValueError(f"the experts of '{name}' differ in shape or type")
        tensors[name] = Stored(tuple(stack[number].spans[0] for number in numbers), (len(stack), *shape), dtype)
    return tensors
