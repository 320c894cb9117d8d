"""Puts a build's files in their folder, in place of the last build's and without harm to anyone else's."""

import contextlib
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from deg.compiler.errors import Error

LIST = ".deg-files"
"""Names the files of a folder that deg wrote, one a line. No other file is ever replaced or deleted."""

_OWN_NAME = re.compile(r"(\w+/)?\w[\w.]*", re.ASCII)  # so that a damaged list cannot lead out of the folder

Files = Mapping[str, bytes]


def publish(folders: Mapping[Path, Files]) -> None:
    """Every file is written out before the first one replaces its predecessor, so a full disk changes nothing."""
    earlier = {folder: _listed(folder) for folder in folders}
    for folder, files in folders.items():
        for name in files:
            path = folder / name
            if path.is_dir() or (name not in earlier[folder] and os.path.lexists(path)):
                raise Error(f"{path} is in the way, and deg did not write it. Move it, or name another folder with -o.")
    with contextlib.ExitStack() as stack:
        moves = []
        for folder, files in folders.items():
            folder.mkdir(parents=True, exist_ok=True)
            staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".deg-", dir=folder)))
            for parent in {(folder / name).parent for name in files}:
                parent.mkdir(exist_ok=True)
            # The list names both builds' files until the old ones are gone, in case this is interrupted.
            for number, (name, data) in enumerate({LIST: _listing({*earlier[folder], *files}), **files}.items()):
                (staging / str(number)).write_bytes(data)
                moves.append((staging / str(number), folder / name))
        for staged, path in moves:
            staged.replace(path)
    for folder, files in folders.items():
        for name in earlier[folder] - files.keys():
            if not (folder / name).is_dir():
                (folder / name).unlink(missing_ok=True)
        (folder / LIST).write_bytes(_listing(set(files)))


def _listed(folder: Path) -> set[str]:
    if not (folder / LIST).is_file():
        return set()
    names = (folder / LIST).read_text(encoding="utf-8", errors="replace").splitlines()
    return {name for name in names if _OWN_NAME.fullmatch(name)}


def _listing(names: set[str]) -> bytes:
    return "".join(f"{name}\n" for name in sorted(names)).encode()
