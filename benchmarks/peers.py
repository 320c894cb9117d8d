"""What a PyTorch user would run in place of each kernel. None of these gives a row the same bits in any batch."""

import importlib.util
import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import Workload

Peer = Callable[..., Any]
"""Takes a workload's tensors by name."""


def peers_of(work: Workload) -> dict[str, Peer]:
    match work.kernel:
        case "rms_norm":
            return {"torch": lambda x, w, **_: functional.rms_norm(x, w.shape, w, 1e-6)}
        case "kv_retain":
            return {
                "torch": lambda past_k, past_v, present_k, present_v: (present_k.copy_(past_k), present_v.copy_(past_v))
            }
        case "linear" | "linear_small":
            return {"cuBLAS, dense" if work.format else "cuBLAS": lambda x, w, y: torch.mm(x, w.T, out=y)}
        case "linear_fp8":
            return {"cuBLAS": _in_fp8}
        case "expert_linear":
            return {"grouped_mm, dense" if work.format else "grouped_mm": _grouped}
        case "token_logprobs":
            return {"torch.compile": torch.compile(_logprobs)}
        case "sample" if work.floats:
            return {"torch, by sorting": partial(_by_sorting, work.integers["top_k"][0] or None)}
        case "route":
            return {"torch": lambda logits, **_: logits.topk(work.scalars["top"]).values.float().softmax(-1)}
        case "swiglu":
            return {"cuBLAS": lambda x, w_gate, w_up, **_: functional.silu(x @ w_gate.T) * (x @ w_up.T)}
        case "fork_attention" if work.integers["plen"][0]:
            return {"FlashAttention cascade": partial(_cascade, len(set(work.integers["poff"])))}
        case "fork_attention":
            kinds = {"FlashAttention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
            return {name: partial(_own_keys, kind) for name, kind in kinds.items() if work.sizes["D"] <= 256}
        case "ragged_attention":
            last = dict(zip(work.integers["seq"], work.integers["pos"], strict=True))
            new = tuple(work.integers["seq"].count(row) for row in last)
            return {"FlashAttention, contiguous": partial(_varlen, new, tuple(at + 1 for at in last.values()))}
        case "fork_delta_rule" | "chunk_delta_rule" if importlib.util.find_spec("fla"):
            forms = {"FLA recurrent": "fused_recurrent", "FLA chunked": "chunk"}
            return {
                name: partial(_delta_rule, form)
                for name, form in forms.items()
                if work.sizes["L"] > 1 or form != "chunk"
            }
    return {}


def _in_fp8(x: Tensor, xs: Tensor, w: Tensor, ws: Tensor, y: Tensor) -> Tensor:
    """cuBLAS wants the scales of `x` by columns. They are random, so it reads them so as they lie."""
    return torch._scaled_mm(x, w.T, xs.view(xs.shape[::-1]).T, ws.T, out_dtype=y.dtype)


def _grouped(x: Tensor, w: Tensor, expert: Tensor, y: Tensor) -> Tensor:
    """Its time includes sorting the tokens by expert, and putting them back."""
    keys, rows = torch.sort(expert.view(-1))
    counts = torch.zeros(len(w), dtype=torch.int32, device=x.device).index_add_(0, keys, torch.ones_like(keys))
    products = torch._grouped_mm(x[:, 0].index_select(0, rows // expert.size(1)), w.mT, counts.cumsum(0).int())
    return y.flatten(0, 1).index_copy_(0, rows, products)


def _logprobs(x: Tensor, w: Tensor, target: Tensor, logprob: Tensor) -> Tensor:
    return (x @ w.T).float().log_softmax(-1).gather(1, target[:, None].long())


def _by_sorting(count: int | None, logits: Tensor, temperature: Tensor, top_p: Tensor, **_: Tensor) -> Tensor:
    scores, tokens = (logits / temperature[:, None]).sort(descending=True)
    odds = scores[:, :count].softmax(-1)
    odds = odds.masked_fill(odds.cumsum(-1) - odds >= top_p[:, None], 0)
    return tokens.gather(1, (odds / torch.empty_like(odds).exponential_()).argmax(-1, keepdim=True))


def _own_keys(kind: SDPBackend, q: Tensor, ok: Tensor, ov: Tensor, **_: Tensor) -> Tensor:
    with sdpa_kernel(kind):
        return functional.scaled_dot_product_attention(
            q.movedim(2, 1), ok, ov, is_causal=q.size(1) > 1, enable_gqa=True
        )


def _flash(queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Takes [batch, position, head, width]. Gives that, and the log-sum-exp as [batch, position, head, 1]."""
    lengths = queries.size(1), keys.size(1)
    result = torch.ops.aten._flash_attention_forward(queries, keys, values, None, None, *lengths, 0.0, causal, False)
    return result[0], result[1].mT.unsqueeze(-1)


def _cascade(prefixes: int, q: Tensor, pk: Tensor, pv: Tensor, ok: Tensor, ov: Tensor, **_: Tensor) -> Tensor:
    """The forks of each prefix attend to it as one long query, then each to its own keys, and the two are merged."""
    keys, values = (pool.unflatten(1, (prefixes, -1)).movedim(0, 2) for pool in (pk, pv))
    far, far_lse = _flash(q.reshape(prefixes, -1, *q.shape[2:]), keys, values, False)
    near, near_lse = _flash(q, ok.movedim(1, 2), ov.movedim(1, 2), True)
    far_share = (far_lse.reshape(near_lse.shape) - near_lse).sigmoid()
    return near.lerp(far.reshape(q.shape), far_share.to(q.dtype))


@cache
def _offsets(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def _varlen(new: tuple[int, ...], keys: tuple[int, ...], q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> Tensor:
    """It has no pages. They are random, so it reads them as they lie, as the sequences' keys in turn."""
    arguments = q, k.flatten(0, 1), v.flatten(0, 1), _offsets(new, q.device), _offsets(keys, q.device)
    return torch.ops.aten._flash_attention_forward(*arguments, max(new), max(keys), 0.0, True, False)[0]


def _delta_rule(form: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, h0: Tensor, **_: Tensor) -> Any:
    rule = getattr(importlib.import_module("fla.ops.gated_delta_rule"), f"{form}_gated_delta_rule")
    options = {"initial_state": h0, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(q, k, v, g=g, beta=beta, **options)
