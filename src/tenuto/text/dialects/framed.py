"""A dialect that is data: the fixed text around calls. `text/learning.py` finds it in a template.

section_open  head ARGUMENTS tail  separator  head ARGUMENTS tail  section_close
"""

import json
import re
from collections.abc import Collection
from dataclasses import asdict, astuple, dataclass, replace
from typing import Self

from tenuto.text.dialects.arguments import Arguments
from tenuto.text.dialects.dialect import (
    Call,
    Dialect,
    Schemas,
    after,
    as_call,
    read_json,
    write_json,
)
from tenuto.text.dialects.pattern import HOLE, ID, KEY, NAME, NUMBER, TAG, expression, filled, regex
from tenuto.text.lark import Lark, repeated

_TAGS = re.compile(rf"(?:\s*(?:{TAG}))+")


@dataclass(frozen=True)
class Frame:
    """All but the last two are patterns."""

    head: str  # has the tool's name
    tail: str = ""
    separator: str = ""
    section_open: str = ""  # without it, each call stands alone
    section_close: str = ""
    arguments: Arguments | None = None  # None for a JSON object
    ids_are_names: bool = False  # the template shows a call's id, and not its name

    def as_text(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Raises ValueError or TypeError unless `as_text` could have written it."""
        given = {**json.loads(text)}
        arguments = Arguments(**own) if (own := given.pop("arguments", None)) else None
        frame = cls(**given, arguments=arguments)
        "".join(frame.texts).encode()
        opens = (arguments.string_open, arguments.other_open) if arguments else ()
        if NAME not in frame.head or any(one.count(KEY) != 1 for one in opens):
            raise ValueError("a name or a key has no place")
        return frame

    @property
    def texts(self) -> tuple[str, ...]:
        own = (self.head, self.tail, self.separator, self.section_open, self.section_close)
        return own + (astuple(self.arguments)[:5] if self.arguments else ())


class Framed(Dialect):
    def __init__(self, frame: Frame, name: str = "") -> None:
        self._frame, self.name = frame, name or frame.as_text()
        self._start = (frame.section_open + frame.head).lstrip()
        self.texts = frame.texts
        # A section whose end is the end of the answer gets one that no model writes.
        self._close = frame.section_close.strip() or "\x7f"
        last = re.search(rf"(?:{TAG}|\x7f)\Z", self._close if frame.section_open else frame.tail)
        self.closer = last[0] if last else ""
        if HOLE.match(self._start.removeprefix(NAME)):
            raise ValueError("nothing shows where a call starts")

    def openers_for(self, tools: Schemas) -> tuple[str, ...]:
        """Its first tag, or where it has none before the name, each name with what is around it."""
        before, *rest = HOLE.split(self._start)
        if tag := re.match(rf"(?:{TAG})[a-z]*|<[^\s>\0-\4]+", before):
            return (tag[0],)
        if rest[0] != NAME or re.search(TAG, before):
            return (before.split()[0],)
        return tuple(f"{before}{name}{rest[1].split('{')[0].rstrip()}" for name in tools)

    def before_any(self, ends: Collection[str]) -> "Framed":
        frame = self._frame
        cut = re.compile(f"(?s)(?:{'|'.join(map(re.escape, ends)) or '(?!)'}).*")
        tail, close = (cut.sub("", text) for text in (frame.tail, frame.section_close))
        shorter = replace(frame, tail=tail, section_close=close.rstrip())
        return self if shorter == frame else Framed(shorter)

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        frame = self._frame
        call, at = self._read_call(text, after(regex(frame.section_open), text), tools)
        calls = [call]
        if not frame.section_open:
            return calls, at
        more = re.compile(rf"\s*{regex(frame.separator)}(?=\s*{regex(frame.head.lstrip(), tools)})")
        while following := more.match(text, at):
            call, at = self._read_call(text, following.end(), tools)
            calls.append(call)
        return calls, after(regex(self._close), text, at)

    def _read_call(self, text: str, at: int, tools: Schemas) -> tuple[Call, int]:
        frame = self._frame
        if not (head := re.compile(rf"\s*{regex(frame.head.strip(), tools)}").match(text, at)):
            raise ValueError("it names no tool")
        name, tail = head[1], regex(frame.tail.strip(), tools)
        if frame.arguments:
            arguments, at = frame.arguments.read(text, head.end(), tools.get(name, {}), tail)
        else:
            arguments, at = read_json(text, head.end())
        call = as_call({"name": name, "arguments": arguments})
        return call, after(tail, text, at) if tail else at

    def write(self, calls: list[Call]) -> str:
        frame, written = self._frame, []
        for number, (name, arguments) in enumerate(calls):
            holes = {NAME: name, ID: f"call{number:05}", NUMBER: str(number)}
            own = frame.arguments.write(arguments) if frame.arguments else write_json(arguments)
            written.append(filled(frame.head, holes) + own + filled(frame.tail, holes))
        return frame.section_open + frame.separator.join(written) + frame.section_close

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        frame = self._frame
        call = lark.either(self._call_rule(lark, name, schema) for name, schema in tools.items())
        calls = repeated(call, expression(lark, frame.separator), parallel)
        opening, close = (
            expression(lark, one) for one in (frame.section_open, frame.section_close)
        )
        return f"{opening} {calls} {close}"

    def _call_rule(self, lark: Lark, name: str, schema: Schemas) -> str:
        frame = self._frame
        own = frame.arguments.rule(lark, schema) if frame.arguments else lark.json(schema)
        return f"{expression(lark, frame.head, name)} {own} {expression(lark, frame.tail, name)}"

    def trigger(self, tools: Schemas) -> str:
        """Its tags and one character more. The grammar then starts before them."""
        if tags := _TAGS.match(self._start):
            more = self._start[tags.end() :].lstrip()
            following = r"\w" if HOLE.match(more) else re.escape(more[0])
            return rf"(?={regex(tags[0])}\s*{following})"
        return f"(?={'|'.join(map(re.escape, self.openers_for(tools)))})"

    def rest(self, lark: Lark, tools: Schemas) -> str:
        return self.rule(lark, tools, parallel=bool(self._frame.section_open))

    def template_id(self, call_id: str, name: str, number: int) -> str:
        return f"functions.{name}:{number}" if self._frame.ids_are_names else call_id
