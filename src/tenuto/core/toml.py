"""Reads hand-written TOML leniently, with errors that say how to correct the file."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tenuto.core import checks
from tenuto.core.errors import SettingsError
from tenuto.core.files import StrPath, read_text
from tenuto.core.urls import all_public


@contextmanager
def reading(path: StrPath, version: int, advice: str) -> Iterator[dict[str, Any]]:
    """The values of a file of at most `version`. A `SettingsError` in the block names the file."""
    text = read_text(path)
    try:
        values = tomllib.loads(text)
        repr(values)  # refuses what is too long or too deep for a message to quote
    except (ValueError, RecursionError) as error:
        raise SettingsError(
            f"{path} is not TOML: {error}{_quotation(text, error)}. {advice}"
        ) from None
    try:
        found = next((value for key, value in values.items() if key.lower() == "version"), 1)
        if checks.integer("version", 1 if found == "1" else found, 1) > version:
            raise SettingsError(f"version {found} needs a newer Tenuto. Upgrade it.")
        yield values
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


class Table:
    """Keys match in any letter case, with hyphens for underscores, and by their `synonyms`."""

    def __init__(self, subject: str, values: object, known: Iterable[str], **synonyms: str) -> None:
        if not isinstance(values, Mapping):
            raise checks.invalid(subject, values, "a table")
        spellings = {key.lower(): key for key in known} | synonyms
        self._subject = subject
        self.values: dict[str, Any] = {}
        for written, value in values.items():
            key = spellings.get(written.lower().replace("-", "_"))
            if key is None:
                close = difflib.get_close_matches(written.lower(), spellings, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"Use: {', '.join(known)}."
                raise SettingsError(f"{subject} has no key {written!r:.60}. {hint}")
            if key in self.values:
                raise SettingsError(f"{key} is given twice. Remove one.")
            self.values[key] = value

    def require(self, **examples: object) -> None:
        for key, example in examples.items():
            if key not in self.values:
                raise SettingsError(f"{self._subject} needs {assign(**{key: example})[0]}, or so.")

    def number(self, key: str, low: float, high: float) -> float | None:
        return checks.number(key, self.values[key], low, high) if key in self.values else None

    def listed(self, key: str) -> list[Any]:
        """One value stands for a list of it, and so `[key]` for `[[key]]`."""
        value = self.values.get(key, [])
        return value if isinstance(value, list) else [value]


def assign(**values: object) -> list[str]:
    """A line for each text, finite number or list of those. None gives no line."""
    return [f"{key} = {_literal(value)}" for key, value in values.items() if value is not None]


def _quotation(text: str, error: Exception) -> str:
    """The line that `error` is about, in which a no-break space or the like can be seen."""
    place = re.search(r"at line (\d+), column \d+\)$", str(error))
    lines = text.split("\n")
    return f" in {all_public(lines[int(place[1]) - 1])!r:.80}" if place else ""


def _literal(value: object) -> str:
    """JSON's spelling is also TOML's, except that TOML wants the delete character escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
