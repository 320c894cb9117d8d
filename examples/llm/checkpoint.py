"""A Llama checkpoint as Hugging Face stores it: the sizes, the weights and the tokenizer."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import ml_dtypes  # noqa: F401  It teaches NumPy the type bfloat16, in which the weights are stored.
import numpy as np
from huggingface_hub import snapshot_download
from jinja2.sandbox import SandboxedEnvironment
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import deg

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_type": "default",
}


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    positions: int
    eps: float
    rope_theta: float
    stop_tokens: tuple[int, ...]

    @staticmethod
    def of(fields: dict[str, Any]) -> "Config":
        """From the contents of config.json."""
        rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
        fields = fields | rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
        for name, wanted in SUPPORTED.items():
            if fields.get(name, wanted) != wanted:
                raise ValueError(f"this example needs a model whose {name} is {wanted!r}, not {fields[name]!r}")
        heads, stops = fields["num_attention_heads"], fields.get("eos_token_id")
        return Config(
            layers=fields["num_hidden_layers"],
            heads=heads,
            kv_heads=fields.get("num_key_value_heads") or heads,
            head_size=fields.get("head_dim") or fields["hidden_size"] // heads,
            positions=fields["max_position_embeddings"],
            eps=fields["rms_norm_eps"],
            rope_theta=fields.get("rope_theta", 10000.0),
            stop_tokens=tuple(stops) if isinstance(stops, list) else () if stops is None else (stops,),
        )


@contextmanager
def plain_errors() -> Iterator[None]:
    """For a command: a bad checkpoint or a missing backend ends it with a message, and no traceback."""
    try:
        yield
    except KeyError as error:
        raise click.ClickException(f"the checkpoint has no {error}") from None
    except (deg.Error, OSError, SafetensorError, ValueError) as error:
        raise click.ClickException(str(error)) from None


class Checkpoint:
    def __init__(self, name_or_folder: str) -> None:
        self.folder = Path(name_or_folder)
        if not self.folder.is_dir():
            self.folder = Path(
                snapshot_download(name_or_folder, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
            )
        self.config = Config.of(json.loads(self._text("config.json")))
        self.tokenizer = Tokenizer.from_buffer((self.folder / "tokenizer.json").read_bytes())

    def weight_files(self) -> list[Path]:
        files = sorted(self.folder.glob("model*.safetensors"))
        if not files:
            raise FileNotFoundError(f"{self.folder} holds no model.safetensors")
        return files

    def weights(self) -> dict[str, np.ndarray]:
        return {name: weight for file in self.weight_files() for name, weight in load_file(file).items()}

    def chat_text(self, message: str) -> str:
        """The message as the user's turn of a chat. A model without a chat template just continues it."""
        settings = json.loads(self._text("tokenizer_config.json"))
        separate = (self.folder / "chat_template.jinja").exists()
        template = self._text("chat_template.jinja") if separate else settings.get("chat_template")
        if template is None:
            return message
        messages = [{"role": "user", "content": message}]
        jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        return jinja.from_string(template).render(settings, messages=messages, add_generation_prompt=True)

    def prompt(self, message: str) -> list[int]:
        return self.tokenizer.encode(self.chat_text(message), add_special_tokens=False).ids

    def _text(self, name: str) -> str:
        return (self.folder / name).read_text(encoding="utf-8")
