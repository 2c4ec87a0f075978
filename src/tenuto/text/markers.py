"""Keeps the markers that a template writes apart from those that a message merely spells.

Before rendering, a tag goes in front of every place in a message where a marker starts, or could
start once the template has cut and joined the text. After rendering, a tagged marker is plain text.

- Tags are lone surrogates, which valid text cannot hold, so they cannot be forged.
- The marker itself stays whole, so a template can still drop old reasoning at `</think>`.
- A whole marker's tag is its own. Left behind by such a cut, it does not claim the next marker.
- A tag can still get in the way of `strip`, so the text itself comes from a rendering without tags.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tenuto.core.messages import valid_text
from tenuto.core.vocabulary import Vocabulary

_BRACKETS = "<["
_ANY = "\udc00"  # the tag of a bracket that starts no marker yet
_TAGS = re.compile("[\udc00-\udfff]")


class _Marker(NamedTuple):
    at: int
    marker: str
    tagged: bool


class Markers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokens = vocabulary.markers
        lengths = defaultdict(set)
        for marker in self._tokens:
            lengths[marker[0]].add(len(marker))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        self._starts = re.compile("|".join(map(re.escape, self._lengths)) or "(?!)")

    def tagged(self, value: Any) -> Any:
        """A copy of a JSON value, with tags in all its text."""
        match value:
            case str():
                return self._starts.sub(lambda start: self._tag_at(start) + start[0], value)
            case list():
                return [self.tagged(item) for item in value]
            case dict():
                return {self.tagged(key): self.tagged(item) for key, item in value.items()}
        return value

    def encode(self, text: str, tagged_text: str) -> list[int]:
        """The tokens of a template's output, given what it wrote without tags and with them."""
        encode = self._vocabulary.encode
        text, found = self._attribute(valid_text(text), tagged_text)
        tokens: list[int] = []
        done = 0
        for before, start, end in _plain_stretches(found, len(text)):
            plain = text[start:end]
            if before and encode(before + "\n", markers=True) == encode(before, markers=True):
                plain = plain.lstrip()  # Phi-3's markers swallow the white space after them
            tokens += encode(text[done:start], markers=True) + encode(plain, markers=False)
            done = end
        return tokens + encode(text[done:], markers=True)

    def _attribute(self, text: str, tagged_text: str) -> tuple[str, list[_Marker]]:
        """The text to use and its markers. If the two renderings differ in those, tags decide."""
        stripped = valid_text(_TAGS.sub("", tagged_text))
        # For each position in the stripped text, the tag that stood before it.
        tags = {tag.start() - n: tag[0] for n, tag in enumerate(_TAGS.finditer(tagged_text))}
        with_tags, without = self._find(stripped, tags), self._find(text, {})
        if [found.marker for found in with_tags] != [found.marker for found in without]:
            return stripped, with_tags
        return text, [a._replace(at=b.at) for a, b in zip(with_tags, without, strict=True)]

    def _find(self, text: str, tags: dict[int, str]) -> list[_Marker]:
        return [
            _Marker(start.start(), marker, tags.get(start.start()) in (_ANY, self._own_tag(marker)))
            for start in self._starts.finditer(text)
            if (marker := self._marker_at(start))
        ]

    def _marker_at(self, start: re.Match[str]) -> str:
        """The longest marker that starts there, if any."""
        text, at = start.string, start.start()
        candidates = (text[at : at + length] for length in self._lengths[start[0]])
        return next(filter(self._tokens.__contains__, candidates), "")

    def _tag_at(self, start: re.Match[str]) -> str:
        if marker := self._marker_at(start):
            return self._own_tag(marker)
        return _ANY if start[0] in _BRACKETS else ""

    def _own_tag(self, marker: str) -> str:
        return chr(ord(_ANY) + 1 + self._tokens[marker] % 1023)


def _plain_stretches(found: list[_Marker], length: int) -> Iterator[tuple[str, int, int]]:
    """The stretches between the template's markers that hold a tagged one.

    Each is given as the marker before it, its start and its end.
    """
    before, start, has_tagged = "", 0, False
    for at, marker, tagged in found:
        if at < start:
            continue
        if tagged:
            has_tagged = True
            continue
        if has_tagged:
            yield before, start, at
        before, start, has_tagged = marker, at + len(marker), False
    if has_tagged:
        yield before, start, length
