"""A model whose logits hash the tokens in its cells: one wrong cell changes what it writes."""

import zlib

import numpy as np

from tenuto.decoding.plain import PlainDecoder
from tenuto.engine.engine import Engine
from tenuto.engine.generation import END, Generation
from tenuto.model import Capacity
from tenuto.sequence import Sequence
from tenuto.settings import Settings

SIZE = 257
END_TOKEN = 256  # the others are bytes


class ScriptedModel:
    """Checks every promise that the engine makes to a model."""

    def __init__(self, capacity=None, *, rewinds=True, script=None):
        self.capacity = capacity or Capacity(512, 2048, slots=8)
        self.cells = {slot: [] for slot in range(self.capacity.slots)}
        self.steps = []
        self._rewinds = rewinds
        self._script = script

    @property
    def computed(self):
        return sum(len(span.tokens) for step in self.steps for span in step)

    def forward(self, spans):
        assert spans and len({span.slot for span in spans}) == len(spans)
        assert sum(len(span.tokens) for span in spans) <= self.capacity.step_tokens
        assert sum(span.rows for span in spans) <= self.capacity.step_rows
        self.steps.append(spans)
        results = []
        for span in spans:
            cells = self.cells[span.slot]
            assert span.start == len(cells) and span.rows <= len(span.tokens) > 0
            cells += span.tokens
            assert len(cells) <= self.capacity.context
            ends = range(len(cells) - span.rows + 1, len(cells) + 1)
            results.append(np.array([self._logits(cells[:end]) for end in ends], np.float32))
        assert sum(map(len, self.cells.values())) <= self.capacity.cells
        return results

    def rewind(self, slot, length):
        length = length if self._rewinds else 0
        del self.cells[slot][length:]
        return length

    def rest(self):
        pass

    def _logits(self, tokens):
        if self._script:
            return self._script(tokens)
        logits = np.random.default_rng(zlib.crc32(repr(tokens).encode())).normal(0, 2, SIZE)
        logits[END_TOKEN] = -100
        return logits


def reciting(data, after=1):
    """A script that writes `data` after a prompt of `after` tokens, and then ends."""
    tokens = [*data, END_TOKEN]
    return lambda seen: 100.0 * (np.arange(SIZE) == tokens[len(seen) - after])


class Rig:
    """An engine that the test steps itself."""

    def __init__(self, model=None):
        self.model = model or ScriptedModel()
        self.engine = Engine([self.model])
        self.cache = self.engine.runners[self.model].cache
        self.decoder = PlainDecoder("scripted", self.model, piece, {END_TOKEN}, exact=True)

    def submit(self, prompt, max_tokens=8, seed=0, decoder=None, **settings):
        generation = Generation()
        sequence = Sequence(tuple(prompt), Settings(**settings), seed, max_tokens)
        self.engine.submit(sequence, decoder or self.decoder, generation)
        return generation

    def finish(self):
        assert any(not self.engine.step() for _ in range(10_000)), "the engine never came to rest"
        assert self.cache.leases == 0

    def run(self, *arguments, **settings):
        generation = self.submit(*arguments, **settings)
        self.finish()
        return result(generation)


def piece(token):
    return bytes([token]) if token < 256 else b""


def result(generation):
    return generation.wait(END, timeout=0).result


def events(generation):
    final, seen = generation.wait(END, timeout=0), []
    while not seen or seen[-1] is not final:
        seen.append(generation.wait(len(seen)))
    return seen


def solo(*arguments, **settings):
    """The tokens of a generation that has a fresh engine to itself."""
    return Rig().run(*arguments, **settings).tokens
