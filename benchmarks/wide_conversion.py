"""Times the conversion of a few layers of Qwen3-Next-80B-A3B in AutoRound's mixed format.

    python benchmarks/wide_conversion.py CHECKPOINT_WITH_A_TOKENIZER --layers 4

The layers have the real width and all 512 experts, with random codes: 4 bits for the experts, and
8 for the rest. Each takes 0.9 GB of disk, twice. The conversion runs in a process of its own.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

GROUP, HIDDEN, EXPERTS, EXPERT_WIDTH, VOCABULARY = 128, 2048, 512, 512, 151936
CONFIG = {
    "architectures": ["Qwen3NextForCausalLM"], "hidden_size": HIDDEN, "vocab_size": VOCABULARY,
    "intermediate_size": 5120, "moe_intermediate_size": EXPERT_WIDTH, "num_experts": EXPERTS,
    "num_experts_per_tok": 10, "shared_expert_intermediate_size": EXPERT_WIDTH, "head_dim": 256,
    "num_attention_heads": 16, "num_key_value_heads": 2, "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "full_attention_interval": 4,
    "max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "rope_theta": 1e7,
    "quantization_config": {"quant_method": "auto-round", "bits": 4, "sym": True,
                            "group_size": GROUP, "packing_format": "auto_round:auto_gptq"},
}  # fmt: skip
CONVERT = """
import pathlib, sys
from tenuto.store.convert import convert
convert(*map(pathlib.Path, sys.argv[1:]), None, lambda event: None)
"""
_random = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return ((_random.random(shape, np.float32) - 0.5) / 16).astype(np.float16)


def quantized(name: str, rows: int, width: int, bits: int = 8) -> dict[str, np.ndarray]:
    codes = _random.integers(-(2**31), 2**31, (width * bits // 32, rows), np.int32)
    zeros = np.full((width // GROUP, rows * bits // 32), 0x77777777 if bits == 4 else 0x7F7F7F7F)
    parts = {"qweight": codes, "qzeros": zeros.astype(np.int32)}
    parts["scales"] = floats(width // GROUP, rows) / 2 ** (bits - 1)
    return {f"{name}.{part}": values for part, values in parts.items()}


def expert(name: str, bits: int) -> dict[str, np.ndarray]:
    tensors = quantized(f"{name}.down_proj", HIDDEN, EXPERT_WIDTH, bits)
    for half in ("gate", "up"):
        tensors |= quantized(f"{name}.{half}_proj", EXPERT_WIDTH, HIDDEN, bits)
    return tensors


def layer(number: int) -> dict[str, np.ndarray]:
    plain = {"input_layernorm.weight": (HIDDEN,), "post_attention_layernorm.weight": (HIDDEN,)}
    plain |= {"mlp.gate.weight": (EXPERTS, HIDDEN), "mlp.shared_expert_gate.weight": (1, HIDDEN)}
    if number % 4 == 3:
        kind, norms = "self_attn", {"q_norm.weight": (256,), "k_norm.weight": (256,)}
        products = {"q_proj": 8192, "k_proj": 512, "v_proj": 512}
        tensors = quantized(f"{kind}.o_proj", HIDDEN, 4096)
    else:
        kind, norms = "linear_attn", {"A_log": (32,), "dt_bias": (32,), "norm.weight": (128,)}
        norms["conv1d.weight"] = (8192, 1, 4)
        products = {"in_proj_qkvz": 12288, "in_proj_ba": 64}
        tensors = quantized(f"{kind}.out_proj", HIDDEN, 4096)
    plain |= {f"{kind}.{name}": shape for name, shape in norms.items()}
    tensors |= {name: floats(*shape) for name, shape in plain.items()}
    tensors |= expert("mlp.shared_expert", 8)
    for name, rows in products.items():
        tensors |= quantized(f"{kind}.{name}", rows, HIDDEN)
    for index in range(EXPERTS):
        tensors |= expert(f"mlp.experts.{index}", 4)
    return {f"model.layers.{number}.{name}": values for name, values in tensors.items()}


def write_checkpoint(folder: Path, layers: int) -> None:
    files = {}
    for number in range(layers + 1):
        if number < layers:
            tensors = layer(number)
        else:
            tensors = {"model.norm.weight": floats(HIDDEN)}
            for name in ("model.embed_tokens.weight", "lm_head.weight"):
                tensors[name] = floats(VOCABULARY, HIDDEN)
        save_file(tensors, folder / (name := f"model-{number}.safetensors"))
        files |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tokenizer", type=Path, help="a folder with a byte-level BPE tokenizer")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--keep", type=Path, help="where to leave the GGUF")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(arguments.tokenizer / file, folder)
        if not (writer := os.fork()):  # a child's peak starts at its parent's, so keep ours low
            write_checkpoint(folder, arguments.layers)
            os._exit(0)
        os.waitpid(writer, 0)
        target, start = arguments.keep or folder / "model.gguf", time.perf_counter()
        command = [sys.executable, "-c", CONVERT, name, str(target)]
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        if status:
            sys.exit("The conversion failed.")
        print(
            f"{arguments.layers} layers: {target.stat().st_size / 1e9:.2f} GB in "
            f"{time.perf_counter() - start:.1f} s, at most {usage.ru_maxrss / 1024:.0f} MiB"
        )


if __name__ == "__main__":
    main()
