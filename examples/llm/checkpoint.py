"""A model as people have it: a GGUF file, a folder, or a name on Hugging Face. Opening one reads no weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import click
import jinja2.ext
from config import Config
from folder import Folder
from gguf_file import GgufFile
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from weights import Stored

import deg

__all__ = ["DEFAULT_MODEL", "Checkpoint", "Config", "plain_errors"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def plain_errors() -> Iterator[None]:
    """For a command: a bad checkpoint or a missing backend ends it with a message, and no traceback."""
    try:
        yield
    except (deg.Error, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} has no {error}") from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{path} has a setting of the wrong kind: {error}") from None


class Checkpoint:
    def __init__(self, name: str | Path) -> None:
        self.path = Path(name)
        if not self.path.exists() and self.path.suffix != ".gguf" and not self.path.is_absolute():
            from huggingface_hub import snapshot_download

            self.path = Path(snapshot_download(str(name), allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))
        self.folder = self.path if self.path.is_dir() else self.path.parent
        with _reading(self.path):
            self.source = Folder(self.path) if self.path.is_dir() else GgufFile(self.path)
        self.config: Config = self.source.config
        self.dtype = self.source.dtype
        """The type of activations that suits it."""

    def weights(self) -> dict[str, Stored]:
        return dict(self.source.weights)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with _reading(self.path):
            return self.source.tokenizer()

    def chat_text(self, message: str) -> str:
        """The message as the user's turn of a chat. A model without a chat template just continues it."""
        if self.source.template is None:
            return message
        chat = {"messages": [{"role": "user", "content": message}], "tools": None, "documents": None}
        try:
            template = _jinja().from_string(self.source.template)
            return template.render(self.source.special_texts | chat, add_generation_prompt=True)
        except Exception as error:  # A template is the checkpoint's own program, and may raise anything.
            raise ValueError(f"the chat template of {self.path} failed: {error}") from None

    def prompt(self, message: str) -> list[int]:
        """In a folder, a template writes its own BOS. llama.cpp adds one if the file asks and the text has none."""
        text = self.chat_text(message.encode(errors="replace").decode())
        bos = self.source.special_texts.get("bos_token", "")
        begun = self.source.template is not None and (isinstance(self.source, Folder) or text.startswith(bos))
        return self.tokenizer.encode(text, add_special_tokens=not begun).ids


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks an answer for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _jinja() -> ImmutableSandboxedEnvironment:
    """With what transformers offers a template."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, **more)

    extensions = [_Generation, jinja2.ext.loopcontrols]
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    jinja.filters["tojson"] = tojson
    jinja.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return jinja
