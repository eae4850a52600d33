"""The docs' Python blocks run, a page's in order, and their links lead somewhere."""

import re

import pytest
from harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.model] * ("SmolLM2" in "".join(blocks(page))))
        for page in PAGES
        if blocks(page)
    ],
)
def test_code_blocks_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert capsys.readouterr().out


def test_links_and_named_files_exist():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        linked = [page.parent / target for target in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
        named = [
            ROOT / name for name in re.findall(r"\b(?:benchmarks|examples|kernels|tests|kvquant)/[\w/]+\.py\b", text)
        ]
        assert [path for path in linked + named if not path.exists()] == []


def test_the_readmes_test_command_is_the_one_that_ci_runs():
    command = re.search(r"&& (pytest.*)", PAGES[0].read_text(encoding="utf-8"))[1]
    assert f"\n{command}\n" in (ROOT / ".ci" / "run").read_text()
