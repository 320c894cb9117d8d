"""GGUF files in the shapes of well-known models, with random weights and no vocabulary, for timing."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np


@dataclass(frozen=True)
class Shape:
    format: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    experts: int = 0
    experts_used: int = 0


SHAPES = {
    "llama-8b": Shape("q4_k", 32, 4096, 14336, 32, 8, 128, 128256),
    "qwen3-30b-a3b": Shape("q4_k", 48, 2048, 768, 32, 4, 128, 151936, experts=128, experts_used=8),
    "smollm2-135m": Shape("f16", 30, 576, 1536, 9, 3, 64, 49152),
    "tiny": Shape("q4_k", 1, 256, 256, 4, 2, 64, 256, experts=4, experts_used=2),
}
DEVIATION = 0.02
_PERIOD = 100_003  # blocks. It is prime, so that neighbouring rows differ.


def _matrix(format: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if format == "f16":
        return np.resize(random.normal(0, DEVIATION, 64 * _PERIOD + 1).astype(np.float16), shape)
    # A value of q4_k is d * scale * code - dmin * low. With both factors 32, these d and dmin centre the 16 codes.
    blocks, d = random.integers(256, size=(_PERIOD, 144), dtype=np.uint8), DEVIATION / (32 * np.arange(16).std())
    blocks[:, :4] = np.array([d, 7.5 * d], np.float16).view(np.uint8)
    blocks[:, 4:16] = [0xA0] * 8 + [0] * 4
    return np.resize(blocks, (*shape[:-1], shape[-1] // 256 * 144))


def write_model(shape: Shape, path: Path) -> None:
    file, random = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "llama"), np.random.default_rng(0)
    file.add_tokenizer_model("none")
    file.add_vocab_size(shape.vocabulary)
    file.add_block_count(shape.layers)
    file.add_context_length(32768)
    file.add_embedding_length(shape.width)
    file.add_feed_forward_length(shape.inner)
    file.add_head_count(shape.heads)
    file.add_head_count_kv(shape.kv_heads)
    file.add_key_length(shape.head_size)
    file.add_value_length(shape.head_size)
    file.add_layer_norm_rms_eps(1e-5)

    width, queries, keys = shape.width, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    layer: dict[str, tuple[int, ...]] = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": (width, queries)}
    layer |= {f"attn_{part}": (queries if part == "q" else keys, width) for part in "qkv"}
    mlp = {"ffn_gate": (shape.inner, width), "ffn_up": (shape.inner, width), "ffn_down": (width, shape.inner)}
    if shape.experts:
        file.add_expert_count(shape.experts)
        file.add_expert_used_count(shape.experts_used)
        file.add_expert_feed_forward_length(shape.inner)
        layer |= {f"{name}_exps": (shape.experts, *sizes) for name, sizes in mlp.items()}
        layer |= {f"attn_{part}_norm": (shape.head_size,) for part in "qk"} | {"ffn_gate_inp": (shape.experts, width)}
    else:
        layer |= mlp
    tensors = {f"blk.{number}.{name}": sizes for number in range(shape.layers) for name, sizes in layer.items()}
    tensors |= {"output_norm": (width,)} | dict.fromkeys(("token_embd", "output"), (shape.vocabulary, width))

    matrices: dict[tuple[int, ...], np.ndarray] = {}  # Layers share them, or the writer would hold the whole file.
    for name, sizes in tensors.items():
        if len(sizes) == 1:
            file.add_tensor(f"{name}.weight", np.ones(sizes, np.float32))
        elif name.endswith("ffn_gate_inp"):
            file.add_tensor(f"{name}.weight", random.normal(0, 1 / math.sqrt(width), sizes).astype(np.float32))
        else:
            matrices[sizes] = matrices[sizes] if sizes in matrices else _matrix(shape.format, sizes, random)
            file.add_tensor(
                f"{name}.weight", matrices[sizes], raw_dtype=gguf.GGMLQuantizationType[shape.format.upper()]
            )
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
