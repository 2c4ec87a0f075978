"""Files that were copied from a chat or a web page, and JSON that people have typed."""

import json
import re
from typing import Any, NoReturn

from tenuto.core.errors import SettingsError

_FENCED = re.compile(r"(\s*+)```\w*+[^\S\n]*+(\n.*\n)```\s*+", re.DOTALL)
_MISTAKES = {  # by the text at which the parser stopped
    r"\Z": "the text ends too soon",
    r"//|/\*|#": "JSON has no comments",
    r"['“”\u2018\u2019]": 'JSON takes only straight " as quotes',
    r"True|False|None": "JSON writes true, false and null",
    r"[^\S \t\r\n]": "JSON takes only plain spaces",
}


def unfenced(text: str) -> str:
    """Without a Markdown code fence around all of it. Its lines keep their numbers."""
    fenced = _FENCED.fullmatch(text)
    return fenced[1] + fenced[2] if fenced else text


def parse_json(text: str, first_line: int = 1) -> Any:
    """A `SettingsError` gives the line and the cause."""

    def refuse(word: str) -> NoReturn:
        place = re.search(rf"[:,[]\s*({word})", text)
        raise json.JSONDecodeError(f"{word} is no number", text, place.start(1) if place else 0)

    try:
        return json.loads(text, parse_constant=refuse)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise SettingsError(f"line {line}: this is not JSON: {_cause(error)}.") from None
    except (ValueError, RecursionError):
        problem = "this is not JSON that can be read: it nests too deeply, or has a huge number."
        raise SettingsError(f"line {first_line}: {problem}") from None


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if re.match(r",\s*[]}]", before[-1:] + after) or re.match(r",\s*[]}]", after):
        return f"a comma comes before a closing bracket, at column {error.colno}"
    causes = (cause for pattern, cause in _MISTAKES.items() if re.match(pattern, after))
    return f"{next(causes, error.msg.removesuffix(' at'))}, at column {error.colno}"
