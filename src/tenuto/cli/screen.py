"""Writes an answer, and on a terminal its preview, dimmed, after the cursor.

The cursor always rests at the end of the committed text, so erasing from there removes a preview.
It gets back there by the terminal's own memory. Columns are counted only to lay the preview out,
and to keep off a full line: its cursor stands on the last character, which erasing would take.
"""

import os
import re
import shutil
import sys

from rich.cells import get_character_cell_size

from tenuto.api.display import printable

MAX_ROWS = 4
_TAB = 8

_ERASE = "\x1b[J"
_DOWN = "\x1bD"  # keeps the column, and scrolls at the bottom
_BEGIN = "\x1b7\x1b[?7l\x1b[2m"  # remember the cursor, do not wrap, dim
_END = "\x1b[22m\x1b[?7h\x1b8"
# Joiners, variation selectors, flags and skin tones: terminals disagree about their width.
_DISPUTED = re.compile("[\u200d\ufe0e\ufe0f\U0001f1e6-\U0001f1ff\U0001f3fb-\U0001f3ff]")


def at_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def can_preview() -> bool:
    capable = at_terminal() and os.environ.get("TERM") != "dumb"
    if capable and sys.platform == "win32":
        from rich.console import detect_legacy_windows

        return not detect_legacy_windows()  # the old console would print the escape sequences
    return capable


def write(text: str) -> None:
    print(printable(text) if at_terminal() else text, end="", flush=True)


class Screen:
    """For one answer, which starts at the beginning of a line."""

    def __init__(self) -> None:
        self.previewing = False  # whether a preview is drawn
        self._enabled = can_preview()
        self._column: int | None = 0  # None: unknown until the next line
        self._width = 0

    def show(self, committed: str = "", preview: str = "") -> None:
        """Adds `committed` and replaces the preview, in one write, so that nothing flickers."""
        if not self._enabled:
            write(committed)
            return
        width, height = shutil.get_terminal_size()
        if width != self._width:
            self._width = width
            self.lose_column()
        committed = printable(committed)
        for character in committed:
            self._column = _column_after(self._column, character, width)
        drawing = ""
        if preview and self._column is not None and self._column < width:
            rows = _rows(printable(preview), self._column, width)[: min(MAX_ROWS, height)]
            drawing = _drawing(rows)
        erasure = _ERASE if self.previewing else ""
        self.previewing |= bool(drawing)  # Ctrl-C may come before or after the write
        print(erasure + committed + drawing, end="", flush=True)
        self.previewing = bool(drawing)

    def lose_column(self) -> None:
        """Something else may have written a line, or moved this one."""
        self._column = None if self._column else self._column


def _column_after(column: int | None, character: str, width: int) -> int | None:
    if character == "\n":
        return 0
    if column is None or _DISPUTED.match(character):
        return None
    if character == "\t":
        return min(column + _TAB - column % _TAB, width - 1) if column < width else None
    cells = get_character_cell_size(character)
    return column + cells if column + cells <= width else cells


def _rows(text: str, column: int, width: int) -> list[str]:
    """Each character goes where it will be once it is committed."""
    rows = [""]
    for character in text:
        if (after := _column_after(column, character, width)) is None:
            break
        if character == "\n":
            rows.append("")
        elif character == "\t":
            rows[-1] += " " * (after - column)
        elif after != column + get_character_cell_size(character):
            rows.append(character)
        else:
            rows[-1] += character
        column = after
    return rows


def _drawing(rows: list[str]) -> str:
    """The rows below are made first, since scrolling would move the text from under the cursor."""
    below = len(rows) - 1
    room = f"{_DOWN * below}\x1b[{below}A" if below else ""
    return room + _BEGIN + "\r\n".join(rows) + _END
