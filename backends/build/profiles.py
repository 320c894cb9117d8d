"""What a build is for: any device, a named architecture, or the device that `deg devices --json` described."""

import dataclasses
import json
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from deg.backends import tuning
from deg.backends.build.manifest import DAMAGE, Json
from deg.backends.shader.layouts import is_whole, worth_probing
from deg.compiler.dtypes import HALVES
from deg.compiler.errors import Error
from deg.compiler.target import Fragments, MatrixShape, Target

VERSION = 1
"""Of the file that describes a machine's devices."""

RUNS_ON = {"wgsl": "webgpu", "glsl": "vulkan", "spirv": "vulkan", "triton": "triton"}
"""For each backend of a build, the runtime's that runs the same code."""

_LANGUAGES = {"webgpu": "wgsl", "vulkan": "glsl", "triton": "triton"}
_NVIDIA, _AMD = 0x10DE, 0x1002


@dataclass(frozen=True)
class Profile:
    target: Target
    """Its tuning table is in `tuning`, so that no table on the building machine adds to it."""
    name: str = ""
    """The architecture or the device. A portable build has none."""
    device: str = ""
    """If given, no other model may run the build."""
    vendor: int = 0
    """If given, the PCI id that a Vulkan device must have."""


PORTABLE = {
    "wgsl": Profile(Target("wgsl", browser=True)),
    "glsl": Profile(Target("glsl", f64=True)),
    "spirv": Profile(Target("glsl", f64=True)),
    "triton": Profile(Target("triton", f64=True)),
}
"""Limits that every device meets."""


class _Model(NamedTuple):
    name: str
    cores: int
    """As CUDA or HIP counts them. On RDNA that is pairs of compute units, which Vulkan counts singly."""
    shared_kib: int
    matrices: tuple[str, ...] | None
    """The operands of Vulkan's cooperative matrices, or None if it has no Vulkan driver."""


MODELS = {
    "sm_80": _Model("NVIDIA A100-SXM4-80GB", 108, 163, HALVES),
    "sm_86": _Model("NVIDIA GeForce RTX 3090", 82, 99, HALVES),
    "sm_89": _Model("NVIDIA GeForce RTX 4090", 128, 99, HALVES),
    "sm_90": _Model("NVIDIA H100 80GB HBM3", 132, 227, HALVES),
    "sm_100": _Model("NVIDIA B200", 148, 227, HALVES),
    "sm_120": _Model("NVIDIA GeForce RTX 5090", 170, 99, HALVES),
    "gfx90a": _Model("AMD Instinct MI250X", 110, 64, None),
    "gfx942": _Model("AMD Instinct MI300X", 304, 64, None),
    "gfx950": _Model("AMD Instinct MI355X", 256, 160, None),
    "gfx1100": _Model("AMD Radeon RX 7900 XTX", 48, 64, ("f16",)),
    "gfx1201": _Model("AMD Radeon RX 9070 XT", 32, 64, ("f16",)),
}
"""The GPU that each architecture's name stands for. Tiles follow the count of cores, which differs by model."""

_SQUARE = (0, 1, 8, 9, 128, 129, 136, 137)
_NVIDIA_LAYOUTS = (
    Fragments(MatrixShape("bf16", 16, 16, 16), 4, 2, _SQUARE, _SQUARE, _SQUARE),
    Fragments(MatrixShape("f16", 16, 8, 16), 4, 2, _SQUARE, (0, 1, 8, 9), (0, 1, 128, 129)),
    Fragments(MatrixShape("f16", 16, 16, 16), 4, 2, _SQUARE, _SQUARE, _SQUARE),
)
"""As the probe found them on an H100, with NVIDIA's own driver. A host probes again before it relies on them."""


def named(architecture: str) -> dict[str, Profile]:
    """The profile for each backend of a build that the architecture can run."""
    model, is_nvidia = MODELS[architecture], architecture.startswith("sm_")
    targets = {"triton": Target("triton", model.name, architecture, model.cores, shared_bytes=model.shared_kib * 1024)}
    if model.matrices is not None:
        plain = Target("wgsl", model.name, cores=128, max_threads=1024, max_buffers=31, binding_bytes=2**31)
        plain = dataclasses.replace(
            plain, shared_bytes=49152 if is_nvidia else 65536, subgroup=32, rounds_f16=is_nvidia
        )
        fragments = _NVIDIA_LAYOUTS if is_nvidia else ()
        matrices = tuple(one.shape for one in fragments) or tuple(
            MatrixShape(one, 16, 16, 16) for one in model.matrices
        )
        cores = model.cores if is_nvidia else 2 * model.cores
        targets |= {
            "webgpu": plain,
            "vulkan": dataclasses.replace(plain, language="glsl", cores=cores, matrices=matrices, fragments=fragments),
        }
    targets = {name: dataclasses.replace(_tuned(one), f64=name != "webgpu") for name, one in targets.items()}
    return {
        backend: Profile(_for_a_build(targets[runner]), architecture, vendor=_NVIDIA if is_nvidia else _AMD)
        for backend, runner in RUNS_ON.items()
        if runner in targets
    }


def describe(targets: Mapping[str, Target]) -> Json:
    """The file that `read` takes, for these backends of the runtime."""
    devices = {name: dataclasses.asdict(_tuned(one)) for name, one in targets.items() if name in _LANGUAGES}
    return {
        "version": VERSION,
        "devices": {name: one | {"tuning": dict(one["tuning"])} for name, one in devices.items()},
    }


def described(document: Json) -> dict[str, Profile]:
    """If it is damaged, this raises one of DAMAGE."""
    targets = {name: _target(fields, _LANGUAGES[name]) for name, fields in document["devices"].items()}
    return {
        backend: Profile(_for_a_build(target), target.name, target.name)
        for backend, runner in RUNS_ON.items()
        if (target := targets.get(runner))
    }


def read(path: Path) -> dict[str, Profile]:
    try:
        document = json.loads(path.read_bytes())
        if (version := document["version"]) != VERSION:
            raise Error(f"{path} describes devices in version {version!r:.20}, and this deg reads {VERSION}")
        return described(document)
    except DAMAGE as problem:
        why = f"it lacks {problem}" if isinstance(problem, KeyError) else str(problem)
        raise Error(f"{path} does not describe devices ({why:.120}); write it with `deg devices --json`") from None


def entry(profile: Profile) -> Json:
    """For the manifest: what a host holds a device to."""
    target = profile.target
    found: Json = {"name": profile.name, "device": profile.device, "cores": target.cores}
    found["sharedBytes"] = target.shared_bytes
    if not target.is_shader:
        return found | {"architecture": target.architecture}
    found |= {"vendor": profile.vendor, "threads": target.max_threads, "buffers": target.max_buffers}
    return found | {"subgroup": target.subgroup, "matrices": [dataclasses.asdict(one) for one in target.matrices]}


def _tuned(target: Target) -> Target:
    return dataclasses.replace(target, tuning=tuple(sorted((tuning.choices_for(target) | dict(target.tuning)).items())))


def _for_a_build(target: Target) -> Target:
    """A browser hides the vendor, and grants fewer bindings than wgpu does. Neither changes a bit."""
    if target.language != "wgsl":
        return dataclasses.replace(target, name="")
    kept = {field: getattr(target, field) for field in ("cores", "shared_bytes", "tuning")}
    return dataclasses.replace(PORTABLE["wgsl"].target, max_threads=min(target.max_threads, 256), **kept)


_RANGES = {"cores": (1, 2**16), "max_threads": (64, 2**16), "shared_bytes": (2**14, 2**24), "max_buffers": (4, 31)}
_RANGES |= {"binding_bytes": (2**16, 2**31), "subgroup": (0, 128), "loop_limit": (0, 2**31)}


def _fragments(fields: Json) -> Fragments:
    sides = (tuple(map(operator.index, fields[side])) for side in ("lefts", "rights", "sums"))
    across, vector = operator.index(fields["across"]), operator.index(fields["vector"])
    return Fragments(MatrixShape(**fields["shape"]), across, vector, *sides)


def _target(fields: Json, language: str) -> Target:
    usual = dataclasses.asdict(Target(language))
    matrices = tuple(MatrixShape(**one) for one in fields["matrices"])
    choices = tuple((key, tuple(map(int, numbers))) for key, numbers in fields["tuning"].items())
    fragments = tuple(map(_fragments, fields["fragments"]))
    fields = fields | {"matrices": matrices, "fragments": fragments, "tuning": choices}
    sizes = [size for one in matrices for size in (one.m, one.n, one.k)]
    fits = {name: type(value) is type(usual.get(name)) and name in usual for name, value in fields.items()}
    fits |= {name: fits[name] and low <= fields[name] <= high for name, (low, high) in _RANGES.items()}
    fits |= {name: fits[name] and fields[name].bit_count() <= 1 for name in ("binding_bytes", "subgroup")}
    fits["language"] = fields["language"] == language
    fits["name"] = fits["name"] and 0 < len(fields["name"]) < 256 and fields["name"].isprintable()
    fits["architecture"] = bool(
        re.fullmatch(r"sm_\d{2,3}|gfx[0-9a-z]{3,5}|interpreter" * (language == "triton"), fields["architecture"])
    )
    fits["matrices"] = all(one.dtype in HALVES for one in matrices) and all(type(size) is int for size in sizes)
    fits["fragments"] = (fits["matrices"] and fits["subgroup"]) and all(
        one.shape in matrices and worth_probing(one.shape) and is_whole(one, fields["subgroup"]) for one in fragments
    )
    if wrong := [name for name, holds in fits.items() if not holds]:
        raise ValueError(f"`{wrong[0]}` cannot be {fields[wrong[0]]!r:.40}")
    return Target(**fields)
