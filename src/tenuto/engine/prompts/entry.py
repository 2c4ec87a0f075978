"""What the prompt cache records of one conversation."""

import hashlib
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

from tenuto.core.image_tokens import whole
from tenuto.core.model import Data
from tenuto.core.sharing import Owner, common_prefix

PIECE_TOKENS = 128
SUFFIX = ".entry"


class Piece(NamedTuple):
    """The cells from `start` to `stop`. Conversations that begin alike have the same first ones."""

    start: int
    stop: int
    name: str


@dataclass(frozen=True, eq=False)
class Entry:
    tokens: "array[int]"
    owner: Owner
    checkpoints: tuple[int, ...]  # their lengths, ascending
    in_pieces: bool  # otherwise it is one piece, which can be cut only at a checkpoint

    @classmethod
    def decode(cls, data: Data) -> Self:
        line, _, tokens = data.partition(b"\n")
        owner, checkpoints, in_pieces = json.loads(line)
        owner["message_ends"] = tuple(owner["message_ends"])
        return cls(array("i", tokens), Owner(**owner), tuple(checkpoints), in_pieces)

    def encode(self) -> bytes:
        names = [field.name for field in fields(Owner) if field.name != "generation"]
        owner = {name: getattr(self.owner, name) for name in names}
        line = json.dumps([owner, self.checkpoints, self.in_pieces])
        return f"{line}\n".encode() + self.tokens.tobytes()

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()[:40] + SUFFIX

    @cached_property
    def pieces(self) -> list[Piece]:
        size, length = PIECE_TOKENS if self.in_pieces else len(self.tokens), len(self.tokens)
        stops = sorted({*(whole(self.tokens, n) for n in range(size, length, size)), length} - {0})
        names = self._names(stops, f"{PIECE_TOKENS if self.in_pieces else 'all'}.cells")
        return list(map(Piece, (0, *stops), stops, names))

    @cached_property
    def checkpoint_names(self) -> dict[int, str]:
        names = self._names(list(self.checkpoints), "checkpoint")
        return dict(zip(self.checkpoints, names, strict=True))

    @property
    def names(self) -> list[str]:
        """Of all its copies. Its own is last, so that it is seldom found before the others."""
        return [*(piece.name for piece in self.pieces), *self.checkpoint_names.values(), self.name]

    def reach(self, length: int) -> int:
        """What a cut to `length` would keep."""
        if self.in_pieces or length == len(self.tokens):
            return length
        return max((point for point in self.checkpoints if point <= length), default=0)

    def is_outdated_by(self, other: "Entry") -> bool:
        """Whether that is a later turn of this conversation."""
        ours, theirs = self.owner, other.owner
        is_later = ours.prompt_tokens < theirs.prompt_tokens or ours.generation is theirs.generation
        repeated = min(ours.prompt_tokens, len(self.tokens))
        is_same = ours.is_same_user(theirs)
        return is_same and is_later and common_prefix(self.tokens, other.tokens) >= repeated

    def _names(self, lengths: list[int], suffix: str) -> Iterator[str]:
        digest = hashlib.sha256(json.dumps([self.owner.salt, self.owner.adapter]).encode())
        for start, stop in zip((0, *lengths), lengths, strict=False):
            digest.update(self.tokens[start:stop])
            yield f"{digest.hexdigest()[:40]}.{suffix}"
