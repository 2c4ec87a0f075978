"""Pausing, in the engine."""

import pytest

from support.scripted import Rig, ScriptedModel, reciting, result, solo
from tenuto.core.errors import LimitError
from tenuto.core.model import Capacity
from tenuto.engine.generation import MAX_UNREAD
from tenuto.engine.job import Pause
from tenuto.text.phrases import Splitter

PROMPT = list(range(50))
SETTINGS = {"seed": 3, "repeat_penalty": 1.3, "frequency_penalty": 0.5}


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize("swap_out", [False, True])
def test_paused_at_every_step_it_computes_each_token_once(rewinds, swap_out):
    rig = Rig(ScriptedModel(Capacity(512, 512, step_tokens=16), rewinds=rewinds))
    job = rig.submit(PROMPT, 20, **SETTINGS)
    while not job.finished:
        rig.pause(job)
        rig.pause(job)
        if swap_out:
            rig.engine.swap_out(job)
            assert rig.model.cells_used == 0
        assert not rig.engine.step()
        rig.resume(job)
        rig.resume(job)
        assert rig.engine.step()
    assert result(job).tokens == solo(PROMPT, 20, **SETTINGS)
    assert (rig.model.computed, result(job).timings.prompt_n) == (50 + 19, 50)


@pytest.mark.parametrize("steps", range(1, 12))
def test_a_restored_job_has_its_half_character_and_half_stop_string(steps):
    def rig():
        return Rig(ScriptedModel(script=reciting("a🎉STO STOP!".encode())))

    first, second = rig(), rig()
    job = first.submit([0], 99, stop=["STOP"])
    first.steps(steps)
    restored = second.restore(*first.engine.snapshot(job))
    second.finish()
    assert (result(restored).text, result(restored).timings.prompt_n) == ("a🎉STO ", 0)


def test_under_pressure_a_paused_job_moves_to_disk():
    rig = Rig(ScriptedModel(Capacity(256, 256, slots=4)))
    job = rig.submit(PROMPT, 20)
    rig.steps(10)
    rig.pause(job)
    rig.run([7] * 100)
    assert not job.swapped_out
    rig.run([9] * 240)
    assert job.swapped_out
    rig.resume(job)
    rig.finish()
    assert (result(job).tokens, result(job).timings.prompt_n) == (solo(PROMPT, 20), 50)


def test_a_long_pause_moves_to_disk_and_a_lost_state_is_recomputed():
    rig = Rig(pause_memory_seconds=0)
    job = rig.submit(PROMPT, 20)
    rig.steps(10)
    rig.pause(job)
    rig.steps(1)
    assert job.swap.state and rig.cache.cells_used == 0
    job.swap.state = None
    rig.resume(job)
    rig.finish()
    assert result(job).tokens == solo(PROMPT, 20) and result(job).timings.prompt_n > 100


def test_a_reader_who_stops_pauses_its_own_generation_only():
    rig = Rig()
    read, unread = rig.submit(b"a", 400), rig.submit(b"b", 400)
    read.generation.reader_reached(1)
    rig.finish()
    assert unread.finished and read.pauses == {Pause.READER}
    assert len(read.sequence.answer) <= MAX_UNREAD
    assert not read.generation.reader_reached(2)
    assert read.generation.reader_reached(MAX_UNREAD)


def test_a_job_goes_on_only_when_no_reason_is_left():
    rig = Rig()
    job = rig.submit(b"a")
    rig.engine.pause(job, Pause.PHRASE)
    rig.pause(job)
    rig.resume(job)
    assert not rig.engine.step()


def test_pauses_are_limited_in_number():
    rig = Rig(max_paused=1)
    first, second = rig.submit(b"a"), rig.submit(b"b")
    rig.pause(first)
    with pytest.raises(LimitError, match="max_paused"):
        rig.pause(second)
    rig.finish()
    assert second.finished and not first.finished


def test_pause_and_resume_are_harmless_after_the_end():
    rig = Rig()
    job = rig.submit(b"a")
    rig.finish()
    rig.pause(job)
    rig.engine.swap_out(job, lasting=True)
    rig.resume(job)
    assert not rig.engine.step() and rig.engine.stats().paused == 0


def test_without_memory_for_a_copy_only_the_cache_is_lost(monkeypatch):
    rig = Rig(ScriptedModel(Capacity(256, 256, slots=1)))
    monkeypatch.setattr(rig.model, "export", lambda slot: bytes(2**62))
    job = rig.submit(PROMPT, 20)
    rig.steps(10)
    rig.pause(job)
    assert rig.run(b"neighbour").finish_reason == "length"
    rig.resume(job)
    rig.finish()
    assert result(job).tokens == solo(PROMPT, 20)


def test_a_job_that_outlived_its_engine_stays_paused():
    rig = Rig()
    job = rig.submit(PROMPT)
    rig.pause(job)
    rig.engine.swap_out(job, lasting=True)
    rig.engine.close()
    rig.engine.run()
    assert not rig.engine.resume(job, frozenset({Pause.USER}))
    assert job.pauses == {Pause.USER} and not job.finished


def test_it_stops_itself_at_the_token_that_ends_a_phrase():
    rig = Rig(ScriptedModel(script=reciting(b"One. Two. Three.")))
    job = rig.submit([0], 99)
    rig.steps(2)
    rig.engine.write_phrase(job, 0, Splitter().feed)
    rig.finish()
    assert (bytes(job.sequence.answer), job.pauses) == (b"One. T", {Pause.PHRASE})
    rig.engine.resume(job, frozenset({Pause.PHRASE}))
    rig.finish()
    assert result(job).text == "One. Two. Three."
