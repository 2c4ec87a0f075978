"""A whole file that cannot be run is told by what it is, with a way out that can work."""

import numpy as np
import pytest

import tenuto
from support.tiny import write_tiny


def adding(name):
    return lambda weights: weights.update({name: np.zeros(32, np.float32)})


@pytest.mark.parametrize("load", [tenuto.load, tenuto.load_embedder])
@pytest.mark.parametrize(
    ("architecture", "changes", "words"),
    [
        ("llama", {"keys": {"general.type": "adapter"}}, "LoRA adapter.*--adapter"),
        ("clip", {}, "projector.*main model's own file"),
        ("eagle3", {}, "draft head.*main model's own file"),
        ("controlvector", {}, "control vector"),
        ("llama", {"edit": dict.clear}, "holds no weights"),
        ("qwen3", {"keys": {"qwen3.pooling_type": 4}}, "reranker.*load_reranker"),
        ("bert", {"edit": adding("cls.output.weight")}, "reranker"),
    ],
)
def test_what_is_no_model(tmp_path, load, architecture, changes, words):
    with pytest.raises(tenuto.UnsupportedModelError, match=words):
        load(write_tiny(tmp_path / "other.gguf", architecture, **changes))
