"""What a pair is asked, and whether an answer is the expected one."""

import json
import random
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import dropwhile

from tenuto.core.errors import SettingsError
from tenuto.core.files import StrPath, expand, read_text
from tenuto.core.messages import Message, parse_messages
from tenuto.core.pasted import parse_json, unfenced
from tenuto.diagnose.calibration import table

_FIELDS = ("messages", "prompt", "question", "turns")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"|\s*\[\s*"')
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)", re.ASCII)


@dataclass(frozen=True, slots=True)
class Problem:
    messages: tuple[Message, ...]
    answer: str | None = None

    def is_answered_by(self, text: str) -> bool | None:
        """A number must be the text's last. Other answers may be anywhere, as whole words."""
        if self.answer is None:
            return None
        if _NUMBER.fullmatch(number := self.answer.strip("$%")):
            return [_value(found) for found in _NUMBER.findall(text)[-1:]] == [_value(number)]
        words = r"\s+".join(map(re.escape, self.answer.split()))
        pattern = rf"(?<![a-z0-9]){words}(?![a-z0-9])"  # not \b: some scripts have no spaces
        return bool(re.search(pattern, text, re.IGNORECASE))


# Time may run out after a few, so the first few differ the most.
BUILT_IN = tuple(
    Problem(parse_messages(text))
    for text in (
        "A ferry makes 6 crossings a day with 35 cars each. A car pays $12, and a crossing costs "
        "$150 to run. What is the profit in 5 days? Work it out step by step.",
        "Explain why bread dough rises, and what goes wrong if the kitchen is too cold.",
        "Write a Python function that merges the overlapping ranges in a list of (start, end).",
        "Write the opening of a story about a night porter who finds a door that is on no plan.",
        "Correct this note, and give me all of it: Our libary will be close on Monday, becuase the "
        "roof need repairs. Books that is due on that day can be returned untill Friday without a "
        "fine. We are sorry for the trubble, and hopes to see you soon.",
        "I have one weekend to learn to ride a bicycle. Give me a plan.",
        "Ines has 3 times as many stamps as Tom. Together they have 148. How many must she give "
        "him so that both have the same number? Show your work.",
        "Write an SQL query for the five customers who spent the most last year, and explain it.",
    )
)


def read_prompts(path: StrPath) -> list[Problem]:
    """A file's prompts in a fixed shuffle: files are often sorted, and time may run out."""
    text, suffix = unfenced(read_text(path)), expand(path).suffix.lower()
    try:
        prompts = [_prompt_at(place, item) for place, item in _items(text, suffix)]
    except SettingsError as error:
        raise SettingsError(f"{path}, {error}") from None
    if not prompts:
        raise SettingsError(f"{path} holds no prompts. Put one on each line.")
    random.Random(0).shuffle(prompts)
    return prompts


def _items(text: str, suffix: str) -> Iterator[tuple[str, object]]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text)
    spans_lines = is_json and lines and lines[0][1].rstrip().endswith(("[", "{", ","))
    if isinstance(whole := parse_json(text) if spans_lines else _parsed(text), list | dict):
        items = whole if isinstance(whole, list) else [whole]
        yield from ((f"item {number}", item) for number, item in enumerate(items, 1))
    elif is_json:
        yield from ((f"line {number}", parse_json(line, number)) for number, line in lines)
    elif (rows := _rows(text, named_table=suffix in table.SUFFIXES)) is not None:
        yield from ((f"line {number}", row) for number, row in rows)
    else:
        yield from ((f"line {number}", line.strip()) for number, line in lines)


def _rows(text: str, *, named_table: bool) -> list[tuple[int, dict[str, str]]] | None:
    """The rows of a table with their line numbers, or None if the text is no table."""
    header = table.find_header(text)
    if header and (named_table or table.is_evident(header, text)):
        return list(table.rows(text, header))
    if named_table and text.strip():
        raise SettingsError(
            "line 1: no column is named prompt. Begin with a header such as: prompt,answer. "
            "Or, for one prompt on each line, give the file a name that ends in .txt."
        )
    return None


def _parsed(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _prompt_at(place: str, item: object) -> Problem:
    try:
        return _prompt(item)
    except SettingsError as error:
        raise SettingsError(f"{place}: {error}") from None


def _prompt(item: object) -> Problem:
    fields = {k.lower(): v for k, v in item.items()} if isinstance(item, dict) else {"prompt": item}
    asked = next((fields[name] for name in _FIELDS if fields.get(name)), None)
    if isinstance(asked, list) and isinstance(asked[0], str):  # later turns need the first's answer
        asked = asked[0]
    if not (isinstance(asked, list) or (isinstance(asked, str) and asked.strip())):
        raise SettingsError(f"there is no prompt. Give one of the fields {', '.join(_FIELDS)}.")
    # A saved conversation ends with the answer that it got.
    backwards = list(dropwhile(lambda one: one.role == "assistant", parse_messages(asked)[::-1]))
    if not backwards:
        raise SettingsError("only the assistant speaks. Add a message of the user's.")
    return Problem(tuple(backwards[::-1]), _expected(fields.get("answer")))


def _expected(answer: object) -> str | None:
    if answer is None:
        return None
    if not isinstance(answer, str | int | float) or answer != answer:  # pandas writes NaN
        raise SettingsError(f"answer must be a text or a number, not {answer!r:.80}.")
    text = str(answer).rpartition("####")[2].strip()  # GSM8K's working comes before that
    return _as_number(text) or text or None


def _as_number(text: str) -> str | None:
    """A number in plain ASCII digits, however a spreadsheet wrote it. None for other text."""
    wide = (unicodedata.east_asian_width(char) == "F" for char in text)
    plain = (unicodedata.normalize("NFKC", text) if any(wide) else text).replace("\u2212", "-")
    if re.fullmatch(r"\([\d.,]+\)|[\d.,]+-", plain):
        raise SettingsError(
            f"the answer {text:.40} may be a negative number. Write it as -12 or as 12."
        )
    if re.fullmatch(r"-?\d+(?:\.\d+)?e[+-]\d{1,3}", plain, re.IGNORECASE | re.ASCII):
        return f"{Decimal(plain):f}"
    return plain if _NUMBER.fullmatch(plain) else None


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
