"""How much of one generation's cached tokens another may reuse.

A cache hit shows in a reply's counts and in its timing. If every matching token were a hit, a
stranger could find "My PIN is 7391" by trying ten digits four times. So a match is rounded down to
a place that the cached text decides, and that no guesser can move: the end of a message, of the
prompt or of a finished answer, or a whole block into a long one. Only a reader who has the same
secret salt, or who has shown that it knows the whole conversation, reuses every token.

Everything that the engine does with another's cells must depend on `reusable` alone.
"""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import Self

from tenuto.core.sequence import Sequence

BLOCK_TOKENS = 64  # a long message is shared in pieces of this size, counted from its start


@dataclass(frozen=True, slots=True)
class Owner:
    """Whose tokens these are, and where they may be divided."""

    salt: str | None = None
    user: str | None = None
    system_tokens: int = 0  # of the system prompt and the tools, which all users have in common
    ends: tuple[int, ...] = ()  # of messages, of the prompt and of a finished answer; ascending
    prompt_tokens: int = 0
    quoted: str = ""  # the last answer in its conversation
    answer: str = ""  # its own, once that is finished
    generation: object = field(default_factory=object)

    @classmethod
    def of(cls, sequence: Sequence) -> Self:
        settings, length = sequence.settings, len(sequence.prompt)
        answers = (m.content for m in reversed(sequence.messages) if m.role == "assistant")
        return cls(
            settings.cache_salt,
            settings.user or None,
            sequence.system_tokens,
            tuple(sorted({sequence.system_tokens, *sequence.message_ends, length})),
            length,
            next(answers, "").strip(),
        )

    def in_other_tokens(self, prompt_tokens: int) -> Self:
        """For a team's model that reads a prompt of its own, in which only the end is known."""
        return replace(self, system_tokens=0, ends=(prompt_tokens,), prompt_tokens=prompt_tokens)

    def finished(self, length: int, answer: str) -> Self:
        """`answer` must be all that it wrote, or else empty."""
        return replace(self, ends=tuple(sorted({*self.ends, length})), answer=answer.strip())

    def reusable(self, reader: "Owner", tokens: list[int], wanted: list[int]) -> int:
        """How many of this owner's `tokens` the `reader` may have, who wants those in `wanted`."""
        if reader.salt != self.salt:
            return 0
        length = common_prefix(tokens, wanted)
        if reader.user != self.user:
            length = min(length, self.system_tokens)
        elif self._is_known_to(reader, length):
            return length
        ends_within = bisect_right(self.ends, length)
        start = self.ends[ends_within - 1] if ends_within else 0
        return length - (length - start) % BLOCK_TOKENS

    def _is_known_to(self, reader: "Owner", length: int) -> bool:
        """A chat's next turn repeats the whole prompt and answer, though maybe in other tokens."""
        next_turn = length >= self.prompt_tokens and self.answer and self.answer == reader.quoted
        return bool(self.salt or next_turn or reader.generation is self.generation)


def common_prefix(a: list[int], b: list[int]) -> int:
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
