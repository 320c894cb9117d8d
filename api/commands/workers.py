"""Worker processes for device work, where a crash or a hang in a driver costs one task and not the whole run."""

import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

Task = tuple[Any, ...]


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a task whose process raised, died or ran out of time."""

    reason: str


def run_tasks(
    function: Callable[..., Any],
    groups: Sequence[Sequence[Task]],
    jobs: int,
    timeout: float,
    spoils: Callable[[Any], bool],
) -> Iterator[tuple[Task, Any]]:
    """Yields each task with `function(*task)`, as they finish. The tasks of a group go to one worker, in order.

    A worker is replaced after a result that `spoils` it, since a device's errors can outlast the call that made them.
    """
    pending: queue.SimpleQueue[Sequence[Task]] = queue.SimpleQueue()
    results: queue.SimpleQueue[tuple[Task, Any]] = queue.SimpleQueue()
    workers = [_Worker(function, timeout) for _ in range(min(jobs, len(groups)))]
    ended = threading.Event()
    for group in [*groups, *[()] * len(workers)]:
        pending.put(group)

    def drive(worker: _Worker) -> None:
        while group := pending.get():
            for task in group:
                if ended.is_set():
                    return
                result = worker.call(task)
                if isinstance(result, Lost) or spoils(result):
                    worker.stop()
                results.put((task, result))

    for worker in workers:
        threading.Thread(target=drive, args=(worker,), daemon=True).start()
    try:
        for _ in range(sum(map(len, groups))):
            yield results.get()
    finally:
        ended.set()
        for worker in workers:
            worker.stop()


def follow_parent() -> None:
    """For a worker process. It leaves Ctrl-C to the command, and ends when that does, even if that is killed."""

    def watch(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()


class _Worker:
    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self.function, self.timeout = function, timeout
        self.running: tuple[BaseProcess, Connection] | None = None

    def start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # a GPU's context does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self.function, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours

    def call(self, task: Task) -> Any:
        try:
            process, pipe = self.running = self.running or self.start()
        except OSError as error:
            return Lost(f"no worker process could be started: {error}")
        try:
            pipe.send(task)
            return pipe.recv() if pipe.poll(self.timeout) else Lost(f"no result after {self.timeout:g} s")
        except (EOFError, OSError):
            process.join()
            code = process.exitcode or 0
            return Lost(f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}")

    def stop(self) -> None:
        running, self.running = self.running, None
        if running:
            running[0].kill()
            running[0].join()


def _serve(function: Callable[..., Any], pipe: Connection) -> None:
    follow_parent()
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(function(*task))
        except Exception as error:
            pipe.send(Lost(f"{type(error).__name__}: {error}"))
