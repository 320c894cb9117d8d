"""A model's sizes, and the weights that they call for. Weights go by their names on Hugging Face."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]

SUPPORTED = {
    "model_type": ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text"),
    "hidden_act": ("silu",),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "rope_type": ("default", "linear", "llama3"),
    "quantization_config": (None,),
}
MOST_LAYERS, LARGEST_HEAD = 1024, 1024


def require(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"this example needs a model whose {name} is {' or '.join(map(repr, choices))}, not {value!r}")


@dataclass(frozen=True)
class Recurrence:
    """The sizes of Qwen3.5's gated delta rule, which stands in place of attention in some layers."""

    layers: tuple[int, ...]
    heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class Config:
    architecture: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    rotated: int
    """How many of a head's elements turn with the position."""
    vocabulary: int
    positions: int
    eps: float
    rope_theta: float
    rope_factors: tuple[float, ...] = (1.0,)
    """What divides the frequencies: one number, or one for each."""
    interleaved: bool = False
    """Whether an element turns with its neighbour, as in GGUF's llama, and not with the one half a head on."""
    stop_tokens: tuple[int, ...] = ()
    biased: str = ""
    """Which of the projections q, k, v and o have a bias."""
    experts: int = 0
    experts_used: int = 0
    expert_inner: int = 0
    dense_layers: tuple[int, ...] = ()
    """Those that have one MLP, though the model has experts."""
    renormalise: bool = True
    """Whether the weights of a token's experts sum to one."""
    recurrence: Recurrence | None = None

    def __post_init__(self) -> None:
        limits = {"layers": MOST_LAYERS, "head_size": LARGEST_HEAD, "rotated": self.head_size, "kv_heads": self.heads}
        sizes = ["layers", "width", "heads", "kv_heads", "head_size", "rotated", "vocabulary", "positions"]
        for name in sizes + ["experts", "experts_used"] * bool(self.experts):
            value, most = getattr(self, name), self.experts if name == "experts_used" else limits.get(name, 2**31 - 1)
            if not isinstance(value, int) or not 0 < value <= most:
                raise ValueError(f"the model's {name} should be a whole number from 1 to {most}, but is {value!r}")
        for name in ("eps", "rope_theta"):
            if not isinstance(value := getattr(self, name), int | float) or not value > 0:
                raise ValueError(f"the model's {name} should be a positive number, but is {value!r}")
        if self.rotated % 2 or self.heads % self.kv_heads:
            raise ValueError("the model's heads should divide among its kv_heads, and turn their elements in pairs")
        if len(self.rope_factors) not in (1, self.rotated // 2) or not all(one > 0 for one in self.rope_factors):
            raise ValueError(f"the model should have 1 or {self.rotated // 2} positive factors for its frequencies")

    @staticmethod
    def of(fields: dict[str, Any]) -> "Config":
        """From the contents of config.json."""
        fields = fields | fields.get("text_config", {})
        rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        fields = {"model_type": "llama"} | fields | rope
        fields["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
        for name, choices in SUPPORTED.items():
            require(name, fields.get(name, choices[0]), choices)
        architecture = {"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}.get(kind := fields["model_type"], kind)
        hybrid, heads, stops = architecture == "qwen35", fields["num_attention_heads"], fields.get("eos_token_id")
        head_size = fields.get("head_dim") or fields["hidden_size"] // max(heads, 1)
        rotated = int(head_size * fields.get("partial_rotary_factor", 0.25)) if hybrid else head_size
        numbers, theta = range(min(fields["num_hidden_layers"], MOST_LAYERS)), fields.get("rope_theta", 10000.0)
        dense, period = fields.get("mlp_only_layers") or (), fields.get("decoder_sparse_step") or 1
        return Config(
            architecture=architecture,
            layers=fields["num_hidden_layers"],
            width=fields["hidden_size"],
            inner=fields["intermediate_size"],
            heads=heads,
            kv_heads=fields.get("num_key_value_heads") or heads,
            head_size=head_size,
            rotated=rotated,
            vocabulary=fields["vocab_size"],
            positions=fields["max_position_embeddings"],
            eps=fields["rms_norm_eps"],
            rope_theta=theta,
            rope_factors=_rope_factors(fields, theta, min(rotated, LARGEST_HEAD)),
            stop_tokens=tuple(stops) if isinstance(stops, list) else () if stops is None else (stops,),
            biased="qkv" if architecture == "qwen2" else "qkvo" if fields.get("attention_bias") else "",
            experts=fields.get("num_experts") or fields.get("num_local_experts") or 0,
            experts_used=fields.get("num_experts_per_tok", 0),
            expert_inner=fields.get("moe_intermediate_size", 0),
            dense_layers=tuple(number for number in numbers if number in dense or (number + 1) % period),
            renormalise=fields.get("norm_topk_prob", False),
            recurrence=_recurrence(fields, numbers) if hybrid else None,
        )

    @property
    def norms_heads(self) -> bool:
        return self.architecture.startswith("qwen3")

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrence is not None and layer in self.recurrence.layers

    def is_sparse(self, layer: int) -> bool:
        return self.experts > 0 and layer not in self.dense_layers

    def frequencies(self) -> np.ndarray:
        return self.rope_theta ** -(np.arange(0, self.rotated, 2) / self.rotated) / np.array(self.rope_factors)

    def check_prompt(self, tokens: Sequence[int], more: int) -> None:
        """The last of `more` tokens is drawn and never read, so it needs no position."""
        if not 0 < len(tokens) <= self.positions:
            raise ValueError(f"a prompt should have from 1 to {self.positions} tokens, but has {len(tokens)}")
        if len(tokens) - 1 + more > self.positions:
            raise ValueError(f"the prompt and {more} more tokens exceed the model's {self.positions} positions")
        whole = int | np.integer
        for token in tokens:
            if not isinstance(token, whole) or not 0 <= token < self.vocabulary:
                raise ValueError(f"a token should be a whole number from 0 to {self.vocabulary - 1}, but is {token!r}")

    def shapes(self) -> dict[str, Shape]:
        """Of every weight but `lm_head.weight`, which may be absent, and else has the embeddings' shape."""
        shapes = {"model.embed_tokens.weight": (self.vocabulary, self.width), "model.norm.weight": (self.width,)}
        for number in range(self.layers):
            layer = {"input_layernorm.weight": (self.width,), "post_attention_layernorm.weight": (self.width,)}
            parts = layer | self._mixer_shapes(number) | self._mlp_shapes(number)
            shapes |= {f"model.layers.{number}.{name}": shape for name, shape in parts.items()}
        return shapes

    def _mixer_shapes(self, layer: int) -> dict[str, Shape]:
        shapes: dict[str, Shape]
        if (sizes := self.recurrence) and layer in sizes.layers:
            heads, values = sizes.value_heads, sizes.value_heads * sizes.value_size
            rows = {"qkv": sizes.channels, "z": values, "b": heads, "a": heads}
            shapes = {f"in_proj_{part}.weight": (count, self.width) for part, count in rows.items()}
            shapes |= {"conv1d.weight": (sizes.channels, 1, sizes.taps), "A_log": (heads,), "dt_bias": (heads,)}
            shapes |= {"norm.weight": (sizes.value_size,), "out_proj.weight": (self.width, values)}
            return {f"linear_attn.{name}": shape for name, shape in shapes.items()}
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        rows = {"q": queries * (2 if self.recurrence else 1), "k": keys, "v": keys, "o": self.width}
        shapes = {f"{part}_proj.weight": (n, queries if part == "o" else self.width) for part, n in rows.items()}
        shapes |= {f"{part}_proj.bias": (rows[part],) for part in self.biased}
        shapes |= {f"{part}_norm.weight": (self.head_size,) for part in "qk" * self.norms_heads}
        return {f"self_attn.{name}": shape for name, shape in shapes.items()}

    def _mlp_shapes(self, layer: int) -> dict[str, Shape]:
        sparse = self.is_sparse(layer)
        home, count, inner = ("mlp.experts", [self.experts], self.expert_inner) if sparse else ("mlp", [], self.inner)
        matrices = {"gate": (inner, self.width), "up": (inner, self.width), "down": (self.width, inner)}
        shapes = {f"{home}.{part}_proj.weight": (*count, *shape) for part, shape in matrices.items()}
        return shapes | ({"mlp.gate.weight": (self.experts, self.width)} if sparse else {})


def _rope_factors(fields: dict[str, Any], theta: float, rotated: int) -> tuple[float, ...]:
    if fields["rope_type"] != "llama3":
        return (fields["factor"] if fields["rope_type"] == "linear" else 1.0,)
    # Pairs that turn often within the first context keep their speed, those that turn seldom are slowed by `factor`,
    # and those between get a blend.
    turns = fields["original_max_position_embeddings"] * theta ** -(np.arange(0, rotated, 2) / rotated) / (2 * np.pi)
    speeds = np.interp(turns, [fields["low_freq_factor"], fields["high_freq_factor"]], [1 / fields["factor"], 1])
    return tuple((1 / speeds).tolist())


def _recurrence(fields: dict[str, Any], numbers: range) -> Recurrence:
    period = fields.get("full_attention_interval", 4)
    kinds = fields.get("layer_types") or ["linear_attention" if (number + 1) % period else "" for number in numbers]
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    layers = tuple(number for number, kind in enumerate(kinds) if kind == "linear_attention")
    return Recurrence(layers, *(fields[f"linear_{name}"] for name in names))
