"""Small tokenizers, written as GGUF and loaded by the real libllama."""

import string
import tempfile
from functools import cache
from pathlib import Path

import gguf
import llama_cpp
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from tenuto.backend.vocabulary import LlamaVocabulary

CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
USER_DEFINED = ["<think>", "</think>", "<table>", "\t\t", "w" * 100]
MERGES = [("t", "h"), ("th", "e"), ("i", "s"), ("<", "|"), (" ", "the")]


@cache
def small_vocabulary(kind="sentencepiece", *, wants_bos=True, name="small"):
    """`kind` is sentencepiece, which puts a space before a text, or bpe. It stays loaded."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocabulary.gguf")
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_name(name)
        typed = [("<unk>", TokenType.UNKNOWN)] + [(text, TokenType.CONTROL) for text in CONTROL]
        typed += [(text, TokenType.USER_DEFINED) for text in USER_DEFINED]
        typed += _bpe(writer) if kind == "bpe" else _sentencepiece(writer)
        writer.add_token_list([text for text, _ in typed])
        writer.add_token_types([token_type for _, token_type in typed])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_add_bos_token(wants_bos)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        parameters = llama_cpp.llama_model_default_params()
        parameters.vocab_only = True
        model = llama_cpp.llama_model_load_from_file(bytes(path), parameters)
    return LlamaVocabulary(llama_cpp.llama_model_get_vocab(model))


def spelled(vocabulary, tokens):
    """The text of `tokens`, with each real marker in «guillemets»."""
    markers = {token: f"«{text}»".encode() for text, token in vocabulary.markers.items()}
    return b"".join(markers.get(token) or vocabulary.piece(token) for token in tokens).decode()


def _sentencepiece(writer):
    writer.add_tokenizer_model("llama")
    words = [*string.ascii_letters, *string.punctuation, " ", *map("".join, MERGES)]
    normal = [(word.replace(" ", "▁"), TokenType.NORMAL) for word in words]
    return [(f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)] + normal


def _bpe(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    merges = [[part.replace(" ", "Ġ") for part in merge] for merge in MERGES]
    writer.add_token_merges([" ".join(merge) for merge in merges])
    words = [*bytes_to_unicode().values(), *map("".join, merges)]
    return [(word, TokenType.NORMAL) for word in words]
