"""What is estimated from a header, against what llama.cpp then holds."""

import pytest

from tenuto.backend import kernels
from tenuto.backend.probe import try_model
from tenuto.backend.weights import Weights
from tenuto.formats.header import Header, TensorInfo, read_header
from tenuto.memory.placement import Placement
from tenuto.memory.state_size import estimate_state


def header(architecture, tensors, **keys):
    metadata = {f"{architecture}.{key.replace('__', '.')}": value for key, value in keys.items()}
    infos = tuple(TensorInfo(name, (32, 32), 0, 4096) for name in tensors)
    return Header({"general.architecture": architecture, **metadata}, infos, ())


def attending(count):
    return [f"blk.{layer}.attn_output.weight" for layer in range(count)]


@pytest.mark.parametrize(
    ("architecture", "cache_type"),
    [
        ("llama", "f16"),
        ("llama", "q8_0"),
        ("granitemoe", "q4_0"),
        ("gemma2", "f16"),
        ("qwen3next", "f16"),
    ],
)
def test_the_estimate_is_the_trials_verdict(tiny, architecture, cache_type):
    model = read_header(tiny(architecture))
    weights = Weights(model, Placement(kernels.instruction_set()))
    *_, verdict = try_model(weights, 1, cache_type)
    weights.close()
    estimate, found = estimate_state(model, cache_type), verdict.state
    assert 0 <= found.cell_bytes - estimate.cell_bytes <= 24  # a saved cell has its position too
    assert estimate.slot_bytes == pytest.approx(found.slot_bytes, rel=0.01)
    assert (estimate.window, estimate.replays) == (found.window, found.replays)
    assert estimate.trims == found.trims == (architecture == "gemma2")
    assert estimate.windowed_share == pytest.approx(found.windowed_share, abs=0.01)


def test_published_sizes(shape):
    assert estimate_state(shape("llama-2-13b"), "f16").cell_bytes == 2 * 40 * 5120 * 2
    hybrid = estimate_state(shape("qwen3-next-80b"), "f16")
    assert (hybrid.cell_bytes, hybrid.slot_bytes // 2**20) == (12 * 2 * 512 * 2, 75)


def test_latent_attention_keeps_only_keys():
    keys = {"attention__key_length": 576, "attention__value_length": 512}
    heads = {"attention__head_count": 16, "attention__head_count_kv": 1}
    model = header(
        "deepseek2", attending(27), block_count=27, attention__key_length_mla=192, **keys, **heads
    )
    assert estimate_state(model, "f16").cell_bytes == 27 * 576 * 2


def test_heads_that_differ_by_layer():
    heads = {"attention__head_count": 8, "attention__head_count_kv": (2, 0, 4)}
    model = header("deci", attending(3), block_count=3, embedding_length=512, **heads)
    assert estimate_state(model, "f16").cell_bytes == 6 * 128 * 2


def test_a_window_bounds_what_is_seen():
    model = header("gemma3", attending(6), block_count=6, attention__sliding_window=1024)
    state = estimate_state(model, "f16")
    assert state.seen_cells(1000) == 1000
    assert state.seen_cells(7024) == pytest.approx((5 * 1024 + 7024) / 6)


def test_values_that_make_no_sense_count_as_absent():
    model = header("llama", attending(2), block_count=2**40, attention__head_count="many")
    assert estimate_state(model, "f16").cell_bytes == 0
