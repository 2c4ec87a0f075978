"""The GGUF that a repaired header describes. It exists only while it is read.

on disk    [header  ][a][images][b]
as read    [header'   ][a][b]
"""

import re
import struct
from array import array
from bisect import bisect_right
from collections.abc import Mapping
from io import BufferedReader
from typing import Any, NamedTuple

from tenuto import _native
from tenuto.formats.header import ARRAY, STRING, Header

_ALIGNMENT = 32
_SCALARS = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}  # a gguf_type and its format
_ITEMS = _SCALARS | {int: (5, "i")}
_ARRAY_HEAD = struct.Struct("<IIQ")  # ARRAY, the type of its items, their number
_TOKENS, _TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_BYTE_TOKEN = 6


class _Piece(NamedTuple):
    start: int
    content: bytes | range  # the latter in the file on disk


class RepairedFile:
    def __init__(
        self, header: Header, file: BufferedReader, stand_ins: Mapping[str, bytes] = {}
    ) -> None:
        """A tensor in `stand_ins` starts with those bytes, and the rest of it is arbitrary."""
        self._header, self._file = header, file
        keys = [key for key in header.metadata if key != "general.alignment"]
        parts = [_start(len(header.tensors), len(keys))]
        parts += [_string(key) + self._value(key) for key in keys]
        tensors, end = [], 0
        for tensor in header.tensors:
            rank = len(tensor.shape)
            layout = struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.type, end)
            parts += [_string(tensor.name), layout]
            stored = range(tensor.offset_bytes, tensor.offset_bytes + tensor.size_bytes)
            tensors.append(_Piece(end, stand_ins.get(tensor.name, stored)))
            end += _padded(tensor.size_bytes)
        head = b"".join(parts)
        shifted = (_Piece(start + _padded(len(head)), content) for start, content in tensors)
        self._pieces = [_Piece(0, head), *shifted]
        self.size_bytes = _padded(len(head)) + end

    def read_into(self, buffer: memoryview, position: int) -> int:
        """Returns how many bytes that were: as many as fit, but of one piece only."""
        index = bisect_right(self._pieces, position, key=lambda piece: piece.start)
        start, content = self._pieces[index - 1]
        end = self._pieces[index].start if index < len(self._pieces) else self.size_bytes
        count = max(0, min(len(buffer), end - position))
        wanted = content[position - start : position - start + count]
        if isinstance(wanted, bytes):
            buffer[: len(wanted)] = wanted
        elif wanted:
            self._file.seek(wanted.start)
            if self._file.readinto(buffer[: len(wanted)]) < len(wanted):
                return 0
        return count

    def _value(self, key: str) -> bytes:
        value = self._header.metadata[key]
        if not (span := self._header.spans.get(key)):
            return _encoded(value)
        self._file.seek(span.start)
        stored = self._file.read(len(span))
        if stored[0] != ARRAY:
            return stored
        cut = _first_items(stored, value if isinstance(value, int) else len(value))
        is_sentencepiece = self._header.metadata.get("tokenizer.ggml.model") != "gpt2"
        return self._with_byte_tokens(cut) if key == _TOKEN_TYPES and is_sentencepiece else cut

    def _with_byte_tokens(self, stored: bytes) -> bytes:
        """From a tokenizer.json, Ollama takes `<0x0A>` for a word, and not for a byte."""
        types = array("i", stored[_ARRAY_HEAD.size :])
        if _BYTE_TOKEN not in types and _TOKENS in self._header.spans:
            tokens, at = self._value(_TOKENS), _ARRAY_HEAD.size
            for index in range(len(types)):
                start = at + 8
                at = start + int.from_bytes(tokens[at:start], "little")
                if at - start == 6 and re.fullmatch(rb"<0x[0-9A-F]{2}>", tokens[start:at]):
                    types[index] = _BYTE_TOKEN
        return stored[: _ARRAY_HEAD.size] + types.tobytes()


def without_weights(architecture: str) -> bytes:
    """A GGUF that names an architecture, and holds nothing else."""
    return _start(0, 1) + _string("general.architecture") + _encoded(architecture)


def _start(tensors: int, keys: int) -> bytes:
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def _first_items(stored: bytes, count: int) -> bytes:
    _, kind, length = _ARRAY_HEAD.unpack_from(stored)
    if count >= length:
        return stored
    items = stored[_ARRAY_HEAD.size :]
    end = _native.skip_strings(items, count)[0] if kind == STRING else len(items) // length * count
    return _ARRAY_HEAD.pack(ARRAY, kind, count) + items[:end]


def _encoded(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, tuple):
        kind, code = _ITEMS[type(value[0]) if value else int]
        return _ARRAY_HEAD.pack(ARRAY, kind, len(value)) + struct.pack(code * len(value), *value)
    kind, code = _SCALARS[type(value)]
    return struct.pack(f"<I{code}", kind, value)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data


def _padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _ALIGNMENT
