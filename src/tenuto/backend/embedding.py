"""A libllama context that turns each of a few token sequences into one vector."""

from collections.abc import Callable, Iterable, Sequence
from ctypes import c_int, c_void_p
from dataclasses import dataclass
from typing import TypeAlias

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tenuto import _native
from tenuto.backend import library
from tenuto.backend.unsupported import is_reranker
from tenuto.backend.weights import Weights
from tenuto.core.errors import EngineError, MemoryLimitError, UnsupportedModelError
from tenuto.formats.header import Header

Vectors: TypeAlias = NDArray[np.float32]

MAX_TEXTS = 32  # in one step
_STEP_WORK = 5 * 10**9  # parameters times tokens: about a tenth of a second on two cores
_BREAK_SECONDS = 0.02  # of computing, between two breaks in a long step
_MEAN, _FIRST, _LAST = 1, 2, 3  # enum llama_pooling_type

_output_width = library.function("llama_model_n_embd_out", c_int, c_void_p)


@dataclass(frozen=True, slots=True)
class StepSize:
    """How much a step holds. All of it follows from the header."""

    context: int
    step_tokens: int  # that short texts are packed up to
    divisible: bool  # a text can be read in several steps, since only its last token counts

    @classmethod
    def of(cls, header: Header, context: int) -> "StepSize":
        step_tokens = min(max(_STEP_WORK // max(header.parameters, 1), 32), 256, context)
        causal = header.get("attention.causal", "bert" not in header.architecture)
        return cls(context, step_tokens, bool(causal) and pooling(header) == _LAST)

    @property
    def batch_tokens(self) -> int:
        return self.step_tokens if self.divisible else self.context


def pooling(header: Header) -> int | None:
    """How the model's states become one vector. None if it is not an embedding model."""
    declared = header.get("pooling_type")
    if declared in (_MEAN, _FIRST, _LAST):
        return int(declared)
    return _MEAN if "bert" in header.architecture and not is_reranker(header) else None


class EmbeddingModel:
    """Owns a `llama_context`, and borrows the weights. One thread at a time may use it."""

    def __init__(self, weights: Weights, shape: StepSize, threads: int) -> None:
        self._weights, self._shape, self._breaks = weights, shape, _native.Breaks()
        self.dimensions: int = _output_width(weights.pointer)
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max, params.kv_unified = MAX_TEXTS, True
        # libllama plans a step of equally long texts, and ends the process if they do not add up.
        params.n_ctx = shape.context + -shape.context % MAX_TEXTS
        params.n_batch = params.n_ubatch = shape.batch_tokens + -shape.batch_tokens % MAX_TEXTS
        params.n_threads = params.n_threads_batch = threads
        params.embeddings, params.pooling_type = True, pooling(weights.header)
        params.op_offload = False
        params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(self._breaks.callback)
        params.cb_eval_user_data = self._breaks.address
        with weights.scope, library.logged_errors() as errors:
            context = llama_cpp.llama_init_from_model(weights.pointer, params)
        if not context:
            cause = f"Cannot set up {weights.header.paths[0]}: {' '.join(errors[:1])}."
            if any(map(library.lacks_memory, errors)):
                raise MemoryLimitError(f"{cause} Close other programs, and try again.")
            raise UnsupportedModelError(f"{cause} Choose another model.")
        self._context = context
        self._batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def step(
        self,
        texts: Sequence[Sequence[int]],
        start: int = 0,
        pause: Callable[[], None] | None = None,
    ) -> Vectors:
        """With `start`, the tokens go on from so many that the steps before have read.

        An encoder reads even a long text in one step, which can take seconds. Such a step calls
        `pause` now and then, and ends if that raises.
        """
        if not start and (memory := llama_cpp.llama_get_memory(self._context)):
            llama_cpp.llama_memory_clear(memory, False)
        self._fill_batch(texts, start)
        if pause and self._batch.n_tokens > self._shape.step_tokens:
            self._breaks.begin(pause, _BREAK_SECONDS)
        try:
            with self._weights.scope, library.logged_errors() as errors:
                status = llama_cpp.llama_decode(self._context, self._batch)
        finally:
            self._breaks.end()
        if status:
            raise EngineError(f"llama.cpp could not compute a step: {' '.join(errors) or status}.")
        rows = [llama_cpp.llama_get_embeddings_seq(self._context, i) for i in range(len(texts))]
        return np.array([np.ctypeslib.as_array(row, (self.dimensions,)) for row in rows])

    def _fill_batch(self, texts: Iterable[Sequence[int]], start: int) -> None:
        batch, count = self._batch, 0
        tokens, positions, wanted = batch.token, batch.pos, batch.logits
        slot_counts, slots = batch.n_seq_id, batch.seq_id
        for slot, text in enumerate(texts):
            for position, token in enumerate(text, start):
                tokens[count], positions[count], wanted[count] = token, position, True
                slot_counts[count], slots[count][0] = 1, slot
                count += 1
        batch.n_tokens = count
