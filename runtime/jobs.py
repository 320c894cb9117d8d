"""What passes between the dispatcher and a device: a job to prepare, and the prepared work that comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from deg.compiler.ir.program import Program
from deg.runtime.layout import Layout

Runner = Callable[[Sequence[Any]], None]
"""Prepared work. It takes tensors that the device holds, laid out as those that it was prepared for."""

Step = tuple[Runner, Sequence[Any]]

DECLINED: Any = object()

Shortcut = Callable[..., Any]
"""Takes the arguments in the order given. Gives the call's result, or else does nothing and gives DECLINED."""

Neighbours = tuple[tuple[int, int, int, int], ...]
"""Pairs of arguments, one of them written, with the least and greatest distance at which they may share memory."""


@dataclass(frozen=True)
class Job:
    program: Program
    layouts: dict[str, Layout]
    """Of each tensor, in the program's shape for it, and in the order in which the runner will be given them."""
    values: dict[str, Any]
    """Dimensions, scalars and strides."""


class SharedMemory(Exception):
    """The device cannot bind this tensor beside another in the same memory. It must be given a copy."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(frozen=True)
class Example:
    """A call that has just been made. A slot is a place among the arguments, then the new tensors."""

    slots: Sequence[Any]
    addresses: Sequence[int]
    """Of each argument."""
    neighbours: Neighbours
    runner: Runner
    operands: tuple[int, ...]
    results: tuple[int, ...]
