"""Keeps one model's idle conversations, and finds the best one for a prompt.

Only the engine's thread uses it. Whatever is missing or damaged is computed again.
"""

from array import array
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tenuto.core.files import MALFORMED
from tenuto.core.image_tokens import whole
from tenuto.core.model import Checkpoint, Data
from tenuto.core.sharing import Owner
from tenuto.decoding.pace import Pace
from tenuto.engine.prompts import folder
from tenuto.engine.prompts.copies import Copies
from tenuto.engine.prompts.entry import PIECE_TOKENS, SUFFIX, Entry, Piece

MAX_ENTRIES = 4096  # of one model, since a prompt is compared with them all

_MOST_SHARE = 0.75  # of the disk's limit, for one entry: a larger one would push out its own start


class CopySizes(NamedTuple):
    cell_bytes: int
    checkpoint_bytes: int


class Match(NamedTuple):
    shared: int = 0  # the most tokens that the reader may have of any entry
    entry: Entry | None = None  # the one that takes it furthest, if that is quicker than reading
    length: int = 0  # and how far


class PromptCache:
    def __init__(self, copies: Copies, sizes: CopySizes, pace: Pace) -> None:
        self.copies, self._sizes, self._pace = copies, sizes, pace
        self._entries: dict[str, Entry] = {}  # longest unused first
        self._is_swept = False

    def refresh(self) -> None:
        """Catches up with what other processes have written and deleted."""
        if not self._is_swept:
            self._is_swept = True
            folder.sweep()
        names = {name for name in self.copies.names() if name.endswith(SUFFIX)}
        found = {}
        for name in names - self._entries.keys():
            with suppress(*MALFORMED):
                found[name] = Entry.decode(self.copies.get(name) or b"")
        self._entries = found | {n: entry for n, entry in self._entries.items() if n in names}

    def find(self, reader: Owner, tokens: list[int], have: int, most: int) -> Match:
        """For a slot that has the first `have` of `tokens`, and could use `most`."""
        wanted, best, parting = array("i", tokens), Match(), 0
        for entry in self._entries.values():
            if entry.tokens[have : have + 1] == wanted[have : have + 1]:
                shared = min(entry.owner.reusable(reader, entry.tokens, wanted), most)
                parting = max(parting, shared)
                if (length := entry.reach(shared)) > max(have, best.length):
                    best = Match(0, entry, length)
        if best.entry and self._pays(best.entry, have, best.length):
            return best._replace(shared=parting)
        return Match(parting)

    def pieces(self, entry: Entry, have: int, length: int) -> Iterator[tuple[Piece, Data | None]]:
        """Those that take a slot from `have` tokens to `length`."""
        for name in reversed(entry.names):  # so that its end expires before its start
            self.copies.touch(name)
        self._entries[entry.name] = self._entries.pop(entry.name, entry)
        return ((piece, self.copies.get(piece.name)) for piece in _between(entry, have, length))

    def checkpoints(self, entry: Entry, length: int) -> list[Checkpoint]:
        """Those up to `length` that are still there."""
        names = ((at, name) for at, name in entry.checkpoint_names.items() if at <= length)
        return [Checkpoint(at, data) for at, name in names if (data := self.copies.get(name))]

    def entry_for(
        self, tokens: list[int], owner: Owner, checkpoints: tuple[int, ...], in_pieces: bool
    ) -> Entry | None:
        """None if it is too large to keep, or as quick to read again."""
        most_bytes, length = int(self.copies.folder.limit_bytes * _MOST_SHARE), len(tokens)
        if in_pieces:
            length = whole(tokens, min(length, most_bytes // max(1, self._sizes.cell_bytes)))
        entry = Entry(array("i", tokens[:length]), owner, checkpoints, in_pieces)
        is_small = self._bytes_of(entry, length) <= most_bytes
        return entry if length and is_small and self._pays(entry, 0, length) else None

    def keep(
        self,
        entry: Entry,
        export: Callable[[Piece], Data],
        checkpoints: Mapping[int, Data],
        *,
        to_disk: bool = False,
        interrupted: Callable[[], bool] = bool,
    ) -> bool:
        """Copies what is not here yet. False if it was interrupted: a later call then goes on."""
        sources: dict[str, Callable[[], Data]] = {
            **{piece.name: partial(export, piece) for piece in entry.pieces},
            **{n: partial(checkpoints.__getitem__, at) for at, n in entry.checkpoint_names.items()},
            entry.name: entry.encode,
        }
        for name, source in sources.items():
            if interrupted():
                return False
            if not self.copies.touch(name):
                if not (data := source()):  # its model has failed
                    return True
                self.copies.put(name, data)
            if to_disk and not self.copies.move_to_disk(name):
                return True
        self._entries[entry.name] = entry
        while len(self._entries) > MAX_ENTRIES:
            self.drop(next(iter(self._entries.values())))
        return True

    def drop(self, entry: Entry, but: Collection[str] = ()) -> None:
        """Deletes what no other entry is likely to have. The rest expires, unless it is used."""
        last = entry.pieces[-1]
        own = {entry.name, *list(entry.checkpoint_names.values())[1:]}
        if not (entry.in_pieces and last.stop - last.start == PIECE_TOKENS):
            own.add(last.name)
        for name in own.difference(but):
            self.copies.delete(name)
        if entry.name not in but:
            self._entries.pop(entry.name, None)

    def drop_damaged(self, entry: Entry, sound: int) -> None:
        """With its pieces beyond the `sound` tokens, so that they are all written anew."""
        self._entries.pop(entry.name, None)
        for name in (entry.name, *(piece.name for piece in entry.pieces if piece.stop > sound)):
            self.copies.delete(name)

    def move_to_disk(self, interrupted: Callable[[], bool]) -> None:
        """The latest first."""
        for entry in reversed(self._entries.values()):
            for name in entry.names if self.copies.is_in_ram(entry.name) else ():
                if interrupted() or not self.copies.move_to_disk(name):
                    break

    def clear(self) -> None:
        self._entries.clear()
        self.copies.clear()

    def _pays(self, entry: Entry, have: int, length: int) -> bool:
        pieces = _between(entry, have, length)
        size_bytes = self._bytes_of(entry, pieces[-1].stop - pieces[0].start)
        reading_seconds = (length - have) * self._pace.reading_ns / 1e9  # 0 until it is known
        return not 0 < reading_seconds < self.copies.seconds_for(pieces[-1].name, size_bytes)

    def _bytes_of(self, entry: Entry, cells: int) -> int:
        cell_bytes, checkpoint_bytes = self._sizes
        return cells * cell_bytes + (1 + len(entry.checkpoints)) * checkpoint_bytes


def _between(entry: Entry, start: int, stop: int) -> list[Piece]:
    return [piece for piece in entry.pieces if piece.stop > start and piece.start < stop]
