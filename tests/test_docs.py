"""The docs' code, signatures, links and tables of figures."""

import ast
import inspect
import json
import re

import pytest

import transformer_kernels as tk
from benchmarks import report
from transformer_kernels import cli

from .support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RESULTS = sorted(report.RESULTS.glob("*.json"))


API = (ROOT / "docs/api.md").read_text()


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# The README's code needs a real checkpoint, and is run with the examples.
@pytest.mark.parametrize("page", list(filter(code_of, PAGES[1:])), ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page):
    names = {"__name__": "manual"}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), names)
    assert names["tk"] is tk


def test_the_documented_signatures_are_the_real_ones():
    documented = dict(re.findall(r"^(?:\| )?`(\w+)\((.*?)\)`", API, re.MULTILINE))
    documented.pop("activation", None)
    assert len(documented) >= 6
    for name, parameters in documented.items():
        real = inspect.signature(getattr(tk.functional, name, None) or getattr(tk.nn, name))
        bare = [x.replace(annotation=x.empty) for x in real.parameters.values()]
        written = ast.unparse(ast.parse(f"def _({parameters}): pass").body[0].args)
        assert f"({written})" == str(inspect.Signature(bare))


@pytest.mark.parametrize(
    ("command", "page"), [("bench", "own_model"), ("check", "checking"), ("tune", "tuning")]
)
def test_the_documented_options_are_the_commands(capsys, command, page):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    texts = (capsys.readouterr().out, (ROOT / f"docs/{page}.md").read_text())
    real, documented = (set(re.findall(r"--\w[\w-]+", x)) for x in texts)
    assert documented == real - {"--help"}


def test_the_documented_make_targets_exist():
    manual = "".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"(?:`|^)make ([a-z-]+)", manual, re.MULTILINE))
    real = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert "test" in named and named <= set(real)


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.stem)
def test_each_page_of_results_holds_the_stored_ones(path):
    stored = json.loads(path.read_text())
    assert (report.PAGES / f"{path.stem}.md").read_text() == report.page(stored, path.stem)
    assert {row["group"] for row in stored["rows"]} <= report.TITLES.keys()


def test_the_readmes_speed_ups_are_among_them():
    quoted = re.findall(r"\| (\d+\.\d\dx)", (ROOT / "README.md").read_text())
    measured = "".join(page.read_text() for page in report.PAGES.glob("*.md"))
    assert quoted and [figure for figure in quoted if figure not in measured] == []
