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
_CHECKPOINTS_PER_LEASE = 3
_IDLE_SHARE = 4  # idle slots keep a quarter of the pool, so that memory follows what is running


@dataclass(eq=False)
class Lease:
    """A slot of the model, and the tokens computed in it."""

    slot: int
    owner: Owner = field(default_factory=Owner)
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)  # each token's, numbered to count shared ones
    checkpoints: list[Checkpoint] = field(default_factory=list)  # shortest first
    marks: set[int] = field(default_factory=set)  # lengths at which to take one

    def reusable(self, reader: Owner, tokens: list[int]) -> int:
        return self.owner.reusable(reader, self.tokens, tokens)


class Cache:
    """Every slot is either leased or idle. An idle one keeps its tokens until room is needed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._all = [Lease(slot) for slot in range(model.capacity.slots)]
        self._idle = list(self._all)  # longest idle first
        self._holders: Counter[int] = Counter()  # of each cell in use
        self._numbers = count()

    @property
    def leases(self) -> int:
        return len(self._all) - len(self._idle)

    @property
    def cells_used(self) -> int:
        return len(self._holders)

    def lease(self, tokens: list[int], owner: Owner, state: State | None = None) -> Lease:
        """The idle slot that `tokens` continue, else an empty one, else the longest idle."""

        def continued(lease: Lease) -> int:
            shared = lease.reusable(owner, tokens)
            return shared if shared >= len(lease.tokens) - min(shared, CHECKPOINT_MARGIN) else 0

        lease = max(self._idle, key=lambda lease: (continued(lease), not lease.tokens))
        self._cut(lease, 0 if state else lease.reusable(owner, tokens))
        lease.owner, lease.marks = owner, set()
        if state:
            self._make_room(len(state.tokens))
            if self._model.adopt(lease.slot, state.data) == len(state.tokens):
                self._record(lease, state.tokens)
            else:
                self._model.rewind(lease.slot, 0)
        self._idle.remove(lease)  # only now, since adopting may load the model, and fail
        self._mark(lease, len(tokens) - CHECKPOINT_MARGIN)
        return lease

    def release(self, lease: Lease, *, keep: bool = True) -> None:
        """Without `keep` its tokens go, and if nobody is left, so does the pool's memory."""
        self._idle.append(lease)
        capacity = self._model.capacity
        if not keep:
            self._cut(lease, 0)
        if keep or self.leases:
            working = sum(len(other.tokens) for other in set(self._all) - set(self._idle))
            self._evict_down_to(working + max(capacity.context, capacity.cells // _IDLE_SHARE))
        else:
            self.clear()

    def clear(self) -> None:
        """Gives the pool's memory back. No slot is leased."""
        self._evict_down_to(0)
        self._model.shrink()

    def protect(self, lease: Lease, length: int) -> None:
        """Says that the lease may be cut back to `length` soon. A window always survives that."""
        if not self._model.capacity.window:
            self._mark(lease, length)

    def align(self, lease: Lease, tokens: list[int], rows: int) -> int:
        """Cuts the lease to a start of `tokens` that leaves at least `rows`. Returns its length."""
        self._cut(lease, min(common_prefix(lease.tokens, tokens), len(tokens) - rows))
        return len(lease.tokens)

    def borrow(self, lease: Lease, tokens: list[int], rows: int) -> bool:
        """Gives an aligned lease a neighbour's cells, if any has a longer start of `tokens`."""
        have = len(lease.tokens)
        shared = {
            other: min(other.reusable(lease.owner, tokens), len(tokens) - rows)
            for other in self._all
            if other.tokens[have : have + 1] == [tokens[have]]
        }
        if (parting := max(shared.values(), default=0)) > have:
            self._mark(lease, parting)  # where conversations part, more will
        reach = {other: self._reach(other, length) for other, length in shared.items()}
        donor = max(reach, key=reach.__getitem__, default=None)
        if donor is None or reach[donor] <= have:
            return False
        self._cut(lease, 0)
        self._model.fork(donor.slot, lease.slot)
        lease.tokens, lease.cells = donor.tokens.copy(), donor.cells.copy()
        lease.checkpoints = donor.checkpoints.copy()
        self._holders.update(lease.cells)
        self._cut(lease, shared[donor])
        return len(lease.tokens) > have

    def shared_cells(self, leases: Iterable[tuple[Lease, int]]) -> Iterator[int]:
        """For each lease, how many of the cells that it will keep the ones before it keep too."""
        seen: set[int] = set()
        for lease, kept in leases:
            shared = bisect_left(lease.cells, True, hi=kept, key=lambda cell: cell not in seen)
            seen.update(lease.cells[shared:kept])
            yield shared

    def next_stop(self, lease: Lease) -> int | None:
        """A length that the lease's next span should not go beyond, for a checkpoint's sake."""
        return min((mark for mark in lease.marks if mark > len(lease.tokens)), default=None)

    def extend(self, work: Sequence[tuple[Lease, Span]]) -> None:
        """Makes room for the spans of a step, and records them as computed."""
        self._make_room(sum(len(span.tokens) for _, span in work))
        for lease, span in work:
            if span.start in lease.marks:
                self._take_checkpoint(lease)
            self._record(lease, span.tokens)

    def export(self, lease: Lease) -> State | None:
        return State(tuple(lease.tokens), self._model.export(lease.slot)) if lease.tokens else None

    def forget(self, lease: Lease) -> None:
        """For cells that cannot be trusted, after a step has failed."""
        self._cut(lease, 0)

    def _record(self, lease: Lease, tokens: Sequence[int]) -> None:
        cells = list(islice(self._numbers, len(tokens)))
        lease.tokens += tokens
        lease.cells += cells
        self._holders.update(cells)

    def _cut(self, lease: Lease, length: int) -> None:
        if length >= len(lease.tokens):
            return
        direct = self._model.can_rewind(lease.slot, length)
        kept = self._model.rewind(lease.slot, length, _checkpoint_within(lease, length))
        lease.checkpoints = [point for point in lease.checkpoints if point.length <= kept]

        shared = kept if direct else max(0, kept - self._model.capacity.window)
        copied = lease.tokens[shared:kept]
        for cell in lease.cells[shared:]:
            if others := self._holders.pop(cell) - 1:
                self._holders[cell] = others
        del lease.tokens[shared:], lease.cells[shared:]
        self._record(lease, copied)

    def _reach(self, lease: Lease, length: int) -> int:
        """What a cut to `length` would keep."""
        if self._model.can_rewind(lease.slot, length):
            return length
        checkpoint = _checkpoint_within(lease, length)
        return checkpoint.length if checkpoint else 0

    def _make_room(self, cells: int) -> None:
        self._evict_down_to(self._model.capacity.cells - cells)

    def _evict_down_to(self, cells: int) -> None:
        for lease in self._idle:
            if self.cells_used <= cells:
                return
            self._cut(lease, 0)

    def _mark(self, lease: Lease, length: int) -> None:
        if self._model.capacity.checkpoint_bytes and length >= CHECKPOINT_MARGIN:
            lease.marks.add(length)

    def _take_checkpoint(self, lease: Lease) -> None:
        """A lease keeps its first and its latest. Over the budget, the longest idle lose theirs."""
        length = len(lease.tokens)
        lease.marks.discard(length)
        if all(point.length != length for point in lease.checkpoints):
            lease.checkpoints.append(Checkpoint(length, self._model.checkpoint(lease.slot)))
            del lease.checkpoints[1 : 1 - _CHECKPOINTS_PER_LEASE]
        for other in (*self._idle, lease):
            held = {point for holder in self._all for point in holder.checkpoints}
            if sum(len(point.data) for point in held) <= self._model.capacity.checkpoint_bytes:
                return
            other.checkpoints = []


def _checkpoint_within(lease: Lease, length: int) -> Checkpoint | None:
    return next((point for point in reversed(lease.checkpoints) if point.length <= length), None)
