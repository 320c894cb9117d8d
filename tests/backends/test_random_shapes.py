"""The library and the examples at random sizes and types, on dense tensors and on views."""

import random

import numpy as np
import pytest
from calls import assert_same_bits
from support import ROOT, SPECS, seeds

import deg
from deg import checking
from deg.compiler.dtypes import OPEN_TYPES
from deg.compiler.front.cases import scalar_values
from deg.compiler.front.spec import Case
from deg.compiler.ir import host

KERNELS = deg.load(SPECS, ROOT / "examples")
SIZES = (
    1,
    1,
    2,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    12,
    16,
    17,
    20,
    24,
    32,
    33,
    40,
    48,
    64,
    80,
    100,
    128,
    129,
    192,
    256,
    320,
    1000,
    2052,
)
MOST_WORK = 2**20
# Rounding to an integer can go either way at a tie.
NAMES = [name for name in KERNELS if name != "quantise_int8"]


def random_trial(seed):
    generator, kernel = random.Random(seed), KERNELS[NAMES[seed % len(NAMES)]]
    spec = kernel.spec
    while True:
        sizes = {name: generator.choice(SIZES[: generator.choice([6, 16, None])]) for name in spec.dimensions}
        types = spec.cases[0].types | {name: generator.choice(OPEN_TYPES) for name in spec.type_variables}
        scalars = generator.choice(spec.cases).scalars
        trial = checking.Trial(kernel, spec, Case(sizes, types, scalars, {}), seed)
        if np.prod([*sizes.values()], dtype=float) <= MOST_WORK and _is_valid(
            trial, scalar_values(spec, sizes | scalars)
        ):
            return trial


def _is_valid(trial, values):
    spec = trial.spec
    even = all(host.evaluate(one.shape[-1], values) % 2 == 0 for one in spec.parameters.values() if one.type == "u4")
    return even and all(host.evaluate(test, values) for test, _ in trial.program.asserts)


def on_views(trial, device):
    """The results when every tensor is a corner of a larger one."""
    views = {}
    for name, value in trial.arguments.items():
        if isinstance(value, np.ndarray):
            margins = [(0, 1)] * (value.ndim - 1) + [(0, 16)]
            views[name] = device.array(np.pad(value, margins, "edge") if value.size else value)[
                tuple(map(slice, value.shape))
            ]
    trial.kernel(**trial.arguments | views)
    return {name: views[name].numpy() for name in trial.expected}


def check(seed, device):
    trial = random_trial(seed)
    got = checking.run(trial.kernel, trial.spec, trial.arguments, device)
    trial.error_of(got)
    if seed % 3 == 1:
        for name, strided in on_views(trial, device).items():
            assert_same_bits(strided, got[name], f"`{name}`, on views,")


@pytest.mark.parametrize("seed", seeds(len(NAMES)), ids=lambda seed: f"{NAMES[seed % len(NAMES)]}-{seed}")
def test_random_shapes(seed):
    """The backends take turns, to save time."""
    check(seed, deg.device(("triton", "vulkan", "webgpu")[(seed + seed // 3) % 3]))
