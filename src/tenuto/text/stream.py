"""An answer's bytes become its text. How the bytes were split never changes the result."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable


class Endings:
    """Finds where a text may be in the middle of one of some strings."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(strings)
        self._longest = max(map(len, self._sorted), default=0)

    def start_in(self, text: str) -> int:
        """Where the longest ending of `text` starts that one of them begins with.

        A caller lets go of what is before that, so each character is passed over only once.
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
        self.stopped = False
        self._stop = stop
        self._endings = Endings(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def feed(self, piece: bytes) -> str:
        """The text that `piece` makes certain."""
        return self._release(self._decoder.decode(piece), final=False)

    def flush(self) -> str:
        """What was still held back when the answer ended."""
        return self._release(self._decoder.decode(b"", final=True), final=True)

    def _release(self, new: str, *, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        matches = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            _, start = min(matches)
            return text[:start]
        certain = len(text) if final else self._endings.start_in(text)
        self._held = text[certain:]
        return text[:certain]
