"""What each library kernel should give, in plain PyTorch and in f64. Nothing here goes through deg's compiler.

A formula takes a call's arguments as one namespace, and returns the tensors that the kernel writes.
"""

import math
from types import SimpleNamespace

import gguf
import numpy as np
import torch
import torch.nn.functional as F

from deg.blocks import Blocks
from deg.checking import compare, tolerances_for

_TORCH_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def assert_follows_formula(formula, trial, got):
    tolerances = tolerances_for(trial.program, trial.case)
    wanted = _expected(formula, trial.arguments)
    assert wanted.keys() == got.keys()
    for name, want in wanted.items():
        compare(got[name], want, tolerances[name], name)


def _expected(formula, arguments):
    """The formula's results for NumPy arguments, which include the outputs and every optional input."""
    a = SimpleNamespace(**{key: _tensor(value) for key, value in arguments.items()})
    a.type_of = lambda key: _TORCH_TYPES[arguments[key].dtype.name]
    a.rounded = lambda value, like: value.to(a.type_of(like)).double()
    a.get = lambda key, default: arguments.get(key, default)
    return {key: value.numpy().astype(arguments[key].dtype) for key, value in formula(a).items()}


def _tensor(value):
    if isinstance(value, Blocks):
        value = gguf.dequantize(value.raw, gguf.GGMLQuantizationType[value.format.name.upper()])
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(value.astype({"b": bool, "i": np.int64, "u": np.int64}.get(value.dtype.kind, np.float64)))


def _rms(x, a):
    return F.rms_norm(x, x.shape[-1:], eps=a.get("eps", 1e-6))


def rms_norm(a):
    return {"y": _rms(a.x, a) * a.w}


def rms_norm_qwen(a):
    return {"y": _rms(a.x, a) * (1 + a.w)}


def rms_norm_llama(a):
    return {"y": a.w * a.rounded(_rms(a.x, a), "x")}


def gated_rms_norm(a):
    scaled = rms_norm_llama(a)["y"]
    return {"y": (a.rounded(scaled, "x") if a.type_of("w") == a.type_of("x") else scaled) * F.silu(a.gate)}


def qk_norm(a):
    return {"q": _rms(a.q, a) * a.qw, "k": _rms(a.k, a) * a.kw}


def add_rms_norm(a):
    total = a.rounded(a.x + a.residual, "x")
    return {"residual": total, "y": a.w * a.rounded(_rms(total, a), "x")}


def layer_norm(a):
    return {"y": F.layer_norm(a.x, a.x.shape[-1:], a.w, a.bias, a.get("eps", 1e-5))}


def softmax(a):
    return {"y": a.x.softmax(-1)}


def linear(a):
    return {"y": F.linear(a.x, a.rounded(a.w, "x"), a.bias)}


linear_small = linear


def swiglu(a):
    return {"y": F.silu(F.linear(a.x, a.w_gate)) * F.linear(a.x, a.w_up)}


def linear_int4(a):
    width = a.x.shape[-1]
    values = torch.stack([a.wq % 16, a.wq // 16], -1).flatten(1)[:, :width]
    scales = a.scales.repeat_interleave(a.get("group", width // a.scales.shape[1]), 1)[:, :width]
    return {"y": F.linear(a.x, a.rounded((values - 8) * scales, "x"))}


def linear_fp8(a):
    (columns, depth), spread = a.w.shape, lambda scales, axis: scales.repeat_interleave(128, axis)
    return {"y": F.linear(a.x * spread(a.xs, 1)[:, :depth], a.w * spread(spread(a.ws, 0), 1)[:columns, :depth])}


def quantize_fp8(a):
    depth = a.x.shape[1]
    scales = (F.pad(a.x, (0, -depth % 128)).unflatten(1, (-1, 128)).abs().amax(-1) / 448).float().double()
    return {"q": a.x / scales.repeat_interleave(128, 1)[:, :depth], "xs": scales}


def embedding(a):
    known = (a.ids >= 0) & (a.ids < len(a.table))
    return {"y": F.embedding(a.ids * known, a.table) * known[..., None]}


def rope(a):
    half = a.cosines.shape[1]
    turns = torch.complex(a.cosines, a.sines)[a.pos].unsqueeze(-2)
    turned = torch.complex(a.x[..., :half], a.x[..., half : 2 * half]) * turns
    return {"y": torch.cat([turned.real, turned.imag, a.x[..., 2 * half :]], -1)}


def kv_retain(a):
    return {"present_k": a.past_k, "present_v": a.past_v}


def _appended(cache, new, pos):
    cache = cache.clone()
    for row, start in enumerate(pos.expand(len(cache)).tolist()):
        for slot, token in enumerate(new[row], start):
            if 0 <= slot < cache.shape[2]:
                cache[row, :, slot] = token
    return cache


def kv_append(a):
    return {"cache_k": _appended(a.cache_k, a.key, a.pos), "cache_v": _appended(a.cache_v, a.value, a.pos)}


def kv_update(a):
    return {"present_k": _appended(a.past_k, a.key, a.pos), "present_v": _appended(a.past_v, a.value, a.pos)}


def _causal(now, count, window):
    """[queries, keys]: whether the query at each position of `now` sees each of `count` keys."""
    age = now[:, None] - torch.arange(count)
    return (age >= 0) & (age < (window or math.inf))


def _attend(a, row, k, v, seen, change=lambda scores: scores, sink=None):
    """One row's attention over k and v of [heads, keys, D]. Gives [queries, heads, D] and the log-sum-exp."""
    q = a.q[row].transpose(0, 1)
    k, v = (part.repeat_interleave(len(q) // len(k), 0) for part in (k, v))
    scores = change(q @ k.mT * a.get("scale", q.shape[-1] ** -0.5)).masked_fill(~seen, -math.inf)
    lse = scores.logsumexp(-1) if sink is None else torch.logaddexp(scores.logsumexp(-1), sink[:, None])
    weights = (scores - lse[..., None]).exp().nan_to_num()
    return (weights @ v).transpose(0, 1), lse.T


def _stacked(rows, names=("o", "lse")):
    return {name: torch.stack(parts) for name, parts in zip(names, zip(*rows, strict=True), strict=False)}


def fork_attention(a):
    rows = []
    for row, (start, offset, length) in enumerate(zip(a.qstart, a.poff, a.plen, strict=True)):
        k = torch.cat([a.pk[:, offset : offset + length], a.ok[row]], 1)
        v = torch.cat([a.pv[:, offset : offset + length], a.ov[row]], 1)
        now = length + start + torch.arange(a.q.shape[1])
        rows.append(_attend(a, row, k, v, _causal(now, k.shape[1], a.get("window", 0))))
    return _stacked(rows)


def attention(a):
    queries, keys = a.q.shape[1], a.k.shape[1]
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if a.get("causal", False) else keys)
    return _stacked([_attend(a, row, *(x[row].transpose(0, 1) for x in (a.k, a.v)), seen) for row in range(len(a.q))])


def cached_attention(a):
    rows = []
    for row, shift in enumerate(a.shift):
        k, v = a.k[row, :, shift:], a.v[row, :, shift:]
        rows.append(_attend(a, row, k, v, _causal(a.pos[row], k.shape[1], a.get("window", 0))))
    return _stacked(rows, ["o"])


def paged_attention(a):
    rows, cap = [], a.get("softcap", 0)
    for row, (pages, length) in enumerate(zip(a.table, a.length, strict=True)):
        k, v = (x[pages].flatten(0, 1).transpose(0, 1) for x in (a.k, a.v))
        now = torch.arange(length - a.q.shape[1], length)
        alibi = a.slope[:, None, None] * (torch.arange(k.shape[1]) - now[:, None])

        def change(scores, alibi=alibi):
            return (cap * torch.tanh(scores / cap) if cap else scores) + alibi

        rows.append(_attend(a, row, k, v, _causal(now, k.shape[1], a.get("window", 0)), change, a.sink))
    return _stacked(rows, ["o"])


def _merged(values, sums, base):
    """Merges along the first axis."""
    natural = sums * math.log(base)
    return (natural.softmax(0)[..., None] * values).sum(0), natural.logsumexp(0) / math.log(base)


def merge_state(a):
    return dict(zip("vs", _merged(torch.stack([a.va, a.vb]), torch.stack([a.sa, a.sb]), a.base), strict=True))


def merge_state_in_place(a):
    v, s = _merged(torch.stack([a.v, a.vb]), torch.stack([a.s, a.sb]), a.base)
    return {"v": torch.where(a.mask[:, None, None], v, a.v), "s": torch.where(a.mask[:, None], s, a.s)}


def merge_states(a):
    return _stacked([_merged(v, s, a.base) for v, s in zip(a.vs, a.ss, strict=True)], "vs")


def variable_length_merge_states(a):
    spans = [slice(low, high) for low, high in zip(a.indptr[:-1], a.indptr[1:], strict=True)]
    return _stacked([_merged(a.vs[span], a.ss[span], a.base) for span in spans], "vs")


def _convolved(a):
    padded = torch.cat([a.history, a.x], 1)
    return padded, a.rounded((padded.unfold(1, a.w.shape[1], 1) * a.w).sum(-1) + a.bias, "x")


def causal_conv_silu(a):
    padded, total = _convolved(a)
    return {"y": F.silu(total), "new_history": padded[:, a.x.shape[1] :]}


def causal_conv(a):
    padded, total = _convolved(a)
    kept = [row[count : count + a.history.shape[1]] for row, count in zip(padded, a.count, strict=True)]
    return {"y": F.silu(total) if a.get("activate", False) else total, "history": torch.stack(kept)}


def fork_delta_rule(a):
    group = a.v.shape[2] // a.q.shape[2]
    q, k = ((x / (x.square().sum(-1, True) + 1e-6).sqrt()).repeat_interleave(group, 2) for x in (a.q, a.k))
    state, outputs = a.h0[a.h0_idx], []
    for t in range(q.shape[1]):
        key, beta = k[:, t, :, :, None], a.beta[:, t, :, None, None]
        forget = torch.eye(k.shape[-1]) - beta * key @ key.mT
        state = forget @ state * a.g[:, t, :, None, None].exp() + beta * key @ a.v[:, t, :, None, :]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) / math.sqrt(k.shape[-1]))
    return {"o": torch.stack(outputs, 1), "store": state}


def selective_scan(a):
    decays = torch.einsum("bld,dn->lbdn", a.dt, a.a).exp()
    states = [a.h0]
    for decay, drive in zip(decays, torch.einsum("bld,bln->lbdn", a.dt * a.x, a.u), strict=True):
        states.append(decay * states[-1] + drive)
    return {"y": torch.einsum("lbdn,bln->bld", torch.stack(states[1:]), a.c), "store": states[-1]}


def _mix(x):
    """In unsigned 32-bit arithmetic."""
    for factor in (569420461, 1935289751, 1):
        x = x % 2**32
        x = (x ^ x >> 16) * factor
    return x


def sample(a):
    bits = _mix(_mix(_mix(a.seed) + a.pos)[:, None] ^ torch.arange(a.logits.shape[1]))
    fraction = (_mix(_mix(a.pos ^ 1540483477) + a.seed) % 2**23).double().add(0.5) / 2**23
    gap = ((2**23 - 1 - bits % 2**23) * 256 + (bits >> 24) + fraction[:, None]) / 2**31
    gumbel = -(-(-gap).log1p()).log()
    return {"token": (a.logits + a.temperature[:, None] * gumbel).argmax(-1)}


def advance(a):
    return {"pos": a.pos + a.get("by", 1)}
