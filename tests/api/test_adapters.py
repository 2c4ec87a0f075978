"""LoRA adapters: PEFT's results, on one copy of the base."""

import json
import subprocess
import sys

import pytest

import tenuto
from support.adapters import write_adapted, write_lora, write_peft
from support.recorded import DATA, TOKENS
from support.replies import paused_midway
from tenuto.backend.weights import Weights
from tenuto.core.errors import TenutoError, UnsupportedModelError
from tenuto.store import Store

ASK = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": True}
TEXT = " ".join(map(str, range(120)))


def answer(path, **options):
    with tenuto.load(path, **options) as model:
        return model.chat(TEXT, **ASK).result()


@pytest.mark.parametrize("name", sorted(path.stem for path in (DATA / "adapters").iterdir()))
def test_logprobs_are_those_of_peft(tmp_path, name):
    base, adapter, record = write_adapted(tmp_path, name)
    expected, errors = dict(record["logprobs"]), []
    for given in (adapter, None):
        with tenuto.load(Store().pull(base, quant="F32").name, adapter=given) as model:
            result = model.complete(TOKENS, max_tokens=1, top_logprobs=20).result()
        top = {one.token: one.logprob for one in result.logprobs[0].top}
        errors.append(max(abs(top.get(token, 0) - x) for token, x in expected.items()))
    assert errors[0] < (0.03 if "gemma" in name else 0.003)
    assert errors[1] > 0.1


def test_the_prompt_cache_keeps_each_adapters_cells_apart(tiny, tmp_path, monkeypatch):
    adapters = [None, *(write_lora(tmp_path / f"{seed}.gguf", seed) for seed in (0, 1))]
    first = [answer(tiny(), adapter=one) for one in adapters]
    again = [answer(tiny(), adapter=one) for one in adapters]
    assert [one.timings.cache_n for one in first] == [0] * 3
    assert [one.timings.prompt_n for one in again] == [1] * 3
    assert [one.logprobs for one in again] == [one.logprobs for one in first]
    assert len({one.logprobs for one in first}) == 3


def test_a_saved_generation_goes_on_with_its_adapter_only(tiny, tmp_path):
    adapter, path = write_lora(tmp_path / "lora.gguf"), tmp_path / "saved.tenuto"
    with tenuto.load(tiny(), adapter=adapter) as model:
        paused_midway(model, TEXT, tokens=2, **ASK).save(path)
    expected = answer(tiny(), adapter=adapter)
    adapter.unlink()
    program = "import sys, tenuto; print(list(tenuto.restore(sys.argv[1]).result().tokens))"
    output = subprocess.check_output([sys.executable, "-c", program, path])
    assert json.loads(output) == list(expected.tokens)
    with tenuto.load(tiny()) as model, pytest.raises(TenutoError, match="another adapter"):
        model.restore(path)


def test_an_adapter_writes_in_a_team_with_no_second_copy(tiny, tmp_path, monkeypatch):
    adapter, greedy = write_lora(tmp_path / "maths.gguf"), ASK | {"temperature": 0}
    with tenuto.load(tiny()) as base, tenuto.load(tiny(), adapter=adapter) as adapted:
        start = base.complete([9, 8, 7], **greedy | {"max_tokens": 4}).result().tokens
        rest = adapted.complete([9, 8, 7, *start], **greedy | {"max_tokens": 4}).result().tokens
        assert base.complete([9, 8, 7], **greedy).result().tokens != start + rest

    loads, load = [], Weights.__init__
    monkeypatch.setattr(Weights, "__init__", lambda *given: loads.append(1) or load(*given))
    cascade = {"small": str(adapter), "route": lambda step: step.models[step.position < 4]}
    with tenuto.load(tiny(), cascade=cascade) as team:
        result = team.complete([9, 8, 7], **greedy).result()
    assert (result.tokens, result.tokens_by_model["maths"], len(loads)) == (start + rest, 4, 1)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"architecture": "qwen3"}, "architecture is 'qwen3'"),
        ({"width": 128}, r"ffn_up.weight is \(128, 256\)"),
        ({"layers": 3}, "has no blk.2"),
    ],
)
def test_one_for_another_base_is_refused_with_the_reason(tiny, tmp_path, changes, reason):
    with pytest.raises(UnsupportedModelError, match=f"another model: .*{reason}"):
        tenuto.load(tiny(), adapter=write_lora(tmp_path / "lora.gguf", **changes))
    assert Store().list() == []


@pytest.mark.parametrize(
    ("config", "shapes", "words"),
    [
        ({"use_dora": True}, {}, "use_dora.*merge_and_unload"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa"}, {}, "changes its base"),
        ({}, {"base_model.model.lm_head.weight": (288, 64)}, "lm_head"),
        ({}, {"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": (4, 8)}, "another"),
        ({}, {"base_model.model.model.layers.9.mlp.up_proj.lora_A.weight": (4, 8)}, "incomplete"),
    ],
)
def test_no_part_of_one_is_left_out_in_silence(tmp_path, config, shapes, words):
    base, adapter, record = write_adapted(tmp_path, "smollm3")
    write_peft(adapter, record["config"] | config, record["shapes"] | shapes)
    with pytest.raises(TenutoError, match=words):
        tenuto.load(base, adapter=adapter)


def test_an_adapter_and_a_model_are_not_mistaken_for_each_other(tiny, tmp_path):
    with pytest.raises(TenutoError, match="adapter"):
        tenuto.load(write_lora(tmp_path / "lora.gguf"))
    with pytest.raises(TenutoError, match="not a LoRA adapter"):
        tenuto.load(tiny(), adapter=tiny())
