"""Records what transformers makes of a picture with small checkpoints, for `support/sighted.py`.

    PYTHONPATH=tests python tests/reference/record_images.py FOLDER [NAME ...]

As with `record.py`, FOLDER gets each checkpoint with its result, which `ollama_builds.py` reads.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from reference.record import CONVERTED, ONLY_FOR_OLLAMA, TEXT, VISION, layout
from support.recorded import DATA
from support.sighted import AFTER, BEFORE, FAMILIES, picture, write_with_eyes

IMAGE = 287  # the token that stands for a vector
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def pixels(*images, colours=(0.5, 0.5)):
    values = (np.stack(images) / 255 - colours[0]) / colours[1]
    return torch.tensor(values, dtype=torch.float32).permute(0, 3, 1, 2)


def smolvlm(image):
    tiles = [image.crop((left, 0, left + 32, 32)) for left in (0, 32)]
    tiles.append(image.resize((32, 32), Image.LANCZOS))
    around = "<fake_token_around_image>"
    parts = [f"{around}<row_1_col_1>", 4, f"{around}<row_1_col_2>", 4]
    return [*parts, f"\n\n{around}<global-img>", 4, around], {"pixel_values": pixels(*tiles)[None]}


def gemma3(image):
    return ["<start_of_image>", 16, "<end_of_image>"], {"pixel_values": pixels(image)}


def qwen(image):
    processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    inputs = processor(image, do_resize=False, return_tensors="pt")
    return ["<|vision_start|>", 12, "<|vision_end|>"], inputs


def mistral3(image):
    inputs = {"pixel_values": pixels(image, colours=CLIP), "image_sizes": torch.tensor([[84, 112]])}
    return [4, "\x0c", 4, "\x0c", 4, "[IMG_END]"], inputs  # the break is token 12


def changed(kind, vision=(), **settings):
    vision = kind[1]["vision_config"] | dict(vision)
    return kind[0], kind[1] | {"vision_config": vision} | settings


SIGLIP = VISION | {"intermediate_size": 64, "image_size": 32, "patch_size": 4}
SMOLVLM = {"text_config": TEXT | {"head_dim": 16}, "vision_config": SIGLIP, "pad_token_id": 263}
KINDS = {
    "smolvlm": (
        changed(
            ("Idefics3ForConditionalGeneration", SMOLVLM), image_token_id=IMAGE, scale_factor=4
        ),
        (64, 32),
        smolvlm,
    ),
    "gemma3": (
        changed(CONVERTED["gemma3"], SIGLIP, image_token_index=IMAGE, mm_tokens_per_image=16),
        (32, 32),
        gemma3,
    ),
    "gemma3-4b": (
        changed(
            ONLY_FOR_OLLAMA["gemma3-4b"], SIGLIP, image_token_index=IMAGE, mm_tokens_per_image=16
        ),
        (32, 32),
        gemma3,
    ),
    "qwen35": (changed(CONVERTED["qwen35"], image_token_id=IMAGE), (128, 96), qwen),
    "qwen3vl": (changed(ONLY_FOR_OLLAMA["qwen3vl"], image_token_id=IMAGE), (128, 96), qwen),
    "mistral3": (
        changed(
            ONLY_FOR_OLLAMA["mistral3"],
            {"image_size": 112, "hidden_act": "silu"},
            image_token_index=IMAGE,
        ),
        (112, 84),
        mistral3,
    ),
}


def record(folder, kind, size, prepare):
    model_class = getattr(transformers, kind[0])
    config, shapes = layout(model_class, kind[1])
    write_with_eyes(folder, config, shapes)
    model = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokenizer, tokens = Tokenizer.from_file(str(folder / "tokenizer.json")), []
    parts, inputs = prepare(picture(size))
    for part in (
        f"<|im_start|>user\n{BEFORE}",
        *parts,
        AFTER,
        "<|im_end|>\n<|im_start|>assistant\n",
    ):
        tokens += [IMAGE] * part if isinstance(part, int) else tokenizer.encode(part).ids
    tokens = torch.tensor([tokens])
    if key := {gemma3: "token_type_ids", qwen: "mm_token_type_ids"}.get(prepare):
        inputs[key] = (tokens == IMAGE).long()
    best = model(tokens, **inputs).logits[0, -1].log_softmax(0).topk(8)
    logprobs = [[int(i), round(float(x), 5)] for x, i in zip(*best, strict=True)]
    result = {"size": size, "tokens": tokens.shape[1], "logprobs": logprobs}
    (folder / "seen.txt").write_text(json.dumps(result))
    return {"config": config, "shapes": shapes} | result


def main(folder, *names):
    for name, kind in KINDS.items():
        if name in names or not names:
            recorded = record(Path(folder, name), *kind)
            if name in FAMILIES:
                (DATA / "images" / f"{name}.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
