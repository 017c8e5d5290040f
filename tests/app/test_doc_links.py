"""The README and docs/ name only pages, headings and source files that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = ("podtune", "modelling", "popxl_torch")
FOLDERS = (*PACKAGES, "benchmarks", "config", "docs", "examples", "tests", ".ci")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Yield the file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_source_paths_exist(page):
    """A path may start at the repository's root, or inside one of its packages."""
    words = " ".join(re.findall(r"`([^`]+)`", prose(page))).split()
    paths = [word for word in words if re.fullmatch(r"[\w.-]+/[\w./-]*", word)]
    sources = [p for p in paths if p.split("/")[0] in FOLDERS or p.endswith((".py", ".c", ".h"))]
    starts = [ROOT, *(ROOT / package for package in PACKAGES)]
    assert [path for path in sources if not any((start / path).exists() for start in starts)] == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {file for file, _ in links(readme)}
