"""Many conversations on one copy of the weights: python benchmarks/concurrency.py WHAT MODEL

throughput  tokens a second for 1 and 8 conversations, beside a bare llama_decode loop with 8
memory      KV cells and resident memory for 1, 8 and 64 conversations
gap         the longest wait of one stream while a prompt of 2,000 tokens is read
pause       how long a pause takes, and the processor time used while paused and idle
"""

import argparse
import itertools
import time
from functools import partial
from statistics import median

import psutil

import tenuto
from tenuto.backend.llama import LlamaModel
from tenuto.backend.weights import Weights
from tenuto.core.model import Capacity, Span
from tenuto.diagnose.bench.process import Process
from tenuto.formats.header import read_header
from tenuto.hardware.cpu import default_threads
from tenuto.memory.placement import Placement
from tenuto.store import Store

PROMPT_TOKENS = 32
_variants = itertools.count()


def prompt(length=PROMPT_TOKENS):
    """Shares no start with any earlier one."""
    first = next(_variants)
    return [300 + (first + i * 7919) % 20_000 for i in range(length)]


def start(model, length=PROMPT_TOKENS, **settings):
    return model.complete(prompt(length), ignore_eos=True, **settings)


def texts(reply):
    return (event for event in reply.events() if isinstance(event, tenuto.Text))


class Ours:
    def __init__(self, path):
        self.model = tenuto.load(
            path, kernels="exact", draft="off", progress=False, prompt_cache="off"
        )

    def speed(self, conversations, steps):
        """From the moment when all are writing, through the public API with default sampling."""
        replies = [start(self.model) for _ in range(conversations)]
        streams = [texts(reply) for reply in replies]
        for stream in streams:
            next(stream)
        before, started = self.model.stats().tokens_computed, time.perf_counter()
        for _ in range(steps):
            for stream in streams:
                next(stream)
        tokens = self.model.stats().tokens_computed - before
        speed = tokens / (time.perf_counter() - started)
        for reply in replies:
            reply.cancel()
            reply.result()
        return speed


class Stock:
    def __init__(self, path, flash_attention):
        weights, capacity = Weights(read_header(path), Placement()), Capacity(128, 1024, slots=8)
        self.model = LlamaModel(
            weights, capacity, default_threads(), flash_attention=flash_attention
        )
        self.model.forward([Span(slot, 0, prompt(), 1) for slot in range(8)])

    def speed(self, conversations, steps):
        slots, before = range(conversations), self.model.decode_seconds
        for step in range(steps):
            self.model.forward([Span(slot, PROMPT_TOKENS + step, prompt(1), 1) for slot in slots])
        for slot in slots:
            self.model.rewind(slot, PROMPT_TOKENS)
        self.model.rest()
        return conversations * steps / (self.model.decode_seconds - before)


def throughput(path, rounds):
    with (
        Process(partial(Ours, path)) as ours,
        Process(partial(Stock, path, True)) as flash,
        Process(partial(Stock, path, False)) as plain,
    ):
        runs = [(ours, 1), (ours, 8), (flash, 8), (plain, 8)]
        speeds = [[run("speed", count, 24) for run, count in runs] for _ in range(rounds)]
    one, eight, *variants = zip(*speeds, strict=True)
    print(f"8 conversations: {median(eight):.1f} tokens/s")
    for name, other in (("1 conversation", one), ("stock with 8", max(variants, key=median))):
        ratios = [a / b for a, b in zip(eight, other, strict=True)]
        print(
            f"{name}: {median(other):.1f} tokens/s; "
            f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def memory(path, rounds):
    with tenuto.load(
        path, kernels="exact", draft="off", progress=False, prompt_cache="off"
    ) as model:
        replies = []
        for count in (1, 8, 64):
            while len(replies) < count:
                replies.append(start(model))
                next(texts(replies[-1]))
                replies[-1].pause()
            for reply in replies:
                reply.resume()
            while model.stats().running < count:
                pass
            stats, resident = model.stats(), psutil.Process().memory_info().rss
            for reply in replies:
                reply.pause()
            print(f"{count} running: {stats.cells_used} cells, {resident / 1e6:.0f} MB resident")


def gap(path, rounds):
    with tenuto.load(
        path, kernels="exact", draft="off", progress=False, prompt_cache="off"
    ) as model:
        for _ in range(rounds):
            with start(model) as streaming:
                stream = texts(streaming)
                next(stream)
                long, times = start(model, 2000, max_tokens=1), [time.perf_counter()]
                while long.state != "done":
                    next(stream)
                    times.append(time.perf_counter())
            gaps = [1000 * (b - a) for a, b in itertools.pairwise(times)]
            print(
                f"longest gap {max(gaps):.0f} ms, median {median(gaps):.0f} ms; "
                f"prompt at {long.result().timings.prompt_per_second:.0f} tokens/s"
            )


def pause(path, rounds):
    def cpu_percent():
        used, started = time.process_time(), time.perf_counter()
        time.sleep(3)
        return 100 * (time.process_time() - used) / (time.perf_counter() - started)

    with (
        tenuto.load(
            path, kernels="exact", draft="off", progress=False, prompt_cache="off"
        ) as model,
        start(model) as reply,
    ):
        stream, waits = texts(reply), []
        for _ in range(10 * rounds):
            next(stream)
            next(stream)
            started = time.perf_counter()
            reply.pause()
            waits.append(1000 * (time.perf_counter() - started))
            reply.resume()
        reply.pause()
        print(f"pause: median {median(waits):.0f} ms, longest {max(waits):.0f} ms")
        print(f"paused: {cpu_percent():.2f}% of a core")
        reply.cancel()
        timings = reply.result().timings
        extra = model.stats().tokens_computed - (PROMPT_TOKENS + timings.predicted_n - 1)
        print(f"a step: {1000 / timings.predicted_per_second:.0f} ms; recomputed tokens: {extra}")
        print(f"idle: {cpu_percent():.2f}% of a core")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (throughput, memory, gap, pause)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    benchmarks[arguments.what](Store().resolve(arguments.model).path, arguments.rounds)
