"""The delta net and its convolution against NumPy, through real ggml graphs."""

import ctypes
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.graphs import array, guarded
from tenuto.backend.graph import Graph


@dataclass
class Net:
    """Inputs are [sequence, token, head, value], and states [sequence, head, row, column]."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    decays: np.ndarray  # their logarithms
    betas: np.ndarray
    states: np.ndarray

    @property
    def inputs(self):
        return self.queries, self.keys, self.values, self.decays, self.betas

    def tokens(self, part, states):
        return Net(*(values[:, part] for values in self.inputs), states)

    def node(self, graph, states, snapshots=1):
        inputs = (array(graph, values) for values in self.inputs)
        return graph.op("gated_delta_net", *inputs, states, snapshots)

    def compute(self, threads=2, snapshots=1):
        """The outputs, and the states that many tokens back."""
        with Graph(2**24) as graph:
            flat = guarded(graph, self.node(graph, array(graph, self.states), snapshots), threads)
        return self.split(flat)

    def split(self, flat):
        outputs, states = np.split(flat, [self.values.size])
        return outputs.reshape(self.values.shape), states.reshape(-1, *self.states.shape)

    def expected(self):
        state, outputs = np.float64(self.states), []
        heads = np.arange(state.shape[1]) % self.keys.shape[2]
        for token in range(self.values.shape[1]):
            query, key, value, decay, beta = (values[:, token] for values in self.inputs)
            state = state * np.exp(decay)[:, :, None]
            change = beta * (value - np.einsum("shij,shj->shi", state, key[:, heads]))
            state = state + change[..., None] * key[:, heads, None]
            outputs.append(np.einsum("shij,shj->shi", state, query[:, heads]))
        return np.stack(outputs, axis=1) / np.sqrt(state.shape[-1]), state


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def net_of(tokens, width=32, sequences=2, decay_width=1):
    queries, keys = normal(2, sequences, tokens, 2, width) / np.float32(width**0.5)
    decays = -abs(normal(sequences, tokens, 6, decay_width)) / 8
    betas = 1 / (1 + np.exp(normal(sequences, tokens, 6, 1)))
    values, states = normal(sequences, tokens, 6, width), normal(sequences, 6, width, width)
    return Net(queries, keys, values, decays, betas, states)


@pytest.mark.parametrize(("width", "decay_width"), [(32, 1), (128, 1), (48, 48), (18, 1)])
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_delta_net(accelerator, tokens, width, decay_width):
    net = net_of(tokens, width, decay_width=decay_width)
    (outputs, [state]), (expected_outputs, expected_state) = net.compute(), net.expected()
    assert_allclose(outputs, expected_outputs, atol=2e-6)
    assert_allclose(state, expected_state, atol=3e-6)


def test_its_bits_depend_on_neither_batch_nor_threads(accelerator):
    net = net_of(12, 64)
    whole, snapshots = net.compute(threads=1, snapshots=4)
    states = net.states
    for start, end, threads in [(0, 1, 7), (1, 9, 2), (9, 10, 64), (10, 12, 3)]:
        outputs, [states] = net.tokens(slice(start, end), states).compute(threads)
        assert_array_equal(outputs, whole[:, start:end])
        if 12 - end < len(snapshots):
            assert_array_equal(states, snapshots[12 - end])


@pytest.mark.parametrize(("cells", "first"), [([1, 2], 1), ([2, 1], 1), ([1, 1], 1), ([0, 1], 2)])
def test_states_are_fetched_from_a_cache_and_stored_there(accelerator, cells, first):
    """As llama.cpp's graphs do it. Only in the first case can they stay in place."""
    cache = normal(4, 6, 32, 32)
    net = replace(net_of(3), states=cache[cells])
    expected, size = cache.copy(), cache[0].size
    expected_outputs, [expected[first : first + 2]] = net.compute()
    with Graph(2**22) as graph:
        stored = array(graph, cache.reshape(4, size))
        fetched = graph.op("get_rows", stored, array(graph, np.int32(cells)))
        result = net.node(graph, graph.op("reshape_4d", fetched, 32, 32, 6, 2))
        new = graph.op("view_1d", result, 2 * size, net.values.nbytes)
        place = graph.op("view_2d", stored, size, 2, 4 * size, 4 * size * first)
        ctypes.memset(graph.call("get_data", fetched), 0, net.states.nbytes)
        graph.compute(graph.op("cpy", new, place), 3)
        after, flat, copied = (read(graph, tensor) for tensor in (stored, result, fetched))
    assert_array_equal(after, expected.flat)
    assert_array_equal(net.split(flat)[0], expected_outputs)
    assert copied.any() == (cells != [1, 2])


def read(graph, tensor):
    data = ctypes.string_at(graph.call("get_data", tensor), graph.call("nbytes", tensor))
    return np.frombuffer(data, np.float32)


def convolve(inputs, weights, threads):
    with Graph(2**23) as graph:
        result = graph.op("ssm_conv", array(graph, inputs), array(graph, weights))
        return guarded(graph, result, threads).reshape(len(inputs), -1, len(weights))


@pytest.mark.parametrize(("channels", "taps"), [(320, 4), (320, 3), (30, 4)])
def test_a_convolution(accelerator, channels, taps):
    inputs, weights = normal(2, channels, 149 + taps), normal(channels, taps)
    whole = convolve(inputs, weights, 3)
    windows = np.lib.stride_tricks.sliding_window_view(inputs, taps, axis=2)
    assert_allclose(whole, np.einsum("sctk,ck->stc", windows, weights), atol=3e-6)
    for start, tokens in [(0, 1), (70, 2), (81, 69)]:
        part = inputs[..., start : start + tokens + taps - 1]
        assert_array_equal(convolve(part, weights, 2), whole[:, start : start + tokens])
