"""Small models that can see, with random weights, and pictures for them."""

import io
import json

import numpy as np
from PIL import Image

from support.recorded import DATA, write_with_shapes

FAMILIES = ("smolvlm", "gemma3", "qwen35")  # tiles, tokens that see ahead, and M-RoPE
MARKERS = ("\n\n", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>")
BEFORE, AFTER = "Look at ", " and describe it."


def picture(size=(128, 96), seed=0):
    """Smooth, so that it matters little how it is scaled."""
    y, x = np.mgrid[: size[1], : size[0]] / max(size)
    waves = np.random.default_rng(seed).uniform(-9, 9, (3, 3))
    colours = [np.sin(a * x + b * y + c) for a, b, c in waves]
    return Image.fromarray(np.uint8(np.dstack(colours) * 127 + 128))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def question(image):
    parts = [BEFORE, {"type": "image", "image": image}, AFTER]
    return [{"role": "user", "content": parts}]


def write_with_eyes(folder, config, shapes):
    checkpoint = write_with_shapes(folder, config, shapes)
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    more = [added[0] | {"id": i, "content": t} for i, t in enumerate(MARKERS, added[-1]["id"] + 1)]
    checkpoint.edit("tokenizer.json", added_tokens=added + more)
    checkpoint.edit("tokenizer_config.json", add_bos_token=False)
    checkpoint.edit("preprocessor_config.json", size={"longest_edge": 64})
    return checkpoint


def write_sighted(folder, name):
    """Returns the record: a picture's `size`, and transformers' `logprobs` after `question`."""
    record = json.loads((DATA / "images" / f"{name}.json").read_bytes())
    write_with_eyes(folder, record["config"], record["shapes"])
    return record
