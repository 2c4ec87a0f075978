"""Pulls the strings of a tiny model: what it says, and when its steps may end."""

import threading

from support.serving import eventually
from support.tiny import SPECIAL
from tenuto.backend.llama import LlamaModel
from tenuto.decoding import sampling


class Puppet:
    """The model is really run. `steps` counts the steps that have begun."""

    def __init__(self, monkeypatch):
        self.steps = 0
        self._allowed = float("inf")
        self._moved = threading.Condition()
        self._monkeypatch = monkeypatch
        forward = LlamaModel.forward

        def gated(model, spans):
            with self._moved:
                self.steps += 1
                assert self._moved.wait_for(lambda: self.steps <= self._allowed, 60)
            return forward(model, spans)

        monkeypatch.setattr(LlamaModel, "forward", gated)

    def says(self, text):
        tokens = [len(SPECIAL) + byte for byte in text.encode()] + [SPECIAL.index("</s>")]

        def choose(logits, sequence, *_):
            return tokens[min(len(sequence.answer), len(tokens) - 1)]  # guesses may run past it

        self._monkeypatch.setattr(sampling, "choose", choose)

    def allow(self, steps):
        """So many more may end, and the one after them hangs."""
        with self._moved:
            self._allowed = min(self._allowed, self.steps) + steps
            self._moved.notify_all()

    def free(self):
        self.allow(float("inf"))

    def wait_until_held(self):
        eventually(lambda: self.steps > self._allowed)
