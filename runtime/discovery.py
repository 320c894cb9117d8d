"""Finds the backends that are present, and chooses the one for a call."""

import importlib
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from deg.compiler.errors import ArgumentError, BackendError
from deg.compiler.front.source import suggest
from deg.compiler.target import Target
from deg.runtime import tensors
from deg.runtime.device import Array, Device
from deg.runtime.drivers.reference import ReferenceDevice
from deg.runtime.interrupts import held
from deg.runtime.shader_device import ShaderDevice

BACKENDS = ("triton", "vulkan", "webgpu", "reference")
"""In order of preference."""
VARIABLE = "DEG_BACKEND"

# For eager calls, `peek(PEEKED)` changes whenever the variable does. `os.environ.get` takes 0.8 µs to miss, since it
# raises and catches an exception, so this reads the dictionary behind it where Python has one.
_variables = getattr(os.environ, "_data", os.environ)
peek, PEEKED = _variables.get, VARIABLE if _variables is os.environ else os.environ.encodekey(VARIABLE)

Adjustment = Callable[[Target], Target]


@dataclass(frozen=True)
class Finding:
    name: str
    device: Device | None
    problem: str = ""
    """Why there is no device, and what to install."""


_findings: dict[tuple[str, int | None], Finding] = {}
_lock = threading.RLock()


def _open(name: str, gpu: int | None = None, adjust: Adjustment | None = None) -> Device:
    with held:  # a GPU library that is left half imported or half started cannot be tried again
        return _start(name, gpu, adjust)


def _start(name: str, gpu: int | None, adjust: Adjustment | None) -> Device:
    if name == "reference":
        return ReferenceDevice()
    if name != "triton":
        return ShaderDevice(name, importlib.import_module(f"deg.runtime.drivers.{name}.opening").open_driver(adjust))
    try:
        from deg.runtime.drivers.triton.device import open_device
    except (ImportError, OSError) as error:
        raise BackendError(
            f"{error}; install torch and Triton with `pip install 'deg-compile[triton]'`, or for an AMD GPU only "
            "torch's ROCm build, which brings its own Triton"
        ) from None
    return open_device(gpu, adjust)


def _find(name: str, gpu: int | None = None) -> Finding:
    with _lock:
        if (name, gpu) not in _findings:
            try:
                _findings[name, gpu] = Finding(name, _open(name, gpu))
            except BackendError as error:
                _findings[name, gpu] = Finding(name, None, str(error))
        return _findings[name, gpu]


def _found(finding: Finding) -> Device:
    if finding.device is None:
        raise BackendError(f"the {finding.name} backend is not available: {finding.problem}")
    return finding.device


def survey() -> list[Finding]:
    """What became of each backend."""
    return [_find(name) for name in BACKENDS]


def devices() -> list[str]:
    """The names of the backends present, best first: those on a GPU, `reference`, then those used only by name."""
    present = [finding.device for finding in survey() if finding.device]
    return [one.name for one in sorted(present, key=lambda one: bool(one.drawback))]


def device(name: str | None = None, *, adjust: Adjustment | None = None) -> Device:
    """The device of a backend. With no name, the one that DEG_BACKEND names, or else the best.

    `adjust` opens a device of its own that plans for other limits than its true ones, such as a weaker GPU's.
    """
    origin = "the backend" if name is not None else VARIABLE
    name = (os.environ.get(VARIABLE) or _best()) if name is None else name
    if not isinstance(name, str) or name not in BACKENDS:
        mend = suggest(str(name), BACKENDS, "")
        raise BackendError(f"{origin} should be one of {', '.join(BACKENDS)}, but is {name!r}. {mend}".rstrip())
    return _open(name, adjust=adjust) if adjust else _found(_find(name))


def _best() -> str:
    return next(name for name in BACKENDS if (found := _find(name).device) and not found.drawback)


def choose(given: Mapping[str, Any], backend: str | Device | None) -> Device:
    """The device for a call on these tensors."""
    homes = {name: tensor.device for name, tensor in given.items() if isinstance(tensor, Array)}
    gpus = {name: tensor.device for name, tensor in given.items() if tensors.is_torch(tensor) and tensor.is_cuda}
    for places in (homes, gpus):
        for name, place in places.items():
            first = next(iter(places))
            if place != places[first]:
                raise ArgumentError(f"`{name}` should be on {places[first]}, like `{first}`, but is on {place}")
    for name, home in homes.items():
        if backend is None or backend is home or backend == home.name:
            return home
        wanted = backend if isinstance(backend, Device) else device(backend)
        raise ArgumentError(f"`{name}` should be on {wanted}, the backend asked for, but is on {home}")
    if isinstance(backend, Device):
        return backend
    named = backend or os.environ.get(VARIABLE)
    if gpus and (named or "triton") == "triton":
        there, gpu = device("triton"), next(iter(gpus.values()))
        if there.gpu not in (None, gpu.index):
            there = _found(_find("triton", gpu.index))
        if named or there.software or not there.drawback:
            return there
    return device(backend)
