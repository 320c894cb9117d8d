"""`--target`: from its text to a profile for each backend."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click

from deg.backends.build import profiles
from deg.backends.build.profiles import PORTABLE, RUNS_ON, Profile
from deg.compiler.errors import BackendError, Error
from deg.compiler.front.source import suggest
from deg.runtime import discovery

NAMES = ("portable", "native", *profiles.MODELS)

target_option = click.option(
    "-t",
    "--target",
    metavar="NAME|FILE",
    help=f"The device to tile for: a file from `deg devices --json`, or one of {', '.join(NAMES)}. Default: portable.",
)


def profiles_for(target: str, backends: Sequence[str]) -> dict[str, Profile]:
    """`all` stands for those backends that the target has."""
    wanted = list(RUNS_ON) if "all" in backends else list(dict.fromkeys(backends))
    if target == "portable":
        offered = PORTABLE
    elif target == "native":
        offered = present(wanted, needed="all" not in backends)
    elif target in profiles.MODELS:
        offered = profiles.named(target)
    elif is_file(target):
        offered = profiles.read(Path(target))
    else:
        mend = suggest(target, NAMES, f"The names are {', '.join(NAMES)}.")
        problem = f"`{target:.100}` is neither a target's name nor a file from `deg devices --json`. {mend}"
        raise click.BadParameter(problem, param_hint="--target")
    lacking = [backend for backend in wanted if backend not in offered]
    if lacking and ("all" not in backends or not offered):
        has = f"it has {', '.join(offered)}" if offered else "it has none at all"
        raise Error(f"the target {target} has no {RUNS_ON[lacking[0]]} device to build {lacking[0]} for; {has}")
    return {backend: offered[backend] for backend in wanted if backend in offered}


def to_explain(target: str | None, built: Mapping[str, Profile]) -> dict[str, Profile]:
    """With no target, the devices present stand in for any device. With no backend, the best one is explained."""
    if built:
        return {**built, **({} if target else {name: one for name, one in present(built).items() if name in built})}
    if target and target != "native":
        offered = profiles_for(target, ["all"])
        backend = next(name for name in ("triton", "spirv", "wgsl") if name in offered)
        return {backend: offered[backend]}
    best = next((name for name in discovery.devices() if name != "reference"), None)
    if best is None:
        raise Error("no GPU backend is present to explain for; name a device with --target, as in `--target sm_90`")
    return profiles_for("native", [{runner: backend for backend, runner in RUNS_ON.items()}[best]])


def is_file(target: str) -> bool:
    try:
        return target not in NAMES and Path(target).exists()
    except OSError:  # too long to be a path
        return False


def present(backends: Iterable[str], needed: bool = False) -> dict[str, Profile]:
    """The profiles of this machine's devices for these backends. If they are `needed`, each must have one."""
    targets = {}
    for runner in dict.fromkeys(RUNS_ON[backend] for backend in backends):
        try:
            targets[runner] = discovery.device(runner).target
        except BackendError:
            if needed:
                raise
    return profiles.described(profiles.describe(targets))
