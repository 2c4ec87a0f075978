"""The real `Model`: a libllama context over loaded weights."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_void_p
from time import perf_counter

import llama_cpp
import numpy as np

from tenuto.backend import library
from tenuto.backend.weights import Weights
from tenuto.core.errors import EngineError, MemoryLimitError, TenutoError, UnsupportedModelError
from tenuto.core.model import Capacity, Checkpoint, Data, Logits, Span
from tenuto.core.options import CacheType
from tenuto.hardware import heap

_CACHE_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}
_WHOLE, _PARTIAL = 0, 1  # llama_state_seq_flags

_get_logits = library.function("llama_get_logits", c_void_p, c_void_p)
_state_size = library.function("llama_state_seq_get_size_ext", c_size_t, c_void_p, c_int, c_int)
_COPY_STATE = (c_size_t, c_void_p, c_void_p, c_size_t, c_int, c_int)
_get_state = library.function("llama_state_seq_get_data_ext", *_COPY_STATE)
_set_state = library.function("llama_state_seq_set_data_ext", *_COPY_STATE)


class LlamaModel:
    """Owns a `llama_context`, and borrows the weights. A slot is a libllama sequence id."""

    def __init__(
        self,
        weights: Weights,
        capacity: Capacity,
        threads: int,
        cache_type: CacheType = "f16",
        *,
        flash_attention: bool = True,
        op_offload: bool = False,
    ) -> None:
        """The keywords are for baselines. `op_offload` copies the CPU's weights to a GPU for
        every long step, as llama.cpp does by default."""
        self.capacity = capacity
        self.decode_seconds = 0.0  # spent in llama_decode itself
        self._weights = weights
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.kv_unified = capacity.cells, capacity.slots, True
        params.n_batch = params.n_ubatch = capacity.step_tokens
        params.n_outputs_max = max(capacity.step_rows, capacity.slots)
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        params.type_k = params.type_v = _CACHE_TYPES[cache_type]
        params.op_offload = op_offload
        with weights.scope, library.logged_errors() as errors:
            context = llama_cpp.llama_init_from_model(weights.pointer, params)
        if not context:
            weights.check()
            raise _setup_error(weights, errors)
        self._context = context
        self._memory = llama_cpp.llama_get_memory(context)
        self._batch = llama_cpp.llama_batch_init(capacity.step_tokens, 0, 1)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def forward(self, spans: Sequence[Span]) -> list[Logits]:
        self._weights.check()
        self._fill_batch(spans)
        rows = sum(span.rows for span in spans)
        with self._weights.scope, library.logged_errors() as errors:
            started = perf_counter()
            status = llama_cpp.llama_decode(self._context, self._batch)
            llama_cpp.llama_synchronize(self._context)  # the engine sizes steps by their time
            if not rows:
                self._weights.wait_for_workers()
            self.decode_seconds += perf_counter() - started
        self._weights.check()
        if status:
            raise EngineError(f"llama.cpp could not compute a step: {' '.join(errors) or status}.")

        logits, results = self._logits(rows), []
        for span in spans:
            results.append(logits[: span.rows])
            logits = logits[span.rows :]
        return results

    def can_rewind(self, slot: int, length: int) -> bool:
        """A sliding window may have lost the cells that the shorter sequence would see. A recurrent
        state is like a window of one: its "oldest" position is that of its latest token."""
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        remembered = self._weights.remembered_tokens
        return 0 <= oldest <= (0 if remembered is None else max(0, length - remembered))

    def rewind(self, slot: int, length: int, checkpoint: Checkpoint | None = None) -> int:
        if length and self.can_rewind(slot, length) and self._remove(slot, length):
            return length
        if (
            checkpoint
            and self._set_state(slot, checkpoint.data, _PARTIAL)
            and self._remove(slot, checkpoint.length)
        ):
            return checkpoint.length
        self._remove(slot, -1)
        return 0

    def checkpoint(self, slot: int) -> Data:
        return self._get_state(slot, _PARTIAL)

    def fork(self, source: int, target: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def export(self, slot: int) -> Data:
        return self._get_state(slot, _WHOLE)

    def adopt(self, slot: int, data: Data) -> int:
        if not self._set_state(slot, data, _WHOLE):
            return self.rewind(slot, 0)
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, slot)) + 1

    def shrink(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, True)
        heap.give_back()

    def rest(self) -> None:
        library.release_threads()

    def _remove(self, slot: int, start: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot, start, -1))

    def _get_state(self, slot: int, flags: int) -> Data:
        data = bytearray(_state_size(self._context, slot, flags))
        _get_state(self._context, np.frombuffer(data, np.uint8).ctypes.data, len(data), slot, flags)
        return b"" if self._weights.failure else data  # which no model adopts

    def _set_state(self, slot: int, data: Data, flags: int) -> bool:
        address = np.frombuffer(data, np.uint8).ctypes.data
        return bool(_set_state(self._context, address, len(data), slot, flags))

    def _logits(self, rows: int) -> Logits:
        """A view of libllama's own buffer."""
        size = self._weights.vocabulary.size
        if not rows:
            return np.empty((0, size), np.float32)
        address = _get_logits(self._context)  # casting a typed pointer would leave a cycle behind
        values = ctypes.cast(address, ctypes.POINTER(ctypes.c_float * (rows * size))).contents
        return np.frombuffer(memoryview(values), np.float32).reshape(rows, size)

    def _fill_batch(self, spans: Sequence[Span]) -> None:
        batch, count = self._batch, 0
        if sum(len(span.tokens) for span in spans) > self.capacity.step_tokens:
            raise ValueError(f"A step holds at most {self.capacity.step_tokens} tokens.")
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


def _setup_error(weights: Weights, errors: list[str]) -> TenutoError:
    cause = f"Cannot set up {weights.header.paths[0]}: {' '.join(errors[:1])}."
    if any(map(library.lacks_memory, errors)):
        other = "fewer --gpu-layers" if weights.on_devices else "a lower --memory-limit"
        return MemoryLimitError(f"{cause} Choose a smaller --context, or {other}.")
    return UnsupportedModelError(f"{cause} Try the default --cache-type, or a smaller --context.")
