"""A model whose logits hash the tokens in its cells: one wrong cell changes what it writes."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tenuto.core.model import Capacity, Checkpoint
from tenuto.core.options import Limits
from tenuto.core.sequence import Sequence
from tenuto.core.settings import Settings
from tenuto.decoding.grammar import Grammars
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.pace import Pace
from tenuto.decoding.plain import PlainDecoder
from tenuto.engine.engine import Engine
from tenuto.engine.generation import END, Generation
from tenuto.engine.job import Job, Pause
from tenuto.engine.prompts.cache import CopySizes, PromptCache
from tenuto.engine.prompts.copies import Copies
from tenuto.engine.prompts.folder import PromptFolder
from tenuto.hosting.teams.in_turn import OneAtATime

SIZE = 257
END_TOKEN = 256  # the others are bytes


@dataclass(eq=False)
class Cell:
    token: int


class ScriptedModel:
    """Checks every promise that the engine makes to a model."""

    def __init__(self, capacity=None, *, rewinds=True, script=None):
        self.capacity = capacity or Capacity(512, 2048, 8, checkpoint_bytes=0 if rewinds else 99)
        self.cells = {slot: [] for slot in range(self.capacity.slots)}
        self.steps = []
        self._rewinds = rewinds
        self._script = script

    @property
    def computed(self):
        return sum(len(span.tokens) for step in self.steps for span in step)

    @property
    def cells_used(self):
        return len(set().union(*self.cells.values()))

    def forward(self, spans):
        assert spans and len({span.slot for span in spans}) == len(spans)
        assert sum(len(span.tokens) for span in spans) <= self.capacity.step_tokens
        assert sum(span.rows for span in spans) <= self.capacity.step_rows
        self.steps.append(spans)
        results = []
        for span in spans:
            cells = self.cells[span.slot]
            assert span.start == len(cells) and span.rows <= len(span.tokens) > 0
            cells += map(Cell, span.tokens)
            assert len(cells) <= self.capacity.context
            ends = range(len(cells) - span.rows + 1, len(cells) + 1)
            results.append(np.array([self._logits(cells[:end]) for end in ends], np.float32))
        assert self.cells_used <= self.capacity.cells
        return results

    def can_rewind(self, slot, length):
        return self._rewinds or length == len(self.cells[slot])

    def rewind(self, slot, length, checkpoint=None):
        if not self.can_rewind(slot, length):
            length = checkpoint.length if checkpoint else 0
            assert not checkpoint or checkpoint.data == self._digest(self.cells[slot][:length])
        del self.cells[slot][length:]
        return length

    def checkpoint(self, slot):
        return self._digest(self.cells[slot])

    def fallback(self, slot, length):
        return Checkpoint(length, self.checkpoint(slot))

    def fork(self, source, target):
        assert not self.cells[target]
        self.cells[target] = self.cells[source].copy()

    def export(self, slot):
        return json.dumps([cell.token for cell in self.cells[slot]]).encode()

    def adopt(self, slot, data):
        assert not self.cells[slot]
        self.cells[slot] = list(map(Cell, json.loads(data)))
        assert self.cells_used <= self.capacity.cells
        return len(self.cells[slot])

    def export_piece(self, slot, start, stop):
        return json.dumps([start, [cell.token for cell in self.cells[slot][start:stop]]]).encode()

    def append_piece(self, slot, data):
        start, tokens = json.loads(data)
        assert start == len(self.cells[slot])
        self.cells[slot] += map(Cell, tokens)
        assert self.cells_used <= self.capacity.cells
        return len(self.cells[slot])

    def rest(self):
        pass

    def shrink(self):
        assert not self.cells_used

    def _digest(self, cells):
        return zlib.crc32(repr([cell.token for cell in cells]).encode()).to_bytes(4)

    def _logits(self, cells):
        if self._script:
            return self._script([cell.token for cell in cells])
        logits = np.random.default_rng(list(self._digest(cells))).normal(0, 2, SIZE)
        logits[END_TOKEN] = -100
        return logits


def reciting(data, after=1):
    """A script that writes `data` after a prompt of `after` tokens, and then ends."""
    tokens = [*data, END_TOKEN]
    return lambda seen: 100.0 * (np.arange(SIZE) == tokens[min(len(seen) - after, len(data))])


class ByteVocabulary:
    """Bytes, the end token, and then `markers`, which are control tokens."""

    end_tokens = frozenset({END_TOKEN})

    def __init__(self, *markers):
        self.markers = {text: SIZE + index for index, text in enumerate(markers)}
        self.size = SIZE + len(markers)
        self.piece = piece

    def encode_continuation(self, text):
        return list(text.encode())


class MemorySwap:
    """Delivers at once, unless `slow`: then the test calls `deliver`."""

    def __init__(self, slow=False):
        self.state, self.deliver, self._slow = None, None, slow

    def put(self, sequence, state):
        self.state = state or self.state

    def fetch(self, deliver):
        self.deliver = lambda: deliver(self.state)
        if not self._slow:
            self.deliver()

    def discard(self, *, unfinished):
        self.state = None


class Rig:
    """An engine that the test steps itself, so it may also run the engine's commands itself."""

    def __init__(self, model=None, in_turn=False, prompts=None, **limits):
        self.model = model or ScriptedModel()
        self.engine = Engine(Limits(**limits), rotation=OneAtATime() if in_turn else None)
        self.writer = self.add(self.model, prompts=prompts)
        self.cache = self.engine.runners[self.model].cache
        self.decoder = PlainDecoder(self.writer)

    def add(self, model, vocabulary=None, prompts=None, **fields):
        added = writer(model, vocabulary, **fields)
        self.engine.add(model, Pace(), prompts)  # not the writer's, so no test depends on timing
        return added

    def submit(self, prompt, max_tokens=8, seed=0, decoder=None, system=0, **settings):
        sequence = Sequence(tuple(prompt), Settings(**settings), seed, max_tokens)
        sequence.system_tokens = system
        return self.restore(sequence, decoder=decoder)

    def restore(self, sequence, state=None, decoder=None, slow=False):
        job = Job(sequence, decoder or self.decoder, Generation(), MemorySwap(slow), state)
        self.engine.submit(job)
        self.engine._commands.obey()
        return job

    def pause(self, job):
        self.engine.pause(job, Pause.USER)

    def resume(self, job):
        self.engine.resume(job, frozenset({Pause.USER}))

    def steps(self, count):
        for _ in range(count):
            self.engine.step()

    def finish(self):
        assert any(not self.engine.step() for _ in range(10_000)), "the engine never came to rest"
        assert self.cache.slots_taken <= self.engine.stats().paused
        assert self.cache.cells_used == self.model.cells_used

    def run(self, *arguments, **settings):
        job = self.submit(*arguments, **settings)
        self.finish()
        return result(job)


def prompt_cache(in_ram_bytes=0, limit_bytes=10**9, cell_bytes=1, pace=None, key="scripted"):
    folder = PromptFolder(key, key, Path(__file__), limit_bytes)
    return PromptCache(Copies(folder, in_ram_bytes), CopySizes(cell_bytes, 0), pace or Pace())


def writer(model, vocabulary=None, **fields):
    vocabulary = vocabulary or ByteVocabulary()
    return DecodingModel(model, vocabulary, Grammars(vocabulary), **fields)


def piece(token):
    return bytes([token]) if token < 256 else b""


def result(job):
    return job.generation.wait(END, timeout=0).result


def events(job):
    final, seen = job.generation.wait(END, timeout=0), []
    assert final
    while not seen or seen[-1] is not final:
        seen.append(job.generation.wait(len(seen)))
    return seen


def solo(*arguments, **settings):
    """The tokens of a generation that has a fresh engine to itself."""
    return Rig().run(*arguments, **settings).tokens
