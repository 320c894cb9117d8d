"""A row's bits follow neither its batch nor the way that its sequence is cut into calls."""

import invariance
import pytest
from calls import adjusted, assert_same_bits, call, ints, normal

import deg
from deg.backends.code import plan_for
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant
from deg.compiler.passes import long_sums

# Each row's qstart, poff and plen: two share a prefix, one shares part of it, one has another, one has none.
MIXED_FORKS = [(0, 3, 70), (37, 3, 70), (5, 3, 41), (64, 73, 20), (9, 0, 0)]


def named(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("rms_norm", dict(R=257, C=200)),
        ("layer_norm", dict(R=257, C=24)),
        ("softmax", dict(R=257, C=33)),
        ("linear", dict(M=257, N=24, K=200)),
        ("linear_small", dict(M=257, N=8, K=200)),
    ],
    ids=named,
)
def test_f32_rows_in_batches_around_256(name, case, backend):
    counts = (1, 2, 17, 255, 256)
    slow = backend == "triton" and deg.device(backend).software and name in ("softmax", "linear_small")
    invariance.check_batches(deg.ops[name], backend, counts[:3] if slow else counts, **case)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("qk_norm", dict(S=9, HQ=4, HK=2, D=64, T="bf16", W="bf16")),
        ("gated_rms_norm", dict(R=9, C=96, T="f16", W="f16")),
        ("add_rms_norm", dict(R=9, C=96)),
        ("swiglu", dict(M=9, N=72, K=200, T="f16")),
        ("linear_int4", dict(M=9, N=72, K=256, GROUPS=8)),
        ("attention", dict(B=3, L=9, N=40, HQ=4, HK=2, D=64)),
        ("merge_states", dict(P=9, N=7, H=3, D=64, base=2)),
        ("selective_scan", dict(B=3, L=4, D=40, N=16)),
        ("fork_delta_rule", dict(B=3, L=2, H=2, HV=4, K=32, V=24, N=2)),
        ("causal_conv_silu", dict(B=3, L=9, D=40, K=4)),
        ("sample", dict(B=9, V=1000)),
    ],
    ids=named,
)
def test_rows_alone_and_shuffled(name, case, backend):
    invariance.check_batches(deg.ops[name], backend, (1, 5), **case)


def test_linear_from_1_to_4096_rows(backend):
    invariance.check_batches(deg.ops.linear, backend, (1, 8, 9, 65, 513), M=4096, N=16, K=48, T="f16", W="f16")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_attention_decodes_as_it_prefills(dtype, backend):
    invariance.check_attention(backend, length=70, keys=75, tokens=(0, 26, 27, 58, 59), dtype=dtype)


@pytest.mark.parametrize("window", [0, 50])
def test_forks_with_mixed_prefixes(window, backend):
    invariance.check_fork_attention(backend, length=12, forks=MIXED_FORKS, tokens=(0, 11), window=window)


@pytest.mark.parametrize("window", [0, 33])
def test_padding_changes_no_bits(window, backend):
    invariance.check_cached_attention(backend, length=20, keys=90, tokens=(0, 1, 19), window=window, dtype="f16")


def test_the_order_of_pages_changes_no_bits(backend):
    invariance.check_paged_attention(backend, length=20, keys=90, tokens=(1, 19), window=60)


def schedules(device, **sizes):
    """The schedules that a call of `attention` launches."""
    variant = Variant((("HQ", 2), ("D", 16), ("HK", 1)), (("T", "f32"),))
    plan = plan_for(elaborate(deg.ops.attention.spec, variant), device.target)
    offsets = {f"{name}.offset": 0 for name in plan.program.tensors}
    return [launch.kernel.schedule for launch in plan.launches(sizes | offsets | {"B": 1, "scale": 1, "causal": True})]


@pytest.mark.parametrize("keys", [1030, 2060])
def test_chunks_of_keys_merge_alike_in_registers_and_in_scratch(keys, compiled_backend):
    """With one core, a prefill takes its chunks in turn, and a decode step gives each a workgroup."""
    device = adjusted(compiled_backend, cores=1)
    assert schedules(device, L=20, N=keys) == ["attend"]
    assert schedules(device, L=1, N=keys) == ["attend", "merge"]
    invariance.check_attention(device, length=20, keys=keys, tokens=(7, 8) if keys > 2048 else (13, 14))


@pytest.mark.parametrize("name", ["triton", "vulkan", pytest.param("webgpu", marks=pytest.mark.gpu)])
def test_a_window_across_chunks_of_a_prefix(name):
    forks = [(0, 7, 1100), (3, 7, 1030)]
    device = adjusted(name, cores=1)
    invariance.check_fork_attention(device, length=10, forks=forks, tokens=(9,), window=120)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("fork_delta_rule", dict(B=2, H=1, HV=2, K=32, V=24, N=1)),
        ("selective_scan", dict(B=2, D=40, N=16, T="bf16")),
        ("causal_conv_silu", dict(B=2, D=40, K=4, T="f16", W="f16")),
        ("causal_conv", dict(D=40, K=3, count=[7, 7], activate=True)),
    ],
    ids=named,
)
def test_token_by_token(name, case, backend):
    invariance.check_steps(name, backend, (1, 2, 3, 6), L=7, **case)


def test_ragged_merge(backend):
    invariance.check_ragged_merge(backend, (3, 0, 70, 1, 33))


def test_a_recurrence_has_the_same_bits_in_narrow_and_wide_tiles():
    """The interpreter is given one tile, to save time, so this plans for any GPU. Its one core takes one row narrow."""
    device = adjusted("triton", architecture="", cores=1)
    variant = Variant((("H", 1), ("HV", 2), ("K", 32), ("V", 20)), (("G", "f32"), ("T", "f32"), ("U", "f32")))
    plan = plan_for(elaborate(deg.ops.fork_delta_rule.spec, variant), device.target)
    notes = [plan.launches({"B": rows, "L": 2, "N": 2})[0].kernel.notes[0] for rows in (1, 2)]
    assert ["32 x 8 " in notes[0], "32 x 32 " in notes[1]] == [True, True]
    invariance.check_batches(deg.ops.fork_delta_rule, device, (1,), B=2, L=2, H=1, HV=2, K=32, V=20, N=2)


MASKED_SUMS = """
    @kernel(batch=B, dynamic=[N])
    def total(x: f32[B, N, C], count: i32[B], *, y: out(f32[B, C])):
        y[b, c] = sum(x[b, n, c] if n < count[b] else 0 for n in N)

    @kernel(batch=B, dynamic=[N])
    def length(x: f32[B, N, C], count: i32[B], *, y: out(f32[B])):
        y[b] = sum(x[b, n, 0] ** 2 if n < count[b] else 0 for n in N)

    @kernel(batch=B, dynamic=[N])
    def weighted(x: f32[B, N, C], count: i32[B], *, y: out(f32[B, C])):
        w[b, n] = exp(x[b, n, 0]) if n < count[b] else 0
        y[b, c] = sum(w[b, n] * x[b, n, c] for n in N) / sum(w[b, n] for n in N)
"""


@pytest.mark.parametrize("name", ["total", "length", "weighted"])
def test_padding_past_the_length_at_which_sums_are_cut_changes_no_bits(name, load, compiled_backend, monkeypatch):
    if deg.device(compiled_backend).software:
        monkeypatch.setattr(long_sums, "PART", 256)
    short = long_sums.PART - 20
    kernel, x, count = load(MASKED_SUMS)[name], normal(4, short + 30, 16), ints(short, short - 1, 150, 77)
    assert_same_bits(call(kernel, compiled_backend, x, count), call(kernel, compiled_backend, x[:, :short], count))
