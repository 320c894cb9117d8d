"""Products whose operands are not plain 16-bit matrices: computed, stored the other way round, or bytes."""

import invariance
import numpy as np
import pytest
from calls import assert_passes, assert_same_bits, call, trial_of
from support import HOPPER, load_text

import deg
from deg.backends.code import plan_for, triton_for
from deg.backends.triton.product_tiles import ProductTiles

KERNELS = load_text("""
    @kernel(batch=M)
    def turned(x: T[M, K], w: T[K, N], *, y: out(f32[M, N])):
        y[m, n] = sum(x[m, k] * w[k, n] for k in K)

    @kernel(batch=M)
    def gated(x: T[M, K], by: T[M], w: T[N, K], other: T[N, K], *, y: out(f32[M, N])):
        a[m, k] = T(x[m, k] * by[m])
        y[m, n] = sum(a[m, k] * w[n, k] for k in K) * sum(a[m, j] * other[n, j] * by[m] for j in K)

    @kernel(batch=M)
    def weights_of_8_bits(x: T[M, K], w: i8[N, K], scale: T[N], *, y: inout(f32[M, N])):
        y[m, n] = y[m, n] + sum(x[m, k] * w[n, k] * scale[n] for k in K)

    @kernel(batch=M)
    def weights_of_4_bits(x: T[M, K], w: u4[N, K], scale: T[N, K // 32], *, y: out(f32[M, N])):
        y[m, n] = sum(T(2 * x[m, k]) * T((w[n, k] - 8) * scale[n, k // 32]) for k in K)

    @kernel(batch=M)
    def all_bytes(x: i8[M, K], w: i8[N, K], like: T[1], *, y: out(i32[M, N])):
        y[m, n] = sum(x[m, k] * w[n, k] for k in K)

    @kernel(batch=M, typical={M: 1})
    def bytes_by_nibbles(x: T[M, K], w: u4[N, K], *, y: out(i32[M, N])):
        y[m, n] = sum(i8(x[m, k] * 40) * (w[n, k] - 8) for k in K)
""")


def launches(name, rows, **sizes):
    plan = plan_for(trial_of(KERNELS[name], M=rows, T="bf16", **sizes).program, HOPPER)
    return plan, plan.launches({"M": rows})


@pytest.mark.parametrize("name", list(KERNELS))
def test_results(name, compiled_backend):
    assert_passes(trial_of(KERNELS[name], M=19, N=40, K=96, T="f16"), compiled_backend)


@pytest.mark.parametrize("name", list(KERNELS))
@pytest.mark.parametrize("rows", [3, 19])
def test_results_with_operands_computed_first(name, rows, monkeypatch):
    monkeypatch.setattr(ProductTiles, "precomputes", lambda *_: (True, 8))
    assert_passes(trial_of(deg.Kernel(KERNELS[name].spec), M=rows, N=24, K=64, T="f16"), "triton")


@pytest.mark.parametrize(
    ("name", "rows", "passes"),
    [("gated", 1, 1), ("weights_of_8_bits", 128, 0), ("weights_of_8_bits", 129, 1), ("weights_of_4_bits", 129, 1)],
)
def test_which_operands_get_a_pass(name, rows, passes):
    """Weights that share their words are decoded in registers, however many rows there are."""
    schedules = [launch.kernel.schedule for launch in launches(name, rows, N=1024, K=256)[1]]
    assert schedules == ["rows"] * passes + ["contract"]


def test_misaligned_rows_are_padded_for_many_rows():
    plan = plan_for(trial_of(deg.ops.linear, M=3, N=1024, K=1001, T="bf16", W="bf16").program, HOPPER)
    few, many = ([launch.kernel for launch in plan.launches({"M": rows})] for rows in (16, 300))
    assert [kernel.schedule for kernel in few + many] == ["contract", "rows", "rows", "contract"]
    assert triton_for(many[-1], plan).descriptors


@pytest.mark.parametrize(("name", "types"), [("linear", {"T": "f16", "W": "f16"}), ("swiglu", {"T": "f16"})])
def test_results_with_rows_padded_first(name, types, monkeypatch):
    monkeypatch.setattr(ProductTiles, "precomputes", lambda *_: (True, 8))
    assert_passes(trial_of(deg.Kernel(deg.ops[name].spec), M=19, N=24, K=71, **types), "triton")


@pytest.mark.gpu
def test_padding_changes_no_bit():
    x, w = (np.random.default_rng(rows).standard_normal((rows, 1001)).astype(np.float16) for rows in (300, 1027))
    assert_same_bits(call(deg.ops.linear, "triton", x, w)[:5], call(deg.ops.linear, "triton", x[:5], w))


@pytest.mark.parametrize(("columns", "written"), [(4096, True), (4100, False)])
def test_only_aligned_results_leave_in_blocks(columns, written):
    plan = plan_for(trial_of(deg.ops.linear, M=3, N=columns, K=64, T="bf16", W="bf16").program, HOPPER)
    function = triton_for(plan.launches({"M": 4096})[0].kernel, plan)
    assert ("y" in {one.buffer for one in function.descriptors}) == written


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns"), [(4001, 4088), (500, 4096), (2047, 2552)])
def test_blocks_are_written_within_a_view(rows, columns):
    generator, device = np.random.default_rng(0), deg.device("triton")
    x, w, bias = (
        generator.integers(-3, 4, shape).astype(np.float16) for shape in ((rows, 136), (columns, 136), columns)
    )
    want = np.ones((rows + 2, columns + 16), np.float16)
    around = device.array(want)
    deg.ops.linear(*map(device.array, (x, w, bias)), y=around[1:-1, 8:-8])
    want[1:-1, 8:-8] = x.astype(np.float32) @ w.astype(np.float32).T + bias
    np.testing.assert_array_equal(around.numpy(), want)


def test_a_matrix_is_fetched_along_its_rows():
    plan, (launch,) = launches("turned", 8, N=1024, K=256)
    assert "tl.trans" not in triton_for(launch.kernel, plan).source


def test_bytes_sum_exactly_past_what_a_float_holds(compiled_backend):
    x, w = np.full((2, 1100), -128, np.int8), np.full((3, 1100), -128, np.int8)
    x[:, 0] = w[:, 0] = 1
    got = call(KERNELS.all_bytes, compiled_backend, x, w, np.ones(1, np.float16))
    assert_same_bits(got, np.full((2, 3), 1099 * 2**14 + 1, np.int32))


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(KERNELS))
def test_real_sizes_across_every_form(name):
    counts = (1, 17, 33, 64, 65, 128, 129, 257, 700)
    invariance.check_batches(KERNELS[name], "triton", counts, M=2048, N=2560, K=1024, T="bf16")
