"""The docs' examples run, their links lead somewhere, and the API reference is up to date."""

import re
import shlex
from pathlib import Path

import pytest

from composer_loopprof import load
from composer_loopprof.cli.main import main
from scripts import write_api_reference
from tests.support.composer_job import Model, loader
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, warned):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    assert not warned


def test_the_readmes_example_runs():
    exec(blocks(PAGES[0], "python")[0], {"model": Model(), "loader": loader(8)})
    [record] = Path().rglob("*.record")
    assert load(record.parents[1]).to_dict()["streams"]["train"]["steps"] == 16


def test_the_guides_commands_run():
    guide = ROOT / "docs/guide.md"
    exec(blocks(guide, "python")[0], {})
    commands = re.findall(r"loopprof (\w+ runs/first[^`\n]*)", guide.read_text())
    assert [main(shlex.split(command)) for command in commands] == [0, 0, 0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_pages_that_the_source_names_exist():
    files = [path for folder in ("composer_loopprof", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_api_reference_is_that_of_the_docstrings():
    written = write_api_reference.PAGE.read_text()
    assert written == write_api_reference.page(), "run scripts/write_api_reference.py"
