"""Whether a GGUF is a LoRA adapter that fits a model. libllama ends the process on some that do
not, and quietly leaves parts of others out."""

from tenuto.core.errors import UnsupportedModelError
from tenuto.formats.header import TENSOR_TYPES, Header, TensorInfo

_TYPES = ("F32", "F16", "BF16", "Q8_0")
_ALPHA = "adapter.lora.alpha"


def is_adapter(header: Header) -> bool:
    return header.metadata.get("general.type") == "adapter" or "adapter.type" in header.metadata


def for_another_base(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This adapter was made for another model: {reason}. Use the base that it was trained on."
    )


def cannot_apply(feature: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Tenuto cannot apply an adapter with {feature}. Merge it into its base (in PEFT: "
        "merge_and_unload, then save_pretrained), and pull the result."
    )


def check_fits(adapter: Header, base: Header) -> None:
    metadata = adapter.metadata
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        raise UnsupportedModelError(
            "This file is not a LoRA adapter. Give an adapter's GGUF, or a folder from PEFT."
        )
    if adapter.architecture != base.architecture:
        names = f"{adapter.architecture!r:.40}, and this one is {base.architecture!r:.40}"
        raise for_another_base(f"its architecture is {names}")
    if "adapter.alora.invocation_tokens" in metadata:
        raise cannot_apply("invocation tokens")
    if _ALPHA in metadata and (type(metadata[_ALPHA]), len(adapter.spans[_ALPHA])) != (float, 8):
        raise cannot_apply("an alpha that is no float32")
    own, weights = ({tensor.name: tensor for tensor in one.tensors} for one in (adapter, base))
    for name in own:
        target, _, half = name.rpartition(".")
        a, b = own.get(f"{target}.lora_a"), own.get(f"{target}.lora_b")
        is_tied = target == "token_embd.weight" and "output.weight" not in weights
        if half not in ("lora_a", "lora_b") or not (a and b) or is_tied:
            raise cannot_apply(f"the tensor {name:.80}")
        if target not in weights:
            raise for_another_base(f"this one has no {target:.80}")
        _check_pair(a, b, weights[target])


def _check_pair(a: TensorInfo, b: TensorInfo, weight: TensorInfo) -> None:
    if not {TENSOR_TYPES[a.type].name, TENSOR_TYPES[b.type].name} <= set(_TYPES):
        raise cannot_apply(f"other types than {', '.join(_TYPES)}")
    if not (len(a.shape) == len(b.shape) > 1):
        raise cannot_apply(f"the tensor {a.name:.80}")
    is_table = weight.name == "token_embd.weight"
    rank, shape = (
        (a.shape[0], (b.shape[1], a.shape[1]))
        if is_table
        else (a.shape[1], (a.shape[0], *b.shape[1:]))
    )
    if not 0 < rank == b.shape[0] or a.shape[2:] != b.shape[2:]:
        raise cannot_apply(f"the tensor {a.name:.80}")
    if shape != weight.shape:
        raise for_another_base(f"its {weight.name} is {shape}, and this one's is {weight.shape}")
