"""Runs a model's MTP head, in a libllama context beside the model's own.

A head reads a token together with the hidden state that chose it, and gives logits for the next
token and a hidden state of its own. So from one step of the model it can guess several tokens.
"""

import ctypes
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Sequence
from ctypes import c_bool, c_void_p
from time import perf_counter
from typing import TypeAlias

import llama_cpp
import numpy as np

from tenuto.backend import library
from tenuto.backend.context import LlamaContext
from tenuto.backend.weights import Weights
from tenuto.core import compute_lock
from tenuto.core.errors import EngineError
from tenuto.core.model import Head, Span, Vectors
from tenuto.formats.head import ASSISTANT

_Step: TypeAlias = tuple[Vectors, Vectors]  # logits, and a hidden state

_MTP = 1  # enum llama_context_type
_SLOTS = 4  # generations whose history the head keeps
_UNREAD, _HISTORY = 256, 1024  # the most tokens that it catches up on, and that it attends to
_RATE = 0.1

_give_states = library.function("llama_set_embeddings_nextn", None, c_void_p, c_bool, c_bool)
_get_states = library.function("llama_get_embeddings_nextn", c_void_p, c_void_p)


class HeadContext(LlamaContext):
    """Borrows `weights`, which may be the model's own, and the `model`."""

    def __init__(self, weights: Weights, model: LlamaContext) -> None:
        self.seconds = 0.0  # of a guess
        self.model_memory = llama_cpp.llama_get_memory(model.pointer)
        self._model, self._is_assistant = model, weights.header.architecture == ASSISTANT
        self._width: int = llama_cpp.llama_model_n_embd_out(weights.pointer)
        params = llama_cpp.llama_context_params.from_buffer_copy(model.params)
        params.ctx_type = _MTP
        if self._is_assistant:
            params.ctx_other = model.pointer
        else:
            params.n_seq_max = params.n_outputs_max = _SLOTS
            params.n_ctx = _SLOTS * (_HISTORY + 2 * _UNREAD)
        way_out = "Choose --draft ngram."
        super().__init__(weights, params, if_too_large=way_out, if_unsupported=way_out)
        self.memory = llama_cpp.llama_get_memory(self.pointer)
        self.spare_slot: int = params.n_seq_max - 1
        self.writers: dict[int, Head] = {}  # of the model's slots, until those are cut
        self._readers = OrderedDict[Head, int]()  # of its own, longest unused first
        # The last argument asks for the states of outputs alone, which spares the others a layer.
        _give_states(model.pointer, True, self._is_assistant)
        self._has_only_outputs = weights.header.architecture == "qwen3next"  # its graph decides
        _give_states(self.pointer, True, self._has_only_outputs)

    def open(self) -> Head:
        return _Assistant(self) if self._is_assistant else _Layer(self)

    def note(self, spans: Sequence[Span], positions: Sequence[int]) -> None:
        """After a step of the model, with the position of each span's first token."""
        counts = [span.rows if self._is_assistant else len(span.tokens) for span in spans]
        states = self._states(self._model, sum(counts))
        for span, position, count in zip(spans, positions, counts, strict=True):
            self.writers.pop(span.slot, None)
            if isinstance(span.head, _Reader):
                self.writers[span.slot] = span.head
                span.head.note(span, position - span.start, states[:count])
            states = states[count:]

    def slot_of(self, reader: Head) -> int:
        """It is empty, unless it was this reader's last time."""
        if reader not in self._readers:
            count = len(self._readers)
            slot = count if count < _SLOTS else self._readers.popitem(last=False)[1]
            llama_cpp.llama_memory_seq_rm(self.memory, slot, -1, -1)
            self._readers[reader] = slot
        self._readers.move_to_end(reader)
        return self._readers[reader]

    def run(self, span: Span, states: Vectors) -> _Step:
        with compute_lock.held(library.release_threads):
            started = perf_counter()
            self.decode([span], states=states)
            if len(span.tokens) == 1 or not self.seconds:
                seconds = (perf_counter() - started) / len(span.tokens)
                self.seconds += _RATE * (seconds - self.seconds) if self.seconds else seconds
        states = self._states(self, 1 if self._has_only_outputs else len(span.tokens))
        return self.logits(1)[0], states[-1].copy()

    def _states(self, context: LlamaContext, rows: int) -> Vectors:
        if not rows:
            return np.empty((0, self._width), np.float32)
        values = (ctypes.c_float * (rows * self._width)).from_address(_get_states(context.pointer))
        return np.frombuffer(memoryview(values), np.float32).reshape(rows, self._width)


class _Reader(ABC):
    """One generation's use of the head. It sees the states of that generation's own steps alone."""

    def __init__(self, context: HeadContext) -> None:
        self._context = context
        self._states = deque[Vectors](maxlen=_UNREAD)  # the model's, of the tokens up to `_stop`
        self._stop = self._slot = self._shift = 0
        self._length = 0  # of the tokens that it has last guessed after, in this round
        self._state: Vectors = np.empty(0, np.float32)  # its own, at that place

    @property
    def seconds(self) -> float:
        return self._context.seconds

    def note(self, span: Span, shift: int, states: Vectors) -> None:
        stop = span.start + len(span.tokens)
        self._keep(stop - len(states))
        self._states += (state.copy() for state in states[-_UNREAD:])
        self._stop, self._slot, self._shift, self._length = stop, span.slot, shift, 0

    def guess(self, tokens: list[int], sure: int, shortlist: bytes) -> Vectors | None:
        if len(tokens) == sure:
            self._keep(sure - 1)
            states = self._unread(tokens)
        else:
            states = [self._state] if self._length == len(tokens) - 1 else []
        found = self._run(tokens, sure, np.stack(states), shortlist) if states else None
        if not found:
            return None
        self._length, (logits, self._state) = len(tokens), found
        return logits

    def _keep(self, stop: int) -> None:
        """Leaves the states before `stop`, if they reach it."""
        if not 0 <= self._stop - stop < len(self._states):
            self._states.clear()
        for _ in range(min(self._stop - stop, len(self._states))):
            self._states.pop()
        self._stop = stop

    @abstractmethod
    def _unread(self, tokens: list[int]) -> list[Vectors]:
        """The model's states that a round starts from: one for each of the last `tokens`."""

    @abstractmethod
    def _run(self, tokens: list[int], sure: int, states: Vectors, shortlist: bytes) -> _Step | None:
        """Of the last `tokens`, as many as there are `states`."""


class _Layer(_Reader):
    """Qwen's has a KV cache of its own. It reads the model's states only when it is asked."""

    def _unread(self, tokens: list[int]) -> list[Vectors]:
        states = list(self._states)
        self._states.clear()
        after_image = next((n for n in range(1, len(states)) if tokens[-n - 1] < 0), len(states))
        return states[len(states) - after_image :]

    def _run(self, tokens: list[int], sure: int, states: Vectors, shortlist: bytes) -> _Step:
        context, start = self._context, len(tokens) - len(states)
        memory, slot = context.memory, context.slot_of(self)
        follows = llama_cpp.llama_memory_seq_pos_max(memory, slot) + 1 >= start
        llama_cpp.llama_memory_seq_rm(memory, slot, start if follows else -1, -1)
        llama_cpp.llama_memory_seq_rm(memory, slot, 0, max(0, start - _HISTORY))
        return context.run(Span(slot, start, tokens[start:], 1, shortlist=shortlist), states)


class _Assistant(_Reader):
    """Gemma's attends to the model's own cells, always from the position of the last sure token."""

    def _unread(self, tokens: list[int]) -> list[Vectors]:
        return list(self._states)[-1:]

    def _run(self, tokens: list[int], sure: int, states: Vectors, shortlist: bytes) -> _Step | None:
        """The slot may still hold wrong guesses, so a spare one stands for what is sure."""
        context, position = self._context, sure - 1 + self._shift
        if context.writers.get(self._slot) is not self:
            return None
        memory, spare = context.model_memory, context.spare_slot
        llama_cpp.llama_memory_seq_cp(memory, self._slot, spare, 0, position)
        try:
            return context.run(Span(spare, position, tokens[-1:], 1, shortlist=shortlist), states)
        except EngineError:  # libllama wants a free cell, though it writes none
            return None
        finally:
            llama_cpp.llama_memory_seq_rm(memory, spare, -1, -1)
