"""How much of a message may go to the log: no prompt, no answer and no generation's id."""

import re

from tenuto.core.errors import SettingsError, TemplateError

_MAX_CHARS = 400
# A message shows a client's value after "not", or as Python writes it: in quotes or brackets.
_VALUE = re.compile(r""", not |(?<!\w)b?['"]|[\[{]""")
# What a template or a schema's compiler says follows a colon or is in parentheses.
_OTHERS_WORDS = re.compile(r" \S+(: | \()")
_GENERATION_ID = re.compile(r"(?<=/generations/)[^/\s]+")


def reason_of(error: BaseException) -> str:
    message = str(error)
    refusal = isinstance(error, SettingsError | TemplateError)
    if refusal and (found := _OTHERS_WORDS.search(message, endpos=_MAX_CHARS)):
        message = f"{message[: found.start(1)]} ..."
    return f"{type(error).__name__}: {without_values(message)}"


def without_values(message: str) -> str:
    """On one line, and only up to where it may begin to quote a client."""
    kept, *rest = _VALUE.split(_GENERATION_ID.sub("*", message[:_MAX_CHARS]), maxsplit=1)
    return as_text(f"{kept.rstrip()} ..." if rest else kept)


def as_text(text: str) -> str:
    """With escapes for what could start a line of the log, or command a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
