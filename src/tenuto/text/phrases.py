"""Cuts streaming text into pieces that can be spoken one by one. Joined, they are the text.

Each cut is decided from the text before it and the one character after it, so how the text arrived
makes no difference. White space stays with the piece that it follows.
"""

import re
import unicodedata
from typing import Literal, TypeAlias

Unit: TypeAlias = Literal["phrase", "sentence"]

# Lengths are in Latin letters. The first phrase is short, so that speech starts soon. Later ones
# may grow with what has been said, since that is how much time there is to prepare them.
_FIRST_LENGTH, _MAX_LENGTH = 36, 240
_WIDE_LENGTH = 3  # a CJK character takes about as long to say as three letters

_CLOSERS = "\"')]}*_`»”’」』）】》"  # noqa: RUF001
_WIDE_STOPS, _WIDE_BREAKS = "。！？｡", "，、；："  # noqa: RUF001
_STOPS, _BREAKS = ".!?…।؟", ",;:—–،؛"  # noqa: RUF001
_ABBREVIATIONS = frozenset(
    "mr mrs ms dr prof sr jr st mt gen col capt lt sgt rev hon gov sen rep vs cf approx ca".split()  # noqa: SIM905
)
_BEFORE_NUMBERS = frozenset(
    "no nos fig eq vol ch sec p pp art jan feb mar apr jun jul aug sep sept oct nov dec".split()  # noqa: SIM905
)
_INITIALS = re.compile(r"(?:[^\W\d_]{1,2}\.)+[^\W\d_]|[A-HJ-Z]")  # e.g, Ph.D, and the J of J. Doe
_LIST_MARK = re.compile(r"\d{1,3}|[A-Za-z]|[ivx]{2,4}|[IVX]{2,4}")
_LAST_WORD = re.compile(r"[\w.]*$")
_TAIL = 32  # characters that a rule looks back from a full stop
_WINDOW = 256  # and that any rule sees, so that a character's cost is bounded


class Splitter:
    def __init__(self, unit: Unit = "phrase") -> None:
        self.unit = unit
        self._held: list[str] = []
        self._recent = ""  # the end of `_held`
        self._length = 0  # of `_held`
        self._has_words = False
        self._spoken = 0  # the length of earlier pieces
        self._list_number = 0

    @property
    def held(self) -> str:
        return "".join(self._held)

    def feed(self, text: str) -> list[str]:
        """The pieces that `text` completes."""
        pieces = []
        for character in text:
            if self._has_words and not character.isspace() and self._ends_before(character):
                pieces.append(self.flush())
            self._held.append(character)
            self._recent = self._recent[1 - _WINDOW :] + character
            self._length += _WIDE_LENGTH if _is_wide(character) else 1
            self._has_words |= character.isalnum()
        return pieces

    def flush(self) -> str:
        """What is held, as a piece of its own."""
        piece = self.held
        self._held, self._recent, self._has_words = [], "", False
        self._spoken, self._length = self._spoken + self._length, 0
        return piece

    def _ends_before(self, following: str) -> bool:
        text = self._recent.rstrip()
        gap = self._recent[len(text) :]
        core = text.rstrip(_CLOSERS)
        mark = core[-1:]
        if "\n" in gap or not mark:
            return bool(gap)
        if not gap and (following in _CLOSERS + _WIDE_STOPS + _STOPS or not _is_wide(mark)):
            return False  # inside a word, a number or a URL
        if mark in _WIDE_STOPS:
            return True
        if mark in _STOPS:
            return not following.islower() and (mark != "." or self._is_stop(core[:-1], following))
        if self.unit == "sentence" or (not gap and "://" in text.rsplit(maxsplit=1)[-1]):
            return False

        longest = min(_MAX_LENGTH, _FIRST_LENGTH + 2 * self._spoken)
        if mark in _BREAKS + _WIDE_BREAKS:
            in_number = not gap and core[-2:-1].isdigit() and following.isdigit()
            return self._length >= longest // 4 and not in_number
        return self._length >= longest and not mark.isdigit() and following.isalpha()

    def _is_stop(self, before: str, following: str) -> bool:
        """Whether a full stop after `before` ends a sentence."""
        tail = before[-_TAIL:]
        word = _LAST_WORD.findall(tail)[0]
        if word.lower() in _ABBREVIATIONS or _INITIALS.fullmatch(word):
            return False
        if word.lower() in _BEFORE_NUMBERS and following.isdigit():
            return False
        lead = tail.removesuffix(word).rstrip(" \t*_#(>-")
        expected = word.isdecimal() and int(word) == self._list_number + 1
        starts_line = not lead or lead.endswith("\n")
        inline = expected and (self._list_number > 0 or lead.endswith(":"))
        if _LIST_MARK.fullmatch(word) and (starts_line or inline):
            self._list_number = int(word) if word.isdecimal() else 0
            return False
        return True


def _is_wide(character: str) -> bool:
    """Chinese and Japanese, which put no spaces between words. Not Hangul, and not emoji."""
    is_hangul = "\uac00" <= character <= "\ud7af"
    wide = unicodedata.east_asian_width(character) in "WF" or character == "｡"
    return wide and not is_hangul and unicodedata.category(character) != "So"
