"""Shortcuts for eager calls on torch's tensors: each is a function that repeats one prepared call, or declines.

The general way describes every tensor in Python and looks the description up, which takes as long as the launches do.
"""

import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from deg.runtime.device import Device
from deg.runtime.discovery import PEEKED, peek
from deg.runtime.jobs import DECLINED, Shortcut

_OUTLINES = 256
_TRIED = 8  # under one outline


class Shortcuts(threading.local):
    """One kernel's, for one thread. They keep their launches' arguments, and rely on the thread's CUDA context."""

    def __init__(self) -> None:
        self._by_outline: dict[tuple[Any, ...], tuple[Shortcut, ...]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled kernel leaves them behind."""
        return Shortcuts, ()

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], backend: Any) -> Any:
        if by_outline := self._by_outline:
            given = (*args, *kwargs.values()) if kwargs else args
            for shortcut in by_outline.get(_outline(given, kwargs, backend), ()):
                if (result := shortcut(*given)) is not DECLINED:
                    return result
        return DECLINED

    def add(self, given: Sequence[Any], names: Mapping[str, Any], backend: Any, shortcut: Shortcut) -> None:
        if len(self._by_outline) >= _OUTLINES:
            self._by_outline = {}
        if outline := _outline(given, names, backend):
            self._by_outline[outline] = (shortcut, *self._by_outline.get(outline, ()))[:_TRIED]


def _outline(given: Sequence[Any], names: Mapping[str, Any], backend: Any) -> tuple[Any, ...]:
    """What a shortcut does not check for itself, and one size to tell most calls apart."""
    if backend is None:
        backend = peek(PEEKED)
    elif not isinstance(backend, str | Device):
        return ()
    try:
        size = given[0].numel() if given and isinstance(given[0], sys.modules["torch"].Tensor) else None
    except (RuntimeError, ValueError):  # a subclass may refuse, and the general way says why
        return ()
    return backend, size, len(given), *names
