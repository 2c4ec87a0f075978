"""Helpers for running single ggml operations."""

import ctypes

import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import quants

from tenuto.backend.quantize import quantize

_KINDS = {"float32": Kind.F32, "float16": Kind.F16, "int32": Kind.I32}
_GUARD = b"\xa5" * 256


def array(graph, values):
    return graph.tensor(_KINDS[values.dtype.name], values.shape, values.tobytes())


def encoded(values, kind):
    """The bytes of `values` in a ggml type, and what gguf's own NumPy code reads from them."""
    rows = values.reshape(-1, values.shape[-1]).astype(np.float32)
    data = quantize(rows, kind)
    decoded = quants.dequantize(np.frombuffer(data, np.uint8).reshape(len(rows), -1), kind)
    return data, decoded.reshape(values.shape).astype(np.float64)


def guarded(graph, result, threads):
    """Computes the newest node, and checks that nothing was written past its end."""
    guard = graph.call("get_data", graph.op("new_tensor_1d", Kind.I8, len(_GUARD)))
    graph.op("new_tensor_1d", Kind.I8, 1)  # ggml links it into the guard's header: let it, now
    ctypes.memmove(guard, _GUARD, len(_GUARD))
    end = graph.call("get_data", result) + graph.call("nbytes", result)
    before = ctypes.string_at(end, guard - end) + _GUARD
    values = graph.compute(result, threads)
    assert ctypes.string_at(end, len(before)) == before
    return values
