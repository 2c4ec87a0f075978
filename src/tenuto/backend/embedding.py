"""A libllama context that turns each of a few token sequences into one vector."""

import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_void_p
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tenuto import __version__, _native
from tenuto.backend import child, library
from tenuto.backend.context import LlamaContext, default_params
from tenuto.backend.embedding_tokens import EmbeddingTokenizer
from tenuto.backend.pairs import PairVectors
from tenuto.backend.unsupported import is_reranker
from tenuto.backend.weights import Weights
from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.core.events import Report
from tenuto.core.memo import remembered
from tenuto.core.model import Span
from tenuto.formats.header import Header, read_header
from tenuto.memory.placement import Placement

Vectors: TypeAlias = NDArray[np.float32]

MAX_TEXTS = 32  # in one step
_STEP_WORK = 5 * 10**9  # parameters times tokens: about a tenth of a second on two cores
_BREAK_SECONDS = 0.02  # of computing, between two breaks in a long step
_MEAN, _FIRST, _LAST, _RANK = 1, 2, 3, 4  # enum llama_pooling_type

_output_width = library.function("llama_model_n_embd_out", c_int, c_void_p)
_MODULE = "tenuto.backend.embedding"


@dataclass(frozen=True, slots=True)
class StepSize:
    """How much a step holds. All of it follows from the header."""

    context: int
    step_tokens: int  # that short texts are packed up to
    divisible: bool  # a text can be read in several steps, since only its last token counts

    @classmethod
    def of(cls, header: Header, context: int) -> "StepSize":
        multiplied = sum(math.prod(t.shape) for t in header.tensors if t.name.startswith("blk."))
        step_tokens = min(max(_STEP_WORK // max(multiplied, 1), 32), 512, 2 * context)
        causal = header.get("attention.causal", "bert" not in header.architecture)
        return cls(context, step_tokens, bool(causal) and pooling(header) in (_LAST, _RANK))

    @property
    def batch_tokens(self) -> int:
        return self.step_tokens if self.divisible else self.cells

    @property
    def cells(self) -> int:
        return max(self.context, self.step_tokens)


def pooling(header: Header) -> int | None:
    """How the model's states become one vector or score. None if it writes text."""
    declared = header.get("pooling_type")
    if declared in (_MEAN, _FIRST, _LAST):
        return int(declared)
    if is_reranker(header):
        return _RANK
    return _MEAN if "bert" in header.architecture else None


class EmbeddingModel(LlamaContext):
    """Computes embeddings. Only one thread at a time may use it."""

    def __init__(self, weights: Weights, shape: StepSize, threads: int) -> None:
        self._shape, self._breaks = shape, _native.Breaks()
        ranks = is_reranker(weights.header)
        self.dimensions: int = 1 if ranks else _output_width(weights.pointer)
        self._pairs = PairVectors.of(weights.header) if ranks else None
        # libllama plans a step of equally long texts, and ends the process if they do not add up.
        params: Any = default_params(threads, shape.batch_tokens + -shape.batch_tokens % MAX_TEXTS)
        params.n_ctx, params.n_seq_max = shape.cells + -shape.cells % MAX_TEXTS, MAX_TEXTS
        params.embeddings, params.pooling_type = True, pooling(weights.header)
        params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(self._breaks.callback)
        params.cb_eval_user_data = self._breaks.address
        super().__init__(
            weights,
            params,
            if_too_large="Close other programs, and try again.",
            if_unsupported="Choose another model.",
        )

    def step(
        self,
        texts: Sequence[Sequence[int]],
        start: int = 0,
        pause: Callable[[], None] | None = None,
        seconds: Sequence[int] = (),
    ) -> Vectors:
        """One vector for each text. With `start`, earlier steps have read that many of its tokens.

        An encoder reads even a long text in one step, which can take seconds. Such a step calls
        `pause` now and then, and ends if that raises. `seconds` say where pairs are divided.
        """
        if not start and (memory := llama_cpp.llama_get_memory(self.pointer)):
            llama_cpp.llama_memory_clear(memory, False)
        if pause and sum(map(len, texts)) > self._shape.step_tokens:
            self._breaks.begin(pause, _BREAK_SECONDS)
        try:
            spans = [Span(i, start, text, len(text)) for i, text in enumerate(texts)]
            self.decode(
                spans, self._pairs.of_all(texts, seconds) if self._pairs and seconds else None
            )
        finally:
            self._breaks.end()
        rows = [llama_cpp.llama_get_embeddings_seq(self.pointer, i) for i in range(len(texts))]
        return np.array([np.ctypeslib.as_array(row, (self.dimensions,)) for row in rows])


def try_in_child(header: Header, context: int, placement: Placement, report: Report) -> bool:
    """Raises if the model cannot be run. Says whether it is exact, which is remembered."""
    files = [path.stat() for path in header.paths] + library.code_files()
    request = {"context": context, "instruction_set": placement.instruction_set}
    trial = partial(child.run_trial, _MODULE, header, request, report)
    return bool(remembered([_MODULE, __version__, request], files, trial))


def _trial(path: str, context: int, instruction_set: str | None) -> Iterator[bool]:
    weights = Weights(read_header(Path(path)), Placement(instruction_set))
    tokenizer, shape = EmbeddingTokenizer(weights), StepSize.of(weights.header, context)
    text = [*tokenizer.opening, *tokenizer.encode("A tést, 試.")[:4], *tokenizer.closing]
    text = text[: min(shape.step_tokens // 2, context)]
    model = EmbeddingModel(weights, shape, threads=1)
    alone, together, ours = model.step([text]), model.step([text[::-2], text]), weights.accelerator
    if ours and ours.misread:
        raise UnsupportedModelError(f"This architecture cannot use a packed {ours.misread}.")
    if not np.isfinite(together).all():
        raise ModelFileError(f"{path} is damaged: it computes NaN. Get the file again.")
    yield bool(ours and not ours.declined and np.array_equal(alone[0], together[1]))


if __name__ == "__main__":
    child.serve(_trial)
