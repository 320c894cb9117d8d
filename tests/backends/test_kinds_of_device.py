"""Results and invariance at other subgroup sizes, limits and tiers than the usual device's."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import cross_section
import pytest
from calls import adjusted, assert_passes, assert_same_bits, at_default_limits, call, normal, trial_of
from support import ROOT, has_gpu, in_turn

import deg
from deg.backends.tiles import Rules

RECENT_TOOLS = Path(os.environ.get("DEG_TEST_TOOLS", ROOT / ".tools"))
"""Holds conda-forge's glslang and lavapipe, which have cooperative matrices."""

on_lavapipe = pytest.mark.skipif(has_gpu(), reason="sets up a software driver; a GPU has one subgroup size and tier")


@pytest.mark.parametrize(
    ("check", "backend"), [(check, one) for n, check in enumerate(cross_section.CHECKS) for one in in_turn(n + 1)[2:]]
)
def test_default_limits_without_subgroups(check, backend):
    check(at_default_limits(backend))


@pytest.mark.parametrize("check", cross_section.CHECKS)
def test_the_plain_tiles_of_a_large_gpu(check):
    check(adjusted("vulkan", cores=132, matrices=()))


@pytest.mark.gpu
@pytest.mark.parametrize("check", [*cross_section.CHECKS, cross_section.check_grouped_and_reduced_products])
def test_matrices_of_an_unknown_layout(check):
    check(adjusted("vulkan", fragments=()))


@pytest.mark.parametrize("depth", [3, 12, 16])
def test_narrow_16_bit_heads(depth, shader_backend):
    """A thread then has less than 16 bytes of a value to stage."""
    trial = trial_of(deg.ops.attention, B=1, L=3, N=5, HQ=1, HK=1, D=depth, T="f16")
    assert_passes(trial, at_default_limits(shader_backend))


def test_a_tree_in_shared_memory_gives_the_bits_of_subgroups(shader_backend):
    x = normal(5, 1000)
    with_subgroups = call(deg.ops.layer_norm, shader_backend, x)
    assert_same_bits(call(deg.ops.layer_norm, adjusted(shader_backend, subgroup=0, matrices=()), x), with_subgroups)


def targets_after_cross_section(backends, **environment):
    command = [sys.executable, cross_section.__file__, *backends]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@on_lavapipe
@pytest.mark.parametrize(("size", "backends"), [(4, ["vulkan", "webgpu"]), (16, ["vulkan"])], ids=str)
def test_subgroup_sizes(size, backends):
    """The other tests have lavapipe's usual 8."""
    targets = targets_after_cross_section(backends, LP_NATIVE_VECTOR_WIDTH=str(32 * size))
    assert targets[0]["subgroup"] == size


def with_cooperative_matrices():
    """The environment of a process whose Vulkan driver has them."""
    drivers = list(RECENT_TOOLS.glob("share/vulkan/icd.d/lvp_icd*.json"))
    if not drivers and not os.environ.get("CI"):
        pytest.skip("needs conda-forge's lavapipe, which scripts/setup installs if it finds micromamba or conda")
    assert drivers, f"{RECENT_TOOLS} holds no lavapipe: run scripts/setup"
    path = f"{RECENT_TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}"
    # Debian 12 has validation layers from before the extension.
    return os.environ | dict(VK_ICD_FILENAMES=str(drivers[0]), PATH=path, DEG_VULKAN_VALIDATION="0")


@on_lavapipe
def test_cooperative_matrices():
    (target,) = targets_after_cross_section(["vulkan"], **with_cooperative_matrices())
    assert "f16" in [shape["dtype"] for shape in target["matrices"]] and target["fragments"]


@pytest.mark.parametrize("columns", [100, 128, 192, 200])
def test_a_tile_of_two_strips(columns, monkeypatch):
    """Only Hopper's rules choose one. 128 columns are a multiple of each strip, and not of the tile."""
    monkeypatch.setattr(Rules, "choose", lambda *_: (16, 96, 16, 4, 2, 0))
    device = deg.device("triton", adjust=lambda target: dataclasses.replace(target, name="with two strips"))
    assert_passes(trial_of(deg.ops.linear, M=20, N=columns, K=40, T="f16", W="f16"), device)
