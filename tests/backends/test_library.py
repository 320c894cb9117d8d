"""Every case of every library kernel, against the reference and against a formula in PyTorch."""

from functools import cache

import formulas
import pytest
from calls import assert_passes, trial_of
from formulas import assert_follows_formula
from support import BACKENDS, in_turn, library

import deg
from deg.checking import Trial, run

CASES = [
    pytest.param(name, number, backend, id="-".join([backend, name, str(number), *dict.fromkeys(case.types.values())]))
    for place, (name, spec) in enumerate(library().items())
    for number, case in enumerate(spec.cases)
    for backend in (in_turn(place + number) if len(spec.cases) > 1 else BACKENDS)
]


@cache
def library_trial(name, number):
    kernel = deg.ops[name]
    return Trial(kernel, kernel.spec, kernel.spec.cases[number])


@pytest.mark.parametrize(("name", "number", "backend"), CASES)
def test_case(name, number, backend):
    trial = library_trial(name, number)
    assert_follows_formula(getattr(formulas, name), trial, assert_passes(trial, backend))


@pytest.mark.parametrize("name", library())
def test_kernel_is_documented_and_has_a_case_in_each_type(name):
    spec = library()[name]
    assert spec.doc
    assert spec.cases
    for variable in spec.type_variables:
        assert {case.types[variable] for case in spec.cases} == {"f32", "f16", "bf16"}


@pytest.mark.parametrize(
    ("name", "case", "absent"),
    [
        ("rms_norm", dict(R=5, C=96), dict(w=1)),
        ("layer_norm", dict(R=5, C=96), dict(w=1, bias=0)),
        ("linear", dict(M=5, N=24, K=40), dict(bias=0)),
        ("causal_conv_silu", dict(B=2, L=5, D=8, K=4), dict(bias=0, history=0)),
        ("selective_scan", dict(B=2, L=3, D=8, N=4), dict(h0=0)),
        ("merge_state_in_place", dict(P=3, H=2, D=8, base=2), dict(mask=True)),
        ("paged_attention", dict(L=2, HQ=2, HK=1, D=16, PAGES=3, SIZE=8, table=[[2, 0]], length=[11]),
         dict(slope=0, sink=float("-inf"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_absent_inputs_read_as_their_constants(name, case, absent, backend):
    trial = trial_of(deg.ops[name], **case)
    for key, constant in absent.items():
        trial.arguments[key][...] = constant
    given = {key: value for key, value in trial.arguments.items() if key not in absent}
    assert_follows_formula(getattr(formulas, name), trial, run(trial.kernel, trial.spec, given, backend))


def test_convolution_in_f64(backend):
    trial = trial_of(deg.ops.causal_conv_silu, B=1, L=3, D=8, K=3, ACC="f64")
    # In f32 the first two taps would swallow the third before they cancel, or after.
    trial.arguments["x"][0] = [[2**30], [1], [-(2**30)]]
    trial.arguments["w"][...], trial.arguments["bias"][...] = 1, 0
    if backend == "webgpu":
        with pytest.raises(deg.BackendError, match="f64"):
            assert_passes(trial, backend)
    else:
        assert assert_passes(trial, backend)["y"][0, 2] == pytest.approx([0.7310586] * 8, rel=1e-5)
