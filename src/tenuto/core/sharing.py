"""How much of one generation's cached tokens another may reuse.

A cache hit shows in a reply's counts and in its timing. If every matching token were a hit, a
stranger could find "My PIN is 7391" by trying ten digits four times. So a match is rounded down to
a place that neither of the two can move by itself: the end of a message, or a whole block into a
long one. That holds whichever comes first, the secret or the guess. Every token is reused only
within one secret salt, and by a chat's next turn.

Everything that the engine does with another's cells must depend on `reusable` and
`revised_by` alone.
"""

import hashlib
import json
from bisect import bisect_right
from collections import abc
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

from tenuto.core.image_tokens import whole
from tenuto.core.sequence import Sequence

Tokens: TypeAlias = abc.Sequence[int]  # two that are compared must be of one type

BLOCK_TOKENS = 64  # a long message is shared in pieces of this size, counted from its start


@dataclass(frozen=True, slots=True)
class Owner:
    """The generation that cached some tokens, and the places at which they may be shared.

    It may be stored, so it has only digests of secrets and of text.
    """

    salt: str | None = None
    user: str | None = None
    message_ends: tuple[int, ...] = ()  # the places after markers, ascending
    system_tokens: int = 0  # of the system prompt and the tools, which all users have in common
    prompt_tokens: int = 0
    all_tokens: int = 0  # with the answer's, once that is finished
    asked: str = ""  # a digest of its messages
    answered: str | None = None  # and of those with its answer
    follows: str | None = None  # the `answered` of the turn before it
    is_draft: bool = False  # it was only read ahead, and its author will send it again, revised
    lasting_tokens: int | None = None  # any beyond these are not worth keeping for long
    adapter: str = ""  # the SHA-256 of the one that the cells were computed with
    generation: object = field(default_factory=object)

    @classmethod
    def of(cls, sequence: Sequence) -> Self:
        settings, messages = sequence.settings, sequence.messages
        last = max((n for n, m in enumerate(messages) if m.role == "assistant"), default=0)
        texts = [(message.role, message.content) for message in messages]
        return cls(
            settings.cache_salt and _digest(settings.cache_salt),
            _digest(settings.user) if settings.user else None,
            sequence.message_ends,
            sequence.system_tokens,
            len(sequence.prompt),
            asked=_digest(texts),
            follows=_turn(_digest(texts[:last]), messages[last].content) if last else None,
            is_draft=settings.max_tokens == 0,
            lasting_tokens=sequence.lasting_tokens,
        )

    def in_other_tokens(self, prompt_tokens: int) -> Self:
        """For a team's model that reads a prompt of its own, in which only the end is known."""
        return replace(self, message_ends=(), system_tokens=0, prompt_tokens=prompt_tokens)

    def finished(self, all_tokens: int, answer: str) -> Self:
        """This owner once its answer has ended. `answer` is the whole text, or else empty."""
        return replace(self, all_tokens=all_tokens, answered=_turn(self.asked, answer))

    def reusable(self, reader: "Owner", tokens: Tokens, wanted: Tokens) -> int:
        """How many of this owner's `tokens` the `reader` may have, who wants those in `wanted`."""
        if (reader.salt, reader.adapter) != (self.salt, self.adapter):
            return 0
        return whole(tokens, self._shared(reader, tokens, wanted))

    def revised_by(self, reader: "Owner", tokens: Tokens, wanted: Tokens) -> int:
        """All that a draft has in common with a reader who repeats half of the rest, or else 0.

        That reader must take the draft over, and its other tokens go. So a stranger has one
        guess at it, and cannot improve on that.
        """
        if not (self.is_draft and self.is_same_user(reader)):
            return 0
        length, anyway = common_prefix(tokens, wanted), self.reusable(reader, tokens, wanted)
        return whole(tokens, length) if 2 * length >= len(tokens) + anyway else 0

    def is_same_user(self, other: "Owner") -> bool:
        """Of the same model."""
        return (self.salt, self.user, self.adapter) == (other.salt, other.user, other.adapter)

    def _shared(self, reader: "Owner", tokens: Tokens, wanted: Tokens) -> int:
        length = common_prefix(tokens, wanted)
        if reader.user != self.user:
            length = min(length, self.system_tokens, reader.system_tokens)
        elif self._is_known_to(reader, length):
            return length
        start = max(self._message_start(length), reader._message_start(length))
        own_ends = (self.system_tokens, self.prompt_tokens, self.all_tokens)
        agreed = [end for end in own_ends if end <= length and reader._ends_at(end)]
        return max([length - (length - start) % BLOCK_TOKENS, *agreed])

    def _is_known_to(self, reader: "Owner", length: int) -> bool:
        """Whether `reader` has the salt, is this generation, or is this chat's next turn."""
        repeats = reader.follows is not None and reader.follows == self.answered
        next_turn = repeats and length >= self.prompt_tokens
        return bool(self.salt or next_turn or reader.generation is self.generation)

    def _message_start(self, length: int) -> int:
        count = bisect_right(self.message_ends, length)
        return self.message_ends[count - 1] if count else 0

    def _ends_at(self, length: int) -> bool:
        """Whether its system prompt, its prompt or a message's text ends at `length`."""
        before_marker = self._message_start(length + 1) == length + 1
        return before_marker or length in (self.system_tokens, self.prompt_tokens)


def _turn(asked: str, answer: str) -> str | None:
    return _digest([asked, answer.strip()]) if answer.strip() else None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def common_prefix(a: Tokens, b: Tokens) -> int:
    """The length of the longest common start. Compares slices, which is far quicker than a loop."""
    low, high = 0, min(len(a), len(b))
    middle = high
    while low < high:
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low
