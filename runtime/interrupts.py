"""Holds Ctrl-C back while a device is half way through a change.

Python runs a signal's handler between any two steps of the main thread, whichever thread the system gave the signal to.
So a signal mask is of no use, and the handler itself is replaced for the while. Timers and SIGTERM are held too, where
the program has handlers for them, since those often raise.
"""

import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]

# `signal` wraps these two in conversions to enums, which make a swap and its undoing take 10 µs instead of 1.4.
_module = sys.modules.get("_signal", signal)
_handler_of, _set_handler = _module.getsignal, _module.signal


class _Held(threading.local):
    """`with held:` lets a block run to its end, and then runs the handlers of the signals that came. It nests."""

    def __init__(self) -> None:
        self.signals = _SIGNALS if threading.current_thread() is threading.main_thread() else []
        self.handlers: dict[int, Callable[..., Any]] = {}
        """The program's own."""
        self.heard: dict[int, FrameType | None] = {}
        self.depth = self.open_blocks = 0

    def __enter__(self) -> None:
        self.depth += 1
        if self.depth > 1:
            return
        try:
            for number in self.signals:
                if callable(handler := _handler_of(number)) and handler is not _hear:
                    self.handlers[number] = handler
                    _set_handler(number, _hear)
        except BaseException:  # from a handler that was still in its place
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        if self.depth > 1:
            self.depth -= 1
            return
        try:
            if not self.open_blocks:
                for number in reversed(self.handlers):
                    if _handler_of(number) is _hear:
                        _set_handler(number, self.handlers[number])
        finally:  # a handler that is back in its place may raise at once
            heard, self.heard, self.depth = self.heard, {}, 0
            if heard:
                self._deliver(heard)

    def let_through(self) -> None:
        """For a long wait, at a point where the block may be left. It does nothing inside a further `held`."""
        if self.depth == 1:
            heard, self.heard = self.heard, {}
            self._deliver(heard)

    def _deliver(self, heard: dict[int, FrameType | None]) -> None:
        with ExitStack() as stack:  # so that one that raises does not silence the next
            for number, frame in reversed(heard.items()):
                stack.callback(self.handlers[number], number, frame)


held = _Held()


class AlwaysClosed(Generic[Value]):
    """Wraps a context manager whose block may be interrupted, but whose entry and exit may not.

    Python may raise KeyboardInterrupt before the first line of an `__exit__`, where no `try` can catch it. So the
    handlers stay replaced throughout the block, and pass on every signal that does not come at that moment.
    """

    def __init__(self, inner: AbstractContextManager[Value]) -> None:
        self._inner, self._is_open = inner, False

    def __enter__(self) -> Value:
        try:
            with held:
                value = self._inner.__enter__()
                self._is_open = True
                held.open_blocks += 1
        except BaseException:
            if self._is_open:
                self.__exit__(*sys.exc_info())
            raise
        return value

    def __exit__(self, *details: Any) -> None:
        with held:
            self._is_open = False
            held.open_blocks -= 1
            self._inner.__exit__(*details)


def _hear(number: int, frame: FrameType | None) -> None:
    callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
    if held.depth or (held.open_blocks and AlwaysClosed.__exit__.__code__ in callers):
        held.heard[number] = frame
    else:
        held.handlers[number](number, frame)
