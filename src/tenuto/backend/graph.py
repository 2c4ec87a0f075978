"""A small ggml graph, built and run by hand: how the kernels are checked without a model."""

import ctypes
from contextlib import ExitStack
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tenuto.backend.library import function

_CPU = 0  # GGML_BACKEND_DEVICE_TYPE_CPU


class _InitParams(ctypes.Structure):
    _fields_ = (("size_bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Graph:
    """Tensors are addresses, valid inside the `with` block. Shapes are NumPy's: rows come last."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._owned = ExitStack()

    def __enter__(self) -> Self:
        self._context = self._new_context(self._size_bytes, no_alloc=False)
        self._backend = self.call("backend_init_by_type", _CPU, 0)
        self._owned.callback(self.call, "backend_free", self._backend)
        return self

    def __exit__(self, *_: object) -> None:
        self._owned.close()

    def tensor(self, kind: int, shape: tuple[int, ...], data: bytes, buffer_type: int = 0) -> int:
        """A tensor of the ggml type `kind`, in host memory unless a buffer type is given."""
        context = self._new_context(2**12, no_alloc=True)
        sizes = (c_int64 * len(shape))(*reversed(shape))
        new = function("ggml_new_tensor", c_void_p, c_void_p, c_int, c_int, c_void_p)
        tensor: int = new(context, kind, len(shape), sizes)
        buffer_type = buffer_type or self.call("backend_cpu_buffer_type")
        buffer = self.call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        self._owned.callback(self.call, "backend_buffer_free", buffer)
        self.call("backend_tensor_set", tensor, data, 0, len(data))
        return tensor

    def op(self, name: str, *arguments: float) -> int:
        """`ggml_<name>(context, *arguments)`."""
        return self.call(name, self._context, *arguments)

    @staticmethod
    def call(name: str, *arguments: float | bytes) -> int:
        """`ggml_<name>(*arguments)`. Integers go as pointers, which take the same registers."""
        types = (c_float if isinstance(argument, float) else c_void_p for argument in arguments)
        return function(f"ggml_{name}", c_void_p, *types)(*arguments) or 0

    def compute(self, result: int, threads: int) -> NDArray[np.float32]:
        """The values of `result`, flat."""
        graph = self.op("new_graph")
        self.call("build_forward_expand", graph, result)
        self.run(graph, threads)
        data = ctypes.string_at(self.call("get_data", result), self.call("nbytes", result))
        return np.frombuffer(data, np.float32)

    def run(self, graph: int, threads: int) -> None:
        self.call("backend_cpu_set_n_threads", self._backend, threads)
        self.call("backend_graph_compute", self._backend, graph)

    def _new_context(self, size_bytes: int, *, no_alloc: bool) -> int:
        init = function("ggml_init", c_void_p, _InitParams)
        context: int = init(_InitParams(size_bytes, None, no_alloc))
        self._owned.callback(self.call, "free", context)
        return context
