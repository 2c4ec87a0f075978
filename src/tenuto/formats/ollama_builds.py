"""Ollama's converter names and lays out some models otherwise than llama.cpp's does.

Each repair here changes only the header: keys, tensor names, and which tensors are seen. A file
that is as llama.cpp wants it comes out unchanged. The facts are from `llama/compat` in Ollama 0.33.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tenuto.formats.header import TensorInfo

# Those whose image encoder `ollama_projectors` can take out, and how its tensors' names start.
SEEING = (
    "gemma3",
    "gemma4",
    "mistral3",
    "qwen25vl",
    "qwen35",
    "qwen35moe",
    "qwen3vl",
    "qwen3vlmoe",
)
ENCODER = ("v.", "mm.")

# The encoders of images and sound, their projectors, and draft heads in their checkpoint's form.
_OTHER_PARTS = ("v.", "a.", "s.", "mm.", "mtp.", "model.vision_tower.")
_TOKENIZER = "tokenizer.ggml."
_SECTIONS = "rope.dimension_sections"


@dataclass
class Build:
    """A header that is being changed. Keys are given without their architecture."""

    metadata: dict[str, Any]
    spans: dict[str, range]  # where the file has each value that is still its own
    tensors: dict[str, "TensorInfo"]

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(self._whole(key), default)

    def set(self, key: str, value: Any) -> None:
        """None changes nothing."""
        if value is not None and value != self.get(key):
            self.drop(key)
            self.metadata[self._whole(key)] = value

    def default(self, key: str, value: Any) -> None:
        self.set(key, self.get(key, value))

    def drop(self, key: str) -> None:
        self.metadata.pop(self._whole(key), None)
        self.spans.pop(self._whole(key), None)

    def become(self, architecture: str) -> None:
        old = re.compile(rf"^{re.escape(self.architecture)}(?=\.)")
        self.metadata = {old.sub(architecture, key): v for key, v in self.metadata.items()}
        self.spans = {old.sub(architecture, key): span for key, span in self.spans.items()}
        self.set("general.architecture", architecture)

    def rename(self, pattern: str, new: str) -> None:
        """Of tensors."""
        renamed = (replace(t, name=re.sub(pattern, new, t.name)) for t in self.tensors.values())
        self.tensors = {tensor.name: tensor for tensor in renamed}

    def size(self, tensor: str, axis: int) -> int | None:
        shape = self.tensors[tensor].shape if tensor in self.tensors else ()
        return shape[axis] if axis < len(shape) else None

    def cut_vocabulary(self, size: int | None) -> None:
        """Drops the last tokens, which stand for images and sound."""
        if not size:
            return
        for key in (_TOKENIZER + name for name in ("tokens", "scores", "token_type")):
            match self.metadata.get(key):
                case tuple(values):
                    self.metadata[key] = values[:size]
                case int(length):
                    self.metadata[key] = min(length, size)
        if (rows := self.size("token_embd.weight", 1) or 0) > size:
            table = self.tensors["token_embd.weight"]
            shape, size_bytes = (table.shape[0], size), table.size_bytes // rows * size
            self.tensors[table.name] = replace(table, shape=shape, size_bytes=size_bytes)

    def splits_like(self, name: str) -> None:
        """Names the pre-tokenizer, where Ollama's converter did not recognize it."""
        if self.get(_TOKENIZER + "model") == "gpt2":
            known = self.get(_TOKENIZER + "pre") not in (None, "", "default")
            self.set(_TOKENIZER + "pre", None if known else name)

    def _whole(self, key: str) -> str:
        return key if key.startswith(("general.", "tokenizer.")) else f"{self.architecture}.{key}"


def repair(build: Build) -> None:
    if rule := _RULES.get(build.architecture):
        build.tensors = {n: t for n, t in build.tensors.items() if not n.startswith(_OTHER_PARTS)}
        rule(build)


def _four_sections(build: Build, sections: object) -> None:
    if isinstance(sections, tuple) and len(sections) == 3:
        build.set(_SECTIONS, (*sections, 0))


def _gemma3(build: Build) -> None:
    """Only the models with a long context stretch their RoPE, and older builds do not say so."""
    build.cut_vocabulary(build.size("token_embd.weight", 1))
    if "dense.0.weight" in build.tensors:
        _embeddinggemma(build)
        return
    is_ollamas = build.get("mm.tokens_per_image") or build.get("rope.global.freq_base")
    if is_ollamas or not build.get("attention.layer_norm_rms_epsilon"):
        build.default("attention.layer_norm_rms_epsilon", 1e-6)
        build.default("rope.freq_base", build.get("rope.global.freq_base", 1e6))
        build.default("rope.freq_base_swa", build.get("rope.local.freq_base", 1e4))
        if build.get("context_length") == 2**17:
            build.default("rope.scaling.type", "linear")
            build.default("rope.scaling.factor", 8.0)


def _embeddinggemma(build: Build) -> None:
    build.become("gemma-embedding")
    build.drop("attention.causal")
    build.drop("attention.sliding_window_pattern")
    build.default("rope.freq_base_swa", 1e4)
    build.rename(r"^norm\.", "output_norm.")
    for number, name in enumerate(("dense_2", "dense_3")):
        build.rename(rf"^dense\.{number}\.", f"{name}.")
        build.set(f"{name}_feat_in", build.size(f"{name}.weight", 0))
        build.set(f"{name}_feat_out", build.size(f"{name}.weight", 1))


def _gemma3n(build: Build) -> None:
    size = build.size("per_layer_token_embd.weight", 1)
    if size != build.size("token_embd.weight", 1):
        build.set(_TOKENIZER + "model", "llama")
        build.cut_vocabulary(size)


def _gemma4(build: Build) -> None:
    if build.get(_TOKENIZER + "model") == "llama" and build.get(_TOKENIZER + "merges"):
        build.set(_TOKENIZER + "model", "gemma4")
    build.rename(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")


def _gpt_oss(build: Build) -> None:
    build.become("gpt-oss")
    build.default("expert_feed_forward_length", build.size("blk.0.ffn_gate_exps.weight", 1))
    build.default("rope.scaling.type", "yarn")
    build.set(_TOKENIZER + "pre", "gpt-4o")
    build.rename(r"\.attn_out\.", ".attn_output.")
    build.rename(r"\.attn_sinks$", ".attn_sinks.weight")
    build.rename(r"\.ffn_norm\.", ".post_attention_norm.")


def _delta_net(build: Build) -> None:
    """Ollama marks the recurrent layers as having no heads, and may take Qwen3-Next for Qwen3.5."""
    if "blk.0.ssm_ba.weight" in build.tensors and not build.get(_SECTIONS):
        build.become("qwen3next")
    if isinstance(heads := build.get("attention.head_count_kv"), tuple) and any(heads):
        build.set("attention.head_count_kv", max(heads))
        build.default("attention.recurrent_layers", tuple(count == 0 for count in heads))
    _four_sections(build, build.get(_SECTIONS))
    build.rename(r"\.ssm_dt$", ".ssm_dt.bias")


def _qwen25vl(build: Build) -> None:
    build.become("qwen2vl")
    _four_sections(build, build.get("rope.mrope_section"))


def _qwen3vl(build: Build) -> None:
    if not build.get(_SECTIONS):
        build.set(_SECTIONS, (24, 20, 20, 0))
        stacked = build.get("vision.deepstack_visual_indexes")
        build.default("n_deepstack_layers", len(stacked) if isinstance(stacked, tuple) else 0)


def _mistral3(build: Build) -> None:
    for ours, theirs in {
        "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
        "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
        "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
        "attention.temperature_scale": "rope.scaling_beta",
    }.items():
        build.default(ours, build.get(theirs) or None)
    if build.get("rope.scaling.type") in ("", "default"):
        build.set("rope.scaling.type", "none")
    build.splits_like("tekken")


def _lfm2(build: Build) -> None:
    if "token_embd_norm.weight" not in build.tensors:
        build.rename(r"^output_norm\.", "token_embd_norm.")
        build.set("feed_forward_length", build.size("blk.0.ffn_gate.weight", 1))
        build.set(_TOKENIZER + "pre", "lfm2")


def _llama(build: Build) -> None:
    if build.get(_TOKENIZER + "tokens") == 128256:  # Llama 3's
        build.splits_like("llama-bpe")


def _glm_flash(build: Build) -> None:
    """llama.cpp wants the sizes of the latent cache, where Ollama has those of a head."""
    build.become("deepseek2")
    head, rank = build.get("attention.key_length"), build.get("attention.kv_lora_rank")
    if isinstance(rank, int) and isinstance(rotated := build.get("rope.dimension_count"), int):
        build.set("attention.key_length", rank + rotated)
        build.set("attention.value_length", rank)
    build.set("attention.key_length_mla", head)
    build.set("attention.value_length_mla", head)
    build.set("attention.head_count_kv", 1)
    build.default("expert_group_count", 1)
    build.default("expert_group_used_count", 1)
    build.set(_TOKENIZER + "pre", "glm4")
    if isinstance(ends := build.get(_TOKENIZER + "eos_token_ids"), tuple):
        for name, token in zip(("eot", "eom"), ends[1:], strict=False):
            build.default(f"{_TOKENIZER}{name}_token_id", token)


def _nemotron(build: Build) -> None:
    if build.architecture == "nemotron_h_omni":
        build.become("nemotron_h_moe" if build.get("expert_count") else "nemotron_h")
    for name in build.tensors:
        if name.endswith(".ffn_latent_in.weight"):
            build.default("moe_latent_size", build.size(name, 1))
    build.rename(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    build.rename(r"\.ffn_latent_out\.", ".ffn_latent_up.")


def _laguna(build: Build) -> None:
    build.default("rope.dimension_count_swa", build.get("rope.swa.dimension_count"))
    build.default("rope.freq_base_swa", build.get("rope.swa.freq_base"))
    build.rename(r"\.attn_g\.", ".attn_gate.")


_RULES: dict[str, Callable[[Build], object]] = {
    "gemma3": _gemma3,
    "gemma3n": _gemma3n,
    "gemma4": _gemma4,
    "glm4moelite": _glm_flash,
    "gptoss": _gpt_oss,
    "laguna": _laguna,
    "lfm2": _lfm2,
    "llama": _llama,
    "llama4": lambda build: None,  # it only has its encoder inside
    "mistral3": _mistral3,
    "nemotron_h_moe": _nemotron,
    "nemotron_h_omni": _nemotron,
    "olmo3": lambda build: build.become("olmo2"),
    "qwen25vl": _qwen25vl,
    "qwen35": _delta_net,
    "qwen35moe": _delta_net,
    "qwen3next": _delta_net,
    "qwen3vl": _qwen3vl,
    "qwen3vlmoe": _qwen3vl,
}
