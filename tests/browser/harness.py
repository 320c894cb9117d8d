"""Builds browser modules, and runs JavaScript against them in Chromium."""

import base64
import json
import subprocess
import textwrap
from pathlib import Path

import numpy as np

from deg.commands.compile import compile_specs
from deg.compiler.dtypes import DTYPES

HERE = Path(__file__).parent


def build(folder, *arguments):
    """Runs `deg-compile --backend wgsl` into `folder`, and returns the module's own folder."""
    compile_specs.main([*map(str, arguments), "--backend", "wgsl", "-o", str(folder), "-j1"], standalone_mode=False)
    return folder / "wgsl"


def build_text(folder, text, *arguments):
    (folder / "test.deg").write_text(textwrap.dedent(text), encoding="utf-8")
    return build(folder, folder / "test.deg", *arguments)


def manifest_of(module):
    return json.loads((module / "manifest.json").read_text())


def node_tool(name, *arguments, cwd):
    tool = HERE / "node_modules" / ".bin" / name
    assert tool.exists(), "run `npm ci --prefix tests/browser`"
    result = subprocess.run([tool, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


class Session:
    """A page that has imported a module. Its `deg` is on a device with default limits and these features."""

    def __init__(self, page, url, features=()):
        self.page = page
        page.goto(f"{url}/package.json")
        page.add_script_tag(path=HERE / "harness.js")
        page.evaluate("(features) => start(features)", list(features))

    def run(self, body, argument=None):
        """The value that the body of an async function returns. It sees harness.js's names, and `argument`."""
        return self.page.evaluate(f"async (argument) => {{ {body} }}", argument)

    def error(self, body):
        """`name: message` of what the body throws."""
        return self.run(f"try {{ {body} }} catch (error) {{ return `${{error.name}}: ${{error.message}}`; }}")

    def call(self, spec, arguments):
        """Calls a kernel on NumPy arguments, and returns the tensors that it writes. Equal objects stay one tensor."""
        arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        places = {name: next(first for first in arrays if arrays[first] is array) for name, array in arrays.items()}
        tensors = {name: _packed(arrays[name]) for name in set(places.values())}
        options = {name: value for name, value in arguments.items() if name not in arrays}
        written = [name for name in arrays if spec.parameters[name].is_written]
        found = self.run("return callKernel(...argument)", [spec.name, tensors, places, options, written])
        return {
            name: np.frombuffer(base64.b64decode(data), arrays[name].dtype).reshape(arrays[name].shape)
            for name, data in found.items()
        }


def _packed(array):
    dtype = next(name for name, one in DTYPES.items() if one.numpy == array.dtype)
    return {"dtype": dtype, "shape": list(array.shape), "data": base64.b64encode(array.tobytes()).decode()}
