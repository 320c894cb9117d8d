"""Imports form no cycle, and point down the table of folders in docs/architecture.md. Late ones count too."""

import ast
import fnmatch
import graphlib
import re
from importlib.util import resolve_name

import pytest
from support import ROOT

PACKAGES = dict(re.findall(r"^\| `(\w+)/` \| `(deg[\w.]*)` \|", (ROOT / "docs/architecture.md").read_text(), re.M))
"""The package that each top-level folder is imported as, from the top down."""


def sources_in(*folders):
    """The text of each module, by name. A package's own is under `name.__init__`."""
    return {
        ".".join([PACKAGES[folder], *path.relative_to(ROOT / folder).with_suffix("").parts]): path.read_text("utf-8")
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
    }


def names_imported(source, package, modules):
    nodes = list(ast.walk(ast.parse(source)))
    by_name = re.search(r"\b(import_module|__import__)\(", source)
    for node in nodes:
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                home = resolve_name("." * level + (module or ""), package)
                yield from (f"{home}.{one.name}" if f"{home}.{one.name}" in modules else home for one in names)
            # The name that `import_module` is given may come from a table, so any text that could be one counts.
            case ast.Constant(str(text)) if by_name:
                yield text
            case ast.JoinedStr([ast.Constant(str(start)), *rest]) if by_name and start.startswith("deg."):
                ends = (part.value if isinstance(part, ast.Constant) else "*" for part in rest)
                yield from fnmatch.filter(modules, start + "".join(ends))


def import_graph(sources):
    modules = {name.removesuffix(".__init__"): name for name in sources}
    return {
        module: modules.keys() & names_imported(sources[name], name.rpartition(".")[0], modules)
        for module, name in modules.items()
    }


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def upward_in(graph):
    def depth(module):
        return max(place for place, package in enumerate(PACKAGES.values()) if f"{module}.".startswith(f"{package}."))

    return [(module, other) for module, others in graph.items() for other in others if depth(other) < depth(module)]


def test_the_table_has_every_folder_of_the_package():
    assert set(PACKAGES) == {path.parent.name for path in ROOT.glob("*/__init__.py")}


def test_imports_point_down_the_table():
    assert upward_in(import_graph(sources_in(*PACKAGES))) == []


def test_there_is_no_cycle():
    assert cycle_in(import_graph(sources_in(*PACKAGES))) == []


@pytest.mark.parametrize(
    "planted",
    [
        "import deg.runtime.dispatch",
        "from deg.runtime import dispatch",
        "from .dispatch import Dispatcher",
        "def late():\n    from deg.runtime.dispatch import Dispatcher",
        "if TYPE_CHECKING:\n    from deg.runtime.dispatch import Dispatcher",
        "importlib.import_module('deg.runtime.dispatch')",
        "importlib.import_module(f'deg.runtime.{name}')",
    ],
)
def test_a_planted_cycle_is_found(planted):
    sources = {"deg.runtime.dispatch": "from deg.runtime.layout import dense", "deg.runtime.layout": planted}
    assert "deg.runtime.layout" in cycle_in(import_graph(sources))


def test_a_planted_upward_import_is_found():
    sources = {"deg.__init__": "", "deg.compiler.dtypes": "import deg", "deg.kernels": "import deg.compiler.dtypes"}
    assert upward_in(import_graph(sources)) == [("deg.compiler.dtypes", "deg")]
