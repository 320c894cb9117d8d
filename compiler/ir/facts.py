"""What is known of an integer expression: its bounds, and a power of two that divides it.

Both hold under wrapping: a result that may overflow has no bounds, and keeps its low zero bits.
"""

import math
from typing import Any, Protocol

from deg.compiler.dtypes import DTYPES, I32_MAX, I32_MIN

LARGEST_SIZE = 2**31 - 2**20
"""The limit on a dimension, and on the rows of one pass. The slack lets a tile run past the end without overflow."""

Facts = tuple[int, int, int]
UNKNOWN: Facts = (I32_MIN, I32_MAX, 1)
_ALL_ZERO = 2**30


class Node(Protocol):
    """An expression that is being made. Its operands have their facts."""

    op: str
    dtype: str
    args: Any
    attr: Any


def power_of_two_in(value: int) -> int:
    return min(value & -value, _ALL_ZERO) or _ALL_ZERO


def integer_facts(value: Node) -> Facts:
    if value.dtype != "i32":
        return UNKNOWN
    low, high, multiple = _derive(value)
    if low < I32_MIN or high > I32_MAX:
        low, high = I32_MIN, I32_MAX
    multiple = min(multiple, _ALL_ZERO)
    return low, max(low, high - high % multiple), multiple


def _derive(value: Node) -> Facts:
    match value.op, value.args:
        case "const", _:
            return value.attr, value.attr, power_of_two_in(value.attr)
        case "add", (a, b):
            return a.low + b.low, a.high + b.high, min(a.multiple, b.multiple)
        case "mul", (a, b):
            corners = [a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high]
            return min(corners), max(corners), a.multiple * b.multiple
        case "sub", (a, b):
            return a.low - b.high, a.high - b.low, min(a.multiple, b.multiple)
        case "var", _:
            return value.attr.facts
        case "size", _:
            return 0, LARGEST_SIZE, value.attr[1]
        case "group", _:
            return 0, I32_MAX, 1
        case "lane", _:
            return 0, value.attr.size - 1, 1
        case "thread", _:
            return 0, value.attr - 1, 1
        case "min", (a, b):
            return min(a.low, b.low), min(a.high, b.high), min(a.multiple, b.multiple)
        case "max", (a, b):
            return max(a.low, b.low), max(a.high, b.high), min(a.multiple, b.multiple)
        case "select", (_, a, b):
            return min(a.low, b.low), max(a.high, b.high), min(a.multiple, b.multiple)
        case "quot", (a, b):
            exact = b.low == b.high > 0 and a.multiple % b.low == 0
            return 0, max(a.high, 0) // max(b.low, 1), a.multiple // b.low if exact else 1
        case "rem", (a, b):
            return 0, max(min(a.high, b.high - 1), 0), min(a.multiple, b.multiple)
        case "floordiv", (a, b) if b.low == b.high > 0:
            return a.low // b.low, a.high // b.low, a.multiple // b.low if a.multiple % b.low == 0 else 1
        case "mod", (a, b) if b.low >= 0:
            return 0, max(b.high - 1, 0), min(a.multiple, b.multiple)
        case "shr", (a, b) if b.low == b.high:
            return a.low >> b.low, a.high >> b.low, max(a.multiple >> b.low, 1)
        case "and", (a, b) if a.low >= 0 or b.low >= 0:
            return 0, min(side.high for side in (a, b) if side.low >= 0), max(a.multiple, b.multiple)
        case "convert", (a,) if DTYPES[a.dtype].size < 4 and DTYPES[a.dtype].computed_in != "f32":
            return *(DTYPES[a.dtype].limits or (0, 1)), 1
        case "bitcast", (a,) if DTYPES[a.dtype].size < 4:
            return 0, 256 ** DTYPES[a.dtype].size - 1, 1
        case "lookup", (a,):
            entries = value.attr[max(a.low, 0) : max(a.high + 1, 0)] + (0,) * (a.low < 0 or a.high >= len(value.attr))
            return min(entries), max(entries), power_of_two_in(math.gcd(*entries))
    return UNKNOWN
