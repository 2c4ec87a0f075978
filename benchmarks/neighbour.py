"""Generation while another program keeps one core busy: python benchmarks/neighbour.py MODEL

Each number of threads has a process of its own, and they take turns. A turn writes tokens without
a stop: first alone, then beside a process that spins, and then alone again. "After" is the speed in
the second second after that process has ended.
"""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import tenuto
from tenuto.diagnose.bench.process import Process
from tenuto.hardware.cpu import allowed_cpus, default_threads, processor_name
from tenuto.store import Store

PHASES = ("alone", "beside", "after")


@contextmanager
def spinning(pinned):
    """It ends by itself within a minute, whatever becomes of this process."""
    pin = f"os.sched_setaffinity(0, [{min(allowed_cpus())}])" if pinned else ""
    code = f"import os, time\n{pin}\nend = time.time() + 60\nwhile time.time() < end: pass"
    with subprocess.Popen([sys.executable, "-S", "-c", code]) as process:
        try:
            yield
        finally:
            process.kill()


class Writer:
    def __init__(self, path, threads):
        self._model = tenuto.load(
            path, threads=threads, draft="off", progress=False, prompt_cache="off"
        )

    def turn(self, seconds, pinned):
        """Tokens a second in each of the phases."""
        tokens = self._tokens()
        next(tokens)
        alone = self._speed(tokens, seconds)
        with spinning(pinned):
            beside = self._speed(tokens, seconds)
        self._speed(tokens, 1)
        after = self._speed(tokens, 1)
        tokens.close()
        return alone, beside, after

    def _tokens(self):
        """Short answers, so that the context stays the same."""
        while True:
            reply = self._model.complete([1], max_tokens=64, ignore_eos=True)
            try:
                yield from (len(getattr(event, "tokens", ())) for event in reply.events())
            finally:
                reply.cancel()

    @staticmethod
    def _speed(tokens, seconds):
        started, written = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            written += next(tokens)
        return written / elapsed


def main(given):
    path, cores = Store().resolve(given.model).path, default_threads()
    counts = [None, *sorted({max(1, cores - 2), max(1, cores - 1)})]
    print(f"{given.model} on {cores} cores of {processor_name()}, in tokens a second")
    turns = {count: [] for count in counts}
    with ExitStack() as stack:
        writers = {n: stack.enter_context(Process(partial(Writer, path, n))) for n in counts}
        for number in range(given.rounds):
            for count in counts[:: -1 if number % 2 else 1]:
                turns[count].append(writers[count]("turn", given.seconds, given.pinned))
    for count, rounds in turns.items():
        speeds = (f"{name} {median(r[i] for r in rounds):7.1f}" for i, name in enumerate(PHASES))
        print(f"  {f'--threads {count}' if count else 'default':12}", *speeds, sep="   ")
    default, *fixed = turns.values()
    beside = [own[1] / max(r[1] for r in rest) for own, *rest in zip(default, *fixed, strict=True)]
    after = [own[2] / own[0] for own in default]
    for name, ratios in ("beside, over the best of those", beside), ("after, over alone", after):
        print(f"The default {name}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="alone, and beside; at most 50")
    parser.add_argument("--pinned", action="store_true", help="the other program keeps its core")
    main(parser.parse_args())
