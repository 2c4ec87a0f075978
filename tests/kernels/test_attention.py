"""Attention against NumPy, through real ggml graphs."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from numpy.testing import assert_allclose, assert_array_equal

from support.graphs import array, encoded, guarded
from tenuto.backend.graph import Graph


@dataclass
class Case:
    queries: np.ndarray  # [slice, head, token, width]
    keys: np.ndarray  # [KV head, cell, width]
    values: np.ndarray
    mask: np.ndarray  # [slice, token, column]
    cells: np.ndarray  # [slice, column]
    kind: Kind = Kind.F16
    soft_cap: float = 0.0
    max_bias: float = 0.0
    sinks: np.ndarray | None = None

    def compute(self, threads=2, *, with_cells=True):
        """[slice, token, head, width]"""
        slices, heads, tokens, _ = self.queries.shape
        with Graph(2**26) as graph:
            operands = [
                array(graph, self.queries.astype(np.float32)),
                *(
                    graph.tensor(self.kind, cache.shape, encoded(cache, self.kind)[0])
                    for cache in (self.keys, self.values)
                ),
                array(graph, self.mask[:, None].astype(np.float16)),
                *([array(graph, self.cells.astype(np.int32))] if with_cells else []),
            ]
            name = "flash_attn_ext_rows" if with_cells else "flash_attn_ext"
            result = graph.op(name, *operands, 0.2, self.max_bias, self.soft_cap)
            if self.sinks is not None:
                graph.call("flash_attn_ext_add_sinks", result, array(graph, self.sinks))
            return guarded(graph, result, threads).reshape(slices, tokens, heads, -1)

    def expected(self):
        heads = self.queries.shape[1]
        keys, values = (
            encoded(cache, self.kind)[1]
            .repeat(heads // len(cache), 0)[:, self.cells]
            .swapaxes(0, 1)
            for cache in (self.keys, self.values)
        )
        scores = 0.2 * self.queries @ keys.swapaxes(2, 3)
        if self.soft_cap:
            scores = self.soft_cap * np.tanh(scores / self.soft_cap)
        weights = np.exp(scores + alibi_slopes(heads, self.max_bias) * self.mask[:, None])
        sinks = 0 if self.sinks is None else np.exp(self.sinks)[:, None, None]
        return (weights @ values / (weights.sum(-1, keepdims=True) + sinks)).swapaxes(1, 2)


def alibi_slopes(heads, max_bias):
    power = 2 ** int(np.log2(heads))
    ranks = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return (2 ** (-max_bias * ranks / power))[:, None, None]


def causal(tokens, cells, heads=6, kv_heads=2, width=64, value_width=None, slices=1, **changes):
    """The last `tokens` of `cells`, with some padding columns."""
    random = np.random.default_rng([tokens, cells, width])
    columns = np.arange(cells + 5)
    visible = columns <= np.arange(cells - tokens, cells)[:, None]
    return Case(
        random.standard_normal((slices, heads, tokens, width)).astype(np.float32),
        random.standard_normal((kv_heads, cells * slices, width)),
        random.standard_normal((kv_heads, cells * slices, value_width or width)),
        np.where(visible, 0.0, -np.inf)[None].repeat(slices, 0),
        np.where(columns < cells, columns * slices + np.arange(slices)[:, None], -1),
        **changes,
    )


def assert_right(case):
    expected = case.expected()
    assert_allclose(case.compute(), expected, atol=3e-5 * max(1, abs(expected).max()))


@pytest.mark.parametrize(
    ("tokens", "cells"), [(1, 1), (1, 17), (5, 5), (37, 90), (1, 700), (9, 600)]
)
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (15, 5), (16, 1), (8, 8)])
def test_shapes(accelerator, tokens, cells, heads, kv_heads):
    assert_right(causal(tokens, cells, heads, kv_heads))


@pytest.mark.parametrize(
    "widths", [(40, 40), (80, 80), (96, 96), (128, 128), (256, 256), (576, 510)]
)
def test_head_sizes(accelerator, widths):
    assert_right(causal(3, 41, width=widths[0], value_width=widths[1]))


@pytest.mark.parametrize(
    "changes",
    [
        {"slices": 3},
        {"soft_cap": 2.0},
        {"sinks": np.linspace(-9, 9, 6, dtype=np.float32)},
        {"kind": Kind.Q8_0},
        {"kind": Kind.Q4_0, "width": 288},
    ],
)
@pytest.mark.parametrize("cells", [30, 530])
def test_features(accelerator, changes, cells):
    assert_right(causal(4, cells, **changes))


def test_alibi_and_a_sliding_window(accelerator):
    case = causal(20, 60, max_bias=8.0)
    distance = np.arange(40, 60)[:, None] - np.arange(65)
    case.mask += np.where(distance < 9, -abs(distance), -np.inf)
    assert_right(case)


def test_columns_are_cells_when_there_is_no_list(accelerator):
    case = causal(4, 30)
    whole = replace(case, mask=case.mask[..., :30])
    assert_array_equal(whole.compute(with_cells=False), case.compute())


@pytest.mark.parametrize("largest_value", [4, 60_000])
@pytest.mark.parametrize("cells", [70, 600])
def test_bits_depend_on_neither_batch_nor_threads_nor_cell_order(accelerator, largest_value, cells):
    case = causal(40, cells)
    case.values[1, cells - 10, 3] = largest_value  # which only the last tokens see
    assert_right(case)
    whole = case.compute(threads=1)
    order = np.random.default_rng(0).permutation(cells + 5)
    for start, size, threads in [(0, 40, 3), (0, 1, 2), (29, 1, 64), (39, 1, 5), (22, 16, 2)]:
        part = slice(start, start + size)
        shuffled = replace(
            case,
            queries=case.queries[:, :, part],
            mask=case.mask[:, part, order],
            cells=case.cells[:, order],
        )
        assert_array_equal(shuffled.compute(threads), whole[:, part])


@pytest.mark.parametrize("cache", ["keys", "values"])
@pytest.mark.parametrize("cells", [40, 600])
def test_a_broken_conversation_gets_nan_and_its_neighbour_does_not(accelerator, cache, cells):
    case = causal(2, cells)
    case.mask[0, 0, 1::2] = case.mask[0, 1, ::2] = -np.inf
    sound = case.compute()
    getattr(case, cache)[:, 7] = np.nan
    broken = case.compute()
    assert_array_equal(broken[:, 0], sound[:, 0])
    assert np.isnan(broken[:, 1]).all()


def test_halfway_products_round_alike_in_any_order(accelerator):
    """Equal weights are powers of two, and so are these values' last bits."""
    case = causal(1, 512)
    case.queries[:] = 0
    case.values = np.round(case.values * 1024) / 4096
    order = np.random.default_rng(0).permutation(517)
    shuffled = replace(case, mask=case.mask[..., order], cells=case.cells[:, order])
    assert_array_equal(shuffled.compute(3), case.compute(1))


def test_a_later_token_cannot_break_an_earlier_one(accelerator):
    case = causal(2, 40)
    sound = case.compute()
    case.values[:, 39] = np.nan
    assert_array_equal(case.compute()[:, 0], sound[:, 0])


@pytest.mark.parametrize("threads", [1, 5, 13, 64])
def test_threads_split_the_cells_of_several_conversations(accelerator, threads):
    case = causal(18, 520, heads=4, kv_heads=1, slices=3)
    assert_array_equal(case.compute(threads), case.compute(2))


def test_a_token_that_sees_nothing_gets_zeros(accelerator):
    case = causal(1, 9)
    case.mask[:] = -np.inf
    assert not case.compute().any()
