"""The engine on a scripted model, a step at a time."""

import pytest

from support.scripted import SIZE, Rig, ScriptedModel, events, piece, reciting, result, solo
from tenuto.decoding.decoder import Need
from tenuto.errors import EngineError
from tenuto.events import Failed, PromptProgress, Text
from tenuto.model import Capacity
from tenuto.sequence import Segment


def texts(generation):
    return [event.text for event in events(generation) if isinstance(event, Text)]


def recital(text, **settings):
    rig = Rig(ScriptedModel(script=reciting(text.encode())))
    generation = rig.submit([0], **{"max_tokens": 99} | settings)
    rig.finish()
    return generation


def test_an_answer_ends_with_the_models_end_or_at_its_length():
    assert (result(recital("abc")).text, result(recital("abc")).finish_reason) == ("abc", "stop")
    for length in (0, 2):
        cut = result(recital("abc", max_tokens=length))
        assert (cut.text, len(cut.tokens), cut.finish_reason) == ("abc"[:length], length, "length")


def test_characters_and_stop_strings_span_tokens():
    assert texts(recital("a🎉")) == ["a", "", "", "", "🎉"]
    stopped = recital("M N O P Q R", stop=["O P Q"])
    assert "".join(texts(stopped)) == result(stopped).text == "M N "
    assert result(stopped).finish_reason == "stop"
    assert "".join(texts(recital(" Alice", stop=["Alice:"]))) == " Alice"


def test_a_seed_decides_the_answer():
    assert solo(b"hi", seed=1) == solo(b"hi", seed=1) != solo(b"hi", seed=2)


def test_concurrent_answers_share_steps_and_equal_their_solo_runs():
    rig, prompts = Rig(), [b"canary %d" % number for number in range(8)]
    generations = [rig.submit(prompt, 30) for prompt in prompts]
    rig.finish()
    assert [result(g).tokens for g in generations] == [solo(prompt, 30) for prompt in prompts]
    assert len(rig.model.steps) < 40


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_full_pool_makes_work_wait_and_fails_nobody(rewinds):
    rig = Rig(ScriptedModel(Capacity(400, 400, slots=4), rewinds=rewinds))
    prompts = [[number] * 40 for number in range(4)]
    generations = [rig.submit(prompt, 200) for prompt in prompts]
    rig.finish()
    assert [result(g).tokens for g in generations] == [solo(prompt, 200) for prompt in prompts]


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_later_turn_computes_only_its_new_tokens(rewinds):
    rig = Rig(ScriptedModel(rewinds=rewinds))
    first = rig.run(b"one conversation")
    rig.run(b"only another")
    turn = [*b"one conversation", *first.tokens, *b"more"]
    second = rig.run(turn)
    assert second.tokens == solo(turn)
    assert (second.timings.cache_n, second.timings.prompt_n) == (len(turn) - 5, 5)


def test_a_repeated_prompt_computes_its_last_token_again():
    rig = Rig()
    first, again = rig.run(b"the same"), rig.run(b"the same")
    assert (again.tokens, again.timings.prompt_n) == (first.tokens, 1)


def test_finished_conversations_keep_one_context_of_cells():
    rig = Rig()
    for number in range(8):
        rig.run([number] * 200)
    assert 0 < rig.cache.cells_used <= rig.model.capacity.context


def test_a_long_prompt_shows_progress_and_stalls_no_stream():
    rig = Rig(ScriptedModel(Capacity(512, 2048, slots=2, step_tokens=32)))
    stream = rig.submit(b"x", 100)
    rig.engine.step()
    long = rig.submit([1] * 400, 1)
    rig.finish()
    assert len(rig.model.steps) == len(result(stream).tokens)
    progress = [event.processed for event in events(long) if isinstance(event, PromptProgress)]
    assert progress == sorted(set(progress)) and len(progress) > 10
    assert (progress[0], progress[-1]) == (0, 400)


@pytest.mark.parametrize("steps", [0, 1, 12])
def test_cancel_takes_effect_before_the_next_step(steps):
    rig = Rig(ScriptedModel(Capacity(512, 512, step_tokens=16)))
    generation = rig.submit([1] * 100, 50)
    for _ in range(steps):
        rig.engine.step()
    rig.engine.cancel(generation)
    rig.engine.cancel(generation)
    rig.finish()
    cancelled = result(generation)
    assert (cancelled.finish_reason, len(rig.model.steps)) == ("cancelled", steps)
    assert cancelled.tokens == solo([1] * 100, 50)[: max(0, steps - 6)]


def test_nan_fails_its_own_generation_only():
    rig = Rig(ScriptedModel(script=lambda seen: [float("nan") if seen[0] else 0.0] * (SIZE - 1)))
    broken, sound = rig.submit([1]), rig.submit([0])
    rig.finish()
    assert "NaN" in str(events(broken)[-1].error)
    assert result(sound).finish_reason == "length"


def test_the_engine_outlives_a_failed_step_and_distrusts_its_cells(monkeypatch):
    rig = Rig()
    generation = rig.submit(b"abc")
    rig.engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(rig.model, "forward", lambda spans: 1 / 0)
        rig.finish()
    final = events(generation)[-1]
    assert isinstance(final, Failed) and isinstance(final.error.__cause__, ZeroDivisionError)
    again = rig.run(b"abc")
    assert (again.tokens, again.timings.cache_n) == (solo(b"abc"), 0)


def test_closing_cancels_everything_and_refuses_more():
    rig = Rig()
    generation = rig.submit(b"abc")
    rig.engine.close()
    rig.engine.run()
    assert result(generation).finish_reason == "cancelled"
    with pytest.raises(EngineError, match="closed"):
        rig.submit(b"abc")


def test_a_decoder_may_look_ahead_and_be_rolled_back():
    class Guessing:
        exact = True

        def round(self, sequence):
            rows = yield Need(rig.model, [*sequence.tokens, 1, 2, 3], rows=4)
            token = int(rows[0].argmax())
            return Segment("guessing", (token,), piece(token))

    rig = Rig()
    assert rig.run(b"abc", decoder=Guessing()).tokens == solo(b"abc", temperature=0)
