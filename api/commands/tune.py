"""`deg tune`: searches tiles for the present device, and keeps the fastest of those that give the same bits."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

import deg
from deg.backends import code, tuning
from deg.backends.tuning import Numbers
from deg.commands import common
from deg.commands.bench import seconds_per_call
from deg.commands.devices import backend_option, backends_to_use
from deg.commands.variants import cases_with, read_settings, set_option
from deg.compiler.dtypes import FLOATS
from deg.compiler.errors import BackendError, UnsupportedError
from deg.compiler.front.cases import scalar_values, variant_of
from deg.compiler.front.spec import Case, Spec
from deg.compiler.planner import make_plan
from deg.runtime.device import Device
from deg.runtime.plans import program_of
from deg.samples import arguments_for, describe

_WORTH_KEEPING = 0.97  # of the rule's time; a smaller gain may be noise
_CACHE_BYTES = 2e8  # calls take turns among inputs that add up to this, as a model's layers would
_COMPARED = 2**17  # results; rounding to 16 bits hides most differences in the order of a sum, so it takes many
_MOST_SETS = 16


@click.command()
@common.paths_argument
@backend_option
@common.kernel_option
@set_option
def tune(paths: tuple[Path, ...], backends: tuple[str, ...], patterns: tuple[str, ...], sets: tuple[str, ...]) -> None:
    """Searches tiles for the present GPU, and stores the fastest that give the same bits.

    PATH is a .deg file or a folder of them. Without one, the kernel library is tuned. Give the sizes of your model
    with --set: a tile is kept for just the sizes at which it was timed.
    """
    specs = common.with_cases(common.choose(common.specs_in(paths), patterns))
    settings = read_settings(sets, specs, paths)
    cases = {
        f"{spec.name}({describe(case)})": (spec, case)
        for spec in specs
        for case, runs in cases_with(spec, settings)
        if runs
    }
    names = [name for name in backends_to_use(backends) if name != "reference"]
    if not names:
        raise BackendError("there is nothing to tune: the reference backend has no tiles; see `deg devices`")
    rows, paths_written = [], {}
    for name in names:
        device = deg.device(name, adjust=lambda target: target)  # one of its own, whose target the search changes
        for label in common.with_progress(list(cases), len(cases), f"Tuning {name}"):
            try:
                for key, best, before, after, unequal in Search(*cases[label], device).run():
                    paths_written[name] = tuning.save(device.target, {key: best})
                    rows.append([key, name, str(list(best)), f"{before * 1e6:.1f}", f"{after * 1e6:.1f}", str(unequal)])
            except UnsupportedError as refusal:
                click.echo(f"{label} on {name}: {refusal}", err=True)
    common.print_table(["choice", "backend", "tile", "µs by rule", "µs tuned", "other bits"], rows, numbers_from=3)
    click.echo(
        "\n".join(f"Stored in {path}" for path in paths_written.values()) or "These cases have no tile to choose."
    )


class Search:
    def __init__(self, spec: Spec, case: Case, device: Device) -> None:
        self.spec, self.case, self.device, self.target = spec, case, device, device.target
        self.program = program_of(spec, variant_of(spec, case))
        self.values = scalar_values(spec, case.sizes | case.scalars)
        self.sets: list[dict[str, Any]] = []

    def run(self) -> Iterator[tuple[str, Numbers, float, float, int]]:
        """For each choice that matters at these sizes: the best tile, two times, and how many tiles gave other bits."""
        rules = code.rules_for(self.target, self.program)
        make_plan(self.program, self.target, rules)
        for key, offered in rules.offered.items():
            # Most keys are for other numbers of rows, and two of their tiles are enough to show that.
            if len({self.dispatches(key, numbers) for numbers in (*offered[:2], offered[-1])}) == 1:
                continue
            distinct: dict[Any, Numbers] = {}
            for numbers in offered:
                distinct.setdefault(self.dispatches(key, numbers), numbers)
            if len(distinct) > 1:
                yield key, *self.best(key, list(distinct.values()))

    def dispatches(self, key: str, numbers: Numbers) -> Any:
        plan = code.plan_for(self.program, dataclasses.replace(self.target, tuning=((key, numbers),)))
        kernels = [launch.kernel for launch in plan.launches(self.values)]
        return tuple((one.notes, one.stages, one.groups, repr(one.options)) for one in kernels)

    def best(self, key: str, tiles: list[Numbers]) -> tuple[Numbers, float, float, int]:
        wanted, by_rule = self.attempt(key, tiles[0])
        best, least, unequal = tiles[0], by_rule, 0
        for numbers in tiles[1:]:
            try:
                bits, seconds = self.attempt(key, numbers)
            except BackendError:  # the tile does not fit this device
                continue
            unequal += bits != wanted
            if bits == wanted and seconds < min(least, by_rule * _WORTH_KEEPING):
                best, least = numbers, seconds
        return best, by_rule, least, unequal

    def attempt(self, key: str, numbers: Numbers) -> tuple[list[bytes], float]:
        """The results' bits and the time of a call."""
        sets = self.inputs()
        self.device.target = dataclasses.replace(self.target, tuning=((key, numbers),))
        try:
            kernel, bits = deg.Kernel(self.spec), []
            written = [name for name, tensor in self.program.tensors.items() if tensor.role != "in"]
            for one in sets:
                results = {name: one[name].copy() for name in written}
                kernel(**one | results)
                bits += [result.numpy().tobytes() for result in results.values()]
            # One set of outputs makes each call wait for the last, as a model's would.
            turns = itertools.cycle([one | results for one in sets])
            return bits, seconds_per_call(lambda: kernel(**next(turns)), self.device)
        finally:
            self.device.target = self.target

    def inputs(self) -> list[dict[str, Any]]:
        if not self.sets:
            first = arguments_for(self.spec, self.case, program=self.program)
            tensors = self.program.tensors
            size = max(sum(first[name].nbytes for name in tensors), 1)
            results = max(sum(first[name].size for name, one in tensors.items() if one.role != "in"), 1)
            count = min(
                max(int(_CACHE_BYTES / size), _COMPARED // results) + 1, 2 if self.device.software else _MOST_SETS
            )
            for turn in range(count):
                # Turning the floats round gives every set results of its own, for less than drawing them anew.
                turned = {
                    name: np.roll(first[name], turn * n)
                    for n, name in enumerate(tensors)
                    if tensors[name].dtype in FLOATS
                }
                self.sets.append(first | {name: self.device.array(turned.get(name, first[name])) for name in tensors})
        return self.sets
