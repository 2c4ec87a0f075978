"""Checkpoints that were quantized for other engines keep their values."""

import json
import random

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from support.recorded import write_recorded
from tenuto.core.errors import ModelFileError, TenutoError
from tenuto.core.events import Notice
from tenuto.diagnose.plan.headers import find_subject
from tenuto.formats.header import read_header
from tenuto.store.convert import convert, writer


def words(codes, bits):
    """Each row as one long number, its first code lowest, cut into words."""
    size = -(-codes.shape[1] * bits // 32) * 4
    numbers = (sum(int(code) << bits * i for i, code in enumerate(row)) for row in codes)
    return np.array([np.frombuffer(n.to_bytes(size, "little"), "<i4") for n in numbers])


def gptq(codes, zeros, scales, bits, groups, less=1):
    stored = words((zeros.T - less) % 2**bits, bits)
    return {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": groups}


def gptq_v2(*parts):
    return gptq(*parts, less=0)


def awq(codes, zeros, scales, bits, groups):
    def interleaved(values):
        return words(values.reshape(-1, 4, 2).swapaxes(1, 2).reshape(values.shape), 4)

    return {"qweight": interleaved(codes.T), "qzeros": interleaved(zeros.T), "scales": scales.T}


def compressed(codes, zeros, scales, bits, groups):
    parts = {"weight_packed": words(codes, bits), "weight_shape": np.array(codes.shape)}
    if (zeros != 2 ** (bits - 1)).any():
        parts["weight_zero_point"] = words(zeros.T, bits).T
    return parts | {"weight_scale": scales}


def int8(codes, zeros, scales, bits, groups):
    return {"weight": (codes - zeros[:, groups]).astype("i1"), "weight_scale": scales}


def config_of(pack, bits, symmetric):
    if pack in (compressed, int8):
        groups = {"all": {"weights": {"num_bits": bits, "symmetric": symmetric}}}
        details = {"format": "pack-quantized", "config_groups": groups}
        return {"quant_method": "compressed-tensors", **details}
    details = {"bits": bits, "sym": symmetric, "checkpoint_format": pack.__name__}
    return {"quant_method": pack.__name__.removesuffix("_v2"), **details}


def save(checkpoint, tensors):
    whole = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    save_file(whole, checkpoint.folder / "model.safetensors")


def write_pair(folder, name, pack, bits=4, symmetric=True, group=32, shuffled=False):
    """A quantized checkpoint, and a plain one with the values that it stands for."""
    packed, plain = (write_recorded(folder / kind, name)[0] for kind in ("packed", "plain"))
    random, tensors = np.random.default_rng(0), dict(plain.weights)
    for key, values in plain.weights.items():
        if "layers" not in key or "proj" not in key or len(values) % 32 or values.ndim != 2:
            continue
        own_bits = bits(key) if callable(bits) else bits
        rows, width = values.shape
        groups = np.arange(width, dtype="i4") // (group or width)
        groups = random.permutation(groups) if shuffled else groups
        codes = random.integers(0, 2**own_bits, values.shape)
        scales = random.uniform(-0.02, 0.02, (rows, groups.max() + 1)).astype("f2")
        zeros = random.integers(0, 2**own_bits, scales.shape)
        zeros = np.full_like(zeros, 2 ** (own_bits - 1)) if symmetric else zeros
        plain.weights[key] = ((codes - zeros[:, groups]) * scales[:, groups]).astype("f4")
        del tensors[key]
        parts = pack(codes, zeros, scales, own_bits, groups)
        tensors |= {key.replace("weight", part): value for part, value in parts.items()}
    save(packed, tensors)
    save(plain, plain.weights)
    packed.edit("config.json", quantization_config=config_of(pack, own_bits, symmetric))
    packed.weights = tensors
    return packed, plain


def converted(checkpoint, quant=None):
    """The values and type of each matrix in the layers, and the notices."""
    target, events = checkpoint.folder / "model.gguf", []
    convert(checkpoint.folder, target, quant, events.append)
    tensors = [t for t in gguf.GGUFReader(target).tensors if t.name.startswith("blk.")]
    values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}
    kinds = {t.name: t.tensor_type.name for t in tensors}
    return values, kinds, [event.text for event in events if isinstance(event, Notice)]


def assert_alike(packed, plain, kind, tolerance=0):
    (values, kinds, notices), (expected, _, _) = converted(packed), converted(plain, "F32")
    assert kinds["blk.3.attn_output.weight"] == kind
    for name in values:
        if not any(part in name for part in ("ssm_ba", "ssm_alpha", "ssm_beta")):  # were not packed
            np.testing.assert_allclose(values[name], expected[name], 0, tolerance, err_msg=name)
    return notices


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_VALUES", 1300)  # which begin anywhere in a word or an expert


@pytest.mark.parametrize(
    ("pack", "options", "kind"),
    [
        (gptq, {}, "Q4_0"),
        (gptq, {"group": None}, "Q4_0"),
        (gptq, {"bits": 2}, "Q4_0"),
        (gptq, {"bits": 3, "symmetric": False}, "Q4_0"),
        (gptq, {"bits": 8}, "Q8_0"),
        (gptq_v2, {"bits": 6, "symmetric": False}, "Q8_0"),
        (awq, {}, "Q4_0"),
        (compressed, {}, "Q4_0"),
        (compressed, {"bits": 8}, "Q8_0"),
        (int8, {"bits": 8, "group": None}, "Q8_0"),
    ],
)
def test_values_are_exactly_the_checkpoints(tmp_path, pack, options, kind):
    assert not assert_alike(*write_pair(tmp_path, "smollm3", pack, **options), kind)


@pytest.mark.parametrize("pack", [gptq, gptq_v2, awq, compressed])
def test_asymmetric_values_lose_only_the_rounding_of_their_minimum(tmp_path, pack):
    pair = write_pair(tmp_path, "smollm3", pack, symmetric=False)
    assert not assert_alike(*pair, "Q4_1", tolerance=15 * 0.02 * 2**-11)


@pytest.mark.parametrize("name", ["qwen3next", "qwen35moe"])
def test_mixed_bits_in_a_hybrid_with_experts(tmp_path, name):
    packed, plain = write_pair(tmp_path, name, gptq, lambda key: 4 if "experts." in key else 8)
    planned = find_subject(str(packed.folder), None, print).header
    assert not assert_alike(packed, plain, "Q8_0")
    assert converted(packed)[1]["blk.0.ffn_up_exps.weight"] == "Q4_0"
    assert planned.tensors == read_header(packed.folder / "model.gguf").tensors


def test_experts_with_different_bits_share_the_type_that_holds_them_all(tmp_path):
    packed, plain = write_pair(tmp_path, "qwen3moe", gptq, lambda key: 8 if "s.2." in key else 4)
    assert not assert_alike(packed, plain, "Q4_0")
    assert converted(packed)[1]["blk.0.ffn_up_exps.weight"] == "Q8_0"


@pytest.mark.parametrize(
    ("options", "largest"),
    [({"shuffled": True}, 8), ({"group": 16}, 8), ({"bits": 8, "symmetric": False}, 255)],
)
def test_a_second_rounding_is_fine_and_is_told(tmp_path, options, largest):
    pair = write_pair(tmp_path, "smollm3", gptq, **options)
    (notice,) = assert_alike(*pair, "Q8_0", tolerance=largest * 0.02 / 230)
    assert "28 weights that are quantized already are rounded a second time, to Q8_0" in notice


def test_fp8_with_a_scale_for_each_tile(tmp_path):
    packed, plain = (write_recorded(tmp_path / kind, "smollm3")[0] for kind in ("packed", "plain"))
    key, table = "model.layers.3.self_attn.o_proj.weight", {0x38: 1, 0xC4: -3, 0x7E: 448, 1: 2**-9}
    codes = np.random.default_rng(0).choice(list(table), (64, 64))
    scales = np.array([[1, 2], [4, 8]], "f4")
    plain.weights[key] = (
        np.vectorize(table.get, "f")(codes) * np.kron(scales, np.ones((48, 48), "f4"))[:64, :64]
    )
    save(plain, plain.weights)
    save(packed, packed.weights | {key: codes.astype("u1"), f"{key}_scale_inv": scales})
    path = packed.folder / "model.safetensors"
    size = int.from_bytes((data := path.read_bytes())[:8], "little")
    head = data[8 : 8 + size].replace(b'"U8"', b'"F8_E4M3"')
    path.write_bytes(len(head).to_bytes(8, "little") + head + data[8 + size :])
    method = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    packed.edit("config.json", quantization_config=method)
    values, expected = (converted(one, "F32")[0] for one in (packed, plain))
    assert all(np.array_equal(values[name], expected[name]) for name in expected)


def test_gpt_oss_keeps_its_mxfp4(tmp_path):
    packed, plain = (write_recorded(tmp_path / kind, "gptoss")[0] for kind in ("packed", "plain"))
    random, sizes = np.random.default_rng(0), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in plain.weights if key.endswith("_proj")]:
        experts, width, rows = packed.weights.pop(key).shape
        codes = random.integers(0, 16, (experts, rows, width // 32, 32), "u1")
        scales = random.integers(120, 125, codes.shape[:-1], "u1")
        values = np.r_[sizes, -sizes][codes] * 2.0 ** (scales[..., None] - 127.0)
        plain.weights[key] = values.reshape(experts, rows, width).swapaxes(1, 2).astype("f4")
        blocks = codes[..., ::2] + 16 * codes[..., 1::2]
        packed.weights |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    for checkpoint in packed, plain:
        save(checkpoint, checkpoint.weights)
    packed.edit("config.json", quantization_config={"quant_method": "mxfp4"})
    (values, kinds, _), (expected, _, _) = converted(packed), converted(plain, "F32")
    kept = [name for name, kind in kinds.items() if kind == "MXFP4"]
    assert len(kept) == 12 and all(np.array_equal(values[name], expected[name]) for name in kept)


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales"])
def test_a_missing_part(tmp_path, part):
    packed, _ = write_pair(tmp_path, "smollm3", gptq)
    del packed.weights[f"model.layers.1.mlp.up_proj.{part}"]
    save(packed, packed.weights)
    with pytest.raises(ModelFileError, match=r"tensors of model\.layers\.1\.mlp\.up_proj are inco"):
        converted(packed)


@pytest.mark.parametrize("pack", [gptq, awq, compressed])
def test_whatever_is_damaged_gives_a_file_or_a_clear_error(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(writer, "CHUNK_VALUES", 2**20)
    packed, _ = write_pair(tmp_path, "qwen3next", pack, symmetric=False)
    config, chance, refused = (
        json.loads((packed.folder / "config.json").read_bytes()),
        random.Random(0),
        0,
    )
    damages = [np.transpose, np.ravel, np.negative, lambda x: x[:0], lambda x: x[1:]]
    damages += [lambda x: x[..., 1:], lambda x: x[None], lambda x: x.astype("f4"), lambda x: x + 99]
    for _ in range(60):
        tensors, changed = dict(packed.weights), json.loads(json.dumps(config))
        if chance.random() < 0.6:
            key = chance.choice([key for key in tensors if "proj" in key])
            tensors[key] = chance.choice(damages)(tensors[key])
        else:
            level = chance.choice([changed, changed["quantization_config"]])
            level[chance.choice(list(level))] = chance.choice(
                [None, 0, -1, 3, 2**40, "x", [], [1], {}]
            )
        save(packed, tensors)
        (packed.folder / "config.json").write_text(json.dumps(changed))
        try:
            converted(packed)
            (packed.folder / "model.gguf").unlink()
        except TenutoError:
            refused += 1
            assert not list(packed.folder.glob("model.gguf*"))
    assert 20 < refused < 60
