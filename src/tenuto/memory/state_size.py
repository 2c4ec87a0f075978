"""The size of a model's KV cache and recurrent state, by llama.cpp's rules, from its header.

A load corrects the estimate by a trial run, which needs the weights.
"""

import re
from dataclasses import dataclass

from tenuto.core.options import CacheType
from tenuto.formats.header import Header

_VALUE_BYTES = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
_RECURRENT = re.compile(r"blk\.(\d+)\.(ssm_|shortconv|time_mix)")
_ATTENDING = re.compile(r"blk\.(\d+)\.attn_(output|out|o)\b")
_BOTH_IN_ONE_LAYER = {"falcon-h1"}
_WINDOW_UNUSED = {"phi3", "llama", "qwen2", "qwen3"}  # their files may name one all the same
# One layer in so many attends to everything. Where neither this nor the file says, every other.
_WINDOW_PERIODS = {"gemma3": 6, "gemma3n": 5, "cohere2": 4, "exaone4": 4, "olmo2": 4, "llama4": 4}

_LEAST_MARGIN = 256  # tokens that can be taken back, until other steps reuse their cells
_MOST_SEQUENCES = 256  # in libllama, where each window counts as one
_WINDOW_POOL_EXTRA = 768  # cells: one step, and libllama's rounding


@dataclass(frozen=True, slots=True)
class StateSize:
    cell_bytes: int  # for each token
    cell_products: int  # multiply-adds, for a token that attends to a cell in every layer
    slot_bytes: int  # for each conversation
    window: int = 0
    windowed_share: float = 0  # of the layers
    trims: bool = False  # those layers can keep just their window, and a margin to go back into
    replays: bool = False  # our kernels can take its recurrent state back to any recent token

    def seen_cells(self, depth: float) -> float:
        """How many cells a layer attends to on average, for a token that follows `depth` others."""
        return depth - self.windowed_share * max(0, depth - self.window)

    def window_cells(self, slots: int) -> int:
        """What each conversation keeps in those layers: whole windows. 0 if it must keep all."""
        windows = 1 + -(-_LEAST_MARGIN // self.window) if self.trims else 0
        return windows * self.window if windows * slots <= _MOST_SEQUENCES else 0

    def cells_held(self, cells: int, slots: int) -> int:
        """How many cells a layer has on average, in a pool of that size."""
        kept = self.window_cells(slots)
        unkept = max(0, cells - slots * kept - _WINDOW_POOL_EXTRA) if kept else 0
        return cells - int(self.windowed_share * unkept)

    @property
    def needs_checkpoints(self) -> bool:
        """Whether later tokens overwrite earlier state, so that going back far takes a copy."""
        return bool(self.slot_bytes or self.window)

    @property
    def rewinds(self) -> bool:
        """Whether the last few tokens can be taken back without computing others again. A sliding
        window still has them."""
        return self.replays or not self.slot_bytes


def estimate_state(header: Header, cache_type: CacheType) -> StateSize:
    recurrent, attending = (_layers_with(header, kind) for kind in (_RECURRENT, _ATTENDING))
    if header.architecture not in _BOTH_IN_ONE_LAYER:
        attending -= recurrent
    if not attending and not recurrent:  # its tensors have names of their own
        attending = set(range(layer_count(header)))
    own_cache = sorted(attending)[: len(attending) - count(header, "attention.shared_kv_layers")]
    values = sum(_cell(header, layer)[0] for layer in own_cache)
    window = count(header, "attention.sliding_window") * (header.architecture not in _WINDOW_UNUSED)
    return StateSize(
        cell_bytes=round(values * _VALUE_BYTES[cache_type]),
        cell_products=sum(_cell(header, layer)[1] for layer in attending),
        slot_bytes=4 * len(recurrent) * _recurrent_values(header),
        window=window,
        windowed_share=_windowed_share(header) if window else 0,
        trims=bool(window and not recurrent),
        replays=bool(recurrent and not window and not count(header, "wkv.head_size")),
    )


def count(header: Header, key: str, layer: int = 0) -> int:
    """A key's value, or that for one layer. 0 if it is absent or makes no sense."""
    value = header.get(key)
    if isinstance(value, tuple):
        value = value[layer] if layer < len(value) else None
    return value if isinstance(value, int) and 0 < value < 2**31 else 0


def layer_count(header: Header) -> int:
    """Without those for predicting further tokens, which are not run."""
    layers = count(header, "block_count") - count(header, "nextn_predict_layers")
    return max(0, min(layers, len(header.tensors)))


def _layers_with(header: Header, pattern: re.Pattern[str]) -> set[int]:
    matches = (pattern.match(tensor.name) for tensor in header.tensors)
    return {int(match[1]) for match in matches if match} & set(range(layer_count(header)))


def _cell(header: Header, layer: int) -> tuple[int, int]:
    """The values that a layer keeps for a token, and the multiply-adds of attending to them."""
    heads = count(header, "attention.head_count", layer)
    known = header.get("attention.head_count_kv") is not None
    kv_heads = count(header, "attention.head_count_kv", layer) if known else heads
    usual = count(header, "embedding_length") // max(heads, 1)
    key, value = (count(header, f"attention.{part}_length") or usual for part in ("key", "value"))
    latent = count(header, "attention.key_length_mla")  # its values are part of its keys
    return kv_heads * (key if latent else key + value), heads * (key + value)


def _recurrent_values(header: Header) -> int:
    width = count(header, "embedding_length")
    if head := count(header, "wkv.head_size"):
        return width * (head + (count(header, "token_shift_count") or 2))
    if kept := count(header, "shortconv.l_cache"):
        return width * (kept - 1)
    history = max(count(header, "ssm.conv_kernel") - 1, 0)
    if head := count(header, "kda.head_dim"):
        return count(header, "attention.head_count") * head * (head + 3 * (history or 3))
    inner, state = count(header, "ssm.inner_size"), count(header, "ssm.state_size")
    return history * (inner + 2 * count(header, "ssm.group_count") * state) + state * inner


def _windowed_share(header: Header) -> float:
    key = "attention.sliding_window_pattern"
    if isinstance(pattern := header.get(key), tuple) and pattern:
        return sum(map(bool, pattern)) / len(pattern)
    return 1 - 1 / (count(header, key) or _WINDOW_PERIODS.get(header.architecture, 2))
