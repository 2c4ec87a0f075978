"""What this package needs of a tokenizer."""

from collections.abc import Mapping
from typing import Protocol


class Vocabulary(Protocol):
    @property
    def bos(self) -> int | None: ...

    @property
    def eos(self) -> int | None: ...

    @property
    def wants_bos(self) -> bool:
        """Whether every prompt must start with `bos`."""

    @property
    def markers(self) -> Mapping[str, int]:
        """The tokens that give a prompt its structure, by their spelling."""

    def spelling(self, token: int) -> str:
        """How a template writes a marker."""

    def encode(self, text: str, *, markers: bool) -> list[int]:
        """The tokens of `text`, with no BOS. Without `markers`, a marker is spelled out as text."""
