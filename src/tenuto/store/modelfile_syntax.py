"""Splits a Modelfile into instructions, and takes the quotes and comments off their values.

Ollama's own parser knows only " and triple ", and reads on until a line ends with one, so that a
comment after a value swallows the next lines. Here each line is an instruction, a comment, or part
of a quoted value. Where it could be read in two ways, a notice or an error gives its number.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tenuto.core.errors import SettingsError
from tenuto.core.events import Notice, Report

_DOUBLE, _SINGLE = '"“”„«»', "'\u2018\u2019"
_TEXTS = ("SYSTEM", "MESSAGE", "TEMPLATE", "LICENSE")  # in which a # or a quote is ordinary

_BLANKS_AND_COMMENTS = re.compile(r"(?:\s|#.*)*+")
_HEAD = re.compile(r"(?:(PARAMETER|MESSAGE)[^\S\n]+(\S+)|(\S+))[^\S\n]*", re.IGNORECASE)
_END = r"(?:[^\S\n]++#.*|#[^\"\n]*+|[^\S\n]*+)$"  # what may follow a closing quote
_COMMENT = re.compile(r"\s#(?:\s|$)|\s#[^\W\d]")  # and neither "#1" nor "###"
_LIKE_INSTRUCTION = re.compile(
    r"\s*(?:FROM\s+(?:\S+\s*(?:#.*)?$|[\"'])|PARAMETER\s+\w+\s|MESSAGE\s+(?:system|user|assistant)\b"
    r"|(?:SYSTEM|TEMPLATE|LICENSE|ADAPTER)\s+\S)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Instruction:
    line: int
    name: str  # in capitals
    key: str  # the word that PARAMETER and MESSAGE take first
    value: str
    quoted: bool


class _Value(NamedTuple):
    text: str
    end: int  # of its last line
    quote: str = ""


def instructions(text: str, report: Report) -> Iterator[Instruction]:
    position, line = 0, 1
    while (blanks := _BLANKS_AND_COMMENTS.match(text, position)) and (
        head := _HEAD.match(text, blanks.end())
    ):
        line += blanks[0].count("\n")
        name, key = (head[1] or head[3]).upper(), (head[2] or "").lower().removesuffix(":")
        value = _ValueReader(text, head.end(), line, name in _TEXTS, report).read()
        yield Instruction(line, name, key, value.text, bool(value.quote))
        line += text.count("\n", head.end(), value.end)
        position = value.end


def invalid(line: int, problem: object) -> SettingsError:
    return SettingsError(f"Line {line} of the Modelfile: {problem}")


def notice(line: int, text: str) -> Notice:
    return Notice(f"Line {line} of the Modelfile: {text}")


class _ValueReader:
    """Reads the value at `start`. `is_text` says that it is prose, and not a parameter."""

    def __init__(self, text: str, start: int, line: int, is_text: bool, report: Report) -> None:
        self._text, self._start, self._line = text, start, line
        self._is_text, self._report = is_text, report
        self._end = end if (end := text.find("\n", start)) >= 0 else len(text)
        self._first = text[start : self._end].rstrip()  # what it has on its first line

    def read(self) -> _Value:
        first = self._first
        family = next((marks for marks in (_DOUBLE, _SINGLE) if first[:1] in marks), None)
        if not (first and family):
            return self._bare()
        # Inside straight quotes, curly ones are text. Word processors mix the curly ones freely.
        closing = first[0] if first[0] == family[0] else f"[{family}]"
        if re.match(f"{closing}{{3}}", first):
            return self._over_lines(first[:3], f"{closing}{{3}}")
        if value := self._on_one_line(closing):
            return value
        is_open = len(re.findall(closing, first)) % 2 == 1
        if is_open and family == _DOUBLE:
            return self._over_lines(first[0], closing)
        if not self._is_text:
            raise invalid(
                self._line,
                'the quotes do not enclose the whole value. Give one value, between """ and """.',
            )
        self._notify('the quotes do not enclose the whole text, so they are part of it. Use """.')
        return _Value(first, self._end)

    def _bare(self) -> _Value:
        value = self._first
        if re.match(r"[=:]\s", value):
            raise invalid(self._line, f"a value takes no {value[0]} before it. Remove that.")
        if self._is_text:
            if _COMMENT.search(f" {value}"):
                self._notify("the # is part of the text. For a comment, put the text in quotes.")
            return _Value(value, self._end)
        with suppress(ValueError, RecursionError):  # a # in JSON's strings starts no comment
            end = json.JSONDecoder().raw_decode(value)[1]
            if value[end:].lstrip()[:1] in ("", "#"):
                return _Value(value[:end], self._end)
        if comment := _COMMENT.search(value):
            value = value[: comment.start()].rstrip()
        return _Value(value, self._end)

    def _on_one_line(self, closing: str) -> _Value | None:
        """None unless the first quote is paired with one that ends the line, but for a comment."""
        first, ending, inner = self._first, re.compile(_END), 0
        for mark in re.compile(closing).finditer(first, 1):
            before, after = first[mark.start() - 1], first[mark.end() : mark.end() + 1]
            if not after or (inner % 2 == 0 and ending.match(first, mark.end())):
                return _Value(first[1 : mark.start()], self._end, first[0])
            if mark[0] in _SINGLE and before.isalnum() and after.isalnum():
                continue  # an apostrophe
            if not (inner or before.isspace() or before == "\\") and re.match(r"[\s,]", after):
                return None  # it pairs with the first, as in: "Ahoy" or "Hello"
            inner += 1
        return None

    def _over_lines(self, quote: str, closing: str) -> _Value:
        begin = self._start + len(quote)
        mark = re.compile(f"{closing}{_END}", re.MULTILINE).search(self._text, begin)
        if not mark:
            raise invalid(
                self._line,
                f"the quote {quote} is never closed. Close it at the end of a line, "
                "where only a # comment may follow.",
            )
        text = self._text[begin : mark.start()]
        # The last line is judged whole, since its quote may be meant to open another value.
        lines = self._text[begin : mark.end()].split("\n")[1:]
        enclosed = (
            n for n, one in enumerate(lines, self._line + 1) if _LIKE_INSTRUCTION.match(one)
        )
        if numbers := ", ".join(map(str, enclosed)):
            problem = f"the quote {quote} takes in what looks like an instruction (line {numbers})."
            if re.search(closing, text) or not self._is_text:
                raise invalid(self._line, f"{problem} Close it at the end of an earlier line.")
            self._notify(f"{problem} If that is not meant as text, close the quote before it.")
        return _Value(text, mark.end(), quote)

    def _notify(self, text: str) -> None:
        self._report(notice(self._line, text))
