"""Reads a `@format`, and declares the inputs that are packed in one."""

import ast
import copy
import hashlib
from collections.abc import Sequence
from functools import partial

from deg.compiler.dtypes import DTYPES, TENSOR_TYPES
from deg.compiler.formats.codes import overrun
from deg.compiler.formats.format import PLACE, Field, Format
from deg.compiler.formats.packing import Packing
from deg.compiler.front.functions import real
from deg.compiler.front.helpers import helper_of
from deg.compiler.front.source import Source, suggest
from deg.compiler.front.spec import Parameter
from deg.compiler.front.translate import Translator
from deg.compiler.front.values import Indexed, Large, Scope, Value
from deg.compiler.ir.algebra import convert, widen
from deg.compiler.ir.expr import Expr, const, node, static
from deg.compiler.ir.program import Tensor, Variant

MOST = 4096
"""Of a block's values, and of its bytes."""

_FORM = "Write `@format(values=32)` above `def name(d: f16, qs: u8[16], i):`."
_TYPES = [name for name in TENSOR_TYPES if not DTYPES[name].packed_in and name != "bool"]


def is_format(source: Source, function: ast.FunctionDef) -> bool:
    return any(source.quote(getattr(one, "func", one)) == "format" for one in function.decorator_list)


def read_format(source: Source, function: ast.FunctionDef, shared: Scope) -> Format:
    translator, fail = Translator(source), source.error
    match function.decorator_list:
        case [ast.Call(_, [], [ast.keyword("values", count)])]:
            values = _count(translator, count, shared, "values")
        case _:
            raise fail(function.decorator_list[0], "a format says how many values a block holds, and no more", _FORM)
    arguments = function.args.args
    if len(arguments) < 2 or arguments[-1].annotation or function.args.defaults:
        raise fail(function, "a format's parameters are its fields, and last the value's place, with no type", _FORM)
    fields: list[Field] = []
    local: dict[str, Value] = {arguments[-1].arg: PLACE}
    end = 0
    for argument in arguments[:-1]:
        if argument.arg in local:
            raise fail(argument, f"`{argument.arg}` names two of this format's parameters", "Rename one of them.")
        fields.append(field := _field(translator, argument, shared, end))
        if (end := end + field.size * field.count) > MOST:
            what = f"a block takes {end:,} bytes with `{field.name}`, and the limit is {MOST:,}"
            raise fail(argument, what, "Use smaller blocks.")
        is_array = isinstance(argument.annotation, ast.Subscript)
        read = partial(_read, field)
        local[field.name] = Indexed((const(field.count),), read) if is_array else read([const(0)])

    plain = copy.deepcopy(function)  # as a helper, whose checks it gets
    plain.decorator_list = []
    for argument in plain.args.args:
        argument.annotation = None
    result = translator.body_of(helper_of(translator, plain, shared), {**local}, {})
    if not isinstance(result, Expr | Large):
        raise fail(function.body[-1], "a format gives one number", "Return the value at the block's place.")
    body = convert(real(translator.settle(result, floats=True)), "f32")
    fingerprint = hashlib.sha256("\n".join([function.name, *source.lines]).encode()).hexdigest()
    made = Format(function.name, values, tuple(fields), body, ast.get_docstring(function) or "", fingerprint)
    if body.heavy:
        raise fail(function.body[-1], "a format's body cannot hold a reduction", "Write its terms out.")
    if found := overrun(made):
        field, place, subscript = found[0].attr, *found[1:]
        what = f"`{field.name}` has {field.count} elements, and value {place} of {values} reads element {subscript}"
        raise fail(arguments[fields.index(field)], what, "Change the field's length, its subscript, or `values`.")
    return made


def _read(field: Field, at: Sequence[Expr]) -> Expr:
    return widen(node("field", field.dtype, tuple(at), field))


def _field(translator: Translator, argument: ast.arg, shared: Scope, offset: int) -> Field:
    match argument.annotation:
        case ast.Name(dtype) | ast.Subscript(ast.Name(dtype)) as form:
            if dtype not in _TYPES:
                mend = suggest(dtype, _TYPES, f"Use {', '.join(_TYPES)}.")
                raise translator.fail(form, f"`{dtype}` is not a type of field", mend)
            count = _count(translator, form.slice, shared, "elements") if isinstance(form, ast.Subscript) else 1
            return Field(argument.arg, dtype, count, offset)
    raise translator.fail(argument, f"the field `{argument.arg}` needs a type", "Write `d: f16` or `qs: u8[16]`.")


def _count(translator: Translator, syntax: ast.expr, shared: Scope, what: str) -> int:
    count = None if isinstance(syntax, ast.Tuple) else static(translator.number(syntax, shared))
    if type(count) is not int or not 0 < count <= MOST:
        raise translator.fail(syntax, f"this is not a count of {what}", f"Give one whole number from 1 to {MOST:,}.")
    return count


def declare(
    parameter: Parameter, dtype: str, extents: tuple[Expr, ...], packing: Packing, variant: Variant
) -> tuple[Tensor, Indexed]:
    """A packed input's stored rows, and what the spec's name for it stands for."""
    name, width, (stored_type, length) = parameter.name, max(packing.width, 1), packing.stored
    flat = parameter.leading and len(extents) == 1  # then its one axis runs through all the rows
    shape = (extents[0] // width, const(packing.width)) if flat else extents
    stored = Tensor(name, stored_type, (*shape[:-1], const(length)), "in", name in variant.strided, packing=packing)
    values = Tensor(name, dtype, shape, "in", stored=stored)
    return stored, Indexed(extents, (lambda at: values.read([at[0] // width, at[0] % width])) if flat else values.read)
