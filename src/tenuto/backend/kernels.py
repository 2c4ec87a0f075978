"""Attaches our kernels to ggml, and says which weights they should get."""

import os
import threading
from functools import cache

import llama_cpp
import numpy as np

from tenuto import _native
from tenuto.backend import library
from tenuto.backend.graph import Graph
from tenuto.core import forks
from tenuto.core.errors import SettingsError
from tenuto.formats.header import Header, TensorInfo
from tenuto.memory.packing import is_packable

_LEAST_BLOCK = 8  # floats have none of their own, so their rows may not be whole ones
_F32, _Q8_0 = 0, 8
_attaching = threading.Lock()
forks.around(_attaching.acquire, _attaching.release)  # no child gets kernels that are half attached


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first. A build by MSVC has only `none`."""
    return _native.instruction_sets() or ["none"]


def instruction_set() -> str:
    """The fastest that this processor runs, unless TENUTO_ISA names another."""
    usable = instruction_sets()
    name = os.environ.get("TENUTO_ISA") or usable[0]
    if name not in usable:
        raise SettingsError(
            f"TENUTO_ISA is {name!r}, and this processor runs: {', '.join(usable)}. "
            "`make install KERNELS=all` builds older sets too."
        )
    return name


def attach() -> str | None:
    """Why our kernels cannot be used, if so. They rely on internals of one version of ggml."""
    with _attaching:
        return _attach_once()


def packable(header: Header, instruction_set: str, *, widen: bool) -> list[TensorInfo]:
    types = _native.Accelerator(instruction_set).tuned_types
    return [
        tensor
        for tensor in header.tensors
        if tensor.type in types
        and tensor.shape[0] % _LEAST_BLOCK == 0
        and is_packable(tensor, widen=widen)
    ]


@cache
def _attach_once() -> str | None:
    if not _native.instruction_sets():
        return "MSVC cannot compile them: install Tenuto's wheels, or build it with MinGW"
    if llama_cpp.__version__ != library.PINNED_VERSION:
        return f"llama-cpp-python is {llama_cpp.__version__}, not {library.PINNED_VERSION}"
    try:
        _native.attach(library.address)
    except RuntimeError as error:
        return str(error)
    return None if _self_test_passes() else "their self-test failed"


def _self_test_passes() -> bool:
    """ggml's own code would misread packed weights, so a right product shows that ours ran."""
    accelerator = _native.Accelerator(_native.instruction_sets()[0])
    codes = (np.arange(19 * 32).reshape(19, 32) % 251 - 125).astype(np.int8)
    blocks = b"".join(np.float16(0.5).tobytes() + row.tobytes() for row in codes)
    column = np.where(np.arange(32) < 24, 1, -1).astype(np.float32)
    buffer_type = _native.packed_buffer_type() if accelerator.tuned_types else 0
    with accelerator, Graph(2**20) as graph:
        weights = graph.tensor(_Q8_0, codes.shape, blocks, buffer_type)
        product = graph.op("mul_mat", weights, graph.tensor(_F32, (32,), column.tobytes()))
        return np.allclose(graph.compute(product, threads=1), 0.5 * codes @ column, 1e-3, 0.1)
