"""`deg check`, `deg bench` and `deg devices`, as processes; and the examples in their manual."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, SPECS, has_gpu

from deg.commands.compile import compile_specs
from deg.commands.workers import Lost, run_tasks

MANUAL = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
EXAMPLES = [shlex.split(line) for block in re.findall(r"```sh\n(.*?)```", MANUAL, re.S) for line in block.splitlines()]

MIXED = """
@kernel(batch=R)
@case(R=3, C=5, ACC=f64)
def wide(x: f32[R, C], *, y: out(f32[R]), ACC: dtype = f32):
    y[r] = sum(ACC(x[r, c]) for c in C)

@kernel
@case(x=[1.0])
def touchy(x: f32[N], *, y: out(f32[N])):
    y[n] = sin(exp(x[n] * 17))

@kernel
def bare(x: inout(f32[N])):
    x[n] = 0
"""


def deg(*arguments, **variables):
    command = [sys.executable, "-m", "deg", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=200)
    assert "Traceback" not in result.stderr
    return result


def example(verb):
    (found,) = [words[1:] for words in EXAMPLES if words[:2] == ["deg", verb]]
    return found


def test_check_passes_the_manuals_example():
    result = deg(*example("check"), "-j1")
    assert result.returncode == 0, result.stdout
    assert re.search(r"rms_norm( +pass (\d)/\2 \de-\d\d =){2}", result.stdout)


def test_check_tells_a_failure_from_a_refusal(tmp_path):
    (tmp_path / "mixed.deg").write_text(MIXED)
    result = deg("check", tmp_path, "-b", "webgpu", "-b", "reference", "-j1")
    assert result.returncode == 1
    assert "FAIL touchy(N=1) on webgpu: `y` is off by" in result.stdout
    assert re.search(r"wide +unsupported +pass 1/1", result.stdout) and "WebGPU has no f64" in result.stdout
    assert "2 passed, 1 failed, 1 unsupported" in result.stdout
    assert "no case to run for bare" in result.stderr


def test_check_says_why_invariance_is_not_proved(tmp_path):
    (tmp_path / "centre.deg").write_text(
        "@kernel(batch=B)\n@case(B=3)\ndef centre(x: f32[B], *, y: out(f32[B])):\n y[b] = x[b] - mean(x[r] for r in B)"
    )
    result = deg("check", tmp_path, "-b", "reference", "-j1")
    assert result.returncode == 0 and "invariance of centre is not proved: it reads other rows of `x`" in result.stdout


def test_a_missing_backend_is_an_error_when_named():
    result = deg("check", "-b", "vulkan", VK_ICD_FILENAMES=os.devnull, VK_DRIVER_FILES=os.devnull)
    assert result.returncode == 1 and "the vulkan backend is not available" in result.stderr


def test_devices_says_what_was_found_and_what_to_install():
    result = deg(*example("devices"), VK_ICD_FILENAMES=os.devnull, VK_DRIVER_FILES=os.devnull)
    assert result.returncode == 0
    assert re.search(r"vulkan +missing .*install", result.stdout, re.I) and re.search(
        r"reference +found", result.stdout
    )


def test_bench_gives_figures_that_agree_with_each_other():
    result = deg(*example("bench"))
    (row,) = re.findall(r"rms_norm\(R=256 C=1024 T=f16 W=f16\) +vulkan(.*)", result.stdout)
    micros, bandwidth, _ = (float(word.replace(",", "")) for word in row.split())
    assert micros * bandwidth * 1e3 == pytest.approx(2 * (2 * 256 + 1) * 1024, rel=0.02)


def test_the_manuals_builds_give_a_module_that_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("specs").symlink_to(SPECS)
    for words in EXAMPLES:
        if words[0] == "deg-compile":
            compile_specs.main([*words[1:], "-j1"], standalone_mode=False)
    assert sorted(path.name for path in Path("generated/triton").glob("*.py")) == ["linear.py", "swiglu.py"]
    exec(re.findall(r"```python\n(.*?)```", MANUAL, re.S)[0], {"device": "cuda" if has_gpu() else "cpu"})


def test_a_worker_that_dies_or_raises_costs_one_task():
    tasks = [("__import__('os')._exit(3)",), ("1 / 0",), ("2 + 2",)]
    results = [result for _, result in run_tasks(eval, [tasks], 2, 100, lambda _: False)]
    assert results == [Lost("the process died: exit status 3"), Lost("ZeroDivisionError: division by zero"), 4]


def test_a_worker_that_hangs_is_ended():
    assert list(run_tasks(time.sleep, [[(100,)]], 1, 0.1, lambda _: False)) == [((100,), Lost("no result after 0.1 s"))]


def count_in_session(leader):
    count = 0
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            count += os.getsid(int(entry.name)) == leader
    return count


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize(
    "start",
    [
        "from deg.commands import compile_main; sys.argv[1:] = '-b wgsl -j2'.split(); compile_main()",
        "from deg.commands.workers import run_tasks; list(run_tasks(time.sleep, [[(600,)]] * 2, 2, 600, bool))",
    ],
    ids=["build", "busy workers"],
)
def test_workers_end_with_their_command(start, number, tmp_path):
    arguments = [sys.executable, "-c", f"import sys, time; {start}"]
    command = subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True)
    try:
        while count_in_session(command.pid) < 3:
            assert command.poll() is None
            time.sleep(0.02)
        time.sleep(0.2)
        command.send_signal(number)
        command.communicate(timeout=60)  # the pipe ends when every process that inherited it has
        assert command.returncode == -number
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(command.pid, signal.SIGKILL)
