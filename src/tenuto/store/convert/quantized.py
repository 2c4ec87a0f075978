"""Weights that were quantized for another engine. Most are a scale times a small whole number:

    value = scale[row, group] * (code[row, column] - zero[row, group])

ggml's simplest types have that form too, so the codes move over as they are.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from tenuto.core.errors import ModelFileError
from tenuto.store.convert.checkpoint import FETCH_AGAIN, StoredTensor
from tenuto.store.convert.tensors import Blocks, Floats

BLOCK = 32  # values with one scale, in the types used here
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of 8 neighbours is


@dataclass(frozen=True, kw_only=True)
class Integers(ABC):
    """A matrix of codes. A subclass knows how they are packed."""

    shape: tuple[int, int]
    bits: int
    groups: int  # in a row
    is_symmetric: bool  # every zero is the middle code
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None = None
    group_index: StoredTensor | None = None  # each column's group, unless they are in order

    @abstractmethod
    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]: ...

    @abstractmethod
    def read_zeros(self, start: int, stop: int) -> NDArray[np.uint8]: ...

    @abstractmethod
    def read_scales(self, start: int, stop: int) -> Floats: ...

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def exact_types(self) -> Sequence[Type]:
        if self.group_index or self.shape[1] % (self.groups * BLOCK):
            return ()
        fits = {
            Type.Q4_0: self.bits < 4 or (self.bits == 4 and self.is_symmetric),
            Type.Q4_1: self.bits <= 4,
            Type.Q8_0: self.bits < 8 or self.is_symmetric,
        }
        return [kind for kind, holds in fits.items() if holds]

    def rows(self, start: int, stop: int) -> Floats:
        width = self.shape[1]
        group = np.arange(width) // -(-width // self.groups)
        if self.group_index:
            group = self.group_index.raw(0, 1)[0]
        codes = self.read_codes(start, stop).astype(np.float32)
        zeros, scales = self._zeros(start, stop), self.read_scales(start, stop)
        values: Floats = (codes - zeros[:, group]) * scales[:, group]
        return values

    def blocks(self, start: int, stop: int, kind: Type) -> Blocks:
        repeats = self.shape[1] // self.groups // BLOCK
        codes = self.read_codes(start, stop).reshape(stop - start, -1, BLOCK)
        zeros = self._zeros(start, stop).repeat(repeats, 1)[..., None]
        scales = self.read_scales(start, stop).repeat(repeats, 1)[..., None]
        if kind == Type.Q8_0:
            fields = [self._halves(scales), codes - zeros]  # which wraps around to an int8
        elif kind == Type.Q4_0:
            fields = [self._halves(scales), _nibbles(codes + (8 - zeros))]
        else:
            fields = [self._halves(scales), self._halves(-scales * zeros), _nibbles(codes)]
        return np.concatenate(fields, axis=-1)

    def _zeros(self, start: int, stop: int) -> NDArray[np.uint8]:
        if self.is_symmetric:
            return np.full((stop - start, self.groups), self.middle, np.uint8)
        return self.read_zeros(start, stop)

    def _halves(self, values: NDArray[Any]) -> Blocks:
        if np.abs(values).max() > np.finfo(np.float16).max:
            raise ModelFileError(f"{self.scales.name} holds impossible scales. {FETCH_AGAIN}")
        return values.astype("<f2").view(np.uint8)


@dataclass(frozen=True, kw_only=True)
class Gptq(Integers):
    """All three tensors are transposed. A word holds codes of one row, or zeros of one group."""

    zero_offset: int = 0  # the first version stores each zero less one

    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        return unpack(self.codes.raw_columns(start, stop).T, self.bits)

    def read_zeros(self, start: int, stop: int) -> NDArray[np.uint8]:
        assert self.zeros
        stored = unpack(self.zeros.raw(0, self.groups), self.bits)[:, start:stop].T
        return (stored + np.uint8(self.zero_offset)) & np.uint8(2**self.bits - 1)

    def read_scales(self, start: int, stop: int) -> Floats:
        return self.scales.floats(self.scales.raw_columns(start, stop)).T


@dataclass(frozen=True, kw_only=True)
class Awq(Gptq):
    """A word holds 8 rows' codes of one column, interleaved."""

    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self._rows_of(self.codes, start, stop)

    def read_zeros(self, start: int, stop: int) -> NDArray[np.uint8]:
        assert self.zeros
        return self._rows_of(self.zeros, start, stop)

    def _rows_of(self, tensor: StoredTensor, start: int, stop: int) -> NDArray[np.uint8]:
        words = tensor.raw_columns(start // 8, -(-stop // 8))
        codes = unpack(words, 4).reshape(len(words), -1, 8)[..., _AWQ_ORDER]
        return codes.reshape(len(words), -1).T[start % 8 :][: stop - start]


@dataclass(frozen=True, kw_only=True)
class Compressed(Integers):
    """compressed-tensors: rows of packed words, or of signed bytes."""

    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self._codes_in(self.codes.raw(start, stop))[:, : self.shape[1]]

    def read_zeros(self, start: int, stop: int) -> NDArray[np.uint8]:
        assert self.zeros
        return self._codes_in(self.zeros.raw(0, self.zeros.shape[0]).T).T[start:stop]

    def read_scales(self, start: int, stop: int) -> Floats:
        if math.prod(self.scales.shape) == 1:
            return self.scales.rows(0, 1).repeat(stop - start, 0)
        return self.scales.rows(start, stop)

    def _codes_in(self, stored: NDArray[Any]) -> NDArray[np.uint8]:
        if stored.dtype == np.int8:
            return stored.view(np.uint8) + np.uint8(self.middle)
        return unpack(stored, self.bits)


@dataclass(frozen=True)
class Fp8:
    """Floats of 8 bits, with a scale for each tile. No type that we compute with holds them."""

    codes: StoredTensor
    scales: StoredTensor
    tile: tuple[int, int]
    exact_types: Sequence[Type] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def rows(self, start: int, stop: int) -> Floats:
        (height, width), columns = self.tile, np.arange(self.shape[1])
        scales = self.scales.rows(0, math.prod(self.scales.shape[:-1]))
        scales = scales.reshape(-(-self.shape[0] // height), -1)[np.arange(start, stop) // height]
        values: Floats = _e4m3()[self.codes.raw(start, stop)] * scales[:, columns // width]
        return self.codes.finite(values)

    def blocks(self, start: int, stop: int, kind: Type) -> Blocks:
        raise ValueError(f"{kind.name} does not hold them")


@dataclass(frozen=True)
class Mxfp4:
    """gpt-oss's experts. ggml has this very type, with the codes of a block in another order."""

    codes: StoredTensor
    scales: StoredTensor
    exact_types: Sequence[Type] = (Type.MXFP4,)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.scales.shape[-1] * BLOCK)

    def rows(self, start: int, stop: int) -> Floats:
        blocks = self.blocks(start, stop, Type.MXFP4).reshape(stop - start, -1)
        return self.codes.finite(gguf.dequantize(blocks, Type.MXFP4))

    def blocks(self, start: int, stop: int, kind: Type) -> Blocks:
        scales = self.scales.raw(start, stop)[..., None]
        in_row = scales.shape[1]
        codes = unpack(self.codes.raw(start * in_row, stop * in_row), 4)
        return np.concatenate([scales, _nibbles(codes.reshape(-1, in_row, BLOCK))], axis=-1)


def unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The codes in each row of little-endian words, lowest bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits:  # some straddle two bytes
        count = data.shape[1] * 8 // bits * bits
        digits = np.unpackbits(data, -1, count, "little").reshape(len(data), -1, bits)
        return np.packbits(digits, axis=-1, bitorder="little")[..., 0]
    codes = [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(codes, axis=-1).reshape(len(data), -1)


def _nibbles(codes: NDArray[np.uint8]) -> Blocks:
    """ggml puts a block's first half in the low nibbles, and its second in the high ones."""
    return codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << np.uint8(4)


@cache
def _e4m3() -> Floats:
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)
