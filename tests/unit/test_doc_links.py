"""Every relative link in the READMEs, the changelog and docs/ leads to a file, and to a heading if it names one."""

import re
from collections import Counter

import pytest
from support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "tests/cudasim/README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors(page):
    """As GitHub makes them: punctuation goes, spaces become hyphens, and a repeated heading is numbered."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{number}" if number else name for name, count in counts.items() for number in range(count)}


def broken_links(page):
    for link in re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", prose(page))):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_noticed_unless_it_is_code(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# `--fix`, twice\n## Same\n## Same\n```sh\n# comment\n[x](code.md)\n```\n`f[0](x)` [web](https://example.org)\n"
        "[`ok`](#--fix-twice) [ok](a.md#same-1) [no](#same-2) [no](a.md#comment) [two\nlines](b.md) ![no](c.png)\n"
    )
    assert list(broken_links(page)) == ["#same-2", "a.md#comment", "b.md", "c.png"]
