"""Sends the cases of the kernels' tests to driver.cpp instead of ggml."""

import subprocess
from functools import partial, partialmethod

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf import quants

from kernels import builds
from support.graphs import encoded


def qemu(cpu):
    """The command that runs the driver on one of QEMU's processors."""
    architecture = "aarch64" if cpu.startswith(("cortex", "neoverse", "max")) else "x86_64"
    return [f"qemu-{architecture}", "-cpu", cpu, builds.emulated()[architecture]]


def usable_sets(command):
    """The tuned types of each, fastest set first."""
    lines = map(str.split, _run(command).decode().splitlines())
    return {name: [int(number) for number in types] for name, *types in lines}


class Driver:
    """Stands in for an Accelerator."""

    def __init__(self, command, name):
        self._command = [*command, name]
        self.instruction_set = name
        self.tuned_types = usable_sets(command)[name]

    def take_over(self, module, monkeypatch):
        """Tests that build a graph of their own are about the bridge, and are skipped."""
        monkeypatch.setattr(module, "Graph", lambda *_: pytest.skip("needs ggml"), raising=False)
        if hasattr(module, "Matrix"):
            monkeypatch.setattr(module.Matrix, "times", partialmethod(_times, self))
        if hasattr(module, "Case"):
            monkeypatch.setattr(module.Case, "compute", partialmethod(_compute, self))
        if hasattr(module, "Net"):
            monkeypatch.setattr(module.Net, "compute", partialmethod(_delta_net, self))
            monkeypatch.setattr(module, "convolve", partial(_convolve, self))

    def run(self, arguments, arrays):
        data = b"".join(part if isinstance(part, bytes) else part.tobytes() for part in arrays)
        return np.frombuffer(_run([*self._command, *arguments], data), np.float32)


def _run(command, data=b""):
    ended = subprocess.run([str(word) for word in command], input=data, capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()
    return ended.stdout


def _times(matrix, driver, columns, threads=2, experts=None):
    *planes, rows, depth = matrix.values.shape
    if matrix.kind not in driver.tuned_types or depth % 32 or (planes and experts is None):
        pytest.skip("needs ggml")
    if experts is None:
        experts = np.zeros(columns.shape[:-1], int)
    if (experts < 0).any():
        pytest.skip("needs ggml: only the bridge sees a slot without an expert")
    inputs = np.arange(columns.size // depth, dtype=np.int64).reshape(columns.shape[:-1])
    order = np.argsort(experts, axis=None, kind="stable")
    counts = np.bincount(experts.flat, minlength=(planes or [1])[0])
    listed = np.int32([np.broadcast_to(inputs, experts.shape).flat[order], order]).T

    row_bytes = len(matrix.data) // (rows * len(counts))
    sizes = [row_bytes, rows, depth, len(counts), inputs.size, *counts]
    outputs = driver.run(
        [threads, "multiply", matrix.kind.value, int(matrix.packed), *sizes],
        [_codebooks(), np.float32(columns), listed, matrix.data],
    )
    return outputs.reshape(*experts.shape, rows)


def _codebooks():
    """As csrc/kernels/codebooks.h has them, from gguf's copies."""
    books = []
    for kind in (
        quants.IQ1_S,
        quants.IQ2_XXS,
        quants.IQ2_XS,
        quants.IQ2_S,
        quants.IQ3_XXS,
        quants.IQ3_S,
    ):
        kind.init_grid()
        ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
        weights = np.arange(ranks.shape[1])
        books.append((ranks << (weights % 4 * 8 + weights // 4 * 4)).sum(axis=1))
    return np.uint32(np.concatenate(books))


def _delta_net(net, driver, threads=2, snapshots=1):
    sequences, tokens, heads, width = net.values.shape
    if width % 16:
        pytest.skip("needs ggml")
    sizes = [sequences, tokens, heads, net.keys.shape[2], width, snapshots]
    decays = np.float32(np.exp(np.float64(net.decays)))
    arrays = [net.queries, net.keys, net.values, decays, net.betas, net.states]
    return net.split(driver.run([threads, "delta-net", *sizes, int(decays.shape[3] == 1)], arrays))


def _convolve(driver, inputs, weights, threads):
    (sequences, channels, length), taps = inputs.shape, weights.shape[1]
    if channels % 16:
        pytest.skip("needs ggml")
    sizes = [sequences, length - taps + 1, taps, channels]
    return driver.run([threads, "convolve", *sizes], [inputs, weights]).reshape(
        sequences, -1, channels
    )


def _compute(case, driver, threads=2, *, with_cells=True):
    slices, heads, tokens, _ = case.queries.shape
    numbers = [slices, heads, tokens, len(case.keys), case.mask.shape[-1]]
    numbers += [0.2, case.soft_cap, case.max_bias]
    arrays = []
    for cache in (case.keys, case.values):
        kind, (data, values) = case.kind, encoded(cache, case.kind)
        if kind not in (Kind.F16, Kind.Q8_0):  # ggml would convert it
            kind, data = Kind.F32, np.float32(values).tobytes()
        numbers += [kind.value, *cache.shape[1:], len(data) // cache[..., 0].size]
        arrays.append(data)
    arrays += [np.float32(case.queries), np.float16(case.mask)]
    for optional in (np.int32(case.cells) if with_cells else None, case.sinks):
        numbers.append(int(optional is not None))
        arrays.append(b"" if optional is None else optional)
    return driver.run([threads, "attend", *numbers], arrays).reshape(slices, tokens, heads, -1)
