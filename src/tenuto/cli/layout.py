"""Tables and paragraphs for the commands that report."""

import re
import textwrap
from collections.abc import Sequence

_WIDTH = 100


def table(rows: Sequence[Sequence[object]]) -> str:
    """Never wrapped or cut to the terminal's width, so that a name can always be copied."""
    from tenuto.api.display import printable

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def wrapped(text: str, label: str) -> str:
    """Flags, paths and sizes stay whole."""
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    wrapper.initial_indent, wrapper.subsequent_indent = label, " " * len(label)
    return wrapper.fill(re.sub(r"(?<=\d) (?=[KMGT]B)", "\xa0", text)).replace("\xa0", " ")
