"""Records what MTP heads guess, for `tests/backend/test_head.py`.

    PYTHONPATH=tests python tests/reference/record_heads.py

It needs PyTorch and transformers, and not Tenuto. Gemma's assistant is transformers' own. That
ignores Qwen's heads, so those are put together from its decoder layer and its norms.
"""

import json
import tempfile
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from record import GEMMA4, layout
from safetensors.torch import save_file

from support.recorded import DATA, FOLDER, LETTERS, TOKENS, write_with_shapes

GUESSES = 3  # the last tokens, after each of which the head is asked
SURE = len(TOKENS) - GUESSES + 1
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
ASSISTANT = GEMMA4 | {"hidden_size": 32, "num_hidden_layers": 2, "final_logit_softcapping": None}
ASSISTANT |= {"layer_types": GEMMA4["layer_types"][:2], "model_type": "gemma4_text"}
ASSISTANT |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}


def loaded(folder, config, shapes):
    weights = write_with_shapes(Path(folder), config, shapes).weights
    model_class = getattr(transformers, config["architectures"][0])
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return model_class.from_pretrained(folder, **options), weights


def qwen(folder, config, shapes):
    """The head's layer is shaped like the model's last."""
    own = {name.partition("layers.3.")[2]: shape for name, shape in shapes.items()}
    head = {f"mtp.layers.0.{name}": shape for name, shape in own.items() if name}
    head |= {f"mtp.{name}.weight": [64] for name in NORMS} | {"mtp.fc.weight": [64, 128]}
    model, weights = loaded(folder, config, shapes | head)
    text = getattr(model.model, "language_model", model.model)

    # As a model whose last layer is the head's, so that transformers loads it.
    moved = {name: torch.tensor(weights[name]) for name in shapes}
    for name in shapes:
        if rest := name.partition("layers.3.")[2]:
            moved[name] = torch.tensor(weights[f"mtp.layers.0.{rest}"])
    save_file(moved, f"{folder}/model.safetensors")
    other = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    layer = getattr(other.model, "language_model", other.model).layers[3]
    norms = [deepcopy(text.norm) for _ in NORMS]
    for norm, name in zip(norms, NORMS, strict=True):
        norm.weight.copy_(torch.tensor(weights[f"mtp.{name}.weight"]))

    tokens = torch.tensor([TOKENS])
    states, rows = text(tokens[:, : SURE - 1]).last_hidden_state, []
    for length in range(SURE, len(TOKENS) + 1):
        both = torch.cat([norms[0](text.embed_tokens(tokens[:, 1:length])), norms[1](states)], -1)
        x = both @ torch.tensor(weights["mtp.fc.weight"]).T
        places = torch.arange(1, length)[None]
        places = places if text is model.model else places.expand(3, 1, -1)
        mask = torch.full((length - 1,) * 2, -torch.inf).triu(1)[None, None]
        x = layer(x, position_embeddings=text.rotary_emb(x, places), attention_mask=mask)
        states = torch.cat([states, last := norms[2](x[:, -1:])], 1)
        rows.append(model.lm_head(last))
    return {"shapes": head}, rows


def gemma(folder, config, shapes):
    model, _ = loaded(folder, config, shapes)
    settings = {"text_config": ASSISTANT, "backbone_hidden_size": 64}
    own_config, own_shapes = layout(transformers.Gemma4AssistantForCausalLM, settings)
    assistant, _ = loaded(f"{folder}/assistant", own_config, own_shapes)
    tokens = torch.tensor([TOKENS])
    seen = model.model.language_model(tokens[:, : SURE - 1], return_shared_kv_states=True)
    state, cells, rows = seen.last_hidden_state[:, -1:], seen.shared_kv_states, []
    # llama.cpp's window counts the guess's own place, which has no cell.
    cells["sliding_attention"] = tuple(one[:, :, -15:] for one in cells["sliding_attention"])
    for at in range(SURE - 1, len(TOKENS)):
        both = torch.cat([model.get_input_embeddings()(tokens[:, at : at + 1]), state], -1)
        place = torch.tensor([[SURE - 1]])
        guessed = assistant(inputs_embeds=both, position_ids=place, shared_kv_states=cells)
        state = guessed.last_hidden_state
        rows.append(guessed.logits)
    return {"config": own_config, "shapes": own_shapes}, rows


def main():
    for name in ("qwen3next", "qwen35", "qwen35moe", "gemma4"):
        base = json.loads((FOLDER / f"{name}.json").read_bytes())
        with tempfile.TemporaryDirectory() as folder:
            run = gemma if name == "gemma4" else qwen
            record, rows = run(folder, base["config"], base["shapes"])
        record["logits"] = [[round(x, 5) for x in row[0, -1, LETTERS].tolist()] for row in rows]
        (DATA / f"heads/{name}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main()
