"""Random specs full of choices, orders and running sums agree with a plain interpreter of their text."""

import plain_python
import pytest
from random_specs import EMPTY, SMALL, TILED, random_spec
from support import COMPILED_BACKENDS, seeds
from test_random_specs import accumulator, assert_agree, results

from deg.compiler.passes import running, selection, sieve


@pytest.mark.parametrize("seed", seeds(60))
def test_the_reference_agrees_with_plain_python(seed):
    sample = random_spec(seed, SMALL, orders=True)
    assert_agree(sample, results(sample, "reference"), plain_python.run(sample, accumulator("reference")))


@pytest.mark.parametrize("seed", seeds(3))
def test_generated_code_agrees_with_the_reference(seed, monkeypatch):
    """Every other spec takes the passes for long ranges, however short its own are."""
    for module, limit in [(running, "_SHORT"), (selection, "_SHORT"), (sieve, "_SHORT")] * (seed % 2):
        monkeypatch.setattr(module, limit, 2)
    monkeypatch.setattr(selection, "FEW", 4 if seed % 2 else selection.FEW)
    backend = COMPILED_BACKENDS[seed % 3]
    sample = random_spec(seed, EMPTY if seed % 7 == 6 else TILED[:7] if backend == "triton" else TILED[:12], True)
    want = results(sample, "reference", accumulator(backend))
    assert_agree(sample, results(sample, backend), want, rounded_weights="attend" in sample.text)
