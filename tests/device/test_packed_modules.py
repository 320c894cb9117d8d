"""Packed tensors in generated Triton modules, and in the commands that run cases."""

import re

import pytest
import torch
from click.testing import CliRunner
from generated_modules import generated
from packed_samples import format_of, random_blocks
from support import ROOT, has_gpu

import deg
from deg.commands.bench import bench
from deg.commands.check import check

DEVICE = "cuda" if has_gpu() else "cpu"
SPEC = """
@kernel(batch=N, dynamic=[K])
@case(N=3, K=512, W=q6_k)
@case(N=3, K=544, W=q5_0)
@case(N=3, K=32, W=q5_0)
@case(N=3, K=80, W=ternary)
def values(w: W[N, K], *, y: out(f32[N, K])):
    y[n, k] = w[n, k]

@kernel
@case(N=3, K=512, W=f32)
def plain(w: W[N, K], *, y: out(f32[N])):
    y[n] = w[n, 0]
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "mine.deg"
    path.write_text((ROOT / "tests/kernels/formats.deg").read_text() + SPEC)
    return path


@pytest.fixture(scope="module")
def functions(path):
    return generated(path.parent, path)


def blocks(name, *shape):
    return [torch.tensor(one, device=DEVICE) for one in random_blocks(name, *shape)]


@pytest.mark.parametrize(("name", "width"), [("q6_k", 512), ("q5_0", 544), ("q5_0", 32), ("ternary", 80)])
def test_a_module_packs_and_reads_rows(functions, name, width):
    values, (data, want) = functions["values"], blocks(name, 2, 3, width)
    w = values.__globals__["packed"](data, name)
    assert w.shape == want.shape and torch.equal(w.data, deg.packed(data, format_of(name)).data)
    assert torch.equal(values(w[1]), want[1]) and torch.equal(values(w[:, 2]), want[:, 2])


def test_a_module_says_what_is_wrong(functions):
    values, (data, want) = functions["values"], blocks("q6_k", 3, 512)
    packed = values.__globals__["packed"]
    w = packed(data, "Q6_K")
    for message, attempt in {
        "lacks the format 'q4_k'; it has q5_0, q6_k, ternary": lambda: packed(data, "q4_k"),
        "a row of 419 bytes is not whole blocks of q6_k, which take 210": lambda: packed(data[:, 1:], "q6_k"),
        "these rows have 256 values, and q6_k was built for 512": lambda: packed(data[:, :210], "q6_k"),
        "should be a torch tensor of uint8": lambda: packed(want, "q6_k"),
        "`y` is written, and a packed tensor is read-only": lambda: values(w, y=w),
        "--add -k values --set W=f32$": lambda: values(want),
        "--add -k plain --set N=3 --set K=512 --set W=f32 --set w=q6_k$": lambda: functions["plain"](w),
        "`w` is not laid out as this build's q6_k is": lambda: values(type(w)(data, "q6_k", 512)),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def test_check_and_bench_run_packed_cases(path):
    result = CliRunner().invoke(check, [str(path), "-k", "values", "-b", "webgpu", "-j1"], catch_exceptions=False)
    assert re.search(r"values +pass 4/4 \S+ =", result.output)
    flags = [str(path), "-k", "plain", "-b", "webgpu", "--set", "W=nf4"]
    result = CliRunner().invoke(bench, flags, catch_exceptions=False)
    assert result.exit_code == 0 and re.search(r"plain\(N=3 K=512 W=f32 w=nf4\) +webgpu +\d", result.output)
