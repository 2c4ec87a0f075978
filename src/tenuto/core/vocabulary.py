"""What prompts and decoders need of a tokenizer. The real one wraps libllama."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol


class InfillTokens(NamedTuple):
    """The markers of a model that can fill in the middle."""

    prefix: int | None
    suffix: int | None
    middle: int | None
    repository: int | None
    file: int | None


class Vocabulary(Protocol):
    size: int
    bos: int | None
    eos: int | None
    wants_bos: bool  # whether every prompt must start with `bos`

    @property
    def end_tokens(self) -> Collection[int]: ...

    @property
    def markers(self) -> Mapping[str, int]:
        """The tokens that give a prompt its structure, by their spelling."""

    def spelling(self, token: int) -> str:
        """How a template writes a marker."""

    def encode(self, text: str, *, markers: bool) -> list[int]:
        """The tokens of `text`, with no BOS. Without `markers`, a marker is spelled out as text."""

    def encode_continuation(self, text: str) -> list[int]:
        """The tokens of plain text in the middle of an answer."""

    def piece(self, token: int) -> bytes:
        """What `token` adds to an answer: maybe half a character, nothing for a control token."""
