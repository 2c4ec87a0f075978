"""A host's image encoder: an image's tokens for a prompt, and its tiles for the engine."""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from tenuto.backend import library
from tenuto.backend.projector import Chunk, Picture, Projector, try_in_child
from tenuto.backend.weights import Weights
from tenuto.backend.weights_files import WeightsFiles
from tenuto.core.errors import StorageError, UnsupportedModelError
from tenuto.core.events import Report
from tenuto.core.image_tokens import tile_tokens, tiles_in
from tenuto.core.images import Image, Size
from tenuto.core.model import Tile
from tenuto.core.sequence import Sequence
from tenuto.core.slices import Sliced
from tenuto.formats.header import read_header
from tenuto.memory.encoder import KEPT_TILES_BYTES, MOST_PIXELS, MOST_TILE_TOKENS

_LEAST_SIDE, _MOST_RATIO = 32, 32  # some encoders fail on a thinner image


class _Cut(NamedTuple):
    """An image, as the encoder will get it."""

    image: Image
    size: Size
    chunks: tuple[Chunk, ...]
    tokens: tuple[tuple[int, ...], ...]  # of each chunk


class ImageEncoder:
    """Any thread may ask for tokens. Only the engine's encodes."""

    def __init__(
        self, path: Path, weights: Weights, threads: int, step_tokens: int, report: Report
    ) -> None:
        files, header = WeightsFiles([path]), read_header(path)
        ours = weights.accelerator.instruction_set if weights.accelerator else None
        try_in_child(header, weights.header, ours, report)
        self._identity, self._step_tokens = files.sha256(report).encode(), step_tokens
        self._projector = Projector(path, weights.pointer, threads, ours)
        self._fitted = lru_cache(64)(self._fit)
        self._kept = OrderedDict[object, Tile]()  # longest unused first
        self._running: tuple[object, Sliced[Tile]] | None = None
        self._picture: tuple[_Cut, Picture] | None = None  # whose tiles are being encoded
        self.tiles_encoded = 0

    def close(self) -> None:
        self._stop()
        self._projector.close()

    def cut(self, image: Image) -> _Cut:
        size, chunks = self._fitted(image.size())
        identity = self._identity + image.digest()
        tokens = tuple(
            chunk.tokens or tile_tokens(identity + f"{size} {index}".encode(), chunk.length)
            for index, chunk in enumerate(chunks)
        )
        return _Cut(image, size, chunks, tokens)

    def kept(self, key: object) -> Tile | None:
        if key in self._kept:
            self._kept.move_to_end(key)
        return self._kept.get(key)

    def encode(self, key: object, cut: _Cut, index: int, seconds: float) -> float:
        """Goes on with a tile, in place of any other. Once it is done, it is kept under `key`."""
        if not (self._running and self._running[0] == key):
            self._stop()
            work = partial(self._encode, cut, index)
            self._running = key, Sliced(work, library.release_threads)
        work_so_far, self._running = self._running, None  # which stays so if it raises
        if (tile := work_so_far[1].run(seconds)) is None:
            self._running = work_so_far
            return work_so_far[1].share
        self._kept[key] = tile
        self.tiles_encoded += 1
        while sum(one.vectors.nbytes for one in self._kept.values()) > max(
            KEPT_TILES_BYTES, tile.vectors.nbytes
        ):
            self._kept.popitem(last=False)
        return 1

    def _encode(self, cut: _Cut, index: int, pause: Callable[[float], None]) -> Tile:
        if not (self._picture and self._picture[0] is cut):
            self._picture = None
            self._picture = cut, self._projector.picture(cut.size, cut.image.pixels(cut.size))
        picture = self._picture[1]
        if picture.chunks != cut.chunks:
            raise UnsupportedModelError("This model's tiles depend on more than an image's size.")
        pause(0)
        tile = self._projector.encode(picture, index, pause)
        if not any(chunk.length for chunk in cut.chunks[index + 1 :]):
            self._picture = None
        return tile

    def _stop(self) -> None:
        if self._running:
            self._running[1].cancel()
        self._running = None

    def _fit(self, size: Size) -> tuple[Size, tuple[Chunk, ...]]:
        """Scales a size down until no tile is too long. One whose tokens all see each other must
        fit in a step."""
        scale, tried = min(1, math.sqrt(MOST_PIXELS / math.prod(size))), []
        for _ in range(16):
            least = max(_LEAST_SIDE, round(max(size) * scale / _MOST_RATIO))
            width, height = (max(least, round(side * scale)) for side in size)
            chunks = self._projector.picture((width, height)).chunks
            tried.append(((width, height), chunks))
            limits = (MOST_TILE_TOKENS if one.causal else self._step_tokens for one in chunks)
            if (excess := max(c.length / n for c, n in zip(chunks, limits, strict=True))) <= 1:
                return tried[-1]
            scale *= min(0.95, excess**-0.5)
        if not all(chunk.causal for chunk in chunks):
            raise UnsupportedModelError("This model's images are too long for one step.")
        return tried[0]  # its tiles have one length, whatever the size


class PromptImages:
    """The images of one generation. It implements `Tiles`."""

    def __init__(self, encoder: Callable[[], ImageEncoder]) -> None:
        """`encoder` is only called if there is an image."""
        self._get_encoder = encoder
        self._cuts: dict[bytes, _Cut] = {}
        self._places: dict[int, tuple[object, _Cut, int]] = {}  # by a tile's start in the prompt
        self._latest: tuple[int, Tile | None] = (-1, None)

    def tokens(self, image: Image) -> list[int]:
        return [token for tokens in self._cut(image).tokens for token in tokens]

    def within(self, sequence: Sequence) -> "PromptImages":
        """Finds each tile of the prompt. Vectors are shared only by those who may share cells."""
        cuts = (self._cut(image) for message in sequence.messages for image in message.images)
        known = {ids: (cut, index) for cut in cuts for index, ids in enumerate(cut.tokens)}
        for tile in tiles_in(sequence.prompt):
            if (ids := sequence.prompt[tile.start : tile.stop]) not in known:
                raise StorageError(
                    "This generation's images were read with another projector. "
                    "Restore it with the model that made it."
                )
            key = sequence.settings.cache_salt, sequence.settings.user, ids
            self._places[tile.start] = key, *known[ids]
        self._encoder = self._get_encoder()
        return self

    def at(self, start: int) -> Tile | None:
        if self._latest[0] != start or self._latest[1] is None:
            self._latest = start, self._encoder.kept(self._places[start][0])
        return self._latest[1]

    def encode(self, start: int, seconds: float) -> float:
        key, cut, index = self._places[start]
        share = self._encoder.encode(key, cut, index, seconds)
        self.at(start)  # so that other images cannot push it out before it is read
        return share * cut.chunks[index].length

    def _cut(self, image: Image) -> _Cut:
        if image.data not in self._cuts:
            self._cuts[image.data] = self._get_encoder().cut(image)
        return self._cuts[image.data]
