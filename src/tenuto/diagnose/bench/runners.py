"""Two ways to do the same work: through the public API, and as bare calls of llama_decode."""

import itertools
import math
import sys
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

import psutil

from tenuto.api.load import load
from tenuto.backend.llama import LlamaModel
from tenuto.backend.probe import made_up_tokens
from tenuto.backend.weights import Weights
from tenuto.core.events import Text
from tenuto.core.model import Capacity, Logits, Span
from tenuto.core.options import LoadOptions
from tenuto.decoding import sampling
from tenuto.formats.header import read_header
from tenuto.memory.placement import Placement

SHORT_PROMPT = 32
PERPLEXITY_WINDOW = 512


class Sample(NamedTuple):
    tokens: int
    seconds: float
    cpu_seconds: float


class BenchRunner:
    def __init__(self, path: Path) -> None:
        self._header = read_header(path)
        self._prompts = itertools.count(1)

    def peak_bytes(self) -> int:
        """The most resident memory that this process has had."""
        if sys.platform == "win32":
            return int(psutil.Process().memory_info().peak_wset)
        if sys.platform == "linux":  # getrusage would count the parent's peak, too
            status = Path("/proc/self/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) * 1024
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def _tokens(self, count: int, variant: int = 0) -> list[int]:
        """Arbitrary tokens: speed hardly depends on which they are."""
        return made_up_tokens(count, self._header.metadata["tokenizer.ggml.tokens"], variant)


class ApiRunner(BenchRunner):
    """Measures wall time through the public API, with default sampling and detokenizing."""

    def __init__(self, path: Path, options: LoadOptions) -> None:
        super().__init__(path)
        self._model = load(path, draft="off", progress=False, **options.for_timing())

    def prompt(self, count: int) -> Sample:
        tokens = self._tokens(count, next(self._prompts))
        started, cpu_started = perf_counter(), process_time()
        timings = self._model.complete(tokens, max_tokens=1).result().timings
        return Sample(timings.prompt_n, perf_counter() - started, process_time() - cpu_started)

    def generate(self, depth: int, count: int) -> Sample:
        reply = self._model.complete(self._tokens(depth), max_tokens=count + 1, ignore_eos=True)
        events = (event for event in reply.events() if isinstance(event, Text) and event.tokens)
        next(events)  # comes with the prompt
        started, cpu_started = perf_counter(), process_time()
        written = sum(len(event.tokens) for event in events)
        reply.result()  # raises if it failed
        return Sample(written, perf_counter() - started, process_time() - cpu_started)


class DecodeRunner(BenchRunner):
    """Measures only the time inside llama_decode: no sampling, text or Python."""

    def __init__(
        self,
        path: Path,
        options: LoadOptions,
        placement: Placement,
        flash_attention: bool,
        op_offload: bool = False,
    ) -> None:
        super().__init__(path)
        assert options.context and options.threads
        self._weights = Weights(self._header, placement)
        rows = PERPLEXITY_WINDOW // 2
        capacity = Capacity(options.context, options.context, self._slots(), step_rows=rows)
        self._model = LlamaModel(
            self._weights,
            capacity,
            options.threads,
            options.cache_type,
            flash_attention=flash_attention,
            op_offload=op_offload,
        )
        self._depth = 0  # of the prompt that `steps` left in the cache

    def prompt(self, count: int) -> Sample:
        self._depth = self._model.rewind(0, 0)
        return self._time(self._chunks(self._tokens(count, next(self._prompts))))

    def generate(self, depth: int, count: int) -> Sample:
        return self.steps(depth, 1, count)

    def steps(self, depth: int, size: int, count: int) -> Sample:
        """`count` steps of `size` tokens, each token with its logits."""
        tokens = self._tokens(depth + size * count)
        if self._depth != depth or self._model.rewind(0, depth) != depth:
            self._fill(tokens[:depth])
        starts = range(depth, len(tokens), size)
        return self._time([Span(0, start, tokens[start : start + size], size) for start in starts])

    def tokenize(self, text: str) -> list[int]:
        return self._weights.vocabulary.encode(text, markers=False)

    def logits(self, window: list[int]) -> Logits:
        """The logits for the window's second half, which llama.cpp's perplexity scores."""
        vocabulary, scored = self._weights.vocabulary, len(window) // 2
        if vocabulary.wants_bos and vocabulary.bos is not None:
            window = [vocabulary.bos, *window[1:]]
        self._depth = self._model.rewind(0, 0)
        rows = self._model.forward([Span(0, 0, window[:-1], scored - 1)])[0]
        self._model.rest()
        return rows

    def loss(self, window: list[int]) -> float:
        """The mean negative log-probability of the window's second half."""
        rows = self.logits(window)
        entries = (
            sampling.logprob(row, token, 0, self._weights.vocabulary.piece)
            for row, token in zip(rows, window[-len(rows) :], strict=True)
        )
        return -math.fsum(entry.logprob for entry in entries) / len(rows)

    def _slots(self) -> int:
        return 1

    def _fill(self, tokens: list[int]) -> None:
        self._model.rewind(0, 0)
        self._depth = len(tokens)
        self._time(self._chunks(tokens))

    def _chunks(self, tokens: list[int]) -> list[Span]:
        size = self._model.capacity.step_tokens
        return [
            Span(0, start, tokens[start : start + size], int(start + size >= len(tokens)))
            for start in range(0, len(tokens), size)
        ]

    def _time(self, spans: list[Span]) -> Sample:
        before, cpu_started = self._model.decode_seconds, process_time()
        for span in spans:
            self._model.forward([span])
        cpu_seconds = process_time() - cpu_started
        self._model.rest()
        tokens = sum(len(span.tokens) for span in spans)
        return Sample(tokens, self._model.decode_seconds - before, cpu_seconds)
