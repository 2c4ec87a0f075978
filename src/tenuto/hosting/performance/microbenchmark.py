"""Times the real kernels on made-up weights, for about half a second."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from time import perf_counter

from tenuto import _native
from tenuto.backend import kernels, library
from tenuto.backend.graph import Graph
from tenuto.core import compute_lock
from tenuto.formats.header import TENSOR_TYPES
from tenuto.hardware.machine import Rates
from tenuto.memory.speed import UNPACKING_COLUMNS

_F32, _F16, _Q4_0, _TQ1_0 = 0, 1, 2, 34
_DEPTH = 2048
_COLUMNS = 32
_MATRIX_ROWS = 14336  # 16 MB in Q4_0
_OPERATIONS = 16  # of each of four kinds


def measure(threads: int, sweep_bytes: int) -> Rates:
    """`sweep_bytes` of weights are read over and over, so they must overflow the caches."""
    accelerator = None if kernels.attach() else _native.Accelerator(kernels.instruction_set())
    tuned = accelerator.tuned_types if accelerator else []
    scope = accelerator or nullcontext()
    try:
        with scope, _bench(threads, tuned) as bench:
            bandwidth, core_bandwidth = bench.bandwidths(sweep_bytes)
        with scope, _bench(threads, tuned) as bench:
            rates = {TENSOR_TYPES[kind].name: bench.packed(kind) for kind in tuned}
            rates["float"] = bench.unpacked(_F16, 128)
            rates["plain"] = bench.unpacked(_TQ1_0 if tuned else _Q4_0, 128)
            rates |= {"attention": bench.attention(), "values": bench.values()}
            operation_seconds = bench.operation_seconds()
        with _bench(threads, []) as bench:
            rates["stock_plain"] = bench.unpacked(_Q4_0, 256)
            rates["stock_float"] = bench.unpacked(_F16, 256)
            rates["stock_attention"] = bench.attention()
    finally:
        library.release_threads()
    arithmetic = {kind: rate / threads for kind, rate in rates.items()}
    return Rates(bandwidth, core_bandwidth, arithmetic, operation_seconds)


@contextmanager
def _bench(threads: int, tuned: list[int]) -> Iterator["_Bench"]:
    with Graph(2**27 + threads * 2**23) as graph:  # little of it is ever touched
        yield _Bench(graph, threads, tuned)


class _Bench:
    """Rates are for all the threads together."""

    def __init__(self, graph: Graph, threads: int, tuned: list[int]) -> None:
        self._graph, self._threads, self._tuned = graph, threads, tuned

    def bandwidths(self, sweep_bytes: int) -> tuple[float, float]:
        """Of all threads and of one. Without tuned kernels, floats take the least arithmetic."""
        kind, rows = (_Q4_0, _MATRIX_ROWS) if self._tuned else (_F32, _MATRIX_ROWS // 8)
        data = _filler(kind, (rows, _DEPTH))
        matrices = [
            self._graph.tensor(kind, (rows, _DEPTH), data, self._buffer_type(kind))
            for _ in range(max(1, sweep_bytes // len(data)))
        ]
        column = self._tensor(_F32, _DEPTH)
        products = [self._graph.op("mul_mat", matrix, column) for matrix in matrices]
        together = median(self._runs(products, 0, budget_seconds=0.12))  # as over a whole answer
        alone = self._seconds(products[:8], threads=1)
        return len(products) * len(data) / together, len(products[:8]) * len(data) / alone

    def packed(self, kind: int) -> float:
        rows = 1024 * min(self._threads, 8)  # enough that quantizing the columns hardly counts
        weights = self._tensor(kind, rows, _DEPTH, buffer_type=self._buffer_type(kind))
        product = self._graph.op("mul_mat", weights, self._tensor(_F32, _COLUMNS, _DEPTH))
        budget_seconds = 0.04 if kind == _Q4_0 else 0
        seconds = self._seconds([product], budget_seconds=budget_seconds)
        return rows * _DEPTH * (_COLUMNS + UNPACKING_COLUMNS) / seconds

    def unpacked(self, kind: int, thread_rows: int) -> float:
        rows = thread_rows * min(self._threads, 32)
        columns = self._tensor(_F32, _COLUMNS, _DEPTH)
        product = self._graph.op("mul_mat", self._tensor(kind, rows, _DEPTH), columns)
        return rows * _DEPTH * _COLUMNS / self._seconds([product])

    def attention(self) -> float:
        heads, cells, width = 2 * self._threads, 512, 96
        queries = self._tensor(_F32, heads, _COLUMNS, width)
        keys, values = (self._tensor(_F16, heads, cells, width) for _ in range(2))
        mask = self._graph.tensor(_F16, (_COLUMNS, cells), bytes(2 * _COLUMNS * cells))
        result = self._graph.op("flash_attn_ext", queries, keys, values, mask, 0.1, 0.0, 0.0)
        return 2 * heads * _COLUMNS * cells * width / self._seconds([result])

    def values(self) -> float:
        rows = _COLUMNS * self._threads
        results = self._light_work(self._tensor(_F32, rows, _DEPTH))
        return len(results) * rows * _DEPTH / self._seconds(results)

    def operation_seconds(self) -> float:
        """For work so small that starting it and waiting for each other is nearly all."""
        row = self._tensor(_F32, _DEPTH // 2)
        weights = self._tensor(_Q4_0, 64, _DEPTH // 2, buffer_type=self._buffer_type(_Q4_0))
        results = [
            result
            for _ in range(_OPERATIONS)
            for result in (*self._light_work(row), self._graph.op("mul_mat", weights, row))
        ]
        return self._seconds(results) / len(results)

    def _light_work(self, rows: int) -> list[int]:
        op = self._graph.op
        return [op("add", rows, rows), op("rms_norm", rows, 1e-5), op("swiglu_split", rows, rows)]

    def _buffer_type(self, kind: int) -> int:
        return _native.packed_buffer_type() if kind in self._tuned else 0

    def _tensor(self, kind: int, *shape: int, buffer_type: int = 0) -> int:
        return self._graph.tensor(kind, shape, _filler(kind, shape), buffer_type)

    def _seconds(self, results: list[int], threads: int = 0, budget_seconds: float = 0.01) -> float:
        """The best of at least three runs: whatever disturbs one can only slow it."""
        return min(self._runs(results, threads, budget_seconds))

    def _runs(self, results: list[int], threads: int, budget_seconds: float) -> list[float]:
        graph = self._graph.op("new_graph")
        for result in results:
            self._graph.call("build_forward_expand", graph, result)
        runs: list[float] = []
        with compute_lock.held(library.release_threads):  # briefly, so that other models go on
            while len(runs) < 3 or (sum(runs) < budget_seconds and len(runs) < 32):
                started = perf_counter()
                self._graph.run(graph, threads or self._threads)
                runs.append(perf_counter() - started)
        return runs


def _filler(kind: int, shape: tuple[int, ...]) -> bytes:
    """This byte makes an ordinary number in every format: no zero, denormal or infinity."""
    _, block_weights, block_bytes = TENSOR_TYPES[kind]
    return b"\x3c" * (math.prod(shape) // block_weights * block_bytes)
