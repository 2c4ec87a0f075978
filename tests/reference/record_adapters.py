"""Records what PEFT makes of adapters for the recorded checkpoints, for `support/adapters.py`.

PYTHONPATH=tests python tests/reference/record_adapters.py
"""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors import safe_open

from support.adapters import write_peft
from support.recorded import DATA, TOKENS, write_recorded

DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj", "o_proj"]
KINDS = {
    "smollm3": {  # whose Q and K are reordered
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 2},
        "alpha_pattern": {"down_proj": 3},
    },
    "gemma3-text": {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True},
    "qwen35": {"target_modules": DELTA_NET},
    "qwen3next": {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]},
}


def record(folder, name, options):
    base = write_recorded(folder / "base", name)[0]
    model_class = getattr(transformers, base.config["architectures"][0])

    def load():
        return model_class.from_pretrained(base.folder, dtype=torch.float32)

    lora, adapter = peft.LoraConfig(r=4, lora_alpha=6, **options), folder / "adapter"
    peft.get_peft_model(load(), lora).save_pretrained(adapter)
    with safe_open(adapter / "adapter_model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    config["base_model_name_or_path"] = name
    model = peft.PeftModel.from_pretrained(load(), write_peft(adapter, config, shapes))
    best = model(input_ids=torch.tensor([TOKENS])).logits[0, -1].log_softmax(0).topk(8)
    logprobs = [[int(i), round(float(x), 5)] for x, i in zip(*best, strict=True)]
    return {"config": config, "shapes": shapes, "logprobs": logprobs}


if __name__ == "__main__":
    for name, options in KINDS.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            recorded = record(Path(folder), name, options)
        (DATA / "adapters" / f"{name}.json").write_text(json.dumps(recorded) + "\n")
