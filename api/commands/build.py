"""Compiles variants, in worker processes, into manifest entries that still hold their code."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from deg.backends import code
from deg.backends.build import manifest
from deg.backends.build.manifest import Json
from deg.backends.build.profiles import Profile
from deg.backends.compiled import Descriptor
from deg.backends.shader import glslang
from deg.commands import common, page
from deg.commands.explain import explanation
from deg.commands.variants import label
from deg.commands.workers import follow_parent
from deg.compiler.errors import ArgumentError, Error, UnsupportedError
from deg.compiler.formats.packing import Packing
from deg.compiler.front.cases import ragged
from deg.compiler.front.elaborate import elaborate
from deg.compiler.front.spec import Spec
from deg.compiler.ir import host
from deg.compiler.ir.expr import deep_recursion, static
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.program import Program, Variant
from deg.compiler.ir.tile import Kernel

Result = TypeVar("Result")

SUBGROUPS = (0, 4, 32)
"""Unless its device is known, a shader is written for devices with no subgroups, and with at least these sizes."""


@dataclass(frozen=True)
class Task:
    paths: tuple[Path, ...]
    kernel: str
    variant: Variant
    backend: str
    profile: Profile


@dataclass(frozen=True)
class Built:
    entry: Json
    page_cases: Sequence[Json] = ()
    packings: Sequence[Packing] = ()


@dataclass(frozen=True)
class Refused:
    """A variant that cannot exist, or that the backend cannot run."""

    reason: str


def run_all(work: Callable[[Task], Result], tasks: Sequence[Task], jobs: int) -> Iterator[Result]:
    """The results, in order."""
    if jobs == 1 or len(tasks) < 6:
        yield from map(work, tasks)
        return
    # Workers that are forked after a small task start with its imports and compiled templates.
    work(min(tasks, key=lambda task: len(common.specs_in(task.paths)[task.kernel].text)))
    pool = ProcessPoolExecutor(min(jobs, len(tasks)), initializer=follow_parent)
    try:
        yield from pool.map(work, tasks)
    except BrokenExecutor:
        raise Error("a worker process died, perhaps for want of memory; try `--jobs 1`") from None
    finally:
        pool.shutdown(cancel_futures=True)


def build(task: Task) -> Built | Refused:
    spec = common.specs_in(task.paths)[task.kernel]
    try:
        plan = _plan(spec, task)
        entry = entry_for(plan, task.backend, task.profile)
    except (ArgumentError, UnsupportedError) as refusal:
        return Refused(str(refusal))
    cases = page.cases_for(spec, plan.program) if task.backend == "wgsl" else ()
    return Built(entry, cases, [packing for _, packing in task.variant.packed])


def explain(task: Task, with_ir: bool) -> str:
    spec = common.specs_in(task.paths)[task.kernel]
    where = f"{task.backend} on {task.profile.name or 'any device'}"
    try:
        return explanation(spec, _plan(spec, task), where, with_ir)
    except (ArgumentError, UnsupportedError) as refusal:
        return f"{spec.name} {label(task.variant)} cannot run for {where}: {refusal}"


def _plan(spec: Spec, task: Task) -> Plan:
    if problem := "; ".join(filter(None, (ragged(*one) for one in task.variant.packed))):
        raise ArgumentError(problem)
    program = elaborate(spec, task.variant)
    _ensure_possible(program)
    return code.plan_for(program, task.profile.target)


def entry_for(plan: Plan, backend: str, profile: Profile) -> Json:
    def descriptor(one: Descriptor) -> Json:
        shape = (plan.scratch | plan.program.tensors)[one.buffer].shape
        return {"buffer": one.buffer, "shape": [*map(host.tree, shape)], "block": list(one.block)}

    def triton(kernel: Kernel) -> Json:
        function = code.triton_for(kernel, plan)
        buffers = [name for name, _ in function.buffers]
        launch: Json = {"buffers": buffers, "parameters": function.parameters, "options": function.options}
        launch |= {"descriptors": [*map(descriptor, function.descriptors)]} if function.descriptors else {}
        return {"function": function.name, "source": function.source, **launch}

    def shader(kernel: Kernel) -> Json:
        forms: dict[str, int] = {}
        for subgroup in [plan.target.subgroup] if profile.name and backend != "wgsl" else SUBGROUPS:
            made = code.shader_for(kernel, plan, dataclasses.replace(plan.target, subgroup=subgroup))
            if made.source in forms:  # it gains nothing from subgroups, or from larger ones
                break
            forms[made.source] = subgroup
        encode = (lambda text: _spirv(text, kernel.name, profile)) if backend == "spirv" else str.encode
        return {
            **({"exactSubgroup": made.subgroup} if made.subgroup else {}),
            **({"iterations": host.tree(kernel.iterations)} if backend != "wgsl" else {}),
            "parameters": made.parameters,
            "bindings": [dataclasses.asdict(binding) for binding in made.bindings],
            "forms": [{"subgroup": subgroup, "source": encode(source)} for source, subgroup in forms.items()],
        }

    variant = plan.program.variant
    words = [*(f"{name}{size}" for name, size in variant.sizes), *(dtype for _, dtype in variant.types)]
    tag = "_".join([*words, *(packing.format.name for _, packing in variant.packed)])
    with deep_recursion():
        entry = manifest.variant_entry(plan, triton if backend == "triton" else shader)
    return {"label": label(variant), "tag": tag, **entry}


def _spirv(source: str, name: str, profile: Profile) -> bytes:
    for extension, knows in (("cooperative_matrix", glslang.knows_matrices), ("bfloat16", glslang.knows_bfloat16)):
        if f"_{extension} : require" in source and not knows():
            raise Error(
                f"{glslang.executable()} is too old for the matrix units of {profile.name}. Put release 16 or later on "
                "the PATH, from the Vulkan SDK or with `conda install -c conda-forge glslang`."
            )
    return glslang.compile_glsl(source, name)


def _ensure_possible(program: Program) -> None:
    for condition, text in program.asserts:
        if not host.inputs([condition]) and not host.evaluate(condition, {}):
            raise ArgumentError(f"it breaks `assert {text}`")
    for name, tensor in program.tensors.items():
        if any((static(extent) or 0) < 0 for extent in tensor.shape):
            raise ArgumentError(f"`{name}` would have a negative dimension")
