"""The blocks that a layer is made of. Each takes a step's tokens as rows, whatever sequences they belong to."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from config import Config, Recurrence
from weights import Loader

import deg
from deg import Array, ops

KERNELS = Path(__file__).with_name("llm.deg")
own = deg.load(KERNELS)


@dataclass(frozen=True)
class Batch:
    """One step's tokens. Token s is at `pos[s]` of the sequence in row `seq[s]` of the cache, or is padding if that
    position is negative. The step's b-th sequence is in row `slot[b]`, and has tokens `start[b]` to `start[b + 1]`.
    """

    token: Array
    seq: Array
    pos: Array
    slot: Array
    start: Array


@dataclass(frozen=True)
class Run:
    """What every block of one forward pass needs."""

    batch: Batch
    table: Array
    turns: Array
    few: bool
    """Whether products sum in the order that suits few rows."""
    fuses: bool
    """Whether a quantised SwiGLU is one call."""
    buffer: Callable[..., Array]
    """Gives a row for each token, by a name and a shape. All layers share these, so a recording holds one of each."""


Output = tuple[Array, Array | None]
"""What a block adds to the residual stream, as [tokens, parts, width], and the share of each if they are experts'."""


def parts_for(columns: int, depth: int) -> int:
    """With a few rows, a product has work for a core in each 64 columns of each part of its sum."""
    parts = 1
    while parts < 8 and parts * columns < 256 * 64 and depth % (parts * 1024) == 0:
        parts *= 2
    return parts


class Linear:
    """Several projections of one input, side by side. Neighbours in one format are one product."""

    def __init__(self, load: Loader, *names: str) -> None:
        self.name, self.products = names[0], []
        for _, group in itertools.groupby(names, load.format):
            joined = list(group)
            matrix, bias = load.matrix(*joined), None
            if any(load.has(f"{name}.bias") for name in joined):
                bias = load.device.array(np.concatenate([load.bias(name) for name in joined]), load.dtype)
            self.products.append((matrix, bias))
        self.columns = sum(len(matrix) for matrix, _ in self.products)

    def __call__(self, run: Run, x: Array) -> Array:
        return self.in_parts(run, x, 1)[:, 0]

    def in_parts(self, run: Run, x: Array, parts: int = 0) -> Array:
        """Gives [tokens, parts, columns], which the kernel that reads them adds up."""
        parts = parts or (1 if run.few else parts_for(self.columns, x.shape[1]))
        y, end = run.buffer(self.name, parts, self.columns), 0
        for matrix, bias in self.products:
            columns = y[:, :, end : (end := end + len(matrix))]
            if parts > 1:
                own.linear_in_parts(x, matrix, bias, y=columns)
            else:
                (ops.linear_small if run.few else ops.linear)(x, matrix, bias, y=columns[:, 0])
        return y


class Attention:
    def __init__(self, load: Loader, config: Config) -> None:
        self.config, self.norms = config, None
        self.qkv, self.output = Linear(load, "q_proj", "k_proj", "v_proj"), Linear(load, "o_proj")
        if config.norms_heads:
            self.norms = load.norm("q_norm", "k_norm", offset=config.recurrence is not None).reshape(2, -1)

    def __call__(self, run: Run, x: Array, cache: Array) -> Output:
        config, batch, heads = self.config, run.batch, self.config.heads
        if config.recurrence:  # Qwen3.5 follows each query with a gate for its output.
            qkv = run.buffer("ungated", 1, heads + 2 * config.kv_heads, config.head_size)
            gate = run.buffer("gate", heads, config.head_size)
            own.split_gates(self.qkv(run, x).reshape(len(x), -1, config.head_size), qkv=qkv[:, 0], gate=gate)
        else:
            qkv, gate = self.qkv.in_parts(run, x), None
            qkv = qkv.reshape(*qkv.shape[:2], -1, config.head_size)
        q, o = (run.buffer(name, heads, config.head_size) for name in "qo")
        eps = config.eps * config.norms_heads
        own.rotate_and_cache(qkv, run.turns, cache, run.table, batch.seq, batch.pos, self.norms, eps=eps, q=q)
        ops.ragged_attention(q, cache[0], cache[1], run.table, batch.seq, batch.pos, o=o)
        if gate is not None:
            own.gate_heads(o, gate)
        return self.output.in_parts(run, o.reshape(len(x), -1)), None


class DeltaNet:
    def __init__(self, load: Loader, sizes: Recurrence, eps: float) -> None:
        self.sizes, self.eps = sizes, eps
        self.mixed, self.gate = Linear(load, "in_proj_qkv", "in_proj_b", "in_proj_a"), Linear(load, "in_proj_z")
        self.taps = load.matrix("conv1d")[:, 0]
        self.log_rate, self.bias = (load.device.array(load.read(name), "f32") for name in ("A_log", "dt_bias"))
        self.norm, self.output = load.norm("norm"), Linear(load, "out_proj")

    def __call__(self, run: Run, x: Array, history: Array, states: Array) -> Output:
        sizes, batch, rows = self.sizes, run.batch, len(x)
        heads, keys = (sizes.value_heads, sizes.value_size), sizes.heads * sizes.key_size
        mixed, qkv = self.mixed(run, x), run.buffer("convolved", sizes.channels)
        ops.ragged_conv(mixed[:, : sizes.channels], self.taps, history, batch.slot, batch.start, activate=True, y=qkv)
        q, k = (qkv[:, first : first + keys].reshape(rows, sizes.heads, -1) for first in (0, keys))
        g, beta = (run.buffer(name, sizes.value_heads, dtype="f32") for name in ("g", "beta"))
        own.delta_gates(mixed[:, sizes.channels :].reshape(rows, 2, -1), self.log_rate, self.bias, g=g, beta=beta)
        v, o = qkv[:, 2 * keys :].reshape(rows, *heads), run.buffer("o", *heads)
        ops.ragged_delta_rule(q, k, v, g, beta, states, batch.slot, batch.start, o=o)
        gate = self.gate(run, x).reshape(rows, *heads)
        gated = ops.gated_rms_norm(o, gate, self.norm, eps=self.eps, y=run.buffer("gated", *heads))
        return self.output.in_parts(run, gated.reshape(rows, -1)), None


class Mlp:
    def __init__(self, load: Loader) -> None:
        self.down, self.joined = Linear(load, "down_proj"), None
        if load.format("gate_proj"):  # One wide product decodes its weights for twice the rows that two fused ones do.
            self.joined = Linear(load, "gate_proj", "up_proj")
        else:
            self.gate, self.up = load.matrix("gate_proj"), load.matrix("up_proj")
        self.inner = load.rows("up_proj")

    def __call__(self, run: Run, x: Array) -> Output:
        inner = run.buffer("inner", self.inner)
        if self.joined and run.fuses and len(self.joined.products) == 1:
            [(matrix, _)] = self.joined.products
            own.swiglu_rounded(x, matrix[: self.inner], matrix[self.inner :], y=inner)
        elif self.joined:
            own.silu_gate(self.joined(run, x).reshape(len(x), 2, -1), y=inner)
        else:
            (own.swiglu_small if run.few else ops.swiglu)(x, self.gate, self.up, y=inner)
        return self.down.in_parts(run, inner), None


class Experts:
    def __init__(self, load: Loader, config: Config) -> None:
        self.config, self.router, self.down = config, load.matrix("gate"), load.matrix("experts.down_proj")
        groups = itertools.groupby(("experts.gate_proj", "experts.up_proj"), load.format)
        self.gate_and_up = [load.matrix(*names) for _, names in groups]

    def __call__(self, run: Run, x: Array) -> Output:
        config, top, end = self.config, self.config.experts_used, 0
        # A router has too few columns to fill a device with the other order, at any number of rows.
        scores = own.logits_small(x, self.router, y=run.buffer("scores", config.experts, dtype="f32"))
        expert, share = run.buffer("expert", top, dtype="i32"), run.buffer("share", top, dtype="f32")
        own.choose_experts(scores, expert, share)
        both = run.buffer("gate_and_up", top, 2 * config.expert_inner)
        for matrix in self.gate_and_up:
            ops.expert_linear(x[:, None], matrix, expert, y=both[:, :, end : (end := end + matrix.shape[1])])
        inner = own.silu_gate(both.reshape(len(x), top, 2, -1), y=run.buffer("inner", top, config.expert_inner))
        return ops.expert_linear(inner, self.down, expert, y=run.buffer("parts", top, config.width)), share
