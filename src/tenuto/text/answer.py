"""Divides an answer's bytes into thinking, content and tool calls.

How the bytes were split never changes the result: text is held back until no more of it can change
what it is. What starts like a call is held until it is a whole one, or else until the answer ends,
which makes it content. Held text is read only a bounded number of times, so the work is linear.
"""

import hashlib
import re
from copy import deepcopy
from dataclasses import dataclass, field

from tenuto.core.events import Text, ToolCall
from tenuto.core.sequence import Segment, Sequence, Shape, Thinking
from tenuto.text.dialects import DIALECTS, Call
from tenuto.text.stream import Endings, TextStream

_MAY_END_A_CALL = re.compile(r"[}\]>]")
_READINGS = 64  # of each character, on average: a long call may come late by a 64th of its length
_FALSE_STARTS = 16  # after so many openers that led to no call, the rest is content


class AnswerParser:
    def __init__(self, sequence: Sequence) -> None:
        shape = sequence.shape
        self._sequence = sequence
        self._stream = TextStream(sequence.settings.stop)
        self._thoughts = _Thoughts(shape.thinking) if shape.thinking else None
        self._calls = _Calls(shape) if shape.dialect else None
        self._call_count = 0

    @property
    def stopped(self) -> bool:
        """At a stop string, or after the only call that is allowed."""
        return self._stream.stopped or bool(self._calls and self._calls.stopped)

    def feed(self, segment: Segment) -> Text:
        """What `segment` makes certain."""
        return self._divide(self._stream.feed(segment.data), segment)

    def peek(self, data: bytes) -> str:
        """The text that `data` would make certain. The parser stays as it is."""
        shared = (self._sequence, self._sequence.shape, *DIALECTS.values())
        copy = deepcopy(self, {id(value): value for value in shared})
        return copy.feed(Segment("", (), data)).text

    def flush(self) -> Text:
        """What was still held back when the answer ended."""
        return self._divide(self._stream.flush(), None)

    def _divide(self, text: str, segment: Segment | None) -> Text:
        thinking, calls = "", list[Call]()
        if self._thoughts:
            thinking, text = self._thoughts.feed(text, final=not segment)
        if self._calls:
            text, calls = self._calls.feed(text, final=not segment)
        tokens, logprobs = (segment.tokens, segment.logprobs) if segment else ((), ())
        identified = tuple(map(self._identified, calls))
        return Text(text, tokens, logprobs, thinking, identified, segment.model if segment else "")

    def _identified(self, call: Call) -> ToolCall:
        """A restored generation gives the same ids, and another turn has another prompt."""
        sequence = self._sequence
        self._call_count += 1
        key = (sequence.seed, sequence.truncated_messages, self._call_count, sequence.prompt)
        return ToolCall(f"call_{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}", *call)


def _settles_nothing(new: str, held: str) -> bool:
    """White space after held white space can only wait with it."""
    return not new or (new.isspace() and held[-1:].isspace())


class _Thoughts:
    """Only an answer's start can be thinking. The white space around both tags is dropped."""

    def __init__(self, thinking: Thinking) -> None:
        self._start, self._end, begun = thinking
        self._endings = Endings([self._end])
        self._place = "inside" if begun else "before"
        self._after_tag = begun
        self._held = ""

    def feed(self, new: str, *, final: bool) -> tuple[str, str]:
        """Thinking, and the text that follows it."""
        if not final and _settles_nothing(new, self._held):
            self._held += new
            return "", ""
        text, self._held, thinking = self._held + new, "", ""
        if self._place == "before":
            if text.lstrip().startswith(self._start):
                text, self._place, self._after_tag = text.partition(self._start)[2], "inside", True
            elif self._start.startswith(text.lstrip()) and not final:
                self._held = text
                return "", ""
            else:
                self._place = "after"
        if self._place == "inside":
            thinking, ended, text = self._trimmed(text).partition(self._end)
            if ended:
                self._place, self._after_tag = "after", True
            elif not final:
                certain = len(thinking[: self._endings.start_in(thinking)].rstrip())
                thinking, self._held = thinking[:certain], thinking[certain:]
        return thinking.rstrip(), self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._after_tag and (text := text.lstrip()):
            self._after_tag = False
        return text


@dataclass
class _Parts:
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class _Calls:
    """The white space around a call is dropped."""

    def __init__(self, shape: Shape) -> None:
        self.stopped = False
        self._shape = shape
        self._dialect = dialect = DIALECTS[shape.dialect or ""]
        self._opener = re.compile("|".join(map(re.escape, dialect.openers)))
        self._endings = Endings(dialect.openers)
        self._after_call = self._after_prose = False
        self._held = ""
        self._in_call = False  # the held text starts like one
        self._may_have_ended = False  # since it was last read
        self._allowance = 0  # in characters that may be read in vain

    def feed(self, new: str, *, final: bool) -> tuple[str, list[Call]]:
        idle = _settles_nothing(new, self._held)
        self._held += new
        self._may_have_ended |= bool(_MAY_END_A_CALL.search(new))
        self._allowance += _READINGS * len(new)
        worth_reading = self._may_have_ended and self._allowance >= len(self._held)
        if not final and (not worth_reading if self._in_call else idle):
            return "", []
        found = self._divide(final)
        return found.content, found.calls

    def _divide(self, final: bool) -> _Parts:
        found, false_starts, self._in_call = _Parts(), 0, False
        while not self.stopped and (at := self._next_opener(found, final)) is not None:
            if self._take_calls(at, found, self._dialect.closer * final):
                continue
            if not final:
                self._in_call, self._may_have_ended = True, False
                self._allowance -= len(self._held)
                break
            false_starts += 1
            self._take_content(at + 1 if false_starts < _FALSE_STARTS else len(self._held), found)
        return found

    def _next_opener(self, found: _Parts, final: bool) -> int | None:
        """Takes the content before it, and says where in the held text it then is."""
        if self._after_call:
            self._held = self._held.lstrip()
        text = self._held
        opener = self._opener.search(text)
        at = opener.start() if opener else len(text) if final else self._endings.start_in(text)
        prose = len(text[:at].rstrip())
        closed = not self._dialect.follows_prose and (prose or self._after_prose)
        if closed or (final and not opener):
            self._take_content(len(text), found)
            return None
        self._take_content(prose, found)
        return at - prose if opener else None

    def _take_content(self, count: int, found: _Parts) -> None:
        if count:
            found.content += self._held[:count]
            self._held, self._after_call, self._after_prose = self._held[count:], False, True

    def _take_calls(self, at: int, found: _Parts, ending: str) -> bool:
        """`ending` is what the answer's end stands for: a stop string may have taken the closer."""
        try:
            calls, length = self._dialect.read(self._held[at:] + ending, self._shape.tools)
        except ValueError:
            return False
        if any(call.name not in self._shape.tools for call in calls):
            return False
        self.stopped = not self._shape.parallel
        found.calls += calls[:1] if self.stopped else calls
        self._held, self._after_call = self._held[at + length :], True
        return True
