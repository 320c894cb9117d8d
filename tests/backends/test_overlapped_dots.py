"""A large GPU's products without matrix units fill one half of workgroup memory while they read the other."""

import invariance
import pytest
from calls import adjusted, trial_of
from support import load_text

from deg.backends import code
from deg.backends.shader.options import ShaderOptions
from deg.compiler.ir.plan import kernels_in

# Results in f32 show the last bit of a sum.
KERNELS = load_text("""
@kernel(batch=M)
def product(x: T[M, K], w: W[N, K], *, y: out(f32[M, N])):
    y[m, n] = sum(x[m, k] * T(w[n, k]) for k in K)

@kernel(batch=M, dynamic=[K])
def two_along_columns(x: T[M, K], u: W[K, N], w: W[K, N], *, y: out(f32[M, N])):
    y[m, n] = sum(x[m, k] * u[k, n] for k in K) * sum(x[m, k] * w[k, n] for k in K)
""")


@pytest.mark.parametrize(
    ("name", "W", "K"), [("product", "f16", 512), ("product", "q4_0", 96), ("two_along_columns", "f16", 75)]
)
def test_the_bits_are_those_of_the_smaller_tiles(name, W, K):
    device, case = adjusted("vulkan", cores=132, matrices=()), {"M": 70, "N": 72, "K": K, "T": "f16", "W": W}
    plan = code.plan_for(trial_of(KERNELS[name], **case).program, device.target)
    overlaps = [ShaderOptions.of(one).dots.overlapped for one in kernels_in(plan.steps)]
    assert overlaps[-2:] == [True, True] and not overlaps[0]
    invariance.check_batches(KERNELS[name], device, (1,), **case)
