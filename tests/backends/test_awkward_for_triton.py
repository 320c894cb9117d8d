"""Kernels that Triton, left to itself, gets wrong or cannot fit on Hopper: in the runtime, and in generated modules."""

import invariance
import pytest
import torch
from calls import trial_of
from generated_modules import generated
from support import load_text

pytestmark = pytest.mark.gpu

TEXT = """
@kernel(batch=M)
def two_layouts(x: T[M, K], w: i8[K, N], u: T[N, K], *, y: out(f32[M, N])):
    y[m, n] = tanh(sum(x[m, k] * u[n, k] for k in K)) * sum(x[m, k] * w[k, n] for k in K)

@kernel(batch=M, dynamic=[N])
def computed_keys_and_values(q: T[M, D], k: T[D, N], v: i8[N, E], *, o: out(f32[M, E])):
    o[m, e] = attend({sum(q[m, d] * T(k[d, n] * 0.1) for d in D): v[n, e] for n in N})

@kernel(batch=M, dynamic=[N])
def wide_cache(q: T[M, D], k: f32[N, D], v: f32[N, D], *, o: out(f32[M, D])):
    o[m, e] = attend({0.1 * sum(q[m, d] * T(k[n, d]) for d in D): T(v[n, e]) for n in N})

@kernel(batch=M)
def short_sum(x: T[M, K], w: T[N, K], residual: f32[M, N], *, y: out(f32[M, N])):
    y[m, n] = residual[m, n] + sum(x[m, k] * w[n, k] for k in K)

@kernel(batch=M, dynamic=[L])
def ragged_steps(x: T[M, L, N, C], count: i32[M, L], *, y: out(f32[M, L, C])):
    s: state(f32[M, C])
    for t in L:
        s[m, c] += sum(x[m, t, n, c] for n in range(count[m, t]))
        y[m, t, c] = s[m, c]

@kernel(batch=M)
def small_sums(x: T[M, C], shift: i8[C], *, y: out(f32[M, C])):
    y[m, c] = sum(x[m, j] * ((shift[j] + j) % 3) for j in C) * c

@kernel(batch=M)
def operand_in_registers(x: T[M, K], w: u4[N, K], scale: T[N], *, y: out(f32[M, N])):
    y[m, n] = sum(x[m, k] * T((w[n, k] - 8) * scale[n]) for k in K)
"""
CASES = {
    "two_layouts": dict(N=16, K=64),
    "computed_keys_and_values": dict(N=320, D=64, E=32),
    "wide_cache": dict(N=320, D=256),
    "short_sum": dict(N=2048, K=256),
    "ragged_steps": dict(L=3, N=16, C=32),
    "small_sums": dict(C=8),
    "operand_in_registers": dict(N=256, K=1024),
}


@pytest.mark.parametrize("name", CASES)
def test_in_the_runtime(name):
    invariance.check_batches(load_text(TEXT)[name], "triton", (1, 100), M=17000, T="f16", **CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_in_a_generated_module(name, tmp_path):
    case = dict(M=70, T="f16", **CASES[name])
    (tmp_path / "own.deg").write_text(TEXT, encoding="utf-8")
    settings = [f"--set={key}={value}" for key, value in case.items()]
    function = generated(tmp_path, tmp_path / "own.deg", "-k", name, *settings)[name]
    trial = trial_of(load_text(TEXT)[name], **case)
    for _ in range(2):  # the first call compiles
        tensors = {key: torch.tensor(value, device="cuda") for key, value in trial.arguments.items()}
        function(**tensors)
        trial.error_of({key: tensors[key].cpu().numpy() for key in trial.expected})
