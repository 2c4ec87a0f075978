"""The manual's pages as data: their links, anchors and samples.

A comment on the line before a fenced block may say `not run: REASON`, or `file: NAME`.
"""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

REPOSITORY = Path(__file__).parents[2]
MANUAL = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
PAGES = sorted({*MANUAL, *REPOSITORY.glob("*.md"), *REPOSITORY.glob("examples/*.md")})


@dataclass(frozen=True)
class Sample:
    place: str
    language: str
    text: str
    file: str | None
    excuse: str | None


def samples(page):
    for before, token in zip([None, *_blocks(page)], _blocks(page), strict=False):
        if token.type == "fence":
            comment = before.content if before and before.type == "html_block" else ""
            marks = dict(re.findall(r"<!-- (file|not run): (\S.*) -->", comment))
            place = f"{page.name}:{token.map[0] + 1}"
            yield Sample(place, token.info, token.content, marks.get("file"), marks.get("not run"))


def commands(sample):
    """The words of each command, and for a `console` block what it prints."""
    if sample.language == "console":
        shown = (part.partition("\n") for part in re.split(r"(?m)^\$ ", sample.text)[1:])
        return [(shlex.split(line), output) for line, _, output in shown]
    lines = re.findall(r"(?:'[^']*'|\"[^\"]*\"|#.*|[^\n])+", sample.text)  # quotes may span lines
    return [(shlex.split(line, comments=True), None) for line in lines]


def links(page):
    kinds = {"link_open": "href", "image": "src"}
    return [span.attrs[kinds[span.type]] for span in _spans(page) if span.type in kinds]


def quoted(page):
    return [span.content for span in _spans(page) if span.type == "code_inline"]


def anchors(page):
    """As GitHub makes them."""
    pairs = zip(_blocks(page), _blocks(page)[1:], strict=False)
    titles = (title.content for token, title in pairs if token.type == "heading_open")
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def _spans(page):
    return [span for token in _blocks(page) for span in token.children or ()]


@cache
def _blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
