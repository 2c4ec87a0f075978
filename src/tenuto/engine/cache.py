"""Which tokens a model's KV cells hold. They are only ever reused for exactly the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tenuto.model import Model, Span


@dataclass(eq=False)
class Lease:
    """A slot of the model, and the tokens computed in it."""

    slot: int
    tokens: list[int] = field(default_factory=list)


class Cache:
    """Every slot is either leased or idle. An idle one keeps its tokens until room is needed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._idle = [Lease(slot) for slot in range(model.capacity.slots)]  # longest idle first
        self._leased: set[Lease] = set()

    @property
    def leases(self) -> int:
        return len(self._leased)

    @property
    def cells_used(self) -> int:
        return sum(len(lease.tokens) for lease in (*self._leased, *self._idle))

    def lease(self, tokens: list[int]) -> Lease:
        """The idle slot that is most use for `tokens`, without spoiling another conversation's."""

        def gain(lease: Lease) -> int:
            shared = common_prefix(lease.tokens, tokens)
            return shared if 2 * shared >= min(len(lease.tokens), len(tokens)) else 0

        lease = max(self._idle, key=lambda lease: (gain(lease), not lease.tokens))
        self._idle.remove(lease)
        self._leased.add(lease)
        return lease

    def release(self, lease: Lease) -> None:
        """Idle slots together keep one context's worth, so memory follows what is running."""
        self._leased.remove(lease)
        self._idle.append(lease)
        idle_cells = sum(len(idle.tokens) for idle in self._idle)
        self._evict(idle_cells - self._model.capacity.context)

    def align(self, lease: Lease, tokens: list[int], rows: int) -> int:
        """Cuts the lease to a start of `tokens` that leaves at least `rows`. Returns its length."""
        self._cut(lease, min(common_prefix(lease.tokens, tokens), len(tokens) - rows))
        return len(lease.tokens)

    def extend(self, work: Sequence[tuple[Lease, Span]]) -> None:
        """Makes room for the spans of a step, and records them as computed."""
        for lease, span in work:
            lease.tokens += span.tokens
        self._evict(self.cells_used - self._model.capacity.cells)

    def forget(self, lease: Lease) -> None:
        """For cells that cannot be trusted, after a step has failed."""
        lease.tokens.clear()
        self._model.rewind(lease.slot, 0)

    def _evict(self, cells: int) -> None:
        for lease in self._idle:
            if cells <= 0:
                return
            cells -= len(lease.tokens)
            self._cut(lease, 0)

    def _cut(self, lease: Lease, length: int) -> None:
        if length < len(lease.tokens):
            del lease.tokens[self._model.rewind(lease.slot, length) :]


def common_prefix(a: list[int], b: list[int]) -> int:
    """The length of the longest common start. Compares slices, which is far quicker than a loop."""
    low, high = 0, min(len(a), len(b))
    middle = high
    while low < high:
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low
