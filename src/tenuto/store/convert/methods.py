"""Recognizes how a checkpoint was quantized, and gathers the tensors that make up each weight."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.core.files import MALFORMED
from tenuto.store.convert.checkpoint import FETCH_AGAIN, StoredTensor
from tenuto.store.convert.quantized import Awq, Compressed, Fp8, Gptq, Integers, Mxfp4
from tenuto.store.convert.tensors import Source, plain_name, stacked

_METHODS = ("gptq", "awq", "auto-round", "compressed-tensors", "fp8", "mxfp4")
_COMPRESSED_FORMATS = ("pack", "int", "float", "naive", "mixed")
_PARTS = (
    "qweight", "qzeros", "scales", "g_idx", "blocks", "weight", "weight_packed", "weight_scale",
    "weight_scale_inv", "weight_zero_point", "weight_shape", "weight_g_idx",
)  # fmt: skip


class PrequantizedError(UnsupportedModelError):
    """A checkpoint was quantized for another engine, with a `method` that we do not read."""

    def __init__(self, method: str) -> None:
        super().__init__(method)
        self.method = method

    def __str__(self) -> str:
        return (
            f"This checkpoint is quantized with {self.method}, which Tenuto cannot convert. "
            "Use a GGUF build of the model, or its unquantized checkpoint."
        )


@dataclass(frozen=True)
class Method:
    """What config.json says of most weights. Each weight's own tensors have the last word."""

    bits: int = 4
    is_symmetric: bool = True
    zero_offset: int = 0
    tile: tuple[int, int] | None = None


def read_method(config: Mapping[str, Any]) -> Method:
    """Raises a PrequantizedError for a method that cannot be converted."""
    given = config.get("quantization_config") or config.get("quantization")
    if not given:
        return Method()
    details = given if isinstance(given, Mapping) else {}
    name = str(details.get("quant_method") or "another engine's method")[:40]
    method = name.lower().removeprefix("intel/").replace("_", "-")
    if method not in _METHODS:
        raise PrequantizedError(name)
    try:
        return _compressed(details) if method == "compressed-tensors" else _other(method, details)
    except (*MALFORMED, StopIteration) as error:
        raise ModelFileError(
            f"The quantization_config in config.json is damaged. {FETCH_AGAIN}"
        ) from error


def _other(method: str, details: Mapping[str, Any]) -> Method:
    keys = ("packing_format", "checkpoint_format", "format", "version", "backend", "data_type")
    variant = " ".join(str(details.get(key, "")) for key in keys).lower()
    for other in ("marlin", "gemv", "bitblas", "mx_fp", "nv_fp"):
        if other in variant:
            raise PrequantizedError(f"{method} in its {other} form")
    is_v2 = "gptq_v2" in variant or ("gptqmodel" in variant and method == "auto-round")
    is_plain = details.get("packing_format") == "auto_round"
    height, width = details.get("weight_block_size") or (0, 0)
    return Method(
        bits=int(details.get("bits", 4)),
        is_symmetric=bool(details.get("sym", not details.get("zero_point", method == "awq"))),
        zero_offset=0 if is_v2 or is_plain else 1,
        tile=(int(height), int(width)) if height > 0 < width else None,
    )


def _compressed(details: Mapping[str, Any]) -> Method:
    groups = details["config_groups"].values()
    for form in (details["format"], *filter(None, (group.get("format") for group in groups))):
        if form.partition("-")[0] not in _COMPRESSED_FORMATS:
            raise PrequantizedError(f"compressed-tensors in its {form:.40} form")
    if details.get("transform_config"):
        raise PrequantizedError("compressed-tensors and a rotation of its weights")
    weights = next(group["weights"] for group in groups if group["weights"])
    height, width = weights.get("block_structure") or (0, 0)
    tile = (int(height), int(width)) if height > 0 < width else None
    return Method(int(weights["num_bits"]), bool(weights.get("symmetric", True)), tile=tile)


def gather(
    stored: Mapping[str, StoredTensor], config: Mapping[str, Any], *, is_here: bool = True
) -> dict[str, Source]:
    """The weights that write text, by their plain names.

    Unless the checkpoint `is_here`, only its headers are known, and the config is believed.
    """
    method, sources = read_method(config), dict[str, Source]()
    layers: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in stored.items():
        if plain := plain_name(name):
            layer, _, part = plain.rpartition(".")
            if part in _PARTS:
                layers.setdefault(layer, {})[part] = tensor
            else:
                sources[plain] = tensor
    for layer, parts in layers.items():
        try:
            sources[f"{layer}.weight"] = _weight(parts, method, is_here)
        except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
            raise ModelFileError(
                f"The tensors of {layer:.80} are incomplete, or do not fit together. {FETCH_AGAIN}"
            ) from error
    return stacked(sources)


def _weight(parts: Mapping[str, StoredTensor], method: Method, is_here: bool) -> Source:
    if "blocks" in parts:
        codes, scales = parts["blocks"], parts["scales"]
        _require(codes.shape == (*scales.shape, 16) and codes.dtype == scales.dtype == "U8")
        return Mxfp4(codes, scales)
    if "qweight" in parts:
        weight: Integers = _gptq_or_awq(parts, method)
    elif len(parts) == 1:
        return parts["weight"]
    elif "weight" in parts and parts["weight"].dtype == "F8_E4M3":
        return _fp8(parts["weight"], parts.get("weight_scale_inv") or parts["weight_scale"], method)
    else:
        weight = _compressed_weight(parts, method, is_here)
    return _inspected(weight) if is_here else replace(weight, group_index=None)


def _gptq_or_awq(parts: Mapping[str, StoredTensor], method: Method) -> Integers:
    """Shapes tell the bits, which may differ by layer, and AWQ's packing from GPTQ's."""
    codes, zeros, scales = parts["qweight"], parts["qzeros"], parts["scales"]
    (groups, rows), (words, columns) = scales.shape, codes.shape
    # The zeros of a very few rows fill no whole word, and then fit several numbers of bits.
    fitting = [
        b for b in (method.bits, 8, 4, 2, 3, 5, 6, 7) if -(-rows * b // 32) == zeros.shape[1]
    ]
    bits, is_awq = fitting[0], columns != rows
    _require(codes.dtype == zeros.dtype == "I32" and len(zeros.shape) == 2 <= bits <= 8)
    _require(zeros.shape[0] == groups > 0 < words)
    _require((bits, columns * 8) == (4, rows) if is_awq else words * 32 % bits == 0)
    return (Awq if is_awq else Gptq)(
        shape=(rows, words if is_awq else words * 32 // bits),
        bits=bits,
        groups=groups,
        is_symmetric=method.is_symmetric,
        codes=codes,
        scales=scales,
        zeros=zeros,
        group_index=parts.get("g_idx"),
        zero_offset=method.zero_offset,
    )


def _compressed_weight(
    parts: Mapping[str, StoredTensor], method: Method, is_here: bool
) -> Integers:
    codes, scales = parts.get("weight_packed") or parts["weight"], parts["weight_scale"]
    (rows, words), zeros = codes.shape, parts.get("weight_zero_point")
    bits, width = 8, words
    if codes.dtype != "I8":
        width = int(parts["weight_shape"].raw(0, 1)[0, 1]) if is_here else words * 32 // method.bits
        bits = words * 32 // width
        _require(codes.dtype == "I32" and bits in (2, 3, 4, 5, 6, 7, 8))
    groups = 1 if math.prod(scales.shape) == 1 else scales.shape[1]
    _require(math.prod(scales.shape) == 1 or scales.shape == (rows, groups))
    if zeros:
        packed = zeros.dtype == "I32" and zeros.shape == (-(-rows * bits // 32), groups)
        _require(packed or (zeros.dtype == "I8" and zeros.shape == (rows, groups)))
    return Compressed(
        shape=(rows, width),
        bits=bits,
        groups=groups,
        is_symmetric=not zeros,
        codes=codes,
        scales=scales,
        zeros=zeros,
        group_index=parts.get("weight_g_idx"),
    )


def _fp8(codes: StoredTensor, scales: StoredTensor, method: Method) -> Fp8:
    rows, width = codes.shape
    for tile in ((rows, width), (1, width), *filter(None, [method.tile])):
        if math.prod(scales.shape) == -(-rows // tile[0]) * -(-width // tile[1]):
            return Fp8(codes, scales, tile)
    raise ValueError("the scales fit no tile")


def _inspected(weight: Integers) -> Integers:
    """Reads its zeros and its order of groups, since they decide which types can hold it."""
    rows, width = weight.shape
    if weight.zeros:
        zeros = weight.read_zeros(0, rows)
        weight = replace(weight, is_symmetric=bool((zeros == weight.middle).all()))
    if index := weight.group_index:
        _require(index.shape == (width,) and index.dtype in ("I32", "I64"))
        groups = index.raw(0, 1)[0]
        _require(0 <= groups.min() <= groups.max() < weight.groups)
        if np.array_equal(groups, np.arange(width) // -(-width // weight.groups)):
            return replace(weight, group_index=None)
    return weight


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("impossible shapes or types")
