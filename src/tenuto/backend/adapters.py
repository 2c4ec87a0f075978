"""The LoRA adapters that one context has loaded, and the one that it computes with."""

import os
from collections import OrderedDict
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p

from tenuto.backend import library
from tenuto.backend.weights import Weights
from tenuto.core.errors import ModelFileError
from tenuto.core.model import Adapter

LEAST_BYTES = 2**28  # that they may take together, however small the model
SHARE = 8  # or else an eighth of its size

_load = library.function("llama_adapter_lora_init", c_void_p, c_void_p, c_char_p)
_free = library.function("llama_adapter_lora_free", None, c_void_p)
_set = library.function("llama_set_adapters_lora", c_int, c_void_p, c_void_p, c_size_t, c_void_p)


class Adapters:
    def __init__(self, weights: Weights, context: int) -> None:
        self._weights, self._context = weights, context
        self._most_bytes = max(LEAST_BYTES, weights.header.size_bytes // SHARE)
        self._loaded = OrderedDict[Adapter, int]()  # longest unused first
        self._current: Adapter | None = None

    def use(self, adapter: Adapter | None) -> None:
        if adapter == self._current:
            return
        pointer = self._pointer(adapter) if adapter else None
        _set(self._context, byref(c_void_p(pointer)), int(bool(pointer)), byref(c_float(1)))
        self._current = adapter
        while len(self._loaded) > 1 and sum(a.size_bytes for a in self._loaded) > self._most_bytes:
            _free(self._loaded.popitem(last=False)[1])

    def close(self) -> None:
        while self._loaded:
            _free(self._loaded.popitem()[1])

    def _pointer(self, adapter: Adapter) -> int:
        if adapter not in self._loaded:
            with library.logged_errors() as errors:  # outside the scope, so that it is not packed
                pointer = _load(self._weights.pointer, os.fsencode(adapter.path))
            if not pointer:
                reason = errors[-1].rpartition(": ")[2] if errors else "no reason given"
                raise ModelFileError(f"Cannot load the adapter: {reason}. Create the model again.")
            self._loaded[adapter] = pointer
        self._loaded.move_to_end(adapter)
        return self._loaded[adapter]
