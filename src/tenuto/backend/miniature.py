"""A model at a smaller scale, to time: its first layers, and a like share of its vocabulary.

It has the model's own matrices, so it suits the same kernels. What it writes is nonsense.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tenuto.formats.header import Header, TensorInfo

_IN_LAYER = re.compile(r"blk\.(\d+)\.(.*)")
_ROW_GROUP = 64  # whether a matrix can be repacked depends on its rows modulo a divisor of this


def layers_for(header: Header, size_bytes: int) -> int:
    """Enough for that size, and for one of each kind of layer. But at most a third of them, so that
    the miniature's file and two loaded copies take no more memory than the model."""
    layers: list[list[TensorInfo]] = [[] for _ in range(max(1, header.get("block_count") // 3))]
    for tensor in header.tensors:
        if 0 <= (index := _layer_of(tensor)) < len(layers):
            layers[index].append(tensor)
    kinds = [{_IN_LAYER.sub(r"\2", tensor.name) for tensor in layer} for layer in layers]
    totals = itertools.accumulate(sum(tensor.size_bytes for tensor in layer) for layer in layers)
    large_enough = next((n for n, total in enumerate(totals, 1) if total >= size_bytes), len(kinds))
    return max(large_enough, *(kinds.index(kind) + 1 for kind in kinds))


def write_miniature(header: Header, layers: int, path: Path) -> None:
    words = header.metadata["tokenizer.ggml.tokens"]
    groups = words * layers // header.get("block_count") // _ROW_GROUP
    kept_words = min(words, max(1, groups) * _ROW_GROUP + words % _ROW_GROUP)
    with closing(gguf.GGUFWriter(path, header.architecture)) as writer:
        writer.add_tokenizer_model("none")
        for key, value in (_keys(header, layers) | {"vocab_size": kept_words}).items():
            writer.add_key_value(f"{header.architecture}.{key}", value, _type_of(value))
        for tensor in _tensors(header, layers, words, kept_words):
            assert tensor.place
            file, start = tensor.place
            data = np.memmap(file, np.uint8, "r", start, tensor.size_bytes)
            rows = data.reshape(*reversed(tensor.shape[1:]), -1)
            writer.add_tensor(tensor.name, rows, raw_dtype=gguf.GGMLQuantizationType(tensor.type))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _keys(header: Header, layers: int) -> dict[str, Any]:
    prefix, count = f"{header.architecture}.", header.get("block_count")
    keys = {
        key.removeprefix(prefix): value
        for key, value in header.metadata.items()
        if key.startswith(prefix) and value not in ((), "")
    }
    keys.pop("nextn_predict_layers", None)  # those are the last
    keys.pop("attention.shared_kv_layers", None)  # and so are these
    by_layer = {k: v[:layers] for k, v in keys.items() if isinstance(v, tuple) and len(v) == count}
    return keys | by_layer | {"block_count": layers}


def _type_of(value: object) -> gguf.GGUFValueType:
    """A header keeps no types, and libllama wants its counts unsigned."""
    if type(value) is int and 0 <= value < 2**32:
        return gguf.GGUFValueType.UINT32
    return gguf.GGUFValueType.get_type(list(value) if isinstance(value, tuple) else value)


def _tensors(header: Header, layers: int, words: int, kept_words: int) -> Iterator[TensorInfo]:
    for tensor in header.tensors:
        if _layer_of(tensor) < 0 and tensor.shape[-1] == words:
            shape = (*tensor.shape[:-1], kept_words)
            yield replace(tensor, shape=shape, size_bytes=tensor.size_bytes // words * kept_words)
        elif _layer_of(tensor) < layers:
            yield tensor


def _layer_of(tensor: TensorInfo) -> int:
    """-1 if it is in none."""
    return int(match[1]) if (match := _IN_LAYER.fullmatch(tensor.name)) else -1
