"""The workloads behind the published figures, as sizes of the library's kernels."""

import math
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

import deg
from deg import Format
from deg.compiler.front.spec import Parameter, Spec
from deg.compiler.ir import host

_GGUF = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4"]


@dataclass(frozen=True)
class Workload:
    name: str
    kernel: str
    sizes: dict[str, int]
    integers: dict[str, Any] = field(default_factory=dict)
    """The values of its integer tensors."""
    scalars: dict[str, Any] = field(default_factory=dict)
    wanted: tuple[str, ...] = ()
    """The optional tensors that it passes."""
    flops: float = 0
    format: Format | None = None
    """Of its tensor `w`, if that is packed."""
    floats: dict[str, float] = field(default_factory=dict)
    """The f32 tensors that hold one value throughout."""
    read: dict[str, float] = field(default_factory=dict)
    """The share that it reads of each tensor that it does not read whole."""

    def tensors(self, spec: Spec) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and type of each tensor that it passes, with `half` for the 16-bit type."""
        return {
            name: (
                _stored(parameter, tuple(host.evaluate(extent, self.sizes) for extent in parameter.shape)),
                "half"
                if parameter.type in ("T", "W", "U", "C")
                else {"G": "f32", "u4": "u8"}.get(parameter.type, parameter.type),
            )
            for name, parameter in spec.parameters.items()
            if parameter.is_tensor and (not parameter.optional or name in self.wanted)
        }

    def traffic(self, spec: Spec) -> int:
        """The bytes that it must read and write."""
        sizes = {"half": 2, "bf16": 2, "u8": 1, "e4m3": 1}
        packed = {"w": self.format.block_bytes / self.format.values} if self.format else {}
        return sum(
            round(math.prod(shape) * packed.get(name, sizes.get(dtype, 4)) * self.read.get(name, 1))
            * (2 if spec.parameters[name].kind == "inout" else 1)
            for name, (shape, dtype) in self.tensors(spec).items()
        )


def _stored(parameter: Parameter, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // 2) if parameter.type == "u4" else shape


def _norm(rows: int, width: int, kernel: str = "rms_norm") -> Workload:
    return Workload(f"{kernel} {rows}x{width}", kernel, {"R": rows, "C": width}, wanted=("w",))


def _linear(m: int, n: int, k: int, kernel: str = "linear") -> Workload:
    flops = 2 * m * n * k * (2 if kernel == "swiglu" else 1)
    return Workload(f"{kernel} M{m} N{n} K{k}", kernel, {"M": m, "N": n, "K": k}, flops=flops)


def _packed(name: str, m: int) -> Workload:
    work = _linear(m, 14336, 4096, "linear_small" if m <= 16 else "linear")
    format = (deg.ops if name in _GGUF else deg.load(Path(__file__).with_name("nf4.deg")))[name]
    assert isinstance(format, Format)
    return replace(work, name=f"{work.kernel} {name} M{m}", format=format)


def _fp8(m: int, n: int, k: int) -> Workload:
    return replace(_linear(m, n, k, "linear_fp8"), flops=m * n * k)  # fp8 runs at twice the rate of bf16


def _experts(tokens: int, name: str = "") -> Workload:
    """The gate and up projections of Qwen3-30B-A3B."""
    chosen = np.random.default_rng(0).random((tokens, 128)).argsort()[:, :8]
    format = deg.ops[name] if name else None
    assert format is None or isinstance(format, Format)
    return Workload(
        f"expert_linear {name or 'dense'} S{tokens}",
        "expert_linear",
        {"S": tokens, "J": 1, "TOP": 8, "E": 128, "N": 1536, "K": 2048},
        {"expert": chosen.tolist()},
        flops=2 * tokens * 8 * 1536 * 2048,
        format=format,
        read={"w": len(np.unique(chosen)) / 128},
    )


def _logprobs(m: int, v: int, k: int) -> Workload:
    targets = {"target": [row * 7919 % v for row in range(m)]}
    return Workload(
        f"token_logprobs M{m} V{v}", "token_logprobs", {"M": m, "V": v, "K": k}, targets, flops=2 * m * v * k
    )


def _forks(
    name: str, rows: int, queries: int, own: int, prefix: int = 0, prefixes: int = 1, head: int = 128
) -> Workload:
    sizes = {"B": rows, "L": queries, "HQ": 32, "HK": 8, "D": head, "P": max(prefix * prefixes, 1), "CAP": own}
    starts = [row * prefixes // rows * prefix for row in range(rows)]
    integers = {"qstart": [own - queries] * rows, "poff": starts, "plen": [prefix] * rows}
    flops = 4 * 32 * head * rows * queries * (prefix + own - (queries - 1) / 2)
    return Workload(f"fork_attention {name}", "fork_attention", sizes, integers, flops=flops)


def _paged(name: str, rows: int, queries: int, keys: int) -> Workload:
    slots = keys // 16
    sizes = {"B": rows, "L": queries, "HQ": 32, "HK": 8, "D": 128, "PAGES": rows * slots, "SIZE": 16, "SLOTS": slots}
    table = [[slot * rows + row for slot in range(slots)] for row in range(rows)]
    flops = 4 * 32 * 128 * rows * queries * (keys - (queries - 1) / 2)
    return Workload(
        f"paged_attention {name}", "paged_attention", sizes, {"table": table, "length": [keys] * rows}, flops=flops
    )


def _ragged(name: str, sequences: list[tuple[int, int]]) -> Workload:
    """Each sequence is its new tokens and all its keys. The pages are shuffled."""
    counts = [keys // 16 for _, keys in sequences]
    pages = iter(random.Random(0).sample(range(sum(counts)), sum(counts)))
    table = [[next(pages) if slot < count else 0 for slot in range(max(counts))] for count in counts]
    tokens = [(row, at) for row, (new, keys) in enumerate(sequences) for at in range(keys - new, keys)]
    sizes = {"S": len(tokens), "HQ": 32, "HK": 8, "D": 128, "PAGES": sum(counts), "SIZE": 16}
    sizes |= {"B": len(table), "SLOTS": max(counts)}
    integers = {"table": table, "seq": [row for row, _ in tokens], "pos": [at for _, at in tokens]}
    flops = 4 * 32 * 128 * sum(at + 1 for _, at in tokens)
    return Workload(f"ragged_attention {name}", "ragged_attention", sizes, integers, flops=flops)


def _decodes(count: int) -> Workload:
    return _ragged(f"{count} decodes", [(1, 256 + 64 * (n % 64)) for n in range(count)])


def _delta(rows: int, tokens: int, kernel: str = "fork_delta_rule") -> Workload:
    sizes = {"B": rows, "L": tokens, "H": 16, "HV": 32, "K": 128, "V": 128, "N": rows}
    return Workload(f"{kernel} B{rows} T{tokens}", kernel, sizes, {"h0_idx": list(range(rows))}, wanted=("store",))


def _pooled(kernel: str, name: str, lengths: list[int], entries: int) -> Workload:
    """Packed sequences of these lengths, whose states are scattered over a pool."""
    widths = {"D": 8192, "K": 4} if kernel == "ragged_conv" else {"H": 16, "HV": 32, "K": 128, "V": 128}
    sizes = {"B": len(lengths), "S": sum(lengths), "N": entries} | widths
    slots = random.Random(0).sample(range(entries), len(lengths))
    integers = {"slot": slots, "start": np.cumsum([0, *lengths]).tolist()}
    return Workload(f"{kernel} {name}, pool of {entries}", kernel, sizes, integers, read={"pool": len(slots) / entries})


def _sampling(rows: int, top_k: int, top_p: float, tokens: int = 151936) -> Workload:
    """The logits are noise, so top-p alone keeps most of a row: the slowest case."""
    integers = {"seed": list(range(rows)), "pos": [7] * rows, "top_k": [top_k] * rows}
    name, floats = f"sample {'top-k ' * bool(top_k)}top-p B{rows} V{tokens}", {"temperature": 0.7, "top_p": top_p}
    return Workload(name, "sample", {"B": rows, "V": tokens}, integers, wanted=("top_k", "top_p"), floats=floats)


WORKLOADS = [
    *(_norm(*shape) for shape in ((16384, 4096), (262144, 128), (16384, 2560), (8, 4096))),
    _norm(262144, 128, "gated_rms_norm"),
    Workload("qk_norm 8192x30x128", "qk_norm", {"S": 8192, "HQ": 30, "HK": 30, "D": 128}),
    Workload("kv_retain 8x8x8192x128", "kv_retain", {"B": 8, "H": 8, "CAP": 8192, "D": 128}),
    Workload("causal_conv_silu 4x2048x8192", "causal_conv_silu", {"B": 4, "L": 2048, "D": 8192, "K": 4}),
    Workload("merge_state 8192x32x128", "merge_state", {"P": 8192, "H": 32, "D": 128}, scalars={"base": 2.0}),
    *(_linear(m, 4096, 4096) for m in (1, 16, 128, 512, 4096)),
    *(_linear(*sizes) for sizes in ((16, 24576, 4096), (16, 4096, 12288), (8, 151936, 1024), (8192, 12288, 4096))),
    *(_linear(*sizes, "linear_small") for sizes in ((1, 4096, 4096), (16, 4096, 4096), (4, 1024, 8192))),
    _forks("fork-decode B64 P8192", 64, 1, 128, 8192),
    _forks("fork-decode B64 4xP2048", 64, 1, 128, 2048, 4),
    _forks("fork-query B64 L32 P4096", 64, 32, 32, 4096),
    _forks("decode B32 N4096", 32, 1, 4096),
    _forks("decode B1 N32768", 1, 1, 32768),
    _forks("prefill L4096", 1, 4096, 4096),
    _decodes(64),
    _ragged("48 decodes, 2 prefills", [*((1, 256 + 64 * n) for n in range(48)), (1008, 1008), (992, 4096)]),
    *(_delta(*sizes) for sizes in ((64, 1), (64, 32), (1, 4096))),
    _delta(1, 4096, "chunk_delta_rule"),
]

QUANTISED = [
    *(_packed(name, 1) for name in (*_GGUF, "nf4")),
    _packed("q4_k", 16),
    *(_packed(name, 512) for name in ("q4_k", "q8_0")),
    _fp8(16, 14336, 4096),
    _fp8(4096, 4096, 4096),
]

SERVING = [
    *(_experts(tokens) for tokens in (1, 64, 4096, 40960)),
    *(_experts(tokens, "q4_k") for tokens in (1, 512)),
    _logprobs(4096, 151936, 4096),
    *(_sampling(rows, top_k, 0.9) for top_k in (50, 0) for rows in (1, 64)),
    _sampling(64, 50, 0.9, 1519360),
    *(Workload(f"route S{s} E128", "route", {"S": s, "E": 128, "top": 8}, scalars={"top": 8}) for s in (1, 4096)),
]

# Kernels and sizes for which nothing was tuned.
OTHERS = [
    *(_linear(m, 4096, 4096, "swiglu") for m in (16, 4096)),
    *(
        Workload(f"linear_int4 M{m} N4096 K4096", "linear_int4", {"M": m, "N": 4096, "K": 4096, "GROUPS": 32})
        for m in (1, 16)
    ),
    Workload("sample 1x151936", "sample", {"B": 1, "V": 151936}, {"seed": [1], "pos": [0]}),
    _paged("decode B32 N4096", 32, 1, 4096),
    _paged("prefill L4096", 1, 4096, 4096),
    *(_delta(*sizes, "chunk_delta_rule") for sizes in ((1, 40960), (16, 512))),
    *(
        _pooled(kernel, *more)
        for kernel in ("ragged_delta_rule", "ragged_conv")
        for more in (
            ("64 decodes", [1] * 64, 64),
            ("64 decodes", [1] * 64, 640),
            ("48 decodes, 2 prefills", [1] * 48 + [1008, 992], 64),
        )
    ),
    _decodes(640),
    _ragged("63 short decodes, 1 of N131072", [*[(1, 256)] * 63, (1, 131072)]),
    _ragged("64 x 5 speculated tokens", [(5, 256 + 64 * n) for n in range(64)]),
    _forks("fork-decode B64 P8100", 64, 1, 128, 8100),
    *(_norm(16384, width) for width in (576, 1024, 5120)),
    *(_linear(m, width, width) for width in (576, 1024, 2560, 5120) for m in (8, 2048)),
    *(_forks(f"decode B32 N2048 D{head}", 32, 1, 2048, head=head) for head in (64, 256, 512)),
    *(_forks(f"prefill L2048 D{head}", 1, 2048, 2048, head=head) for head in (64, 256, 512)),
]

# What grows, and a workload before and after.
TENFOLD = [
    *(
        ("pool", _pooled(kernel, "64 decodes", [1] * 64, 64), _pooled(kernel, "64 decodes", [1] * 64, 640))
        for kernel in ("ragged_delta_rule", "ragged_conv")
    ),
    ("tokens", _experts(4096), _experts(40960)),
    ("sequences", _decodes(64), _decodes(640)),
    ("rows", _sampling(64, 50, 0.9), _sampling(640, 50, 0.9)),
    ("vocabulary", _sampling(64, 50, 0.9), _sampling(64, 50, 0.9, 1519360)),
    ("tokens", _delta(1, 4096, "chunk_delta_rule"), _delta(1, 40960, "chunk_delta_rule")),
    ("tokens", _logprobs(4096, 151936, 4096), _logprobs(40960, 151936, 4096)),
]
