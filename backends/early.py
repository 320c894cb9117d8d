"""Triton pipelines a loop's loads only if each thread copies 4 bytes or more. This issues the others a step early."""

import dataclasses
import math

from deg.compiler.algebra import convert, minimum
from deg.compiler.dtypes import DTYPES, HALVES
from deg.compiler.expr import Expr, node, replace, walk
from deg.compiler.tile import Instruction, Kernel, Var, axes_of, expressions, flatten, substitute


def load_early(kernel: Kernel, hint: int) -> Kernel:
    """With `hint`, also adds an instruction `hint` (args: an offset; attr: the Tensor) for that many steps on."""
    for loop in kernel.body:
        if loop.kind == "for" and loop.attr.prefetch and not any(one.kind == "dot" for one in flatten(loop.body)):
            kernel = _rotate(kernel, loop.target, hint)
    return kernel


def _rotate(kernel: Kernel, counter: Expr | None, hint: int) -> Kernel:
    place = next(place for place, one in enumerate(kernel.body) if one.target is counter)
    loop = kernel.body[place]
    assert counter is not None
    inner = {one.target for one in flatten(loop.body)}
    low, high = loop.args

    def is_small(fetch: Expr) -> bool:
        size = math.prod(axis.size for axis in axes_of(fetch)) * DTYPES[fetch.dtype].size
        return size < 4 * kernel.threads or kernel.stages == 1

    def at(fetch: Expr, step: Expr) -> Expr:
        offset, mask = (replace(arg, {counter: step}) for arg in fetch.args)
        return node("fetch", fetch.dtype, (offset, mask & (step < high)), fetch.attr)

    found = walk(expressions(loop.body), lambda one: one.op != "fetch")
    fetches = [one for one in found if one.op == "fetch" and counter in one.free and one.free.isdisjoint(inner)]
    before, head, current = [], [], {}
    for fetch in filter(is_small, fetches):
        name, axes = fetch.attr.name, axes_of(fetch)
        ahead = node("var", fetch.dtype, (), Var(f"next_{name}", axes, mutable=True))
        current[fetch] = node("var", fetch.dtype, (), Var(name, axes))
        if axes and fetch.dtype in HALVES and kernel.options.get("widen"):
            wide = node("var", "f32", (), Var(f"ready_{name}", axes, mutable=True))
            now = node("var", "f32", (), Var(name, axes))
            current[fetch] = convert(now, fetch.dtype)
            current[convert(fetch, "f32")] = now
            before.append(Instruction("let", wide, (convert(at(fetch, low), "f32"),)))
            before.append(Instruction("let", ahead, (at(fetch, low + 1),)))
            head.append(Instruction("let", now, (wide,)))
            head.append(Instruction("set", wide, (convert(ahead, "f32"),)))
            head.append(Instruction("set", ahead, (at(fetch, counter + 2),)))
            if hint:
                head.append(
                    Instruction("hint", None, at(fetch, minimum(counter + hint, high - 1)).args[:1], fetch.attr)
                )
            continue
        before.append(Instruction("let", ahead, (at(fetch, low),)))
        head.append(Instruction("let", current[fetch], (ahead,)))
        head.append(Instruction("set", ahead, (at(fetch, counter + loop.attr.step),)))
        if hint:
            head.append(Instruction("hint", None, at(fetch, minimum(counter + hint, high - 1)).args[:1], fetch.attr))
    inside = substitute(dataclasses.replace(kernel, body=loop.body), current)
    rotated = dataclasses.replace(loop, body=(*head, *inside.body))
    body = (*kernel.body[:place], *before, rotated, *kernel.body[place + 1 :])
    return dataclasses.replace(kernel, body=body, labels=kernel.labels | inside.labels)
