"""Which tokens a model's KV cells hold. They are only ever reused for exactly the same tokens."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice

from tenuto.core.image_tokens import tiles_in, whole
from tenuto.core.model import Checkpoint, Data, Model, Span, State
from tenuto.core.sharing import Owner, common_prefix
from tenuto.engine.prompts.cache import PromptCache
from tenuto.engine.prompts.entry import Entry, Piece

# A checkpoint lies this far before a prompt's end, since the next turn often rewrites the last few
# tokens: those that opened the answer.
CHECKPOINT_MARGIN = 8
CHECKPOINTS_PER_SLOT = 3
LONG_TOKENS = 256  # worth a checkpoint as a system prompt, and a write as news in a conversation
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
    sure: int | None = None  # a length beyond which its tokens may yet be taken back
    fallback: Checkpoint | None = None  # at that length, and only for as long as that is so
    entry: Entry | None = None  # in the prompt cache, which it came from or was last copied to
    on_disk: int = 0  # how many of its tokens need not be written again for a while

    def reusable(self, reader: Owner, tokens: list[int]) -> int:
        return self.owner.reusable(reader, self.tokens, tokens)


class Cache:
    """Every slot is either taken or idle. An idle one keeps its tokens until room is needed, and
    then leaves them to the prompt cache."""

    def __init__(self, model: Model, prompts: PromptCache | None = None) -> None:
        self._model, self.prompts = model, prompts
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
            if revised := slot.owner.revised_by(owner, slot.tokens, tokens):
                return revised
            shared = slot.reusable(owner, tokens)
            return shared if shared >= len(slot.tokens) - min(shared, CHECKPOINT_MARGIN) else 0

        slot = max(self._idle, key=lambda slot: (continued(slot), not slot.tokens))
        state = state if state and state.adapter == owner.adapter else None
        if not (kept := 0 if state else continued(slot)):
            self._keep(slot)
            slot.entry = None
        self._cut(slot, 0 if state else kept or slot.reusable(owner, tokens))
        slot.owner, slot.marks = owner, set()
        if state:
            self._make_room(len(state.tokens))
            if self._model.adopt(slot.id, state.data) == len(state.tokens):
                self._record(slot, state.tokens)
            else:
                self._model.rewind(slot.id, 0)
        self._idle.remove(slot)  # only now, since adopting may load the model, and fail
        self._mark(slot, whole(tokens, len(tokens) - CHECKPOINT_MARGIN))
        for tile in list(tiles_in(tokens))[-1:]:  # another question about the image starts there
            self._mark(slot, tile.stop)
        if owner.system_tokens >= LONG_TOKENS:  # an agent's next session starts from there
            self._mark(slot, owner.system_tokens)
        return slot

    def release(self, slot: Slot, *, keep: bool = True) -> None:
        """Without `keep` its tokens go, and if nobody is left, so does the pool's memory."""
        self._settle(slot)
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

    def align(self, slot: Slot, tokens: list[int], rows: int, tentative: int = 0) -> int:
        """Cuts the slot to a start of `tokens` that leaves at least `rows`. Returns its length.

        The last `tentative` of them may be taken back soon. A window always survives that, and a
        recurrent state gets a fallback before them, beside its lasting checkpoints.
        """
        capacity, sure = self._model.capacity, len(tokens) - max(tentative, rows)
        length = min(common_prefix(slot.tokens, tokens), len(tokens) - rows)
        if slot.fallback and length < len(slot.tokens):  # which moves to the cut
            length = min(length, sure)
        self._cut(slot, length)
        slot.sure = (
            sure if tentative and capacity.checkpoint_bytes and not capacity.window else None
        )
        slot.fallback = None if slot.sure is None else slot.fallback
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
        slot.on_disk = donor.on_disk
        self._holders.update(slot.cells)
        self._cut(slot, shared[donor])
        return len(slot.tokens) > have

    def recall(self, slot: Slot, tokens: list[int], rows: int, is_late: Callable[[], bool]) -> bool:
        """Gives an aligned slot what the prompt cache has of `tokens`. False if there is more."""
        tried = set()
        while self.prompts:
            have = len(slot.tokens)
            shared, entry, length = self.prompts.find(slot.owner, tokens, have, len(tokens) - rows)
            if shared > max(have, length):
                self._mark(slot, shared)
            if not entry or entry in tried or not self._has_room_for(entry, slot):
                break
            tried.add(entry)
            for piece, data in self.prompts.pieces(entry, have, length):
                if not (data and self._append(slot, entry, piece, data)):
                    break
                if piece.stop < length and is_late():
                    return False
            if slot.entry is entry:
                slot.checkpoints = self.prompts.checkpoints(entry, length)
                self._trim_checkpoints(slot)
            self._cut(slot, max(have, length))
            slot.on_disk = len(slot.tokens)
            if len(slot.tokens) < length:  # a part is lost, and another entry may do
                self.prompts.drop_damaged(entry, len(slot.tokens))
                self.borrow(slot, tokens, rows)
        return True

    def write_idle(self, interrupted: Callable[[], bool], *, all_of_it: bool) -> bool:
        """Copies idle conversations to disk, the latest first. False if it was interrupted.

        Unless it is `all_of_it`, only those that have much that is new. One that is not in pieces
        is written whole each time, so it must also have grown by a third.
        """
        for slot in reversed(self._idle) if self.prompts else ():
            length = len(slot.tokens[: slot.owner.lasting_tokens])
            new = length - slot.on_disk
            least = max(LONG_TOKENS, 0 if self._model.capacity.in_pieces else length // 4)
            if new >= (1 if all_of_it else least):
                if not self._keep(slot, to_disk=True, interrupted=interrupted):
                    return False
                slot.on_disk = length
        if self.prompts and all_of_it:
            self.prompts.move_to_disk(interrupted)
        return True

    def discard_idle(self) -> None:
        """With all that the prompt cache has."""
        for slot in self._idle:
            self._cut(slot, 0)
        if self.prompts:
            self.prompts.clear()

    def shared_cells(self, slots: Iterable[tuple[Slot, int]]) -> Iterator[int]:
        """For each slot, how many of the cells that it will keep the ones before it keep too."""
        seen: set[int] = set()
        for slot, kept in slots:
            shared = bisect_left(slot.cells, True, hi=kept, key=lambda cell: cell not in seen)
            seen.update(slot.cells[shared:kept])
            yield shared

    def next_stop(self, slot: Slot) -> int | None:
        """A length that the slot's next span should not go beyond, for a checkpoint's sake."""
        marks = (*slot.marks, slot.sure or 0)
        return min((mark for mark in marks if mark > len(slot.tokens)), default=None)

    def extend(self, work: Sequence[tuple[Slot, Span]]) -> None:
        """Makes room for the spans of a step, and records them as computed."""
        self._make_room(sum(len(span.tokens) for _, span in work))
        for slot, span in work:
            if span.start in slot.marks:
                self._take_checkpoint(slot)
            has_fallback = slot.fallback and slot.fallback.length == slot.sure
            if span.start == slot.sure and not has_fallback:
                slot.fallback = None  # its memory serves the next
                slot.fallback = self._model.fallback(slot.id, span.start)
            self._record(slot, span.tokens)

    def export(self, slot: Slot) -> State | None:
        self._settle(slot)
        if not slot.tokens:
            return None
        return State(tuple(slot.tokens), self._model.export(slot.id), slot.owner.adapter)

    def forget(self, slot: Slot) -> None:
        """For cells that cannot be trusted, after a step has failed."""
        self._cut(slot, 0)

    def _settle(self, slot: Slot) -> None:
        """A state that may hold a wrong guess would be of no use to anyone without its fallback."""
        if slot.fallback:
            self._cut(slot, slot.fallback.length)
        slot.sure = slot.fallback = None

    def _keep(
        self, slot: Slot, *, to_disk: bool = False, interrupted: Callable[[], bool] = bool
    ) -> bool:
        """Copies an idle slot to the prompt cache. False if it was interrupted."""
        model, prompts, in_pieces = self._model, self.prompts, self._model.capacity.in_pieces
        tokens = slot.tokens[: slot.owner.lasting_tokens]
        del tokens[whole(tokens, len(tokens)) :]
        if not (prompts and tokens and (in_pieces or tokens == slot.tokens)):
            return True
        points = {point.length: point.data for point in slot.checkpoints}
        if not (entry := prompts.entry_for(tokens, slot.owner, (*points,), in_pieces)):
            return True

        def export(piece: Piece) -> Data:
            start, stop, _ = piece
            return model.export_piece(slot.id, start, stop) if in_pieces else model.export(slot.id)

        with suppress(MemoryError):
            if not prompts.keep(entry, export, points, to_disk=to_disk, interrupted=interrupted):
                return False
            if slot.entry and slot.entry.is_outdated_by(entry):
                prompts.drop(slot.entry, but=entry.names)
            slot.entry = entry
        return True

    def _has_room_for(self, entry: Entry, slot: Slot) -> bool:
        """One that is not in pieces may be longer than the prompt for which room was made."""
        others = set(self._all) - {slot, *self._idle}
        free = self._model.capacity.cells - sum(len(other.tokens) for other in others)
        return entry.in_pieces or len(entry.tokens) <= free

    def _append(self, slot: Slot, entry: Entry, piece: Piece, data: Data) -> bool:
        model, count = self._model, piece.stop - piece.start
        self._cut(slot, piece.start)
        self._make_room(count)
        append = model.append_piece if entry.in_pieces else model.adopt
        if self.cells_used + count > model.capacity.cells or append(slot.id, data) != piece.stop:
            model.rewind(slot.id, piece.start)
            return False
        self._record(slot, entry.tokens[piece.start : piece.stop])
        slot.entry = entry
        return True

    def _record(self, slot: Slot, tokens: Sequence[int]) -> None:
        cells = list(islice(self._numbers, len(tokens)))
        slot.tokens += tokens
        slot.cells += cells
        self._holders.update(cells)

    def _cut(self, slot: Slot, length: int) -> None:
        if length >= len(slot.tokens):
            return
        slot.on_disk = min(slot.on_disk, length)
        slot.entry = slot.entry if length else None
        direct = self._model.can_rewind(slot.id, length)
        point = _checkpoint_within(slot, length)
        if slot.fallback and (point.length if point else 0) < slot.fallback.length <= length:
            point = slot.fallback
        kept = self._model.rewind(slot.id, length, point)
        slot.fallback = slot.fallback if slot.fallback and slot.fallback.length <= kept else None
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
            self._keep(slot)
            self._cut(slot, 0)

    def _mark(self, slot: Slot, length: int) -> None:
        if self._model.capacity.checkpoint_bytes and length >= CHECKPOINT_MARGIN:
            slot.marks.add(length)

    def _take_checkpoint(self, slot: Slot) -> None:
        """A slot keeps its first and its latest."""
        length = len(slot.tokens)
        slot.marks.discard(length)
        if all(point.length != length for point in slot.checkpoints):
            slot.checkpoints.append(Checkpoint(length, self._model.checkpoint(slot.id)))
            del slot.checkpoints[1 : 1 - CHECKPOINTS_PER_SLOT]
        self._trim_checkpoints(slot)

    def _trim_checkpoints(self, slot: Slot) -> None:
        """Over the budget, the longest idle lose theirs, and at last this slot."""
        for other in (*self._idle, slot):
            held = {point for holder in self._all for point in holder.checkpoints}
            if sum(len(point.data) for point in held) <= self._model.capacity.checkpoint_bytes:
                return
            if self.prompts and other.checkpoints and other is not slot:
                self._keep(other)  # its copy can still be cut back, so that is worth more
                self._cut(other, 0)
            other.checkpoints = []


def _checkpoint_within(slot: Slot, length: int) -> Checkpoint | None:
    return next((point for point in reversed(slot.checkpoints) if point.length <= length), None)
