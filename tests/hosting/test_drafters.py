"""Heads, other tokenizers and recurrent models through the public API, on real libllama."""

import random
import shutil
from functools import cache

import gguf
import pytest

import tenuto
from support.ggufs import copy_with
from support.recorded import convert_with_head
from support.replies import paused_midway
from support.tiny import write_tiny
from tenuto.decoding import speculative
from tenuto.decoding.draft_budget import GuessKind
from tenuto.decoding.drafters.drafter import Drafter, Guess
from tenuto.decoding.drafters.head import OwnHead
from tenuto.store import Store

LONG = {"max_tokens": 40, "ignore_eos": True, "seed": 7, "logprobs": True}

pytestmark = pytest.mark.usefixtures("guesses")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(lambda name: convert_with_head(tmp_path_factory.mktemp(name), name)[:2])


@pytest.fixture
def only_heads(monkeypatch):
    """So that `draft_n` counts their guesses. Random weights make bad ones, so all are taken."""
    monkeypatch.setattr(OwnHead, "_pays", lambda _, __, budget, ___: len(budget.reaches) < 3)
    monkeypatch.setattr(
        speculative, "drafters_for", lambda w, _: [OwnHead(w, w.head)] if w.head else []
    )


def guessed(path, **options):
    """How many guesses were checked, in an answer that is the same as without."""
    with tenuto.load(path, **options) as model:
        plain, answer = (model.chat("Hi", draft=one, **LONG).result() for one in ("off", None))
    assert [e.logprob for e in answer.logprobs] == [e.logprob for e in plain.logprobs]
    assert (answer.tokens, answer.exact) == (plain.tokens, True)
    return answer.timings.draft_n


class Scripted(Drafter):
    def __init__(self, answer, chance):
        self._answer, self._chance, self._random = answer, chance, random.Random(0)

    def guess(self, branch):
        if len(branch.answer) >= len(self._answer):
            return None
        token = self._answer[len(branch.answer)]
        wrong = self._random.random() >= self._chance
        return Guess(5 + token % 250 if wrong else token, (GuessKind(object(), 0.9),))


@pytest.mark.parametrize("architecture", ["qwen3next", "mamba2", "lfm2"])
@pytest.mark.parametrize("chance", [1, 0, 0.6], ids=["right", "wrong", "random"])
def test_any_drafter_gives_a_recurrent_models_own_text(
    tiny, tmp_path, monkeypatch, architecture, chance
):
    with tenuto.load(tiny(architecture)) as model:
        plain = model.chat("Hi", draft="off", **LONG).result()
        monkeypatch.setattr(
            speculative, "drafters_for", lambda *_: [Scripted(plain.tokens, chance)]
        )
        before = model.stats().tokens_computed
        whole = model.chat("Hi", **LONG).result()
        timings, computed = whole.timings, model.stats().tokens_computed - before
        assert timings.draft_n > 20 and (timings.draft_n_accepted > 0) == (chance > 0)
        wrong = timings.draft_n - timings.draft_n_accepted
        assert computed == timings.prompt_n + 39 + wrong  # so no token was computed twice

        reply = paused_midway(model, tokens=9, **LONG)
        reply.save(tmp_path / "saved")
        reply.pause("memory")
        reply.resume()
        answers = [whole, reply.result(), tenuto.restore(tmp_path / "saved").result()]
    assert [answer.logprobs for answer in answers] == [plain.logprobs] * 3


@pytest.mark.parametrize("name", ["qwen3next", "qwen35moe", "gemma4"])
def test_auto_takes_a_head_from_the_file_or_beside_it(files, only_heads, name):
    assert guessed(files(name)[0]) > 40
    assert guessed(files(name)[0], draft="ngram") == 0


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_answers_with_a_head_share_steps_pause_and_go_on(files, only_heads, name, tmp_path):
    each = [LONG | {"seed": seed} for seed in range(6)]
    with tenuto.load(files(name)[0]) as model:
        plain = [model.chat("Hi", draft="off", **one).result().logprobs for one in each]
        paused = paused_midway(model, tokens=9, **each[0])
        paused.save(tmp_path / "saved")
        replies = [model.chat("Hi", **one) for one in each]
        assert [reply.result().logprobs for reply in replies] == plain
        paused.resume()
        assert paused.result().logprobs == plain[0]
    restored = tenuto.restore(tmp_path / "saved").result()
    assert restored.logprobs == plain[0] and restored.timings.draft_n > 20


def test_a_head_elsewhere_is_named_or_stored(files, only_heads, tmp_path):
    model, head = files("gemma4")
    alone = shutil.copy(model, tmp_path)
    assert guessed(alone) == 0 < guessed(alone, draft=head)
    Store().pull(head, name="helper")
    assert guessed(alone) > 0
    with pytest.raises(tenuto.UnsupportedModelError, match="draft head of another model"):
        tenuto.load(files("qwen35")[0], draft=head)
    with pytest.raises(tenuto.UnsupportedModelError, match=r"is a draft head.*as its --draft"):
        tenuto.load(head)


def test_qwens_head_in_a_file_of_its_own(files, only_heads, tmp_path):
    whole = files("qwen35")[0]
    model = copy_with(whole, tmp_path / "m-F32.gguf", lambda name: "blk.4." not in name)
    assert guessed(model) == 0
    copy_with(whole, tmp_path / "mtp-m-F32.gguf", lambda n: "blk.4." in n or "blk" not in n)
    assert guessed(model) > 0


def test_a_broken_head_leaves_the_model_as_it_was(files, only_heads, tmp_path):
    path = shutil.copy(files("qwen35")[0], tmp_path)
    norm = next(one for one in gguf.GGUFReader(path, "r+").tensors if "enorm" in one.name)
    norm.data[:] = float("nan")
    assert guessed(path) == 0


@pytest.mark.parametrize("architecture", ["llama", "qwen3next"])
def test_a_drafter_with_another_tokenizer_changes_no_bit(tiny, tmp_path, architecture):
    keys = {"tokenizer.ggml.eos_token_id": 0}
    foreign = write_tiny(tmp_path / "foreign.gguf", architecture, keys=keys)
    with tenuto.load(tiny(architecture), draft=foreign) as model:
        before = model.chat("Hi", draft="off", **LONG).result()
        answer = model.chat("Hi", **LONG).result()
        (small,) = model._host.partner_models
        assert model._host.engine.runners[small.model].tokens_computed > 20
    assert answer.tokens == before.tokens


def test_a_recurrent_small_model_of_a_cascade_never_goes_back_to_the_prompt(tiny):
    rule = {"small": tiny("qwen3next"), "threshold": 0.001, "plausibility": 0.5}
    few = {"logit_bias": dict.fromkeys(range(102, 106), 9), "max_tokens": 200}
    with tenuto.load(tiny("qwen3next", "Q8_0"), cascade=rule) as model:
        model.chat("Hi", **LONG | few).result()
        runner = model._host.engine.runners[model._host.partner_models[0].model]
        assert runner.tokens_computed < 200 * 10
