"""A damaged manifest, trace or tuning table, or a path that the system refuses, gets a message and no traceback."""

import copy
import functools
import json
import math
import random
import shutil
import sys

import click
import pytest
from support import ROOT, library

import deg
from deg.backends import code, tuning
from deg.commands import build as tasks
from deg.commands import common, main
from deg.commands.compile import compile_specs
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.target import Target

RELEASED = ROOT / "tests" / "released"
REMOVED = object()
WRONG = [
    REMOVED,
    None,
    True,
    -1,
    0,
    1.5,
    2**31 - 2**20,
    2**31,
    10**400,
    math.inf,
    math.nan,
    "",
    "w",
    "\ud800",
    [],
    [[]],
    {},
]
WRONG += [["w", "y"], {"x": {}}]


def places(value, path=()):
    yield path
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from places(inner, (*path, key))


def damaged(document, tries):
    """The document's text with each field wrong in turn. `tries` says in how many ways, from the field's path."""
    chance = random.Random(0)
    for path in places(document):
        for wrong in chance.sample(WRONG, tries(path)):
            holder = parent = [copy.deepcopy(document)]
            *outer, last = 0, *path
            for key in outer:
                parent = parent[key]
            if wrong is REMOVED:
                del parent[last]
            else:
                parent[last] = wrong
            yield "".join(map(json.dumps, holder))
    yield "[" * 100_000


def outcomes(texts, file, use):
    """The messages with which the texts were refused, and None if any was taken."""
    found = set()
    for text in texts:
        file.write_text(text)
        try:
            use()
            found.add(None)
        except deg.Error as error:
            found.add(str(error).replace(str(file), "FILE"))
    return found


def build(folder, backend, *flags):
    line = [str(RELEASED / "kernels.deg"), "-b", backend, "-o", str(folder), "-j1", *map(str, flags)]
    compile_specs.main(line, standalone_mode=False)


@pytest.mark.parametrize("backend", ["glsl", "triton"])
def test_a_damaged_trace(backend, tmp_path):
    trace, file = json.loads((RELEASED / "trace.json").read_text()), tmp_path / "trace.json"
    del trace["calls"][1:]
    texts = damaged(trace, lambda path: len(WRONG) if backend == "glsl" else 4)
    found = outcomes(texts, file, lambda: build(tmp_path, backend, "--from", file))
    assert {None, "FILE: this is not a trace; write one with `with deg.trace(...)`"} <= found
    assert any("does not fit" in str(one) for one in found)


def test_a_damaged_manifest(tmp_path, monkeypatch):
    once = functools.cache(tasks.build)  # most damage leaves the same variants to compile
    monkeypatch.setattr(tasks, "build", lambda task: copy.deepcopy(once(task)))
    manifest, file = json.loads((RELEASED / "manifest.json").read_text()), tmp_path / "glsl" / "manifest.json"
    manifest["kernels"] = {"scale": {"variants": manifest["kernels"]["scale"]["variants"][3:4]}}
    del manifest["kernels"]["scale"]["variants"][0]["steps"]  # which is compiled anew, and never read
    manifest["kernels"]["scale"]["variants"][0]["even"] = ["C"]
    flags = ["-k", "scale", "--set", "T=f32"]
    build(tmp_path, "glsl", *flags)
    texts = damaged(manifest, lambda path: 1 if {"grains", "label", "command"} & {*path} else 5)
    found = outcomes(texts, file, lambda: build(tmp_path, "glsl", "--add", *flags))
    assert {None, "FILE cannot be read as a manifest of version 1 or 2 for glsl; build without --add"} <= found


def test_a_damaged_tuning_table(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path))
    target, spec = Target("wgsl", "Plain"), library()["rms_norm"]
    file = tuning.users_table(target)

    def use():
        tuning.save(target, {})
        code.plan_for(elaborate(spec, variant_of(spec, spec.cases[0])), target)

    found = outcomes(damaged(json.loads((RELEASED / file.name).read_text()), lambda _: len(WRONG)), file, use)
    assert None in found and all(one.startswith("FILE is ") for one in found - {None})
    monkeypatch.setenv(tuning.VARIABLE, "x" * 5000)
    with pytest.raises(deg.BackendError, match="cannot read the tuning table: File name too long"):
        tuning.choices_for(target)


BAD_PATHS = {"long": "x" * 300, "deep": "x/" * 3000 + "x", "nul": "a\0b", "surrogate": "\ud800"}


@pytest.mark.parametrize("path", [*BAD_PATHS.values(), None], ids=[*BAD_PATHS, "none"])
def test_a_trace_refuses_a_bad_path_before_the_run(path):
    with pytest.raises(deg.ArgumentError, match="cannot be the path of a trace"), deg.trace(path):
        pytest.fail("the block ran")


@pytest.mark.parametrize("path", BAD_PATHS.values(), ids=BAD_PATHS)
@pytest.mark.parametrize(
    "line", ["PATH -b glsl", "a.deg -b glsl -o PATH", "a.deg -b glsl -o PATH --add", "a.deg -b glsl --from PATH"]
    + [f"{command} PATH" for command in ("check", "bench", "tune")],
)  # fmt: skip
def test_a_command_refuses_a_bad_path(line, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASED / "kernels.deg", "a.deg")
    words = [word.replace("PATH", path) for word in line.split()]
    monkeypatch.setattr(sys, "argv", ["deg", *words, "-k", "scale"])
    common.defined_in.cache_clear()
    with pytest.raises(SystemExit) as ending:
        common.run_command(compile_specs) if "-b" in words else main()
    assert ending.value.code == click.UsageError.exit_code or "File name too long" in ending.value.code
    assert [one.name for one in tmp_path.iterdir()] == ["a.deg"]
