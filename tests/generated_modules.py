"""Builds and imports the Triton modules that `deg-compile` writes."""

import ast
import importlib.util
import json
import sys

from deg.commands.compile import compile_specs


def generated(folder, *arguments):
    """Builds, and gives each kernel's function by name."""
    compile_specs.main([*map(str, arguments), "-b", "triton", "-o", str(folder), "-j1"], standalone_mode=False)
    functions = {}
    for name, entry in json.loads((folder / "triton/manifest.json").read_text())["kernels"].items():
        path = folder / "triton" / entry["module"]
        imports = [
            one for one in ast.walk(ast.parse(path.read_bytes())) if isinstance(one, ast.Import | ast.ImportFrom)
        ]
        packages = {alias.name.partition(".")[0] for one in imports for alias in one.names}
        assert packages - sys.stdlib_module_names == {"torch", "triton"}
        found = importlib.util.spec_from_file_location(f"generated_{path.stem}", path)
        module = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
        functions[name] = getattr(module, entry["function"])
    return functions
