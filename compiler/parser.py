"""The front end's entry: from files to checked kernels."""

import ast
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from deg.compiler import host, ir
from deg.compiler.cases import read_case, scalar_values
from deg.compiler.dtypes import TENSOR_TYPES
from deg.compiler.elaborate import elaborate
from deg.compiler.errors import SpecError
from deg.compiler.expr import const, deep_recursion, walk
from deg.compiler.helpers import define_shared, helper_of
from deg.compiler.signature import read_signature
from deg.compiler.source import Source, suggest
from deg.compiler.spec import Case, Spec
from deg.compiler.translate import Translator, without_docstring


def load_specs(paths: Iterable[Path]) -> dict[str, Spec]:
    """The kernels in these files, and in the `.deg` files of these folders."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = sorted(one for one in path.glob("*.deg") if not one.name.startswith(".")) if path.is_dir() else [path]
        if not found:
            raise SpecError(f"{path}: this folder holds no .deg file")
        files |= {one.resolve(): one for one in found}
    specs: dict[str, Spec] = {}
    for file in files.values():
        for name, spec in parse(Source.read(file)).items():
            if name in specs:
                what = f"`{name}` is also a kernel of {specs[name].source.path}"
                raise spec.source.error(spec.syntax, what, "Rename one of them.")
            specs[name] = spec
    return specs


def parse(source: Source) -> dict[str, Spec]:
    lines = without_docstring(source.parse().body)
    kernels, shared, names = [], [], set()
    for line in lines:
        match line:
            case ast.FunctionDef(name, decorator_list=[_, *_]):
                kernels.append(line)
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                shared.append(line)
            case _:
                raise source.error(line, "a spec file holds kernels, helpers and constants only", "Remove this.")
        if name in names:
            raise source.error(line, f"`{name}` is defined twice", "Rename one of them.")
        names.add(name)
    with deep_recursion():
        _check_helpers(Translator(source), shared)
        if not kernels:
            raise source.error_at(1, 0, 1, "the file holds no kernel", "Put `@kernel` above a `def`.")
        return {function.name: _kernel(source, function, tuple(shared)) for function in kernels}


def _check_helpers(translator: Translator, shared: list[ast.stmt]) -> None:
    functions = [line for line in shared if isinstance(line, ast.FunctionDef)]
    scope = define_shared(translator, functions)
    scope.update({ast.unparse(line.targets[0]): const(0) for line in shared if isinstance(line, ast.Assign)})
    for function in functions:
        helper_of(translator, function, scope)


def _kernel(source: Source, function: ast.FunctionDef, shared: tuple[ast.stmt, ...]) -> Spec:
    decorators: dict[str, list[ast.expr]] = {"kernel": [], "case": []}
    for decorator in function.decorator_list:
        name = source.quote(decorator.func if isinstance(decorator, ast.Call) else decorator)
        if name not in decorators:
            raise source.error(decorator, f"`@{name}` is not known", suggest(name, decorators, "Use `@kernel`."))
        decorators[name].append(decorator)
    if len(decorators["kernel"]) != 1:
        raise source.error(function, "a kernel has one `@kernel` above it", "Write `@kernel`, then any `@case`s.")
    spec = read_signature(source, function, decorators["kernel"][0], shared)
    for parameter in spec.parameters.values():
        chosen = spec.parameters.get(parameter.type)
        if parameter.is_tensor and chosen and chosen.optional and chosen.default_text not in TENSOR_TYPES:
            raise source.error(chosen.syntax, f"a tensor cannot be {chosen.default_text}", "Choose another default.")
    cases = [(decorator, case) for decorator in decorators["case"] for case in read_case(spec, decorator)]
    spec = dataclasses.replace(spec, cases=tuple(case for _, case in cases))
    program = elaborate(spec, ir.Variant())
    for decorator, case in cases:
        _check_asserts(spec, program, decorator, case)
    return dataclasses.replace(spec, alignable=_alignable(spec, program))


def _check_asserts(spec: Spec, program: ir.Program, decorator: ast.expr, case: Case) -> None:
    values = scalar_values(spec, case.sizes | case.scalars)
    for condition, text in program.asserts:
        # A constant here comes from comparing types, which this program has at their defaults.
        if condition.op != "const" and not host.evaluate(condition, values):
            raise spec.source.error(decorator, f"this case breaks `assert {text}`", "Change its sizes.")


def _alignable(spec: Spec, program: ir.Program) -> frozenset[str]:
    """Alignment can change the order in which Triton sums, so it is not used where a sequence may be growing."""
    nodes = list(walk(part for store in ir.stores_in(program.body) for part in store.expressions))
    partial = any(one.op == "segment" or (one.op == "reduce" and one.args[0].free | one.args[1].free) for one in nodes)
    if partial or any(isinstance(statement, ir.Loop) for statement in program.body):
        return frozenset()
    last = [tensor.shape[-1] for tensor in program.tensors.values()]
    return frozenset(host.name_of(extent) for extent in last if extent.op == "size") & frozenset(spec.dynamic)
