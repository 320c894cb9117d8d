"""GLSL to SPIR-V, through Khronos's glslang."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from deg.compiler.errors import BackendError

OPTIONS = ("--target-env", "vulkan1.1", "-S", "comp")

MISSING = (
    "glslang is not on the PATH, and SPIR-V needs it. Install it with `apt install glslang-tools`, "
    "`conda install -c conda-forge glslang`, `brew install glslang` or the Vulkan SDK."
)


def executable() -> str:
    path = shutil.which("glslang") or shutil.which("glslangValidator")
    if path is None:
        raise BackendError(MISSING)
    return path


def identity() -> str:
    """Its version and options: all that the SPIR-V depends on besides the source."""
    return " ".join((_version(executable()), *OPTIONS))


def compile_glsl(source: str, name: str = "a shader") -> bytes:
    with tempfile.TemporaryDirectory(prefix="deg-") as folder:
        output = Path(folder, "shader.spv")
        result = _run(executable(), "--stdin", *OPTIONS, "-o", str(output), source=source)
        if result.returncode:
            raise BackendError(f"glslang could not compile {name}:\n{result.stdout.removeprefix('stdin').strip()}")
        return output.read_bytes()


def knows_matrices() -> bool:
    return _knows(executable(), "GL_KHR_cooperative_matrix")


def knows_bfloat16() -> bool:
    return _knows(executable(), "GL_EXT_bfloat16")


@functools.cache
def _knows(path: str, extension: str) -> bool:
    source = f"#version 450\n#extension {extension} : require\nvoid main() {{}}\n"
    return _run(path, "--stdin", *OPTIONS, "-o", os.devnull, source=source).returncode == 0


@functools.cache
def _version(path: str) -> str:
    return _run(path, "--version").stdout


def _run(*command: str, source: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            input=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # or Ctrl-C would kill it, and that would be remembered as its answer
        )
    except OSError as error:
        raise BackendError(f"{command[0]} could not be run: {error}") from None
