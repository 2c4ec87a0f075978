"""A wrong guess at another's tokens and a nearly right one make the engine do just the same."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.scripted import Rig, ScriptedModel, result
from tenuto.core.model import Capacity

SYSTEM, SECRET = [1] * 70, list(range(100, 150))


def observed(guess, steps, rewinds, slots, planted):
    """All that the engine computes for a victim and a guesser, who may also have come before."""
    capacity = Capacity(512, 2048, slots, step_tokens=24, checkpoint_bytes=0 if rewinds else 99)
    rig = Rig(ScriptedModel(capacity, rewinds=rewinds))
    if planted:
        rig.run([*SYSTEM, *guess], 1, system=len(SYSTEM))
    rig.submit([*SYSTEM, *SECRET], 4, system=len(SYSTEM))
    rig.steps(steps)
    guessers = [rig.submit([*SYSTEM, *guess], 1, system=len(SYSTEM) + len(guess)) for _ in "ab"]
    rig.finish()
    spans = [[(s.slot, s.start, len(s.tokens)) for s in step] for step in rig.model.steps]
    return spans, [result(job).timings.cache_n for job in guessers]


@given(
    right=st.integers(1, len(SECRET) - 1),
    extra=st.integers(0, 20),
    steps=st.integers(0, 12),
    rewinds=st.booleans(),
    planted=st.booleans(),
    slots=st.sampled_from([1, 2, 8]),
)
def test_the_work_does_not_depend_on_how_much_of_a_message_was_right(right, extra, **rig):
    assert observed(SECRET[:right] + [2] * extra, **rig) == observed([2] * (right + extra), **rig)


@pytest.mark.parametrize("state", ["running", "paused", "suspended", "done"])
def test_an_answer_is_not_confirmed_token_by_token(state):
    def cached(right):
        rig = Rig()
        victim = rig.submit(SYSTEM, 30)
        while len(victim.sequence.answer) < (30 if state == "done" else 10):
            rig.steps(1)
        if state != "running":
            rig.pause(victim)
        if state == "suspended":
            rig.engine.runners[rig.model].release(victim)
        return rig.run([*SYSTEM, *victim.sequence.answer[:right], 0, 0], 1).timings.cache_n

    assert {cached(right) for right in range(10)} == {64}


def test_a_generation_that_lost_its_place_finds_all_its_own_tokens_again():
    rig = Rig()
    job = rig.submit(SYSTEM, 30)
    rig.steps(15)
    rig.engine.runners[rig.model].release(job)
    rig.finish()
    assert rig.model.computed == len(SYSTEM) + 29


def test_the_only_slot_keeps_the_system_prompt_for_the_next_visitor():
    rig = Rig(ScriptedModel(Capacity(512, 512, slots=1)))
    rig.run([*SYSTEM, *SECRET], system=len(SYSTEM))
    assert rig.run([*SYSTEM, 2, 2], system=len(SYSTEM)).timings.cache_n == len(SYSTEM)
