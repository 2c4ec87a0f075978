"""What the converter reads from: a tensor of a checkpoint, whatever its form on disk.

A tensor is read as a matrix, a few rows at a time. Its rows are all its axes but the last.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from tenuto.core.errors import ModelFileError

Floats: TypeAlias = NDArray[np.float32]
Blocks: TypeAlias = NDArray[np.uint8]  # rows, the blocks of a row, a block's bytes

# The parts of a checkpoint that do not write text, and what follows from its config.
_UNUSED = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector"
    r"|vision_model|connector|mtp|masked_embedding)\.|.*\.(inv_freq|input_scale|k_scale|v_scale)$"
)
_TEXT_MODEL = re.compile(r"^(model\.(language|text)_model\.|language_model\.model\.)")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")


class Source(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def exact_types(self) -> Sequence[Type] | None:
        """Those that hold its values, smallest first. None if it has not been quantized."""

    def rows(self, start: int, stop: int) -> Floats: ...

    def blocks(self, start: int, stop: int, kind: Type) -> Blocks:
        """The same rows in one of its `exact_types`."""


@dataclass(frozen=True)
class Stack:
    """Experts that are stored one by one, as one tensor."""

    parts: Sequence[Source]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.parts), *self.parts[0].shape)

    @property
    def exact_types(self) -> Sequence[Type] | None:
        each = [part.exact_types for part in self.parts]
        if all(types is None for types in each):
            return None
        return [kind for kind in each[0] or () if all(kind in (types or ()) for types in each)]

    def rows(self, start: int, stop: int) -> Floats:
        parts = spans(start, stop, math.prod(self.shape[1:-1]))
        return np.concatenate([self.parts[i].rows(a, b) for i, a, b in parts])

    def blocks(self, start: int, stop: int, kind: Type) -> Blocks:
        parts = spans(start, stop, math.prod(self.shape[1:-1]))
        return np.concatenate([self.parts[i].blocks(a, b, kind) for i, a, b in parts])


def spans(start: int, stop: int, each: int) -> Iterator[tuple[int, int, int]]:
    """Where a run of rows lies in matrices of `each` rows: a matrix, and a run of its own."""
    for i in range(start // each, -(-stop // each)):
        yield i, max(start - i * each, 0), min(stop - i * each, each)


def plain_name(name: str) -> str | None:
    """The name that a model with no other parts would have for a tensor. None if it is unused."""
    if _UNUSED.match(name):
        return None
    name = _TEXT_MODEL.sub("model.", name).removeprefix("language_model.")
    name = re.sub(r"(?<=_proj)_(bias|blocks|scales)$", r".\1", name)
    return f"{name}.weight" if name.endswith("_proj") else name


def stacked(sources: Mapping[str, Source]) -> dict[str, Source]:
    """`experts.7.up_proj.weight` becomes a part of `experts.up_proj.weight`."""
    whole: dict[str, Source] = {}
    experts = defaultdict[str, dict[int, Source]](dict)
    for name, source in sources.items():
        if match := _EXPERT.fullmatch(name):
            experts[f"{match[1]}.{match[3]}"][int(match[2])] = source
        else:
            whole[name] = source
    for name, parts in experts.items():
        if max(parts) >= len(parts) or len({part.shape for part in parts.values()}) > 1:
            raise ModelFileError(
                f"Some experts of {name:.80} are missing or misshapen; a shard may be missing. "
                "Download the checkpoint again."
            )
        whole[name] = Stack([parts[i] for i in range(len(parts))])
    return whole
