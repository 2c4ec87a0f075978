"""Nodes between the products give what ggml alone gives, whichever of our threads runs them."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.graphs import array, guarded
from tenuto import _native
from tenuto.backend import kernels
from tenuto.backend.graph import Graph


def values(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def mixture(graph, scores, tokens):
    """The small nodes of a layer of experts."""
    outputs = array(graph, values(tokens, 4, 256))
    weights = graph.op("soft_max", scores)
    weights = graph.op("div", weights, graph.op("sum_rows", weights))
    weighted = graph.op("mul", outputs, graph.op("reshape_3d", weights, 1, 4, tokens))
    rows = graph.op("scale", graph.op("reshape_2d", weighted, 1024, tokens), 0.3)
    middle = graph.op("norm", graph.op("add", rows, array(graph, values(tokens, 1024))), 1e-5)
    normed = graph.op("mul", middle, array(graph, values(1024)))
    return graph.op("silu", graph.op("sqr", graph.op("swiglu", normed)))


@pytest.mark.parametrize("tokens", [1, 4, 5, 70])
@pytest.mark.parametrize("threads", [1, 2, 64])
def test_a_graph_that_is_run_again_and_again(tokens, threads):
    def results():
        with Graph(2**24) as graph:
            scores, nodes = array(graph, values(tokens, 4)), graph.op("new_graph")
            graph.call("build_forward_expand", nodes, end := mixture(graph, scores, tokens))
            for new in values(3, tokens, 4):
                graph.call("backend_tensor_set", scores, new.tobytes(), 0, new.nbytes)
                graph.run(nodes, threads)
                yield ctypes.string_at(graph.call("get_data", end), graph.call("nbytes", end))

    assert kernels.attach() is None
    expected = list(results())
    assert len(set(expected)) == 3
    with _native.Accelerator(kernels.instruction_set()):
        assert list(results()) == expected


@pytest.mark.parametrize("width", [5, 64, 100, 4096])
def test_a_norm(accelerator, width):
    rows = values(9, width)
    with Graph(2**20) as graph:
        normed = guarded(graph, graph.op("rms_norm", array(graph, rows), 1e-5), 3)
    expected = rows / np.sqrt(np.mean(np.float64(rows) ** 2, axis=1, keepdims=True) + 1e-5)
    assert_allclose(normed.reshape(rows.shape), expected, rtol=4e-7)


def test_the_gates_of_gemma_and_gpt_oss(accelerator):
    gates, ups = 6 * values(2, 5, 96)
    gates[0, :4], ups[1, 0] = [np.nan, 300, -300, 0], np.nan
    with Graph(2**20) as graph:
        operands = array(graph, gates), array(graph, ups)
        gelu = guarded(graph, graph.op("geglu_split", *operands), 2)
        alone = guarded(graph, graph.op("gelu", operands[0]), 2)
        limited = guarded(graph, graph.op("swiglu_oai", *operands, 1.702, 7.0), 2)
    x, cut = np.float64(gates), np.minimum(np.float64(gates), 7)
    expected = x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    assert_allclose(alone, expected.flat, 2e-5, 1e-6)
    assert_allclose(gelu, (expected * ups).flat, 2e-5, 1e-6)
    expected = cut / (1 + np.exp(-1.702 * cut)) * (np.clip(ups, -7, 7) + 1)
    assert_allclose(limited, expected.flat, 2e-5, 1e-6)


def test_a_node_in_which_ggmls_threads_meet_is_left_to_them(accelerator):
    left, right = values(7, 200), values(7, 300)
    with Graph(2**22) as graph:
        outer = graph.compute(graph.op("out_prod", array(graph, left), array(graph, right)), 2)
    assert_allclose(outer.reshape(300, 200), right.T @ left, atol=1e-5)


@pytest.mark.parametrize("tokens", [1, 3, 200])
def test_short_rows_are_joined_to_transposed_ones_and_copied(accelerator, tokens):
    old, new = values(2, 333, 3), values(2, tokens, 333)
    expected = np.concatenate([old, new.transpose(0, 2, 1)], axis=2)
    with Graph(2**22) as graph:
        joined = graph.op("concat", array(graph, old), graph.op("transpose", array(graph, new)), 0)
        assert_array_equal(guarded(graph, joined, 3), expected.flat)
        row = 4 * (3 + tokens)
        last = graph.op("view_3d", joined, 3, 333, 2, row, 333 * row, 4 * tokens)
        kept = graph.compute(graph.op("cpy", last, array(graph, values(2, 999))), 3)
    assert_array_equal(kept, expected[..., -3:].flat)
