"""Tables and paragraphs for the commands that report."""

import json
import re
import textwrap
from collections.abc import Iterable

from tenuto.api.display import printable

_WIDTH = 100


def print_report(as_json: bool, data: object, text: str) -> None:
    print(json.dumps(data, indent=2) if as_json else printable(text))


def table(rows: Iterable[Iterable[object]]) -> str:
    """Never wrapped or cut to the terminal's width, so that a name can always be copied."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def wrapped(text: str, label: str) -> str:
    """Wraps `text` with a hanging indent after `label`. Flags, paths and sizes stay whole."""
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    wrapper.initial_indent, wrapper.subsequent_indent = label, " " * len(label)
    return wrapper.fill(re.sub(r"(?<=\d) (?=[KMGT]B)", "\xa0", text)).replace("\xa0", " ")
