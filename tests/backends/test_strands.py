"""A product in strands has one fold, whether few rows take them side by side or many in turn."""

import invariance
import pytest
from calls import adjusted, trial_of
from support import load_text

import deg
from deg.backends import code
from deg.backends.build import profiles
from deg.compiler.ir.plan import kernels_in

# Results in f32 show the last bit of a sum.
KERNELS = load_text("""
@kernel(batch=M)
def product(x: T[M, K], w: W[N, K], *, y: out(f32[M, N])):
    y[m, n] = sum(x[m, k] * T(w[n, k]) for k in K)

@kernel(batch=M)
def selected(x: T[M, K], w: W[E, N, K], which: i32[M], *, y: out(f32[M, N])):
    y[m, n] = sum(x[m, k] * T(w[which[m], n, k]) for k in K)
""")


@pytest.mark.parametrize(("backend", "T", "W", "K"), [("vulkan", "f32", "f32", 544), ("webgpu", "f16", "q4_0", 640)])
def test_a_row_has_the_same_bits_among_few_and_many(backend, T, W, K):
    plan = code.plan_for(trial_of(KERNELS.product, M=1, N=20, K=K, T=T, W=W).program, deg.device(backend).target)
    assert all("strands" in one.notes[0] for one in kernels_in(plan.steps))
    invariance.check_batches(KERNELS.product, backend, (1, 5), M=40, N=20, K=K, T=T, W=W)


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"matrices": (), "fragments": ()}], ids=["as it is", "no matrices"])
@pytest.mark.parametrize(("T", "W"), [("f16", "f16"), ("bf16", "bf16"), ("f16", "q4_k"), ("f16", "q6_k")])
def test_in_every_tile_of_a_gpu(T, W, changes):
    device, sizes = adjusted("vulkan", **changes), {"N": 200, "K": 3072, "T": T, "W": W}
    invariance.check_batches(KERNELS.product, device, (1, 3, 9, 17, 33, 129, 300), M=600, **sizes)
    invariance.check_batches(KERNELS.selected, device, (1, 17, 60), E=4, which=[n % 5 for n in range(300)], **sizes)


@pytest.mark.parametrize(("N", "K", "strands"), [(4096, 4096, 4), (1024, 8192, 8), (14336, 4096, 0), (576, 576, 0)])
def test_a_typical_few_rows_of_a_narrow_matrix_get_matrix_units_in_one_tile(N, K, strands):
    program = trial_of(deg.ops.linear_small, M=1, N=N, K=K, T="f16", W="f16").program
    kernels = list(kernels_in(code.plan_for(program, profiles.named("sm_90")["spirv"].target).steps))
    assert [f"in {strands} strands" in one.notes[0] for one in kernels] == ([True] if strands else [False] * 4)
