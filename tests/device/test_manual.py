"""The manual is true: its examples run, its links lead somewhere, and its table of kernels matches the library."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, library

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(text, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", text, re.S | re.M)


def commands(text):
    """Those of deg's own that are quick. Checking or timing the whole library takes minutes on a software driver."""
    lines = [shlex.split(line, comments=True) for block in blocks(text, "sh") for line in block.splitlines()]
    whole_library = [
        ["deg", verb, *path] for verb in ("check", "bench", "tune") for path in ([], ["specs"], ["specs/"])
    ]
    return [words for words in lines if words[:1] in (["deg"], ["deg-compile"]) and words not in whole_library]


# The other pages' examples need a model or a browser, and run with the tests of those.
@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("language", "loops", "formats", "kernels", "numerics"))]
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    text = (ROOT / page).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for folder in ("specs", "examples"):
        shutil.copytree(ROOT / folder, folder)
    Path("mine.deg").write_text("\n".join(blocks(text, "deg")), encoding="utf-8")
    for program, *arguments in commands(text):
        done = subprocess.run([Path(sys.executable).with_name(program), *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    code = [block for block in blocks(text, "python") if "@triton.jit" not in block]
    assert code
    exec(compile("".join(code), page, "exec"), {"__name__": "page"})
    if printed := capsys.readouterr().out:
        assert printed in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_table_of_kernels_matches_the_library():
    rows = re.findall(r"^\| `(\w+)` \|([^|]*)\|([^|]*)\|", (ROOT / "docs" / "kernels.md").read_text("utf-8"), re.M)
    assert sorted(name for name, _, _ in rows) == sorted(library())
    for name, arguments, results in rows:
        parameters, listed = library()[name].parameters.values(), arguments + results
        assert re.findall(r"\w+", arguments) == [one.name for one in parameters if one.kind != "out"]
        assert re.findall(r"\w+", results) == [one.name for one in parameters if one.kind == "out"]
        assert re.findall(r"\*\*(\w+)", listed) == [one.name for one in parameters if one.kind == "inout"]
        optional = re.findall(r"\w+", " ".join(re.findall(r"\[(.*?)\]", listed)))
        assert set(optional) == {one.name for one in parameters if one.optional}
