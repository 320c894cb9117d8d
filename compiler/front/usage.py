"""What statements use: the names in their syntax, and the tensors in their index IR."""

import ast
import dataclasses
from collections.abc import Container, Sequence

from deg.compiler.dtypes import FLOATS, RESERVED_TYPES
from deg.compiler.front.values import Builtin, Helper, Indexed, Large, Scope, Type
from deg.compiler.ir.expr import Expr, const, node
from deg.compiler.ir.program import Loop, Statement, Store, Tensor, expressions_of, loads_in, stores_in


def assigned(lines: list[ast.stmt], names: Container[str] | None) -> list[ast.Subscript]:
    """The subscripted targets among these statements: all of them, or those with these names."""
    return [
        found
        for line in lines
        for found in ast.walk(line)
        if isinstance(found, ast.Subscript) and isinstance(found.ctx, ast.Store)
        if isinstance(found.value, ast.Name) and (names is None or found.value.id in names)
    ]


def is_spare(name: str, scope: Scope) -> bool:
    """Whether a name means only a function or an unreserved type, and so may become a dimension or an index."""
    builtin = isinstance(scope.get(name), Builtin | Type) and not any(name in names for names in scope.maps[:-1])
    return builtin and name not in RESERVED_TYPES


def new_names(syntax: ast.AST, scope: Scope) -> dict[str, ast.Name]:
    """The indices that a store's subscripts introduce, from the left."""
    match syntax:
        case ast.Name(name):
            known = isinstance(scope.get(name), Expr | Large | Type) and not is_spare(name, scope)
            return {} if known else {name: syntax}
        case ast.Subscript(_, inside):
            children: list[ast.AST] = [inside]
        case ast.Call(callee, arguments, keywords):
            children = [*arguments, *(keyword.value for keyword in keywords)]
            function = scope.get(getattr(callee, "id", ""))
            children = children[function == Builtin("bitcast") :]
            if isinstance(function, Helper) or function == Builtin("len"):  # these take tensors and helpers too
                children = [
                    one for one in children if not isinstance(scope.get(getattr(one, "id", "")), Indexed | Helper)
                ]
        case _:
            children = list(ast.iter_child_nodes(syntax))
    found = {name: where for child in children for name, where in new_names(child, scope).items()}
    for clause in getattr(syntax, "generators", []):
        found.pop(getattr(clause.target, "id", ""), None)
    return found


def row_names(loop: ast.For, scope: Scope) -> dict[str, ast.Name]:
    """The indices that a loop's ends introduce. A name that is in no subscript is more likely a misspelt dimension."""
    subscripts = [one.slice for one in ast.walk(loop) if isinstance(one, ast.Subscript)]
    used = {one.id for inside in subscripts for one in ast.walk(inside) if isinstance(one, ast.Name)}
    used.discard(getattr(loop.target, "id", ""))
    found = new_names(loop.iter, scope)
    return {name: where for name, where in found.items() if name in used and not isinstance(scope.get(name), Indexed)}


def needed(body: Sequence[Statement], dropped: set[Tensor]) -> tuple[Statement, ...]:
    """The statements on which some wanted output depends."""
    writers: dict[Tensor, list[Store]] = {}
    for store in stores_in(body):
        writers.setdefault(store.tensor, []).append(store)
    live = {tensor for tensor in writers if tensor.is_argument and tensor not in dropped}
    pending = expressions_of(store for tensor in live for store in writers[tensor])
    seen: set[Expr] = set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.args
            if value.op == "load" and value.attr not in live:
                live.add(value.attr)
                pending += expressions_of(writers.get(value.attr, []))

    def keep(statements: Sequence[Statement]) -> tuple[Statement, ...]:
        kept: list[Statement] = []
        for one in statements:
            if isinstance(one, Loop):
                kept += [dataclasses.replace(one, body=inner)] if (inner := keep(one.body)) else []
            elif one.tensor in live and one.guard is not const(False):
                kept.append(one)
        return tuple(kept)

    return keep(body)


def without_idle_copies(body: Sequence[Statement]) -> list[Statement]:
    """Drops each copy of a tensor onto itself, unless it could undo an earlier store."""
    kept: list[Statement] = []
    written: set[Tensor] = set()
    for one in body:
        if (
            isinstance(one, Loop)
            or one.tensor in written
            or one.value is not node("load", one.tensor.dtype, one.subscripts, one.tensor)
        ):
            kept.append(one)
            written.update(store.tensor for store in stores_in([one]))
    return kept


def gathered_rows(body: Sequence[Statement], reused: set[str | None]) -> frozenset[Expr]:
    """The loads `x[rows[b], ...]` of these tensors that only stores to row `b` use."""
    own: dict[Expr, bool] = {}
    for store in stores_in(body):
        for load in loads_in(store.expressions):
            row = load.args[0].args[0] if load.args[0].op == "convert" else load.args[0]
            given = row.op == "load" and row.attr.role == "in" and row.attr.fill is None  # no caller vouches for a fill
            if load.attr.name in reused and given and row.dtype not in FLOATS:
                own[load] = own.get(load, True) and row.args[0] is store.subscripts[0]
    return frozenset(load for load, always in own.items() if always)
