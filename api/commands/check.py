"""`deg check`: every case on every backend, against the reference."""

import functools
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

import deg
from deg.checking import Trial, Verdict
from deg.commands import common
from deg.commands.devices import backend_option, backends_to_use
from deg.commands.workers import Lost, run_tasks
from deg.compiler import invariance
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.samples import describe


@click.command()
@common.paths_argument
@backend_option
@common.kernel_option
@common.jobs_option
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Other random inputs.")
@click.option(
    "--timeout", type=click.FloatRange(0, 1e6, min_open=True), default=300, metavar="S", help="Seconds a case."
)
@click.option("-v", "--verbose", is_flag=True, help="A row for each case, not for each kernel.")
def check(
    paths: tuple[Path, ...],
    backends: tuple[str, ...],
    patterns: tuple[str, ...],
    jobs: int | None,
    seed: int,
    timeout: float,
    verbose: bool,
) -> None:
    """Runs every case on every backend against the reference, and tests batch invariance.

    PATH is a .deg file or a folder of them. Without one, the kernel library is checked.
    """
    specs = common.with_cases(common.choose(common.specs_in(paths), patterns))
    names = backends_to_use(backends)
    cases = {(spec.name, place): describe(case) for spec in specs for place, case in enumerate(spec.cases)}
    groups = [[(paths, *case, seed, backend) for backend in names] for case in cases]
    results = run_tasks(_check, groups, jobs or common.default_jobs(), timeout, lambda one: one.device_failed)
    verdicts: dict[tuple[str, int, str], Verdict] = {}
    for (_, name, place, _, backend), result in common.with_progress(results, len(cases) * len(names), "Checking"):
        verdicts[name, place, backend] = verdict = (
            Verdict("fail", result.reason) if isinstance(result, Lost) else result
        )
        if verdict.status == "fail":
            print(f"FAIL {name}({cases[name, place]}) on {backend}: {verdict.detail}", flush=True)

    rows: dict[str, list[tuple[str, int]]] = {}
    for case, text in cases.items():
        rows.setdefault(f"{case[0]}({text})" if verbose else case[0], []).append(case)
    table = [
        [label, *(_cell([verdicts[*case, backend] for case in row]) for backend in names)]
        for label, row in rows.items()
    ]
    common.print_table(["kernel", *names], table)
    print("\nThe figure is the largest relative error. `=`: rows alone had the same bits as in the batch.")
    for backend, reason in dict.fromkeys(
        (key[2], one.detail) for key, one in verdicts.items() if one.status == "unsupported"
    ):
        print(f"unsupported on {backend}: {reason}")
    for spec in specs:
        programs = (elaborate(spec, variant_of(spec, case)) for case in spec.cases if spec.batch)
        if reasons := dict.fromkeys(reason for program in programs for reason in invariance.doubts(program)):
            print(f"invariance of {spec.name} is not proved: {'; '.join(reasons)}")
    counts = Counter(verdict.status for verdict in verdicts.values())
    print(f"{counts['pass']} passed, {counts['fail']} failed, {counts['unsupported']} unsupported")
    if counts["fail"] or not counts["pass"]:
        sys.exit(1)


def _cell(verdicts: Sequence[Verdict]) -> str:
    passed = [one for one in verdicts if one.status == "pass"]
    if failed := sum(one.status == "fail" for one in verdicts):
        return f"FAIL {failed}/{len(verdicts)}"
    if not passed:
        return "unsupported"
    error = max(one.error for one in passed)
    invariant = " =" if any(one.invariant for one in passed) else ""
    return f"pass {len(passed)}/{len(verdicts)} {f'{error:.0e}' if error else 'exact'}{invariant}"


@functools.lru_cache(maxsize=1)
def _trial(paths: tuple[Path, ...], name: str, place: int, seed: int) -> Trial:
    spec = common.specs_in(paths)[name]
    return Trial(deg.Kernel(spec), spec, spec.cases[place], seed)


def _check(paths: tuple[Path, ...], name: str, place: int, seed: int, backend: str) -> Verdict:
    return _trial(paths, name, place, seed).check(backend)
