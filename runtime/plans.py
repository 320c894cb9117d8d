"""The programs and plans in use, kept so that a new shape or scalar finds its variant already compiled."""

import dataclasses
from functools import lru_cache

import numpy as np

from deg.backends import code
from deg.compiler.dtypes import DTYPES, FLOATS
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.program import Program
from deg.compiler.target import Target
from deg.runtime.jobs import Job

KEPT = 1024

program_of = lru_cache(KEPT)(elaborate)


@lru_cache(KEPT)
def plan_of(program: Program, target: Target, pieces: tuple[tuple[str, int], ...] = (), wide: bool = False) -> Plan:
    variant = dataclasses.replace(program.variant, pieces=pieces, wide=wide)
    return code.plan_for(dataclasses.replace(program, variant=variant), target)


def long_arguments(job: Job) -> list[str]:
    """The tensors that a 32-bit offset cannot cross."""
    return [name for name, layout in job.layouts.items() if layout.span > LARGEST_SIZE * layout.itemsize]


def long_scratch(plan: Plan, sizes: dict[str, int]) -> list[str]:
    return [name for name, size in sizes.items() if size > LARGEST_SIZE * DTYPES[plan.scratch[name].dtype].size]


def word(value: float, dtype: str) -> np.generic:
    """A parameter as the 32 bits that a kernel takes."""
    with np.errstate(over="ignore"):
        return np.int32((int(value) + 2**31) % 2**32 - 2**31) if dtype not in FLOATS else np.float32(value)
