"""The docs' links, and their tables of figures."""

import json
import re

import pytest

from benchmarks import figures

from .support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_tables_hold_the_stored_results():
    results = json.loads(figures.RESULTS.read_text())
    assert results["groups"].keys() == figures.GROUPS.keys()
    assert figures.page_from(results) == figures.PAGE.read_text()


def test_the_readmes_speed_ups_are_among_them():
    quoted = re.findall(r"\| (\d+\.\d\dx) \|", (ROOT / "README.md").read_text())
    assert quoted and all(f"| {figure} |" in figures.PAGE.read_text() for figure in quoted)
