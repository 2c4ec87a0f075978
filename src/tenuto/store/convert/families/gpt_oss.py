"""gpt-oss: attention with sinks, and experts whose gate and up rows alternate."""

from tenuto.store.convert.config import CheckpointConfig, Metadata
from tenuto.store.convert.weights import (
    ATTENTION_NORM,
    OUTPUT,
    POST_ATTENTION_NORM,
    Architecture,
    K,
    Q,
    V,
    Weight,
    expert_settings,
    same,
)

_GATE_UP = ("mlp.experts.gate_up_proj", "experts 2*expert hidden")
_LAYER = same(
    *(ATTENTION_NORM, POST_ATTENTION_NORM, Q, K, V, OUTPUT),
    Weight("attn_sinks", "self_attn.sinks", "heads", suffixes=(".weight", "")),
    Weight("ffn_gate_inp", "mlp.router", "experts hidden"),
    Weight("ffn_gate_exps", *_GATE_UP, lambda rows, _: rows[:, ::2], transposed=True),
    Weight("ffn_up_exps", *_GATE_UP, lambda rows, _: rows[:, 1::2], transposed=True),
    Weight("ffn_down_exps", "mlp.experts.down_proj", "experts hidden expert", transposed=True),
)


def _settings(config: CheckpointConfig) -> Metadata:
    layers = range(config.count("num_hidden_layers"))
    return expert_settings(config) | {
        "attention.sliding_window": config.count("sliding_window"),
        "attention.sliding_window_pattern": [not config.attends_to_all(i, 2) for i in layers],
    }


GPT_OSS = Architecture(
    "gpt-oss", _LAYER, _settings, required={"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}
)
