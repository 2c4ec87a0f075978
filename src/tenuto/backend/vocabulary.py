"""Implements the `Vocabulary` protocol on libllama. Any thread may use it."""

import ctypes
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import zip_longest
from typing import Any

import llama_cpp

from tenuto import _native
from tenuto.backend import library
from tenuto.backend.model_file import load_model
from tenuto.core.errors import ModelFileError
from tenuto.core.vocabulary import InfillTokens
from tenuto.formats.header import Header

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_BATCH = 256

# A user-defined token may be a marker (`</think>`), or ordinary text that was added to the
# vocabulary: a word, a run of spaces or, in Gemma's, an HTML tag. Nothing but its spelling tells.
_BRACKETED = re.compile(r"[<\[].|.[>\]]")
_HTML_TAG = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|span|strong"
    r"|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


class LlamaVocabulary:
    """A view of a `llama_vocab`, valid for as long as the model that owns it is loaded."""

    def __init__(self, pointer: llama_cpp.llama_vocab_p, metadata: Mapping[str, Any] = {}) -> None:
        self._pointer = pointer
        is_qwens = metadata.get("tokenizer.ggml.pre") in ("qwen2", "qwen35")
        self._composes = metadata.get("tokenizer.ggml.normalizer.nfc", is_qwens) is True
        self.size: int = llama_cpp.llama_vocab_n_tokens(pointer)
        self.bos = self._known(llama_cpp.llama_vocab_bos(pointer))
        self.eos = self._known(llama_cpp.llama_vocab_eos(pointer))
        self.wants_bos = self.bos is not None and llama_cpp.llama_vocab_get_add_bos(pointer)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end an answer."""
        candidates = {
            *self._special,
            self.eos,
            self._known(llama_cpp.llama_vocab_eot(self._pointer)),
        }
        return frozenset(
            token
            for token in candidates
            if token is not None and llama_cpp.llama_vocab_is_eog(self._pointer, token)
        )

    @cached_property
    def infill(self) -> InfillTokens:
        names = ("pre", "suf", "mid", "rep", "sep")
        found = (getattr(llama_cpp, f"llama_vocab_fim_{name}")(self._pointer) for name in names)
        return InfillTokens(*map(self._known, found))

    @cached_property
    def markers(self) -> Mapping[str, int]:
        return {
            text: token
            for token, text in self._special_spellings.items()
            if self._special[token] & _CONTROL
            or (_BRACKETED.search(text) and not _HTML_TAG.fullmatch(text))
        }

    def piece(self, token: int) -> bytes:
        self._check(token)
        capacity = 64
        while True:
            buffer = ctypes.create_string_buffer(capacity)
            length = llama_cpp.llama_token_to_piece(
                self._pointer, token, buffer, capacity, 0, False
            )
            if length >= 0:
                return buffer.raw[:length]
            capacity = -length

    def spelling(self, token: int) -> str:
        """The token's entry in the vocabulary. For a marker, this is how a template writes it."""
        self._check(token)
        entry: bytes = llama_cpp.llama_vocab_get_text(self._pointer, token)
        return entry.decode(errors="replace")

    def encode(self, text: str, *, markers: bool) -> list[int]:
        if self._composes and not unicodedata.is_normalized("NFC", text):
            return self._encode_composed(text, markers)
        tokens = self._tokenize(text, parse_special=markers)
        return tokens if markers else self._spell_out(text, tokens, continues=False)

    def encode_continuation(self, text: str) -> list[int]:
        return self._spell_out(text, self._tokenize_continuation(text), continues=True)

    def _encode_composed(self, text: str, markers: bool) -> list[int]:
        """Qwen's tokenizer applies NFC, and libllama's does not. Markers are found before it,
        since it could make one, or join one with the accent after it."""
        present = sorted((one for one in self.markers if markers and one in text), key=len)
        parts = re.split(f"({'|'.join(map(re.escape, present[::-1])) or '(?!)'})", text)
        tokens: list[int] = []
        for plain, marker in zip_longest(parts[::2], parts[1::2]):
            tokens += self.encode(unicodedata.normalize("NFC", plain), markers=False)
            tokens += [self.markers[marker]] if marker else []
        return tokens

    def _spell_out(self, text: str, tokens: list[int], *, continues: bool) -> list[int]:
        """libllama always matches user-defined markers, so cut the text inside them."""
        found = map(self.spelling, self._marker_tokens.intersection(tokens))
        cuts = [
            f"(?<={re.escape(s[0])})(?={re.escape(s[1:])})" for s in found if s[1:] and s in text
        ]
        if not cuts:
            return tokens
        spelled = []
        for part in re.split("|".join(cuts), text):
            tokens = self._tokenize_continuation(part) if continues else self._tokenize(part)
            spelled += self._spell_out(part, tokens, continues=continues)
            continues = True
        return spelled

    def _tokenize_continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. A newline, removed again, takes that space."""
        lead, tokens = self._tokenize("\n"), self._tokenize("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._tokenize(text)

    def _tokenize(self, text: str, *, parse_special: bool = False) -> list[int]:
        """libllama takes time by the square of the special tokens in a text, so it gets batches.
        Neighbouring ones share such a token, which may swallow the white space on either side."""
        tokens: list[int] = []
        start, count, due = 0, 0, _BATCH
        for end in _ends_of(self._matched(parse_special), text) if len(text) > _BATCH else ():
            if (count := count + 1) == due:
                *batch, last = self._tokenize_whole(text[start:end], parse_special)
                if last in self._special and text.endswith(shared := self.spelling(last), 0, end):
                    tokens += batch
                    start, count, due = end - len(shared), 0, _BATCH
                else:  # some plain text is left over there
                    due *= 2
        return tokens + self._tokenize_whole(text[start:], parse_special)

    def _matched(self, parse_special: bool) -> Iterator[str]:
        """The spellings at which libllama cuts a text."""
        for token, spelling in self._special_spellings.items():
            if parse_special or not self._special[token] & _CONTROL:
                yield spelling

    def _tokenize_whole(self, text: str, parse_special: bool) -> list[int]:
        data = text.encode()
        capacity = len(data) + 8
        while True:
            buffer = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(
                self._pointer, data, len(data), buffer, capacity, False, parse_special
            )
            if count >= 0:
                return buffer[:count]
            capacity = -count

    @cached_property
    def _special(self) -> dict[int, int]:
        """The attributes of each special token. libllama has no list of them, hence the scan."""
        get_attributes = library.address("llama_vocab_get_attr")
        return _native.tokens_with(_SPECIAL, get_attributes, self._pointer, self.size)

    @cached_property
    def _special_spellings(self) -> dict[int, str]:
        return {token: text for token in self._special if (text := self.spelling(token))}

    @cached_property
    def _marker_tokens(self) -> frozenset[int]:
        return frozenset(self.markers.values())

    def _known(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None

    def _check(self, token: int) -> None:
        if self._known(token) is None:  # libllama would end the process
            raise IndexError(f"There is no token {token} in a vocabulary of {self.size}.")


def _ends_of(spellings: Iterable[str], text: str) -> Iterator[int]:
    """Each place but the last where one of `spellings` ends, and none reaches across."""
    present = sorted((one for one in spellings if one in text), key=len, reverse=True)
    end = 0
    for match in re.finditer(f"(?=({'|'.join(map(re.escape, present)) or '(?!)'}))", text):
        if 0 < end <= match.start():
            yield end
        end = max(end, match.end(1))


@contextmanager
def read_vocabulary(header: Header) -> Iterator[LlamaVocabulary]:
    """Without the weights, of a file that has passed its trial."""
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    with library.logged_errors() as errors:
        model = load_model(header, params)
    if not model:
        cause = f"Cannot load {header.paths[0]}: {' '.join(errors[:1])}."
        raise ModelFileError(f"{cause} Get the file again.")
    try:
        pointer = llama_cpp.llama_model_get_vocab(model)
        assert pointer
        yield LlamaVocabulary(pointer, header.metadata)
    finally:
        llama_cpp.llama_model_free(model)
