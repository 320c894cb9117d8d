"""`deg-compile`: what it builds, what it refuses, and what it leaves alone."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import SPECS

import deg
from deg.backends.build.manifest import dispatches_in
from deg.commands import common, compile_main
from deg.commands.compile import compile_specs

SCALE = """
@kernel(batch=R)
@case(R=2, C=8)
@case(R=5, C=8, T=f32, W=f32)
def scale(x: T[R, C], w: W[C] = 1, by: f32 = 2, *, y: out(T[R, C]), ACC: dtype = f32):
    assert C % 2 == 0
    y[r, c] = ACC(x[r, c]) * w[c] * by
"""
BARE = "@kernel(batch=R)\ndef bare(x: T[R, D], *, y: out(T[R, D])):\n    y[r, d] = -x[r, d]\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder that holds a.deg. Gives its status, or its message, and its output."""
    monkeypatch.chdir(tmp_path)
    Path("a.deg").write_text(SCALE)

    def command(line):
        common.defined_in.cache_clear()
        monkeypatch.setattr(sys, "argv", ["deg-compile", "-j1", *line.split()])
        with pytest.raises(SystemExit) as ending:
            common.run_command(compile_specs)
        return ending.value.code, "".join(capsys.readouterr())

    return command


def kernels(backend="glsl"):
    return json.loads(Path("generated", backend, "manifest.json").read_text())["kernels"]


def labels(kernel="scale", backend="glsl"):
    return [variant["label"].replace("ACC=f32 ", "") for variant in kernels(backend)[kernel]["variants"]]


def snapshot(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_equal_variants_are_built_once_and_every_file_named_exists(run):
    assert run("a.deg --backend all")[0] == 0
    for backend in ("wgsl", "glsl", "spirv", "triton"):
        assert labels(backend=backend) == ["C=8 T=f32 W=f32", "C=8 T=f16 W=f16", "C=8 T=bf16 W=bf16"]
    for backend in ("wgsl", "glsl", "spirv"):
        steps = [step for variant in kernels(backend)["scale"]["variants"] for step in variant["steps"]]
        files = [Path("generated", backend, form["file"]) for one in dispatches_in(steps) for form in one["forms"]]
        assert len(set(files)) == 3 and all(file.is_file() for file in files)
    for file in files:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.1", file], check=True)


def test_workers_and_hash_seeds_change_no_byte(run, monkeypatch):
    line = f"{SPECS} -k rms_norm -k kv_update -k linear_int4 --backend wgsl --backend triton"
    assert run(line)[0] == 0
    alone = snapshot("generated")
    shutil.rmtree("generated")
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    entry = f"from deg.commands import {compile_main.__name__} as main; main()"
    subprocess.run([sys.executable, "-c", entry, "-j2", *line.split()], check=True)
    assert snapshot("generated") == alone


@pytest.mark.parametrize(
    ("inside", "command"),
    [(True, "deg-compile a.deg --backend triton -o out"), (False, "deg-compile a.deg --backend triton -o DIR")],
)
def test_a_build_does_not_depend_on_its_folder(run, tmp_path, monkeypatch, inside, command):
    builds = []
    for folder in (tmp_path / "first", tmp_path / "deeper" / "second"):
        (folder / "elsewhere").mkdir(parents=True)
        (folder / "a.deg").write_text(SCALE)
        monkeypatch.chdir(folder if inside else folder / "elsewhere")
        assert run(f"{folder / 'a.deg'} -o {folder / 'out'} -b all --set T=f32")[0] == 0
        builds.append({path.relative_to(folder): data for path, data in snapshot(folder / "out").items()})
    assert builds[0] == builds[1]
    assert json.loads(builds[0][Path("out/triton/manifest.json")])["command"] == command


@pytest.mark.parametrize(
    ("flags", "built"),
    [
        ("--set C=16 --set T=f16", ["C=16 T=f16 W=f16"]),
        ("--set C=2 --set C=4 --set T=f16 --set W=f32", ["C=2 T=f16 W=f32", "C=4 T=f16 W=f32"]),
        ("--set C=3 --set C=4 --set T=f32", ["C=4 T=f32 W=f32"]),
        ("--set R=5000000 --set T=f32", ["C=8 T=f32 W=f32 (in pieces: x, y)"]),
    ],
)
def test_set(run, flags, built):
    status, output = run(f"a.deg -b glsl {flags}")
    assert status == 0 and labels() == built
    assert ("breaks `assert C % 2 == 0`" in output) == ("C=3" in flags)


def test_a_kernel_with_no_case_needs_its_sizes(run):
    Path("b.deg").write_text(BARE)
    assert "b.deg:2: `bare` has no case" in run("b.deg -b glsl")[0]
    status, output = run(". -b glsl")
    assert status == 0 and "`--set D=64`" in output and list(kernels()) == ["scale"]
    assert run("b.deg -b glsl --set D=5")[0] == 0
    assert labels("bare") == ["D=5 T=f32", "D=5 T=f16", "D=5 T=bf16"]


def test_from_builds_exactly_what_was_traced_and_add_keeps_it(run):
    with deg.trace("calls.json"):
        for rows in (1, 3):
            deg.load("a.deg").scale(np.ones((rows, 12), np.float16)[:, :6], backend="reference")
    assert run("a.deg -b glsl --from calls.json")[0] == 0
    assert labels() == ["C=6 T=f16 W=f32 (without: w)"]
    assert run("a.deg -b glsl --add --set T=f32")[0] == 0
    assert labels() == ["C=6 T=f16 W=f32 (without: w)", "C=8 T=f32 W=f32"]
    Path("b.deg").write_text(BARE)
    assert "`scale`, which is in none of the specs" in run("b.deg -b glsl --from calls.json")[0]
    assert "the last build holds `scale`" in run("b.deg -b glsl --add --set D=2")[0]
    Path("a.deg").write_text(SCALE.replace("batch=R", "batch=R, dynamic=[C]"))
    assert "trace the run again" in run("a.deg -b glsl --from calls.json")[0]


def test_explain_gives_passes_guards_and_reasons(run):
    _, output = run(f"{SPECS} -b triton -k attention -k linear --set T=f32 --explain")
    for words in ("the attend schedule", "the contract schedule", "\n  if ", "else:", "tile: ", "no matrix units: "):
        assert words in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.deg", "Missing option"),
        ("a.deg -b metal", "'metal' is not one of"),
        ("none.deg -b glsl", "does not exist"),
        ("generated -b glsl", "holds no .deg file"),
        ("a.deg bad.deg -b glsl", "bad.deg:3:"),
        ("a.deg -b glsl -k scael", "Did you mean `scale`?"),
        ("a.deg -b glsl --set C", "write NAME=VALUE"),
        ("a.deg -b glsl --set c=4", "Did you mean `C`?"),
        ("a.deg -b glsl --set by=4", "Scalars are given at the call"),
        ("a.deg -b glsl --set C=-4", "`C` is a whole number"),
        ("a.deg -b glsl --set C=99999999999", "`C` is a whole number"),
        ("a.deg -b glsl --set T=i32", "`T` is one of f32, f16, bf16"),
        ("a.deg -b glsl --set C=3", "nothing was built for glsl"),
        ("a.deg -b glsl -b wgsl --set ACC=f64", "WebGPU has no f64"),
        ("a.deg -b glsl --from a.deg", "this is not a trace"),
        ("a.deg -b glsl --from a.deg --set C=2", "--from builds exactly"),
        ("a.deg -b glsl -o a.deg", "is a file"),
        ("a.deg -b glsl -o a.deg/inside", "Not a directory"),
        ("a.deg -b glsl -b spirv", "glslang is not on the PATH"),
        ("a.deg -b glsl -b wgsl --set C=2", "index.html is in the way"),
    ],
)
def test_a_failed_build_says_why_and_changes_nothing(run, monkeypatch, line, message):
    run("a.deg -b glsl --set T=f32")
    Path("bad.deg").write_text(BARE.replace("-x", "-z"))
    Path("generated/wgsl").mkdir()
    Path("generated/wgsl/index.html").write_text("mine")
    monkeypatch.setenv("PATH", "")
    before = snapshot()
    status, output = run(line)
    assert status != 0 and message in f"{status}{output}"
    assert snapshot() == before


def test_a_full_disk_leaves_the_last_build_whole(run, monkeypatch):
    run("a.deg -b glsl")
    before, write = snapshot(), Path.write_bytes

    def fill_up(path, data):
        if b'"version"' in data:
            raise OSError(28, "No space left on device", str(path))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert "No space left" in run("a.deg -b glsl --set C=2")[0]
    assert snapshot() == before


def test_a_build_deletes_its_own_old_files_and_no_others(run):
    run("a.deg -b glsl")
    Path("generated/glsl/kernels/mine.comp.glsl").write_text("mine")
    Path("generated/glsl/manifest.json").write_text("damaged")
    with Path("generated/glsl/.deg-files").open("a") as listing:
        listing.write(f"../../a.deg\n{Path('a.deg').resolve()}\n")
    assert run("a.deg -b glsl --set C=2 --set T=f32")[0] == 0
    mine, new = sorted(path.name for path in Path("generated/glsl/kernels").iterdir())
    assert mine == "mine.comp.glsl" and ".C2_" in new and Path("a.deg").exists()


def test_awkward_names_give_distinct_portable_files(run):
    names = ["größe", "große", "规范", "层", "Norm", "norm", "con", "torch", "json", "x" * 300]
    text = "".join(BARE.replace("def bare", f"@case(R=1, D=2, T=f32)\ndef {name}") for name in names)
    Path("a.deg").write_text(text, encoding="utf-8")
    assert run("a.deg -b wgsl -b triton")[0] == 0
    files = [path.as_posix() for path in snapshot("generated")]
    assert all(file.isascii() and len(file) < 120 for file in files)
    assert len({file.lower() for file in files}) == len(files)
    modules = {entry["module"] for entry in kernels("triton").values()}
    assert len(modules) == len(names) and not modules & {"con.py", "torch.py", "json.py"}
    assert list(kernels("wgsl")) == names
