"""Nodes that we chain or compute ourselves give the bits that ggml alone gives."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.graphs import array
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
    middle = graph.op("rms_norm", graph.op("add", rows, array(graph, values(tokens, 1024))), 1e-5)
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
                graph.op("graph_compute_with_ctx", nodes, threads)
                yield ctypes.string_at(graph.call("get_data", end), graph.call("nbytes", end))

    assert kernels.attach() is None
    expected = list(results())
    assert len(set(expected)) == 3
    with _native.Accelerator(kernels.instruction_set()):
        assert list(results()) == expected


def test_a_chain_ends_with_its_graph(accelerator):
    with Graph(2**20) as graph:
        for factor in (2.0, 3.0):
            twice = graph.op("scale", graph.op("scale", array(graph, values(8)), factor), factor)
            assert_array_equal(graph.compute(twice, 2), values(8) * factor * factor)
