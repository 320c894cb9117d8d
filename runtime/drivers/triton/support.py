"""Which GPUs Triton supports, and which releases of it and of torch have been tried."""

import re

import torch
import triton

OLDEST_TRITON = (3, 6)
_TRIED = {triton: ((3, 6), (3, 9)), torch: ((2, 11), (2, 12), (2, 13))}

# GCN and RDNA 1 and 2, which have no matrix units. Triton 3.9 fails to compile a product of bf16 for most of them.
_OLD_AMD = re.compile(r"gfx([6-8]\w\w|90[0-79bc]|10\w\w)")


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def untried() -> list[str]:
    """The packages whose private interfaces may have changed. With any, launches go through public ones alone."""
    return [f"{one.__name__} {one.__version__}" for one in _TRIED if release_of(one.__version__) not in _TRIED[one]]


def lack_of_support(architecture: str) -> str:
    """Why Triton cannot be relied on for this GPU, if it cannot."""
    if architecture.startswith("sm_") and int(architecture.removeprefix("sm_")) < 80:
        return f"Triton does not support {architecture} (it needs sm_80 or later)"
    if _OLD_AMD.fullmatch(architecture.partition(":")[0]):
        return f"Triton does not support {architecture} (it needs CDNA, or RDNA 3 or later)"
    return ""
