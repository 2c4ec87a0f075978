"""LoRA adapters with random weights, as PEFT saves them and as GGUFs."""

import json

import gguf
import numpy as np

from support.checkpoints import write_safetensors
from support.recorded import DATA, values_of, write_recorded


def write_peft(folder, config, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: values_of(name, tuple(shape)) / 4 for name, shape in shapes.items()}
    write_safetensors(folder / "adapter_model.safetensors", weights)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_adapted(folder, name):
    """A base's folder, an adapter's, and PEFT's `logprobs` of the likeliest tokens."""
    record = json.loads((DATA / "adapters" / f"{name}.json").read_bytes())
    base = write_recorded(folder / "base", name)[0].folder
    return base, write_peft(folder / "adapter", record["config"], record["shapes"]), record


def write_lora(path, seed=0, *, architecture="llama", width=256, layers=2):
    """For a model of `support.tiny`."""
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(seed)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    for layer in range(layers):
        for half, shape in (("a", (4, width)), ("b", (256, 4))):
            values = random.standard_normal(shape, np.float32) / 4
            writer.add_tensor(f"blk.{layer}.ffn_up.weight.lora_{half}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
