"""Teams through the public API, on real libllama."""

import json
import runpy
import shutil
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pytest

import tenuto
from support.replies import notices, paused_midway
from support.tiny import ARCHITECTURES, write_tiny
from tenuto.backend.weights import Weights
from tenuto.core.team import EMBEDDER
from tenuto.decoding.topics import Topics
from tenuto.store import Store, drafters

LONG = {"max_tokens": 40, "ignore_eos": True, "seed": 7, "logprobs": True}
EAGER = {"threshold": 0.005, "plausibility": 0.3}  # random weights are sure of nothing
LARGE, SMALL = "llama-Q8_0", "llama-Q4_0"

pytestmark = pytest.mark.usefixtures("guesses")


@pytest.fixture(scope="module")
def pair(tiny):
    """The same weights in two quantizations, so that they often agree."""
    return tiny(kind="Q4_0"), tiny(kind="Q8_0")


@pytest.fixture(scope="module")
def team(pair):
    with tenuto.load(tenuto.Team(pair, **EAGER)) as loaded:
        yield loaded


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_draft_changes_no_bit(tiny, architecture):
    with tenuto.load(tiny(architecture, "Q8_0"), draft=tiny(architecture)) as model:
        for sampling in ({"temperature": 0}, {}):
            plain, *guessed = (
                model.chat("Hi " * 9, draft=draft, **LONG, **sampling).result()
                for draft in ("off", None, "ngram")
            )
            for answer in guessed:
                assert answer.exact and answer.text == plain.text
                assert [e.logprob for e in answer.logprobs] == [e.logprob for e in plain.logprobs]
            assert guessed[0].timings.draft_n_accepted > 0 == plain.timings.draft_n


@pytest.mark.parametrize(
    ("architecture", "kernels", "on"),
    [
        ("llama", "auto", True),
        ("gemma2", "auto", True),
        ("qwen3next", "auto", True),
        ("llama", "stock", False),
    ],
)
def test_auto_guesses_only_where_that_is_exact(tiny, architecture, kernels, on):
    with tenuto.load(tiny(architecture), kernels=kernels) as model:
        answer = model.complete("aaaa", logit_bias={102: 99}, **LONG).result()
    assert (answer.timings.draft_n > 0, answer.tokens_by_model) == (on, {})


def test_auto_finds_a_smaller_model_of_the_family(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(drafters, "_FAMILY_SHARE", 2)
    stranger = write_tiny(tmp_path / "other.gguf", keys={"tokenizer.ggml.eos_token_id": 9})
    for name, path in (("a-stranger", stranger), ("kin", tiny())):
        Store().pull(path, name=name)
    for draft, expected in ((None, ["kin"]), ("ngram", [])):
        with tenuto.load(tiny(kind="F16"), draft=draft) as model:
            assert [member.name for member in model._host.partner_models] == expected
            accepted = model.chat("Hi", **LONG).result().timings.draft_n_accepted
            assert (accepted > 8) == bool(expected)


def test_a_cascade_names_each_writer_and_its_ends_are_each_model_alone(team, pair):
    answer = team.chat("Hi", **LONG).result()
    writers = [entry.model for entry in answer.logprobs]
    assert answer.tokens_by_model == {name: writers.count(name) for name in (SMALL, LARGE)}
    assert answer.exact and min(answer.tokens_by_model.values()) > 0
    for threshold, path, name in ((0, pair[0], SMALL), (1, pair[1], LARGE)):
        end = team.chat("Hi", cascade={"small": pair[0], "threshold": threshold}, **LONG).result()
        with tenuto.load(path) as alone:
            assert end.tokens == alone.chat("Hi", **LONG).result().tokens
        assert end.tokens_by_model == {name: 40}
    assert team.chat("Hi", cascade=False, **LONG).result().tokens == end.tokens != answer.tokens


def test_a_cascade_is_the_same_among_others_and_follows_a_schema(team):
    alone = [team.chat("Hi", **LONG | {"seed": seed}).result().logprobs for seed in range(4)]
    replies = [team.chat("Hi", **LONG | {"seed": seed}) for seed in range(4)]
    assert [reply.result().logprobs for reply in replies] == alone
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 4}
    assert len(json.loads(team.chat("Hi", format=schema, seed=1).result().text)) == 4


def test_a_saved_cascade_brings_its_team_back(team, pair, tmp_path):
    whole = team.chat("Hi", **LONG).result()
    paused_midway(team, **LONG).save(tmp_path / "saved")
    restored = tenuto.restore(tmp_path / "saved").result()
    assert (restored.logprobs, restored.tokens_by_model) == (whole.logprobs, whole.tokens_by_model)
    with tenuto.load(pair[1]) as model:  # its partner joins later, and must follow it
        reply = paused_midway(model, cascade={"small": pair[0], **EAGER}, **LONG)
        reply.pause(release="memory")
    reply.resume()
    assert reply.result().logprobs == whole.logprobs


def test_a_saved_answer_goes_on_without_a_drafter_that_is_gone(pair, tmp_path):
    drafter = shutil.copy(pair[0], tmp_path)
    with tenuto.load(pair[1], draft=drafter) as model:
        whole = model.chat("Hi", **LONG).result()
        paused_midway(model, **LONG).save(tmp_path / "saved")
    Path(drafter).unlink()
    assert tenuto.restore(tmp_path / "saved").result().logprobs == whole.logprobs


def test_a_loaded_team_needs_neither_its_files_nor_the_folder_it_was_named_in(
    pair, tmp_path, monkeypatch
):
    small = Path(shutil.copy(pair[0], tmp_path))
    monkeypatch.chdir(tmp_path)
    with tenuto.load(pair[1], cascade={"small": f"./{small.name}", **EAGER}) as model:
        monkeypatch.chdir("/")
        paused_midway(model, **LONG).save(tmp_path / "saved")
        restored = tenuto.restore(tmp_path / "saved").result()
        small.unlink()
        assert model.chat("Hi", **LONG).result().logprobs == restored.logprobs


def test_the_large_model_writes_beyond_the_small_ones_context_even_at_threshold_0(pair):
    with tenuto.load(tenuto.Team(pair, threshold=0), context=1024, parallel=1) as model:
        answer = model.complete([9] * 500, **LONG).result()
    assert answer.tokens_by_model == {SMALL: 13, LARGE: 27} and answer.timings.prompt_n == 500


def test_a_request_has_its_own_context_whatever_its_host_was_loaded_for(team, pair):
    with tenuto.load(tenuto.Team(pair, **EAGER), context=64) as short:
        longer = tenuto.LoadedModel(short._host, short._template, False, short._find, context=512)
        assert short._host.holds(512)
        answers = [model.complete([9] * 99, **LONG).result() for model in (longer, team)]
    assert answers[0].logprobs == answers[1].logprobs


def test_a_rule_chooses_each_token_and_must_be_given_again_to_restore(pair, tmp_path):
    routed = tenuto.Team(pair, route=lambda step: step.models[step.position % 2])
    with tenuto.load(routed) as model:
        whole = model.chat("Hi", **LONG).result()
        paused_midway(model, **LONG).save(tmp_path / "saved")
    assert [entry.model for entry in whole.logprobs] == [SMALL, LARGE] * 20
    with pytest.raises(tenuto.SettingsError, match="Give the team again"):
        tenuto.restore(tmp_path / "saved")
    assert tenuto.restore(tmp_path / "saved", routed).result().logprobs == whole.logprobs


def test_the_sample_rule():
    rule = runpy.run_path(str(Path(__file__).parents[2] / "examples/teams/rule.py"))["route"]
    step = tenuto.Step(("s", "l"), "Two and two make", 4, "s", " four", 0.9)
    assert rule(step) == "s"
    assert rule(replace(step, proposal="4")) == rule(replace(step, confidence=0.1)) == "l"


def test_a_team_that_does_not_fit_is_loaded_in_turn(team, pair, monkeypatch):
    resident, most, seen = set(), [0], []
    load, close = Weights.__init__, Weights.close

    def counted(weights, *arguments):
        load(weights, *arguments)
        resident.add(weights)
        most.append(len(resident))

    monkeypatch.setattr(Weights, "__init__", counted)
    monkeypatch.setattr(Weights, "close", lambda w: (resident.discard(w), close(w)))
    options = {"memory_limit": "12MB", "progress": seen.append}
    with tenuto.load(tenuto.Team(pair, **EAGER), **options) as model:
        answer = model.chat("Hi", **LONG | {"max_tokens": 8}).result()
    assert answer.logprobs == team.chat("Hi", **LONG).result().logprobs[:8]
    assert max(most) == 1 and len(most) > 3 and not resident
    assert "loaded in turn" in " ".join(getattr(event, "text", "") for event in seen)


def test_a_team_stays_within_its_limit_and_a_drafter_gives_way(pair):
    with tenuto.load(tenuto.Team(pair), memory_limit="40MB") as model:
        assert 30e6 < model._host.memory_bytes <= 40e6 and not model._host.plan.in_turn
    seen = []
    with tenuto.load(pair[1], draft=pair[0], memory_limit="12MB", progress=seen.append) as model:
        assert model.chat("Hi", **LONG).result().finish_reason == "length"
        assert not model._host.partner_models
        with pytest.raises(tenuto.MemoryLimitError, match=r"Name them to tenuto\.load"):
            model.chat("Hi", cascade={"small": pair[0]})
    assert f"no room for {SMALL}" in " ".join(getattr(event, "text", "") for event in seen)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tenuto.Team([]), "needs a model"),
        (lambda: tenuto.Team("a", threshold=0.5), "two models or more"),
        (lambda: tenuto.Team(["a", "b"], threshold=80), "from 0 to 1"),
        (lambda: tenuto.Team(["a", 5]), "name or path"),
        (lambda: tenuto.Team(["a", "b"], route="f"), "Python function"),
        (lambda: tenuto.Specialist("a", "poetry"), "needs a topic"),
        (lambda: tenuto.Settings(cascade={"small": "a", "treshold": 1}), "at most threshold"),
        (lambda: tenuto.load("nothing", draft=""), "name or path"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(tenuto.SettingsError, match=message):
        make()


def test_a_preview_without_a_smaller_model_says_so(pair):
    with tenuto.load(pair[1]) as model:
        assert "Name one as draft" in notices(model.chat("Hi", preview=True, **LONG))


def test_a_draft_that_is_refused_is_not_loaded(tiny, tmp_path):
    broken = write_tiny(tmp_path / "broken.gguf", edit=lambda weights: weights.popitem())
    with tenuto.load(tiny(), threads=1) as model:
        with pytest.raises(tenuto.ModelFileError, match="Cannot load"):
            model.chat("Hi", draft=broken)
        assert model._host.partner_models == []


@pytest.mark.real
def test_another_tokenizer_and_template(smollm2, tiny, kept_home, monkeypatch):
    Store().pull(Store(kept_home).resolve(EMBEDDER).path, name=EMBEDDER)
    monkeypatch.setattr(Topics, "__init__", lambda *_: None)
    monkeypatch.setattr(Topics, "choose", lambda _, __, text, ___: None if text else 0)
    team = tenuto.Team(tiny(), specialists=[{"model": smollm2, "topic": "math"}])
    with tenuto.load(team) as model:
        asked = "Write three sentences about cats."
        answer = model.chat(asked, temperature=0, max_tokens=50, logprobs=True).result()
        runs = [list(run) for _, run in groupby(answer.logprobs, lambda entry: entry.model)]
        with tenuto.load(smollm2) as alone:
            own = alone.chat(asked, temperature=0, max_tokens=50).result().text
        first = "".join(entry.text for entry in runs[0])
        assert len(runs) == 2 and own.startswith(first) and own[len(first)].isspace()
        assert answer.text == b"".join(e.piece for e in answer.logprobs).decode(errors="replace")
        assert answer.mixed_ids
        tools = [{"function": {"name": "clock"}}]
        assert "takes no part" in notices(model.chat(asked, tools=tools, max_tokens=1))
