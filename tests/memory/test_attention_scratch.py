"""What the plan sets aside for attention, against what is allocated for it."""

import logging
import re
from contextlib import closing

import numpy as np
import pytest

import tenuto
from support.graphs import array
from tenuto import _native
from tenuto.backend import kernels
from tenuto.backend.graph import Graph
from tenuto.backend.llama import LlamaModel
from tenuto.backend.weights import Weights
from tenuto.core.model import Capacity
from tenuto.formats.header import Header, read_header
from tenuto.memory.attention import MASK_BYTES, attention_scratch
from tenuto.memory.placement import Placement
from tenuto.memory.sizes import scratch_bytes

F32, F16 = 0, 1


def workspace_bytes(instruction_set, threads, cells, heads, kv_heads, key, value):
    """For 17 tokens, which is more than the kernel takes at once. They see no cell."""
    assert kernels.attach() is None
    with (accelerator := _native.Accelerator(instruction_set)), Graph(2**30) as graph:
        shapes = [(F32, key, 17, heads), (F16, key, cells, kv_heads), (F16, value, cells, kv_heads)]
        operands = [graph.op("new_tensor_3d", *shape) for shape in shapes]
        mask = array(graph, np.full((17, cells), -np.inf, np.float16))
        graph.compute(graph.op("flash_attn_ext", *operands, mask, 1.0, 0.0, 0.0), threads)
    return accelerator.scratch_bytes


def header_of(heads, kv_heads, key, value):
    keys = {
        "head_count": heads,
        "head_count_kv": kv_heads,
        "key_length": key,
        "value_length": value,
    }
    metadata = {f"x.attention.{name}": number for name, number in keys.items()}
    return Header(metadata | {"general.architecture": "x"}, (), ())


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize(
    "shape",
    [(9, 3, 64, 64), (32, 32, 96, 96), (64, 8, 128, 128), (2, 1, 80, 80), (128, 1, 576, 512)],
)
def test_the_plan_has_the_kernels_workspaces(instruction_set, shape):
    for threads, cells in [(1, 256), (2, 8192), (28, 32768)]:
        planned = attention_scratch(header_of(*shape), threads, ours=True).total_bytes(cells)
        taken = workspace_bytes(instruction_set, threads, cells, *shape)
        assert taken <= planned - cells * MASK_BYTES <= 1.05 * taken + threads * 2**16


def test_the_plan_has_the_mask(tiny, caplog):
    def compute_bytes(cells):
        with caplog.at_level(logging.DEBUG, "tenuto.llama"):
            LlamaModel(weights, Capacity(cells, cells), threads=1).close()
        return float(re.findall(r"compute buffer size = +([\d.]+) MiB", caplog.text)[-1]) * 2**20

    with closing(Weights(read_header(tiny()), Placement(kernels.instruction_set()))) as weights:
        grown = compute_bytes(2**16) - compute_bytes(2**15)
    assert grown / 2**15 == pytest.approx(MASK_BYTES, rel=0.01)


def test_a_full_pool_and_its_attention_stay_within_the_limit(tiny):
    with tenuto.load(tiny(), threads=8, memory_limit="20MB", progress=False) as model:
        header, plan = model._host.header, model._host.plan.main
    cells = plan.capacity.cells
    attention = cells * MASK_BYTES + workspace_bytes(model.kernels, 8, cells, 4, 2, 64, 64)
    others = header.size_bytes + scratch_bytes(header) + cells * plan.state.cell_bytes
    others += plan.capacity.copies_bytes
    assert 18e6 < attention + others <= plan.reserved_bytes <= 20e6
