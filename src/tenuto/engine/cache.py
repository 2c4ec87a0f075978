"""Which tokens a model's KV cells hold. They are only ever reused for exactly the same tokens."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from tenuto.core.model import Checkpoint, Model, Span, State
from tenuto.core.sharing import Owner, common_prefix

# A checkpoint lies this far before a prompt's end, since the next turn often rewrites the last few
# tokens: those that opened the answer.
CHECKPOINT_MARGIN = 8
CHECKPOINTS_PER_SLOT = 3
_IDLE_SHARE = 4  # idle slots keep a quarter of the pool, so that memory follows what is running


@dataclass(eq=False)
class Slot:
    """The model's place for one conversation, and the tokens that are computed in it."""

    id: int
    owner: Owner = field(default_factory=Owner)
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)  # each token's, numbered to count shared ones
    checkpoints: list[Checkpoint] = field(default_factory=list)  # shortest first
    marks: set[int] = field(default_factory=set)  # lengths at which to take one

    def reusable(self, reader: Owner, tokens: list[int]) -> int:
        return self.owner.reusable(reader, self.tokens, tokens)


class Cache:
    """Every slot is either taken or idle. An idle one keeps its tokens until room is needed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._all = [Slot(number) for number in range(model.capacity.slots)]
        self._idle = list(self._all)  # longest idle first
        self._holders: Counter[int] = Counter()  # of each cell in use
        self._numbers = count()

    @property
    def slots_taken(self) -> int:
        return len(self._all) - len(self._idle)

    @property
    def cells_used(self) -> int:
        return len(self._holders)

    def acquire(self, tokens: list[int], owner: Owner, state: State | None = None) -> Slot:
        """The idle slot that `tokens` continue, else an empty one, else the longest idle."""

        def continued(slot: Slot) -> int:
            shared = slot.reusable(owner, tokens)
            return shared if shared >= len(slot.tokens) - min(shared, CHECKPOINT_MARGIN) else 0

        slot = max(self._idle, key=lambda slot: (continued(slot), not slot.tokens))
        self._cut(slot, 0 if state else slot.reusable(owner, tokens))
        slot.owner, slot.marks = owner, set()
        if state:
            self._make_room(len(state.tokens))
            if self._model.adopt(slot.id, state.data) == len(state.tokens):
                self._record(slot, state.tokens)
            else:
                self._model.rewind(slot.id, 0)
        self._idle.remove(slot)  # only now, since adopting may load the model, and fail
        self._mark(slot, len(tokens) - CHECKPOINT_MARGIN)
        return slot

    def release(self, slot: Slot, *, keep: bool = True) -> None:
        """Without `keep` its tokens go, and if nobody is left, so does the pool's memory."""
        self._idle.append(slot)
        capacity = self._model.capacity
        if not keep:
            self._cut(slot, 0)
        if keep or self.slots_taken:
            working = sum(len(other.tokens) for other in set(self._all) - set(self._idle))
            self._evict_down_to(working + max(capacity.context, capacity.cells // _IDLE_SHARE))
        else:
            self.clear()

    def clear(self) -> None:
        """Gives the pool's memory back. No slot is taken."""
        self._evict_down_to(0)
        self._model.shrink()

    def protect(self, slot: Slot, length: int) -> None:
        """Says that the slot may be cut back to `length` soon. A window always survives that."""
        if not self._model.capacity.window:
            self._mark(slot, length)

    def align(self, slot: Slot, tokens: list[int], rows: int) -> int:
        """Cuts the slot to a start of `tokens` that leaves at least `rows`. Returns its length."""
        self._cut(slot, min(common_prefix(slot.tokens, tokens), len(tokens) - rows))
        return len(slot.tokens)

    def borrow(self, slot: Slot, tokens: list[int], rows: int) -> bool:
        """Gives an aligned slot a neighbour's cells, if any has a longer start of `tokens`."""
        have = len(slot.tokens)
        shared = {
            other: min(other.reusable(slot.owner, tokens), len(tokens) - rows)
            for other in self._all
            if other.tokens[have : have + 1] == [tokens[have]]
        }
        if (parting := max(shared.values(), default=0)) > have:
            self._mark(slot, parting)  # where conversations part, more will
        reach = {other: self._reach(other, length) for other, length in shared.items()}
        donor = max(reach, key=reach.__getitem__, default=None)
        if donor is None or reach[donor] <= have:
            return False
        self._cut(slot, 0)
        self._model.fork(donor.id, slot.id)
        slot.tokens, slot.cells = donor.tokens.copy(), donor.cells.copy()
        slot.checkpoints = donor.checkpoints.copy()
        self._holders.update(slot.cells)
        self._cut(slot, shared[donor])
        return len(slot.tokens) > have

    def shared_cells(self, slots: Iterable[tuple[Slot, int]]) -> Iterator[int]:
        """For each slot, how many of the cells that it will keep the ones before it keep too."""
        seen: set[int] = set()
        for slot, kept in slots:
            shared = bisect_left(slot.cells, True, hi=kept, key=lambda cell: cell not in seen)
            seen.update(slot.cells[shared:kept])
            yield shared

    def next_stop(self, slot: Slot) -> int | None:
        """A length that the slot's next span should not go beyond, for a checkpoint's sake."""
        return min((mark for mark in slot.marks if mark > len(slot.tokens)), default=None)

    def extend(self, work: Sequence[tuple[Slot, Span]]) -> None:
        """Makes room for the spans of a step, and records them as computed."""
        self._make_room(sum(len(span.tokens) for _, span in work))
        for slot, span in work:
            if span.start in slot.marks:
                self._take_checkpoint(slot)
            self._record(slot, span.tokens)

    def export(self, slot: Slot) -> State | None:
        return State(tuple(slot.tokens), self._model.export(slot.id)) if slot.tokens else None

    def forget(self, slot: Slot) -> None:
        """For cells that cannot be trusted, after a step has failed."""
        self._cut(slot, 0)

    def _record(self, slot: Slot, tokens: Sequence[int]) -> None:
        cells = list(islice(self._numbers, len(tokens)))
        slot.tokens += tokens
        slot.cells += cells
        self._holders.update(cells)

    def _cut(self, slot: Slot, length: int) -> None:
        if length >= len(slot.tokens):
            return
        direct = self._model.can_rewind(slot.id, length)
        kept = self._model.rewind(slot.id, length, _checkpoint_within(slot, length))
        slot.checkpoints = [point for point in slot.checkpoints if point.length <= kept]

        shared = kept if direct else max(0, kept - self._model.capacity.window)
        copied = slot.tokens[shared:kept]
        for cell in slot.cells[shared:]:
            if others := self._holders.pop(cell) - 1:
                self._holders[cell] = others
        del slot.tokens[shared:], slot.cells[shared:]
        self._record(slot, copied)

    def _reach(self, slot: Slot, length: int) -> int:
        """What a cut to `length` would keep."""
        if self._model.can_rewind(slot.id, length):
            return length
        checkpoint = _checkpoint_within(slot, length)
        return checkpoint.length if checkpoint else 0

    def _make_room(self, cells: int) -> None:
        self._evict_down_to(self._model.capacity.cells - cells)

    def _evict_down_to(self, cells: int) -> None:
        for slot in self._idle:
            if self.cells_used <= cells:
                return
            self._cut(slot, 0)

    def _mark(self, slot: Slot, length: int) -> None:
        if self._model.capacity.checkpoint_bytes and length >= CHECKPOINT_MARGIN:
            slot.marks.add(length)

    def _take_checkpoint(self, slot: Slot) -> None:
        """A slot keeps its first and its latest. Over the budget, the longest idle lose theirs."""
        length = len(slot.tokens)
        slot.marks.discard(length)
        if all(point.length != length for point in slot.checkpoints):
            slot.checkpoints.append(Checkpoint(length, self._model.checkpoint(slot.id)))
            del slot.checkpoints[1 : 1 - CHECKPOINTS_PER_SLOT]
        for other in (*self._idle, slot):
            held = {point for holder in self._all for point in holder.checkpoints}
            if sum(len(point.data) for point in held) <= self._model.capacity.checkpoint_bytes:
                return
            other.checkpoints = []


def _checkpoint_within(slot: Slot, length: int) -> Checkpoint | None:
    return next((point for point in reversed(slot.checkpoints) if point.length <= length), None)
