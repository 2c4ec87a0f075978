"""Has a running Ollama convert the checkpoints of `record.py`, and compares the greedy answers.
For those of `record_images.py`, it compares the logprobs after a picture.

    PYTHONPATH=tests python tests/reference/ollama_builds.py FOLDER [NAME ...]

OLLAMA_HOST and OLLAMA_MODELS must be that Ollama's, which should have a store of its own.
"""

import hashlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import ollama
from safetensors.numpy import save_file

import tenuto
from support.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS, Checkpoint
from support.recorded import PROMPT, TOKENS
from support.sighted import picture, question
from tenuto.store.convert.checkpoint import SafetensorsCheckpoint


def as_published(folder):
    """Ollama reads the settings that the published checkpoints have, which are in an older form."""
    config = json.loads((folder / "config.json").read_bytes())
    text, kind = config.get("text_config", config), config["model_type"]
    rope = text["rope_parameters"].get("full_attention", text["rope_parameters"])
    text |= {
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1),
    }
    text |= {
        "rope_scaling": rope if rope["rope_type"] != "default" or "mrope_section" in rope else None
    }
    text |= {"full_attention_interval": 4, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6}
    text |= {"experts_per_token": 2, "initial_context_length": 4096, "global_head_dim": 64}
    if text.get("attention_k_eq_v"):
        text["num_global_key_value_heads"] = 1
    if isinstance(text["intermediate_size"], list):
        text["intermediate_size"] = text["intermediate_size"][0]
    stored = SafetensorsCheckpoint(folder).tensors()
    tensors = {n: t.rows(0, int(np.prod(t.shape[:-1]))).reshape(t.shape) for n, t in stored.items()}
    if kind in ("gemma3n_text", "gemma4_text"):
        name = kind.removesuffix("_text").capitalize()
        config = {"architectures": [f"{name}ForConditionalGeneration"], "text_config": text}
        tensors = {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}
    if kind == "gemma3n_text":  # its layers that share keys and values have their own too
        for name in [name for name in tensors if re.search(r"\.0\.self_attn\.[kv]_", name)]:
            tensors |= {name.replace(".0.", f".{i}."): tensors[name] for i in range(20, 30)}
    if kind == "gemma3":
        tensors = {n.replace("_tower.", "_tower.vision_model."): t for n, t in tensors.items()}
    if kind == "gpt_oss":
        tensors = dict(part for item in tensors.items() for part in in_mxfp4(*item))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint(folder, config, tensors)
    sizes = {
        "size": {"shortest_edge": 1024, "longest_edge": 4096},
        "patch_size": 16,
        "merge_size": 2,
    }
    checkpoint.edit("preprocessor_config.json", **sizes, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    checkpoint.edit("tokenizer_config.json", add_bos_token=False)
    if kind.startswith("gemma"):
        with_gemmas_tokenizer(checkpoint)
    else:
        with_every_token(checkpoint)


def in_mxfp4(name, values):
    """`record.py` has given the experts values that this type holds."""
    if not name.endswith("_proj"):
        return [(name, values)]
    rows = np.ascontiguousarray(values.swapaxes(1, 2))
    blocks = gguf.quantize(rows, gguf.GGMLQuantizationType.MXFP4).reshape(*rows.shape[:2], -1, 17)
    codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    return [(f"{name}_blocks", packed), (f"{name}_scales", blocks[..., 0].copy())]


def with_every_token(checkpoint):
    tokenizer = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())
    first_spare = tokenizer["added_tokens"][-1]["id"] + 1
    tokenizer["model"]["vocab"] |= {f"spare{i}": i for i in range(first_spare, 288)}
    tokenizer["model"]["merges"] = ["l l"]  # none that the prompt has
    checkpoint.edit("tokenizer.json", **tokenizer)


def with_gemmas_tokenizer(checkpoint):
    """The printable characters keep their numbers, and the other bytes are byte tokens."""
    tokens = [chr(i) if 32 < i < 127 else f"<0x{i:02X}>" for i in range(256)]
    tokens[32] = "\u2581"
    tokens += ["ll", "<0x20>", *(f"spare{i}" for i in range(258, 288))]
    vocab = {text: i for i, text in enumerate(tokens) if i not in (262, 263, 264)}
    model = {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": ["l l"]}
    checkpoint.edit("tokenizer.json", model=model, pre_tokenizer=None)
    if "Gemma4" not in checkpoint.config["architectures"][0]:
        tokens[262:265] = SPECIAL_TOKENS
        pieces = (_piece(text, {"<0": 6, "<|": 3}.get(text[:2], 1)) for text in tokens)
        (checkpoint.folder / "tokenizer.model").write_bytes(b"".join(pieces))


def _piece(text, kind):
    """As SentencePiece's protocol buffer has it."""
    fields = bytes([10, len(text.encode())]) + text.encode() + bytes([24, kind])
    return bytes([10, len(fields)]) + fields


def create(client, name, folder):
    files = {}
    for path in folder.iterdir():
        if path.suffix in (".json", ".safetensors", ".model"):
            files[path.name] = f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
            client.create_blob(path)
    client.create(name, files=files)


def attempt(answer):
    try:
        return answer()
    except (ollama.ResponseError, tenuto.TenutoError) as error:
        return f"fails: {error!s:.200}"


def compare_seen(name, record):
    with tenuto.load(name, template=CHAT_TEMPLATE, progress=False) as model:
        messages = question(picture(record["size"]))
        result = model.chat(messages, max_tokens=1, top_logprobs=20, cache_salt=name).result()
    top = {one.token: one.logprob for one in result.logprobs[0].top}
    error = max(abs(top.get(token, 0) - expected) for token, expected in record["logprobs"])
    tokens = result.timings.prompt_n + result.timings.cache_n
    return f"{tokens} tokens for transformers' {record['tokens']}, logprobs within {error:.4f}"


def compare(source):
    client, name = ollama.Client(), source.name
    with tempfile.TemporaryDirectory() as scratch:
        as_published(folder := shutil.copytree(source, Path(scratch, name)))
        if failure := attempt(lambda: create(client, name, folder)):
            return f"Ollama's converter {failure}"

    if (source / "seen.txt").exists():
        return attempt(lambda: compare_seen(name, json.loads((source / "seen.txt").read_bytes())))

    def ours():
        with tenuto.load(name, progress=False) as model:
            return model.complete(TOKENS, temperature=0, max_tokens=16).result().text

    def ollamas():
        options = {"temperature": 0, "num_predict": 16, "repeat_penalty": 1}
        return client.generate(name, PROMPT, raw=True, keep_alive=0, options=options).response

    expected = (source / "answer.txt").read_text()
    answers = {"Tenuto": attempt(ours), "Ollama": attempt(ollamas)}
    return "; ".join(
        f"{who} {'agrees with transformers' if text == expected else f'{text!r} for {expected!r}'}"
        for who, text in answers.items()
    )


if __name__ == "__main__":
    root, *names = sys.argv[1:]
    for answer in sorted(Path(root).glob("*/*.txt")):
        if answer.parent.name in names or not names:
            print(f"{answer.parent.name}: {compare(answer.parent)}", flush=True)
