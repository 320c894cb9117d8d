"""Runs the examples on the manual's pages about Python."""

import re

import pytest
from support import ROOT


@pytest.mark.parametrize("page", ["python.md", "pytorch.md"])
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    code, shown = ("".join(re.findall(rf"^```{kind}\n(.*?)^```", text, re.S | re.M)) for kind in ("python", "text"))
    assert "import deg" in code
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page, "exec"), {"__name__": "page"})
    assert capsys.readouterr().out == shown
