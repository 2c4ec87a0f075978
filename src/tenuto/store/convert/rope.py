"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes, invalid

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """`settings` lack the architecture's prefix. `factors` are tensors that divide frequencies."""

    settings: Metadata = field(default_factory=dict)
    factors: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)


def scaling_kind(config: Mapping[str, Any]) -> str:
    section = rope_section(config)
    kind = str(section.get("rope_type") or section.get("type") or "default").lower()
    return "longrope" if kind == "su" else kind


def read_rope(config: CheckpointConfig, sizes: Sizes) -> Rope:
    merged = CheckpointConfig({**config.values, **rope_section(config.values)})
    base = merged.number("rope_theta", 10_000)
    if (share := merged.number("partial_rotary_factor", 1)) > 1:
        raise invalid("partial_rotary_factor", "a number of at most 1")
    dimensions, kind = int(sizes.head * share), scaling_kind(config.values)
    if kind == "proportional":  # the whole head turns, but its last pairs at no speed
        turning = np.arange(sizes.head // 2) < dimensions // 2
        factors = {"rope_freqs": np.where(turning, 1, 1e30).astype(np.float32)}
        return Rope({"rope.freq_base": base}, factors)
    scaling = _scaling(kind, merged, base, dimensions)
    settings = {"rope.freq_base": base, "rope.dimension_count": dimensions}
    if config.has(_ORIGINAL_CONTEXT):
        settings["rope.scaling.original_context_length"] = config.count(_ORIGINAL_CONTEXT)
    return Rope(settings | scaling.settings, scaling.factors)


def rope_section(config: Mapping[str, Any], layers: str = "full_attention") -> Mapping[str, Any]:
    """The settings for one type of layer. A file that names no types means full attention."""
    section = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if isinstance(section, Mapping):
        section = section.get(layers, section if layers == "full_attention" else {})
    if not isinstance(section, Mapping):
        raise invalid("rope_scaling", "an object")
    return section


def _scaling(kind: str, config: CheckpointConfig, base: float, dimensions: int) -> Rope:
    match kind:
        case "linear":
            return Rope({"rope.scaling.type": kind, "rope.scaling.factor": config.number("factor")})
        case "yarn":
            return _yarn(config)
        case "llama3":
            return _llama3(config, base, dimensions)
        case "longrope":
            return _longrope(config, dimensions)
    return Rope()  # "default", or "dynamic", which acts only beyond the model's own context


def _yarn(config: CheckpointConfig) -> Rope:
    context = config.count(_ORIGINAL_CONTEXT, config.count("max_position_embeddings"))
    settings = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": config.number("factor"),
        "rope.scaling.original_context_length": context,
    }
    optional = {
        "attn_factor": "attention_factor",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
    }
    for name, key in optional.items():
        if config.has(key):
            settings[f"rope.scaling.yarn_{name}"] = config.number(key)
    return Rope(settings)


def _llama3(config: CheckpointConfig, base: float, dimensions: int) -> Rope:
    """Slows the dimensions that turn rarely in the original context, and blends into the rest."""
    low, high = config.number("low_freq_factor", 1), config.number("high_freq_factor", 4)
    if high <= low:
        raise invalid("high_freq_factor", "a number above low_freq_factor")
    frequencies = base ** (-np.arange(0, dimensions, 2) / dimensions)
    turns = config.count(_ORIGINAL_CONTEXT, 8192) * frequencies / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1)
    factors = 1 / (kept + (1 - kept) / config.number("factor", 8))
    return Rope(factors={"rope_freqs": factors.astype(np.float32)})


def _longrope(config: CheckpointConfig, dimensions: int) -> Rope:
    """Two sets of factors, of which libllama picks one by the size of the context."""
    original = config.count(_ORIGINAL_CONTEXT)
    stretch = max(1, config.count("max_position_embeddings") / original)
    attention = math.sqrt(1 + math.log(stretch, max(2, original)))
    settings = {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": config.number("attention_factor", attention),
    }
    factors = {
        f"rope_factors_{span}": np.array(config.numbers(f"{span}_factor", dimensions // 2), "f4")
        for span in ("long", "short")
    }
    return Rope(settings, factors)
