"""Notes which variants a run uses, so that `deg-compile --from` can build just those."""

import json
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from deg.backends.build.manifest import DAMAGE, variant_in
from deg.backends.build.packings import UnknownFormat, packed_entry
from deg.compiler.errors import ArgumentError
from deg.compiler.formats.format import Format
from deg.compiler.ir.program import Variant

VERSIONS = (1, 2)
"""The second is written only for packed tensors, which a reader of the first would take for plain ones."""

_SETS = ("absent", "aliased", "strided", "even")


@dataclass(frozen=True)
class Note:
    kernel: str
    variant: Variant
    values: dict[str, Any]
    """The dimensions, scalars and strides of the largest call."""
    spans: dict[str, int]
    """The most bytes that each tensor spanned in any call."""


listeners: list[dict[tuple[str, Variant], Note]] = []
_lock = threading.Lock()


def add(note: Note) -> None:
    note = replace(note, variant=replace(note.variant, int64=frozenset()))
    with _lock:
        for notes in listeners:
            known = notes.setdefault((note.kernel, note.variant), note)
            largest = max(known, note, key=lambda one: sum(one.spans.values()))
            spans = {name: max(span, known.spans[name]) for name, span in note.spans.items()}
            notes[note.kernel, note.variant] = replace(largest, spans=spans)


@contextmanager
def trace(path: str | PathLike[str]) -> Iterator[None]:
    """Writes to `path` the variants that any thread uses inside the block. A block that raises writes nothing."""
    try:
        file = Path(path).absolute()
        with suppress(FileNotFoundError, NotADirectoryError):
            file.stat()
    except (OSError, ValueError, TypeError) as error:
        raise ArgumentError(f"{path!r:.100} cannot be the path of a trace: {_reason(error)}") from None
    if file.is_dir() or not file.parent.is_dir():
        raise ArgumentError(f"{path}: a trace should be a file in a folder that exists")
    notes: dict[tuple[str, Variant], Note] = {}
    with _lock:
        listeners.append(notes)
    try:
        yield
    finally:
        with _lock:
            listeners[:] = [other for other in listeners if other is not notes]
    version = VERSIONS[any(variant.packed for _, variant in notes)]
    text = json.dumps({"version": version, "calls": [_entry(note) for note in notes.values()]}, indent=1)
    try:
        file.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise ArgumentError(f"{path}: cannot write the trace: {error.strerror}") from None


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _entry(note: Note) -> dict[str, Any]:
    variant = note.variant
    # JSON has no infinity, so a scalar that is not finite goes as text.
    values = {name: value if math.isfinite(value) else str(value) for name, value in note.values.items()}
    sets = {field: sorted(getattr(variant, field)) for field in _SETS}
    compiled_in = {"sizes": dict(variant.sizes), "types": dict(variant.types), **sets}
    compiled_in |= {"packed": packed_entry(variant)} if variant.packed else {}
    return {"kernel": note.kernel, **compiled_in, "values": values, "spans": note.spans}


def read(path: str | PathLike[str], formats: Mapping[str, Format] | None = None) -> list[Note]:
    """The notes in a trace. Whether they fit some spec is for the caller to check."""
    try:
        document = json.loads(Path(path).read_text(encoding="utf-8"))
        if document["version"] not in VERSIONS:
            found = f"{document['version']!r:.20}"
            raise ArgumentError(f"{path}: this trace has version {found}, not 1 or 2; record it again")
        return [_note(entry, formats or {}) for entry in document["calls"]]
    except OSError as error:
        raise ArgumentError(f"{path}: cannot read the trace: {error.strerror}") from None
    except UnknownFormat as unknown:
        raise ArgumentError(f"{path} has a call with {unknown}") from None
    except DAMAGE:
        raise ArgumentError(f"{path}: this is not a trace; write one with `with deg.trace(...)`") from None


def _note(entry: dict[str, Any], formats: Mapping[str, Format]) -> Note:
    if type(entry["kernel"]) is not str or not all(type(span) is int and span >= 0 for span in entry["spans"].values()):
        raise ValueError
    whole = {name: one for name, one in entry["values"].items() if isinstance(one, int) and abs(one) <= 2**31}
    values = {name: float(one) for name, one in entry["values"].items()} | whole
    return Note(entry["kernel"], replace(variant_in(entry, formats), pieces=(), wide=False), values, entry["spans"])
