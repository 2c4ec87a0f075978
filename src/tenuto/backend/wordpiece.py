"""BERT's tokenizer, as its models were trained with it.

libllama's own keeps only the first letter of each Korean syllable, and drops the vowels of Indic
scripts, so that different words get the same vector.
"""

import string
import unicodedata
from collections.abc import Iterator, Mapping
from functools import lru_cache

_WORD_START = "\u2581"
_MAX_WORD_LENGTH = 100
_IDEOGRAPHS = (
    (0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF),
    (0x2A700, 0x2B81F), (0x2B920, 0x2CEAF), (0x2F800, 0x2FA1F),
)  # fmt: skip


class WordPiece:
    def __init__(
        self, pieces: Mapping[str, int], unknown: int, *, lowercase: bool, strip_accents: bool
    ) -> None:
        """`pieces` are spelled as in a GGUF."""
        self._pieces, self._unknown = pieces, unknown
        self._lowercase, self._strip_accents = lowercase, strip_accents

    def encode(self, text: str) -> Iterator[int]:
        table = {ord(c): _normalized(c, self._lowercase, self._strip_accents) for c in set(text)}
        for word in text.translate(table).split():
            yield from self._split(word)

    def _split(self, word: str) -> list[int]:
        """The longest piece first. A word with any part that no piece covers is unknown."""
        if len(word) > _MAX_WORD_LENGTH:
            return [self._unknown]
        tokens, prefix = [], _WORD_START
        while word:
            ends = range(len(word), 0, -1)
            end = next((end for end in ends if prefix + word[:end] in self._pieces), 0)
            if not end:
                return [self._unknown]
            tokens.append(self._pieces[prefix + word[:end]])
            word, prefix = word[end:], ""
        return tokens


@lru_cache(maxsize=2**14)
def _normalized(character: str, lowercase: bool, strip_accents: bool) -> str:
    """What stands for `character`, with spaces around it if it is a word by itself."""
    if character in "\t\n\r":
        return " "
    if character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf", "Co"):
        return ""
    text = character
    if strip_accents:
        parts = unicodedata.normalize("NFD", text)
        text = "".join(part for part in parts if unicodedata.category(part) != "Mn")
    return "".join(
        f" {c} " if _stands_alone(c) else c for c in (text.lower() if lowercase else text)
    )


def _stands_alone(character: str) -> bool:
    punctuation = character in string.punctuation or unicodedata.category(character)[0] == "P"
    return punctuation or any(first <= ord(character) <= last for first, last in _IDEOGRAPHS)
