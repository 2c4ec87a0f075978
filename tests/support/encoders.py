"""Small rerankers and embedding models, whose outputs were recorded from transformers."""

import json

from support.checkpoints import WORD_PIECES, write_word_pieces
from support.recorded import DATA, write_with_shapes

UNIGRAMS = ["<s>", "<pad>", "</s>", "<unk>", "▁hello", "▁world", "▁a", "▁b", "▁c", "▁"]
QUERY, DOCUMENTS = "hello world", ["a b c", "world", "c c hello b"]


def ids_of(text, is_roberta):
    pieces = UNIGRAMS if is_roberta else WORD_PIECES
    return [pieces.index("▁" * is_roberta + word) for word in text.split()]


def write_with_tokenizer(folder, config, shapes):
    checkpoint = write_with_shapes(folder, config, shapes)
    (folder / "tokenizer.json").unlink()
    if config["model_type"] != "xlm-roberta":
        write_word_pieces(checkpoint)
    else:
        checkpoint.edit(
            "tokenizer.json",
            model={"unk_id": 3, "vocab": [[piece, -1] for piece in UNIGRAMS]},
            normalizer={"type": "Precompiled", "precompiled_charsmap": ""},
            added_tokens=[{"id": i, "content": UNIGRAMS[i], "special": True} for i in range(4)],
        )
    if config["architectures"][0].endswith("Model"):
        (folder / "1_Pooling").mkdir()
        checkpoint.edit("1_Pooling/config.json", pooling_mode_mean_tokens=True)
    return checkpoint


def write_encoder(folder, name):
    """The checkpoint, and its raw score or its vector for each of `DOCUMENTS`."""
    record = json.loads((DATA / "encoders" / f"{name}.json").read_bytes())
    return write_with_tokenizer(folder, record["config"], record["shapes"]), record["outputs"]
