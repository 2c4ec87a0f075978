"""The public API, on real libllama."""

import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tenuto
from support.tiny import ARCHITECTURES, VOCABULARY, write_tiny
from tenuto.hosting import trials

LONG = {"max_tokens": 40, "ignore_eos": True, "seed": 7}
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny):
    with tenuto.load(tiny(), context=20_000) as loaded:
        yield loaded


def notices(path, **options):
    seen = []
    with tenuto.load(path, progress=seen.append, **options) as model:
        assert model.complete("a", **LONG).result().finish_reason == "length"
    return " ".join(event.text for event in seen if isinstance(event, tenuto.Notice))


def test_every_public_name_exists():
    assert all(getattr(tenuto, name) for name in tenuto.__all__)
    assert not hasattr(tenuto, "Sequence")


def test_all_views_of_a_reply_agree(model):
    async def streamed():
        return "".join([text async for text in model.chat("Hi", **LONG)])

    async def awaited():
        async with model.chat("Hi", **LONG) as reply:
            return await reply

    reply = model.chat("Hi", **LONG)
    result = reply.result()
    assert (len(result.tokens), result.exact, result.seed) == (40, True, 7)
    assert (
        "".join(reply) == asyncio.run(streamed()) == result.text == model.detokenize(result.tokens)
    )
    assert asyncio.run(awaited()).tokens == result.tokens

    *earlier, last = model.chat("Hi", **LONG).events()
    assert isinstance(earlier[0], tenuto.PromptProgress) and isinstance(last, tenuto.Done)
    assert sum((getattr(event, "tokens", ()) for event in earlier), ()) == result.tokens


def test_a_second_loop_goes_on_where_the_first_stopped(model):
    reply = model.complete("a", **LONG)
    assert next(iter(reply)) + "".join(reply) == reply.result().text
    assert list(reply) == []


def test_an_unseeded_answer_can_be_repeated(model):
    first, other = (model.complete("a", **LONG | {"seed": None}).result() for _ in range(2))
    again = model.complete("a", **LONG | {"seed": first.seed}).result()
    assert again.tokens == first.tokens != other.tokens


def test_logprobs_ignore_the_settings(model):
    plain, biased = (
        model.complete("a", max_tokens=1, top_logprobs=3, **settings).result().logprobs[0]
        for settings in ({"temperature": 0}, {"temperature": 2, "logit_bias": {9: 100}})
    )
    assert plain.top == biased.top and len(plain.top) == 3
    assert (plain.token, plain.logprob) == (plain.top[0].token, plain.top[0].logprob)
    assert biased.token == 9 and biased.logprob < plain.logprob < 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_threads_share_a_model_and_get_their_solo_answers(tiny, architecture):
    with tenuto.load(tiny(architecture)) as model, ThreadPoolExecutor(12) as pool:

        def answer(number):
            return model.chat(f"Visitor {number}" * (1 + number % 5), **LONG).result().tokens

        assert model.exact
        together = list(pool.map(answer, range(24)))
        assert together == list(map(answer, range(24)))
        assert len(set(together)) > 1


def test_cancel_keeps_the_text_so_far(model):
    with model.complete("a", **ENDLESS) as reply:
        first = next(iter(reply))
        with pytest.raises(TimeoutError):
            reply.result(timeout=0)
    assert reply.result().finish_reason == "cancelled"
    assert reply.result().text.startswith(first)


def test_a_forgotten_reply_is_cancelled(model):
    generation = model.complete("a", **ENDLESS)._generation
    assert generation.wait(2**63).result.finish_reason == "cancelled"


def test_a_reply_keeps_its_model_loaded_and_no_longer(tiny):
    before = set(threading.enumerate())
    reply = tenuto.load(tiny()).complete("a", **LONG)
    gc.collect()
    assert reply.result().finish_reason == "length"
    [engine] = [t for t in set(threading.enumerate()) - before if t.name == "tenuto-engine"]
    del reply
    engine.join(timeout=60)
    assert not engine.is_alive()


def test_a_closed_model_says_so(tiny):
    with tenuto.load(tiny(), context=20_000) as model:
        reply = model.complete("a", **ENDLESS)
    model.close()
    assert reply.result().finish_reason == "cancelled"
    for use in (model.chat, model.complete, model.tokenize, lambda _: model.complete([5])):
        with pytest.raises(tenuto.EngineError, match="closed"):
            use("a")


def test_a_program_may_end_in_the_middle_of_an_answer(tiny):
    program = f"import tenuto; r = tenuto.load({str(tiny())!r}).chat('a', ignore_eos=True)"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_the_context_bounds_prompt_and_answer(tiny):
    with tenuto.load(tiny(), context=100) as model:
        full = model.complete([5] * 90, **ENDLESS).result()
        assert (len(full.tokens), full.finish_reason) == (10, "length")
        with pytest.raises(tenuto.ContextOverflowError, match=r"has 100 tokens.*holds 100"):
            model.complete([5] * 100)

        turns = [{"role": role, "content": "x" * 20} for role in ("user", "assistant") * 3][:-1]
        reply = model.chat(turns, max_tokens=1)
        assert "left out" in next(reply.events()).text
        assert reply.result().truncated_messages == 4
        with pytest.raises(tenuto.ContextOverflowError):
            model.chat(turns, truncate=False)


@pytest.mark.parametrize("prompt", [[], [-1], [VOCABULARY], [1.5], ["a"], b"a", None])
def test_bad_token_ids_never_reach_llama_cpp(model, prompt):
    with pytest.raises(tenuto.SettingsError):
        model.complete(prompt)


def test_a_bias_on_an_unknown_token_is_refused(model):
    with pytest.raises(tenuto.SettingsError, match=f"logit_bias.*{VOCABULARY - 1}"):
        model.complete("a", logit_bias={VOCABULARY: 1})


def test_a_models_own_recommendation_is_the_default(tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_p": 7.0}
    with tenuto.load(write_tiny(tmp_path / "m.gguf", keys=keys)) as model:
        assert model.defaults == tenuto.Settings(temperature=0.6)


def test_slow_or_risky_choices_are_announced(tiny, tmp_path):
    assert "trained for 512" in notices(tiny(), context=600)
    assert "built-in" in notices(write_tiny(tmp_path / "m.gguf", template=None))
    assert "read from the file" in notices(tiny(), memory_limit="7.9MB", context=256)


def test_an_unspecified_pooling_is_no_sign_of_an_embedding_model(tmp_path):
    with tenuto.load(
        write_tiny(tmp_path / "m.gguf", keys={"llama.pooling_type": 2**32 - 1})
    ) as model:
        assert model.exact


def test_a_graph_that_aborts_on_a_batch_gets_one_slot(tiny, monkeypatch):
    probe = trials.probe
    monkeypatch.setattr(trials, "probe", lambda *how: replace(probe(*how), batches=False))
    with tenuto.load(tiny(), context=20_000) as model:
        replies = [model.complete(text, **ENDLESS) for text in "ab"]
        next(iter(replies[0]))
        assert model.stats().cells < 2 * 20_000 and model.stats().running <= 1


def test_stock_kernels_do_not_claim_to_be_exact(tiny):
    with tenuto.load(tiny(), kernels="stock") as model:
        assert not model.complete("a", max_tokens=1).result().exact


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"architecture": "llama9"}, tenuto.UnsupportedModelError, "architecture 'llama9'"),
        ({"keys": {"llama.pooling_type": 1}}, tenuto.UnsupportedModelError, "embedding"),
        ({"edit": lambda w: w.pop("blk.1.ffn_up.weight")}, tenuto.ModelFileError, "ffn_up"),
        ({"edit": lambda w: w["output_norm.weight"].fill(np.nan)}, tenuto.ModelFileError, "NaN"),
        ({"keys": {"llama.expert_used_count": 3}}, tenuto.ModelFileError, "crashes llama.cpp"),
    ],
)
def test_a_bad_model_is_an_error_and_never_a_crash(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        tenuto.load(write_tiny(tmp_path / "m.gguf", **{"kind": "Q8_0"} | changes))


def test_a_file_is_tried_once_until_it_changes(tmp_path):
    def tried():
        seen = []
        tenuto.load(tmp_path / "m.gguf", progress=seen.append).close()
        return any("Checking" in getattr(event, "task", "") for event in seen)

    write_tiny(tmp_path / "m.gguf")
    assert (tried(), tried()) == (True, False)
    write_tiny(tmp_path / "m.gguf", seed=1)
    assert tried()


def test_ctrl_c_during_a_load_is_raised(tiny):
    def interrupt(event):
        if getattr(event, "task", "").startswith("Loading") and event.done_bytes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tenuto.load(tiny(), progress=interrupt)


@pytest.mark.real
def test_a_real_chat(smollm2):
    with tenuto.load(smollm2) as model:
        messages = [{"role": "human", "content": "What is the capital of France?"}]
        first = model.chat(messages, temperature=0, max_tokens=40).result()
        assert "Paris" in first.text and first.exact

        messages += [{"role": "ai", "content": first.text}, {"role": "user", "content": "Italy?"}]
        second = model.chat(messages, temperature=0, max_tokens=1).result()
        assert second.timings.cache_n >= first.timings.prompt_n + len(first.tokens) - 1

        messages.append({"role": "assistant", "content": "The capital of Italy is"})
        assert model.chat(messages, temperature=0, stop=".").result().text == " Rome"


def test_copied_windows_do_not_overfill_the_pool(tmp_path):
    path = write_tiny(tmp_path / "m.gguf", "gemma2", keys={"gemma2.attention.sliding_window": 128})
    with tenuto.load(path, kernels="stock") as model:  # whose pool is one context
        start = [5 + i % 200 for i in range(150)]
        model.complete(start, max_tokens=300, **ENDLESS).result()
        for number in range(48):
            result = model.complete([*start, 210 + number], max_tokens=2, **ENDLESS).result()
            assert len(result.tokens) == 2
        assert result.timings.cache_n > 100


def test_a_gguf_v2_file_without_a_template_can_chat(tmp_path):
    path = write_tiny(tmp_path / "m.gguf", template=None, keys={"general.name": "LLaMA v2"})
    path.write_bytes(b"GGUF\x02" + path.read_bytes()[5:])
    assert "built-in" in notices(path)
    with tenuto.load(path, template="llama2") as model:
        chat, raw = model.chat("Hi", **LONG), model.complete("[INST] Hi [/INST]", **LONG)
        assert chat.result().tokens == raw.result().tokens
