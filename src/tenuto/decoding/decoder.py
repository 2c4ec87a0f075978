"""What the engine and a decoder say to each other."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from tenuto.model import Logits, Model
from tenuto.sequence import Segment, Sequence


@dataclass(frozen=True, slots=True)
class Need:
    """The logits that follow each of the last `rows` of `tokens`, which are a whole context."""

    model: Model
    tokens: list[int]
    rows: int = 1


# Yields what it needs, is sent the logits, and returns what to commit. The logits are valid until
# the next yield. A round changes nothing outside itself, so it can be dropped at any point.
Round: TypeAlias = Generator[Need, Logits, Segment]


class Decoder(Protocol):
    @property
    def exact(self) -> bool:
        """Whether the same Sequence always leads to the same tokens."""

    def prepare(self, sequence: Sequence) -> None:
        """Does on the caller's thread the slow work that would else fall to the first round."""

    def round(self, sequence: Sequence) -> Round:
        """Chooses at least one token and at most `sequence.tokens_left`, or ends the answer."""
