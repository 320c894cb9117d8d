"""What the tile choices for Triton and for shaders have in common."""

from typing import Any

from deg.compiler.target import Target


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def log2(power: int) -> int:
    return power.bit_length() - 1


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


class Rules:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.tuning = dict(target.tuning)

    def tuned(self, key: str, default: Any) -> Any:
        """The device's tuning table has the last word on a choice."""
        return self.tuning.get(key, default)
