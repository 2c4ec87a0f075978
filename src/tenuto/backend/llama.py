"""Implements the engine's `Model` protocol on libllama."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import replace

import llama_cpp
import numpy as np

from tenuto.backend import library
from tenuto.backend.adapters import Adapters
from tenuto.backend.context import LlamaContext, default_params
from tenuto.backend.fallbacks import Fallbacks
from tenuto.backend.head import HeadContext
from tenuto.backend.positions import Positions
from tenuto.backend.weights import Weights
from tenuto.backend.windows import window_cache
from tenuto.core.model import Capacity, Checkpoint, Data, Logits, Span, Tile
from tenuto.core.options import CacheType
from tenuto.formats.header import Header
from tenuto.hardware import heap

_CACHE_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}
_WHOLE, _PARTIAL = 0, 1  # llama_state_seq_flags

_state_size = library.function("llama_state_seq_get_size_ext", c_size_t, c_void_p, c_int, c_int)
_COPY_STATE = (c_size_t, c_void_p, c_void_p, c_size_t, c_int, c_int)
_get_state = library.function("llama_state_seq_get_data_ext", *_COPY_STATE)
_set_state = library.function("llama_state_seq_set_data_ext", *_COPY_STATE)


class LlamaModel(LlamaContext):
    """Computes logits, and manages the KV cache. A slot is a libllama sequence id."""

    def __init__(
        self,
        weights: Weights,
        capacity: Capacity,
        threads: int,
        cache_type: CacheType = "f16",
        head: Header | None = None,
        *,
        flash_attention: bool = True,
        op_offload: bool = False,
    ) -> None:
        """The keywords are for benchmarks against llama.cpp's defaults. `op_offload` copies the
        CPU's weights to a GPU for every long step."""
        self.capacity = capacity
        params = default_params(threads, capacity.step_tokens)
        params.n_ctx, params.n_seq_max = capacity.cells, capacity.slots + capacity.in_pieces
        params.flash_attn_type, params.op_offload = int(flash_attention), op_offload
        params.type_k = params.type_v = _CACHE_TYPES[cache_type]
        if capacity.window_cells:  # libllama gives those layers one window for each sequence
            params.swa_full = False
            params.n_seq_max *= -(-capacity.window_cells // capacity.window)
        params.n_seq_max = max(
            params.n_seq_max, capacity.slots + bool(head and not weights.is_recurrent)
        )
        params.n_outputs_max = max(capacity.step_rows, params.n_seq_max)
        other = "fewer --gpu-layers" if weights.on_devices else "a lower --memory-limit"
        super().__init__(
            weights,
            params,
            if_too_large=f"Choose a smaller --context, or {other}.",
            if_unsupported="Try the default --cache-type, or a smaller --context.",
        )
        self._memory = llama_cpp.llama_get_memory(self.pointer)
        self.windows = window_cache(self._memory) if self._memory else None
        self._adapters = Adapters(weights, self.pointer)
        self._positions = defaultdict[int, Positions](Positions)  # by slot
        ours = weights.accelerator
        self._fallbacks = Fallbacks(ours) if ours and capacity.replays else None
        with ExitStack() as owned:
            owned.callback(self._adapters.close)
            owned.callback(super().close)
            self.head = head and self._open_head(head, owned)
            self._owned = owned.pop_all()

    def close(self) -> None:
        self._owned.close()

    def forward(self, spans: Sequence[Span]) -> list[Logits]:
        self._adapters.use(spans[0].adapter)
        for span in spans:
            if span.tile:
                self._read_tile(span, span.tile)
        if texts := [span for span in spans if not span.tile]:
            with self._fallbacks.recording(spans) if self._fallbacks else nullcontext():
                self.decode(placed := [self._placed(span) for span in texts])
            if self.head:
                self.head.note(texts, [span.start for span in placed])
            self._note_read(texts)
        logits, results = self.logits(sum(span.rows for span in spans)), []
        for span in spans:
            results.append(logits[: span.rows])
            logits = logits[span.rows :]
        return results

    def can_rewind(self, slot: int, length: int) -> bool:
        """A sliding window may have lost the cells that the shorter sequence would see. A recurrent
        state is like a window of one: its "oldest" position is that of its latest token."""
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        remembered, length = self._weights.remembered_tokens, self._positions[slot].of(length)
        return 0 <= oldest <= (0 if remembered is None else max(0, length - remembered))

    def rewind(self, slot: int, length: int, checkpoint: Checkpoint | None = None) -> int:
        if self.head:
            self.head.writers.pop(slot, None)
        if length and self.can_rewind(slot, length) and self._remove(slot, length):
            return length
        if self._fallbacks:
            shift = self._positions[slot].of(length) - length
            self._fallbacks.advance(slot, checkpoint, length, shift)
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

    def fallback(self, slot: int, length: int) -> Checkpoint:
        if not (self._fallbacks and length):
            return Checkpoint(length, self.checkpoint(slot))
        fallback = self._fallbacks.new(slot, length, _state_size(self.pointer, slot, _PARTIAL))
        self._get_state(slot, _PARTIAL, fallback.data)
        return fallback

    def fork(self, source: int, target: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._positions[target] = self._positions[source]

    def export(self, slot: int) -> Data:
        if (data := self._get_state(slot, _WHOLE)) and (end := self._positions[slot].as_ending()):
            data += end
        return data

    def adopt(self, slot: int, data: Data) -> int:
        state, positions = Positions.split(data)
        if not self._set_state(slot, state, _WHOLE):
            return self.rewind(slot, 0)
        self._positions[slot] = positions
        return positions.length or int(llama_cpp.llama_memory_seq_pos_max(self._memory, slot)) + 1

    def export_piece(self, slot: int, start: int, stop: int) -> Data:
        """libllama copies only whole sequences, so a spare one stands for the piece."""
        spare, positions = self.capacity.slots, self._positions[slot]
        llama_cpp.llama_memory_seq_cp(self._memory, slot, spare, *map(positions.of, (start, stop)))
        self._positions[spare] = positions.cut(stop)
        try:
            return self.export(spare)
        finally:
            self._remove(spare, -1)

    def append_piece(self, slot: int, data: Data) -> int:
        if length := self.adopt(spare := self.capacity.slots, data):
            self.fork(spare, slot)
            self._remove(spare, -1)
        return length

    def shrink(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, True)
        if self._fallbacks:
            self._fallbacks.trim()
        heap.trim()

    def rest(self) -> None:
        library.release_threads()

    def _open_head(self, header: Header, owned: ExitStack) -> HeadContext:
        weights = self._weights
        if header.paths != weights.header.paths:
            weights = owned.enter_context(closing(weights.beside(header)))
        return owned.enter_context(closing(HeadContext(weights, self)))

    def _placed(self, span: Span) -> Span:
        positions = self._positions[span.slot]
        return replace(span, start=positions.of(span.start)) if positions.tiles else span

    def _read_tile(self, span: Span, tile: Tile) -> None:
        rows = slice(span.tile_offset, span.tile_offset + len(span.tokens))
        position = self._positions[span.slot].of(span.start - span.tile_offset)
        places = tile.places[rows] + position * tile.shifts[rows]
        llama_cpp.llama_set_causal_attn(self.pointer, tile.causal)
        try:
            self.decode([span], tile.vectors[rows], np.ascontiguousarray(places.T))
        finally:
            llama_cpp.llama_set_causal_attn(self.pointer, True)
        self._note_read([span])

    def _note_read(self, spans: Sequence[Span]) -> None:
        """Sliding windows keep only the cells that they can still see."""
        kept = self.capacity.window_cells
        for span in spans:
            positions = self._positions[span.slot] = self._positions[span.slot].after(span)
            if kept and (unseen := positions.of(span.start + len(span.tokens)) - kept) > 0:
                llama_cpp.llama_memory_seq_rm(self.windows, span.slot, 0, unseen)

    def _remove(self, slot: int, start: int) -> bool:
        positions = self._positions[slot]
        if is_done := llama_cpp.llama_memory_seq_rm(self._memory, slot, positions.of(start), -1):
            self._positions[slot] = positions.cut(start)
        return bool(is_done)

    def _get_state(self, slot: int, flags: int, into: bytearray | None = None) -> Data:
        data = into or bytearray(_state_size(self.pointer, slot, flags))
        _get_state(self.pointer, np.frombuffer(data, np.uint8).ctypes.data, len(data), slot, flags)
        return b"" if self._weights.failure else data  # which no model adopts

    def _set_state(self, slot: int, data: Data | memoryview, flags: int) -> bool:
        address = np.frombuffer(data, np.uint8).ctypes.data
        return bool(_set_state(self.pointer, address, len(data), slot, flags))
