"""A Llama model on deg's kernels alone. Its weights and caches stay on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from checkpoint import Config

import deg
from deg import Array, ops

KERNELS = Path(__file__).with_name("llm.deg")
own = deg.load(KERNELS)

Cache = list[tuple[Array, Array]]
"""Each layer's keys and values, as [rows, heads, slots, head size]."""


@dataclass(frozen=True)
class Layer:
    qkv: Array
    output: Array
    mlp_norm: Array
    gate: Array
    up: Array
    down: Array
    next_norm: Array
    """The next layer's first norm, or the model's last. It runs with the addition that ends this layer."""


@dataclass(frozen=True)
class Prompt:
    """All of it but the last token is cached. Each fork starts from that one, and so draws its own first token."""

    cache: Cache
    cached: int
    last_token: int


class Model:
    def __init__(self, device: deg.Device, config: Config, weights: Mapping[str, np.ndarray], dtype: str) -> None:
        self.device, self.config, self.dtype = device, config, dtype

        def upload(*names: str) -> Array:
            return device.array(np.concatenate([weights[f"{name}.weight"] for name in names]), dtype)

        names = [f"model.layers.{number}" for number in range(config.layers)]
        norms = [*(upload(f"{name}.input_layernorm") for name in names), upload("model.norm")]
        self.first_norm = norms[0]
        self.layers = [
            Layer(
                qkv=upload(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
                output=upload(f"{name}.self_attn.o_proj"),
                mlp_norm=upload(f"{name}.post_attention_layernorm"),
                gate=upload(f"{name}.mlp.gate_proj"),
                up=upload(f"{name}.mlp.up_proj"),
                down=upload(f"{name}.mlp.down_proj"),
                next_norm=next_norm,
            )
            for name, next_norm in zip(names, norms[1:], strict=True)
        ]
        self.table = upload("model.embed_tokens")
        self.head = upload("lm_head") if "lm_head.weight" in weights else self.table
        frequencies = config.rope_theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
        angles = np.outer(np.arange(config.positions), frequencies)
        self.cosines, self.sines = device.array(np.cos(angles), "f32"), device.array(np.sin(angles), "f32")

    def read(self, tokens: Sequence[int]) -> Prompt:
        if not 0 < len(tokens) <= self.config.positions:
            raise ValueError(f"a prompt should have from 1 to {self.config.positions} tokens, but has {len(tokens)}")
        cached = len(tokens) - 1
        cache, zero = self.new_cache(1, cached), self.device.zeros(1, "i32")
        earlier = self.device.array([tokens[:-1]], "i32")
        self.forward(earlier, cache, zero, self.new_cache(1, 0), zero, decoding=False)
        return Prompt(cache, cached, tokens[-1])

    def new_cache(self, rows: int, slots: int) -> Cache:
        shape = (rows, self.config.kv_heads, slots, self.config.head_size)
        return [(self.device.zeros(shape, self.dtype), self.device.zeros(shape, self.dtype)) for _ in self.layers]

    def forward(self, tokens: Array, cache: Cache, start: Array, prefix: Cache, before: Array, decoding: bool) -> Array:
        """Runs [rows, length] tokens, caching them from slot `start`. They follow `before` tokens of the one prefix."""
        linear, swiglu = (ops.linear_small, own.swiglu_small) if decoding else (ops.linear, ops.swiglu)
        config, (rows, length) = self.config, tokens.shape
        prefix_offset = self.device.zeros(rows, "i32")
        residual = ops.embedding(self.table, tokens)
        x = ops.rms_norm_llama(residual, self.first_norm, eps=config.eps)
        for layer, (keys, values), (prefix_keys, prefix_values) in zip(self.layers, cache, prefix, strict=True):
            qkv = linear(x, layer.qkv).reshape(rows, length, config.heads + 2 * config.kv_heads, config.head_size)
            q = own.rotate_and_cache(qkv, self.cosines, self.sines, start, before, keys, values)
            x = ops.fork_attention(q, prefix_keys[0], prefix_values[0], keys, values, start, prefix_offset, before)
            x = linear(x.reshape(rows, length, config.heads * config.head_size), layer.output)
            x = ops.add_rms_norm(x, residual, layer.mlp_norm, eps=config.eps)
            x = linear(swiglu(x, layer.gate, layer.up), layer.down)
            x = ops.add_rms_norm(x, residual, layer.next_norm, eps=config.eps)
        return x


class Forks:
    """Continuations of one prompt, one for each seed. They share its cache, and each keeps only its own tokens'."""

    def __init__(self, model: Model, prompt: Prompt, seeds: Sequence[int], temperature: float, steps: int) -> None:
        if prompt.cached + steps > model.config.positions:
            raise ValueError(
                f"the prompt and {steps} more tokens exceed the model's {model.config.positions} positions"
            )
        device, rows = model.device, len(seeds)
        self.steps_left = steps
        self.tokens = device.array([prompt.last_token] * rows, "i32")
        cache, position = model.new_cache(rows, steps), device.zeros(rows, "i32")
        before = device.array([prompt.cached] * rows, "i32")
        temperatures, row_seeds = device.array([temperature] * rows, "f32"), device.array(list(seeds), "i32")
        # The step leaves its tokens and positions where the next one reads them, so one recording serves for all.
        with device.record() as self._step:
            x = model.forward(self.tokens.reshape(rows, 1), cache, position, prompt.cache, before, decoding=True)
            self.logits = own.score_tokens(x, model.head)
            ops.sample(self.logits, temperatures, row_seeds, position, token=self.tokens)
            ops.advance(position)

    def __iter__(self) -> "Forks":
        return self

    def __next__(self) -> list[int]:
        """The next token of each fork."""
        if not self.steps_left:
            raise StopIteration
        self.steps_left -= 1
        self._step.replay()
        return self.tokens.numpy().tolist()
