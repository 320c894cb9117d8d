"""A wheel, and an install from a git URL, work from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from support import ROOT

FOLDERS = {"api": "", **{name: name for name in ("runtime", "backends", "compiler", "templates", "specs")}}
PIP = [sys.executable, "-m", "pip", "-q"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]

SCRIPT = """
import numpy as np, deg
print(deg.__file__)
for backend in ("reference", "vulkan", "webgpu"):
    print(deg.ops.rms_norm(np.full(4, 3, np.float32), eps=7, backend=backend).round(4))
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_works(way, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    expected = {
        os.path.join(inside, path.relative_to(source / folder))
        for folder, inside in FOLDERS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    if way == "wheel":
        run(*PIP, "wheel", *OFFLINE, source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *command.split(), cwd=source)
        package = f"git+{source.as_uri()}"

    # The dependencies are borrowed as a plain folder, which leaves the checkout's editable install switched off.
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(*PIP, "--python", home / "bin" / "python", "install", *OFFLINE, "--ignore-installed", package, cwd=tmp_path)
    shutil.rmtree(source)

    assert [name for name in expected if not (packages / "deg" / name).is_file()] == []
    printed = run(home / "bin" / "python", "-c", SCRIPT, cwd=tmp_path).splitlines()
    assert printed == [str(packages / "deg" / "__init__.py"), *["[0.75 0.75 0.75 0.75]"] * 3]
    run(home / "bin" / "deg-compile", packages / "deg" / "specs", "-k", "rms_norm", "--backend", "all", cwd=tmp_path)
    assert (tmp_path / "generated" / "wgsl" / "deg.js").is_file()
