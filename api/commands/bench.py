"""`deg bench`: the time of each case on the device, without the host's share."""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

import deg
from deg.commands import common
from deg.commands.cost import cost_of
from deg.commands.devices import backend_option, backends_to_use
from deg.commands.variants import cases_with, read_settings, set_option
from deg.compiler.errors import Error, UnsupportedError
from deg.compiler.front.cases import scalar_values, variant_of
from deg.compiler.front.spec import Case, Spec
from deg.runtime.device import Device
from deg.runtime.plans import program_of
from deg.samples import Arguments, arguments_for, describe

_REPLAY_SECONDS = 0.01  # long enough to hide the cost of one submission and one wait
_MOST_CALLS = 500
_ROUNDS = 5


@click.command()
@common.paths_argument
@backend_option
@common.kernel_option
@set_option
def bench(paths: tuple[Path, ...], backends: tuple[str, ...], patterns: tuple[str, ...], sets: tuple[str, ...]) -> None:
    """Times the cases, with bandwidth and FLOP/s.

    PATH is a .deg file or a folder of them. Without one, the kernel library is timed.
    """
    specs = common.with_cases(common.choose(common.specs_in(paths), patterns))
    settings = read_settings(sets, specs, paths)
    cases: dict[str, tuple[Spec, Case]] = {}
    for spec in specs:
        for case, runs in cases_with(spec, settings):
            if runs:
                cases.setdefault(f"{spec.name}({describe(case)})", (spec, case))
            else:
                click.echo(f"{spec.name}({describe(case)}) is left out: the case cannot take these sizes", err=True)
    tasks = [(label, name) for name in backends_to_use(backends) for label in cases]
    rows, failed = [], not tasks
    for label, name in common.with_progress(tasks, len(tasks), "Timing"):
        try:
            rows.append([label, name, *_figures(*cases[label], deg.device(name))])
        except Error as error:
            refused = isinstance(error, UnsupportedError)
            failed |= not refused
            rows.append([label, name, "unsupported" if refused else "FAIL", "", ""])
            click.echo(f"{label} on {name}: {error}", err=True)
    common.print_table(["case", "backend", "µs", "GB/s", "GFLOP/s"], rows, numbers_from=2)
    if failed:
        sys.exit(1)


def _figures(spec: Spec, case: Case, device: Device) -> list[str]:
    program = program_of(spec, variant_of(spec, case))
    arguments = arguments_for(spec, case, program=program)
    placed: Arguments = arguments | {name: device.array(arguments[name]) for name in program.tensors}
    kernel = deg.Kernel(spec)
    seconds = seconds_per_call(lambda: kernel(**placed), device)
    cost = cost_of(program, arguments, scalar_values(spec, case.sizes | case.scalars))
    return [_rounded(figure) for figure in (seconds * 1e6, cost.bytes / seconds / 1e9, cost.flops / seconds / 1e9)]


def _rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def seconds_per_call(call: Callable[[], object], device: Device) -> float:
    """The median over several replays of a graph that makes the call many times."""

    def time_replays(calls: int, rounds: int) -> float:
        with device.record() as graph:
            for _ in range(calls):
                call()
        times = []
        for _ in range(rounds + 1):
            start = time.perf_counter()
            graph.replay()
            device.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:]) / calls  # the first replay may have to compile

    calls = min(max(int(_REPLAY_SECONDS / time_replays(1, 1)), 1), _MOST_CALLS)
    return time_replays(calls, _ROUNDS)
