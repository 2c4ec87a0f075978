"""ggml's own quantizers, so that our files hold the same bytes as llama.cpp's."""

import ctypes

import numpy as np
from gguf import GGMLQuantizationType, quant_shape_to_byte_shape
from numpy.typing import NDArray

from tenuto.backend.library import function

_quantize_chunk = function(
    "ggml_quantize_chunk",
    ctypes.c_size_t,
    ctypes.c_int,  # type
    ctypes.c_void_p,  # source
    ctypes.c_void_p,  # destination
    ctypes.c_int64,  # first value
    ctypes.c_int64,  # rows
    ctypes.c_int64,  # values per row
    ctypes.c_void_p,  # importance matrix
)
_needs_importance = function("ggml_quantize_requires_imatrix", ctypes.c_bool, ctypes.c_int)


def quantize(rows: NDArray[np.float32], kind: GGMLQuantizationType) -> bytes:
    """A matrix in ggml's encoding. Releases the GIL, and may be called from several threads."""
    source = np.ascontiguousarray(rows, np.float32)
    importance = np.ones(source.shape[-1], np.float32)  # the smallest types insist on one
    weights = importance.ctypes.data if _needs_importance(kind) else None
    encoded = np.empty(quant_shape_to_byte_shape(source.shape, kind), np.uint8)
    _quantize_chunk(kind, source.ctypes.data, encoded.ctypes.data, 0, *source.shape, weights)
    return encoded.tobytes()
