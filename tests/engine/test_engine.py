"""The engine on a scripted model, a step at a time."""

import pytest

from support.scripted import SIZE, Rig, ScriptedModel, events, piece, reciting, result, solo
from tenuto.core.errors import EngineError, LimitError
from tenuto.core.events import Failed, PromptProgress, Text
from tenuto.core.model import Capacity
from tenuto.core.sequence import Segment
from tenuto.decoding.decoder import Need
from tenuto.engine.scheduler import PATIENCE_STEPS


def texts(job):
    return [event.text for event in events(job) if isinstance(event, Text)]


def recital(text, **settings):
    rig = Rig(ScriptedModel(script=reciting(text.encode())))
    job = rig.submit([0], **{"max_tokens": 99} | settings)
    rig.finish()
    return job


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
    jobs = [rig.submit(prompt, 30) for prompt in prompts]
    rig.finish()
    assert [result(g).tokens for g in jobs] == [solo(prompt, 30) for prompt in prompts]
    assert len(rig.model.steps) < 40


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_full_pool_makes_work_wait_and_fails_nobody(rewinds):
    rig = Rig(ScriptedModel(Capacity(400, 400, slots=4), rewinds=rewinds))
    prompts = [[number] * 40 for number in range(4)]
    jobs = [rig.submit(prompt, 200) for prompt in prompts]
    rig.finish()
    assert [result(g).tokens for g in jobs] == [solo(prompt, 200) for prompt in prompts]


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
    job = rig.submit([1] * 100, 50)
    rig.steps(steps)
    rig.engine.cancel(job)
    rig.engine.cancel(job)
    rig.finish()
    cancelled = result(job)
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
    job = rig.submit(b"abc")
    rig.engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(rig.model, "forward", lambda spans: 1 / 0)
        rig.finish()
    final = events(job)[-1]
    assert isinstance(final, Failed) and isinstance(final.error.__cause__, ZeroDivisionError)
    again = rig.run(b"abc")
    assert (again.tokens, again.timings.cache_n) == (solo(b"abc"), 0)


def test_closing_cancels_everything_and_refuses_more():
    rig = Rig()
    job = rig.submit(b"abc")
    rig.engine.close()
    rig.engine.run()
    assert result(job).finish_reason == "cancelled"
    with pytest.raises(EngineError, match="closed"):
        rig.submit(b"abc")


def test_a_decoder_may_look_ahead_and_be_rolled_back():
    class Guessing:
        exact = True

        def round(self, sequence):
            rows = yield Need(rig.model, [*sequence.tokens, 1, 2, 3], rows=4)
            token = int(rows[0].argmax())
            return [Segment("guessing", (token,), piece(token))]

    rig = Rig()
    assert rig.run(b"abc", decoder=Guessing()).tokens == solo(b"abc", temperature=0)


def test_a_short_prompt_need_not_wait_for_a_long_one():
    rig = Rig(ScriptedModel(Capacity(512, 2048, slots=2, step_tokens=32)))
    long, short = rig.submit([1] * 500), rig.submit([2] * 20, 1)
    rig.steps(4)
    assert short.finished and not long.sequence.answer


def test_a_better_priority_takes_the_cells_and_the_other_loses_nothing():
    rig = Rig(ScriptedModel(Capacity(512, 512, slots=1)))
    background = rig.submit(b"slow", 30)
    rig.steps(5)
    urgent = rig.submit(b"fast", 10, priority=-1)
    rig.steps(10)
    assert urgent.finished and len(background.sequence.answer) == 5
    rig.finish()
    assert result(background).tokens == solo(b"slow", 30)


def test_nobody_is_starved_by_an_endless_supply_of_better_priorities():
    rig = Rig(ScriptedModel(Capacity(512, 512, slots=1)))
    meek = rig.submit(b"meek", 5, priority=1000)
    for _ in range(PATIENCE_STEPS + 5):
        rig.submit(b"bold", 1)
        rig.steps(1)
    assert result(meek).tokens == solo(b"meek", 5)


def test_the_queue_is_bounded():
    rig = Rig(ScriptedModel(Capacity(512, 512, slots=2)), max_queue=3)
    for _ in range(5):
        rig.submit(b"a")
    with pytest.raises(LimitError, match="5 generations"):
        rig.submit(b"a")
    rig.steps(1)
    assert (rig.engine.stats().running, rig.engine.stats().queued) == (2, 3)
    rig.finish()
    assert rig.run(b"a").finish_reason == "length"


def test_a_bug_in_the_engines_thread_leaves_nobody_waiting():
    rig = Rig()
    job = rig.submit(b"a")
    rig.engine.post(lambda: 1 / 0)
    stats = rig.engine.call(rig.engine.stats)
    rig.engine.run()
    assert "ZeroDivisionError" in str(events(job)[-1].error)
    assert stats.result(timeout=0).running == 0 and rig.engine.closed


@pytest.mark.parametrize(("paged", "first_step"), [(False, 8), (True, 300)])
def test_a_paged_model_reads_a_prompt_in_the_longest_steps(paged, first_step):
    rig = Rig(ScriptedModel(Capacity(512, 2048, 8, paged=paged)))
    rig.run([7] * 300)
    assert len(rig.model.steps[0][0].tokens) == first_step
