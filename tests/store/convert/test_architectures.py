"""A converted model computes what its checkpoint means, as a NumPy forward pass spells it out."""

import json
import re

import numpy as np
import pytest

from support.checkpoints import write_checkpoint
from support.recorded import DATA, FOLDER, LETTERS, write_recorded, write_with_shapes
from support.recorded import TOKENS as RECORDED_TOKENS

TOKENS = np.random.default_rng(0).integers(0, 256, 40).tolist()
# ggml's GELU is a table of halves, and its YaRN starts and ends at whole dimensions.
ROUGHER = {"gemma": 3e-2, "gptoss": 1e-2}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def long_rope(pairs):
    return {
        "type": "longrope",
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
    }


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


class Reference:
    def __init__(self, checkpoint, context_tokens=256):
        self.config, self.weights = checkpoint.config, checkpoint.weights
        self.context_tokens = context_tokens

    def logits(self, tokens):
        embedding = self.weights["model.embed_tokens.weight"]
        x = embedding[tokens].astype(float) * self.config.get("embedding_multiplier", 1)
        residual = self.config.get("residual_multiplier", 1)
        for i in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{i}."
            x += residual * self.attend(self.norm(x, at + "input_layernorm"), at + "self_attn.")
            x += residual * self.feed_forward(self.norm(x, at + "post_attention_layernorm"), at)
        output = self.weights.get("lm_head.weight", embedding)
        return output @ self.norm(x, "model.norm")[-1] / self.config.get("logits_scaling", 1)

    def has(self, name):
        return f"{name}.weight" in self.weights

    def norm(self, x, name):
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / scale * self.weights[f"{name}.weight"]

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].swapaxes(-1, -2) + self.weights.get(
            f"{name}.bias", 0
        )

    def attend(self, x, at):
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        parts = ["qkv"] if self.has(at + "qkv_proj") else "qkv"
        qkv = np.hstack([self.linear(x, f"{at}{part}_proj") for part in parts])
        by_head = qkv.reshape(len(x), heads + 2 * kv_heads, -1).swapaxes(0, 1)
        q, k, v = np.split(by_head, [heads, heads + kv_heads])
        if self.has(at + "q_norm"):
            q, k = self.norm(q, at + "q_norm"), self.norm(k, at + "k_norm")
        k, v = (array.repeat(heads // kv_heads, 0) for array in (k, v))
        scale = self.config.get("attention_multiplier", q.shape[-1] ** -0.5)
        scores = np.where(
            np.tri(len(x)), self.rotate(q) @ self.rotate(k).swapaxes(-1, -2) * scale, -np.inf
        )
        return self.linear(np.hstack(softmax(scores) @ v), at + "o_proj")

    def rotate(self, x):
        pairs = int(x.shape[-1] * self.config.get("partial_rotary_factor", 1)) // 2
        frequencies, gain = self.stretch(self.config["rope_theta"] ** -(np.arange(pairs) / pairs))
        a, b, rest = np.split(x, [pairs, 2 * pairs], -1)
        turned = gain * (a + 1j * b) * np.exp(1j * np.outer(range(x.shape[1]), frequencies))
        return np.concatenate([turned.real, turned.imag, rest], -1)

    def stretch(self, frequencies):
        match self.config.get("rope_scaling"):
            case {"type": "linear", "factor": factor}:
                return frequencies / factor, 1
            case {"rope_type": "llama3"}:
                kept = np.interp(64 * frequencies / (2 * np.pi), [1, 4], [0, 1])
                return frequencies * (kept + (1 - kept) / 8), 1
            case {"type": "longrope", "short_factor": short, "long_factor": long}:
                original = self.config["original_max_position_embeddings"]
                gain = (np.log(self.config["max_position_embeddings"]) / np.log(original)) ** 0.5
                return frequencies / (long if self.context_tokens > original else short), gain
        return frequencies, 1

    def feed_forward(self, x, at):
        def swiglu(gate_up):
            gate, up = np.split(gate_up, 2, -1)
            return gate / (1 + np.exp(-gate)) * up

        if "num_local_experts" not in self.config:
            parts = ["gate_up"] if self.has(at + "mlp.gate_up_proj") else ["gate", "up"]
            gate_up = np.hstack([self.linear(x, f"{at}mlp.{part}_proj") for part in parts])
            return self.linear(swiglu(gate_up), at + "mlp.down_proj")
        at += "block_sparse_moe."
        scores = self.linear(x, at + "router.layer")
        least = np.sort(scores)[:, [-self.config["num_experts_per_tok"]]]
        shares = softmax(np.where(scores >= least, scores, -np.inf))
        experts = self.linear(swiglu(self.linear(x, at + "input_linear")), at + "output_linear")
        return np.einsum("te,eth->th", shares, experts)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Llama", {}),
        ("Llama", {"tie_word_embeddings": True, "attention_bias": True}),
        ("Llama", {"rope_scaling": LLAMA3}),
        ("Llama", {"rope_scaling": {"type": "linear", "factor": 4}}),
        ("Mistral", {"head_dim": 32}),
        ("Qwen2", {}),
        ("Qwen3", {}),
        ("Phi3", {}),
        ("Granite", {}),
        ("GraniteMoe", {}),
    ],
)
def test_logits_are_the_checkpoints(tmp_path, converted, family, changes):
    checkpoint = write_checkpoint(tmp_path, family, **changes)
    expected = Reference(checkpoint).logits(TOKENS)
    np.testing.assert_allclose(converted(checkpoint).logits(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.iterdir()))
def test_logits_are_those_of_transformers(tmp_path, converted, name):
    checkpoint, expected = write_recorded(tmp_path, name)
    logits = converted(checkpoint).logits(RECORDED_TOKENS)
    np.testing.assert_allclose(
        logits[LETTERS], expected, atol=ROUGHER.get(re.split(r"\d", name)[0], 1e-4)
    )


@pytest.mark.parametrize("context_tokens", [256, 1024])
@pytest.mark.parametrize("rotated", [1, 0.75])
def test_long_rope_follows_the_context(tmp_path, converted, context_tokens, rotated):
    checkpoint = write_checkpoint(
        tmp_path,
        "Phi3",
        max_position_embeddings=4096,
        partial_rotary_factor=rotated,
        rope_scaling=long_rope(int(8 * rotated)),
    )
    expected = Reference(checkpoint, context_tokens).logits(TOKENS)
    logits = converted(checkpoint).logits(TOKENS, context_tokens)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_both_spellings_of_rope_settings_give_the_same_file(tmp_path, converted):
    old = write_checkpoint(tmp_path / "old", rope_scaling=LLAMA3, rope_theta=700)
    new = write_checkpoint(
        tmp_path / "new", rope_parameters=LLAMA3 | {"rope_theta": 700}, rope_theta=None
    )
    assert converted(old).path.read_bytes() == converted(new).path.read_bytes()


def test_yarn_is_passed_on(tmp_path, converted):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "beta_fast": 16}
    model = converted(write_checkpoint(tmp_path, "Qwen2", rope_scaling=yarn))
    keys = ["type", "factor", "original_context_length", "yarn_beta_fast"]
    assert [model[f"qwen2.rope.scaling.{key}"] for key in keys] == ["yarn", 4, 128, 16]


@pytest.mark.parametrize("storage", [{"dtype": "F16"}, {"dtype": "F32"}, {"shards": 3}])
def test_how_weights_are_stored_does_not_matter(tmp_path, converted, storage):
    plain = converted(write_checkpoint(tmp_path / "plain"), "Q4_0")
    other = converted(write_checkpoint(tmp_path / "other", **storage), "Q4_0")
    assert plain.path.read_bytes() == other.path.read_bytes()


def test_an_incomplete_head_is_left_out(tmp_path, converted):
    base, head = (
        json.loads((at / "qwen3next.json").read_bytes()) for at in (FOLDER, DATA / "heads")
    )
    del head["shapes"]["mtp.layers.0.mlp.experts.1.up_proj.weight"]
    with_it = write_with_shapes(tmp_path / "a", base["config"], base["shapes"] | head["shapes"])
    without = write_with_shapes(tmp_path / "b", base["config"], base["shapes"])
    assert converted(with_it).path.read_bytes() == converted(without).path.read_bytes()
