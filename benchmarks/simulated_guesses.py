"""What guessing gains at set rates of acceptance: python benchmarks/simulated_guesses.py MODEL.gguf

It is for random weights, such as shapes.py's `hybrid` and `hybrid-head`, which nothing can guess.
A drafter is told the answer, and spoils a share of it. An MTP head does all its work for each
guess, and only its choice is replaced. The engine decides how far to guess, as usual.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import perf_counter

import tenuto
from tenuto.backend.llama import LlamaModel
from tenuto.decoding import speculative
from tenuto.decoding.draft_budget import GuessKind
from tenuto.decoding.drafters.drafter import Drafter, Guess
from tenuto.decoding.drafters.head import OwnHead

PROMPT = list(range(300, 364))


class Told(Drafter):
    """It costs nothing. With `insists`, its guesses are checked however often they are wrong."""

    def __init__(self, answer, chance, insists=False):
        self._answer, self._chance, self._insists = answer, chance, insists
        self._random = random.Random(0)

    def guess(self, branch):
        if len(branch.answer) >= len(self._answer) or (self._insists and branch.tentative >= 3):
            return None
        token = self._answer[len(branch.answer)] ^ (self._random.random() >= self._chance)
        return Guess(token, (GuessKind(object() if self._insists else self._chance, 0.9),))


class ToldHead(OwnHead):
    def __init__(self, writer, told, chance):
        super().__init__(writer, writer.head)
        self._told, self._name, self._chance = told, chance, chance

    def _sample(self, row, branch):
        token, _ = super()._sample(row, branch)
        guess = self._told.guess(branch)
        return guess.token if guess else token, self._chance


def use(answer, chance, insists=False):
    def drafters(writer, _):
        told = Told(answer, chance, insists)
        return [ToldHead(writer, told, chance) if writer.head and not insists else told]

    speculative.drafters_for = drafters


def timing(name, seconds):
    """Notes the time of each call of that method, for a recurrent state."""
    method = getattr(LlamaModel, name)

    def timed(*arguments):
        started = perf_counter()
        try:
            return method(*arguments)
        finally:
            seconds[name].append(perf_counter() - started)

    setattr(LlamaModel, name, timed)


def main(path, rates, tokens, rounds):
    settings = {"max_tokens": tokens, "ignore_eos": True, "seed": 1, "cache_salt": "-"}
    with tenuto.load(path, prompt_cache="off") as model:

        def write(draft):
            started = perf_counter()
            events = model.complete(PROMPT, draft=draft, **settings)
            return events.result(), perf_counter() - started

        answer = write("off")[0].tokens
        for chance in rates:
            use(answer, chance)
            ratios = []
            for number in range(-1, rounds):  # the first teaches it the costs
                runs = {way: write(way) for way in ("off", "auto")[:: -1 if number % 2 else 1]}
                assert all(result.tokens == answer for result, _ in runs.values())
                ratios += [runs["off"][1] / runs["auto"][1]] * (number >= 0)
            print(
                f"Accepted {chance}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )

        pace, seconds = model._host.main.decoding.pace, defaultdict(list)
        step = write("off")[1] / tokens
        print(f"A step: {1000 * step:.1f} ms. One of 4: {pace.seconds(4) / pace.seconds(1):.2f}")
        timing("rewind", seconds)
        timing("fallback", seconds)
        for chance in (1, 0, 0.6):
            use(answer, chance, insists=True)
            reply = model.complete(PROMPT, **settings)
            next(iter(reply))
            reply.pause()
            with tempfile.TemporaryDirectory() as folder:
                reply.save(saved := Path(folder, "saved"))
                reply.resume()
                assert reply.result().tokens == model.restore(saved).result().tokens == answer
        print("Right, wrong and random guesses gave the same text, across a pause and a restore.")
        for name, what in (("rewind", "Taking a wrong guess back"), ("fallback", "A fresh copy")):
            if seconds[name]:
                print(f"{what} takes {median(seconds[name]) / step:.3f} of a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--rates", type=float, nargs="*", default=[0, 0.5, 0.7, 0.85])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
