"""A small model's guess at an answer, and how much of it to show. No threads, and no clock.

It is all text, so the two models need not share a tokenizer. The guess and the committed text
always agree as far as both go. What has been shown stays until it is confirmed or contradicted.
"""

import re
from os.path import commonprefix

CAUTION = 8.0
EVEN_CAUTION = 12  # at which a preview must be as likely right as wrong
OPENING_TOKENS = 2  # shown before the answer begins, however doubtful
MAX_SHOWN_TOKENS = 20
RESERVE_TOKENS = 4  # beyond those shown, to follow at once when a doubtful one is confirmed

# Scripts without spaces (from Thai to Myanmar, and East Asia's) may be cut anywhere.
_LETTER = r"(?:[^\W\u0e00-\u109f\u2e80-\ua4cf]|['\u2019])"
_IN_A_WORD = re.compile(_LETTER * 2)
_UNFINISHED = re.compile(rf"\s*{_LETTER}*\Z")
_LONGEST_WORD = 40


class Guess:
    def __init__(self, caution: float = CAUTION) -> None:
        self._caution = caution
        self._committed = ""
        self._text = ""  # the whole answer, as guessed
        self._tokens: list[tuple[int, float]] = []  # those still ahead: end in `_text`, probability
        self._shown_to = 0
        self._missed_at = -1  # where the small model was last wrong
        self._prefill: str | None = None  # of the latest attempt
        self._writing = False  # whether that attempt is of any use still
        self._ended = False

    def commit(self, text: str) -> None:
        self._committed += text
        self._compare()

    def begin(self) -> str | None:
        """The start of an answer for the small model to continue. None lets it rest."""
        if self._ended or len(self._tokens) >= self._worth_showing() + RESERVE_TOKENS:
            return None
        prefill = self._next_prefill()
        if prefill == self._prefill:  # the last attempt led nowhere, and so would this one
            return None
        self._tokens = [(end, chance) for end, chance in self._tokens if end <= len(prefill)]
        self._text = self._prefill = prefill
        self._writing = True
        return prefill

    def add(self, text: str, probability: float) -> bool:
        """Takes the small model's next token, or none for its end. Says whether to go on."""
        if self._writing:
            self._text += text
            self._tokens += [(len(self._text), probability)] if text else []
            self._ended = not text
            self._compare()
        return self._writing

    def show(self) -> str:
        """The text to show after the committed text."""
        ends = (end for end, _ in self._tokens[: self._worth_showing()] if self._ends_a_word(end))
        self._shown_to = max([self._shown_to, *ends])
        return self._text[len(self._committed) : self._shown_to]

    def _compare(self) -> None:
        committed, text = self._committed, self._text
        if text.startswith(committed) or (committed.startswith(text) and not self._ended):
            self._tokens = [(end, chance) for end, chance in self._tokens if end > len(committed)]
            return
        self._text = commonprefix([committed, text])  # noqa: RUF071
        self._missed_at = len(self._text)
        self._tokens, self._shown_to, self._writing, self._ended = [], 0, False, False

    def _next_prefill(self) -> str:
        """A token holds a space and the word after it, so a prefill should end before both.

        Where the small model has just been wrong, it would be wrong again, so there the prefill
        is all of the known text.
        """
        if len(self._text) > len(self._committed):
            start = len(self._text.rstrip())
        else:
            unfinished = _UNFINISHED.search(self._committed[-_LONGEST_WORD:])
            start = len(self._committed) - len(unfinished[0] if unfinished else "")
            start = max(start, len(self._text))
        known = max(self._committed, self._text, key=len)
        return known[:start] if start > self._missed_at else known

    def _worth_showing(self) -> int:
        """How many tokens to show: a guess helps while it stays, and harms if it is taken back.

        The preview ends where its expected time on screen, counted in the main model's tokens,
        falls below `caution` times the risk of being wrong. So a doubtful token is not shown if
        the main model is about to decide it. It also ends where it is too unlikely as a whole:
        such words are on screen for long, but seldom stay.
        """
        chance, standing = 1.0, 0.0 if self._committed else self._caution
        least, free = (
            self._caution / (self._caution + EVEN_CAUTION),
            0 if self._committed else OPENING_TOKENS,
        )
        for count, (_, probability) in enumerate(self._tokens):
            standing += chance
            chance *= probability
            too_risky = chance < least or standing < self._caution * (1 - chance)
            if (too_risky and count >= free) or count == MAX_SHOWN_TOKENS:
                return count
        return len(self._tokens)

    def _ends_a_word(self, end: int) -> bool:
        last, following = self._text[end - 1], self._text[end : end + 1]
        unknown = " " if self._ended else "a"
        return not (last.isspace() or _IN_A_WORD.match(last + (following or unknown)))
