"""The docs' links, and their tables of figures."""

import json
import re

import pytest

from benchmarks import report

from .support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RESULTS = sorted(report.RESULTS.glob("*.json"))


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
