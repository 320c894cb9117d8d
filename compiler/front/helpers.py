"""Checks the helpers and constants of a file, used or not."""

import ast
from collections.abc import Sequence

from deg.compiler.front.functions import BINARY
from deg.compiler.front.source import mend_for, suggest
from deg.compiler.front.translate import Translator, without_docstring
from deg.compiler.front.values import Helper, Scope, builtin_scope
from deg.compiler.ir.expr import const

_ALLOWED = (
    *BINARY, ast.BinOp, ast.UnaryOp, ast.USub, ast.UAdd, ast.Invert, ast.Not, ast.BoolOp, ast.And, ast.Or,
    ast.Compare, ast.IfExp,
    ast.Name, ast.Load, ast.Store, ast.Constant, ast.Subscript, ast.Tuple, ast.List, ast.Slice, ast.Call, ast.keyword,
    ast.GeneratorExp, ast.comprehension, ast.Dict, ast.DictComp, ast.Assign, ast.Return,
)  # fmt: skip


def define_shared(translator: Translator, lines: Sequence[ast.stmt]) -> Scope:
    """The scope that every kernel of a file starts from."""
    scope = builtin_scope()
    functions = [line for line in lines if isinstance(line, ast.FunctionDef)]
    scope.update({function.name: Helper(function, scope) for function in functions})
    constants = {translator.source.quote(line.targets[0]): line.value for line in lines if isinstance(line, ast.Assign)}
    announced = scope.new_child(dict.fromkeys(constants, const(0)))  # a helper may use a constant from further down
    for function in functions:
        helper_of(translator, function, announced)
    for name, value in constants.items():
        scope[name] = translator.value(value, scope)
    return scope


def helper_of(translator: Translator, function: ast.FunctionDef, scope: Scope) -> Helper:
    """Checks what can be checked of a helper without its arguments."""
    fail, arguments = translator.fail, function.args
    if any(argument.annotation for argument in (*arguments.args, *arguments.kwonlyargs)):
        raise fail(function, "a helper's parameters have no types", "If this is a kernel, put `@kernel` above it.")
    names = [argument.arg for argument in arguments.args]
    unusual = arguments.posonlyargs or arguments.kwonlyargs or arguments.vararg or arguments.kwarg
    if unusual or function.decorator_list or function.returns or len(set(names)) < len(names):
        raise fail(function, "a helper takes plain, distinct parameters", "Write `def f(a, b): return ...`.")
    body = without_docstring(function.body)
    for line in body or [function]:
        match line:
            case ast.Assign([ast.Name()]) if line is not body[-1]:
                continue
            case ast.Return(ast.expr()) if line is body[-1]:
                continue
        mend = "Write `return a if c else b`." if isinstance(line, ast.If) else "Write `def f(a, b): return ...`."
        raise fail(line, "a helper is constants and then one `return`", mend)
    parents = [one for root in (*body, *arguments.defaults) for one in ast.walk(root)]
    parts = [(parent, child) for parent in parents for child in ast.iter_child_nodes(parent)]
    parts += [(function, default) for default in arguments.defaults]
    local = {*names, *(one.id for _, one in parts if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store))}
    for parent, child in parts:
        literal = getattr(child, "value", 0) if isinstance(child, ast.Constant) else 0
        if not isinstance(child, _ALLOWED) or not isinstance(literal, int | float):
            where = next(one for one in (child, parent, function) if hasattr(one, "lineno"))
            raise fail(where, "this kind of expression is not in the language", mend_for(where))
        if isinstance(child, ast.Name) and child.id not in local and child.id not in scope:
            raise fail(child, f"`{child.id}` is not defined", suggest(child.id, [*local, *scope], "Pass it in."))
    return Helper(function, scope)
