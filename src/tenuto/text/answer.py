"""Divides an answer's bytes into thinking, content and tool calls.

How the bytes were split never changes the result: text is held back until no more of it can change
what it is. What starts like a call is held until it is a whole one, or else until the answer ends,
which makes it content. Held text is read only a bounded number of times, so the work is linear.
"""

import codecs
import hashlib
import re
from bisect import bisect_left
from collections.abc import Iterable
from copy import deepcopy

from tenuto.core.events import Text, ToolCall
from tenuto.core.sequence import Segment, Sequence, Thinking
from tenuto.text.dialects import Call, Dialect, dialect_named
from tenuto.text.dialects.dialect import Schemas

_MAY_END_A_CALL = re.compile(r"[}\]>]")
_READS_PER_CHAR = 64  # on average, so a long call may come late by a 64th of its length
_FALSE_STARTS = 16  # after so many openers that led to no call, the rest is content


class AnswerParser:
    def __init__(self, sequence: Sequence) -> None:
        shape = sequence.shape
        self._sequence = sequence
        self._stream = TextStream(sequence.settings.stop)
        self._thinking = shape.thinking and _ThinkingParser(shape.thinking, shape.wrappers)
        self._dialect = dialect = dialect_named(shape.dialect) if shape.dialect else None
        self._calls = dialect and _CallParser(dialect, shape.tools, shape.parallel)
        self._unwrapper = _Unwrapper(shape.wrappers) if shape.wrappers else None
        self._call_count = 0

    @property
    def stopped(self) -> bool:
        """At a stop string, or after the only call that is allowed."""
        return self._stream.stopped or bool(self._calls and self._calls.stopped)

    @property
    def stop(self) -> str:
        return self._stream.found

    def feed(self, segment: Segment, *, final: bool = False) -> Text:
        """What `segment` makes certain."""
        thinking, text, calls = "", self._stream.feed(segment.data, final=final), list[Call]()
        if self._thinking:
            thinking, text = self._thinking.feed(text, final=final)
        if self._calls:
            text, calls = self._calls.feed(text, final=final)
        if self._unwrapper:
            text = self._unwrapper.feed(text, final=final or self.stopped)
        identified = tuple(map(self._identified, calls))
        return Text(text, segment.tokens, segment.logprobs, thinking, identified, segment.model)

    def peek(self, data: bytes) -> str:
        """The text that `data` would make certain. The parser stays as it is."""
        shared = (self._sequence, self._sequence.shape.tools, self._dialect)
        copy = deepcopy(self, {id(value): value for value in shared})
        return copy.feed(Segment("", (), data)).text

    def flush(self) -> Text:
        """What was still held back when the answer ended."""
        return self.feed(Segment("", (), b""), final=True)

    def _identified(self, call: Call) -> ToolCall:
        """Gives a call an id that is the same after a restore, and differs between turns."""
        sequence = self._sequence
        self._call_count += 1
        key = (sequence.seed, sequence.truncated_messages, self._call_count, sequence.prompt)
        return ToolCall(f"call_{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}", *call)


def split_calls(
    text: str, dialect: Dialect, tools: Schemas, wrappers: tuple[str, ...]
) -> tuple[str, list[Call]]:
    """The content and the calls in a whole answer."""
    content, calls = _CallParser(dialect, tools, parallel=True).feed(text, final=True)
    return _Unwrapper(wrappers).feed(content, final=True), calls


class PartialMatcher:
    """Finds an incomplete occurrence of any of `strings` at the end of a text."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(strings)
        self._longest = max(map(len, self._sorted), default=0)

    def start_in(self, text: str) -> int:
        """The start of the longest suffix of `text` that is a prefix of one of the strings.

        Callers drop the text before that index, so each character is scanned only once.
        """
        for start in range(max(0, len(text) - self._longest), len(text)):
            ending = text[start:]
            at = bisect_left(self._sorted, ending)
            if at < len(self._sorted) and self._sorted[at].startswith(ending):
                return start
        return len(text)


class TextStream:
    """Decodes UTF-8 and ends before the first stop string to be completed.

    Half a character, or what may become a stop string, is held back until more bytes settle it.
    """

    def __init__(self, stop: tuple[str, ...] = ()) -> None:
        self.stopped, self.found = False, ""
        self._stop = stop
        self._partial = PartialMatcher(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def feed(self, piece: bytes, *, final: bool = False) -> str:
        """The text that `piece` makes certain. If it is `final`, nothing is held back."""
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(piece, final)
        matches = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.stopped, self.found = True, text[start:end]
            return text[:start]
        certain = len(text) if final else self._partial.start_in(text)
        self._held = text[certain:]
        return text[:certain]


def _changes_nothing(new: str, held: str) -> bool:
    """Whether `new` is empty, or only adds to white space that is already held back."""
    return not new or (new.isspace() and held[-1:].isspace())


class _ThinkingParser:
    """Only an answer's start can be thinking. The white space around both tags is dropped."""

    def __init__(self, thinking: Thinking, wrappers: tuple[str, ...]) -> None:
        start, self._end, begun = thinking
        # Where an answer is a row of messages, the next may be thinking again.
        self._starts, self._restarts = [start], [wrapper + start for wrapper in wrappers]
        self._partial = PartialMatcher([self._end])
        self._place = "inside" if begun else "before"
        self._after_tag = begun
        self._held = ""

    def feed(self, new: str, *, final: bool) -> tuple[str, str]:
        """Thinking, and the text that follows it."""
        if not final and _changes_nothing(new, self._held):
            self._held += new
            return "", ""
        text, self._held, thinking = self._held + new, "", ""
        while self._place != "after":
            if self._place == "before":
                start = next((s for s in self._starts if text.lstrip().startswith(s)), None)
                if start:
                    text, self._place, self._after_tag = text.partition(start)[2], "inside", True
                elif not final and any(s.startswith(text.lstrip()) for s in self._starts):
                    self._held = text
                    return thinking, ""
                else:
                    self._place = "after"
                continue
            thought, ended, text = self._trimmed(text).partition(self._end)
            if not (ended or final):
                certain = len(thought[: self._partial.start_in(thought)].rstrip())
                thought, self._held = thought[:certain], thought[certain:]
            thinking += thought.rstrip()
            if not ended:
                return thinking, ""
            self._starts, self._after_tag = self._restarts, True
            self._place = "before"
        return thinking, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._after_tag and (text := text.lstrip()):
            self._after_tag = False
        return text


class _Unwrapper:
    """Drops the markup around content. Of two that start alike, the longer counts."""

    def __init__(self, wrappers: tuple[str, ...]) -> None:
        longest_first = sorted(wrappers, key=len, reverse=True)
        self._wrapper = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._partial = PartialMatcher(wrappers)
        self._held = ""

    def feed(self, new: str, *, final: bool) -> str:
        text, content, at = self._held + new, "", 0
        while True:
            certain = len(text) if final else at + self._partial.start_in(text[at:])
            wrapper = self._wrapper.search(text, at)
            if not wrapper or wrapper.start() >= certain:
                self._held = text[certain:]
                return content + text[at:certain]
            content, at = content + text[at : wrapper.start()], wrapper.end()


class _CallParser:
    """Separates tool calls from content. The white space around a call is dropped."""

    def __init__(self, dialect: Dialect, tools: Schemas, parallel: bool) -> None:
        self.stopped = False
        self._dialect, self._tools, self._parallel = dialect, tools, parallel
        openers = dialect.openers_for(tools)
        self._opener = re.compile("|".join(map(re.escape, openers)))
        self._partial = PartialMatcher(openers)
        self._after_call = self._after_prose = False
        self._held = ""
        self._in_call = False  # the held text starts like one
        self._may_have_ended = False  # since it was last read
        self._allowance = 0  # in characters that may be read in vain
        self._content, self._calls = "", list[Call]()  # found by the latest `feed`

    def feed(self, new: str, *, final: bool) -> tuple[str, list[Call]]:
        idle = _changes_nothing(new, self._held)
        self._held += new
        self._may_have_ended |= bool(_MAY_END_A_CALL.search(new))
        self._allowance += _READS_PER_CHAR * len(new)
        worth_reading = self._may_have_ended and self._allowance >= len(self._held)
        if not final and (not worth_reading if self._in_call else idle):
            return "", []
        self._content, self._calls, self._in_call, false_starts = "", [], False, 0
        while not self.stopped and (at := self._next_opener(final)) is not None:
            if self._take_calls(at, self._dialect.closer * final):
                continue
            if not final:
                self._in_call, self._may_have_ended = True, False
                self._allowance -= len(self._held)
                break
            false_starts += 1
            self._take_content(at + 1 if false_starts < _FALSE_STARTS else len(self._held))
        return self._content, self._calls

    def _next_opener(self, final: bool) -> int | None:
        """Takes the content before the next opener, and returns the opener's index."""
        if self._after_call:
            self._held = self._held.lstrip()
        text = self._held
        opener = self._opener.search(text)
        at = opener.start() if opener else len(text) if final else self._partial.start_in(text)
        prose = len(text[:at].rstrip())
        closed = not self._dialect.follows_prose and (prose or self._after_prose)
        if closed or (final and not opener):
            self._take_content(len(text))
            return None
        self._take_content(prose)
        return at - prose if opener else None

    def _take_content(self, count: int) -> None:
        if count:
            self._content += self._held[:count]
            self._held, self._after_call, self._after_prose = self._held[count:], False, True

    def _take_calls(self, at: int, ending: str) -> bool:
        """Whether calls start at `at`. `ending` replaces a closer that a stop string took."""
        try:
            calls, length = self._dialect.read(self._held[at:] + ending, self._tools)
        except ValueError:
            return False
        if any(call.name not in self._tools for call in calls):
            return False
        self.stopped = not self._parallel
        self._calls += calls[:1] if self.stopped else calls
        self._held, self._after_call = self._held[at + length :], True
        return True
