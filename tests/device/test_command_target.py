"""`deg-compile --target`: the runtime's code for that device, and a refusal on any other."""

import dataclasses
import inspect
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from generated_modules import generated
from support import HOPPER, SPECS, has_gpu, library

import deg
from deg.backends import code, tuning
from deg.backends.build import profiles
from deg.backends.build.manifest import dispatches_in, variant_in
from deg.blocks import random_blocks
from deg.commands.compile import compile_specs
from deg.commands.devices import devices
from deg.compiler.front.elaborate import elaborate
from deg.runtime.drivers.triton import launch

DEVICE = "cuda" if has_gpu() else "cpu"
H100 = dataclasses.replace(HOPPER, name="NVIDIA H100 80GB HBM3", f64=True)
SQUARE = {"dtype": "f16", "m": 16, "n": 16, "k": 16}
NO_LAYOUT = {"shape": SQUARE, "across": 0, "vector": 2, "lefts": [0], "rights": [0], "sums": [0]}
NORM = ["-k", "rms_norm", "--set", "C=96", "--set", "T=f32"]


def build(*flags):
    compile_specs.main([*map(str, flags), "-j1"], standalone_mode=False)


def manifest(backend):
    return json.loads(Path("generated", backend, "manifest.json").read_text())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """What `deg devices --json` says here. It is also in machine.json, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    Path("machine.json").write_text(CliRunner().invoke(devices, ["--json"], catch_exceptions=False).stdout)
    return json.loads(Path("machine.json").read_text())


def test_a_file_gives_the_runtimes_shaders_with_the_tuning_table_of_its_machine(machine, tmp_path, monkeypatch):
    target, spec = deg.device("vulkan").target, library()["linear"]
    flags = ["-b", "glsl", "-t", "machine.json", "-k", "linear", "--set", "T=f32", "--set", "N=72", "--set", "K=64"]

    def built_and_run():
        build(*flags)
        entry = manifest("glsl")["kernels"]["linear"]["variants"][-1]
        files = [form["file"] for one in dispatches_in(entry["steps"]) for form in one["forms"]]
        program = elaborate(spec, variant_in(entry, {}))
        code.make_plan(program, target, rules := code.rules_for(target, program))
        plan = code.plan_for(program, target)
        built = [Path("generated/glsl", file).read_text() for file in files]
        return built, [code.shader_for(one, plan).source for one in plan.kernels], rules.offered

    by_rule, run, offered = built_and_run()
    assert by_rule == run and manifest("glsl")["version"] == 2
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "tables"))
    tuning.save(target, {key: choices[-1] for key, choices in offered.items()})
    built, tuned, _ = built_and_run()
    assert built == by_rule != tuned
    Path("machine.json").write_text(CliRunner().invoke(devices, ["--json"]).stdout)
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "none"))
    assert built_and_run()[0] == tuned


def test_a_module_for_this_device_gives_the_runtimes_bits(machine, tmp_path):
    flags = ["-k", "linear", "-k", "rms_norm", "--set", "T=f16", "--set", "N=72", "--set", "K=200", "--set", "C=200"]
    functions = generated(tmp_path, *flags, "-t", "machine.json")
    x, w, bias = (
        torch.randn(shape, generator=torch.manual_seed(0)).half().to(DEVICE) for shape in [(9, 200), (72, 200), 72]
    )
    for name, arguments in [("linear", (x, w)), ("linear", (x, w, bias)), ("rms_norm", (x,))]:
        assert torch.equal(functions[name](*arguments), deg.ops[name](*arguments, backend="triton"))


@pytest.mark.skipif(has_gpu(), reason="holds a simulated H100 to the runtime; a GPU runs the modules")
@pytest.mark.parametrize(
    ("kernel", "rows", "weights", "descriptors"),
    [("linear", 1, "bf16", 0), ("linear", 128, "bf16", 2), ("linear", 512, "q4_k", 1), ("linear_fp8", 256, "", 2)],
)
def test_a_module_for_sm_90_makes_the_runtimes_launches(tmp_path, monkeypatch, kernel, rows, weights, descriptors):
    flags = ["--set", "N=4096", "--set", "K=4096", *["--set", "T=bf16", "--set", f"W={weights}"] * bool(weights)]
    function = generated(tmp_path, "-k", kernel, "-t", "sm_90", *flags)[kernel]
    module, made = function.__globals__, []

    def note(jitted, groups, arguments, options):
        def shown(one):
            if hasattr(one, "block_shape"):
                return "descriptor", one.base.dtype, one.shape, one.strides, one.block_shape
            return getattr(one, "dtype", one)

        body = re.sub(r"def \w+", "def", inspect.getsource(jitted.fn))
        made.append((body, groups, [*map(shown, arguments)], options))

    def interpret(launches, addresses):
        for one in launches.passes:
            arguments = launch._arguments(one, addresses.__getitem__, launch._Pointer)
            note(one.kernel, one.groups, arguments, one.function.options)

    module["_check_device"] = lambda *_: None
    module["_launch"] = lambda step, groups, *rest: note(module[step["function"]], groups, rest, step["options"])
    monkeypatch.setattr(launch.Launches, "_interpret", interpret)
    x, w = (
        torch.empty(count, 4096, dtype=torch.bfloat16 if weights else torch.float8_e4m3fn) for count in (rows, 4096)
    )
    ours = theirs = (x, w) if weights else (x, torch.empty(rows, 32), w, torch.empty(32, 32))
    if weights == "q4_k":
        data = torch.zeros(4096, 16 * 144, dtype=torch.uint8)
        ours, theirs = (x, module["packed"](data, "q4_k")), (x, deg.packed(data, "q4_k"))
    function(*ours)
    by_module, made[:] = made[:], []
    deg.ops[kernel](*theirs, backend=deg.device("triton", adjust=lambda _: H100))
    assert by_module == made and str(made[-1][2]).count("descriptor") == descriptors


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "weights"), [(1, "bf16"), (128, "bf16"), (4096, "bf16"), (1, "q4_k"), (512, "q4_k")])
def test_a_models_products_have_the_runtimes_bits_on_a_gpu(tmp_path, rows, weights):
    flags = ["--set", "N=4096", "--set", "K=4096", "--set", "T=bf16", "--set", f"W={weights}"]
    function = generated(tmp_path, "-k", "linear", "-t", "native", *flags)["linear"]
    x, w = (torch.randn(count, 4096, device="cuda", dtype=torch.bfloat16) for count in (rows, 4096))
    ours = theirs = w
    if weights == "q4_k":
        theirs = random_blocks(deg.ops[weights], [4096, 4096], np.random.default_rng(0))
        ours, theirs = function.__globals__["packed"](torch.from_numpy(theirs.raw).cuda(), weights), theirs.to("cuda")
    assert torch.equal(function(x, ours), deg.ops.linear(x, theirs))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "spirv", "wgsl"])
def test_a_name_stands_for_its_model(machine, backend):
    name, target = machine["devices"]["triton"]["architecture"], profiles.described(machine)[backend].target
    if name not in profiles.MODELS or profiles.MODELS[name].name != machine["devices"]["triton"]["name"]:
        pytest.skip("no name stands for this GPU")
    used = tuple(sorted((one for one in target.matrices if one.m == one.k == 16), key=dataclasses.astuple))
    assert profiles.named(name)[backend].target == dataclasses.replace(target, matrices=used)


def test_a_module_refuses_another_architecture_and_a_files_module_another_model(machine, tmp_path):
    x, y = torch.ones(2, 96, device=DEVICE), torch.zeros(2, 96, device=DEVICE)
    here = "the device is {name} ({architecture})".format(**machine["devices"]["triton"])
    machine["devices"]["triton"]["name"] = name = "Another \"'{GPU}"
    Path("machine.json").write_text(json.dumps(machine))
    for target, built in [("gfx90a", "gfx90a, and"), ("machine.json", name)]:
        with pytest.raises(
            ValueError, match=f"rms_norm: this module was built for {re.escape(built)}.*{re.escape(here)}"
        ):
            generated(tmp_path / target[:3], *NORM, "-t", target)["rms_norm"](x, y=y)
    assert not y.any()


def test_the_command_for_a_missing_variant_keeps_the_target(machine):
    x = torch.ones(2, 5, device=DEVICE)
    with pytest.raises(ValueError, match=r"--target machine\.json --add") as refusal:
        generated(Path("generated"), *NORM, "-t", Path("machine.json").resolve())["rms_norm"](x)
    build(*shlex.split(str(refusal.value).splitlines()[-1])[1:])
    assert {one["sizes"]["C"] for one in manifest("triton")["kernels"]["rms_norm"]["variants"]} == {5, 96}
    with pytest.raises(deg.Error, match=r"is for .*, and this one for any device; give the same --target"):
        build("-b", "triton", *NORM, "--add")


@pytest.mark.parametrize("name", profiles.MODELS)
def test_each_name_builds_the_backends_that_it_has(name, machine):
    build(SPECS / "norm.deg", "-b", "triton", *NORM, "-t", name)
    assert manifest("triton")["target"]["architecture"] == name
    assert ("spirv" in profiles.named(name)) != name.startswith("gfx9")


def test_a_portable_build_has_no_target(machine):
    build("-b", "glsl", *NORM)
    assert manifest("glsl")["version"] == 1 and "target" not in manifest("glsl")


@pytest.mark.parametrize(
    ("target", "change", "message"),
    [
        ("sm90", {}, "Did you mean `sm_90`?"),
        ("x" * 5000, {}, "is neither a target's name nor a file"),
        ("gfx942", {}, "the target gfx942 has no vulkan device to build glsl for; it has triton"),
        (SPECS / "norm.deg", {}, "does not describe devices"),
        ("machine.json", {"cores": 0}, "`cores` cannot be 0"),
        ("machine.json", {"subgroup": 24}, "`subgroup` cannot be 24"),
        ("machine.json", {"f64": "yes"}, "`f64` cannot be 'yes'"),
        ("machine.json", {"name": "a\nb"}, "`name` cannot be"),
        ("machine.json", {"architecture": '"'}, "`architecture` cannot be"),
        ("machine.json", {"matrices": [{"dtype": "f16"}]}, "does not describe devices"),
        ("machine.json", {"fragments": [NO_LAYOUT]}, "`fragments` cannot be"),
        ("machine.json", {"tuning": {"a": 1}}, "does not describe devices"),
        ("machine.json", {"colour": "red"}, "`colour` cannot be"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_target_is_refused(machine, target, change, message):
    machine["devices"]["vulkan"] |= change
    Path("machine.json").write_text(json.dumps(machine))
    with pytest.raises(Exception, match=re.escape(message)) as refusal:
        build("-b", "glsl", *NORM, "-t", target)
    assert refusal.typename in ("Error", "BadParameter") and not Path("generated").exists()
