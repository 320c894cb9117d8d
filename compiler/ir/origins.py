"""Where the sequence that a range lies in begins. Blocks of keys count from there.

A range's own start would always do: it moves with the keys, wherever they are stored. But the queries of a sliding
window would then share no block, so a window is seen through, to the start that it is clamped at.
"""

from deg.compiler.ir import host
from deg.compiler.ir.algebra import maximum, minimum, select, terms
from deg.compiler.ir.expr import Expr, const

_CHOICES = ("max", "min", "select")
_MOST_CHOICES = 5  # nested in one another; each doubles the work


def origin_of(low: Expr, batch: frozenset[Expr]) -> Expr:
    """For a range that starts at `low`. `batch` holds the indices that run over the batch."""
    start = _start(low, _MOST_CHOICES)
    if start is None:
        # A window that nothing clamps. Unless it moves with the batch or with data, there is one sequence, from 0.
        positions = [term for term in terms(low)[0] if not host.is_host(term)]
        start = const(0) if all(one.op == "index" and one not in batch for one in positions) else low
    return start


def _start(low: Expr, depth: int) -> Expr | None:
    """`low` without its windows, or None if it is only a window."""
    found, constant = terms(low)
    choice = next((term for term in found if term.op in _CHOICES and term.free), None)
    if choice is None or not depth:
        return None if _slides(found, constant) else low
    sides = [low + (side - choice) * found[choice] for side in choice.args[-2:]]
    first, second = [_start(side, depth - 1) for side in sides]
    if first is None or second is None:
        return first or second
    if first is sides[0] and second is sides[1]:
        return low
    if choice.op == "select":
        return select(choice.args[0], first, second)
    return (maximum if (choice.op == "max") == (found[choice] > 0) else minimum)(first, second)


def _slides(found: dict[Expr, int], constant: int) -> bool:
    """Whether a sum is a query's position, less a width that neighbouring queries share."""
    moving = {term: factor for term, factor in found.items() if term.free and factor > 0}
    plain = [term for term, factor in moving.items() if factor == 1 and term.op in ("index", "load", "convert")]
    indices = frozenset().union(*[term.free for term in moving])
    widths = [term for term, factor in found.items() if factor < 0]
    lags = constant < 0 or bool(widths) or any(term.op == "index" for term in plain)
    return bool(plain) and lags and not any(term.free >= indices for term in widths)
