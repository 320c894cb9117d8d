"""Builds the C host with driver.c, under the sanitizers, and calls it. Any error of the validation layer ends it."""

import json
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

import deg
from deg.commands.compile import compile_specs
from deg.compiler.dtypes import DTYPES, NAMED_TYPES
from deg.runtime.tensors import dtype_name

STRICT = ["-Wall", "-Wextra", "-Werror"]
RESULTS = ["OK", "ARGUMENT", "NOT_BUILT", "SCRATCH", "LIMIT", "DEVICE", "VULKAN", "MEMORY"]
SCRATCH, MEMORY = 2**25, 2**28
_LEAKY = ("VkLayer", "LLVM", "vulkan", "nvidia", "GLX_nvidia")
_GUARD = b"\xa5" * 48  # so that few tensors start where a binding can


class Refused(Exception):
    """Its text is the result's name, and then the message."""


class Tensor(NamedTuple):
    offset: int
    size: int
    dtype: str | int
    shape: tuple
    format: str = "-"
    has_buffer: bool = True


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder, *arguments):
    compile_specs.main([*map(str, arguments), "-b", "spirv", "-o", str(folder), "-j1"], standalone_mode=False)
    return folder / "spirv"


class Host:
    def __init__(self, folder, sanitize=True):
        self.kernels = json.loads((folder / "manifest.json").read_text())["kernels"]
        self.used, self.process = SCRATCH, None
        structs = re.findall(r"struct deg_args_(\w+) \{(.*?)\n\}", (folder / "deg.h").read_text(), re.S)
        lines, entries = [], []
        for name, body in structs:
            places = ", ".join(f"offsetof(deg_args_{name}, {one})" for one in re.findall(r"^  \w+ (\w+);", body, re.M))
            lines.append(f"static deg_result call_{name}(deg_recorder *r, const void *a, deg_error *e) {{")
            lines.append(f"  return deg_ops_{name}(r, a, e);\n}}")
            entries.append(f"{{call_{name}, sizeof(deg_args_{name}), {{{places}}}}}")
        (folder / "kernels.inc").write_text(
            "\n".join([*lines, f"static const kernel kernels[] = {{{', '.join(entries)}}};"])
        )
        flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * sanitize
        sources = [Path(__file__).with_name("driver.c"), folder / "deg.c"]
        run("gcc", "-std=c99", *STRICT, *flags, "-I", folder, *sources, "-o", folder / "driver", "-lvulkan", "-lm")
        self.program = folder / "driver"

    def __enter__(self):
        command = [self.program, deg.device("vulkan").target.name, str(MEMORY), os.environ["DEG_VULKAN_VALIDATION"]]
        # Drivers and layers leak a little. Only malloc's caller is kept, so no leak of the host's is taken for theirs.
        settings = {"ASAN_OPTIONS": "protect_shadow_gap=0:malloc_context_size=2", "NODEVICE_SELECT": "1"}
        (known := self.program.with_name("leaks.txt")).write_text("".join(f"leak:lib{one}\n" for one in _LEAKY))
        settings["LSAN_OPTIONS"] = f"suppressions={known}:print_suppressions=0"
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | settings
        )
        try:
            self._reply()
        except Refused:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0

    def _reply(self):
        line = self.process.stdout.readline()
        assert line, "the driver has ended; see its stderr"
        result, count, length = map(int, line.split())
        message = self.process.stdout.read(length).decode()
        if result:
            raise Refused(f"{RESULTS[result]} {message}")
        return count

    def ask(self, *words, data=b""):
        self.process.stdin.write(" ".join(map(str, words)).encode() + b"\n" + data)
        self.process.stdin.flush()
        return self._reply()

    def reserve(self, size):
        offset = self.used + len(_GUARD)
        self.used = offset + size + -size % 16
        assert self.used + len(_GUARD) <= MEMORY
        return offset

    def put(self, array):
        if isinstance(array, deg.Packed):
            name, size = array.format.name, array.data.nbytes
            offset, rows = self.reserve(size), int(np.prod(array.shape[:-1]))
            assert (
                self.ask("pack", name, array.shape[-1], rows, offset, array.raw.size, data=array.raw.tobytes()) == size
            )
            return Tensor(offset, size + -size % 16, 0, array.shape, name)
        offset = self.reserve(array.nbytes)
        self.write(offset - len(_GUARD), _GUARD + array.tobytes() + _GUARD)
        return Tensor(offset, self.used - offset, dtype_name(array.dtype), array.shape)

    def write(self, offset, data):
        self.ask("put", offset, len(data), data=data)

    def get(self, tensor):
        """Its elements, after checking that the bytes on both sides are untouched."""
        dtype = DTYPES[tensor.dtype].numpy
        size = int(np.prod(tensor.shape)) * dtype.itemsize + 2 * len(_GUARD)
        self.ask("get", tensor.offset - len(_GUARD), size)
        data = self.process.stdout.read(size)
        assert data.startswith(_GUARD) and data.endswith(_GUARD)
        return np.frombuffer(data[len(_GUARD) : -len(_GUARD)], dtype).reshape(tensor.shape)

    def begin(self, scratch=SCRATCH, records=True):
        self.ask("begin", int(records), 1, 0, scratch)

    def record(self, name, /, **arguments):
        """Gives the scratch needed so far."""
        words = []
        for place, parameter in enumerate(self.kernels[name]["parameters"]):
            value = arguments.get(parameter["name"])
            if isinstance(value, Tensor):
                memory = int(value.has_buffer), value.offset, value.size
                words.append([place, "t", *memory, _code(value.dtype), value.format, len(value.shape), *value.shape])
            elif value is not None and parameter["kind"] == "dtype":
                words.append([place, "d", _code(value)])
            elif value is not None:
                words.append([place, "r", float(value)] if parameter["type"] == "f32" else [place, "i", int(value)])
        return self.ask("call", list(self.kernels).index(name), len(words), *(one for some in words for one in some))

    def call(self, name, /, **arguments):
        """Runs a kernel on arrays, with just the scratch that it asks for, poisoned. Gives what it writes, by name."""
        self.used = SCRATCH
        arrays = {id(one): self.put(one) for one in arguments.values() if isinstance(one, np.ndarray | deg.Packed)}
        placed = {key: arrays.get(id(one), one) for key, one in arguments.items()}
        self.begin(records=False)
        needed = self.record(name, **placed)
        self.write(0, b"\xff" * needed)
        self.begin(needed)
        self.record(name, **placed)
        self.ask("submit")
        written = [one["name"] for one in self.kernels[name]["parameters"] if one["kind"] in ("out", "inout")]
        return {key: self.get(placed[key]) for key in written if placed.get(key)}


def _code(dtype):
    return NAMED_TYPES.index(dtype) + 1 if isinstance(dtype, str) else dtype
