"""Where a slot's tokens lie for libllama. That is their index, except in models such as Qwen's,
which give all the vectors of a tile one position, and let it take only as many as it is wide."""

import json
from dataclasses import dataclass

from tenuto.core.model import Data, Span

_MARK = b"\0tenuto positions 1"


@dataclass(frozen=True, slots=True)
class Positions:
    """Of one slot."""

    tiles: tuple[tuple[int, int, int], ...] = ()  # each one's start, stop and positions taken
    length: int = 0  # only known if there are tiles

    def of(self, index: int) -> int:
        return index - sum(
            stop - start - taken if index >= stop else index - start
            for start, stop, taken in self.tiles
            if index > start
        )

    def after(self, span: Span) -> "Positions":
        tiles, tile = self.tiles, span.tile
        if tile and not span.tile_offset and tile.positions != len(tile.vectors):
            tiles += ((span.start, span.start + len(tile.vectors), tile.positions),)
        return Positions(tiles, span.start + len(span.tokens)) if tiles else self

    def cut(self, length: int) -> "Positions":
        tiles = tuple(tile for tile in self.tiles if tile[0] < length)
        return Positions(tiles, length if tiles else 0)

    def as_ending(self) -> bytes:
        """What follows libllama's own copy of a slot."""
        record = json.dumps([self.tiles, self.length]).encode()
        return record + len(record).to_bytes(4, "little") + _MARK if self.tiles else b""

    @classmethod
    def split(cls, data: Data) -> tuple[memoryview, "Positions"]:
        """Undoes that."""
        if not data.endswith(_MARK):
            return memoryview(data), cls()
        stop = len(data) - len(_MARK) - 4
        start = stop - int.from_bytes(data[stop : stop + 4], "little")
        tiles, length = json.loads(data[start:stop])
        return memoryview(data)[:start], cls(tuple(map(tuple, tiles)), length)
