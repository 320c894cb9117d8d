"""A model's weights on a device, the memory that its sequences need, and the forward pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from config import Config, Shape
from layers import Attention, Batch, DeltaNet, Experts, Mlp, Run, own
from weights import BYTES, Loader, Weights, check_room, check_weights

import deg
from deg import Array

PAGE = 16
"""The tokens in a page of the cache."""

ORDERS = ("few", "many", "mixed")
"""The count of rows that products order their sums for. `mixed` follows each step's, and so gives up the same bits."""
FEW_ROWS = 8
FUSED_ROWS = 16


def usual_order(device: deg.Device, dtype: str) -> str:
    """With matrix units, the order for many rows is about as quick for one."""
    has_units = device.name == "triton" or any(one.dtype == dtype for one in device.target.matrices)
    return "many" if has_units and dtype != "f32" and not device.software else "few"


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class Room:
    """The sizes of a `Memory`."""

    rows: int
    """Sequences at once."""
    context: int
    """The most tokens in one."""
    pages: int
    """For all of them together."""
    chunk: int
    """The most tokens in a step."""

    def caches(self, config: Config, dtype: str, layer: int) -> list[tuple[Shape, str]]:
        if (sizes := config.recurrence) and layer in sizes.layers:
            state = (self.rows, sizes.value_heads, sizes.key_size, sizes.value_size)
            return [((self.rows, sizes.taps - 1, sizes.channels), dtype), (state, "f32")]
        return [((2, self.pages, PAGE, config.kv_heads, config.head_size), dtype)]

    def nbytes(self, config: Config, dtype: str) -> int:
        """The activations' part is an estimate."""
        caches = [one for layer in range(config.layers) for one in self.caches(config, dtype, layer)]
        token = 24 * config.width + 3 * config.inner + config.experts_used * (3 * config.expert_inner + config.width)
        tables = self.rows * (config.vocabulary + pages_for(self.context)) + self.context * config.rotated
        arrays = [*caches, ((self.chunk, token), dtype), ((tables,), "f32")]
        return sum(math.prod(shape) * BYTES[kind] for shape, kind in arrays)

    def check(self, device: deg.Device, config: Config, dtype: str, weights: int) -> None:
        """Before `weights` bytes are loaded: refuses what will not fit, in all or as one buffer."""
        check_room(device, weights, self.nbytes(config, dtype))
        for shape, kind in {one for layer in range(config.layers) for one in self.caches(config, dtype, layer)}:
            device.zeros(shape, kind)


class Memory:
    """Pages of keys and values, recurrent states, and a step's activations."""

    def __init__(self, network: "Network", room: Room) -> None:
        self.device, self.dtype, self.chunk, config = network.device, network.dtype, room.chunk, network.config
        if self.device.capacity:  # Otherwise an allocation below fails, as soon.
            check_room(self.device, network.nbytes, room.nbytes(config, self.dtype))
        layers = range(config.layers)
        self.caches = [[self.device.zeros(*one) for one in room.caches(config, self.dtype, n)] for n in layers]
        self.states = [one for number in layers if config.is_recurrent(number) for one in self.caches[number]]
        self.table = self.device.zeros((room.rows, pages_for(room.context)), "i32")
        angles = np.outer(np.arange(room.context), config.frequencies())
        angles = angles[:, :, None] if config.interleaved else angles[:, None, :]
        self.turns = self.device.array(np.stack([np.cos(angles), np.sin(angles)], 1), "f32")
        self._buffers: dict[tuple[str, Shape], Array] = {}

    def begin(self, row: int, pages: list[int], parent: int | None = None) -> None:
        """Gives a row to a new sequence, with no state or with that of the row `parent`."""
        self.table[row, : len(pages)].write(pages)
        for pool in self.states:
            own.assign(None if parent is None else pool[parent].reshape(-1), y=pool[row].reshape(-1))

    def buffer(self, rows: int, name: str, *shape: int, dtype: str | None = None) -> Array:
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = self.device.zeros((self.chunk, *shape), dtype or self.dtype)
        return self._buffers[name, shape][:rows]


class Network:
    def __init__(
        self, device: deg.Device, config: Config, weights: Weights, dtype: str, order: str | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:  # fmt: skip
        """`progress` hears of the bytes of each weight as it is read."""
        self.device, self.config, self.dtype, self.order = device, config, dtype, order or usual_order(device, dtype)
        if self.order not in ORDERS or dtype not in BYTES:
            raise ValueError(f"the order should be one of {', '.join(ORDERS)}, and the type one of {', '.join(BYTES)}")
        self.nbytes = check_weights(config, weights, dtype)
        check_room(device, self.nbytes, 0)
        load, offset = Loader(device, weights, dtype, progress), config.recurrence is not None
        self.table = load.matrix("model.embed_tokens")
        self.head = load.matrix("lm_head") if load.has("lm_head.weight") else self.table
        self.mixers: list[Attention | DeltaNet] = []
        self.mlps: list[Mlp | Experts] = []
        self.norms: list[Array] = []
        for number in range(config.layers):
            layer = load.under(f"model.layers.{number}")
            if config.recurrence and config.is_recurrent(number):
                self.mixers.append(DeltaNet(layer.under("linear_attn"), config.recurrence, config.eps))
            else:
                self.mixers.append(Attention(layer.under("self_attn"), config))
            mlp = layer.under("mlp")
            self.mlps.append(Experts(mlp, config) if config.is_sparse(number) else Mlp(mlp))
            self.norms += [layer.norm(name, offset=offset) for name in ("input_layernorm", "post_attention_layernorm")]
        self.norms.append(load.norm("model.norm", offset=offset))

    def forward(self, memory: Memory, batch: Batch) -> Array:
        """Caches the batch's tokens, and gives what the LM head takes, for each."""
        rows, width, eps, norms = len(batch.token), self.config.width, self.config.eps, iter(self.norms)
        run = Run(batch, memory.table, memory.turns, self._few(rows), self._fuses(rows), partial(memory.buffer, rows))
        residual, x = run.buffer("residual", width, dtype="f32"), run.buffer("x", width)
        own.embed(self.table, batch.token, next(norms), eps=eps, residual=residual, y=x)
        for mixer, mlp, caches in zip(self.mixers, self.mlps, memory.caches, strict=True):
            for block, held in ((mixer, caches), (mlp, [])):
                parts, shares = block(run, x, *held)
                rescale = shares is not None and self.config.renormalise
                own.add_and_norm(parts, residual, next(norms), shares, eps=eps, rescale=rescale, y=x)
        return x

    def logits(self, x: Array, into: Array | None = None) -> Array:
        return (own.logits_small if self._few(len(x)) else own.logits)(x, self.head, y=into)

    def _few(self, rows: int) -> bool:
        return rows <= FEW_ROWS if self.order == "mixed" else self.order == "few"

    def _fuses(self, rows: int) -> bool:
        """On Hopper, Triton takes a sum's terms in order in any kernel, so fusing for a few rows changes no bit."""
        on_hopper = self.device.name == "triton" and self.device.target.architecture == "sm_90"
        return on_hopper and rows <= FUSED_ROWS and self.order != "few" and self.dtype != "f32"
