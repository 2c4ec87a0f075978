"""A checkpoint's MTP head, which the GGUF has as one more layer."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.store.convert.checkpoint import StoredTensor
from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes, text_config
from tenuto.store.convert.methods import gather
from tenuto.store.convert.mixes import Mix
from tenuto.store.convert.selection import Tensor, in_layer, plan_tensors
from tenuto.store.convert.weights import Architecture, Weight, plus_one

_PREFIX = re.compile(r"^(model\.)?mtp\.")  # under which the model itself ignores them
_AROUND_ITS_LAYER = (
    Weight("nextn.eh_proj", "head.fc", "hidden 2*hidden"),
    Weight("nextn.enorm", "head.pre_fc_norm_embedding", "hidden", change=plus_one),
    Weight("nextn.hnorm", "head.pre_fc_norm_hidden", "hidden", change=plus_one),
    Weight("nextn.shared_head_norm", "head.norm", "hidden", change=plus_one),
)


def head_tensors(
    architecture: Architecture,
    config: Mapping[str, Any],
    stored: Mapping[str, StoredTensor],
    mix: Mix,
    *,
    is_here: bool,
) -> list[Tensor]:
    """None at all, unless the head is whole: the model writes the same text without it."""

    def last(weight: Weight) -> Weight:
        other = weight.otherwise and last(weight.otherwise)
        return replace(weight, layer=sizes.layers, otherwise=other)

    sizes = Sizes.of(CheckpointConfig({**architecture.defaults, **text_config(config)}))
    own = {_PREFIX.sub("head.", name): one for name, one in stored.items() if _PREFIX.match(name)}
    weights = (*_AROUND_ITS_LAYER, *in_layer(architecture.head, "head.layers", 0))
    if architecture.head:
        with suppress(ModelFileError, UnsupportedModelError):
            sources = gather(own, config, is_here=is_here)
            return list(plan_tensors(map(last, weights), sources, mix, sizes))
    return []


def with_head(settings: Metadata) -> Metadata:
    return settings | {
        "block_count": settings["block_count"] + 1,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [*settings["attention.recurrent_layers"], False],
    }
