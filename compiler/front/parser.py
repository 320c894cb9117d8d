"""The front end's entry: from files to checked kernels."""

import ast
import dataclasses
import os
from collections.abc import Iterable, Mapping
from functools import cache, reduce
from importlib import resources
from pathlib import Path

from deg.compiler.dtypes import TENSOR_TYPES
from deg.compiler.errors import SpecError
from deg.compiler.formats.format import Format
from deg.compiler.front.cases import read_case, scalar_values
from deg.compiler.front.elaborate import elaborate
from deg.compiler.front.formats import is_format, read_format
from deg.compiler.front.helpers import define_shared
from deg.compiler.front.signature import read_signature
from deg.compiler.front.source import Source, suggest, unreadable
from deg.compiler.front.spec import Case, Spec
from deg.compiler.front.translate import Translator, without_docstring
from deg.compiler.front.values import Scope
from deg.compiler.ir import host
from deg.compiler.ir.algebra import maximum
from deg.compiler.ir.expr import Expr, deep_recursion, walk
from deg.compiler.ir.program import Loop, Program, Variant, expressions_of, loads_in, stores_in


def load_specs(paths: Iterable[Path]) -> dict[str, Spec]:
    return {name: one for name, one in load_all(paths).items() if isinstance(one, Spec)}


def load_all(paths: Iterable[Path]) -> dict[str, Spec | Format]:
    """The kernels and formats in these files, and in the `.deg` files of these folders."""
    files: dict[str, Path] = {}
    for path in paths:
        try:
            found = sorted(one for one in path.iterdir() if _is_spec(one)) if path.is_dir() else [path]
            files |= {os.path.realpath(one): one for one in found}
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from None
        if not found:
            raise SpecError(f"{path}: this folder holds no .deg file")
    everything: dict[str, Spec | Format] = {}
    homes: dict[str, str] = {}
    for file in files.values():
        source = Source.read(file)
        for function, one in _definitions(source):
            if one.name in everything:
                kind = "kernel" if isinstance(everything[one.name], Spec) else "format"
                raise source.error(
                    function, f"`{one.name}` is also a {kind} of {homes[one.name]}", "Rename one of them."
                )
            everything[one.name], homes[one.name] = one, source.path
    return everything


@cache
def library_formats() -> dict[str, Format]:
    found = load_all([Path(str(resources.files("deg.specs") / "formats.deg"))])
    return {name: one for name, one in found.items() if isinstance(one, Format)}


def _is_spec(path: Path) -> bool:
    return path.suffix == ".deg" and not path.name.startswith(".")


def parse(source: Source) -> dict[str, Spec]:
    return {one.name: one for _, one in _definitions(source) if isinstance(one, Spec)}


def _definitions(source: Source) -> list[tuple[ast.FunctionDef, Spec | Format]]:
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
        scope = define_shared(Translator(source), shared)
        if not kernels:
            raise source.error_at(1, 0, 1, "the file holds no kernel", "Put `@kernel` above a `def`.")
        formats = {one.name: read_format(source, one, scope) for one in kernels if is_format(source, one)}
        return [(one, formats.get(one.name) or _kernel(source, one, scope, formats)) for one in kernels]


def _kernel(source: Source, function: ast.FunctionDef, shared: Scope, formats: Mapping[str, Format]) -> Spec:
    decorators: dict[str, list[ast.expr]] = {"kernel": [], "case": []}
    for decorator in function.decorator_list:
        name = source.quote(decorator.func if isinstance(decorator, ast.Call) else decorator)
        if name not in decorators:
            mend = suggest(name, [*decorators, "format"], "Use `@kernel`.")
            raise source.error(decorator, f"`@{name}` is not known", mend)
        decorators[name].append(decorator)
    if len(decorators["kernel"]) != 1:
        raise source.error(function, "a kernel has one `@kernel` above it", "Write `@kernel`, then any `@case`s.")
    spec = read_signature(source, function, decorators["kernel"][0], shared)
    for parameter in spec.parameters.values():
        chosen = spec.parameters.get(parameter.type)
        if parameter.is_tensor and chosen and chosen.optional and chosen.default_text not in TENSOR_TYPES:
            raise source.error(chosen.syntax, f"a tensor cannot be {chosen.default_text}", "Choose another default.")
    written = [(one, read_case(spec, one, lambda: {**library_formats(), **formats})) for one in decorators["case"]]
    spec = dataclasses.replace(spec, cases=tuple(cases[0] for _, cases in written))
    program = elaborate(spec, Variant())
    kept = [case for decorator, cases in written for case in _passing(spec, program, decorator, cases)]
    distinct = {name: _longest_axis(name, program) or unknown for name, unknown in spec.distinct.items()}
    return dataclasses.replace(spec, cases=tuple(kept), alignable=_alignable(spec, program), distinct=distinct)


def _longest_axis(name: str, program: Program) -> Expr | None:
    """Of the axes that an index tensor subscripts: those that are written, if there are any."""
    stores = list(stores_in(program.body))
    written = [(store.tensor, store.subscripts) for store in stores]
    read = [(load.attr, load.args) for load in loads_in(expressions_of(stores))]
    for accesses in (written, read):
        axes = [pair for tensor, at in accesses for pair in zip(at, tensor.shape, strict=True)]
        if extents := [extent for at, extent in axes if at.op == "load" and at.attr.name == name]:
            return reduce(maximum, extents)
    return None


def _passing(spec: Spec, program: Program, decorator: ast.expr, cases: list[Case]) -> list[Case]:
    """Those of a decorator's cases that pass the asserts, which may rule out some of the types that it leaves open."""
    comparisons = [one for one in ast.walk(spec.syntax) if isinstance(one, ast.Compare)] if program.asserts else []
    typed = any(getattr(part, "id", "") in cases[0].types for one in comparisons for part in ast.iter_child_nodes(one))
    broken = {}
    for case in cases:
        asserts = (elaborate(spec, Variant(types=tuple(case.types.items()))) if typed else program).asserts
        values = scalar_values(spec, case.sizes | case.scalars)
        broken[case] = [text for condition, text in asserts if not host.evaluate(condition, values)]
    if all(broken.values()):
        raise spec.source.error(decorator, f"this case breaks `assert {broken[cases[0]][0]}`", "Change its values.")
    return [case for case in cases if not broken[case]]


def _alignable(spec: Spec, program: Program) -> frozenset[str]:
    """Alignment can change the order in which Triton sums, so it is not used where a sequence may be growing."""
    nodes = list(walk(expressions_of(stores_in(program.body))))
    partial = any(one.op == "segment" or (one.op == "reduce" and one.args[0].free | one.args[1].free) for one in nodes)
    if partial or any(isinstance(statement, Loop) for statement in program.body):
        return frozenset()
    last = [tensor.shape[-1] for tensor in program.tensors.values()]
    return frozenset(host.name_of(extent) for extent in last if extent.op == "size") & frozenset(spec.dynamic)
