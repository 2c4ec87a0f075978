"""An embedding model's tokenizer, which reads a text of any length a part at a time."""

import re
from collections.abc import Iterator

import llama_cpp

from tenuto.backend.weights import Weights
from tenuto.backend.wordpiece import WordPiece
from tenuto.core.messages import valid_text

PART_CHARACTERS = 8192  # libllama's time and memory for one word grow faster than its length

_BERT_UNKNOWN = 100
_UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


class EmbeddingTokenizer:
    """Any thread may use it. A marker that a text spells out stays text."""

    def __init__(self, weights: Weights) -> None:
        self._vocabulary = weights.vocabulary
        self.size = weights.vocabulary.size
        self._word_piece = _word_piece(weights)
        self._is_unigram = weights.header.metadata.get("tokenizer.ggml.model") == "t5"
        self.opening, self.closing = _frame(weights)

    def encode(self, part: str, *, continues: bool = False) -> list[int]:
        """Without the opening and the closing tokens. `continues`: it is not a text's first."""
        part = valid_text(part)
        if self._word_piece:
            return list(self._word_piece.encode(part))
        if self._is_unigram:  # transformers splits words there too, and libllama does not
            part = part.replace("\x85", " ")
        if continues:
            return self._vocabulary.encode_continuation(part)
        return self._vocabulary.encode(part, markers=False)

    def around_pair(self) -> list[list[int]]:
        """Before, between and after two texts. RoBERTa doubles its separator."""
        is_doubled = [*map(self._vocabulary.spelling, self.closing)] == ["</s>"]
        return [self.opening, self.closing * (1 + is_doubled), self.closing]


def parts(text: str) -> Iterator[str]:
    """Cut before a space between words, which changes no token. Failing that, cut anywhere."""
    start = 0
    while len(text) - start > PART_CHARACTERS:
        end = start + PART_CHARACTERS
        if words := _UP_TO_LAST_WORD.match(text, start + PART_CHARACTERS // 2, end):
            end = words.end()
        yield text[start:end]
        start = end
    yield text[start:]


def _word_piece(weights: Weights) -> WordPiece | None:
    metadata, vocabulary = weights.header.metadata, weights.vocabulary
    if metadata.get("tokenizer.ggml.model") != "bert":
        return None
    unknown = metadata.get("tokenizer.ggml.unknown_token_id", _BERT_UNKNOWN)
    lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", True)
    return WordPiece(
        {vocabulary.spelling(token): token for token in range(vocabulary.size)},
        unknown=unknown if 0 <= unknown < vocabulary.size else 0,
        lowercase=lowercase,
        strip_accents=metadata.get("tokenizer.ggml.normalizer.strip_accents", lowercase),
    )


def _frame(weights: Weights) -> tuple[list[int], list[int]]:
    """The tokens that libllama puts before and after a text. It has no call that says so."""
    buffer = (llama_cpp.llama_token * 16)()
    vocabulary = llama_cpp.llama_model_get_vocab(weights.pointer)
    assert vocabulary
    framed = buffer[: llama_cpp.llama_tokenize(vocabulary, b"a", 1, buffer, 16, True, False)]
    text = weights.vocabulary.encode("a", markers=False)
    start = framed.index(text[0])
    return framed[:start], framed[start + len(text) :]
