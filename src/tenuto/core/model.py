"""What the engine asks of a model. The real one wraps libllama; tests script their own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = NDArray[np.float32]  # [row, token]
Vectors: TypeAlias = NDArray[np.float32]
Data: TypeAlias = bytes | bytearray

SHORTLIST_BLOCK = 32  # tokens for each byte of a shortlist


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter's GGUF. It changes every cell, so it is part of what the cells hold."""

    sha256: str
    path: Path = field(compare=False)
    size_bytes: int = field(compare=False)


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    """A part of an image, as the vectors that a model reads in place of tokens."""

    vectors: NDArray[np.float32]
    places: NDArray[np.int32]  # each one's four coordinates, if the tile is at position 0
    shifts: NDArray[np.int32]  # what those gain with each position that it is moved
    positions: int  # that it takes
    causal: bool  # otherwise its vectors all see each other, and must share a step


class Tiles(Protocol):
    """Those of one prompt, by their starts in it."""

    def at(self, start: int) -> Tile | None:
        """None until it is encoded."""

    def encode(self, start: int, seconds: float) -> float:
        """Goes on with it for about that long. Says how many tokens' worth is done."""


class Head(Protocol):
    """One generation's use of its model's MTP head, which learns from the spans that carry it."""

    @property
    def seconds(self) -> float:
        """That a guess takes."""

    def guess(self, tokens: list[int], sure: int, shortlist: bytes) -> Vectors | None:
        """Logits for the token after `tokens`, of which the first `sure` are committed. It goes
        place by place from there, and gives None if it has missed one."""


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens that continue the `start` tokens of a slot. The last `rows` of them yield logits."""

    slot: int
    start: int
    tokens: Sequence[int]
    rows: int = 0
    adapter: Adapter | None = None  # the same for all spans of a step
    tile: Tile | None = None  # whose vectors the tokens stand for, from `tile_offset` on
    tile_offset: int = 0
    head: Head | None = None
    shortlist: bytes = b""  # for a guess: a block of tokens whose byte is 0 may get minus infinity


@dataclass(frozen=True, slots=True)
class State:
    """A copy of a slot that held `tokens`."""

    tokens: tuple[int, ...]
    data: Data = field(repr=False)
    adapter: str = ""  # its SHA-256


@dataclass(eq=False)
class Checkpoint:
    """The part of a slot that later tokens overwrite, as it was after `length` tokens."""

    length: int
    data: Data = field(repr=False)


@dataclass(frozen=True, slots=True)
class Capacity:
    context: int  # tokens in one slot
    cells: int  # tokens in all slots together
    slots: int = 1
    step_tokens: int = 512  # in one call of `forward`
    step_rows: int = 64
    checkpoint_bytes: int = 0  # for all checkpoints; none for a model that can always rewind
    window: int = 0  # cells that going back to a checkpoint copies, and so no longer shares
    window_cells: int = 0  # that a slot keeps in its sliding-window layers; 0 for all
    replays: bool = False  # a recurrent state goes back to any token after a fallback
    paged: bool = False  # each step waits for the disk, so a long one costs little more
    in_pieces: bool = False  # any run of a slot's cells can be copied out, and added again
    copies_bytes: int = 0  # of RAM, for conversations that have left their slots


class Model(Protocol):
    """Weights, and a pool of KV cells that is divided among slots. Used by one thread at a time."""

    capacity: Capacity

    def forward(self, spans: Sequence[Span]) -> list[Logits]:
        """Computes all spans in one step. The logits are valid until the next call."""

    def can_rewind(self, slot: int, length: int) -> bool:
        """Whether the slot could go on from its first `length` tokens without a checkpoint."""

    def rewind(self, slot: int, length: int, checkpoint: Checkpoint | None = None) -> int:
        """Keeps a slot's first `length` tokens, else the checkpoint's, else none. Says how many."""

    def checkpoint(self, slot: int) -> Data: ...

    def fallback(self, slot: int, length: int) -> Checkpoint:
        """A checkpoint for this slot alone, which `rewind` may move forward, to keep more."""

    def fork(self, source: int, target: int) -> None:
        """Makes the empty slot `target` a copy of `source`. They share their cells."""

    def export(self, slot: int) -> Data: ...

    def adopt(self, slot: int, data: Data) -> int:
        """Fills an empty slot with what `export` gave, if it can. Says how many tokens it holds."""

    def export_piece(self, slot: int, start: int, stop: int) -> Data: ...

    def append_piece(self, slot: int, data: Data) -> int:
        """Adds what `export_piece` gave to a slot that ends at its start. Returns as `adopt`."""

    def rest(self) -> None:
        """Stops the spinning worker threads, since no step is about to follow."""

    def shrink(self) -> None:
        """Gives the pool's memory back to the system. All slots are empty."""
