"""A copy between any two views, as a program that is compiled like any other."""

from functools import cache

from deg.compiler.ir.expr import Expr, index, node, size
from deg.compiler.ir.program import Program, Store, Tensor, Variant
from deg.runtime.jobs import Job
from deg.runtime.layout import Layout, dense, merged

_SIDES = ("source", "target")
_WORD = 4


def copy_job(source: Layout, target: Layout) -> tuple[Job, tuple[int, int]]:
    """The job sees each view as the flat run that it spans. Also gives the bytes from each run's start to its view."""
    views = (source, target)
    axes = merged(list(zip(source.shape, zip(source.strides, target.strides, strict=True), strict=True)))
    axes = sorted(axes, key=lambda axis: -abs(axis[1][1])) or [(1, (1, 1))]
    dtype, (length, last) = source.dtype, axes[-1]
    # Narrow elements that fill whole words go as words, which spares the shader from merging neighbours.
    steps = [length, *(stride for _, strides in axes[:-1] for stride in strides)]
    if last == (1, 1) and not any(
        n % _WORD for n in [*(n * source.itemsize for n in steps), source.address, target.address]
    ):
        dtype, ratio = "i32", _WORD // source.itemsize
        axes = [
            *((n, tuple(stride // ratio for stride in strides)) for n, strides in axes[:-1]),
            (length // ratio, last),
        ]
    values = {f"extent{axis}": extent for axis, (extent, _) in enumerate(axes)}
    layouts, itemsize = {}, dense(dtype, ()).itemsize
    for side, (name, view) in enumerate(zip(_SIDES, views, strict=True)):
        low, high = view.bounds
        layouts[name] = dense(dtype, ((high - low) // itemsize,), low)
        values |= {f"{name}_span": layouts[name].elements, f"{name}_first": (view.address - low) // itemsize}
        values |= {f"{name}_step{axis}": strides[side] for axis, (_, strides) in enumerate(axes)}
    leads = source.address - source.bounds[0], target.address - target.bounds[0]
    return Job(copy_program(dtype, len(axes)), layouts, values), leads


@cache
def copy_program(dtype: str, rank: int) -> Program:
    domain = {index(f"i{axis}"): size(f"extent{axis}") for axis in range(rank)}
    source, target = (
        Tensor(name, dtype, (size(f"{name}_span"),), role) for name, role in zip(_SIDES, ("in", "out"), strict=True)
    )

    def place(name: str) -> Expr:
        terms = (at * node("scalar", "i32", (), f"{name}_step{axis}") for axis, at in enumerate(domain))
        return sum(terms, size(f"{name}_first"))

    value = node("load", dtype, (place("source"),), source)
    store = Store(target, (place("target"),), value, domain, text="target = source")
    tensors = {"source": source, "target": target}
    return Program("strided_copy", Variant(), tensors, (store,), (), {}, {}, frozenset())
