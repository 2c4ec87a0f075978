"""Matrix products against NumPy, through real ggml graphs."""

from copy import copy
from functools import reduce
from itertools import product

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind
from numpy.testing import assert_allclose, assert_array_equal

from support.graphs import array, encoded, guarded
from tenuto import _native
from tenuto.backend.graph import Graph
from tenuto.memory.packing import WIDENED_BYTES

QUANTIZED = [
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL",
    "IQ4_XS", "MXFP4", "NVFP4", "TQ2_0", "Q1_0",
]  # fmt: skip
WIDENED = list(WIDENED_BYTES)
TUNED = [*QUANTIZED, *WIDENED, "F32", "F16", "BF16"]
PLAIN = ["TQ1_0"]


class Matrix:
    def __init__(self, accelerator, name, values, packed=True):
        self.kind = Kind[name]
        self.data, self.values = encoded(values, self.kind)
        self.packed = packed and self.kind in accelerator.tuned_types

    def tensor(self, graph):
        buffer_type = _native.packed_buffer_type() if self.packed else 0
        return graph.tensor(self.kind, self.values.shape, self.data, buffer_type)

    def times(self, columns, threads=2, experts=None):
        with Graph(2**24) as graph:
            operands = [self.tensor(graph), array(graph, columns.astype(np.float32))]
            if experts is None:
                result, shape = graph.op("mul_mat", *operands), columns.shape[:-1]
            else:
                result = graph.op("mul_mat_id", *operands, array(graph, experts.astype(np.int32)))
                shape = experts.shape
            return guarded(graph, result, threads).reshape(*shape, -1)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def depth_of(name, blocks=3):
    return max(GGML_QUANT_SIZES[Kind[name]][0], 32) * blocks


def assert_close(actual, expected):
    """Activations are rounded to 8 bits, which moves a sum by about 0.6% of a typical one."""
    assert_allclose(actual, expected, atol=0.04 * np.sqrt(np.mean(expected**2)))


def test_the_formats_that_are_tuned(accelerator):
    expected = [] if accelerator.instruction_set == "portable" else TUNED
    assert sorted(Kind(number).name for number in accelerator.tuned_types) == sorted(expected)


@pytest.mark.parametrize("name", TUNED + PLAIN)
@pytest.mark.parametrize(("rows", "columns"), [(1, 9), (17, 1), (49, 2), (64, 33), (203, 70)])
def test_awkward_sizes(accelerator, name, rows, columns):
    matrix = Matrix(accelerator, name, normal(rows, depth_of(name)))
    inputs = normal(columns, depth_of(name))
    assert_close(matrix.times(inputs), inputs @ matrix.values.T)


@pytest.mark.parametrize("name", TUNED)
def test_every_weight_is_unpacked_exactly(accelerator, name):
    matrix = Matrix(accelerator, name, normal(35, depth_of(name, 2)))
    identity = np.eye(depth_of(name, 2))
    assert_allclose(matrix.times(identity), matrix.values.T, 3e-4, 3e-6 if matrix.packed else 1e-2)


@pytest.mark.parametrize("name", TUNED)
def test_the_largest_codes_do_not_overflow(accelerator, name):
    depth = depth_of(name, 1)
    rows = np.array([[1.0], [-1.0]]) * np.ones(depth)
    nearly_constant = rows * np.where(np.arange(depth) % 16, 1, -1)
    matrix = Matrix(accelerator, name, np.vstack([rows, nearly_constant]))
    assert_allclose(matrix.times(rows), rows @ matrix.values.T, rtol=2e-3)


@pytest.mark.parametrize("name", WIDENED)
def test_the_largest_levels_do_not_overflow_with_any_inputs(accelerator, name):
    matrix = Matrix(accelerator, name, normal(256, 256))
    inputs = np.sign(matrix.values) * np.random.default_rng(0).uniform(0.9, 1, (256, 256))
    inputs[::2] *= abs(matrix.values[::2]) > 0.7 * abs(matrix.values).max()
    assert_allclose(matrix.times(inputs).diagonal(), (inputs * matrix.values).sum(1), 0.01, 0.1)


@pytest.mark.parametrize("name", WIDENED)
def test_widened_weights_take_the_memory_that_plans_expect(accelerator, name):
    if not accelerator.tuned_types:
        pytest.skip("it packs nothing")
    with Graph(2**20) as graph:
        tensor = Matrix(accelerator, name, normal(32, 256)).tensor(graph)
        size_bytes = graph.call("backend_buft_get_alloc_size", _native.packed_buffer_type(), tensor)
    assert size_bytes == 32 * WIDENED_BYTES[name]


@pytest.mark.parametrize("name", [*WIDENED, "TQ2_0", "NVFP4", "Q1_0"])
def test_the_error_is_no_greater_than_ggmls(accelerator, name):
    """ggml rounds the inputs with one scale for 256 of them, or for the last two types for 32."""
    matrix = Matrix(accelerator, name, normal(64, 512))
    inputs = np.random.default_rng(0).laplace(size=(64, 512))
    blocks = inputs.reshape(-1, 256 if GGML_QUANT_SIZES[matrix.kind][0] == 256 else 32)
    unit = abs(blocks).max(axis=1, keepdims=True) / 127
    rounded = (np.round(blocks / unit) * unit).reshape(inputs.shape)
    stock_error, error = (
        np.std(outputs - inputs @ matrix.values.T)
        for outputs in (rounded @ matrix.values.T, matrix.times(inputs))
    )
    assert error < 1.03 * stock_error


@pytest.mark.parametrize("name", ["Q8_0", "IQ4_NL"])
def test_whole_bytes_do_not_overflow_with_any_signs(accelerator, name):
    signs = np.array(list(product([-1.0, 0.0, 1.0], repeat=4)))
    quartets = np.tile(signs[:, [0, 1, 0, 1, 2, 3, 2, 3]], 4)
    matrix = Matrix(accelerator, name, quartets)
    inputs = quartets * np.random.default_rng(0).uniform(0.98, 1, quartets.shape)
    assert_allclose(matrix.times(inputs), inputs @ matrix.values.T, atol=0.3)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
def test_activations_are_as_precise_as_a_scale_for_every_32(accelerator, name):
    matrix = Matrix(accelerator, name, normal(64, 512))
    inputs = np.random.default_rng(0).laplace(size=(64, 512))
    stock_error, error = (
        np.std(outputs - inputs @ matrix.values.T)
        for outputs in (encoded(inputs, Kind.Q8_0)[1] @ matrix.values.T, matrix.times(inputs))
    )
    assert error < 1.03 * stock_error


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_floats_need_not_fill_whole_blocks(accelerator, name):
    matrix, inputs = Matrix(accelerator, name, normal(21, 45), packed=False), normal(3, 45)
    assert_close(matrix.times(inputs), inputs @ matrix.values.T)


def test_products_that_share_an_input_equal_separate_ones(accelerator):
    names = ["Q4_0", "Q4_0", "Q6_K", "Q8_0", "IQ4_XS", "TQ1_0", "IQ3_S", "IQ2_S", "IQ4_NL"]
    matrices = [Matrix(accelerator, name, normal(20, 256) + i) for i, name in enumerate(names)]
    with Graph(2**22) as graph:
        tensor = array(graph, np.zeros((3, 256), np.float32))
        products = [graph.op("mul_mat", matrix.tensor(graph), tensor) for matrix in matrices]
        together = reduce(lambda a, b: graph.op("concat", a, b, 1), [*products, products[0]])
        runs = []
        for inputs in normal(2, 3, 256).astype(np.float32):  # the same tensor, with other values
            graph.compute(products[0], 2)
            graph.call("backend_tensor_set", tensor, inputs.tobytes(), 0, inputs.nbytes)
            runs.append((inputs, graph.compute(together, 2).reshape(-1, 3, 20)))
    for inputs, outputs in runs:
        assert_array_equal(outputs[:-1], [matrix.times(inputs) for matrix in matrices])


def test_an_input_that_changes_in_place_is_read_again(accelerator):
    matrix, inputs = Matrix(accelerator, "Q4_0", normal(20, 64)), normal(1, 64).astype(np.float32)
    with Graph(2**20) as graph:
        weights, tensor = matrix.tensor(graph), array(graph, inputs)
        before, after = (graph.op("mul_mat", weights, tensor) for _ in range(2))
        nodes = before, graph.op("scale_inplace", tensor, 2.0), after
        outputs = graph.compute(reduce(lambda a, b: graph.op("concat", a, b, 0), nodes), 2)
    assert_array_equal(outputs[-20:], 2 * outputs[:20])


@pytest.mark.parametrize("name", ["Q4_0", "TQ1_0"])
@pytest.mark.parametrize("chosen", [[1, -1], [-1, -1]])
def test_a_slot_without_an_expert_gets_zeros(accelerator, name, chosen):
    matrices, inputs = Matrix(accelerator, name, normal(2, 37, 256)), normal(1, 1, 256)
    expected = matrices.times(inputs, experts=np.array([[1, 0]]))
    expected = expected * (np.array(chosen) >= 0)[:, None]
    assert_array_equal(matrices.times(inputs, experts=np.array([chosen])), expected)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
def test_one_huge_activation_does_not_blur_other_blocks(accelerator, name):
    weights, inputs = normal(32, 256), normal(1, 256)
    weights[:, :32], inputs[0, 3] = 0, 5000
    matrix = Matrix(accelerator, name, weights)
    assert_close(matrix.times(inputs), inputs @ matrix.values.T)


def test_extreme_columns_affect_only_themselves(accelerator):
    if not accelerator.tuned_types:
        pytest.skip("ggml's own quantizer decides what becomes of these")
    matrix, inputs = Matrix(accelerator, "Q4_0", normal(20, 64)), normal(6, 64)
    inputs[0, 5], inputs[1, 40] = np.nan, np.inf
    inputs[2:5] *= [[0], [1e-40], [1e30]]
    outputs = matrix.times(inputs)
    assert np.isnan(outputs[:2]).all() and not outputs[2:4].any()
    for column in (4, 5):
        assert_close(outputs[column], matrix.values @ inputs[column])


@pytest.mark.parametrize("name", TUNED + PLAIN)
def test_bits_depend_on_neither_batch_nor_threads_nor_packing(accelerator, name):
    matrix, inputs = Matrix(accelerator, name, normal(555, 256)), normal(140, 256)
    whole = matrix.times(inputs, threads=1)
    unpacked = copy(matrix)
    unpacked.packed = False
    for start, size, threads in [
        (0, 140, 3),
        (7, 1, 2),
        (8, 1, 7),
        (3, 2, 1),
        (9, 33, 2),
        (1, 8, 64),
    ]:
        part = slice(start, start + size)
        assert_array_equal(matrix.times(inputs[part], threads), whole[part])
        assert_array_equal(unpacked.times(inputs[part], threads), whole[part])


@pytest.mark.parametrize("name", TUNED + PLAIN)
@pytest.mark.parametrize("inputs_per_token", [1, 3])
def test_experts(accelerator, name, inputs_per_token):
    matrices = Matrix(accelerator, name, normal(6, 37, 256))
    inputs = normal(250, inputs_per_token, 256)
    chosen = np.argsort(normal(250, 5))[:, :3]  # the last expert is never chosen
    outputs = matrices.times(inputs, experts=chosen)
    assert_close(outputs, (matrices.values[chosen] @ inputs[..., None])[..., 0])
    assert_array_equal(matrices.times(inputs[4:5], 3, chosen[4:5]), outputs[4:5])


@pytest.mark.parametrize("name", ["Q4_0", "F16"])
def test_matrices_are_broadcast_over_planes(accelerator, name):
    matrices, inputs = Matrix(accelerator, name, normal(2, 19, 64)), normal(3, 4, 5, 64)
    expected = inputs @ matrices.values.repeat(2, axis=0).transpose(0, 2, 1)
    assert_close(matrices.times(inputs), expected)


@pytest.mark.parametrize("name", [name for name in TUNED if name not in WIDENED])
def test_rows_are_looked_up_in_packed_tables(accelerator, name):
    table, rows = Matrix(accelerator, name, normal(37, 512)), np.array([36, 0, 17, 36], np.int32)
    with Graph(2**20) as graph:
        found = guarded(graph, graph.op("get_rows", table.tensor(graph), array(graph, rows)), 3)
    assert_allclose(found.reshape(4, -1), table.values[rows], atol=1e-6)
    assert not accelerator.misread


def test_a_view_of_packed_weights_is_reported(accelerator):
    matrix = Matrix(accelerator, "Q4_0", normal(32, 64))
    with Graph(2**20) as graph:
        reshaped = graph.op("reshape_2d", matrix.tensor(graph), 32, 64)
        graph.compute(graph.op("mul_mat", reshaped, array(graph, np.ones(32, np.float32))), 1)
    assert bool(accelerator.misread) == matrix.packed
