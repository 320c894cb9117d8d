"""Works out, for every value of one index or lane, the expressions that depend on nothing else."""

import numpy as np

from deg.compiler.ir import operations
from deg.compiler.ir.expr import Expr


class Tabulator:
    def __init__(self, leaf: Expr, count: int) -> None:
        self.count = count
        self.done: dict[Expr, np.ndarray | None] = {leaf: np.arange(count, dtype=np.int32)}

    def __call__(self, value: Expr) -> np.ndarray | None:
        if value not in self.done:
            args = [self(arg) for arg in value.args]
            with np.errstate(all="ignore"):
                found = None if any(arg is None for arg in args) else _result(value, args)
            self.done[value] = None if found is None else np.broadcast_to(found, self.count)
        return self.done[value]


def _result(value: Expr, args: list) -> np.ndarray | None:
    match value.op:
        case "const":
            return np.asarray(value.attr, operations.held_as(value.dtype))
        case "convert":
            return operations.convert(args[0], value.dtype)
        case "lookup":
            return value.attr.at(args[0])
    return operations.OPERATIONS[value.op](*args) if value.op in operations.OPERATIONS else None
