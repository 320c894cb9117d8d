"""What the tile choices for Triton and for shaders have in common."""

from collections.abc import Iterable

from deg.backends import tuning
from deg.backends.tuning import Numbers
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
        self.table = tuning.choices_for(target) | dict(target.tuning)
        self.offered: dict[str, list[Numbers]] = {}
        """Each choice made so far that a table can change, with what it may become, the rule's own first."""
        self.formats: list[str] = []
        """Of the program's packed tensors. Each costs its own to decode, so they are part of every key."""

    def choose(self, key: str, by_rule: Numbers, others: Iterable[Numbers]) -> Numbers:
        """None of these may change the order of a sum. An entry of the table that is not among them is passed over."""
        key = ", ".join([key, *self.formats])
        self.offered[key] = list(dict.fromkeys([by_rule, *others]))
        return self.table[key] if self.table.get(key) in self.offered[key] else by_rule
