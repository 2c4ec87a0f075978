"""An MTP head: a layer or a few that guess a model's next tokens from its last hidden state.

It lies inside the model's file, or in one of its own, as Gemma 4's assistant always does.
"""

from tenuto.formats.header import Header

ASSISTANT = "gemma4-assistant"
_WITH_ONE_LAYER = ("qwen35", "qwen35moe", "qwen3next")


def has_head(header: Header) -> bool:
    """Of a kind that Tenuto runs."""
    is_known = header.architecture in _WITH_ONE_LAYER and header.get("nextn_predict_layers") == 1
    is_there = any(".nextn.eh_proj." in tensor.name for tensor in header.tensors)
    return header.architecture == ASSISTANT or (is_known and is_there)


def is_only_head(header: Header) -> bool:
    has_layers = any(tensor.name.startswith("blk.0.") for tensor in header.tensors)
    return header.architecture == ASSISTANT or (has_head(header) and not has_layers)


def head_fits(head: Header, model: Header) -> bool:
    """Its shape does. One that was trained for other weights only guesses badly."""
    family = "gemma4" if head.architecture == ASSISTANT else head.architecture
    width = head.get("embedding_length_out") or head.get("embedding_length")
    words = (one.metadata.get("tokenizer.ggml.tokens") for one in (head, model))
    alike = (family, width) == (model.architecture, model.get("embedding_length"))
    return alike and len(set(words)) == 1
