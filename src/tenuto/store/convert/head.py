"""A checkpoint's MTP head, which the GGUF has as one more layer."""

from collections.abc import Mapping
from dataclasses import replace

from tenuto.core.errors import ModelFileError
from tenuto.store.convert.config import Metadata, Sizes
from tenuto.store.convert.mixes import Mix
from tenuto.store.convert.selection import Tensor, in_layer, plan_tensors
from tenuto.store.convert.tensors import Source
from tenuto.store.convert.weights import Architecture, Weight, plus_one

_AROUND_ITS_LAYER = (
    Weight("nextn.eh_proj", "mtp.fc", "hidden 2*hidden"),
    Weight("nextn.enorm", "mtp.pre_fc_norm_embedding", "hidden", change=plus_one),
    Weight("nextn.hnorm", "mtp.pre_fc_norm_hidden", "hidden", change=plus_one),
    Weight("nextn.shared_head_norm", "mtp.norm", "hidden", change=plus_one),
)


def head_tensors(
    architecture: Architecture, sources: Mapping[str, Source], mix: Mix, sizes: Sizes
) -> list[Tensor]:
    """None at all, unless the head is whole: the model writes the same text without it."""

    def last(weight: Weight) -> Weight:
        other = weight.otherwise and last(weight.otherwise)
        return replace(weight, layer=sizes.layers, otherwise=other)

    weights = (*_AROUND_ITS_LAYER, *in_layer(architecture.head, "mtp.layers", 0))
    try:
        return (
            list(plan_tensors(map(last, weights), sources, mix, sizes)) if architecture.head else []
        )
    except ModelFileError:
        return []


def with_head(settings: Metadata) -> Metadata:
    return settings | {
        "block_count": settings["block_count"] + 1,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [*settings["attention.recurrent_layers"], False],
    }
