"""`nth` and `cutoff` for the `reference` backend. The terms lie along the last axis, and the others broadcast."""

from typing import Any

import numpy as np

from deg.compiler.ir.ordering import ABSENT
from deg.compiler.ir.reductions import identity


def nth(inside: Any, position: Any, label: Any, key: Any) -> Any:
    label, key = np.broadcast_arrays(np.where(inside, label, ABSENT.attr), key)
    if np.all(position == 0) and not np.any(np.isnan(key) & (label != ABSENT.attr)):
        least = np.where(label == ABSENT.attr, np.nanmax(key, initial=0), key).min(-1, keepdims=True)
        ordered = np.where(key == least, label, ABSENT.attr).min(-1, keepdims=True)
    else:
        ordered = np.take_along_axis(label, np.lexsort((label, key, label == ABSENT.attr)), -1)
    return _at(ordered, position, ABSENT.attr)


def cutoff(dtype: str, inside: Any, mass: Any, kept: Any, weight: Any, key: Any) -> Any:
    lowest = identity("max", dtype).attr
    key, weight = np.broadcast_arrays(np.where(inside & kept & ~np.isnan(key), key, lowest), weight)
    order = np.argsort(key, kind="stable")[..., ::-1]
    reached = np.cumsum(np.take_along_axis(weight, order, -1), -1) >= mass
    first = np.where(reached.any(-1, keepdims=True) & (mass < np.inf), reached.argmax(-1, keepdims=True), -1)
    return _at(np.take_along_axis(key, order, -1), first, lowest)


def _at(ordered: Any, position: Any, otherwise: float) -> Any:
    within = (position >= 0) & (position < ordered.shape[-1])
    return np.where(within, np.take_along_axis(ordered, np.where(within, position, 0), -1), otherwise)[..., 0]
