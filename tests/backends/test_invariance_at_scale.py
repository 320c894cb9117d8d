"""The promises about bits at real models' sizes, on both sides of each point where a tile or a strategy changes."""

import invariance
import pytest

import deg

pytestmark = pytest.mark.gpu

EDGES = (8, 16, 32, 64, *range(128, 4096, 128))
ROW_COUNTS = (1, 2, 3, 4, 5, *(edge + step for edge in EDGES for step in (0, 1)))
TOKENS = (0, 63, 64, 511, 512, 1023, 1024, 2047, 2048, 2199)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("linear", dict(N=2048, K=2048, T="bf16", W="bf16")),
        ("linear", dict(N=1000, K=4104, T="f16", W="f16")),
        ("linear", dict(N=2560, K=576, T="bf16", W="bf16")),
        ("linear", dict(N=1024, K=1024)),
        ("linear_small", dict(N=1024, K=4096, T="bf16", W="bf16")),
        ("swiglu", dict(N=1536, K=576, T="bf16")),
        ("linear_int4", dict(N=1024, K=2048, GROUPS=16, T="f16")),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("T", "f32"),
)
def test_products_from_1_to_4096_rows(name, case, compiled_backend):
    invariance.check_batches(deg.ops[name], compiled_backend, ROW_COUNTS, M=4096, **case)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("rms_norm", dict(R=4096, C=4096)),
        ("gated_rms_norm", dict(R=70000, C=128, T="bf16", W="f32")),
        ("qk_norm", dict(S=1024, HQ=30, HK=30, D=128, T="bf16", W="bf16")),
        ("softmax", dict(R=300, C=50257)),
        ("sample", dict(B=257, V=151936, T="bf16")),
        ("merge_states", dict(P=300, N=16, H=8, D=128, base=2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows(name, case, compiled_backend):
    invariance.check_batches(deg.ops[name], compiled_backend, (1, 2, 17, 255, 256, 257), **case)


@pytest.mark.parametrize(("dtype", "depth"), [("bf16", 128), ("f16", 64), ("f32", 64), ("f16", 80), ("bf16", 512)])
def test_attention(dtype, depth, compiled_backend):
    sizes = dict(length=2200, keys=2200, tokens=TOKENS, heads=(16, 4), depth=depth, dtype=dtype)
    invariance.check_attention(compiled_backend, **sizes)


@pytest.mark.parametrize("length", [1, 4, 5, 40])
def test_attention_in_batches_that_fill_the_device(length, compiled_backend):
    case = dict(B=40, L=length, N=1100, HQ=16, HK=4, D=128, T="bf16", causal=True)
    invariance.check_batches(deg.ops.attention, compiled_backend, (1, 2, 8, 9, 17, 33), **case)


@pytest.mark.parametrize("window", [0, 1500])
def test_forks_with_long_prefixes(window, compiled_backend):
    forks = [(0, 5, 2300), (1000, 5, 2300), (77, 5, 1024), (2040, 2305, 100), (3, 0, 0)]
    sizes = dict(length=600, tokens=(0, 7, 8, 23, 24, 599), heads=(8, 2), depth=256, dtype="bf16")
    invariance.check_fork_attention(compiled_backend, forks=forks, window=window, **sizes)


def test_many_forks_of_one_prefix(compiled_backend):
    places = dict(qstart=[row % 60 for row in range(300)], poff=[0] * 300, plen=[2100] * 300)
    case = dict(L=1, HQ=8, HK=2, D=256, P=2100, CAP=64, T="bf16", **places)
    invariance.check_batches(deg.ops.fork_attention, compiled_backend, (1, 2, 3, 4, 5, 16, 17, 64, 65, 257), **case)


@pytest.mark.parametrize("check", [invariance.check_cached_attention, invariance.check_paged_attention])
def test_windows_over_caches(check, compiled_backend):
    sizes = dict(length=2200, keys=2300, tokens=TOKENS, heads=(16, 2), depth=128, dtype="bf16")
    check(compiled_backend, window=1100, **sizes)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("fork_delta_rule", dict(B=2, H=2, HV=4, K=128, V=128, N=1, T="bf16", U="bf16")),
        ("selective_scan", dict(B=2, D=1536, N=16, T="bf16")),
        ("causal_conv_silu", dict(B=2, D=6144, K=4, T="bf16", W="bf16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sequences(name, case, compiled_backend):
    invariance.check_steps(name, compiled_backend, (1, 2, 66, 67, 195), L=200, **case)


@pytest.mark.parametrize(("depth", "width", "dtype"), [(128, 128, "bf16"), (96, 200, "f32"), (256, 64, "f16")])
def test_recurrences_in_batches_that_fill_the_device(depth, width, dtype, compiled_backend):
    case = dict(B=40, L=5, H=2, HV=4, K=depth, V=width, N=3, T=dtype, U=dtype)
    invariance.check_batches(deg.ops.fork_delta_rule, compiled_backend, (1, 9, 10, 16, 17), **case)
