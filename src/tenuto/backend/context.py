"""A libllama context, and the one place that calls `llama_decode`."""

from collections.abc import Sequence
from ctypes import POINTER, c_float, c_int32, c_void_p
from time import perf_counter
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tenuto.backend import library
from tenuto.backend.weights import Weights
from tenuto.core.errors import EngineError, MemoryLimitError, UnsupportedModelError
from tenuto.core.model import SHORTLIST_BLOCK, Logits, Span

_get_logits = library.function("llama_get_logits", c_void_p, c_void_p)


def default_params(threads: int, step_tokens: int) -> llama_cpp.llama_context_params:
    """Settings for a context whose sequences share one KV pool, and whose steps are never split."""
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.kv_unified, params.op_offload = True, False
    params.n_batch = params.n_ubatch = step_tokens
    params.n_threads = params.n_threads_batch = threads
    return params


class LlamaContext:
    """Owns a `llama_context` and its batch, and borrows the weights."""

    def __init__(
        self,
        weights: Weights,
        params: llama_cpp.llama_context_params,
        *,
        if_too_large: str,
        if_unsupported: str,
    ) -> None:
        """The keywords are the advice that ends the error, if libllama refuses the context."""
        with weights.scope, library.logged_errors() as errors:
            pointer = llama_cpp.llama_init_from_model(weights.pointer, params)
        if not pointer:
            weights.check()
            cause = f"Cannot set up {weights.header.paths[0]}: {' '.join(errors[:1])}."
            if any(map(library.lacks_memory, errors)):
                raise MemoryLimitError(f"{cause} {if_too_large}")
            raise UnsupportedModelError(f"{cause} {if_unsupported}")
        self.pointer, self.params = pointer, params
        self.decode_seconds = 0.0  # spent in llama_decode itself, so far
        self._weights = weights
        self._step_tokens: int = params.n_batch
        self._batch = llama_cpp.llama_batch_init(self._step_tokens, 0, 1)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self.pointer)

    def decode(
        self,
        spans: Sequence[Span],
        vectors: NDArray[np.float32] | None = None,
        places: NDArray[np.int32] | None = None,
        states: NDArray[np.float32] | None = None,
    ) -> None:
        """Computes one step, and returns when it is done. Its outputs stay in libllama.

        `vectors` are read in place of the tokens, and `places` are their [coordinate, row].
        `states` are what a head reads beside the tokens.
        """
        self._weights.check()
        self._fill_batch(spans)
        batch: Any = self._batch
        if vectors is not None:
            batch = llama_cpp.llama_batch.from_buffer_copy(batch)
            batch.token, batch.embd = None, vectors.ctypes.data_as(POINTER(c_float))
            batch.pos = batch.pos if places is None else places.ctypes.data_as(POINTER(c_int32))
        if states is not None:
            batch = llama_cpp.llama_batch.from_buffer_copy(batch)
            batch.embd = states.ctypes.data_as(POINTER(c_float))
        if ours := self._weights.accelerator:  # a shared step would mix two clients' lists
            ours.cut_output(b"" if spans[1:] else spans[0].shortlist, SHORTLIST_BLOCK)
        with self._weights.scope, library.logged_errors() as errors:
            started = perf_counter()
            status = llama_cpp.llama_decode(self.pointer, batch)
            llama_cpp.llama_synchronize(self.pointer)  # the engine sizes steps by their time
            if not any(span.rows for span in spans):
                self._weights.wait_for_workers()
            self.decode_seconds += perf_counter() - started
        self._weights.check()
        if status:
            raise EngineError(f"llama.cpp could not compute a step: {' '.join(errors) or status}.")

    def logits(self, rows: int) -> Logits:
        """A view of libllama's own buffer."""
        size = self._weights.vocabulary.size
        if not rows:
            return np.empty((0, size), np.float32)
        # This is a plain address, since casting a typed pointer would leave a reference cycle.
        values = (c_float * (rows * size)).from_address(_get_logits(self.pointer))
        return np.frombuffer(memoryview(values), np.float32).reshape(rows, size)

    def _fill_batch(self, spans: Sequence[Span]) -> None:
        batch, count = self._batch, 0
        if sum(len(span.tokens) for span in spans) > self._step_tokens:
            raise ValueError(f"A step holds at most {self._step_tokens} tokens.")
        tokens, positions, wanted = batch.token, batch.pos, batch.logits
        slot_counts, slots = batch.n_seq_id, batch.seq_id
        for span in spans:
            first_wanted = span.start + len(span.tokens) - span.rows
            for position, token in enumerate(span.tokens, span.start):
                tokens[count], positions[count] = token, position
                slot_counts[count], slots[count][0] = 1, span.slot
                wanted[count] = position >= first_wanted
                count += 1
        batch.n_tokens = count
