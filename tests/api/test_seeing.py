"""An image is part of the prompt like any token."""

import json
import subprocess
import sys
from itertools import count

import pytest

import tenuto
from support.replies import notices, paused_midway
from support.sighted import FAMILIES, picture, question, saved, write_sighted
from tenuto.core.errors import ModelFileError, StorageError, UnsupportedModelError
from tenuto.core.events import PromptProgress
from tenuto.core.slices import Sliced
from tenuto.store import Store

ASK = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": True}
FIRST, SECOND = (question(saved(picture((128, 64), seed))) for seed in (0, 1))
SALTS = map(str, count())


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, sighted):
    with tenuto.load(sighted(request.param)) as loaded:
        yield loaded


def afresh(model, messages, **changes):
    return model.chat(messages, **ASK | changes, cache_salt=next(SALTS)).result()


def tiles_encoded(model):
    return model._encoder(model._projector).tiles_encoded


def next_turn(messages):
    return [*messages, {"role": "assistant", "content": "A."}, {"role": "user", "content": "Why?"}]


@pytest.fixture
def slow_encoder(monkeypatch):
    """Each slice gets no time, so that a tile takes several."""
    run = Sliced.run
    monkeypatch.setattr(Sliced, "run", lambda self, seconds: run(self, 0))
    monkeypatch.setattr("tenuto.backend.projector._BREAK_SECONDS", 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_those_of_transformers(tmp_path, family):
    record = write_sighted(tmp_path, family)
    expected, errors = dict(record["logprobs"]), []
    with tenuto.load(Store().pull(tmp_path, quant="F32").name) as model:
        for seed in (0, 1):
            messages = question(picture(record["size"], seed))
            result = afresh(model, messages, top_logprobs=20)
            top = {one.token: one.logprob for one in result.logprobs[0].top}
            errors.append(max(abs(top.get(token, 0) - x) for token, x in expected.items()))
            assert result.timings.prompt_n == record["tokens"] == model.count_tokens(messages)
    assert errors[0] < (0.03 if family == "gemma3" else 0.003)  # ggml's GELU is a table of halves
    assert errors[1] > 0.3


def test_a_second_question_encodes_nothing_and_reads_only_the_new_tokens(model):
    salt = {"cache_salt": next(SALTS)}
    first = model.chat(FIRST, **ASK, **salt).result()
    before = tiles_encoded(model)
    second = model.chat(next_turn(FIRST), **ASK, **salt).result()
    assert tiles_encoded(model) == before > 0
    assert second.timings.cache_n >= first.timings.prompt_n - 8  # a hybrid's last checkpoint
    assert second.logprobs == afresh(model, next_turn(FIRST)).logprobs
    assert tiles_encoded(model) > before  # nothing crosses from one salt to another


def test_two_images_of_one_size_never_share_cells(model):
    alone, salt = afresh(model, SECOND), {"cache_salt": next(SALTS)}
    first, second = (model.chat(one, **ASK, **salt).result() for one in (FIRST, SECOND))
    assert first.logprobs != second.logprobs == alone.logprobs
    assert second.timings.cache_n <= len("_user\nLook at <start_of_image>_")


def test_an_answer_is_the_same_in_a_batch(model, slow_encoder, guesses):
    chats = [FIRST, "No picture " * 9, SECOND, FIRST, [*next_turn(SECOND)[:2], *FIRST]]
    alone, salt = [afresh(model, one).logprobs for one in chats], next(SALTS)
    replies = model._host.engine.call(
        lambda: [model.chat(one, **ASK, cache_salt=salt) for one in chats]
    ).result()
    assert [reply.result().logprobs for reply in replies] == alone


def test_it_goes_on_in_another_process(model, tmp_path):
    expected = afresh(model, FIRST)
    reply = paused_midway(model, FIRST, tokens=2, **ASK)
    reply.save(tmp_path / "seen.tenuto")
    program = "import sys, tenuto; print(list(tenuto.restore(sys.argv[1]).result().tokens))"
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "seen.tenuto"])
    assert json.loads(output) == list(expected.tokens)
    reply.pause("memory")
    reply.resume()
    assert reply.result().logprobs == expected.logprobs


def test_one_that_was_saved_before_its_image_was_read_has_the_image(model, tmp_path):
    reply = paused_midway(model, FIRST, tokens=0, **ASK, cache_salt=next(SALTS))
    reply.save(tmp_path / "early.tenuto")
    reply.cancel()
    restored = model.restore(tmp_path / "early.tenuto").result()
    assert restored.logprobs == afresh(model, FIRST).logprobs


def test_another_projector_cannot_go_on_with_it(sighted, tmp_path):
    with tenuto.load(sighted()) as model:
        paused_midway(model, FIRST, tokens=0, **ASK).save(tmp_path / "early.tenuto")
    data = bytearray(sighted().with_name("mmproj-model.gguf").read_bytes())
    data[-4] ^= 1
    (other := tmp_path / "other.gguf").write_bytes(data)
    with pytest.raises(StorageError, match="another projector"):
        tenuto.restore(tmp_path / "early.tenuto", sighted(), projector=other).result()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prompt_cache_spares_the_next_load_the_encoder(sighted, family):
    def answer(messages):
        with tenuto.load(sighted(family)) as model:
            return model.chat(messages, **ASK, system="Be brief. " * 30).result(), tiles_encoded(
                model
            )

    (first, encoded), (second, again), (other, _) = map(answer, (FIRST, FIRST, SECOND))
    assert (encoded > 0, again) == (True, 0)
    assert second.logprobs == first.logprobs != other.logprobs


def test_encoding_shows_progress_lets_others_write_and_can_be_cancelled(sighted, slow_encoder):
    with tenuto.load(sighted()) as model:
        engine, expected = model._host.engine, afresh(model, FIRST)

        def while_it_encodes():
            before = tiles_encoded(model)
            seeing, writing = model.chat(FIRST, **ASK), model.chat("Hi", **ASK)
            while writing.state != "done":
                engine.step()
            assert tiles_encoded(model) < before + 3
            seeing.cancel()

        engine.call(while_it_encodes).result()
        reply = model.chat(FIRST, **ASK)
        done = [one.processed for one in reply.events() if isinstance(one, PromptProgress)]
        assert done == sorted(done)
        assert len(set(done)) > 7  # more than its tiles and the texts around them
        assert reply.result().logprobs == expected.logprobs


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000), (2500, 2500)])
def test_a_picture_of_any_shape_has_tokens(model, size):
    assert 40 < model.count_tokens(question(picture(size))) < 1200
    if size[0] != 2500:
        assert len(afresh(model, question(picture(size))).tokens) == 8


def test_a_model_that_cannot_see_says_so(tiny, sighted):
    with tenuto.load(tiny()) as model:
        with pytest.raises(UnsupportedModelError, match="cannot see"):
            model.chat(FIRST)
        result = FIRST[0] | {"role": "tool"}
        assert model.chat([{"role": "user", "content": "Hi"}, result], **ASK).result().tokens
    with tenuto.load(tiny(), projector=sighted().with_name("mmproj-model.gguf")) as model:
        with pytest.raises(ModelFileError, match="published with the model"):
            model.chat(FIRST)
        assert model.chat("Hi", **ASK).result().tokens


def test_a_teams_main_model_answers_alone(sighted):
    with tenuto.load(sighted()) as model:
        reply = model.chat(FIRST, **ASK, draft=str(sighted("gemma3")))
        assert "answers alone" in notices(reply)
        assert reply.result().logprobs == afresh(model, FIRST).logprobs
