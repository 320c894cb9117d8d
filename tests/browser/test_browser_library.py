"""The kernel library in Chromium, on devices with WebGPU's default limits."""

import numpy as np
import pytest
from harness import build, manifest_of
from support import is_thorough, library

import deg
from deg.backends.build.manifest import dispatches_in
from deg.checking import Trial, batch_row
from deg.samples import arguments_for, describe


def cases_of(spec, turn):
    """A kernel's first case leaves its types open, and so stands for one in each. Kernels take those in turn."""
    cases = [case for case in spec.cases if case.sizes == spec.cases[0].sizes]
    return cases if is_thorough() else [cases[turn % len(cases)]]


CASES = [
    pytest.param(spec, case, id=f"{name} {describe(case)}")
    for turn, (name, spec) in enumerate(library().items())
    for case in cases_of(spec, turn)
]


@pytest.fixture(scope="module")
def portable(open_session, library_module):
    return open_session(library_module)


@pytest.fixture(scope="module")
def with_subgroups(open_session, library_module):
    return open_session(library_module, ["subgroups"])


@pytest.fixture(scope="module")
def kernels(library_module):
    return manifest_of(library_module)["kernels"]


def assert_same_bits(got, want):
    assert got
    for name, array in got.items():
        assert array.tobytes() == want[name].tobytes(), name


def test_chromium_compiles_every_shader(with_subgroups, library_module):
    files = sorted(file.name for file in (library_module / "kernels").iterdir())
    script = """
        const problems = [];
        for (const file of argument) {
          const module = deg.device.createShaderModule({ code: await (await fetch(`kernels/${file}`)).text() });
          for (const { message, lineNum } of (await module.getCompilationInfo()).messages) {
            problems.push(`${file}:${lineNum}: ${message}`);
          }
        }
        return problems;
    """
    assert len(files) > len(library())
    assert with_subgroups.run(script, files) == []


@pytest.mark.parametrize(("spec", "case"), CASES)
def test_a_case_matches_the_reference_and_is_invariant(portable, with_subgroups, kernels, spec, case):
    trial = Trial(deg.Kernel(spec), spec, case)
    got = portable.call(spec, trial.arguments)
    trial.error_of(got)
    for row in trial.rows[-1:]:
        assert_same_bits(portable.call(spec, batch_row(spec, trial.arguments, row)), batch_row(spec, got, row))
    steps = [step for variant in kernels[spec.name]["variants"] for step in variant["steps"]]
    if any(len(dispatch["forms"]) > 1 for dispatch in dispatches_in(steps)):  # else the very same shaders would run
        assert_same_bits(with_subgroups.call(spec, trial.arguments), got)


def test_a_device_gets_the_form_that_suits_it_and_no_other_shader(open_session, library_module):
    script = """
        await deg.ops.rms_norm(counting([2, 96])).read();
        return performance.getEntriesByType("resource").flatMap(({ name }) => (name.endsWith(".wgsl") ? name : []));
    """
    (plain,), (shuffling,) = (open_session(library_module, features).run(script) for features in ([], ["subgroups"]))
    assert "/rms_norm_" in plain and ".subgroup" not in plain
    assert "/rms_norm_" in shuffling and ".subgroup" in shuffling


@pytest.mark.parametrize(
    "name", [name for name, spec in library().items() if any(p.reuses for p in spec.parameters.values())]
)
def test_an_output_can_be_the_input_that_it_reuses(portable, name):
    spec = library()[name]
    arguments = arguments_for(spec, spec.cases[0])
    if (rows := arguments.get("h0_idx")) is not None:  # in place, each row must start from its own state
        arguments |= {"h0": arguments["h0"][rows], "h0_idx": np.arange(len(rows), dtype=np.int32)}
    shared = {output: arguments[one.reuses] for output, one in spec.parameters.items() if one.reuses}
    assert_same_bits(portable.call(spec, arguments | shared), portable.call(spec, arguments))


@pytest.mark.parametrize("name", ["linear", "rms_norm"])
def test_a_row_has_the_same_bits_in_batches_of_any_size(portable, name):
    spec = library()[name]
    arguments = arguments_for(spec, spec.cases[0])
    alone = portable.call(spec, batch_row(spec, arguments, 0))["y"]
    for rows in (2, 17, 257):
        x, y = (np.resize(arguments[one], (rows, arguments[one].shape[1])) for one in "xy")
        x[-1] = arguments["x"][0]
        assert portable.call(spec, arguments | {"x": x, "y": y})["y"][-1].tobytes() == alone.tobytes()


def test_decoding_attention_gives_the_bits_of_prefill(portable):
    spec = library()["attention"]
    arguments = arguments_for(spec, spec.cases[0]) | {"causal": True}
    prefill = portable.call(spec, arguments)
    tokens = arguments["q"].shape[1]
    for token in (0, 4, tokens - 1):
        keys = arguments["k"].shape[1] - tokens + token + 1
        step = {name: arguments[name][:, token : token + 1] for name in ("q", "o", "lse")}
        step |= {name: arguments[name][:, :keys] for name in "kv"}
        want = {name: array[:, token : token + 1] for name, array in prefill.items()}
        assert_same_bits(portable.call(spec, arguments | step), want)


@pytest.mark.parametrize(
    ("name", "sequences", "carried"),
    [
        ("selective_scan", ("x", "dt", "u", "c", "y"), ("h0", "store")),
        ("causal_conv_silu", ("x", "y"), ("history", "new_history")),
    ],
)
def test_decoding_with_a_state_gives_the_bits_of_prefill(portable, name, sequences, carried):
    spec = library()[name]
    arguments = arguments_for(spec, spec.cases[0])
    prefill, state = portable.call(spec, arguments), arguments[carried[0]]
    for token in range(arguments["x"].shape[1]):
        step = {one: arguments[one][:, token : token + 1] for one in sequences}
        got = portable.call(spec, arguments | step | {carried[0]: state})
        assert got["y"].tobytes() == prefill["y"][:, token].tobytes()
        state = got[carried[1]]
    assert state.tobytes() == prefill[carried[1]].tobytes()


def test_remainders_bases_and_groups_match_the_reference(open_session, tmp_path):
    """Chromium is stricter than wgpu about constants, and its host takes the branches on scalars itself."""
    path = tmp_path / "numbers.deg"
    path.write_text("""\
@kernel
@case(N=40, base=0.5, group=3)
@case(N=40, base=2, group=4)
def f(a: f32[N], b: f32[N], base: f32, group: i32, *, rest: out(f32[N]), y: out(f32[1])):
    rest[n] = a[n] * 1e6 % b[n] + a[n] // 0.3 + a[n] % 7
    if group == 4:
        y[0] = attend({a[n]: b[n // 4] for n in N}, base=base)
    else:
        y[0] = attend({a[n]: b[n // group] for n in N}, base=base)
""")
    kernel, session = deg.load(path).f, open_session(build(tmp_path, path))
    for case in kernel.spec.cases:
        trial = Trial(kernel, kernel.spec, case)
        trial.error_of(session.call(kernel.spec, trial.arguments))


def test_a_range_that_outgrows_its_estimate(open_session, tmp_path):
    """The pass that takes such rows again has barriers under a test of its own, which Chromium must see is uniform."""
    path = tmp_path / "ranges.deg"
    path.write_text("""\
@kernel(batch=B, dynamic=[N])
@case(N=40, D=16, last=[1300, 30], pos=[20, 30])
def f(q: f32[B, D], k: f32[N, D], last: i32[B], pos: i32[B], *, o: out(f32[B, D])):
    score[b, n] = sin(sum(q[b, d] * k[n, d] for d in D) * 9) / 3
    o[b, e] = attend({score[b, n]: k[n, e] for n in range(max(pos[b] - 15, 0), last[b])})
""")
    kernel, session = deg.load(path).f, open_session(build(tmp_path, path))
    trial = Trial(kernel, kernel.spec, kernel.spec.cases[0])
    trial.error_of(session.call(kernel.spec, trial.arguments))
