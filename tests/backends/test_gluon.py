"""Attention on Hopper is also spelt in Gluon, for users' specs as for the library's, and has the same bits."""

import os
import subprocess
import sys

import pytest
from calls import adjusted, assert_passes, assert_same_bits, trial_of
from support import HOPPER, ROOT, library, load_text

import deg
from deg.backends.code import plan_for, triton_for
from deg.backends.triton import lower
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant

SPECS = """
    @kernel(batch=B, dynamic=[L, N])
    def biased(q: T[B, L, H, D], k: T[B, N, D], v: T[B, N, D], bias: W[H, L, N], *, o: out(T[B, L, H, D])):
        score[b, l, h, n] = sum(q[b, l, h, d] * k[b, n, d] for d in D) / 8 + bias[h, l, n]
        o[b, l, h, e] = attend({score[b, l, h, n]: v[b, n, e] for n in N})

    @kernel(batch=B, dynamic=[L, N])
    def normed(q: T[B, L, H, D], k: T[B, N, D], v: T[B, N, D], gain: T[D], shift: f32[B, N], *, o: out(T[B, L, H, D])):
        unit[b, l, h, d] = T(q[b, l, h, d] * gain[d] * rsqrt(sum(f32(q[b, l, h, j]) ** 2 for j in D)))
        score[b, l, h, n] = 5 * tanh(sum(unit[b, l, h, d] * k[b, n, d] for d in D) / 5) + shift[b, n]
        o[b, l, h, e] = attend({score[b, l, h, n]: v[b, n, e] for n in range(max(N - 9 * l, 0))})

    @kernel(batch=B, dynamic=[L, N])
    def latent(
        q: T[B, L, H, D], turned: T[B, L, H, 32], k: T[B, N, D], rope: T[B, N, 32], *,
        o: out(f32[B, L, H, D]), lse: out(f32[B, L, H]),
    ):
        content[b, l, h, n] = sum(q[b, l, h, d] * k[b, n, d] for d in D)
        score[b, l, h, n] = (content[b, l, h, n] + sum(turned[b, l, h, r] * rope[b, n, r] for r in 32)) / 9
        o[b, l, h, e], lse[b, l, h] = attend(
            {score[b, l, h, n]: k[b, n, e] for n in range(max(l * 7 - 500, 0), min(l * 7, N))}
        )

    @kernel(batch=B, dynamic=[L, N])
    def computed_keys(q: T[B, L, H, D], k: i8[B, N, D], v: T[B, N, D], *, o: out(T[B, L, H, D])):
        o[b, l, h, e] = attend({sum(q[b, l, h, d] * T(k[b, n, d] / 500) for d in D): v[b, n, e] for n in N})
"""
CASES = [
    ("biased", dict(D=128, T="bf16", W="bf16")),
    ("biased", dict(D=64, T="f16", W="f32")),
    ("normed", dict(D=72, T="f16")),
    ("latent", dict(D=128, T="bf16")),
]


class _Bare(str):
    def __repr__(self):
        return self


def largest_kernel(name, values):
    spec = getattr(load_text(SPECS), name).spec
    types = tuple((one, values[one]) for one in spec.type_variables)
    plan = plan_for(elaborate(spec, Variant((("D", values["D"]), ("H", 4)), types)), HOPPER)
    return plan.kernels[-1], plan


@pytest.mark.parametrize(("name", "values"), CASES)
def test_a_users_spec_gets_roles(name, values):
    assert "gl.warp_specialize(" in triton_for(*largest_kernel(name, values)).source


def test_keys_that_cannot_be_copied_stay_in_plain_triton():
    assert "gluon" not in triton_for(*largest_kernel("computed_keys", dict(D=64, T="f16"))).source


@pytest.mark.parametrize(
    ("forks", "keys", "dispatches"), [(16, 200, 2), (64, 200, 3), (30, 3000, 2), (16, 3000, 3), (30, 9000, 3)]
)
def test_many_forks_take_their_own_keys_in_one_wave(forks, keys, dispatches):
    spec, sizes = library()["fork_attention"], {"HQ": 32, "HK": 8, "D": 128}
    plan = plan_for(elaborate(spec, Variant(tuple(sizes.items()), (("T", "bf16"),))), HOPPER)
    assert len(plan.launches(sizes | dict(B=forks, L=1, P=5000, CAP=keys, scale=1.0, window=0))) == dispatches


def test_users_specs_compile(tmp_path):
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run([sys.executable, __file__], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "values"), CASES)
def test_roles_change_no_bit(name, values, monkeypatch):
    if deg.device("triton").target.architecture != "sm_90":
        pytest.skip("needs Hopper")
    kernel = getattr(load_text(SPECS), name)
    values = {key: _Bare(one) if isinstance(one, str) else one for key, one in values.items()}
    # A bias with rows of 1,091 cannot be copied in vectors.
    sizes = (150, 1091), (150, 1096), (150, 8), (3, 1096)
    trials = [trial_of(kernel, B=2, H=4, L=rows, N=keys, **values) for rows, keys in sizes]
    devices = ["triton", adjusted("triton", cores=1)]  # a workgroup for each chunk, and chunks in turn
    results = [[assert_passes(trial, device) for trial in trials] for device in devices]
    monkeypatch.setattr(lower, "gluon_twin", lambda *_: None)
    wanted = [assert_passes(trial, adjusted("triton", name="without Gluon")) for trial in trials]
    for result in results:
        for got, want in zip(result, wanted, strict=True):
            for output in want:
                assert_same_bits(got[output], want[output], output)


if __name__ == "__main__":
    from test_triton_compiles import check_resources

    for case in CASES if os.environ.get("DEG_TEST_SLOW") else CASES[1:3]:
        kernel, plan = largest_kernel(*case)
        check_resources([kernel], plan, "sm_90")
