"""Records what transformers makes of small checkpoints, for `tests/support/recorded.py`.

    PYTHONPATH=tests python tests/reference/record.py FOLDER [NAME ...]

It needs PyTorch and transformers, and not Tenuto. FOLDER gets each checkpoint with its greedy
answer, which `ollama_builds.py` reads. Those that Tenuto converts are also stored in tests/data.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

from support.recorded import FOLDER, LETTERS, TOKENS, write_with_shapes

TEXT = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "bos_token_id": 262,
    "eos_token_id": 264,
    "pad_token_id": 263,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
DELTA_NET = TEXT | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
ROPE = {"rope_type": "default", "rope_theta": 500.0}
MROPE = ROPE | {
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 16,
    "num_position_embeddings": 16,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "patch_size": 2}
GEMMA3 = TEXT | {"num_hidden_layers": 6, "sliding_window": 16, "query_pre_attn_scalar": 32}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4 = TEXT | {
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 64,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 288,
}
GEMMA4_SMALL = {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2}
GEMMA4_SMALL |= {"use_double_wide_mlp": True}
GEMMA4_MOE = {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}
GEMMA4_MOE |= {"num_experts": 4, "moe_intermediate_size": 32, "attention_k_eq_v": True}
GEMMA4_MOE |= {"num_global_key_value_heads": 1}
YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "beta_fast": 32.0}
YARN |= {"beta_slow": 1.0, "original_max_position_embeddings": 4096}
LONG = {"max_position_embeddings": 131072}

CONVERTED = {
    "smollm3": ("SmolLM3ForCausalLM", TEXT | {"head_dim": 16}),
    "qwen3moe": ("Qwen3MoeForCausalLM", TEXT | EXPERTS | {"norm_topk_prob": True}),
    "qwen3next": ("Qwen3NextForCausalLM", DELTA_NET | SHARED),
    "qwen35": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": DELTA_NET | {"rope_parameters": MROPE}, "vision_config": QWEN_VISION},
    ),
    "qwen35moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {
            "text_config": DELTA_NET | SHARED | {"rope_parameters": MROPE},
            "vision_config": QWEN_VISION,
        },
    ),
    "gemma3-text": ("Gemma3ForCausalLM", GEMMA3),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GEMMA3 | LONG | {"rope_parameters": GEMMA3_ROPE},
            "vision_config": VISION | {"image_size": 8},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": GEMMA4 | GEMMA4_SMALL,
            "vision_config": VISION | {"num_key_value_heads": 2, "position_embedding_size": 16},
        },
    ),
    "gemma4-moe": ("Gemma4ForCausalLM", GEMMA4 | GEMMA4_MOE),
    "gptoss": (
        "GptOssForCausalLM",
        TEXT
        | LONG
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}
        | {"intermediate_size": 64, "rope_parameters": YARN | {"truncate": False}},
    ),
}
MINISTRAL = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "beta_fast": 32.0}
MINISTRAL |= {"beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
MINISTRAL |= {"original_max_position_embeddings": 32}
PIXTRAL = VISION | {"model_type": "pixtral", "image_size": 28, "patch_size": 14, "head_dim": 16}
ONLY_FOR_OLLAMA = {
    "gemma3-4b": (  # whose heads Ollama knows by its layers
        CONVERTED["gemma3"][0],
        CONVERTED["gemma3"][1]
        | {
            "text_config": CONVERTED["gemma3"][1]["text_config"]
            | {"num_hidden_layers": 34, "num_attention_heads": 8, "num_key_value_heads": 4}
        },
    ),
    "ministral3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "ministral3", "rope_parameters": MINISTRAL},
            "vision_config": PIXTRAL,
        },
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        TEXT
        | {"head_dim": 16, "block_auto_adjust_ff_dim": False}
        | {"layer_types": ["conv", "full_attention"] * 2},
    ),
    "qwen3vl": (
        "Qwen3VLForConditionalGeneration",
        {
            "text_config": TEXT
            | {"head_dim": 128, "rope_parameters": ROPE | {"mrope_section": [24, 20, 20]}},
            "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
        },
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": PIXTRAL,
        },
    ),
    "gemma3n": (
        "Gemma3nForCausalLM",
        TEXT
        | {"head_dim": 16}
        | {"num_hidden_layers": 30, "num_kv_shared_layers": 10, "sliding_window": 16}
        | {"vocab_size_per_layer_input": 288, "hidden_size_per_layer_input": 256}
        | {"activation_sparsity_pattern": [0.95] * 10 + [0.0] * 20},
    ),
    "olmo3": ("Olmo3ForCausalLM", TEXT | {"head_dim": 16, "sliding_window": 16}),
}


def layout(model_class, settings):
    """The config.json and the tensors that transformers saves."""
    with tempfile.TemporaryDirectory() as folder:
        model_class(model_class.config_class(**settings)).save_pretrained(folder)
        with safe_open(f"{folder}/model.safetensors", "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        return json.loads(Path(folder, "config.json").read_bytes()), shapes


def record(folder, class_name, settings):
    model_class = getattr(transformers, class_name)
    config, shapes = layout(model_class, settings)
    write_with_shapes(folder, config, shapes)
    model = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.tensor([TOKENS])
    answer = model.generate(tokens, max_new_tokens=16, do_sample=False)[0, len(TOKENS) :]
    (folder / "answer.txt").write_bytes(bytes(answer))
    logits = model(tokens).logits[0, -1, LETTERS].tolist()
    return {"config": config, "shapes": shapes, "logits": [round(x, 5) for x in logits]}


def main(folder, *names):
    for name, kind in (CONVERTED | ONLY_FOR_OLLAMA).items():
        if name in names or not names:
            recorded = record(Path(folder, name), *kind)
            if name in CONVERTED:
                (FOLDER / f"{name}.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
