"""Products whose scales are constant over blocks of the summed index."""

import dataclasses

import invariance
import pytest
from calls import assert_passes, trial_of
from support import HOPPER, has_gpu, load_text

import deg
from deg.backends.code import plan_for
from deg.backends.triton import block_tiles

# The types of x and w, the term, the range, and how Hopper takes it: the operands' type and the block, or 0.
PRODUCTS = [
    ("e4m3", "e4m3", "x[m, k] * w[n, k]", "K", "e4m3", 128),
    ("e5m2", "e5m2", "x[m, k] * w[n, k] * s[n, k // 64] * 2", "range(64, K - 5)", "e5m2", 64),
    ("e4m3", "e4m3", "x[m, k] * w[n, k] * s[m, k // 128]", "K - 48", "e4m3", 128),
    ("e4m3", "e5m2", "x[m, k] * s[m, k // 256] * w[n, k]", "K", "f16", 128),
    ("i8", "i8", "x[m, k] * s[m, k // 96] * w[n, k] * s[n, k // 64]", "K", "i8", 32),
    ("bf16", "i8", "x[m, k] * w[n, k] * exp(s[n // 8, (k + 32) // 64])", "K", "bf16", 32),
    ("f16", "f16", "x[m, k] * w[n, k] * s[n, k // 128]", "K", "f16", 128),
    ("f16", "f16", "x[m, k] * w[n, k] * s[n, (k + 1) // 128]", "K", "f32", 0),
    ("e4m3", "e5m2", "x[m, k] * w[n, k]", "K", "f16", 0),
    ("f32", "e4m3", "x[m, k] * w[n, k] * s[n, k // 128]", "K", "f32", 0),
]


def product_trial(x, w, term, terms):
    kernel = load_text(f"""
        @kernel(batch=M)
        def product(x: {x}[M, K], w: {w}[N, K], s: f32[40, 8], *, y: out(f32[M, N])):
            y[m, n] = sum({term} for k in {terms})
    """).product
    return trial_of(kernel, M=19, N=40, K=304)


@pytest.mark.parametrize(("x", "w", "term", "terms", "dtype", "block"), PRODUCTS)
def test_scales_leave_the_sum_where_they_can(x, w, term, terms, dtype, block):
    trial = product_trial(x, w, term, terms)
    assert_passes(trial, "triton")
    for kernel in (one for one in plan_for(trial.program, HOPPER).kernels if one.schedule == "contract"):
        notes = " ".join(kernel.notes)
        assert (f"both factors are {dtype}" if dtype != "f32" else "no matrix units") in notes
        assert (f"each {block} terms" in notes) if block else ("summed alone" not in notes)
        # TMA copies a tensor's own type, up to its own end.
        assert "TMA" not in notes or (x == w == dtype and terms == "K")


@pytest.mark.parametrize("tile", [(16, 64, 256, 4, 2, 0), (64, 256, 128, 4, 2, 0)])
def test_a_tile_changes_no_bit(tile, monkeypatch):
    """The first has its sides exchanged and takes two blocks a step. The second has two strips."""
    trial = trial_of(deg.ops.linear_fp8, M=17, N=200, K=320)
    want = assert_passes(trial, "triton")["y"]
    monkeypatch.setattr(block_tiles, "choose", lambda *_: block_tiles.BlockTile(*tile))
    device = deg.device("triton", adjust=lambda target: dataclasses.replace(target, shared_bytes=200000, cores=7))
    trial.kernel = deg.Kernel(dataclasses.replace(trial.spec))
    assert assert_passes(trial, device)["y"].tobytes() == want.tobytes()


def test_a_row_keeps_its_bits_in_any_batch(compiled_backend):
    sizes = dict(M=4200, N=2048, K=1024) if has_gpu() else dict(M=70, N=24, K=200)
    counts = (1, 16, 33, 64, 65, 300, 1100) if has_gpu() else (1, 9)
    invariance.check_batches(deg.ops.linear_fp8, compiled_backend, counts, **sizes)
