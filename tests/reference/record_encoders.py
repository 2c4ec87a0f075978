"""Records what transformers makes of small encoders, for `support/encoders.py`.

PYTHONPATH=tests python tests/reference/record_encoders.py
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from reference.record import layout
from support.encoders import DOCUMENTS, QUERY, ids_of, write_with_tokenizer
from support.recorded import DATA

SIZES = {"vocab_size": 72, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 64}
KINDS = {
    "bert-reranker": ("BertForSequenceClassification", {"num_labels": 1}),
    "roberta-reranker": (
        "XLMRobertaForSequenceClassification",
        {"num_labels": 1, "type_vocab_size": 1},
    ),
    "roberta": ("XLMRobertaModel", {"type_vocab_size": 1}),
    "nomic": ("NomicBertModel", {}),
}


def output(model, text):
    is_roberta = model.config.model_type == "xlm-roberta"
    start, end = (0, 2) if is_roberta else (2, 3)
    own = [*ids_of(text, is_roberta), end]
    if type(model).__name__.endswith("Model"):
        vector = model(torch.tensor([[start, *own]])).last_hidden_state[0].mean(0)
        return [round(x, 5) for x in (vector / vector.norm()).tolist()]
    first = [start, *ids_of(QUERY, is_roberta), end, *[end] * is_roberta]
    kinds = torch.tensor([[0] * len(first) + [int(not is_roberta)] * len(own)])
    return round(float(model(torch.tensor([first + own]), token_type_ids=kinds).logits), 5)


if __name__ == "__main__":
    for name, (class_name, settings) in KINDS.items():
        model_class = getattr(transformers, class_name)
        config, shapes = layout(model_class, SIZES | settings)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            write_with_tokenizer(Path(folder), config, shapes)
            model = model_class.from_pretrained(folder, dtype=torch.float32)
            outputs = [output(model, text) for text in DOCUMENTS]
        recorded = {"config": config, "shapes": shapes, "outputs": outputs}
        (DATA / "encoders" / f"{name}.json").write_text(json.dumps(recorded) + "\n")
