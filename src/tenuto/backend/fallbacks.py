"""Takes a recurrent state back by a few tokens, without computing the others again.

A fallback is a copy of the state from before some guesses. The steps after it leave a trail of what
they fed into the state, by which the copy can be brought forward to any of their tokens.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tenuto import _native
from tenuto.backend import library
from tenuto.core import compute_lock
from tenuto.core.model import Checkpoint, Span

_LONGEST_TRAIL = 128  # tokens


@dataclass(eq=False)
class Fallback(Checkpoint):
    data: bytearray
    trail: _native.Trail
    recorded: int = 0  # tokens in the trail


class Fallbacks:
    """Those of one context. A slot's steps are recorded for as long as someone holds its latest."""

    def __init__(self, accelerator: _native.Accelerator) -> None:
        self._accelerator = accelerator
        self._by_slot = weakref.WeakValueDictionary[int, Fallback]()
        # Fresh memory would cost more than the copy into it.
        self._spare = deque[tuple[bytearray, _native.Trail]](maxlen=1)

    def new(self, slot: int, length: int, size_bytes: int) -> Fallback:
        """The caller fills its `data`."""
        data, trail = self._spare.pop() if self._spare else (bytearray(size_bytes), _native.Trail())
        trail.clear()
        fallback = self._by_slot[slot] = Fallback(length, data, trail)
        weakref.finalize(fallback, self._spare.append, (data, trail))
        return fallback

    @contextmanager
    def recording(self, spans: Sequence[Span]) -> Iterator[None]:
        """A graph does not say whose state is which, so only a step of one span is recorded."""
        span, *others = spans
        fallback = None if others or span.tile else self._by_slot.get(span.slot)
        follows = fallback and span.start == fallback.length + fallback.recorded
        if fallback and follows and fallback.recorded + len(span.tokens) <= _LONGEST_TRAIL:
            self._accelerator.trail = fallback.trail
            fallback.recorded += len(span.tokens)
        try:
            yield
        finally:
            self._accelerator.trail = None

    def advance(self, slot: int, checkpoint: Checkpoint | None, length: int, shift: int) -> None:
        """Brings `checkpoint` as near to `length` as its trail goes, if it is the slot's fallback.
        A token's position is its index plus `shift`. What is cut off leaves the trail."""
        fallback = self._by_slot.get(slot)
        if not fallback or fallback is not checkpoint:
            self._by_slot.pop(slot, None)
            return
        if count := min(length - fallback.length, fallback.recorded):
            fallback.length += count
            position = fallback.length - 1 + shift
            with compute_lock.held(library.release_threads):
                fallback.trail.replay(self._accelerator, fallback.data, count, position)
        fallback.trail.clear()
        fallback.recorded = 0

    def trim(self) -> None:
        self._spare.clear()
