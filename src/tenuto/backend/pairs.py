"""BERT marks a pair's second text by adding another vector to each of its tokens. libllama always
adds the first text's, so the tokens are given to it as vectors, with the difference."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tenuto.formats.header import Header, TensorInfo


class PairVectors:
    def __init__(self, header: Header, tokens: TensorInfo, types: TensorInfo) -> None:
        self._kind, self._table = tokens.type, _rows(header, tokens)
        first, second = _floats(_rows(header, types)[:2], types.type)
        self._difference = second - first

    @classmethod
    def of(cls, header: Header) -> "PairVectors | None":
        tensors = {tensor.name: tensor for tensor in header.tensors}
        tokens, types = tensors.get("token_embd.weight"), tensors.get("token_types.weight")
        has_two = types and types.shape[1:] > (1,) and not header.paths[1:]
        return cls(header, tokens, types) if tokens and types and has_two else None

    def of_all(self, pairs: Sequence[Sequence[int]], seconds: Sequence[int]) -> NDArray[np.float32]:
        each = [_floats(self._table[list(pair)], self._kind) for pair in pairs]
        for vectors, second in zip(each, seconds, strict=True):
            vectors[second:] += self._difference
        return np.concatenate(each)


def _rows(header: Header, tensor: TensorInfo) -> NDArray[np.uint8]:
    data = np.fromfile(header.paths[0], np.uint8, tensor.size_bytes, offset=tensor.offset_bytes)
    return data.reshape(tensor.shape[1], -1)


def _floats(rows: NDArray[np.uint8], kind: int) -> NDArray[np.float32]:
    import gguf  # which is slow to import

    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType(kind)), np.float32)
