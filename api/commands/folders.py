"""The files of each backend's folder, from the variants that were built."""

import dataclasses
import hashlib
import json
import shlex
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from deg.backends import code
from deg.backends.build import c_host, declarations, launcher, manifest, profiles
from deg.backends.build.manifest import Json
from deg.backends.build.packings import formats_entry
from deg.backends.build.profiles import PORTABLE, Profile
from deg.backends.listing import identifier, template
from deg.backends.shader import glslang
from deg.backends.shader.layouts import probe_source
from deg.commands.build import Built, entry_for
from deg.compiler.front.spec import Spec
from deg.runtime.strided_copy import copy_program

MANIFEST = "manifest.json"

_SUFFIXES = {"wgsl": "wgsl", "glsl": "comp.glsl", "spirv": "spv"}
_COPY_TYPES = {4: "i32", 2: "f16", 1: "u8"}  # a copy keeps its bits, so one type a width serves all
_COPY_RANK = 4

Kernels = Mapping[Spec, Sequence[Built]]


def files_for(backend: str, profile: Profile, kernels: Kernels, command: str) -> dict[str, bytes]:
    """`command` repeats the build, less its choice of variants. The manifest comes last, to be put in place last."""
    entries = {
        spec.name: manifest.kernel_entry(spec, [one.entry for one in built], backend) for spec, built in kernels.items()
    }
    document: Json = {"version": manifest.VERSION, "backend": backend, "command": command, "kernels": entries}
    if profile.name:
        document |= {"version": manifest.TARGETED_VERSION, "target": profiles.entry(profile)}
    document["formats"] = formats_entry(
        packing for some in kernels.values() for one in some for packing in one.packings
    )
    variants = [variant for entry in entries.values() for variant in entry["variants"]]
    if backend == "triton":
        files = _triton_modules(kernels, entries, document["formats"], profile, command)
    else:
        document["bindingBytes"] = profile.target.binding_bytes
        if backend == "wgsl":
            document["copy"] = {"rank": _COPY_RANK, "variants": _copies()}
            variants += document["copy"]["variants"].values()
        files = _shader_files(variants, _SUFFIXES[backend])
        if profile.name and backend != "wgsl":
            document["target"]["layouts"] = _add_probes(files, backend, profile)
    if backend == "wgsl":
        files |= _module(kernels, list(files)) | _page(kernels)
    if backend == "spirv":
        sources = {file.name: file.read_text("utf-8") for file in (resources.files("deg.runtime") / "c").iterdir()}
        files |= c_host.render(kernels, document, files, profile, sources)
    for variant in variants:
        del variant["tag"]
    return files | {MANIFEST: _json(document)}


def _json(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def _copies() -> dict[int, Json]:
    programs = {width: copy_program(dtype, _COPY_RANK) for width, dtype in _COPY_TYPES.items()}
    portable = PORTABLE["wgsl"]
    return {width: entry_for(code.plan_for(one, portable.target), "wgsl", portable) for width, one in programs.items()}


def _shader_files(variants: Sequence[Json], suffix: str) -> dict[str, bytes]:
    """Moves each source from its entry to a file. A name holds a digest, so no cache ever serves an old shader."""
    names: dict[bytes, str] = {}
    for variant in variants:
        for dispatch in manifest.dispatches_in(variant["steps"]):
            for form in dispatch["forms"]:
                source = form.pop("source")
                parts = [identifier(dispatch["kernel"]), variant["tag"] and identifier(variant["tag"])]
                parts += [
                    f"subgroup{form['subgroup']}" * bool(form["subgroup"]),
                    hashlib.sha256(source).hexdigest()[:8],
                ]
                form["file"] = names.setdefault(source, f"kernels/{'.'.join(filter(None, parts))}.{suffix}")
    return {name: source for source, name in names.items()}


def _add_probes(files: dict[str, bytes], backend: str, profile: Profile) -> list[Json]:
    """Gives the layouts of matrices that these shaders may rely on, each with the file of a shader that shows it."""
    used = {"bf16" if b"bfloat16" in one else "f16" for one in files.values() if b"cooperative_matrix" in one}
    layouts = []
    for one in (one for one in profile.target.fragments if one.shape.dtype in used):
        name = "layout_probe.{}_{}x{}x{}".format(*dataclasses.astuple(one.shape))
        source, file = probe_source(one.shape, profile.target.subgroup), f"kernels/{name}.{_SUFFIXES[backend]}"
        files[file] = glslang.compile_glsl(source, name) if backend == "spirv" else source.encode()
        layouts.append(dataclasses.asdict(one) | {"probe": file})
    return layouts


def _triton_modules(kernels: Kernels, entries: Json, formats: Json, profile: Profile, command: str) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for spec in kernels:
        entry, stem = entries[spec.name], launcher.module_name(spec)
        while f"{stem}.py".lower() in map(str.lower, files):  # some file systems ignore case
            stem += "_"
        entry |= {"module": f"{stem}.py", "function": launcher.function_name(spec)}
        rebuild = f"{command} --add -k {shlex.quote(spec.name)}"
        files[entry["module"]] = launcher.render(spec, entry, formats, profile, rebuild).encode()
    return files


def _module(kernels: Kernels, shaders: Sequence[str]) -> dict[str, bytes]:
    entries = {spec: [one.entry for one in built] for spec, built in kernels.items()}
    return _shipped("module") | {
        "deg.js": template("build/deg.js.jinja").render(shaders=shaders).encode(),
        "deg.d.ts": declarations.render(entries).encode(),
        "package.json": template("build/package.json.jinja").render().encode(),
    }


def _page(kernels: Kernels) -> dict[str, bytes]:
    files = _shipped("page")
    files["index.html"] = files.pop("page/index.html")
    for place, (spec, built) in enumerate(kernels.items()):
        cases = {case["label"]: case for one in built for case in one.page_cases}
        files[f"page/kernel{place}.json"] = _json({"name": spec.name, "spec": spec.text, "cases": [*cases.values()]})
    return files


def _shipped(folder: str) -> dict[str, bytes]:
    found = (resources.files("deg.runtime") / "browser" / folder).iterdir()
    return {
        f"{folder}/{file.name}": file.read_bytes()
        for file in found
        if file.name.endswith((".js", ".ts", ".css", ".html"))
    }
