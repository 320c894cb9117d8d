"""What the commands share: choosing kernels, showing progress, and reporting errors without a traceback."""

import fnmatch
import functools
import io
import os
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import click

from deg.compiler.errors import Error
from deg.compiler.formats.format import Format
from deg.compiler.front.parser import library_formats, load_all
from deg.compiler.front.source import suggest
from deg.compiler.front.spec import Spec

Item = TypeVar("Item")

HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
LIBRARY = Path(str(resources.files("deg.specs")))


class PathType(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return super().convert(value, param, ctx)
        except ValueError as error:  # click expects only OSError from the system
            self.fail(f"{str(value)!r:.100} cannot be a path: {error}", param, ctx)


paths_argument = click.argument("paths", metavar="[PATH]...", nargs=-1, type=PathType(exists=True, path_type=Path))
kernel_option = click.option(
    "-k", "--kernel", "patterns", metavar="KERNEL", multiple=True, help="Only this kernel; * is a wildcard. Repeatable."
)
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1), metavar="N", help="Worker processes. Default: one a core, up to 12."
)


def run_command(command: click.Command) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a spec's names need not fit the terminal's encoding
    try:
        command(prog_name=command.name)
    except Error as error:
        sys.exit(str(error))
    except MemoryError as error:
        sys.exit(f"out of memory: {error}")
    except OSError as error:
        sys.exit(f"{error.filename or command.name}: {error.strerror or error}")


@functools.cache
def defined_in(paths: tuple[Path, ...]) -> dict[str, Spec | Format]:
    return load_all(paths or [LIBRARY])


def specs_in(paths: tuple[Path, ...]) -> dict[str, Spec]:
    """The kernels at these paths, or with none, the library's."""
    return {name: one for name, one in defined_in(paths).items() if isinstance(one, Spec)}


def formats_in(paths: tuple[Path, ...]) -> dict[str, Format]:
    """The formats at these paths, and those of the library whose names are still free."""
    return library_formats() | {name: one for name, one in defined_in(paths).items() if isinstance(one, Format)}


def choose(specs: dict[str, Spec], patterns: Sequence[str]) -> list[Spec]:
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        # Python's grammar gives names this form.
        if not (matches := fnmatch.filter(specs, unicodedata.normalize("NFKC", pattern))):
            mend = suggest(pattern, specs, f"The kernels are {', '.join(specs)}.")
            raise click.BadParameter(f"no kernel is called `{pattern}`. {mend}", param_hint="-k")
        chosen.update(matches)
    return [spec for name, spec in specs.items() if name in chosen]


def with_cases(specs: Sequence[Spec]) -> list[Spec]:
    """Leaves out the kernels that have no case, and says so. It is an error if none is left."""
    if bare := [spec for spec in specs if not spec.cases]:
        example = ", ".join(f"{name}=64" for name in bare[0].dimensions)
        message = f"no case to run for {', '.join(spec.name for spec in bare)}: add one, as in `@case({example})`"
        if len(bare) == len(specs):
            raise Error(message)
        click.echo(message, err=True)
    return [spec for spec in specs if spec.cases]


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 12)


def with_progress(items: Iterable[Item], total: int, what: str) -> Iterator[Item]:
    """Shows a bar on a terminal, and in a log a line every ten seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, what, total, console=Console(stderr=True), transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last > 10:
            click.echo(f"{what}: {done} of {total}", err=True)
            last = time.monotonic()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int | None = None) -> None:
    """Cells are plain text, coloured by their first word. In a log, a row is never wrapped."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    colours = {"pass": "green", "found": "green", "FAIL": "bold red", "unsupported": "yellow", "missing": "yellow"}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, heading in enumerate(headings):
        right = numbers_from is not None and place >= numbers_from
        table.add_column(heading, justify="right" if right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, colours.get(cell.partition(" ")[0], "")) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 400)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
