"""Which type each tensor gets. A quantization is a mix: sensitive tensors keep more bits.

The choices are those of llama.cpp's quantizer without an importance matrix, so that a name such as
Q4_K_M means the same file here as everywhere else.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from tenuto.core.errors import SettingsError
from tenuto.store.convert.config import Metadata

DEFAULT_QUANTIZATION = "Q4_K_M"  # docs/performance.md has the trade

QUANTIZATIONS = {
    "Q4_0": Type.Q4_0,
    "Q4_1": Type.Q4_1,
    "Q4_K_S": Type.Q4_K,
    "Q4_K_M": Type.Q4_K,
    "Q5_0": Type.Q5_0,
    "Q5_1": Type.Q5_1,
    "Q5_K_S": Type.Q5_K,
    "Q5_K_M": Type.Q5_K,
    "Q6_K": Type.Q6_K,
    "Q8_0": Type.Q8_0,
    "F16": Type.F16,
    "BF16": Type.BF16,
    "F32": Type.F32,
}
_ALIASES = {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "FP16": "F16", "FP32": "F32"}
_IN_FLOATS = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")
_SMALL_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}


def parse_quantization(name: str) -> str:
    """The canonical spelling of a quantization's name."""
    canonical = _ALIASES.get(name.upper(), name.upper())
    if canonical not in QUANTIZATIONS:
        raise SettingsError(f"Cannot convert to {name!r:.40}. Use: {', '.join(QUANTIZATIONS)}.")
    return canonical


@dataclass(frozen=True)
class Mix:
    """A quantization applied to a model. A role is a tensor's name without layer and suffix."""

    name: str
    architecture: str
    settings: Metadata  # the GGUF keys, without the architecture's prefix
    output_role: str  # the embedding's, where the two are tied
    keeps_types: bool = False  # what was quantized before stays as it is, where a type holds it

    @property
    def file_type(self) -> LlamaFileType:
        return LlamaFileType["ALL_F32" if self.name == "F32" else f"MOSTLY_{self.name}"]

    @property
    def _layers(self) -> int:
        return int(self.settings["block_count"])

    def type_of(
        self, role: str, layer: int, shape: tuple[int, ...], exact: Sequence[Type] | None = None
    ) -> Type:
        """`exact` are the types that hold the tensor, if it is quantized already."""
        if len(shape) == 1 or role in _IN_FLOATS:
            return Type.F32
        if exact and self.keeps_types:
            return exact[0]
        base = QUANTIZATIONS[self.name]
        if base in (Type.F32, Type.F16, Type.BF16):
            return base
        wanted = self._upgrade(role, layer, base) or base
        choices = (wanted, _SMALL_BLOCKS.get(wanted, wanted), Type.F16)
        return next(kind for kind in choices if shape[-1] % GGML_QUANT_SIZES[kind][0] == 0)

    def _upgrade(self, role: str, layer: int, base: Type) -> Type | None:
        eight_experts = self.settings.get("expert_count") == 8  # attention is then a small share
        medium = self.name.endswith("_M") and self._is_sensitive(layer)
        match role:
            case self.output_role if base != Type.Q8_0:
                return Type.Q6_K
            case "attn_k" | "attn_v" | "attn_qkv" if eight_experts:
                return Type.Q8_0
            case "attn_output" if eight_experts and base == Type.Q4_K:
                return Type.Q5_K
            case "attn_v" | "attn_qkv" | "ffn_down" | "ffn_down_exps" if medium:
                return Type.Q6_K
            case "attn_v" | "attn_qkv" if self.name == "Q4_K_S" and layer < 4:
                return Type.Q5_K
            case "attn_v" if base == Type.Q4_K and self._is_70b():
                return Type.Q5_K
            case "ffn_down" | "ffn_down_exps" if self.name == "Q4_K_S":
                return Type.Q5_K if layer < self._layers // 8 else None
        return None

    def _is_sensitive(self, layer: int) -> bool:
        """The first and last eighth of the layers, and every third between them."""
        first, last = self._layers // 8, 7 * self._layers // 8
        return layer not in range(first, last) or (layer - first) % 3 == 2

    def _is_70b(self) -> bool:
        heads = self.settings.get("attention.head_count")
        is_grouped = self.settings.get("attention.head_count_kv", heads) != heads
        grouped_llama = self.architecture == "llama" and is_grouped
        return self._layers == 80 and (grouped_llama or self.architecture == "qwen2")
