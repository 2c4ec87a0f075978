"""Prompts in a table, as a spreadsheet saves one: a header names the columns."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from tenuto.core.errors import SettingsError

SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # that may come before the header
_PROMPT = re.compile(r"(?:prompt|question)s?", re.IGNORECASE)
_TOTAL = re.compile(r"(?:sub|grand )?totals?:?|sum:?", re.IGNORECASE)
_ANSWER = re.compile(r"(?:(?:expected|correct)[ _-]?)?answers?|expected", re.IGNORECASE)


@dataclass(frozen=True)
class TableHeader:
    line: int  # counted from 1
    delimiter: str
    names: list[str]

    def column(self, pattern: re.Pattern[str]) -> int | None:
        found = [number for number, name in enumerate(self.names) if pattern.fullmatch(name)]
        if found[1:]:
            names = " and ".join(self.names[number] for number in found)
            raise SettingsError(f"line {self.line}: the columns {names} mean the same. Remove one.")
        return found[0] if found else None


def find_header(text: str) -> TableHeader | None:
    """The first row that has a column for the prompts."""
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                names = [cell.strip() for cell in cells]
                if any(map(_PROMPT.fullmatch, names)):
                    return TableHeader(number, delimiter, names)
    return None


def is_evident(header: TableHeader, text: str) -> bool:
    """Whether a file is a table even if its name does not say so."""
    is_first = not "".join(text.split("\n", header.line)[: header.line - 1]).strip()
    is_short = all(len(name.split()) <= 2 for name in header.names)
    return header.column(_ANSWER) is not None or (is_first and is_short)


def rows(text: str, header: TableHeader) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its `prompt` and `answer`. Empty rows are skipped."""
    columns = {"prompt": header.column(_PROMPT), "answer": header.column(_ANSWER)}
    width = max(number for number, name in enumerate(header.names, 1) if name)
    for line, cells in _cells(text, header):
        if not any(cells) or cells == header.names:
            continue
        if any(cells[width:]):
            raise SettingsError(
                f"line {line}: there are more cells than the header has. "
                f'Put a text that holds {header.delimiter!r} in "quotes".'
            )
        cells += [""] * (width - len(cells))
        row = {name: cells[number] for name, number in columns.items() if number is not None}
        if not row["prompt"]:
            raise SettingsError(f"line {line}: the row has no prompt. Give one, or remove it.")
        if _TOTAL.fullmatch(row["prompt"]):
            raise SettingsError(f"line {line}: this is a row of totals, not a prompt. Remove it.")
        _check_number(row.get("answer", ""), header, line)
        yield line, row


def _cells(text: str, header: TableHeader) -> Iterator[tuple[int, list[str]]]:
    body = io.StringIO("".join(text.split("\n", header.line)[header.line :]))
    delimiter = header.delimiter if header.names[1:] else "\0"  # one column holds its commas
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise SettingsError(
            f'line {line}: this is not CSV ({error}). Put the whole cell in "quotes", and double '
            "any inside it."
        ) from None


def _check_number(answer: str, header: TableHeader, line: int) -> None:
    """Refuses what may be a decimal comma: some spreadsheets write 1.5 as 1,5."""
    is_grouped = header.delimiter == "," and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", answer)
    if re.fullmatch(r"-?[\d.\s]*\d,\d+", answer) and not is_grouped:
        raise SettingsError(
            f"line {line}: the comma in the answer {answer} may be a decimal one. "
            "Write numbers as 1234.5."
        )
