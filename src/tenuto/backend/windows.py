"""Frees the cells that sliding-window layers no longer see.

libllama keeps those layers' cells in a cache of their own, but its public calls only remove cells
from both caches at once. So we find that cache through two of its C++ symbols.
"""

import ctypes
from ctypes import c_void_p

from tenuto.backend import library

_GET_CACHE = "_ZNK19llama_kv_cache_iswa7get_swaEv"
_VIRTUAL_TABLE = "_ZTV19llama_kv_cache_iswa"
_TABLE_HEADER_BYTES = 2 * ctypes.sizeof(c_void_p)  # an object points past them


def window_cache(memory: int) -> int | None:
    """The `llama_memory_t` of the sliding-window layers, if `memory` is of the kind with one."""
    table = library.address(_VIRTUAL_TABLE)
    if not table or c_void_p.from_address(memory).value != table + _TABLE_HEADER_BYTES:
        return None
    return int(library.function(_GET_CACHE, c_void_p, c_void_p)(memory))
