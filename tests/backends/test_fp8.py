"""The 8-bit floats, against ml_dtypes, and the library's kernels for them."""

import numpy as np
import pytest
import torch
from calls import assert_passes, call, normal, trial_of
from fp8_samples import SPEC, assert_same_values, check_conversions, nearest, samples
from generated_modules import generated
from support import BF16, has_gpu

import deg
from deg.checking import Mismatch, compare
from deg.compiler.dtypes import FP8
from deg.runtime.tensors import to_numpy, to_torch


@pytest.mark.parametrize("dtype", FP8)
def test_every_code_and_every_boundary(backend, load, dtype):
    check_conversions(dtype, *call(load(SPEC).convert, backend, *samples(dtype)))
    x = samples(dtype)[1]
    assert_same_values(deg.device(backend).array(x, dtype).numpy(), nearest(x, dtype))


def test_a_generated_module_takes_torch_tensors(tmp_path):
    (tmp_path / "fp8.deg").write_text(SPEC)
    convert = generated(tmp_path, tmp_path / "fp8.deg")["convert"]
    for dtype in FP8:
        given = [to_torch(array).to("cuda" if has_gpu() else "cpu") for array in samples(dtype)]
        check_conversions(dtype, *map(to_numpy, convert(*given)))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("linear", dict(M=19, N=40, K=72, T="f16", W="e4m3")),
        ("linear", dict(M=19, N=40, K=160, T="e4m3", W="e5m2")),
        ("rms_norm", dict(R=3, C=70, T="e5m2")),
        ("paged_attention", dict(L=2, HQ=2, HK=1, D=16, PAGES=3, SIZE=8, table=[[2, 0]], length=[11],
                                 T="e4m3")),
    ],
)  # fmt: skip
def test_a_type_variable_binds_them(compiled_backend, name, case):
    assert_passes(trial_of(deg.ops[name], **case), compiled_backend)


def test_quantising_and_multiplying(backend):
    x, w = normal(2, 3, 200, dtype=BF16), nearest(normal(24, 200), "e4m3")
    x[0, 1, :128] = 0
    q, xs = deg.ops.quantize_fp8(to_torch(x), backend=backend)
    assert (q.dtype, q.shape, xs.shape) == (torch.float8_e4m3fn, (2, 3, 200), (2, 3, 2))
    assert q[0, 1, :128].float().abs().max() == 0
    assert (q[..., 128:].float().abs().amax(-1) == 448).all()
    y = deg.ops.linear_fp8(q, xs, to_torch(w), torch.ones(1, 2), backend=backend)
    compare(y.float().numpy(), x.astype(np.float32) @ w.astype(np.float32).T, 0.04)


def test_a_check_allows_a_few_results_to_round_the_other_way_and_no_more():
    want = nearest(normal(200), "e4m3")

    def moved(count, steps):
        return (want.view(np.uint8) + (np.arange(200) < count) * np.uint8(steps)).view(want.dtype)

    assert compare(moved(3, 1), want, 2e-3) == 0
    for got, tolerance in [(moved(20, 1), 2e-3), (moved(3, 2), 2e-3), (moved(1, 1), 0)]:
        with pytest.raises(Mismatch):
            compare(got, want, tolerance)
