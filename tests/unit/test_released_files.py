"""Files that release 0.1.0 wrote for `released/kernels.deg` and for `sample` still open whole.

They are never written again.
"""

import json
import shutil

import pytest
from support import ROOT

from deg.backends import code, tuning
from deg.commands.compile import compile_specs
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.front.parser import load_specs
from deg.compiler.target import MatrixShape, Target

RELEASED = ROOT / "tests" / "released"
TARGETS = [
    Target("triton", "Hopper", "sm_90", cores=132, shared_bytes=232448),
    Target(
        "glsl",
        "Matrices",
        max_threads=1024,
        shared_bytes=49152,
        subgroup=32,
        matrices=(MatrixShape("f16", 16, 16, 16),),
    ),
    Target("wgsl", "Plain"),
]
CHOICES = ("sizes", "types", "absent", "aliased", "even")


def build(folder, *flags):
    compile_specs.main(
        [str(RELEASED / "kernels.deg"), "-b", "glsl", "-o", str(folder), "-j1", *flags], standalone_mode=False
    )
    return json.loads((folder / "glsl" / "manifest.json").read_text())


def variants_in(manifest, fields):
    kernels = manifest["kernels"].items()
    return [(name, *(one[field] for field in fields)) for name, kernel in kernels for one in kernel["variants"]]


def test_add_keeps_every_variant_of_a_manifest_and_drops_no_field(tmp_path):
    (tmp_path / "glsl").mkdir()
    shutil.copy(RELEASED / "manifest.json", tmp_path / "glsl")
    (tmp_path / "glsl" / ".deg-files").write_text("manifest.json\n")
    old, new = json.loads((RELEASED / "manifest.json").read_text()), build(tmp_path, "--add", "-k", "mix")
    fields = (*CHOICES, "pieces", "wide", "label")
    assert len(variants_in(old, fields)) == 6 and variants_in(new, fields)[:-1] == variants_in(old, fields)
    assert new["version"] == old["version"] and new.keys() >= old.keys()
    for name, kernel in old["kernels"].items():
        now = new["kernels"][name]
        assert now.keys() >= kernel.keys() and now["variants"][0].keys() >= kernel["variants"][0].keys()
        assert all(a.items() <= b.items() for a, b in zip(kernel["parameters"], now["parameters"], strict=True))


def test_from_builds_every_call_of_a_trace(tmp_path):
    calls = json.loads((RELEASED / "trace.json").read_text())["calls"]
    built = variants_in(build(tmp_path, "--from", str(RELEASED / "trace.json")), CHOICES)
    assert len(calls) == 3 and built == [(call["kernel"], *(call[field] for field in CHOICES)) for call in calls]


@pytest.mark.parametrize("way", ["trace", "manifest"])
def test_a_call_from_before_a_kernel_gained_optional_tensors_goes_without_them(tmp_path, way):
    flags = ["--from", str(RELEASED / "sample_trace.json")]
    if way == "manifest":
        (tmp_path / "glsl").mkdir()
        shutil.copy(RELEASED / "sample_manifest.json", tmp_path / "glsl" / "manifest.json")
        (tmp_path / "glsl" / ".deg-files").write_text("manifest.json\n")
        flags = ["--add", "-k", "advance"]
    compile_specs.main(["-b", "glsl", "-o", str(tmp_path), "-j1", *flags], standalone_mode=False)
    variants = json.loads((tmp_path / "glsl" / "manifest.json").read_text())["kernels"]["sample"]["variants"]
    assert {(one["types"]["T"], *one["absent"]) for one in variants} == {("f32", "min_p", "top_k", "top_p")}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_each_entry_of_a_tuning_table_takes_effect(target, tmp_path, monkeypatch):
    specs = load_specs([RELEASED / "kernels.deg"])

    def compiled(key, folder):
        monkeypatch.setenv(tuning.VARIABLE, str(folder))
        spec = specs["product" if key.startswith("contract") else "mix"]
        plan = code.plan_for(elaborate(spec, variant_of(spec, spec.cases[0])), target)
        write = code.shader_for if target.is_shader else code.triton_for
        return plan, [write(kernel, plan) for kernel in plan.kernels]

    name = tuning.users_table(target).name
    table = json.loads((RELEASED / name).read_text())
    assert table["choices"]
    for place, (key, numbers) in enumerate(table["choices"].items()):
        (folder := tmp_path / str(place)).mkdir()
        (folder / name).write_text(json.dumps(table | {"choices": {key: numbers}}))
        plan, tuned = compiled(key, folder)
        assert tuned != compiled(key, tmp_path)[1], key
        if key.startswith("contract"):
            rows = int(key.split()[6].replace("any", "9999"))
            assert plan.launches({"M": rows})[0].kernel.notes[0].startswith("tile: {} x {} x {},".format(*numbers))
