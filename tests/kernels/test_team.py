"""Threads, and the rows that each NUMA node owns, on made-up topologies."""

import os
import sys
from itertools import groupby, pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kernels import test_matmul
from kernels.test_matmul import normal
from support.graphs import array
from tenuto import _native
from tenuto.backend import kernels
from tenuto.backend.graph import Graph

TOPOLOGIES = [
    {0: [0], 1: [1]},
    {0: [0, 1, 2], 3: [3]},
    {0: [0], 1: [1, 2], 2: [], 5: [900, 901, 902], 7: [4]},
]


def entered(nodes=None):
    assert kernels.attach() is None
    return _native.Accelerator(kernels.instruction_set(), nodes=nodes or {})


def results(nodes, name, rows, threads):
    with (accelerator := entered(nodes)):
        experts = test_matmul.Matrix(accelerator, name, normal(5, rows, 256))
        dense = test_matmul.Matrix(accelerator, name, normal(rows, 256))
        chosen = np.argsort(normal(9, 5))[:, :2]
        mixed = experts.times(normal(9, 1, 256), threads, chosen)
        return np.vstack([mixed.reshape(-1, rows), dense.times(normal(70, 256), threads)])


@pytest.mark.parametrize("nodes", TOPOLOGIES)
@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XS", "TQ1_0"])
@pytest.mark.parametrize(("rows", "threads"), [(7, 3), (333, 1), (333, 8)])
def test_no_bit_depends_on_the_nodes(nodes, name, rows, threads):
    assert_array_equal(results(nodes, name, rows, threads), results({}, name, rows, 2))


@pytest.mark.parametrize("nodes", TOPOLOGIES)
def test_rows_are_looked_up_on_any_node(nodes):
    with (accelerator := entered(nodes)), Graph(2**20) as graph:
        table = test_matmul.Matrix(accelerator, "Q4_0", normal(333, 64))
        rows = array(graph, np.arange(333, dtype=np.int32))
        found = graph.compute(graph.op("get_rows", table.tensor(graph), rows), 3)
    assert_allclose(found.reshape(333, 64), table.values, atol=1e-6)


@pytest.mark.skipif(not os.access("/proc/self/numa_maps", os.R_OK), reason="needs Linux with NUMA")
def test_a_nodes_share_of_the_rows_is_placed_on_it():
    """Node 0 has three quarters of the processors. The system refuses node 700."""
    with (accelerator := entered({0: [0, 1, 2], 700: [3]})), Graph(2**20) as graph:
        matrix = test_matmul.Matrix(accelerator, "F32", np.zeros((4, 256, 2048)))
        start = graph.call("get_data", matrix.tensor(graph))
        with open("/proc/self/numa_maps") as lines:  # noqa: PTH123
            areas = [(int(line.split()[0], 16) - start, line.split()[1]) for line in lines]
    if not any(policy == "prefer:0" for _, policy in areas):
        pytest.skip("this container forbids memory policies")
    stretches = [next(group) for _, group in groupby(areas, key=lambda area: area[1])]
    [(begin, end)] = [
        (begin, end)
        for (begin, policy), (end, _) in pairwise(stretches)
        if policy == "prefer:0" and begin < len(matrix.data) and end > 0
    ]
    assert (begin, end) == pytest.approx((0, 0.75 * len(matrix.data)), abs=2**16)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinities")
def test_helpers_run_on_their_nodes_and_end_with_their_model():
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        pytest.skip("needs two processors")
    first, second = sorted(cpus)[:2]
    accelerator = entered({0: [first], 1: [second]})
    matrix, before = test_matmul.Matrix(accelerator, "Q4_0", normal(4096, 256)), threads()
    with accelerator:
        for _ in range(200):  # a helper may be late
            matrix.times(normal(64, 256), threads=4)
            places = sorted(sorted(os.sched_getaffinity(n)) for n in threads() - before)
            if places == [[first], [second], [second]]:
                break
    assert places == [[first], [second], [second]]
    assert os.sched_getaffinity(0) == cpus
    helpers = threads() - before
    del accelerator
    assert not any(map(is_running, helpers))


def threads():
    return set(map(int, os.listdir("/proc/self/task")))  # noqa: PTH208


def is_running(thread):
    """One that has been joined may be listed a moment longer, without its memory."""
    try:
        with open(f"/proc/self/task/{thread}/statm") as sizes:  # noqa: PTH123
            return sizes.read().split()[:1] != ["0"]
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_without_its_parents_helpers():
    accelerator = entered()
    matrix, inputs = test_matmul.Matrix(accelerator, "Q4_0", normal(999, 256)), normal(64, 256)
    with accelerator:
        expected = matrix.times(inputs, threads=3)
        if not (child := os.fork()):
            os._exit(0 if np.array_equal(matrix.times(inputs, threads=3), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0
