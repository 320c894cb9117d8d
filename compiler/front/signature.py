"""Reads a kernel's parameters and its `@kernel` decorator."""

import ast
import dataclasses

from deg.compiler.dtypes import FLOATS, NAMED_TYPES, SCALAR_TYPES, TENSOR_TYPES
from deg.compiler.front.source import Source, suggest
from deg.compiler.front.spec import Parameter, Spec
from deg.compiler.front.translate import Translator, items_of
from deg.compiler.front.usage import is_spare
from deg.compiler.front.values import Scope, Type
from deg.compiler.ir import host
from deg.compiler.ir.algebra import convert
from deg.compiler.ir.expr import Expr, const, node, size
from deg.compiler.ir.facts import LARGEST_SIZE

_FORMS = "Write `x: T[M, K]`, `y: out(T[M, N])`, `q: inout(T[M])`, `eps: f32` or `ACC: dtype = f32`."


def read_signature(source: Source, function: ast.FunctionDef, decorator: ast.expr, shared: Scope) -> Spec:
    return _Signature(source, function, shared).spec(decorator)


class _Signature(Translator):
    def __init__(self, source: Source, function: ast.FunctionDef, shared: Scope) -> None:
        super().__init__(source)
        self.function, self.shared = function, shared
        self.scope = shared.new_child()
        self.dimensions: list[str] = []
        self.type_variables: list[str] = []
        self.annotations: dict[str, ast.expr | None] = {}

    def spec(self, decorator: ast.expr) -> Spec:
        function, arguments = self.function, self.function.args
        if odd := next(
            filter(None, [*arguments.posonlyargs, arguments.vararg, arguments.kwarg, function.returns]), None
        ):
            raise self.fail(odd, "a kernel has named parameters and returns nothing", "Remove this.")
        every = [*arguments.args, *arguments.kwonlyargs]
        for argument in every:
            if argument.arg in self.annotations or argument.arg == "backend":
                raise self.fail(argument, f"the name `{argument.arg}` is taken", "Choose another.")
            self.annotations[argument.arg] = argument.annotation
            if isinstance(argument.annotation, ast.Name) and argument.annotation.id in SCALAR_TYPES:
                self.scope[argument.arg] = node("scalar", argument.annotation.id, (), argument.arg)
        defaults = [*[None] * (len(arguments.args) - len(arguments.defaults)), *arguments.defaults]
        bare = [self.parameter(argument, argument in arguments.kwonlyargs) for argument in every]
        parameters: dict[str, Parameter] = {}
        for parameter, default in zip(bare, [*defaults, *arguments.kw_defaults], strict=True):
            self.check_reuse(parameter, parameters)
            parameters[parameter.name] = self.with_default(parameter, default, parameters) if default else parameter
        if not any(parameter.is_written for parameter in bare):
            raise self.fail(function, f"`{function.name}` has no output", "Add `*, y: out(T[...])`, or an `inout`.")
        batch, dynamic, typical, distinct = self.options(decorator, parameters)
        doc = (ast.get_docstring(function) or "").encode(errors="replace").decode()  # an escape can spell a surrogate
        return Spec(
            function.name, doc, parameters, tuple(self.dimensions),
            tuple(self.type_variables), batch, dynamic, typical, self.source, function, self.shared,
            distinct=dict.fromkeys(distinct, const(LARGEST_SIZE)),
        )  # fmt: skip

    def parameter(self, argument: ast.arg, keyword_only: bool) -> Parameter:
        name = argument.arg
        match argument.annotation:
            case ast.Name(dtype) if dtype in SCALAR_TYPES:
                return Parameter(name, "scalar", dtype, argument, keyword_only)
            case ast.Name("dtype"):
                return Parameter(name, "dtype", name, argument, keyword_only)
            case ast.Subscript() as form:
                return self.tensor(argument, "in", form, keyword_only)
            case ast.Call(ast.Name("inout"), [ast.Subscript() as form], []):
                return self.tensor(argument, "inout", form, keyword_only)
            case ast.Call(ast.Name("out")) if not keyword_only:
                raise self.fail(argument, "outputs come after `*`", f"Write `..., *, {name}: out(...)`.")
            case ast.Call(ast.Name("out"), [ast.Subscript() as form], []):
                return self.tensor(argument, "out", form, keyword_only)
            case ast.Call(ast.Name("out"), [ast.Subscript() as form], [ast.keyword("reuses", ast.Name(reused))]):
                return dataclasses.replace(self.tensor(argument, "out", form, keyword_only), reuses=reused)
            case None:
                raise self.fail(argument, f"`{name}` has no type", _FORMS)
            case ast.Name(word) | ast.Call(ast.Name(word)) if word not in ("out", "inout", *NAMED_TYPES):
                meant = {"float": "f32", "int": "i32"}.get(word)
                kinds = ["out", "inout", "dtype", *SCALAR_TYPES]
                mend = f"Did you mean `{meant}`?" if meant else suggest(word, kinds, _FORMS)
                raise self.fail(argument.annotation, f"`{word}` is not a kind of parameter", mend)
        raise self.fail(argument.annotation, "this is not a kind of parameter", _FORMS)

    def tensor(self, argument: ast.arg, kind: str, form: ast.Subscript, keyword_only: bool) -> Parameter:
        dtype = self.source.quote(form.value)
        chosen = self.annotations.get(dtype)
        if not chosen and isinstance(named := self.shared.get(dtype), Type):
            dtype = named.name
        if dtype not in TENSOR_TYPES and not (isinstance(chosen, ast.Name) and chosen.id == "dtype"):
            if not (dtype.isupper() and dtype.isidentifier()) or dtype in (*self.annotations, *self.dimensions):
                mend = f"Use {', '.join(TENSOR_TYPES)}, or an upper-case name that nothing else has."
                mend = mend if dtype in NAMED_TYPES else suggest(dtype, TENSOR_TYPES, mend)
                raise self.fail(form.value, f"`{dtype}` is not a type of tensor", mend)
            self.type_variables += [dtype] * (dtype not in self.type_variables)
        items = items_of(form)
        texts = tuple(self.source.quote(item) for item in items)
        match items:
            case []:
                raise self.fail(form, "a tensor has at least one axis", "Write `f32[1]`, or a scalar: `x: f32`.")
            case [ast.Starred(ast.Name(name) as first), *rest]:
                if name in self.scope and name not in self.dimensions and not is_spare(name, self.scope):
                    raise self.fail(first, f"`{name}` is not a dimension", "After `*`, put a name of its own.")
                items = [first, *rest]
        shape = tuple(self.dimension(item) for item in items)
        return Parameter(argument.arg, kind, dtype, argument, keyword_only, shape, texts, texts[0].startswith("*"))

    def dimension(self, syntax: ast.expr) -> Expr:
        calls = [part for part in ast.walk(syntax) if isinstance(part, ast.Call)]
        words = [call.func for call in calls]
        words += [first for call in calls if self.source.quote(call.func) == "bitcast" for first in call.args[:1]]
        for part in ast.walk(syntax):
            if isinstance(part, ast.Starred):
                raise self.fail(part, "only the first axis can stand for several", "Write `T[*R, C]`.")
            if isinstance(part, ast.Name) and (
                part.id not in self.scope or (is_spare(part.id, self.scope) and part not in words)
            ):
                if part.id in (*self.annotations, *self.type_variables):
                    what = f"`{part.id}` is a {'parameter' if part.id in self.annotations else 'type'}, not a dimension"
                    raise self.fail(part, what, "Choose another name for one of them.")
                self.dimensions.append(part.id)
                self.scope[part.id] = size(part.id)
        extent = self.integer(syntax, self.scope, "a dimension")
        if extent.high < 0 or not host.is_host(extent):
            raise self.fail(syntax, "this is not a size", "Use names, whole numbers and arithmetic on them.")
        return extent

    def with_default(self, parameter: Parameter, syntax: ast.expr, earlier: dict[str, Parameter]) -> Parameter:
        text, default = self.source.quote(syntax), None
        if parameter.kind == "inout":
            raise self.fail(syntax, "an `inout` cannot be optional", "Remove the default.")
        if parameter.kind == "out" and text != "None":
            raise self.fail(syntax, "the only default of an output is None", "Write `= None` to make it optional.")
        if parameter.kind == "dtype" and text not in NAMED_TYPES:
            raise self.fail(syntax, f"`{text}` is not a type", suggest(text, NAMED_TYPES, "Write `= f32`."))
        if parameter.kind in ("in", "scalar"):
            if text == "None":
                raise self.fail(syntax, "an absent input reads as a constant", "Give the constant, as in `= 0`.")
            floats = parameter.type in FLOATS or parameter.type not in TENSOR_TYPES
            default = self.number(syntax, self.scope, floats)
            later = [leaf for leaf in host.inputs([default]) if leaf.op == "scalar" and leaf.attr not in earlier]
            if later or not host.is_host(default):
                raise self.fail(syntax, "this cannot be a default", "Use numbers, dimensions and earlier scalars.")
            if parameter.type in TENSOR_TYPES and parameter.type not in FLOATS and default.dtype in FLOATS:
                what = f"`{parameter.name}` is {parameter.type}, and this is a float"
                raise self.fail(syntax, what, "Give a whole number.")
            default = convert(default, parameter.type) if parameter.kind == "scalar" else default
        return dataclasses.replace(parameter, optional=True, default=default, default_text=text)

    def check_reuse(self, parameter: Parameter, earlier: dict[str, Parameter]) -> None:
        if parameter.reuses is None:
            return
        inputs = {name: other for name, other in earlier.items() if other.kind == "in"}
        if (reused := inputs.get(parameter.reuses)) is None:
            mend = suggest(parameter.reuses, inputs, "Name an input tensor that comes before it.")
            raise self.fail(parameter.syntax, f"`{parameter.reuses}` is not an input", mend)
        if reused.type != parameter.type or len(reused.shape) != len(parameter.shape):
            what = f"`{parameter.name}` cannot reuse `{reused.name}`"
            raise self.fail(parameter.syntax, what, "Give both the same type and number of axes.")
        if any(other.reuses == reused.name for other in earlier.values()):
            raise self.fail(parameter.syntax, f"two outputs reuse `{reused.name}`", "Keep `reuses` on one of them.")

    def options(
        self, decorator: ast.expr, parameters: dict[str, Parameter]
    ) -> tuple[str | None, tuple[str, ...], dict[str, int], list[str]]:
        batch, dynamic, typical, distinct = None, [], {}, []
        form = "Write `@kernel(batch=B, dynamic=[L], typical={B: 4}, distinct=[slot])`; each part is optional."
        for option in [*decorator.args, *decorator.keywords] if isinstance(decorator, ast.Call) else []:
            match option:
                case ast.keyword("batch", value):
                    batch = self.dimension_name(value)
                case ast.keyword("dynamic", ast.List(items) | ast.Tuple(items)):
                    dynamic = [self.dimension_name(item) for item in items]
                case ast.keyword("typical", ast.Dict(keys, values)):
                    for key, value in zip(keys, values, strict=True):
                        count = value.value if isinstance(value, ast.Constant) else None
                        if key is None or type(count) is not int or not 0 < count <= LARGEST_SIZE:
                            raise self.fail(value, "a typical size is a positive whole number", form)
                        typical[self.dimension_name(key)] = count
                case ast.keyword("distinct", ast.List(items) | ast.Tuple(items)):
                    distinct = [self.index_tensor(item, parameters) for item in items]
                case ast.keyword(str(word)) if word not in ("dynamic", "typical", "distinct"):
                    mend = suggest(word, ["batch", "dynamic", "typical", "distinct"], form)
                    raise self.fail(option, f"`@kernel` has no option `{word}`", mend)
                case _:
                    raise self.fail(option, "`@kernel` does not take this", form)
        return batch, tuple(name for name in dict.fromkeys(dynamic) if name != batch), typical, distinct

    def index_tensor(self, syntax: ast.expr, parameters: dict[str, Parameter]) -> str:
        name = self.source.quote(syntax)
        fitting = [
            one.name for one in parameters.values() if (one.kind, one.type, one.optional) == ("in", "i32", False)
        ]
        if name not in fitting:
            mend = suggest(name, fitting, "Name an `i32` input tensor that has no default.")
            raise self.fail(syntax, f"`{name}` cannot be `distinct`", mend)
        return name

    def dimension_name(self, syntax: ast.expr) -> str:
        name = self.source.quote(syntax)
        if name not in self.dimensions:
            mend = suggest(name, self.dimensions, f"The dimensions are {', '.join(self.dimensions) or 'all fixed'}.")
            raise self.fail(syntax, f"`{name}` is not a dimension of this kernel", mend)
        return name
