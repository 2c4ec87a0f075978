"""Reading a transcript ahead, and an answer that is cut off."""

import pytest

import tenuto
from support.puppet import Puppet
from support.serving import eventually

SAID = "Could you tell me when the next train to Bergen leaves"
ASK = {"max_tokens": 4, "seed": 1, "logprobs": True}
CLOSING = len("\nassistant\n") + 2


@pytest.fixture
def model(tiny):
    with tenuto.load(tiny()) as model:
        yield model


@pytest.mark.parametrize("architecture", ["llama", "qwen3next"])
def test_what_was_prepared_is_not_read_again_and_changes_nothing(tiny, architecture):
    with tenuto.load(tiny(architecture), prompt_cache="off") as model:
        alone = model.chat(SAID, cache_salt="alone", **ASK).result()
        prepared = model.prepare(SAID).result()
        answer = model.chat(SAID, **ASK).result()
    assert (prepared.tokens, prepared.timings.prompt_n) == ((), alone.timings.prompt_n)
    assert (answer.logprobs, answer.timings.prompt_n <= 8) == (alone.logprobs, True)


def test_it_survives_new_words_and_a_correction(model):
    model.prepare(SAID[:-7].replace("Bergen", "Berlin")).result()
    assert model.chat(SAID, **ASK).result().timings.prompt_n == len("gen leaves") + CLOSING


def test_a_chat_waits_for_the_prompts_that_are_still_being_read(model, monkeypatch):
    (puppet := Puppet(monkeypatch)).allow(0)
    for length in (30, 40, 50):
        model.prepare(SAID[:length])  # and nobody keeps its reply
    reply = model.chat(SAID, **ASK)
    puppet.free()
    assert reply.result().timings.prompt_n == len(SAID[50:]) + CLOSING


def test_a_stranger_has_one_guess_at_a_prepared_text_and_another_user_none(model):
    def cached(text, **more):
        return model.chat(text, **ASK, **more).result().timings.cache_n

    secret, nothing = (
        "The number of my locker at the gym is 7391",
        7,
    )  # BOS and the opening of a message
    model.prepare(secret).result()
    assert cached("The num?") == nothing
    assert cached(secret[:-1] + "0", user="eve") <= nothing
    assert cached(secret[:-4] + "0000") > 40
    assert {cached(secret[:-4] + guess) for guess in ("1000", "7000", "7390")} == {nothing}


def test_an_interruption_keeps_what_was_handed_out_or_heard(model, monkeypatch):
    Puppet(monkeypatch).says("One fish. Two fish. Red fish. Blue fish.")
    reply, heard = model.chat("Hi"), []
    eventually(lambda: reply.state == "done")
    for phrase in reply.phrases(unit="sentence"):
        heard.append(phrase)
        if len(heard) == 2:
            message = reply.interrupt()
    assert (len(heard), message) == (2, {"role": "assistant", "content": "One fish. Two fish."})
    assert [reply.interrupt(n)["content"] for n in (0, 4)] == ["", "One"]
    assert model.chat("Hi").interrupt()["content"] == ""
    with pytest.raises(tenuto.SettingsError, match="heard"):
        reply.interrupt(-1)
