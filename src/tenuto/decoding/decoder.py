"""The protocol between the engine and a decoder."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from tenuto.core.model import Adapter, Head, Logits, Model, Tiles
from tenuto.core.sequence import Segment, Sequence


@dataclass(frozen=True, slots=True)
class Need:
    """A request for the logits after each of the last `rows` of `tokens`, a whole context."""

    model: Model
    tokens: list[int]
    rows: int = 1
    tentative: int = 0  # of the last tokens, which may yet be taken back
    aside: bool = False  # it only assists another model, so it is no part of reading the prompt
    preview: bytes = b""  # what will probably be committed, to show meanwhile
    adapter: Adapter | None = None
    tiles: Tiles | None = None  # of the images among the tokens
    head: Head | None = None
    shortlist: bytes = b""  # as in a Span


# Yields what it needs, is sent the logits, and returns what to commit: a segment for each token.
# The logits are valid until the next yield. A round changes nothing that decides a token, so it
# can be dropped at any point. What it returns may depend on timing in its length alone.
Round: TypeAlias = Generator[Need, Logits, list[Segment]]


class Decoder(Protocol):
    exact: bool  # whether the same Sequence always leads to the same tokens

    def prepare(self, sequence: Sequence) -> None:
        """Does slow setup, such as compiling a grammar, on the caller's thread."""

    def round(self, sequence: Sequence) -> Round:
        """Chooses at most `sequence.tokens_left` tokens, and none only if its context is full."""
