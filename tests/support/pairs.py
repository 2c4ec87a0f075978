"""Scripted models that resemble each other, with step times that the test sets."""

import zlib
from dataclasses import replace

import numpy as np

from support.scripted import END_TOKEN, SIZE, Rig, ScriptedModel
from tenuto.core.team import Cascade
from tenuto.decoding.cascade import CascadeDecoder
from tenuto.decoding.pace import Pace
from tenuto.decoding.speculative import SpeculativeDecoder

LETTERS = list(b"abcde 1")  # few, so that lookup finds something


def pace(seconds, others=0):
    made = Pace()
    made.record([1], seconds)
    made.others = others
    return made


def resembling(error, end=-100):
    """A script whose logits hash all that it has seen, and differ from the truest by `error`."""

    def script(seen):
        random = np.random.default_rng(zlib.crc32(repr(seen).encode()))
        truth, noise = random.normal(0, 2, (2, SIZE))
        logits = np.full(SIZE, -100.0)
        logits[LETTERS] = (truth + error * noise)[LETTERS]
        logits[END_TOKEN] = end + truth[END_TOKEN]
        return logits

    return script


class Tiers(Rig):
    """`large`, `middle` and `small` in one engine."""

    def __init__(self, capacity=None, rewinds=True, error=1.0, end=-100, **keywords):
        models = [
            ScriptedModel(capacity, rewinds=rewinds, script=resembling(error * share, end))
            for share in (0, 0.5, 1)
        ]
        super().__init__(models[0], **keywords)
        self.large = replace(self.writer, name="large", pace=pace(1))
        self.middle = self.add(models[1], name="middle", pace=pace(0.05), assists=True)
        self.small = self.add(models[2], name="small", pace=pace(0.01), assists=True)

    def speculation(self):
        return SpeculativeDecoder(self.large, self.small)

    def cascade(self, *, middle=False, **rule):
        decoder, rule = SpeculativeDecoder(self.small), Cascade("small", **rule)
        for writer in (self.middle, self.large)[not middle :]:
            decoder = CascadeDecoder(writer, decoder, rule)
        return decoder

    def finish(self):
        super().finish()
        for model, runner in self.engine.runners.items():
            assert runner.cache.slots_taken <= self.engine.stats().paused
            assert runner.cache.cells_used == model.cells_used
