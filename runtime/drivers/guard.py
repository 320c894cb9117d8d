"""One thread at a time in a shader driver, no interrupt half way, and no device error unseen."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable

from deg.compiler.errors import BackendError
from deg.runtime.interrupts import held

SPIN_SECONDS = 0.02


class Guard:
    """A lock around a driver's calls that holds Ctrl-C back. On the way out it raises what callbacks reported."""

    def __init__(self, api: str) -> None:
        self._api = api
        self._lock = threading.RLock()
        self._reports: list[str] = []
        self._fatal = ""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def __enter__(self) -> None:
        held.__enter__()
        self._lock.acquire()
        if self._fatal:
            self._lock.release()
            held.__exit__()
            raise BackendError(self._fatal)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and (self._fatal or self._reports):
                self.check()
            self._reports.clear()
        finally:
            self._lock.release()
            held.__exit__()

    def report(self, message: str) -> None:
        self._reports.append(message.strip())

    def fail(self, message: str) -> None:
        """Work that was accepted is lost, so no later result could be trusted: every call from now on raises."""
        self._fatal = self._fatal or f"The {self._api} device was lost, and this process cannot use it again: {message}"

    def check(self, doing: str = "", error: type[BackendError] = BackendError) -> None:
        if self._fatal:
            raise BackendError(self._fatal)
        if self._reports:
            # The later reports are mostly consequences of the first.
            first = self._reports[0]
            self._reports.clear()
            raise error(f"{self._api} failed{doing and ' to '}{doing}: {first}")

    def finish_at_exit(self, synchronize: Callable[[], None]) -> None:
        """A driver's threads crash if the process unloads their libraries under running work."""

        def finish() -> None:
            with contextlib.suppress(BackendError):
                synchronize()

        atexit.register(finish)

    def _forked(self) -> None:
        self._lock = threading.RLock()
        self.fail("it was opened before a fork. Start worker processes with the `spawn` method.")


def spin(done: Callable[[], bool]) -> bool:
    """Polls for a short while, since a thread that sleeps on a GPU wakes tens of microseconds late."""
    deadline = time.perf_counter() + SPIN_SECONDS
    while not done():
        if time.perf_counter() > deadline:
            return False
    return True
