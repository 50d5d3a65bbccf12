"""Reads the manual's examples, links and anchors out of its Markdown."""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_MARKDOWN = MarkdownIt().enable("table")


@dataclass
class Example:
    place: str
    language: str
    code: str

    @property
    def is_tested(self):
        return not self.code.startswith("# Not tested: ")

    @property
    def file(self):
        """The file of a model that it shows, if its first line names one."""
        named = re.match(r"# (models/\S+)\n", self.code)
        return named and named[1]


def examples(page):
    return [
        Example(f"{page.name}:{token.map[0] + 1}", token.info.strip(), token.content)
        for token in _tokens(page)
        if token.type == "fence"
    ]


def links(page):
    return [
        target
        for token in _tokens(page)
        for child in token.children or ()
        if (target := child.attrGet("href") or child.attrGet("src"))
    ]


def anchors(page):
    """As GitHub makes them of the headings."""
    tokens = _tokens(page)
    titles = [tokens[i + 1].content for i, it in enumerate(tokens) if it.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def _tokens(page):
    return _MARKDOWN.parse(page.read_text())
