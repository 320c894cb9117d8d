"""`B + 1` offsets describe B rows. This keeps an index that takes its range from them off a row beyond the last."""

from collections.abc import Iterator, Mapping, Sequence

from deg.compiler.front.spec import Spec
from deg.compiler.ir.algebra import maximum, minimum
from deg.compiler.ir.expr import Expr, size, static, walk
from deg.compiler.ir.program import Tensor


def _reads(index: Expr, roots: Sequence[Expr]) -> Iterator[tuple[Tensor, int, Expr]]:
    """The tensor, axis and subscript of each read that follows `index`."""
    for found in walk(roots, lambda one: index in one.free):
        if found.op == "load":
            yield from ((found.attr, axis, at) for axis, at in enumerate(found.args) if index in at.free)


class Offsets:
    """The axes of i32 arguments that are declared one longer than a dimension. No variant's sizes change which."""

    def __init__(self, spec: Spec, extents: Mapping[str, tuple[Expr, ...]]) -> None:
        """`extents` has each argument's shape in this variant."""
        declared = {extent for parameter in spec.parameters.values() for extent in parameter.shape}
        self.batch = size(spec.batch or "")
        self.rows = {
            (name, axis): extent - 1
            for name, parameter in spec.parameters.items()
            for axis, extent in enumerate(parameter.shape)
            if parameter.type == "i32" and ((extent - 1).op == "size" or extent - 1 in declared)
        }
        self.extents = {extents[name][axis] for name, axis in self.rows}

    def range_of(self, index: Expr, extent: Expr, places: Sequence[Expr], values: Sequence[Expr]) -> Expr:
        """For an index that first subscripts an axis of `extent`, in a line with these subscripts and values."""
        reads = list(_reads(index, [*places, *values])) if extent in self.extents else []
        bare = [(tensor, axis) for tensor, axis, at in reads if at is index]
        offsets = [(one, axis) for one, axis in bare if one.shape[axis] is extent and (one.name, axis) in self.rows]
        if not offsets:
            return extent
        rows = extent - 1
        if any((tensor, axis) in offsets and at is index + 1 for tensor, axis, at in reads):
            return rows
        if others := [tensor.shape[axis] for tensor, axis in bare if (tensor, axis) != offsets[0]]:
            for other in others:  # the last offset counts only if all else has an entry for it
                spare = static(other - rows)
                extent = minimum(extent, maximum(other, rows)) if spare is None else extent if spare > 0 else rows
            return extent
        tensor, axis = offsets[0]
        places_a_row = any(one is tensor for one, _, _ in _reads(index, places))
        return rows if places_a_row and self.rows[tensor.name, axis] is self.batch else extent
