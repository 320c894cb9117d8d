"""Ways to call a kernel in a test. Each poisons the outputs, and checks the memory around them afterwards.

A `device` here is a backend's name or a Device.
"""

import ast
import dataclasses
from functools import cache

import numpy as np
from support import F32

import deg
from deg import checking
from deg.compiler.dtypes import DTYPES
from deg.compiler.front.cases import read_case
from deg.compiler.front.parser import library_formats
from deg.compiler.front.source import Source
from deg.compiler.target import Target
from deg.runtime import binding
from deg.samples import poison


def normal(*shape, dtype=F32, seed=0):
    """Seeded values whose mean is not zero."""
    return (np.random.default_rng([seed, *shape]).standard_normal(shape, F32) + 0.25).astype(dtype)


def ints(*values):
    return np.array(values, np.int32)


def outputs_of(kernel, device, *args, **kwargs):
    """The tensors that a call writes, by name. The arguments stay as they are."""
    arguments = binding.by_name(kernel.spec, args, kwargs)
    packed = {name: value for name, value in arguments.items() if isinstance(value, deg.Packed)}
    stored, packings = ({name: getattr(one, part) for name, one in packed.items()} for part in ("data", "packing"))
    for name, (shape, dtype) in binding.bind(kernel.spec, arguments | stored, packings).fresh.items():
        arguments[name] = poison(shape, DTYPES[dtype].numpy)
    return checking.run(kernel, kernel.spec, arguments, device)


def call(kernel, device, *args, **kwargs):
    """The tensors that a call writes, in the kernel's order, and alone if there is one."""
    outputs = outputs_of(kernel, device, *args, **kwargs)
    ordered = [outputs[name] for name in kernel.spec.parameters if name in outputs]
    return ordered[0] if len(ordered) == 1 else ordered


def trial_of(kernel, **values):
    """What `@case(**values)` above the kernel would be, with f32 for the types that it leaves open."""
    source = Source("case", f"case({', '.join(f'{name}={value!r}' for name, value in values.items())})")
    spec = dataclasses.replace(kernel.spec, source=source)
    case = read_case(spec, ast.parse(source.text, mode="eval").body, library_formats)[0]
    return checking.Trial(kernel, kernel.spec, case)


def assert_passes(trial, device):
    """The trial's results are the reference's. Returns them."""
    got = checking.run(trial.kernel, trial.spec, trial.arguments, device)
    trial.error_of(got)
    return got


def assert_close(got, want, dtype=None):
    """Within the library's tolerance for `dtype`, or else for the type of `got`."""
    name = next(name for name in checking.TOLERANCES if DTYPES[name].numpy == (dtype or got.dtype))
    checking.compare(got, np.broadcast_to(np.asarray(want).astype(got.dtype), got.shape), checking.TOLERANCES[name])


def assert_same_bits(got, want, what="the result"):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    differing = np.argwhere(got.view(f"u{got.itemsize}") != want.view(f"u{want.itemsize}"))
    if len(differing):
        at = tuple(differing[0].tolist())
        raise AssertionError(
            f"{what} differs in {len(differing)} of {got.size} places: {got[at]} != {want[at]} at {at}"
        )


@cache
def adjusted(backend, **changes):
    """A device of this backend that plans as if its Target had these values."""
    return deg.device(backend, adjust=lambda target: dataclasses.replace(target, **changes))


@cache
def at_default_limits(backend):
    """A device that plans for the least that WebGPU promises."""
    return deg.device(backend, adjust=lambda target: Target(target.language, loop_limit=target.loop_limit))
