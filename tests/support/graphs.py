"""Helpers for running single ggml operations."""

import ctypes
import zlib

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Kind

from tenuto.backend.quantize import quantize
from tenuto.memory.packing import WIDENED_BYTES

_KINDS = {"float32": Kind.F32, "float16": Kind.F16, "int32": Kind.I32}
_GUARD = b"\xa5" * 256


def array(graph, values):
    return graph.tensor(_KINDS[values.dtype.name], values.shape, values.tobytes())


def encoded(values, kind):
    """The bytes of `values` in a ggml type, and what gguf's own NumPy code reads from them."""
    rows = values.reshape(-1, values.shape[-1]).astype(np.float32)
    data = _any_codes(rows, kind) if kind.name in WIDENED_BYTES else quantize(rows, kind)
    blocks = np.frombuffer(data, np.uint8).reshape(len(rows), -1)
    decoded = _signs(blocks) if kind == Kind.Q1_0 else quants.dequantize(blocks, kind)
    return data, decoded.reshape(values.shape).astype(np.float64)


def _any_codes(rows, kind):
    """Seeded by `rows`, and of about their size. Quantizing is slow, and uses few of the codes."""
    random = np.random.default_rng(zlib.crc32(rows.tobytes()))
    blocks = random.integers(256, size=(rows.size // 256, GGML_QUANT_SIZES[kind][1]), dtype="u1")
    halves = random.uniform(0.003, 0.0033, (len(blocks), 1)).astype("<f2")
    if kind == Kind.IQ1_M:  # its scale is the top nibbles of its last four halves
        nibbles = halves.view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, -7::2] = blocks[:, -7::2] & 15 | nibbles << 4
    else:
        blocks[:, :2] = halves.view(np.uint8)
    return blocks.tobytes()


def _signs(rows):
    """Q1_0, which gguf cannot read: a scale, and a bit for each of 128 weights."""
    blocks = rows.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return blocks[:, :2].copy().view("<f2") * (2.0 * bits - 1)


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
