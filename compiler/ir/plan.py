"""The launch plan: which kernels run, in which order, over how many groups. It is data, with no code to run.

The expressions in it are functions of the call's *values*: its dimensions and scalars by name, `x.stride0`,
`x.stride1` and so on for a strided tensor, and on shaders `x.offset` for every tensor argument. Strides and offsets
are counted in grains (`Tensor.grain`); an offset is from the start of the tensor's binding.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from deg.compiler.dtypes import DTYPES, I32_MAX
from deg.compiler.errors import UnsupportedError
from deg.compiler.ir import host
from deg.compiler.ir.expr import Expr
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Program, Tensor
from deg.compiler.ir.tile import Kernel
from deg.compiler.target import Target


@dataclass(frozen=True, eq=False)
class Branch:
    """Runs the steps of the first choice whose guard holds. The last guard always does.

    Choices by a run-time size all give the same bits.
    """

    choices: tuple[tuple[Expr, tuple[Step, ...]], ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs its steps `count` times, with the value `counter` going up from 0."""

    counter: str
    count: Expr
    steps: tuple[Step, ...]


Step = Kernel | Branch | Repeat


def first_of(choices: Iterable[tuple[Expr, Iterable[Step]]]) -> list[Step]:
    """A Branch, unless there is only one choice."""
    found = tuple((guard, tuple(steps)) for guard, steps in choices)
    return [Branch(found)] if len(found) > 1 else [*found[0][1]]


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    groups: int
    values: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    target: Target
    steps: tuple[Step, ...]
    scratch: dict[str, Tensor]
    """The buffers that are not arguments. They need no initial contents."""
    notes: tuple[str, ...] = ()
    """For `--explain`."""

    @property
    def kernels(self) -> list[Kernel]:
        return list(kernels_in(self.steps))

    def launches(self, values: host.Values) -> list[Launch]:
        """The dispatches of one call, in order. None is empty."""
        rounded = {leaf.attr: host.evaluate(one, values) for one, leaf in self.program.roundings.items()}
        return list(self._launches(self.steps, {**values, **rounded}))

    def scratch_bytes(self, launches: Iterable[Launch], values: host.Values) -> dict[str, int]:
        """The size of each scratch buffer that these dispatches use."""
        used = {buffer.name for launch in launches for buffer in launch.kernel.buffers}
        return {
            name: DTYPES[tensor.dtype].size * math.prod(max(host.evaluate(n, values), 0) for n in tensor.shape)
            for name, tensor in self.scratch.items()
            if name in used
        }

    def _launches(self, steps: Iterable[Step], values: dict[str, Any]) -> Iterator[Launch]:
        for step in steps:
            if isinstance(step, Branch):
                chosen = next(inner for guard, inner in step.choices if host.evaluate(guard, values))
                yield from self._launches(chosen, values)
            elif isinstance(step, Repeat):
                for count in range(host.evaluate(step.count, values)):
                    yield from self._launches(step.steps, values | {step.counter: count})
            elif (groups := host.evaluate(step.groups, values)) > 0:
                self._check_limits(step, groups, values)
                yield Launch(step, groups, values)

    def _check_limits(self, kernel: Kernel, groups: int, values: host.Values) -> None:
        name, limit = self.program.name, self.target.loop_limit
        if groups > I32_MAX or any(host.evaluate(count, values) > LARGEST_SIZE for count in kernel.counts):
            raise UnsupportedError(f"{name}: one pass has more rows than the limit of {LARGEST_SIZE:,}; split the call")
        if limit and (needed := host.evaluate(kernel.iterations, values)) > limit:
            raise UnsupportedError(
                f"{name}: a thread would loop about {needed:,} times, and {self.target.name or 'this device'} has a "
                f"limit of {limit:,} iterations; use smaller sizes, or a GPU"
            )


def kernels_in(steps: Iterable[Step]) -> Iterator[Kernel]:
    for step in steps:
        if isinstance(step, Branch):
            yield from kernels_in(inner for _, chosen in step.choices for inner in chosen)
        elif isinstance(step, Repeat):
            yield from kernels_in(step.steps)
        else:
            yield step
