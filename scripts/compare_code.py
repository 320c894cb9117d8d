"""Compares all the code that this checkout generates with another commit's, comments and variables' names aside.

    python scripts/compare_code.py HEAD                    # everything; the commit's side is kept for the next run
    python scripts/compare_code.py HEAD -k linear -t hopper --diff

Each side compiles its own library, examples and tests' specs, at their cases' sizes and at a model's, and some seeded
random ones. The launch plans are compared too. It exits with 1 if anything differs.
"""

import argparse
import dataclasses
import difflib
import importlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
STORE = ROOT / "build" / "compared"

_H100_SHADERS = {"cores": 132, "max_threads": 1024, "shared_bytes": 49152, "max_buffers": 31, "subgroup": 32}
TARGETS: dict[str, dict[str, Any]] = {
    "triton": {"language": "triton", "f64": True},
    "hopper": {"language": "triton", "architecture": "sm_90", "cores": 132, "shared_bytes": 232448, "f64": True},
    "gfx942": {"language": "triton", "architecture": "gfx942", "cores": 304, "shared_bytes": 65536, "f64": True},
    "gfx1100": {"language": "triton", "architecture": "gfx1100", "cores": 48, "shared_bytes": 65536, "f64": True},
    "wgsl": {"language": "wgsl", "browser": True},
    "glsl": {"language": "glsl", "f64": True},
    "wgsl-large": {"language": "wgsl", **_H100_SHADERS},
    "matrices": {"language": "glsl", "f64": True, "rounds_f16": True, "matrices": ("f16", "bf16"), **_H100_SHADERS},
    "lanes": {"named": "sm_90"},
}
MODEL = {"N": 4096, "K": 4096, "C": 4096, "D": 128, "HQ": 32, "HK": 8, "GROUPS": 32}
RECURRENT_MODEL = {"K": 128, "V": 128}
SEEDS = range(6)


def programs(tree: Path, pattern: str) -> Iterator[tuple[str, Any]]:
    """This and `code_of` use only names that the released commit has too."""
    import deg
    from deg.checking import Trial
    from deg.runtime.plans import program_of

    files = [
        path for folder in ("specs", "examples", "api", "tests/kernels") for path in (tree / folder).rglob("*.deg")
    ]
    libraries = [(path.stem, deg.load(path)) for path in sorted(files)]
    for stem, library in libraries:
        for kernel in (library[name] for name in library if re.search(pattern, f"{stem}.{name}")):
            spec = kernel.spec
            for case in spec.cases:
                program = Trial(kernel, spec, case).program
                yield f"{stem}.{spec.name}", program
                sizes = RECURRENT_MODEL if "V" in spec.dimensions and "K" in spec.dimensions else MODEL
                large = tuple((name, sizes.get(name, size)) for name, size in program.variant.sizes)
                absent = frozenset(name for name, one in spec.parameters.items() if one.is_tensor and one.optional)
                if case.types.get("T", "bf16") == "bf16" and not getattr(case, "formats", None):
                    variant = dataclasses.replace(program.variant, sizes=large, absent=absent)
                    yield f"{stem}.{spec.name}", program_of(spec, variant)
    variant_type = type(Trial(deg.ops.advance, spec := deg.ops.advance.spec, spec.cases[0]).program.variant)
    kinds = importlib.import_module("random_kernels")
    for kind, seed in ((kind, seed) for kind in ("product", "attention", "recurrence") for seed in SEEDS):
        if re.search(pattern, name := f"random.{kind}{seed}"):
            text, case = getattr(kinds, kind)(seed, 8)
            spec = importlib.import_module("support").load_text(text).random.spec
            fixed = tuple((one, case[one]) for one in spec.dimensions if one not in spec.run_time)
            yield name, program_of(spec, variant_type(fixed, (("T", case["T"]),)))


def code_of(program: Any, fields: dict[str, Any]) -> str:
    from deg import UnsupportedError
    from deg.backends import code
    from deg.compiler.target import MatrixShape, Target

    matrices = tuple(MatrixShape(dtype, 16, 16, 16) for dtype in fields.get("matrices", ()))
    if "named" in fields:
        try:
            target = importlib.import_module("deg.backends.build.profiles").named(fields["named"])["glsl"].target
        except ModuleNotFoundError:
            return "the released commit names no targets"
    else:
        target = dataclasses.replace(Target(**fields), matrices=matrices)

    def formula(value: Any) -> str:
        return f"{value.op}({', '.join(map(formula, value.args))})" if value.args else str(value.attr)

    def lines(steps: Iterable[Any]) -> Iterator[str]:
        for step in steps:
            if hasattr(step, "choices"):
                for guard, chosen in step.choices:
                    yield from (f"if {formula(guard)}", *lines(chosen), "end")
            elif hasattr(step, "steps"):
                yield from (f"repeat {formula(step.count)}", *lines(step.steps), "end")
            else:
                made = vars(code.shader_for(step, plan) if target.is_shader else code.triton_for(step, plan))
                yield f"launch {formula(step.groups)} {made['parameters']} {made.get('options') or made['bindings']}"
                yield normalised(made["source"].replace(made["name"], "kernel"))

    try:
        plan = code.plan_for(program, target)
        return "\n".join(lines(plan.steps))
    except UnsupportedError as refusal:
        return f"refused: {refusal}"


def normalised(source: str) -> str:
    """Without comments, and with the variables numbered as they appear."""
    bare = re.sub(r'(?s:""".*?""")|# .*|#$|// .*|//$' if "@triton" not in source else r'(?s:""".*?""")|#.*', "", source)
    numbers: dict[str, str] = {}
    renamed = re.sub(r"\b[A-Za-z]\w*_\d+\b", lambda found: numbers.setdefault(found[0], f"v{len(numbers)}"), bare)
    return "\n".join(line.rstrip() for line in renamed.splitlines() if line.strip() not in ("", "//"))


def write(tree: Path, output: Path, pattern: str, targets: list[str]) -> None:
    found: dict[str, str] = {}
    seen = set()
    for name, program in programs(tree, pattern):
        variant = program.variant
        title = " ".join([name, *(f"{key}={value}" for key, value in variant.sizes + variant.types)])
        if (title := " -".join([title, *sorted(variant.absent)])) not in seen:
            seen.add(title)
            found |= {f"{title} for {target}": code_of(program, TARGETS[target]) for target in targets}
    output.write_text(json.dumps(found))


def start(tree: Path, output: Path, options: list[str]) -> subprocess.Popen[bytes]:
    """Runs `write` on a tree, laid out as the installed package is."""
    site = output.with_suffix(".site")
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(tree / "api", site / "deg")
    for folder in ("runtime", "backends", "compiler", "templates", "specs"):
        shutil.copytree(tree / folder, site / "deg" / folder)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(tree / "tests")]), "PYTHONHASHSEED": "0"}
    return subprocess.Popen([sys.executable, __file__, str(tree), "--write", str(output), *options], env=environment)


def compare(commit: str, pattern: str, targets: list[str], show: bool) -> bool:
    name = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    options = ["-k", pattern, *(word for target in targets for word in ("-t", target))]
    STORE.mkdir(parents=True, exist_ok=True)
    kept = STORE / f"{name}.json"
    with tempfile.TemporaryDirectory() as folder:
        mine, theirs = Path(folder, "mine.json"), Path(folder, "theirs.json")
        running = [start(ROOT, mine, options)]
        if not kept.exists():
            archive = subprocess.check_output(["git", "archive", name], cwd=ROOT)
            tarfile.TarFile(fileobj=io.BytesIO(archive)).extractall(Path(folder, "tree"), filter="data")
            running.append(start(Path(folder, "tree"), theirs, options))
        if [process for process in running if process.wait()]:
            sys.exit("a side could not be compiled")
        if theirs.exists() and not pattern and targets == list(TARGETS):
            shutil.copy(theirs, kept)
        new, old = (json.loads(path.read_text()) for path in (mine, theirs if theirs.exists() else kept))
    old = {key: text for key, text in old.items() if re.search(pattern, key.split()[0]) and key.split()[-1] in targets}
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    for key in changed if show else []:
        before, after = (re.sub(r"\bv\d+\b", "v", one.get(key, "")).splitlines() for one in (old, new))
        print("\n".join(difflib.unified_diff(before, after, key, key, lineterm="", n=1)))
    for (kernel, target), count in Counter((key.split()[0], key.split()[-1]) for key in changed).items():
        print(f"{kernel} for {target}: {count}")
    kernels = sum(text.count("\nlaunch ") + text.startswith("launch ") for text in new.values())
    print(f"{len(changed)} of {len(old | new)} plans differ from {name[:7]}'s; this side's hold {kernels} kernels")
    return not changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("-k", default="", metavar="REGEX", help="of FILE.KERNEL, or random.KIND")
    parser.add_argument("-t", "--target", action="append", choices=TARGETS)
    parser.add_argument("--diff", action="store_true")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    targets = options.target or list(TARGETS)
    if options.write:
        write(Path(options.commit), options.write, options.k, targets)
    else:
        sys.exit(not compare(options.commit, options.k, targets, options.diff))


if __name__ == "__main__":
    main()
