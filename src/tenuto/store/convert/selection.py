"""From an architecture's weights and a checkpoint's tensors to the tensors of a GGUF."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tenuto.backend.quantize import quantize
from tenuto.core.errors import ModelFileError
from tenuto.store.convert.checkpoint import FETCH_AGAIN, StoredTensor, Transposed
from tenuto.store.convert.config import Sizes
from tenuto.store.convert.mixes import Mix
from tenuto.store.convert.quantized import BLOCK
from tenuto.store.convert.tensors import Floats, Source
from tenuto.store.convert.weights import Rows, Weight


@dataclass(frozen=True)
class Selection:
    """Rows of a stored tensor, in a new order. Each value of a vector or a bias is a row."""

    source_name: str
    source: Source
    weight: Weight
    sizes: Sizes
    is_vector: bool = False

    def rows(self) -> Rows:
        """The row numbers. They are not kept, since those of all experts would be large."""
        outer = self.source.shape if self.is_vector else self.source.shape[:-1]
        rows = np.arange(math.prod(outer)).reshape(outer)
        return self.weight.pick(rows, self.sizes) if self.weight.pick else rows

    def columns(self) -> Rows | None:
        pick = None if self.is_vector else self.weight.pick_columns
        return pick(np.arange(self.source.shape[-1]), self.sizes) if pick else None

    @property
    def exact_types(self) -> Sequence[Type] | None:
        """Its source's, as long as the blocks stay whole."""
        types, columns = self.source.exact_types, self.columns()
        if types and columns is not None:
            return types if (np.ptp(columns.reshape(-1, BLOCK) // BLOCK, axis=1) == 0).all() else ()
        return types

    def encode(self, rows: Rows, kind: Type) -> bytes:
        if self.is_vector:
            whole = self.source.rows(0, math.prod(self.source.shape[:-1]))
            values = whole.reshape(-1, 1)[rows]
            return quantize(self.weight.change(values) if self.weight.change else values, kind)
        first, stop, columns = int(rows.min()), int(rows.max()) + 1, self.columns()
        if kind in (self.exact_types or ()):
            blocks = self.source.blocks(first, stop, kind)[rows - first]
            return (blocks if columns is None else blocks[:, columns[::BLOCK] // BLOCK]).tobytes()
        values = self.source.rows(first, stop)[rows - first]
        return quantize(values if columns is None else values[:, columns], kind)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    kind: Type
    source: Selection | Floats

    @property
    def size_bytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))

    @property
    def is_rounded_again(self) -> bool:
        types = self.source.exact_types if isinstance(self.source, Selection) else None
        return types is not None and self.kind not in (*types, Type.F32)


def in_layer(weights: Iterable[Weight], prefix: str, layer: int) -> Iterator[Weight]:
    """`prefix` is the checkpoint's name for the layers."""
    for one in weights:
        other = one.otherwise and next(in_layer([one.otherwise], prefix, layer))
        yield replace(one, layer=layer, source=f"{prefix}.{layer}.{one.source}", otherwise=other)


def plan_tensors(
    weights: Iterable[Weight],
    stored: Mapping[str, Source],
    mix: Mix,
    sizes: Sizes,
    *,
    needs_biases: bool = False,
) -> Iterator[Tensor]:
    """Each weight and its bias, once their shapes have been checked against the config."""
    for usual in weights:
        forms = (form for form in (usual, usual.otherwise) if form)
        weight = next((w for w in forms if w.source + w.suffixes[1] in stored), None)
        if not weight and usual.optional:
            continue
        weight = weight or usual
        name = weight.name if weight.layer is None else f"blk.{weight.layer}.{weight.name}"
        shape, (suffix, source_suffix) = sizes.shape(weight.shape), weight.suffixes
        selection = _select(stored, weight.source + source_suffix, shape, weight, sizes)
        picked = selection.rows().shape + shape[1:][-1:]
        kind = mix.type_of(weight.name, weight.layer or 0, picked, selection.exact_types)
        yield Tensor(name + suffix, picked, kind, selection)
        if (bias := f"{weight.source}.bias") in stored or needs_biases:
            source = take(stored, bias, shape[:-1] or shape)
            selection = Selection(bias, source, weight, sizes, is_vector=True)
            yield Tensor(f"{name}.bias", selection.rows().shape, Type.F32, selection)


def _select(
    stored: Mapping[str, Source], name: str, shape: tuple[int, ...], weight: Weight, sizes: Sizes
) -> Selection:
    if weight.transposed and isinstance(plain := stored.get(name), StoredTensor):
        stored = {name: Transposed(plain)}
    return Selection(name, take(stored, name, shape), weight, sizes, is_vector=len(shape) == 1)


def take(stored: Mapping[str, Source], name: str, shape: tuple[int, ...]) -> Source:
    if name not in stored:
        raise ModelFileError(
            f"The checkpoint lacks the tensor {name}; a shard may be missing. {FETCH_AGAIN}"
        )
    if stored[name].shape != shape:
        raise ModelFileError(
            f"{name} has the shape {stored[name].shape}, and config.json calls for {shape}. "
            "Use the config.json that belongs to these weights."
        )
    return stored[name]
