"""What the engine asks of a model. The real one wraps libllama; tests script their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = NDArray[np.float32]  # [row, token]


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens that continue the `start` tokens of a slot. The last `rows` of them yield logits."""

    slot: int
    start: int
    tokens: Sequence[int]
    rows: int = 0


@dataclass(frozen=True, slots=True)
class Capacity:
    context: int  # tokens in one slot
    cells: int  # tokens in all slots together
    slots: int = 1
    step_tokens: int = 512  # in one call of `forward`
    step_rows: int = 64


class Model(Protocol):
    """Weights, and a pool of KV cells that is divided among slots. Used by one thread at a time."""

    @property
    def capacity(self) -> Capacity: ...

    def forward(self, spans: Sequence[Span]) -> list[Logits]:
        """Computes all spans in one step. The logits are valid until the next call."""

    def rewind(self, slot: int, length: int) -> int:
        """Forgets all of a slot but its first `length` tokens, or fewer. Returns how many."""

    def rest(self) -> None:
        """Lets go of the processor: no step is about to follow."""
