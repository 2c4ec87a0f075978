"""The race itself, in the child process that `race` starts.

Both kinds of kernels load a miniature of the model as they would load the model, and take turns
on it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter

from tenuto.backend import child
from tenuto.backend.llama import LlamaModel
from tenuto.backend.miniature import layers_for, write_miniature
from tenuto.backend.probe import made_up_tokens
from tenuto.backend.race import Lap
from tenuto.backend.weights import Weights
from tenuto.core.files import writing
from tenuto.core.model import Capacity, Span
from tenuto.formats.header import Header, read_header
from tenuto.hardware.cpu import cache_bytes
from tenuto.memory.placement import Placement

_MINIATURE_BYTES = 2 * 10**8, 6 * 10**8  # the least and the most that are aimed at
_PROMPTS = 128, 64, 32, 16  # tokens: the longest that the slower side reads in `_PROMPT_SECONDS`
_PROMPT_SECONDS = 0.4
_WRITTEN = 5
_LAPS = 3, 7  # the least and the most
_SECONDS = 1.5  # after which only the least are run


class _Side:
    def __init__(self, header: Header, instruction_set: str | None, threads: int) -> None:
        weights = Weights(header, Placement(instruction_set))
        self._model = LlamaModel(weights, Capacity(256, 256), threads)
        self._words = weights.vocabulary.size

    def lap(self, prompt: int) -> Lap:
        tokens = made_up_tokens(prompt + _WRITTEN, self._words)
        self._model.rewind(0, 0)
        reading = self._seconds(Span(0, 0, tokens[:prompt], 1))
        steps = [self._seconds(Span(0, at, [tokens[at]], 1)) for at in range(prompt, len(tokens))]
        return Lap(reading / prompt, median(steps))

    def _seconds(self, span: Span) -> float:
        before = self._model.decode_seconds
        self._model.forward([span])
        return self._model.decode_seconds - before


def _run_laps(sides: list[_Side], progress: Callable[[float], None]) -> list[list[Lap]]:
    """Of each side. A first, short lap pays for the memory that it touches, and is left out."""
    slowest = max(side.lap(_PROMPTS[-1]).reading for side in sides)
    prompt = next((n for n in _PROMPTS if n * slowest <= _PROMPT_SECONDS), _PROMPTS[-1])
    least, most = _LAPS
    laps: list[list[Lap]] = [[] for _ in sides]
    started = perf_counter()
    for count in range(1, most + 1):
        for side, own in zip(sides, laps, strict=True):
            own.append(side.lap(prompt))
        done = min(count / least, max(count / most, (perf_counter() - started) / _SECONDS))
        if done >= 1:
            break
        progress(done)
    return laps


def _race(path: str, folder: str, instruction_set: str, threads: int) -> Iterator[object]:
    header, small = read_header(Path(path)), Path(folder, "miniature.gguf")
    least, most = _MINIATURE_BYTES
    size_bytes = min(max(2 * cache_bytes(), least), most)  # like the model, it should overflow them
    with writing(small):
        write_miniature(header, layers_for(header, size_bytes), small)
    sides = [_Side(read_header(small), kind, threads) for kind in (instruction_set, None)]
    with suppress(OSError):  # so that a kill leaves nothing behind, where a file in use can go
        small.unlink()
    yield _run_laps(sides, lambda done: child.advance(int(done * header.size_bytes)))


if __name__ == "__main__":
    child.serve(_race)
