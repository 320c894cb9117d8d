"""Lets the host choose among programs by the call's scalars, so that each is compiled without the others' work."""

import dataclasses
from collections.abc import Sequence

from deg.compiler.dtypes import FLOATS
from deg.compiler.ir import host
from deg.compiler.ir.algebra import Rewriter, all_of, conjuncts
from deg.compiler.ir.expr import Expr, const, walk
from deg.compiler.ir.program import Program, Statement, Store, map_body

_MOST_BRANCHES = 4  # each has its own copy of the rest of the kernel


def split_on_scalars(program: Program) -> list[tuple[Expr, Program]]:
    """Programs of which the first whose test holds is to run. The last test always does."""
    unlikely = [test for test in program.unlikely if not any(one.op == "size" for one in host.inputs([test]))]
    if not unlikely:
        return _split_on_ifs(program)
    body = map_body(program.body, Rewriter.replacing(dict.fromkeys(unlikely, const(False))))
    usual = all_of(~test for test in unlikely)
    choices = _split_on_ifs(dataclasses.replace(program, body=body))
    return [*((usual & test, one) for test, one in choices), (const(True), program)]


def _split_on_ifs(program: Program) -> list[tuple[Expr, Program]]:
    """For an `if` whose sides each hold a reduction. Joined in one pass, both would be computed."""
    choices: list[tuple[Expr, Program]] = []
    while len(choices) < _MOST_BRANCHES - 1 and (test := _deciding_test(program.body)):
        choices.append((test, _given(program, test)))
        program = _given(program, ~test)
    return [*choices, (const(True), program)]


def _deciding_test(body: Sequence[Statement]) -> Expr | None:
    heavy = [one for one in body if isinstance(one, Store) and one.value.heavy]
    tests = dict.fromkeys(test for store in heavy for test in conjuncts(store.guard))
    return next((test for test in tests if ~test in tests and _is_on_scalars(test)), None)


def _is_on_scalars(test: Expr) -> bool:
    """A run-time size must not choose the order of a sum, and the host rounds floats otherwise than a device."""
    return host.is_host(test) and not any(one.op == "size" or one.dtype in FLOATS for one in walk([test]))


def _given(program: Program, test: Expr) -> Program:
    body: list[Statement] = []
    for one in program.body:
        if not isinstance(one, Store):
            body.append(one)
        elif ~test not in (parts := conjuncts(one.guard)):
            body.append(dataclasses.replace(one, guard=all_of(part for part in parts if part is not test)))
    return dataclasses.replace(program, body=tuple(body))
