"""Random valid specs give the same results everywhere, and those of a plain interpreter of their text."""

from functools import cache

import numpy as np
import plain_python
import pytest
from random_specs import EMPTY, SMALL, TILED, random_spec
from support import parse_text, seeds

import deg
from deg import checking
from deg.samples import poison


def accumulator(backend):
    return "f64" if deg.device(backend).target.f64 else "f32"


def results(sample, device, wide=None):
    device = deg.device(device) if isinstance(device, str) else device
    kernel = deg.Kernel(parse_text(sample.text)["random"])
    outputs = {name: poison(*form) for name, form in sample.outputs.items()}
    outputs |= {name: sample.arguments[reused] for name, reused in sample.in_place.items()}

    def call(**placed):
        kernel(**placed | {reused: placed[name] for name, reused in sample.in_place.items()})

    wide = wide or ("f64" if device.target.f64 else "f32")
    return checking.run(call, kernel.spec, sample.arguments | outputs | {"ACC": wide}, device)


def assert_agree(sample, got, want, rounded_weights=False):
    assert got.keys() == want.keys()
    for name, values in got.items():
        expected = want[name].astype(float)
        tolerance = 0 if values.dtype.kind in "iub" else 1e-4 if values.itemsize == 4 and not rounded_weights else 2e-2
        defined = np.isfinite(expected) | (expected < 0)  # 0 ** -1 is no promise, nor is arithmetic on it
        floor = tolerance * np.abs(expected[np.isfinite(expected)]).mean() if np.isfinite(expected).any() else 0
        message = f"`{name}` of\n{sample.text}\nwith {sample.sizes}, in place: {sample.in_place}"
        np.testing.assert_allclose(
            values.astype(float)[defined], expected[defined], tolerance, floor + tolerance / 10, err_msg=message
        )


@cache
def sample_and_reference(seed, sizes, wide):
    sample = random_spec(seed, sizes)
    return sample, results(sample, "reference", wide)


def assert_agrees_with_plain_python(seed, backend):
    sample = random_spec(seed, SMALL)
    rounded_weights = backend != "reference" and "attend" in sample.text
    assert_agree(sample, results(sample, backend), plain_python.run(sample, accumulator(backend)), rounded_weights)


@pytest.mark.parametrize("seed", seeds(200))
def test_the_reference_agrees_with_plain_python(seed):
    assert_agrees_with_plain_python(seed, "reference")


@pytest.mark.parametrize("seed", seeds(12))
def test_generated_code_agrees_with_plain_python(seed, compiled_backend):
    assert_agrees_with_plain_python(seed, compiled_backend)


@pytest.mark.parametrize("seed", seeds(12))
def test_generated_code_agrees_with_the_reference(seed, compiled_backend):
    """At sizes that fill tiles, which would take the plain interpreter too long."""
    interpreted = compiled_backend == "triton" and deg.device("triton").software  # slow for each workgroup
    sizes = EMPTY if seed % 6 == 5 else TILED[:7] if interpreted else TILED
    sample, want = sample_and_reference(seed, sizes, accumulator(compiled_backend))
    assert_agree(sample, results(sample, compiled_backend), want, rounded_weights="attend" in sample.text)
