"""Formats in `@case`, in `--set`, in traces and in tuning tables."""

import json

import click
import numpy as np
import pytest
from packed_samples import GGUF, OWN, format_of, sample, values_of
from support import ROOT, SPECS

import deg
from deg.backends import code
from deg.blocks import random_blocks
from deg.checking import Trial
from deg.commands.compile import compile_specs
from deg.commands.cost import cost_of
from deg.commands.variants import cases_with, read_settings
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.target import Target
from deg.samples import arguments_for, describe

FORMATS = ROOT / "tests/kernels/formats.deg"
MINE = """
@format(values=16)
def scaled(e: u8[8], q: i8[16], i):
    return bitcast(f32, e[i // 2] << 23) * q[i]

@format(values=1)
def never(q: u8, i):
    return (q + 1) * inf

@kernel
@case(N=3, K=64, W=scaled)
@case(N=3, K=64, w=q4_0, W=f16)
@case(N=3, K=20, W=f16)
def rows(w: W[N, K], bias: W[N] = 0, *, y: out(f32[N])):
    y[n] = sum(w[n, k] for k in K) + bias[n]
"""


def chosen(kernel, *sets):
    spec = deg.ops[kernel].spec
    return {describe(case): runs for case, runs in cases_with(spec, read_settings(sets, [spec], ()))}


def build(folder, *arguments, backend="glsl"):
    """Each variant's label."""
    compile_specs.main([*map(str, arguments), "-b", backend, "-o", str(folder), "-j1"], standalone_mode=False)
    kernels = json.loads((folder / backend / "manifest.json").read_text())["kernels"]
    return [one["label"] for kernel in kernels.values() for one in kernel["variants"]]


@pytest.mark.parametrize("name", [*GGUF, *OWN])
def test_random_blocks_are_modest_and_varied(name):
    format = format_of(name)
    raw = random_blocks(format, [200, format.values], np.random.default_rng(0)).raw
    largest = np.abs(values_of(name, raw)).max(1)
    assert largest.min() >= 0.24 and largest.max() <= 16.1
    assert len(np.unique(raw, axis=0)) > 70 and all(len(set(column)) > 1 for column in raw.T)


def test_scales_that_are_kept_in_integers_are_found_by_trial(load):
    raw = random_blocks(load(MINE).scaled, [50, 16], np.random.default_rng(0)).raw
    values = np.ldexp(raw[:, 8:].view(np.int8).astype(float), raw[:, :8].astype(int).repeat(2, 1) - 127)
    assert 0.25 <= np.abs(values).max() <= 16
    with pytest.raises(deg.ArgumentError, match="no random block of never was found whose values are all finite"):
        random_blocks(load(MINE).never, [1], np.random.default_rng(0))


def test_a_case_names_a_format_of_its_file_or_of_the_library(load):
    spec = load(MINE).rows.spec
    assert [*map(describe, spec.cases)][:2] == ["N=3 K=64 W=f32 w=scaled", "N=3 K=64 W=f16 w=q4_0"]
    program = elaborate(spec, variant_of(spec, spec.cases[1]))
    assert cost_of(program, arguments_for(spec, spec.cases[1]), spec.cases[1].sizes).bytes == 3 * (36 + 2 + 4)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("K=20, W=q4_0", r"a row of `w` has 20 values, and a block of q4_0 has 32(.|\n)*Make `K` a multiple"),
        ("K=32, W=scald", "`W` cannot be this(.|\n)*`scaled`"),
    ],
)
def test_a_bad_case_is_refused(case, message, load):
    with pytest.raises(deg.SpecError, match=message):
        load(MINE.replace("K=20, W=f16", case))


def test_a_case_can_pack_a_tensor_of_any_rank(load):
    kernel = load("@kernel\n@case(R=64, W=q4_1)\ndef f(w: W[*R], *, y: out(f32[*R])):\n    y[r] = w[r]\n").f
    trial = Trial(kernel, kernel.spec, kernel.spec.cases[0])
    np.testing.assert_array_equal(trial.expected["y"], values_of("q4_1", trial.arguments["w"].raw))


def test_set_packs_and_unpacks():
    sizes, shown = ("M=1", "N=8", "K=64"), "M=1 K=64 N=8"
    assert chosen("linear", *sizes, "T=bf16", "W=q5_0") == {f"{shown} T=bf16 W=f32 w=q5_0": True}
    assert chosen("linear", *sizes, "T=f16", "W=f16", "w=q8_0") == {f"{shown} T=f16 W=f16 w=q8_0": True}
    assert chosen("swiglu", *sizes, "T=f16", "w_up=q8_0") == {f"{shown} T=f16 w_up=q8_0": True}
    assert not any("q4_k" in one for one in chosen("linear", "T=bf16", "W=f32") | chosen("linear", "K=64"))
    assert set(chosen("linear", "K=64", "W=q6_k").values()) == {False}
    with pytest.raises(click.BadParameter, match=r"`w` is a tensor, and can be given a format: one of q4_0,"):
        chosen("linear", "w=q4")


def test_a_tuning_key_tells_formats_apart():
    spec, keys = deg.ops.linear.spec, []
    for name in ("q4_0", "iq4_nl", "f16"):
        ((case, _), *_) = cases_with(spec, read_settings(["N=64", "K=256", "T=f16", f"W={name}"], [spec], ()))
        program, target = elaborate(spec, variant_of(spec, case)), Target("wgsl")
        code.make_plan(program, target, rules := code.rules_for(target, program))
        keys.append(set(rules.offered))
    assert all(keys) and len(set.union(*keys)) == sum(map(len, keys))


def test_a_trace_and_a_manifest_keep_packed_arguments(tmp_path):
    path, table = tmp_path / "calls.json", SPECS / "embedding.deg"
    with deg.trace(path):
        for name in ("nf4", "q8_0"):
            deg.ops.embedding(sample(name, 3, 128)[0], [1], backend="reference")
    assert json.loads(path.read_text())["version"] == 2
    labels = build(tmp_path, table, FORMATS, "--from", path)
    assert [one.split()[-1] for one in labels] == ["table=nf4", "table=q8_0"]
    assert build(tmp_path, table, FORMATS, "--add", "--set", "T=f16")[:2] == labels
    for flags in (["--from", path], ["--add"]):
        with pytest.raises(deg.Error, match="the format `nf4`, which is in none of the specs given"):
            build(tmp_path, table, *flags)
    (other := tmp_path / "other.deg").write_text(FORMATS.read_text().replace("scale: f32", "scale: f16"))
    with pytest.raises(deg.Error, match="a format `nf4` whose blocks are not those of"):
        build(tmp_path, table, other, "--from", path)


def test_a_dynamic_row_needs_its_length_and_a_packed_input_is_not_reused(tmp_path):
    (path := tmp_path / "bare.deg").write_text(
        "@kernel(dynamic=[K])\ndef bare(w: W[K], *, y: out(W[K], reuses=w)):\n    y[k] = 2 * w[k]\n"
    )
    with pytest.raises(deg.Error, match="nothing gives the size of K"):
        build(tmp_path, path, "--set", "W=q4_0")
    assert build(tmp_path, path, "--set", "W=q4_0", "--set", "K=64", backend="wgsl") == ["W=f32 w=q4_0"]


def test_a_build_refuses_ragged_rows_and_two_formats_of_one_name(tmp_path, capsys):
    (tmp_path / "mine.deg").write_text(MINE)
    with pytest.raises(deg.Error, match="nothing was built"):
        build(tmp_path, tmp_path / "mine.deg", "--set", "W=q4_k")
    assert "a row of `w` has 64 values, and a block of q4_k has 256" in capsys.readouterr().err
    (tmp_path / "twin.deg").write_text(MINE.replace("scaled", "q4_0").replace("rows", "twin").replace("never", "nor"))
    with pytest.raises(deg.Error, match="two formats called `q4_0`"):
        build(tmp_path, tmp_path / "mine.deg", tmp_path / "twin.deg")
