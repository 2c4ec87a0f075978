"""Checkpoints whose layout and outputs the scripts in `tests/reference` took from transformers.

Only names and shapes are stored. The values follow from the names.
"""

import json
import re
import zlib
from pathlib import Path

import numpy as np

from support.checkpoints import Checkpoint, random_values, write_safetensors, write_tokenizer

DATA = Path(__file__).parents[1] / "data"
FOLDER = DATA / "architectures"
LETTERS = slice(ord("a"), ord("z") + 1)
PROMPT = "The quick brown fox jumps over the lazy dog, twice."
TOKENS = list(PROMPT.encode())


def values_of(name, shape):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    values = random_values(random, name, shape or (1,)).reshape(shape)
    if re.search(r"(norm\d|LayerNorm|emb_ln)\.weight$", name):
        values += 1
    if name.endswith("layer_scalar"):
        values *= np.float32(0.5)  # or the embedding outweighs the layers, and a token repeats
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        values[:33] /= 64  # so that a greedy answer is printable
        values[127:] /= 64
    if name.endswith("_proj") and len(shape) == 3:  # experts, which MXFP4 is to hold exactly
        values = random.choice(np.float32([0, 1, 2, 3, 4, 6, -1, -2, -3, -4, -6]), shape) / 32
        values[:, ::32] = 6 / 32
    return values


def write_with_shapes(folder, config, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: values_of(name, tuple(shape)) for name, shape in shapes.items()}
    checkpoint = Checkpoint(folder, config, weights)
    checkpoint.edit("config.json", **config)
    write_tokenizer(checkpoint)
    write_safetensors(folder / "model.safetensors", weights)
    return checkpoint


def write_recorded(folder, name):
    """The checkpoint, and transformers' logits for the letters that may follow `TOKENS`."""
    record = json.loads((FOLDER / f"{name}.json").read_bytes())
    return write_with_shapes(folder, record["config"], record["shapes"]), record["logits"]


def convert_with_head(folder, name, quant="F32"):
    """A model's file, that of its head, and the head's logits after each of the last `TOKENS`."""
    from tenuto.core.events import ignore
    from tenuto.store.convert import convert

    def made(file_name, config, shapes):
        checkpoint = write_with_shapes(folder / f"{file_name}-checkpoint", config, shapes)
        convert(checkpoint.folder, path := folder / f"{file_name}.gguf", quant, ignore)
        return path

    base, head = (json.loads((at / f"{name}.json").read_bytes()) for at in (FOLDER, DATA / "heads"))
    is_beside = "config" in head
    model = made(name, base["config"], base["shapes"] | ({} if is_beside else head["shapes"]))
    own = made(f"{name}-assistant", head["config"], head["shapes"]) if is_beside else model
    return model, own, head["logits"]
