"""`deg-compile`: writes kernels out as code. It needs no GPU."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import click

from deg.backends.build import manifest
from deg.backends.build.packings import UnknownFormat
from deg.backends.build.profiles import PORTABLE, Profile
from deg.backends.shader import glslang
from deg.commands import build, common, targets, variants
from deg.commands.build import Built, Refused, Task, run_all
from deg.commands.folders import MANIFEST, files_for
from deg.commands.output import publish
from deg.compiler.errors import Error
from deg.compiler.formats.format import Format
from deg.compiler.front.spec import Spec
from deg.compiler.ir.program import Variant
from deg.runtime import trace

_DEFAULT_OUTPUT = Path("generated")

Wanted = Iterator[tuple[Spec, Variant]]
Formats = Mapping[str, Format]


@click.command("deg-compile", context_settings=common.HELP)
@common.paths_argument
@click.option(
    "-b",
    "--backend",
    "backends",
    type=click.Choice([*PORTABLE, "all"]),
    multiple=True,
    help="Repeatable. Only --explain can do without it, and then writes no file.",
)
@click.option(
    "-o",
    "--output",
    type=common.PathType(file_okay=False, path_type=Path),
    default=_DEFAULT_OUTPUT,
    metavar="DIR",
    help="Each backend gets a folder in this one. Default: generated.",
)
@targets.target_option
@common.kernel_option
@variants.set_option
@click.option(
    "--from",
    "traces",
    type=common.PathType(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    metavar="FILE",
    help="Builds the variants that deg.trace noted, in place of the cases. Repeatable.",
)
@click.option("--add", is_flag=True, help="Keeps the variants of the last build too.")
@click.option("--explain", count=True, help="Prints each variant's schedules, and what makes it slow; twice, its IRs.")
@common.jobs_option
@click.version_option(package_name="deg-compile")
def compile_specs(
    paths: tuple[Path, ...],
    backends: tuple[str, ...],
    output: Path,
    target: str | None,
    patterns: tuple[str, ...],
    sets: tuple[str, ...],
    traces: tuple[Path, ...],
    add: bool,
    explain: int,
    jobs: int | None,
) -> None:
    """Compiles specs ahead of time, one variant for each of their cases.

    PATH is a .deg file or a folder of them. Without one, the kernel library is compiled.
    """
    if sets and traces:
        raise click.UsageError("--from builds exactly what was traced; for more, run again with --add and --set")
    if not (backends or explain):
        raise click.UsageError("Missing option '-b' / '--backend'.")
    profiles = targets.profiles_for(target or "portable", backends) if backends else {}
    backends = tuple(profiles)
    if "spirv" in backends:
        glslang.executable()
    specs = common.specs_in(paths)
    chosen = common.choose(specs, patterns)
    settings = variants.read_settings(sets, chosen, paths)
    if not traces:
        chosen = _with_sizes(chosen, settings)

    formats, jobs = common.formats_in(paths), jobs or common.default_jobs()

    def wanted(profile: Profile, specialised: bool) -> list[tuple[Spec, Variant]]:
        if traces:
            return list(_traced(traces, specs, formats, chosen, profile))
        return [
            (spec, one) for spec in chosen for one in variants.from_cases(spec, settings, profile.target, specialised)
        ]

    for backend, profile in targets.to_explain(target, profiles).items() if explain else ():
        some = [Task(paths, spec.name, one, backend, profile) for spec, one in dict.fromkeys(wanted(profile, False))]
        for text in run_all(partial(build.explain, with_ir=explain > 1), some, jobs):
            print(text, end="\n\n")
        if profile != profiles.get(backend, profile):
            print(f"That is how {profile.name} runs it. The files are portable; --target native builds the above.\n")
    if not profiles:
        return

    tasks, asked = [], set()
    for backend, profile in profiles.items():
        new = wanted(profile, bool(profile.name))
        kept = list(_earlier(output / backend, specs, formats, backend, profile)) if add else []
        tasks += [Task(paths, spec.name, one, backend, profile) for spec, one in dict.fromkeys(kept + new)]
        asked |= {(backend, spec.name, variant) for spec, variant in new}

    built: dict[str, dict[Spec, list[Built]]] = {backend: {} for backend in backends}
    results = common.with_progress(run_all(build.build, tasks, jobs), len(tasks), "Compiling")
    for result, task in zip(results, tasks, strict=True):
        if isinstance(result, Refused):
            asked.discard((task.backend, task.kernel, task.variant))
            _warn(f"{task.kernel} {variants.label(task.variant)} is not built for {task.backend}: {result.reason}")
            continue
        built[task.backend].setdefault(specs[task.kernel], []).append(result)
    if empty := [backend for backend in backends if not any(one[0] == backend for one in asked)]:
        raise Error(f"nothing was built for {', '.join(empty)}, so no file has changed")

    commands = {backend: _command(paths, backend, target, output) for backend in backends}
    publish({output / one: files_for(one, profiles[one], built[one], commands[one]) for one in backends})
    for backend, kernels in built.items():
        count = sum(map(len, kernels.values()))
        aim = f", for {profiles[backend].name}" * bool(profiles[backend].name)
        print(f"{output / backend}: {_counted(len(kernels), 'kernel')} in {_counted(count, 'variant')}{aim}")


def _command(paths: Sequence[Path], backend: str, target: str | None, output: Path) -> str:
    """Repeats the build from the working folder. It is shipped, so it names no folder above or outside that one."""

    def shown(path: Path, stand_in: str) -> str:
        here, there = Path.cwd(), Path(os.path.abspath(path))
        there = there if there.is_relative_to(here) else there.resolve()  # the working folder may be behind a link
        return there.relative_to(here).as_posix() if there.is_relative_to(here) else stand_in

    specs = [shown(path, "SPECS" if path.is_dir() else path.name) for path in paths]
    place = [] if shown(output, "") == str(_DEFAULT_OUTPUT) else ["-o", shown(output, "DIR")]
    aim = ["--target", shown(Path(target), Path(target).name) if targets.is_file(target) else target] if target else []
    return shlex.join(["deg-compile", *specs, "--backend", backend, *aim, *place])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _warn(message: str) -> None:
    click.echo(f"warning: {message}", err=True)


def _with_sizes(specs: Sequence[Spec], settings: variants.Settings) -> list[Spec]:
    """Leaves out the kernels whose sizes are not known, and says so. It is an error if none is left."""
    problems = {}
    for spec in specs:
        if unknown := variants.unknown_sizes(spec, settings):
            case = ", ".join(f"{name}=64" for name in spec.dimensions)
            flags = " ".join(f"--set {name}=64" for name in unknown)
            problems[spec] = (
                f"{spec.source.path}:{spec.syntax.lineno}: `{spec.name}` has no case, so nothing gives the size of "
                f"{', '.join(unknown)}. Add `@case({case})` above it, or pass `{flags}`."
            )
    if len(problems) == len(specs):
        raise Error("\n".join(problems.values()))
    for problem in problems.values():
        _warn(problem)
    return [spec for spec in specs if spec not in problems]


def _traced(
    traces: Sequence[Path], specs: dict[str, Spec], formats: Formats, chosen: Sequence[Spec], profile: Profile
) -> Wanted:
    for path in traces:
        for note in trace.read(path, formats):
            if (spec := specs.get(note.kernel)) is None:
                if len(chosen) < len(specs):  # -k has left it out
                    continue
                library = f"; the library's are in {common.LIBRARY}"
                raise Error(f"{path} has a call of `{note.kernel}`, which is in none of the specs given{library}")
            variant = variants.brought_up_to_date(spec, note.variant, note.spans)
            if not (variants.fits(spec, variant) and variants.values_fit(spec, note.values)):
                raise Error(f"{path}: its call of `{note.kernel}` does not fit {spec.source.path}; trace the run again")
            if spec in chosen:
                values = note.values | dict(variant.sizes)
                yield spec, variants.for_target(spec, variant, values, profile.target)


def _earlier(folder: Path, specs: dict[str, Spec], formats: Formats, backend: str, profile: Profile) -> Wanted:
    if not (folder / MANIFEST).exists():
        return
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        entries = [(name, one) for name, entry in document["kernels"].items() for one in entry["variants"]]
        found = [(name, manifest.variant_in(one, formats)) for name, one in entries]
        known = {
            name: {one["name"] for one in entry.get("parameters", ())} for name, entry in document["kernels"].items()
        }
        misplaced = any(one.wide if profile.target.is_shader else one.pieces for _, one in found)
        if misplaced or document["version"] != (
            manifest.TARGETED_VERSION if "target" in document else manifest.VERSION
        ):
            raise ValueError
        before = f"{document['target']['name']:.100}" if "target" in document else ""
    except UnknownFormat as unknown:
        raise Error(f"the last build holds {unknown}") from None
    except manifest.DAMAGE:
        problem = (
            f"cannot be read as a manifest of version {manifest.VERSION} or {manifest.TARGETED_VERSION} for {backend}"
        )
        raise Error(f"{folder / MANIFEST} {problem}; build without --add") from None
    if before != profile.name[:100]:
        problem = f"the last build in {folder} is for {before or 'any device'}, and this one for"
        raise Error(f"{problem} {profile.name or 'any device'}; give the same --target, or build without --add")
    for name, variant in found:
        if name not in specs:
            raise Error(f"the last build holds `{name}`, which is in none of the specs given; name its file too")
        variant = variants.brought_up_to_date(specs[name], variant, known[name] or specs[name].parameters)
        if variants.fits(specs[name], variant):
            yield specs[name], variant
        else:
            _warn(f"{name} {variants.label(variant)} is dropped, since the kernel's signature has changed")
