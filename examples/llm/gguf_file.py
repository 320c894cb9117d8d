"""A model in a GGUF file."""

import re
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
import vocabulary
from config import Config, require
from tokenizers import Tokenizer
from weights import Stored

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe")
FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
FORMATS = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4")

NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "rope_freqs": "rope"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
}


def name_on_hugging_face(name: str) -> str:
    if found := re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", name):
        return f"model.layers.{found[1]}.{LAYER_NAMES.get(found[2], found[2])}.{found[3]}"
    stem, dot, kind = name.partition(".")
    return NAMES.get(stem, stem) + dot + kind


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        """The package's own reads nothing past the end of the file, and goes on."""
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if (end := int(offset) + np.dtype(dtype).itemsize * int(count)) > self.data.size:
            raise ValueError(f"it is cut short: it has {self.data.size:,} bytes, and needs at least {end:,}")
        return np.ndarray(int(count), dtype, self.data, int(offset))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    try:
        reader = _Reader(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError, RecursionError) as error:
        unknown = re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error))
        cause = f"a tensor has the unknown format {unknown[1]}" if unknown else error
        raise ValueError(f"{path} cannot be read as GGUF: {cause}") from None
    tensors = {}
    for tensor in reader.tensors:
        kind, shape = tensor.tensor_type.name.lower(), tuple(tensor.shape.tolist()[::-1])
        if kind not in (known := (*FLOATS, *FORMATS)):
            raise ValueError(f"'{tensor.name}' is in the format {kind}, and deg has only {', '.join(known)}")
        span, dtype = (path, tensor.data_offset, tensor.n_bytes), np.dtype(FLOATS.get(kind, np.uint8))
        tensors[name_on_hugging_face(tensor.name)] = Stored((span,), shape, dtype, "" if kind in FLOATS else kind)
    return fields, tensors


def _under(prefix: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in fields.items() if name.startswith(prefix)}


class GgufFile:
    dtype = "f16"

    def __init__(self, path: Path) -> None:
        fields, self.weights = _read(path)
        for number in range(2, fields.get("split.count", 1) + 1):
            if "-00001-of-" not in path.name:
                raise ValueError(f"{path} is one part of a model: give the first, with -00001-of- in its name")
            self.weights |= _read(path.with_name(path.name.replace("-00001-of-", f"-{number:05}-of-")))[1]
        require("architecture", architecture := fields["general.architecture"], ARCHITECTURES)
        self._vocabulary = {"model": "none", "pre": "default"} | _under("tokenizer.ggml.", fields)
        self.config = self._config(architecture, _under(f"{architecture}.", fields))
        if unknown := self.weights.keys() - self.config.shapes().keys() - {"lm_head.weight", "rope.weight"}:
            raise ValueError(f"{path} has a tensor that this example would leave out: '{min(unknown)}'")
        self.template: str | None = fields.get("tokenizer.chat_template")
        roles = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
        special, texts = vocabulary.special_tokens(self._vocabulary), self._vocabulary.get("tokens", [])
        self.special_texts = {f"{roles[role]}_token": texts[special[role]] for role in roles.keys() & special}

    def tokenizer(self) -> Tokenizer:
        return vocabulary.tokenizer_of(self._vocabulary)

    def _config(self, architecture: str, sizes: dict[str, Any]) -> Config:
        require("rope.scaling.type", scaling := sizes.get("rope.scaling.type", "linear"), ("none", "linear"))
        factor = sizes.get("rope.scaling.factor", sizes.get("rope.scale_linear")) if scaling == "linear" else None
        factors = np.asarray(self.weights.get("rope.weight", [1]), float).ravel() * (factor or 1)
        width, heads, experts = sizes["embedding_length"], sizes["attention.head_count"], sizes.get("expert_count", 0)
        head_size = sizes.get("attention.key_length") or width // max(heads, 1)
        inner = sizes.get("feed_forward_length", 0)
        return Config(
            architecture=architecture,
            layers=sizes["block_count"],
            width=width,
            inner=inner,
            heads=heads,
            kv_heads=sizes.get("attention.head_count_kv", heads),
            head_size=head_size,
            rotated=sizes.get("rope.dimension_count", head_size),
            vocabulary=self.weights["model.embed_tokens.weight"].shape[0],
            positions=sizes["context_length"],
            eps=sizes["attention.layer_norm_rms_epsilon"],
            rope_theta=sizes.get("rope.freq_base", 10000.0),
            rope_factors=tuple(factors.tolist()),
            interleaved=architecture == "llama",
            stop_tokens=vocabulary.stop_tokens(self._vocabulary),
            biased="".join(part for part in "qkvo" if f"model.layers.0.self_attn.{part}_proj.bias" in self.weights),
            experts=experts,
            experts_used=sizes.get("expert_used_count", 0),
            expert_inner=sizes.get("expert_feed_forward_length", inner),
        )
