"""The manual: its generated page is current, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from ds_latent.config.schema import SETTINGS

REPOSITORY = Path(__file__).resolve().parents[2]
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *REPOSITORY.glob("docs/*.md")]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    broken = []
    for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", text):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def test_the_settings_page_is_current():
    tool = runpy.run_path(str(REPOSITORY / "tools/settings_page.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run `make docs`"


def test_every_setting_has_a_meaning():
    assert [key for key, field in SETTINGS.items() if not field.description] == []


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_the_link_check_finds_a_lost_file_and_a_lost_heading(tmp_path):
    (tmp_path / "other.md").write_text("# Stopping, and `faults`\n```sh\n# a comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "## Own\n[a](#own) [b](other.md#stopping-and-faults) [c](https://example.org/x.md)\n"
        "![d](lost.png) [e](other.md#a-comment) [`f`](#other)\n"
    )
    assert broken_links(page) == ["lost.png", "other.md#a-comment", "#other"]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"(?m)^\| \[.*?\]\(docs/(.+?)\)", prose(REPOSITORY / "README.md")))
    assert listed == {page.name for page in REPOSITORY.glob("docs/*.md")}
