"""What `tenuto plan` predicts, beside what then happens: python benchmarks/plan.py MODEL...

Each round measures the machine anew, or with `--remembered` goes by what earlier runs have left in
the home folder. A process that holds the model then answers a short prompt, and one that fills the
context. An error is the median over the rounds.
Rounds that other programs or a virtual machine's host disturbed are left out, and counted.
"""

import argparse
import itertools
import os
import tempfile
import time
from functools import partial
from statistics import median
from unittest import mock

import tenuto
from tenuto.core.options import LoadOptions
from tenuto.diagnose.bench.process import Process
from tenuto.diagnose.bench.runners import BenchRunner
from tenuto.formats.header import read_header
from tenuto.hardware.activity import read_counters
from tenuto.hosting.performance import this_machine
from tenuto.memory import planner
from tenuto.memory.forecast import SHORT_DEPTH
from tenuto.store import Store

ROWS = ("memory, MB", "generation", "with the context full", "prompt")


class Run(BenchRunner):
    def __init__(self, path, context, kernels):
        super().__init__(path)
        self._model = tenuto.load(
            path,
            draft="off",
            context=context,
            kernels=kernels,
            parallel=1,
            progress=False,
            prompt_cache="off",
        )
        self._context, self._variants = context, itertools.count(1)

    def measure(self, count):
        short, full = (self._answer(n - count, count) for n in (SHORT_DEPTH, self._context))
        speeds = short.predicted_per_second, full.predicted_per_second, full.prompt_per_second
        return self.peak_bytes() / 1e6, *speeds

    def cpu_seconds(self):
        return time.process_time()

    def _answer(self, length, count):
        prompt = self._tokens(length, next(self._variants))
        return self._model.complete(prompt, max_tokens=count, ignore_eos=True).result().timings


def one_round(run, header, options, count, remembered):
    """What was predicted and what was measured, or None."""
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, {} if remembered else {"TENUTO_HOME": home}),
    ):
        plan = planner.plan(
            header, this_machine.measured(this_machine.read_this_machine()), options
        )
    if plan.machine.disturbed:
        return None
    said = plan.forecast
    prompt = said.speed.prompt_tokens_per_second(plan.context)
    predicted = said.memory_bytes / 1e6, said.tokens_per_second, said.full_tokens_per_second, prompt
    before, cpu_before = read_counters(), run("cpu_seconds")
    measured = run("measure", count)
    activity = read_counters().since(before)
    beyond_ours = activity.others_cores - (run("cpu_seconds") - cpu_before) / activity.seconds
    lost_share = (activity.stolen_cores + beyond_ours) / said.threads
    return (predicted, measured) if lost_share < 0.04 else None


def compare(model, context, kernels, rounds, count, remembered):
    path = Store().resolve(model).path
    header, options = read_header(path), LoadOptions(context=context, kernels=kernels)
    pairs, disturbed = [], 0
    with Process(partial(Run, path, context, kernels)) as run:
        while len(pairs) < rounds and disturbed < 4 * rounds:
            pair = one_round(run, header, options, count, remembered)
            pairs += [pair] if pair else []
            disturbed += not pair
    print(f"{model}, context {context}: {len(pairs)} rounds, and {disturbed} that were disturbed")
    for index, name in enumerate(ROWS if pairs else ()):
        predicted, measured = ([pair[side][index] for pair in pairs] for side in (0, 1))
        errors = [p / m - 1 for p, m in zip(predicted, measured, strict=True)]
        print(
            f"  {name:22} predicted {median(predicted):7.1f}  measured {median(measured):7.1f}  "
            f"{median(errors):+4.0%} ({min(errors):+.0%} to {max(errors):+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--kernels", choices=("exact", "stock"), default="exact")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--generate", type=int, default=32, choices=range(2, SHORT_DEPTH))
    parser.add_argument("--remembered", action="store_true")
    given = parser.parse_args()
    for model in given.models:
        compare(model, given.context, given.kernels, given.rounds, given.generate, given.remembered)
